import { readFile, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { parse } from 'csv-parse/sync';
import { BYTES_PER_TOKEN } from '../../hack/sim/answer.ts';
import type { Prices, SimOptions } from '../../hack/sim/options.ts';
import { uniform } from '../../hack/sim/random.ts';

/** Just above a multiple of the cache's 128-token step, so that a client with one row per request loses nothing to rounding. */
const SHARED_TOKENS = 1540;
const LONG_ROW_TOKENS = 8000;
/** Less than a minute's tokens, with which a short run would never meet the limit. */
export const BURST_TOKENS = 20_000;
/** A row starts with `#SERIAL-RECORD`. The serial number makes its prompt distinct, and the record id keys the replay. */
const RECORD_ID_PATTERN = '#\\d+-(\\d+) ';
/** The name by which the Python peers request the reference Model. See bench/peers/work.py. */
const PEER_MODEL = 'gpt-4o-mini';

export type ModelName = 'large' | 'small' | 'smallZeroShot';

const SMALL_PRICES = { input: 0.1, cachedInput: 0.01, output: 0.5 };
/** The list prices of the recorded models. */
export const PRICES: Record<ModelName, Prices> = {
  large: { input: 2, cachedInput: 0.2, output: 10 },
  small: SMALL_PRICES,
  smallZeroShot: SMALL_PRICES,
};

type RecordedRow = { id: number; text: string; category: string } & Record<ModelName, string>;

export interface Workload {
  recordedPath: string;
  records: RecordedRow[];
  system: string;
  schema: object;
}

export interface InputTable {
  path: string;
  /** The reference Model's recorded output, by row id. */
  referenceOutputs: string[];
}

export interface OutputRow {
  id: number;
  intent: string;
}

export async function readJsonLines<T>(path: string): Promise<T[]> {
  const lines = (await readFile(path, 'utf8')).split('\n').filter(Boolean);
  return lines.map((line) => JSON.parse(line) as T);
}

/** Builds the classification task from recorded.jsonl, with examples from train.csv up to SHARED_TOKENS. */
export async function loadWorkload(dataDirectory: string): Promise<Workload> {
  const recordedPath = join(dataDirectory, 'recorded.jsonl');
  const records = await readJsonLines<RecordedRow>(recordedPath);
  const intents = [...new Set(records.map(({ category }) => category))];
  const schema = {
    type: 'object',
    required: ['intent'],
    properties: { intent: { type: 'string', enum: intents } },
    additionalProperties: false,
  };
  const examples = parse<RecordedRow>(await readFile(join(dataDirectory, 'train.csv')), { columns: true });
  const exampleLines = Map.groupBy(examples, ({ category }) => category)
    .values()
    .map(([first]) => `${first!.text.trim()} => ${first!.category}`);
  const systemBytes = SHARED_TOKENS * BYTES_PER_TOKEN - JSON.stringify(schema).length;
  let system = "Classify the intent of a bank customer's message. Examples:";
  for (const line of exampleLines) if (Buffer.byteLength(system) < systemBytes) system += `\n${line}`;
  return { recordedPath, records, system, schema };
}

/** The recorded rows in order if `rowCount` is their number, otherwise a seeded draw with replacement. */
export async function writeInputTable(
  { records }: Workload,
  path: string,
  rowCount: number,
  hasLongRows: boolean,
): Promise<InputTable> {
  const rows = Array.from({ length: rowCount }, (_, id) =>
    rowCount === records.length ? records[id]! : records[Math.floor(uniform('row', id) * records.length)]!,
  );
  const lines = rows.values().map((record, id) => {
    const text = `#${id}-${record.id} ${record.text.trim()}`;
    const paddedText = hasLongRows ? text.padEnd(LONG_ROW_TOKENS * BYTES_PER_TOKEN, ` ${record.text.trim()}`) : text;
    return `${JSON.stringify({ id, text: paddedText })}\n`;
  });
  await writeFile(path, lines);
  return { path, referenceOutputs: rows.map(({ large }) => large) };
}

/** The share of rows whose output equals the reference Model's. Throws unless every row has an output. */
export function computeAgreement({ referenceOutputs }: InputTable, outputs: OutputRow[]): number {
  const outputCount = new Set(outputs.filter(({ intent }) => intent).map(({ id }) => id)).size;
  if (outputCount !== referenceOutputs.length || outputs.length !== outputCount) {
    throw new Error(
      `Expected one output for each of ${referenceOutputs.length} rows, and got ${outputs.length} for ${outputCount}.`,
    );
  }
  return outputs.filter(({ id, intent }) => intent === referenceOutputs[id]).length / outputCount;
}

/** The automatic cache has free writes and needs no marks, so it serves every contender with no setting. */
export function buildEndpointOptions({ recordedPath }: Workload, tokensPerMinute: number | undefined): SimOptions {
  const columnByModel: Record<string, ModelName> = {
    large: 'large',
    small: 'small',
    smallZeroShot: 'smallZeroShot',
    [PEER_MODEL]: 'large',
  };
  return {
    strict: true,
    promptCache: 'automatic',
    flexTier: 'rejected',
    models: Object.fromEntries(
      Object.entries(columnByModel).map(([model, column]) => [model, { prices: PRICES[column] }]),
    ),
    replay: { path: recordedPath, columnByModel, keyColumn: 'id', keyPattern: RECORD_ID_PATTERN },
    ...(tokensPerMinute
      ? {
          tokenLimit: { tokens: BURST_TOKENS, windowMs: (60_000 * BURST_TOKENS) / tokensPerMinute },
          latency: 200,
          msPerOutputToken: 1,
        }
      : { latency: 50 }),
  };
}
