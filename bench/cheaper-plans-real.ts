// One optimized step with real models on the CPU: SmolLM2 1.7B is the reference, and SmolLM2 360M the candidate.
// `--input` is a JSON Lines file whose column `text` holds messages to a bank. Prices are proportional to model size.
import { mkdtempDisposable, readFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { parseArgs } from 'node:util';
import { startModel } from '../hack/model/server.ts';
import { API_VERSION } from '../operator/api/v1alpha1/fields.ts';
import { type Manifest, runManifests } from '../operator/index.ts';
import { formatOptimizations } from '../operator/local/format-optimization.ts';

const { values } = parseArgs({
  options: {
    input: { type: 'string' },
    // With the same directory and port, an interrupted run continues from its cached responses.
    state: { type: 'string' },
    port: { type: 'string', default: '18080' },
    rows: { type: 'string', default: '150' },
    'min-agreement': { type: 'string', default: '0.8' },
  },
});
if (!values.input) throw new Error('Set --input to a JSON Lines file with a column "text".');
const lines = (await readFile(values.input, 'utf8')).trim().split('\n');
const rows = Array.from({ length: Number(values.rows) }, (_, index) => ({
  text: (JSON.parse(lines[Math.floor((index * lines.length) / Number(values.rows))]!) as { text: string }).text,
}));

await using tempDirectory = await mkdtempDisposable(join(tmpdir(), 'apwa-bench-'));
const port = Number(values.port);
const large = await startModel({ name: 'SmolLM2-1.7B-Instruct', port });
const small = await startModel({ port: port + 1 });
const createResource = (kind: string, name: string, spec: object): Manifest =>
  ({ apiVersion: API_VERSION, kind, metadata: { name }, spec }) as Manifest;
const createModel = (name: string, { url, id }: typeof large, price: number): Manifest =>
  createResource('Model', name, {
    baseURL: url,
    model: id,
    contextWindow: 2048,
    parameters: { temperature: 0 },
    limits: { concurrency: 4 },
    pricing: { input: price, output: 4 * price },
  });
const startTime = performance.now();
try {
  const { jobs } = await runManifests({
    stateDirectory: values.state ?? tempDirectory.path,
    tables: { messages: rows },
    resources: [
      createModel('large', large, 1.7),
      createModel('small', small, 0.36),
      createResource('SubtaskTemplate', 'topic', {
        model: 'large',
        parameters: { max_tokens: 16 },
        system: "Name the topic of a bank customer's message: card, transfer or other.",
        examples: [
          { input: { text: 'My card was declined.' }, output: { topic: 'card' } },
          { input: { text: 'How do I close my account?' }, output: { topic: 'other' } },
          { input: { text: 'My transfer has not arrived.' }, output: { topic: 'transfer' } },
        ],
        prompt: '{{ text }}',
        output: {
          schema: {
            type: 'object',
            required: ['topic'],
            properties: { topic: { enum: ['card', 'transfer', 'other'] } },
          },
        },
      }),
      createResource('AgentJob', 'classify', {
        steps: [
          {
            name: 'topics',
            template: 'topic',
            forEach: 'messages',
            optimize: { minAgreement: Number(values['min-agreement']), models: ['small'] },
          },
        ],
      }),
    ],
  });
  const { progress, conditions } = jobs.classify!;
  console.log([conditions![0]!.message, ...formatOptimizations(progress!)].join('\n'));
  console.table(progress!.models!.map(({ name, usage }) => ({ name, ...usage })));
  console.log(`${Math.round((performance.now() - startTime) / 1000)} s`);
} finally {
  await Promise.all([large.close(), small.close()]);
}
