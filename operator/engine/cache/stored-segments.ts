import { isSegmentIndexKey, keys } from '../../store/keys.ts';
import type { Store } from '../../store/store.ts';
import type { RetryingWriter } from '../retrying-writer.ts';
import { KeyIndex } from './keys.ts';
import type { ScratchFile } from './scratch-file.ts';
import {
  decodeEntry,
  decodeIndex,
  encodeIndex,
  extractLines,
  forEachLine,
  HEADER,
  INDEX_RECORD_BYTES,
  NEWLINE,
} from './segment.ts';

const PARALLEL_READS = 8;
// A smaller segment costs about as much to read as its index does.
const MIN_INDEXED_BYTES = 8 * 1024;
// Reading entries one by one saves bytes and costs requests. Beyond these limits, whole segments are read.
const MAX_ENTRY_READS_PER_SEGMENT = 16;
const MIN_ENTRY_READS = 256;
const ENTRY_READ_SHARE = 0.005;
const MAX_PENDING_READS = 16;
/** An entry's position is its segment's ordinal times this, plus its offset. Positions sort in commit order. */
const SEGMENT_STRIDE = 2 ** 32;

interface Segment {
  key: string;
  /** The offset of each line, then the total length. Only a segment that was opened by its index has them. */
  lineOffsets?: Uint32Array;
  /** The scratch file offset of all its lines, once they are loaded. Null if the index no longer matches the store. */
  scratchOffset?: number | null;
  read?: Promise<void>;
  /** By line offset: the scratch file offset of an entry that was read alone, or its pending read. */
  entries?: Map<number, number | Promise<void>>;
}

type SegmentContent = { records: Buffer } | { lines: Buffer };

/** The segments that other processes wrote to a partition. It reads their indexes at once, and entries on demand. */
export class StoredSegments {
  readonly #store: Store;
  readonly #writer: RetryingWriter;
  readonly #partition: string;
  readonly #scratchFile: ScratchFile;
  readonly #positions = new KeyIndex();
  readonly #segments: Segment[] = [];
  readonly #knownKeys = new Set<string>();
  readonly #pendingReads = new Set<Promise<unknown>>();
  #lastListing: Promise<unknown> = Promise.resolve();
  #entryReadCount = 0;
  #hasIndexedSegment = false;

  constructor(store: Store, writer: RetryingWriter, partition: string, scratchFile: ScratchFile) {
    this.#store = store;
    this.#writer = writer;
    this.#partition = partition;
    this.#scratchFile = scratchFile;
  }

  get entryCount(): number {
    return this.#positions.size;
  }

  /** Excludes a segment of this process from later listings. */
  ignoreSegment(key: string): void {
    this.#knownKeys.add(key);
  }

  /** Opens the segments of all the tenant's jobs. A missing one was merged into a new one, so the listing is repeated. */
  async loadIndexes(): Promise<void> {
    for (let hasMissingSegment = true; hasMissingSegment;) {
      hasMissingSegment = false;
      const listedKeys = new Set(await this.#store.list(keys.cachePartition(this.#partition)));
      const newKeys = [...listedKeys].filter((key) => !isSegmentIndexKey(key) && !this.#knownKeys.has(key));
      for (let i = 0; i < newKeys.length; i += PARALLEL_READS) {
        const batch = newKeys.slice(i, i + PARALLEL_READS);
        const contents = await Promise.all(
          batch.map((key) => this.#readIndexOrLines(key, listedKeys.has(keys.segmentIndex(key)))),
        );
        for (const [index, key] of batch.entries()) {
          if (contents[index]) this.#addSegment(key, contents[index]);
          else hasMissingSegment = true;
          this.#knownKeys.add(key);
        }
      }
    }
  }

  /** Builds the index if it is missing or damaged, so that the next reader has it. */
  async #readIndexOrLines(key: string, hasIndex: boolean): Promise<SegmentContent | undefined> {
    const index = hasIndex ? await this.#store.get(keys.segmentIndex(key)) : undefined;
    const records = index && decodeIndex(index);
    if (records) return { records };
    const segment = await this.#store.get(key);
    if (!segment) return undefined;
    const lines = extractLines(segment, () => this.#store.locate(key));
    // The index of a truncated segment would hide its other entries after a restore from a backup.
    if (segment.at(-1) === NEWLINE) await this.writeIndex(key, lines);
    return { lines };
  }

  /** Never rejects, because a segment without an index is only slower to open. */
  async writeIndex(key: string, lines: Buffer): Promise<void> {
    const index = lines.length >= MIN_INDEXED_BYTES && encodeIndex(lines);
    if (index) await this.#store.put(keys.segmentIndex(key), index).catch(() => undefined);
  }

  #addSegment(key: string, content: SegmentContent): void {
    const base = this.#segments.length * SEGMENT_STRIDE;
    if ('lines' in content) {
      forEachLine(content.lines, (entryKey, offset) => this.#positions.add(entryKey, base + offset));
      this.#segments.push({ key, scratchOffset: this.#scratchFile.appendLines(content.lines) });
      return;
    }
    const { records } = content;
    const lineOffsets = new Uint32Array(records.length / INDEX_RECORD_BYTES + 1);
    for (let line = 0; line < lineOffsets.length - 1; line++) {
      this.#positions.addBytes(records, line * INDEX_RECORD_BYTES, base + lineOffsets[line]!);
      lineOffsets[line + 1] = lineOffsets[line]! + records.readUInt32BE(line * INDEX_RECORD_BYTES + 8);
    }
    this.#segments.push({ key, lineOffsets });
    this.#hasIndexedSegment = true;
  }

  /** Null if the entry no longer exists, and undefined if it is not loaded. */
  #getScratchOffset(position: number): number | null | undefined {
    const { scratchOffset, entries } = this.#segments[Math.floor(position / SEGMENT_STRIDE)]!;
    const offset = position % SEGMENT_STRIDE;
    if (typeof scratchOffset === 'number') return scratchOffset + offset;
    const entry = entries?.get(offset);
    return typeof entry === 'number' ? entry : scratchOffset;
  }

  /** The scratch file offsets of the entries for `key`, in commit order. `loadEntries` must have returned undefined. */
  getScratchOffsets(key: string): number[] {
    const offsets: number[] = [];
    if (!this.#positions.size) return offsets;
    for (const position of this.#positions.get(key).sort((a, b) => a - b)) {
      const offset = this.#getScratchOffset(position);
      if (offset === undefined) throw new Error('A cached response was looked up before loadEntries had read it.');
      if (offset !== null) offsets.push(offset);
    }
    return offsets;
  }

  /** Undefined if every entry for `key` is loaded. Otherwise, await it and call it again. */
  loadEntries(key: string): Promise<void> | undefined {
    if (!this.#hasIndexedSegment || this.#scratchFile.isClosed) return undefined;
    const position = this.#positions.get(key).find((candidate) => this.#getScratchOffset(candidate) === undefined);
    if (position === undefined) return undefined;
    const read = this.#startRead(Math.floor(position / SEGMENT_STRIDE), position % SEGMENT_STRIDE);
    const pendingRead: Promise<unknown> = Promise.allSettled([read]).then(() => this.#pendingReads.delete(pendingRead));
    this.#pendingReads.add(pendingRead);
    return read;
  }

  waitForCapacity(): Promise<unknown> | undefined {
    return this.#pendingReads.size >= MAX_PENDING_READS ? this.#pendingReads.values().next().value : undefined;
  }

  #startRead(ordinal: number, offset: number): Promise<void> {
    const segment = this.#segments[ordinal]!;
    const entries = (segment.entries ??= new Map());
    const entryRead = entries.get(offset) as Promise<void> | undefined;
    if (entryRead) return entryRead;
    // A run mostly looks up responses in their commit order, so it reads as far ahead as it has read in sequence.
    let sequenceLength = 0;
    while (sequenceLength < PARALLEL_READS && this.#segments[ordinal - sequenceLength - 1]?.read) sequenceLength++;
    const hasEntryReadsLeft =
      entries.size < MAX_ENTRY_READS_PER_SEGMENT &&
      this.#entryReadCount < MIN_ENTRY_READS + this.entryCount * ENTRY_READ_SHARE;
    if (!segment.read && !sequenceLength && hasEntryReadsLeft) {
      this.#entryReadCount++;
      return entries.getOrInsert(offset, this.#readEntry(segment, offset)) as Promise<void>;
    }
    for (const next of this.#segments.slice(ordinal + 1, ordinal + sequenceLength))
      if (next.lineOffsets) this.#loadSegment(next).catch(() => undefined);
    return this.#loadSegment(segment);
  }

  async #readEntry(segment: Segment, offset: number): Promise<void> {
    const lineOffsets = segment.lineOffsets!;
    const nextOffset = lineOffsets[lineOffsets.indexOf(offset) + 1]!;
    const range = { start: HEADER.length + offset, end: HEADER.length + nextOffset - 1 };
    const line = await this.#writer.retryRead(() => this.#store.get(segment.key, range));
    if (line?.at(-1) === NEWLINE && decodeEntry(line.subarray(0, -1)))
      segment.entries!.set(offset, this.#scratchFile.appendLines(line));
    else await this.#loadSegment(segment);
  }

  #loadSegment(segment: Segment): Promise<void> {
    return (segment.read ??= this.#readSegment(segment));
  }

  async #readSegment(segment: Segment): Promise<void> {
    const { key, lineOffsets } = segment;
    const data = await this.#writer.retryRead(() => this.#store.get(key));
    const lines = data && extractLines(data, () => this.#store.locate(key));
    if (lines && lines.length === lineOffsets!.at(-1)) {
      segment.scratchOffset = this.#scratchFile.appendLines(lines);
      return;
    }
    // Damage has moved its lines, or its writer has merged it into a segment that is not yet known.
    if (lines) this.#addSegment(key, { lines });
    else await (this.#lastListing = this.#lastListing.then(() => this.#writer.retryRead(() => this.loadIndexes())));
    segment.scratchOffset = null;
  }
}
