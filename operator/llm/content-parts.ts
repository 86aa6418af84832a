import { getImages, getMessageText, type Image, type Message } from './messages.ts';

/** The prefixes of a prompt that the provider is to cache. */
export interface CacheMarks {
  /** The field on a content part: OpenAI's or Anthropic's. */
  field: 'prompt_cache_breakpoint' | 'cache_control';
  /** The indexes of the messages at whose end a prefix ends. */
  messageIndexes: number[];
  /** A prefix that ends inside a message, after `length` UTF-16 units. */
  partial?: { messageIndex: number; length: number };
}

/** One protocol's content parts. */
export interface PartFactory<Part> {
  buildText(text: string): Part;
  buildImage(image: Image): Part;
}

export function addCacheMark(part: object | undefined, { field }: CacheMarks): void {
  if (part) Object.assign(part, { [field]: field === 'cache_control' ? { type: 'ephemeral' } : { mode: 'explicit' } });
}

/** Whether the message at `index` has images or a mark, which a string cannot hold. */
export function needsParts(message: Message, index: number, marks: CacheMarks | undefined): boolean {
  const isMarked = marks?.messageIndexes.includes(index) || marks?.partial?.messageIndex === index;
  return Boolean(getImages(message) ?? (isMarked && typeof message.content === 'string' && /\S/.test(message.content)));
}

const MAX_LINE_SEARCH_LENGTH = 80;

/** Some servers join text parts with a newline, so a nearby line end is preferred. A surrogate pair stays whole. */
function findSplitIndex(text: string, length: number): number {
  const lineEnd = text.lastIndexOf('\n', length - 1) + 1;
  if (lineEnd && length - lineEnd <= MAX_LINE_SEARCH_LENGTH) return lineEnd;
  return text.codePointAt(length - 1)! > 0xffff ? length - 1 : length;
}

/** The shared text of the message at `index`, then its images, then the rest of its text. */
export function buildParts<Part extends object>(
  message: Message,
  index: number,
  marks: CacheMarks | undefined,
  factory: PartFactory<Part>,
): Part[] {
  // Anthropic rejects a text part without any visible character.
  const buildTextParts = (text: string): Part[] => (/\S/.test(text) ? [factory.buildText(text)] : []);
  const text = getMessageText(message);
  let splitIndex = marks?.partial?.messageIndex === index ? findSplitIndex(text, marks.partial.length) : 0;
  // Whitespace cannot be a part of its own, so it stays with the adjacent text.
  if (!/\S/.test(text.slice(0, splitIndex))) splitIndex = 0;
  else if (!/\S/.test(text.slice(splitIndex))) splitIndex = text.length;
  const parts = buildTextParts(text.slice(0, splitIndex));
  if (marks) addCacheMark(parts[0], marks);
  for (const image of getImages(message) ?? []) parts.push(factory.buildImage(image));
  parts.push(...buildTextParts(text.slice(splitIndex)));
  if (marks?.messageIndexes.includes(index)) addCacheMark(parts.at(-1), marks);
  return parts;
}
