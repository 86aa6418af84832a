import { type FormField, initSync, LiteParse, type ParsedPage } from '@llamaindex/liteparse-wasm';
import { ValidationError } from '../../api/errors.ts';
import type { Format } from '../../api/v1alpha1/table.ts';
import type { SourceFile } from '../formats/file.ts';
import type { Page } from './page.ts';
import type { PdfRenderer } from './pdf-renderer.ts';
import { readWasm } from './wasm.ts';

const MAX_PAGES = 100_000;
const BATCH_PAGE_COUNT = 100;
/** A page that is one image with less text than this is a scan with a stamp, such as a fax header. */
const MAX_STAMP_LENGTH = 100;
/** PDFium's FORMTYPE_XFA_FULL. The pages of such a file hold only a request to open it in Adobe Reader. */
const DYNAMIC_XFA_FORM_TYPE = 2;
const RIGHT_TO_LEFT_LETTERS = /[\p{Script=Hebrew}\p{Script=Arabic}\p{Script=Syriac}\p{Script=Thaana}]/gu;
const MIN_RIGHT_TO_LEFT_FRACTION = 0.2;

initSync({ module: readWasm('@llamaindex/liteparse-wasm/liteparse_wasm_bg.wasm') });

const parser = new LiteParse({
  outputFormat: 'markdown',
  ocrEnabled: false,
  quiet: true,
  maxPages: MAX_PAGES,
  imageMode: 'off',
  extractFormFields: true,
  extractAnnotations: true,
  includeComplexity: true,
  // By default the library drops or rewrites these.
  keepHeadersFooters: true,
  preserveVerySmallText: true,
  normalizePunctuation: false,
});

/** `widgets` are the controls of one field. A radio group has several. */
function formatFieldValue(widgets: FormField[]): string {
  const { type, value, selectedOptions } = widgets[0]!;
  if (type !== 'checkbox' && type !== 'radio') return selectedOptions.join(', ') || (value ?? '');
  const checked = widgets.find((widget) => widget.checked);
  if (type === 'checkbox' && (widgets[0]!.controlCount ?? 1) === 1) return checked ? '[x]' : '[ ]';
  return checked?.value ?? '';
}

/** Form values and typed annotations are not part of a page's text layer, so they are listed after it. */
function formatEnteredText({ formFields = [], annotations = [] }: ParsedPage): string[] {
  const inputs = formFields.filter(({ type }) => !/button|signature/.test(type));
  const fields = [...Map.groupBy(inputs, ({ name, id }) => name ?? id)].map(([name, widgets]) => {
    const value = formatFieldValue(widgets).replace(/\r\n?|\n/g, '\n  ');
    return `- ${widgets[0]!.alternateName || name}: ${value}`.trimEnd();
  });
  const typedTexts = annotations.flatMap(({ subtype, contents }) =>
    /^free_?text$/i.test(subtype) && contents ? [contents.replace(/\r\n?/g, '\n')] : [],
  );
  return fields.length ? [...typedTexts, `Form fields:\n\n${fields.join('\n')}`] : typedTexts;
}

function isRightToLeft({ markdown, formFields }: ParsedPage): boolean {
  const letterCount = markdown.match(RIGHT_TO_LEFT_LETTERS)?.length ?? 0;
  // The right-to-left reader garbles form values.
  return letterCount > MIN_RIGHT_TO_LEFT_FRACTION * markdown.length && !formFields?.length;
}

function isScan({ complexity }: ParsedPage): boolean {
  const { fullPageImage, textLength, isGarbled } = complexity!;
  return isGarbled || (fullPageImage && textLength < MAX_STAMP_LENGTH);
}

export async function* readPages({ name }: SourceFile, bytes: Buffer, format: Format): AsyncGenerator<Page> {
  // The library would read an image as a document.
  if (!bytes.subarray(0, 1024).includes('%PDF-'))
    throw new ValidationError('UnreadableFile', `${name} is not a PDF file: it has no PDF header.`);
  using session = await parser.openBatchSession(bytes, BATCH_PAGE_COUNT).catch((error: Error) => {
    // The library reports this only as text.
    if (!/password|security/i.test(error.message)) throw error;
    throw new ValidationError('EncryptedFile', `${name} is encrypted. Remove its password.`);
  });
  if (session.totalPages > MAX_PAGES)
    throw new ValidationError('DocumentTooLarge', `${name} has more than ${MAX_PAGES} pages. Split it.`);
  using resources = new DisposableStack();
  let renderer: PdfRenderer | undefined;
  const getRenderer = async (): Promise<PdfRenderer> =>
    (renderer ??= resources.use(await (await import('./pdf-renderer.ts')).openRenderer(bytes)));

  for (let batch; (batch = await session.nextBatch());) {
    const { pages, formType } = batch.result;
    if (formType === DYNAMIC_XFA_FORM_TYPE)
      throw new ValidationError('UnreadableFile', `${name} is a dynamic XFA form. Print it to PDF in Adobe Reader.`);
    const rightToLeftPages = pages.filter(isRightToLeft);
    const rightToLeftTexts = rightToLeftPages.length
      ? (await import('./pdf-right-to-left.ts')).readRightToLeftPages(bytes, rightToLeftPages)
      : undefined;
    for (const page of pages) {
      const pageIndex = page.pageNum - 1;
      const body = page.textItems.length ? (rightToLeftTexts?.get(page.pageNum) ?? page.markdown).trim() : '';
      yield {
        text: [body, ...formatEnteredText(page)].filter(Boolean).join('\n\n'),
        lacksTextLayer: body ? isScan(page) : !(await (await getRenderer()).isBlank(pageIndex)),
        image: format.images ? await (await getRenderer()).renderImage(pageIndex) : undefined,
      };
    }
  }
}
