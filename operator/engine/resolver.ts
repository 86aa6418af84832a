import type { CompiledTemplate } from '../agents/compiled-template.ts';
import { getSandboxInputs, type SubtaskFailure, type SubtaskOutcome } from '../agents/subtask.ts';
import { computeRequestKey, getCachePartition } from './cache/keys.ts';
import type { CacheQuery, ResponseCache } from './cache/response-cache.ts';
import { type FallbackRoute, isRecalled } from './fallback/router.ts';
import { computePackingSuffix } from './packing/packed-entries.ts';
import type { PackedRow, PackingHints } from './packing/pack-request.ts';
import type { FailureMemo } from './plans/failure-memo.ts';

// Subtasks that wait for a commit or for a duplicate request hold memory, as those in the executor's queue do.
const MAX_PENDING_SUBTASKS = 20_000;

/** The result of a cache miss where no request may be sent. */
export const UNFINISHED: SubtaskFailure = { reason: 'Unfinished', message: 'The subtask has no committed response.' };

export interface ResolveRequest extends CacheQuery, PackingHints {
  step: string;
  /** The index of the step. Later steps are scheduled first. */
  rank: number;
  /** The index of the group that waits for this subtask, if any. */
  group?: number;
  /** Whether the step expects more subtasks than it has requested so far. */
  hasLaterSubtasks?: boolean;
  /** Set by FallbackResolver. */
  route?: FallbackRoute;
  /** Set in an optimized step. */
  failureMemo?: FailureMemo;
  /** Set if the request needs a prompt response, whatever the job's serviceTier. */
  isStandardTier?: boolean;
  /** The size of the prompt and the input files. */
  bytes: number;
}

export type SubtaskResult = SubtaskOutcome & {
  reused?: boolean;
  /** The Model that produced the output. If it is unset, that is the Model of the request's template. */
  model?: string;
  /** Why the subtask left each earlier Model of its fallback chain. */
  earlierFailures?: Map<string, SubtaskFailure>;
  /** In an optimized step, the name of the plan that produced the output. */
  plan?: string;
  /** Set on a failure by which a plan leaves the row to the reference on purpose. */
  isPassedOn?: boolean;
};

/** The interface through which steps get the results of their subtasks. */
export interface SubtaskResolver {
  /** Must precede `resolve` for each template. `subtaskCount` is the expected number of subtasks, if it is known. */
  prepare(template: CompiledTemplate, subtaskCount?: number): Promise<void>;
  resolve(request: ResolveRequest): Promise<SubtaskResult>;
  /** Backpressure: a promise to await before expanding more subtasks, or undefined if there is capacity. */
  waitForCapacity(): Promise<unknown> | undefined;
}

/** Executes requests that are neither cached nor in flight. It gets one row at a time, so keys stay per row. */
export interface CacheMissExecutor {
  prepare(template: CompiledTemplate, subtaskCount: number, cachedCount: number): void;
  /** Never rejects: a failure is an outcome. */
  execute(request: ResolveRequest): Promise<SubtaskOutcome>;
  /** The pack that already holds the row, if the executor keeps requests across passes. */
  findPackedRow?(request: ResolveRequest): Promise<PackedRow | undefined> | undefined;
  waitForCapacity(): Promise<unknown> | undefined;
}

/** Whether the failure of a duplicate request in flight also applies to `request`. */
function isFailureShared(failure: SubtaskFailure, { route }: ResolveRequest): boolean {
  // The duplicate can belong to another step, whose template has other fallbackModels.
  if (failure.reason === 'ModelUnavailable') return route !== undefined && (route.hasFallback || isRecalled(failure));
  // The duplicate's assertions read another row's cells.
  return failure.reason !== 'AssertionFailed';
}

/** The resolver chain: cache lookup, then de-duplication of requests in flight, then the executor, then the commit. */
export class CachingResolver implements SubtaskResolver {
  retryCount = 0;
  readonly #cache: ResponseCache;
  readonly #executor: CacheMissExecutor;
  /** By partition and request key. A request stays here until its response is committed. */
  readonly #inFlight = new Map<string, Promise<SubtaskOutcome>>();
  #pendingCount = 0;
  #lastPending: Promise<unknown> | undefined;

  constructor(cache: ResponseCache, executor: CacheMissExecutor) {
    this.#cache = cache;
    this.#executor = executor;
  }

  async prepare(template: CompiledTemplate, subtaskCount: number = 0): Promise<void> {
    await this.#cache.open(template);
    this.#executor.prepare(template, subtaskCount, this.#cache.countEntries(template));
  }

  resolve(request: ResolveRequest): Promise<SubtaskResult> {
    const loading = this.#cache.loadEntries(request);
    if (loading) return loading.then(() => this.resolve(request));
    const cached = this.#cache.find(request);
    if (cached) return Promise.resolve({ ...cached, reused: true });
    const requestId = getCachePartition(request.template) + request.key + computePackingSuffix(request);
    const duplicate = this.#inFlight.get(requestId);
    if (duplicate) return this.#awaitDuplicate(request, duplicate);
    const outcome = this.#executeAndCommit(request, requestId);
    this.#inFlight.set(requestId, outcome);
    return outcome;
  }

  async #awaitDuplicate(request: ResolveRequest, duplicate: Promise<SubtaskOutcome>): Promise<SubtaskResult> {
    const outcome = await this.#trackPending(duplicate);
    return 'failure' in outcome && isFailureShared(outcome.failure, request) ? outcome : this.resolve(request);
  }

  async #executeAndCommit(request: ResolveRequest, requestId: string): Promise<SubtaskOutcome> {
    const { subtask, step } = request;
    const sandbox = getSandboxInputs(subtask);
    if (sandbox) sandbox.record = { step, id: computeRequestKey(requestId) };
    else if (subtask.kind === 'prompt') subtask.rejectedOutput = this.#cache.findRejectedOutput(request);
    const outcome = await this.#executor.execute(request);
    this.retryCount += outcome.retried ?? 0;
    if ('text' in outcome) await this.#trackPending(this.#cache.commit(request, outcome));
    this.#inFlight.delete(requestId);
    return outcome;
  }

  async #trackPending<T>(promise: Promise<T>): Promise<T> {
    this.#pendingCount++;
    this.#lastPending = promise;
    try {
      return await promise;
    } finally {
      this.#pendingCount--;
    }
  }

  waitForCapacity(): Promise<unknown> | undefined {
    if (this.#pendingCount > MAX_PENDING_SUBTASKS) return this.#lastPending;
    return this.#cache.waitForCapacity() ?? this.#executor.waitForCapacity();
  }
}
