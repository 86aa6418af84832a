// A large CSV into the store, digest and durable write included, against DuckDB alone writing it as Parquet.
import { mkdtempDisposable, stat, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { build } from 'esbuild';
import { type Measured, measureNode, rounded, settings } from './harness/measure.ts';

const { rows, words, rounds } = settings({ rows: 1_000_000, words: 80, rounds: 3 });

function* csv(): Generator<string> {
  let seed = 1;
  const random = (below: number): number => (seed = (seed * 48_271) % 2_147_483_647) % below;
  const vocabulary = Array.from({ length: 20_000 }, () => random(36 ** (2 + random(7))).toString(36));
  let text = 'id,customer,opened,text\n';
  for (let row = 0; row < rows; row++) {
    text += `${String(row).padStart(9, '0')},customer-${random(50_000)},2024-01-${10 + random(20)},"Hello, ""café""`;
    for (let word = 0; word < words; word++) text += ` ${vocabulary[random(vocabulary.length)]}`;
    text += '"\n';
    if (row % 1000 !== 0) continue;
    yield text;
    text = '';
  }
  yield text;
}

await using directory = await mkdtempDisposable(join(tmpdir(), 'apwa-bench-'));
const input = join(directory.path, 'tickets.csv');
await writeFile(input, csv(), { flush: true });

// Bundled as apwa is. It lies in the checkout so that it finds DuckDB's addon.
const client = 'node_modules/.cache/apwa-bench/load.mjs';
await build({
  entryPoints: ['bench/clients/load.ts'],
  outfile: client,
  bundle: true,
  format: 'esm',
  platform: 'node',
  packages: 'external',
});

const contenders = ['duckdb', 'apwa'].map((name) => ({ name, results: [] as Measured[] }));
console.log(`load: ${rows} rows, ${Math.round((await stat(input)).size / 1e6)} MB of CSV.`);
console.log(`Whole processes, taking turns; the median of ${rounds}.`);
for (let round = 0; round < rounds; round++) {
  for (const { name, results } of contenders) {
    await using output = await mkdtempDisposable(join(directory.path, 'output-'));
    results.push(await measureNode([client, name, input, output.path, `${rows}`]));
  }
}

for (const { results } of contenders) results.sort((a, b) => a.seconds - b.seconds);
const table = contenders.map(({ name, results }) => {
  const { seconds, cpuSeconds } = results[rounds >> 1]!;
  const figures = {
    seconds: rounded(seconds),
    'time / duckdb': rounded(seconds / contenders[0]!.results[rounds >> 1]!.seconds),
    'CPU s': rounded(cpuSeconds),
    'peak MiB': Math.round(Math.max(...results.map(({ peakMiB }) => peakMiB))),
  };
  return [name, figures];
});
console.table(Object.fromEntries(table));
