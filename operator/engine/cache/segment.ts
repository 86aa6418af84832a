// The stored formats of the response cache: a segment, its entries and its index.
import { isUtf8 } from 'node:buffer';
import type { SubtaskOutput } from '../../agents/subtask.ts';
import { computeChecksum, createUnknownFormatError } from '../../store/record.ts';
import { KEY_LENGTH } from './keys.ts';

/** A segment is this line, then one entry per line. */
export const HEADER = 'apwa-answers 1\n';
export const NEWLINE = 10;

/** The whole lines of a segment, which may have been cut at any byte or have a damaged header. */
export function extractLines(segment: Buffer, getLocation: () => string): Buffer {
  const lines = segment.subarray(HEADER.length, segment.lastIndexOf(NEWLINE) + 1);
  const hasLaterVersion = /^apwa-answers [2-9]\n/.test(segment.toString('latin1', 0, HEADER.length));
  if (hasLaterVersion && !decodeEntry(lines.subarray(0, lines.indexOf(NEWLINE))))
    throw createUnknownFormatError(getLocation());
  return lines;
}

/** Calls `visit` with each line's key, offset and length, which includes its newline. */
export function forEachLine(lines: Buffer, visit: (key: string, offset: number, length: number) => void): void {
  for (let offset = 0, nextOffset; offset < lines.length; offset = nextOffset) {
    nextOffset = lines.indexOf(NEWLINE, offset) + 1;
    visit(lines.toString('latin1', offset, offset + KEY_LENGTH), offset, nextOffset - offset);
  }
}

// An entry is one line: its key, a space, and JSON of [text, input, output, cached, checksum]. The checksum covers the
// bytes before its comma. An entry without one is accepted if it is well formed.
const CHECKSUM_SUFFIX_BYTES = ',"00000000"]'.length;

/** The line, with its newline. */
export function encodeEntry(key: string, { text, tokens }: SubtaskOutput): Buffer {
  const content = `${key} ${JSON.stringify([text, tokens.input, tokens.output, tokens.cached]).slice(0, -1)}`;
  return Buffer.from(`${content},"${computeChecksum(content)}"]\n`);
}

/** `line` has no newline. Undefined if it is damaged. */
export function decodeEntry(line: Buffer): SubtaskOutput | undefined {
  let fields: unknown;
  try {
    fields = JSON.parse(line.toString('utf8', KEY_LENGTH));
  } catch {
    return undefined;
  }
  if (!Array.isArray(fields)) return undefined;
  const [text, input, output, cached, checksum] = fields as [string, number, number, number, string?];
  const isIntact =
    fields.length === 4
      ? isUtf8(line) && typeof text === 'string' && [input, output, cached].every((count) => typeof count === 'number')
      : checksum === computeChecksum(line.subarray(0, -CHECKSUM_SUFFIX_BYTES));
  return isIntact ? { text, tokens: { input, output, cached } } : undefined;
}

// An index has one record per line of its segment: the first 8 bytes of the key, then the line's length. It is stored
// as HEADER, a checksum and base64 without a newline, so a reader of segments takes it for an empty one.
export const INDEX_RECORD_BYTES = 12;
const CHECKSUM_BYTES = 8;
const KEY_PATTERN = /^[0-9a-f]{32}$/;

/** Undefined if a key is damaged, since such an index would outlive the segment's restore from a backup. */
export function encodeIndex(lines: Buffer): string | undefined {
  let [hex, isIntact] = ['', true];
  forEachLine(lines, (key, _offset, length) => {
    isIntact &&= KEY_PATTERN.test(key);
    hex += key.slice(0, 16) + length.toString(16).padStart(8, '0');
  });
  const records = Buffer.from(hex, 'hex').toString('base64');
  return isIntact ? HEADER + computeChecksum(records) + records : undefined;
}

/** The records of an index. Undefined if it is damaged. */
export function decodeIndex(index: Buffer): Buffer | undefined {
  const start = HEADER.length + CHECKSUM_BYTES;
  const records = index.toString('latin1', start);
  const isIntact = records && index.toString('latin1', 0, start) === HEADER + computeChecksum(records);
  return isIntact ? Buffer.from(records, 'base64') : undefined;
}
