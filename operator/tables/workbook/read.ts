import type { MergeRange } from 'hucre/xlsx';
import { ValidationError } from '../../api/errors.ts';
import type { DeclaredColumn, Format } from '../../api/v1alpha1/table.ts';
import { copyDataRows, type RowReader } from '../formats/annotation-rows.ts';
import { normalizeColumnName } from '../formats/columns.ts';
import { createAmbiguousHeaderError, findHeader, SAMPLE_LINES } from '../formats/csv-dialect.ts';
import type { SourceFile } from '../formats/file.ts';
import { NamedColumnCollector } from '../formats/named-columns.ts';
import { ZipArchive } from '../formats/zip.ts';
import type { ScratchSpace } from '../scratch-space.ts';
import { deduplicateNames, type FileRelation } from '../sql.ts';
import { openWorkbook, type Sheet, type Workbook } from './package.ts';
import { forEachRow, formatSheetLocation, readMergedRanges, type SheetRow } from './sheet.ts';

/** The first rows that are not empty, from the row `startIndex` on. */
async function readFirstRows(workbook: Workbook, sheet: Sheet, count: number, startIndex = 0): Promise<SheetRow[]> {
  const rows: SheetRow[] = [];
  await forEachRow(
    workbook,
    sheet,
    (row) => row.index < startIndex || !row.cells.some((cell) => cell.trim()) || rows.push(row) < count,
  );
  return rows;
}

function formatSheetNames(sheets: Sheet[]): string {
  return sheets.map(({ name, isHidden }) => `"${name}"${isHidden ? ' (hidden)' : ''}`).join(', ');
}

async function selectSheet(workbook: Workbook, sheetName: string | undefined): Promise<Sheet> {
  const { name, sheets } = workbook;
  if (sheetName !== undefined) {
    // Excel compares sheet names without regard to case.
    const sheet = sheets.find((candidate) => candidate.name.toLowerCase() === sheetName.toLowerCase());
    if (sheet) return sheet;
    throw new ValidationError(
      'UnknownSheet',
      `${name} has no sheet "${sheetName}". Set format.sheet to one of: ${formatSheetNames(sheets)}.`,
    );
  }
  const candidates: Sheet[] = [];
  for (const sheet of sheets.filter(({ isHidden }) => !isHidden)) {
    // A sheet that cannot be read is not empty. Its error matters only if it is selected.
    const rows = await readFirstRows(workbook, sheet, 1).catch(() => undefined);
    if (rows?.length !== 0) candidates.push(sheet);
  }
  if (candidates.length === 1) return candidates[0]!;
  if (candidates.length === 0) {
    throw new ValidationError(
      'EmptyFile',
      `${name} has no visible sheet with data. Its sheets, for format.sheet, are: ${formatSheetNames(sheets)}.`,
    );
  }
  throw new ValidationError(
    'AmbiguousSheet',
    `${name} has ${candidates.length} sheets with data. Set format.sheet to one of: ${formatSheetNames(candidates)}.`,
  );
}

/** Gives the CSV reader's header detection the rows as a spreadsheet would save them, without the empty margin. */
function findHeaderRow(sample: SheetRow[], format: Format, location: string): SheetRow {
  const start = Math.min(...sample.map(({ cells }) => cells.findIndex(Boolean)));
  const end = Math.max(...sample.map(({ cells }) => cells.length));
  const lines = sample.map(({ index, cells }) => ({
    line: index + 1,
    text: Array.from({ length: end - start }, (_, offset) => cells[start + offset]?.replace(/[\s"]/g, '') ?? '').join(
      '\t',
    ),
  }));
  const headerIndex = findHeader(lines, { ...format, delimiter: '\t' }, () => '\t', `${location}, row`);
  return sample[headerIndex]!;
}

/** Rejects group labels: a merged range in the header row that spans several columns, each of which has data. */
function checkHeaderRanges(
  header: SheetRow,
  nextRow: SheetRow | undefined,
  ranges: MergeRange[],
  location: string,
): void {
  const isGroupLabel = ({ startRow, endRow, startCol, endCol }: MergeRange): boolean =>
    startRow === header.index &&
    (endRow >= nextRow!.index || nextRow!.cells.slice(startCol + 1, endCol + 1).some(Boolean));
  if (nextRow && ranges.some(isGroupLabel))
    throw createAmbiguousHeaderError(`${location}, row`, header.index + 1, 'has merged cells');
}

/** Returns a function that copies each merged range's value to the cells that it covers. Rows must come in order. */
function createRangeFiller(
  ranges: MergeRange[],
): (row: SheetRow, isFilled: (range: MergeRange, columnIndex: number) => boolean) => void {
  let activeRanges: { range: MergeRange; text: string; number: string | undefined }[] = [];
  let nextIndex = 0;
  return (row, isFilled) => {
    for (let range; (range = ranges[nextIndex]) && range.startRow <= row.index; nextIndex++) {
      const text = range.startRow === row.index && row.cells[range.startCol];
      if (text) activeRanges.push({ range, text, number: row.numbers?.[range.startCol] });
    }
    if (activeRanges.length === 0) return;
    activeRanges = activeRanges.filter(({ range }) => range.endRow >= row.index);
    for (const { range, text, number } of activeRanges) {
      for (let columnIndex = range.startCol; columnIndex <= range.endCol; columnIndex++) {
        if (!isFilled(range, columnIndex)) continue;
        row.cells[columnIndex] = text;
        if (number) (row.numbers ??= [])[columnIndex] = number;
      }
    }
  };
}

/** Returns a function that puts the stored number, such as 0.15 for "15%", in each column that is declared numeric. */
function createNumberRestorer(header: string[], columns: DeclaredColumn[]): (row: SheetRow) => void {
  const numericColumns = header.flatMap((name, columnIndex) => {
    const declared =
      columns.find((column) => column.name === name) ??
      columns.find(
        (column) => !header.includes(column.name) && normalizeColumnName(column.name) === normalizeColumnName(name),
      );
    const isNumeric = declared?.type === 'number' || declared?.type === 'integer';
    return isNumeric ? [{ columnIndex, decimalMark: declared.decimalMark ?? '.' }] : [];
  });
  return ({ cells, numbers }) => {
    for (const { columnIndex, decimalMark } of numericColumns) {
      const number = numbers?.[columnIndex];
      if (number) cells[columnIndex] = number.replace('.', decimalMark);
    }
  };
}

/** Names each unnamed column that has data in `rows`, such as an index from pandas, so that it keeps its position. */
function nameFilledColumns(header: string[], rows: SheetRow[]): string[] {
  return deduplicateNames(header).map(
    (name, index) => header[index] || (rows.some(({ cells }) => cells[index]) ? name : ''),
  );
}

async function readSheet(
  workbook: Workbook,
  format: Format,
  columns: DeclaredColumn[],
  addHeader: (header: string[]) => (cells: string[]) => void,
): Promise<void> {
  const sheet = await selectSheet(workbook, format.sheet);
  const location = formatSheetLocation(workbook, sheet);
  const sample = await readFirstRows(workbook, sheet, SAMPLE_LINES, format.skipLines);
  if (sample.length === 0)
    throw new ValidationError('EmptyFile', `${location} is empty. Even a table without rows needs a header.`);
  const headerRow = findHeaderRow(sample, format, location);
  const ranges = await readMergedRanges(workbook, sheet);
  if (format.skipLines === undefined)
    checkHeaderRanges(headerRow, sample[sample.indexOf(headerRow) + 1], ranges, location);

  let header: string[] = [];
  let addRow: ((cells: string[]) => void) | undefined;
  let restoreNumbers: (row: SheetRow) => void;
  const isFirstColumn = ({ startCol }: MergeRange, columnIndex: number): boolean => columnIndex === startCol;
  const isDataCell = (range: MergeRange, columnIndex: number): boolean =>
    range.startRow > headerRow.index && (isFirstColumn(range, columnIndex) || Boolean(header[columnIndex]));
  const readRows: RowReader = async (onRow) => {
    const fillRanges = createRangeFiller(ranges);
    await forEachRow(workbook, sheet, (row) => {
      fillRanges(row, row.index > headerRow.index ? isDataCell : isFirstColumn);
      if (row.index > headerRow.index) {
        restoreNumbers(row);
        onRow(row.cells, row.index + 1);
      } else if (row.index === headerRow.index) {
        header = Array.from(row.cells, (name: string | undefined) => name?.trim() ?? '');
        addRow ??= addHeader(nameFilledColumns(header, sample.slice(sample.indexOf(headerRow) + 1)));
        restoreNumbers = createNumberRestorer(header, columns);
      }
    });
  };
  await copyDataRows(readRows, (cells) => addRow!(cells), format, `${location}, row`);
}

/** Reads one sheet of each workbook. Every cell is text, as in a CSV file. */
export async function readWorkbooks(
  scratch: ScratchSpace,
  files: SourceFile[],
  format: Format,
  columns: DeclaredColumn[],
): Promise<FileRelation> {
  const collector = new NamedColumnCollector(scratch.createSpool());
  for (const [fileIndex, file] of files.entries()) {
    using archive = await ZipArchive.open(file);
    const stringSpool = scratch.createSpool();
    const workbook = await openWorkbook(archive, stringSpool);
    await readSheet(workbook, format, columns, (header) => collector.addFile(fileIndex, header));
    scratch.discardSpool(stringSpool);
  }
  return collector.toRelation();
}
