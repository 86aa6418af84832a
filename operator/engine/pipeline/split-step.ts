import type { StepTables } from '../../api/internal/run.ts';
import type { Step } from '../../api/v1alpha1/job.ts';
import type { Counts } from '../../api/v1alpha1/status.ts';
import type { Column, TableVersion } from '../../api/v1alpha1/table.ts';
import type { Row } from '../../common/json.ts';
import type { TableWriter } from '../../tables/tables.ts';
import { RowSplitter } from '../split/row-splitter.ts';
import { type Backlog, OutputBuffer } from './backpressure.ts';
import { ErrorRows } from './error-rows.ts';
import {
  createEmptyCounts,
  formatSortKeyPart,
  type PipelineContext,
  PipelineNode,
  type PipelineRow,
  type RowConsumer,
  type StepMetrics,
} from './node.ts';

const CHUNK_WIDTH = 5;

/**
 * Splits each row of a template step as it arrives. A stored table is split by a TableStep instead, so that a sample is
 * drawn from its chunks and their number is known before the first request.
 */
export class SplitStep extends PipelineNode implements RowConsumer, StepMetrics {
  readonly columns: Column[];
  readonly precomputedColumns: string[];
  readonly isTable = false;
  readonly result: Promise<StepTables>;
  readonly failures: StepMetrics['failures'] = new Map();
  readonly #step: Step;
  readonly #input: PipelineNode;
  readonly #context: PipelineContext;
  readonly #splitter: RowSplitter;
  readonly #output: OutputBuffer;
  readonly #errors: ErrorRows;
  readonly #counts = createEmptyCounts();
  readonly #finished = Promise.withResolvers<void>();
  #writer: TableWriter | undefined;
  /** The number of rows emitted, minus the number of rows pushed. */
  #addedRowCount = 0;

  constructor(step: Step, input: PipelineNode, context: PipelineContext) {
    super(step.name);
    this.#step = step;
    this.#input = input;
    this.#context = context;
    this.#splitter = new RowSplitter(step.split!, input.columns);
    this.columns = this.#splitter.columns;
    this.precomputedColumns = input.precomputedColumns.filter((name) => name !== step.split!.column);
    this.#output = new OutputBuffer(this.consumers, context.abort);
    this.#errors = new ErrorRows(this.name, context.tables, input.columns);
    this.result = this.#finished.promise.then(async () => {
      const [table, errors] = await Promise.all([this.#getWriter().finish(), this.#errors.finish()]);
      return { table, errors };
    });
  }

  #getWriter(): TableWriter {
    return (this.#writer ??= this.#context.tables.createWriter(this.columns));
  }

  getExpectedColumns(): string[] {
    return this.consumers.flatMap((consumer) => consumer.getExpectedColumns());
  }

  expectRows(row: Row, change: number): void {
    for (const consumer of this.consumers) consumer.expectRows(row, change);
  }

  getGroupIndex(row: Row): number | undefined {
    return this.consumers[0]?.getGroupIndex(row);
  }

  getBacklog(): Backlog {
    return this.#output.drained;
  }

  push(inputRow: PipelineRow): void {
    const rows = inputRow.error ? this.#handleErrorRow(inputRow as Required<PipelineRow>) : this.#writeChunks(inputRow);
    this.#addedRowCount += rows.length - 1;
    if (rows.length !== 1) this.expectRows(inputRow.row, rows.length - 1);
    this.#output.deliver(rows);
  }

  #handleErrorRow(errorRow: Required<PipelineRow>): PipelineRow[] {
    if (this.#step.failedInputs === 'Skip') {
      this.#counts.skipped++;
      return [];
    }
    this.#errors.add(errorRow);
    return [errorRow];
  }

  #writeChunks(inputRow: PipelineRow): PipelineRow[] {
    return Array.from(this.#splitter.splitRow(inputRow.row), (row, chunk) => {
      const sortKey = inputRow.sortKey + formatSortKeyPart(chunk, CHUNK_WIDTH);
      this.#getWriter().append(sortKey, row);
      return { sortKey, row };
    });
  }

  end(): void {
    Promise.resolve(this.#output.drained)
      .then(() => {
        for (const consumer of this.consumers) consumer.end();
        this.#finished.resolve();
      })
      .catch(this.#context.abort);
  }

  getCounts(): Counts {
    return { ...this.#counts };
  }

  sampleErrors(): Promise<TableVersion> | undefined {
    return this.#errors.writeSample();
  }

  estimateRowCount(): number {
    return this.#input.estimateRowCount() + this.#addedRowCount;
  }

  getSampleScale(): number {
    return this.#input.getSampleScale();
  }
}
