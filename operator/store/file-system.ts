import { randomUUID } from 'node:crypto';
import { createWriteStream, existsSync, renameSync, rmSync } from 'node:fs';
import { access, copyFile, mkdir, open, readdir, readFile, rename, rm, stat, writeFile } from 'node:fs/promises';
import { dirname, join, posix, relative, resolve } from 'node:path';
import type { Readable } from 'node:stream';
import { buffer } from 'node:stream/consumers';
import { pipeline } from 'node:stream/promises';
import pLimit from 'p-limit';
import { keys } from './keys.ts';
import { type Backend, type ByteRange, checkKey } from './store.ts';

const PARALLEL_STATS = 4;

export async function downloadToFile(body: Readable, key: string, scratchDirectory: string): Promise<string> {
  await mkdir(scratchDirectory, { recursive: true });
  const path = join(scratchDirectory, `${randomUUID()}-${posix.basename(key)}`);
  await pipeline(body, createWriteStream(path));
  return path;
}

// Excludes other hidden names, such as ".gitignore" and scratch directories.
const TEMP_FILE_NAME = /^\.[0-9a-f-]{36}$/;
const activeTempFiles = new Set<string>();

export async function ignoreMissingFile<T>(operation: Promise<T>): Promise<T | undefined> {
  try {
    return await operation;
  } catch (error) {
    if ((error as NodeJS.ErrnoException).code === 'ENOENT') return undefined;
    throw error;
  }
}

export async function syncToDisk(path: string): Promise<void> {
  const file = await open(path, 'r');
  await file.sync().finally(() => file.close());
}

export class FileSystemStore implements Backend {
  readonly #root: string;

  constructor(root: string) {
    this.#root = resolve(root);
  }

  #getPath(key: string): string {
    return join(this.#root, checkKey(key));
  }

  withPrefix(keyPrefix: string): Backend {
    return new FileSystemStore(this.#getPath(keyPrefix));
  }

  #writeAtomically(key: string, writeContent: (tempPath: string) => Promise<void>): Promise<void> {
    return this.#createDurably(key, async (path) => {
      const tempPath = join(dirname(path), `.${randomUUID()}`);
      activeTempFiles.add(tempPath);
      try {
        await writeContent(tempPath);
        await rename(tempPath, path);
      } catch (error) {
        await rm(tempPath, { force: true });
        throw error;
      } finally {
        activeTempFiles.delete(tempPath);
      }
    });
  }

  async #createDurably(key: string, create: (path: string) => Promise<void>): Promise<void> {
    const path = this.#getPath(key);
    const directory = dirname(path);
    const firstCreated = await mkdir(directory, { recursive: true, mode: 0o700 });
    await create(path);
    // A directory entry is durable only after its directory is synced, so sync each one up to `existingAncestor`.
    const existingAncestor = firstCreated ? dirname(firstCreated) : directory;
    for (let parent = directory; parent.length >= existingAncestor.length; parent = dirname(parent)) {
      await syncToDisk(parent);
      if (parent === existingAncestor) break;
    }
  }

  async get(key: string, range?: ByteRange): Promise<Buffer | undefined> {
    if (!range) return ignoreMissingFile(readFile(this.#getPath(key)));
    const body = await this.open(key, range);
    return body && buffer(body);
  }

  async getSize(key: string): Promise<number | undefined> {
    return (await ignoreMissingFile(stat(this.#getPath(key))))?.size;
  }

  async sumSizes(keyPrefix: string): Promise<number> {
    const paths = (await this.list(keyPrefix)).map((key) => join(this.#root, key));
    const files = await pLimit(PARALLEL_STATS).map(paths, async (path) => (await ignoreMissingFile(stat(path)))?.size);
    return files.reduce((sum: number, bytes = 0) => sum + bytes, 0);
  }

  put(key: string, data: Uint8Array | string): Promise<void> {
    return this.#writeAtomically(key, (tempPath) => writeFile(tempPath, data, { flush: true }));
  }

  async fetchFile(key: string): Promise<string | undefined> {
    return (await this.has(key)) ? this.#getPath(key) : undefined;
  }

  async open(key: string, range?: ByteRange): Promise<Readable | undefined> {
    return (await ignoreMissingFile(open(this.#getPath(key))))?.createReadStream(range);
  }

  putFile(key: string, path: string): Promise<void> {
    // `path` stays until the blob is stored, so a write that fails can be retried.
    return this.#createDurably(key, async (target) => {
      await syncToDisk(path);
      await rename(path, target).catch(async (error: NodeJS.ErrnoException) => {
        if (error.code !== 'EXDEV') throw error;
        await this.#writeAtomically(key, (tempPath) => copyFile(path, tempPath).then(() => syncToDisk(tempPath)));
        await rm(path);
      });
    });
  }

  /** `path` must be on the same volume. It is renamed, so a crash during `transferFiles` loses nothing. */
  addFile(key: string, path: string): Promise<void> {
    return this.#createDurably(key, async (target) => {
      await syncToDisk(path);
      // Synchronous, so that the check and the rename are atomic within this process. A hard link would be atomic
      // across processes, but not every volume supports one.
      if (existsSync(target)) rmSync(path);
      else renameSync(path, target);
    });
  }

  async has(key: string): Promise<boolean> {
    return (await ignoreMissingFile(access(this.#getPath(key)).then(() => true))) ?? false;
  }

  async list(prefix: string): Promise<string[]> {
    const entries = await ignoreMissingFile(readdir(this.#getPath(prefix), { recursive: true, withFileTypes: true }));
    return (entries ?? [])
      .filter((entry) => entry.isFile() && !entry.name.startsWith('.'))
      .map((entry) => relative(this.#root, join(entry.parentPath, entry.name)))
      .sort();
  }

  async listChildren(keyPrefix: string): Promise<string[]> {
    const entries = await ignoreMissingFile(readdir(this.#getPath(keyPrefix), { withFileTypes: true }));
    return (entries ?? [])
      .filter(({ name }) => !name.startsWith('.'))
      .map((entry) => entry.name + (entry.isDirectory() ? '/' : ''))
      .sort();
  }

  erase(keyOrPrefix: string): Promise<void> {
    return rm(this.#getPath(keyOrPrefix), { recursive: true, force: true });
  }

  async eraseIncompleteWrites(): Promise<void> {
    const entries = await ignoreMissingFile(readdir(this.#root, { recursive: true, withFileTypes: true }));
    for (const { parentPath, name } of entries ?? []) {
      if (TEMP_FILE_NAME.test(name) && !activeTempFiles.has(join(parentPath, name)))
        await rm(join(parentPath, name), { force: true });
    }
  }

  async quarantine(key: string): Promise<void> {
    await ignoreMissingFile(this.addFile(keys.quarantined(key), this.#getPath(key)));
  }

  locate(key: string): string {
    return this.#getPath(key);
  }

  delete(key: string): Promise<void> {
    return rm(this.#getPath(key), { force: true });
  }
}
