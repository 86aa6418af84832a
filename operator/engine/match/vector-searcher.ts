import { hash } from 'node:crypto';
import { Index, type Matches, MetricKind, ScalarKind } from 'usearch';
import { computeDot } from '../../common/vector.ts';
import type { Tables } from '../../tables/tables.ts';
import { findDimensions, readEmbeddings } from './embeddings.ts';
import type { MatchSide, Query, Searcher } from './searcher.ts';

// With several threads, the graph would depend on their timing.
const THREAD_COUNT = 1;
// The index ranks 8-bit vectors, so more candidates than `count` are scored exactly.
const EXTRA_CANDIDATE_COUNT = 10;

/** Searches a hierarchical navigable small world (HNSW) graph for each left row's `count` nearest right rows. */
export async function createVectorSearcher(
  tables: Tables,
  left: MatchSide,
  right: MatchSide,
  count: number,
): Promise<Searcher> {
  const dimensions = await findDimensions(tables, right.table, right.columns);
  const dimension = dimensions.reduce((sum, columnDimension) => sum + columnDimension);
  const index = new Index({
    dimensions: dimension || 1,
    metric: MetricKind.Cos,
    quantization: ScalarKind.I8,
    connectivity: 16,
    expansion_add: 48,
    expansion_search: 48,
    multi: false,
  });
  const vectors = new Float32Array(right.table.rows * dimension);
  const nonNullCounts = new Uint8Array(right.table.rows);
  // Many equal vectors would fill each other's links and disconnect the graph, so only the first is indexed.
  const firstRowByHash = new Map<string, number>();
  const duplicatesByRow = new Map<number, number[]>();
  let rowIndex = -1;
  for await (const { values, nonNullCount } of readEmbeddings(tables, right.table, right.columns, dimensions)) {
    vectors.set(values, ++rowIndex * dimension);
    nonNullCounts[rowIndex] = nonNullCount;
    if (!nonNullCount) continue;
    const firstRow = firstRowByHash.getOrInsert(hash('sha1', values, 'base64'), rowIndex);
    if (firstRow === rowIndex) index.add(BigInt(rowIndex), values, THREAD_COUNT);
    else duplicatesByRow.getOrInsert(firstRow, []).push(rowIndex);
  }
  firstRowByHash.clear();

  function findCandidates(values: Float32Array): number[] {
    const { keys } = index.search(values, count + EXTRA_CANDIDATE_COUNT, THREAD_COUNT) as Matches;
    return Array.from(keys, Number).flatMap((row) => [row, ...(duplicatesByRow.get(row)?.slice(0, count) ?? [])]);
  }

  async function* readQueries(): AsyncGenerator<Query> {
    for await (const { values, nonNullCount } of readEmbeddings(tables, left.table, left.columns, dimensions)) {
      yield {
        nonNullCount,
        candidates: nonNullCount ? findCandidates(values) : [],
        computeSimilarity: (rightIndex) => computeDot(values, vectors, rightIndex * dimension),
      };
    }
  }
  return { nonNullCounts, queries: readQueries() };
}
