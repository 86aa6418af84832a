import { createSecureContext } from 'node:tls';
import type { ClientOptions } from 'openai/client';
import { Agent, type Dispatcher, ProxyAgent } from 'undici';
import type { ModelSpec } from '../../api/v1alpha1/model.ts';
import type { Credentials } from '../credentials.ts';
import { classifyHttpError, classifyNetworkError, type HttpResponse, RequestError } from '../errors.ts';

// Long enough to upload the largest batch over a slow link.
const CALL_TIMEOUT_MS = 600_000;
// The SDKs add headers from the environment, which are not meant for this endpoint.
const ALLOWED_HEADERS = ['accept', 'content-type', 'user-agent'];
const CONNECT_ERROR_CODE = /ECONNREFUSED|ENOTFOUND|EAI_AGAIN|E(HOST|NET)UNREACH|CONNECT_TIMEOUT|CERT|SIGNATURE/;
const QUEUE_FULL = /token_limit_exceeded|request_limit_exceeded/;
const NEWLINE = 0x0a;

export const isQueueFullError = (errorText: string): boolean => QUEUE_FULL.test(errorText);

type SdkOptions = Pick<ClientOptions, 'defaultQuery' | 'maxRetries' | 'timeout' | 'logLevel' | 'fetch'> & {
  baseURL: string;
  apiKey: string;
};

class HttpError extends Error {
  readonly response: HttpResponse;

  constructor(response: HttpResponse) {
    super(`HTTP ${response.status}`);
    this.response = response;
  }
}

/** An SDK wraps what `fetch` throws, and `fetch` wraps the socket's error. */
function getRootCause(error: Error): Error {
  return error.cause ? getRootCause(error.cause as Error) : error;
}

function getHttpResponse(error: unknown): HttpResponse | undefined {
  const cause = getRootCause(error as Error);
  return cause instanceof HttpError ? cause.response : undefined;
}

/** Resolves to undefined if `call` fails with one of `statuses`. */
export function ignoreStatus<T>(statuses: number[], call: Promise<T>): Promise<T | undefined> {
  return call.catch((error: unknown) => {
    if (statuses.includes(getHttpResponse(error)?.status ?? 0)) return undefined;
    throw error;
  });
}

/** The HTTP side of an SDK client: the Model's CA, proxy and headers, and nothing from the environment. */
export class BatchTransport {
  readonly #url: URL;
  readonly #dispatcher: Dispatcher;
  readonly #loadCredentials: () => Promise<Credentials>;
  /** Removes the Secrets of the latest call from a provider's error text. */
  redact: Credentials['redact'] = (text) => text;

  constructor({ baseURL, caBundle, proxyURL }: ModelSpec, loadCredentials: () => Promise<Credentials>) {
    this.#url = new URL(baseURL);
    this.#loadCredentials = loadCredentials;
    const tls = { allowH2: false, secureContext: caBundle ? createSecureContext({ ca: caBundle }) : undefined };
    this.#dispatcher = proxyURL
      ? new ProxyAgent({ uri: proxyURL, requestTls: tls, proxyTls: tls, allowH2: false })
      : new Agent({ connect: tls, allowH2: false });
  }

  /** The SDK must not retry, because a create call has no idempotency key. */
  getClientOptions(): SdkOptions {
    const { origin, pathname, searchParams } = this.#url;
    return {
      baseURL: origin + pathname.replace(/\/+$/, ''),
      defaultQuery: Object.fromEntries(searchParams),
      apiKey: 'unused',
      maxRetries: 0,
      timeout: CALL_TIMEOUT_MS,
      logLevel: 'off',
      fetch: this.#fetch,
    };
  }

  readonly #fetch = async (url: string | URL | Request, init?: RequestInit): Promise<Response> => {
    // The OpenAI SDK fetches a data URL to test for FormData support.
    if (url === 'data:,') return new Response();
    const headers = new Headers([...new Headers(init?.headers)].filter(([name]) => ALLOWED_HEADERS.includes(name)));
    const credentials = await this.#loadCredentials();
    this.redact = (text) => credentials.redact(text);
    for (const [name, value] of Object.entries(credentials.headers)) headers.set(name, value);
    // A redirect would carry the key to another origin.
    const options = { ...init, headers, redirect: 'manual', dispatcher: this.#dispatcher };
    const response = await fetch(url, options as RequestInit);
    if (response.ok) return response;
    const body = credentials.redact(await response.text());
    throw new HttpError({ status: response.status, headers: Object.fromEntries(response.headers), body });
  };

  /** `billed` is set on the result if the provider may have carried out the call. */
  classifyError(error: unknown): RequestError {
    const cause = getRootCause(error as Error);
    if (cause instanceof RequestError) return cause;
    if (!(cause instanceof HttpError)) {
      const isConnected = !CONNECT_ERROR_CODE.test(String((cause as NodeJS.ErrnoException).code));
      return classifyNetworkError(cause, this.#url.origin, isConnected);
    }
    const { status, body } = cause.response;
    const { action, reason, message, detail, retryAfterMs, modelCause } = classifyHttpError(cause.response);
    if (status < 400 || [404, 405, 501].includes(status)) {
      const advice = 'Check spec.baseURL and spec.protocol, or remove serviceTier from the job.';
      const text = `HTTP ${status}: the endpoint has no batch API. ${advice}`;
      return new RequestError('stall', 'BatchUnsupported', text, { detail });
    }
    if (status === 413 || action === 'wait' || isQueueFullError(body))
      return new RequestError('wait', 'RateLimited', message, { detail, retryAfterMs });
    if (action === 'retry') return new RequestError(action, reason, message, { detail, billed: 'unknown' });
    const stall = action === 'stall' ? { reason, message } : modelCause;
    const text = stall?.message ?? `HTTP ${status}: the endpoint rejected a call to its batch API.`;
    return new RequestError('stall', stall?.reason ?? 'BatchRejected', text, { detail });
  }

  close(): void {
    void this.#dispatcher.destroy();
  }
}

/** Parses a JSON Lines body. It skips a damaged line, whose request then counts as missing. */
export async function* readJsonLines<T>(response: Response): AsyncGenerator<T> {
  let pieces: Uint8Array[] = [];
  const parseLine = (): T[] => {
    const text = Buffer.concat(pieces).toString();
    pieces = [];
    try {
      return [JSON.parse(text) as T].filter(Boolean);
    } catch {
      return [];
    }
  };
  for await (const chunk of (response.body ?? []) as AsyncIterable<Uint8Array>) {
    let start = 0;
    for (let end; (end = chunk.indexOf(NEWLINE, start)) >= 0; start = end + 1) {
      pieces.push(chunk.subarray(start, end));
      yield* parseLine();
    }
    pieces.push(chunk.subarray(start));
  }
  yield* parseLine();
}
