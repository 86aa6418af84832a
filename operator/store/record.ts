import { crc32 } from 'node:zlib';
import { z } from 'zod';
import { ApwaError } from '../api/errors.ts';
import type { Store } from './store.ts';

// A record is a JSON object whose first member is the checksum of all bytes after that member.
const CHECKSUM_MEMBER = /^\{"checksum":"([^"]{8})",/;
const CHECKSUM_MEMBER_BYTES = '{"checksum":"00000000",'.length;
const DEFAULT_REMEDY = 'Restore it from a backup, or delete it and run the job again. Cached responses are reused.';

export class RecordDamaged extends ApwaError {
  constructor(location: string, remedy: string = DEFAULT_REMEDY) {
    super('RecordDamaged', `The record ${location} is damaged. ${remedy}`);
  }
}

/** The stored form of `record`, which must have at least one member. */
export function serializeRecord(record: object): string {
  const members = JSON.stringify(record).slice(1);
  return `{"checksum":"${computeChecksum(members)}",${members}`;
}

export function writeRecord(store: Store, key: string, record: object): Promise<void> {
  return store.put(key, serializeRecord(record));
}

/** Writes an immutable record, unless the store holds an intact copy. */
export async function ensureRecord(store: Store, key: string, record: object): Promise<void> {
  if (!(await ignoreDamage(readJson(store, key)))) await writeRecord(store, key, record);
}

/** Undefined if `data` is damaged. A record that has no checksum is checked against its schema. */
function parseRecord(key: string, data: Buffer): object | undefined {
  const checksum = CHECKSUM_MEMBER.exec(data.toString('latin1', 0, CHECKSUM_MEMBER_BYTES))?.[1];
  const members = data.subarray(CHECKSUM_MEMBER_BYTES);
  if (checksum && checksum !== computeChecksum(members)) return undefined;
  try {
    if (checksum) return JSON.parse(`{${members.toString()}`) as object;
    const record: unknown = JSON.parse(new TextDecoder('utf-8', { fatal: true }).decode(data));
    return matchesRecordSchema(key, record) ? record : undefined;
  } catch {
    return undefined;
  }
}

/** Undefined if the store has no `key`. Throws `RecordDamaged` if the record fails verification. */
export async function readJson<T>(store: Store, key: string): Promise<T | undefined> {
  const data = await store.get(key);
  if (!data) return undefined;
  const record = parseRecord(key, data);
  if (!record) throw new RecordDamaged(store.locate(key));
  return record as T;
}

export function createUnknownFormatError(location: string): ApwaError {
  return new ApwaError(
    'UnknownFormat',
    `${location} has a format version that this apwa cannot read. Upgrade apwa. If no newer apwa wrote the file, it is damaged: restore it from a backup, or delete it.`,
  );
}

/**
 * Like `readJson`, but rejects a format version other than 1, so that no caller acts on a record that it may misread.
 */
export async function readRecord<T extends { version: 1 }>(store: Store, key: string): Promise<T | undefined> {
  const record = await readJson<T>(store, key);
  if (!record || record.version === 1) return record;
  throw record.version > 1 ? createUnknownFormatError(store.locate(key)) : new RecordDamaged(store.locate(key));
}

/** Treats a damaged record as a missing one, for callers that rebuild a missing record. */
export function ignoreDamage<T>(read: Promise<T>): Promise<T | undefined> {
  return read.catch((error: unknown) => {
    if (error instanceof RecordDamaged) return undefined;
    throw error;
  });
}

const formatChecksum = (value: number): string => value.toString(16).padStart(8, '0');

/** CRC-32 as 8 hex digits. It detects accidental damage, not tampering. */
export function computeChecksum(data: string | Uint8Array): string {
  return formatChecksum(crc32(data));
}

export async function computeStreamChecksum(chunks: AsyncIterable<Uint8Array>): Promise<string> {
  let value = 0;
  for await (const chunk of chunks) value = crc32(chunk, value);
  return formatChecksum(value);
}

const nonNegative = z.number().min(0);
const anyObject = z.object({});
const digest = z.string().regex(/^sha256:[0-9a-f]{64}$/);
const table = z.object({
  digest,
  rows: nonNegative,
  columns: z.array(z.object({ name: z.string(), type: z.string() })),
});
const usage = z.object({ calls: nonNegative, inputTokens: nonNegative, outputTokens: nonNegative, cost: nonNegative });
const createMapSchema = (value: z.ZodType): z.ZodType => z.record(z.string(), value);
const rowsByName = createMapSchema(
  z.strictObject({ table: table.optional(), errors: table.optional(), violations: z.array(anyObject).optional() }),
);
const plan = z.object({ steps: z.array(z.object({ name: z.string() })), templates: anyObject });

/** The members that readers rely on, by key, in format version 1. */
const RECORD_SCHEMAS: [RegExp, z.ZodType][] = [
  [
    /^tables\//,
    z.object({ version: table, lineage: z.object({ sql: z.string(), inputs: createMapSchema(digest) }).optional() }),
  ],
  [/^objects\//, z.object({ metadata: z.object({ name: z.string() }), spec: anyObject, status: anyObject })],
  [/^(names|pushes)\//, z.object({ time: nonNegative })],
  [/^retention\.json$/, z.object({ since: createMapSchema(nonNegative) })],
  [/^jobs\/.*\/plans\//, z.object({ plan })],
  [
    /\/ledger(-copy)?\.json$/,
    z.object({ usage, unconfirmed: z.object({ tokens: nonNegative, cost: nonNegative }), subtasks: nonNegative }),
  ],
  [/\/failures\.json$/, z.object({ steps: rowsByName })],
  [/\/outcome\.json$/, z.object({ attempts: nonNegative, time: z.string(), table: table.optional() })],
  [
    /\/manager\.json$/,
    z.object({
      plan,
      results: rowsByName,
      rounds: z.array(z.object({ number: nonNegative, turns: z.array(z.object({ uses: z.array(anyObject) })) })),
      calls: nonNegative,
      validated: z.boolean(),
    }),
  ],
  [
    /\/result\.json$/,
    z.object({
      succeeded: z.boolean(),
      publish: z.boolean(),
      progress: z.object({ usage, steps: z.array(anyObject) }),
      steps: rowsByName,
      outputs: rowsByName,
    }),
  ],
  [
    /^jobs\/.*\/spec\.json$/,
    z.object({
      job: z.string(),
      id: z.string(),
      steps: z.array(anyObject),
      outputs: z.array(anyObject),
      tables: createMapSchema(table),
      templates: anyObject,
      models: anyObject,
    }),
  ],
];

/** The check for a record that has no checksum. One of a later format version passes, for its reader to reject. */
function matchesRecordSchema(key: string, record: unknown): record is object {
  if (!anyObject.safeParse(record).success) return false;
  const { version, format = version } = record as { version?: unknown; format?: unknown };
  if (typeof format === 'number' && format > 1) return true;
  return RECORD_SCHEMAS.find(([pattern]) => pattern.test(key))?.[1].safeParse(record).success ?? true;
}
