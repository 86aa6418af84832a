import type { CompiledTemplate } from '../../agents/compiled-template.ts';
import type { SubtaskOutcome } from '../../agents/subtask.ts';
import type { ErrorInfo } from '../../api/errors.ts';
import type { RunSpec } from '../../api/internal/run.ts';
import type { ResolveRequest } from '../resolver.ts';
import { getPlannedStepAlias } from '../scheduler.ts';

// Each limit that is reached delays a step by one batch, so they are far above those of the standard tier.
const MAX_UNPROVEN_SUBTASKS = 10_000;
const MAX_UNPROVEN_RETRIES = 128;
const MIN_FAILED_SUBTASKS = 32;

interface TemplateRecord {
  /** Whether a subtask of the template has ever succeeded. */
  isProven: boolean;
  /** Subtasks that have been sent, and have not succeeded. */
  subtaskCount: number;
  retryCount: number;
  failedCount: number;
  hasWithheldRequests: boolean;
  lastFailure?: ErrorInfo & Pick<ResolveRequest, 'step' | 'rank'>;
}

/** Bounds what a template costs before its first success, within one pass. It is the Batch tier's FailureBreaker. */
export class FailureGate {
  readonly #spec: Pick<RunSpec, 'task' | 'tolerateFailures'>;
  readonly #records = new Map<CompiledTemplate, TemplateRecord>();

  constructor(spec: Pick<RunSpec, 'task' | 'tolerateFailures'>) {
    this.#spec = spec;
  }

  #getRecord(template: CompiledTemplate): TemplateRecord {
    return this.#records.getOrInsertComputed(template, () => ({
      isProven: false,
      subtaskCount: 0,
      retryCount: 0,
      failedCount: 0,
      hasWithheldRequests: false,
    }));
  }

  markProven(template: CompiledTemplate): void {
    this.#getRecord(template).isProven = true;
  }

  recordOutcome({ template, step, rank }: ResolveRequest, outcome: SubtaskOutcome, isBilled: boolean): void {
    const record = this.#getRecord(template);
    if (!('failure' in outcome)) record.isProven = true;
    else if (isBilled && !template.fallback) {
      record.subtaskCount++;
      record.failedCount++;
      record.lastFailure = { reason: outcome.failure.reason, message: outcome.failure.message, step, rank };
    }
  }

  /** Whether a request may go into a batch. One that is in a batch already is only counted. */
  admitRequest({ template, subtaskCount = 1 }: ResolveRequest, isRetry: boolean, isOutstanding: boolean): boolean {
    const record = this.#getRecord(template);
    if (record.isProven) return true;
    const { tolerateFailures } = this.#spec;
    const isAllowed = isRetry
      ? record.retryCount < MAX_UNPROVEN_RETRIES + tolerateFailures || Boolean(template.fallback)
      : record.subtaskCount < MAX_UNPROVEN_SUBTASKS + tolerateFailures;
    if (isAllowed || isOutstanding || isRetry) record.subtaskCount += subtaskCount;
    if (isRetry) record.retryCount++;
    record.hasWithheldRequests ||= !isAllowed && !isOutstanding;
    return isAllowed;
  }

  /** Whether a request was withheld before a success that would now admit it. */
  get needsAnotherPass(): boolean {
    return this.#records.values().some(({ isProven, hasWithheldRequests }) => isProven && hasWithheldRequests);
  }

  /** Call it at the end of the pass, when all stored responses have been read. */
  getStall(): ErrorInfo | undefined {
    const { task, tolerateFailures } = this.#spec;
    for (const [{ model }, { isProven, failedCount, lastFailure }] of this.#records) {
      if (isProven || failedCount < MIN_FAILED_SUBTASKS || failedCount <= tolerateFailures) continue;
      const step = task ? getPlannedStepAlias(lastFailure!.rank) : lastFailure!.step;
      const evidence = `${failedCount} subtasks of step "${step}" failed and none succeeded`;
      const cause = `the last with ${lastFailure!.reason}: ${lastFailure!.message}`;
      const alternative = `If only these rows are at fault, raise tolerateFailures (${tolerateFailures}).`;
      const message = `${evidence}, ${cause} Edit the template or Model "${model}" to continue. ${alternative}`;
      return { reason: 'SubtasksFailing', message };
    }
    return undefined;
  }
}
