import TinyQueue from 'tinyqueue';
import type { Json } from '../../common/json.ts';
import type { Tables } from '../../tables/tables.ts';
import { NgramVocabulary, type SparseVector } from './ngrams.ts';
import type { MatchSide, Query, Searcher } from './searcher.ts';

/** A search reads its rarest n-grams first and stops after this many postings, so its cost does not grow with the table. */
const MAX_POSTINGS_PER_SEARCH = 20_000;
// The ranking by rare n-grams is approximate, so more candidates than `count` are scored exactly.
const EXTRA_CANDIDATE_COUNT = 200;

/** Compressed sparse rows: row `i` has the entries from `offsets[i]` up to `offsets[i + 1]`. */
interface SparseMatrix {
  offsets: Uint32Array;
  ids: Uint32Array;
  weights: Float32Array;
}

function createMatrix(rowCount: number, entryCount: number): SparseMatrix {
  return {
    offsets: new Uint32Array(rowCount + 1),
    ids: new Uint32Array(entryCount),
    weights: new Float32Array(entryCount),
  };
}

function transposeMatrix({ offsets, ids, weights }: SparseMatrix, columnCount: number): SparseMatrix {
  const transposed = createMatrix(columnCount, ids.length);
  for (const id of ids) transposed.offsets[id + 1]!++;
  for (let id = 0; id < columnCount; id++) transposed.offsets[id + 1]! += transposed.offsets[id]!;
  const nextOffsets = transposed.offsets.slice();
  for (let row = 0; row < offsets.length - 1; row++) {
    for (let entry = offsets[row]!; entry < offsets[row + 1]!; entry++) {
      const offset = nextOffsets[ids[entry]!]!++;
      transposed.ids[offset] = row;
      transposed.weights[offset] = weights[entry]!;
    }
  }
  return transposed;
}

class InvertedIndex {
  readonly #rows: SparseMatrix;
  readonly #postings: SparseMatrix;
  /** By row. All zero between searches. */
  readonly #partialScores: Float32Array;
  readonly #scoredRows = new Uint32Array(MAX_POSTINGS_PER_SEARCH);
  /** The current query's weights, by n-gram. */
  readonly #queryWeights: Float32Array;
  #queryIds: number[] = [];

  constructor(rows: SparseMatrix, ngramCount: number) {
    this.#rows = rows;
    this.#postings = transposeMatrix(rows, ngramCount);
    this.#partialScores = new Float32Array(rows.offsets.length - 1);
    this.#queryWeights = new Float32Array(ngramCount);
  }

  /** Returns the `count` rows with the highest partial scores, and makes `query` the current one. */
  search(query: SparseVector, count: number): number[] {
    for (const id of this.#queryIds) this.#queryWeights[id] = 0;
    this.#queryIds = query.ids;
    query.ids.forEach((id, entry) => (this.#queryWeights[id] = query.weights[entry]!));
    const scoredRows = this.#accumulateScores();
    const scores = this.#partialScores;
    const best = new TinyQueue<number>([], (a, b) => scores[a]! - scores[b]! || b - a);
    let threshold = 0;
    for (const row of scoredRows) {
      if (scores[row]! <= threshold) continue;
      best.push(row);
      if (best.length > count) threshold = scores[best.pop()!]!;
    }
    for (const row of scoredRows) scores[row] = 0;
    return best.data;
  }

  #accumulateScores(): Uint32Array {
    const { offsets, ids: rows, weights } = this.#postings;
    const [scores, scoredRows] = [this.#partialScores, this.#scoredRows];
    const countPostings = (id: number): number => offsets[id + 1]! - offsets[id]!;
    let scoredCount = 0;
    let remainingCount = MAX_POSTINGS_PER_SEARCH;
    for (const id of this.#queryIds.toSorted((a, b) => countPostings(a) - countPostings(b))) {
      const postingCount = Math.min(countPostings(id), remainingCount);
      const queryWeight = this.#queryWeights[id]!;
      for (let entry = offsets[id]!, end = entry + postingCount; entry < end; entry++) {
        const row = rows[entry]!;
        if (scores[row] === 0) scoredRows[scoredCount++] = row;
        scores[row]! += queryWeight * weights[entry]!;
      }
      remainingCount -= postingCount;
    }
    return scoredRows.subarray(0, scoredCount);
  }

  /** The exact dot product of the current query and `row`. */
  computeDot(row: number): number {
    const { offsets, ids, weights } = this.#rows;
    const queryWeights = this.#queryWeights;
    let dot = 0;
    for (let entry = offsets[row]!, end = offsets[row + 1]!; entry < end; entry++)
      dot += queryWeights[ids[entry]!]! * weights[entry]!;
    return dot;
  }
}

async function* readCells(tables: Tables, { table, columns }: MatchSide): AsyncGenerator<Json[]> {
  for await (const rows of tables.readRows(table, { columns }))
    for (const row of rows) yield columns.map((name) => row[name]!);
}

/** Searches an inverted index of n-grams for each left row's `count` most similar right rows. */
export async function createTextSearcher(
  tables: Tables,
  left: MatchSide,
  right: MatchSide,
  count: number,
): Promise<Searcher> {
  const vocabulary = new NgramVocabulary();
  let entryCount = 0;
  for await (const cells of readCells(tables, right)) entryCount += vocabulary.addRow(cells);
  if (left !== right) for await (const cells of readCells(tables, left)) vocabulary.addRow(cells);

  const matrix = createMatrix(right.table.rows, entryCount);
  const nonNullCounts = new Uint8Array(right.table.rows);
  let rowIndex = 0;
  for await (const cells of readCells(tables, right)) {
    const { ids, weights, nonNullCount } = vocabulary.vectorizeRow(cells);
    const offset = matrix.offsets[rowIndex]!;
    matrix.ids.set(ids, offset);
    matrix.weights.set(weights, offset);
    nonNullCounts[rowIndex] = nonNullCount;
    matrix.offsets[++rowIndex] = offset + ids.length;
  }
  const index = new InvertedIndex(matrix, vocabulary.size);

  async function* readQueries(): AsyncGenerator<Query> {
    for await (const cells of readCells(tables, left)) {
      const vector = vocabulary.vectorizeRow(cells);
      yield {
        nonNullCount: vector.nonNullCount,
        candidates: index.search(vector, count + EXTRA_CANDIDATE_COUNT),
        computeSimilarity: (rightIndex) => index.computeDot(rightIndex),
      };
    }
  }
  return { nonNullCounts, queries: readQueries() };
}
