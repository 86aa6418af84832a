import { isUtf8 } from 'node:buffer';
// @ts-expect-error The package has no type declarations.
import sniffEncoding from 'html-encoding-sniffer';
import type { Format } from '../../api/v1alpha1/table.ts';
import { checkNotBinary, readTextChunks, type SourceFile } from '../formats/file.ts';
import { convertHtmlToMarkdown } from './markdown.ts';
import type { Page } from './page.ts';

export async function* readPages(file: SourceFile, bytes: Buffer, format: Format): AsyncGenerator<Page> {
  // A page that was saved as UTF-8 often keeps its old <meta charset>, so that applies only to other bytes.
  const encoding =
    format.encoding === 'utf-8' && !isUtf8(bytes)
      ? (sniffEncoding(bytes, { defaultEncoding: format.encoding }) as string)
      : format.encoding;
  const html = (await Array.fromAsync(readTextChunks(file, { ...format, encoding }))).join('');
  checkNotBinary(file.name, html);
  const text = convertHtmlToMarkdown(html);
  yield { text, lacksTextLayer: !text && /<(script|img|i?frame|svg)\b/i.test(html) };
}
