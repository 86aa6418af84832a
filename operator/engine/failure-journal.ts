import { setTimeout as sleep } from 'node:timers/promises';
import type { Executor, Subtask, SubtaskFailure, SubtaskOutcome } from '../agents/subtask.ts';
import { getPublicErrorInfo } from '../api/errors.ts';
import type { RunSpec } from '../api/internal/run.ts';
import { getReasonTraits } from '../api/reasons.ts';
import { computeFingerprint } from '../common/json.ts';
import { log } from '../common/log.ts';
import type { RequestLimiter } from '../llm/request-limiter.ts';
import { keys } from '../store/keys.ts';
import { ignoreDamage, readRecord, writeRecord } from '../store/record.ts';
import type { Store } from '../store/store.ts';

// Bounds the manager's memory and the record's size. Later failures are run again after a restart.
const MAX_JOURNAL_BYTES = 16 * 1024 * 1024;
// The manager must still stop within its pod's grace period if the store does not respond.
const SAVE_TIMEOUT_MS = 3000;
const KEY_HEX_DIGITS = 32;

interface JournalRecord {
  version: 1;
  /** By the subtask's fingerprint. */
  failures: Record<string, SubtaskFailure>;
}

/** `cacheMarks` depends on the order of the requests, which differs after a restart. */
function computeSubtaskKey(subtask: Subtask): string {
  return computeFingerprint({ ...subtask, cacheMarks: undefined }, KEY_HEX_DIGITS);
}

/**
 * Carries a run's failed subtasks from a stopped manager to its successor. Failures are never cached, so each release of
 * a job's pods would otherwise repeat their billed requests. A new run starts with an empty journal.
 */
export class FailureJournal implements Executor {
  readonly #executor: Executor;
  readonly #store: Store;
  readonly #key: string;
  readonly #failures: Map<string, SubtaskFailure>;
  /** Each failure is replayed once, so that a planner can still run the same subtask again. */
  readonly #unreplayedKeys: Set<string>;
  #byteCount: number;
  #hasUnsavedFailures = false;

  private constructor(executor: Executor, store: Store, key: string, failures: JournalRecord['failures']) {
    this.#executor = executor;
    this.#store = store;
    this.#key = key;
    this.#failures = new Map(Object.entries(failures));
    this.#unreplayedKeys = new Set(this.#failures.keys());
    this.#byteCount = Buffer.byteLength(JSON.stringify(failures));
  }

  static async open(executor: Executor, store: Store, run: Pick<RunSpec, 'job' | 'id'>): Promise<FailureJournal> {
    const key = keys.run(run.job, run.id, 'failed-subtasks');
    const record = await ignoreDamage(readRecord<JournalRecord>(store, key));
    return new FailureJournal(executor, store, key, record?.failures ?? {});
  }

  async execute(subtask: Subtask, limiter: RequestLimiter): Promise<SubtaskOutcome> {
    if (this.#unreplayedKeys.size) {
      const subtaskKey = computeSubtaskKey(subtask);
      if (this.#unreplayedKeys.delete(subtaskKey)) return { failure: { ...this.#failures.get(subtaskKey)! } };
    }
    const outcome = await this.#executor.execute(subtask, limiter);
    if ('failure' in outcome) this.#recordFailure(subtask, outcome.failure);
    return outcome;
  }

  #recordFailure(subtask: Subtask, failure: SubtaskFailure): void {
    // These do not depend on the row, so it may succeed after the restart.
    const { isOutage, isTransient } = getReasonTraits(failure.reason);
    if (isOutage || isTransient || this.#byteCount > MAX_JOURNAL_BYTES) return;
    this.#byteCount += KEY_HEX_DIGITS + Buffer.byteLength(JSON.stringify(failure));
    this.#failures.set(computeSubtaskKey(subtask), { ...failure });
    this.#hasUnsavedFailures = true;
  }

  /** Stores the failures so far. It never rejects, and resolves within `SAVE_TIMEOUT_MS`. */
  async save(): Promise<void> {
    if (!this.#hasUnsavedFailures) return;
    const record: JournalRecord = { version: 1, failures: Object.fromEntries(this.#failures) };
    const write = writeRecord(this.#store, this.#key, record).catch((error: unknown) =>
      log.warn(getPublicErrorInfo(error), 'failed subtasks were not stored, so they will run again'),
    );
    await Promise.race([write, sleep(SAVE_TIMEOUT_MS, undefined, { ref: false })]);
  }
}
