import { beforeAll, expect, test } from '@jest/globals';
import { LABELS } from '../operator/kube/cluster.ts';
import { BATCH_FAULTS, createTwoStepJob, PRICES } from '../operator/testing/batch-job.ts';
import { isOwnCluster } from './cluster/control.ts';
import { listPods, signalPod, waitForOperatorPod, waitForPod } from './faults-support.ts';
import { install, waitUntil, withTestNamespace } from './harness.ts';
import { createJob, createSecret, createTemplate, createTickets, createTicketTable } from './redaction.ts';

// batch.soak.ts runs the same job and faults with 120,000 rows.
const ROW_COUNT = 2000;
const API_KEY = 'batch-key';

beforeAll(install);

(isOwnCluster ? test.concurrent : test.skip)(
  'a two-step batch job pays once for each row, through a killed worker, a killed operator and every batch fault',
  withTestNamespace({ latency: 0, models: { '*': { prices: PRICES } }, batchFaults: BATCH_FAULTS }, async (t) => {
    const lines = createTickets(ROW_COUNT).map((row) => `${JSON.stringify(row)}\n`);
    await t.apwa('table', 'push', 'tickets', await t.writeFile('tickets.jsonl', lines.join('')));
    await t.apply(...createTwoStepJob({ baseURL: t.sim.url }, { serviceTier: 'Batch', budget: { cost: 1000 } }));
    await waitUntil('the first create call', () => t.sim.stats().batches.length);
    await signalPod(await waitForPod(t.namespace, 'worker'), 'SIGKILL');
    await signalPod(await waitForOperatorPod(), 'SIGKILL');
    await waitUntil('the second step', () => t.sim.stats().billedRequests > ROW_COUNT);

    const { progress } = (await t.waitForCondition('AgentJob', 'classify', 'Complete')).status;
    const bill = t.sim.stats();
    expect(bill).toMatchObject({ timesBilled: { 1: 2 * ROW_COUNT }, billedRequests: 2 * ROW_COUNT, storedFiles: 0 });
    expect(Object.keys(bill.byTier)).toEqual(['batch']);
    expect(progress.usage.cost / bill.cost).toBeCloseTo(1, 6);
    expect(progress.unconfirmed.cost).toBe(0);
    const rows = await t.readRows('topics');
    expect(rows.filter(({ text, topic }) => topic.includes(text))).toHaveLength(ROW_COUNT);
    await waitUntil('the removal of the finalizer', () => !t.getLatest('AgentJob', 'classify').metadata.finalizers);
  }),
);

async function startHeldJob(t) {
  await t.apply(
    createSecret('llm', { key: API_KEY }),
    t.createModel({ apiKeySecretRef: { name: 'llm', key: 'key' } }),
    createTicketTable(100),
    createTemplate(),
    createJob({ serviceTier: 'Batch' }),
  );
  await t.waitForCondition('AgentJob', 'redact', 'WaitingForBatches');
}

const HELD = { latency: 0, apiKey: API_KEY, batchHoldAt: 0.4 };

test.concurrent(
  'a waiting job holds no pod, and deleting it cancels its batch and keeps the finished rows',
  withTestNamespace(HELD, async (t) => {
    await startHeldJob(t);
    const { status } = await t.waitForCondition('AgentJob', 'redact', 'WaitingForBatches', (job) => job.status.yielded);
    expect(status.progress.batches).toMatchObject([{ step: 'clean', phase: 'Running', requests: 100, succeeded: 40 }]);
    await waitUntil('no pods', async () => !(await listPods(t.namespace, LABELS.role)).length);

    await t.kubectl('delete', 'agentjob', 'redact', '--timeout=120s');
    expect(t.sim.stats()).toMatchObject({ batches: [{ status: 'cancelled' }], storedFiles: 0 });
    await t.apply(createJob());
    expect((await t.waitForCondition('AgentJob', 'redact', 'Complete')).status.progress.reused).toBe(40);
    expect(t.sim.stats().timesBilled).toEqual({ 1: 100 });
  }),
);

test.concurrent(
  'suspending a job and editing it each cancel its batch and keep the finished rows',
  withTestNamespace(HELD, async (t) => {
    await startHeldJob(t);
    await t.patch('AgentJob', 'redact', { suspend: true });
    const { status } = await t.waitForCondition('AgentJob', 'redact', 'Suspended', (job) => job.status.yielded);
    expect(status.progress.succeeded).toBe(40);

    await t.patch('AgentJob', 'redact', { suspend: false });
    await waitUntil('the second batch', () => t.sim.stats().batches[1]?.billedCount);
    await t.patch('AgentJob', 'redact', { serviceTier: 'Standard' });
    expect((await t.waitForCondition('AgentJob', 'redact', 'Complete')).status.progress.reused).toBe(64);
    const { batches, timesBilled, storedFiles } = t.sim.stats();
    expect([batches.map((batch) => batch.status), timesBilled, storedFiles]).toEqual([
      ['cancelled', 'cancelled'],
      { 1: 100 },
      0,
    ]);
  }),
);

test.concurrent(
  'a job whose Secret is deleted with it is not kept by its finalizer',
  withTestNamespace(HELD, async (t) => {
    await startHeldJob(t);
    await waitUntil('no pods', async () => !(await listPods(t.namespace, LABELS.role)).length);
    await t.kubectl('delete', 'secret/llm', 'agentjob/redact', '--timeout=120s');
    await waitUntil('the event', async () => (await t.kubectl('get', 'events')).includes('BatchesAbandoned'));
  }),
);
