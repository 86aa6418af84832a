import { ApwaError, type ErrorInfo } from '../api/errors.ts';
import { createEmptyHistogram, type ModelSpend, type Traffic } from '../api/internal/protocol.ts';
import type { Controls } from '../api/internal/run.ts';
import type { ModelSpec } from '../api/v1alpha1/model.ts';
import { GroupCommit } from '../common/group-commit.ts';
import type { Permit, PermitRequest, RequestLimiter } from '../llm/request-limiter.ts';
import { BudgetTracker, type LedgerRecord } from './budget.ts';
import { systemClock } from './limiter.ts';
import type { ModelBudgetLimiter } from './model-budget-limiter.ts';
import { HEARTBEAT_INTERVAL_MS, ModelLimiter, type ModelLimiterHost } from './model-limiter.ts';

// Requests wait for budget writes, so the interval is only long enough to merge a burst into one write.
const MIN_WRITE_INTERVAL_MS = 5;
// The usage is also written this often, so that a restarted run reports nearly all of it.
const CHECKPOINT_INTERVAL_MS = 1000;

interface PersistenceOptions {
  budgetTracker: BudgetTracker;
  /** True while responses cannot be committed. */
  isPaused(): boolean;
  write(record: LedgerRecord): Promise<void>;
  /** Called if `write` rejects. */
  fail(error: unknown): void;
}

const addModelName = (model: string, { reason, message }: ErrorInfo): ErrorInfo => ({
  reason,
  message: `Model "${model}": ${message}`,
});

/** A served graph has no run budget and no store, and passes only `models`. */
type RunLimiterOptions = { models: Record<string, ModelSpec> } & (PersistenceOptions | { budgetTracker?: undefined });

/** Admits all requests of one run or served graph: a ModelLimiter per Model, over a shared budget. */
export class RunLimiter implements RequestLimiter, ModelLimiterHost {
  readonly clock = systemClock;
  readonly budgetTracker: BudgetTracker;
  readonly latencies = createEmptyHistogram();
  /** Called when a served graph's request is queued or settled. */
  onDemandChange: (() => void) | undefined;
  readonly #persistence: PersistenceOptions | undefined;
  readonly #limiters: Map<string, ModelLimiter>;
  readonly #budgetWrites = new GroupCommit(() => this.#writeBudget(), MIN_WRITE_INTERVAL_MS);
  #isWritePending = false;
  #lastWriteAt = this.clock.now();
  #isSuspended = false;
  #resumedAt = -Infinity;
  #isClosed = false;

  constructor(options: RunLimiterOptions) {
    this.#persistence = options.budgetTracker ? options : undefined;
    this.budgetTracker = options.budgetTracker ?? new BudgetTracker();
    this.#limiters = new Map(
      Object.entries(options.models).map(([name, spec]) => [name, new ModelLimiter(spec, this)]),
    );
  }

  acquire(request: PermitRequest): Promise<Permit> {
    const { model } = request;
    const limiter = this.#limiters.get(model)!;
    if (this.#persistence) return new Promise((resolve) => limiter.enqueueRequest(request, resolve));
    // The client of a served graph cannot wait for the next period of the Model's budget.
    return new Promise((resolve, reject) => {
      limiter.enqueueRequest(request, resolve, (error) =>
        reject(new ApwaError(error.reason, addModelName(model, error).message)),
      );
      this.onDemandChange?.();
    });
  }

  setControls({ budget, suspend, models }: Controls): void {
    this.budgetTracker.budget = budget ?? {};
    if (this.#isSuspended) this.#resumedAt = this.clock.now();
    this.#isSuspended = suspend;
    for (const [name, limiter] of this.#limiters) if (models[name]) limiter.setControls(models[name]);
    this.dispatchWaiters();
  }

  /** Declares that at least `requestCount` requests will follow, which widens the slow start window. */
  expectRequests(model: string, requestCount: number): void {
    this.#limiters.get(model)!.expectRequests(requestCount);
  }

  getConcurrencyLimit(model: string): number {
    return this.#limiters.get(model)!.getConcurrencyLimit();
  }

  /** Set while rows that have a fallback for `model` should use it. */
  getOutage(model: string): ErrorInfo | undefined {
    return this.#limiters.get(model)!.getOutage();
  }

  getModelBudgetLimiter(model: string): ModelBudgetLimiter {
    return this.#limiters.get(model)!.modelBudgetLimiter;
  }

  isAcceptingRequests(): boolean {
    return !this.#isClosed && !this.#isSuspended && !this.#persistence?.isPaused();
  }

  dispatchWaiters(): void {
    for (const limiter of this.#limiters.values()) limiter.dispatchWaiters();
  }

  handleSettled(): void {
    if (!this.#isClosed && this.clock.now() - this.#lastWriteAt > CHECKPOINT_INTERVAL_MS) this.requestBudgetWrite();
    this.dispatchWaiters();
    this.onDemandChange?.();
  }

  requestBudgetWrite(): void {
    const persistence = this.#persistence;
    if (!persistence || this.#isWritePending) return;
    this.#isWritePending = true;
    this.#budgetWrites.requestFlush().then(
      () => {
        this.#isWritePending = false;
        this.dispatchWaiters();
      },
      (error: unknown) => persistence.fail(error),
    );
  }

  async #writeBudget(): Promise<void> {
    const persistence = this.#persistence;
    if (!persistence) return;
    this.#lastWriteAt = this.clock.now();
    const pendingSpend = { tokens: 0, cost: 0 };
    for (const limiter of this.#limiters.values()) {
      const { tokens, cost } = limiter.estimatePendingSpend();
      pendingSpend.tokens += tokens;
      pendingSpend.cost += cost;
    }
    await this.budgetTracker.persist(this.#isClosed ? undefined : pendingSpend, (record) => persistence.write(record));
  }

  /** For a heartbeat. Requests under per-minute limits then wait for the grant in its response. */
  getTraffic(): Traffic {
    const activity = this.#isClosed ? 'closed' : this.#isSuspended ? 'paused' : 'active';
    return {
      inFlight: this.#mapLimiters((limiter) => limiter.inFlight),
      minutes: this.#mapLimiters((limiter) => ({ ...limiter.reportRateUsage(), closed: this.#isClosed })),
      latencies: this.latencies,
      spend: this.getSpendByModel(),
      budgets: this.#mapLimiters((limiter) => limiter.reportSpend(activity)),
      demands: this.#mapLimiters((limiter) => limiter.reportDemand()),
    };
  }

  /** The time from one heartbeat of a serving pod to its next. */
  getHeartbeatIntervalMs(): number {
    return Math.min(
      HEARTBEAT_INTERVAL_MS,
      ...this.#limiters.values().map((limiter) => limiter.getHeartbeatIntervalMs()),
    );
  }

  /** Rejects a served graph's queued requests that only a new grant can start. */
  rejectUngrantedRequests(error: ApwaError): void {
    for (const limiter of this.#limiters.values()) limiter.rejectUngrantedRequests(error);
  }

  /** A copy of each Model's spend since this process started. */
  getSpendByModel(): Record<string, ModelSpend> {
    return this.#mapLimiters((limiter) => structuredClone(limiter.spend));
  }

  #mapLimiters<T>(getValue: (limiter: ModelLimiter) => T): Record<string, T> {
    return Object.fromEntries(this.#limiters.entries().map(([name, limiter]) => [name, getValue(limiter)]));
  }

  sumCounter(counter: 'inFlight' | 'probes' | 'throttled'): number {
    return this.#limiters.values().reduce((sum, limiter) => sum + limiter[counter], 0);
  }

  getStall(): ErrorInfo | undefined {
    for (const [name, limiter] of this.#limiters) {
      const stall = limiter.getEndpointStall();
      if (stall) return addModelName(name, stall);
    }
    // A request releases most of its reservation when it settles, so the budget is not exhausted while any is in flight.
    if (this.sumCounter('inFlight')) return undefined;
    for (const [name, limiter] of this.#limiters) {
      const runStall = limiter.getBudgetStall();
      if (runStall) return runStall;
      const modelStall = limiter.getModelBudgetStall();
      if (modelStall) return addModelName(name, modelStall);
    }
    return undefined;
  }

  /** When a request was last in flight, or a suspension last prevented one. */
  getLastActivityTime(): number {
    if (this.#isSuspended || this.sumCounter('inFlight')) return this.clock.now();
    return Math.max(this.#resumedAt, ...this.#limiters.values().map((limiter) => limiter.lastActivityAt));
  }

  getBlockingLimiter(): string | undefined {
    for (const [name, limiter] of this.#limiters) {
      const description = limiter.getBlockingLimiter();
      if (description) return `Requests to Model "${name}" are held by ${description}.`;
    }
    return undefined;
  }

  /** No request starts after this. */
  close(): void {
    this.#isClosed = true;
    for (const limiter of this.#limiters.values()) limiter.close();
  }

  /** After `close`, writes the exact usage. */
  flushBudget(): Promise<void> {
    return this.#budgetWrites.requestFlush();
  }
}
