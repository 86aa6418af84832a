import type { ErrorInfo } from '../../api/errors.ts';
import type { OutputRows } from '../../api/internal/run.ts';
import type { Column, TableVersion } from '../../api/v1alpha1/table.ts';
import type { Row } from '../../common/json.ts';
import type { Tables, TableWriter } from '../../tables/tables.ts';
import { createRowSizeCheck } from '../../tables/writer.ts';
import type { PipelineRow } from './node.ts';
import type { StepFailure } from './pipeline.ts';

export const ERROR_COLUMN = '_error';
/** The provider's or the model's error text. It can quote any cell, so outputs omit it. */
export const DETAIL_COLUMN = '_detail';
export const PROMPT_COLUMN = '_prompt';
/** The id of the subtask's transcript, if it used tools. */
export const SUBTASK_COLUMN = '_subtask';
export const ERROR_COLUMNS = [ERROR_COLUMN, DETAIL_COLUMN, PROMPT_COLUMN, SUBTASK_COLUMN];

const MAX_SAMPLES_PER_REASON = 20;

/** The failed rows of one step. */
export class ErrorRows {
  readonly #createWriter: () => TableWriter;
  readonly #isRowTooLarge: (row: Row) => boolean;
  readonly #step: string;
  #writer: TableWriter | undefined;
  readonly #samplesByReason = new Map<string, { sortKey: string; handle: number }[]>();
  #sampleTable: Promise<TableVersion> | undefined;

  constructor(step: string, tables: Tables, inputColumns: Column[]) {
    this.#step = step;
    const errorColumns = ERROR_COLUMNS.map((name) => ({ name, type: name === ERROR_COLUMN ? 'JSON' : 'VARCHAR' }));
    // The input can itself be a file of error rows that is being retried.
    const passthroughColumns = inputColumns.filter(({ name }) => !ERROR_COLUMNS.includes(name));
    this.#createWriter = () => tables.createWriter([...passthroughColumns, ...errorColumns]);
    this.#isRowTooLarge = createRowSizeCheck([...passthroughColumns, ...errorColumns]);
  }

  add({ sortKey, row, error }: Required<PipelineRow>): void {
    const { step, reason, message, detail = null, prompt = null, subtask = null } = error;
    const cells: Row = {
      ...row,
      [ERROR_COLUMN]: { step, reason, message },
      [DETAIL_COLUMN]: detail,
      [PROMPT_COLUMN]: prompt,
      [SUBTASK_COLUMN]: subtask,
    };
    // Set the largest cells to null until the row fits the size limit, so that its error is still recorded.
    while (this.#isRowTooLarge(cells)) {
      const sizes = Object.entries(cells).map(([name, cell]) => ({ name, size: JSON.stringify(cell).length }));
      cells[sizes.reduce((a, b) => (b.size > a.size ? b : a)).name] = null;
    }
    const handle = (this.#writer ??= this.#createWriter()).append(sortKey, cells);
    const samples = this.#samplesByReason.get(reason) ?? [];
    if (step !== this.#step || samples.length >= MAX_SAMPLES_PER_REASON) return;
    this.#samplesByReason.set(reason, [...samples, { sortKey, handle }]);
    this.#sampleTable = undefined;
  }

  /** Returns up to `MAX_SAMPLES_PER_REASON` rows per reason that failed in this step, not upstream. */
  writeSample(): Promise<TableVersion> | undefined {
    if (this.#sampleTable || !this.#samplesByReason.size) return this.#sampleTable;
    const writer = this.#createWriter();
    for (const { sortKey, handle } of [...this.#samplesByReason.values()].flat())
      writer.append(sortKey, this.#writer!.read(handle));
    return (this.#sampleTable = writer.finish());
  }

  async finish(): Promise<TableVersion | undefined> {
    // Rows cannot be read from a writer that has finished.
    this.#samplesByReason.clear();
    return (this.#sampleTable = this.#writer?.finish());
  }
}

export const MAX_MESSAGES_PER_REASON = 20;
const OVERFLOW_MESSAGE = `Other messages than the first ${MAX_MESSAGES_PER_REASON}. Each error row has its own.`;

/** The number of failed subtasks per distinct reason and message. */
export type FailureCounts = Map<string, ErrorInfo & { count: number }>;

/** Messages can hold indices and counts, so those beyond `MAX_MESSAGES_PER_REASON` share one entry. */
export function countFailure(counts: FailureCounts, { reason, message }: ErrorInfo): void {
  const isFull = (): boolean =>
    counts.values().reduce((sum, entry) => sum + Number(entry.reason === reason), 0) >= MAX_MESSAGES_PER_REASON;
  if (!counts.has(`${reason} ${message}`) && isFull()) message = OVERFLOW_MESSAGE;
  counts.getOrInsert(`${reason} ${message}`, { reason, count: 0, message }).count++;
}

const MAX_LISTED_FAILURES = 3;

export function countFailed(failures: StepFailure[]): number {
  return failures.reduce((sum, { count }) => sum + count, 0);
}

export function summarizeFailures(failures: StepFailure[]): string {
  // InputFailed is a consequence of another failure, so it sorts last.
  const getRank = ({ reason, count }: StepFailure): number => (reason === 'InputFailed' ? 0 : count);
  const sorted = failures.toSorted((a, b) => getRank(b) - getRank(a));
  // The most frequent message of each step and reason comes first, so that one reason's variants hide no other reason.
  const mostFrequent = [...Map.groupBy(sorted, ({ step, reason }) => `${reason} ${step}`).values()].flatMap(
    ([first]) => (getRank(first!) ? first! : []),
  );
  const ranked = [...new Set([...mostFrequent, ...sorted])];
  const listed = ranked
    .slice(0, MAX_LISTED_FAILURES)
    .map(({ count, reason, step, message }) => `${count} ${reason} in step "${step}": ${message}`);
  const omitted = [...Map.groupBy(ranked.slice(MAX_LISTED_FAILURES), ({ reason }) => reason)].map(
    ([reason, entries]) => `${countFailed(entries)} ${reason}`,
  );
  return [...listed, ...(omitted.length ? [`With other messages: ${omitted.join(', ')}.`] : [])].join(' ');
}

/** Returns the reason that the outputs must not be published, or undefined if they can be. */
export function getFailureReason(
  failures: StepFailure[],
  tolerateFailures: number,
  outputs: Record<string, OutputRows>,
): ErrorInfo | undefined {
  const failed = countFailed(failures);
  if (failed > tolerateFailures) {
    const toleranceText = tolerateFailures ? `, and ${tolerateFailures} may` : '';
    return {
      reason: 'SubtasksFailed',
      message: `${failed} ${failed === 1 ? 'subtask' : 'subtasks'} failed${toleranceText}. ${summarizeFailures(failures)}`,
    };
  }
  const violationMessages = Object.entries(outputs).flatMap(([name, { violations = [] }]) =>
    violations.map(({ message }) => `Output "${name}" breaks its contract. ${message}.`),
  );
  return violationMessages.length
    ? { reason: 'ContractViolated', message: violationMessages.slice(0, MAX_LISTED_FAILURES).join(' ') }
    : undefined;
}
