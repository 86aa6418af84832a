// PDF pages into the store with `apwa run`, against the PDF library alone writing their Markdown to a file.
import { mkdir, mkdtempDisposable, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { createPdf } from '../operator/testing/documents.ts';
import { type Measured, rounded, settings } from './harness/measure.ts';
import { measureTree } from './harness/process-tree.ts';

const { pages, pagesPerFile } = settings({ pages: 10_000, pagesPerFile: 100 });
const TIMEOUT_SECONDS = 3600;
const [LINES_PER_PAGE, WORDS_PER_LINE] = [40, 10];

const BARE_LIBRARY_SOURCE = `
  import { initSync, LiteParse } from '@llamaindex/liteparse-wasm';
  initSync({ module: fs.readFileSync(new URL(import.meta.resolve('@llamaindex/liteparse-wasm/liteparse_wasm_bg.wasm'))) });
  const parser = new LiteParse({ outputFormat: 'markdown', ocrEnabled: false, quiet: true, maxPages: 1e6 });
  const directory = process.argv[1];
  for (const name of fs.readdirSync(directory)) {
    using session = await parser.openBatchSession(fs.readFileSync(path.join(directory, name)), 100);
    for (let batch; (batch = await session.nextBatch()); ) fs.appendFileSync(directory + '.md', batch.result.text);
  }`;

let seed = 1;
const getRandomInteger = (limit: number): number => (seed = (seed * 48_271) % 2_147_483_647) % limit;
const createWord = (): string => getRandomInteger(36 ** (2 + getRandomInteger(5))).toString(36);
const createLine = (): string => Array.from({ length: WORDS_PER_LINE }, createWord).join(' ');
const createPageText = (): string => Array.from({ length: LINES_PER_PAGE }, createLine).join('\n');

await using root = await mkdtempDisposable(join(tmpdir(), 'apwa-bench-'));

async function writeInput(pageCount: number): Promise<string> {
  const directory = join(root.path, `input-${pageCount}`);
  await mkdir(directory);
  for (let firstPage = 0; firstPage < pageCount; firstPage += pagesPerFile) {
    const texts = Array.from({ length: Math.min(pagesPerFile, pageCount - firstPage) }, createPageText);
    await writeFile(join(directory, `${firstPage}.pdf`), await createPdf(texts));
  }
  return directory;
}

const manifestPath = join(root.path, 'table.json');
const spec = { source: { volume: { claimName: 'input', path: '.' } }, format: { split: 'page' } };
await writeFile(
  manifestPath,
  JSON.stringify({ apiVersion: 'apwa.dev/v1alpha1', kind: 'DataTable', metadata: { name: 'pages' }, spec }),
);

async function measureCommand(...args: string[]): Promise<Measured> {
  const measured = await measureTree([process.execPath, ...args], {}, TIMEOUT_SECONDS);
  console.error(`Finished a run: ${JSON.stringify(measured)}`);
  return measured;
}

const measureApwa = (input: string): Promise<Measured> =>
  measureCommand('dist/apwa.js', 'run', '-f', manifestPath, '--volume', `input=${input}`, '--state', `${input}-state`);

const quarterPageCount = Math.ceil(pages / 4);
const [input, quarterInput] = [await writeInput(pages), await writeInput(quarterPageCount)];
const apwa = await measureApwa(input);
const bare = await measureCommand('--input-type=module', '-e', BARE_LIBRARY_SOURCE, input);
const results: [string, number, Measured][] = [
  ['library', pages, bare],
  ['apwa', pages, apwa],
  ['apwa, a quarter', quarterPageCount, await measureApwa(quarterInput)],
];

console.log(
  `documents: generated pages of ${LINES_PER_PAGE * WORDS_PER_LINE} words, at most ${pagesPerFile} in a file. Ratios are per page.`,
);
const table = results.map(([name, pageCount, { seconds, cpuSeconds, peakMiB }]) => [
  name,
  {
    pages: pageCount,
    seconds: rounded(seconds),
    'time / library': rounded(seconds / pageCount / (bare.seconds / pages)),
    'CPU s': rounded(cpuSeconds),
    'CPU / library': rounded(cpuSeconds / pageCount / (bare.cpuSeconds / pages)),
    'peak MiB': Math.round(peakMiB),
  },
]);
console.table(Object.fromEntries(table));
