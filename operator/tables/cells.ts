import type { Column } from '../api/v1alpha1/table.ts';
import { type Json, parseExact, type Row } from '../common/json.ts';
import { type Field, quoteLiteral } from './sql.ts';

/** A row as it passes between JavaScript and DuckDB: each cell is the text that casts to its column's type. */
export type Cells = (string | null)[];

export const VECTOR_TYPE = 'FLOAT[]';

const STORABLE_TYPE =
  /^(VARCHAR|BLOB|BIGINT|DOUBLE|BOOLEAN|JSON|DATE|TIME|TIMESTAMP(_NS| WITH TIME ZONE)?|DECIMAL\(\d+, ?\d+\))$/;

/** Casts a field to one of the types that round-trip through Parquet and JSON unchanged. */
export function toStorableField({ name, type, sql }: Field): Field {
  const castTo = (storedType: string, value: string = sql): Field => ({
    name,
    type: storedType,
    sql: `CAST(${value} AS ${storedType})`,
  });
  if (STORABLE_TYPE.test(type)) return { name, type, sql };
  if (/^FLOAT\[\d*\]$/.test(type)) return castTo(VECTOR_TYPE);
  if (/\]$|^(STRUCT|TUPLE|MAP|UNION|VARIANT)/.test(type)) return castTo('JSON', buildNestedJsonSql(type, sql));
  if (/^(U?(TINYINT|SMALLINT|INTEGER))$/.test(type)) return castTo('BIGINT');
  if (/^(UBIGINT|U?HUGEINT)$/.test(type)) return castTo('DECIMAL(38,0)');
  if (/^TIMESTAMP_M?S$/.test(type)) return castTo('TIMESTAMP');
  // Through text, 0.1 stays 0.1 and does not become 0.10000000149.
  if (type === 'FLOAT') return castTo('DOUBLE', `${sql}::VARCHAR`);
  return castTo('VARCHAR');
}

/** Whether DuckDB's JSON encoding of the column's cells is the same as this module's. */
export function hasPlainType({ type }: Column): boolean {
  return /^(VARCHAR|BIGINT|BOOLEAN)$/.test(type);
}

/** A binary cell is base64 in a row, which a model cannot interpret. */
export function isBinary({ type }: Column): boolean {
  return type === 'BLOB';
}

/** UTF-8 cannot encode a lone surrogate, so each becomes U+FFFD. */
export function toJsonText(value: Json): string {
  const text = JSON.stringify(value);
  return text.includes('\\ud')
    ? text.replace(/\\\\|\\ud[89a-f]../g, (escape) => (escape.length > 2 ? '\ufffd' : escape))
    : text;
}

export function toPlainText(value: Json): string {
  return typeof value === 'string' ? value.toWellFormed() : toJsonText(value);
}

function toDoubleText(value: Json): string {
  return Object.is(value, -0) ? '-0.0' : toPlainText(value);
}

/** A BLOB is base64 in a row, and has `\xFF` escapes in the text that DuckDB casts. */
function encodeBlob(base64: Json): string {
  return Buffer.from(base64 as string, 'base64')
    .toString('hex')
    .replace(/../g, '\\x$&');
}

function decodeBlob(text: string): string {
  const latin1 = text.replace(/\\x(..)/g, (_, hex: string) => String.fromCharCode(Number.parseInt(hex, 16)));
  return Buffer.from(latin1, 'latin1').toString('base64');
}

const ENCODERS: Record<string, (value: Json) => string> = { JSON: toJsonText, DOUBLE: toDoubleText, BLOB: encodeBlob };

export function createRowEncoder(columns: Column[]): (row: Row) => Cells {
  const encoders = columns.map(({ name, type }) => {
    const encode = ENCODERS[type] ?? toPlainText;
    const isPrototypeKey = name in Object.prototype;
    return (row: Row): string | null => {
      const value = isPrototypeKey && !Object.hasOwn(row, name) ? null : row[name];
      return value == null ? null : encode(value);
    };
  });
  return (row) => encoders.map((encode) => encode(row));
}

/** DuckDB's JSON may hold NaN, infinities and trailing commas. The first two become text, as in a DOUBLE column. */
function parseLenientJson(text: string): Json {
  try {
    return parseExact(text);
  } catch {
    const normalizeToken = (token: string): string =>
      token === ',' ? '' : token.startsWith('"') ? token : `"${token.toLowerCase().replace('infinity', 'inf')}"`;
    return parseExact(text.replace(/"(?:\\.|[^"\\])*"|-?(?:nan|inf(?:inity)?)|,(?=\s*[\]}])/gi, normalizeToken));
  }
}

function getDecoder(type: string): (text: string) => Json {
  if (type === 'JSON') return parseLenientJson;
  if (type === VECTOR_TYPE) return (text) => parseLenientJson(text.replaceAll('NULL', 'null'));
  if (type === 'BLOB') return decodeBlob;
  if (type === 'BIGINT' || type === 'BOOLEAN') return parseExact;
  // JSON has no NaN or infinity, so they stay text.
  if (type === 'DOUBLE') return (text) => (Number.isFinite(Number(text)) ? Number(text) : text);
  if (type.startsWith('DECIMAL')) return (text) => parseExact(text.replace(/^(-?)\./, '$10.'));
  if (type.startsWith('TIMESTAMP')) return (text) => text.replace(/(?<=\d) (?=\d)/, 'T').replace(/\+00$/, 'Z');
  return (text) => text;
}

/** Reads the first `columns.length` cells. */
export function createRowDecoder(columns: Column[]): (cells: Cells) => Row {
  const names = columns.map(({ name }) => name);
  const decoders = columns.map(({ type }) => getDecoder(type));
  // Copying `nullRow` is fast, and makes "__proto__" an ordinary own property.
  const nullRow: Row = Object.fromEntries(names.map((name) => [name, null]));
  return (cells) => {
    const row = { ...nullRow };
    for (let index = 0; index < names.length; index++) {
      const cell = cells[index];
      if (cell != null) row[names[index]!] = decoders[index]!(cell);
    }
    return row;
  };
}

/** Splits the arguments of a type such as `STRUCT("a" INTEGER, "b" DECIMAL(4,2))` at its top-level commas. */
function splitTypeArguments(type: string): string[] {
  const typeArguments = [''];
  let depth = 0;
  for (const [token] of type.slice(type.indexOf('(') + 1, -1).matchAll(/"[^"]*"|'[^']*'|[^]/g)) {
    if (token === '(') depth++;
    if (token === ')') depth--;
    if (token === ',' && depth === 0) typeArguments.push('');
    else typeArguments[typeArguments.length - 1] += token;
  }
  return typeArguments.map((argument) => argument.trim());
}

/** The text of a scalar that DuckDB's JSON formats differently from a top-level cell, and whether JSON needs it quoted. */
function convertScalar(type: string, sql: string): { text: string; isString: boolean } | undefined {
  if (type === 'BLOB') return { text: `base64(${sql})`, isString: true };
  if (type === 'FLOAT') return { text: `to_json(${sql}::VARCHAR::DOUBLE)::VARCHAR`, isString: false };
  if (type.startsWith('DECIMAL'))
    return { text: `regexp_replace(${sql}::VARCHAR, '^(-?)\\.', '\\10.')`, isString: false };
  if (!type.startsWith('TIMESTAMP')) return undefined;
  return {
    text: `regexp_replace(regexp_replace(${sql}::VARCHAR, '(\\d) (\\d)', '\\1T\\2'), '\\+00$', 'Z')`,
    isString: true,
  };
}

function buildMemberSql(sql: string, converted: string | undefined): string {
  return `coalesce(${converted ?? `to_json(${sql})::VARCHAR`}, 'null')`;
}

/**
 * An expression for the JSON text of `sql`, in which each nested value is formatted as a top-level cell is.
 * Undefined if a cast to JSON already gives that. `depth` keeps the parameters of nested lambdas apart.
 */
function buildNestedJsonSql(type: string, sql: string, depth: number = 0): string | undefined {
  const item = `item${depth}`;
  const joinItems = (open: string, list: string, itemSql: string, close: string): string =>
    `('${open}' || array_to_string(list_transform(${list}, lambda ${item}: ${itemSql}), ',') || '${close}')`;

  if (type.endsWith(']')) {
    const converted = buildNestedJsonSql(type.slice(0, type.lastIndexOf('[')), item, depth + 1);
    return converted && joinItems('[', sql, buildMemberSql(item, converted), ']');
  }
  if (type.startsWith('MAP(')) {
    const [keyType, valueType] = splitTypeArguments(type) as [string, string];
    const [key, value] = [`${item}['key']`, `${item}['value']`];
    const keyText = /[\])]$/.test(keyType) ? undefined : convertScalar(keyType, key)?.text;
    const converted = buildNestedJsonSql(valueType, value, depth + 1);
    const entry = `to_json(${keyText ?? `${key}::VARCHAR`})::VARCHAR || ':' || ${buildMemberSql(value, converted)}`;
    return (keyText ?? converted) && joinItems('{', `map_entries(${sql})`, entry, '}');
  }
  if (/^(STRUCT|TUPLE)\(/.test(type)) {
    const isStruct = type.startsWith('STRUCT');
    const members = splitTypeArguments(type)
      .filter(Boolean)
      .map((member, index) => {
        const quotedName = isStruct ? /^(?:"[^"]*")+/.exec(member)![0] : '';
        const name = quotedName.slice(1, -1).replaceAll('""', '"');
        const value = `struct_extract_at(${sql}, ${index + 1})`;
        const converted = buildNestedJsonSql(member.slice(quotedName.length).trim(), value, depth);
        const prefix = `${index > 0 ? ',' : ''}${isStruct ? `${JSON.stringify(name)}:` : ''}`;
        return { converted, sql: `${quoteLiteral(prefix)}, ${buildMemberSql(value, converted)}` };
      });
    if (!members.some(({ converted }) => converted)) return undefined;
    const [open, close] = isStruct ? '{}' : '[]';
    return `CASE WHEN ${sql} IS NOT NULL THEN concat('${open}', ${members.map((member) => member.sql).join(', ')}, '${close}') END`;
  }
  const scalar = convertScalar(type, sql);
  return scalar?.isString ? `to_json(${scalar.text})::VARCHAR` : scalar?.text;
}
