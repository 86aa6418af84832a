import { PDFDocument, type PDFPage, StandardFonts } from '@cantoo/pdf-lib';
import { createCanvas } from '@napi-rs/canvas';
import JSZip from 'jszip';

/** A white image whose top left quarter is `color`. */
export function createImage(
  width: number,
  height: number,
  type: 'png' | 'jpeg' = 'png',
  color: string = 'red',
): Buffer {
  const canvas = createCanvas(width, height);
  const context = canvas.getContext('2d');
  context.fillStyle = 'white';
  context.fillRect(0, 0, width, height);
  context.fillStyle = color;
  context.fillRect(0, 0, width / 2, height / 2);
  return type === 'png' ? canvas.encodeSync('png') : canvas.encodeSync('jpeg');
}

/** Draws a page that is one image, as a scanner produces it. */
export async function drawScan(page: PDFPage): Promise<void> {
  page.drawImage(await page.doc.embedPng(createImage(60, 80)), page.getSize());
}

/** A PDF with a page for each text or drawing function. `finish` may change the document before it is saved. */
export async function createPdf(
  pages: (string | ((page: PDFPage) => Promise<void> | void))[],
  finish?: (document: PDFDocument) => void,
): Promise<Uint8Array> {
  const document = await PDFDocument.create();
  const font = await document.embedFont(StandardFonts.Helvetica);
  for (const content of pages) {
    const page = document.addPage();
    page.setFont(font);
    page.setFontSize(11);
    page.setLineHeight(14);
    if (typeof content !== 'string') await content(page);
    else if (content) page.drawText(content, { x: 60, y: 760 });
  }
  finish?.(document);
  return document.save();
}

export const createEncryptedPdf = (): Promise<Uint8Array> =>
  createPdf(['Confidential'], (document) => document.encrypt({ userPassword: 'user', ownerPassword: 'owner' }));

const WORD_NAMESPACE = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"';

/** A Word document from the XML of its body and of its page header. */
export function createDocx(bodyXml: string, headerXml?: string): Promise<Uint8Array> {
  const zip = new JSZip();
  zip.file('word/document.xml', `<w:document ${WORD_NAMESPACE}><w:body>${bodyXml}</w:body></w:document>`);
  if (headerXml) zip.file('word/header1.xml', `<w:hdr ${WORD_NAMESPACE}>${headerXml}</w:hdr>`);
  return zip.generateAsync({ type: 'uint8array', compression: 'DEFLATE' });
}
