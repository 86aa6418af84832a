import { ValidationError } from '../../api/errors.ts';
import { DEFAULT_TOP_K, type Match } from '../../api/v1alpha1/match.ts';
import type { Column, TableVersion } from '../../api/v1alpha1/table.ts';
import type { Row } from '../../common/json.ts';
import { isBinary, VECTOR_TYPE } from '../../tables/cells.ts';
import type { Tables } from '../../tables/tables.ts';
import { requireColumn } from '../pipeline/columns.ts';
import type { InputLookup, TableOperation } from '../pipeline/table-operation.ts';
import { isVectorColumn } from './embeddings.ts';
import type { MatchSide, Query, Searcher } from './searcher.ts';
import { createTextSearcher } from './text-searcher.ts';

// Weights are 32-bit floats, so further digits would show equal rows as 0.99999994.
const SCORE_SCALE = 1e5;

interface ColumnPair {
  left: string;
  right: string;
  isVector: boolean;
}

interface Candidate {
  rightIndex: number;
  score: number;
}

function pairColumns(spec: Match, getColumns: InputLookup<Column[]>): ColumnPair[] {
  const { left: leftInput, right: rightInput = leftInput, columns, rightColumns = columns } = spec;
  return columns.map((name, index) => {
    const left = requireColumn(name, leftInput, getColumns(leftInput));
    const right = requireColumn(rightColumns[index]!, rightInput, getColumns(rightInput));
    if (isVectorColumn(left) !== isVectorColumn(right) || isBinary(left) || isBinary(right))
      throw new ValidationError(
        'InvalidSteps',
        `cannot compare "${left.name}" (${left.type}) with "${right.name}" (${right.type}). Both must be text, or both vectors.`,
      );
    return { left: left.name, right: right.name, isVector: isVectorColumn(left) };
  });
}

/** `right` is undefined if `left` is matched with itself. */
async function createSearchers(
  tables: Tables,
  pairs: ColumnPair[],
  left: TableVersion,
  right: TableVersion | undefined,
  count: number,
): Promise<Searcher[]> {
  const searchers: Searcher[] = [];
  for (const [isVector, group] of Map.groupBy(pairs, (pair) => pair.isVector)) {
    const leftSide: MatchSide = { table: left, columns: group.map((pair) => pair.left) };
    const rightSide = right ? { table: right, columns: group.map((pair) => pair.right) } : leftSide;
    const createSearcher = isVector ? (await import('./vector-searcher.ts')).createVectorSearcher : createTextSearcher;
    searchers.push(await createSearcher(tables, leftSide, rightSide, count));
  }
  return searchers;
}

/** The score is the cosine of the rows' concatenated unit vectors: the mean over the columns, if none is null. */
function rankCandidates(queries: Query[], searchers: Searcher[]): Candidate[] {
  const leftCount = queries.reduce((sum, { nonNullCount }) => sum + nonNullCount, 0);
  return Array.from(new Set(queries.flatMap(({ candidates }) => candidates)), (rightIndex) => {
    const rightCount = searchers.reduce((sum, { nonNullCounts }) => sum + nonNullCounts[rightIndex]!, 0);
    const similarity = queries.reduce((sum, query) => sum + query.computeSimilarity(rightIndex), 0);
    return {
      rightIndex,
      score: Math.round((similarity / Math.sqrt(leftCount * rightCount)) * SCORE_SCALE) / SCORE_SCALE,
    };
  }).sort((a, b) => b.score - a.score || a.rightIndex - b.rightIndex);
}

/**
 * In a self-match, a large group of equal rows would take all of its members' slots, and no pair would connect it to its
 * variants. So one score takes at most a quarter of the slots, unless they would stay empty.
 */
function selectDiverseCandidates(ranked: Candidate[], topK: number): Candidate[] {
  const maxTieCount = Math.ceil(topK / 4);
  const isSurplus = (index: number): number => Number(ranked[index - maxTieCount]?.score === ranked[index]!.score);
  return [...ranked.keys()]
    .sort((a, b) => isSurplus(a) - isSurplus(b))
    .slice(0, topK)
    .sort((a, b) => a - b)
    .map((index) => ranked[index]!);
}

/** Vectors are left out, because each would be copied into every pair. */
function listCopiedColumns(columns: Column[], comparedVectors: string[]): Column[] {
  return columns.filter(({ name, type }) => type !== VECTOR_TYPE && !comparedVectors.includes(name));
}

function prefixColumns(prefix: string, columns: Column[]): Column[] {
  return columns.map((column) => ({ ...column, name: prefix + column.name }));
}

/** Yields the cells of `columns` under their names with `prefix`. */
async function* readPrefixedRows(
  tables: Tables,
  table: TableVersion,
  columns: Column[],
  prefix: string,
): AsyncGenerator<Row> {
  const names = columns.map(({ name }) => name);
  for await (const rows of tables.readRows(table, { columns: names }))
    for (const row of rows) yield Object.fromEntries(names.map((name) => [prefix + name, row[name]!]));
}

/** Finds each left row's most similar right rows. */
export function bindMatch(spec: Match, getColumns: InputLookup<Column[]>, tables: Tables): TableOperation {
  const { topK = DEFAULT_TOP_K, minScore = -Infinity } = spec;
  const pairs = pairColumns(spec, getColumns);
  const listVectorNames = (side: 'left' | 'right'): string[] =>
    pairs.flatMap((pair) => (pair.isVector ? pair[side] : []));
  const leftColumns = listCopiedColumns(getColumns(spec.left), listVectorNames('left'));
  const rightColumns = listCopiedColumns(getColumns(spec.right ?? spec.left), listVectorNames('right'));
  const columns = [
    ...prefixColumns('left_', leftColumns),
    ...prefixColumns('right_', rightColumns),
    { name: 'score', type: 'DOUBLE' },
    { name: 'rank', type: 'BIGINT' },
  ];

  async function run(getTable: InputLookup<TableVersion>): Promise<TableVersion> {
    const left = getTable(spec.left);
    const right = spec.right === undefined ? undefined : getTable(spec.right);
    // A row of a self-match also finds itself.
    const searchers = await createSearchers(tables, pairs, left, right, topK + 1);
    await using stack = new AsyncDisposableStack();
    for (const { queries } of searchers) stack.use(queries);

    const rightRows = tables.createWriter(prefixColumns('right_', rightColumns));
    const rightHandles: number[] = [];
    for await (const row of readPrefixedRows(tables, right ?? left, rightColumns, 'right_'))
      rightHandles.push(rightRows.append('', row));

    const writer = tables.createWriter(columns);
    /** For a self-match, the candidates of the earlier rows, `topK` slots each. */
    const earlierCandidates = new Int32Array(right ? 0 : left.rows * topK).fill(-1);
    let leftIndex = 0;
    for await (const leftRow of readPrefixedRows(tables, left, leftColumns, 'left_')) {
      const queries: Query[] = [];
      for (const searcher of searchers) queries.push((await searcher.queries.next()).value as Query);
      const ranked = rankCandidates(queries, searchers).filter(
        ({ rightIndex, score }) => score >= minScore && (right || rightIndex !== leftIndex),
      );
      const candidates = right ? ranked.slice(0, topK) : selectDiverseCandidates(ranked, topK);
      for (const [index, { rightIndex, score }] of candidates.entries()) {
        if (!right) {
          earlierCandidates[leftIndex * topK + index] = rightIndex;
          if (earlierCandidates.subarray(rightIndex * topK, (rightIndex + 1) * topK).includes(leftIndex)) continue;
        }
        writer.append('', { ...leftRow, ...rightRows.read(rightHandles[rightIndex]!), score, rank: index + 1 });
      }
      leftIndex++;
    }
    return writer.finish();
  }
  return { columns, run };
}
