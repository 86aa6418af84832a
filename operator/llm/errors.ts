import { APIError } from 'openai/core/error';
import { ApwaError, type ErrorInfo } from '../api/errors.ts';
import type { Reason } from '../api/reasons.ts';
import { parseDurationMs } from '../api/v1alpha1/fields.ts';
import { SPLIT_ADVICE } from '../api/v1alpha1/split.ts';
import type { Message, Tokens } from './messages.ts';

/**
 * What follows a failed request. `retry` consumes an attempt and `fail` ends the subtask. `wait` and `stall` do not
 * depend on the row: `wait` slows all of the Model's requests, and `stall` pauses them until the cause is fixed.
 * `review` may concern the row or the Model, so the limiter decides from the outcomes of other rows.
 */
export type RetryAction = 'retry' | 'fail' | 'wait' | 'stall' | 'review';

interface ErrorDetails {
  detail?: string;
  retryAfterMs?: number;
  /** The reported usage, or 'unknown' if the model may have processed the request. Absent if it was not billed. */
  billed?: Tokens | 'unknown';
  /** With `review`: the Model-wide cause that the error's wording suggests. */
  modelCause?: ErrorInfo;
  /** With `retry`: the next request is sent differently, so this failure consumes no attempt. */
  isAttemptExempt?: boolean;
}

/** The planner's prompts quote a failed row's `message`, so rewording one invalidates cached planner turns. */
export class RequestError extends ApwaError {
  readonly action: RetryAction;
  readonly retryAfterMs: number | undefined;
  readonly billed: ErrorDetails['billed'];
  readonly modelCause: ErrorInfo | undefined;
  readonly isAttemptExempt: boolean | undefined;

  constructor(action: RetryAction, reason: Reason, message: string, details: ErrorDetails = {}) {
    super(reason, message, details.detail);
    this.action = action;
    this.retryAfterMs = details.retryAfterMs;
    this.billed = details.billed;
    this.modelCause = details.modelCause;
    this.isAttemptExempt = details.isAttemptExempt;
  }
}

export interface HttpResponse {
  status: number;
  headers: Record<string, string | string[] | undefined>;
  body: string;
}

const MAX_RETRY_AFTER_MS = 3_600_000;
export const MAX_DETAIL_LENGTH = 2000;

function parseRetryAfterMs(headers: HttpResponse['headers']): number | undefined {
  const getHeader = (name: string): string => String(headers[name] ?? '');
  const parseResetMs = (limit: string): number =>
    getHeader(`x-ratelimit-remaining-${limit}`) === '0' ? parseDurationMs(getHeader(`x-ratelimit-reset-${limit}`)) : 0;
  const delayMs =
    Number(getHeader('retry-after-ms')) ||
    Number(getHeader('retry-after')) * 1000 ||
    Date.parse(getHeader('retry-after')) - Date.now() ||
    Math.max(parseResetMs('requests'), parseResetMs('tokens'));
  return delayMs > 0 ? Math.min(delayMs, MAX_RETRY_AFTER_MS) : undefined;
}

function parseProviderError({ status, body }: HttpResponse): APIError {
  let parsed: unknown;
  try {
    parsed = JSON.parse(body);
  } catch {
    parsed = { error: { message: body } };
  }
  // Gemini wraps the error in an array, and vLLM and Ollama leave out or flatten the "error" object.
  const errorBody = (Array.isArray(parsed) ? parsed[0] : parsed) as { error?: unknown } | null;
  const error =
    typeof errorBody?.error === 'string' ? { message: errorBody.error } : (errorBody?.error ?? errorBody ?? {});
  return APIError.generate(status, { error }, undefined, new Headers());
}

const NO_QUOTA = /insufficient[_ ](quota|balance|credits)|billing_(hard_limit|not_active)|credit balance is too low/i;
const BAD_KEY = /invalid_api_key|API key not valid|API key expired/i;
const NO_MODEL = /model_not_found|invalid[_ ]model|unknown[_ ]model|model\b.{0,120}(not found|not exist)/i;
const FILTERED =
  /content_filter|content_policy|content management policy|moderation|invalid_prompt|bio_policy|policy_violation/i;
const TOO_LONG =
  /context[_ ](length|size|window|limit)|prompt is too long|too many tokens|string_above_max_length|token count.{0,40}exceeds/i;
// The model's sample was invalid, and the next one may not be.
const BAD_SAMPLE = /json_validate_failed|tool_use_failed|output_parse_failed/;
const BAD_FIELD =
  /unsupported[_ ](parameter|value)|unknown (name|field|parameter)|unrecognized request|extra inputs|invalid schema|response_format|max_(completion_|output_)?tokens|tool.choice|deprecated/i;
const FIELD_NAMES =
  /\b(max_completion_tokens|max_output_tokens|max_tokens|temperature|top_p|top_k|seed|reasoning_effort|response_format|tools)\b/;

const QUOTA_EXHAUSTED: ErrorInfo = {
  reason: 'QuotaExhausted',
  message: "the account's quota is exhausted. Add credit or change the key in spec.apiKeySecretRef.",
};
const UNAUTHORIZED: ErrorInfo = {
  reason: 'Unauthorized',
  message: 'the endpoint rejected the key. Check the Secret in apiKeySecretRef or headers.',
};
const MODEL_NOT_FOUND: ErrorInfo = {
  reason: 'ModelNotFound',
  message: 'the endpoint does not serve this model. Check spec.model, spec.baseURL and spec.protocol.',
};
const SERVICE_TIER_REJECTED: ErrorInfo = {
  reason: 'RequestRejected',
  message: "the endpoint does not offer this service tier for the model. Set the job's serviceTier to Standard.",
};

function inferModelCause(status: number, errorText: string, messages: Message[]): ErrorInfo | undefined {
  // A match that also occurs in the prompt may be an echo of it, so it is no evidence about the Model.
  const matchesError = (pattern: RegExp): boolean =>
    pattern.test(errorText) && !messages.some(({ content }) => typeof content === 'string' && pattern.test(content));
  if (matchesError(NO_QUOTA)) return QUOTA_EXHAUSTED;
  if (status === 403 || matchesError(BAD_KEY)) return UNAUTHORIZED;
  if (matchesError(/service.tier|\bflex\b/i)) return SERVICE_TIER_REJECTED;
  if (matchesError(NO_MODEL)) return MODEL_NOT_FOUND;
  if (!matchesError(BAD_FIELD)) return undefined;
  const field = FIELD_NAMES.exec(errorText)?.[0] ?? 'a field';
  const advice = 'Check spec.parameters, or lower spec.structuredOutput to JSON or Prompt.';
  return { reason: 'RequestRejected', message: `the endpoint does not accept ${field} as sent. ${advice}` };
}

/** The provider's error text can quote the prompt, so it goes only into `detail`. */
export function classifyHttpError(response: HttpResponse, messages: Message[] = []): RequestError {
  const { status } = response;
  const error = parseProviderError(response);
  const errorCode = `${error.code ?? ''} ${error.type ?? ''}`;
  const errorText = `${errorCode} ${error.message}`.slice(0, MAX_DETAIL_LENGTH).trim();
  const addStatus = ({ reason, message }: ErrorInfo): ErrorInfo => ({ reason, message: `HTTP ${status}: ${message}` });
  const createError = (action: RetryAction, { reason, message }: ErrorInfo, details?: ErrorDetails): RequestError =>
    new RequestError(action, reason, `HTTP ${status}: ${message}`, {
      detail: errorText,
      retryAfterMs: parseRetryAfterMs(response.headers),
      ...details,
    });

  // A status or an error code that no row can cause needs no further evidence.
  if (status === 402 || (status < 500 && NO_QUOTA.test(status === 429 ? errorText : errorCode)))
    return createError('stall', QUOTA_EXHAUSTED);
  if (status === 413 || (status === 429 && /request too large/i.test(errorText))) {
    const message = `the request is larger than the endpoint takes. ${SPLIT_ADVICE}`;
    return createError('fail', { reason: 'PromptTooLong', message });
  }
  if (status === 429 || status === 529)
    return createError('wait', { reason: 'RateLimited', message: 'the rate limit of the endpoint is exceeded.' });
  if (status >= 500 || status === 408 || status === 409) {
    // After a gateway timeout the model may still be generating. A 503 rejects the request before generation.
    const billed = status === 503 ? undefined : 'unknown';
    return createError('retry', { reason: 'ServerError', message: 'the endpoint failed.' }, { billed });
  }
  if (status === 401 || BAD_KEY.test(errorCode)) return createError('stall', UNAUTHORIZED);
  if (FILTERED.test(errorText))
    return createError('fail', { reason: 'Refused', message: "the endpoint's filter refused the prompt." });
  if (status < 400 || status === 404 || status === 405 || NO_MODEL.test(errorCode))
    return createError('stall', MODEL_NOT_FOUND);
  if (BAD_SAMPLE.test(errorCode)) {
    const message = 'the endpoint could not generate valid JSON or a valid tool call.';
    return createError('retry', { reason: 'GenerationFailed', message }, { billed: 'unknown' });
  }
  if (TOO_LONG.test(errorText)) {
    const message = `the prompt and max_tokens exceed the model's context window. ${SPLIT_ADVICE}`;
    return createError('fail', { reason: 'PromptTooLong', message });
  }
  const modelCause = inferModelCause(status, errorText, messages);
  return createError(
    'review',
    { reason: 'BadRequest', message: 'the endpoint rejected this request.' },
    { modelCause: modelCause && addStatus(modelCause) },
  );
}

/** Unless `isConnected`, no request was sent, so the error does not depend on the row. */
export function classifyNetworkError(error: Error, origin: string, isConnected: boolean): RequestError {
  const code = (error as NodeJS.ErrnoException).code ?? error.name;
  return isConnected
    ? new RequestError('retry', 'ConnectionLost', `The connection broke (${code}).`, { billed: 'unknown' })
    : new RequestError(
        'stall',
        'EndpointUnreachable',
        `Cannot connect to ${origin} (${code}). Check spec.${/CERT|SIGNATURE/.test(code) ? 'caBundle' : 'baseURL'}.`,
      );
}
