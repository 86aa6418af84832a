import { computeBackoffMs } from '../common/backoff.ts';

/** Resolves to the delay in milliseconds before the key is requeued, or undefined for no requeue. */
type Handler = (key: string) => Promise<number | undefined>;

const RETRY_BACKOFF = { initialMs: 50, maxMs: 30_000 };
// Longer delays overflow setTimeout. An early requeue costs only one extra reconcile.
const MAX_DELAY_MS = 3_600_000;

/**
 * Runs a handler per key, never concurrently for one key. Duplicate keys are merged, and a failure retries with
 * backoff.
 */
export class WorkQueue {
  readonly #handler: Handler;
  readonly #concurrency: number;
  readonly #waiting = new Set<string>();
  readonly #running = new Set<string>();
  readonly #failureCounts = new Map<string, number>();
  readonly #timers = new Map<string, NodeJS.Timeout>();

  constructor(handler: Handler, concurrency: number) {
    this.#handler = handler;
    this.#concurrency = concurrency;
  }

  get depth(): number {
    return this.#waiting.size;
  }

  add(key: string): void {
    this.#waiting.add(key);
    queueMicrotask(() => this.#dispatchKeys());
  }

  #dispatchKeys(): void {
    for (const key of this.#waiting) {
      if (this.#running.size >= this.#concurrency) return;
      if (!this.#running.has(key)) void this.#processKey(key);
    }
  }

  async #processKey(key: string): Promise<void> {
    this.#waiting.delete(key);
    this.#running.add(key);
    clearTimeout(this.#timers.get(key));
    this.#timers.delete(key);
    let delayMs: number | undefined;
    try {
      delayMs = await this.#handler(key);
      this.#failureCounts.delete(key);
    } catch {
      const failureCount = this.#failureCounts.get(key) ?? 0;
      this.#failureCounts.set(key, failureCount + 1);
      delayMs = computeBackoffMs(RETRY_BACKOFF, failureCount);
    }
    if (delayMs !== undefined) {
      this.#timers.set(key, setTimeout(() => this.add(key), Math.min(Math.max(delayMs, 1), MAX_DELAY_MS)).unref());
    }
    this.#running.delete(key);
    this.#dispatchKeys();
  }
}
