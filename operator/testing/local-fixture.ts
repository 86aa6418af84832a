import { spawn } from 'node:child_process';
import { existsSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { fileURLToPath } from 'node:url';
import { afterEach } from '@jest/globals';
import { stringify } from 'yaml';
import { startSim } from '../../hack/sim/server.ts';
import { SubtaskRunner } from '../agents/subtask.ts';
import { KINDS } from '../api/v1alpha1/kinds.ts';
import { createRun } from '../create-run.ts';
import { buildControls, createRunSnapshot } from '../engine/snapshot.ts';
import { DirectBatchGateway } from '../llm/batch/gateway.ts';
import { FileSystemStore } from '../store/file-system.ts';
import { keys } from '../store/keys.ts';
import { Tables } from '../tables/tables.ts';

const MAIN = fileURLToPath(new URL('../../dist/apwa.js', import.meta.url));

const cleanups = [];
afterEach(async () => {
  for (const cleanup of cleanups.splice(0).reverse()) await cleanup();
});

export const createResource = (kind, name, spec) => ({
  apiVersion: 'apwa.dev/v1alpha1',
  kind,
  metadata: { name },
  spec,
});
export const createOutputSpec = (properties) => ({
  schema: { type: 'object', required: Object.keys(properties), properties },
});
export { createNumberedRows } from './rows.ts';
const mapValues = (object, change) => Object.fromEntries(Object.entries(object).map(([k, v]) => [k, change(v)]));

export async function waitUntil(condition) {
  for (let tries = 0; !(await condition()); tries++) {
    if (tries > 3000) throw new Error(`Never true: ${condition}`);
    await sleep(10);
  }
}

/** A simulated endpoint and a state directory, for tests of the engine and the CLI that need no cluster. */
export async function createLocalFixture(simOptions = {}) {
  const sim = await startSim({ latency: 0, log: true, ...simOptions });
  const dir = mkdtempSync(join(tmpdir(), 'apwa-test-'));
  const store = new FileSystemStore(join(dir, '.apwa'));
  const tables = new Tables(store, mkdtempSync(join(dir, 'scratch-')));
  cleanups.push(
    () => rmSync(dir, { recursive: true, force: true }),
    () => sim.close(),
    () => tables.close(),
  );
  let runs = 0;

  async function read(table) {
    const rows = [];
    if (table) for await (const batch of tables.readRows(table)) rows.push(...batch);
    return rows;
  }

  /** Starts a run in this process. Templates use the Model "m", and "boss" is there for a manager. */
  async function start({
    data = {},
    templates = {},
    model = {},
    models = {},
    workflows,
    id = `run-${runs++}`,
    key,
    host = {},
    wholeSteps = false,
    ...given
  }) {
    // Otherwise a second run would skip its steps, and test nothing of how single responses are reused.
    if (!wholeSteps) await store.delete(keys.finishedSteps('job'));
    const job = KINDS.AgentJob.spec.parse(given);
    const inputs = {
      models: mapValues({ m: { model: 'sim' }, ...(job.task && { boss: { model: 'boss' } }), ...models }, (fields) =>
        KINDS.Model.spec.parse({ baseURL: sim.url, ...fields, ...model }),
      ),
      templates: mapValues(templates, (template) =>
        KINDS.SubtaskTemplate.spec.parse({ model: template.workflowGraph ? undefined : 'm', ...template }),
      ),
      tables: {},
      workflows,
    };
    for (const [name, rows] of Object.entries(data)) inputs.tables[name] = await tables.loadRows(rows);
    const spec = createRunSnapshot('job', id, job, inputs);
    const executor = host.executor?.(spec) ?? new SubtaskRunner(spec, async () => key?.());
    const batchGateway = executor.callBatchApi ? executor : new DirectBatchGateway(spec.models, async () => key?.());
    const scratch = mkdtempSync(join(dir, 'scratch-'));
    const controls = buildControls(job, inputs.models);
    const run = await createRun({
      spec,
      controls,
      store,
      tables,
      scratchDirectory: scratch,
      executor,
      batchGateway,
      ...host.options,
    });
    const result = run
      .execute()
      .finally(() => Promise.all([...new Set([executor, batchGateway])].map((part) => part.close())));
    result.catch(() => {});
    return { run, result, spec, controls, executor };
  }

  /** Runs the real binary in the directory. */
  function apwa(args, env = {}) {
    const child = spawn(process.execPath, [MAIN, ...args], { cwd: dir, env: { ...process.env, ...env } });
    const output = { stdout: '', stderr: '' };
    for (const stream of ['stdout', 'stderr']) child[stream].on('data', (chunk) => (output[stream] += chunk));
    cleanups.push(() => child.kill('SIGKILL'));
    return Object.assign(new Promise((done) => child.on('close', (code) => done({ code, ...output }))), { child });
  }

  return {
    sim,
    dir,
    store,
    tables,
    read,
    start,
    apwa,
    run: async (job) => (await start(job)).result,
    prompts: () => sim.stats().log.map(({ body }) => body.messages.at(-1).content),
    write: (name, content) =>
      writeFileSync(join(dir, name), Array.isArray(content) ? content.map((o) => stringify(o)).join('---\n') : content),
    jsonl: (name) =>
      existsSync(join(dir, name))
        ? readFileSync(join(dir, name), 'utf8').split('\n').filter(Boolean).map(JSON.parse)
        : undefined,
  };
}
