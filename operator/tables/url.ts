import { createWriteStream } from 'node:fs';
import { posix } from 'node:path';
import { pipeline } from 'node:stream/promises';
import { ApwaError, ValidationError } from '../api/errors.ts';
import type { SourceFile } from './formats/file.ts';

/** Messages show only the host, because the rest of a signed URL is a credential. */
export function createUnreachableError(host: string, error: unknown): ApwaError {
  const { code, cause, name } = error as NodeJS.ErrnoException;
  const kind = (cause as NodeJS.ErrnoException | undefined)?.code ?? code ?? name;
  const advice = 'Check the address. In a cluster, a private address or a redirect to one needs a network.egress rule.';
  return new ApwaError('Unreachable', `The connection to ${host} failed (${kind}). ${advice}`);
}

export function isTransientStatus(status: number): boolean {
  return status >= 500 || status === 408 || status === 429;
}

export async function downloadUrl(url: string, path: string): Promise<SourceFile> {
  const { host, pathname } = new URL(url);
  let name = posix.basename(pathname) || host;
  try {
    const response = await fetch(url);
    if (!response.ok) {
      await response.body?.cancel();
      const ErrorClass = isTransientStatus(response.status) ? ApwaError : ValidationError;
      throw new ErrorClass('DownloadFailed', `${host} returned HTTP ${response.status} for ${name}. Check source.url.`);
    }
    // fetch has already decompressed such a body.
    const contentEncoding = response.headers.get('content-encoding');
    if (contentEncoding === 'gzip') name = name.replace(/\.gz$/i, '');
    if (contentEncoding === 'zstd') name = name.replace(/\.zstd?$/i, '');
    await pipeline(response.body ?? [], createWriteStream(path));
  } catch (error) {
    throw error instanceof ApwaError ? error : createUnreachableError(host, error);
  }
  return { path, name };
}
