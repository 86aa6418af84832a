import { afterEach, describe, expect, jest, test } from '@jest/globals';
import { createLocalFixture, createNumberedRows, createOutputSpec } from '../testing/local-fixture.ts';
import { startPooledRun } from '../testing/pooled-run.ts';
import { SharedPrefix } from './prompt-cache.ts';

const SHARED_TOKENS = 1500;
const SHARED_TEXT = 'Rule. '.repeat(1000);
const PRICES = { input: 2, cachedInput: 0.2, output: 10 };
const SIM_OPTIONS = { latency: 5, strict: true, promptCache: 'breakpoints', models: { '*': { prices: PRICES } } };
const PROTOCOLS = ['ChatCompletions', 'Responses', 'AnthropicMessages'];

const createJob = (rowCount, template, protocol = 'AnthropicMessages') => ({
  data: { rows: createNumberedRows(rowCount) },
  model: { protocol, pricing: PRICES },
  templates: { label: { prompt: '{{ text }}', ...template } },
  steps: [{ name: 'map', template: 'label', forEach: 'rows' }],
});

function expectCached({ sim }, { usage }, requestCount, minFraction = 0.95) {
  const { cachedTokens, cacheWriteTokens, cost } = sim.stats();
  expect(cachedTokens / (requestCount * SHARED_TOKENS)).toBeGreaterThanOrEqual(minFraction);
  expect(cacheWriteTokens).toBeLessThan(2 * SHARED_TOKENS);
  expect(usage.cachedInputTokens).toBe(cachedTokens);
  expect(usage.cost).toBeCloseTo(cost, 8);
}

describe('one request writes the shared text and the others read it', () => {
  const examples = Array.from({ length: 6 }, (_, index) => ({ input: { text: 'x'.repeat(1000) }, output: `${index}` }));
  const templates = {
    system: { system: SHARED_TEXT, output: createOutputSpec({ label: { type: 'string' } }) },
    examples: { examples },
    'prompt opening': { prompt: `${SHARED_TEXT}\n{{ text }}` },
  };
  test.each(PROTOCOLS.flatMap((protocol) => Object.keys(templates).map((name) => [protocol, name])))(
    '%s, %s',
    async (protocol, name) => {
      const fixture = await createLocalFixture(SIM_OPTIONS);
      expectCached(fixture, (await fixture.run(createJob(30, templates[name], protocol))).progress, 30);
    },
  );

  test('across worker pods, after the first request has failed', async () => {
    const fixture = await createLocalFixture({ ...SIM_OPTIONS, rules: [{ contains: '', action: '500', times: 1 }] });
    const { result, startWorker } = await startPooledRun(fixture, createJob(60, { system: SHARED_TEXT }));
    await Promise.all([startWorker(), startWorker(), startWorker()]);
    expectCached(fixture, (await result).progress, 60);
  });

  test('in packs, where a smaller last pack writes nothing', async () => {
    const fixture = await createLocalFixture(SIM_OPTIONS);
    const job = createJob(153, templates.system);
    job.steps[0].rowsPerRequest = 5;
    expectCached(fixture, (await fixture.run(job)).progress, 30);
  });

  test('in a step whose rows arrive one by one', async () => {
    const fixture = await createLocalFixture(SIM_OPTIONS);
    const job = createJob(20, { system: SHARED_TEXT });
    job.models = { slow: { model: 'slow', limits: { concurrency: 1 } } };
    job.templates.first = { model: 'slow', prompt: '{{ text }}' };
    job.steps = [
      { name: 'first', template: 'first', forEach: 'rows' },
      { ...job.steps[0], forEach: 'first' },
    ];
    expectCached(fixture, (await fixture.run(job)).progress, 20, 0.9);
  });
});

describe.each(['Responses', 'AnthropicMessages'])('%s writes nothing', (protocol) => {
  test.each([
    ['one row', 1, { system: SHARED_TEXT }],
    ['a system prompt that differs in every row', 8, { system: `${SHARED_TEXT} {{ id }}` }],
    ['long rows with little shared text', 8, { system: 'Label it.', prompt: `{{ text }} ${SHARED_TEXT}` }],
  ])('for %s, and starts every request at once', async (_name, rowCount, template) => {
    const allArrived = Promise.withResolvers();
    let arrivedCount = 0;
    const respond = () => (++arrivedCount === rowCount && allArrived.resolve(), allArrived.promise);
    const fixture = await createLocalFixture({ ...SIM_OPTIONS, respond });
    await fixture.run(createJob(rowCount, template, protocol));
    expect(fixture.sim.stats()).toMatchObject({ cacheWriteTokens: 0, peakInFlight: rowCount });
  });

  test('for the one new row of a rerun', async () => {
    const fixture = await createLocalFixture({ ...SIM_OPTIONS, promptCache: null });
    const job = createJob(5, { system: SHARED_TEXT }, protocol);
    await fixture.run(job);
    fixture.sim.reset();
    fixture.sim.configure({ promptCache: 'breakpoints' });
    await fixture.run({ ...job, data: { rows: createNumberedRows(6).toReversed() } });
    expect(fixture.sim.stats()).toMatchObject({ requests: 1, cacheWriteTokens: 0 });
  });
});

test.each([
  ['AnthropicMessages', 60],
  // OpenAI writes the last turn by itself.
  ['ChatCompletions', 90],
])("%s: an agent's turn reads the turns before it", async (protocol, maxWriteCount) => {
  const respond = ({ messages, tools }) => {
    if (!tools) return SHARED_TEXT;
    const resultCount = messages.filter(({ role }) => role === 'tool').length;
    return resultCount < 2 ? { toolCalls: [{ name: 'ask_reader', arguments: { request: 'Read.' } }] } : 'Done.';
  };
  const fixture = await createLocalFixture({ ...SIM_OPTIONS, latency: 0, respond });
  const job = createJob(40, { helpers: [{ name: 'reader', description: 'Reads.' }] }, protocol);
  await fixture.run({ ...job, model: { ...job.model, limits: { concurrency: 1 } } });
  const { cachedTokens, cacheWriteTokens } = fixture.sim.stats();
  expect(cachedTokens).toBeGreaterThan(40 * SHARED_TOKENS);
  expect(cacheWriteTokens).toBeLessThan(maxWriteCount * SHARED_TOKENS);
});

describe('a warm-up request that gets no response', () => {
  afterEach(() => jest.useRealTimers());

  test('holds the others for 10 s from its permit', async () => {
    jest.useFakeTimers();
    const firstPermit = Promise.withResolvers();
    const acquire = jest
      .fn()
      .mockReturnValueOnce(firstPermit.promise)
      .mockResolvedValue({ settle() {} });
    const limiter = new SharedPrefix('m', {}).wrapLimiter({ acquire });
    for (let index = 0; index < 5; index++) void limiter.acquire({ model: 'm' });
    await jest.advanceTimersByTimeAsync(60_000);
    firstPermit.resolve({ settle() {} });
    await jest.advanceTimersByTimeAsync(9999);
    expect(acquire).toHaveBeenCalledTimes(1);
    await jest.advanceTimersByTimeAsync(1);
    expect(acquire).toHaveBeenCalledTimes(5);
  });
});
