import { format, getFormatDateInfo, isDateFormat, isValidFormat, TOKEN_DURATION, tokenize } from 'numfmt';

export type NumberFormatter = (value: number) => string;

const MAX_PATTERN_LENGTH = 255;
// The locale in `[$€-407]` does not change the separators that Excel displays.
const CURRENCY_LOCALE = /(?<=\[\$[^\]-]+)-[^\]]*/g;
const ISO_PATTERNS = { date: 'yyyy-mm-dd', datetime: 'yyyy-mm-dd"T"hh:mm:ss', time: 'hh:mm:ss' };

/** Excel shows 15 significant digits, so 0.1 + 0.2 is 0.3. It abbreviates more only to fit a column's width. */
export function formatGeneral(value: number): string {
  const text = String(value);
  return text.length <= 15 || Number.isSafeInteger(value) ? text : String(Number(value.toPrecision(15)));
}

/** The ISO 8601 counterpart of a date or time format. Undefined for a number or a duration, such as `[h]:mm`. */
function getIsoPattern(pattern: string): string | undefined {
  if (!isDateFormat(pattern) || tokenize(pattern).some(({ type }) => type === TOKEN_DURATION)) return undefined;
  const { type, hours } = getFormatDateInfo(pattern);
  if (type === 'none' || (type === 'time' && !hours)) return undefined;
  return ISO_PATTERNS[type] + (type !== 'date' && /s\.0/i.test(pattern) ? '.000' : '');
}

/** Returns the function that gives the displayed text of a number with the format `pattern`. */
export function createNumberFormatter(pattern: string, epoch1904: boolean): NumberFormatter {
  if (/^(General|@)?$/i.test(pattern) || pattern.length > MAX_PATTERN_LENGTH || !isValidFormat(pattern))
    return formatGeneral;
  const effectivePattern = getIsoPattern(pattern) ?? pattern.replace(CURRENCY_LOCALE, '');
  const options = { epoch1904, dateSpanLarge: false, nbsp: false };
  // Accounting formats pad with spaces for alignment.
  return (value) => format(effectivePattern, value, options).trim();
}
