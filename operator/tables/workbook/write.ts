import { createWriteStream } from 'node:fs';
import { pipeline } from 'node:stream/promises';
import { type CellValue, type StreamStyledCell, writeXlsxStream } from 'hucre/xlsx';
import { ValidationError } from '../../api/errors.ts';
import type { Column } from '../../api/v1alpha1/table.ts';
import type { Json, Row } from '../../common/json.ts';
import { formatInteger } from '../../common/text.ts';
import { toPlainText } from '../cells.ts';
import { MAX_SHEET_ROWS } from './sheet.ts';

type Cell = CellValue | StreamStyledCell;

const MAX_CELL_LENGTH = 32_767;
const MAX_EXACT_DIGITS = 15;
const FORMAT_ADVICE = 'Write csv, jsonl or parquet instead.';
// Excel has no dates before 1900, and its first 60 days are off by one.
const FIRST_EXACT_DATE = '1900-03-01';
const ISO_DATE = /^\d{4}-\d\d-\d\d(T\d\d:\d\d:\d\d)?$/;
// With the text format, a cell stays text even after it is edited.
const TEXT_STYLE = { numFmt: '@' };
// The library would let a reader decode `_x0041_` to "A", and would write the text "#N/A" as an error value.
const NEEDS_ESCAPE = /_(?=x[\dA-Fa-f]{4})|[\ufffe\uffff]|^#(?=(?:N\/A|DIV\/0!|[A-Z]+[!?]|GETTING_DATA)$)/g;

/** A number cell that displays `text` exactly. Undefined if Excel would drop a digit. */
function createNumberCell(text: string): Cell | undefined {
  const [, integerDigits, fractionDigits = ''] = /^-?(\d+)(?:\.(\d+))?$/.exec(text) ?? [];
  if (!integerDigits || (integerDigits + fractionDigits).replace(/^0+/, '').length > MAX_EXACT_DIGITS) return undefined;
  // The General format drops trailing zeros, and abbreviates a number of more than 11 characters.
  if (!fractionDigits.endsWith('0') && text.length <= 11) return Number(text);
  if (fractionDigits.length > 30) return undefined;
  return { value: Number(text), style: { numFmt: fractionDigits ? `0.${'0'.repeat(fractionDigits.length)}` : '0' } };
}

function createDateCell(text: string): Cell | undefined {
  if (!ISO_DATE.test(text) || text < FIRST_EXACT_DATE) return undefined;
  const hasTime = text.includes('T');
  return {
    value: new Date(hasTime ? `${text}Z` : text),
    style: { numFmt: hasTime ? 'yyyy-mm-dd hh:mm:ss' : 'yyyy-mm-dd' },
  };
}

function createTextCell(text: string, columnIndex: number, rowNumber: number): Cell {
  if (text.length > MAX_CELL_LENGTH) {
    throw new ValidationError(
      'WorkbookTooLarge',
      `Column ${columnIndex + 1} of sheet row ${rowNumber} has ${formatInteger(text.length)} characters, and a cell of a workbook holds ${formatInteger(MAX_CELL_LENGTH)}. ${FORMAT_ADVICE}`,
    );
  }
  return { value: text.replace(NEEDS_ESCAPE, escapeCharacter), style: TEXT_STYLE };
}

function escapeCharacter(character: string): string {
  return `_x${character.charCodeAt(0).toString(16).toUpperCase().padStart(4, '0')}_`;
}

function createTypedCell(value: Json, type: string): Cell | undefined {
  if (value === null || typeof value === 'boolean') return value;
  // A DOUBLE is stored exactly, whatever Excel displays.
  if (type === 'DOUBLE' && typeof value === 'number') return value;
  if (typeof value === 'number' || JSON.isRawJSON(value)) return createNumberCell(toPlainText(value));
  return type === 'DATE' || type === 'TIMESTAMP' ? createDateCell(value as string) : undefined;
}

/** Writes one sheet. No cell is a formula, and a value that Excel cannot hold exactly is written as text. */
export async function writeWorkbook(
  path: string,
  columns: Column[],
  rowCount: number,
  batches: AsyncIterable<Row[]>,
): Promise<void> {
  if (rowCount >= MAX_SHEET_ROWS) {
    throw new ValidationError(
      'WorkbookTooLarge',
      `The table has ${formatInteger(rowCount)} rows, and a sheet holds ${formatInteger(MAX_SHEET_ROWS - 1)} below its header. ${FORMAT_ADVICE}`,
    );
  }
  async function* generateRows(): AsyncGenerator<Cell[]> {
    let rowNumber = 1;
    yield columns.map(({ name }, columnIndex) => createTextCell(name, columnIndex, rowNumber));
    for await (const rows of batches) {
      for (const row of rows) {
        rowNumber++;
        yield columns.map(({ name, type }, columnIndex) => {
          const cell = createTypedCell(row[name]!, type);
          return cell === undefined ? createTextCell(toPlainText(row[name]!), columnIndex, rowNumber) : cell;
        });
      }
    }
  }
  const stream = writeXlsxStream(generateRows(), {
    name: 'Sheet1',
    freezePane: { rows: 1 },
    // In a column of the default width, a timestamp is displayed as ####.
    columns: columns.map(() => ({ width: 20 })),
  });
  await pipeline(stream, createWriteStream(path));
}
