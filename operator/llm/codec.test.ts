import { expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import { KINDS } from '../api/v1alpha1/kinds.ts';
import { Codec } from './codec.ts';
import { RequestError } from './errors.ts';
import { formatSchemaStatement } from './output-format.ts';

const PROTOCOLS = ['ChatCompletions', 'Responses', 'AnthropicMessages'];
const messages = [{ role: 'user', content: 'Hello' }];
const tools = [{ type: 'function', function: { name: 'f', parameters: { type: 'object' } } }];
// A Codec opens no connection, so the providers' URLs here are only parsed.
const createCodec = (spec) => new Codec({ baseURL: 'http://127.0.0.1/v1', model: 'm', ...spec });
const encodeBody = (spec, request) => JSON.parse(createCodec(spec).encode({ messages, ...request }).body);
const decodeBody = (spec, body) =>
  createCodec(spec).decode({ status: 200, headers: {}, body: JSON.stringify(body) }, { messages });

test.each([
  [
    'ChatCompletions',
    'http://h/openai/deployments/d/?api-version=1',
    '/openai/deployments/d/chat/completions?api-version=1',
  ],
  ['Responses', 'http://h/openai/v1?api-version=preview', '/openai/v1/responses?api-version=preview'],
  ['AnthropicMessages', 'http://h/v1/', '/v1/messages'],
  ['AnthropicMessages', 'http://h/anthropic', '/anthropic/v1/messages'],
])('%s with the baseURL %s posts to %s', (protocol, baseURL, expected) => {
  expect(createCodec({ protocol, baseURL }).url.href).toBe(`http://h${expected}`);
});

test('ChatCompletions parameters are translated to each protocol', () => {
  const parameters = { max_completion_tokens: 8, reasoning_effort: 'low', seed: 1, tool_choice: 'required', top_p: 1 };
  const responsesBody = encodeBody(
    { protocol: 'Responses', parameters: { ...parameters, verbosity: 'low' } },
    { tools },
  );
  expect(responsesBody).toEqual({
    model: 'm',
    store: false,
    include: ['reasoning.encrypted_content'],
    max_output_tokens: 16,
    reasoning: { effort: 'low' },
    text: { verbosity: 'low' },
    top_p: 1,
    tool_choice: 'required',
    tools: [{ type: 'function', name: 'f', parameters: { type: 'object' }, strict: false }],
    input: messages,
  });
  const anthropicParameters = { ...parameters, stop: 'END', parallel_tool_calls: false };
  expect(encodeBody({ protocol: 'AnthropicMessages', parameters: anthropicParameters }, { tools })).toEqual({
    model: 'm',
    max_tokens: 8,
    output_config: { effort: 'low' },
    stop_sequences: ['END'],
    top_p: 1,
    tool_choice: { type: 'any', disable_parallel_tool_use: true },
    tools: [{ name: 'f', input_schema: { type: 'object' } }],
    messages: [{ role: 'user', content: [{ type: 'text', text: 'Hello' }] }],
  });
});

test('OpenAI is asked not to store a chat completion, and other servers get no such field', () => {
  expect(encodeBody({ baseURL: 'https://api.openai.com/v1' }).store).toBe(false);
  expect(encodeBody({})).toEqual({ model: 'm', messages });
});

test.each([
  ['https://api.openai.com/v1', 'Responses', { type: 'string', description: 'A name.' }, false],
  ['https://a.openai.azure.com/openai/v1', 'ChatCompletions', { enum: ['a', 'b'] }, false],
  ['https://api.anthropic.com', 'AnthropicMessages', { type: 'array', items: { type: 'string' } }, false],
  ['https://api.anthropic.com/v1', 'ChatCompletions', { type: 'string' }, true],
  ['http://127.0.0.1/v1', 'Responses', { type: 'string' }, true],
  ['https://api.openai.com/v1', 'Responses', { type: 'array', items: { type: 'integer', maximum: 5 } }, true],
  ['https://api.openai.com/v1', 'Responses', { type: 'object', additionalProperties: { type: 'string' } }, true],
])('%s on %s with the property %j has the schema in the prompt: %s', (baseURL, protocol, property, expected) => {
  const schema = { type: 'object', required: ['a'], properties: { a: property } };
  const system = { role: 'system', content: `Reply.${formatSchemaStatement(schema)}` };
  const { body } = createCodec({ baseURL, protocol }).encode({ messages: [system, ...messages], schema });
  expect(body.includes('JSON Schema')).toBe(expected);
});

test('after Anthropic rejects a schema as too complex, only the prompt has it', () => {
  const codec = createCodec({ baseURL: 'https://api.anthropic.com', protocol: 'AnthropicMessages' });
  const schema = { type: 'object', properties: { a: { type: 'string' } } };
  const request = { messages: [{ role: 'system', content: formatSchemaStatement(schema) }, ...messages], schema };
  const response = { status: 400, headers: {}, body: 'Schema is too complex for compilation.' };
  expect(codec.omitNamedFields(response, messages, codec.encode(request).optionalFields)).toBe(true);
  expect(codec.encode(request).body).toContain('JSON Schema');
  expect(codec.encode(request).body).not.toContain('output_config');
});

test('an error that quotes a field name from the prompt rejects no field', () => {
  const content = 'What does prompt_cache_key do in a request?';
  const response = { status: 400, headers: {}, body: `Cannot process: ${content}` };
  expect(createCodec().omitNamedFields(response, [{ role: 'user', content }])).toBe(false);
});

test.each([
  [{ model: 'gpt-4.1-mini' }, ['cacheKey']],
  [{ model: 'gpt-5-mini' }, ['cacheKey']],
  [{ model: 'openai/gpt-5.5' }, ['cacheKey']],
  [{ model: 'o3' }, ['cacheKey']],
  [{ model: 'gpt-5.6' }, ['cacheMarks', 'cacheKey']],
  [{ model: 'gpt-5.10' }, ['cacheMarks', 'cacheKey']],
  [{ baseURL: 'https://generativelanguage.googleapis.com/v1beta/openai' }, []],
])('the first request to %j has the cache fields %j', (spec, expected) => {
  expect(createCodec(spec).encode({ messages, sharedMessageCount: 1 }).optionalFields).toEqual(expected);
});

test("an Anthropic model behind a ChatCompletions gateway gets Anthropic's mark", () => {
  expect(encodeBody({ model: 'anthropic/claude-haiku-4.5' }, { sharedMessageCount: 1 })).toEqual({
    model: 'anthropic/claude-haiku-4.5',
    messages: [{ role: 'user', content: [{ type: 'text', text: 'Hello', cache_control: { type: 'ephemeral' } }] }],
  });
});

test('a mark inside a message changes none of its text', async () => {
  const text = fc
    .string({ unit: fc.constantFrom('a', ' ', '\n', '😀'), minLength: 1, maxLength: 30 })
    .filter((value) => /\S/.test(value));
  await fc.assert(
    fc.property(fc.constantFrom(...PROTOCOLS), text, fc.nat(), (protocol, content, offset) => {
      const request = { messages: [{ role: 'user', content }], sharedTextLength: 1 + (offset % content.length) };
      const body = encodeBody({ protocol }, request);
      const parts = (body.messages ?? body.input)[0].content.map((part) => part.text);
      expect(parts.join('')).toBe(content);
      expect(parts.every((part) => part.isWellFormed() && part.trim())).toBe(true);
    }),
    { seed: 1, numRuns: 300 },
  );
});

test('interleaved thinking blocks are sent back in their positions', () => {
  const content = [
    { type: 'thinking', thinking: 'First.', signature: 's1' },
    { type: 'text', text: 'Calling.' },
    { type: 'redacted_thinking', data: 's2' },
    { type: 'tool_use', id: 'c', name: 'f', input: { a: 1 } },
  ];
  const spec = { protocol: 'AnthropicMessages' };
  const { text, toolCalls, providerFields } = decodeBody(spec, { content, stop_reason: 'tool_use' });
  const turn = { role: 'assistant', content: text, ...providerFields, tool_calls: toolCalls };
  expect(encodeBody(spec, { messages: [...messages, turn], tools }).messages[1].content).toEqual(content);
});

const createResponse = (overrides) => ({
  status: 'completed',
  output: [{ type: 'message', content: [{ type: 'output_text', text: 'a' }] }],
  usage: { input_tokens: 9, output_tokens: 20 },
  ...overrides,
});

test('a Responses output at the limit is truncated except at OpenAI, which reports truncation itself', () => {
  const spec = { protocol: 'Responses', parameters: { max_tokens: 20 } };
  expect(decodeBody(spec, createResponse()).truncated).toBe(true);
  expect(decodeBody({ protocol: 'Responses', contextWindow: 29 }, createResponse()).truncated).toBe(true);
  expect(decodeBody({ ...spec, baseURL: 'https://api.openai.com/v1' }, createResponse()).truncated).toBe(false);
});

test.each([
  ['Responses', createResponse({ status: 'failed', error: { code: 'server_error', message: 'x' } }), 'ServerError'],
  ['Responses', createResponse({ status: 'failed', error: { code: 'bio_policy', message: 'x' } }), 'Refused'],
  ['Responses', createResponse({ status: 'incomplete', incomplete_details: { reason: 'content_filter' } }), 'Refused'],
  ['Responses', createResponse({ status: 'incomplete', incomplete_details: { reason: 'steered' } }), 'BadResponse'],
  ['AnthropicMessages', { content: [], stop_reason: 'schema_enforcement_failed' }, 'GenerationFailed'],
  ['AnthropicMessages', { content: [], stop_reason: 'pause_turn' }, 'BadResponse'],
  ['AnthropicMessages', { type: 'error', error: { type: 'overloaded_error' } }, 'RateLimited'],
])('the %s body %j fails with %s', (protocol, body, reason) => {
  expect(() => decodeBody({ protocol }, body)).toThrow(expect.objectContaining({ reason }));
});

test("Groq's flex tier is not discounted", () => {
  const usage = { prompt_tokens: 1, completion_tokens: 1 };
  const body = { choices: [{ message: { content: 'a' } }], usage, service_tier: 'flex' };
  expect(decodeBody({}, body).tokens.isDiscounted).toBe(true);
  expect(decodeBody({}, { ...body, x_groq: { id: '1' } }).tokens.isDiscounted).toBeUndefined();
});

test('a body of any shape gives a completion with valid counts, or a RequestError', async () => {
  const names =
    'choices message content output usage input_tokens output_tokens stop_reason type text status tool_calls error';
  const leaf = fc.constantFrom(null, 1, -1, 'text', 'message', 'tool_use', 'end_turn', 'function_call', 'reasoning');
  const body = fc.object({ key: fc.constantFrom(...names.split(' ')), values: [leaf], maxDepth: 3, maxKeys: 8 });
  await fc.assert(
    fc.property(fc.constantFrom(...PROTOCOLS), body, (protocol, value) => {
      let completion;
      try {
        completion = decodeBody({ protocol }, value);
      } catch (error) {
        return error instanceof RequestError;
      }
      return typeof completion.text === 'string' && Object.values(completion.tokens ?? {}).every((count) => count >= 0);
    }),
    { seed: 1, numRuns: 1000 },
  );
});

test.each([
  [
    'by index',
    [
      { index: 0, id: 'a', function: { name: 'f', arguments: '{' } },
      { index: 1, id: 'b', function: { name: 'g', arguments: '{}' } },
      { index: 0, id: null, function: { name: '', arguments: '}' } },
    ],
  ],
  [
    'with one index and different ids',
    [
      { index: 0, id: 'a', function: { name: 'f', arguments: '{}' } },
      { index: 0, id: 'b', function: { name: 'g', arguments: '{}' } },
    ],
  ],
])('streamed tool calls %s are assembled', (_name, deltas) => {
  const assembler = createCodec().protocol.createStreamAssembler();
  for (const delta of deltas) assembler.addEvent({ choices: [{ delta: { tool_calls: [delta] } }] });
  assembler.addEvent({ choices: [{ delta: {}, finish_reason: 'tool_calls' }] });
  expect(decodeBody({}, assembler.getBody()).toolCalls).toEqual([
    { id: 'a', type: 'function', function: { name: 'f', arguments: '{}' } },
    { id: 'b', type: 'function', function: { name: 'g', arguments: '{}' } },
  ]);
});

test.each([
  [{ headers: [{ name: 'Host', value: 'a' }] }, 'name cannot be one of'],
  [{ headers: [{ name: 'X-A', value: 'a\r\nX-B: b' }] }, 'printable ASCII'],
  [{ protocol: 'AnthropicMessages', parameters: { system: 'a' } }, 'cannot be set with protocol'],
  [{ headers: [{ name: 'X-A' }] }, 'exactly one of'],
  [{ headers: ['X-A', 'x-a'].map((name) => ({ name, value: 'a' })) }, 'unique'],
])('a Model with %j is invalid', (fields, message) => {
  expect(() => KINDS.Model.spec.parse({ baseURL: 'http://h', model: 'm', ...fields })).toThrow(message);
});
