import { setTimeout as sleep } from 'node:timers/promises';
import { type BatchRecord, type BatchState, isOutstanding } from '../../api/internal/batch.ts';
import type { ProviderBatch } from '../../llm/batch/batch-api.ts';
import { RequestError } from '../../llm/errors.ts';
import { type BatchBill, type BatchBudget, createEmptyBill } from './budget.ts';
import type { BatchCodecs } from './codecs.ts';
import { collectBatch } from './collect.ts';
import type { BatchProviders } from './provider.ts';
import type { BatchResponses } from './responses.ts';

// The poll interval is a fraction of the time since the last change, so a short batch is collected soon.
const POLL_INTERVAL_RATIO = 0.1;
const MIN_POLL_INTERVAL_MS = 100;
const MAX_POLL_INTERVAL_MS = 30_000;
// A create call that failed on our side may still be in progress at the provider, and a large one takes longer.
const CREATE_GRACE_MS = 10_000;
const CREATE_GRACE_MS_PER_REQUEST = 2;
const OUTPUT_GRACE_MS = 600_000;
// Some servers never return the finished requests of a canceled batch.
const INTERRUPTED_OUTPUT_GRACE_MS = 60_000;
const MAX_INPUT_DELETE_ATTEMPTS = 3;
const INPUT_DELETE_RETRY_MS = 500;
// Finished batches stay in status, up to this many.
const MAX_DONE_COUNT = 20;

export function computePollIntervalMs(since: number): number {
  return Math.min(MAX_POLL_INTERVAL_MS, Math.max(MIN_POLL_INTERVAL_MS, (Date.now() - since) * POLL_INTERVAL_RATIO));
}

export interface BatchServices {
  state: BatchState;
  providers: BatchProviders;
  responses: BatchResponses;
  budget: BatchBudget;
  codecs: BatchCodecs;
  /** Resolves once `state` and the spend are in the store. */
  saveState(): Promise<void>;
  /** Wakes whoever waits for a change of `state`. */
  notifyChange(): void;
  isCanceling(): boolean;
  /** Ends the run with an unexpected error. */
  fail: (error: unknown) => void;
  ended: AbortSignal;
}

export function createRejectionError(detail: string): RequestError {
  const message =
    'The provider rejected a batch. Check that spec.model and spec.parameters are valid for its batch API.';
  return new RequestError('stall', 'BatchRejected', message, { detail });
}

/** Takes each recorded batch to its end: adopts, polls, cancels while the run is suspended, collects and deletes it. */
export class BatchTracker {
  /** Whether every batch has been polled since this process started. */
  hasPolled = false;
  /** Batches that the submitter still works on. */
  readonly submittingBatches = new Set<BatchRecord>();
  readonly #services: BatchServices;
  /** When the provider first had no trace of a batch, or of its output. */
  readonly #missingSince = new WeakMap<BatchRecord, number>();
  #wakeUp = new AbortController();
  #lastWakeUpAt = 0;

  constructor(services: BatchServices) {
    this.#services = services;
  }

  /** Polls at once, and then at short intervals. */
  wakeUp(): void {
    this.#lastWakeUpAt = Date.now();
    this.#wakeUp.abort();
  }

  /** Rejects when the run ends. */
  async run(): Promise<never> {
    const { state, ended } = this.#services;
    for (;;) {
      this.#wakeUp = new AbortController();
      for (const [model, records] of Map.groupBy(state.batches, (record) => record.model))
        await this.#advanceBatches(model, records);
      this.hasPolled = true;
      const intervalMs = computePollIntervalMs(Math.max(state.lastActivityAt, this.#lastWakeUpAt));
      const signal = AbortSignal.any([ended, this.#wakeUp.signal]);
      await sleep(intervalMs, undefined, { signal }).catch(() => ended.throwIfAborted());
    }
  }

  async #advanceBatches(model: string, records: BatchRecord[]): Promise<void> {
    const { providers } = this.#services;
    let failure: RequestError | undefined;
    for (const record of records) {
      if (record.phase === 'Done' || this.submittingBatches.has(record)) continue;
      try {
        if (isOutstanding(record)) await this.#pollBatch(record);
        if (record.phase === 'Deleting') await this.deleteBatch(record);
      } catch (error) {
        if (!(error instanceof RequestError)) throw error;
        failure = error;
      }
    }
    if (failure) providers.recordFailure(model, 'track', failure);
    else providers.clearFailure(model, 'track');
  }

  async #pollBatch(record: BatchRecord): Promise<void> {
    const { state, providers, responses, codecs } = this.#services;
    const { id, model, token, createdAt, requestCount } = record;
    const excludedIds = state.batches.flatMap((other) => (other !== record && other.id) || []);
    const batch =
      (id && (await providers.call(model, 'retrieveBatch', id))) ||
      (await providers.call(model, 'findBatch', { token, createdAt, requestCount, excludedIds }));
    if (!batch) return this.#releaseIfMissing(record);
    if (!id || record.phase !== 'Collecting') this.#missingSince.delete(record);
    if (!id) providers.clearFailure(model, 'submit');
    if (batch === 'undecided') return;
    await this.updateRecord(record, batch);
    if (batch.rejection) {
      if (batch.rejection.isQueueFull) this.lowerSizeLimit(record);
      else providers.recordFailedBatch(model, createRejectionError(batch.rejection.detail));
      await this.releaseBatch(record, batch.succeededCount);
    } else if (batch.phase === 'Ended') {
      const codec = codecs.getModelCodec(model);
      const collection = await collectBatch({ providers, responses, codec }, record, batch);
      const graceMs = batch.isInterrupted ? INTERRUPTED_OUTPUT_GRACE_MS : OUTPUT_GRACE_MS;
      // OpenAI can report a batch as completed before it has attached the output file.
      if (collection.isOutputMissing && this.#measureMissingMs(record) < graceMs) return;
      codecs.recordRejectedFields(model, record.optionalFields);
      await collection.commitMissingLines();
      const { modelError, storedCount } = collection;
      if (modelError && !storedCount) providers.recordFailedBatch(model, modelError);
      state.storedCount += storedCount;
      await this.#settleBatch(record, collection);
    } else if (this.#services.isCanceling() && batch.phase !== 'Canceling') {
      await providers.call(model, 'cancelBatch', batch.id);
    }
  }

  async updateRecord(record: BatchRecord, { id, phase, succeededCount, failedCount }: ProviderBatch): Promise<void> {
    const isNew = !record.id;
    Object.assign(record, { id, phase: phase === 'Ended' ? 'Collecting' : phase, succeededCount, failedCount });
    if (isNew) await this.#services.saveState();
  }

  #measureMissingMs(record: BatchRecord): number {
    return performance.now() - this.#missingSince.getOrInsert(record, performance.now());
  }

  async #releaseIfMissing(record: BatchRecord): Promise<void> {
    if (this.#measureMissingMs(record) < CREATE_GRACE_MS + record.requestCount * CREATE_GRACE_MS_PER_REQUEST) return;
    // A batch that once existed may have been billed in full.
    await this.releaseBatch(record, record.id ? record.requestCount : 0);
  }

  lowerSizeLimit({ model, requestCount }: BatchRecord): void {
    this.#services.state.sizeLimits[model] = Math.max(1, Math.floor(requestCount / 2));
  }

  /** Settles a batch that has no responses. Its requests can then go into another. */
  async releaseBatch(record: BatchRecord, unreportedCount: number = 0): Promise<void> {
    const entries = await this.#services.responses.readManifest(record.token);
    const unprocessedSubtaskCount = entries.reduce((sum, { subtaskCount }) => sum + subtaskCount, 0);
    await this.#settleBatch(record, { ...createEmptyBill(), unreportedCount, unprocessedSubtaskCount });
  }

  /** The phase and the spend change in one tick and one write, so a batch is never counted twice. */
  async #settleBatch(record: BatchRecord, bill: BatchBill): Promise<void> {
    const { state, budget, responses } = this.#services;
    record.phase = 'Deleting';
    budget.settle(record, bill);
    responses.releaseBatch(record.token);
    // The submitter retries the requests of its own batches, so those need no further pass.
    if (!this.submittingBatches.has(record)) {
      state.revision++;
      state.lastActivityAt = Date.now();
    }
    await this.#services.saveState();
    this.#services.notifyChange();
  }

  /** A batch that was never created has at most an input file, so a failure to delete that does not block the run. */
  async #deleteInputFile({ model, token }: BatchRecord): Promise<void> {
    const { providers, ended } = this.#services;
    for (let attempt = 1; ; attempt++) {
      try {
        return await providers.call(model, 'deleteData', token, undefined);
      } catch (error) {
        if (!(error instanceof RequestError)) throw error;
        if (error.action === 'stall' || attempt === MAX_INPUT_DELETE_ATTEMPTS) return;
      }
      await sleep(INPUT_DELETE_RETRY_MS, undefined, { signal: ended });
    }
  }

  /** Deletes a settled batch's data at the provider, and its manifest. */
  async deleteBatch(record: BatchRecord): Promise<void> {
    const { state, providers, responses } = this.#services;
    if (record.id) await providers.call(record.model, 'deleteData', record.token, record.id);
    else await this.#deleteInputFile(record);
    await responses.deleteManifest(record.token);
    record.phase = 'Done';
    const doneRecords = state.batches.filter(({ phase }) => phase === 'Done');
    const isEmpty = !record.succeededCount && !record.failedCount;
    const removed = isEmpty ? record : doneRecords.at(-MAX_DONE_COUNT - 1);
    state.batches = state.batches.filter((other) => other !== removed);
    await this.#services.saveState();
    this.#services.notifyChange();
  }
}
