import { expect, test } from '@jest/globals';
import { KINDS } from '../api/v1alpha1/kinds.ts';
import { createLocalFixture, createNumberedRows, waitUntil } from '../testing/local-fixture.ts';
import { startPooledRun } from '../testing/pooled-run.ts';
import { createScriptedPlanner, ONE_ROUND } from '../testing/scripted-planner.ts';
import { buildControls, computeWorkHash } from './snapshot.ts';

const prices = { input: 2, output: 10, cachedInput: 0.2 };
const STEPS = [{ name: 'map', template: 'echo', forEach: 'rows' }];
const createJob = (overrides = {}) => ({
  data: { rows: createNumberedRows(10) },
  templates: { echo: { prompt: '{{ text }}', retries: 0 } },
  steps: STEPS,
  model: { pricing: prices },
  serviceTier: 'Flex',
  ...overrides,
});
const createFixture = (options = {}) => createLocalFixture({ models: { '*': { prices } }, ...options });
const countByTier = (sim) =>
  Object.fromEntries(Object.entries(sim.stats().byTier).map(([tier, { billedRequests }]) => [tier, billedRequests]));

test('a 429 for lack of capacity costs nothing and consumes no attempt, also in a worker', async () => {
  const fixture = await createFixture({ rules: [{ contains: '<3>', action: 'flexUnavailable', times: 2 }] });
  const { startWorker, result } = await startPooledRun(fixture, createJob());
  await startWorker();
  const { progress } = await result;
  expect(progress).toMatchObject({ succeeded: 10, throttled: 2, unconfirmed: { tokens: 0 } });
  expect(countByTier(fixture.sim)).toEqual({ flex: 10 });
  expect(progress.usage.cost).toBeCloseTo(fixture.sim.stats().cost, 9);
});

test('a pack that gets a 429 for lack of capacity is sent again whole, at the Flex price', async () => {
  const { run, sim } = await createFixture({ rules: [{ contains: '<3>', action: 'flexUnavailable', times: 2 }] });
  const { progress } = await run(createJob({ steps: [{ ...STEPS[0], rowsPerRequest: 5 }] }));
  expect(progress).toMatchObject({ succeeded: 10, throttled: 2 });
  expect(countByTier(sim)).toEqual({ flex: 2 });
  expect(progress.usage.cost).toBeCloseTo(sim.stats().cost, 9);
});

test('a response that was served at the standard tier is priced at the standard tier', async () => {
  const { run, sim } = await createFixture({ flexTier: 'ignored' });
  const { progress } = await run(createJob());
  expect(countByTier(sim)).toEqual({ standard: 10 });
  expect(progress.usage.cost).toBeCloseTo(sim.stats().cost, 9);
});

test("a request may wait longer than the template's timeout", async () => {
  const { run } = await createFixture({ latency: 100 });
  const templates = { echo: { prompt: '{{ text }}', retries: 0, timeout: '1ms' } };
  expect((await run(createJob({ templates }))).progress.succeeded).toBe(10);
});

test('an edit to Standard applies to the subtasks that wait for capacity', async () => {
  const { start, sim } = await createFixture({ rules: [{ contains: '', action: 'flexUnavailable' }] });
  const { run, result, controls } = await start(createJob({ data: { rows: createNumberedRows(2) } }));
  await waitUntil(() => sim.stats().requests > 0);
  run.setControls({ ...controls, isFlex: undefined });
  expect((await result).progress.succeeded).toBe(2);
  expect(countByTier(sim)).toEqual({ standard: 2 });
});

test('a sample uses the standard tier, and the tier is in no cache key and not in workHash', async () => {
  const { run, sim } = await createFixture();
  await run(createJob({ sample: 4 }));
  await run(createJob());
  await run(createJob({ serviceTier: 'Standard' }));
  expect(countByTier(sim)).toEqual({ standard: 4, flex: 6 });
  const spec = KINDS.AgentJob.spec.parse({ steps: STEPS });
  expect(computeWorkHash({ ...spec, serviceTier: 'Flex' })).toBe(computeWorkHash(spec));
});

test('the manager model and its trial use the standard tier', async () => {
  const { run, sim } = await createFixture({ respond: createScriptedPlanner([ONE_ROUND]) });
  const { progress } = await run({
    data: { rows: createNumberedRows(40) },
    task: { prompt: 'Answer each row.', manager: 'boss', models: ['m'], tables: ['rows'] },
    outputs: [{ name: 'out', contract: { rowsMatch: 'rows' } }],
    serviceTier: 'Flex',
  });
  expect(countByTier(sim)).toEqual({ standard: progress.manager.calls + 3, flex: 37 });
});

test('an endpoint that rejects the tier stalls the job with advice on serviceTier', async () => {
  const { start } = await createFixture({ flexTier: 'rejected' });
  const { run } = await start(createJob());
  await waitUntil(() => run.getState().stall);
  expect(run.getState().stall).toEqual({ reason: 'RequestRejected', message: expect.stringContaining('serviceTier') });
  await run.stop();
});

test('a protocol without the tier is rejected, unless only the manager model uses it', () => {
  const models = { claude: { protocol: 'AnthropicMessages' }, gpt: {} };
  const buildFlexControls = (task) => buildControls({ serviceTier: 'Flex', task }, models);
  expect(() => buildFlexControls()).toThrow(
    'Model "claude" has the protocol AnthropicMessages, which has no Flex tier',
  );
  expect(() => buildFlexControls({ manager: 'claude', models: [] })).toThrow('no Flex tier');
  expect(buildFlexControls({ manager: 'claude', models: ['gpt'] }).isFlex).toBe(true);
});
