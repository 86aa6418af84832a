import { ValidationError } from '../../api/errors.ts';
import { MAX_LISTED_SKIPPED_FILES, type Omissions } from '../../api/v1alpha1/documents.ts';
import type { Format } from '../../api/v1alpha1/table.ts';
import { checkExtension, COMPRESSION_SUFFIX, type SourceFile } from '../formats/file.ts';
import { forEachText, isTextName, splitParagraphs } from '../formats/text.ts';
import type { ImageCell } from '../images/cell.ts';
import { getStagedImageDirectory } from '../images/commit.ts';
import { createRowTooLargeError, MAX_ROW_BYTES } from '../limits.ts';
import type { ScratchSpace } from '../scratch-space.ts';
import { buildSpoolCellSql, exceedsByteLimit, type Spool } from '../spool.ts';
import type { FileRelation } from '../sql.ts';
import { type DocumentKind, getKindFromName, getKindFromSignature } from './kinds.ts';
import { DocumentParser, type ParseRequest } from './parser.ts';

export const NO_TEXT_LAYER_MARKER = '[This page has no text layer.]';

const IMAGES_ADVICE = 'Set format.images: true, and send the column "image" to a vision model with attachments.';

type AddRow = (text: string, image?: ImageCell | ImageCell[]) => void;

/** Undefined for a file that is read as plain text. */
async function resolveKind(file: SourceFile, format: Format): Promise<DocumentKind | undefined> {
  if (format.type === 'text' || isTextName(file.name)) return undefined;
  const kind = getKindFromName(file.name);
  if (kind) return kind;
  checkExtension(file.name.replace(COMPRESSION_SUFFIX, ''));
  return getKindFromSignature(file);
}

/** Resolves to the number of pages whose content is in neither a text nor an image cell. */
async function readDocument(parser: DocumentParser, request: ParseRequest, addRow: AddRow): Promise<number> {
  const { file, kind, format } = request;
  if (kind === 'image' && !format.images)
    throw new ValidationError('NoTextLayer', `${file.name} is an image, so it has no text. ${IMAGES_ADVICE}`);
  const texts: string[] = [];
  const images: ImageCell[] = [];
  let [textLength, readPageCount, unreadPageCount] = [0, 0, 0];
  await parser.parse(request, ({ text, lacksTextLayer, image }) => {
    if (lacksTextLayer && !image) unreadPageCount++;
    else if (text) readPageCount++;
    // PostgreSQL and many model servers reject NUL and lone surrogates, which a PDF's font can map a glyph to.
    text = text.replaceAll('\0', '').toWellFormed();
    if (lacksTextLayer) text = text ? `${text}\n\n${NO_TEXT_LAYER_MARKER}` : NO_TEXT_LAYER_MARKER;
    if (format.split === 'page') return addRow(text, image);
    if (format.split === 'paragraph') return splitParagraphs(text).forEach((paragraph) => addRow(paragraph));
    if (text) texts.push(text);
    if (image) images.push(image);
    if ((textLength += text.length) > MAX_ROW_BYTES) throw createRowTooLargeError(file.name, getSplitAdvice(kind));
  });
  if (unreadPageCount && !readPageCount) {
    const advice = kind === 'pdf' ? IMAGES_ADVICE : 'Print it to PDF, and set format.images: true.';
    throw new ValidationError('NoTextLayer', `${file.name} has no text layer on any page. ${advice}`);
  }
  if (format.split === 'file') addRow(texts.join('\n\n'), images.length > 1 ? images : images[0]);
  return unreadPageCount;
}

function getSplitAdvice(kind: DocumentKind | undefined): string {
  return `Set format.split: ${kind === 'pdf' ? 'page' : 'paragraph'}.`;
}

function checkOptions({ images, split }: Format): void {
  if (images && split === 'paragraph')
    throw new ValidationError('InvalidSpec', 'format.images needs format.split: page or file, not paragraph.');
}

/** A copy of `spool` without the byte ranges in `skippedRanges`. */
function copyWithoutRanges(scratch: ScratchSpace, spool: Spool, skippedRanges: [number, number][]): Spool {
  const copy = scratch.createSpool();
  let offset = 0;
  for (const [start, end] of [...skippedRanges, [spool.size, spool.size] as const]) {
    copy.copy(spool, offset, start);
    offset = end;
  }
  scratch.discardSpool(spool);
  return copy;
}

/**
 * A row for each file, page or paragraph of text files and documents. `index` counts from 0 within a file, so a new file
 * changes no other row.
 */
export async function readDocuments(
  scratch: ScratchSpace,
  files: SourceFile[],
  format: Format,
  onOmissions?: (omissions: Omissions) => void,
): Promise<FileRelation> {
  checkOptions(format);
  await using parser = new DocumentParser();
  const imageDirectory = getStagedImageDirectory(scratch);
  const spool = scratch.createSpool();
  const skippedRanges: [number, number][] = [];
  const omissions: Omissions = { skippedFileCount: 0, skippedFiles: [], pagesWithoutText: 0 };
  for (const [fileIndex, file] of files.entries()) {
    const startOffset = spool.size;
    let index = 0;
    try {
      const kind = await resolveKind(file, format);
      const addRow: AddRow = (text, image) => {
        const cells = [file.name, String(index++), text, String(fileIndex), image ? JSON.stringify(image) : null];
        if (exceedsByteLimit(cells)) throw createRowTooLargeError(file.name, getSplitAdvice(kind));
        spool.add(cells);
      };
      if (kind)
        omissions.pagesWithoutText += await readDocument(parser, { file, kind, format, imageDirectory }, addRow);
      else await forEachText(file, format, addRow);
    } catch (error) {
      // An unknown encoding is an error in the spec, not in the file.
      if (!(error instanceof ValidationError) || error.reason === 'UnknownEncoding') throw error;
      const { reason, message, detail } = error;
      const areAllUnreadable = ++omissions.skippedFileCount === files.length;
      if (format.unreadableFiles !== 'Skip' || areAllUnreadable) {
        if (files.length === 1) throw error;
        const advice = areAllUnreadable
          ? `None of the ${files.length} files can be read.`
          : 'To load the other files, set format.unreadableFiles: Skip.';
        throw new ValidationError(reason, `${message} ${advice}`, detail);
      }
      if (omissions.skippedFiles.length < MAX_LISTED_SKIPPED_FILES)
        omissions.skippedFiles.push({ name: file.name.slice(-1024), reason });
      if (spool.size > startOffset) skippedRanges.push([startOffset, spool.size]);
    }
  }
  if (omissions.skippedFileCount || omissions.pagesWithoutText) onOmissions?.(omissions);
  return {
    from: (skippedRanges.length ? copyWithoutRanges(scratch, spool, skippedRanges) : spool).buildScanSql(),
    fileIndex: buildSpoolCellSql(3),
    fields: [
      { name: 'file', type: 'VARCHAR', sql: buildSpoolCellSql(0) },
      { name: 'index', type: 'BIGINT', sql: `${buildSpoolCellSql(1)}::BIGINT` },
      { name: 'text', type: 'VARCHAR', sql: buildSpoolCellSql(2) },
      ...(format.images ? [{ name: 'image', type: 'JSON', sql: `${buildSpoolCellSql(4)}::JSON` }] : []),
    ],
  };
}
