import type { ByteRange, Store } from './store.ts';

/** Reads from both stores, and writes only to `upper`. */
export class OverlayStore implements Store {
  readonly #upper: Store;
  readonly #lower: Store;
  /** Keys of the lower store that `fetchFile` and `has` ignore. */
  readonly #quarantined = new Set<string>();

  constructor(upper: Store, lower: Store) {
    this.#upper = upper;
    this.#lower = lower;
  }

  async get(key: string, range?: ByteRange): Promise<Buffer | undefined> {
    return (await this.#upper.get(key, range)) ?? this.#lower.get(key, range);
  }

  async fetchFile(key: string, scratchDirectory: string): Promise<string | undefined> {
    const path = await this.#upper.fetchFile(key, scratchDirectory);
    return path ?? (this.#quarantined.has(key) ? undefined : this.#lower.fetchFile(key, scratchDirectory));
  }

  async has(key: string): Promise<boolean> {
    return (await this.#upper.has(key)) || (!this.#quarantined.has(key) && this.#lower.has(key));
  }

  async list(prefix: string): Promise<string[]> {
    return [...new Set([...(await this.#upper.list(prefix)), ...(await this.#lower.list(prefix))])].sort();
  }

  async quarantine(key: string): Promise<void> {
    this.#quarantined.add(key);
  }

  locate: Store['locate'] = (key) => this.#lower.locate(key);
  put: Store['put'] = (key, data) => this.#upper.put(key, data);
  putFile: Store['putFile'] = (key, path) => this.#upper.putFile(key, path);
  delete: Store['delete'] = (key) => this.#upper.delete(key);
}
