import { closeSync, openSync, readSync, rmSync, writeFileSync } from 'node:fs';
import type { Cells } from './cells.ts';
import { MAX_ROW_BYTES } from './limits.ts';
import { quoteExactPath } from './sql.ts';

const BUFFER_BYTES = 256 * 1024;
const NEWLINE = 10;

/** The expression for a spooled cell. It is NULL past the end of a short row. */
export function buildSpoolCellSql(index: number): string {
  return `cells[${index + 1}]`;
}

export function exceedsByteLimit(cells: Cells, limit: number = MAX_ROW_BYTES): boolean {
  let length = 0;
  for (const cell of cells) length += cell?.length ?? 0;
  return length * 3 > limit && cells.reduce((sum, cell) => sum + Buffer.byteLength(cell ?? ''), 0) > limit;
}

/** Buffers rows for DuckDB in a scratch file, with one JSON array of cells per line. */
export class Spool {
  readonly #path: string;
  readonly #file: number;
  readonly #buffer = Buffer.allocUnsafe(BUFFER_BYTES);
  #bufferedBytes = 0;
  #flushedBytes = 0;
  #maxLineBytes = 0;

  constructor(path: string) {
    this.#path = path;
    this.#file = openSync(path, 'wx+', 0o600);
  }

  get size(): number {
    return this.#flushedBytes + this.#bufferedBytes;
  }

  /** Returns a handle for `read`. */
  add(cells: Cells): number {
    const line = `${JSON.stringify(cells)}\n`;
    const maxBytes = line.length * 3;
    if (maxBytes > BUFFER_BYTES - this.#bufferedBytes) this.#flush();
    const handle = this.size;
    if (maxBytes > BUFFER_BYTES) this.#write(Buffer.from(line));
    else this.#bufferedBytes += this.#buffer.write(line, this.#bufferedBytes);
    this.#maxLineBytes = Math.max(this.#maxLineBytes, this.size - handle);
    return handle;
  }

  /** Adds the rows between two handles of another spool without parsing them. */
  copy(source: Spool, start: number, end: number): void {
    if (end > source.#flushedBytes) source.#flush();
    for (let offset = start; offset < end;) {
      if (this.#bufferedBytes === BUFFER_BYTES) this.#flush();
      const bytesRead = readSync(
        source.#file,
        this.#buffer,
        this.#bufferedBytes,
        Math.min(end - offset, BUFFER_BYTES - this.#bufferedBytes),
        offset,
      );
      this.#bufferedBytes += bytesRead;
      offset += bytesRead;
    }
    this.#maxLineBytes = Math.max(this.#maxLineBytes, source.#maxLineBytes);
  }

  read(handle: number): Cells {
    if (handle >= this.#flushedBytes) this.#flush();
    for (let size = 2048; size < 8 * this.#maxLineBytes + 4096; size *= 8) {
      const bytes = Buffer.allocUnsafe(size);
      const end = bytes.subarray(0, readSync(this.#file, bytes, 0, size, handle)).indexOf(NEWLINE);
      if (end >= 0) return JSON.parse(bytes.toString('utf8', 0, end)) as Cells;
    }
    throw new RangeError(`No spooled row has handle ${handle}.`);
  }

  /** A table expression over the rows so far. */
  buildScanSql(): string {
    this.#flush();
    const options = `format = 'newline_delimited', records = false, columns = {cells: 'VARCHAR[]'}`;
    const limit = `maximum_object_size = ${Math.max(this.#maxLineBytes + 1, 2 ** 20)}`;
    return `read_json(${quoteExactPath(this.#path)}, ${options}, hive_partitioning = false, ${limit})`;
  }

  discard(): void {
    closeSync(this.#file);
    rmSync(this.#path);
  }

  #write(bytes: Buffer): void {
    writeFileSync(this.#file, bytes);
    this.#flushedBytes += bytes.length;
  }

  #flush(): void {
    this.#write(this.#buffer.subarray(0, this.#bufferedBytes));
    this.#bufferedBytes = 0;
  }
}
