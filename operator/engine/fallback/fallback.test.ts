import { describe, expect, test } from '@jest/globals';
import { startSim } from '../../../hack/sim/server.ts';
import { CircuitBreaker } from '../../limits/circuit-breaker.ts';
import { createLocalFixture, createNumberedRows, createOutputSpec, waitUntil } from '../../testing/local-fixture.ts';
import { startPooledRun } from '../../testing/pooled-run.ts';

const createJob = (rowCount, { first, second, template, ...job } = {}) => ({
  data: { rows: createNumberedRows(rowCount) },
  models: { m: { model: 'large', ...first }, second: { model: 'small', ...second } },
  templates: { echo: { prompt: '{{ text }}', fallbackModels: ['second'], ...template } },
  steps: [{ name: 'map', template: 'echo', forEach: 'rows' }],
  ...job,
});
const createRule = (model, action, contains = '') => ({ model, action, contains });
const countRequests = (sim, model) => sim.stats().log.filter(({ body }) => body.model === model).length;
const countBilled = (sim, model) => sim.stats().byModel[model]?.billedRequests ?? 0;
const readModels = async (fixture, result) =>
  (await fixture.read(result.steps.map.table)).map(({ map_model }) => map_model);

describe('a row that fails on the first Model', () => {
  test.each([
    ['refuse', 'Refused', 1],
    ['truncate', 'Truncated', 1],
    ['badParameter', 'BadRequest', 1],
    ['500', 'ServerError', 2],
    ['offSchema', 'SchemaViolation', 2],
  ])('with %s goes to the second, and a rerun asks neither', async (action, reason, attemptCount) => {
    const fixture = await createLocalFixture({ rules: [createRule('large', action, '<1>')] });
    const job = createJob(3, { template: { retries: 1, output: createOutputSpec({ label: { type: 'string' } }) } });
    const result = await fixture.run(job);
    expect(await readModels(fixture, result)).toEqual(['m', 'second', 'm']);
    expect(result.progress.steps[0].models).toMatchObject([
      { name: 'm', succeeded: 2, lastFailure: { reason } },
      { name: 'second', succeeded: 1 },
    ]);
    expect(countRequests(fixture.sim, 'large')).toBe(2 + attemptCount);

    fixture.sim.reset();
    for (const wholeSteps of [true, false]) {
      const rerun = await fixture.run({ ...job, wholeSteps });
      expect(await readModels(fixture, rerun)).toEqual(['m', 'second', 'm']);
      expect(rerun.progress.steps[0].models.map(({ succeeded }) => succeeded)).toEqual([2, 1]);
    }
    expect(fixture.sim.stats().requests).toBe(0);
  });

  test('and on the second is an error row that names both', async () => {
    const rules = [createRule('large', 'refuse', '<1>'), createRule('small', 'truncate')];
    const fixture = await createLocalFixture({ rules });
    const result = await fixture.run(createJob(2));
    expect(result.progress).toMatchObject({ succeeded: 1, failed: 1 });
    expect(JSON.stringify(await fixture.read(result.steps.map.errors))).toMatch(/Truncated.*second.*cut off.*Refused/);
  });

  test("is billed at each Model's price and counts once against budget.subtasks", async () => {
    const [large, small] = [
      { input: 100, output: 300 },
      { input: 1, output: 2 },
    ];
    const fixture = await createLocalFixture({
      rules: [createRule('large', 'refuse')],
      models: { large: { prices: large }, small: { prices: small } },
    });
    const job = createJob(200, { first: { pricing: large }, second: { pricing: small }, budget: { subtasks: 200 } });
    const { progress } = await fixture.run(job);
    // A run of refusals says nothing about the next row.
    expect(countRequests(fixture.sim, 'large')).toBe(200);
    expect(progress.succeeded).toBe(200);
    expect(progress.usage.cost).toBeCloseTo(fixture.sim.stats().cost, 8);
  });
});

test('a prompt goes to the first Model whose contextWindow it fits, also from a group', async () => {
  const fixture = await createLocalFixture();
  const data = { rows: [10, 2000, 20_000].map((length) => ({ length, text: 'x'.repeat(length) })) };
  const job = createJob(0, { first: { contextWindow: 200 }, second: { contextWindow: 2000 }, data });
  const grouped = {
    templates: { echo: { prompt: '{{ rows[0].text }}', fallbackModels: ['second'] } },
    steps: [{ ...job.steps[0], groupBy: ['length'] }],
  };
  for (const changes of [{}, grouped]) {
    const result = await fixture.run({ ...job, ...changes });
    expect(await readModels(fixture, result)).toEqual(['m', 'second']);
    expect(JSON.stringify(await fixture.read(result.steps.map.errors))).toMatch(/PromptTooLong.*second/);
  }
  expect(fixture.sim.stats().requests).toBe(2);
});

test('exploded rows and later steps carry the Model column', async () => {
  const fixture = await createLocalFixture({
    rules: [createRule('large', 'refuse', '<1>')],
    respond: () => '{"tags":["a","b"]}',
  });
  const job = createJob(2, { template: { output: createOutputSpec({ tags: { type: 'array' } }) } });
  job.templates.plain = { model: 'second', prompt: '{{ tags }} {{ map_model }}' };
  job.steps = [
    { ...job.steps[0], explode: 'tags' },
    { name: 'next', template: 'plain', forEach: 'map' },
  ];
  const rows = await fixture.read((await fixture.run(job)).steps.next.table);
  expect(rows.map(({ map_model }) => map_model)).toEqual(['m', 'm', 'second', 'second']);
});

describe('an outage of the first Model', () => {
  test.each([
    ['HTTP 500', '500', false],
    ['HTTP 400', 'badParameter', false],
    ['HTTP 500 and worker pods', '500', true],
  ])(
    'with %s moves rows to the second and back',
    async (_name, action, usesWorkers) => {
      const fixture = await createLocalFixture({ latency: 2 });
      const { sim } = fixture;
      const job = createJob(600, { first: { limits: { concurrency: 32 } }, second: { limits: { concurrency: 4 } } });
      let rowCount = 0;
      // The second Model answers 20 rows and then holds, so the job can finish only by returning to the first.
      const holding = Promise.withResolvers();
      sim.configure({
        respond: async ({ model }) => {
          if (model === 'large' && ++rowCount === 50) sim.configure({ rules: [createRule('large', action)] });
          if (model === 'small' && countRequests(sim, 'small') > 20) await holding.promise;
        },
      });
      const { run, result, startWorker } = await (usesWorkers ? startPooledRun(fixture, job) : fixture.start(job));
      if (usesWorkers) for (let index = 0; index < 2; index++) void startWorker();
      await waitUntil(() => countRequests(sim, 'small') > 20);
      expect(run.getState().stall).toBeUndefined();
      sim.configure({ rules: null });
      await waitUntil(() => run.getState().progress.steps[0].models[0].succeeded > 300);
      holding.resolve();
      const { progress } = await result;
      const models = await readModels(fixture, await result);
      expect(progress).toMatchObject({ succeeded: 600, failed: 0 });
      expect(models.filter((model) => model === 'second')).toHaveLength(countBilled(sim, 'small'));
      expect(countBilled(sim, 'large') + countBilled(sim, 'small')).toBe(600);
    },
    40_000,
  );

  test('includes a long Retry-After, also if a request in flight then succeeds', async () => {
    const fixture = await createLocalFixture({ latency: 50, rateLimit: { perSecond: 0.001, burst: 2 } });
    const secondSim = await startSim({ latency: 0 });
    try {
      const { progress } = await fixture.run(createJob(200, { second: { baseURL: secondSim.url } }));
      expect(progress.steps[0].models).toMatchObject([{ succeeded: 2 }, { succeeded: 198 }]);
    } finally {
      await secondSim.close();
    }
  }, 40_000);

  test('includes 15 s in which every request returns HTTP 429', () => {
    const breaker = new CircuitBreaker();
    breaker.recordResult({}, { failure: { action: 'wait' } }, 0);
    expect([14_999, 15_000].map((now) => breaker.getOutage(now)?.reason)).toEqual([undefined, 'RateLimited']);
    breaker.recordResult({}, { billed: 'unknown' }, 16_000);
    expect(breaker.getOutage(16_000)).toBeUndefined();
  });

  test('in the middle of a conversation starts the agent again on the second', async () => {
    const respond = ({ model, messages, tools }) => {
      if (model === 'large') fixture.sim.configure({ rules: [createRule('large', 'badParameter')] });
      if (!tools || messages.at(-1).role === 'tool') return `From ${model}.`;
      return { toolCalls: [{ name: 'ask_reader', arguments: { request: 'Read.' } }] };
    };
    const fixture = await createLocalFixture({ respond });
    const result = await fixture.run(
      createJob(1, { template: { helpers: [{ name: 'reader', description: 'Reads.' }] } }),
    );
    expect(await fixture.read(result.steps.map.table)).toMatchObject([{ map: 'From small.', map_model: 'second' }]);
    expect([countBilled(fixture.sim, 'large'), countBilled(fixture.sim, 'small')]).toEqual([1, 3]);
  });

  test('that lasts does not stall the job or use up retries', async () => {
    const fixture = await createLocalFixture();
    const closed = await startSim();
    await closed.close();
    const result = await fixture.run(createJob(3000, { first: { baseURL: closed.url } }));
    expect(result.progress).toMatchObject({ succeeded: 3000, retries: 0 });
    expect(result.progress.steps[0].models[0].lastFailure.message).toContain('EndpointUnreachable');
  });

  test.each([
    ['Unauthorized', { apiKey: 'other' }],
    ['RequestRejected', { rules: [createRule('small', 'badParameter')] }],
  ])(
    'stalls while the second fails with %s, and ends when the first is back',
    async (reason, options) => {
      const fixture = await createLocalFixture({ quotaExhausted: true });
      const secondSim = await startSim({ latency: 0, ...options });
      try {
        const { run, result } = await fixture.start(createJob(200, { second: { baseURL: secondSim.url } }));
        await waitUntil(() => run.getState().stall?.reason === reason);
        expect(run.getState().stall.message).toContain('Model "second"');
        fixture.sim.configure({ quotaExhausted: false });
        expect((await result).progress.steps[0].models).toMatchObject([{ succeeded: 200 }, { succeeded: 0 }]);
      } finally {
        await secondSim.close();
      }
    },
    40_000,
  );
});

test('packed rows move to the second Model in packs, alone after a refusal, and back', async () => {
  const fixture = await createLocalFixture({ quotaExhausted: true, rules: [createRule('large', 'refuse', '<999>')] });
  const secondSim = await startSim({ latency: 0, log: true, rules: [createRule('small', 'hold')] });
  try {
    const job = createJob(1000, { second: { baseURL: secondSim.url, limits: { concurrency: 2 } } });
    job.steps[0].rowsPerRequest = 10;
    const { run, result } = await fixture.start(job);
    await waitUntil(() => secondSim.stats().requests === 2);
    fixture.sim.configure({ quotaExhausted: false });
    await waitUntil(() => run.getState().progress.succeeded);
    secondSim.configure({ rules: null });
    const [first, second] = (await result).progress.steps[0].models;
    expect(first.succeeded + second.succeeded).toBe(1000);
    expect(first.succeeded).toBeGreaterThan(800);
    expect(second.succeeded).toBeGreaterThan(20);
    expect(countBilled(fixture.sim, 'large')).toBeLessThan(200);
    const requestCount = fixture.sim.stats().requests + secondSim.stats().requests;
    expect((await fixture.run(job)).progress.steps[0].models[1]).toEqual(second);
    expect(fixture.sim.stats().requests + secondSim.stats().requests).toBe(requestCount);
  } finally {
    await secondSim.close();
  }
}, 40_000);

test('a template that fails on every Model stops by itself', async () => {
  const fixture = await createLocalFixture({ faults: { truncate: 1 } });
  const { run } = await fixture.start(createJob(5000, { model: { limits: { concurrency: 8 } } }));
  await waitUntil(() => run.getState().stall?.reason === 'SubtasksFailing');
  expect(fixture.sim.stats().requests).toBeLessThan(400);
  await run.stop();
});
