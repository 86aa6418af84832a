import { createReadStream } from 'node:fs';
import { rm } from 'node:fs/promises';
import type { Readable } from 'node:stream';
import { buffer, json, text } from 'node:stream/consumers';
import { setTimeout as sleep } from 'node:timers/promises';
import { ApwaError, type ErrorInfo } from '../api/errors.ts';
import { computeBackoffMs } from '../common/backoff.ts';
import { downloadToFile } from './file-system.ts';
import type { ByteRange, QuotaStatus, Store } from './store.ts';

type Body = Uint8Array | string | Readable;

interface OperatorResponse {
  status: number;
  body: Readable;
}

/** Sends one authenticated request to the operator, directly from a pod or through the API server. */
export type OperatorTransport = (method: string, path: string, body?: Body) => Promise<OperatorResponse>;

// Returned by a proxy, or by an operator that is starting.
const UNAVAILABLE_STATUSES = [502, 503, 504];

async function readErrorResponse({ status, body }: OperatorResponse): Promise<ApwaError> {
  const responseText = await text(body);
  const { reason, message } = (responseText.startsWith('{') ? JSON.parse(responseText) : {}) as Partial<ErrorInfo>;
  return new ApwaError(reason ?? 'StoreUnavailable', message ?? `The operator returned HTTP ${status}.`);
}

/** A client of the operator's API. Every request is idempotent, so it is retried for up to `retryTimeoutMs`. */
export class OperatorClient {
  readonly #transport: OperatorTransport;
  readonly #retryTimeoutMs: number;

  constructor(transport: OperatorTransport, retryTimeoutMs: number) {
    this.#transport = transport;
    this.#retryTimeoutMs = retryTimeoutMs;
  }

  /** Resolves to undefined on HTTP 404. */
  async request<T>(
    method: string,
    path: string,
    readBody: (body: Readable) => Promise<T>,
    body?: () => Body,
  ): Promise<T | undefined> {
    let deadline: number | undefined;
    for (let retryIndex = 0; ; retryIndex++) {
      let cause: string;
      try {
        const response = await this.#transport(method, `/v1/${path}`, body?.());
        if (response.status < 300) return await readBody(response.body);
        if (response.status !== 404 && !UNAVAILABLE_STATUSES.includes(response.status))
          throw await readErrorResponse(response);
        await buffer(response.body);
        if (response.status === 404) return undefined;
        cause = `status ${response.status}`;
      } catch (error) {
        if (error instanceof ApwaError) throw error;
        cause = (error as NodeJS.ErrnoException).code ?? (error as Error).name;
      }
      deadline ??= Date.now() + this.#retryTimeoutMs;
      if (Date.now() > deadline) {
        throw new ApwaError(
          'StoreUnavailable',
          `Cannot use the operator's API (${cause}). Check that its pod is ready.`,
        );
      }
      await sleep(computeBackoffMs({ initialMs: 50, maxMs: 1000, multiplier: 1.3 }, retryIndex));
    }
  }

  requestJson<T>(method: string, path: string, message?: unknown): Promise<T | undefined> {
    const body = message === undefined ? undefined : (): string => JSON.stringify(message);
    return this.request(method, path, json as (body: Readable) => Promise<T>, body);
  }
}

export class HttpStore implements Store {
  readonly #client: OperatorClient;
  readonly quota: QuotaStatus = {
    refresh: async () => {
      this.quota.error = (await this.#client.requestJson<Pick<QuotaStatus, 'error'>>('GET', 'quota'))?.error;
    },
  };

  constructor(client: OperatorClient) {
    this.#client = client;
  }

  get(key: string, range?: ByteRange): Promise<Buffer | undefined> {
    return this.#client.request('GET', `blobs/${key}${range ? `?start=${range.start}&end=${range.end}` : ''}`, buffer);
  }

  async put(key: string, data: Uint8Array | string): Promise<void> {
    await this.#write(key, () => data);
  }

  fetchFile(key: string, scratchDirectory: string): Promise<string | undefined> {
    return this.#client.request('GET', `blobs/${key}`, (body) => downloadToFile(body, key, scratchDirectory));
  }

  async putFile(key: string, path: string): Promise<void> {
    await this.#write(key, () => createReadStream(path));
    await rm(path);
  }

  async #write(key: string, body: () => Body): Promise<void> {
    // A 404 can come only from an intermediary, such as a proxy whose Service was deleted.
    const stored = await this.#client.request('PUT', `blobs/${key}`, buffer, body);
    if (!stored) throw new ApwaError('StoreUnavailable', "The operator's API was not found. Check the install.");
    this.quota.error = stored.length ? (JSON.parse(stored.toString()) as ErrorInfo) : undefined;
  }

  async has(key: string): Promise<boolean> {
    return (await this.#client.requestJson('GET', `exists/${key}`)) === true;
  }

  async list(prefix: string): Promise<string[]> {
    return (await this.#client.requestJson<string[]>('GET', `keys?prefix=${encodeURIComponent(prefix)}`)) ?? [];
  }

  async quarantine(key: string): Promise<void> {
    await this.#client.request('POST', `quarantine/${key}`, buffer);
  }

  locate(key: string): string {
    return `${key} in the namespace's store`;
  }

  async delete(key: string): Promise<void> {
    await this.#client.request('DELETE', `blobs/${key}`, buffer);
  }
}
