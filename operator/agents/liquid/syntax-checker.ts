import { type TagToken, Tokenizer, TypeGuards } from 'liquidjs';
import { guardNegations, liquid } from './engine.ts';
import { ExpressionChecker, type References, TemplateSyntaxError } from './expression-checker.ts';
import { getCallHint, getTagHint, HINTS, LOOP_FIELD_SPELLINGS } from './hints.ts';

const LOOP_PARAMETERS = ['limit', 'offset', 'reversed', 'cols'];

export interface TemplateSyntax extends References {
  /** The text outside placeholders, tags, comments and raw blocks. */
  texts: string[];
  /** The variables that its loops and assignments define. */
  locals: string[];
  /** The template as LiquidJS must parse it. */
  liquidSource: string;
}

class TemplateChecker {
  readonly syntax: TemplateSyntax = {
    paths: [],
    literals: [],
    quotedPlaceholders: [],
    texts: [],
    locals: [],
    liquidSource: '',
  };
  readonly #source: string;
  /** The length of the prefix of `#source` that `liquidSource` covers. */
  #copiedLength = 0;
  #commentDepth = 0;
  #loopDepth = 0;
  #inRaw = false;
  #jinjaCommentOffset: number | undefined;

  constructor(source: string) {
    this.#source = source;
    for (const token of new Tokenizer(source, liquid.options.operators).readTopLevelTokens(liquid.options)) {
      if (TypeGuards.isTagToken(token)) this.#checkTag(token);
      else if (this.#commentDepth || this.#inRaw) continue;
      else if (TypeGuards.isOutputToken(token)) this.#checkMarkup('echo', token.contentRange);
      else this.#checkText(token.getText(), token.begin);
    }
    this.syntax.liquidSource += source.slice(this.#copiedLength);
  }

  #checkText(text: string, offset: number): void {
    this.syntax.texts.push(text);
    for (const { 0: delimiter, index } of text.matchAll(/(?<!\$)\{#|#?\}/g)) {
      if (delimiter === '{#') this.#jinjaCommentOffset ??= offset + index;
      else if (delimiter === '#}' && this.#jinjaCommentOffset !== undefined)
        throw new TemplateSyntaxError(HINTS.comment, this.#jinjaCommentOffset);
    }
  }

  #checkTag({ name, tokenizer, begin }: Pick<TagToken, 'name' | 'tokenizer' | 'begin'>): void {
    if (name === 'comment') this.#commentDepth++;
    if (name === 'endcomment' && this.#commentDepth) this.#commentDepth--;
    if (this.#commentDepth) return;
    this.#inRaw = name === 'raw';
    const hint = getTagHint(name);
    if (hint) throw new TemplateSyntaxError(hint, begin);
    if (name === 'liquid') for (const line of tokenizer.readLiquidTagTokens(liquid.options)) this.#checkTag(line);
    else this.#checkMarkup(name, [tokenizer.p, tokenizer.N]);
  }

  #checkMarkup(tag: string, range: [number, number]): void {
    const isCondition = ['if', 'elsif', 'unless', 'case', 'when'].includes(tag);
    const checker = new ExpressionChecker(this.#source, range, this.syntax, !isCondition);
    const pathCount = this.syntax.paths.length;
    switch (tag) {
      case 'if':
      case 'elsif':
      case 'unless':
      case 'case':
        checker.checkValue();
        if (checker.consumeText(':')) checker.fail('A condition does not end with ":".');
        break;
      case 'echo':
        if (checker.peekText()) checker.checkValue(true);
        break;
      case 'assign':
        this.syntax.locals.push(checker.tokenizer.readIdentifier().content);
        if (!checker.consumeText('=')) checker.fail('Write {% assign name = value %}.');
        checker.checkValue();
        break;
      case 'capture':
        this.syntax.locals.push(checker.tokenizer.readIdentifier().content);
        return;
      case 'when':
        do checker.checkOperand();
        while ((checker.consumeText(',') || checker.consumeOperator((name) => name === 'or')) && checker.peekText());
        break;
      case 'cycle':
        do checker.checkValue(true);
        while ((checker.consumeText(',') || checker.consumeText(':')) && checker.peekText());
        break;
      case 'for':
      case 'tablerow':
        this.#checkLoop(checker);
        this.#loopDepth++;
        break;
      case 'endfor':
      case 'endtablerow':
        this.#loopDepth--;
        return;
      case 'else':
        if (checker.peekText()) checker.fail('"else" takes no condition. Write {% elsif condition %}.');
        return;
      case 'break':
      case 'continue':
        if (checker.peekText()) checker.fail(`Write {% if condition %}{% ${tag} %}{% endif %}.`);
        return;
      default:
        return;
    }
    checker.expectEnd();
    const markup = this.#source.slice(...range);
    this.syntax.liquidSource += this.#source.slice(this.#copiedLength, range[0]) + guardNegations(markup);
    this.#copiedLength = range[1];
    if (this.#loopDepth && !this.syntax.locals.includes('loop')) this.#rejectJinjaLoop(pathCount);
  }

  #checkLoop(checker: ExpressionChecker): void {
    const { tokenizer } = checker;
    this.syntax.locals.push(tokenizer.readIdentifier().content, 'forloop');
    if (tokenizer.readIdentifier().content !== 'in') {
      const name = checker.peekText().includes('enumerate') ? 'enumerate' : 'items';
      checker.fail(`A loop has one variable: {% for item in items %}. ${getCallHint(name, false)}`);
    }
    checker.checkOperand(false, true);
    for (checker.consumeText(','); checker.peekText(); checker.consumeText(',')) {
      const start = tokenizer.p;
      const parameter = tokenizer.readIdentifier().content;
      if (parameter === 'reversed') continue;
      if (LOOP_PARAMETERS.includes(parameter) && checker.consumeText(':')) checker.checkOperand();
      else if (!parameter || parameter === 'if' || LOOP_PARAMETERS.includes(parameter)) checker.fail(HINTS.loopClause);
      else {
        tokenizer.p = start;
        checker.failUnexpected();
      }
    }
  }

  #rejectJinjaLoop(firstIndex: number): void {
    for (const { segments, isDotted, offset } of this.syntax.paths.slice(firstIndex)) {
      const field = isDotted && segments[0] === 'loop' && LOOP_FIELD_SPELLINGS.get(segments[1] ?? '');
      if (field) throw new TemplateSyntaxError(`Write forloop.${field} instead of loop.${segments[1]}.`, offset);
    }
  }
}

/** Throws TemplateSyntaxError at the first construct that LiquidJS would not render as its author meant. */
export function checkSyntax(source: string): TemplateSyntax {
  return new TemplateChecker(source).syntax;
}
