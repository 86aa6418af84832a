import { createSecureContext } from 'node:tls';
import { buildConnector, Client, type Dispatcher, ProxyAgent } from 'undici';
import type { Reason } from '../api/reasons.ts';
import type { ModelSpec } from '../api/v1alpha1/model.ts';
import { classifyNetworkError, type HttpResponse, RequestError } from './errors.ts';

// Reading the open file limit takes milliseconds, so it is skipped below this count, which every system allows.
const MIN_SOCKET_LIMIT = 64;
// The remaining file descriptors are for the store, DuckDB and a served graph's clients, which would otherwise fail with EMFILE.
const SOCKET_FRACTION = 0.75;

let maxSocketCount: number | undefined;

function readMaxSocketCount(): number {
  Object.assign(process.report, { excludeNetwork: true });
  const { userLimits } = process.report.getReport() as { userLimits?: { open_files: { soft: number | 'unlimited' } } };
  return Math.floor((Number(userLimits?.open_files.soft) || Infinity) * SOCKET_FRACTION);
}

/** Keeps the sockets of all connection pools in this process within its limit of open files. */
class SocketBudget {
  readonly #idleClosers = new Set<() => boolean>();
  readonly #waiters = new Set<() => void>();
  #openCount = 0;

  get hasWaiters(): boolean {
    return this.#waiters.size > 0;
  }

  /** `closeIdleSocket` closes one of a pool's idle sockets and releases it, or returns false. The result unregisters it. */
  registerPool(closeIdleSocket: () => boolean): () => void {
    this.#idleClosers.add(closeIdleSocket);
    return () => this.#idleClosers.delete(closeIdleSocket);
  }

  /** Returns a promise only if the caller must wait before it opens a socket. */
  acquire(): Promise<void> | undefined {
    const isFull = this.#openCount >= MIN_SOCKET_LIMIT && this.#openCount >= (maxSocketCount ??= readMaxSocketCount());
    if (isFull && !this.#idleClosers.values().some((closeIdleSocket) => closeIdleSocket()))
      return new Promise((resolve) => this.#waiters.add(resolve));
    this.#openCount++;
    return undefined;
  }

  release(): void {
    const [waiter] = this.#waiters;
    if (waiter) {
      this.#waiters.delete(waiter);
      waiter();
    } else this.#openCount--;
  }
}

const IDLE_CLOSE_DELAY_MS = 1000;
const socketBudget = new SocketBudget();

export interface RequestTarget {
  path: string;
  headers: string[];
}

/**
 * A pool of connections to one origin. undici's own Pool scans all of its clients on each request, which is slow with
 * thousands in flight. A stack takes constant time and reuses the most recently used socket.
 */
export class ConnectionPool {
  readonly origin: string;
  readonly #idleClients: Dispatcher[] = [];
  readonly #busyClients = new Set<Dispatcher>();
  readonly #createClient: () => Dispatcher;
  readonly #unregister = socketBudget.registerPool(() => {
    const client = this.#idleClients.pop();
    if (client) this.#destroyClient(client);
    return Boolean(client);
  });
  #isClosed = false;

  constructor({ baseURL, caBundle, proxyURL }: Pick<ModelSpec, 'baseURL' | 'caBundle' | 'proxyURL'>) {
    const origin = (this.origin = new URL(baseURL).origin);
    const tls = { allowH2: false, secureContext: caBundle ? createSecureContext({ ca: caBundle }) : undefined };
    // Shared, so that TLS sessions are resumed across connections.
    const connect = buildConnector(tls);
    // undici's default timeouts would abort any response slower than 300 s.
    const noTimeouts = { headersTimeout: 0, bodyTimeout: 0 };
    this.#createClient = () =>
      proxyURL
        ? new ProxyAgent({ uri: proxyURL, requestTls: tls, proxyTls: tls, allowH2: false, ...noTimeouts })
        : new Client(origin, { connect, ...noTimeouts });
  }

  post(target: RequestTarget, body: string, options: PostOptions): Promise<HttpResponse> {
    if (options.signal?.aborted) return Promise.reject(createCanceledError());
    const idleClient = this.#idleClients.pop();
    const socketAvailable = idleClient ? undefined : socketBudget.acquire();
    if (!socketAvailable) return this.#dispatch(idleClient ?? this.#createClient(), target, body, options);
    return socketAvailable.then(() => {
      if (!options.signal?.aborted && !this.#isClosed)
        return this.#dispatch(this.#createClient(), target, body, options);
      socketBudget.release();
      throw createCanceledError();
    });
  }

  #dispatch(
    client: Dispatcher,
    { path, headers }: RequestTarget,
    body: string,
    options: PostOptions,
  ): Promise<HttpResponse> {
    this.#busyClients.add(client);
    const response = Promise.withResolvers<HttpResponse>();
    const request = { origin: this.origin, method: 'POST', path, headers, body };
    client.dispatch(request, new ResponseHandler(this, client, options, response));
    return response.promise;
  }

  #destroyClient(client: Dispatcher): void {
    void client.destroy();
    socketBudget.release();
  }

  release(client: Dispatcher, isReusable: boolean): void {
    this.#busyClients.delete(client);
    if (isReusable && !socketBudget.hasWaiters) this.#idleClients.push(client);
    else this.#destroyClient(client);
  }

  close(): void {
    this.#isClosed = true;
    for (const client of this.#busyClients) void client.destroy();
    // Idle sockets do not keep the process alive, and exiting closes them much faster than destroying each client.
    setTimeout(() => {
      this.#unregister();
      for (const client of this.#idleClients.splice(0)) this.#destroyClient(client);
    }, IDLE_CLOSE_DELAY_MS).unref();
  }
}

const MAX_RESPONSE_BYTES = 16 * 1024 * 1024;
// An event wraps each token in about 300 bytes, so a stream of 128,000 tokens exceeds MAX_RESPONSE_BYTES.
const STREAM_SIZE_RATIO = 4;
// setTimeout fires immediately for a longer delay.
const MAX_TIMER_MS = 2 ** 31 - 1;

interface PostOptions {
  timeoutMs: number;
  signal?: AbortSignal;
  /** Receives each chunk of an event stream. The response's `body` is then empty. */
  onEvents?: (chunk: Buffer) => void;
}

/**
 * Handles one request's response. Thousands are in flight, and each garbage collection copies them all, so this is one
 * object without closures.
 */
class ResponseHandler implements Dispatcher.DispatchHandler {
  readonly #pool: ConnectionPool;
  readonly #connection: Dispatcher;
  readonly #options: PostOptions;
  readonly #timer: NodeJS.Timeout;
  /** Unset after the request ends. */
  #waiter: { resolve(response: HttpResponse): void; reject(error: RequestError): void } | undefined;
  #isConnected = false;
  #response: (Omit<HttpResponse, 'body'> & { chunks: Buffer[]; byteCount: number }) | undefined;

  constructor(
    pool: ConnectionPool,
    connection: Dispatcher,
    options: PostOptions,
    waiter: PromiseWithResolvers<HttpResponse>,
  ) {
    this.#pool = pool;
    this.#connection = connection;
    this.#options = options;
    this.#waiter = waiter;
    this.#timer = setTimeout(this.#handleTimeout.bind(this), Math.min(options.timeoutMs, MAX_TIMER_MS));
    options.signal?.addEventListener('abort', this);
  }

  onRequestStart(): void {
    this.#isConnected = true;
  }

  onResponseStart(_controller: unknown, status: number, headers: HttpResponse['headers']): void {
    this.#response = { status, headers, chunks: [], byteCount: 0 };
  }

  onResponseData(_controller: unknown, chunk: Buffer): void {
    if (!this.#response) return;
    const { status, headers, chunks } = this.#response;
    const { onEvents } = this.#options;
    const isEventStream = onEvents && status === 200 && String(headers['content-type']).includes('event-stream');
    if ((this.#response.byteCount += chunk.length / (isEventStream ? STREAM_SIZE_RATIO : 1)) > MAX_RESPONSE_BYTES)
      this.#abortRetryable('AnswerTooLarge', `The reply is larger than ${MAX_RESPONSE_BYTES >> 20} MiB.`);
    else if (isEventStream) onEvents(chunk);
    else chunks.push(chunk);
  }

  onResponseEnd({ rawHeaders }: Dispatcher.DispatchController): void {
    // undici allocated this array during the previous request. In the old generation it retains its buffers until a full GC.
    if (Array.isArray(rawHeaders)) rawHeaders.length = 0;
    if (!this.#response) return;
    const { status, headers, chunks } = this.#response;
    const body = chunks.length === 1 ? chunks[0]! : Buffer.concat(chunks);
    // The promise would retain the headers likewise. A 200 needs only Retry-After, for an error embedded in its body.
    const retainedHeaders = status === 200 ? pickRetryAfterHeaders(headers) : headers;
    this.#waiter?.resolve({ status, headers: retainedHeaders, body: body.toString() });
    this.#finishRequest(true);
  }

  onResponseError(_controller: unknown, error: Error): void {
    this.#rejectRequest(classifyNetworkError(error, this.#pool.origin, this.#isConnected));
  }

  /** The listener for the signal's abort event. */
  handleEvent(): void {
    this.#rejectRequest(createCanceledError());
  }

  #handleTimeout(): void {
    const message = `No answer within ${this.#options.timeoutMs / 1000} s. Raise the template's timeout.`;
    if (this.#isConnected) this.#abortRetryable('Timeout', message);
    else this.onResponseError(undefined, new DOMException('', 'TimeoutError'));
  }

  #abortRetryable(reason: Reason, message: string): void {
    this.#rejectRequest(new RequestError('retry', reason, message, { billed: 'unknown' }));
  }

  #rejectRequest(error: RequestError): void {
    this.#waiter?.reject(error);
    this.#finishRequest(false);
  }

  #finishRequest(isReusable: boolean): void {
    if (!this.#waiter) return;
    this.#waiter = this.#response = undefined;
    clearTimeout(this.#timer);
    this.#options.signal?.removeEventListener('abort', this);
    this.#pool.release(this.#connection, isReusable);
  }
}

function pickRetryAfterHeaders(headers: HttpResponse['headers']): HttpResponse['headers'] {
  return { 'retry-after': headers['retry-after'], 'retry-after-ms': headers['retry-after-ms'] };
}

function createCanceledError(): RequestError {
  return new RequestError('fail', 'Cancelled', 'The call was cancelled.', { billed: 'unknown' });
}
