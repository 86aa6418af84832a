import { setImmediate } from 'node:timers/promises';
import { Queue } from '../../common/queue.ts';
import type { PipelineRow, RowConsumer } from './node.ts';

/** Undefined if there is capacity now. Otherwise a promise after which to check again. */
export type Backlog = Promise<unknown> | undefined;

export function findBacklog(consumers: RowConsumer[]): Backlog {
  for (const consumer of consumers) {
    const backlog = consumer.getBacklog();
    if (backlog) return backlog;
  }
  return undefined;
}

/** Resolves when `getBacklog` returns undefined. One backlog can resume many waiters, so each checks again. */
export async function waitForCapacity(getBacklog: () => Backlog): Promise<void> {
  for (let backlog = getBacklog(); backlog; backlog = getBacklog()) {
    await backlog;
    // A backlog may be a settled promise, and a loop of microtasks would starve the I/O that clears it.
    await setImmediate();
  }
}

/**
 * Delivers a step's rows to its consumers with backpressure. It cannot deadlock, even if the steps share a Model: it
 * waits only for later steps and for submitted subtasks, and a submitted subtask never waits for a buffer.
 */
export class OutputBuffer {
  readonly #consumers: RowConsumer[];
  readonly #abort: (error: unknown) => void;
  readonly #batches = new Queue<() => PipelineRow[]>();
  /** Set while rows are buffered. Resolves when all of them are delivered. */
  drained: Promise<void> | undefined;

  constructor(consumers: RowConsumer[], abort: (error: unknown) => void) {
    this.#consumers = consumers;
    this.#abort = abort;
  }

  /** If `rows` must be buffered, only `recreateRows` is retained, which can hold them in a more compact form. */
  deliver(rows: PipelineRow[], recreateRows: () => PipelineRow[] = () => rows): void {
    if (!this.#consumers.length) return;
    const index = this.drained ? 0 : this.#pushUntilBacklog(rows, 0);
    if (index < rows.length) this.#enqueue(recreateRows, index);
  }

  #enqueue(recreateRows: () => PipelineRow[], start: number): void {
    this.#batches.push(() => recreateRows().slice(start));
    this.drained ??= this.#drain().catch(this.#abort);
  }

  /** Returns the index of the first row that was not pushed. */
  #pushUntilBacklog(rows: PipelineRow[], start: number): number {
    let index = start;
    for (; index < rows.length && !findBacklog(this.#consumers); index++) {
      for (const consumer of this.#consumers) consumer.push(rows[index]!);
    }
    return index;
  }

  async #drain(): Promise<void> {
    // Lets `drained` be assigned before this method can clear it.
    await setImmediate();
    while (this.#batches.size) {
      const rows = this.#batches.shift()!();
      for (let index = 0; (index = this.#pushUntilBacklog(rows, index)) < rows.length;) {
        await waitForCapacity(() => findBacklog(this.#consumers));
      }
    }
    this.drained = undefined;
  }
}
