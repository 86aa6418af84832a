/** A seeded random number generator (mulberry32), so that a restarted run makes the same choices. */
export class Random {
  #state: number;

  constructor(seed: number) {
    this.#state = Math.imul(seed + 1, 0x9e3779b1);
  }

  /** In [0, 1). */
  next(): number {
    let mixed = (this.#state = (this.#state + 0x6d2b79f5) | 0);
    mixed = Math.imul(mixed ^ (mixed >>> 15), mixed | 1);
    mixed ^= mixed + Math.imul(mixed ^ (mixed >>> 7), mixed | 61);
    return ((mixed ^ (mixed >>> 14)) >>> 0) / 2 ** 32;
  }

  nextInteger(bound: number): number {
    return Math.floor(this.next() * bound);
  }

  pick<T>(items: T[]): T {
    return items[this.nextInteger(items.length)]!;
  }

  shuffle<T>(items: T[]): T[] {
    const remaining = [...items];
    return items.map(() => remaining.splice(this.nextInteger(remaining.length), 1)[0]!);
  }
}
