import { mkdirSync, mkdtempSync } from 'node:fs';
import { rm } from 'node:fs/promises';
import { join, resolve } from 'node:path';
import { Database } from './database.ts';
import { Spool } from './spool.ts';

/** A database and a private scratch directory. Each is created on first use and removed by `close`. */
export class ScratchSpace {
  readonly #parentDirectory: string;
  readonly #spools = new Set<Spool>();
  #directory: string | undefined;
  #database: Promise<Database> | undefined;
  #pathCount = 0;

  constructor(parentDirectory: string) {
    this.#parentDirectory = resolve(parentDirectory);
  }

  getDirectory(): string {
    if (this.#directory) return this.#directory;
    mkdirSync(this.#parentDirectory, { recursive: true, mode: 0o700 });
    return (this.#directory = mkdtempSync(join(this.#parentDirectory, 'tables-')));
  }

  /** A unique path in the scratch directory. */
  createPath(): string {
    return join(this.getDirectory(), String(this.#pathCount++));
  }

  getDatabase(): Promise<Database> {
    // Memory use grows with the thread count, while `memory_limit` is fixed.
    return (this.#database ??= Database.open({ threads: '2', temp_directory: this.createPath() }));
  }

  createSpool(): Spool {
    const spool = new Spool(this.createPath());
    this.#spools.add(spool);
    return spool;
  }

  discardSpool(spool: Spool): void {
    this.#spools.delete(spool);
    spool.discard();
  }

  async close(): Promise<void> {
    (await this.#database)?.close();
    for (const spool of this.#spools) spool.discard();
    if (this.#directory) await rm(this.#directory, { recursive: true, force: true });
    this.#spools.clear();
    this.#database = this.#directory = undefined;
  }
}
