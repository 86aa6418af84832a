import { expect, test } from '@jest/globals';
import { createLocalFixture, createNumberedRows, createResource, waitUntil } from '../testing/local-fixture.ts';

const RUN = ['run', '-f', 'job.yaml', '-o', 'json'];
const PRICES = { input: 1000, output: 1000 };

async function startInterruptedJob(model, signal = 'SIGINT') {
  const fixture = await createLocalFixture({ batchHoldAt: 0.4, models: { '*': { prices: PRICES } } });
  const writeJob = (job) =>
    fixture.write('job.yaml', [
      createResource('Model', 'm', {
        baseURL: fixture.sim.url,
        model: 'sim',
        pricing: PRICES,
        parameters: { max_tokens: 20 },
        ...model,
      }),
      createResource('DataTable', 'rows', { source: { inline: createNumberedRows(10) } }),
      createResource('SubtaskTemplate', 'echo', { model: 'm', prompt: '{{ text }}' }),
      createResource('AgentJob', 'job', {
        serviceTier: 'Batch',
        steps: [{ name: 'map', template: 'echo', forEach: 'rows' }],
        ...job,
      }),
    ]);
  writeJob();
  const running = fixture.apwa(RUN);
  await waitUntil(async () => (await fixture.store.get('objects/AgentJob/job.json'))?.includes('"phase":"Running"'));
  running.child.kill(signal);
  return { ...fixture, writeJob, interrupted: await running };
}

const getProgress = ({ stdout }) => JSON.parse(stdout).items.find(({ kind }) => kind === 'AgentJob').status.progress;

test("Ctrl-C leaves the batch running, and the same command collects it and counts it once in the Model's budget", async () => {
  const { apwa, sim, store, interrupted } = await startInterruptedJob({ budget: { cost: 100, period: 'Month' } });
  expect(interrupted.stderr).toContain('Its batches continue at the provider.');
  expect((await apwa(['job', 'purge', 'job', '--state', '.apwa'])).stderr).toContain('has batches at its provider');
  sim.configure({ batchHoldAt: null });

  expect(getProgress(await apwa(RUN))).toMatchObject({ succeeded: 10, reused: 0, unconfirmed: { cost: 0 } });
  expect(sim.stats()).toMatchObject({ batches: [{ status: 'completed' }], storedFiles: 0 });
  const { days, batchAccounts } = JSON.parse(await store.get('budgets/m.json'));
  expect(Object.values(days)[0].spent.cost).toBeCloseTo(sim.stats().cost, 9);
  expect(batchAccounts).toEqual({});
});

test('an edited job cancels the batch of its earlier run, and reuses its finished rows', async () => {
  const { apwa, sim, writeJob } = await startInterruptedJob();
  writeJob({ serviceTier: 'Standard' });
  expect(getProgress(await apwa(RUN))).toMatchObject({ succeeded: 10, reused: 4 });
  expect(sim.stats()).toMatchObject({ batches: [{ status: 'cancelled' }], timesBilled: { 1: 10 }, storedFiles: 0 });
});

test('a suspended job cancels its batch, and can then be purged', async () => {
  const { apwa, sim, store, writeJob } = await startInterruptedJob();
  writeJob({ suspend: true });
  expect((await apwa(RUN)).stderr).toContain('Suspended');
  expect(sim.stats()).toMatchObject({ batches: [{ status: 'cancelled' }], storedFiles: 0 });
  expect((await apwa(['job', 'purge', 'job', '--state', '.apwa'])).code).toBe(0);
  expect([...(await store.list('answers/')), ...(await store.list('jobs/'))]).toEqual([]);
});

test('a job whose process was killed is not reported as running', async () => {
  const { apwa } = await startInterruptedJob({}, 'SIGKILL');
  const { stdout, stderr } = await apwa(['job', 'results', 'job', '--state', '.apwa']);
  expect(stdout + stderr).toContain('ended before the run did');
});
