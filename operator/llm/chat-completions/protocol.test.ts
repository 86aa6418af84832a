import { once } from 'node:events';
import { createServer } from 'node:http';
import { json } from 'node:stream/consumers';
import { expect, test } from '@jest/globals';
import { createLocalFixture, createNumberedRows, createOutputSpec } from '../../testing/local-fixture.ts';
import { Codec } from '../codec.ts';
import { HttpLanguageModel } from '../http-model.ts';
import { StreamReader } from '../stream-reader.ts';
import { chatCompletions } from './protocol.ts';

const messages = [{ role: 'user', content: 'Hello' }];
const createSuccess = (usage) => [200, { choices: [{ message: { content: 'Hi' }, finish_reason: 'stop' }], usage }];

/** Sends one request to a server that responds with `respond`'s result. Resolves to the completion or the error. */
async function sendRequest(respond, options = {}) {
  const server = createServer((request, response) => {
    void json(request).then((requestBody) => {
      const [status, body, headers] = respond(requestBody, request.headers);
      response.writeHead(status, headers).end(JSON.stringify(body));
    });
  }).listen(0, '127.0.0.1');
  await once(server, 'listening');
  const spec = { baseURL: `http://127.0.0.1:${server.address().port}/v1`, model: 'm', apiKeySecretRef: {} };
  const model = new HttpLanguageModel(spec, async () => 'sk-private');
  const outcome = await model.complete({ messages }, { timeoutMs: 20_000, ...options }).catch((error) => error);
  model.close();
  server.close();
  return outcome;
}

test("the budget's limit is sent as max_tokens, and as max_completion_tokens after the endpoint rejects that", async () => {
  const requestBodies = [];
  const errorMessage = "Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead.";
  const respond = (body) => (
    requestBodies.push(body),
    body.max_tokens ? [400, { error: { message: errorMessage } }] : createSuccess()
  );
  expect((await sendRequest(respond, { maxOutputTokens: 9 })).text).toBe('Hi');
  // Gemini rejects unknown fields, so the body must have only these.
  expect(requestBodies).toEqual([
    { model: 'm', messages, max_tokens: 9 },
    { model: 'm', messages, max_completion_tokens: 9 },
  ]);
});

test.each([200, 400, 401])('a key echoed in a response with status %i is redacted', async (status) => {
  const { detail } = await sendRequest((_body, headers) => [status, { error: { message: headers.authorization } }]);
  expect(detail).toContain('Bearer [key]');
});

test.each([
  [
    'reasoning inside completion_tokens',
    { completion_tokens_details: { reasoning_tokens: 3 }, total_tokens: 14 },
    [5, 0],
  ],
  ["Gemini's reasoning in the total alone", { total_tokens: 20 }, [11, 0]],
  ['more cached tokens than the prompt has', { prompt_tokens_details: { cached_tokens: 500 } }, [5, 9]],
  ['counts that are not numbers', { total_tokens: 'many', prompt_tokens_details: { cached_tokens: 'some' } }, [5, 0]],
])('usage with %s is never undercounted', async (_name, usage, [output, cached]) => {
  const { tokens } = await sendRequest(() => createSuccess({ prompt_tokens: 9, completion_tokens: 5, ...usage }));
  expect(tokens).toEqual({ input: 9, output, cached });
});

test.each([
  [{ 'retry-after': '7' }, 7000],
  [{ 'retry-after-ms': '250' }, 250],
  [{ 'x-ratelimit-remaining-tokens': '0', 'x-ratelimit-reset-tokens': '6m0s' }, undefined],
])('a 429 embedded in a 200 response with the headers %j has retryAfterMs %s', async (headers, retryAfterMs) => {
  const error = await sendRequest(() => [200, { error: { code: 429, message: 'Upstream error' } }, headers]);
  expect(error).toMatchObject({ reason: 'RateLimited', retryAfterMs });
});

test('the prompt states the schema, for servers that hide or ignore response_format', async () => {
  const { run, sim } = await createLocalFixture();
  await run({
    data: { rows: createNumberedRows(1) },
    templates: { echo: { prompt: '{{ text }}', output: createOutputSpec({ verdict: { type: 'string' } }) } },
    steps: [{ name: 'map', template: 'echo', forEach: 'rows' }],
  });
  expect(sim.stats().log[0].body.messages[0].content).toContain('"verdict":{"type":"string"}');
});

const USAGE = { prompt_tokens: 100, completion_tokens: 5 };
const createBody = (message, finishReason = 'stop', usage = USAGE) =>
  JSON.stringify({ choices: [{ message, finish_reason: finishReason }], usage });

const parseCompletion = (body, messages = []) =>
  new Codec({ baseURL: 'http://127.0.0.1' }).decode({ status: 200, headers: {}, body }, { messages });

function getFailure(body, messages) {
  try {
    parseCompletion(body, messages);
  } catch (error) {
    return error;
  }
  return undefined;
}

function readStream(...events) {
  const reader = new StreamReader(chatCompletions.createStreamAssembler());
  for (const event of events) reader.write(Buffer.from(`data: ${JSON.stringify(event)}\n\n`));
  return reader.end();
}

test.each([
  [{ prompt_tokens_details: { cache_write_tokens: 60 } }, 60],
  [{ prompt_tokens_details: { cache_creation_input_tokens: 60 } }, 60],
  [{ prompt_tokens_details: { cache_creation_tokens: 60 } }, 60],
  [{ cache_creation_input_tokens: 60 }, 60],
  [{ prompt_tokens_details: { cached_tokens: 70, cache_write_tokens: 60 } }, 30],
  [{ prompt_tokens_details: { cache_write_tokens: 'many' } }, undefined],
])('the usage %j has %s cache-write tokens', (usage, expected) => {
  expect(parseCompletion(createBody({ content: 'a' }, 'stop', { ...USAGE, ...usage })).tokens.cacheWrite).toBe(
    expected,
  );
});

test.each([
  [{ error: { code: 429, message: 'Upstream error' } }, 'RateLimited'],
  [{ error: { code: '402', message: 'No credits' } }, 'QuotaExhausted'],
  [[{ error: { status: 'RESOURCE_EXHAUSTED', message: 'Slow down' } }], 'RateLimited'],
  [{ type: 'error', error: { type: 'overloaded_error' } }, 'RateLimited'],
  [{ object: 'error', code: 401, message: 'No' }, 'Unauthorized'],
  [{ error: 'The runner stopped' }, 'ServerError'],
  [{ choices: [{ message: { content: 'par' }, finish_reason: 'stop', error: { code: 502 } }] }, 'ServerError'],
])('the error in the 200 response %j is %s', (body, reason) => {
  expect(getFailure(JSON.stringify(body)).reason).toBe(reason);
});

test('an error in a 200 response is billed only if generation had started, and an empty error is ignored', async () => {
  const error = { code: 429, message: 'Upstream error' };
  const text = { choices: [{ delta: { content: 'par' } }] };
  expect(getFailure(await readStream({ error }))).toMatchObject({ reason: 'RateLimited', billed: undefined });
  expect(getFailure(await readStream(text, { error }))).toMatchObject({ reason: 'RateLimited', billed: 'unknown' });
  const choices = [{ delta: {}, finish_reason: 'error', error }];
  expect(getFailure(await readStream(text, { choices, usage: USAGE }))).toMatchObject({ billed: { input: 100 } });
  for (const error of [null, {}, ''])
    expect(parseCompletion(JSON.stringify({ error, choices: [{ message: { content: 'a' } }] })).text).toBe('a');
});

test('finish reasons are read with a suffix and in any letter case', () => {
  for (const finishReason of ['content_filter: PROHIBITED_CONTENT', 'SAFETY', 'RECITATION'])
    expect(getFailure(createBody({ content: 'a' }, finishReason))).toMatchObject({ reason: 'Refused', action: 'fail' });
  for (const finishReason of ['length', 'MAX_TOKENS', 'model_length'])
    expect(parseCompletion(createBody({ content: 'a' }, finishReason)).truncated).toBe(true);
});

test('reasoning parts are not text, in a response or in a stream', async () => {
  const content = [
    { type: 'thinking', thinking: [{ type: 'text', text: 'secret' }] },
    { type: 'reasoning', text: 'secret' },
    { text: 'secret', thought: true },
    { type: 'text', text: 'a' },
  ];
  expect(parseCompletion(createBody({ content }))).toMatchObject({ text: 'a', providerFields: { content } });
  expect(parseCompletion(await readStream({ choices: [{ delta: { content }, finish_reason: 'stop' }] })).text).toBe(
    'a',
  );
});

test.each([
  ['Russian', 'Покупатель спрашивает о доставке заказа. ', 9],
  ['Hindi', 'ग्राहक ऑर्डर की डिलीवरी के बारे में पूछ रहा है। ', 10],
  ['Thai', 'ลูกค้าสอบถามเกี่ยวกับการจัดส่งสินค้า ', 9],
  ['Chinese', '客户询问订单的配送情况。', 7],
  ['a padded table', `| a${' '.repeat(60)}|\n|${'-'.repeat(60)}|\n`, 6],
])('a prompt in %s fails only if its token count shows truncation', (_name, sentence, tokensPerSentence) => {
  const body = createBody({ content: 'a' }, 'stop', { ...USAGE, prompt_tokens: 2048 });
  const createPrompt = (tokenCount) => [{ role: 'user', content: sentence.repeat(tokenCount / tokensPerSentence) }];
  expect(getFailure(body, createPrompt(2048))).toBeUndefined();
  expect(getFailure(body, createPrompt(20_000)).reason).toBe('PromptTooLong');
});

test('a truncated or filtered response keeps its usage, and content or usage may be absent', () => {
  const usage = { prompt_tokens: 9, completion_tokens: 5, prompt_tokens_details: { cached_tokens: 4 } };
  const tokens = { input: 9, output: 5, cached: 4 };
  expect(parseCompletion(createBody({ content: 'a' }, 'length', usage))).toMatchObject({ truncated: true, tokens });
  expect(() => parseCompletion(createBody({}, 'content_filter', usage))).toThrow(
    expect.objectContaining({ billed: tokens }),
  );
  expect(parseCompletion(JSON.stringify({ choices: [{ message: {}, finish_reason: 'stop' }] }))).toEqual({
    text: '',
    toolCalls: [],
    truncated: false,
    tokens: undefined,
  });
  expect(() => parseCompletion(createBody({ content: 'a' }, 'abort', usage))).toThrow('not a finished');
});

test('a prompt that the server silently truncated is a failure', () => {
  const body = createBody({ content: 'a' }, 'stop', { prompt_tokens: 4096, completion_tokens: 1 });
  expect(parseCompletion(body, [{ role: 'user', content: 'a'.repeat(17_000) }]).text).toBe('a');
  expect(() => parseCompletion(body, [{ role: 'user', content: 'a'.repeat(90_000) }])).toThrow('cut the prompt');
});
