import { mkdirSync, readdirSync } from 'node:fs';
import { join } from 'node:path';
import { expect, jest, test } from '@jest/globals';
import { AbortError, runManifests, ValidationError } from './index.ts';
import { createLocalFixture, createResource, waitUntil } from './testing/local-fixture.ts';
import { createNumberedRows } from './testing/rows.ts';

function deepFreeze(value) {
  if (typeof value === 'object' && value) Object.values(Object.freeze(value)).forEach(deepFreeze);
  return value;
}

async function createFixture(simOptions, model) {
  const fixture = await createLocalFixture(simOptions);
  const stateDirectory = join(fixture.dir, 'state');
  const run = (rows, { job = 'job', ...options } = {}) =>
    runManifests({
      resources: deepFreeze([
        createResource('Model', 'm', { baseURL: fixture.sim.url, model: 'sim', ...model }),
        createResource('SubtaskTemplate', 't', { model: 'm', prompt: '{{ text }}', system: null }),
        createResource('AgentJob', job, {
          steps: [{ name: 's', template: 't', forEach: 'rows' }],
          outputs: [{ name: job }],
        }),
      ]),
      tables: { rows },
      stateDirectory,
      ...options,
    });
  const listScratch = () => readdirSync(stateDirectory).filter((name) => name.startsWith('.run-'));
  return { ...fixture, run, stateDirectory, listScratch };
}

const readColumn = (rows, column) => Array.fromAsync(rows, (row) => row[column]);

test('a failed job returns its status, rows and error rows, and leaves the process unchanged', async () => {
  const { run, listScratch } = await createFixture(
    { apiKey: 'right', rules: [{ contains: '<1>', action: 'refuse' }] },
    { apiKeySecretRef: { name: 'llm', key: 'key' } },
  );
  const spies = [jest.spyOn(console, 'log'), jest.spyOn(console, 'error'), jest.spyOn(process, 'on')];
  const events = [];
  async function* generateRows() {
    yield* createNumberedRows(3);
  }
  const { succeeded, jobs, outputs } = await run(generateRows(), {
    secrets: { llm: { key: 'right' } },
    onProgress: (event) => events.push(event),
  });
  expect([...spies.flatMap((spy) => spy.mock.calls), process.exitCode]).toEqual([undefined]);
  jest.restoreAllMocks();
  expect([succeeded, jobs.job.conditions[0].reason]).toEqual([false, 'SubtasksFailed']);
  expect(events.at(-1)).toMatchObject({ kind: 'AgentJob', name: 'job', progress: { succeeded: 2, failed: 1 } });
  expect(await readColumn(outputs.job, 'id')).toEqual(['0', '2']);
  expect(await Array.fromAsync(outputs.job.errors)).toMatchObject([{ id: '1', _error: { reason: 'Refused' } }]);
  for await (const _ of outputs.job) break;
  expect(listScratch()).toEqual([]);
});

test('integers keep every digit, and exactNumbers also keeps those of decimals', async () => {
  const { run } = await createFixture();
  const rows = [{ text: 'a', id: 2n ** 62n + 1n, nested: { price: JSON.rawJSON('1.10') }, date: new Date(0) }];
  expect(await Array.fromAsync((await run(rows)).outputs.job)).toMatchObject([
    { id: 2n ** 62n + 1n, nested: { price: 1.1 }, date: '1970-01-01T00:00:00.000Z' },
  ]);
  const exactRows = await Array.fromAsync((await run(rows, { exactNumbers: true })).outputs.job);
  expect(JSON.stringify(exactRows)).toContain('"id":4611686018427387905,"nested":{"price":1.10}');
});

test.each([
  ['a misspelled option', [], { dryrun: true }, /options: .*dryrun/],
  ['an unused table', [], { tables: { row: [] } }, /tables\["row"\]: .* only the tables rows/],
  ['NaN', [{ text: 'a' }, { text: NaN }], {}, /tables\["rows"\]: Row 2 has a value with no JSON form/],
  ['a Map', [{ text: new Map() }], {}, /Row 1 has a value/],
  ['a row that is no object', ['a'], {}, /Row 1 is not an object/],
  ['an invalid resource', [], { resources: [createResource('Model', 'm', {})] }, /resources\[0\]: spec\.\w+: required/],
])('%s is rejected before any request', async (_, rows, options, expectedMessage) => {
  const { run, sim } = await createFixture();
  const error = await run(rows, options).catch((error) => error);
  expect(error).toBeInstanceOf(ValidationError);
  expect([error.message, sim.stats().requests]).toEqual([expect.stringMatching(expectedMessage), 0]);
});

test('an aborted run rejects, and the next run repeats no request', async () => {
  const { run, sim, listScratch } = await createFixture({ rules: [{ contains: '<2>', action: 'hold' }] });
  const abortController = new AbortController();
  const running = run(createNumberedRows(3), { signal: abortController.signal }).catch((error) => error);
  await waitUntil(() => sim.stats().requests === 3);
  abortController.abort('cause');
  expect(await running).toBeInstanceOf(AbortError);
  expect(await running).toMatchObject({ reason: 'Interrupted', cause: 'cause' });
  sim.configure({ rules: null });
  const { succeeded, jobs } = await run(createNumberedRows(3));
  expect([succeeded, jobs.job.progress.reused, listScratch()]).toEqual([true, 2, []]);
});

test('an abort ends the wait for an iterable, and the errors of an iterable or of onProgress are rethrown', async () => {
  const { run } = await createFixture();
  const abortController = new AbortController();
  async function* generateRows(onEnd) {
    yield { text: 'a' };
    await onEnd();
  }
  const hang = () => new Promise(() => abortController.abort());
  await expect(run(generateRows(hang), { signal: abortController.signal })).rejects.toBeInstanceOf(AbortError);
  const error = new Error('from the caller');
  const throwError = () => {
    throw error;
  };
  await expect(run(generateRows(throwError))).rejects.toBe(error);
  await expect(run([{ text: 'a' }], { onProgress: throwError })).rejects.toBe(error);
});

test('concurrent runs share a state directory, and only one of them runs a given job', async () => {
  const { run, sim, stateDirectory, listScratch } = await createFixture({ rules: [{ contains: '', action: 'hold' }] });
  // Left by a dead process with the same id.
  mkdirSync(join(stateDirectory, `.run-${process.pid}-stale`), { recursive: true });
  const sameJobRuns = [run([{ text: 'a' }]), run([{ text: 'a' }])];
  const otherJobRun = run([{ text: 'b' }], { job: 'other' });
  expect((await Promise.race(sameJobRuns)).jobs.job.conditions[0].reason).toBe('AlreadyRunning');
  await waitUntil(() => sim.stats().requests === 2);
  sim.configure({ rules: null });
  expect((await Promise.all(sameJobRuns)).filter(({ succeeded }) => succeeded)).toHaveLength(1);
  expect(await readColumn((await otherJobRun).outputs.other, 'text')).toEqual(['b']);
  expect([sim.stats().requests, listScratch()]).toEqual([2, []]);
});

test('an open iterator protects its output from pruning, and a pruned output fails with TableLost', async () => {
  const { run } = await createFixture();
  const { outputs } = await run([{ text: 'a' }]);
  const iterator = outputs.job[Symbol.asyncIterator]();
  await iterator.next();
  for (const text of ['b', 'c']) await run([{ text }]);
  expect(await readColumn(outputs.job, 'text')).toEqual(['a']);
  await iterator.return();
  for (const text of ['b', 'c']) await run([{ text }]);
  await expect(readColumn(outputs.job, 'text')).rejects.toMatchObject({ reason: 'TableLost' });
});
