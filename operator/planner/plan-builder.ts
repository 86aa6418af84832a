import { ValidationError } from '../api/errors.ts';
import type { RunSpec, StepTables } from '../api/internal/run.ts';
import { listStepTemplates, type Step, type Task } from '../api/v1alpha1/job.ts';
import type { Column, TableVersion } from '../api/v1alpha1/table.ts';
import { Pipeline, type PipelineSpec } from '../engine/pipeline/pipeline.ts';
import { bindTableOperation, createInputLookup } from '../engine/pipeline/table-operation.ts';
import type { SubtaskResolver } from '../engine/resolver.ts';
import { CONTRACT_TABLE_NAME, listStepInputs } from '../engine/snapshot.ts';
import { listReferencedTables } from '../tables/query-syntax.ts';
import type { Tables } from '../tables/tables.ts';
import { listPlanOutputs, type Plan } from './plan.ts';

const MAX_STEPS = 64;

export function createPlanError(message: string): ValidationError {
  return new ValidationError('InvalidPlan', message);
}

function selectTemplates(steps: Step[], templates: Plan['templates']): Plan['templates'] {
  const names = steps.flatMap(listStepTemplates);
  return Object.fromEntries(Object.entries(templates).filter(([name]) => names.includes(name)));
}

/** Holds the plan under construction and its results so far. Each change is validated like a user's manifest. */
export class PlanBuilder {
  plan: Plan;
  readonly spec: RunSpec;
  readonly task: Task;
  readonly tables: Tables;
  readonly resolver: SubtaskResolver;
  /** The results of the steps that have run since their last change. */
  readonly results = new Map<string, StepTables>();
  /** The tables that the planner can read. The job can snapshot others for its contracts. */
  readonly inputs: Record<string, TableVersion>;

  constructor(spec: RunSpec, plan: Plan, tables: Tables, resolver: SubtaskResolver) {
    this.spec = spec;
    this.task = spec.task!;
    this.plan = plan;
    this.tables = tables;
    this.resolver = resolver;
    this.inputs = Object.fromEntries(this.task.tables.map((name) => [name, spec.tables[name]!]));
  }

  listTableNames(): string[] {
    return [...Object.keys(this.inputs), ...this.plan.steps.map(({ name }) => name)];
  }

  listSubtaskNames(): string[] {
    return Object.keys(this.plan.templates).filter((name) => this.findStep(name));
  }

  findStep(name: string): Step | undefined {
    return this.plan.steps.find((step) => step.name === name);
  }

  requireTableName(name: string): void {
    if (!this.listTableNames().includes(name))
      throw createPlanError(`There is no table "${name}". There are: ${this.listTableNames().join(', ')}.`);
  }

  /** The rows of an input, or of a step that has run. */
  findTable(name: string): TableVersion | undefined {
    return Object.hasOwn(this.inputs, name) ? this.inputs[name] : this.results.get(name)?.table;
  }

  getTable(name: string): TableVersion {
    this.requireTableName(name);
    const version = this.findTable(name);
    if (version) return version;
    throw createPlanError(
      `"${name}" has no rows until the staged subtasks run, which is after this round. You can already build on it.`,
    );
  }

  /** Runs one SELECT over the tables that have rows. */
  async runQuery(sql: string): Promise<TableVersion> {
    const names = (await listReferencedTables(sql)).map((name) => name.toLowerCase());
    return this.tables.query(sql, Object.fromEntries(names.map((name) => [name, this.getTable(name)])));
  }

  #preparePipeline(plan: Plan): Promise<Pipeline> {
    return Pipeline.prepare(
      { ...plan, tables: this.inputs, models: this.spec.models, outputs: [], tolerateFailures: 0 },
      this,
    );
  }

  async getColumns(name: string): Promise<Column[]> {
    return this.findTable(name)?.columns ?? (await this.#preparePipeline(this.plan)).getNode(name).columns;
  }

  /** The steps that read `name`, however indirectly. */
  async #listDependents(name: string): Promise<Step[]> {
    const dependents: Step[] = [];
    for (const step of this.plan.steps) {
      const inputNames = await listStepInputs(step);
      if (inputNames.some((inputName) => inputName === name || dependents.some((other) => other.name === inputName)))
        dependents.push(step);
    }
    return dependents;
  }

  /** Adds `step`, or replaces the step of that name and discards its results and those of its dependents. */
  async stageStep(step: Step, newTemplates: Plan['templates'] = {}): Promise<void> {
    const { name } = step;
    if (name === CONTRACT_TABLE_NAME || Object.hasOwn(this.spec.tables, name))
      throw createPlanError(`The name "${name}" is taken. Choose another.`);
    const dependentSteps = await this.#listDependents(name);
    const otherSteps = this.plan.steps.filter((other) => other.name !== name && !dependentSteps.includes(other));
    if (otherSteps.length + dependentSteps.length >= MAX_STEPS)
      throw createPlanError(`A plan has at most ${MAX_STEPS} tables and subtasks. Drop some.`);
    const steps = [...otherSteps, step, ...dependentSteps];
    const plan = {
      ...this.plan,
      steps,
      templates: selectTemplates(steps, { ...this.plan.templates, ...newTemplates }),
    };
    try {
      await this.#preparePipeline(plan);
    } catch (error) {
      if (!(error instanceof ValidationError) || !dependentSteps.length) throw error;
      // This throws if the error is the step's own. Otherwise the error is in a step that reads it.
      await this.#preparePipeline({ ...plan, steps: [...otherSteps, step] });
      const dependentNames = dependentSteps.map((other) => other.name).join(', ');
      const remedy = `"${name}" was not replaced, because these steps depend on it: ${dependentNames}. Keep the columns that they read, or call drop_table on "${name}", which also drops them, and stage all of them again.`;
      throw new ValidationError(error.reason, `${error.message} ${remedy}`, error.detail);
    }

    const table = await this.#runTableStep(step);
    this.plan = plan;
    for (const stale of [step, ...dependentSteps]) this.results.delete(stale.name);
    if (table) this.results.set(name, { table });
    for (const dependent of dependentSteps) {
      // If this fails now, it fails again when the plan runs, and is reported then.
      const rows = await this.#runTableStep(dependent).catch(() => undefined);
      if (rows) this.results.set(dependent.name, { table: rows });
    }
  }

  /** A step without a template makes no model request, so it runs as soon as its inputs exist and have no failed rows. */
  async #runTableStep(step: Step): Promise<TableVersion | undefined> {
    const inputNames = await listStepInputs(step);
    if (step.template || inputNames.some((name) => !this.findTable(name) || this.results.get(name)?.errors))
      return undefined;
    const inputs = inputNames.map((name) => [name, this.getTable(name)] as const);
    const inputColumns = Object.fromEntries(inputs.map(([name, { columns }]) => [name, columns]));
    const operation = await bindTableOperation(step, inputColumns, this.tables);
    return operation.run(createInputLookup(Object.fromEntries(inputs)));
  }

  /** Removes a step and its dependents, and returns their names. */
  async dropStep(name: string): Promise<string[]> {
    if (!this.findStep(name)) throw createPlanError(`You have made nothing called "${name}".`);
    const dropped = [name, ...(await this.#listDependents(name)).map((step) => step.name)];
    this.plan = this.#filterPlan((other) => !dropped.includes(other));
    for (const other of dropped) this.results.delete(other);
    return dropped;
  }

  #filterPlan(shouldKeep: (step: string) => boolean): Plan {
    const { templates, sources } = this.plan;
    const steps = this.plan.steps.filter(({ name }) => shouldKeep(name));
    return {
      ...this.plan,
      steps,
      templates: selectTemplates(steps, templates),
      sources: Object.fromEntries(Object.entries(sources).filter(([, { from }]) => shouldKeep(from))),
    };
  }

  /** Whether every output has a source, so that running the plan can finish the job. */
  get isFinal(): boolean {
    return listPlanOutputs(this.spec, this.plan).length === this.spec.outputs.length;
  }

  /** Once the plan is final, leaves out the steps that no output or contract needs. */
  async pruneSteps(): Promise<void> {
    if (!this.isFinal) return;
    const requiredNames = new Set<string>();
    for (const { from, contract } of listPlanOutputs(this.spec, this.plan)) {
      const checkedNames = await Promise.all((contract?.checks ?? []).map(({ sql }) => listReferencedTables(sql)));
      for (const name of [from!, contract?.rowsMatch ?? [], ...checkedNames].flat())
        requiredNames.add(name.toLowerCase());
    }
    for (const step of this.plan.steps.toReversed()) {
      if (requiredNames.has(step.name))
        for (const inputName of await listStepInputs(step)) requiredNames.add(inputName);
    }
    this.plan = this.#filterPlan((name) => requiredNames.has(name));
    for (const name of this.results.keys()) if (!requiredNames.has(name)) this.results.delete(name);
  }

  /** The steps that would run, or run again, if the plan were delegated now. */
  listStagedSteps(): Step[] {
    return this.plan.steps.filter(({ name }) => !this.results.get(name)?.table || this.results.get(name)!.errors);
  }

  buildPipelineSpec(plan: Plan = this.plan): PipelineSpec {
    return {
      ...this.spec,
      steps: plan.steps,
      templates: plan.templates,
      outputs: listPlanOutputs(this.spec, plan),
      sample: undefined,
    };
  }

  /** Replaces the plan, or throws a ValidationError if the outputs or contracts of `plan` do not match its steps. */
  async setPlan(plan: Plan): Promise<void> {
    await Pipeline.prepare(this.buildPipelineSpec(plan), this);
    this.plan = plan;
  }
}
