import { Drop, toValue, toValueSync } from 'liquidjs';
import type { ExactNumber, Json, Row } from '../../common/json.ts';

const NUMERIC_TEXT = /^\s*[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?\s*$/i;
const INTEGER_TEXT = /^\s*[+-]?\d+\s*$/;
const FALSE_TEXT = /^\s*(false|[+-]?0(\.0+)?)\s*$/i;
const BOOLEAN_TEXT = /^\s*(?:(true|1)|false|0)\s*$/i;

/** An operand has the wrong type for its operator or filter. The message never holds the operand. */
export class OperandError extends Error {}

/** An OperandError that another value of the same JSON type could avoid. */
export class OperandValueError extends OperandError {}

/** Prints as the digits that were typed and compares as a number. */
export class Digits extends Drop {
  readonly #exact: ExactNumber;

  constructor(exact: ExactNumber) {
    super();
    this.#exact = exact;
  }

  override valueOf(): string {
    return this.#exact.rawJSON;
  }

  toJSON = (): ExactNumber => this.#exact;
}

/**
 * `.size` of an object that has no such field: either an absent field or, in Liquid, the number of fields. It is false
 * and takes a `default`. Compared with 0, it tests whether the object is empty. Any other use is ambiguous.
 */
export class MissingSize extends Drop {
  readonly fieldCount: number;

  constructor(fieldCount: number) {
    super();
    this.fieldCount = fieldCount;
  }

  override valueOf(): never {
    throw new OperandError(
      'An object has no field "size". Write {{ item.size | default: "" }} for an optional field, or {{ item | size }} for the number of fields.',
    );
  }
}

export function isRecord(value: unknown): value is Record<string, unknown> {
  return typeof value === 'object' && value !== null && !Array.isArray(value) && !(value instanceof Drop);
}

export function toLiquidScope(row: Row): object {
  // Equal numbers share one instance, because `uniq` and `group_by` compare by identity.
  const numbers = new Map<string, Digits>();
  const convert = (value: Json): unknown => {
    if (value === null || typeof value !== 'object') return value;
    if (JSON.isRawJSON(value)) return numbers.getOrInsertComputed(value.rawJSON, () => new Digits(value));
    if (Array.isArray(value)) return value.map(convert);
    return Object.fromEntries(Object.entries(value).map(([key, inner]) => [key, convert(inner)]));
  };
  return convert(row) as object;
}

/** Lists and objects print as JSON, where Liquid would print "[object Object]". */
export function formatValue(value: unknown): string {
  const plain: unknown = toValue(value);
  if (typeof plain === 'string') return plain;
  return plain === null || plain === undefined ? '' : JSON.stringify(plain);
}

/** Python's truthiness, extended to the text that a CSV file holds for false and for zero. */
export function isTruthy(value: unknown): boolean {
  if (value instanceof MissingSize) return false;
  if (value instanceof Digits) return Number(value.valueOf()) !== 0;
  const plain: unknown = toValue(value);
  if (typeof plain === 'string') return plain !== '' && !FALSE_TEXT.test(plain);
  if (Array.isArray(plain)) return plain.length > 0;
  return isRecord(plain) ? Object.keys(plain).length > 0 : Boolean(plain);
}

export function isNumber(value: unknown): boolean {
  return typeof value === 'number' || value instanceof Digits;
}

/** The value of a number or of numeric text. An integer that a double would round is a bigint. */
export function parseNumber(value: unknown): number | bigint | undefined {
  const plain: unknown = toValue(value);
  if (typeof plain === 'number') return plain;
  if (typeof plain !== 'string' || !NUMERIC_TEXT.test(plain)) return undefined;
  const number = Number(plain);
  return Number.isSafeInteger(number) || !INTEGER_TEXT.test(plain) ? number : BigInt(plain);
}

function parseBoolean(value: unknown): unknown {
  const match = typeof value === 'string' && BOOLEAN_TEXT.exec(value);
  return match ? match[1] !== undefined : value;
}

/** `nil`, `empty` and `blank` define their own equality, as a generator. */
function matchLiteral(literal: unknown, other: unknown): boolean | undefined {
  const comparable = literal instanceof Drop ? (literal as { equals?(other: unknown): Generator }) : undefined;
  return comparable?.equals && (toValueSync(comparable.equals(other)) as boolean);
}

/** Text equals the number or Boolean that it spells. Two texts are equal only if they are identical. */
export function isEqual(left: unknown, right: unknown): boolean {
  if (left instanceof MissingSize)
    return right === 0 ? !left.fieldCount : isEqual(isNumber(right) ? left.valueOf() : null, right);
  const literalMatch = matchLiteral(left, right) ?? matchLiteral(right, left);
  if (literalMatch !== undefined) return literalMatch;
  if (isNumber(left) || isNumber(right)) {
    const [a, b] = [parseNumber(left), parseNumber(right)];
    return a !== undefined && b !== undefined && getOrder(a, b) === 0;
  }
  const [a, b]: unknown[] = [toValue(left) ?? null, toValue(right) ?? null];
  if (typeof a === 'boolean' || typeof b === 'boolean') return parseBoolean(a) === parseBoolean(b);
  if (Array.isArray(a)) return Array.isArray(b) && a.length === b.length && a.every((item, i) => isEqual(item, b[i]));
  if (!isRecord(a) || !isRecord(b)) return a === b;
  const keys = Object.keys(a);
  return keys.length === Object.keys(b).length && keys.every((key) => Object.hasOwn(b, key) && isEqual(a[key], b[key]));
}

function getOrder<T>(left: T, right: T): number {
  return left < right ? -1 : left > right ? 1 : 0;
}

/** Negative, zero or positive. NaN, which makes every comparison false, if an operand is missing. */
export function compareValues(left: unknown, right: unknown): number {
  if (left instanceof MissingSize && right === 0) return left.fieldCount;
  const [a, b] = [parseNumber(left), parseNumber(right)];
  if (a !== undefined && b !== undefined) return getOrder(a, b);
  const operands: unknown[] = [toValue(left), toValue(right)];
  if (operands.some((operand) => operand === null || operand === undefined)) return NaN;
  if (operands.some((operand) => typeof operand === 'object'))
    throw new OperandError('A list or an object cannot be compared with < or >. Write (items | size) > 0.');
  if (!isNumber(left) && !isNumber(right)) return operands.includes('') ? NaN : getOrder(operands[0], operands[1]);
  const other = operands[isNumber(left) ? 1 : 0];
  if (typeof other === 'boolean') return getOrder(Number(operands[0]), Number(operands[1]));
  // "N/A" is a missing number, whereas "$1,200" is a number that would silently compare as false.
  if (!/\d/.test(other as string)) return NaN;
  throw new OperandValueError(
    'A number is compared with text that is not a plain number. Convert the column in a SQL step.',
  );
}

export function containsValue(container: unknown, item: unknown): boolean {
  const plain: unknown = toValue(container);
  if (Array.isArray(plain)) return plain.some((element) => isEqual(element, item));
  if ((toValue(item) ?? null) === null) return false;
  if (isRecord(plain)) return Object.hasOwn(plain, formatValue(item));
  return (typeof plain === 'string' || typeof plain === 'number') && formatValue(plain).includes(formatValue(item));
}
