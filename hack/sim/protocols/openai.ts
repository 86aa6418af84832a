// What OpenAI's two protocols have in common.
import { type ApiError, createBadRequest } from '../errors.ts';
import type { SimOptions, Tier } from '../options.ts';
import type { ParsedRequest, Protocol } from './protocol.ts';
import { findOpenAiSchemaViolation } from './schema-rules.ts';

const CACHE_TTL_MS = 30 * 60_000;
const REJECTED_CACHE_FIELDS = {
  breakpoints: ['cache_control'],
  automatic: ['cache_control', 'prompt_cache_options', 'prompt_cache_breakpoint'],
  rejected: [
    'cache_control',
    'prompt_cache_options',
    'prompt_cache_breakpoint',
    'prompt_cache_key',
    'prompt_cache_retention',
  ],
};

export const openAiCommon: Pick<Protocol, 'getApiKey' | 'formatError'> = {
  getApiKey: (headers) => headers['api-key'] ?? /^Bearer (.*)/.exec(headers.authorization ?? '')?.[1],
  formatError: ({ status, code, message, param }) => ({
    status,
    body: { error: { message, type: status === 400 ? 'invalid_request_error' : code, param, code } },
  }),
};

const createUnknownParameter = (path: string): ApiError =>
  createBadRequest(`Unknown parameter: '${path}'.`, path, 'unknown_parameter');

export const createUnsupportedParameter = (name: string): ApiError =>
  createBadRequest(`Unsupported parameter: '${name}' is not supported with this model.`, name, 'unsupported_parameter');

/** `prefix` is the path of `value` in the body, with its trailing dot. */
export function assertKnownFields(value: object, fields: readonly string[], prefix = ''): void {
  const unknown = Object.keys(value).find((name) => !fields.includes(name));
  if (unknown) throw createUnknownParameter(prefix + unknown);
}

export function assertRequiredFields(value: object, fields: readonly string[], prefix = ''): void {
  const missing = fields.find((name) => (value as Record<string, unknown>)[name] == null);
  if (!missing) return;
  const path = prefix + missing;
  throw createBadRequest(`Missing required parameter: '${path}'.`, path, 'missing_required_parameter');
}

export function assertCacheFields(value: object, { promptCache }: SimOptions, prefix = ''): void {
  const rejected = promptCache && REJECTED_CACHE_FIELDS[promptCache].find((name) => name in value);
  if (!rejected) return;
  throw promptCache === 'automatic'
    ? createUnsupportedParameter(prefix + rejected)
    : createUnknownParameter(prefix + rejected);
}

export function assertStrictSchema(schema: unknown, isStrict: boolean | null | undefined, path: string): void {
  const violation = isStrict && findOpenAiSchemaViolation(schema as Record<string, unknown>);
  if (violation) throw createBadRequest(`Invalid schema for ${path}: ${violation}.`, path, 'invalid_json_schema');
}

export function assertServiceTier(tier: string | null | undefined, { flexTier }: SimOptions): void {
  if (tier === 'batch' || (tier === 'flex' && flexTier === 'rejected')) {
    throw createBadRequest(`Invalid service_tier argument: '${tier}'.`, 'service_tier');
  }
}

export const getCacheRules = (cacheOptions: { mode?: string } | undefined): ParsedRequest['cacheRules'] => ({
  hasImplicitBreakpoint: cacheOptions?.mode !== 'explicit',
  hasLookback: false,
  ttlMs: CACHE_TTL_MS,
});

/** A batch line reports `default`, as a standard response does. */
export const formatServiceTier = (tier: Tier): 'flex' | 'default' => (tier === 'flex' ? 'flex' : 'default');
