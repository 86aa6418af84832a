import { setImmediate } from 'node:timers/promises';
import { ApwaError } from '../../api/errors.ts';
import type { StepOptimization } from '../../api/v1alpha1/step-optimization.ts';
import type { TableVersion } from '../../api/v1alpha1/table.ts';
import { checkOptimizedStep } from '../plans/compared-fields.ts';
import { PlanRouter, type PlanSelection } from '../plans/plan-router.ts';
import type { ResolveRequest } from '../resolver.ts';
import type { PipelineRow } from './node.ts';
import { RowStep } from './row-step.ts';
import { type StepSetup, StepSubtasks } from './step-subtasks.ts';
import { pushRows, ROWS_PER_YIELD } from './table-node.ts';

/** An optimized step whose input is complete. */
export interface OptimizationTarget {
  setup: StepSetup;
  table: TableVersion;
  /** Builds the step's requests in table order, with the keys that they get when the step runs. */
  readRequests(): AsyncGenerator<ResolveRequest[]>;
  setReport(report: StepOptimization): void;
}

export interface StepOptimizer {
  selectPlan(target: OptimizationTarget): Promise<PlanSelection>;
}

/**
 * A row step with `optimize`. A uniform sample needs every row, so it waits until its input is complete, selects a plan,
 * and then reads the input's table. In a sampled run, or with no optimizer, it streams its rows to the reference.
 */
export class OptimizedStep extends RowStep {
  readonly #router: PlanRouter;
  /** With the run's resolver. The base class has one that routes to the selected plan. */
  readonly #runSetup: StepSetup;
  readonly #optimizer: StepOptimizer | undefined;
  #report: StepOptimization | undefined;

  constructor(setup: StepSetup) {
    checkOptimizedStep(setup);
    const router = new PlanRouter(setup.context.resolver);
    super({ ...setup, context: { ...setup.context, resolver: router } });
    this.#router = router;
    this.#runSetup = setup;
    this.#optimizer = setup.context.sample ? undefined : setup.context.optimizer;
    // Its rows also depend on the stored decision, so a finished result is not restored.
    this.identity = undefined;
  }

  override push(inputRow: PipelineRow): void {
    if (!this.#optimizer || inputRow.error) super.push(inputRow);
  }

  override end(): void {
    if (this.#optimizer) this.#runRows(this.#optimizer).then(() => super.end(), this.setup.context.abort);
    else super.end();
  }

  async #runRows(optimizer: StepOptimizer): Promise<void> {
    const { input, context } = this.#runSetup;
    const { table } = await input.result;
    if (!table?.rows) return;
    this.#router.selection = await optimizer.selectPlan({
      setup: this.#runSetup,
      table,
      readRequests: () => this.#readRequests(table),
      setReport: (report) => (this.#report = report),
    });
    const getBacklog = (): Promise<unknown> | undefined => this.getBacklog() ?? context.resolver.waitForCapacity();
    await pushRows(context.tables.readRows(table), getBacklog, (pipelineRow) => super.push(pipelineRow));
  }

  async *#readRequests(table: TableVersion): AsyncGenerator<ResolveRequest[]> {
    const subtasks = new StepSubtasks(this.#runSetup, this.passthroughColumns);
    let requests: ResolveRequest[] = [];
    const { template, context } = this.#runSetup;
    // A sampled request retains its row, so other columns are not read.
    const variableNames = template.listVariableNames();
    const columns = table.columns.map(({ name }) => name).filter((name) => variableNames.includes(name));
    for await (const rows of context.tables.readRows(table, { columns })) {
      for (const row of rows.values().flatMap((inputRow) => this.createReplicas(inputRow))) {
        try {
          const request = subtasks.buildRequest(row, row, {});
          // A row with no request fails under every plan.
          if (!('reason' in request)) requests.push({ ...request, failureMemo: this.#router.failureMemo });
        } catch (error) {
          if (!(error instanceof ApwaError) || error.reason !== 'TemplateFailed') throw error;
        }
        if (requests.length < ROWS_PER_YIELD) continue;
        yield requests;
        requests = [];
        await setImmediate();
      }
      yield requests.splice(0);
    }
  }

  override getCounts(): ReturnType<RowStep['getCounts']> & { optimization?: StepOptimization } {
    const report = this.#report;
    const optimization = report?.plan ? { ...report, planRows: this.#router.planRowCount } : report;
    return { ...super.getCounts(), optimization };
  }
}
