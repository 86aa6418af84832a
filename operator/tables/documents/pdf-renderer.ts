// LiteParse can render too, but returns a PNG as an array of numbers, which takes over a second a page.
import { type PDFiumDocument, PDFiumLibrary } from '@hyzyla/pdfium';
import { MAX_IMAGE_SIDE } from '../images/cell.ts';
import { type Bitmap, createBitmapCanvas, type EncodedImage, encodeJpeg } from '../images/normalize.ts';
import { readWasm } from './wasm.ts';

const BLANK_CHECK_SIDE = 256;

const library = await PDFiumLibrary.init({ wasmBinary: readWasm('@hyzyla/pdfium/pdfium.wasm') });

export class PdfRenderer implements Disposable {
  readonly #document: PDFiumDocument;

  constructor(document: PDFiumDocument) {
    this.#document = document;
    document.initializeFormFields();
  }

  async #render(pageIndex: number, longerSide: number): Promise<Bitmap> {
    const page = this.#document.getPage(pageIndex);
    try {
      const { originalWidth, originalHeight } = page.getOriginalSize();
      const scale = longerSide / Math.max(originalWidth, originalHeight);
      return await page.render({
        width: Math.max(1, Math.round(originalWidth * scale)),
        height: Math.max(1, Math.round(originalHeight * scale)),
        colorSpace: 'RGBA',
        renderFormFields: true,
        render: 'bitmap',
      });
    } finally {
      page.close();
    }
  }

  async renderImage(pageIndex: number): Promise<EncodedImage> {
    return encodeJpeg(createBitmapCanvas(await this.#render(pageIndex, MAX_IMAGE_SIDE)));
  }

  /** Whether all of the page's pixels have the same color. */
  async isBlank(pageIndex: number): Promise<boolean> {
    const { data } = await this.#render(pageIndex, BLANK_CHECK_SIDE);
    return data.every((value, index) => value === data[index % 4]);
  }

  [Symbol.dispose](): void {
    this.#document.destroy();
  }
}

export async function openRenderer(bytes: Buffer): Promise<PdfRenderer> {
  return new PdfRenderer(await library.loadDocument(bytes));
}
