import { ApwaError } from '../api/errors.ts';
import { getMessageText, type Message } from './messages.ts';

/** How one model family delimits reasoning in `content` when the server has no parser for it. */
interface ReasoningFormat {
  opening: string;
  closing: string;
  /** The delimiters are ordinary words, so `closing` counts only if the response starts with `opening`. */
  isProse?: boolean;
  /** The tag is also a plausible XML element, so only a block at the start of the response is reasoning. */
  isElement?: boolean;
  /** Matches the special tokens around the output that follows the reasoning. */
  wrapper?: RegExp;
}

function defineFormat(opening: string, closing: string, options?: Partial<ReasoningFormat>): ReasoningFormat {
  return { opening: RegExp.escape(opening), closing: RegExp.escape(closing), ...options };
}

/** `opening` and `closing` are regular expression sources with no capturing group. */
const FORMATS: ReasoningFormat[] = [
  // DeepSeek, Qwen, GLM, MiniMax. Many chat templates put the opening tag in the prompt, so only the closing one arrives.
  defineFormat('<think>', '</think>'),
  defineFormat('<thinking>', '</thinking>'), // Claude, Nova
  defineFormat('<thought>', '</thought>', { isElement: true }), // Gemini, EXAONE
  defineFormat('<reasoning>', '</reasoning>', { isElement: true }), // gpt-oss on Bedrock
  defineFormat('<seed:think>', '</seed:think>'),
  defineFormat('[THINK]', '[/THINK]'), // Magistral
  defineFormat('◁think▷', '◁/think▷'), // Kimi
  defineFormat('<|channel>thought', '<channel|>'), // Gemma
  defineFormat('<|START_THINKING|>', '<|END_THINKING|>', {
    wrapper: /^<\|START_(?:RESPONSE|TEXT)\|>|<\|END_(?:RESPONSE|TEXT)\|>\s*$/g, // Cohere
  }),
  defineFormat('<|begin_of_thought|>', '<|end_of_thought|>', {
    wrapper: /^<\|begin_of_solution\|>\s*|\n{0,2}<\|end_of_solution\|>\s*$/g, // OpenThinker
  }),
  defineFormat('Here is my thought process:', 'Here is my response:', { isProse: true }), // Granite
  // Harmony channels (gpt-oss), with and without their special tokens.
  {
    opening: String.raw`(?:<\|start\|>assistant)?<\|channel\|>(?:analysis|commentary)`,
    closing: String.raw`<\|channel\|>final ?(?:<\|constrain\|>)?\w{0,16}<\|message\|>`,
    wrapper: /<\|(?:return|end)\|>\s*$/g,
  },
  { opening: 'analysis', closing: 'assistantfinal', isProse: true },
];

const PATTERNS = FORMATS.map((format) => ({
  ...format,
  leadingOpening: new RegExp(String.raw`^\s*(?:${format.opening})`, 'i'),
  delimiters: new RegExp(`(${format.opening})|${format.closing}`, 'gi'),
}));
type Pattern = (typeof PATTERNS)[number];

const ANY_DELIMITER = new RegExp(
  FORMATS.flatMap(({ opening, closing, isProse }) => (isProse ? closing : [opening, closing])).join('|'),
  'i',
);

function hasReasoningDelimiter(text: string): boolean {
  return ANY_DELIMITER.test(text);
}

/** How many characters beside a delimiter must equal the prompt's for it to count as copied. */
const CONTEXT_LENGTH = 12;
/** A translated or redacted block is at most this many times as long, or as short, as its source. */
const MAX_LENGTH_RATIO = 2;

/** One closing delimiter, from `start` to `end`. */
interface Closing {
  start: number;
  end: number;
  /** The range of the first opening delimiter since the previous closing one. */
  opening?: { start: number; end: number };
  /** The size of the text since `opening`, or else since the previous closing delimiter. */
  blockBytes: number;
}

function* findClosings(text: string, { delimiters }: Pattern): Generator<Closing> {
  let opening: Closing['opening'];
  let previousEnd = 0;
  for (const match of text.matchAll(delimiters)) {
    const range = { start: match.index, end: match.index + match[0].length };
    const isQuoted = /^(["'`])\1$/.test(text.charAt(range.start - 1) + text.charAt(range.end));
    if (isQuoted && (text[range.start - 1] === '`' || !/\S/.test(text[range.start - 2] ?? ''))) continue;
    if (match[1]) opening ??= range;
    else {
      yield { ...range, opening, blockBytes: Buffer.byteLength(text.slice(opening?.end ?? previousEnd, range.start)) };
      previousEnd = range.end;
      opening = undefined;
    }
  }
}

function getPrecedingText(text: string, { start }: Closing): string {
  return text.slice(Math.max(0, start - CONTEXT_LENGTH), start).toLowerCase();
}

/** What translation and redaction preserve: the whitespace on each side of a delimiter, and whether it has a pair. */
function getLayout(text: string, { start, end, opening }: Closing): string {
  const whitespace = [text[start - 1], text[end]].map((character = '') => (/\s/.test(character) ? character : ''));
  return [...whitespace, Boolean(opening)].join('|');
}

function isWithinRatio(bytes: number, sourceBytes: number): boolean {
  return bytes <= sourceBytes * MAX_LENGTH_RATIO + CONTEXT_LENGTH;
}

/** The delimiters of one format in the prompt, which a response may reproduce as ordinary text. */
class PromptDelimiters {
  readonly isEmpty: boolean;
  readonly closingCount: number = 0;
  readonly #prompt: string;
  readonly #precedingTexts = new Set<string>();
  /** Sets, so that a row with thousands of tags does not cost quadratic time. */
  readonly #blockBytesByLayout = new Map<string, Set<number>>();

  constructor(prompt: string, pattern: Pattern) {
    this.isEmpty = prompt.search(pattern.delimiters) < 0;
    this.#prompt = prompt;
    for (const closing of findClosings(prompt, pattern)) {
      this.closingCount++;
      this.#precedingTexts.add(getPrecedingText(prompt, closing));
      this.#blockBytesByLayout.getOrInsertComputed(getLayout(prompt, closing), () => new Set()).add(closing.blockBytes);
    }
  }

  includes(text: string): boolean {
    return this.#prompt.toLowerCase().includes(text.toLowerCase());
  }

  hasCopySource(text: string, closing: Closing): boolean {
    if (closing.start >= CONTEXT_LENGTH) return this.#precedingTexts.has(getPrecedingText(text, closing));
    return this.includes(text.slice(0, closing.end + CONTEXT_LENGTH - closing.start));
  }

  /** Whether the prompt has a delimiter with the same layout, which closes a block of similar length. */
  hasRewriteSource(text: string, closing: Closing): boolean {
    const { blockBytes, opening } = closing;
    const sourceSizes = this.#blockBytesByLayout.get(getLayout(text, closing)) ?? new Set<number>();
    // Without an opening delimiter, sourceBytes includes the template's text and is only an upper bound.
    return sourceSizes
      .values()
      .some(
        (sourceBytes) => isWithinRatio(blockBytes, sourceBytes) && (!opening || isWithinRatio(sourceBytes, blockBytes)),
      );
  }
}

function startsLine(text: string, index: number): boolean {
  return text[index - 1] === '\n';
}

function getLinePrefix(text: string, index: number): string {
  return text.slice(text.lastIndexOf('\n', index) + 1, index);
}

function isInCodeFence(text: string, index: number): boolean {
  return text.slice(0, index).split('```').length % 2 === 0;
}

/** `text` without its first reasoning block in one format. It is empty if that block is not closed. */
function removeBlock(text: string, pattern: Pattern, prompt: PromptDelimiters): string {
  const leadingOpening = pattern.leadingOpening.exec(text)?.[0];
  if (pattern.isProse && !leadingOpening) return text;
  const closings = [...findClosings(text, pattern)];
  let isOpeningCopied = false;
  for (const [index, closing] of closings.entries()) {
    const { start, end, opening } = closing;
    if (!prompt.isEmpty) {
      const hasSurplus = closings.length - index > prompt.closingCount;
      if (prompt.hasCopySource(text, closing) || (!hasSurplus && prompt.hasRewriteSource(text, closing))) {
        isOpeningCopied ||= index === 0 && prompt.hasRewriteSource(text, closing);
        continue;
      }
      // A sentence that mentions the prompt's tag. A server puts no space before the delimiter that it emits.
      if (!leadingOpening && text[start - 1] === ' ' && text[end] !== '\n') continue;
    }
    const rest = text.slice(end).trimStart();
    // An opening tag inside a line is only mentioned if the closing tag starts a line.
    if (leadingOpening || !opening || (startsLine(text, start) && /\S/.test(getLinePrefix(text, opening.start))))
      return pattern.wrapper ? rest.replace(pattern.wrapper, '') : rest;
    if (prompt.isEmpty && !pattern.isElement && startsLine(text, opening.start) && !isInCodeFence(text, start))
      return text.slice(0, opening.start) + rest;
  }
  if (!leadingOpening || pattern.isProse || isOpeningCopied) return text;
  return prompt.includes(text.slice(0, leadingOpening.length + CONTEXT_LENGTH).trim()) ? text : '';
}

/** A delimiter inside a JSON string is data. */
function isJsonDocument(text: string): boolean {
  const json = text.trim().replace(/^```\w*\n|```$/g, '');
  if (!/^\s*[[{]/.test(json)) return false;
  try {
    JSON.parse(json);
    return true;
  } catch {
    return false;
  }
}

/** Each block costs a pass over the response. One with more blocks than this is a generation loop, with no output. */
const MAX_BLOCKS = 64;

/**
 * The output in a response to `messages`, without inline reasoning. It is empty if the reasoning never ends.
 * Delimiters that the response reproduces from `messages` are kept. Applying it to its own result changes nothing.
 */
export function stripReasoning(text: string, messages: Message[]): string {
  if (!hasReasoningDelimiter(text)) return text;
  const promptText = messages
    .flatMap((message) => (message.role === 'assistant' ? [] : getMessageText(message)))
    .join('\n');
  const prompts = new Map<Pattern, PromptDelimiters>();
  let output = text;
  for (let blockCount = 0; blockCount <= MAX_BLOCKS; blockCount++) {
    if (isJsonDocument(output)) return output;
    const input = output;
    // The format that opens the response goes first, because its reasoning may mention the delimiters of another.
    const patterns = PATTERNS.filter(({ delimiters }) => input.search(delimiters) >= 0).sort(
      (a, b) => Number(b.leadingOpening.test(input)) - Number(a.leadingOpening.test(input)),
    );
    for (const pattern of patterns) {
      const prompt = prompts.getOrInsertComputed(pattern, () => new PromptDelimiters(promptText, pattern));
      output = removeBlock(input, pattern, prompt);
      if (output !== input) break;
    }
    if (output === input) return output;
  }
  return '';
}

// Longer than any delimiter, so that one that spans two chunks is found.
const LOOKBEHIND_LENGTH = 64;
const PARTIAL_DELIMITER = /[<[◁]\S*$/;

/** Forwards the output in a streamed response as it arrives, and withholds whatever may be reasoning. */
export class ReasoningStreamFilter {
  readonly #messages: Message[];
  readonly #promptHasDelimiter: boolean;
  readonly #onText: (text: string) => void;
  #pending = '';
  #forwarded = '';
  #isPendingOutput: boolean;
  #followsReasoning = false;

  /**
   * Reasoning with only a closing tag looks like output until that tag arrives. So the start of a response is forwarded
   * only if `startsWithOutput` says that the model does not write it.
   */
  constructor(messages: Message[], startsWithOutput: boolean, onText: (text: string) => void) {
    this.#messages = messages;
    this.#promptHasDelimiter = messages.some((message) => hasReasoningDelimiter(getMessageText(message)));
    this.#isPendingOutput = startsWithOutput;
    this.#onText = onText;
  }

  write(chunk: string): void {
    this.#pending += chunk;
    if (hasReasoningDelimiter(this.#pending.slice(-chunk.length - LOOKBEHIND_LENGTH))) this.#handleDelimiter();
    if (!this.#isPendingOutput) return;
    if (!this.#forwarded && this.#followsReasoning) this.#pending = this.#pending.trimStart();
    const withheld = PARTIAL_DELIMITER.exec(this.#pending.slice(-LOOKBEHIND_LENGTH))?.[0] ?? '';
    const text = this.#pending.slice(0, this.#pending.length - withheld.length);
    if (!(this.#forwarded ? text : text.trim())) return;
    this.#pending = withheld;
    this.#forwarded += text;
    this.#onText(text);
  }

  #handleDelimiter(): void {
    this.#isPendingOutput = false;
    // In these cases only the complete response shows what the delimiter means.
    if (this.#forwarded || this.#promptHasDelimiter) return;
    const output = stripReasoning(this.#pending, this.#messages);
    // An output that starts with "<|" may be in a wrapper, whose end has yet to arrive.
    if (!output || output === this.#pending || '<|'.startsWith(output.slice(0, 2))) return;
    this.#pending = output;
    this.#isPendingOutput = this.#followsReasoning = true;
  }

  /** Forwards the rest of `output`, which is the complete response without its reasoning. */
  end(output: string): void {
    if (!output.startsWith(this.#forwarded)) {
      const message = "The streamed text was the model's reasoning. Discard it and send the request again.";
      throw new ApwaError('BadResponse', message);
    }
    if (output.length > this.#forwarded.length) this.#onText(output.slice(this.#forwarded.length));
  }
}
