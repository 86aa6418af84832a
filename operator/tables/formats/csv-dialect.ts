import { ValidationError } from '../../api/errors.ts';
import type { Format } from '../../api/v1alpha1/table.ts';
import { quoteLiteral } from '../sql.ts';
import { checkNotBinary, forEachLine, type SourceFile } from './file.ts';

const DELIMITERS = [',', ';', '\t', '|'];
export const SAMPLE_LINES = 10;

export interface Dialect {
  delimiter: string;
  /** The number of lines above the header. */
  skippedLineCount: number;
  /** Whether spaces after, and before, each delimiter are layout and not part of a cell. */
  padding: { after: boolean; before: boolean };
  /** The header's first line. Empty if the file has none. */
  headerLine: string;
  /** The next line that is not empty. */
  secondLine: string;
}

interface SampleLine {
  text: string;
  line: number;
}

function splitCells(line: string, delimiter: string): string[] {
  return line.replace(/"[^"]*("|$)/g, 'x').split(delimiter);
}

/** The cells of one line without a parser. A quoted cell loses its quotes and any delimiter in it. */
export function splitUnquotedCells(line: string, delimiter: string): string[] {
  return line.replace(/"([^"]*)"/g, (_, text: string) => text.replaceAll(delimiter, '')).split(delimiter);
}

function guessDelimiter(line: string): string {
  return DELIMITERS.reduce((best, next) =>
    splitCells(line, next).length > splitCells(line, best).length ? next : best,
  );
}

/**
 * Whether `first` has one non-empty cell and `linesBelow` have several. As a header, it would silently misparse the
 * file.
 */
function isTitle(first: string, linesBelow: string[], delimiter: string): boolean {
  const [firstCell, ...otherCells] = splitCells(first, delimiter);
  if (!firstCell || otherCells.some(Boolean)) return false;
  const lastRows = linesBelow.slice(-2).map((line) => splitCells(line, delimiter));
  if (otherCells.length > 0) return lastRows.some((cells) => cells.filter(Boolean).length > 1);
  return lastRows.length === 2 && lastRows[0]!.length > 1 && lastRows[0]!.length === lastRows[1]!.length;
}

/**
 * Whether `first` has empty cells between labels where `second` has none, as a spreadsheet saves merged cells above a
 * header.
 */
function isMergedCellRow(first: string, second: string, delimiter: string): boolean {
  const [labels, names] = [splitCells(first, delimiter), splitCells(second, delimiter)];
  // pandas writes leading empty cells for its index columns.
  const start = labels.findIndex(Boolean);
  return labels.filter((label, index) => index > start && !label && names[index]).length > 1;
}

function getAmbiguityReason(
  first: string,
  linesBelow: string[],
  delimiter: string,
  format: Format,
  hasEmptyLineBelow: boolean,
): string | undefined {
  if (hasEmptyLineBelow && isPadded(first, delimiter) && !isPadded(linesBelow[0]!, delimiter))
    return 'is punctuated like a sentence and has an empty line below it';
  const delimiters = format.delimiter ? [delimiter] : [delimiter, guessDelimiter(linesBelow.at(-1) ?? '')];
  const hasOneCell = splitCells(first, delimiter).filter(Boolean).length === 1;
  if (hasOneCell && delimiters.some((candidate) => isTitle(first, linesBelow, candidate)))
    return 'has one cell and the lines below have more';
  return isMergedCellRow(first, linesBelow[0] ?? '', delimiter)
    ? 'has blank cells where the next line has none'
    : undefined;
}

/** Whether a space follows each delimiter that has a cell after it, as in prose or in `id, text`. */
function isPadded(line: string, delimiter: string): boolean {
  const cells = splitCells(line, delimiter).slice(1).filter(Boolean);
  return cells.length > 0 && cells.every((cell) => cell.startsWith(' '));
}

/** The header and the first row must agree, because a space in only one of them can be part of a cell. */
function detectPadding(lines: string[], delimiter: string): Dialect['padding'] {
  const [header = '', firstRow = ''] = lines;
  // A quoted cell is no evidence against padding, because some writers omit the space before it.
  const isRowPadded = splitCells(firstRow.replaceAll('"', ' "'), delimiter)
    .slice(1)
    .every((cell) => /^( |$)/.test(cell));
  const after = delimiter !== '\t' && delimiter !== ' ' && isPadded(header, delimiter) && isRowPadded;
  const endsInSpaces = (line: string): boolean =>
    splitCells(line, delimiter)
      .slice(0, -1)
      .every((cell) => /( |^)$/.test(cell));
  return { after, before: after && endsInSpaces(header) && endsInSpaces(firstRow) };
}

/** The header's index in `sample` if only title lines and then an empty line are above it, and otherwise 0. */
function findHeaderBelowTitle(sample: SampleLine[], chooseDelimiter: (line: string) => string): number {
  const texts = sample.map(({ text }) => text);
  const firstDelimiter = chooseDelimiter(texts[0] ?? '');
  const countCells = (text: string, delimiter: string): number => splitCells(text, delimiter).length;
  const countFilled = (text: string, delimiter: string): number => splitCells(text, delimiter).filter(Boolean).length;
  const firstWidth = countCells(texts[0] ?? '', firstDelimiter);
  const isFirstHeader =
    countFilled(texts[0] ?? '', firstDelimiter) > 1 && countCells(texts[1] ?? '', firstDelimiter) === firstWidth;
  if (isFirstHeader) return 0;
  const headerIndex = sample.findIndex(({ text, line }, index) => {
    const next = sample[index + 1];
    if (index === 0 || line === sample[index - 1]!.line + 1 || next?.line !== line + 1) return false;
    const delimiter = chooseDelimiter(text);
    const names = splitCells(text, delimiter).filter(Boolean);
    // "Smith, John" and "12,5" are more likely cells of a table with one column.
    const isHeader =
      names.length > 1 &&
      names.every((name) => /\p{L}/u.test(name)) &&
      !(delimiter === ',' && isPadded(text, delimiter));
    const isTitleLine = (above: string): boolean =>
      countFilled(above, delimiter) === 1 ||
      (delimiter === ',' && isPadded(above, delimiter) && countCells(above, delimiter) < names.length);
    return isHeader && countCells(next.text, delimiter) > 1 && texts.slice(0, index).every(isTitleLine);
  });
  return Math.max(headerIndex, 0);
}

/** Whether `sample` starts with a padded block such as `Report,May,,`, followed by an empty line and a wider row of names. */
function hasWiderHeaderBelow(sample: SampleLine[], delimiter: string): boolean {
  const index = sample.findIndex(({ line }, position) => position > 0 && line > sample[position - 1]!.line + 1);
  // An empty line after a quote may be inside a cell.
  if (index < 0 || sample.slice(0, index).some(({ text }) => text.includes('"'))) return false;
  const rows = sample.slice(0, index + 1).map(({ text }) => splitCells(text, delimiter));
  const names = rows.pop()!;
  const lastNameIndex = names.findLastIndex(Boolean);
  return (
    names.every((name) => !name || /\p{L}/u.test(name)) &&
    rows.every((cells) => cells.length > lastNameIndex && cells.findLastIndex(Boolean) < lastNameIndex)
  );
}

/** `locationPrefix` precedes the line number, as in "a.csv, line". */
export function createAmbiguousHeaderError(locationPrefix: string, line: number, cause: string): ValidationError {
  return new ValidationError(
    'AmbiguousHeader',
    `${locationPrefix} ${line} ${cause}, so it looks like a title. ` +
      `Set format.skipLines to the number of lines above the header (${line - 1} if this is the header).`,
  );
}

/** The header's index in `sample`, which holds the first non-empty lines after `format.skipLines`. */
export function findHeader(
  sample: SampleLine[],
  format: Format,
  chooseDelimiter: (line: string) => string,
  locationPrefix: string,
): number {
  if (format.skipLines !== undefined || sample.length === 0) return 0;
  const headerIndex = findHeaderBelowTitle(sample, chooseDelimiter);
  const { text, line } = sample[headerIndex]!;
  const linesBelow = sample.slice(headerIndex + 1);
  const hasEmptyLineBelow = (linesBelow[0]?.line ?? 0) > line + 1;
  const textsBelow = linesBelow.map((below) => below.text);
  const delimiter = chooseDelimiter(text);
  const cause = hasWiderHeaderBelow(sample.slice(headerIndex), delimiter)
    ? 'has fewer cells than a row of names below an empty line'
    : getAmbiguityReason(text, textsBelow, delimiter, format, hasEmptyLineBelow);
  if (cause) throw createAmbiguousHeaderError(locationPrefix, line, cause);
  return headerIndex;
}

export async function detectDialect(file: SourceFile, format: Format, isTabSeparated: boolean): Promise<Dialect> {
  let declaredDelimiter = format.delimiter;
  const sample: SampleLine[] = [];
  await forEachLine(file, format, (text, line) => {
    if (line <= (format.skipLines ?? 0)) return true;
    // Excel reads and writes a first line such as "sep=;".
    if (line === 1 && /^sep=.$/.test(text)) declaredDelimiter ??= text.at(-1);
    else if (/[^\s,;|]/.test(text)) sample.push({ text, line });
    return sample.length < SAMPLE_LINES;
  });
  const chooseDelimiter = (line: string): string => declaredDelimiter ?? (isTabSeparated ? '\t' : guessDelimiter(line));
  const firstLine = sample[0]?.text ?? '';
  checkNotBinary(file.name, firstLine.replaceAll(chooseDelimiter(firstLine), ''));
  sample.splice(0, findHeader(sample, format, chooseDelimiter, `${file.name}, line`));
  const lines = sample.map(({ text }) => text);
  const [first = '', secondLine = ''] = lines;
  const skippedLineCount = (sample[0]?.line ?? 1) - 1;
  const delimiter = chooseDelimiter(first);
  return { delimiter, skippedLineCount, padding: detectPadding(lines, delimiter), headerLine: first, secondLine };
}

export const QUOTE_ADVICE: string =
  'If quotes in this file are text, set format.quoting: None. Otherwise quote the whole cell and double each quote in it.';

// The characters of a first cell such as 17, T-17 or 2024-01-31, which ends in a digit.
const KEY_PATTERN = String.raw`[\w.:/-]*\d`;
const KEY = new RegExp(`^${KEY_PATTERN}$`);

function escapeCharacter(character: string): string {
  return /[ -~]/.test(character) && /\W/.test(character) ? `\\${character}` : character;
}

/** Whether a space is between a quote and the start or end of a cell. It also matches some text inside quotes. */
export function hasSpaceOutsideQuotes(text: string, delimiter: string): boolean {
  const separator = escapeCharacter(delimiter);
  return new RegExp(`(^|${separator}) +"|" +(${separator}|$)`, 'm').test(text);
}

/** Whether each cell of `record` that starts with a quote and spans lines also ends with its closing quote. */
function hasValidQuotes(record: string, delimiter: string): boolean {
  const separators = `${escapeCharacter(delimiter)}\\r\\n`;
  const quotedCell = new RegExp(`(?<=^|[${separators}]) *"([^"]*(?:""[^"]*)*)"( *[^ ${separators}])?`, 'g');
  return record.matchAll(quotedCell).every(([, content, trailingText]) => !trailingText || !/[\r\n]/.test(content!));
}

/**
 * Two stray quotes can form a valid cell. The indication is that each line of the record is a whole row by itself. Prose has
 * commas by chance, so with any delimiter but a tab the lines must also start with keys of the same form.
 */
function containsWholeRows(record: string, delimiter: string, columnCount: number): boolean {
  const rows = record
    .split(/[\r\n]+/)
    .filter(Boolean)
    .map((line) => line.split(delimiter));
  if (columnCount < 2 || rows.length < 2 || rows.some(({ length }) => length !== columnCount)) return false;
  if (delimiter === '\t') return true;
  const keyForms = new Set(rows.map(([key]) => KEY.test(key!) && key!.replace(/\d+/g, '0')));
  return keyForms.size === 1 && !keyForms.has(false);
}

/** A condition that is true for at least those cells that `checkQuotes` can reject although their quotes are valid. */
export function buildSuspectCellSql(cell: string, delimiter: string): string {
  const separator = escapeCharacter(delimiter);
  const pattern = delimiter === '\t' ? '\\t' : `[\\r\\n]${KEY_PATTERN}${separator}[^\\r\\n]*$`;
  return `((contains(${cell}, chr(10)) OR contains(${cell}, chr(13))) AND regexp_matches(${cell}, ${quoteLiteral(pattern)}))`;
}

/**
 * Rejects a record of several lines in which a stray quote has joined rows. `columnCount` is undefined if only invalid
 * quotes count.
 */
export function checkQuotes(
  record: string,
  location: string,
  delimiter: string,
  columnCount: number | undefined,
): void {
  if (!hasValidQuotes(record, delimiter)) {
    throw new ValidationError(
      'InvalidCSV',
      `The row at ${location} opens a quote that ends in the middle of a cell on a later line. ${QUOTE_ADVICE}`,
    );
  }
  if (columnCount !== undefined && containsWholeRows(record, delimiter, columnCount)) {
    throw new ValidationError(
      'AmbiguousQuote',
      `The row at ${location} opens a quote around lines that look like rows of their own. ` +
        'Set format.quoting: None if they are rows, or format.quoting: Standard if they are one cell.',
    );
  }
}
