import type { TableVersion } from '../../api/v1alpha1/table.ts';

/** One side of a match: a table and its compared columns. */
export interface MatchSide {
  table: TableVersion;
  columns: string[];
}

/** One left row. It is valid until the next query is read. */
export interface Query {
  nonNullCount: number;
  /** The indices of the right rows that are likely to be the most similar. */
  candidates: number[];
  /** The sum of the columns' cosine similarities to a right row. */
  computeSimilarity(rightIndex: number): number;
}

/** An index over the right rows' text columns, or over their vector columns. */
export interface Searcher {
  /** By right row. */
  nonNullCounts: Uint8Array;
  /** One for each left row, in table order. */
  queries: AsyncGenerator<Query>;
}
