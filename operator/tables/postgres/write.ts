import { type Client, escapeIdentifier } from 'pg';
import { ValidationError } from '../../api/errors.ts';
import type { Column, PostgresTarget, TableVersion } from '../../api/v1alpha1/table.ts';
import type { Json, Row } from '../../common/json.ts';
import { formatInteger } from '../../common/text.ts';
import type { SourceAccess } from '../sources.ts';
import type { Tables } from '../tables.ts';
import { withTransaction } from './connection.ts';
import { getPostgresType } from './types.ts';

const MAX_IDENTIFIER_BYTES = 63;
const BATCH_LENGTH = 4 * 2 ** 20;

function createExportError(message: string): ValidationError {
  return new ValidationError('InvalidExport', message);
}

/** PostgreSQL would silently truncate a longer name, and so address another table or column. */
function quoteName(name: string): string {
  if (Buffer.byteLength(name) <= MAX_IDENTIFIER_BYTES && !name.includes('\0')) return escapeIdentifier(name);
  throw createExportError(
    `The name ${JSON.stringify(name)} is over PostgreSQL's limit of ${MAX_IDENTIFIER_BYTES} bytes, or has a NUL character. Rename it.`,
  );
}

async function checkKeys(tables: Tables, table: TableVersion, keyColumns: string[]): Promise<void> {
  const { nulls, duplicates } = await tables.countInvalidKeys(table, keyColumns);
  if (nulls === 0 && duplicates === 0) return;
  const cause = nulls
    ? `${formatInteger(nulls)} rows have a null key`
    : `${formatInteger(duplicates)} rows repeat the key of another row`;
  throw createExportError(`keyColumns [${keyColumns.join(', ')}] must identify each row, but ${cause}.`);
}

/** The type of each column by name. Undefined if the table does not exist. */
async function readColumnTypes(client: Client, tableName: string): Promise<Map<string, string> | undefined> {
  const { rows } = await client.query<{ name: string; type: string }>(
    `SELECT attname AS name, pg_catalog.format_type(atttypid, atttypmod) AS type FROM pg_catalog.pg_attribute
     WHERE attrelid = pg_catalog.to_regclass($1) AND attnum > 0 AND NOT attisdropped`,
    [tableName],
  );
  return rows.length > 0 ? new Map(rows.map(({ name, type }) => [name, type])) : undefined;
}

async function createTable(
  client: Client,
  tableName: string,
  columns: Column[],
  keyColumns?: string[],
): Promise<Map<string, string>> {
  const types = new Map(columns.map(({ name, type }) => [name, getPostgresType(type)]));
  const definitions = [...types].map(([name, type]) => `${quoteName(name)} ${type}`);
  if (keyColumns) definitions.push(`PRIMARY KEY (${keyColumns.map(quoteName).join(', ')})`);
  await client.query(`CREATE TABLE ${tableName} (${definitions.join(', ')})`);
  return types;
}

/** DELETE, unlike TRUNCATE, lets other sessions read the old rows until the commit. */
async function deleteAllRows(client: Client, tableName: string): Promise<void> {
  const { rows } = await client.query<{ name: string }>(
    `SELECT conrelid::regclass::text AS name FROM pg_catalog.pg_constraint
     WHERE confrelid = $1::regclass AND conrelid <> confrelid AND confdeltype IN ('c', 'n', 'd') LIMIT 1`,
    [tableName],
  );
  if (rows[0]) {
    throw createExportError(
      `mode Replace would also change table ${rows[0].name}, whose foreign key to ${tableName} has an ON DELETE action. Use mode Upsert.`,
    );
  }
  await client.query(`DELETE FROM ${tableName}`);
}

/** A statement whose parameter is a JSON array of rows with the keys c0, c1, ... The server converts them to `types`. */
function buildWriteSql(tableName: string, names: string[], types: string[], upsertKeys?: string[]): string {
  const quotedNames = names.map(quoteName);
  const values = names.map((_, index) => `source.c${index}`);
  const source = `pg_catalog.json_to_recordset($1) AS source(${types.map((type, index) => `c${index} ${type}`).join(', ')})`;
  const columnList = `(${quotedNames.join(', ')}) OVERRIDING SYSTEM VALUE`;
  if (!upsertKeys) return `INSERT INTO ${tableName} ${columnList} SELECT ${values.join(', ')} FROM ${source}`;
  const equations = quotedNames.map((name, index) => `${name} = ${values[index]}`);
  const matches = equations.filter((_, index) => upsertKeys.includes(names[index]!));
  const assignments = equations.filter((_, index) => !upsertKeys.includes(names[index]!));
  // Unlike ON CONFLICT, MERGE can update some columns of a table whose other columns are NOT NULL.
  return `MERGE INTO ${tableName} AS target USING ${source} ON ${matches.map((match) => `target.${match}`).join(' AND ')}
    WHEN MATCHED THEN ${assignments.length > 0 ? `UPDATE SET ${assignments.join(', ')}` : 'DO NOTHING'}
    WHEN NOT MATCHED THEN INSERT ${columnList} VALUES (${values.join(', ')})`;
}

function toPostgresValue(value: Json, type: string): Json {
  if (typeof value !== 'string') return value;
  if (type === 'BLOB') return `\\x${Buffer.from(value, 'base64').toString('hex')}`;
  return /^(DATE|TIMESTAMP)/.test(type) && value.includes(' (BC)') ? `${value.replace(' (BC)', '')} BC` : value;
}

async function* formatBatches(columns: Column[], batches: AsyncIterable<Row[]>): AsyncGenerator<string> {
  let records: string[] = [];
  let length = 0;
  for await (const rows of batches) {
    for (const row of rows) {
      const members = columns.map(
        ({ name, type }, index) => `"c${index}":${JSON.stringify(toPostgresValue(row[name]!, type))}`,
      );
      records.push(`{${members.join(',')}}`);
      length += records.at(-1)!.length;
      if (length < BATCH_LENGTH) continue;
      yield `[${records.join(',')}]`;
      [records, length] = [[], 0];
    }
  }
  if (records.length > 0) yield `[${records.join(',')}]`;
}

/** Replaces or upserts the rows of a database table in one transaction, and creates the table if it does not exist. */
export async function writeTable(
  tables: Tables,
  table: TableVersion,
  target: PostgresTarget,
  access: SourceAccess,
): Promise<void> {
  const { schema, mode, keyColumns } = target;
  const tableName = [...(schema ? [schema] : []), target.table].map(quoteName).join('.');
  const names = table.columns.map(({ name }) => name);
  if (keyColumns) await checkKeys(tables, table, keyColumns);
  await withTransaction(target, access, 'READ WRITE', async (client) => {
    // Concurrent exports to one table run in turn. The lock blocks no other application.
    await client.query('SELECT pg_catalog.pg_advisory_xact_lock(pg_catalog.hashtextextended($1, 0))', [
      `apwa ${target.table}`,
    ]);
    const types =
      (await readColumnTypes(client, tableName)) ?? (await createTable(client, tableName, table.columns, keyColumns));
    const missingNames = names.filter((name) => !types.has(name));
    if (missingNames.length > 0) {
      throw createExportError(
        `Table ${tableName} has no column ${missingNames.map((name) => JSON.stringify(name)).join(', ')}. Add it to the table, or leave it out of the output's columns.`,
      );
    }
    if (mode === 'Replace') await deleteAllRows(client, tableName);
    const sql = buildWriteSql(
      tableName,
      names,
      names.map((name) => types.get(name)!),
      mode === 'Upsert' ? keyColumns : undefined,
    );
    for await (const batch of formatBatches(table.columns, tables.readRows(table))) await client.query(sql, [batch]);
  });
}
