/** An HTTP error response. Each protocol formats it as its provider does. */
export class ApiError extends Error {
  readonly status: number;
  readonly code: string;
  readonly param: string | null;
  readonly headers: Record<string, string | number>;

  constructor(
    status: number,
    code: string,
    message: string,
    { param = null, headers = {} }: Partial<Pick<ApiError, 'param' | 'headers'>> = {},
  ) {
    super(message);
    this.status = status;
    this.code = code;
    this.param = param;
    this.headers = headers;
  }
}

export const createBadRequest = (message: string, param: string | null = null, code = 'invalid_value'): ApiError =>
  new ApiError(400, code, message, { param });

export const createServerError = (): ApiError => new ApiError(500, 'server_error', 'The server had an error.');

export const createNotFound = (id: string): ApiError => new ApiError(404, 'not_found', `No such object: ${id}.`);

export function createRateLimitError(waitMs: number, message = 'Too many requests.', headers = {}): ApiError {
  return new ApiError(429, 'rate_limit_exceeded', message, {
    headers: { 'retry-after': Math.ceil(waitMs / 1000), 'retry-after-ms': Math.ceil(waitMs), ...headers },
  });
}

/** Any other exception comes from reading a malformed body. */
export const convertToApiError = (error: unknown): ApiError =>
  error instanceof ApiError ? error : new ApiError(400, 'invalid_request_error', String(error));
