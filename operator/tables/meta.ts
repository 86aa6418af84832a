import { isDeepStrictEqual } from 'node:util';
import { ApwaError } from '../api/errors.ts';
import type { TableVersion } from '../api/v1alpha1/table.ts';
import { addLineageInputs } from '../store/inventory.ts';
import { keys } from '../store/keys.ts';
import { createUnknownFormatError, ignoreDamage, readJson, writeRecord } from '../store/record.ts';
import type { Store } from '../store/store.ts';

/** Versions the table record, the Parquet file (columns c0, c1, ... in row order) and the digest. */
const FORMAT_VERSION = 1;

/** The query that produced a table, and the digests of its inputs. */
export interface Lineage {
  sql: string;
  inputs: Record<string, string>;
}

export interface TableMeta {
  version: TableVersion;
  lineage?: Lineage;
  /** The checksum of a Parquet file that is known to have this digest. */
  fileChecksum?: string;
}

/** Undefined if the record is missing or damaged. The next write of the table replaces it. */
export async function readMeta(store: Store, digest: string): Promise<TableMeta | undefined> {
  const key = keys.tableMeta(digest);
  const record = await ignoreDamage(readJson<TableMeta & { format: number }>(store, key));
  if (!record) return undefined;
  const { format, ...meta } = record;
  if (format > FORMAT_VERSION) throw createUnknownFormatError(store.locate(key));
  return format === FORMAT_VERSION && keys.tableMeta(meta.version.digest) === key ? meta : undefined;
}

export async function readVersion(store: Store, digest: string): Promise<TableVersion | undefined> {
  return (await readMeta(store, digest))?.version;
}

export function isSameVersion(left: TableVersion, right: TableVersion | undefined): boolean {
  const listColumns = ({ columns }: TableVersion): string[][] => columns.map(({ name, type }) => [name, type]);
  return (
    left.digest === right?.digest &&
    left.rows === right.rows &&
    isDeepStrictEqual(listColumns(left), listColumns(right))
  );
}

/** Resolves to undefined if the caller's role does not allow `operation`. */
export function ignoreForbidden<T>(operation: Promise<T>): Promise<T | undefined> {
  return operation.catch((error: unknown) => {
    if (error instanceof ApwaError && error.reason === 'Forbidden') return undefined;
    throw error;
  });
}

/** The first intact record is kept. Its inputs are older than it is, so lineage has no cycles. */
export async function writeMeta(store: Store, meta: TableMeta): Promise<void> {
  const { digest } = meta.version;
  // A pod that loads a table may read only its inputs. The operator then decides whether to keep the stored record.
  const stored = await ignoreForbidden(readMeta(store, digest));
  const write = (record: TableMeta): Promise<void> =>
    writeRecord(store, keys.tableMeta(digest), { format: FORMAT_VERSION, ...record });
  if (stored && isSameVersion(meta.version, stored.version))
    return stored.fileChecksum ? undefined : write({ ...stored, fileChecksum: meta.fileChecksum });
  // The replacement for a lost record can be newer than tables that were derived from it.
  const ancestors = await ignoreForbidden(addLineageInputs(store, Object.values(meta.lineage?.inputs ?? {})));
  const lineage = ancestors?.has(digest) ? undefined : meta.lineage;
  await write({ ...meta, lineage });
}

/** `location` is the file that is missing or damaged. */
export function createTableLostError(digest: string, location: string = keys.tableMeta(digest)): ApwaError {
  return new ApwaError(
    'TableLost',
    `The store does not hold table ${digest}: ${location} is missing or damaged. Push or load it again, or run the job that made it again, which reuses cached responses.`,
  );
}
