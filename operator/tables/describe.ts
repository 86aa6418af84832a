import type { Column, TableVersion } from '../api/v1alpha1/table.ts';
import { BYTES_PER_TOKEN } from '../common/text.ts';
import type { Database } from './database.ts';
import type { Relation } from './sql.ts';

export interface ColumnDescription extends Column {
  nulls: number;
  /** The number of distinct non-null values. */
  distinct: number;
  /** The length of a cell's text in characters. Zero if every cell is null. */
  length: { min: number; mean: number; max: number };
  /** Estimates for the whole column and for its largest cell. */
  tokens: { total: number; max: number };
}

/** A table's statistics. They include no cell. */
export interface TableDescription {
  digest: string;
  rows: number;
  tokens: number;
  columns: ColumnDescription[];
}

export async function describeTable(
  database: Database,
  { digest, rows }: TableVersion,
  { fields, from }: Relation,
): Promise<TableDescription> {
  const columns: ColumnDescription[] = [];
  // One query per column, over hashes instead of cells, keeps memory bounded for any table width.
  for (const { name, type, sql } of fields) {
    const [aggregates = []] = await database.queryRows(`
      SELECT count(cell), count(DISTINCT hash(cell)) FILTER (cell IS NOT NULL),
        min(length(cell)), round(avg(length(cell)), 1), max(length(cell)),
        ceil(sum(strlen(cell)) / ${BYTES_PER_TOKEN}), ceil(max(strlen(cell)) / ${BYTES_PER_TOKEN})
      FROM (SELECT ${sql}::VARCHAR AS cell FROM ${from})`);
    const [nonNullCount = 0, distinct = 0, min = 0, mean = 0, max = 0, totalTokens = 0, maxTokens = 0] =
      aggregates.map(Number);
    const tokens = { total: totalTokens, max: maxTokens };
    columns.push({ name, type, nulls: rows - nonNullCount, distinct, length: { min, mean, max }, tokens });
  }
  return { digest, rows, tokens: columns.reduce((sum, { tokens }) => sum + tokens.total, 0), columns };
}
