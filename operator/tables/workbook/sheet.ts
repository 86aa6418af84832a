import { cellRef, type MergeRange, parseCellRef, toRange } from 'hucre/xlsx';
import { ValidationError } from '../../api/errors.ts';
import { formatInteger } from '../../common/text.ts';
import { createRowTooLargeError, MAX_ROW_BYTES } from '../limits.ts';
import { formatGeneral } from './number-format.ts';
import type { Sheet, Workbook } from './package.ts';
import { type Attributes, createInvalidWorkbookError, readXml, TextCollector } from './xml.ts';

export const MAX_SHEET_ROWS = 1_048_576;
const MAX_SHEET_COLUMNS = 16_384;
const MAX_MERGED_RANGES = 2_000_000;
const MAX_MERGED_CELLS = 50_000_000;
const MERGE_LIST_START = /<(\w+:)?mergeCells[\s>]/;
const MERGE_LIST_OVERLAP = 64;

export interface SheetRow {
  /** From 0. */
  index: number;
  /** The displayed text by column index. Sparse. */
  cells: string[];
  /** The stored value of each numeric cell, except an integer that is displayed unchanged. Sparse. */
  numbers?: string[];
}

export function formatSheetLocation(workbook: Workbook, sheet: Sheet): string {
  return `${workbook.name}, sheet "${sheet.name}"`;
}

/** Calls `onRow` with each row that displays anything, until it returns false. */
export async function forEachRow(
  workbook: Workbook,
  sheet: Sheet,
  onRow: (row: SheetRow) => boolean | void,
): Promise<void> {
  const location = formatSheetLocation(workbook, sheet);
  const collector = new TextCollector(location);
  let row: SheetRow = { index: -1, cells: [] };
  let rowLength = 0;
  let columnIndex = -1;
  let cell: Attributes | undefined;
  let hasFormula = false;
  let hasValue = false;
  let isDone = false;
  let firstFormulaLocation: string | undefined;
  let hasNonZeroFormula = false;

  const getCellLocation = (): string => `${location}, cell ${cellRef(row.index, columnIndex)}`;
  const createFormulaError = (cellLocation: string): ValidationError =>
    new ValidationError(
      'FormulaNotCalculated',
      `${cellLocation} has a formula with no stored result. Open the workbook in Excel or LibreOffice, recalculate it and save it.`,
    );

  const getDisplayedText = ({ t: type = 'n', s: styleIndex }: Attributes, stored: string): string => {
    if (hasFormula) {
      if (!stored && !(hasValue && type === 'str')) throw createFormulaError(getCellLocation());
      firstFormulaLocation ??= getCellLocation();
      hasNonZeroFormula ||= stored !== '0';
    }
    if (!stored) return '';
    if (type === 'b') return stored === '0' || stored === 'false' ? 'FALSE' : 'TRUE';
    if (type === 'd') return stored.replace(/T00:00:00(\.0+)?Z?$/, '');
    if (type !== 's' && type !== 'n') return stored;
    const number = Number(stored);
    const text =
      type === 's'
        ? workbook.getSharedString(number)
        : Number.isFinite(number)
          ? workbook.getNumberFormatter(Number(styleIndex ?? 0))(number)
          : undefined;
    if (text === undefined)
      throw createInvalidWorkbookError(getCellLocation(), `has an invalid value of type "${type}"`);
    if (type === 'n' && (text !== stored || !Number.isInteger(number)))
      (row.numbers ??= [])[columnIndex] = formatGeneral(number);
    return text;
  };

  const onOpen = (name: string, attributes: Attributes): void => {
    if (cell) {
      hasFormula ||= name === 'f';
      hasValue ||= name === 'v';
      collector.onOpen(name);
    } else if (name === 'c') {
      columnIndex = attributes.r ? parseCellRef(attributes.r).col : columnIndex + 1;
      if (!(columnIndex >= 0 && columnIndex < MAX_SHEET_COLUMNS))
        throw createInvalidWorkbookError(location, `has an invalid cell reference in row ${row.index + 1}`);
      cell = attributes;
      hasFormula = hasValue = false;
    } else if (name === 'row') {
      const index = attributes.r ? Number(attributes.r) - 1 : row.index + 1;
      if (!(index > row.index && index < MAX_SHEET_ROWS))
        throw createInvalidWorkbookError(location, `has an invalid row number after row ${row.index + 1}`);
      row = { index, cells: [], numbers: undefined };
      rowLength = 0;
      columnIndex = -1;
    }
  };

  const onClose = (name: string): void => {
    if (name === 'c' && cell) {
      const text = getDisplayedText(cell, collector.takeText());
      if (text) row.cells[columnIndex] = text;
      if ((rowLength += text.length) > MAX_ROW_BYTES) throw createRowTooLargeError(`${location}, row ${row.index + 1}`);
      cell = undefined;
    } else if (cell) collector.onClose(name);
    else if (name === 'row' && row.cells.length > 0) isDone ||= onRow(row) === false;
  };

  const handler = { onOpen, onClose, onText: (text: string): void => collector.onText(text) };
  await readXml(workbook.readPart(sheet.partName), location, handler, () => isDone);
  // XlsxWriter and similar libraries store 0 as the result of every formula.
  if (!isDone && workbook.needsCalculation && firstFormulaLocation && !hasNonZeroFormula)
    throw createFormulaError(firstFormulaLocation);
}

/** The list of merged ranges follows the rows, and parsing those would take ten times as long as inflating them. */
async function* skipToMergeList(chunks: AsyncIterable<string>): AsyncGenerator<string> {
  let overlap: string | undefined = '';
  for await (const chunk of chunks) {
    if (overlap === undefined) {
      yield chunk;
      continue;
    }
    const text: string = overlap + chunk;
    const start: number = text.includes('mergeCells') ? text.search(MERGE_LIST_START) : -1;
    overlap = start < 0 ? text.slice(-MERGE_LIST_OVERLAP) : undefined;
    if (start >= 0) yield text.slice(start);
  }
}

/** The sheet's merged ranges, ordered by their first row. */
export async function readMergedRanges(workbook: Workbook, sheet: Sheet): Promise<MergeRange[]> {
  const location = formatSheetLocation(workbook, sheet);
  const ranges: MergeRange[] = [];
  let cellCount = 0;
  await readXml(skipToMergeList(workbook.readPart(sheet.partName)), location, {
    onOpen(name, { ref }) {
      if (name !== 'mergeCell' || !ref) return;
      const range = toRange(ref);
      cellCount += (Math.abs(range.endRow - range.startRow) + 1) * (Math.abs(range.endCol - range.startCol) + 1);
      if (ranges.push(range) > MAX_MERGED_RANGES || !(cellCount <= MAX_MERGED_CELLS)) {
        throw new ValidationError(
          'InvalidWorkbook',
          `${location} has over ${formatInteger(MAX_MERGED_RANGES)} merged ranges or ${formatInteger(MAX_MERGED_CELLS)} merged cells. Unmerge them.`,
        );
      }
    },
  });
  return ranges.sort((a, b) => a.startRow - b.startRow);
}
