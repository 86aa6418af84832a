// Usage: node e2e/formats/record.ts NAME. Writes NAME.tar.gz, a store with every format as this version writes it.
import { execFileSync } from 'node:child_process';
import { existsSync } from 'node:fs';
import { mkdtemp, rm, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { createAgentResponder, createQuestionRows } from '../../hack/sim/agents.ts';
import { startSim } from '../../hack/sim/server.ts';
import { SubtaskRunner } from '../../operator/agents/subtask.ts';
import { KINDS } from '../../operator/api/v1alpha1/kinds.ts';
import { createOptimizationSnapshot, createRunSnapshot } from '../../operator/engine/snapshot.ts';
import { saveLocalObject } from '../../operator/local/state-directory.ts';
import { FileSystemStore } from '../../operator/store/file-system.ts';
import { collectGarbage, GcBarrier } from '../../operator/store/garbage-collector.ts';
import { writeMarker } from '../../operator/store/inventory.ts';
import { assignmentKeys, markerKeys } from '../../operator/store/keys.ts';
import { Tables } from '../../operator/tables/tables.ts';
import { createScriptedPlanner, ONE_ROUND } from '../../operator/testing/scripted-planner.ts';
import { createSlowChain, WORLD } from '../../operator/testing/slow-chain.ts';
import { createStoredRun, ROWS } from './runs.ts';

const archive = join(import.meta.dirname, `${process.argv[2]}.tar.gz`);
if (!process.argv[2] || existsSync(archive)) throw new Error('Give a new name. A recorded store is never replaced.');

const scratch = await mkdtemp(join(tmpdir(), 'apwa-formats-'));
const state = join(scratch, 'state');
const resource = (kind, name, spec) => ({ apiVersion: 'apwa.dev/v1alpha1', kind, metadata: { name }, spec });
const local = [
  resource('DataTable', 'rows', { source: { inline: ROWS } }),
  resource('DataTable', 'derived', { derive: { from: ['rows'], sql: 'SELECT id FROM rows WHERE open' } }),
  resource('AgentJob', 'local', { steps: [{ name: 'all', sql: 'SELECT * FROM derived' }], outputs: [{ name: 'ids' }] }),
];
await writeFile(join(scratch, 'local.yaml'), local.map((object) => JSON.stringify(object)).join('\n---\n'));
const main = join(import.meta.dirname, '../../operator/cli/main.ts');
execFileSync(process.execPath, [main, 'run', '-f', join(scratch, 'local.yaml'), '--state', state]);

const agents = createAgentResponder(WORLD, 0.01);
const respond = createScriptedPlanner([ONE_ROUND], (request) =>
  request.model === 'agents' ? agents(request) : undefined,
);
const sim = await startSim({ latency: 0, respond });
const store = new FileSystemStore(state);
const tables = new Tables(store, scratch);
// The URL is part of a response's key, so the stored one is fixed and only the requests go to the simulator.
const model = (id, baseURL = 'http://model.invalid/v1') =>
  KINDS.Model.spec.parse({ baseURL, model: id, parameters: { max_tokens: id === 'agents' ? 20 : 2000 } });

async function record(spec) {
  const keyPrefix = assignmentKeys.run(spec.job, spec.id);
  await store.put(assignmentKeys.spec(keyPrefix), JSON.stringify(spec));
  const models = Object.fromEntries(Object.entries(spec.models).map(([name, m]) => [name, model(m.model, sim.url)]));
  const host = { storeFile: (key, data) => store.put(keyPrefix + key, data) };
  const executor = new SubtaskRunner({ ...spec, models }, async () => undefined, host);
  const run = await createStoredRun(spec, { store, tables, scratch, executor });
  const watch = setInterval(
    () => run.getState().progress.failed && (clearInterval(watch), void run.stop()),
    100,
  ).unref();
  const { reason, message, succeeded } = await run.execute().catch((error) => error);
  executor.close();
  if (spec.job === 'stopped' ? reason !== 'Stopped' : !succeeded) throw new Error(message);
}

const rows = await tables.loadRows(ROWS);
async function recordJob(name, given, template) {
  const spec = KINDS.AgentJob.spec.parse({ outputs: [{ name: 'out', contract: { rowsMatch: 'rows' } }], ...given });
  const templates = template
    ? { t: KINDS.SubtaskTemplate.spec.parse({ model: 'm', prompt: '{{ text }}', ...template }) }
    : {};
  await record(
    createRunSnapshot(name, '1', spec, {
      tables: { rows },
      templates,
      models: { m: model('sim'), boss: model('boss') },
    }),
  );
  await saveLocalObject(state, { ...resource('AgentJob', name, spec), status: { run: '1' } });
}

const steps = [{ name: 'said', template: 't', forEach: 'rows' }];
await recordJob('steps', { steps }, {});
await recordJob('agent', { steps }, { helpers: [{ name: 'aide', description: 'Helps.' }] });
await recordJob('planned', { task: { prompt: 'Answer each row.', manager: 'boss', models: ['m'], tables: ['rows'] } });
sim.configure({
  rules: [
    { contains: 'Stop: row <8>', action: 'refuse' },
    { contains: 'Stop:', action: 'hang' },
  ],
});
await recordJob('stopped', { steps }, { prompt: 'Stop: {{ text }}' });
const questions = await tables.loadRows(createQuestionRows(60));
const graph = KINDS.WorkflowGraph.spec.parse(createSlowChain());
await record(
  createOptimizationSnapshot('chain', graph, {
    tables: { questions },
    templates: {},
    models: { small: model('agents') },
  }),
);

// What the operator keeps: `rows` has replaced another version, whose clock has started.
await writeMarker(store, markerKeys.tableName('rows', (await tables.loadRows([{ id: 'old' }])).digest));
await writeMarker(store, markerKeys.tableName('rows', rows.digest));
await collectGarbage(store, new GcBarrier(), () => ({ tables: [], jobs: [], keyPrefixes: [] }), {});

await Promise.all([tables.close(), sim.close()]);
execFileSync('tar', ['--owner=0', '--group=0', '-czf', archive, '-C', state, '.']);
await rm(scratch, { recursive: true });
