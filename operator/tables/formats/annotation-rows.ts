// An annotation row describes the columns and is not a record: units below the header, or totals in the last row.
import { ValidationError } from '../../api/errors.ts';
import type { Format } from '../../api/v1alpha1/table.ts';

/** Calls `onRow` with each non-empty row below the header. `cells` may be sparse. */
export type RowReader = (onRow: (cells: string[], line: number) => void) => Promise<void>;

interface NumberedRow {
  cells: string[];
  line: number;
}

/** The first row and the rows that show which columns are numeric. */
export const UNITS_SAMPLE_ROWS = 20;
const MAX_CELL_LENGTH = 40;
const MAX_RELATIVE_ROUNDING_ERROR = 0.001;
const DECIMAL_MARKS = ['.', ','];

const NUMBER = /^[-+−(\p{Sc}\s]*(\.?\d[\d.,'\s]*(?:e[-+]?\d+)?)[)%\p{Sc}\s]*$/iu;
const DASH = /^\p{Sc}?\s*[-–—]+$/u;
const TOTALS_LABEL =
  /^((grand |overall )?totals?|sum|total g[eé]n[eé]ral|totaal|totale|totalt|summe|gesamt(summe|ergebnis)?|summa|suma|razem|итого|合計|合计|总计|総計|합계)( ?\(.*\))? ?:?$/iu;
const UNITS_LABEL = /^(units?:?|[ymdhs]{2,4}([-/.: ][ymdhs]{2,4})+)$/i;
const UNIT_SYMBOL =
  /^([nµμumcdhkMGT]?(m|g|s|l|L|Wh?|V|A|J|N|Pa|Hz|B|bar|mol|cal)|[KMG]iB|KB|[htdK]|°[CF]?|[%‰]|\p{Sc})$/u;
const UNIT_WORD =
  /^(deg ?[cf]?|(sec|second|min|minute|hr|hour|day|week|month|yr|year|lb|pc|piece|unit|item|byte|mile|meter|metre|gram|ton|tonne|liter|litre|dollar|euro|thousand|million)s?|oz|ft|mi|gal|mph|rpm|psi|pp[mb]|bpm|mmhg|db|percent|count)$/i;

function isNumber(cell: string): boolean {
  return cell.length <= MAX_CELL_LENGTH && NUMBER.test(cell);
}

/** Whether `cell` is a unit or a currency, such as `kg`, `[m/s²]` or `(EUR)`. */
function isUnit(cell: string): boolean {
  const text = cell.replace(/^[[(](.*)[\])]$/, '$1');
  // These would parse as newtons per ampere and nanoamperes.
  if (/^n\/?a$/i.test(text)) return false;
  if (/^[A-Z]{3}$/.test(text) && Intl.supportedValuesOf('currency').includes(text)) return true;
  return text
    .split(/[/·]/)
    .map((factor) => factor.replace(/\^?[23²³]$/, ''))
    .every((factor) => UNIT_SYMBOL.test(factor) || UNIT_WORD.test(factor));
}

function trimCells(cells: string[]): string[] {
  return Array.from(cells, (cell: string | undefined) => cell?.trim() ?? '');
}

/** Whether `cells` is empty in a column in which `dataRow` has text. */
function omitsText(cells: string[], dataRow: string[]): boolean {
  return trimCells(dataRow).some((cell, index) => cell && !isNumber(cell) && !cells[index]?.trim());
}

/** A necessary condition of `isUnitsRow` that needs no other row. */
export function mayBeUnitsRow(cells: string[]): boolean {
  const texts = trimCells(cells);
  return (
    texts.every((text) => text.length <= MAX_CELL_LENGTH && !isNumber(text)) &&
    texts.some((text) => DASH.test(text) || isUnit(text))
  );
}

/** Whether the first of `rows` has a unit above a numeric column, and no data in any other column. */
export function isUnitsRow([cells, ...rowsBelow]: string[][]): boolean {
  if (!cells || !mayBeUnitsRow(cells)) return false;
  const isNumericColumn = (index: number): boolean => {
    const values = rowsBelow.flatMap((row) => row[index]?.trim() || []);
    return values.filter(isNumber).length > values.length / 2 && !values.some(isUnit);
  };
  const texts = trimCells(cells);
  const units = texts.filter((text, index) => text && isNumericColumn(index));
  const hasData = texts.some(
    (text, index) => text && !isNumericColumn(index) && !DASH.test(text) && !UNITS_LABEL.test(text),
  );
  if (hasData || units.length === 0) return false;
  // A dash means "no unit", but also "no value", so it counts only if the row lacks the text that all the others have.
  return (
    units.some(isUnit) || (units.every((text) => DASH.test(text)) && rowsBelow.every((row) => omitsText(cells, row)))
  );
}

/** Whether `cells` has only numbers and a label such as "Total", or omits the text of `firstRow` instead of a label. */
export function mayBeTotalsRow(cells: string[], firstRow?: string[]): boolean {
  const texts = trimCells(cells).filter((text) => text && !DASH.test(text));
  const labels = texts.filter((text) => !isNumber(text));
  if (labels.length === texts.length || !labels.every((label) => TOTALS_LABEL.test(label))) return false;
  return labels.length > 0 || (!cells[0]?.trim() && (!firstRow || omitsText(cells, firstRow)));
}

/** A cell that `isNumber` accepts, as text for `Number`. It is "NaN" if the cell uses the other decimal mark. */
function normalizeNumber(cell: string, decimalMark: string): string {
  const text = NUMBER.exec(cell)![1]!.replace(/['\s]/g, '');
  const groups = text.split(decimalMark === '.' ? ',' : '.');
  if (groups.length > 1 && !/^\d{3}(?!\d)/.test(groups.at(-1)!)) return 'NaN';
  const digits = groups.join('');
  return `${/^\D*[-−(]/.test(cell) ? '-' : ''}${digits.replace(',', '.')}`;
}

/** Whether the numbers in `lastRow` are the sums of the rows above, under either decimal mark. Reads the rows again. */
async function hasColumnSums(lastRow: NumberedRow, firstRow: string[], readRows: RowReader): Promise<boolean> {
  const texts = trimCells(lastRow.cells);
  const candidates = DECIMAL_MARKS.map((decimalMark) =>
    texts.flatMap((text, index) =>
      isNumber(text) ? [{ index, decimalMark, total: normalizeNumber(text, decimalMark), sum: 0, termCount: 0 }] : [],
    ),
  );
  const allColumns = candidates.flat();
  await readRows((cells, line) => {
    if (line === lastRow.line) return;
    for (const column of allColumns) {
      const cell = cells[column.index];
      const value = cell && isNumber(cell) ? Number(normalizeNumber(cell, column.decimalMark)) : 0;
      if (!value) continue;
      column.sum += value;
      column.termCount++;
    }
  });
  // A sum of one term is only a repeated value, so it needs both other indications.
  const minTermCount = texts.some((text) => TOTALS_LABEL.test(text)) && omitsText(texts, firstRow) ? 1 : 2;
  return candidates.some((columns) => {
    const matches = columns.filter(({ total, sum, termCount }) => {
      // A spreadsheet adds the exact values and saves the rounded ones.
      const roundingError = ((termCount + 1) / 2) * 10 ** -(total.split('.')[1]?.length ?? 0);
      const tolerance = Math.min(roundingError, MAX_RELATIVE_ROUNDING_ERROR * Math.abs(sum));
      return termCount >= minTermCount && Math.abs(Number(total) - sum) <= tolerance;
    });
    // Other columns may hold averages. A small number can equal a sum by chance, so it needs most columns to agree.
    return (
      matches.length > columns.length / 2 || matches.some(({ total }) => /[1-9](\.?\d){2}/.test(String(Number(total))))
    );
  });
}

function createAmbiguousRowError(location: string, cause: string, field: 'unitsRow' | 'totalsRow'): ValidationError {
  return new ValidationError(
    'AmbiguousRow',
    `${location} ${cause}. Set format.${field} to Skip to omit it, or to Keep to load it as data.`,
  );
}

/**
 * Passes the rows of one file to `addRow`, and applies `format.unitsRow` and `format.totalsRow`. `locationPrefix`
 * precedes the line number, as in "a.csv, line".
 */
export async function copyDataRows(
  readRows: RowReader,
  addRow: (cells: string[]) => void,
  { unitsRow, totalsRow }: Format,
  locationPrefix: string,
): Promise<void> {
  let sample: NumberedRow[] | undefined = [];
  let firstRow: string[] | undefined;
  let lastRow: NumberedRow | undefined;
  // Each row is added when the next one arrives, so that the last can still be omitted.
  const enqueueRow = (row: NumberedRow): void => {
    if (lastRow) addRow(lastRow.cells);
    firstRow ??= row.cells;
    lastRow = row;
  };
  const flushSample = (rows: NumberedRow[]): void => {
    sample = undefined;
    if (unitsRow !== 'Keep' && isUnitsRow(rows.map(({ cells }) => cells))) {
      const location = `${locationPrefix} ${rows.shift()!.line}`;
      if (!unitsRow)
        throw createAmbiguousRowError(location, 'looks like a row of units above columns of numbers', 'unitsRow');
    }
    rows.forEach(enqueueRow);
  };
  await readRows((cells, line) => {
    if (!sample) enqueueRow({ cells, line });
    else if (sample.push({ cells, line }) === UNITS_SAMPLE_ROWS) flushSample(sample);
  });
  if (sample) flushSample(sample);
  if (!firstRow || !lastRow) return;
  const isTotalsRow =
    totalsRow !== 'Keep' &&
    mayBeTotalsRow(lastRow.cells, firstRow) &&
    (await hasColumnSums(lastRow, firstRow, readRows));
  if (!isTotalsRow) addRow(lastRow.cells);
  else if (!totalsRow) {
    const cause = 'looks like a row of totals, because it has the sum of a column above it';
    throw createAmbiguousRowError(`${locationPrefix} ${lastRow.line}`, cause, 'totalsRow');
  }
}
