// How the response cache keeps packed outputs apart. These bytes are stored, so they must not change.
import type { SubtaskOutput } from '../../agents/subtask.ts';
import { computeRequestKey } from '../cache/keys.ts';

export interface PackingOptions {
  /** The maximum number of rows in the subtask's request. Unset or 1 means no packing. */
  rowsPerRequest?: number;
  /** Accept only an output of exactly `rowsPerRequest`, so that a test of that size never reads its reference. */
  isPackedOnly?: boolean;
}

const ENTRY_PREFIX = /^packed (\d+) (\d+) /;

export function isPacked({ rowsPerRequest = 1 }: PackingOptions): boolean {
  return rowsPerRequest > 1;
}

/** The key of a row's packed outputs, of every size. `key` is that of its unpacked request. */
export function computePackedKey(key: string): string {
  return computeRequestKey([key, 'packed']);
}

/** The keys under which an acceptable output can be cached, in order of preference. */
export function listLookupKeys(query: PackingOptions & { key: string }): string[] {
  if (!isPacked(query)) return [query.key];
  return query.isPackedOnly ? [computePackedKey(query.key)] : [query.key, computePackedKey(query.key)];
}

/** Distinguishes requests in flight that have the same key but accept different outputs. */
export function computePackingSuffix(options: PackingOptions): string {
  return isPacked(options) ? ` ${options.rowsPerRequest}${options.isPackedOnly ? '!' : ''}` : '';
}

export type PackedText = Pick<SubtaskOutput, 'text' | 'rowsPerRequest' | 'packRowCount'>;

export function encodePackedText({ text, rowsPerRequest, packRowCount = 1 }: PackedText): string {
  return `packed ${rowsPerRequest} ${packRowCount} ${text}`;
}

/** Undefined if the entry's size is not acceptable. Smaller packs are, because their rows influence each other less. */
export function decodePackedText(entryText: string, options: PackingOptions): PackedText | undefined {
  const [prefix = '', ...counts] = ENTRY_PREFIX.exec(entryText) ?? [];
  const [rowsPerRequest = NaN, packRowCount] = counts.map(Number);
  const isAcceptable = options.isPackedOnly
    ? rowsPerRequest === options.rowsPerRequest
    : rowsPerRequest <= options.rowsPerRequest!;
  return isAcceptable ? { text: entryText.slice(prefix.length), rowsPerRequest, packRowCount } : undefined;
}
