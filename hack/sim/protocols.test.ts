// The official SDKs are the clients here, so that the simulator is checked independently of apwa's own client.
import Anthropic from '@anthropic-ai/sdk';
import { afterEach, describe, expect, test } from '@jest/globals';
import OpenAI from 'openai';
import { startSim } from './server.ts';

const SCHEMA = {
  type: 'object',
  required: ['label', 'note'],
  properties: { label: { enum: ['a', 'b'] }, note: { type: 'string' } },
  additionalProperties: false,
};
const SHARED_TEXT = 'four'.repeat(1500);
const PNG = 'iVBORw0KGgoAAAANSUhEUg==';
const MODELS = { m: { prices: { input: 2, output: 10 } } };

let sim, openai, anthropic;
afterEach(() => sim.close());

async function startClients(options = {}) {
  sim = await startSim({ strict: true, apiKey: 'key', models: MODELS, ...options });
  openai = new OpenAI({ baseURL: sim.url, apiKey: 'key', maxRetries: 0 });
  anthropic = new Anthropic({ baseURL: new URL(sim.url).origin, apiKey: 'key', maxRetries: 0 });
}

const OPENAI_MARK = { prompt_cache_breakpoint: { mode: 'explicit' } };
const EXPLICIT_MODE = { prompt_cache_options: { mode: 'explicit' } };
const createUserTurn = (content) => ({ role: 'user', content });

const CLIENTS = {
  chat: {
    send: (fields) => openai.chat.completions.create({ model: 'm', ...fields }),
    stream: (fields) =>
      openai.chat.completions
        .stream({ model: 'm', stream_options: { include_usage: true }, ...fields })
        .finalChatCompletion(),
    buildTurns: (messages) => ({ messages }),
    buildFormat: (schema) => ({
      response_format: { type: 'json_schema', json_schema: { name: 'o', strict: true, schema } },
    }),
    buildMarked: (text, row) => ({
      ...EXPLICIT_MODE,
      messages: [{ role: 'system', content: [{ type: 'text', text, ...OPENAI_MARK }] }, createUserTurn(row)],
    }),
    buildImage: (type) => ({ type: 'image_url', image_url: { url: `data:${type};base64,${PNG}` } }),
    getText: ({ choices }) => choices[0].message.content,
    getTokens: ({ usage }) => [usage.prompt_tokens, usage.completion_tokens],
  },
  responses: {
    send: (fields) => openai.responses.create({ model: 'm', ...fields }),
    stream: (fields) => openai.responses.stream({ model: 'm', ...fields }).finalResponse(),
    buildTurns: (input) => ({ input }),
    buildFormat: (schema) => ({ text: { format: { type: 'json_schema', name: 'o', strict: true, schema } } }),
    buildMarked: (text, row) => ({
      ...EXPLICIT_MODE,
      input: [{ role: 'system', content: [{ type: 'input_text', text, ...OPENAI_MARK }] }, createUserTurn(row)],
    }),
    buildImage: (type) => ({ type: 'input_image', detail: 'auto', image_url: `data:${type};base64,${PNG}` }),
    getText: ({ output }) => output.at(-1).content[0].text,
    getTokens: ({ usage }) => [usage.input_tokens, usage.output_tokens],
  },
  messages: {
    send: (fields) => anthropic.messages.create({ model: 'm', max_tokens: 100, ...fields }),
    stream: (fields) => anthropic.messages.stream({ model: 'm', max_tokens: 100, ...fields }).finalMessage(),
    buildTurns: (messages) => ({ messages }),
    buildFormat: (schema) => ({ output_config: { format: { type: 'json_schema', schema } } }),
    buildMarked: (text, row) => ({
      system: [{ type: 'text', text, cache_control: { type: 'ephemeral' } }],
      messages: [createUserTurn(row)],
    }),
    buildImage: (type) => ({ type: 'image', source: { type: 'base64', media_type: type, data: PNG } }),
    getText: ({ content }) => content.at(-1).text,
    getTokens: ({ usage }) => [
      usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens,
      usage.output_tokens,
    ],
  },
};

async function waitUntil(isDone) {
  while (!isDone()) await new Promise((resolve) => setTimeout(resolve, 5));
}

describe.each(Object.entries(CLIENTS))('%s', (_name, client) => {
  const buildPrompt = (content) => client.buildTurns([createUserTurn(content)]);

  test('a structured response is the same when streamed, and is billed as reported', async () => {
    await startClients();
    const request = { ...buildPrompt('one, two three'), ...client.buildFormat(SCHEMA) };
    const [plain, streamed] = [await client.send(request), await client.stream(request)];
    expect(JSON.parse(client.getText(plain)).note).toBe('one, two three');
    expect(client.getText(streamed)).toBe(client.getText(plain));
    expect(client.getTokens(streamed)).toEqual(client.getTokens(plain));
    const [inputTokens, outputTokens] = client.getTokens(plain);
    expect(inputTokens).toBeGreaterThan(JSON.stringify(SCHEMA).length / 4);
    expect(sim.stats().cost * 1e6).toBeCloseTo(2 * (inputTokens * 2 + outputTokens * 10));
    expect(sim.stats().timesBilled).toEqual({ 2: 1 });
  });

  test('an unknown field, an open schema and a mislabeled image get 400', async () => {
    await startClients();
    for (const request of [
      { ...buildPrompt('a'), min_p: 1 },
      client.buildTurns([{ ...createUserTurn('a'), images: [] }]),
      { ...buildPrompt('a'), ...client.buildFormat({ ...SCHEMA, additionalProperties: true }) },
      buildPrompt([client.buildImage('image/jpeg')]),
    ]) {
      await expect(client.send(request)).rejects.toMatchObject({ status: 400 });
    }
    await client.send(buildPrompt([client.buildImage('image/png')]));
    expect(sim.stats()).toMatchObject({ refused: 4, billedRequests: 1, promptTokens: 765 });
  });

  test('a marked prefix is readable only after the writing request was processed', async () => {
    await startClients({ promptCache: 'breakpoints', rules: [{ contains: 'row', action: 'hold' }] });
    const concurrent = ['row 1', 'row 2'].map((row) => client.send(client.buildMarked(SHARED_TEXT, row)));
    await waitUntil(() => sim.stats().inFlight === 2);
    sim.configure({ rules: [] });
    await Promise.all(concurrent);
    const response = await client.send(client.buildMarked(SHARED_TEXT, 'row 3'));
    const { cost, promptTokens, completionTokens, ...stats } = sim.stats();
    expect(stats).toMatchObject({ cacheWriteTokens: 3000, cachedTokens: 1500 });
    expect(client.getTokens(response)[0]).toBe(promptTokens / 3);
    expect(cost * 1e6).toBeCloseTo(3000 * 2.5 + 1500 * 0.2 + (promptTokens - 4500) * 2 + completionTokens * 10);
  });

  test('a prefix below the minimum is not cached, and a server may reject the marks', async () => {
    await startClients({ promptCache: 'breakpoints' });
    for (const row of ['1', '2']) await client.send(client.buildMarked('four'.repeat(1023), row));
    expect(sim.stats()).toMatchObject({ cacheWriteTokens: 0, cachedTokens: 0 });
    sim.configure({ promptCache: 'rejected' });
    await expect(client.send(client.buildMarked(SHARED_TEXT, '1'))).rejects.toMatchObject({ status: 400 });
  });

  test('a gateway cuts a silent request, which is still billed, and passes a stream', async () => {
    await startClients({ gateway: { timeoutMs: 10 }, rules: [{ contains: '', action: 'hold' }] });
    const streamed = client.stream(buildPrompt('streamed'));
    await waitUntil(() => sim.stats().inFlight === 1);
    await expect(client.send(buildPrompt('silent'))).rejects.toMatchObject({ status: 504 });
    sim.configure({ rules: [] });
    expect(client.getText(await streamed)).toBe('streamed');
    expect(sim.stats().billedRequests).toBe(2);
  });
});

describe('a tool call must come back with its reasoning', () => {
  const respond = ({ messages }) =>
    messages.at(-1).role === 'tool'
      ? messages.at(-1).content
      : { toolCalls: [{ name: 'add', arguments: { a: 1, b: 2 } }] };

  test('chat', async () => {
    await startClients({ strict: false, reasoning: true, respond });
    const { message } = (await CLIENTS.chat.stream({ messages: [createUserTurn('q')] })).choices[0];
    expect(message.tool_calls[0].function.arguments).toBe('{"a":1,"b":2}');
    const result = { role: 'tool', tool_call_id: message.tool_calls[0].id, content: '3' };
    const sendTurn = (turn) => CLIENTS.chat.send({ messages: [createUserTurn('q'), turn, result] });
    expect(CLIENTS.chat.getText(await sendTurn(message))).toBe('3');
    await expect(sendTurn({ ...message, reasoning_content: undefined })).rejects.toThrow('reasoning_content');
  });

  test('responses', async () => {
    await startClients({ reasoning: true, respond });
    const { output } = await CLIENTS.responses.send({ input: 'q', store: false });
    const result = { type: 'function_call_output', call_id: output[1].call_id, output: '3' };
    const sendItems = (items) => CLIENTS.responses.send({ input: [createUserTurn('q'), ...items, result] });
    expect(CLIENTS.responses.getText(await sendItems(output))).toBe('3');
    await expect(sendItems(output.slice(1))).rejects.toThrow("required 'reasoning' item");
    expect(sim.stats().storedResponses).toBe(1);
  });

  test('messages', async () => {
    await startClients({ reasoning: true, respond });
    const { content } = await CLIENTS.messages.stream({ messages: [createUserTurn('q')] });
    expect(content[1].input).toEqual({ a: 1, b: 2 });
    const result = createUserTurn([{ type: 'tool_result', tool_use_id: content[1].id, content: '3' }]);
    const sendBlocks = (blocks) =>
      CLIENTS.messages.send({ messages: [createUserTurn('q'), { role: 'assistant', content: blocks }, result] });
    expect(CLIENTS.messages.getText(await sendBlocks(content))).toBe('3');
    await expect(sendBlocks(content.slice(1))).rejects.toThrow('Expected `thinking`');
    await expect(sendBlocks([{ ...content[0], signature: 'x' }, content[1]])).rejects.toThrow('signature');
  });
});

test.each([
  ['breakpoints', { cachedTokens: 0, cacheWriteTokens: 3002 }],
  ['automatic', { cachedTokens: 1408, cacheWriteTokens: 0 }],
])('unmarked chat requests with a shared prefix, with promptCache=%s', async (promptCache, expected) => {
  await startClients({ promptCache });
  for (const row of ['row1', 'row2']) {
    await CLIENTS.chat.send({ messages: [{ role: 'system', content: SHARED_TEXT }, createUserTurn(row)] });
  }
  expect(sim.stats()).toMatchObject(expected);
});

test('Flex costs half, and its 429 is not billed', async () => {
  await startClients({ rules: [{ contains: '', action: 'flexUnavailable', times: 1 }] });
  const sendOnTier = (tier) => CLIENTS.responses.send({ input: 'a', service_tier: tier });
  expect((await sendOnTier('auto')).service_tier).toBe('default');
  await expect(sendOnTier('flex')).rejects.toMatchObject({ status: 429, code: 'resource_unavailable' });
  expect((await sendOnTier('flex')).service_tier).toBe('flex');
  const { standard, flex } = sim.stats().byTier;
  expect(flex.cost).toBe(standard.cost / 2);
});

test('the token limit applies to each model alone', async () => {
  await startClients({ tokenLimit: { tokens: 2000, windowMs: 1e9 } });
  const sendTo = (model) => CLIENTS.responses.send({ model, input: SHARED_TEXT });
  await sendTo('m');
  await expect(sendTo('m')).rejects.toMatchObject({ status: 429 });
  await sendTo('other');
  expect(Object.keys(sim.stats().byModel)).toEqual(['m', 'other']);
});
