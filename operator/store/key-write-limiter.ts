import { setTimeout as sleep } from 'node:timers/promises';

// Cloudflare R2 allows one write a second per key, and returns HTTP 429 for the others.
const MIN_WRITE_INTERVAL_MS = 1050;
const MAX_ATTEMPTS = 4;

const isRateLimitError = (error: unknown): boolean =>
  (error as { $metadata?: { httpStatusCode?: number } } | undefined)?.$metadata?.httpStatusCode === 429;

/** Runs the writes of each key in order. After a bucket's first HTTP 429, it also spaces them a second apart. */
export class KeyWriteLimiter {
  /** By key, a promise that resolves when its next write may start. */
  readonly #queues = new Map<string, Promise<unknown>>();
  #isRateLimited = false;

  /** `write` is called again after HTTP 429. */
  runWrite<T>(key: string, write: () => Promise<T>): Promise<T> {
    const result = (this.#queues.get(key) ?? Promise.resolve()).then(() => this.#retryWrite(write));
    const queue = Promise.allSettled([result]).then(async () => {
      if (this.#isRateLimited) await sleep(MIN_WRITE_INTERVAL_MS);
      if (this.#queues.get(key) === queue) this.#queues.delete(key);
    });
    this.#queues.set(key, queue);
    return result;
  }

  async #retryWrite<T>(write: () => Promise<T>): Promise<T> {
    for (let attempt = 1; ; attempt++) {
      try {
        return await write();
      } catch (error) {
        if (!isRateLimitError(error) || attempt === MAX_ATTEMPTS) throw error;
        this.#isRateLimited = true;
        await sleep(MIN_WRITE_INTERVAL_MS);
      }
    }
  }
}
