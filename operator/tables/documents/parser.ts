import { type ChildProcess, fork } from 'node:child_process';
import { once } from 'node:events';
import { extname } from 'node:path';
import { ApwaError, type ErrorInfo, ValidationError } from '../../api/errors.ts';
import type { Format } from '../../api/v1alpha1/table.ts';
import type { SourceFile } from '../formats/file.ts';
import type { ImageCell } from '../images/cell.ts';
import { getTotalMemoryBytes } from '../query.ts';
import type { DocumentKind } from './kinds.ts';
import type { Page } from './page.ts';

export interface ParseRequest {
  file: SourceFile;
  kind: DocumentKind;
  format: Format;
  imageDirectory: string;
}

interface FileResult {
  error?: ErrorInfo & { detail?: string; isInvalidInput: boolean };
  /** Whether the process may parse another file. */
  isReusable: boolean;
}

export type ParseResponse = { page: Page<ImageCell> } | FileResult;

export interface ParserLimits {
  /** The maximum time until a file's next page. */
  pageTimeoutMs: number;
  maxMemoryBytes: number;
}

// The bundle has document-child.js in the same directory as its chunks.
const CHILD_URL = new URL(`./document-child${extname(import.meta.url)}`, import.meta.url);

const PAGE_TIMEOUT_MS = 120_000;
const MAX_MEMORY_BYTES = 2 * 2 ** 30;
/** Covers the growth of this process, and of the child between two memory checks. */
const MEMORY_MARGIN_BYTES = 96 * 2 ** 20;

function getDefaultLimits(): ParserLimits {
  const availableBytes = getTotalMemoryBytes() - process.memoryUsage.rss() - MEMORY_MARGIN_BYTES;
  return { pageTimeoutMs: PAGE_TIMEOUT_MS, maxMemoryBytes: Math.min(MAX_MEMORY_BYTES, availableBytes) };
}

/** Parses one file at a time in a child process, so that no file can hang or crash the load. */
export class DocumentParser implements AsyncDisposable {
  readonly #limits: ParserLimits;
  #child: ChildProcess | undefined;

  constructor(limits: Partial<ParserLimits> = {}) {
    this.#limits = { ...getDefaultLimits(), ...limits };
  }

  #startChild(): ChildProcess {
    const { maxMemoryBytes } = this.#limits;
    const child = fork(CHILD_URL, [String(maxMemoryBytes)], {
      // V8 then collects garbage before the process reaches its limit.
      execArgv: [`--max-old-space-size=${Math.ceil((0.75 * maxMemoryBytes) / 2 ** 20)}`],
      // The parsers get none of this process's credentials.
      env: { NODE_COMPILE_CACHE: process.env.NODE_COMPILE_CACHE, DISABLE_SYSTEM_FONTS_LOAD: '1' },
      stdio: ['ignore', 'ignore', 'ignore', 'ipc'],
      // Ctrl-C reaches only this process. The child exits with its parent.
      detached: true,
    });
    child.once('exit', () => {
      if (this.#child === child) this.#child = undefined;
    });
    return child;
  }

  #createExitError(name: string, exitCode: number | null, signal: string | null): ApwaError {
    // The child's watchdog and the kernel send SIGKILL, and V8 aborts at its heap limit.
    if (signal === 'SIGKILL' || signal === 'SIGABRT') {
      const limit = `${Math.round(this.#limits.maxMemoryBytes / 2 ** 20)} MiB`;
      return new ValidationError('DocumentTooLarge', `Parsing ${name} needs more than ${limit} of memory. Split it.`);
    }
    if (signal)
      return new ValidationError('UnreadableFile', `${name} crashed the parser (${signal}). It may be damaged.`);
    return new ApwaError('InternalError', `The parser for ${name} exited with code ${exitCode}. Check the install.`);
  }

  /** Calls `onPage` with each page. Rejects with a ValidationError if the file is the cause of the failure. */
  async parse(request: ParseRequest, onPage: (page: Page<ImageCell>) => void): Promise<void> {
    const child = (this.#child ??= this.#startChild());
    const { name } = request.file;
    const { pageTimeoutMs } = this.#limits;
    const { promise, resolve, reject } = Promise.withResolvers<FileResult>();
    const timer = setTimeout(() => {
      const message = `Parsing ${name} produced no page in ${pageTimeoutMs / 1000} s. Split it, or save it again.`;
      reject(new ValidationError('DocumentTimeout', message));
    }, pageTimeoutMs);
    const onExit = (exitCode: number | null, signal: string | null): void =>
      reject(this.#createExitError(name, exitCode, signal));
    const onMessage = (response: ParseResponse): void => {
      timer.refresh();
      try {
        if ('page' in response) onPage(response.page);
        else resolve(response);
      } catch (error) {
        reject(error);
      }
    };
    child.on('message', onMessage).on('exit', onExit).on('error', reject);
    child.send(request, () => undefined);
    let result: FileResult | undefined;
    try {
      result = await promise;
    } finally {
      clearTimeout(timer);
      child.off('message', onMessage).off('exit', onExit).off('error', reject);
      if (!result?.isReusable) await this[Symbol.asyncDispose]();
    }
    if (!result.error) return;
    const { reason, message, detail, isInvalidInput } = result.error;
    throw new (isInvalidInput ? ValidationError : ApwaError)(reason, message, detail);
  }

  async [Symbol.asyncDispose](): Promise<void> {
    const child = this.#child;
    this.#child = undefined;
    if (child?.kill('SIGKILL')) await once(child, 'exit');
  }
}
