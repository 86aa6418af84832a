import { randomBytes } from 'node:crypto';
import { closeSync, openSync, readSync, writeSync } from 'node:fs';
import { join } from 'node:path';
import { isResourceExhausted } from '../retrying-writer.ts';
import { NEWLINE } from './segment.ts';

const BLOCK_BYTES = 16 * 1024;
const CACHED_BLOCKS = 512;

/** An append-only local file of lines, for synchronous lookups that keep no response in memory. */
export class ScratchFile {
  isClosed = false;
  readonly #descriptor: number;
  #writtenBytes = 0;
  readonly #blocks = new Map<number, Buffer>();
  /** Lines that the file had no space for. They follow its bytes. */
  readonly #overflow: Buffer[] = [];
  #overflowBytes = 0;

  constructor(directory: string) {
    this.#descriptor = openSync(join(directory, `responses-${randomBytes(8).toString('hex')}`), 'w+', 0o600);
  }

  /** Returns the offset of `lines`, which must end in a newline. */
  appendLines(lines: Buffer): number {
    const offset = this.#writtenBytes + this.#overflowBytes;
    // A commit or a read can resolve after `close`, when the descriptor's number may belong to another file.
    if (this.isClosed) return offset;
    this.#overflow.push(lines);
    this.#overflowBytes += lines.length;
    this.#writeOverflow();
    return offset;
  }

  /** On a full disk the lines stay in memory, so that later commits are not blocked. */
  #writeOverflow(): void {
    this.#blocks.delete(Math.floor(this.#writtenBytes / BLOCK_BYTES));
    try {
      for (let lines; (lines = this.#overflow[0]); this.#overflow.shift()) {
        for (let written = 0; written < lines.length;)
          written += writeSync(this.#descriptor, lines, written, lines.length - written, this.#writtenBytes + written);
        this.#writtenBytes += lines.length;
        this.#overflowBytes -= lines.length;
      }
    } catch (error) {
      if (!isResourceExhausted(error)) throw error;
    }
  }

  /** A new run looks up responses in about their commit order, so a few cached blocks serve most reads. */
  #readBlock(blockIndex: number): Buffer {
    const cached = this.#blocks.get(blockIndex);
    if (cached) return cached;
    const block = Buffer.allocUnsafe(Math.min(BLOCK_BYTES, this.#writtenBytes - blockIndex * BLOCK_BYTES));
    readSync(this.#descriptor, block, 0, block.length, blockIndex * BLOCK_BYTES);
    if (this.#blocks.size >= CACHED_BLOCKS) this.#blocks.delete(this.#blocks.keys().next().value!);
    this.#blocks.set(blockIndex, block);
    return block;
  }

  /** The line at `offset`, without its newline. */
  readLine(offset: number): Buffer {
    let overflowOffset = offset - this.#writtenBytes;
    for (const lines of overflowOffset >= 0 ? this.#overflow : []) {
      if (overflowOffset < lines.length) return lines.subarray(overflowOffset, lines.indexOf(NEWLINE, overflowOffset));
      overflowOffset -= lines.length;
    }
    const pieces: Buffer[] = [];
    for (let blockIndex = Math.floor(offset / BLOCK_BYTES), start = offset % BLOCK_BYTES; ; blockIndex++, start = 0) {
      const block = this.#readBlock(blockIndex);
      const end = block.indexOf(NEWLINE, start);
      if (end >= 0 && !pieces.length) return block.subarray(start, end);
      pieces.push(block.subarray(start, end < 0 ? undefined : end));
      if (end >= 0) return Buffer.concat(pieces);
    }
  }

  close(): void {
    if (!this.isClosed) closeSync(this.#descriptor);
    this.isClosed = true;
  }
}
