import { expect, test } from '@jest/globals';
import { classifyHttpError } from './errors.ts';

const classifyResponse = (status, body, headers = {}) =>
  classifyHttpError({ status, headers, body: typeof body === 'string' ? body : JSON.stringify(body) });

test.each([
  ['an exhausted quota', 429, { error: { code: 'insufficient_quota', message: 'CELL' } }, 'stall QuotaExhausted'],
  ['a rate limit', 429, { error: { code: 'rate_limit_exceeded', message: 'CELL' } }, 'wait RateLimited'],
  ['a request above the whole limit', 429, { error: { message: 'Request too large for CELL' } }, 'fail PromptTooLong'],
  ["Gemini's array", 400, [{ error: { code: 400, message: 'Unknown name "seed": CELL' } }], 'review RequestRejected'],
  ["Gemini's bad key", 400, [{ error: { message: 'API key not valid. CELL' } }], 'review Unauthorized'],
  ["Azure's filter", 400, { error: { code: 'content_filter', message: 'CELL' } }, 'fail Refused'],
  [
    'a reasoning model',
    400,
    { error: { code: 'unsupported_value', message: "'temperature' CELL" } },
    'review RequestRejected',
  ],
  [
    "vLLM's flat error",
    400,
    { object: 'error', message: 'maximum context length is 8. max_tokens CELL' },
    'fail PromptTooLong',
  ],
  ["Ollama's string", 404, { error: 'model "CELL" not found' }, 'stall ModelNotFound'],
  ['an unknown error', 400, { error: { message: 'Monthly limit reached. CELL' } }, 'review BadRequest'],
  ["a firewall's page", 403, '<html>CELL</html>', 'review Unauthorized'],
  ['a bad sample', 400, { error: { code: 'tool_use_failed', message: 'CELL' } }, 'retry GenerationFailed'],
  ["a gateway's page", 502, '<html>CELL</html>', 'retry ServerError'],
])('%s is classified, and its text is only in detail', (_name, status, body, expected) => {
  const failure = classifyResponse(status, body);
  expect(`${failure.action} ${(failure.modelCause ?? failure).reason}`).toBe(expected);
  expect(`${failure.message} ${failure.modelCause?.message}`).not.toContain('CELL');
  expect(failure.detail).toContain('CELL');
});

test.each([
  [{ 'retry-after': '120' }, 120_000],
  [{ 'retry-after-ms': '250', 'retry-after': '1' }, 250],
  [
    { 'x-ratelimit-remaining-tokens': '0', 'x-ratelimit-reset-tokens': '6m0s', 'x-ratelimit-reset-requests': '9h' },
    360_000,
  ],
  [{}, undefined],
])('retryAfterMs is parsed from %j', (headers, expectedMs) =>
  expect(classifyResponse(429, {}, headers).retryAfterMs).toBe(expectedMs),
);
