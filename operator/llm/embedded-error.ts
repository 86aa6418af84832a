import type { HttpResponse } from './errors.ts';

interface ErrorObject {
  message?: unknown;
  code?: unknown;
  status?: unknown;
  status_code?: unknown;
  type?: unknown;
}

/** For errors that have a symbolic code or type and no numeric one. */
const STATUS_BY_CODE: [code: RegExp, status: number][] = [
  [/insufficient_quota|billing/i, 402],
  [/rate_?limit|too_many_requests|resource_exhausted/i, 429],
  [/overloaded/i, 529],
  [/authentication|invalid_api_key|unauthenticated/i, 401],
  [/permission/i, 403],
  [/not_found/i, 404],
  [/invalid_|bad_?request|context_length|content_filter|policy|image/i, 400],
];
const UNKNOWN_ERROR_STATUS = 502;

function inferHttpStatus({ code, status, status_code: statusCode, type }: ErrorObject): number {
  const codes = [code, status, statusCode, type];
  return (
    codes.map(Number).find((value) => value >= 400 && value < 600) ??
    STATUS_BY_CODE.find(([pattern]) => codes.some((value) => typeof value === 'string' && pattern.test(value)))?.[1] ??
    UNKNOWN_ERROR_STATUS
  );
}

/**
 * The error in the parsed body of an HTTP 200 response, as the equivalent error response. A gateway that has already sent
 * its headers, as OpenRouter has, can report an upstream failure only in the body.
 */
export function findEmbeddedError(parsedBody: unknown): Omit<HttpResponse, 'headers'> | undefined {
  const body = (Array.isArray(parsedBody) ? parsedBody[0] : parsedBody) as {
    error?: unknown;
    object?: unknown;
    choices?: { error?: unknown }[];
  } | null;
  const value = body?.error || body?.choices?.[0]?.error || (body?.object === 'error' && body);
  if (!value) return undefined;
  const error: ErrorObject = typeof value === 'object' ? value : { message: value };
  if (!(error.message || error.code || error.status || error.type)) return undefined;
  return { status: inferHttpStatus(error), body: JSON.stringify({ error }) };
}
