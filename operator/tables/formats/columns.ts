import { unescape } from 'node:querystring';
import { ValidationError } from '../../api/errors.ts';
import type { DeclaredColumn } from '../../api/v1alpha1/table.ts';
import { toStorableField } from '../cells.ts';
import type { Database } from '../database.ts';
import { deduplicateNames, type Field, type FileRelation, quoteLiteral, type Relation } from '../sql.ts';
import type { SourceFile } from './file.ts';

const SQL_TYPES: Record<DeclaredColumn['type'], string> = {
  string: 'VARCHAR',
  integer: 'BIGINT',
  number: 'DOUBLE',
  boolean: 'BOOLEAN',
  date: 'DATE',
  timestamp: 'TIMESTAMP',
  json: 'JSON',
};

const NUMBER_ADVICE = 'If it has a decimal comma or groups its thousands, set decimalMark on the column.';
const DATE_ADVICE = 'Unless it is formatted like 2024-01-31, set pattern on the column, such as %d/%m/%Y.';
const ADVICE: Partial<Record<DeclaredColumn['type'], string>> = {
  string: 'The cell is binary data and not UTF-8 text.',
  integer: NUMBER_ADVICE,
  number: NUMBER_ADVICE,
  boolean: 'Use true or false, yes or no, or 1 or 0.',
  date: DATE_ADVICE,
  timestamp: DATE_ADVICE,
};

// Date formats that are unambiguous.
const NAMED_MONTHS = ['%d %b %Y', '%d %B %Y', '%d-%b-%Y', '%b %d, %Y', '%B %d, %Y', '%b %d %Y', '%B %d %Y'];

function buildIfMatchesSql(text: string, pattern: string, value: string): string {
  return `CASE WHEN regexp_full_match(${text}, ${quoteLiteral(pattern)}) THEN ${value} END`;
}

function buildPlainNumberSql(text: string, decimalMark: DeclaredColumn['decimalMark']): string {
  if (!decimalMark) return text;
  const groupSeparator = `[${decimalMark === '.' ? ',' : '.'} '\u00a0\u202f]`;
  const plain = `replace(regexp_replace(${text}, ${quoteLiteral(groupSeparator)}, '', 'g'), ',', '.')`;
  return buildIfMatchesSql(
    text,
    `[-+]?(\\d*|\\d{1,3}(${groupSeparator}\\d{3})+)([${decimalMark}]\\d*)?([eE][-+]?\\d+)?`,
    plain,
  );
}

function buildTimestampSql(text: string, pattern: string | undefined): string {
  if (pattern) return `try_strptime(${text}, ${quoteLiteral(pattern)})::TIMESTAMP`;
  // The year must come first and in full: DuckDB reads 01/02/24 as the year 1.
  const iso = buildIfMatchesSql(text, '\\d{4}[-/].*', `TRY_CAST(${text} AS TIMESTAMPTZ)::TIMESTAMP`);
  const withMonthName = buildIfMatchesSql(
    text,
    '.*\\d{4}',
    `try_strptime(${text}, [${NAMED_MONTHS.map(quoteLiteral).join(', ')}])`,
  );
  return `coalesce(${iso}, ${withMonthName})`;
}

/** NULL unless the text is exactly such a value. A plain cast would round 1.5 to an integer. */
function buildParseSql(text: string, { type, pattern, decimalMark }: DeclaredColumn): string {
  const number = buildPlainNumberSql(text, decimalMark);
  if (type === 'integer') return buildIfMatchesSql(number, '[-+]?\\d+(\\.0*)?', `TRY_CAST(${number} AS BIGINT)`);
  if (type === 'number')
    return buildIfMatchesSql(number, '[-+]?[\\d.]+([eE][-+]?\\d+)?', `TRY_CAST(${number} AS DOUBLE)`);
  if (type === 'timestamp') return buildTimestampSql(text, pattern);
  if (type === 'date') return `${buildTimestampSql(text, pattern)}::DATE`;
  return `TRY_CAST(${text} AS ${SQL_TYPES[type]})`;
}

interface Conversion {
  declared: DeclaredColumn;
  text: string;
  isInvalid: string;
}

export interface TypedRelation extends Relation {
  conversions: Conversion[];
}

export function normalizeColumnName(name: string): string {
  return name.toLowerCase().replace(/[\s_-]+/g, '');
}

function findColumnIndex(fields: Field[], name: string): number {
  const exactIndex = fields.findIndex((field) => field.name === name);
  const similarFields = fields.filter((field) => normalizeColumnName(field.name) === normalizeColumnName(name));
  if (exactIndex >= 0 || similarFields.length === 1)
    return exactIndex >= 0 ? exactIndex : fields.indexOf(similarFields[0]!);
  const columnNames = fields.map((field) => field.name).join(', ');
  // In a file without a header, these names are cells.
  throw new ValidationError(
    'UnknownColumn',
    `columns declares "${name}", which the source lacks.`,
    `It has: ${columnNames}`,
  );
}

/**
 * Renames and casts the declared columns. The SQL fails on an invalid cell, which `assertCellsConvertible` then
 * locates.
 */
export function applyDeclaredColumns({ fields: source, from }: Relation, columns: DeclaredColumn[]): TypedRelation {
  const createNullField = ({ name }: DeclaredColumn): Field => ({ name, type: 'VARCHAR', sql: 'NULL::VARCHAR' });
  const original = source.length > 0 ? source.map(toStorableField) : columns.map(createNullField);
  const fields = [...original];
  const conversions: Conversion[] = [];
  for (const declared of columns) {
    const index = findColumnIndex(original, declared.name);
    const { type: sourceType, sql } = original[index]!;
    const type = SQL_TYPES[declared.type];
    const raw =
      sourceType === 'JSON' ? `CASE WHEN ${sql}::VARCHAR LIKE '"%' THEN ${sql} ->> '$' ELSE ${sql}::VARCHAR END` : sql;
    let value = type === sourceType ? sql : `(${raw})::VARCHAR`;
    if (sourceType === 'BLOB') {
      // Some writers store text without marking it as a string.
      const decoded = `try(decode(${sql}))`;
      value = `coalesce(${decoded}, CASE WHEN ${sql} IS NOT NULL THEN error('invalid cell') END)`;
      conversions.push({ declared, text: `${sql}::VARCHAR`, isInvalid: `${sql} IS NOT NULL AND ${decoded} IS NULL` });
    }
    if (type !== sourceType && type !== 'VARCHAR') {
      const text = `nullif(trim(${value}), '')`;
      const parsed = buildParseSql(
        text,
        sourceType === 'VARCHAR' || sourceType === 'JSON' ? declared : { name: '', type: declared.type },
      );
      value = `coalesce(${parsed}, CASE WHEN ${text} IS NOT NULL THEN error('invalid cell') END)`;
      conversions.push({ declared, text, isInvalid: `${text} IS NOT NULL AND (${parsed}) IS NULL` });
    }
    fields[index] = { name: declared.name, type, sql: value };
  }
  return { fields, from, conversions };
}

export async function assertCellsConvertible(
  database: Database,
  { conversions, from }: TypedRelation,
  source: string,
): Promise<void> {
  for (const { declared, text, isInvalid } of conversions) {
    const numberedSql = `SELECT row_number() OVER () AS n, ${text} AS cell, ${isInvalid} AS fails FROM ${from}`;
    const [invalidRow] = await database.queryRows(`SELECT n, cell FROM (${numberedSql}) WHERE fails LIMIT 1`);
    if (!invalidRow) continue;
    const [row, cell] = invalidRow as [string, string];
    const message = `Row ${row} of ${source} has no ${declared.type} in "${declared.name}". ${ADVICE[declared.type] ?? ''}`;
    throw new ValidationError('InvalidCell', message.trim(), `The cell is: ${cell.slice(0, 200)}`);
  }
}

const NULL_PARTITION = '__HIVE_DEFAULT_PARTITION__';

/** The `key=value` directories in a file's name, as Hive, Spark, Arrow and DuckDB write them. */
function parsePartitions({ name }: SourceFile): Map<string, string | null> {
  const partitions = new Map<string, string | null>();
  for (const directory of name.split('/').slice(0, -1)) {
    const separatorIndex = directory.indexOf('=');
    if (separatorIndex < 1) continue;
    const key = unescape(directory.slice(0, separatorIndex));
    const text = unescape(directory.slice(separatorIndex + 1));
    const value = text === NULL_PARTITION ? null : text;
    if (partitions.has(key) && partitions.get(key) !== value) {
      throw new ValidationError(
        'AmbiguousPartition',
        `The directories of ${name} give the partition key "${key}" two values. Rename one of the directories.`,
      );
    }
    partitions.set(key, value);
  }
  return partitions;
}

/** Whether `column` already holds the partition's values, as it does in files that Polars writes. */
async function isRedundant(database: Database, partition: Field, column: Field, from: string): Promise<boolean> {
  const { type, sql } = toStorableField(column);
  // CSV has no null, so its empty cell stands for one.
  const differs = `coalesce(TRY_CAST(${partition.sql} AS ${type})::VARCHAR, ${partition.sql}, '') <> coalesce((${sql})::VARCHAR, '')`;
  const mismatches = await database.queryRows(
    `SELECT 1 FROM (SELECT ${differs} AS differs FROM ${from}) WHERE differs LIMIT 1`,
  );
  return mismatches.length === 0;
}

/** Appends a text column for each partition key. A column of the files keeps its name, and the key gets a suffix. */
export async function addPartitionColumns(
  database: Database,
  { fields, from, fileIndex }: FileRelation,
  files: SourceFile[],
): Promise<Relation> {
  const partitionsByFile = files.map(parsePartitions);
  const allFields = [...fields];
  for (const key of new Set(partitionsByFile.flatMap((partitions) => [...partitions.keys()]))) {
    const values = JSON.stringify(partitionsByFile.map((partitions) => partitions.get(key) ?? null));
    const sql = `(from_json(${quoteLiteral(values)}, '["VARCHAR"]'))[${fileIndex}::BIGINT + 1]`;
    const partition = { name: key, type: 'VARCHAR', sql };
    const column = allFields.find(({ name }) => name.toLowerCase() === key.toLowerCase());
    if (column && (await isRedundant(database, partition, column, from))) continue;
    const names = deduplicateNames([...allFields.map(({ name }) => name), column ? `${key}_partition` : key]);
    allFields.push({ ...partition, name: names.at(-1)! });
  }
  return { fields: allFields, from };
}
