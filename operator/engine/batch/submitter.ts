import { randomBytes } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import type { ErrorInfo } from '../../api/errors.ts';
import { type BatchRecord, isOutstanding } from '../../api/internal/batch.ts';
import type { ModelSpec } from '../../api/v1alpha1/model.ts';
import { computeBackoffMs } from '../../common/backoff.ts';
import type { BatchLine, ProviderBatch } from '../../llm/batch/batch-api.ts';
import { RequestError } from '../../llm/errors.ts';
import type { BudgetedLine } from './budget.ts';
import type { ManifestEntry } from './responses.ts';
import { type BatchServices, type BatchTracker, computePollIntervalMs, createRejectionError } from './tracker.ts';

const MAX_OPENAI_REQUESTS = 50_000;
const MAX_ANTHROPIC_REQUESTS = 100_000;
// Below OpenAI's 200 MB and Anthropic's 256 MB, because the manager and a worker each hold several copies of a batch.
const MAX_BATCH_BYTES = 32 * 1024 * 1024;
// A line's custom_id, method and URL.
const LINE_OVERHEAD_BYTES = 128;
// OpenAI reports a full queue only after it has validated a batch.
const VALIDATION_TIMEOUT_MS = 120_000;
const RETRY_BACKOFF = { initialMs: 100, maxMs: 300_000 };

export interface QueuedLine extends BatchLine, BudgetedLine, ManifestEntry {
  optionalFields: string[];
}

export type BatchTarget = Pick<BatchRecord, 'step' | 'rank' | 'model'> & { hasFallback: boolean };

/** Why a Model takes no more requests in this pass. Without `stall`, a later pass may succeed by itself. */
export interface Blockage {
  stall?: ErrorInfo;
  /** Set if the endpoint is down, so that the next pass uses the fallback Model. */
  isUnavailable?: boolean;
}

interface LineQueue extends BatchTarget {
  lines: QueuedLine[];
  /** What counts toward the provider's limit: requests, or the inputs of embeddings requests. */
  size: number;
}

/** Groups the new requests of one pass into batches by step and Model, and creates those one at a time. */
export class BatchSubmitter {
  readonly blockages = new Map<string, Blockage>();
  readonly #services: BatchServices;
  readonly #tracker: BatchTracker;
  readonly #models: Record<string, ModelSpec>;
  readonly #signal: AbortSignal;
  readonly #queues = new Map<string, LineQueue>();
  /** The requests and pack positions that are in no recorded batch yet. */
  readonly #queuedIds = new Set<string>();
  #queuedBytes = 0;
  #submissions: Promise<void> | undefined;

  /** After `signal` aborts, no batch is recorded. */
  constructor(services: BatchServices, tracker: BatchTracker, models: Record<string, ModelSpec>, signal: AbortSignal) {
    this.#services = services;
    this.#tracker = tracker;
    this.#models = models;
    this.#signal = signal;
  }

  isQueued(id: string): boolean {
    return this.#queuedIds.has(id);
  }

  addLine(target: BatchTarget, line: QueuedLine): void {
    const { rank, model } = target;
    const bytes = Buffer.byteLength(line.body) + LINE_OVERHEAD_BYTES;
    const { protocol } = this.#models[model]!;
    const size = protocol === 'Embeddings' ? (line.positionIds?.length ?? 1) : 1;
    const maxSize = protocol === 'AnthropicMessages' ? MAX_ANTHROPIC_REQUESTS : MAX_OPENAI_REQUESTS;
    const queueKey = `${rank} ${model}`;
    if (this.#queuedBytes + bytes > MAX_BATCH_BYTES || (this.#queues.get(queueKey)?.size ?? 0) + size > maxSize)
      this.#submitQueues();
    const queue = this.#queues.getOrInsertComputed(queueKey, () => ({ ...target, lines: [], size: 0 }));
    queue.lines.push(line);
    queue.size += size;
    this.#queuedIds.add(line.id);
    for (const id of line.positionIds ?? []) this.#queuedIds.add(id);
    this.#queuedBytes += bytes;
  }

  /** Backpressure: rows wait while a batch is created, so that at most one more batch is in memory. */
  waitForCapacity(): Promise<void> | undefined {
    return this.#submissions;
  }

  /** Submits the remaining lines, unless the signal has aborted. */
  async flush(): Promise<void> {
    this.#submitQueues();
    await this.#submissions;
  }

  #submitQueues(): void {
    const queues = [...this.#queues.values()];
    this.#queues.clear();
    this.#queuedBytes = 0;
    const submitAll = async (): Promise<void> => {
      try {
        for (const queue of queues) await this.#submitQueue(queue);
      } catch (error) {
        if (!this.#signal.aborted) this.#services.fail(error);
      }
      if (this.#submissions === submissions) this.#submissions = undefined;
    };
    const submissions = (this.#submissions = Promise.resolve(this.#submissions).then(submitAll));
  }

  async #submitQueue({ lines, size: _size, ...target }: LineQueue): Promise<void> {
    const { state, providers } = this.#services;
    const { model } = target;
    await sleep(providers.getCooldownMs(model), undefined, { signal: this.#signal });
    for (let start = 0, failureCount = 0; start < lines.length && !this.blockages.has(model);) {
      const sizeLimit = state.sizeLimits[model];
      const { submittedCount, hasFailed } = await this.#submitBatch(
        target,
        lines.slice(start, start + (sizeLimit ?? Infinity)),
      );
      start += submittedCount;
      failureCount = hasFailed ? failureCount + 1 : 0;
      if (target.hasFallback && providers.isUnavailable(model)) {
        providers.clearFailure(model, 'submit');
        this.blockages.set(model, { isUnavailable: true });
      } else if (hasFailed)
        await sleep(computeBackoffMs(RETRY_BACKOFF, failureCount - 1), undefined, { signal: this.#signal });
    }
    for (const { id, positionIds = [] } of lines) for (const key of [id, ...positionIds]) this.#queuedIds.delete(key);
  }

  /** Records a batch of the leading lines that fit the budgets. */
  async #recordBatch({ step, rank, model }: BatchTarget, lines: QueuedLine[]): Promise<BatchRecord | undefined> {
    const { state, budget, responses } = this.#services;
    let record: BatchRecord | undefined;
    const { stall } = await budget.admit(model, lines, this.#signal, ({ lineCount, worstCase }) => {
      record = {
        token: randomBytes(12).toString('hex'),
        step,
        rank,
        model,
        phase: 'Creating',
        createdAt: Date.now(),
        requestCount: lineCount,
        succeededCount: 0,
        failedCount: 0,
        optionalFields: [...new Set(lines.flatMap((line) => line.optionalFields))],
        reserved: worstCase,
      };
      state.batches.push(record);
      this.#tracker.submittingBatches.add(record);
    });
    if (!record) return void this.blockages.set(model, { stall });
    await responses.addBatch(record.token, lines.slice(0, record.requestCount));
    await this.#services.saveState();
    return record;
  }

  async #submitBatch(target: BatchTarget, lines: QueuedLine[]): Promise<{ submittedCount: number; hasFailed?: true }> {
    const { state, providers } = this.#services;
    const { model } = target;
    if (!(await providers.probeEndpoint(model))) return { submittedCount: 0, hasFailed: true };
    const record = await this.#recordBatch(target, lines);
    if (!record) return { submittedCount: 0 };
    const { requestCount } = record;
    try {
      await this.#createBatch(record, lines.slice(0, requestCount));
      state.lastActivityAt = Date.now();
      if (requestCount === state.sizeLimits[model]) state.sizeLimits[model] *= 2;
      providers.clearFailure(model, 'submit');
      return { submittedCount: requestCount };
    } catch (error) {
      if (!(error instanceof RequestError)) throw error;
      if (error.action === 'wait') this.#handleFullQueue(record);
      if (!error.billed) {
        await this.#tracker.releaseBatch(record);
        // Before the failure is recorded, because a stall ends a local run and would leave the record in its ledger.
        if (!record.id) await this.#tracker.deleteBatch(record);
      }
      if (error.action === 'wait') return { submittedCount: 0 };
      providers.recordFailure(model, 'submit', error);
      // If the batch may exist, the tracker looks for it, and its requests must not be sent again before that.
      return { submittedCount: error.billed ? requestCount : 0, hasFailed: true };
    } finally {
      this.#tracker.submittingBatches.delete(record);
      this.#tracker.wakeUp();
    }
  }

  /** If none of the run's batches is in the queue, this batch may exceed its limit alone, so a smaller one follows. */
  #handleFullQueue(record: BatchRecord): void {
    const { state, providers } = this.#services;
    const { model, requestCount } = record;
    this.#tracker.lowerSizeLimit(record);
    providers.clearFailure(model, 'submit');
    const hasOtherBatches = state.batches.some(
      (other) => other !== record && other.model === model && isOutstanding(other),
    );
    if (hasOtherBatches || requestCount === 1) this.blockages.set(model, {});
  }

  /** Rejects with a RequestError unless the provider has accepted the batch, or still validates it. */
  async #createBatch(record: BatchRecord, lines: QueuedLine[]): Promise<void> {
    const { providers } = this.#services;
    const { model, token } = record;
    const bodies = lines.map(({ id, body }) => ({ id, body }));
    let batch: ProviderBatch | undefined = await providers.call(model, 'createBatch', token, bodies);
    const createdAt = Date.now();
    while (batch) {
      await this.#tracker.updateRecord(record, batch);
      const { rejection } = batch;
      if (rejection?.isQueueFull) throw new RequestError('wait', 'RateLimited', "The provider's batch queue is full.");
      if (rejection) throw createRejectionError(rejection.detail);
      if (batch.phase !== 'Validating' || Date.now() - createdAt > VALIDATION_TIMEOUT_MS) return;
      await sleep(computePollIntervalMs(createdAt), undefined, { signal: this.#signal });
      // The tracker handles a batch that cannot be retrieved.
      batch = await providers.call(model, 'retrieveBatch', batch.id).catch(() => undefined);
    }
  }
}
