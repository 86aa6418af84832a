import { setImmediate } from 'node:timers/promises';
import type { CompiledTemplate } from '../../agents/compiled-template.ts';
import type { ValidationError } from '../../api/errors.ts';
import type { StepTables } from '../../api/internal/run.ts';
import type { Counts, StepModels, Usage } from '../../api/v1alpha1/status.ts';
import type { Column, TableVersion } from '../../api/v1alpha1/table.ts';
import { computeFingerprint, type Row } from '../../common/json.ts';
import type { TableWriter } from '../../tables/tables.ts';
import type { FinishedStep } from '../cache/finished-steps.ts';
import { getTemplateIdentity } from '../cache/keys.ts';
import { type Backlog, OutputBuffer } from './backpressure.ts';
import { findDuplicateColumn } from './columns.ts';
import { ErrorRows } from './error-rows.ts';
import { formatSortKeyPart, PipelineNode, type PipelineRow, type RowConsumer, type StepMetrics } from './node.ts';
import { checkNames, checkScope, createStepError } from './step-checks.ts';
import { type RowsOrFailure, type StepSetup, StepSubtasks } from './step-subtasks.ts';

const REPLICA_COLUMN: Column = { name: 'replica', type: 'BIGINT' };
const REPLICA_WIDTH = 2;
const ELEMENT_WIDTH = 5;
// Below both limits a step accepts rows regardless of the resolver's backlog, so that a slow upstream step does not
// delay it.
const MIN_OPEN_SUBTASKS = 1024;
const MIN_OPEN_BYTES = 32 * 1024 * 1024;
// Cache hits create no backlog, and their memory is released only when the step yields to the event loop.
const MAX_BURST_SUBTASKS = 1024;
const MAX_BURST_BYTES = 4 * 1024 * 1024;

function buildElementRows(sortKey: string, rows: Row[]): PipelineRow[] {
  return rows.map((row, element) => ({ sortKey: sortKey + formatSortKeyPart(element, ELEMENT_WIDTH), row }));
}

/** A separate function, so that the closure does not retain the exploded rows. */
function deferElementRows(sortKey: string, buildRows: (() => Row[]) | undefined): (() => PipelineRow[]) | undefined {
  return buildRows && (() => buildElementRows(sortKey, buildRows()));
}

/** The row flow that is common to row and group steps: replicas, sampling, backpressure and the result tables. */
export abstract class TemplateStep extends PipelineNode implements RowConsumer, StepMetrics {
  readonly columns: Column[];
  readonly precomputedColumns: string[];
  readonly isTable = false;
  readonly result: Promise<StepTables>;
  readonly failures: StepMetrics['failures'];
  readonly usageIncludingCached: Usage;
  readonly setup: StepSetup;
  protected readonly passthroughColumns: Column[];
  protected readonly counters: Counts;
  protected readonly subtasks: StepSubtasks;
  readonly #finished = Promise.withResolvers<TableVersion | undefined>();
  /** Opened on first use, because a step may be built only for validation. */
  #writer: TableWriter | undefined;
  readonly #errors: ErrorRows;
  #pendingRowCount = 0;
  #emittedRowCount = 0;
  #openSubtaskCount = 0;
  #burstSubtasks = 0;
  readonly #output: OutputBuffer;
  #inputEnded = false;
  /** Set if it has dropped a row that waits for a batch. No step reads its rows then, and a later pass repeats it. */
  #isPartial = false;
  readonly #hasMoreRows = (): boolean => !this.#inputEnded;

  constructor(setup: StepSetup, inputColumns: Column[], precomputedColumns: string[]) {
    const { step, template, combineTemplate, input, context } = setup;
    super(step.name);
    this.setup = setup;
    const identity = [input.identity, getTemplateIdentity(template), step];
    if (combineTemplate) identity.push(getTemplateIdentity(combineTemplate));
    if (!context.sample && identity.every(Boolean)) this.identity = computeFingerprint(identity, 32);
    const passthroughColumns = step.replicas ? [...inputColumns, REPLICA_COLUMN] : inputColumns;
    this.precomputedColumns = step.replicas ? [...precomputedColumns, REPLICA_COLUMN.name] : precomputedColumns;
    this.passthroughColumns = passthroughColumns;
    this.subtasks = new StepSubtasks(setup, passthroughColumns);
    this.columns = this.subtasks.columns;
    this.counters = this.subtasks.counters;
    this.failures = this.subtasks.failures;
    this.usageIncludingCached = this.subtasks.usageIncludingCached;

    const duplicate = findDuplicateColumn(this.columns);
    if (duplicate)
      throw this.createValidationError(
        `the result would have two columns "${duplicate.name}". Rename one, or nest the answer with "as".`,
      );

    this.#output = new OutputBuffer(this.consumers, context.abort);
    this.#errors = new ErrorRows(this.name, context.tables, passthroughColumns);
    this.result = this.#finished.promise.then(async (restoredTable) => {
      if (this.#isPartial) return {};
      const [table, errors] = await Promise.all([restoredTable ?? this.#getWriter().finish(), this.#errors.finish()]);
      return { table, errors };
    });
  }

  #getWriter(): TableWriter {
    return (this.#writer ??= this.setup.context.tables.createWriter(this.columns));
  }

  abstract getExpectedColumns(): string[];
  abstract expectRows(row: Row, change: number): void;
  abstract getGroupIndex(row: Row): number | undefined;
  abstract push(pipelineRow: PipelineRow): void;
  /** The number of input rows or groups that have no subtask yet. */
  protected abstract countRemainingInputs(): number;

  protected createValidationError(message: string): ValidationError {
    return createStepError(this.setup, message);
  }

  protected checkNames(usedNames: string[], availableNames: string[], scopeDescription: string): void {
    checkNames(this.setup, usedNames, availableNames, scopeDescription);
  }

  protected checkScope(availableNames: string[]): void {
    checkScope(this.setup, this.setup.step.replicas ? [...availableNames, REPLICA_COLUMN.name] : availableNames);
  }

  /**
   * Whether the input at `index` of `total` is in the sample. Indices are evenly spaced, so that the projection is
   * unbiased.
   */
  protected isSampled(index: number, total: number): boolean {
    const { context, input } = this.setup;
    if (!context.sample || !input.isTable) return true;
    return Math.ceil(((index + 1) * context.sample) / total) > Math.ceil((index * context.sample) / total);
  }

  protected getSampleSize(total: number): number {
    return Math.min(total, (this.setup.input.isTable && this.setup.context.sample) || total);
  }

  #countRemainingSubtasks(): number {
    return this.#inputEnded ? 0 : Math.max(0, this.countRemainingInputs()) * (this.setup.step.replicas ?? 1);
  }

  getCounts(): Counts & { models?: StepModels } {
    const { models } = this.subtasks;
    const { expanded, succeeded, failed } = this.counters;
    return {
      ...this.counters,
      pending: expanded - succeeded - failed,
      total: expanded + this.#countRemainingSubtasks(),
      ...(models.length && { models: models.map((entry) => ({ ...entry })) }),
    };
  }

  sampleErrors(): Promise<TableVersion> | undefined {
    return this.#errors.writeSample();
  }

  estimateRowCount(): number {
    return this.#emittedRowCount + this.#pendingRowCount + this.#countRemainingSubtasks();
  }

  getBacklog(): Backlog {
    if (this.#output.drained) return this.#output.drained;
    if (this.#burstSubtasks >= MAX_BURST_SUBTASKS || this.subtasks.burstBytes >= MAX_BURST_BYTES) {
      return setImmediate().then(() => (this.#burstSubtasks = this.subtasks.burstBytes = 0));
    }
    const isBusy = this.#openSubtaskCount >= MIN_OPEN_SUBTASKS || this.subtasks.openBytes >= MIN_OPEN_BYTES;
    return isBusy ? this.setup.context.resolver.waitForCapacity() : undefined;
  }

  protected createReplicas(row: Row): Row[] {
    const { replicas } = this.setup.step;
    return replicas ? Array.from({ length: replicas }, (_, replica) => ({ ...row, replica })) : [row];
  }

  /** Calls `expectRows` on every consumer for each replica of `row`. */
  protected expectDownstreamRows(row: Row, change: number): void {
    if (!this.consumers.length) return;
    for (const replica of this.createReplicas(row))
      for (const consumer of this.consumers) consumer.expectRows(replica, change);
  }

  /** Runs `run` once per replica of an input, and emits the resulting rows. */
  protected runReplicas(sortKey: string, passthrough: Row, run: (passthrough: Row) => Promise<RowsOrFailure>): void {
    if (!this.setup.step.replicas) return this.#emitWhenResolved(sortKey, passthrough, run(passthrough));
    this.createReplicas(passthrough).forEach((row, replica) =>
      this.#emitWhenResolved(this.#buildReplicaSortKey(sortKey, replica), row, run(row)),
    );
  }

  #emitWhenResolved(sortKey: string, row: Row, pendingRows: Promise<RowsOrFailure>): void {
    this.#openSubtaskCount++;
    this.#burstSubtasks++;
    this.#pendingRowCount++;
    pendingRows
      .then((rowsOrFailure) => {
        this.#pendingRowCount--;
        if (Array.isArray(rowsOrFailure)) this.#emitRows(sortKey, row, rowsOrFailure);
        else if (rowsOrFailure.reason === 'BatchPending') this.#isPartial = true;
        else this.#emit({ sortKey, row, error: { ...rowsOrFailure, step: this.name } });
        this.#openSubtaskCount--;
        this.#finishIfDone();
      })
      .catch(this.setup.context.abort);
  }

  /** Emits an input's error row unchanged, once per replica, without counting a subtask. */
  protected forwardErrorRow({ sortKey, row, error }: PipelineRow): void {
    this.createReplicas(row).forEach((replicaRow, replica) =>
      this.#emit({ sortKey: this.#buildReplicaSortKey(sortKey, replica), row: replicaRow, error }),
    );
  }

  #buildReplicaSortKey(sortKey: string, replica: number): string {
    return this.setup.step.replicas ? sortKey + formatSortKeyPart(replica, REPLICA_WIDTH) : sortKey;
  }

  #emitRows(sortKey: string, passthrough: Row, rows: Row[]): void {
    if (!this.setup.step.explode) return this.#emit({ sortKey, row: rows[0]! });
    for (const consumer of this.consumers) consumer.expectRows(passthrough, rows.length - 1);
    const elementRows = buildElementRows(sortKey, rows);
    for (const pipelineRow of elementRows) this.#writeRow(pipelineRow);
    this.#output.deliver(elementRows, deferElementRows(sortKey, this.subtasks.deferRows(rows, passthrough)));
  }

  #emit(pipelineRow: PipelineRow): void {
    this.#writeRow(pipelineRow);
    this.#output.deliver([pipelineRow]);
  }

  #writeRow(pipelineRow: PipelineRow): void {
    this.#emittedRowCount++;
    if (pipelineRow.error) this.#errors.add(pipelineRow as Required<PipelineRow>);
    else this.#getWriter().append(pipelineRow.sortKey, pipelineRow.row);
  }

  protected runSubtask(scope: Row, passthrough: Row, template?: CompiledTemplate): Promise<RowsOrFailure> {
    const group = this.consumers[0]?.getGroupIndex(passthrough);
    const hasLaterSubtasks = this.#countRemainingSubtasks() > 0;
    return this.subtasks.run(scope, passthrough, { group, hasLaterSubtasks, hasMoreRows: this.#hasMoreRows }, template);
  }

  end(): void {
    this.#inputEnded = true;
    this.#finishIfDone();
  }

  #finishIfDone(): void {
    if (!this.#inputEnded || this.#openSubtaskCount) return;
    if (this.#output.drained) {
      this.#output.drained.then(() => this.#finish()).catch(this.setup.context.abort);
    } else this.#finish();
  }

  #finish(): void {
    for (const consumer of this.consumers) consumer.end();
    this.#finished.resolve(undefined);
  }

  /** Uses an earlier run's result instead of reading the input. Downstream steps must be restored too. */
  restoreResult({ table, subtasks, models = [] }: FinishedStep): void {
    const { consumers } = this.setup.input;
    consumers.splice(consumers.indexOf(this), 1);
    Object.assign(this.counters, { expanded: subtasks, succeeded: subtasks, reused: subtasks });
    this.subtasks.models.splice(0, Infinity, ...models.map(({ name, succeeded }) => ({ name, succeeded })));
    this.#emittedRowCount = table.rows;
    this.#inputEnded = true;
    this.#finished.resolve(table);
  }
}
