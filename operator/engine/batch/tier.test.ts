import { once } from 'node:events';
import { createServer } from 'node:net';
import { describe, expect, jest, test } from '@jest/globals';
import { CompiledTemplate } from '../../agents/compiled-template.ts';
import { computeImageDigest } from '../../store/images.ts';
import { keys } from '../../store/keys.ts';
import { writeRecord } from '../../store/record.ts';
import { createImage } from '../../testing/documents.ts';
import { createLocalFixture, createNumberedRows, createOutputSpec, waitUntil } from '../../testing/local-fixture.ts';
import { startPooledRun } from '../../testing/pooled-run.ts';
import { createScriptedPlanner, ONE_ROUND } from '../../testing/scripted-planner.ts';
import { BatchProviders } from './provider.ts';
import { listRunsWithBatches } from './stored-state.ts';

const PROTOCOLS = ['ChatCompletions', 'Responses', 'AnthropicMessages'];
const PRICES = { input: 2, cachedInput: 0.2, output: 10 };
const ROW_COUNT = 40;
const ONE_STEP = [{ name: 'first', template: 'summarize', forEach: 'rows' }];
const TWO_STEPS = [...ONE_STEP, { name: 'second', template: 'classify', forEach: 'first' }];

const createFixture = (options) =>
  createLocalFixture({ strict: true, models: { '*': { prices: PRICES } }, ...options });

function createJob({ model, template, rowCount = ROW_COUNT, ...fields } = {}) {
  const createTemplate = (prompt, field) => ({
    prompt,
    output: createOutputSpec({ [field]: { type: 'string' } }),
    ...template,
  });
  return {
    id: 'run',
    serviceTier: 'Batch',
    data: { rows: createNumberedRows(rowCount) },
    model: { pricing: PRICES, parameters: { max_tokens: 2000 }, ...model },
    templates: {
      summarize: createTemplate('A {{ text }}', 'summary'),
      classify: createTemplate('B {{ summary }}', 'topic'),
    },
    steps: ONE_STEP,
    ...fields,
  };
}

async function stopRun({ run, result }) {
  await run.stop();
  await expect(result).rejects.toMatchObject({ reason: 'Stopped' });
}

async function waitForStall({ run }) {
  await waitUntil(() => run.getState().stall);
  return run.getState().stall;
}

const waitForBatches = ({ run }) => waitUntil(() => run.getState().waitStartTime);
const listBatchSizes = (sim) => sim.stats().batches.map(({ requestCount }) => requestCount);

/** Shortens the delays before a fallback and a stall. */
function accelerateClock(factor) {
  const now = performance.now.bind(performance);
  return jest.spyOn(performance, 'now').mockImplementation(() => now() * factor);
}

async function getClosedPortUrl() {
  const server = createServer().listen(0, '127.0.0.1');
  await once(server, 'listening');
  const { port } = server.address();
  await once(server.close(), 'close');
  return `http://127.0.0.1:${port}/v1`;
}

describe.each(PROTOCOLS)('%s', (protocol) => {
  test.each(['list', 'create'])(
    'a connection refused at the %s call leaves no batch, and the fallback completes',
    async (call) => {
      using _ = accelerateClock(50);
      using probe = jest.spyOn(BatchProviders.prototype, 'probeEndpoint');
      if (call === 'create') probe.mockResolvedValue(true);
      const { run, sim } = await createFixture();
      const models = { m: { model: 'sim', baseURL: await getClosedPortUrl() }, spare: { model: 'spare' } };
      const { progress } = await run(
        createJob({ model: { protocol }, models, template: { fallbackModels: ['spare'] } }),
      );
      expect(progress).toMatchObject({
        succeeded: ROW_COUNT,
        batches: [{ model: 'spare' }],
        unconfirmed: { tokens: 0 },
      });
      expect(sim.stats().timesBilled).toEqual({ 1: ROW_COUNT });
    },
  );

  test.each([
    ['EndpointUnreachable', getClosedPortUrl],
    ['BatchUnsupported', (url) => `${url}/other`],
    ['Unauthorized', (url) => url],
  ])('a run that stalls with %s leaves no batch to cancel', async (reason, getBaseUrl) => {
    using _ = accelerateClock(200);
    const { start, sim, store } = await createFixture({ apiKey: reason === 'Unauthorized' ? 'right' : null });
    const started = await start(createJob({ model: { protocol, baseURL: await getBaseUrl(sim.url) } }));
    await writeRecord(store, keys.run('job', 'run', 'spec'), started.spec);
    expect(await waitForStall(started)).toMatchObject({ reason });
    await stopRun(started);
    expect([await listRunsWithBatches(store, 'job'), sim.stats().billedRequests]).toEqual([[], 0]);
  });

  test("two steps give the standard tier's rows at half its bill, through every fault", async () => {
    const job = createJob({ model: { protocol }, template: { retries: 5 }, steps: TWO_STEPS });
    const standard = await createFixture();
    const expectedRows = await standard.read(
      (await standard.run({ ...job, serviceTier: 'Standard' })).steps.second.table,
    );
    const kinds = ['lostCreateReply', 'expire', 'tokenLimitExceeded', 'missingLines', 'errorLines', 'failedDownload'];
    const batchFaults = [...kinds, 'truncatedDownload', 'failedUpload', 'failedPoll', 'lateOutputFile'].map((kind) => ({
      kind,
    }));
    const { run, read, sim, store } = await createFixture({ batchFaults });

    const { steps, progress } = await run(job);
    const bill = sim.stats();
    expect(await read(steps.second.table)).toEqual(expectedRows);
    expect(bill).toMatchObject({ timesBilled: { 1: 2 * ROW_COUNT }, billedRequests: 2 * ROW_COUNT, storedFiles: 0 });
    expect(bill.cost / standard.sim.stats().cost).toBeCloseTo(0.5, 6);
    expect(progress).toMatchObject({ succeeded: 2 * ROW_COUNT, reused: 0, pending: 0, unconfirmed: { tokens: 0 } });
    expect(progress.usage.cost / bill.cost).toBeCloseTo(1, 6);
    expect(progress.steps[0].usage.cost + progress.steps[1].usage.cost).toBeCloseTo(bill.cost, 8);
    // Only the two steps' committed responses remain.
    expect(new Set((await store.list('answers/')).map((key) => key.split('/')[1])).size).toBe(2);
    expect(await store.list('jobs/job/run/batches/')).toEqual([]);
  });

  test('a long shared prompt is cached, and the reported cost equals the bill', async () => {
    const { run, sim } = await createFixture({ promptCache: 'breakpoints' });
    const { progress } = await run(
      createJob({ model: { protocol }, template: { system: 'Follow the rules. '.repeat(400) } }),
    );
    expect(sim.stats().cachedTokens).toBeGreaterThan(sim.stats().promptTokens / 2);
    expect(progress.usage.cost / sim.stats().cost).toBeCloseTo(1, 6);
  });

  test('a batch whose create call never returned is adopted by the next process', async () => {
    const { start, run, sim } = await createFixture({ batchFaults: [{ kind: 'hungCreateReply' }] });
    const job = createJob({ model: { protocol } });
    const started = await start(job);
    await waitUntil(() => sim.stats().batches.length);
    await stopRun(started);
    expect((await run(job)).progress.usage.calls).toBe(ROW_COUNT);
    expect(listBatchSizes(sim)).toEqual([ROW_COUNT]);
  });

  test('suspending cancels the batch and commits its finished rows, which the standard tier reuses', async () => {
    const { start, run, sim } = await createFixture({ batchHoldAt: 0.25 });
    const job = createJob({ model: { protocol } });
    const started = await start(job);
    await waitForBatches(started);
    started.run.setControls({ ...started.controls, suspend: true });
    expect(started.run.isQuiescent()).toBe(false);
    await waitUntil(() => started.run.hasCanceledBatches());
    expect(started.run.getState().progress).toMatchObject({ succeeded: 10, pending: 30, usage: { calls: 10 } });
    await stopRun(started);
    expect(sim.stats()).toMatchObject({ batches: [{ status: 'cancelled' }], storedFiles: 0 });
    expect((await run({ ...job, id: 'next', serviceTier: 'Standard' })).progress.reused).toBe(10);
    expect(sim.stats().timesBilled).toEqual({ 1: ROW_COUNT });
  });
});

test("another client's Anthropic batch of the same size is neither adopted nor deleted", async () => {
  const { start, run, sim } = await createFixture({ batchFaults: [{ kind: 'hungCreateReply' }] });
  const job = createJob({ model: { protocol: 'AnthropicMessages' }, rowCount: 1 });
  const started = await start(job);
  await waitUntil(() => sim.stats().batches.length);
  await stopRun(started);
  const params = { model: 'sim', max_tokens: 10, messages: [{ role: 'user', content: 'other' }] };
  await fetch(`${sim.url}/messages/batches`, {
    method: 'POST',
    headers: { 'anthropic-version': '2023-06-01', 'content-type': 'application/json' },
    body: JSON.stringify({ requests: [{ custom_id: 'other-1', params }] }),
  });
  expect((await run(job)).progress.batches).toMatchObject([{ id: sim.stats().batches[0].id }]);
  expect(sim.stats()).toMatchObject({ billedRequests: 2, storedFiles: 1 });
});

test('a restart during a correction does not pay for the rejected response again', async () => {
  const { start, run, sim } = await createFixture({
    batchHoldAt: 0,
    rules: [{ contains: '<3>', action: 'offSchema', times: 1 }],
  });
  const job = createJob();
  const first = await start(job);
  await waitForBatches(first);
  expect(first.run.getState().progress).toMatchObject({
    pending: ROW_COUNT,
    batches: [{ step: 'first', phase: 'Running' }],
  });
  await stopRun(first);
  sim.configure({ batchHoldAt: null });
  await waitUntil(() => sim.stats().batches[0].status === 'completed');
  sim.configure({ batchHoldAt: 0 });
  const second = await start(job);
  await waitUntil(() => sim.stats().batches.length === 2);
  await waitForBatches(second);
  await stopRun(second);
  sim.configure({ batchHoldAt: null });
  expect((await run(job)).progress).toMatchObject({ succeeded: ROW_COUNT, reused: 0, usage: { calls: ROW_COUNT + 1 } });
  expect(listBatchSizes(sim)).toEqual([ROW_COUNT, 1]);
});

test('packs are read back by row after a restart, and a row that one loses is retried alone', async () => {
  const respond = ({ messages }, position) => (position && messages.at(-1).content.includes('<3>') ? '{}' : undefined);
  const { start, run, sim, read } = await createFixture({ batchHoldAt: 0, respond });
  const job = createJob({ rowCount: 41, steps: [{ ...ONE_STEP[0], rowsPerRequest: 10 }] });
  const started = await start(job);
  await waitForBatches(started);
  await stopRun(started);
  sim.configure({ batchHoldAt: null });
  const rows = await read((await run(job)).steps.first.table);
  expect(rows.filter(({ text, summary }) => summary.includes(text))).toHaveLength(41);
  expect(listBatchSizes(sim)).toEqual([5, 1]);
});

test("a refused row goes to the fallback Model's batch, once", async () => {
  const { run, sim, read } = await createFixture({ rules: [{ contains: '<3>', model: 'sim', action: 'refuse' }] });
  const { steps } = await run(
    createJob({ models: { spare: { model: 'spare' } }, template: { fallbackModels: ['spare'] } }),
  );
  expect((await read(steps.first.table)).filter((row) => row.first_model === 'spare')).toMatchObject([{ id: '3' }]);
  expect(listBatchSizes(sim)).toEqual([ROW_COUNT, 1]);
});

test("rows go to the fallback Model while their own Model's batch API is down, and stay there", async () => {
  using _ = accelerateClock(20);
  const { run, sim, read } = await createFixture();
  const down = await createFixture({ batchFaults: [{ kind: 'failedUpload', times: 1000 }] });
  const models = { m: { model: 'sim', baseURL: down.sim.url }, spare: { model: 'spare' } };
  const running = run(createJob({ models, template: { fallbackModels: ['spare'] } }));
  sim.configure({ batchHoldAt: 0 });
  await waitUntil(() => sim.stats().batches.length);
  down.sim.configure({ batchFaults: null });
  sim.configure({ batchHoldAt: null });
  expect(new Set((await read((await running).steps.first.table)).map((row) => row.first_model))).toEqual(
    new Set(['spare']),
  );
  expect([down.sim.stats().billedRequests, listBatchSizes(sim)]).toEqual([0, [ROW_COUNT]]);
});

test("a batch line holds its row's image", async () => {
  const { run, store, prompts } = await createFixture();
  const bytes = createImage(8, 4, 'png', 'red');
  const image = { digest: computeImageDigest(bytes), mediaType: 'image/png', width: 8, height: 4 };
  await store.put(keys.image(image.digest), bytes);
  const { progress } = await run(
    createJob({ data: { rows: [{ text: 'page', image }] }, template: { attachments: ['image'] } }),
  );
  expect(progress.batches).toMatchObject([{ succeeded: 1 }]);
  expect(JSON.stringify(prompts())).toContain(bytes.toString('base64'));
});

test('groups and SQL steps see only complete inputs, and a random query is run once', async () => {
  const { run, sim, read } = await createFixture({ batchFaults: [{ kind: 'expire' }] });
  const job = createJob({
    steps: [
      { name: 'salted', sql: 'SELECT random() AS text, id::INT % 2 AS parity FROM rows' },
      { ...ONE_STEP[0], forEach: 'salted' },
      { name: 'merged', template: 'merge', forEach: 'first', groupBy: ['parity'], failedInputs: 'Skip' },
    ],
  });
  job.templates.merge = { prompt: '{{ parity }} has {{ rows.size }}' };
  expect((await read((await run(job)).steps.merged.table)).map(({ merged }) => merged)).toEqual([
    '0 has 20',
    '1 has 20',
  ]);
  expect(listBatchSizes(sim)).toEqual([ROW_COUNT, ROW_COUNT / 2, 2]);
});

test('a failed row is an error row, and later passes do not send it again', async () => {
  const { run, sim, read } = await createFixture({ rules: [{ contains: '<3>', action: 'refuse' }] });
  const { steps, succeeded } = await run(createJob({ steps: TWO_STEPS, tolerateFailures: 1 }));
  expect([succeeded, await read(steps.second.errors)]).toMatchObject([
    true,
    [{ id: '3', _error: { reason: 'Refused' } }],
  ]);
  expect(listBatchSizes(sim)).toEqual([ROW_COUNT, ROW_COUNT - 1]);
});

test('cache fields that the endpoint rejects are omitted from the next batch', async () => {
  const { run, sim } = await createFixture({ promptCache: 'rejected' });
  const { progress } = await run(createJob({ template: { system: 'Follow the rules. '.repeat(400), retries: 0 } }));
  expect([progress.succeeded, sim.stats().timesBilled]).toEqual([ROW_COUNT, { 1: ROW_COUNT }]);
});

test('batches shrink until they fit the queue', async () => {
  const { run, sim } = await createFixture({ batchLimits: { maxQueuedTokens: 500 }, batchDurationMs: 50 });
  expect((await run(createJob())).progress.succeeded).toBe(ROW_COUNT);
  expect(sim.stats()).toMatchObject({ timesBilled: { 1: ROW_COUNT }, storedFiles: 0 });
  expect(sim.stats().batches[0].status).toBe('failed');
});

test('a batch reserves its worst case across a restart, and the rest follows when it is released', async () => {
  const { start, run, sim } = await createFixture({ batchHoldAt: 0 });
  const job = createJob({ budget: { tokens: 60_000 } });
  const first = await start(job);
  await waitForBatches(first);
  await stopRun(first);
  const second = await start(job);
  second.run.setControls({ ...second.controls, budget: { tokens: 60_001 } });
  await waitForBatches(second);
  expect(second.run.getState()).toMatchObject({ stall: undefined, progress: { unconfirmed: { tokens: 0 } } });
  const [size, ...others] = listBatchSizes(sim);
  expect([size * 2000 < 60_000, others]).toEqual([true, []]);
  await stopRun(second);
  sim.configure({ batchHoldAt: null });
  expect((await run(job)).progress.usage.calls).toBe(ROW_COUNT);
});

test('an exhausted budget stalls the run until it is raised', async () => {
  const { start, sim } = await createFixture({ batchFaults: [{ kind: 'expire' }] });
  const started = await start(createJob({ budget: { subtasks: 30 } }));
  expect(await waitForStall(started)).toMatchObject({ reason: 'BudgetExhausted' });
  expect(sim.stats().billedRequests).toBe(30);
  started.run.setControls({ ...started.controls, budget: { subtasks: ROW_COUNT } });
  expect((await started.result).succeeded).toBe(true);
});

test('a template that never succeeds gets few corrections, and stalls', async () => {
  const { start, sim } = await createFixture({ rules: [{ contains: '', action: 'offSchema' }] });
  const started = await start(createJob({ rowCount: 400, template: { retries: 1 } }));
  expect(await waitForStall(started)).toMatchObject({ reason: 'SubtasksFailing' });
  expect(listBatchSizes(sim)).toEqual([400, 128]);
  await stopRun(started);
});

test.each([
  ['no batch API', 'BatchUnsupported', (url) => ({ baseURL: `${url}/other` })],
  ['a wrong key', 'Unauthorized', () => ({ apiKeySecretRef: { name: 'llm', key: 'key' } })],
])('an endpoint with %s stalls the run before any request', async (_name, reason, getModel) => {
  const { start, sim } = await createFixture({ apiKey: reason === 'Unauthorized' ? 'right' : null });
  const started = await start({ ...createJob({ model: getModel(sim.url) }), key: () => 'wrong' });
  expect(await waitForStall(started)).toMatchObject({ reason });
  expect(sim.stats().billedRequests).toBe(0);
  await stopRun(started);
});

test('requests that differ in each pass for an unforeseen reason stall the run after two rounds', async () => {
  const { start, sim } = await createFixture();
  const renderSubtask = Reflect.get(CompiledTemplate.prototype, 'renderSubtask');
  using _ = jest.spyOn(CompiledTemplate.prototype, 'renderSubtask').mockImplementation(function (row) {
    return renderSubtask.call(this, { text: JSON.stringify([row, sim.stats().batches.length]) });
  });
  const started = await start(createJob());
  expect(await waitForStall(started)).toMatchObject({ reason: 'BatchMismatch' });
  expect(listBatchSizes(sim)).toEqual([ROW_COUNT, ROW_COUNT]);
  await stopRun(started);
});

test('a prompt that differs in each pass is rejected', async () => {
  const { run } = await createFixture();
  const job = createJob({ template: { prompt: '{{ text }} {{ "now" | date: "%s" }}' } });
  await expect(run(job)).rejects.toMatchObject({
    reason: 'InvalidSteps',
    message: expect.stringContaining('SQL step'),
  });
});

test('a sample, the manager model and its trial use the standard tier', async () => {
  const respond = createScriptedPlanner([ONE_ROUND]);
  const { run, sim } = await createFixture({ strict: false, respond });
  await run(createJob({ id: 'sample', sample: 3 }));
  expect(Object.keys(sim.stats().byTier)).toEqual(['standard']);
  const task = { prompt: 'Answer.', tables: ['rows'], manager: 'boss', models: ['m'] };
  const { message, progress } = await run(
    createJob({ steps: undefined, task, outputs: [{ name: 'out', contract: { rowsMatch: 'rows' } }], rowCount: 300 }),
  );
  expect(message).toBe('300 of 300 subtasks succeeded.');
  expect(progress.batches).toMatchObject([{ step: 'step-1', model: 'm' }]);
  expect(sim.stats().byTier.batch.billedRequests).toBeLessThan(300);
});

test('a worker that leaves during a batch is replaced by another', async () => {
  const fixture = await createFixture({ batchHoldAt: 0.5 });
  const started = await startPooledRun(fixture, { serviceTier: 'Batch' });
  const firstWorker = new AbortController();
  const session = started.startWorker({ signal: firstWorker.signal });
  await waitForBatches(started);
  firstWorker.abort();
  await session;
  fixture.sim.configure({ batchHoldAt: null });
  void started.startWorker();
  expect((await started.result).progress.succeeded).toBe(300);
  expect(listBatchSizes(fixture.sim)).toEqual([300]);
});
