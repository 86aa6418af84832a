import { setTimeout as sleep } from 'node:timers/promises';
import { describe, expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import { ApwaError } from '../api/errors.ts';
import { KINDS } from '../api/v1alpha1/kinds.ts';
import { createLocalFixture, createNumberedRows, createOutputSpec, waitUntil } from '../testing/local-fixture.ts';

const MiB = 2 ** 20;
const text = { type: 'string' };
const getLastPrompt = ({ messages }) => messages.at(-1).content;
const listReasons = (errors) => errors.map(({ id, _error }) => [id, _error.reason]);

const echo = { prompt: '{{ text }}', output: createOutputSpec({ answer: text }), retries: 1 };
const createJob = (rows, overrides = {}) => ({
  data: { rows },
  templates: { echo },
  steps: [{ name: 'map', template: 'echo', forEach: 'rows' }],
  outputs: [{ name: 'out' }],
  ...overrides,
});

/** A job with no retries, and overrides for its template and its step. */
const createStrictJob = (rows, template = {}, overrides = {}, step = {}) =>
  createJob(rows, {
    templates: { echo: { ...echo, retries: 0, ...template } },
    steps: [{ name: 'map', template: 'echo', forEach: 'rows', ...step }],
    ...overrides,
  });

describe('a single step', () => {
  test('returns every row in input order, whatever the order of the responses', async () => {
    const { run, read, sim } = await createLocalFixture({ latency: { median: 5, p99: 100 } });
    const result = await run(createJob(createNumberedRows(600), { model: { limits: { concurrency: 50 } } }));
    const rows = await read(result.outputs.out.table);
    expect(rows.map(({ id }) => id)).toEqual(createNumberedRows(600).map(({ id }) => id));
    expect(rows.every((row) => row.answer.includes(row.text))).toBe(true);
    expect(result).toMatchObject({ publish: true, progress: { succeeded: 600, pending: 0, total: 600 } });
    const { promptTokens, completionTokens, peakInFlight } = sim.stats();
    expect(result.progress.usage).toMatchObject({
      calls: 600,
      inputTokens: promptTokens,
      outputTokens: completionTokens,
    });
    expect(peakInFlight).toBeLessThanOrEqual(50);
  });

  test('an empty result is a table with no rows', async () => {
    const { run } = await createLocalFixture();
    const steps = [
      { name: 'none', sql: 'SELECT * FROM rows WHERE false' },
      { name: 'map', template: 'echo', forEach: 'none' },
    ];
    expect((await run(createJob(createNumberedRows(2), { steps }))).outputs.out.table.rows).toBe(0);
  });

  test.each([
    ['truncate', 'Truncated'],
    ['offSchema', 'SchemaViolation'],
    ['refuse', 'Refused'],
    ['500', 'ServerError'],
    ['reset', 'ConnectionLost'],
    ['hang', 'Timeout'],
    ['html', 'BadResponse'],
    ['endless', 'AnswerTooLarge'],
    ['echoError', 'BadRequest'],
  ])('the fault %s fails its row with %s, with no cell outside the store', async (action, reason) => {
    const { run, read } = await createLocalFixture({ rules: [{ contains: '<2>', action }] });
    const timeout = action === 'hang' ? '500ms' : '1m';
    const outputs = [{ name: 'out', columns: ['id', 'answer'] }];
    const result = await run(createJob(createNumberedRows(4), { templates: { echo: { ...echo, timeout } }, outputs }));
    expect(result).toMatchObject({ succeeded: false, publish: false, reason: 'SubtasksFailed' });
    expect(result.message).toContain(`1 ${reason}`);
    expect((await read(result.outputs.out.table)).map(({ id }) => id)).toEqual(['0', '1', '3']);
    const errors = await read(result.outputs.out.errors);
    expect(errors).toEqual([{ id: '2', _error: { step: 'map', reason, message: expect.any(String) } }]);
    expect(JSON.stringify([result, errors])).not.toContain('<2>');
  });

  test('a retry tells the model what was wrong', async () => {
    const responses = ['{"answer": 1}', '{"answer": "elsewhere"}', '```json\n{"answer": "row"}\n```'];
    const { run, read, prompts } = await createLocalFixture({ respond: () => responses.shift() });
    const assertions = [{ that: 'text contains output.answer', message: 'Quote the text.' }];
    const templates = { echo: { ...echo, retries: 2, output: { ...echo.output, assertions } } };
    const result = await run(createJob(createNumberedRows(1), { templates }));
    expect(await read(result.outputs.out.table)).toMatchObject([{ answer: 'row' }]);
    expect(prompts().slice(1)).toEqual([
      expect.stringContaining('/answer must be string'),
      expect.stringContaining('Quote the text.'),
    ]);
    expect(result.progress.retries).toBe(2);
  });

  test('a rate limit consumes no retry', async () => {
    const { run } = await createLocalFixture({ rateLimit: { perSecond: 100, burst: 5 } });
    const { progress } = await run(createJob(createNumberedRows(20), { templates: { echo: { ...echo, retries: 0 } } }));
    expect(progress).toMatchObject({ succeeded: 20, retries: 0 });
    expect(progress.throttled).toBeGreaterThan(0);
  });

  test.each([
    ['Unauthorized', { apiKey: 'other' }],
    ['ModelNotFound', { model: 'other' }],
    ['QuotaExhausted', { quotaExhausted: true }],
  ])('%s stalls the run without failing a row, and the run resumes once it is fixed', async (reason, fault) => {
    const { start, sim } = await createLocalFixture(fault);
    const { run, result } = await start(
      createJob(createNumberedRows(500), { templates: { echo: { ...echo, retries: 0 } } }),
    );
    await waitUntil(() => run.getState().stall);
    expect(run.getState().stall.reason).toBe(reason);
    expect(sim.stats().requests).toBeLessThan(100);
    sim.configure({ apiKey: null, model: null, quotaExhausted: false });
    expect((await result).progress).toMatchObject({ succeeded: 500, failed: 0 });
  });

  test('a rotated key is read again', async () => {
    const { start } = await createLocalFixture({ apiKey: 'new' });
    let key = 'old';
    const model = { apiKeySecretRef: { name: 's', key: 'k' } };
    const { run, result } = await start(createJob(createNumberedRows(3), { model, key: () => key }));
    await waitUntil(() => run.getState().stall);
    key = 'new\n';
    expect((await result).succeeded).toBe(true);
  });
});

describe('the response cache', () => {
  const duplicateRows = [{ text: 'same' }, { text: 'same' }, { text: 'same' }];

  test('identical rows share a request only at temperature 0', async () => {
    const { run, sim } = await createLocalFixture();
    await run(createJob(duplicateRows, { model: { parameters: { temperature: 0 } } }));
    expect(sim.stats().requests).toBe(1);
    await run(createJob(duplicateRows));
    await run(createJob(duplicateRows));
    expect(sim.stats().requests).toBe(4);
  });

  test('entries survive new prices, limits and max_tokens, but not a changed request, and failures are not cached', async () => {
    const { run, sim } = await createLocalFixture({ rules: [{ contains: '<0>', action: 'refuse', times: 1 }] });
    const countRequests = async (job) => {
      const before = sim.stats().requests;
      await run(job);
      return sim.stats().requests - before;
    };
    expect(await countRequests(createJob(createNumberedRows(5)))).toBe(5);
    expect(await countRequests(createJob(createNumberedRows(6).reverse()))).toBe(2);
    const model = { parameters: { max_tokens: 999 }, pricing: { input: 1, output: 1 }, limits: { concurrency: 1 } };
    expect(await countRequests(createJob(createNumberedRows(6), { model }))).toBe(0);
    expect(await countRequests(createJob(createNumberedRows(6), { model: { parameters: { top_p: 0.5 } } }))).toBe(6);
    expect(
      await countRequests(
        createJob(createNumberedRows(6), { templates: { echo: { ...echo, cache: { revision: '2' } } } }),
      ),
    ).toBe(6);
    const assertions = [{ that: "id != '3'", message: 'Not this one.' }];
    const stricter = { echo: { ...echo, retries: 0, output: { ...echo.output, assertions } } };
    expect(await countRequests(createJob(createNumberedRows(6), { templates: stricter }))).toBe(1);
  });

  test('a sample projects the full run, publishes nothing, and is reused', async () => {
    const { run, sim } = await createLocalFixture();
    const model = { pricing: { input: 1, output: 2 } };
    const sample = await run(createJob(createNumberedRows(200), { sample: 10, model }));
    expect(sample).toMatchObject({
      succeeded: true,
      publish: false,
      progress: { succeeded: 10, projected: { calls: 200 } },
    });
    const full = await run(createJob(createNumberedRows(200), { model }));
    expect(sim.stats().requests).toBe(200);
    const cost = sample.progress.usage.cost + full.progress.usage.cost;
    expect(sample.progress.projected.cost / cost).toBeCloseTo(1, 1);
  });
});

describe('spend', () => {
  const model = { parameters: { max_tokens: 50 }, pricing: { input: 1000, output: 1000 } };

  test.each([
    [{ tokens: 3000 }, (stats) => stats.billedTokens / 3000],
    [{ cost: 3 }, (stats) => stats.billedTokens / 3000],
    [{ subtasks: 30 }, (stats) => stats.requests / 30],
  ])('the budget %j pauses the run, and raising it continues', async (budget, getUsedFraction) => {
    const { start, sim } = await createLocalFixture({ latency: 2 });
    const { run, result, controls } = await start(createJob(createNumberedRows(200), { model, budget }));
    await waitUntil(() => run.getState().stall);
    expect(run.getState().stall.reason).toBe('BudgetExhausted');
    expect(getUsedFraction(sim.stats())).toBeLessThanOrEqual(1);
    expect(getUsedFraction(sim.stats())).toBeGreaterThan(0.8);
    run.setControls({ ...controls, budget: undefined });
    expect((await result).progress.succeeded).toBe(200);
    expect(sim.stats().requests).toBe(200);
  });

  test('a response without usage counts as its worst case, under the max_tokens that the budget adds', async () => {
    const { start, sim } = await createLocalFixture({ rules: [{ contains: '', action: 'noUsage' }] });
    const { run } = await start(createJob(createNumberedRows(9), { budget: { tokens: 10_000 } }));
    await waitUntil(() => run.getState().stall);
    expect(sim.stats().log.map(({ body }) => body.max_tokens)).toEqual([4096, 4096]);
    await run.stop();
  });

  test('a cost budget without prices is rejected', async () => {
    const { run } = await createLocalFixture();
    await expect(run(createJob(createNumberedRows(1), { budget: { cost: 1 } }))).rejects.toThrow('spec.pricing');
  });

  test('a suspended run sends no request', async () => {
    const { start, sim } = await createLocalFixture();
    const { run, result, controls } = await start(createJob(createNumberedRows(5), { suspend: true }));
    await waitUntil(() => run.getState().progress.pending === 5);
    await sleep(100);
    expect(sim.stats().requests).toBe(0);
    run.setControls({ ...controls, suspend: false });
    expect((await result).succeeded).toBe(true);
  });

  test('while responses cannot be stored no request starts, and none is lost', async () => {
    const { start, sim, store } = await createLocalFixture({ latency: 10 });
    const put = store.put.bind(store);
    store.put = (key, data) => (key.startsWith('answers/') ? Promise.reject(new Error('full')) : put(key, data));
    const { run, result } = await start(createJob(createNumberedRows(100), { model: { limits: { concurrency: 4 } } }));
    await waitUntil(() => run.getState().stall && !sim.stats().inFlight);
    await sleep(100);
    const requestCount = sim.stats().requests;
    await sleep(200);
    expect([run.getState().stall.reason, sim.stats().requests, run.getState().progress.succeeded]).toEqual([
      'StoreUnavailable',
      requestCount,
      0,
    ]);
    store.put = put;
    expect((await result).succeeded).toBe(true);
    expect(sim.stats().requests).toBe(100);
  });
});

describe('scheduling', () => {
  const templates = { echo: { prompt: '{{ text }}' }, join: { prompt: 'join {{ key }}' } };
  const map = { name: 'map', template: 'echo', forEach: 'rows' };
  const model = { limits: { concurrency: 1 } };

  test('long prompts start first, and those with a common prefix are adjacent', async () => {
    const { run, prompts } = await createLocalFixture();
    const texts = ['s1', 'a'.repeat(1500), 'b'.repeat(1500), 's2', `${'a'.repeat(1500)}!`, 'c'.repeat(9000)];
    await run({ data: { rows: texts.map((text) => ({ text })) }, templates, model, steps: [map] });
    expect(
      prompts()
        .map((prompt) => prompt[0])
        .join(''),
    ).toBe('caabss');
  });

  test('interleaved rows run one group at a time, and a group starts as soon as its rows finish', async () => {
    const { run, prompts } = await createLocalFixture({ latency: 3 });
    const rows = Array.from({ length: 90 }, (_, i) => ({ key: i % 3, text: `${i % 3} ${i}` }));
    await run({
      data: { rows },
      templates,
      model,
      steps: [map, { name: 'all', template: 'join', forEach: 'map', groupBy: ['key'] }],
    });
    expect(
      prompts()
        .flatMap((prompt) => (prompt.startsWith('join') ? [] : prompt[0]))
        .join(''),
    ).toMatch(/^0{30}1{30}2{30}$/);
    expect(prompts().indexOf('join 0')).toBeLessThan(prompts().indexOf('join 2') - 10);
  });
});

describe('a failing endpoint', () => {
  test('with every fault at once, each row is correct or has an error reason, and the budget holds', async () => {
    const actions = ['500', 'reset', 'html', 'noUsage', 'refuse', 'truncate', 'offSchema', 'echoError'];
    const faults = Object.fromEntries(actions.map((action) => [action, 0.03]));
    const rateLimit = { perSecond: 150, burst: 20 };
    const { start, read, sim } = await createLocalFixture({
      faults,
      rateLimit,
      seed: 3,
      latency: { median: 3, p99: 30 },
    });
    const job = { model: { parameters: { max_tokens: 30 } }, budget: { tokens: 10_000 } };
    const { run, result, controls } = await start(createStrictJob(createNumberedRows(200), { retries: 1 }, job));
    await waitUntil(() => run.getState().stall);
    expect(run.getState().stall.reason).toBe('BudgetExhausted');
    expect(sim.stats().billedTokens).toBeLessThanOrEqual(10_000);
    run.setControls({ ...controls, budget: undefined });

    const { outputs, progress } = await result;
    const [rows, errors] = [await read(outputs.out.table), await read(outputs.out.errors)];
    expect([...rows, ...errors].map(({ id }) => Number(id)).sort((a, b) => a - b)).toEqual([...Array(200).keys()]);
    // After a correction the simulator echoes that, and not the row.
    expect(rows.filter((row) => row.answer !== row.text && !row.answer.startsWith('That answer'))).toEqual([]);
    expect(errors.map(({ _error }) => _error.reason)).not.toContain('InternalError');
    expect(Math.min(errors.length, progress.retries, progress.throttled)).toBeGreaterThan(0);
    const { usage, unconfirmed } = progress;
    expect(usage.inputTokens + usage.outputTokens + unconfirmed.tokens).toBeGreaterThanOrEqual(
      sim.stats().billedTokens,
    );
  });

  test('an error that quotes a cell about keys or models fails that row, and does not stall the job', async () => {
    const rows = ['fine', 'My model was not found', 'invalid_api_key', 'What is max_tokens?', 'insufficient quota'];
    const rules = rows.slice(1).map((contains) => ({ contains, action: 'echoError' }));
    const { start } = await createLocalFixture({ rules });
    const { run, result } = await start(createStrictJob(rows.map((cell) => ({ text: cell }))));
    await waitUntil(() => run.getState().stall ?? run.getState().progress.failed === 4);
    expect(run.getState().stall).toBeUndefined();
    expect((await result).message).toContain('4 BadRequest');
  });

  test('a timeout above the maximum timer delay does not fire at once', async () => {
    const { run } = await createLocalFixture({ latency: 50 });
    expect((await run(createStrictJob(createNumberedRows(1), { timeout: '1000h' }))).succeeded).toBe(true);
  });
});

describe('a failing store', () => {
  test('requests stop while a commit hangs', async () => {
    const { start, sim, store } = await createLocalFixture({ latency: 100 });
    const [put, recovery] = [store.put.bind(store), Promise.withResolvers()];
    store.put = (key, data) =>
      key.startsWith('answers/') ? recovery.promise.then(() => put(key, data)) : put(key, data);
    const { run, result } = await start(
      createStrictJob(createNumberedRows(100), {}, { model: { limits: { concurrency: 2 } } }),
    );
    await waitUntil(() => sim.stats().requests);
    await sleep(2500);
    await waitUntil(() => !run.getTraffic().inFlight.m);
    expect(sim.stats().requests).toBeLessThan(100);
    sim.configure({ latency: 0 });
    recovery.resolve();
    expect([(await result).succeeded, sim.stats().requests]).toEqual([true, 100]);
  });

  test('a full store stalls the run, and the result is stored once it has space', async () => {
    const { start, store, sim } = await createLocalFixture({ rules: [{ contains: '', action: 'hold' }] });
    const { run, result } = await start(createStrictJob(createNumberedRows(3)));
    store.putFile = () => Promise.reject(new ApwaError('StoreFull', 'It is full.'));
    sim.configure({ rules: null });
    await Promise.race([result, waitUntil(() => run.getState().stall)]);
    expect(run.getState().stall.reason).toBe('StoreUnavailable');
    delete store.putFile;
    expect((await result).outputs.out.table.rows).toBe(3);
  });

  test('a crash does not reset budget.subtasks', async () => {
    const { start, sim } = await createLocalFixture();
    const job = createStrictJob(createNumberedRows(50), {}, { id: 'same', budget: { subtasks: 20 } });
    for (let processIndex = 0; processIndex < 2; processIndex++) {
      // The first run is abandoned without a stop, as in a crash.
      const { run } = await start(job);
      await waitUntil(() => run.getState().stall);
    }
    expect(sim.stats().requests).toBe(20);
  });
});

describe('size limits', () => {
  test('an output that takes its row over 16 MiB fails that row, and a new run requests it again', async () => {
    const big = 'x'.repeat(9 * MiB);
    const responses = [big, 'short'];
    const respond = (request) =>
      JSON.stringify({ answer: getLastPrompt(request) === 'row <1>' ? responses.shift() : 'short' });
    const { run, read } = await createLocalFixture({ respond });
    const job = createStrictJob(createNumberedRows(3).map((row, i) => ({ ...row, load: i === 1 ? big : '' })));
    const { outputs } = await run(job);
    expect([outputs.out.table.rows, listReasons(await read(outputs.out.errors))]).toEqual([2, [['1', 'RowTooLarge']]]);
    expect((await run(job)).progress).toMatchObject({ succeeded: 3, reused: 2 });
  });

  test('a failed row that its error takes over 16 MiB loses its largest cell', async () => {
    const { run, read } = await createLocalFixture({ rules: [{ contains: '', action: 'refuse' }] });
    const { outputs } = await run(createStrictJob([{ id: '0', text: 'a', load: 'x'.repeat(16 * MiB - 10) }]));
    expect(await read(outputs.out.errors)).toMatchObject([{ id: '0', load: null, _error: { reason: 'Refused' } }]);
  });

  test.each([
    [127, []],
    [128, [['0', 'NestedTooDeep']]],
    [200_000, [['0', 'NestedTooDeep']]],
  ])('an output nested %i levels deep gives the errors %j', async (depth, expected) => {
    const { run, read } = await createLocalFixture({
      respond: () => `{"answer":${'['.repeat(depth)}1.10${']'.repeat(depth)}}`,
    });
    const { outputs } = await run(createStrictJob(createNumberedRows(1), { output: createOutputSpec({ answer: {} }) }));
    expect(listReasons(await read(outputs.out.errors))).toEqual(expected);
  });

  test('no output that matches its schema can fail the table, or put a stray field into a column', async () => {
    const edges = [
      '100000000000000000000',
      '1e+21',
      '9223372036854775807',
      '9223372036854776000',
      '1e999',
      '-0',
      '2.0',
    ];
    const number = fc.oneof(fc.constantFrom(...edges), fc.bigInt().map(String), fc.integer().map(String));
    const json = fc.oneof(number, fc.json({ maxDepth: 2, stringUnit: 'binary' }));
    const samples = await fc.sample(fc.tuple(number, number, json, json), { seed: 7, numRuns: 300 });
    const responses = samples.map(
      ([n, x, any, stray]) => `{"list":[{"n":${n},"x":${stray}}],"x":${x},"any":${any},"n":${stray}}`,
    );
    const { run, read } = await createLocalFixture({
      respond: (request) => responses[/\d+/.exec(getLastPrompt(request))[0]],
    });
    const list = { type: 'array', items: createOutputSpec({ n: { type: 'integer' } }).schema };
    const output = createOutputSpec({ list, x: { type: 'number' }, any: {} });
    const { outputs } = await run(createStrictJob(createNumberedRows(300), { output }, {}, { explode: 'list' }));
    const [rows, errors] = [await read(outputs.out.table), await read(outputs.out.errors)];
    expect([rows.length + errors.length, rows.length > 50]).toEqual([300, true]);
    for (const { id, n, x } of rows) {
      const expected = JSON.parse(responses[id]);
      expect(JSON.parse(JSON.stringify([n, x]))).toEqual([expected.list[0].n + 0, expected.x + 0]);
    }
    expect(new Set(errors.map(({ _error }) => _error.reason))).toEqual(new Set(['NumberTooLarge', 'SchemaViolation']));
  });

  test('a schema beyond 64 levels is rejected before any request', async () => {
    const { run, sim } = await createLocalFixture();
    const deep = Array.from({ length: 5000 }).reduce((items) => ({ type: 'array', items }), text);
    await expect(run(createStrictJob(createNumberedRows(1), { output: createOutputSpec({ deep }) }))).rejects.toThrow(
      'nests beyond 64',
    );
    expect(sim.stats().requests).toBe(0);
  });

  test('64 steps and 32 nodes are accepted, and one more is not', () => {
    const createNamed = (count, overrides) =>
      Array.from({ length: count }, (_, i) => ({ name: `n${i}`, ...overrides }));
    const listOversizedFields = (kind, spec) =>
      (KINDS[kind].spec.safeParse(spec).error?.issues ?? []).flatMap(({ code, path }) =>
        code === 'too_big' ? path : [],
      );
    expect(
      [64, 65].map((n) => listOversizedFields('AgentJob', { steps: createNamed(n, { sql: 'SELECT 1' }) })),
    ).toEqual([[], ['steps']]);
    expect([32, 33].map((n) => listOversizedFields('WorkflowGraph', { nodes: createNamed(n) }))).toEqual([
      [],
      ['nodes'],
    ]);
  });
});
