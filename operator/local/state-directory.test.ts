import { mkdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { expect, test } from '@jest/globals';
import { keys } from '../store/keys.ts';
import { writeRecord } from '../store/record.ts';
import { createLocalFixture, createNumberedRows, createResource, waitUntil } from '../testing/local-fixture.ts';
import { PinningStore, pruneTables } from './prune.ts';
import { createScratchDirectory, saveLocalObject } from './state-directory.ts';

async function createPruneFixture() {
  const fixture = await createLocalFixture();
  const stateDirectory = join(fixture.dir, '.apwa');
  const scratch = await createScratchDirectory(stateDirectory);
  // The parent of the test process represents another live `apwa run`.
  const otherScratch = join(stateDirectory, `.run-${process.ppid}-other`);
  mkdirSync(otherScratch);
  return {
    ...fixture,
    stateDirectory,
    scratch,
    otherScratch,
    prune: () => pruneTables(stateDirectory, scratch),
    load: (value) => fixture.tables.loadRows([{ value }]),
    isStored: ({ digest }) => fixture.store.has(keys.table(digest)),
  };
}

test('repeated runs keep the current and previous tables, and every cached response', async () => {
  const { apwa, write, store, sim } = await createLocalFixture();
  write('job.yaml', [
    createResource('AgentJob', 'job', {
      steps: [{ name: 's', template: 't', forEach: 'rows' }],
      outputs: [{ name: 'out' }],
    }),
    createResource('SubtaskTemplate', 't', { model: 'm', prompt: '{{ text }}' }),
    createResource('Model', 'm', { baseURL: sim.url, model: 'sim' }),
  ]);
  for (const text of ['a', 'b', 'c', 'a']) {
    write('rows.jsonl', JSON.stringify({ text }));
    expect((await apwa(['run', '-f', 'job.yaml', '--table', 'rows=rows.jsonl'])).code).toBe(0);
  }
  expect((await store.list('tables/')).filter((key) => key.endsWith('.parquet'))).toHaveLength(4);
  expect(sim.stats().log).toHaveLength(3);
  expect(JSON.parse((await apwa(['job', 'results', 'job', '--state', '.apwa'])).stdout).text).toBe('a');
});

test("lineage, the current run and an unfinished run's checkpoint keep their tables", async () => {
  const { store, tables, stateDirectory, prune, load, isStored } = await createPruneFixture();
  const [ancestor, current, checkpointed, replaced] = await Promise.all(['a', 'b', 'c', 'd'].map(load));
  const derived = await tables.query('SELECT upper(value) FROM t', { t: ancestor });
  await saveLocalObject(stateDirectory, { ...createResource('DataTable', 'derived', {}), status: derived });
  await saveLocalObject(stateDirectory, { ...createResource('AgentJob', 'job', {}), status: { run: 'current' } });
  await writeRecord(store, keys.run('job', 'current', 'spec'), { current });
  await writeRecord(store, keys.run('job', 'unfinished', 'manager'), { checkpointed });
  for (const file of ['manager', 'result']) await writeRecord(store, keys.run('job', 'ended', file), { replaced });
  await prune();
  expect(await isStored(replaced)).toBe(true);
  await prune();
  const stored = await Promise.all([ancestor, derived, current, checkpointed, replaced].map(isStored));
  expect(stored).toEqual([true, true, true, true, false]);
});

test('a version that another process has used stays until that process ends', async () => {
  const { stateDirectory, otherScratch, prune, load, isStored } = await createPruneFixture();
  const table = await load('a');
  await prune();
  await new PinningStore(stateDirectory, otherScratch).has(keys.table(table.digest));
  await prune().then(prune);
  expect(await isStored(table)).toBe(true);
  rmSync(otherScratch, { recursive: true });
  await prune().then(prune);
  expect(await isStored(table)).toBe(false);
});

test('the first use of a version waits while another process prunes', async () => {
  const { store, stateDirectory, scratch, otherScratch, load } = await createPruneFixture();
  const key = keys.table((await load('a')).digest);
  writeFileSync(join(otherScratch, 'prune-lock'), '');
  const isStored = new PinningStore(stateDirectory, scratch).has(key);
  await sleep(50);
  await store.delete(key);
  rmSync(join(otherScratch, 'prune-lock'));
  expect(await isStored).toBe(false);
});

test('nothing is erased while a record that could name it is damaged', async () => {
  const { store, prune, load, isStored } = await createPruneFixture();
  const table = await load('a');
  await prune();
  await store.put(keys.localObject('DataTable', 'out'), '');
  await expect(prune()).rejects.toThrow('out.json is damaged');
  expect(await isStored(table)).toBe(true);
});

const RUN = ['run', '-f', 'job.yaml', '--table', 'rows=rows.jsonl', '--out', 'out'];
const STACK_FRAME = /^\s+at /m;

async function createJobFixture(jobSpec, simOptions) {
  const fixture = await createLocalFixture(simOptions);
  const lines = createNumberedRows(20).map((row) => JSON.stringify(row));
  fixture.write('rows.jsonl', lines.join('\n'));
  fixture.write('job.yaml', [
    createResource('AgentJob', 'job', {
      steps: [
        { name: 'selected', sql: 'SELECT * REPLACE (upper(text) AS text) FROM rows' },
        { name: 'generated', template: 't', forEach: 'selected' },
      ],
      outputs: [{ name: 'out' }],
      ...jobSpec,
    }),
    createResource('SubtaskTemplate', 't', { model: 'm', prompt: '{{ text }}' }),
    createResource('Model', 'm', { baseURL: fixture.sim.url, model: 'sim' }),
  ]);
  const listPaths = async (pattern) =>
    (await fixture.store.list('')).filter((key) => pattern.test(key)).map((key) => fixture.store.locate(key));
  return { ...fixture, listPaths };
}

function flipMiddleByte(path) {
  const data = readFileSync(path);
  data[data.length >> 1] ^= 1;
  writeFileSync(path, data);
}

test('with every table and record damaged, a rerun gives the same rows and makes no request', async () => {
  const { apwa, jsonl, prompts, listPaths } = await createJobFixture();
  expect((await apwa(RUN)).code).toBe(0);
  const expected = jsonl('out/out.jsonl');
  const truncate = (path) => writeFileSync(path, readFileSync(path).subarray(0, 30));
  for (const [pattern, damage] of [
    [/\.parquet$/, truncate],
    [/\.(parquet|json)$/, flipMiddleByte],
  ]) {
    for (const path of await listPaths(pattern)) damage(path);
    expect(await apwa(RUN)).toMatchObject({ code: 0, stderr: expect.not.stringMatching(STACK_FRAME) });
    expect([jsonl('out/out.jsonl'), prompts().length]).toEqual([expected, 20]);
  }
});

test('a damaged ledger never lets a run pass its budget', async () => {
  const { apwa, prompts, listPaths } = await createJobFixture({ budget: { subtasks: 5 } });
  expect((await apwa(RUN)).stderr).toContain('BudgetExhausted');
  rmSync((await listPaths(/ledger\.json$/))[0]);
  expect((await apwa(RUN)).stderr).toContain('BudgetExhausted');
  for (const path of await listPaths(/ledger/)) flipMiddleByte(path);
  const { code, stderr } = await apwa(RUN);
  expect([code, prompts().length]).toEqual([1, 5]);
  expect(stderr).toMatch(/ledger\.json is damaged.*spec\.runId/);
  expect(stderr).not.toMatch(STACK_FRAME);
});

// Fails every write of a cache segment while the file "full" exists.
const FAULT_INJECTOR = `
  const fs = require('node:fs');
  const { writeFile } = fs.promises;
  fs.promises.writeFile = async (path, ...rest) => {
    if (!String(path).includes('/answers/') || !fs.existsSync('full')) return writeFile(path, ...rest);
    throw Object.assign(new Error('injected'), { code: fs.readFileSync('full', 'utf8') });
  };
  require('node:module').syncBuiltinESMExports();`;

test.each(['ENOSPC', 'EMFILE'])('responses whose write fails with %s are kept and stored later', async (errorCode) => {
  const { apwa, write, dir, jsonl, prompts } = await createJobFixture();
  write('inject.cjs', FAULT_INJECTOR);
  write('full', errorCode);
  const running = apwa(RUN, { NODE_OPTIONS: '--require ./inject.cjs' });
  let stderr = '';
  running.child.stderr.on('data', (chunk) => (stderr += chunk));
  await waitUntil(() => stderr.includes('held in memory'));
  rmSync(`${dir}/full`);
  expect((await running).code).toBe(0);
  expect([jsonl('out/out.jsonl').length, prompts().length]).toEqual([20, 20]);
});

// Fails every write to a spool once a response has been committed.
const SCRATCH_FAULT_INJECTOR = `
  const fs = require('node:fs');
  const { writeFileSync } = fs;
  fs.writeFileSync = (file, ...rest) => {
    if (typeof file !== 'number' || !fs.existsSync('.apwa/answers')) return writeFileSync(file, ...rest);
    throw Object.assign(new Error('injected'), { code: 'ENOSPC', syscall: 'write' });
  };
  require('node:module').syncBuiltinESMExports();`;

test('a failed scratch write ends the run only after the responses in flight are stored', async () => {
  const { apwa, write, jsonl, prompts } = await createJobFixture(undefined, {
    rules: [{ contains: '<3>', action: 'delay', ms: 1000 }],
  });
  // Rows larger than the spool's buffer are written as they arrive.
  const lines = createNumberedRows(20).map((row) => JSON.stringify({ ...row, padding: 'x'.repeat(200_000) }));
  write('rows.jsonl', lines.join('\n'));
  write('inject.cjs', SCRATCH_FAULT_INJECTOR);
  const failed = await apwa(RUN, { NODE_OPTIONS: '--require ./inject.cjs' });
  expect(failed).toMatchObject({ code: 1, stderr: expect.stringContaining('injected') });
  expect(failed.stderr).not.toMatch(STACK_FRAME);
  expect((await apwa(RUN)).code).toBe(0);
  expect([jsonl('out/out.jsonl').length, prompts().length]).toEqual([20, 20]);
});

test('an interrupt on a full disk reports how many responses are lost', async () => {
  const { apwa, write, prompts } = await createJobFixture();
  write('inject.cjs', FAULT_INJECTOR);
  write('full', 'ENOSPC');
  const running = apwa(RUN, { NODE_OPTIONS: '--require ./inject.cjs' });
  let stderr = '';
  running.child.stderr.on('data', (chunk) => (stderr += chunk));
  await waitUntil(() => stderr.includes('held in memory'));
  // The second signal ends the grace period.
  await waitUntil(() => !running.child.kill('SIGINT'));
  expect((await running).stderr).toMatch(new RegExp(`not stored.*: ${prompts().length}\\.`));
});
