import type { Readable } from 'node:stream';
import pLimit from 'p-limit';
import { type ErrorInfo, ValidationError } from '../api/errors.ts';

/** Both offsets are inclusive, as in HTTP. */
export interface ByteRange {
  start: number;
  end: number;
}

export interface QuotaStatus {
  /** Set if the last write or refresh found the namespace at or over its quota. */
  error?: ErrorInfo;
  refresh(): Promise<void>;
}

/**
 * One tenant's blobs, under "/"-separated keys. A write is atomic, and durable once it resolves. It is implemented over
 * a directory, an S3 bucket and the operator's HTTP API.
 */
export interface Store {
  /** Absent if the store has no quota. */
  readonly quota?: QuotaStatus;
  /** With `range`, only those bytes. The result is shorter, or empty, if the blob ends before the range does. */
  get(key: string, range?: ByteRange): Promise<Buffer | undefined>;
  put(key: string, data: Uint8Array | string): Promise<void>;
  /**
   * The path of a local file with the blob, downloaded to `scratchDirectory` if needed. Undefined if `key` is missing.
   */
  fetchFile(key: string, scratchDirectory: string): Promise<string | undefined>;
  /** Stores a local file, which the caller must not use afterwards. */
  putFile(key: string, path: string): Promise<void>;
  has(key: string): Promise<boolean>;
  /** Every key below `prefix`, which ends in "/", sorted. */
  list(prefix: string): Promise<string[]>;
  delete(key: string): Promise<void>;
  /** Moves a damaged blob to `keys.quarantined(key)`, so that `key` can be written again. */
  quarantine(key: string, scratchDirectory: string): Promise<void>;
  /** The path or name by which an error message refers to `key`. */
  locate(key: string): string;
}

/** A store with direct access to the bytes: a directory or a bucket. Both have the same layout. */
export interface Backend extends Store {
  /** A view of this store whose root is `keyPrefix`. */
  withPrefix(keyPrefix: string): Backend;
  open(key: string, range?: ByteRange): Promise<Readable | undefined>;
  /** Undefined if `key` is missing. */
  getSize(key: string): Promise<number | undefined>;
  /** The total bytes of the blobs below `keyPrefix`. It lists them all. */
  sumSizes(keyPrefix: string): Promise<number>;
  /** Like `putFile`, but the first write of `key` wins, even among concurrent writes. */
  addFile(key: string, path: string): Promise<void>;
  /** The sorted names of the direct children of `keyPrefix`. The name of a nested prefix ends in "/". */
  listChildren(keyPrefix: string): Promise<string[]>;
  /** Deletes a key, or every key below a prefix. */
  erase(keyOrPrefix: string): Promise<void>;
  /** Deletes the temporary files and incomplete uploads of processes that crashed. */
  eraseIncompleteWrites(): Promise<void>;
}

// No segment starts with a dot, which excludes ".." and the names of temporary files.
const KEY_PATTERN = /^(\w[\w.-]*\/)*(\w[\w.-]*)?$/;

export function checkKey(key: string): string {
  if (!KEY_PATTERN.test(key))
    throw new ValidationError('InvalidKey', 'Invalid store key: each segment must match \\w[\\w.-]*.');
  return key;
}

export const isKeyPrefix = (key: string): boolean => key === '' || key.endsWith('/');

const PARALLEL_MOVES = 8;

/**
 * Moves every blob, except that an existing key of `destination` is not overwritten. It is safe to repeat after an
 * interruption. In key order, references to a table arrive before the table, so it is never seen as unreferenced.
 */
export async function transferFiles(source: Backend, destination: Backend, scratchDirectory: string): Promise<number> {
  const sourceKeys = await source.list('');
  await pLimit(PARALLEL_MOVES).map(sourceKeys, async (key) => {
    await destination.addFile(key, (await source.fetchFile(key, scratchDirectory))!);
    await source.delete(key);
  });
  await source.erase('');
  return sourceKeys.length;
}
