import { type Client, type FieldDef, Query, type QueryConfig } from 'pg';
import type { PostgresSource } from '../../api/v1alpha1/table.ts';
import type { Cells } from '../cells.ts';
import { checkColumnCount, createRowTooLargeError } from '../limits.ts';
import type { SourceAccess } from '../sources.ts';
import { buildSpoolCellSql, exceedsByteLimit, type Spool } from '../spool.ts';
import { deduplicateNames, type Relation } from '../sql.ts';
import { withTransaction } from './connection.ts';
import { type ColumnReader, createColumnReader } from './types.ts';

const BATCH_ROW_COUNT = 20_000;
const TEXT_PARSERS = { getTypeParser: () => (text: string) => text };

async function createColumnReaders(client: Client, fields: FieldDef[]): Promise<ColumnReader[]> {
  const { rows } = await client.query<{ oid: number; typelem: number }>(
    `SELECT oid, typelem FROM pg_catalog.pg_type
     WHERE oid = ANY($1) AND typoutput = 'pg_catalog.array_out'::regproc AND typdelim = ','`,
    [fields.map(({ dataTypeID }) => dataTypeID)],
  );
  return fields.map((field) => createColumnReader(field, rows.find(({ oid }) => oid === field.dataTypeID)?.typelem));
}

/** Passes each row on as it arrives, so that memory does not depend on the size of the result. */
function streamRows(client: Client, text: string, onRow: (cells: Cells) => void): Promise<unknown> {
  // With `rows`, the statement timeout applies to each batch.
  const config = { text, rows: BATCH_ROW_COUNT, rowMode: 'array', types: TEXT_PARSERS };
  return new Promise((resolve, reject) => {
    const query = client.query(new Query<Cells>(config));
    query.on('row', (cells) => {
      try {
        onRow(cells);
      } catch (error) {
        reject(error as Error);
      }
    });
    query.on('error', reject).on('end', resolve);
  });
}

/** Streams the result of the source's query into `spool`. */
export function readQuery(source: PostgresSource, access: SourceAccess, spool: Spool): Promise<Relation> {
  return withTransaction(source, access, 'READ ONLY', async (client) => {
    // A cursor accepts only a query, and the extended protocol only one statement, so this rejects anything that
    // could end the transaction.
    const declaration = { text: `DECLARE apwa_source NO SCROLL CURSOR FOR ${source.query}`, queryMode: 'extended' };
    await client.query(declaration as QueryConfig);
    const { fields } = await client.query('FETCH 0 FROM apwa_source');
    checkColumnCount(fields.length, "The query's result");
    const readers = await createColumnReaders(client, fields);
    let rowNumber = 0;
    const addRow = (cells: Cells): void => {
      rowNumber++;
      for (let index = 0; index < cells.length; index++) {
        const { convert } = readers[index]!;
        if (convert && cells[index] !== null) cells[index] = convert(cells[index]!);
      }
      if (exceedsByteLimit(cells)) throw createRowTooLargeError(`Row ${rowNumber} of the query's result`);
      spool.add(cells);
    };
    // FETCH would buffer each batch on the server before it sends the first row.
    await streamRows(client, source.query, addRow);
    const names = deduplicateNames(fields.map(({ name }) => name));
    return {
      from: spool.buildScanSql(),
      fields: readers.map((reader, index) => {
        const [type, cellSql] = [reader.getType(), buildSpoolCellSql(index)];
        return { name: names[index]!, type, sql: reader.buildSql?.(cellSql) ?? `CAST(${cellSql} AS ${type})` };
      }),
    };
  });
}
