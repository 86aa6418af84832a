import { randomBytes } from 'node:crypto';
import pLimit from 'p-limit';
import type { CompiledTemplate } from '../../agents/compiled-template.ts';
import { getScope, type Subtask, type SubtaskOutput } from '../../agents/subtask.ts';
import { GroupCommit } from '../../common/group-commit.ts';
import { stripReasoning } from '../../llm/reasoning.ts';
import { keys } from '../../store/keys.ts';
import type { Store } from '../../store/store.ts';
import {
  computePackedKey,
  decodePackedText,
  encodePackedText,
  listLookupKeys,
  type PackedText,
  type PackingOptions,
} from '../packing/packed-entries.ts';
import type { RetryingWriter } from '../retrying-writer.ts';
import { computeStoredPartition, getCachePartition, KEY_LENGTH, KeyIndex } from './keys.ts';
import { ScratchFile } from './scratch-file.ts';
import { decodeEntry, encodeEntry, forEachLine, HEADER } from './segment.ts';
import { StoredSegments } from './stored-segments.ts';

const COMMIT_INTERVAL_MS = 20;
// A slow job commits one response at a time. Merging keeps the number of blobs proportional to bytes, not to commits.
const MERGE_AFTER_SEGMENTS = 64;
const SEGMENT_BYTES = 2 * 1024 * 1024;
const PARALLEL_INDEX_WRITES = 8;

export interface CacheOptions {
  store: Store;
  scratchDirectory: string;
  job: string;
  writer: RetryingWriter;
}

export interface CacheQuery extends PackingOptions {
  template: CompiledTemplate;
  /** The request key, from keys.ts. */
  key: string;
  subtask: Subtask;
  /** Whether an output maps to rows that a table can hold. One that does not is a failure, so it is not reused. */
  isUsable?: (text: string) => boolean;
}

export interface CachedOutput extends SubtaskOutput {
  model: string | undefined;
}

/** The committed responses that a run can reuse, in one log per partition. */
export class ResponseCache {
  readonly #options: CacheOptions;
  readonly #runId: string;
  readonly #logs = new Map<string, CachePartitionLog>();

  constructor(options: CacheOptions, runId: string) {
    this.#runId = runId;
    this.#options = options;
  }

  /** Opens the logs of `template` and its fallbacks. */
  async open(template: CompiledTemplate): Promise<void> {
    for (const entry of template.chain) await this.#openLog(entry);
  }

  async #openLog(template: CompiledTemplate): Promise<void> {
    const partition = getCachePartition(template);
    if (this.#logs.has(partition)) return;
    const log = new CachePartitionLog(this.#options, computeStoredPartition(template, this.#options.job, this.#runId));
    this.#logs.set(partition, log);
    const { store, writer } = this.#options;
    await Promise.all([log.load(), store.quota?.refresh()]);
    writer.pauseIfOverQuota(store);
  }

  #getLog(template: CompiledTemplate): CachePartitionLog {
    return this.#logs.get(getCachePartition(template))!;
  }

  countEntries(template: CompiledTemplate): number {
    return template.chain.reduce((sum, entry) => sum + this.#getLog(entry).size, 0);
  }

  /** Must precede `find`. Undefined if the entries for `key` are loaded. Otherwise, await it and call it again. */
  loadEntries(query: CacheQuery): Promise<void> | undefined {
    for (const key of listLookupKeys(query)) {
      for (const entry of query.template.chain) {
        const loading = this.#getLog(entry).storedSegments.loadEntries(key);
        if (loading) return loading;
      }
    }
    return undefined;
  }

  /** Backpressure: a promise to await while too many lookups wait for the store. */
  waitForCapacity(): Promise<unknown> | undefined {
    for (const log of this.#logs.values()) {
      const backlog = log.storedSegments.waitForCapacity();
      if (backlog) return backlog;
    }
    return undefined;
  }

  /**
   * The output of the first Model in the template's fallback chain that has one. Assertions are not part of the key, so
   * a cached output must pass the current ones.
   */
  find(query: CacheQuery): CachedOutput | undefined {
    const { template, subtask, isUsable } = query;
    let text: string | undefined;
    let packed: PackedText | undefined;
    const accept = (cachedText: string, isPackedKey: boolean): boolean => {
      packed = isPackedKey ? decodePackedText(cachedText, query) : undefined;
      text = isPackedKey ? packed?.text : decodeCachedText(cachedText, subtask);
      if (text === undefined || template.validator.checkAssertions(text, getScope(subtask))) return false;
      return isUsable?.(text) !== false;
    };
    const lookupKeys = listLookupKeys(query);
    for (const candidate of template.chain) {
      for (const key of lookupKeys) {
        const entry = this.#getLog(candidate).find(key, (cachedText) => accept(cachedText, key !== query.key));
        if (entry) return { text: text!, tokens: entry.tokens, model: candidate.model, ...packed };
      }
    }
    return undefined;
  }

  /** After a miss, the latest cached output, which fails the current assertions. */
  findRejectedOutput({ template, key, subtask, isPackedOnly }: CacheQuery): string | undefined {
    let latest: string | undefined;
    if (template.validator.assertions.length && !isPackedOnly)
      this.#getLog(template).find(key, (cachedText) => {
        latest = decodeCachedText(cachedText, subtask);
        return false;
      });
    return latest;
  }

  commit({ template, key, subtask }: CacheQuery, output: SubtaskOutput): Promise<void> {
    const { text, rowsPerRequest } = output;
    const log = this.#getLog(template);
    return rowsPerRequest
      ? log.commit(computePackedKey(key), { ...output, text: encodePackedText(output) })
      : log.commit(key, { ...output, text: encodeCachedText(text, subtask) });
  }

  async waitUntilFlushed(): Promise<void> {
    await Promise.all(this.#logs.values().map((log) => log.waitUntilFlushed()));
  }

  close(): void {
    for (const log of this.#logs.values()) log.close();
  }
}

/** One partition's committed responses: those that were in the store, and those that this process appends. */
export class CachePartitionLog {
  readonly storedSegments: StoredSegments;
  readonly #options: CacheOptions;
  readonly #partition: string;
  /** The scratch file offsets of this process's commits. */
  readonly #index = new KeyIndex();
  readonly #scratchFile: ScratchFile;
  readonly #pendingLines: Buffer[] = [];
  #smallSegments: { key: string; lines: Buffer }[] = [];
  readonly #limitIndexWrites = pLimit(PARALLEL_INDEX_WRITES);
  #indexWrites: Promise<unknown> = Promise.resolve();
  #lastCommit = Promise.resolve();
  readonly #commits = new GroupCommit(() => this.#flush(), COMMIT_INTERVAL_MS);

  constructor(options: CacheOptions, partition: string) {
    this.#options = options;
    this.#partition = partition;
    this.#scratchFile = new ScratchFile(options.scratchDirectory);
    this.storedSegments = new StoredSegments(options.store, options.writer, partition, this.#scratchFile);
  }

  get size(): number {
    return this.storedSegments.entryCount + this.#index.size;
  }

  load(): Promise<void> {
    return this.storedSegments.loadIndexes();
  }

  /** The first committed output for `key` that `accept` returns true for. A damaged entry is a cache miss. */
  find(key: string, accept: (text: string) => boolean): SubtaskOutput | undefined {
    if (this.#scratchFile.isClosed) return undefined;
    const offsets = this.storedSegments.getScratchOffsets(key);
    if (this.#index.size) offsets.push(...this.#index.get(key).sort((a, b) => a - b));
    for (const offset of offsets) {
      const line = this.#scratchFile.readLine(offset);
      const output = line.toString('latin1', 0, KEY_LENGTH) === key ? decodeEntry(line) : undefined;
      if (output && accept(output.text)) return output;
    }
    return undefined;
  }

  /** Resolves once the output would survive a crash. */
  commit(key: string, output: SubtaskOutput): Promise<void> {
    const line = encodeEntry(key, output);
    this.#pendingLines.push(line);
    this.#options.writer.addUncommitted(1, line.length);
    return (this.#lastCommit = this.#commits.requestFlush());
  }

  /** Also indexes the small segments, which are then no longer merged. */
  async waitUntilFlushed(): Promise<void> {
    await this.#lastCommit;
    for (const { key, lines } of this.#smallSegments.splice(0)) this.#startIndexWrite(key, lines);
    await this.#indexWrites;
  }

  #startIndexWrite(key: string, lines: Buffer): void {
    const write = this.#limitIndexWrites(() => this.storedSegments.writeIndex(key, lines));
    this.#indexWrites = this.#indexWrites.then(() => write);
  }

  /** Bounded segments bound the memory for writing and loading them, and a nearly full disk still accepts some. */
  async #flush(): Promise<void> {
    for (let remaining = this.#pendingLines.length; remaining > 0;) {
      let count = 0;
      for (let bytes = 0; count < remaining && bytes < SEGMENT_BYTES; count++)
        bytes += this.#pendingLines[count]!.length;
      const lines = Buffer.concat(this.#pendingLines.splice(0, count));
      await this.#writeSegment(lines);
      this.#options.writer.addUncommitted(-count, -lines.length);
      remaining -= count;
    }
  }

  async #writeSegment(newLines: Buffer): Promise<void> {
    const { store, job, writer } = this.#options;
    const smallBytes = this.#smallSegments.reduce((sum, { lines }) => sum + lines.length, newLines.length);
    const merged =
      this.#smallSegments.length >= MERGE_AFTER_SEGMENTS || smallBytes >= SEGMENT_BYTES
        ? this.#smallSegments.splice(0)
        : [];
    const segment = Buffer.concat([Buffer.from(HEADER), ...merged.map(({ lines }) => lines), newLines]);
    const lines = segment.subarray(HEADER.length);
    // Names sort by time, so the first commit of a request is also the first that a later run finds.
    const key = keys.cacheSegment(this.#partition, job, `${Date.now().toString(36)}-${randomBytes(6).toString('hex')}`);

    this.storedSegments.ignoreSegment(key);
    await writer.commit(() => store.put(key, segment));
    writer.pauseIfOverQuota(store);
    const start = this.#scratchFile.appendLines(newLines);
    forEachLine(newLines, (entryKey, offset) => this.#index.add(entryKey, start + offset));
    if (lines.length < SEGMENT_BYTES) this.#smallSegments.push({ key, lines });
    else this.#startIndexWrite(key, lines);
    // A merged segment that is not deleted only duplicates entries, so a failure is ignored.
    void Promise.allSettled(merged.map((replaced) => store.delete(replaced.key)));
  }

  close(): void {
    this.#scratchFile.close();
  }
}

/** Prefixes a cached text that is final although it looks like reasoning, such as a quotation of a tool's result. */
const VERBATIM_PREFIX = '\0verbatim\0';

/** The output in a cached text, or undefined if it has none. Release 0.1.0 cached most forms of inline reasoning. */
function decodeCachedText(text: string, { kind, messages }: Subtask): string | undefined {
  if (text.startsWith(VERBATIM_PREFIX)) return text.slice(VERBATIM_PREFIX.length);
  const output = kind === 'toolCall' ? text : stripReasoning(text, messages);
  return output || !text ? output : undefined;
}

function encodeCachedText(text: string, subtask: Subtask): string {
  return decodeCachedText(text, subtask) === text ? text : VERBATIM_PREFIX + text;
}
