import { CompiledTemplate } from '../../agents/compiled-template.ts';
import { EMBEDDING_ROWS_PER_REQUEST } from '../../agents/embedding.ts';
import { type ErrorInfo, ValidationError, withErrorContext } from '../../api/errors.ts';
import type { OutputRows, RunSpec, StepTables } from '../../api/internal/run.ts';
import type { Optimization } from '../../api/v1alpha1/graph.ts';
import { listStepTemplates, type Step } from '../../api/v1alpha1/job.ts';
import type { Progress, Usage } from '../../api/v1alpha1/status.ts';
import { computeCost, createEmptyUsage, roundCost } from '../../limits/budget.ts';
import type { FinishedSteps } from '../cache/finished-steps.ts';
import { listStepInputs, resolveName } from '../snapshot.ts';
import { countFailed, getFailureReason } from './error-rows.ts';
import { GroupStep } from './group-step.ts';
import { getColumnsByName, type PipelineContext, type PipelineNode, type StepMetrics } from './node.ts';
import { OptimizedStep } from './optimized-step.ts';
import { bindOutput, type OutputBuilder } from './outputs.ts';
import { RowStep } from './row-step.ts';
import { SplitStep } from './split-step.ts';
import { TableNode, UnitNode } from './table-node.ts';
import { bindTableOperation } from './table-operation.ts';
import { TableStep } from './table-step.ts';
import { TemplateStep } from './template-step.ts';

export type PipelineSpec = Pick<
  RunSpec,
  'steps' | 'tables' | 'templates' | 'models' | 'workflows' | 'sample' | 'outputs' | 'tolerateFailures'
>;

type PipelineServices = Pick<PipelineContext, 'tables' | 'resolver' | 'optimizer'>;

export interface StepFailure {
  step: string;
  reason: string;
  count: number;
  message: string;
}

export interface PipelineResult extends ErrorInfo {
  succeeded: boolean;
  steps: Record<string, StepTables>;
  outputs: Record<string, OutputRows>;
  failures: StepFailure[];
  projected?: Usage;
  optimization?: Optimization;
}

/** A job's steps, connected so that rows stream through them, and its outputs. */
export class Pipeline {
  readonly #spec: PipelineSpec;
  #outputBuilders: OutputBuilder[] = [];
  readonly #context: PipelineContext;
  readonly #nodes = new Map<string, PipelineNode>();
  readonly #sources: TableNode[] = [];
  readonly #steps: (PipelineNode & StepMetrics)[] = [];
  readonly #aborted = Promise.withResolvers<never>();

  private constructor(spec: PipelineSpec, { tables, resolver, optimizer }: PipelineServices) {
    this.#spec = spec;
    this.#context = { tables, resolver, optimizer, sample: spec.sample, abort: this.#aborted.reject };
  }

  /** Builds the steps and outputs, and runs every check that needs no model request. */
  static async prepare(spec: PipelineSpec, context: PipelineServices): Promise<Pipeline> {
    const pipeline = new Pipeline(spec, context);
    for (const [name, table] of Object.entries(spec.tables)) {
      pipeline.#nodes.set(name, pipeline.#addSource(new TableNode(name, table.columns, pipeline.#context, table)));
    }
    for (const step of spec.steps) {
      const node = step.template
        ? pipeline.#createTemplateStep(step)
        : await withErrorContext(`Step "${step.name}"`, pipeline.#createStepWithoutTemplate(step));
      pipeline.#nodes.set(step.name, node);
      pipeline.#steps.push(node);
    }
    pipeline.#outputBuilders = await Promise.all(
      spec.outputs.map((output) => bindOutput(output, pipeline, context.tables)),
    );
    return pipeline;
  }

  #addSource<T extends TableNode>(node: T): T {
    this.#sources.push(node);
    return node;
  }

  /** Returns the step named `name`, or else the table with that name. */
  getNode(name: string): PipelineNode {
    const node = this.#nodes.get(resolveName(name, [...this.#nodes.keys()]));
    if (node) return node;
    throw new ValidationError(
      'InvalidSteps',
      `There is no table or step "${name}", only ${[...this.#nodes.keys()].join(', ')}.`,
    );
  }

  async #createStepWithoutTemplate(step: Step): Promise<TableStep | SplitStep> {
    const inputs = [...new Set((await listStepInputs(step)).map((name) => this.getNode(name)))];
    if (step.split && !inputs[0]!.isTable) {
      const node = new SplitStep(step, inputs[0]!, this.#context);
      inputs[0]!.consumers.push(node);
      return node;
    }
    const operation = await bindTableOperation(step, getColumnsByName(inputs), this.#context.tables);
    return this.#addSource(new TableStep(step, inputs, operation, this.#context));
  }

  #createTemplateStep(step: Step): TemplateStep {
    const [template, combineTemplate] = listStepTemplates(step).map(
      (name) => new CompiledTemplate(name, this.#spec.templates[name]!, this.#spec),
    );
    if (template!.isEmbedding) {
      if (step.optimize || step.oversize)
        throw new ValidationError(
          'InvalidSteps',
          `Step "${step.name}": optimize and oversize do not apply to embeddings.`,
        );
      step = { ...step, rowsPerRequest: step.rowsPerRequest ?? EMBEDDING_ROWS_PER_REQUEST };
    }
    const input = step.forEach ? this.getNode(step.forEach) : this.#addSource(new UnitNode(this.#context));
    const setup = {
      step,
      template: template!,
      combineTemplate,
      input,
      rank: this.#steps.length,
      context: this.#context,
    };
    const node = step.groupBy ? new GroupStep(setup) : step.optimize ? new OptimizedStep(setup) : new RowStep(setup);
    input.consumers.push(node);
    return node;
  }

  listIdentities(): string[] {
    return this.#listTemplateSteps().flatMap(({ identity }) => identity ?? []);
  }

  /**
   * A step and the steps that it streams into are restored together or not at all, so that their rows are consistent.
   */
  #listUnchangedSteps(finishedSteps: FinishedSteps): TemplateStep[] {
    const listWithDownstream = (step: TemplateStep): TemplateStep[] => [
      step,
      ...(step.consumers as TemplateStep[]).flatMap(listWithDownstream),
    ];
    return this.#listTemplateSteps()
      .filter(({ setup }) => setup.input.isTable)
      .map(listWithDownstream)
      .filter((steps) => steps.every(({ identity }) => identity && finishedSteps[identity]))
      .flat();
  }

  /** After `run`, returns the steps that a later run can restore without executing them. */
  async getFinishedSteps(): Promise<FinishedSteps> {
    const finished: FinishedSteps = {};
    for (const step of this.#listTemplateSteps()) {
      const [{ table, errors }, { succeeded, skipped, models }] = [await step.result, step.getCounts()];
      if (step.identity && !errors && !skipped)
        finished[step.identity] = { table: table!, subtasks: succeeded, models };
    }
    return finished;
  }

  /** Runs the steps without building the outputs. */
  async runSteps(finishedSteps: FinishedSteps = {}): Promise<Record<string, StepTables>> {
    const unchanged = this.#listUnchangedSteps(finishedSteps);
    for (const step of this.#listTemplateSteps()) {
      if (unchanged.includes(step)) step.restoreResult(finishedSteps[step.identity!]!);
      else await this.#context.resolver.prepare(step.setup.template, step.getCounts().total);
      if (step.setup.combineTemplate) await this.#context.resolver.prepare(step.setup.combineTemplate);
    }
    for (const source of this.#sources) source.start().catch(this.#aborted.reject);
    const results = Promise.all(this.#steps.map(async ({ name, result }) => [name, await result] as const));
    return Object.fromEntries(await Promise.race([results, this.#aborted.promise]));
  }

  #listTemplateSteps(): TemplateStep[] {
    return this.#steps.filter((step) => step instanceof TemplateStep);
  }

  getCounts(): Progress['steps'] {
    return this.#steps.map((step) => ({ name: step.name, ...step.getCounts() }));
  }

  listFailures(): StepFailure[] {
    return this.#steps.flatMap(({ name, failures }) =>
      [...failures.values()].map((entry) => ({ step: name, ...entry })),
    );
  }

  async sampleErrors(): Promise<Record<string, StepTables>> {
    const steps: Record<string, StepTables> = {};
    for (const step of this.#steps) {
      const errors = await step.sampleErrors();
      if (errors) steps[step.name] = { errors };
    }
    return steps;
  }

  /**
   * Extrapolates a sample to a full run, without de-duplication. Input tokens scale with the input rows, and output
   * tokens with the request count.
   */
  projectUsage(): Usage {
    const usage = createEmptyUsage();
    for (const step of this.#listTemplateSteps()) {
      const { usageIncludingCached: sampleUsage, setup } = step;
      const requestScale = step.getSampleScale();
      const input = sampleUsage.inputTokens * Math.max(requestScale, setup.input.getSampleScale());
      const output = sampleUsage.outputTokens * requestScale;
      usage.calls += Math.round(sampleUsage.calls * requestScale);
      usage.inputTokens += Math.round(input);
      usage.outputTokens += Math.round(output);
      // The sample's cost already has the cached and cache-write prices. Only `promptGrowth` is at the list price.
      const promptGrowth = { input: input - sampleUsage.inputTokens * requestScale, output: 0, cached: 0 };
      usage.cost += sampleUsage.cost * requestScale + computeCost(promptGrowth, setup.template.modelSpec?.pricing);
    }
    return { ...usage, cost: roundCost(usage.cost) };
  }

  async run(finishedSteps: FinishedSteps): Promise<PipelineResult> {
    return this.buildResult(await this.runSteps(finishedSteps));
  }

  /** Builds and checks the outputs from the result of `runSteps`. */
  async buildResult(steps: Record<string, StepTables>): Promise<PipelineResult> {
    const { sample, tolerateFailures } = this.#spec;
    const failures = this.listFailures();
    const failed = countFailed(failures);
    const outputs: Record<string, OutputRows> = {};
    for (const [i, { name }] of this.#spec.outputs.entries())
      outputs[name] = await this.#outputBuilders[i]!(!sample && failed <= tolerateFailures);

    const failure = getFailureReason(failures, tolerateFailures, outputs);
    const succeeded = this.getCounts().reduce((sum, step) => sum + step.succeeded, 0);
    const summary = `${succeeded} of ${succeeded + failed} subtasks succeeded${failed ? `, and ${failed} failed as tolerated` : ''}.`;
    const success: ErrorInfo = sample
      ? { reason: 'Sampled', message: `${summary} Nothing was published. Remove the sample to run every row.` }
      : { reason: 'Succeeded', message: summary };
    return {
      ...(failure ?? success),
      succeeded: !failure,
      steps,
      outputs,
      failures,
      projected: sample ? this.projectUsage() : undefined,
    };
  }
}
