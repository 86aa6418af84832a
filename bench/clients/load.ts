// Loads one CSV file, with apwa or with nothing but DuckDB and its defaults.
const [contender, input, directory, expected] = process.argv.slice(2) as [string, string, string, string];

async function duckdb(): Promise<number> {
  const { DuckDBConnection } = await import('@duckdb/node-api');
  const connection = await DuckDBConnection.create();
  const copy = `COPY (FROM read_csv('${input}', all_varchar = true)) TO '${directory}/table.parquet'`;
  return (await connection.run(copy)).rowsChanged;
}

async function apwa(): Promise<number> {
  const { format } = await import('../../operator/api/v1alpha1/table.ts');
  const { FileSystemStore } = await import('../../operator/store/file-system.ts');
  const { loadPath } = await import('../../operator/tables/sources.ts');
  const { Tables } = await import('../../operator/tables/tables.ts');
  const tables = new Tables(new FileSystemStore(directory), directory);
  return (await loadPath(tables, input, { format: format.parse({}) }).finally(() => tables.close())).rows;
}

const rows = await (contender === 'apwa' ? apwa() : duckdb());
if (rows !== Number(expected)) throw new Error(`${contender} loaded ${rows} of ${expected} rows.`);
