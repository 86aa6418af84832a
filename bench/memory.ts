// CPU time and peak memory of `apwa run` at N and 10 N rows, for the inputs that once made either grow too fast.
import { spawn } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { mkdtempDisposable, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join, resolve } from 'node:path';
import type { SimOptions } from '../hack/sim/options.ts';
import { startSim } from '../hack/sim/server.ts';
import { rounded, settings } from './harness/measure.ts';
import { getChildCpuSeconds, getResidentMiB } from './harness/process-usage.ts';
import { buildModelManifest, manifest } from './harness/workload.ts';

const { only, bin, maxMiB } = settings({ only: '.', bin: 'dist/apwa.js', maxMiB: 4096 });

const SAMPLE_MS = 10;
const LONG_BYTES = 200_000;

interface Scenario {
  name: string;
  rowCount: number;
  steps: object[];
  textBytes?: number;
  model?: object;
  respond?: SimOptions['respond'];
  /** Measures a second run, with the responses cached and one more row. */
  isCached?: boolean;
  /** Stops the run after this many requests. */
  maxRequests?: number;
}

const createText = (bytes: number): string => randomBytes(bytes / 2).toString('hex');
const querySteps = (sql: string): object[] => [{ name: 'query', sql }];
const ECHO = { name: 'echo', template: 'echo', forEach: 'input' };
const ITEMS = JSON.stringify({ items: Array.from({ length: 1000 }, (_, index) => ({ index })) });
const ITEM_SCHEMA = { type: 'object', required: ['index'], properties: { index: { type: 'integer' } } };
const LIST_SCHEMA = {
  type: 'object',
  required: ['items'],
  properties: { items: { type: 'array', items: ITEM_SCHEMA } },
};

const TEMPLATES = Object.entries({
  echo: { prompt: '{{ text }}' },
  list: { prompt: '{{ text }}', output: { schema: LIST_SCHEMA } },
  detail: { prompt: '{{ text }} {{ index }}' },
  reduce: {
    prompt: '{% for row in rows %}{{ row.text }}\n{% endfor %}',
    output: { schema: { type: 'object', required: ['text'], properties: { text: { type: 'string' } } } },
  },
}).map(([name, spec]) => manifest('SubtaskTemplate', name, { model: 'simulated', ...spec }));

const longResponses = { rowCount: 300, steps: [ECHO], respond: (): string => createText(LONG_BYTES) };
const longRows = { rowCount: 300, textBytes: LONG_BYTES };
const SCENARIOS: Scenario[] = [
  {
    name: 'explode',
    rowCount: 200,
    steps: [
      { name: 'list', template: 'list', forEach: 'input', explode: 'items' },
      { name: 'detail', template: 'detail', forEach: 'list' },
    ],
    respond: ({ response_format }) => (response_format ? ITEMS : 'ok'),
    maxRequests: 10_000,
  },
  { name: 'responses', ...longResponses },
  { name: 'cached responses', ...longResponses, isCached: true },
  { name: 'join', ...longRows, steps: querySteps('SELECT a.id, b.text FROM input a JOIN input b USING (id)') },
  { name: 'sort', ...longRows, steps: querySteps('SELECT * FROM input ORDER BY id DESC') },
  { name: 'sort on the long column', ...longRows, steps: querySteps('SELECT * FROM input ORDER BY text') },
  { name: 'sort by length', ...longRows, steps: querySteps('SELECT * FROM input ORDER BY length(text), id') },
  { name: 'repeat', rowCount: 1, textBytes: 4, steps: querySteps('SELECT repeat(text, 400000000) FROM input') },
  {
    name: 'tree',
    rowCount: 100,
    textBytes: 20_000,
    steps: [{ name: 'reduce', template: 'reduce', forEach: 'input', groupBy: [], oversize: 'Tree' }],
    model: { contextWindow: 16_000 },
    respond: () => '{"text":"ok"}',
  },
];

async function measureRun(directory: string, shouldStop: () => boolean): Promise<object> {
  const startCpuSeconds = getChildCpuSeconds();
  const args = [resolve(bin), 'run', '-f', 'job.yaml', '--table', 'input=input.jsonl', '--out', 'out'];
  const child = spawn(process.execPath, args, { cwd: directory, stdio: ['ignore', 'ignore', 'pipe'] });
  let errors = '';
  child.stderr.on('data', (chunk) => (errors += chunk));
  let peakMiB = 0;
  using _ = setInterval(() => {
    peakMiB = Math.max(peakMiB, getResidentMiB(child.pid!));
    if (peakMiB > maxMiB || shouldStop()) child.kill('SIGKILL');
  }, SAMPLE_MS);
  const [exitCode] = await once(child, 'close');
  const stopReason = peakMiB > maxMiB ? `killed at ${maxMiB} MiB` : 'stopped';
  const failure = /OutOfMemory|RowTooLarge/.exec(errors)?.[0] ?? errors.trim().slice(-200);
  return {
    'CPU s': rounded(getChildCpuSeconds() - startCpuSeconds, 1),
    'peak MiB': Math.round(peakMiB),
    result: child.killed ? stopReason : exitCode ? failure : 'succeeded',
  };
}

async function measureScenario(scenario: Scenario, rowCount: number): Promise<object> {
  const { steps, textBytes = 16, model, respond, isCached, maxRequests = Infinity } = scenario;
  await using directory = await mkdtempDisposable(join(tmpdir(), 'apwa-bench-'));
  const sim = await startSim({ latency: 0, respond });
  const job = manifest('AgentJob', 'memory', { steps, outputs: [{ name: 'result' }] });
  await writeFile(join(directory.path, 'job.yaml'), [
    buildModelManifest(sim.url, 64, { parameters: { temperature: 0 }, ...model }),
    ...TEMPLATES,
    job,
  ]);
  const formatRow = (id: number): string => `${JSON.stringify({ id, text: createText(textBytes) })}\n`;
  const inputPath = join(directory.path, 'input.jsonl');
  await writeFile(inputPath, Array(rowCount).keys().map(formatRow));
  try {
    if (isCached) {
      await measureRun(directory.path, () => false);
      await writeFile(inputPath, formatRow(rowCount), { flag: 'a' });
    }
    return await measureRun(directory.path, () => sim.stats().requests >= maxRequests);
  } finally {
    await sim.close();
  }
}

console.log('memory: whole processes and their children, against a simulated endpoint.');
const table: Record<string, object> = {};
for (const scenario of SCENARIOS.filter(({ name }) => new RegExp(only).test(name))) {
  for (const rowCount of [scenario.rowCount, 10 * scenario.rowCount]) {
    const name = `${scenario.name}, ${rowCount} rows`;
    table[name] = await measureScenario(scenario, rowCount);
    console.error(name, JSON.stringify(table[name]));
  }
}
console.table(table);
