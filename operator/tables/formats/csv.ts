import { readFileSync, statSync } from 'node:fs';
import { pipeline, Readable } from 'node:stream';
import { isDeepStrictEqual } from 'node:util';
import { CsvError, type Options, parse } from 'csv-parse';
import { parse as parseSync } from 'csv-parse/sync';
import { ValidationError } from '../../api/errors.ts';
import type { Format } from '../../api/v1alpha1/table.ts';
import { checkColumnCount, createRowTooLargeError, MAX_ROW_BYTES } from '../limits.ts';
import type { Spool } from '../spool.ts';
import { createPositionalRelation, deduplicateNames, type FileRelation, quoteExactPath, quoteLiteral } from '../sql.ts';
import { copyDataRows, isUnitsRow, mayBeTotalsRow, mayBeUnitsRow, UNITS_SAMPLE_ROWS } from './annotation-rows.ts';
import {
  buildSuspectCellSql,
  checkQuotes,
  detectDialect,
  type Dialect,
  hasSpaceOutsideQuotes,
  QUOTE_ADVICE,
  splitUnquotedCells,
} from './csv-dialect.ts';
import { formatLocation, isCompressed, isPlainUtf8, readLastLines, readTextChunks, type SourceFile } from './file.ts';
import { NamedColumnCollector } from './named-columns.ts';

// DuckDB spends about a millisecond on each file, which is as long as csv-parse takes for several KiB.
const SMALL_FILE_BYTES = 4096;
const MANY_FILES = 32;

export interface CsvFile extends SourceFile, Dialect {
  header: string[];
  isHeaderMultiline: boolean;
}

async function* skipLeadingLines(chunks: AsyncIterable<string>, lineCount: number): AsyncGenerator<string> {
  let remainder = '';
  for await (const chunk of chunks) {
    remainder += chunk;
    for (let end; lineCount > 0 && (end = /\r\n|\n|\r(?!$)/.exec(remainder)); lineCount--)
      remainder = remainder.slice(end.index + end[0].length);
    if (lineCount > 0) continue;
    yield remainder;
    remainder = '';
  }
}

function countLineBreaks(cells: string[]): number {
  return cells.reduce((sum, cell) => sum + (cell.match(/\r\n?|\n/g)?.length ?? 0), 0);
}

function buildParserOptions({ delimiter, padding }: Dialect, { quoting }: Format): Options {
  return {
    delimiter,
    quote: quoting === 'None' ? false : '"',
    ltrim: padding.after,
    rtrim: padding.before,
    record_delimiter: ['\r\n', '\n', '\r'],
    relax_column_count: true,
    relax_quotes: true,
    max_record_size: MAX_ROW_BYTES,
  };
}

/** Yields each non-empty record, with the line on which it starts. */
async function* readCsvRecords(
  file: SourceFile & Dialect,
  format: Format,
  maxRecords?: number,
): AsyncGenerator<[string[], number]> {
  let nextLine = file.skippedLineCount + 1;
  let columnCount: number | undefined;
  const options: Options = {
    ...buildParserOptions(file, format),
    raw: true,
    to: maxRecords,
    on_record: (parsed) => {
      const { record: cells, raw } = parsed as unknown as { record: string[]; raw: string };
      const line = nextLine;
      nextLine += 1 + countLineBreaks(cells);
      if (nextLine > line + 1)
        checkQuotes(raw, formatLocation(file, line), file.delimiter, format.quoting ? undefined : columnCount);
      columnCount ??= cells.length;
      return cells.some(Boolean) ? ([cells, line] as never) : null;
    },
  };
  try {
    const chunks = skipLeadingLines(readTextChunks(file, format), file.skippedLineCount);
    // Setting up streams costs more than parsing a small file.
    if (!isCompressed(file) && statSync(file.path).size <= SMALL_FILE_BYTES) {
      yield* parseSync((await Array.fromAsync(chunks)).join(''), options) as unknown as [string[], number][];
    } else yield* pipeline(Readable.from(chunks), parse(options), () => {});
  } catch (error) {
    if (!(error instanceof CsvError)) throw error;
    const location = `The row at ${formatLocation(file, nextLine)}`;
    if (error.code === 'CSV_MAX_RECORD_SIZE')
      throw createRowTooLargeError(location, 'Look for a quote that is never closed.');
    const cause =
      error.code === 'CSV_QUOTE_NOT_CLOSED' ? 'opens a quote that is never closed' : 'has text after a closing quote';
    throw new ValidationError('InvalidCSV', `${location} ${cause}. ${QUOTE_ADVICE}`, error.message);
  }
}

async function readHeader(file: SourceFile & Dialect, format: Format): Promise<string[]> {
  for await (const [cells] of readCsvRecords(file, format, 1)) return cells;
  return [];
}

/** Reads each file's dialect and header. */
export async function inspectCsv(sources: SourceFile[], format: Format, isTabSeparated: boolean): Promise<CsvFile[]> {
  const files: CsvFile[] = [];
  for (const source of sources) {
    const file = { ...source, ...(await detectDialect(source, format, isTabSeparated)) };
    const previous = files.at(-1);
    // A parser costs more than reading a small file, so a header that repeats is parsed once.
    if (
      previous?.headerLine === file.headerLine &&
      previous.delimiter === file.delimiter &&
      previous.padding.after === file.padding.after &&
      !previous.isHeaderMultiline
    ) {
      files.push({ ...previous, ...file });
      continue;
    }
    const cells = file.headerLine ? await readHeader(file, format) : [];
    if (cells.length === 0) {
      throw new ValidationError('EmptyFile', `${file.name} is empty. Even a table without rows needs a header.`);
    }
    checkColumnCount(cells.length, file.name);
    files.push({ ...file, header: cells.map((name) => name.trim()), isHeaderMultiline: countLineBreaks(cells) > 0 });
  }
  return files;
}

/** Whether csv-parse is faster and gives the same cells. Only DuckDB ignores a space outside a cell's quotes. */
function areManySmallFiles(files: CsvFile[]): boolean {
  if (files.length < MANY_FILES) return false;
  const totalBytes = files.reduce((sum, { path }) => sum + statSync(path).size, 0);
  if (totalBytes > files.length * SMALL_FILE_BYTES) return false;
  return !files.some(({ path, delimiter }) => hasSpaceOutsideQuotes(readFileSync(path, 'utf8'), delimiter));
}

/** Whether `readCsv` must check the file for a row of units or totals. Reads only the file's start and end. */
async function mayHaveAnnotationRow(file: CsvFile, format: Format): Promise<boolean> {
  const { delimiter, secondLine, isHeaderMultiline } = file;
  const lastRow = splitUnquotedCells(readLastLines(file).findLast((line) => /[^\s,;|"]/.test(line)) ?? '', delimiter);
  const mayHaveUnits =
    format.unitsRow !== 'Keep' && (isHeaderMultiline || mayBeUnitsRow(splitUnquotedCells(secondLine, delimiter)));
  const mayHaveTotals = format.totalsRow !== 'Keep' && mayBeTotalsRow(lastRow);
  // A parser costs more than reading a small file, so the lines alone rule out most files.
  if (!mayHaveUnits && !mayHaveTotals) return false;
  const [, ...rows] = await Array.fromAsync(readCsvRecords(file, format, UNITS_SAMPLE_ROWS + 1), ([cells]) => cells);
  return (mayHaveUnits && isUnitsRow(rows)) || (mayHaveTotals && mayBeTotalsRow(lastRow, rows[0]));
}

/** Uses DuckDB's reader, which is many times faster but accepts only regular UTF-8 files. Undefined for other files. */
export async function scanCsv(files: CsvFile[], format: Format): Promise<FileRelation | undefined> {
  const { header, delimiter } = files[0]!;
  const isRegular = (file: CsvFile): boolean =>
    file.skippedLineCount === 0 &&
    !file.padding.after &&
    isPlainUtf8(file, format) &&
    file.delimiter === delimiter &&
    isDeepStrictEqual(file.header, header);
  if (!header.every(Boolean) || !files.every(isRegular) || areManySmallFiles(files)) return undefined;
  for (const file of files) if (await mayHaveAnnotationRow(file, format)) return undefined;
  const cells = header.map((_, index) => `c${index}`);
  const quote = quoteLiteral(format.quoting === 'None' ? '' : '"');
  const scan = `read_csv([${files.map(({ path }) => quoteExactPath(path)).join(', ')}],
    columns = {${cells.map((cell) => `${cell}: 'VARCHAR'`).join(', ')}}, force_not_null = [${cells.map(quoteLiteral).join(', ')}],
    auto_detect = false, header = true, strict_mode = true, delim = ${quoteLiteral(delimiter)}, quote = ${quote}, escape = ${quote},
    compression = 'none', hive_partitioning = false, buffer_size = ${4 * 2 ** 20})`;
  const columns = deduplicateNames(header).map((name) => ({ name, type: 'VARCHAR' }));
  const isSuspect = format.quoting ? 'false' : cells.map((cell) => buildSuspectCellSql(cell, delimiter)).join(' OR ');
  const isFilled = cells.map((cell) => `${cell} <> ''`).join(' OR ');
  const from = `${scan} WHERE CASE WHEN ${isSuspect} THEN error('irregular') ELSE ${isFilled} END`;
  return { ...createPositionalRelation(columns, from), fileIndex: 'file_index' };
}

function createRaggedRowError(file: CsvFile, line: number, cellCount: number): ValidationError {
  return new ValidationError(
    'RaggedRow',
    `${formatLocation(file, line)} has ${cellCount} cells and the header has ${file.header.length}. Set format.raggedRows: Pad ` +
      'to accept that, format.delimiter if the separator is wrong, or format.skipLines if a title is above the header.',
  );
}

async function forEachDataRow(
  file: CsvFile,
  format: Format,
  onRow: (cells: string[], line: number) => void,
): Promise<void> {
  const { header } = file;
  const namedCount = header.findLastIndex(Boolean) + 1;
  let isHeader = true;
  for await (const [cells, line] of readCsvRecords(file, format)) {
    if (isHeader || (cells.length === 1 && namedCount > 1 && cells[0]!.trim() === '')) {
      isHeader = false;
      continue;
    }
    const filledCount = cells.findLastIndex(Boolean) + 1;
    if (cells.length < namedCount || filledCount > header.length) {
      if (format.raggedRows === 'Error') throw createRaggedRowError(file, line, cells.length);
      checkColumnCount(filledCount, formatLocation(file, line));
    }
    onRow(cells, line);
  }
}

/** Reads any CSV, and reports the line of every error. */
export async function readCsv(files: CsvFile[], format: Format, spool: Spool): Promise<FileRelation> {
  const collector = new NamedColumnCollector(spool);
  for (const [fileIndex, file] of files.entries()) {
    const addRow = collector.addFile(fileIndex, file.header);
    await copyDataRows((onRow) => forEachDataRow(file, format, onRow), addRow, format, `${file.name}, line`);
  }
  return collector.toRelation();
}
