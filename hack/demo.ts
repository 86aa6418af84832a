// Runs examples/demo.yaml on the endpoint that the environment names, or else on a small local model.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdir, readFile, writeFile } from 'node:fs/promises';
import { parseAllDocuments } from 'yaml';
import { startModel } from './model/server.ts';

const DIRECTORY = '.apwa/demo';
const OPENAI = { url: 'https://api.openai.com/v1', id: 'gpt-4o-mini' };
// A fixed address lets a second demo reuse the first one's responses.
const LOCAL_PORT = 18_731;
const { OPENAI_BASE_URL, OPENAI_API_KEY, OPENAI_MODEL } = process.env;

async function readUserEndpoint(): Promise<{ url: string; id: string }> {
  if (!OPENAI_BASE_URL) return { url: OPENAI.url, id: OPENAI_MODEL || OPENAI.id };
  const url = OPENAI_BASE_URL.replace(/\/+$/, '');
  if (OPENAI_MODEL) return { url, id: OPENAI_MODEL };
  const headers = OPENAI_API_KEY ? { authorization: `Bearer ${OPENAI_API_KEY}` } : undefined;
  const offered = await fetch(`${url}/models`, { headers, signal: AbortSignal.timeout(10_000) })
    .then(async (response) => ((await response.json()) as { data?: { id: string }[] }).data)
    .catch(() => undefined);
  if (offered?.length === 1) return { url, id: offered[0]!.id };
  console.error('error: set OPENAI_MODEL to the model that the demo should use at OPENAI_BASE_URL.');
  process.exit(2);
}

const local = OPENAI_BASE_URL || OPENAI_API_KEY ? undefined : await startModel({ port: LOCAL_PORT });
try {
  const { url, id } = local ?? (await readUserEndpoint());
  const documents = parseAllDocuments(await readFile('examples/demo.yaml', 'utf8'));
  const model = documents.find((document) => document.get('kind') === 'Model')!;
  model.setIn(['spec', 'baseURL'], url);
  model.setIn(['spec', 'model'], id);
  // The example's parameters suit the small model. Reasoning models reject them.
  if (!local) model.deleteIn(['spec', 'parameters']);
  await mkdir(DIRECTORY, { recursive: true });
  await writeFile(`${DIRECTORY}/demo.yaml`, documents.join(''));

  const args = ['run', '-f', `${DIRECTORY}/demo.yaml`, '--state', `${DIRECTORY}/state`, '--out', DIRECTORY];
  if (OPENAI_API_KEY) args.push('--secret', 'llm/apiKey=OPENAI_API_KEY');
  console.log(`Turning order messages into columns with ${id}${local ? ', on this CPU' : ''}.\n`);
  console.log(`$ apwa ${args.join(' ')}`);
  const [code] = await once(spawn(process.execPath, ['operator/cli/main.ts', ...args], { stdio: 'inherit' }), 'exit');
  process.exitCode = code ?? 1;
  if (code === 0) {
    const lines = (await readFile(`${DIRECTORY}/orders.jsonl`, 'utf8')).trimEnd().split('\n');
    console.table(lines.map((line) => JSON.parse(line)));
    console.log(`The rows are in ${DIRECTORY}/orders.jsonl. Run it again, and every response is reused.`);
  }
} finally {
  await local?.close();
}
