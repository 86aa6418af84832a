import {
  CaseTag,
  Context,
  Drop,
  type Emitter,
  evalToken,
  Filter,
  filters,
  IfTag,
  Liquid,
  toValue,
  toValueSync,
  UnlessTag,
} from 'liquidjs';
import type { Row } from '../../common/json.ts';
import {
  compareValues,
  containsValue,
  Digits,
  formatValue,
  isEqual,
  isNumber,
  isRecord,
  isTruthy,
  MissingSize,
  OperandValueError,
  parseNumber,
  toLiquidScope,
} from './values.ts';

type FilterFunction = (this: { context: Context }, ...args: unknown[]) => unknown;

const builtInFilters = filters as Record<string, FilterFunction>;

const TEXT_FILTERS = `append prepend capitalize downcase upcase lstrip rstrip strip squish strip_newlines remove
  remove_first remove_last replace replace_first replace_last split normalize_whitespace number_of_words escape
  escape_once xml_escape newline_to_br strip_html url_decode url_encode cgi_escape uri_escape slugify base64_encode
  base64_decode sha256 hmac_sha256 truncate truncatewords`.split(/\s+/);
const STRING_OR_NEGATED_GROUP = /"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\((?=\s*not[\s(["'])/gs;
const SELECTION_FILTERS = ['where', 'reject', 'has', 'find', 'find_index'];

/** Each arithmetic filter on integers that a double would round. */
const BIGINT_OPERATIONS: Record<string, ((a: bigint, b: bigint) => bigint | undefined) | undefined> = {
  plus: (a, b) => a + b,
  minus: (a, b) => a - b,
  times: (a, b) => a * b,
  modulo: (a, b) => (b ? ((a % b) + b) % b : undefined),
  divided_by: (a, b) => (b && a % b === 0n ? a / b : undefined),
  at_least: (a, b) => (a > b ? a : b),
  at_most: (a, b) => (a < b ? a : b),
  abs: (a) => (a < 0n ? -a : a),
  ceil: (a) => a,
  floor: (a) => a,
  round: (a, digits) => (digits < 0n ? undefined : a),
};

/** The operand with which the selection filters test each element. LiquidJS calls `equals` if all five methods exist. */
class Predicate extends Drop {
  readonly equals: (value: unknown) => boolean;

  constructor(test: (value: unknown) => boolean) {
    super();
    this.equals = test;
  }

  gt = (): boolean => false;
  geq = this.gt;
  lt = this.gt;
  leq = this.gt;
}

/** LiquidJS reads a `not` that directly follows "(" as a variable, so a neutral operand goes before it. */
export function guardNegations(expression: string): string {
  return expression.replace(STRING_OR_NEGATED_GROUP, (token) => (token === '(' ? '(true and ' : token));
}

function toText(value: unknown): unknown {
  return Array.isArray(value) || isRecord(value) || value instanceof Digits ? formatValue(value) : value;
}

function toOperand(value: unknown, filterName: string): number | bigint {
  const plain: unknown = toValue(value) ?? '';
  const number = plain === '' || typeof plain === 'boolean' ? Number(plain) : parseNumber(plain);
  if (number !== undefined) return number;
  throw new OperandValueError(
    `The filter "${filterName}" got a value that is not a number. Join text with "append", or convert the column in a SQL step.`,
  );
}

function createArithmeticFilter(name: string): FilterFunction {
  return function (...args) {
    const operands = args.map((arg) => toOperand(arg, name));
    const approximate = builtInFilters[name]!.apply(this, operands.map(Number)) as number;
    if (!Number.isFinite(approximate)) throw new OperandValueError(`The filter "${name}" has no finite result.`);
    const mayRound = operands.some((operand) => typeof operand === 'bigint') || !Number.isSafeInteger(approximate);
    if (!mayRound || !operands.every((operand) => Number.isInteger(operand) || typeof operand === 'bigint'))
      return approximate;
    const exact = BIGINT_OPERATIONS[name]!(BigInt(operands[0]!), BigInt(operands[1] ?? 0));
    if (exact === undefined) return approximate;
    return Number.isSafeInteger(Number(exact)) ? Number(exact) : new Digits(JSON.rawJSON(String(exact)));
  };
}

function mapArguments(names: string[], convert: (args: unknown[]) => unknown[]): [string, FilterFunction][] {
  return names.map((name) => [
    name,
    function (...args) {
      return builtInFilters[name]!.apply(this, convert(args));
    },
  ]);
}

function toCount(value: unknown): unknown {
  return parseNumber(value) ?? toText(value);
}

/** Replacements for LiquidJS's filters, so that they treat values as output and conditions do. */
const FILTERS: Record<string, FilterFunction> = {
  ...Object.fromEntries([
    ...mapArguments(TEXT_FILTERS, (args) => args.map(toText)),
    ...mapArguments(['slice'], ([value, ...range]) => [
      isRecord(value) ? formatValue(value) : value,
      ...range.map(toCount),
    ]),
    ...mapArguments(['join', 'array_to_sentence_string'], ([list, ...rest]) => [
      Array.isArray(list) ? list.map(formatValue) : toText(list),
      ...rest,
    ]),
    ...mapArguments(SELECTION_FILTERS, ([list, property, expected]) => [
      list,
      property,
      new Predicate(expected === undefined ? isTruthy : (value) => isEqual(value, expected)),
    ]),
    ...mapArguments(
      SELECTION_FILTERS.map((name) => `${name}_exp`),
      ([list, variable, condition]) => [list, variable, guardNegations(`not not (${formatValue(condition)})`)],
    ),
    ...Object.keys(BIGINT_OPERATIONS).map((name) => [name, createArithmeticFilter(name)] as const),
  ]),
  raw: formatValue,
  default(value, ...args) {
    if (value instanceof Digits) return value;
    return builtInFilters.default!.call(this, value instanceof MissingSize ? null : value, ...args);
  },
  size(value) {
    return isRecord(value) ? Object.keys(value).length : builtInFilters.size!.call(this, toValue(value));
  },
  uniq(list, ...rest) {
    if (rest.length || !Array.isArray(list)) return builtInFilters.uniq!.call(this, list, ...rest);
    this.context.memoryLimit.use(list.length);
    return [...Map.groupBy(list, (item) => JSON.stringify(item)).values()].map(([first]) => first as unknown);
  },
  sort(list, property) {
    if (!Array.isArray(list)) return builtInFilters.sort!.call(this, list, property);
    const keys = property
      ? (toValueSync(builtInFilters.map!.call(this, list, property)) as unknown[])
      : (list as unknown[]);
    const isMissing = (key: unknown): boolean => key === null || key === undefined;
    // LiquidJS would order exact numbers by their text.
    if (!keys.every((key) => isNumber(key) || isMissing(key))) return builtInFilters.sort!.call(this, list, property);
    this.context.memoryLimit.use(list.length);
    return [...keys.keys()]
      .sort((i, j) => compareValues(keys[i], keys[j]) || Number(isMissing(keys[i])) - Number(isMissing(keys[j])))
      .map((index) => list[index] as unknown);
  },
};

/** The result of `and` or `or` is an operand, as in Python. It stays a Boolean if the other operand is one. */
function selectOperand(selected: unknown, other: unknown): boolean {
  return (selected ?? (typeof other === 'boolean' ? false : null)) as boolean;
}

export const liquid = new Liquid({
  strictVariables: true,
  strictFilters: true,
  lenientIf: true,
  ownPropertyOnly: true,
  groupedExpressions: true,
  outputEscape: formatValue,
  operators: {
    '==': isEqual,
    '!=': (left: unknown, right: unknown) => !isEqual(left, right),
    '>': (left: unknown, right: unknown) => compareValues(left, right) > 0,
    '<': (left: unknown, right: unknown) => compareValues(left, right) < 0,
    '>=': (left: unknown, right: unknown) => compareValues(left, right) >= 0,
    '<=': (left: unknown, right: unknown) => compareValues(left, right) <= 0,
    contains: containsValue,
    not: (operand: unknown) => !isTruthy(operand),
    and: (left: unknown, right: unknown) => (isTruthy(left) ? selectOperand(right, left) : selectOperand(left, right)),
    or: (left: unknown, right: unknown) => (isTruthy(left) ? selectOperand(left, right) : selectOperand(right, left)),
  },
  // A prompt is the same on every machine.
  timezoneOffset: 0,
  locale: 'en-US',
  templates: {},
  renderLimit: 10_000,
  memoryLimit: 64_000_000,
});

/** LiquidJS has no option for truthiness, so each branch's condition ends in a filter that makes it a Boolean. */
function coerceConditions({ branches }: IfTag | UnlessTag): void {
  const token = { name: 'isTruthy', args: [] } as unknown as ConstructorParameters<typeof Filter>[0];
  for (const { value } of branches) value.filters.push(new Filter(token, isTruthy, liquid));
}

class TruthyIfTag extends IfTag {
  constructor(...args: ConstructorParameters<typeof IfTag>) {
    super(...args);
    coerceConditions(this);
  }
}

class TruthyUnlessTag extends UnlessTag {
  constructor(...args: ConstructorParameters<typeof UnlessTag>) {
    super(...args);
    coerceConditions(this);
  }
}

/** Matches `when` values as `==` does. As in Liquid, every matching branch renders. */
class EqualityCaseTag extends CaseTag {
  override *render(context: Context, emitter: Emitter): Generator<unknown, void, unknown> {
    const target = yield this.value.value(context, true);
    let matched = false;
    for (const { values, templates } of this.branches) {
      for (const value of values) {
        if (!isEqual(target, yield evalToken(value, context, true))) continue;
        matched = true;
        yield liquid.renderer.renderTemplates(templates, context, emitter);
        break;
      }
    }
    if (!matched) yield liquid.renderer.renderTemplates(this.elseTemplates, context, emitter);
  }
}

class RowContext extends Context {
  override readProperty(...[object, key]: Parameters<Context['readProperty']>): unknown {
    const [container, name]: unknown[] = [object, toValue(key)];
    if (container instanceof MissingSize) return undefined;
    if (typeof container === 'string' && typeof name === 'number') return Array.from(container).at(name);
    if (name === 'size' && isRecord(container) && container !== this.globals && !Object.hasOwn(container, name))
      return new MissingSize(Object.keys(container).length);
    return super.readProperty(object, key);
  }
}

export function createContext(row: Row): Context {
  return new RowContext(toLiquidScope(row), liquid.options, { sync: true }, { liquid });
}

for (const tag of ['include', 'render', 'layout', 'block']) delete liquid.tags[tag];
liquid.registerTag('if', TruthyIfTag);
liquid.registerTag('unless', TruthyUnlessTag);
liquid.registerTag('case', EqualityCaseTag);
for (const [name, filter] of Object.entries(FILTERS)) liquid.registerFilter(name, filter);
