import type { ErrorInfo } from '../api/errors.ts';
import type { Reason } from '../api/reasons.ts';
import type { RetryAction } from './errors.ts';
import type { Tokens } from './messages.ts';

export interface PermitRequest {
  model: string;
  /** An upper bound on the prompt's tokens. */
  maxPromptTokens: number;
  /** The output token limit that the request carries, if any. It replaces the Model's in the request's worst case. */
  maxOutputTokens?: number;
  /** Set if the request asks the model to correct an output that failed validation. */
  isCorrection?: boolean;
  /** Set in the manager if the subtask can move to another Model, so that an outage of this one stalls nothing. */
  hasFallback?: boolean;
  /** Set in the manager for a subtask of a fallback chain. Once aborted, the request gets a permit that admits nothing. */
  signal?: Pick<AbortSignal, 'aborted'>;
}

/** An HTTP 4xx response that may concern one row or every row. */
export interface RequestRejection extends ErrorInfo {
  detail?: string;
  /** The Model-wide cause that the error's wording suggests. */
  modelCause?: ErrorInfo;
}

export interface RequestReport {
  /** Absent if the request was not billed. */
  billed?: Tokens | 'unknown';
  /** Set if the subtask had already failed an attempt, so another failure says little about the endpoint. */
  isRetry?: boolean;
  failure?: { action: RetryAction; reason: Reason; message: string; retryAfterMs?: number };
}

export interface Permit {
  /** The output token limit to send, if the Model sets none and the budget requires one. */
  maxOutputTokens?: number;
  /** The tier to request. Absent for the standard one. */
  serviceTier?: 'Flex';
  settle(report: RequestReport): void;
}

/** Admits every request. One instance enforces a run's budget and limits for any number of workers. */
export interface RequestLimiter {
  acquire(request: PermitRequest): Promise<Permit>;
  /** Resolves to true if the rejected request is to be sent again, and to false if the row is at fault. */
  reviewRejection?(rejection: RequestRejection): Promise<boolean>;
}
