import type { ErrorInfo } from '../api/errors.ts';
import { getReasonTraits } from '../api/reasons.ts';
import type { Permit, PermitRequest, RequestLimiter, RequestRejection } from '../llm/request-limiter.ts';

// After this many corrections with no success, only MAX_CORRECTING_SUBTASKS subtasks may send more. Otherwise every
// subtask in flight would use all of its retries before the first one counted as failed.
const MAX_UNPROVEN_CORRECTIONS = 32;
const MAX_CORRECTING_SUBTASKS = 16;
// Deferred subtasks stay in a worker's memory. Only a large tolerateFailures lets this many accumulate.
const MAX_DEFERRED_COUNT = 4096;
const MAX_DEFERRED_BYTES = 64 * 1024 * 1024;
// A rejected request is not billed, so probing costs nothing.
const PROBE_INTERVAL_MS = 3000;

interface Failure extends ErrorInfo {
  detail?: string;
}

interface FailureBreakerOptions {
  step: string;
  model: string;
  tolerateFailures: number;
  hasCachedResponses: boolean;
  /** Called when a subtask is deferred, so that the scheduler can lease another in its slot. */
  onDeferred(): void;
}

/** How a subtask of a packed step counts. */
export interface PackRole {
  /** Its failure is not counted or reviewed, because its rows are sent again. */
  isPack?: boolean;
  /** Counts one success with its outcome. Only failed rows are sent alone, so these alone would open the breaker. */
  hasPeerSuccess?: boolean;
}

interface SubtaskState {
  hasPeerSuccess: boolean | undefined;
  usesSandbox: boolean;
  requestCount: number;
  promptBytes: number;
  /** Its requests that the breaker holds. A graph's nodes can have several. */
  heldCount: number;
  /** Whether the window already has its rejection. */
  isCounted: boolean;
  isProbe: boolean;
}

interface DeferredRequest {
  subtask: SubtaskState;
  rejection: RequestRejection;
  promptBytes: number;
  /** The number of requests that had started when it was rejected. */
  sequence: number;
  resolve(shouldResend: boolean): void;
}

interface BlockedRequest {
  subtask: SubtaskState;
  permitRequest: PermitRequest;
  resolve(): void;
}

/**
 * Decides from one template's outcomes whether a failure concerns a row or every row, and stops the template's requests
 * when nearly all recent subtasks fail and `tolerateFailures` is exceeded.
 *
 * A request that the endpoint rejects (HTTP 4xx) is deferred. It fails once a later request is accepted. If the breaker
 * opens first, deferred requests are sent again as probes, and all are resent when one is accepted. Billed failures are
 * not probed, because each probe would cost money.
 */
export class FailureBreaker {
  /** Set while the breaker is open and nothing in flight could close it. `detail` is the provider's error text. */
  stall: Failure | undefined;
  /** Whether the endpoint has ever accepted these parameters and this schema, in this run or an earlier one. */
  #hasAcceptedRequest: boolean;
  readonly #options: FailureBreakerOptions;
  readonly #window = new FailureWindow();
  readonly #subtasks = new Set<SubtaskState>();
  readonly #correctingSubtasks = new Set<SubtaskState>();
  /** Oldest first. */
  readonly #deferred = new Set<DeferredRequest>();
  readonly #blocked = new Set<BlockedRequest>();
  /** Set while the breaker is open. */
  #openSummary: FailureSummary | undefined;
  #failedCount = 0;
  #deferredBytes = 0;
  #unprovenCorrections = 0;
  #activeRequestCount = 0;
  #startedRequestCount = 0;
  /** The number of requests that had started when the latest one was accepted. */
  #acceptedAtSequence = 0;
  #probeTimer: NodeJS.Timeout | undefined;

  constructor(options: FailureBreakerOptions) {
    this.#options = options;
    this.#hasAcceptedRequest = options.hasCachedResponses;
  }

  get deferredCount(): number {
    return this.#deferred.size;
  }

  /** Runs one subtask, whose requests pass the breaker before they reach `limiter`. */
  async run<Subtask, Outcome extends object & { failure?: Failure }>(
    input: Subtask,
    limiter: RequestLimiter,
    executor: { execute(subtask: Subtask, limiter: RequestLimiter): Promise<Outcome> },
    usesSandbox: boolean,
    { isPack, hasPeerSuccess }: PackRole = {},
  ): Promise<Outcome> {
    const subtask: SubtaskState = {
      hasPeerSuccess,
      usesSandbox,
      requestCount: 0,
      promptBytes: 0,
      heldCount: 0,
      isCounted: false,
      isProbe: false,
    };
    this.#subtasks.add(subtask);
    const outcome = await executor.execute(input, {
      acquire: (permitRequest) => this.#acquirePermit(subtask, limiter, permitRequest),
      reviewRejection: async (rejection) => !isPack && this.#deferRequest(subtask, rejection),
    });
    this.#subtasks.delete(subtask);
    this.#correctingSubtasks.delete(subtask);
    if (!outcome.failure && !isPack) {
      this.#unprovenCorrections = 0;
      this.#recordOutcome(subtask, undefined);
    } else if (outcome.failure?.reason === 'ModelUnavailable') this.#forgetSubtask(subtask);
    else if (!subtask.isCounted && !isPack) this.#recordOutcome(subtask, outcome.failure);
    this.#updateState();
    return outcome;
  }

  /** Drops a subtask that has returned to an earlier Model of its fallback chain. */
  #forgetSubtask(subtask: SubtaskState): void {
    for (const request of this.#blocked) if (request.subtask === subtask) this.#blocked.delete(request);
    for (const request of this.#deferred) if (request.subtask === subtask) this.#releaseRequest(request, false);
    if (subtask.isCounted) this.#failedCount--;
    // Without a deferred request there is nothing to probe with, so new requests have to be let through.
    if (subtask.isCounted && !this.#deferred.size) {
      this.#window.clear();
      this.#openSummary = undefined;
    }
    if (!this.#blocked.size && !this.#deferred.size) this.stall = undefined;
  }

  #recordOutcome({ requestCount, hasPeerSuccess }: SubtaskState, failure: Failure | undefined): void {
    if (failure) this.#failedCount++;
    if (!requestCount || getReasonTraits(failure?.reason).isOutage) return;
    if (hasPeerSuccess) {
      this.#unprovenCorrections = 0;
      this.#window.add(1);
    }
    this.#window.add(requestCount, failure);
    if (this.#failedCount > this.#options.tolerateFailures && (failure || this.#openSummary))
      this.#openSummary = this.#window.summarizeIfFailing();
  }

  /** A conversation that has begun may continue while the breaker is open, because its success is evidence too. */
  #tryAdmit(subtask: SubtaskState, { isCorrection }: PermitRequest): boolean {
    if (subtask.isProbe) return true;
    if (this.#openSummary || this.stall) return subtask.requestCount > 0 && !isCorrection;
    if (!isCorrection || this.#correctingSubtasks.has(subtask)) return true;
    if (this.#unprovenCorrections < MAX_UNPROVEN_CORRECTIONS) this.#unprovenCorrections++;
    else if (this.#correctingSubtasks.size < MAX_CORRECTING_SUBTASKS) this.#correctingSubtasks.add(subtask);
    else return false;
    return true;
  }

  async #acquirePermit(subtask: SubtaskState, limiter: RequestLimiter, permitRequest: PermitRequest): Promise<Permit> {
    if (!this.#tryAdmit(subtask, permitRequest)) {
      subtask.heldCount++;
      await new Promise<void>((resolve) => {
        this.#blocked.add({ subtask, permitRequest, resolve });
        this.#updateState();
      });
    }
    this.#activeRequestCount++;
    const permit = await limiter.acquire(permitRequest);
    const sequence = ++this.#startedRequestCount;
    subtask.promptBytes = permitRequest.maxPromptTokens;
    return {
      maxOutputTokens: permit.maxOutputTokens,
      settle: (report) => {
        this.#activeRequestCount--;
        const action = report.failure?.action;
        if (report.billed || action === 'review' || action === 'fail') subtask.requestCount++;
        if (report.billed && !report.failure) this.#handleAccepted(subtask, sequence);
        subtask.isProbe &&= action !== 'review';
        permit.settle(report);
        this.#updateState();
      },
    };
  }

  #handleAccepted(subtask: SubtaskState, sequence: number): void {
    this.#hasAcceptedRequest = true;
    this.#acceptedAtSequence = this.#startedRequestCount;
    if (subtask.isProbe) {
      this.#window.clear();
      this.#openSummary = this.stall = undefined;
      for (const request of this.#deferred) this.#releaseRequest(request, true);
      for (const other of this.#subtasks) {
        if (other.isCounted) this.#failedCount--;
        other.isCounted = other.isProbe = false;
      }
    }
    for (const request of this.#deferred) {
      if (request.sequence >= sequence) break;
      this.#releaseRequest(request, false);
    }
  }

  #deferRequest(subtask: SubtaskState, rejection: RequestRejection): Promise<boolean> {
    const { promise, resolve } = Promise.withResolvers<boolean>();
    const { promptBytes } = subtask;
    this.#deferred.add({ subtask, rejection, promptBytes, sequence: this.#startedRequestCount, resolve });
    this.#deferredBytes += promptBytes;
    this.#correctingSubtasks.delete(subtask);
    subtask.heldCount++;
    if (!subtask.isCounted) this.#recordOutcome(subtask, rejection);
    subtask.isCounted = true;
    for (const request of this.#openSummary ? [] : this.#deferred) {
      if (this.#deferred.size <= MAX_DEFERRED_COUNT && this.#deferredBytes <= MAX_DEFERRED_BYTES) break;
      this.#releaseRequest(request, false);
    }
    this.#options.onDeferred();
    this.#updateState();
    return promise;
  }

  #releaseRequest(request: DeferredRequest, shouldResend: boolean): void {
    this.#deferred.delete(request);
    this.#deferredBytes -= request.promptBytes;
    request.subtask.heldCount--;
    request.resolve(shouldResend);
  }

  /** Whether no more evidence can arrive. A subtask may be waiting for the sandbox of one that the breaker holds. */
  #isIdle(): boolean {
    return (
      !this.#activeRequestCount &&
      this.#subtasks
        .values()
        .every(({ heldCount, usesSandbox, requestCount }) => heldCount || (usesSandbox && !requestCount))
    );
  }

  #updateState(): void {
    if (!this.#openSummary && !this.#deferred.size) this.stall = undefined;
    if (!this.#blocked.size && !this.#deferred.size) return;
    for (const request of this.#openSummary ? [] : this.#blocked) {
      if (!this.#tryAdmit(request.subtask, request.permitRequest)) break;
      this.#blocked.delete(request);
      request.subtask.heldCount--;
      request.resolve();
    }
    if (!this.#isIdle()) return;
    this.stall = this.#openSummary ? this.#describeStall(this.#openSummary) : this.#findModelCause();
    if (!this.stall) for (const request of this.#deferred) this.#releaseRequest(request, false);
    else if (this.#deferred.size) this.#probeTimer ??= setTimeout(() => this.#sendProbe(), PROBE_INTERVAL_MS).unref();
  }

  #sendProbe(): void {
    this.#probeTimer = undefined;
    const [request] = this.#deferred;
    if (!request || !this.stall) return;
    request.subtask.isProbe = true;
    this.#releaseRequest(request, true);
  }

  /** With too few rows to open the breaker, the error's wording decides, unless an accepted request contradicts it. */
  #findModelCause(): Failure | undefined {
    const [oldest] = this.#deferred;
    const cause = oldest?.rejection.modelCause;
    if (!cause || this.#failedCount <= this.#options.tolerateFailures) return undefined;
    // A quota can be exhausted at any time, but parameters that were accepted once are not the cause.
    const isContradicted =
      cause.reason === 'RequestRejected'
        ? this.#hasAcceptedRequest || (this.#deferred.size < 2 && !this.stall)
        : this.#acceptedAtSequence >= oldest.sequence;
    const message = `Model "${this.#options.model}": ${cause.message}`;
    return isContradicted ? undefined : { reason: cause.reason, message, detail: oldest.rejection.detail };
  }

  #describeStall({ subtaskCount, failedCount, failure }: FailureSummary): Failure {
    const { step, model, tolerateFailures } = this.#options;
    const evidence = `${failedCount} of the last ${subtaskCount} subtasks of step "${step}" failed`;
    const alternative = `If only these rows are at fault, raise tolerateFailures (${tolerateFailures}).`;
    const rejection = [...this.#deferred].at(-1)?.rejection;
    if (!rejection) {
      const cause = `mostly with ${failure.reason}: ${failure.message}`;
      const message = `${evidence}, ${cause} Edit the template or Model "${model}" to continue. ${alternative}`;
      return { reason: 'SubtasksFailing', message };
    }
    const cause = rejection.modelCause ?? {
      reason: 'RequestRejected',
      message: `${rejection.message} Check the provider account and spec.parameters.`,
    };
    const message = `Model "${model}": ${cause.message} ${evidence}. ${alternative}`;
    return { reason: cause.reason, message, detail: rejection.detail };
  }

  close(): void {
    clearTimeout(this.#probeTimer);
  }
}

// A subtask can use several requests, so the window is sized in both. MIN_REQUESTS bounds what a broken template costs,
// and MIN_SUBTASKS keeps a few subtasks with many retries from filling the window.
const MIN_SUBTASKS = 32;
const MIN_REQUESTS = 128;
// Below 1, so that an occasional success does not keep a broken template running.
const MIN_FAILURE_RATIO = 0.9;

interface Sample {
  requestCount: number;
  failure: Failure | undefined;
}

interface FailureSummary {
  subtaskCount: number;
  failedCount: number;
  /** The latest failure with the most common reason. */
  failure: Failure;
}

/** The outcomes of a template's most recent subtasks. */
export class FailureWindow {
  /** A ring buffer. Each sample has at least one request, so MIN_REQUESTS samples always fill the window. */
  #samples: Sample[] = [];
  #sampleCount = 0;

  add(requestCount: number, failure?: Failure): void {
    this.#samples[this.#sampleCount++ % MIN_REQUESTS] = { requestCount, failure };
  }

  clear(): void {
    this.#samples = [];
    this.#sampleCount = 0;
  }

  /** Undefined unless the window is full and at least MIN_FAILURE_RATIO of it failed. */
  summarizeIfFailing(): FailureSummary | undefined {
    const failures: Failure[] = [];
    let subtaskCount = 0;
    for (let requestCount = 0; subtaskCount < MIN_SUBTASKS || requestCount < MIN_REQUESTS;) {
      if (subtaskCount === this.#samples.length) return undefined;
      const sample = this.#samples[(this.#sampleCount - ++subtaskCount) % MIN_REQUESTS]!;
      requestCount += sample.requestCount;
      if (sample.failure) failures.push(sample.failure);
    }
    if (failures.length < MIN_FAILURE_RATIO * subtaskCount) return undefined;
    const byReason = [...Map.groupBy(failures, ({ reason }) => reason).values()];
    const [mostCommon] = byReason.sort((a, b) => b.length - a.length);
    return { subtaskCount, failedCount: failures.length, failure: mostCommon![0]! };
  }
}
