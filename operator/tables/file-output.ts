import { randomUUID } from 'node:crypto';
import { mkdir, rename, rm } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import type { Column } from '../api/v1alpha1/table.ts';
import type { Json, Row } from '../common/json.ts';
import { syncToDisk } from '../store/file-system.ts';
import { hasPlainType, toPlainText } from './cells.ts';
import { quoteLiteral, type Relation } from './sql.ts';

export const FILE_FORMATS = ['jsonl', 'csv', 'parquet', 'xlsx'] as const;

export interface FileOptions {
  format: (typeof FILE_FORMATS)[number];
  /** Default: true. */
  spreadsheetSafe?: boolean;
  /** Workbook: write only the first rows. */
  limit?: number;
}

const FORMULA = /^(?:\s*[=+\-@＝＋－＠]|[\t\r])/;
const SIGNED_NUMBER = /^[-+]\d[\d.,]*(?:[eE][-+]?\d+)?$/;

function formatCsvLine(values: Json[], spreadsheetSafe: boolean): string {
  const cells = values.map((value) => {
    if (value === null) return '';
    let text = toPlainText(value);
    if (spreadsheetSafe && FORMULA.test(text) && !SIGNED_NUMBER.test(text)) text = `'${text}`;
    // Some spreadsheets split at semicolons or tabs, which would start a new cell in the middle of this one.
    return /[",;\t\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
  });
  return `${cells.join(',') || '""'}\n`;
}

/**
 * A query for the lines of a JSONL file, several times faster than `formatRowsAsText`. Undefined unless every column
 * has a plain type.
 */
export function buildJsonLinesSql({ fields, from }: Relation): string | undefined {
  if (!fields.every(hasPlainType)) return undefined;
  const members = fields.map(
    ({ name, sql }, index) =>
      `${quoteLiteral(`${index ? ',' : ''}${JSON.stringify(name)}:`)}, coalesce(to_json(${sql})::VARCHAR, 'null'), `,
  );
  return `SELECT concat('{', ${members.join('')}'}') FROM ${from}`;
}

export async function* formatRowsAsText(
  columns: Column[],
  batches: AsyncIterable<Row[]>,
  { format, spreadsheetSafe = true }: FileOptions,
): AsyncGenerator<string> {
  const names = columns.map(({ name }) => name);
  const getCells = (row: Row): Json[] => names.map((name) => row[name]!);
  const formatLine = (row: Row): string =>
    format === 'csv' ? formatCsvLine(getCells(row), spreadsheetSafe) : `${JSON.stringify(row)}\n`;
  if (format === 'csv') yield formatCsvLine(names, spreadsheetSafe);
  for await (const rows of batches) yield rows.map(formatLine).join('');
}

/** Writes a temporary file and renames it to `path`. Its name starts with a dot, so no source glob matches it. */
export async function writeAtomically(
  path: string,
  writeContent: (tempPath: string) => Promise<unknown>,
): Promise<void> {
  await mkdir(dirname(path), { recursive: true });
  const tempPath = join(dirname(path), `.apwa-${randomUUID()}`);
  try {
    await writeContent(tempPath);
    await syncToDisk(tempPath);
    await rename(tempPath, path);
  } finally {
    await rm(tempPath, { force: true });
  }
}
