import { writeFile } from 'node:fs/promises';
import { brotliDecompressSync, gunzipSync, zstdDecompressSync } from 'node:zlib';
import { ValidationError } from '../../api/errors.ts';
import type { ScratchSpace } from '../scratch-space.ts';
import { buildSpoolCellSql } from '../spool.ts';
import { aliasColumnsByPosition, type FileRelation, quoteExactPath } from '../sql.ts';
import { isCompressed, readByteChunks, type SourceFile } from './file.ts';

export async function scanParquet(scratch: ScratchSpace, sources: SourceFile[]): Promise<FileRelation> {
  const files: SourceFile[] = [];
  for (const source of sources) {
    const path = isCompressed(source) ? scratch.createPath() : source.path;
    if (isCompressed(source)) await writeFile(path, readByteChunks(source));
    files.push({ name: source.name, path });
  }
  const database = await scratch.getDatabase();
  const paths = `[${files.map(({ path }) => quoteExactPath(path)).join(', ')}]`;
  const scan = `read_parquet(${paths}, union_by_name = true, hive_partitioning = false)`;
  const relation = {
    ...aliasColumnsByPosition(await database.describeColumns(`FROM ${scan}`), scan),
    fileIndex: 'file_index',
  };
  return restoreWideDecimals(scratch, relation, files, paths);
}

/** DuckDB reads a Parquet decimal of a higher precision, such as BigQuery's BIGNUMERIC, as a DOUBLE. */
const MAX_PRECISION = 38;

const DECOMPRESSORS = {
  GZIP: (bytes: Uint8Array): Uint8Array => gunzipSync(bytes),
  ZSTD: (bytes: Uint8Array): Uint8Array => zstdDecompressSync(bytes),
  BROTLI: (bytes: Uint8Array): Uint8Array => brotliDecompressSync(bytes),
};

function createUnsupportedError(fileName: string, columnName: string, cause: string): ValidationError {
  return new ValidationError(
    'UnsupportedDecimal',
    `In ${fileName}, "${columnName}" is a decimal of more than ${MAX_PRECISION} digits and ${cause}, so it cannot ` +
      `be read exactly. Write it as a string, or with a precision of at most ${MAX_PRECISION}.`,
  );
}

type SchemaRow = [path: string, name: string, childCount: number, precision: number];

/** The lowercase names of the wide decimal columns. `schemaRows` has each file's schema tree in depth-first order. */
function findWideColumns(schemaRows: SchemaRow[], files: SourceFile[]): string[] {
  const names = new Set<string>();
  const ancestors: { name: string; remainingChildCount: number }[] = [];
  for (const [path, name, childCount, precision] of schemaRows) {
    while (ancestors.at(-1)?.remainingChildCount === 0) ancestors.pop();
    if (precision > MAX_PRECISION) {
      if (ancestors.length > 1) {
        const fileName = (files.find((file) => file.path === path) ?? files[0]!).name;
        throw createUnsupportedError(fileName, name, `is nested in "${ancestors[1]!.name}"`);
      }
      names.add(name.toLowerCase());
    }
    if (ancestors.length > 0) ancestors.at(-1)!.remainingChildCount--;
    ancestors.push({ name, remainingChildCount: childCount });
  }
  return [...names];
}

/** `bytes` is the unscaled value in big-endian two's complement. */
function formatDecimal(bytes: Uint8Array, scale: number): string {
  const unscaled = BigInt.asIntN(bytes.length * 8, BigInt(`0x0${Buffer.from(bytes).toString('hex')}`));
  const digits = String(unscaled < 0n ? -unscaled : unscaled).padStart(scale + 1, '0');
  return `${unscaled < 0n ? '-' : ''}${scale ? `${digits.slice(0, -scale)}.${digits.slice(-scale)}` : digits}`;
}

/** The exact text of the top-level decimal columns `names`, for each row of a file. */
async function* readDecimalRows(file: SourceFile, names: string[]): AsyncGenerator<(string | null)[]> {
  const { asyncBufferFromFile, parquetMetadataAsync, parquetReadObjects, parquetSchema } = await import('hyparquet');
  const buffer = await asyncBufferFromFile(file.path);
  const metadata = await parquetMetadataAsync(buffer);
  const topLevel = parquetSchema(metadata).children.map(({ element }) => element);
  const elements = names.map((name) => topLevel.find((element) => element.name.toLowerCase() === name.toLowerCase()));
  const presentElements = elements.filter((element) => element !== undefined);
  for (const element of presentElements) {
    if (element.converted_type !== 'DECIMAL' || !element.type?.endsWith('BYTE_ARRAY')) {
      throw createUnsupportedError('the source', element.name, `has another type in ${file.name}`);
    }
    // Without these annotations, the library returns the bytes instead of a rounded number.
    delete element.converted_type;
    delete element.logical_type;
  }
  const columns = presentElements.map(({ name }) => name);
  const options = { file: buffer, metadata, columns, compressors: DECOMPRESSORS, utf8: false };
  let rowStart = 0;
  for (const rowGroup of metadata.row_groups) {
    const rowEnd = rowStart + Number(rowGroup.num_rows);
    const rows =
      columns.length > 0 && rowEnd > rowStart ? await parquetReadObjects({ ...options, rowStart, rowEnd }) : [];
    for (let index = 0; index < rowEnd - rowStart; index++) {
      yield elements.map((element) => {
        const bytes = element && (rows[index]![element.name] as Uint8Array | null);
        return bytes ? formatDecimal(bytes, element.scale ?? 0) : null;
      });
    }
    rowStart = rowEnd;
  }
}

/**
 * Replaces the columns that DuckDB would round with their exact values: a DECIMAL if all of them fit one, and otherwise
 * JSON numbers. `paths` is the SQL list of the files' paths.
 */
async function restoreWideDecimals(
  scratch: ScratchSpace,
  relation: FileRelation,
  files: SourceFile[],
  paths: string,
): Promise<FileRelation> {
  if (!relation.fields.some(({ type }) => type.includes('DOUBLE'))) return relation;
  const database = await scratch.getDatabase();
  const schemaRows = await database.queryRows(`
    SELECT file_name, name, coalesce(num_children, 0)::INTEGER, coalesce("precision", 0)::INTEGER FROM parquet_schema(${paths})`);
  const names = findWideColumns(schemaRows as SchemaRow[], files);
  if (names.length === 0) return relation;

  const spool = scratch.createSpool();
  const digitCounts = names.map(() => ({ integer: 0, fraction: 0 }));
  for (const file of files) {
    for await (const cells of readDecimalRows(file, names)) {
      spool.add(cells);
      cells.forEach((cell, index) => {
        const [, integer = '', fraction = ''] = /^-?0?(\d*)\.?(\d*?)0*$/.exec(cell ?? '')!;
        const counts = digitCounts[index]!;
        counts.integer = Math.max(counts.integer, integer.length);
        counts.fraction = Math.max(counts.fraction, fraction.length);
      });
    }
  }
  const fields = relation.fields.map((field) => {
    const index = names.indexOf(field.name.toLowerCase());
    if (index < 0) return field;
    const { integer, fraction } = digitCounts[index]!;
    const type = integer + fraction <= MAX_PRECISION ? `DECIMAL(${MAX_PRECISION},${fraction})` : 'JSON';
    return { name: field.name, type, sql: `${buildSpoolCellSql(index)}::${type}` };
  });
  const rows = `(SELECT *, ${relation.fileIndex} AS source_index FROM ${relation.from})`;
  return { fields, from: `${rows} POSITIONAL JOIN ${spool.buildScanSql()}`, fileIndex: 'source_index' };
}
