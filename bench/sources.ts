// A workbook and a query's result into the store, digest and durable write included, against a library that only counts the rows.
import { mkdtempDisposable, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { build } from 'esbuild';
import { writeXlsxStream } from 'hucre/xlsx';
import { startPostgres } from '../operator/testing/postgres-server.ts';
import { type Measured, measureNode, median, rounded, settings } from './harness/measure.ts';

const { sheetRows, databaseRows, rounds } = settings({ sheetRows: 500_000, databaseRows: 1_000_000, rounds: 3 });
const TEXT = 'The parcel arrived late and the café’s invoice lists a different amount. Please check order ';
// Inside the checkout, so that the bundle finds DuckDB's addon.
const CLIENT_PATH = 'node_modules/.cache/apwa-bench/sources.mjs';

function* generateSheetRows(rowCount: number): Generator<(string | number | Date)[]> {
  yield ['id', 'customer', 'opened', 'amount', 'text'];
  for (let id = 1; id <= rowCount; id++)
    yield [id, `customer-${id % 50_000}`, new Date(Date.UTC(2024, 0, id % 700)), (id % 99_991) / 100, TEXT + id];
}

await using directory = await mkdtempDisposable(join(tmpdir(), 'apwa-bench-'));
await build({
  entryPoints: ['bench/sources-client.ts'],
  outfile: CLIENT_PATH,
  bundle: true,
  format: 'esm',
  platform: 'node',
  packages: 'external',
});

/** Measures apwa and `library` in turns. */
async function compareWithLibrary(source: string, library: string, input: string, rowCount: number): Promise<object> {
  const [apwaResults, libraryResults]: [Measured[], Measured[]] = [[], []];
  for (let round = 0; round < rounds; round++) {
    await using output = await mkdtempDisposable(join(directory.path, 'output-'));
    libraryResults.push(await measureNode([CLIENT_PATH, library, input, output.path, `${rowCount}`]));
    apwaResults.push(await measureNode([CLIENT_PATH, `apwa-${source}`, input, output.path, `${rowCount}`]));
  }
  const getMedian = (results: Measured[], field: 'seconds' | 'cpuSeconds'): number =>
    median(results.map((result) => result[field]));
  const computeRatio = (field: 'seconds' | 'cpuSeconds'): number =>
    rounded(getMedian(apwaResults, field) / getMedian(libraryResults, field));
  return {
    source,
    rows: rowCount,
    seconds: rounded(getMedian(apwaResults, 'seconds')),
    'CPU µs/row': rounded((getMedian(apwaResults, 'cpuSeconds') / rowCount) * 1e6, 1),
    'peak MiB': Math.round(Math.max(...apwaResults.map(({ peakMiB }) => peakMiB))),
    library,
    'time / library': computeRatio('seconds'),
    'CPU / library': computeRatio('cpuSeconds'),
  };
}

console.log(
  `sources: whole processes, taking turns; the median of ${rounds}. A quarter of the rows shows the scaling.`,
);
const results: object[] = [];
for (const rowCount of [Math.ceil(sheetRows / 4), sheetRows]) {
  const path = join(directory.path, `${rowCount}.xlsx`);
  // Excel writes shared strings, which a reader must keep.
  await writeFile(path, writeXlsxStream(generateSheetRows(rowCount), { name: 'Tickets', inlineStrings: false }));
  results.push(await compareWithLibrary('xlsx', 'hucre', path, rowCount));
}

const server = await startPostgres();
try {
  await server.client.query(
    `CREATE TABLE tickets AS SELECT id, 'customer-' || id % 50000 AS customer, timestamptz '2024-01-01' + id * interval '1 minute' AS opened,
       (id % 99991 / 100.0)::numeric(10, 2) AS amount, $1::text || id AS text FROM generate_series(1, $2::int) AS id`,
    [TEXT, databaseRows],
  );
  await server.client.query('VACUUM ANALYZE tickets');
  for (const rowCount of [Math.ceil(databaseRows / 4), databaseRows])
    results.push(await compareWithLibrary('postgres', 'pg', server.url, rowCount));
} finally {
  await server.close();
}
console.table(results);
