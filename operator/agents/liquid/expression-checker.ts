import { Tokenizer } from 'liquidjs';
import { liquid } from './engine.ts';
import {
  CONSTANT_SPELLINGS,
  formatColumnReference,
  getCallHint,
  getFilterHint,
  getOperatorHint,
  HINTS,
} from './hints.ts';

const MAX_DEPTH = 64;
const COMPARISONS = new Set(['==', '!=', '<', '>', '<=', '>=', 'contains']);
const WORDS = /^[\p{L}\p{N}_-]+( +[\p{L}\p{N}_-]+)*/u;

/** A construct that LiquidJS would reject without a remedy, or parse with another meaning. */
export class TemplateSyntaxError extends Error {
  /** Its offset in the template. */
  readonly offset: number;

  constructor(message: string, offset: number) {
    super(message);
    this.offset = offset;
  }
}

/** What the expressions of a template refer to. */
export interface References {
  /** Variables, each up to its first computed index. `isValue` is false if a condition only tests the variable. */
  paths: { segments: string[]; isDotted: boolean; isValue: boolean; offset: number }[];
  /** Constants that could be meant as a column's name. */
  literals: string[];
  /** The names in `{{ }}` inside string constants, where they are not evaluated. */
  quotedPlaceholders: string[];
}

interface Shape {
  hasOperator: boolean;
  /** Whether the syntax alone makes it true or false. */
  isBoolean: boolean;
  /** Whether `and` or `or` yields an operand that need not be a Boolean. */
  selectsOperand: boolean;
}

const OPERAND: Shape = { hasOperator: false, isBoolean: false, selectsOperand: false };
const BOOLEAN: Shape = { hasOperator: true, isBoolean: true, selectsOperand: false };

/**
 * Checks LiquidJS's tokens against a grammar. LiquidJS itself accepts any sequence of operands and operators and
 * drops those that it cannot use, which is how Jinja and Python expressions get another meaning.
 */
export class ExpressionChecker {
  readonly tokenizer: Tokenizer;
  readonly #references: References;
  readonly #isValue: boolean;
  #depth = 0;
  /** The last variable, if it is the last token, to spell a name that continues after a space. */
  #lastVariable: { segments: string[]; end: number } | undefined;

  constructor(source: string, range: [number, number], references: References, isValue: boolean) {
    this.tokenizer = new Tokenizer(source, liquid.options.operators, undefined, range);
    this.#references = references;
    this.#isValue = isValue;
  }

  fail(hint: string): never {
    throw new TemplateSyntaxError(hint, this.tokenizer.p);
  }

  peekText(): string {
    this.tokenizer.skipBlank();
    return this.tokenizer.remaining();
  }

  consumeText(text: string): boolean {
    this.tokenizer.skipBlank();
    const matches = this.tokenizer.p + text.length <= this.tokenizer.N && this.tokenizer.match(text);
    if (matches) this.tokenizer.advance(text.length);
    return matches;
  }

  consumeOperator(accepts: (operator: string) => boolean): boolean {
    const start = this.tokenizer.p;
    const token = this.tokenizer.readOperator();
    if (token && accepts(token.operator)) return true;
    this.tokenizer.p = start;
    return false;
  }

  failUnexpected(): never {
    const text = this.peekText();
    const hint = getOperatorHint(text);
    const words = WORDS.exec(text)?.[0];
    const variable = this.#lastVariable;
    if (!words || !variable || this.tokenizer.input.slice(variable.end, this.tokenizer.p).trim())
      this.fail(hint ?? `The expression is incomplete or has an unexpected token. ${HINTS.column}`);
    const name = `${variable.segments.at(-1)} ${words}`;
    const spelling = formatColumnReference(name, variable.segments.slice(0, -1).join('.'));
    this.fail(hint ? `${hint} ${HINTS.column}` : `A name with a space needs brackets. Write ${spelling}.`);
  }

  expectEnd(): void {
    if (this.peekText()) this.failUnexpected();
  }

  /** An expression with its filters. `isPrinted` also applies to parenthesized parts. */
  checkValue(isPrinted: boolean = false): Shape {
    if (++this.#depth > MAX_DEPTH) this.fail(`An expression nests beyond ${MAX_DEPTH} levels.`);
    let shape = this.#checkLogic(isPrinted);
    if (isPrinted && shape.selectsOperand) this.fail(`${HINTS.valueOperator} ${HINTS.column}`);
    while (!this.peekText().startsWith('||') && this.consumeText('|') && this.peekText()) {
      if (shape.hasOperator && !(isPrinted && /^json\b/.test(this.peekText()))) this.fail(HINTS.filterPrecedence);
      this.#checkFilter(isPrinted);
      shape = OPERAND;
    }
    this.#depth--;
    return shape;
  }

  #checkLogic(isPrinted: boolean): Shape {
    let shape = this.#checkComparison(isPrinted);
    for (let hasAnd = false; ;) {
      if (this.consumeOperator((operator) => operator === 'and')) hasAnd = true;
      else if (!this.consumeOperator((operator) => operator === 'or')) return shape;
      // Liquid groups from the right, which differs from the usual precedence exactly when "or" follows "and".
      else if (hasAnd) this.fail(HINTS.precedence);
      const isBoolean = this.#checkComparison(isPrinted).isBoolean && shape.isBoolean;
      shape = { hasOperator: true, isBoolean, selectsOperand: !isBoolean };
    }
  }

  #checkComparison(isPrinted: boolean): Shape {
    let isNegated = false;
    while (this.consumeOperator((operator) => operator === 'not')) isNegated = true;
    if (isNegated && !this.peekText()) this.#failKeyword('not');
    const left = this.checkOperand(isPrinted && !isNegated, true);
    if (this.peekText().startsWith('<>')) this.failUnexpected();
    if (!this.consumeOperator((operator) => COMPARISONS.has(operator))) return isNegated ? BOOLEAN : left;
    this.checkOperand(false);
    if (this.consumeOperator((operator) => COMPARISONS.has(operator))) this.fail(HINTS.chainedComparison);
    return BOOLEAN;
  }

  #checkFilter(isPrinted: boolean): void {
    const name = this.tokenizer.readIdentifier().content;
    if (!name) this.failUnexpected();
    const exists = Object.hasOwn(liquid.filters, name);
    if (this.peekText().startsWith('(')) this.fail(getCallHint(name, exists));
    if (!exists) this.fail(getFilterHint(name));
    const placeholderCount = this.#references.quotedPlaceholders.length;
    let argumentStart = this.tokenizer.p;
    if (this.consumeText(':')) {
      do {
        // LiquidJS allows a trailing comma.
        if (this.tokenizer.rmatch(',') && /^($|\|)/.test(this.peekText())) break;
        argumentStart = this.tokenizer.p;
        if (/^[\w-]+\s*:/.test(this.peekText())) this.tokenizer.readTo(':');
        this.checkOperand(isPrinted);
      } while (this.consumeText(','));
    }
    // These filters search a cell for their argument, and a cell can hold a placeholder.
    if (/^(replace|remove|split)/.test(name)) this.#references.quotedPlaceholders.length = placeholderCount;
    if (name.endsWith('_exp')) this.#checkQuotedExpression(argumentStart);
    if (this.consumeOperator(() => true)) this.fail(HINTS.filterPrecedence);
  }

  /** The last argument of `where_exp` and similar filters is an expression in a string. */
  #checkQuotedExpression(start: number): void {
    const source = new Tokenizer(this.tokenizer.input, {}, undefined, [start, this.tokenizer.p]).readQuoted()?.content;
    if (source === undefined) return;
    const checker = new ExpressionChecker(
      source,
      [0, source.length],
      { paths: [], literals: [], quotedPlaceholders: [] },
      false,
    );
    try {
      checker.checkValue();
      checker.expectEnd();
    } catch (error) {
      if (!(error instanceof TemplateSyntaxError)) throw error;
      this.fail(error.message);
    }
  }

  /** `isLeading` is true where a column is more likely than a constant: at the start of a value or comparison. */
  checkOperand(isPrinted: boolean = false, isLeading: boolean = false): Shape {
    const { tokenizer } = this;
    if (this.consumeText('(')) return this.#checkGroup(isPrinted);
    const start = tokenizer.p;
    const keyword = tokenizer.readOperator()?.operator;
    if (keyword && /^\w/.test(keyword)) this.#failKeyword(keyword);
    tokenizer.p = start;
    const literal = tokenizer.readLiteral();
    const constant = literal ?? tokenizer.readQuoted() ?? tokenizer.readNumber();
    if (!constant) return this.#checkVariable(isLeading);

    const text = constant.getText();
    if (/^["']/.test(text)) {
      if (text.length < 2 || text.at(-1) !== text[0]) this.fail('A string has no closing quote.');
      const name = /\{\{\s*([\w-]+)[^{}]*\}\}/.exec(text)?.[1];
      if (name && !(isLeading && isPrinted)) this.#references.quotedPlaceholders.push(name);
      if (isLeading && isPrinted && !this.peekText()) this.#references.literals.push(constant.content as string);
    } else {
      if (/^[+-]?\d+$/.test(text) && !Number.isSafeInteger(Number(text)))
        this.fail('An integer above 2^53 loses digits. Put it in quotes; it still compares as a number.');
      if (literal || (isLeading && !/^[<>]/.test(this.peekText()))) this.#references.literals.push(text);
      if (!literal) this.#lastVariable = { segments: [text], end: constant.end };
    }
    this.#rejectProperty(constant.end);
    return { ...OPERAND, isBoolean: text === 'true' || text === 'false' };
  }

  #failKeyword(keyword: string): never {
    this.fail(`The operator "${keyword}" lacks an operand. For a column, write ${formatColumnReference(keyword)}.`);
  }

  #checkGroup(isPrinted: boolean): Shape {
    const shape = this.checkValue(isPrinted);
    if (this.consumeText('..')) this.checkOperand();
    if (this.peekText().startsWith(',')) this.fail(HINTS.list);
    if (!this.consumeText(')')) this.failUnexpected();
    this.#rejectProperty(this.tokenizer.p);
    return { ...shape, hasOperator: false };
  }

  /** LiquidJS's static analysis takes such a property for a column. */
  #rejectProperty(end: number): void {
    const property = /^(?:\[|\.([\w-]+)(\()?)/.exec(this.tokenizer.input.slice(end, this.tokenizer.N));
    if (property?.[2]) this.fail(getCallHint(property[1]!, false));
    if (property)
      this.fail(`Only a variable has fields. Write (text | split: " " | size), or use {% assign %}. ${HINTS.column}`);
  }

  #checkVariable(isLeading: boolean): Shape {
    const { tokenizer } = this;
    const offset = tokenizer.p;
    const first = tokenizer.readIdentifier().content;
    const segments = first ? [first] : [];
    let [isDotted, isComputed] = [true, false];
    for (;;) {
      if (tokenizer.peek() === '[') {
        const key = this.#checkIndex(tokenizer.p === offset);
        [isDotted, isComputed] = [false, isComputed || key === undefined];
        if (!isComputed) segments.push(key!);
      } else if (tokenizer.peek() === '.' && tokenizer.peek(1) !== '.') {
        tokenizer.advance();
        const field = tokenizer.readIdentifier().content;
        if (!field) this.fail(`A field name must follow ".". ${HINTS.column}`);
        if (!isComputed) segments.push(field);
        if (tokenizer.peek() === '(') this.fail(getCallHint(field, false));
      } else break;
    }
    if (tokenizer.p === offset) this.failUnexpected();
    if (first.startsWith('-')) this.fail(HINTS.arithmetic);
    if (tokenizer.peek() === '(') this.fail(getCallHint(first, false));
    const constant = !isLeading && segments.length === 1 && CONSTANT_SPELLINGS.get(first);
    if (constant) this.fail(`Write ${constant} instead of ${first}, or ["${first}"] for a column.`);
    this.#references.paths.push({ segments, isDotted, isValue: this.#isValue, offset });
    this.#lastVariable = isDotted ? { segments, end: tokenizer.p } : undefined;
    return OPERAND;
  }

  /** Returns the key if it is a string constant. */
  #checkIndex(isRoot: boolean): string | undefined {
    const { tokenizer } = this;
    tokenizer.advance();
    const key = tokenizer.readQuoted()?.content;
    if (key === undefined) {
      if (isRoot) this.fail(`${HINTS.column} ${HINTS.list}`);
      if (!this.peekText().startsWith(':')) this.checkOperand();
    }
    if (this.peekText().startsWith(':')) this.fail(HINTS.slice);
    if (this.peekText().startsWith(',')) this.fail(HINTS.list);
    if (!this.consumeText(']')) this.failUnexpected();
    return key;
  }
}
