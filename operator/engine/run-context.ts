import { setTimeout as sleep } from 'node:timers/promises';
import type { Executor } from '../agents/subtask.ts';
import type { ErrorInfo } from '../api/errors.ts';
import type { Traffic } from '../api/internal/protocol.ts';
import type { Controls, RunSpec } from '../api/internal/run.ts';
import type { Progress } from '../api/v1alpha1/status.ts';
import { BudgetTracker } from '../limits/budget.ts';
import { RunLimiter } from '../limits/run-limiter.ts';
import type { BatchGateway } from '../llm/batch/gateway.ts';
import { readLedger, writeLedger } from '../store/run-records.ts';
import type { Store } from '../store/store.ts';
import type { BatchTier } from './batch/tier.ts';
import { ResponseCache } from './cache/response-cache.ts';
import { ResolverChain } from './resolver-chain.ts';
import type { SubtaskResolver } from './resolver.ts';
import { RetryingWriter } from './retrying-writer.ts';
import { Scheduler } from './scheduler.ts';
import { type ItemizedLedger, roundSpend, UsageTracker } from './usage-tracker.ts';

// Longer than any per-minute window, and than the waits that providers usually name in Retry-After.
const NO_PROGRESS_TIMEOUT_MS = 600_000;

export interface RunContextOptions {
  spec: Pick<RunSpec, 'job' | 'id' | 'models' | 'workflows' | 'task' | 'tolerateFailures' | 'serviceTier'>;
  store: Store;
  scratchDirectory: string;
  executor: Executor;
  /** Required at the Batch tier. */
  batchGateway?: BatchGateway;
}

export type Spend = Pick<Progress, 'usage' | 'models' | 'unconfirmed' | 'retries' | 'throttled' | 'batches'>;

/** The budget, limiter, scheduler and response cache that all of a run's requests share. */
export class RunContext {
  readonly resolver: SubtaskResolver;
  /** Rejects if the run cannot continue. */
  readonly failure: Promise<never>;
  readonly cache: ResponseCache;
  readonly writer: RetryingWriter;
  readonly usageTracker: UsageTracker;
  /** Set at the Batch tier. */
  batchTier: BatchTier | undefined;
  readonly #limiter: RunLimiter;
  readonly #scheduler: Scheduler;
  readonly #chain: ResolverChain;
  readonly #fail: (error: unknown) => void;
  readonly #ended = new AbortController();

  private constructor(
    { spec, store, scratchDirectory, executor }: RunContextOptions,
    record: ItemizedLedger | undefined,
  ) {
    const failure = Promise.withResolvers<never>();
    this.failure = failure.promise;
    this.failure.catch(() => undefined);
    this.#fail = failure.reject;
    const writer = (this.writer = new RetryingWriter(() => this.#limiter.dispatchWaiters(), this.#ended.signal));
    this.#limiter = new RunLimiter({
      models: spec.models,
      budgetTracker: new BudgetTracker(record),
      isPaused: () => writer.isBehind,
      write: (totals) => {
        const ledger = { ...this.usageTracker.itemizeLedger(totals), batches: structuredClone(this.batchTier?.state) };
        return writer.persist(() => writeLedger(store, spec.job, spec.id, ledger));
      },
      fail: failure.reject,
    });
    this.usageTracker = new UsageTracker(this.#limiter, spec.models, record);
    this.#scheduler = new Scheduler(this.#limiter, this.usageTracker, executor, spec);
    this.cache = new ResponseCache({ store, scratchDirectory, job: spec.job, writer }, spec.id);
    this.#chain = new ResolverChain(this.cache, this.#scheduler, this.#limiter);
    this.resolver = this.#chain.resolver;
  }

  /** Restores the spend that the run's previous process stored. */
  static async resume(options: RunContextOptions): Promise<RunContext> {
    const record = await readLedger<ItemizedLedger>(options.store, options.spec.job, options.spec.id);
    const context = new RunContext(options, record);
    if (options.spec.serviceTier === 'Batch') context.batchTier = await context.#createBatchTier(options, record);
    return context;
  }

  /** Imports the tier on demand, so that other jobs start sooner. */
  async #createBatchTier(options: RunContextOptions, record: ItemizedLedger | undefined): Promise<BatchTier> {
    const { BatchTier } = await import('./batch/tier.ts');
    const { spec, store, scratchDirectory, batchGateway } = options;
    return new BatchTier({
      spec,
      store,
      scratchDirectory,
      job: spec.job,
      writer: this.writer,
      state: record?.batches,
      gateway: batchGateway!,
      cache: this.cache,
      standardResolver: this.resolver,
      limiter: this.#limiter,
      usageTracker: this.usageTracker,
      ended: this.ended,
      fail: this.#fail,
    });
  }

  get ended(): AbortSignal {
    return this.#ended.signal;
  }

  setControls(controls: Controls): void {
    this.usageTracker.setModels(controls.models);
    this.#scheduler.flexExecutor.isEnabled = Boolean(controls.isFlex);
    this.#limiter.setControls(controls);
    this.#scheduler.dispatchSubtasks();
    this.#chain.packingExecutor.dispatchPacks();
    this.batchTier?.setControls(controls);
  }

  getStall(): ErrorInfo | undefined {
    const batchStall = this.batchTier?.getStall();
    if (!this.writer.stall && batchStall) return { reason: batchStall.reason, message: batchStall.message };
    const stall = this.writer.stall ?? this.#limiter.getStall() ?? this.#scheduler.getStall() ?? this.#checkProgress();
    return stall?.reason === 'BudgetExhausted' && this.batchTier?.hasOutstandingBatches ? undefined : stall;
  }

  /** The provider's error text behind a stall. It can quote a row, so it never goes to status. */
  getProviderError(): string | undefined {
    return (this.batchTier?.getStall() ?? this.#scheduler.getBreakerStall())?.detail;
  }

  /** The watchdog, for a wait that no other stall explains. */
  #checkProgress(): ErrorInfo | undefined {
    const idleSince = Math.max(this.#scheduler.getLastActivityTime(), this.#limiter.getLastActivityTime());
    if (performance.now() - idleSince < NO_PROGRESS_TIMEOUT_MS) return undefined;
    const blockingLimiter = this.#limiter.getBlockingLimiter();
    // Tool calls have their own timeout.
    if (!blockingLimiter && this.#scheduler.isRunningTools()) return undefined;
    const cause =
      blockingLimiter ??
      'No worker has asked to send one. Check the worker pods, and whether the endpoint sent a long Retry-After.';
    const minutes = NO_PROGRESS_TIMEOUT_MS / 60_000;
    return {
      reason: 'NoProgress',
      message: `Subtasks are pending, but no request was sent for ${minutes} minutes. ${cause}`,
    };
  }

  /** Whether no request other than a probe is in flight, and every response is in the store. */
  isQuiescent(): boolean {
    return this.countUnsavedResponses() === 0 && !this.writer.hasUnsavedWrites && !this.batchTier?.isSettling;
  }

  /** Responses that stopping now would lose: in flight, or not yet in the store. */
  countUnsavedResponses(): number {
    return (
      this.#limiter.sumCounter('inFlight') - this.#limiter.sumCounter('probes') + this.writer.uncommittedResponseCount
    );
  }

  getTraffic(): Traffic {
    return this.#limiter.getTraffic();
  }

  getSpend(): Spend {
    return {
      ...roundSpend(this.#limiter.budgetTracker),
      models: this.usageTracker.listModelUsage(),
      retries: this.#chain.retryCount + (this.batchTier?.passes?.retryCount ?? 0),
      batches: this.batchTier?.listBatches(),
      throttled: this.#limiter.sumCounter('throttled'),
    };
  }

  /** Stops admitting requests, waits up to `graceMs` for those in flight, and stores their responses and the spend. */
  async drain(graceMs: number): Promise<void> {
    this.#limiter.close();
    const deadline = performance.now() + graceMs;
    while (this.#limiter.sumCounter('inFlight') && performance.now() < deadline) await sleep(10);
    // A permit is settled before its response reaches the cache, so the last commits start a tick later.
    await sleep(0);
    await Promise.all([this.cache.waitUntilFlushed(), this.#limiter.flushBudget()]);
  }

  close(): void {
    this.#limiter.close();
    this.#scheduler.close();
    this.#chain.packingExecutor.close();
    this.#ended.abort();
    this.cache.close();
  }
}
