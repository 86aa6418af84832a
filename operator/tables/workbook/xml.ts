import { StringDecoder } from 'node:string_decoder';
import { Parser } from 'htmlparser2';
import { ValidationError } from '../../api/errors.ts';
import { createRowTooLargeError, MAX_ROW_BYTES } from '../limits.ts';

const MAX_ELEMENT_DEPTH = 64;

export type Attributes = Record<string, string | undefined>;

/** Element names have no namespace prefix, because writers choose their own. */
export interface XmlHandler {
  onOpen(name: string, attributes: Attributes): void;
  onText?(text: string): void;
  onClose?(name: string): void;
}

export function createInvalidWorkbookError(location: string, cause: string): ValidationError {
  return new ValidationError('InvalidWorkbook', `${location} ${cause}. Open the workbook and save it again as .xlsx.`);
}

export async function* decodeUtf8(chunks: AsyncIterable<Buffer>): AsyncGenerator<string> {
  const decoder = new StringDecoder();
  for await (const bytes of chunks) yield decoder.write(bytes);
}

/** Streams a document to `handler`, and stops early once `isDone` returns true. No entity or DTD is expanded. */
export async function readXml(
  chunks: AsyncIterable<string>,
  location: string,
  handler: XmlHandler,
  isDone?: () => boolean,
): Promise<void> {
  let depth = 0;
  let lengthSinceElement = 0;
  const removePrefix = (name: string): string => name.slice(name.indexOf(':') + 1);
  const parser = new Parser(
    {
      onopentag(name, attributes) {
        if (++depth > MAX_ELEMENT_DEPTH)
          throw createInvalidWorkbookError(location, `is nested more than ${MAX_ELEMENT_DEPTH} levels deep`);
        lengthSinceElement = 0;
        handler.onOpen(removePrefix(name), attributes);
      },
      ontext: (text) => handler.onText?.(text),
      onclosetag(name) {
        depth--;
        handler.onClose?.(removePrefix(name));
      },
    },
    { xmlMode: true },
  );
  for await (const chunk of chunks) {
    lengthSinceElement += chunk.length;
    if (lengthSinceElement > MAX_ROW_BYTES) throw createRowTooLargeError(`An XML element in ${location}`);
    parser.write(chunk);
    if (isDone?.()) return;
  }
  if (depth !== 0) throw createInvalidWorkbookError(location, 'is truncated');
}

/** Collects the text of a string or a cell: its runs, without their phonetic guides. */
export class TextCollector {
  readonly #location: string;
  #text = '';
  #isInText = false;
  #isInPhoneticRun = false;

  constructor(location: string) {
    this.#location = location;
  }

  onOpen(name: string): void {
    if (name === 'rPh') this.#isInPhoneticRun = true;
    this.#isInText = (name === 't' || name === 'v') && !this.#isInPhoneticRun;
  }

  onText(text: string): void {
    if (this.#isInText && (this.#text += text).length > MAX_ROW_BYTES)
      throw createRowTooLargeError(`A cell in ${this.#location}`);
  }

  onClose(name: string): void {
    if (name === 'rPh') this.#isInPhoneticRun = false;
    this.#isInText = false;
  }

  /** Returns the text so far and resets it. A workbook escapes control characters as `_x000D_`. */
  takeText(): string {
    let text = this.#text;
    this.#text = '';
    if (text.includes('\r')) text = text.replace(/\r\n?/g, '\n');
    if (!text.includes('_x')) return text;
    return text
      .replace(/_x([\dA-Fa-f]{4})_/g, (_, hex: string) => String.fromCharCode(parseInt(hex, 16)))
      .toWellFormed();
  }
}
