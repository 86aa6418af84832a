import type { Reason } from './reasons.ts';

/**
 * A failure that a user can act on. `message` goes to status, events and logs, so it never holds a cell, a prompt or a
 * response. Text that may hold one goes in `detail`, which is written only to the user's terminal and the store.
 */
export class ApwaError extends Error {
  readonly reason: Reason;
  readonly detail: string | undefined;

  constructor(reason: Reason, message: string, detail?: string) {
    super(message);
    this.reason = reason;
    this.detail = detail;
  }
}

/** Invalid manifests, flags or data, which a retry cannot fix. The CLI exits with code 2. */
export class ValidationError extends ApwaError {}

export interface ErrorInfo {
  reason: Reason;
  message: string;
}

/**
 * Returns the parts of `error` that are safe to publish. Other errors may quote data, so only `name` and `code` are
 * used.
 */
export function getPublicErrorInfo(error: unknown): ErrorInfo {
  if (error instanceof ApwaError) return { reason: error.reason, message: error.message };
  const { name, code } = (error ?? {}) as NodeJS.ErrnoException;
  if (code === 'ENOSPC')
    return { reason: 'DiskFull', message: 'A disk is full (ENOSPC). Free some space or enlarge the volume.' };
  return { reason: 'InternalError', message: `Unexpected ${name ?? 'error'}${code ? ` (${code})` : ''}.` };
}

/** Prefixes the message of a ValidationError with `context`, such as the step or output name. */
export async function withErrorContext<T>(context: string, operation: Promise<T>): Promise<T> {
  try {
    return await operation;
  } catch (error) {
    throw error instanceof ValidationError
      ? new ValidationError(error.reason, `${context}: ${error.message}`, error.detail)
      : error;
  }
}
