/** Caches the promise of each lookup for `ttlMs`. Rejected promises are evicted. */
export class TtlCache<T> {
  readonly #ttlMs: number;
  readonly #entries = new Map<string, { value: Promise<T>; expiresAt: number }>();

  constructor(ttlMs: number) {
    this.#ttlMs = ttlMs;
  }

  get(key: string, loadValue: () => Promise<T>): Promise<T> {
    // Entries expire in the order of insertion.
    for (const [oldestKey, { expiresAt }] of this.#entries) {
      if (expiresAt > performance.now()) break;
      this.#entries.delete(oldestKey);
    }
    const entry = this.#entries.get(key);
    if (entry) return entry.value;
    const value = loadValue();
    this.#entries.set(key, { value, expiresAt: performance.now() + this.#ttlMs });
    value.catch(() => this.#entries.delete(key));
    return value;
  }
}
