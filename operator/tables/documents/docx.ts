import JSZip from 'jszip';
import mammoth from 'mammoth';
import { ValidationError } from '../../api/errors.ts';
import type { SourceFile } from '../formats/file.ts';
import { convertHtmlToMarkdown } from './markdown.ts';
import type { Page } from './page.ts';

const OLE_SIGNATURE = 'd0cf11e0';
const MAIN_PART = 'word/document.xml';

const OPTIONS = {
  styleMap: ["p[style-name='Title'] => h1:fresh"],
  // The document's own style map could hide text.
  includeEmbeddedStyleMap: false,
  convertImage: mammoth.images.imgElement(async () => ({ src: '' })),
};

/** Converts the part `partName` as if it were the main part, because mammoth reads no headers or footers itself. */
async function convertPart(zip: JSZip, partName: string): Promise<string> {
  const getEntry = (name: string): JSZip.JSZipObject | null =>
    zip.file(name.replace(/(?<=^word\/(_rels\/)?)document\.xml/, partName.slice('word/'.length)));
  const file = {
    exists: (name: string): boolean => getEntry(name) !== null,
    async read(name: string, encoding: string): Promise<string> {
      const xml = new TextDecoder(encoding).decode(await getEntry(name)!.async('uint8array'));
      if (name !== MAIN_PART || partName === MAIN_PART) return xml;
      return xml
        .replace(/<w:(?:hdr|ftr)\b([^>]*[^/])>/, '<w:document$1><w:body>')
        .replace(/<\/w:(?:hdr|ftr)>/, '</w:body></w:document>')
        .replace(/<w:(?:hdr|ftr)\b([^>]*)\/>/, '<w:document$1><w:body/></w:document>');
    },
  };
  return (await mammoth.convertToHtml({ file } as never, OPTIONS)).value;
}

async function convertParts(zip: JSZip, namePattern: RegExp): Promise<string[]> {
  const texts = new Set<string>();
  for (const { name } of zip.file(namePattern)) texts.add(convertHtmlToMarkdown(await convertPart(zip, name)));
  return [...texts];
}

export async function* readPages({ name }: SourceFile, bytes: Buffer): AsyncGenerator<Page> {
  if (bytes.toString('hex', 0, 4) === OLE_SIGNATURE) {
    throw bytes.includes('EncryptedPackage', 0, 'utf16le')
      ? new ValidationError('EncryptedFile', `${name} is encrypted. Remove its password.`)
      : new ValidationError('UnknownFormat', `${name} is in the Word 97 format. Save it as .docx.`);
  }
  const zip = await JSZip.loadAsync(bytes);
  const html = await convertPart(zip, MAIN_PART);
  const body = convertHtmlToMarkdown(html);
  const headers = await convertParts(zip, /^word\/header\d*\.xml$/);
  const footers = await convertParts(zip, /^word\/footer\d*\.xml$/);
  yield {
    text: [...headers, body, ...footers].filter(Boolean).join('\n\n'),
    lacksTextLayer: html.includes('<img') && !html.replace(/<[^>]*>/g, '').trim(),
  };
}
