import { readFile } from 'node:fs/promises';
import { join } from 'node:path';
import { parse } from 'csv-parse/sync';

export interface Entity {
  id: number;
  [column: string]: string | number | null;
}

export type Pair = [leftId: number, rightId: number];

export interface PairScores {
  precision: number;
  recall: number;
  f1: number;
}

export const formatPairKey = ([leftId, rightId]: Pair): string => `${leftId}|${rightId}`;

/** The files have no quoting. */
async function readRecords(dataDirectory: string, fileName: string): Promise<string[][]> {
  return parse(await readFile(join(dataDirectory, fileName)), { delimiter: '|', quote: false, skipEmptyLines: true });
}

/** Reads `columns` of a table whose first column is the id. An empty cell becomes null. */
export async function readEntities(dataDirectory: string, fileName: string, columns: string[]): Promise<Entity[]> {
  const [header, ...records] = await readRecords(dataDirectory, fileName);
  const missingColumn = columns.find((column) => !header!.includes(column));
  if (missingColumn) throw new Error(`${fileName} has no column ${missingColumn}.`);
  return records.map((record) => ({
    id: Number(record[0]),
    ...Object.fromEntries(columns.map((column) => [column, record[header!.indexOf(column)] || null])),
  }));
}

/** Skips the header, which only some of the files have. */
export async function readPairs(dataDirectory: string, fileName: string): Promise<Pair[]> {
  const pairs = (await readRecords(dataDirectory, fileName)).map(([left, right]): Pair => [
    Number(left),
    Number(right),
  ]);
  return pairs.filter((pair) => pair.every(Number.isInteger));
}

export function scorePairs(actualPairs: Pair[], expectedPairs: Pair[]): PairScores {
  const actual = new Set(actualPairs.map(formatPairKey));
  const expected = new Set(expectedPairs.map(formatPairKey));
  const correctCount = actual.intersection(expected).size;
  return {
    precision: correctCount / actual.size,
    recall: correctCount / expected.size,
    f1: (2 * correctCount) / (actual.size + expected.size),
  };
}
