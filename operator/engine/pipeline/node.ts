import type { SubtaskFailure } from '../../agents/subtask.ts';
import type { StepTables } from '../../api/internal/run.ts';
import type { Counts } from '../../api/v1alpha1/status.ts';
import type { Column, TableVersion } from '../../api/v1alpha1/table.ts';
import type { Row } from '../../common/json.ts';
import type { Tables } from '../../tables/tables.ts';
import type { SubtaskResolver } from '../resolver.ts';
import type { Backlog } from './backpressure.ts';
import type { FailureCounts } from './error-rows.ts';
import type { StepOptimizer } from './optimized-step.ts';

export interface RowError extends SubtaskFailure {
  step: string;
}

/** A row in transit between steps. `sortKey` gives its table order, which can differ from its arrival order. */
export interface PipelineRow {
  sortKey: string;
  row: Row;
  error?: RowError;
}

/** Formats one fixed-width part of a `sortKey`. A subtask's rows append their part to the key of its input row. */
export function formatSortKeyPart(index: number, width: number): string {
  return index.toString(36).padStart(width, '0');
}

/**
 * A step's interface to its input. The input calls `expectRows` with each row's precomputed columns before it pushes the
 * row, so that a group can detect that it is complete while other rows of the table are still pending.
 */
export interface RowConsumer {
  /** The columns that this step or a downstream step needs in `expectRows`. */
  getExpectedColumns(): string[];
  /** Adds `change`, which can be negative, to the number of pending rows with the column values of `row`. */
  expectRows(row: Row, change: number): void;
  /** The index of the downstream group that contains `row`, if its key columns are precomputed. */
  getGroupIndex(row: Row): number | undefined;
  /** Returns a promise to await before the next `push` if this step or a downstream step is at capacity. */
  getBacklog(): Backlog;
  push(row: PipelineRow): void;
  end(): void;
}

export interface PipelineContext {
  tables: Tables;
  resolver: SubtaskResolver;
  optimizer?: StepOptimizer;
  sample?: number;
  /** Fails the whole pipeline with an error that is not specific to a row. */
  abort: (error: unknown) => void;
}

export function createEmptyCounts(): Counts {
  return { expanded: 0, succeeded: 0, failed: 0, pending: 0, reused: 0, skipped: 0, total: 0 };
}

/** A table or a step whose rows other steps can read. */
export abstract class PipelineNode {
  abstract readonly columns: Column[];
  /** The columns whose values do not depend on a response, and which it passes to `expectRows`. */
  abstract readonly precomputedColumns: string[];
  /** Whether its rows come from a stored table. Sampling applies only to steps that read such a node. */
  abstract readonly isTable: boolean;
  abstract readonly result: Promise<StepTables>;
  /** A hash that is equal in two runs only if the rows are. Undefined if that is unknown before they are computed. */
  identity: string | undefined;
  readonly name: string;
  readonly consumers: RowConsumer[] = [];

  constructor(name: string) {
    this.name = name;
  }

  /** The current estimate of its output row count. */
  abstract estimateRowCount(): number;
  /** The number of rows in a full run per row in this sampled run. */
  abstract getSampleScale(): number;
}

/** The counters and failures of a node that is a step. */
export interface StepMetrics {
  readonly name: string;
  getCounts(): Counts;
  sampleErrors(): Promise<TableVersion> | undefined;
  readonly failures: FailureCounts;
}

export function getColumnsByName(nodes: PipelineNode[]): Record<string, Column[]> {
  return Object.fromEntries(nodes.map(({ name, columns }) => [name, columns]));
}
