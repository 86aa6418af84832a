// Jobs and single requests on every protocol, against the simulated endpoint, which validates each wire format.
import { describe, expect, test } from '@jest/globals';
import { KINDS } from '../api/v1alpha1/kinds.ts';
import { createLocalFixture, createNumberedRows, createOutputSpec } from '../testing/local-fixture.ts';
import { createLanguageModel } from './language-model.ts';
import { computeMaxPromptTokens } from './messages.ts';

const PROTOCOLS = ['ChatCompletions', 'Responses', 'AnthropicMessages'];
const prices = { input: 2, output: 10, cachedInput: 0.2 };
const SHARED_TEXT = 'Follow the policy of the support team.\n'.repeat(160);
const PNG = 'iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg==';
const createUserMessage = (content) => ({ role: 'user', content });

const createJob = (model, template = {}, rowCount = 4) => ({
  data: { rows: createNumberedRows(rowCount) },
  templates: { work: { prompt: '{{ text }}', output: createOutputSpec({ answer: { type: 'string' } }), ...template } },
  steps: [{ name: 'map', template: 'work', forEach: 'rows' }],
  model: { pricing: prices, ...model },
});
const createFixture = (options = {}) => createLocalFixture({ strict: true, models: { '*': { prices } }, ...options });

/** `send` resolves to the completion or the error. */
async function createClient(spec, simOptions, secrets = {}) {
  const { sim } = await createFixture(simOptions);
  const modelSpec = KINDS.Model.spec.parse({ baseURL: sim.url, model: 'sim', ...spec });
  const model = createLanguageModel(modelSpec, async ({ key }) => secrets[key]);
  const send = (request = {}) =>
    model.complete({ messages: [createUserMessage('Hi')], ...request }, { timeoutMs: 20_000 }).catch((error) => error);
  return { sim, send, modelSpec };
}

/** Calls the helper twice in parallel, then answers with the results. */
function respondAsAgent({ tools, messages }) {
  if (!tools) return `Result for ${messages.at(-1).content}`;
  const results = messages.filter(({ role }) => role === 'tool').map(({ content }) => content);
  if (results.length) return JSON.stringify({ answer: results.join(', ') });
  return {
    content: 'Asking.',
    toolCalls: ['a', 'b'].map((request) => ({ name: 'ask_clerk', arguments: { request } })),
  };
}
const AGENT = { helpers: [{ name: 'clerk', description: 'Looks things up.' }] };

test.each([
  ...PROTOCOLS.map((protocol) => [protocol, 'Standard']),
  ...PROTOCOLS.slice(0, 2).map((protocol) => [protocol, 'Flex']),
])('the cost on %s at the %s tier equals the bill, with caching, reasoning and failures', async (protocol, tier) => {
  const rules = [
    { contains: '<5>', action: 'offSchema', times: 1 },
    { contains: '<6>', action: 'refuse' },
    { contains: '<7>', action: 'truncate' },
  ];
  const { run, read, sim } = await createFixture({ promptCache: 'breakpoints', reasoning: true, rules });
  const job = createJob({ protocol, parameters: { max_tokens: 500, seed: 1 } }, { system: SHARED_TEXT }, 40);
  const { progress, steps } = await run({ ...job, serviceTier: tier, tolerateFailures: 2 });
  const bill = sim.stats();
  expect(progress).toMatchObject({ succeeded: 38, failed: 2, retries: 1, unconfirmed: { tokens: 0 } });
  expect((await read(steps.map.errors)).map(({ _error }) => _error.reason)).toEqual(['Refused', 'Truncated']);
  expect(Object.keys(bill.byTier)).toEqual([tier.toLowerCase()]);
  expect(bill.cachedTokens).toBeGreaterThan(30 * bill.cacheWriteTokens);
  expect(bill.storedResponses).toBe(0);
  expect(progress.usage.cost).toBeCloseTo(bill.cost, 8);
});

describe.each(PROTOCOLS)('%s', (protocol) => {
  test("an agent's tool calls are sent back with their reasoning", async () => {
    const { run, read, sim } = await createFixture({ reasoning: true, respond: respondAsAgent });
    const { steps } = await run(createJob({ protocol }, AGENT, 1));
    expect(await read(steps.map.table)).toMatchObject([{ answer: 'Result for a, Result for b' }]);
    expect(sim.stats().refused).toBe(0);
  });

  test.each(['504', 'reset'])('after a gateway timeout (%s), an agent streams and loses no attempt', async (action) => {
    const timeoutMs = action === 'reset' ? 1050 : 10;
    const rules = [{ contains: '', action: 'hang', times: 1 }];
    const options = { reasoning: true, respond: respondAsAgent, rules, gateway: { timeoutMs, action } };
    const { run, read, sim } = await createFixture(options);
    const { steps, progress } = await run(createJob({ protocol }, { ...AGENT, retries: 0 }, 1));
    expect(await read(steps.map.table)).toMatchObject([{ answer: 'Result for a, Result for b' }]);
    expect(sim.stats().log.map(({ rawBody }) => Boolean(rawBody.stream))).toEqual([false, true, true, true, true]);
    expect(progress.usage.cost + progress.unconfirmed.cost).toBeGreaterThanOrEqual(sim.stats().cost);
  });

  test('a stream has the text and usage of the plain response, and a cut one is a billed failure', async () => {
    const rules = [{ contains: 'cut', action: 'cutStream' }];
    const { send } = await createClient({ protocol }, { respond: () => 'one two three', reasoning: true, rules });
    const deltas = [];
    const { text, tokens } = await send();
    expect(await send({ onText: (delta) => deltas.push(delta) })).toMatchObject({ text, tokens });
    expect(deltas).toEqual(['one ', 'two ', 'three']);
    const error = await send({ messages: [createUserMessage('cut')], onText: () => {} });
    expect(error).toMatchObject({ reason: 'BadResponse', billed: 'unknown' });
  });

  test.each([
    [{ apiKey: 'other' }, 'stall', 'Unauthorized'],
    [{ model: 'other' }, 'stall', 'ModelNotFound'],
    [{ rules: [{ contains: '', action: '429' }] }, 'wait', 'RateLimited'],
    [{ rules: [{ contains: '', action: '500' }] }, 'retry', 'ServerError'],
    [{ rules: [{ contains: '', action: 'html' }] }, 'retry', 'BadResponse'],
    [{ models: { '*': { contextWindow: 0.5 } } }, 'fail', 'PromptTooLong'],
  ])('the endpoint %j gives %s with %s', async (options, action, reason) => {
    const { send } = await createClient({ protocol }, options);
    expect(await send()).toMatchObject({ action, reason });
  });

  test('an account without credit is recognized', async () => {
    const error = await (await createClient({ protocol }, { quotaExhausted: true })).send();
    expect((error.modelCause ?? error).reason).toBe('QuotaExhausted');
  });

  test('headers and the query string are sent, and a rotated or missing Secret is noticed', async () => {
    const secrets = { key: 'sk-1' };
    const spec = {
      protocol,
      apiKeySecretRef: { name: 's', key: 'key' },
      headers: [
        { name: 'X-Team', value: 'support' },
        { name: 'X-Gateway-Key', secretKeyRef: { name: 's', key: 'gateway' } },
        { name: 'X-Optional', secretKeyRef: { name: 's', key: 'absent', optional: true } },
      ],
    };
    const requiredHeaders = { 'x-team': 'support', 'x-gateway-key': 'new' };
    const { send, sim } = await createClient(spec, { apiKey: 'sk-1', requiredHeaders }, secrets);
    expect(await send()).toMatchObject({ reason: 'KeyMissing', message: expect.stringContaining('"gateway"') });
    secrets.gateway = 'old';
    expect((await send()).reason).toBe('Unauthorized');
    secrets.gateway = 'new\n';
    expect((await send()).text).toBe('Hi');
    expect(sim.stats().log.at(-1).headers).not.toHaveProperty('x-optional');
  });

  test('a secret header that an error quotes is redacted', async () => {
    const headers = [{ name: 'Authorization', secretKeyRef: { name: 's', key: 'token' } }];
    const options = { rules: [{ contains: '', action: 'echoError' }] };
    const { send } = await createClient({ protocol, headers }, options, { token: 'Bearer to"ken' });
    expect((await send({ messages: [createUserMessage('to"ken')] })).detail).toMatch(/Cannot process: \[key\]/);
  });

  test("a placeholder key that occurs in an error's text does not change its reason", async () => {
    const spec = { protocol, apiKeySecretRef: { name: 's', key: 'key' } };
    const { send } = await createClient(spec, { models: { '*': { contextWindow: 0.5 } } }, { key: 't' });
    expect((await send()).reason).toBe('PromptTooLong');
  });

  test('a rejection that names no field is tried once without the cache fields', async () => {
    const rules = [{ contains: '', action: 'echoError', times: 1 }];
    const { send, sim } = await createClient({ protocol }, { rules });
    for (let index = 0; index < 2; index++) expect((await send({ sharedMessageCount: 1 })).text).toBe('Hi');
    expect(sim.stats().log.map(({ rawBody }) => JSON.stringify(rawBody).includes('cache'))).toEqual([
      true,
      false,
      false,
    ]);
  });

  test('images are billed within the bound of their request', async () => {
    const { send, modelSpec } = await createClient({ protocol });
    const image = { digest: 'd', mediaType: 'image/png', width: 1, height: 1, data: PNG };
    const request = { messages: [{ ...createUserMessage('Compare.'), images: [image, image] }] };
    const { tokens } = await send(request);
    expect(tokens.input).toBeGreaterThan(2 * 765);
    expect(tokens.input).toBeLessThan(computeMaxPromptTokens(request, modelSpec));
  });

  const createSharedRequests = (row) => [
    { messages: [{ role: 'system', content: SHARED_TEXT }, createUserMessage(row)], sharedMessageCount: 1 },
    { messages: [createUserMessage(SHARED_TEXT + row)], sharedMessageCount: 0, sharedTextLength: SHARED_TEXT.length },
    {
      messages: [createUserMessage(SHARED_TEXT), { role: 'assistant', content: 'Example' }, createUserMessage(row)],
      sharedMessageCount: 2,
    },
  ];

  test.each([0, 1, 2])('the shared prefix of request shape %i is written once and then read', async (index) => {
    const { send } = await createClient({ protocol }, { promptCache: 'breakpoints' });
    const { cacheWrite } = (await send(createSharedRequests('first')[index])).tokens;
    const { tokens } = await send(createSharedRequests('second')[index]);
    expect(cacheWrite).toBeGreaterThan(1500);
    expect([tokens.cached, tokens.cacheWrite]).toEqual([cacheWrite, undefined]);
  });

  test('cache fields are not sent again after the endpoint rejects them', async () => {
    const { send, sim } = await createClient({ protocol }, { promptCache: 'rejected' });
    expect((await send(createSharedRequests('first')[0])).text).toBe('first');
    sim.reset();
    for (const request of createSharedRequests('second')) await send(request);
    expect(sim.stats()).toMatchObject({ billedRequests: 3, refused: 0 });
  });

  test('a long prompt that nothing shares pays for no write, once the endpoint is known to bill them', async () => {
    const { send } = await createClient({ protocol }, { promptCache: 'breakpoints' });
    const sendRow = async (row) => (await send({ messages: [createUserMessage(row + SHARED_TEXT)] })).tokens.cacheWrite;
    expect(Boolean(await sendRow('a'))).toBe(protocol === 'ChatCompletions');
    expect(await sendRow('b')).toBeUndefined();
  });

  test('with SchemaOnly the prompt omits the schema, and responses cached with Schema are reused', async () => {
    const { run, sim } = await createFixture();
    await run(createJob({ protocol }, {}, 1));
    await run(createJob({ protocol, structuredOutput: 'SchemaOnly' }, {}, 2));
    const prompts = sim.stats().log.map(({ body }) => JSON.stringify(body.messages));
    expect(prompts.map((prompt) => prompt.includes('JSON Schema'))).toEqual([true, false]);
  });
});
