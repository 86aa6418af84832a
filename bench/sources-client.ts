// Reads one workbook or one query's result, with apwa or with nothing but a library.
import { createReadStream } from 'node:fs';
import { Readable } from 'node:stream';

const [contender, input, directory, expectedRowCount] = process.argv.slice(2) as [string, string, string, string];
const QUERY = `SELECT * FROM tickets WHERE id <= ${expectedRowCount}`;

async function loadWithApwa(source: object): Promise<number> {
  const { dataTableSpec } = await import('../operator/api/v1alpha1/table.ts');
  const { FileSystemStore } = await import('../operator/store/file-system.ts');
  const { loadTable } = await import('../operator/tables/sources.ts');
  const { Tables } = await import('../operator/tables/tables.ts');
  const tables = new Tables(new FileSystemStore(directory), directory);
  const getRoot = async (): Promise<string> => '/';
  const readSecret = async (_name: string, key: string): Promise<string | undefined> =>
    key === 'DATABASE_URL' ? input : undefined;
  const access = { mountVolume: getRoot, mountConfigMap: getRoot, readSecret };
  return (await loadTable(tables, dataTableSpec.parse({ source }), {}, access).finally(() => tables.close())).rows;
}

const CONTENDERS: Record<string, () => Promise<number>> = {
  'apwa-xlsx': () => loadWithApwa({ volume: { claimName: 'root', path: input } }),
  'apwa-postgres': () => loadWithApwa({ postgres: { secretName: 'db', query: QUERY } }),
  async hucre() {
    const { streamXlsxRows } = await import('hucre/xlsx');
    let rowCount = 0;
    for await (const { index } of streamXlsxRows(Readable.toWeb(createReadStream(input)) as ReadableStream<Uint8Array>))
      rowCount = index;
    return rowCount;
  },
  async pg() {
    const { Client, Query } = await import('pg');
    const client = new Client(input);
    await client.connect();
    let rowCount = 0;
    await new Promise((resolve, reject) => {
      const query = client.query(new Query(QUERY));
      query.on('row', () => rowCount++);
      query.on('error', reject).on('end', resolve);
    });
    await client.end();
    return rowCount;
  },
};

const rowCount = await CONTENDERS[contender]!();
if (rowCount !== Number(expectedRowCount))
  throw new Error(`${contender} read ${rowCount} of ${expectedRowCount} rows.`);
