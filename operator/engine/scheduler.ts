import TinyQueue from 'tinyqueue';
import type { CompiledTemplate } from '../agents/compiled-template.ts';
import { type Executor, getSandboxInputs, type Subtask, type SubtaskOutcome } from '../agents/subtask.ts';
import type { ErrorInfo } from '../api/errors.ts';
import type { RunSpec } from '../api/internal/run.ts';
import { MAX_SANDBOXES } from '../api/internal/sandbox.ts';
import type { SubtaskTemplateSpec } from '../api/v1alpha1/template.ts';
import { FailureBreaker, type PackRole } from '../limits/failure-breaker.ts';
import type { RunLimiter } from '../limits/run-limiter.ts';
import { FallbackRouter, type RoutedSubtask } from './fallback/router.ts';
import { type SharedPrefix, SharedPrefixIndex } from './prompt-cache.ts';
import { FlexExecutor } from './flex-executor.ts';
import type { CacheMissExecutor, ResolveRequest } from './resolver.ts';
import { PLANNER_STEP, type UsageTracker } from './usage-tracker.ts';

// Enough queued subtasks to keep requests in flight while the next rows are read, and to make prioritizing them useful.
const MIN_BACKLOG = 1024;
const MAX_BACKLOG_BYTES = 64 * 1024 * 1024;
// Expansion resumes below this fraction of the backlog limits, so that rows are read in batches.
const RESUME_FRACTION = 0.75;
// Below this size, neither a prompt's length nor a cached prefix affects latency.
const LONG_PROMPT_BYTES = 1024;
const PREFIX_LENGTH = 256;

interface QueueEntry extends PackRole {
  step: string;
  subtask: Subtask;
  subtaskCount: number;
  isStandardTier: boolean;
  bytes: number;
  rank: number;
  /** The index of its group, or else of its run of MIN_BACKLOG consecutive subtasks. */
  batchIndex: number;
  /** log2 of `bytes`, or 0 for a short prompt. */
  sizeClass: number;
  prefix: string;
  arrivalIndex: number;
  sharedPrefix: SharedPrefix | undefined;
  hasLaterSubtasks: boolean;
  routed: RoutedSubtask | undefined;
  resolve: (outcome: SubtaskOutcome) => void;
}

/**
 * Later steps go first, which completes rows in progress. Then batches go in order. Within a batch, long prompts go
 * first to shorten the tail, and prompts with a common prefix are adjacent for the provider's prompt cache.
 */
function comparePriority(a: QueueEntry, b: QueueEntry): number {
  return (
    b.rank - a.rank ||
    a.batchIndex - b.batchIndex ||
    b.sizeClass - a.sizeClass ||
    (a.prefix === b.prefix ? a.arrivalIndex - b.arrivalIndex : a.prefix < b.prefix ? -1 : 1)
  );
}

interface ModelQueue {
  /** Undefined for the queue of tool calls. */
  model: string | undefined;
  entries: TinyQueue<QueueEntry>;
  leasedCount: number;
  breakers: Map<SubtaskTemplateSpec, FailureBreaker>;
  isDispatchScheduled: boolean;
}

function createQueue(model: string | undefined): ModelQueue {
  const entries = new TinyQueue([], comparePriority);
  return { model, entries, leasedCount: 0, breakers: new Map(), isDispatchScheduled: false };
}

/** The name in status of the planned step at `index`. The manager model chooses the real name, so it can quote a cell. */
export function getPlannedStepAlias(index: number): string {
  return `step-${index + 1}`;
}

/** Queues subtasks per Model, leases them to the executor slightly ahead of the concurrency limit, and applies backpressure. */
export class Scheduler implements CacheMissExecutor {
  readonly flexExecutor: FlexExecutor;
  readonly #limiter: RunLimiter;
  readonly #usageTracker: UsageTracker;
  readonly #executor: Executor;
  readonly #queues = new Map<string | undefined, ModelQueue>();
  readonly #spec: Pick<RunSpec, 'task' | 'tolerateFailures'>;
  /** Templates whose parameters and schema have cached responses. */
  readonly #cachedTemplates = new WeakSet<SubtaskTemplateSpec>();
  readonly #sharedPrefixes = new SharedPrefixIndex();
  readonly #router: FallbackRouter;
  #toolSubtaskCount = 0;
  #lastLeaseAt = -Infinity;
  #queuedBytes = 0;
  #arrivalCount = 0;
  #capacityAvailable: PromiseWithResolvers<void> | undefined;

  constructor(
    limiter: RunLimiter,
    usageTracker: UsageTracker,
    executor: Executor,
    spec: Pick<RunSpec, 'task' | 'tolerateFailures'>,
  ) {
    this.#spec = spec;
    this.#usageTracker = usageTracker;
    this.#limiter = limiter;
    this.#executor = executor;
    this.flexExecutor = new FlexExecutor(executor);
    this.#router = new FallbackRouter(limiter, () => this.#removeWithdrawnSubtasks());
  }

  prepare({ template, model }: CompiledTemplate, subtaskCount: number, cachedCount: number): void {
    if (cachedCount) this.#cachedTemplates.add(template);
    if (model !== undefined) this.#limiter.expectRequests(model, subtaskCount - cachedCount);
  }

  execute(request: ResolveRequest): Promise<SubtaskOutcome> {
    const { template, subtask, step, rank, group, bytes, subtaskCount = 1, hasPeerSuccess } = request;
    const isPack = request.packedRequests !== undefined;
    const { route, hasLaterSubtasks = false } = request;
    const routed = route && this.#router.addSubtask(step, template.model!, route);
    if (routed?.withdrawal) return Promise.resolve({ failure: routed.withdrawal });
    const sharedPrefix = this.#sharedPrefixes.addRequest(request);
    const queue = this.#queues.getOrInsertComputed(template.model, createQueue);
    const arrivalIndex = this.#arrivalCount++;
    const batchIndex = group ?? Math.floor(arrivalIndex / MIN_BACKLOG);
    const sizeClass = bytes < LONG_PROMPT_BYTES ? 0 : Math.floor(Math.log2(bytes));
    const text = sizeClass ? subtask.messages.at(-1)?.content : undefined;
    const prefix = typeof text === 'string' ? text.slice(0, PREFIX_LENGTH) : '';
    return new Promise((resolve) => {
      queue.entries.push({
        step,
        subtask,
        subtaskCount,
        isStandardTier: request.isStandardTier ?? step === PLANNER_STEP,
        isPack,
        hasPeerSuccess,
        bytes,
        rank,
        batchIndex,
        sizeClass,
        prefix,
        arrivalIndex,
        sharedPrefix,
        hasLaterSubtasks,
        routed,
        resolve,
      });
      this.#queuedBytes += bytes;
      if (queue.isDispatchScheduled) return;
      // Rows arrive in synchronous bursts, so the whole burst is queued before its highest priority is chosen.
      queue.isDispatchScheduled = true;
      queueMicrotask(() => {
        queue.isDispatchScheduled = false;
        this.#leaseSubtasks(queue);
      });
    });
  }

  #getConcurrencyLimit({ model }: ModelQueue): number {
    return model === undefined ? MAX_SANDBOXES : this.#limiter.getConcurrencyLimit(model);
  }

  #leaseSubtasks(queue: ModelQueue): void {
    const { budgetTracker } = this.#limiter;
    // The surplus covers subtasks that are in backoff or in transit to a worker.
    let maxLeasedCount = this.#getConcurrencyLimit(queue) * 1.25 + 4;
    for (const breaker of queue.breakers.values()) maxLeasedCount += breaker.deferredCount;
    while (queue.entries.length && queue.leasedCount < maxLeasedCount && this.#fitsSubtaskBudget(queue)) {
      const entry = queue.entries.pop()!;
      const { subtask, subtaskCount, bytes, routed, resolve } = entry;
      const toolSubtaskCount = getSandboxInputs(subtask) ? 1 : 0;
      this.#toolSubtaskCount += toolSubtaskCount;
      this.#lastLeaseAt = performance.now();
      queue.leasedCount++;
      this.#queuedBytes -= bytes;
      budgetTracker.openSubtask(subtaskCount);
      void this.#startSubtask(queue, entry).then((outcome) => {
        this.#toolSubtaskCount -= toolSubtaskCount;
        queue.leasedCount--;
        // A subtask that moves on to another Model counts against budget.subtasks there.
        const isMoving = 'failure' in outcome && (routed?.withdrawal || (routed?.route.hasFallback && !entry.isPack));
        budgetTracker.finishSubtask(subtaskCount);
        if (isMoving) budgetTracker.refundSubtasks((subtask.kind === 'prompt' && subtask.pack?.rowCount) || 1);
        resolve(routed ? this.#router.removeSubtask(routed, outcome) : outcome);
        this.#leaseSubtasks(queue);
      });
    }
    if (this.#capacityAvailable && !this.#isBacklogAbove(RESUME_FRACTION)) {
      this.#capacityAvailable.resolve();
      this.#capacityAvailable = undefined;
    }
  }

  #fitsSubtaskBudget({ entries }: ModelQueue): boolean {
    return this.#limiter.budgetTracker.fitsSubtasks(entries.peek()!.subtaskCount);
  }

  #startSubtask(queue: ModelQueue, entry: QueueEntry): Promise<SubtaskOutcome> {
    const { step, rank, sharedPrefix, routed } = entry;
    const cacheMarks = sharedPrefix?.leaseSubtask(entry.hasLaterSubtasks, performance.now());
    const subtask = cacheMarks ? { ...entry.subtask, cacheMarks } : entry.subtask;
    const stepLimiter = this.#usageTracker.getStepLimiter(step);
    const limiter = cacheMarks ? sharedPrefix!.wrapLimiter(stepLimiter) : stepLimiter;
    const tierExecutor = entry.isStandardTier ? this.#executor : this.flexExecutor;
    const executor = routed ? this.#router.leaseSubtask(routed, tierExecutor) : tierExecutor;
    // A tool call sends no request, so a breaker would have nothing to stop. A Model with a fallback fails no row.
    if (queue.model === undefined || routed?.route.hasFallback) return executor.execute(subtask, limiter);
    const breaker = queue.breakers.get(subtask.template) ?? this.#createBreaker(queue, step, rank, subtask);
    return breaker.run(subtask, limiter, executor, subtask.kind === 'agent', entry);
  }

  #removeWithdrawnSubtasks(): void {
    for (const queue of this.#queues.values()) {
      const { withdrawn = [], kept = [] } = Object.groupBy(queue.entries.data, ({ routed }) =>
        routed?.withdrawal ? 'withdrawn' : 'kept',
      );
      queue.entries = new TinyQueue(kept, comparePriority);
      for (const { bytes, sharedPrefix, routed, resolve } of withdrawn) {
        this.#queuedBytes -= bytes;
        if (sharedPrefix) sharedPrefix.queuedCount--;
        resolve(this.#router.removeSubtask(routed!, { failure: routed!.withdrawal! }));
      }
    }
    this.#limiter.dispatchWaiters();
    this.dispatchSubtasks();
  }

  #createBreaker(queue: ModelQueue, step: string, rank: number, { template }: Subtask): FailureBreaker {
    const breaker = new FailureBreaker({
      step: this.#spec.task && step !== PLANNER_STEP ? getPlannedStepAlias(rank) : step,
      model: queue.model!,
      tolerateFailures: this.#spec.tolerateFailures,
      hasCachedResponses: this.#cachedTemplates.has(template),
      onDeferred: () => this.#leaseSubtasks(queue),
    });
    queue.breakers.set(template, breaker);
    return breaker;
  }

  #listBreakers(): FailureBreaker[] {
    return [...this.#queues.values()].flatMap(({ breakers }) => [...breakers.values()]);
  }

  getBreakerStall(): FailureBreaker['stall'] {
    return this.#listBreakers().find(({ stall }) => stall)?.stall;
  }

  #hasLeasedSubtasks(): boolean {
    return this.#queues.values().some(({ leasedCount }) => leasedCount);
  }

  /** When a subtask was last leased, or now if none is leased. */
  getLastActivityTime(): number {
    return this.#hasLeasedSubtasks() ? this.#lastLeaseAt : performance.now();
  }

  isRunningTools(): boolean {
    return this.#toolSubtaskCount > 0;
  }

  close(): void {
    this.#router.close();
    for (const breaker of this.#listBreakers()) breaker.close();
  }

  dispatchSubtasks(): void {
    for (const queue of this.#queues.values()) this.#leaseSubtasks(queue);
  }

  #isBacklogAbove(fraction: number): boolean {
    for (const queue of this.#queues.values()) {
      if (queue.entries.length >= fraction * Math.max(MIN_BACKLOG, this.#getConcurrencyLimit(queue) / 2)) return true;
    }
    return this.#queuedBytes >= fraction * MAX_BACKLOG_BYTES;
  }

  waitForCapacity(): Promise<void> | undefined {
    return this.#isBacklogAbove(1) ? (this.#capacityAvailable ??= Promise.withResolvers()).promise : undefined;
  }

  getStall(): ErrorInfo | undefined {
    const breakerStall = this.getBreakerStall();
    if (breakerStall) return { reason: breakerStall.reason, message: breakerStall.message };
    const isBlocked = this.#queues.values().some((queue) => queue.entries.length && !this.#fitsSubtaskBudget(queue));
    if (!isBlocked || this.#hasLeasedSubtasks()) return undefined;
    return this.#limiter.budgetTracker.getSubtasksStall();
  }
}
