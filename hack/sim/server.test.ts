import { afterEach, expect, test } from '@jest/globals';
import { Ajv } from 'ajv';
import { drawLatencyMs } from './random.ts';
import { startSim } from './server.ts';

let sim;
afterEach(() => sim?.close());

const post = (content, extra = {}, key = 'k') =>
  fetch(`${sim.url}/chat/completions`, {
    method: 'POST',
    headers: { authorization: `Bearer ${key}` },
    body: JSON.stringify({ model: 'm', messages: [{ role: 'user', content }], ...extra }),
  });
const ask = async (content, extra = {}): Promise<any> => (await post(content, extra)).json();
const inFlight = async (count) => {
  while (sim.stats().inFlight !== count) await new Promise((resolve) => setTimeout(resolve, 5));
};

test('answers fit the schema, repeat exactly and are billed as reported', async () => {
  sim = await startSim();
  const schema = {
    type: 'object',
    required: ['text', 'tags', 'score'],
    properties: {
      text: { type: 'string', maxLength: 5 },
      tags: { type: 'array', minItems: 4, items: { $ref: '#/$defs/tag' } },
      score: { type: 'integer', minimum: 3, maximum: 5 },
    },
    $defs: { tag: { enum: ['a', 'b'] } },
  };
  const format = { response_format: { type: 'json_schema', json_schema: { schema } } };
  const [first, second] = [await ask('hello there', format), await ask('hello there', format)];
  expect(new Ajv().validate(schema, JSON.parse(first.choices[0].message.content))).toBe(true);
  expect(second.choices).toEqual(first.choices);
  expect(sim.stats()).toMatchObject({ distinct: 1, repeats: 1, billedTokens: 2 * first.usage.total_tokens });
});

test('a token cap cuts the response', async () => {
  sim = await startSim();
  expect(await ask('0123456789', { max_tokens: 2 })).toMatchObject({
    choices: [{ finish_reason: 'length', message: { content: '01234567' } }],
    usage: { completion_tokens: 2 },
  });
});

test('key, model, rate and quota are rejected and counted', async () => {
  sim = await startSim({ apiKey: 'k', model: 'm', rateLimit: { perSecond: 0.01 } });
  const responses = [await post('a', {}, 'x'), await post('a', { model: 'x' }), await post('a'), await post('a')];
  expect(responses.map(({ status }) => status)).toEqual([401, 404, 200, 429]);
  expect(Number(responses[3].headers.get('retry-after'))).toBeGreaterThan(1);
  sim.configure({ quotaExhausted: true });
  expect((await ask('a')).error.code).toBe('insufficient_quota');
  expect(sim.stats()).toMatchObject({ requests: 5, refused: 4, repeats: 0 });
});

test('a rule applies its number of times, and a hold lasts until its rule goes', async () => {
  sim = await startSim({
    rules: [
      { contains: 'flaky', action: 'reset', times: 1 },
      { contains: 'wait', action: 'hold' },
    ],
  });
  const held = post('wait');
  await inFlight(1);
  await expect(post('flaky')).rejects.toThrow();
  expect((await post('flaky')).status).toBe(200);
  await inFlight(1);
  sim.configure({ rules: [] });
  expect((await held).status).toBe(200);
});

test('requests past the capacity queue', async () => {
  sim = await startSim({ capacity: 0 });
  const answers = Promise.all([post('a'), post('b')]);
  await inFlight(2);
  expect(sim.stats().billedTokens).toBe(0);
  sim.configure({ capacity: 1 });
  expect((await answers).map(({ status }) => status)).toEqual([200, 200]);
});

test('random faults repeat for a seed', async () => {
  sim = await startSim({ seed: 7, faults: { 500: 0.5 } });
  const statuses = () => Promise.all(Array.from({ length: 20 }, async (_, row) => (await post(`${row}`)).status));
  const first = await statuses();
  sim.reset();
  expect(await statuses()).toEqual(first);
  expect(new Set(first)).toEqual(new Set([200, 500]));
});

test('log-normal latencies have the median and p99 asked for', () => {
  const latency = { median: 2000, p99: 20_000 };
  const drawn = Array.from({ length: 20_000 }, (_, row) => drawLatencyMs(`${row}`, { latency })).sort((a, b) => a - b);
  expect(drawn[10_000] / latency.median).toBeCloseTo(1, 1);
  expect(Math.abs(drawn[19_800] / latency.p99 - 1)).toBeLessThan(0.1);
});

test('with a latency key, prompts draw by its first match, however they are worded', () => {
  const options = { latency: { median: 2000, p99: 20_000 }, latencyKey: 'node \\d+' };
  expect(drawLatencyMs('Context: node 7, after node 3', options)).toBe(drawLatencyMs('node 7', options));
  expect(drawLatencyMs('node 3', options)).not.toBe(drawLatencyMs('node 7', options));
});
