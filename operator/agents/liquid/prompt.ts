import type { LiquidError, Template } from 'liquidjs';
import { ApwaError, ValidationError } from '../../api/errors.ts';
import type { Json, Row } from '../../common/json.ts';
import { createContext, liquid } from './engine.ts';
import { TemplateSyntaxError } from './expression-checker.ts';
import { CONSTANT_SPELLINGS, formatColumnReference, HINTS } from './hints.ts';
import { checkSyntax, type TemplateSyntax } from './syntax-checker.ts';
import { formatValue, OperandError, OperandValueError } from './values.ts';

const PLACEHOLDER = /\{\{ *([A-Za-z_]\w*) *\}\}/;
const LOOP_OVER_ROWS = /\bfor\s+([\w-]+)\s+in\s+rows(?![\w.[-])/g;
// Filters that read the clock or a random number.
const NONDETERMINISTIC_FILTER = /\|\s*(date|sample)/;
// Rendering blocks the event loop, so a template is disabled after this many consecutive timeouts.
const MAX_CONSECUTIVE_TIMEOUTS = 3;

/** A parsed Liquid template. A cell is inserted as a value, and is never parsed as Liquid. */
export class Prompt {
  /** The top-level names that it reads. */
  readonly variableNames: string[];
  /** Whether a row always renders the same. */
  readonly isDeterministic: boolean;
  readonly sourceLocation: string;
  readonly syntax: TemplateSyntax;
  readonly #source: string;
  readonly #parsed: Template[];
  /**
   * Alternating literal text and variable names, if the template has only those. Joining them is much faster than
   * Liquid.
   */
  readonly #segments: string[] | undefined;
  #timeoutCount = 0;

  constructor(source: string, sourceLocation: string) {
    this.#source = source;
    this.sourceLocation = sourceLocation;
    this.isDeterministic = !NONDETERMINISTIC_FILTER.test(source);
    try {
      this.syntax = checkSyntax(source);
      this.#parsed = liquid.parse(this.syntax.liquidSource);
      this.variableNames = liquid.globalVariablesSync(this.#parsed);
    } catch (error) {
      const line = error instanceof TemplateSyntaxError && source.slice(0, error.offset).split('\n').length;
      throw new ValidationError(
        'InvalidTemplate',
        `${sourceLocation}${line ? `, line ${line}` : ''}: ${(error as Error).message}`,
      );
    }
    const segments = source.split(PLACEHOLDER);
    const isPlain = segments.every((segment, i) =>
      i % 2 ? this.variableNames.includes(segment) : !/\{[{%]|\{$/.test(segment),
    );
    this.#segments = isPlain ? segments : undefined;
  }

  /** The fields that it reads from the elements of `rows`, as far as static analysis finds them. */
  listRowFields(): string[] {
    const loopVariables = [...this.#source.matchAll(LOOP_OVER_ROWS)].map(([, name]) => name);
    return liquid
      .variableSegmentsSync(this.#parsed)
      .flatMap(([name, field]) => (loopVariables.includes(name as string) && typeof field === 'string' ? [field] : []));
  }

  render(scope: Row): string {
    if (this.#segments) {
      let text = this.#segments[0]!;
      for (let i = 1; i < this.#segments.length; i += 2)
        text += formatValue(scope[this.#segments[i]!]) + this.#segments[i + 1];
      return text;
    }
    if (this.#timeoutCount >= MAX_CONSECUTIVE_TIMEOUTS)
      throw this.#createTimeoutError(`${MAX_CONSECUTIVE_TIMEOUTS} rows in a row, and is not tried again`);
    try {
      const variables = Object.fromEntries(this.variableNames.map((name) => [name, scope[name] ?? null]));
      const text = liquid.renderSync(this.#parsed, createContext(variables)) as string;
      this.#timeoutCount = 0;
      return text;
    } catch (error) {
      if ((error as Error).message.startsWith('template render limit')) {
        this.#timeoutCount++;
        throw this.#createTimeoutError('this row');
      }
      const cause = (error as LiquidError).originalError;
      if (cause instanceof OperandError) return this.handleOperandError(cause);
      const message = `${this.sourceLocation} cannot be rendered for this row.`;
      throw new ApwaError('TemplateFailed', message, (error as Error).message);
    }
  }

  /** Like `render`, but a template that is exactly one plain placeholder returns the cell with its JSON type. */
  renderValue(scope: Row): Json {
    const segments = this.#segments;
    const isOnePlaceholder = segments?.length === 3 && !segments[0] && !segments[2];
    return isOnePlaceholder ? (scope[segments[1]!] ?? null) : this.render(scope);
  }

  protected handleOperandError({ message }: OperandError): string {
    throw new ApwaError('TemplateFailed', `${this.sourceLocation} cannot be rendered for this row. ${message}`);
  }

  #createTimeoutError(rows: string): ApwaError {
    const limit = `${liquid.options.renderLimit / 1000} s`;
    return new ApwaError(
      'TemplateFailed',
      `${this.sourceLocation} ran for over ${limit} on ${rows}. Simplify its loops.`,
    );
  }
}

/** A Liquid condition, which renders as non-empty text if it holds. */
export class Condition extends Prompt {
  constructor(condition: string, sourceLocation: string) {
    super(`{% if ${condition} %}holds{% endif %}`, sourceLocation);
  }

  /** The operand can be the model's output, so the condition is false and the request is retried. */
  protected override handleOperandError(error: OperandError): string {
    return error instanceof OperandValueError ? '' : super.handleOperandError(error);
  }
}

// {name}, ${name}, {name!r}, {name:.2f}, {name.field}, {name[:9]}, {len(name)} and %(name)s, but not LaTeX's \command{name}.
const FORMAT_FIELD =
  /(?<!\\[A-Za-z]{1,30})\{ *(?:\w+\()?([\p{L}_][^{}[\]():!\n"]{0,200}?)(?:\(\)|\[["']([^"'\n]{1,200})["']\]|\[[-\d:]+\])?\)?(?:![rsa])?(?::(?:[<>^]\d+|,?\.\d+[f%eg]|,|\d*d))? *\}|%\((\w+)\)[sdrf]/gu;
const SHELL_VARIABLE = /\$([A-Za-z_]\w*)/g;

function formatPlaceholder([root, ...fields]: string[]): string {
  const isIdentifier = (name: string): boolean => /^[\p{L}_][\p{L}\p{N}_]*$/u.test(name);
  const rest = fields.map((name) => (isIdentifier(name) ? `.${name}` : `[${JSON.stringify(name)}]`)).join('');
  return `{{ ${isIdentifier(root!) ? root : `[${JSON.stringify(root)}]`}${rest} }}`;
}

/**
 * A Python format field that names a column is a placeholder with the wrong braces, unless a real placeholder also shows
 * that column. Then it is an example for the model, like a brace that names no column.
 */
function findFormatField({ syntax }: Prompt, prompts: Prompt[], names: string[]): string | undefined {
  const shownPaths = prompts.flatMap((prompt) => prompt.syntax.paths.filter(({ isValue }) => isValue));
  const isShown = (path: string[]): boolean =>
    shownPaths.some(({ segments }) => segments.every((segment, i) => i >= path.length || segment === path[i]));
  const showsNoColumn = names.length > 0 && prompts.every((prompt) => !prompt.variableNames.length);
  const findName = (name: string): string | undefined =>
    names.find((other) => other === name || (showsNoColumn && other.toLowerCase() === name.toLowerCase()));

  for (const text of syntax.texts) {
    const matches = [...text.matchAll(FORMAT_FIELD), ...(showsNoColumn ? text.matchAll(SHELL_VARIABLE) : [])];
    for (const [, braced, key, percent] of matches) {
      const field = (braced ?? percent)!;
      const path = [...(findName(field) ? [field] : field.split('.')), ...(key ? [key] : [])];
      if (path[0] === 'row' && !findName('row') && !syntax.locals.includes('row')) path.shift();
      const root = path[0] && (findName(path[0]) ?? syntax.locals.find((name) => name === path[0]));
      if (!root || isShown(path.with(0, root))) continue;
      return (
        `"${root}" is in single braces or another Python placeholder, which is sent as text. ` +
        `Write ${formatPlaceholder(path.with(0, root))}, or put the text inside {% raw %}{% endraw %}.`
      );
    }
  }
  return undefined;
}

function findShadowedColumn({ syntax }: Prompt, names: string[], rowColumns: string[]): string | undefined {
  const literal = syntax.literals.find((text) => names.includes(text));
  if (literal !== undefined)
    return `"${literal}" is read as a constant, but is also a column. Write ${formatColumnReference(literal)} for the column.`;
  const quoted = syntax.quotedPlaceholders.find((name) => names.includes(name));
  if (quoted) return `a placeholder inside a string is not evaluated. Write ${quoted} without quotes and braces.`;
  for (const { segments } of syntax.paths.filter(({ isDotted }) => isDotted)) {
    const parent = syntax.locals.includes(segments[0]!) ? segments[0] : undefined;
    const [fields, columns] = parent ? [segments.slice(1), rowColumns] : [segments, names];
    for (let length = fields.length; length > 1; length--) {
      const name = fields.slice(0, length).join('.');
      if (!columns.includes(name)) continue;
      const field = `${parent ?? ''}${fields.map((segment) => `[${JSON.stringify(segment)}]`).join('')}`;
      const alternative = columns.includes(fields[0]!) ? `, or {{ ${field} }} for the nested field` : '';
      return `a column name with a dot needs brackets. Write ${formatColumnReference(name, parent)}${alternative}.`;
    }
  }
  return undefined;
}

function findMisspelledName(prompt: Prompt, names: string[]): string | undefined {
  const normalize = (name: string): string => name.toLowerCase().replace(/[^\p{L}\p{N}]/gu, '');
  for (const name of prompt.variableNames.filter((used) => !names.includes(used))) {
    const path = prompt.syntax.paths.find(({ segments }) => segments[0] === name)?.segments ?? [name];
    const column = [name, path.join(''), path[1]]
      .flatMap((spelling) => (spelling && names.find((other) => normalize(other) === normalize(spelling))) || [])
      .at(0);
    const cause = `it reads "${name}", which is not a column.`;
    if (column) return `${cause} Write ${formatPlaceholder([column])}.`;
    if (CONSTANT_SPELLINGS.has(name)) return `${cause} Write ${CONSTANT_SPELLINGS.get(name)}.`;
    if (name.includes('-') && names.includes(name.split('-')[0]!)) return `${cause} ${HINTS.arithmetic}`;
  }
  return undefined;
}

/**
 * Rejects the references that are wrong only for these `names`, with the right spelling. `rowColumns` are the columns
 * of a group's rows. The caller reports an unknown name that has no likely spelling.
 */
export function checkColumnReferences(
  { prompts, conditions }: { prompts: Prompt[]; conditions: Prompt[] },
  names: string[],
  rowColumns: string[] = [],
): void {
  for (const prompt of [...prompts, ...conditions]) {
    const isCondition = conditions.includes(prompt);
    const visible = isCondition ? [...names, 'output'] : names;
    const hint =
      findShadowedColumn(prompt, visible, rowColumns) ??
      findMisspelledName(prompt, visible) ??
      (isCondition ? undefined : findFormatField(prompt, prompts, names));
    if (hint) throw new ValidationError('InvalidTemplate', `${prompt.sourceLocation}: ${hint}`);
  }
}
