// The entry point of the process that DocumentParser starts.
import { mkdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { setImmediate } from 'node:timers/promises';
import { promisify } from 'node:util';
import { Worker } from 'node:worker_threads';
import { ApwaError, ValidationError } from '../../api/errors.ts';
import { computeImageDigest } from '../../store/images.ts';
import { readByteChunks, type SourceFile } from '../formats/file.ts';
import type { ImageCell } from '../images/cell.ts';
import type { EncodedImage } from '../images/normalize.ts';
import type { DocumentKind } from './kinds.ts';
import type { PageReader } from './page.ts';
import type { ParseRequest, ParseResponse } from './parser.ts';

const MAX_FILE_BYTES = 512 * 2 ** 20;
const MAX_MEMORY_BYTES = Number(process.argv[2]);

const READERS: Record<DocumentKind, [description: string, load: () => Promise<{ readPages: PageReader }>]> = {
  pdf: ['a PDF file', () => import('./pdf.ts')],
  docx: ['a Word document', () => import('./docx.ts')],
  html: ['HTML', () => import('./html.ts')],
  image: ['an image', () => import('./image.ts')],
};

// The parsers block the main thread, so another thread enforces the memory limit and detects the parent's exit.
const WATCHDOG_SOURCE = `setInterval(() => {
  if (process.memoryUsage.rss() > ${MAX_MEMORY_BYTES} || process.ppid !== ${process.ppid}) process.kill(process.pid, 'SIGKILL');
}, 10);`;

function sendResponse(response: ParseResponse): Promise<unknown> {
  return promisify(process.send!.bind(process) as (message: ParseResponse, callback: () => void) => void)(response);
}

async function readBytes(file: SourceFile): Promise<Buffer> {
  const chunks: Buffer[] = [];
  let byteCount = 0;
  for await (const chunk of readByteChunks(file)) {
    chunks.push(chunk);
    if ((byteCount += chunk.length) > MAX_FILE_BYTES)
      throw new ValidationError('DocumentTooLarge', `${file.name} is over ${MAX_FILE_BYTES / 2 ** 20} MiB. Split it.`);
  }
  return Buffer.concat(chunks);
}

function stageImage(directory: string, { bytes, mediaType, width, height }: EncodedImage): ImageCell {
  const digest = computeImageDigest(bytes);
  mkdirSync(directory, { recursive: true });
  writeFileSync(join(directory, digest.slice('sha256:'.length)), bytes, { mode: 0o600 });
  return { digest, mediaType, width, height };
}

/** A library's message can quote the file, so it goes in `detail`. */
function translateError(error: unknown, { file, kind }: ParseRequest): ApwaError {
  if (error instanceof ApwaError) return error;
  const { code = '', syscall } = (error ?? {}) as NodeJS.ErrnoException;
  if (code === 'ENOSPC') return new ApwaError('DiskFull', `No disk space is left for the images of ${file.name}.`);
  if (syscall || /MODULE_NOT_FOUND/.test(code))
    return new ApwaError('InternalError', `The parser failed on ${file.name} (${code}).`, String(error));
  return new ValidationError(
    'UnreadableFile',
    `${file.name} cannot be read as ${READERS[kind][0]}. It is truncated, damaged or in another format.`,
    String(error),
  );
}

async function parseFile(request: ParseRequest): Promise<void> {
  const { file, kind, format, imageDirectory } = request;
  const { readPages } = await READERS[kind][1]();
  try {
    let pageCount = 0;
    for await (const { image, ...page } of readPages(file, await readBytes(file), format)) {
      await sendResponse({ page: { ...page, image: image && stageImage(imageDirectory, image) } });
      // Native bitmaps are freed by finalizers, which run only between turns of the event loop.
      if (image) await setImmediate();
      pageCount++;
    }
    if (pageCount === 0) throw new Error('The file has no pages.');
    // WebAssembly memory never shrinks, and must not count against the next file.
    await sendResponse({ isReusable: process.memoryUsage.rss() < MAX_MEMORY_BYTES / 2 });
  } catch (cause) {
    const error = translateError(cause, request);
    const { reason, message, detail } = error;
    await sendResponse({
      error: { reason, message, detail, isInvalidInput: error instanceof ValidationError },
      // A library that has thrown may be in an inconsistent state.
      isReusable: error === cause,
    });
  }
}

process.once('message', () => new Worker(WATCHDOG_SOURCE, { eval: true }).unref());
process.on('message', (request: ParseRequest) => void parseFile(request));
