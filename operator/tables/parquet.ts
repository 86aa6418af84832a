import { createHash } from 'node:crypto';
import { createReadStream } from 'node:fs';
import { rm } from 'node:fs/promises';
import { ApwaError } from '../api/errors.ts';
import type { Column, TableVersion } from '../api/v1alpha1/table.ts';
import { computeStreamChecksum } from '../store/record.ts';
import { toStorableField } from './cells.ts';
import type { Database } from './database.ts';
import { checkColumnCount, createRowTooLargeError, MAX_ROW_BYTES } from './limits.ts';
import { ScratchSpace } from './scratch-space.ts';
import { buildParquetScanSql, LINES_COPY_OPTIONS, quoteLiteral, type Relation } from './sql.ts';

/** A table in a scratch file, not yet in the store. */
export interface StagedTable {
  path: string;
  rows: number;
  columns: Column[];
}

// Small row groups bound memory and spread a small table over the threads. With a small dictionary limit, the writer
// falls back to plain encoding early for free text.
export const PARQUET_COPY_OPTIONS = `FORMAT parquet, ROW_GROUP_SIZE_BYTES '4MB', DICTIONARY_SIZE_LIMIT 256, WRITE_BLOOM_FILTER false,
  USE_TMP_FILE false`;

export async function stageTable(
  database: Database,
  relation: Relation,
  path: string,
  signal?: AbortSignal,
): Promise<StagedTable> {
  checkColumnCount(relation.fields.length, 'The table');
  const fields = relation.fields.map(toStorableField);
  const selectList = fields.map(({ sql }, index) => `${sql} AS c${index}`).join(', ') || 'NULL::BOOLEAN AS c0';
  const copySql = `COPY (SELECT ${selectList} FROM ${relation.from}) TO ${quoteLiteral(path)} (${PARQUET_COPY_OPTIONS})`;
  const [[rowCount] = []] = await database.queryRows(copySql, signal);
  return { path, rows: Number(rowCount), columns: fields.map(({ name, type }) => ({ name, type })) };
}

/**
 * The digest is SHA-256 over the columns as JSON pairs and then each row's SHA-256 as a line of hex. A row is its cells, each as
 * `<bytes>:<text>` or `-` for null. So it depends on no Parquet writer, and the rows are hashed in parallel.
 */
export async function computeVersion(
  database: Database,
  { path, rows, columns }: StagedTable,
  hashesPath: string = `${path}.hashes`,
): Promise<TableVersion> {
  const texts = columns.map((_, index) => `c${index}::VARCHAR`);
  const cells = texts.map((text) => `coalesce(strlen(${text})::VARCHAR || ':', '-'), ${text}, `).join('');
  const selectSql = `SELECT sha256(concat(${cells}'')) FROM ${buildParquetScanSql(path)}
    WHERE list_sum([${texts.map((text) => `strlen(${text}), `).join('')}0]) <= ${MAX_ROW_BYTES}`;
  const hash = createHash('sha256').update(JSON.stringify(columns.map(({ name, type }) => [name, type])));
  // COPY to a file exports a million hashes several times faster than a result set does.
  const [[hashedRowCount] = []] = await database.queryRows(
    `COPY (${selectSql}) TO ${quoteLiteral(hashesPath)} (${LINES_COPY_OPTIONS})`,
  );
  if (Number(hashedRowCount) !== rows) throw createRowTooLargeError('A row');
  for await (const bytes of createReadStream(hashesPath, { highWaterMark: 2 ** 20 })) hash.update(bytes as Buffer);
  await rm(hashesPath);
  return { digest: `sha256:${hash.digest('hex')}`, rows, columns };
}

// DuckDB reports these only as text. They do not indicate that the file is damaged.
const ENVIRONMENT_ERROR = /No space left on device|Disk quota exceeded|Too many open files|Permission denied/;

export function computeFileChecksum(path: string): Promise<string> {
  return computeStreamChecksum(createReadStream(path, { highWaterMark: 2 ** 20 }));
}

/** Whether the Parquet file at `path` holds the rows of `table`. It decodes and hashes every row. */
export async function matchesDigest(path: string, table: TableVersion, scratchDirectory: string): Promise<boolean> {
  // A malformed file can invalidate the database that reads it.
  const scratch = new ScratchSpace(scratchDirectory);
  try {
    const { digest } = await computeVersion(await scratch.getDatabase(), { ...table, path }, scratch.createPath());
    return digest === table.digest;
  } catch (error) {
    const cause = ENVIRONMENT_ERROR.exec((error as Error).message)?.[0];
    if (cause) throw new ApwaError('StoreUnavailable', `Cannot verify table ${table.digest}: ${cause}.`);
    return false;
  } finally {
    await scratch.close();
  }
}
