import { type SubtaskFailure, toSubtaskFailure } from '../../agents/subtask.ts';
import { ValidationError } from '../../api/errors.ts';
import type { Step } from '../../api/v1alpha1/job.ts';
import type { Counts } from '../../api/v1alpha1/status.ts';
import type { TableVersion } from '../../api/v1alpha1/table.ts';
import { computeFingerprint } from '../../common/json.ts';
import { countFailure, ErrorRows } from './error-rows.ts';
import { createEmptyCounts, type PipelineContext, type PipelineNode, type StepMetrics } from './node.ts';
import { TableNode } from './table-node.ts';
import { createInputLookup, type TableOperation } from './table-operation.ts';

/** Increment it when an operation gives different rows for the same input, so that later steps are not restored. */
const OPERATION_REVISION = 1;

export function createInputFailure(failedRowCount: number): SubtaskFailure {
  const advice = 'Fix those, or have the step skip failed inputs (failedInputs: Skip).';
  return { reason: 'InputFailed', message: `${failedRowCount} of its input rows failed. ${advice}` };
}

/** Runs an operation on whole tables, after all of its inputs finish. It counts as a subtask only if it fails. */
export class TableStep extends TableNode implements StepMetrics {
  readonly failures: StepMetrics['failures'] = new Map();
  readonly #step: Step;
  readonly #inputs: PipelineNode[];
  readonly #operation: TableOperation;
  readonly #counts = createEmptyCounts();
  readonly #errors: ErrorRows;

  constructor(step: Step, inputs: PipelineNode[], operation: TableOperation, context: PipelineContext) {
    super(step.name, operation.columns, context);
    this.#operation = operation;
    const inputIdentities = inputs.map(({ identity }) => identity);
    // SQL can call random() or now().
    if (!step.sql && inputIdentities.every(Boolean))
      this.identity = computeFingerprint([OPERATION_REVISION, inputIdentities, step], 32);
    this.#step = step;
    this.#inputs = inputs;
    this.#errors = new ErrorRows(step.name, context.tables, []);
  }

  sampleErrors(): Promise<TableVersion> | undefined {
    return this.#errors.writeSample();
  }

  getCounts(): Counts {
    return { ...this.#counts };
  }

  override estimateRowCount(): number {
    return this.table?.rows ?? Math.max(1, ...this.#inputs.map((input) => input.estimateRowCount()));
  }

  override getSampleScale(): number {
    return Math.max(1, ...this.#inputs.map((input) => input.getSampleScale()));
  }

  override async start(): Promise<void> {
    const results = await Promise.all(this.#inputs.map(({ result }) => result));
    const failedRowCount = results.reduce((sum, { errors }) => sum + (errors?.rows ?? 0), 0);
    if (results.some(({ table }) => !table) || (failedRowCount && this.#step.failedInputs !== 'Skip')) {
      return this.#fail(createInputFailure(failedRowCount));
    }
    this.#counts.skipped = failedRowCount;
    const inputs = results.map(({ table }, i): [string, TableVersion] => [this.#inputs[i]!.name, table!]);
    try {
      this.table = await this.#operation.run(createInputLookup(Object.fromEntries(inputs)));
    } catch (error) {
      if (!(error instanceof ValidationError)) throw error;
      return this.#fail(toSubtaskFailure(error));
    }
    return super.start();
  }

  async #fail(failure: SubtaskFailure): Promise<void> {
    Object.assign(this.#counts, { expanded: 1, failed: 1, total: 1 });
    countFailure(this.failures, failure);
    const errorRow = { sortKey: '', row: {}, error: { ...failure, step: this.name } };
    this.#errors.add(errorRow);
    this.finished.resolve({ errors: await this.#errors.finish() });
    for (const consumer of this.consumers) {
      consumer.push(errorRow);
      consumer.end();
    }
  }
}
