// optimize.embeddingModel on banking77: real embeddings, and the categories replayed as the reference.
// Usage: node bench/classifier.ts --url http://127.0.0.1:8080/v1 --state DIRECTORY train.csv test.csv
// Each file is CSV or JSON Lines with the columns `text` and `category`. The state directory keeps the vectors.
import { randomUUID } from 'node:crypto';
import { mkdtempDisposable, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { parseArgs } from 'node:util';
import { DuckDBInstance } from '@duckdb/node-api';
import { startSim } from '../hack/sim/server.ts';
import { API_VERSION } from '../operator/api/v1alpha1/fields.ts';
import { Random } from '../operator/common/random.ts';
import { type Manifest, runManifests } from '../operator/index.ts';
import { formatOptimizations } from '../operator/local/format-optimization.ts';

const PRICING = { input: 2, cachedInput: 0.2, output: 10 };

const { values, positionals } = parseArgs({
  allowPositionals: true,
  options: {
    url: { type: 'string' },
    model: { type: 'string', default: 'all-MiniLM-L6-v2' },
    state: { type: 'string' },
    // Each seed is one run, with its own order of rows and so its own samples.
    seeds: { type: 'string', default: '1,2,3,4,5' },
  },
});
if (!values.url || !positionals.length)
  throw new Error('Set --url to an embeddings endpoint, and name the data files.');

const database = await (await DuckDBInstance.create()).connect();
const rows: { text: string; category: string }[] = [];
for (const path of positionals) {
  const reader = await database.runAndReadAll(`SELECT text, category FROM '${path.replaceAll("'", "''")}'`);
  rows.push(...(reader.getRowObjects() as typeof rows));
}
// The replay has one output for each trimmed text.
const categoriesByText = new Map(rows.map(({ text, category }) => [text.trim(), category]));
const intents = [...new Set(categoriesByText.values())].sort();

await using tempDirectory = await mkdtempDisposable(join(tmpdir(), 'apwa-bench-'));
const replayPath = join(tempDirectory.path, 'replay.jsonl');
await writeFile(replayPath, rows.map((row) => JSON.stringify(row)).join('\n'));
const createResource = (kind: string, name: string, spec: object): Manifest =>
  ({ apiVersion: API_VERSION, kind, metadata: { name }, spec }) as Manifest;

async function measureRun(seed: number): Promise<object> {
  const sim = await startSim({
    latency: 0,
    // With a cached system prompt, packing is estimated to cost more than the classifier. A replay cannot show its errors.
    promptCache: 'automatic',
    promptCacheMinTokens: 128,
    models: { large: { prices: PRICING } },
    replay: { path: replayPath, columnByModel: { large: 'category' } },
  });
  const startUsage = process.cpuUsage();
  try {
    const { jobs, outputs } = await runManifests({
      stateDirectory: values.state ?? tempDirectory.path,
      tables: { messages: new Random(seed).shuffle(rows).map(({ text }) => ({ text })) },
      resources: [
        createResource('Model', 'large', {
          baseURL: sim.url,
          model: 'large',
          parameters: { temperature: 0 },
          pricing: PRICING,
        }),
        createResource('Model', 'embeddings', {
          baseURL: values.url,
          model: values.model,
          protocol: 'Embeddings',
          limits: { concurrency: 2 },
          pricing: { input: 0.02, output: 0 },
        }),
        createResource('SubtaskTemplate', 'intent', {
          model: 'large',
          system: "Name the intent of a bank customer's message.",
          prompt: '{{ text }}',
          output: { schema: { type: 'object', required: ['intent'], properties: { intent: { enum: intents } } } },
          // No run reuses the reference outputs of another.
          cache: { revision: randomUUID() },
        }),
        createResource('AgentJob', 'classify', {
          steps: [
            {
              name: 'intents',
              template: 'intent',
              forEach: 'messages',
              optimize: { minAgreement: 0.95, embeddingModel: 'embeddings' },
            },
          ],
          outputs: [{ name: 'intents', from: 'intents' }],
        }),
      ],
    });
    const { progress, conditions } = jobs.classify!;
    console.log([conditions![0]!.message, ...formatOptimizations(progress!)].join('\n'));
    let agreeingCount = 0;
    for await (const { text, intent } of outputs.intents!)
      if (categoriesByText.get((text as string).trim()) === intent) agreeingCount++;
    const { plan, trainingRows, candidates } = progress!.steps[0]!.optimization!;
    const { requests } = sim.stats();
    const { user, system } = process.cpuUsage(startUsage);
    return {
      seed,
      plan,
      trainingRows,
      testRows: candidates?.find(({ name }) => name === plan)?.rows,
      requests,
      timesFewer: Number((rows.length / requests).toFixed(2)),
      agreement: Number((agreeingCount / rows.length).toFixed(4)),
      cpuSeconds: Math.round((user + system) / 1e6),
    };
  } finally {
    await sim.close();
  }
}

const results = [];
for (const seed of values.seeds.split(',')) results.push(await measureRun(Number(seed)));
console.table(results);
