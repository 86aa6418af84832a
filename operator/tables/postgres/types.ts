import { type FieldDef, types } from 'pg';

const {
  BOOL,
  BYTEA,
  DATE,
  FLOAT4,
  FLOAT8,
  INT2,
  INT4,
  INT8,
  JSON: JSON_TYPE,
  JSONB,
  NUMERIC,
  TIME,
  TIMESTAMP,
  TIMESTAMPTZ,
} = types.builtins;
const TEXT_ARRAY = 1009;
const MAX_DECIMAL_DIGITS = 38;
// A numeric's type modifier is ((precision << 16) | scale) + 4, with the scale as 11 signed bits.
const TYPE_MODIFIER_OFFSET = 4;
const MAX_POSITIVE_SCALE = 1000;

/** Converts a column from PostgreSQL's text form to text that DuckDB casts to `getType()` without loss. */
export interface ColumnReader {
  convert?: (text: string) => string;
  /** Valid after the last row. */
  getType(): string;
  buildSql?(cellSql: string): string;
}

const COLUMN_TYPES: Record<number, string> = {
  [BOOL]: 'BOOLEAN',
  [INT2]: 'BIGINT',
  [INT4]: 'BIGINT',
  [INT8]: 'BIGINT',
  [FLOAT4]: 'DOUBLE',
  [FLOAT8]: 'DOUBLE',
  [JSON_TYPE]: 'JSON',
  [JSONB]: 'JSON',
  [TIME]: 'TIME',
  [DATE]: 'DATE',
  [TIMESTAMP]: 'TIMESTAMP',
  [TIMESTAMPTZ]: 'TIMESTAMP WITH TIME ZONE',
};

function isFiniteNumber(text: string): boolean {
  return /\d$/.test(text);
}

/** DuckDB marks the era after the date, and PostgreSQL after the time. */
function convertEra(text: string): string {
  return text.endsWith(' BC') ? text.replace(/^(\S+)(.*) BC$/, '$1 (BC)$2') : text;
}

/** DECIMAL if every value fits in 38 digits, and otherwise JSON, whose numbers keep any count of digits. */
function createNumericReader(typeModifier: number): ColumnReader {
  const modifier = Math.max(typeModifier - TYPE_MODIFIER_OFFSET, 0);
  const [declaredPrecision, declaredScale] = [modifier >> 16, modifier & 0x7ff];
  let scale = declaredScale <= MAX_POSITIVE_SCALE ? declaredScale : 0;
  let integerDigits = 0;
  return {
    convert(text) {
      if (!isFiniteNumber(text)) {
        integerDigits = Infinity;
        return JSON.stringify(text);
      }
      const pointIndex = text.indexOf('.');
      if (pointIndex >= 0) scale = Math.max(scale, text.length - pointIndex - 1);
      integerDigits = Math.max(integerDigits, (pointIndex < 0 ? text.length : pointIndex) - Number(text[0] === '-'));
      return text;
    },
    getType() {
      if (integerDigits + scale > MAX_DECIMAL_DIGITS) return 'JSON';
      const precision = declaredPrecision ? Math.max(declaredPrecision, integerDigits + scale) : MAX_DECIMAL_DIGITS;
      return `DECIMAL(${Math.min(precision, MAX_DECIMAL_DIGITS)},${scale})`;
    },
  };
}

type ArrayText = string | null | ArrayText[];

/** Formats each element as a cell of its type is formatted in JSON. */
function createArrayReader(elementTypeId: number): ColumnReader {
  const parseArray = types.getTypeParser(TEXT_ARRAY as never) as (text: string) => ArrayText;
  const type = elementTypeId === (NUMERIC as number) ? 'DOUBLE' : (COLUMN_TYPES[elementTypeId] ?? '');
  const formatElement = (element: ArrayText): string => {
    if (element === null) return 'null';
    if (Array.isArray(element)) return `[${element.map(formatElement).join(',')}]`;
    if (type === 'BOOLEAN') return String(element === 't');
    if (type === 'JSON' || ((type === 'BIGINT' || type === 'DOUBLE') && isFiniteNumber(element))) return element;
    if (type.startsWith('TIMESTAMP')) return JSON.stringify(element.replace(' ', 'T').replace(/\+00$/, 'Z'));
    if (elementTypeId === (BYTEA as number)) return `"${Buffer.from(element.slice(2), 'hex').toString('base64')}"`;
    return JSON.stringify(element);
  };
  return { convert: (text) => formatElement(parseArray(text)), getType: () => 'JSON' };
}

/** `elementTypeId` is set for an array. A type with no counterpart, such as uuid or an enum, stays text. */
export function createColumnReader({ dataTypeID, dataTypeModifier }: FieldDef, elementTypeId?: number): ColumnReader {
  if (elementTypeId !== undefined) return createArrayReader(elementTypeId);
  if (dataTypeID === (NUMERIC as number)) return createNumericReader(dataTypeModifier);
  if (dataTypeID === (BYTEA as number))
    return { getType: () => 'BLOB', buildSql: (cell) => `unhex(substr(${cell}, 3))` };
  const type = COLUMN_TYPES[dataTypeID] ?? 'VARCHAR';
  return { getType: () => type, convert: /^(DATE|TIMESTAMP)/.test(type) ? convertEra : undefined };
}

const POSTGRES_TYPES: Record<string, string> = {
  BIGINT: 'bigint',
  BLOB: 'bytea',
  BOOLEAN: 'boolean',
  DATE: 'date',
  DOUBLE: 'double precision',
  JSON: 'jsonb',
  TIME: 'time',
  TIMESTAMP: 'timestamp',
  'TIMESTAMP WITH TIME ZONE': 'timestamptz',
};

/** The type of a column in a new table. Nanoseconds are text, because PostgreSQL would round them. */
export function getPostgresType(type: string): string {
  return /^DECIMAL\(\d+, ?\d+\)$/.test(type) ? type : (POSTGRES_TYPES[type] ?? 'text');
}
