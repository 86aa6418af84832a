import type { Format } from '../../api/v1alpha1/table.ts';
import { createRowTooLargeError, MAX_ROW_BYTES } from '../limits.ts';
import {
  checkNotBinary,
  COMPRESSION_SUFFIX,
  forEachLine,
  formatLocation,
  readTextChunks,
  type SourceFile,
} from './file.ts';

export const TEXT_EXTENSION: RegExp = /\.(txt|text|md|markdown|rst|xml|tex|log|eml)$/i;

export function isTextName(name: string): boolean {
  return TEXT_EXTENSION.test(name.replace(COMPRESSION_SUFFIX, ''));
}

async function readWholeFile(file: SourceFile, format: Format): Promise<string> {
  let text = '';
  for await (const chunk of readTextChunks(file, format)) {
    text += chunk;
    if (text.length > MAX_ROW_BYTES) throw createRowTooLargeError(file.name, 'Set format.split: paragraph.');
  }
  return text.replace(/\r\n?/g, '\n');
}

async function forEachParagraph(file: SourceFile, format: Format, onParagraph: (text: string) => void): Promise<void> {
  let paragraph = '';
  const flushParagraph = (): void => {
    if (paragraph) onParagraph(paragraph);
    paragraph = '';
  };
  await forEachLine(file, format, (text, line) => {
    if (text.trim() === '') flushParagraph();
    else paragraph += paragraph ? `\n${text}` : text;
    if (paragraph.length > MAX_ROW_BYTES)
      throw createRowTooLargeError(`The paragraph at ${formatLocation(file, line)}`);
  });
  flushParagraph();
}

/** The blocks of lines between blank lines, as `forEachParagraph` finds them in a file. */
export function splitParagraphs(text: string): string[] {
  return text.split(/\n\s*\n/).filter((paragraph) => paragraph.trim() !== '');
}

/** Calls `onText` with the file's text, or with each of its paragraphs. A text file is one page. */
export async function forEachText(file: SourceFile, format: Format, onText: (text: string) => void): Promise<void> {
  const checkAndEmit = (text: string): void => {
    checkNotBinary(file.name, text);
    onText(text);
  };
  if (format.split === 'paragraph') await forEachParagraph(file, format, checkAndEmit);
  else checkAndEmit(await readWholeFile(file, format));
}
