import TinyQueue from 'tinyqueue';
import { Random } from '../../common/random.ts';

// The sample is held in memory.
const MAX_SAMPLE_BYTES = 128 * 1024 * 1024;

interface Entry<T> {
  priority: number;
  index: number;
  bytes: number;
  item: T;
}

/**
 * A uniform sample of a stream, in random order. Each item gets a random priority, and the lowest are kept, so the result
 * is a prefix of a random permutation whatever the order of the stream.
 */
export class ReservoirSample<T> {
  readonly #random: Random;
  readonly #maxCount: number;
  readonly #entries = new TinyQueue<Entry<T>>([], (a, b) => b.priority - a.priority);
  #byteCount = 0;
  #itemCount = 0;
  /** The lowest priority that was evicted. Keeping a later item above it would favor small and late items. */
  #threshold = Infinity;

  constructor(seed: number, maxCount: number) {
    this.#random = new Random(seed);
    this.#maxCount = maxCount;
  }

  /** The index that the next item gets. */
  get itemCount(): number {
    return this.#itemCount;
  }

  /** An item that is not eligible still takes its index and priority, so that those of the others do not change. */
  add(item: T, bytes: number, isEligible: boolean = true): void {
    const entry = { priority: this.#random.next(), index: this.#itemCount++, bytes, item };
    if (!isEligible || entry.priority >= this.#threshold) return;
    this.#entries.push(entry);
    this.#byteCount += bytes;
    while (this.#entries.length > this.#maxCount || this.#byteCount > MAX_SAMPLE_BYTES) {
      const evicted = this.#entries.pop()!;
      this.#byteCount -= evicted.bytes;
      this.#threshold = evicted.priority;
    }
  }

  listEntries(): Pick<Entry<T>, 'index' | 'item'>[] {
    return this.#entries.data.toSorted((a, b) => a.priority - b.priority || a.index - b.index);
  }
}
