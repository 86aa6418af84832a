import { setTimeout as sleep } from 'node:timers/promises';

/** Batches requests into one `flush`. Flushes never overlap, and start at most once per `intervalMs`. */
export class GroupCommit {
  readonly #flush: () => Promise<void>;
  readonly #intervalMs: number;
  #currentFlush: Promise<void> = Promise.resolve();
  #nextFlush: Promise<void> | undefined;
  #lastStartTime = -Infinity;

  constructor(flush: () => Promise<void>, intervalMs: number) {
    this.#flush = flush;
    this.#intervalMs = intervalMs;
  }

  requestFlush(): Promise<void> {
    return (this.#nextFlush ??= this.#currentFlush.then(async () => {
      await sleep(Math.max(0, this.#lastStartTime + this.#intervalMs - performance.now()));
      this.#nextFlush = undefined;
      this.#lastStartTime = performance.now();
      await (this.#currentFlush = this.#flush());
    }));
  }
}
