import { closeSync, createReadStream, openSync, readFileSync, readSync, statSync } from 'node:fs';
import { pipeline } from 'node:stream';
import { setImmediate } from 'node:timers/promises';
import { createGunzip, createZstdDecompress } from 'node:zlib';
import { getBOMEncoding } from '@exodus/bytes/encoding-lite.js';
import { ValidationError } from '../../api/errors.ts';
import type { Format } from '../../api/v1alpha1/table.ts';
import { createRowTooLargeError, MAX_ROW_BYTES } from '../limits.ts';

const CHUNK_BYTES = 64 * 1024;
export const COMPRESSION_SUFFIX: RegExp = /\.(gz|zstd?)$/i;

export interface SourceFile {
  path: string;
  /** The name in error messages and in the `file` column. Its extension gives the default format. */
  name: string;
}

export function isCompressed({ name }: SourceFile): boolean {
  return COMPRESSION_SUFFIX.test(name);
}

/** Whether DuckDB may read the file. Its gzip reader does not detect truncation. */
export function isPlainUtf8(file: SourceFile, { encoding }: Format): boolean {
  return !isCompressed(file) && /^utf-?8$/i.test(encoding);
}

export function formatLocation({ name }: SourceFile, line: number): string {
  return `${name}, line ${line}`;
}

export function countLines(text: string): number {
  let lineCount = 0;
  for (let index = text.indexOf('\n'); index >= 0; index = text.indexOf('\n', index + 1)) lineCount++;
  return lineCount;
}

export async function* readByteChunks(file: SourceFile): AsyncGenerator<Buffer> {
  const isGzip = /\.gz$/i.test(file.name);
  try {
    if (isCompressed(file)) {
      yield* pipeline(createReadStream(file.path), isGzip ? createGunzip() : createZstdDecompress(), () => {});
      return;
    }
    const stats = statSync(file.path);
    if (!stats.isFile() || stats.size > CHUNK_BYTES) return yield* createReadStream(file.path);
    // A stream costs several times as much as this read. The pause lets timers and signals run between files.
    await setImmediate();
    yield readFileSync(file.path);
  } catch (error) {
    const { code = '' } = error as NodeJS.ErrnoException;
    const cause = /^Z(STD)?_/.test(code)
      ? `is truncated or is not ${isGzip ? 'gzip' : 'Zstandard'}`
      : `cannot be read (${code})`;
    throw new ValidationError('UnreadableFile', `${file.name} ${cause}.`);
  }
}

/** The last lines of an uncompressed UTF-8 file. The first of them may be incomplete. */
export function readLastLines({ path }: SourceFile): string[] {
  const { size } = statSync(path);
  const bytes = Buffer.allocUnsafe(Math.min(size, CHUNK_BYTES));
  const descriptor = openSync(path, 'r');
  try {
    return bytes.toString('utf8', 0, readSync(descriptor, bytes, 0, bytes.length, size - bytes.length)).split(/[\r\n]/);
  } finally {
    closeSync(descriptor);
  }
}

function createDecoder({ encoding, invalidBytes }: Format): InstanceType<typeof TextDecoder> {
  try {
    return new TextDecoder(encoding, { fatal: invalidBytes === 'Error' });
  } catch {
    throw new ValidationError(
      'UnknownEncoding',
      `format.encoding "${encoding}" is unknown. Try utf-8 or windows-1252.`,
    );
  }
}

/**
 * A decoder does not report the offset of an error, so the file is decoded again, byte by byte after `validByteCount`.
 */
async function findInvalidBytesLine(file: SourceFile, format: Format, validByteCount: number): Promise<number> {
  const decoder = createDecoder(format);
  let line = 1;
  let bytesRead = 0;
  try {
    for await (const bytes of readByteChunks(file)) {
      bytesRead += bytes.length;
      const chunks = bytesRead <= validByteCount ? [bytes] : Array.from(bytes, (byte) => Uint8Array.of(byte));
      for (const chunk of chunks) line += countLines(decoder.decode(chunk, { stream: true }));
    }
  } catch {
    return line;
  }
  return line;
}

/** The file's text in chunks, without a BOM. As in the WHATWG Encoding Standard, a BOM overrides `format.encoding`. */
export async function* readTextChunks(file: SourceFile, format: Format): AsyncGenerator<string> {
  let decoder: InstanceType<typeof TextDecoder> | undefined;
  let validByteCount = 0;
  try {
    for await (const bytes of readByteChunks(file)) {
      if (!decoder) {
        checkSignature(file.name, bytes);
        format = { ...format, encoding: getBOMEncoding(bytes) ?? format.encoding };
        decoder = createDecoder(format);
      }
      yield decoder.decode(bytes, { stream: true });
      validByteCount += bytes.length;
    }
    if (decoder) yield decoder.decode();
  } catch (error) {
    if (error instanceof ValidationError) throw error;
    throw new ValidationError(
      'InvalidBytes',
      `${formatLocation(file, await findInvalidBytesLine(file, format, validByteCount))} has bytes that are not ${format.encoding}. ` +
        'If it is text, set format.encoding (windows-1252 and utf-16le are common), or format.invalidBytes: Replace.',
    );
  }
}

/** Calls `onLine` with each line, without its LF, CRLF or CR, until it returns false. */
export async function forEachLine(
  file: SourceFile,
  format: Format,
  onLine: (text: string, line: number) => boolean | void,
): Promise<void> {
  let remainder = '';
  let line = 0;
  let afterCR = false;
  for await (const chunk of readTextChunks(file, format)) {
    const lines = (afterCR && chunk.startsWith('\n') ? chunk.slice(1) : chunk).split(/\r\n?|\n/);
    if (chunk) afterCR = chunk.endsWith('\r');
    lines[0] = remainder + lines[0];
    remainder = lines.pop()!;
    for (const text of lines) if (onLine(text, ++line) === false) return;
    if (remainder.length > MAX_ROW_BYTES) throw createRowTooLargeError(formatLocation(file, line + 1));
  }
  if (remainder) onLine(remainder, line + 1);
}

const WORKBOOK_ADVICE = 'Save it as .xlsx or CSV.';
const DOCUMENT_ADVICE = 'Save it as PDF or .docx, or narrow the glob.';
const ARCHIVE_ADVICE = 'Extract it first. Only files named .zip, .gz or .zst are decompressed.';

const UNSUPPORTED_EXTENSIONS: [RegExp, string, string][] = [
  [/\.xls$/i, 'an Excel 97-2003 workbook', WORKBOOK_ADVICE],
  [/\.(xlsb|ods|numbers)$/i, 'a workbook in a format other than .xlsx', WORKBOOK_ADVICE],
  [
    /\.(arrow|feather|avro|orc|sqlite3?|duckdb|dta|sav|sas7bdat|pkl)$/i,
    'a binary data file',
    'Convert it to Parquet or CSV.',
  ],
  [/\.(doc|odt|rtf|pptx?|epub)$/i, 'a formatted document', DOCUMENT_ADVICE],
  [/\.(hei[cf]|avif)$/i, 'an HEIF or AVIF image', 'Convert it to JPEG or PNG.'],
  [/\.zip$/i, 'a nested archive', 'Extract the outer archive first, or set format.entries.'],
  [/\.(tar|tgz|bz2|xz|7z|rar)$/i, 'an archive', ARCHIVE_ADVICE],
];

// Leading bytes in hexadecimal. A PDF can be valid UTF-8 without a control character, so only its signature shows it.
const SIGNATURES: [RegExp, string, string][] = [
  [/^255044462d3[12]2e/, 'a PDF document', 'Name it .pdf, or set format.type: document.'],
  [
    /^(504b0304|d0cf11e0)/,
    'an Office file or a ZIP archive',
    'Give it its extension, or set format.type: xlsx for a workbook.',
  ],
  [/^(1f8b08|28b52ffd)/, 'compressed', ARCHIVE_ADVICE],
  [/^(89504e470d0a|ffd8ff|474946383[79]61.{10}00)/, 'an image', 'Narrow the glob.'],
  [/^5041523115/, 'a Parquet file', 'Set format.type: parquet.'],
];

// Tabs, line breaks, form feeds, backspaces and terminal escapes occur in text.
// oxlint-disable-next-line no-control-regex
const CONTROL_CHARACTERS = /[\x01-\x07\x0e-\x1a\x1c-\x1f]/g;
const MAX_CONTROL_FRACTION = 0.05;
const MIN_CONTROL_COUNT = 3;

/** Rejects a file whose name shows a format that has no reader. */
export function checkExtension(name: string): void {
  const [, kind, advice] = UNSUPPORTED_EXTENSIONS.find(([extension]) => extension.test(name)) ?? [];
  if (kind) throw new ValidationError('UnknownFormat', `${name} is ${kind}, which apwa cannot read. ${advice}`);
}

/** Rejects a file that is about to be decoded as text although `firstChunk` shows a binary format. */
function checkSignature(name: string, firstChunk: Buffer): void {
  const leadingHex = firstChunk.toString('hex', 0, 12);
  const [, kind, advice] = SIGNATURES.find(([signature]) => signature.test(leadingHex)) ?? [];
  if (kind) throw new ValidationError('BinaryFile', `${name} is ${kind}, so it cannot be read as text. ${advice}`);
}

/** Rejects binary data of any other format, which a single-byte encoding or `invalidBytes: Replace` lets through. */
export function checkNotBinary(name: string, text: string): void {
  const controlCount = text.match(CONTROL_CHARACTERS)?.length ?? 0;
  if (!text.includes('\0') && controlCount < Math.max(MIN_CONTROL_COUNT, MAX_CONTROL_FRACTION * text.length)) return;
  throw new ValidationError(
    'BinaryFile',
    `${name} has NUL or other control characters, so it is binary. Narrow the glob, or if the file is UTF-16 ` +
      'without a byte order mark, set format.encoding: utf-16le.',
  );
}
