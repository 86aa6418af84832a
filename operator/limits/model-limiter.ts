import { ApwaError, type ErrorInfo } from '../api/errors.ts';
import {
  type BudgetReport,
  type DemandReport,
  type LatencyHistogram,
  type ModelSpend,
  type RateUsageReport,
  recordLatency,
} from '../api/internal/protocol.ts';
import type { ModelControls } from '../api/internal/run.ts';
import type { ModelSpec } from '../api/v1alpha1/model.ts';
import { Queue } from '../common/queue.ts';
import { BYTES_PER_TOKEN } from '../common/text.ts';
import { DEFAULT_MAX_OUTPUT_TOKENS, getMaxOutputTokens } from '../llm/messages.ts';
import type { Permit, PermitRequest, RequestReport } from '../llm/request-limiter.ts';
import { BudgetLimiter, type BudgetTracker, computeWorstCaseCost, type TokensAndCost } from './budget.ts';
import { CircuitBreaker } from './circuit-breaker.ts';
import { ConcurrencyLimiter } from './concurrency-limiter.ts';
import { Http429Limiter } from './http-429-limiter.ts';
import type { Clock, LimitedRequest, Limiter, ModelState } from './limiter.ts';
import { ModelBudgetLimiter } from './model-budget-limiter.ts';
import { SlidingWindowRateLimiter } from './rate-limiter.ts';

// The prompt's token count is an estimate, so a prompt that appears to fill contextWindow still gets a usable output.
const MIN_OUTPUT_TOKENS = 256;

export const HEARTBEAT_INTERVAL_MS = 1000;
// A serving pod reports a change of demand at once, and polls while requests wait for other consumers.
const URGENT_HEARTBEAT_INTERVAL_MS = 2;
const WAITING_HEARTBEAT_INTERVAL_MS = 50;

// Covers the gap between a row's failed request and its next one.
const DEPENDENCY_TIMEOUT_MS = 2000;
const UNUSED_PERMIT: Permit = { settle() {} };

interface QueuedRequest extends LimitedRequest, Pick<PermitRequest, 'hasFallback' | 'signal'> {
  promptTokens: number;
  outputTokens: number;
  hasOutputLimit: boolean;
  queuedAt: number;
  onPermit(permit: Permit): void;
  onReject: ((error: ApwaError) => void) | undefined;
}

/** What the ModelLimiters of one run share. */
export interface ModelLimiterHost {
  readonly clock: Clock;
  readonly budgetTracker: BudgetTracker;
  readonly latencies: LatencyHistogram;
  isAcceptingRequests(): boolean;
  requestBudgetWrite(): void;
  /** Called after each result. It must dispatch every Model's waiters, because they share the budget. */
  handleSettled(): void;
}

/** The output token limit that a budget sets for a request that has none. */
export function computeDefaultOutputTokens({ contextWindow = Infinity }: ModelSpec, promptTokens: number): number {
  const remainingTokens = contextWindow - Math.ceil(promptTokens / (BYTES_PER_TOKEN - 1));
  return Math.max(MIN_OUTPUT_TOKENS, Math.min(DEFAULT_MAX_OUTPUT_TOKENS, remainingTokens));
}

/** The FIFO queue of one Model's requests. The first request starts when no limiter delays it. */
export class ModelLimiter {
  /** When a request last started, ended, or entered an empty queue. */
  lastActivityAt = -Infinity;
  readonly #spec: ModelSpec;
  readonly #configuredOutputTokens: number | undefined;
  readonly #host: ModelLimiterHost;
  readonly #state: ModelState;
  readonly #queue = new Queue<QueuedRequest>();
  readonly #concurrencyLimiter: ConcurrencyLimiter;
  readonly #modelBudgetLimiter: ModelBudgetLimiter;
  readonly #rateLimiter: SlidingWindowRateLimiter;
  readonly #circuitBreaker = new CircuitBreaker();
  readonly #http429Limiter: Http429Limiter;
  readonly #limiters: Limiter[];
  #cancelTimer: (() => void) | undefined;
  #timerDueAt = Infinity;
  #lastStarted: TokensAndCost = { tokens: 0, cost: 0 };
  /** Whether a fallback chain has used the Model. Its outage then stalls the run only while requests depend on it. */
  #isInFallbackChain = false;
  /** The queued and running requests that have no fallback, and when the last of them ended. */
  #dependentCount = 0;
  #lastDependentAt = -Infinity;
  #hasControls = false;
  #isOnDemand = false;
  #peakDemand = 0;
  #reportedInFlight = 0;
  #hasReportedQueue = false;

  constructor(spec: ModelSpec, host: ModelLimiterHost) {
    this.#spec = spec;
    this.#configuredOutputTokens = getMaxOutputTokens(spec);
    this.#host = host;
    this.#state = { limits: spec.limits, pricing: spec.pricing, inFlight: 0, lastPollAt: -Infinity };
    this.#concurrencyLimiter = new ConcurrencyLimiter(this.#state);
    this.#modelBudgetLimiter = new ModelBudgetLimiter(this.#state, spec.budget);
    this.#rateLimiter = new SlidingWindowRateLimiter(this.#state);
    this.#http429Limiter = new Http429Limiter(this.#state, this.#concurrencyLimiter.estimator);
    // Evaluation stops at the first delay. A request therefore causes a budget write only when it has a concurrency
    // slot, and asks the operator for per-minute quota only when it also fits the budget.
    this.#limiters = [
      this.#concurrencyLimiter,
      new BudgetLimiter(this.#state, host.budgetTracker, () => host.requestBudgetWrite()),
      this.#modelBudgetLimiter,
      this.#rateLimiter,
      this.#circuitBreaker,
      this.#http429Limiter,
    ];
  }

  get modelBudgetLimiter(): ModelBudgetLimiter {
    return this.#modelBudgetLimiter;
  }

  get inFlight(): number {
    return this.#state.inFlight;
  }

  /** The requests in flight that are circuit breaker probes. */
  get probes(): number {
    return this.#circuitBreaker.probeCount;
  }

  /** The HTTP 429 responses so far. */
  get throttled(): number {
    return this.#http429Limiter.rejectedCount;
  }

  /** Since this process started. */
  get spend(): ModelSpend {
    return this.#modelBudgetLimiter.spend;
  }

  get #demand(): number {
    return this.#state.inFlight + this.#queue.size;
  }

  /** Whether requests depend on grants, if other consumers share the Model. */
  get #needsGrants(): boolean {
    return this.#modelBudgetLimiter.isBounded || Object.keys(this.#state.limits).length > 0;
  }

  setControls({ limits, pricing, credit, isOnDemand = false, budget, budgetGrant }: ModelControls): void {
    this.#hasControls = true;
    this.#isOnDemand = isOnDemand;
    this.#modelBudgetLimiter.setGrant(budget, budgetGrant);
    this.#state.limits = limits;
    this.#state.pricing = pricing;
    this.#rateLimiter.setGrant(credit, this.#host.clock.now());
  }

  /** Also ends the current quota grant. */
  reportRateUsage(): Omit<RateUsageReport, 'closed'> {
    return this.#rateLimiter.reportUsage(this.#host.clock.now());
  }

  reportSpend(activity: 'active' | 'paused' | 'closed'): BudgetReport {
    // Without a slot the request cannot start, and its grant would block the consumer that has the slot.
    const next = this.getConcurrencyLimit() ? this.#peekRequest() : undefined;
    // An exhausted consumer returns the remainder, which may still fit a smaller request of another.
    const isExhausted = activity === 'active' && this.getModelBudgetStall()?.reason === 'ModelBudgetExhausted';
    return this.#modelBudgetLimiter.reportSpend(isExhausted ? 'paused' : activity, next, this.estimatePendingSpend());
  }

  /** Also returns the on-demand slots for which there is no request. */
  reportDemand(): DemandReport {
    const state = this.#state;
    const [current, peak] = [this.#demand, this.#peakDemand];
    if (this.#isOnDemand) state.limits = { ...state.limits, concurrency: Math.min(state.limits.concurrency!, current) };
    this.#peakDemand = current;
    this.#reportedInFlight = state.inFlight;
    this.#hasReportedQueue = this.#queue.size > 0;
    const now = this.#host.clock.now();
    const queuedMs = now - (this.#queue.peek()?.queuedAt ?? now);
    return { current, peak, queuedMs, slotLimit: this.#hasControls ? (state.limits.concurrency ?? 0) : 0 };
  }

  /** The time from one heartbeat of a serving pod to its next. */
  getHeartbeatIntervalMs(): number {
    if (this.#queue.size && this.#needsGrants)
      return this.#hasReportedQueue ? WAITING_HEARTBEAT_INTERVAL_MS : URGENT_HEARTBEAT_INTERVAL_MS;
    const hasUnusedSlot =
      this.#isOnDemand && Math.max(this.#state.limits.concurrency!, this.#reportedInFlight) > this.#demand;
    return hasUnusedSlot ? URGENT_HEARTBEAT_INTERVAL_MS : HEARTBEAT_INTERVAL_MS;
  }

  /** Rejects the queued requests, if only a new grant can start them. */
  rejectUngrantedRequests(error: ApwaError): void {
    if (!this.#needsGrants || this.#state.inFlight) return;
    while (this.#queue.peek()?.onReject) this.#queue.shift()!.onReject!(error);
  }

  expectRequests(requestCount: number): void {
    this.#concurrencyLimiter.expectRequests(requestCount);
  }

  getConcurrencyLimit(): number {
    return this.#concurrencyLimiter.getLimit();
  }

  /** A request that the Model's budget stalls is passed to `onReject`. Without one, it waits. */
  enqueueRequest(
    { maxPromptTokens: promptTokens, maxOutputTokens, hasFallback, signal }: Omit<PermitRequest, 'model'>,
    onPermit: (permit: Permit) => void,
    onReject?: (error: ApwaError) => void,
  ): void {
    const queuedAt = this.#host.clock.now();
    if (!this.#queue.size) this.lastActivityAt = queuedAt;
    this.#isInFallbackChain ||= signal !== undefined;
    if (!hasFallback) this.#dependentCount++;
    const outputLimit = maxOutputTokens ?? this.#configuredOutputTokens;
    const outputTokens = outputLimit ?? computeDefaultOutputTokens(this.#spec, promptTokens);
    this.#queue.push({
      promptTokens,
      outputTokens,
      hasOutputLimit: outputLimit !== undefined,
      hasFallback,
      signal,
      queuedAt,
      onPermit,
      onReject,
      tokens: promptTokens + outputTokens,
      cost: 0,
      startedAt: 0,
      priorSuccessCount: 0,
      sequence: 0,
      priorInFlight: 0,
      peerCount: 0,
      reservation: undefined,
      isProbe: false,
    });
    this.#peakDemand = Math.max(this.#peakDemand, this.#demand);
    this.dispatchWaiters();
  }

  /** The first queued request. Its cost is computed here, because `pricing` can change while it waits. */
  #peekRequest(): QueuedRequest | undefined {
    const request = this.#queue.peek();
    if (request) request.cost = computeWorstCaseCost(request.promptTokens, request.outputTokens, this.#state.pricing);
    return request;
  }

  dispatchWaiters(): void {
    while (this.#queue.size && this.#host.isAcceptingRequests()) {
      const request = this.#peekRequest()!;
      if (request.signal?.aborted) {
        this.#releaseDependency(this.#queue.shift()!);
        request.onPermit(UNUSED_PERMIT);
        continue;
      }
      const stall = request.onReject && this.#modelBudgetLimiter.getStall(request);
      if (stall) {
        this.#queue.shift()!.onReject!(new ApwaError(stall.reason, stall.message));
        continue;
      }
      const now = this.#host.clock.now();
      for (const limiter of this.#limiters) {
        const delayMs = limiter.getDelayMs(request, now);
        if (delayMs > 0) return this.#scheduleDispatch(delayMs, now);
      }
      this.#queue.shift();
      this.#startRequest(request, now);
    }
  }

  #scheduleDispatch(delayMs: number, now: number): void {
    if (now + delayMs >= this.#timerDueAt) return;
    this.#cancelTimer?.();
    this.#timerDueAt = now + delayMs;
    this.#cancelTimer = this.#host.clock.setTimer(this.#handleTimer, delayMs);
  }

  readonly #handleTimer = (): void => {
    this.#timerDueAt = Infinity;
    this.#state.lastPollAt = this.#host.clock.now();
    this.dispatchWaiters();
  };

  #startRequest(request: QueuedRequest, now: number): void {
    request.startedAt = this.lastActivityAt = now;
    for (const limiter of this.#limiters) limiter.recordStart(request, now);
    this.#state.inFlight++;
    this.#lastStarted = request;
    const needsOutputLimit =
      !request.hasOutputLimit && (this.#host.budgetTracker.isBounded || this.#modelBudgetLimiter.isBounded);
    request.onPermit({
      maxOutputTokens: needsOutputLimit ? request.outputTokens : undefined,
      settle: (report) => this.#settleRequest(request, report),
    });
  }

  #settleRequest(request: QueuedRequest, report: RequestReport): void {
    const now = (this.lastActivityAt = this.#host.clock.now());
    this.#state.inFlight--;
    this.#releaseDependency(request);
    for (const limiter of this.#limiters) limiter.recordResult(request, report, now);
    if (report.billed && !report.failure) recordLatency(this.#host.latencies, (now - request.startedAt) / 1000);
    this.#host.handleSettled();
  }

  #releaseDependency({ hasFallback }: QueuedRequest): void {
    if (hasFallback) return;
    this.#dependentCount--;
    this.#lastDependentAt = this.#host.clock.now();
  }

  /** The worst-case usage of the next round of requests, at the concurrency limit. */
  estimatePendingSpend(): TokensAndCost {
    const { tokens, cost } = this.#peekRequest() ?? this.#lastStarted;
    const requestCount = Math.min(this.#queue.size + this.inFlight, Math.max(1, this.getConcurrencyLimit()));
    return { tokens: tokens * requestCount, cost: cost * requestCount };
  }

  getEndpointStall(): ErrorInfo | undefined {
    const now = this.#host.clock.now();
    const isBypassed =
      this.#isInFallbackChain && !this.#dependentCount && now - this.#lastDependentAt > DEPENDENCY_TIMEOUT_MS;
    return isBypassed ? undefined : this.#circuitBreaker.getStall(now);
  }

  getOutage(): ErrorInfo | undefined {
    return this.#circuitBreaker.getOutage(this.#host.clock.now());
  }

  getBudgetStall(): ErrorInfo | undefined {
    const request = this.#peekRequest();
    return request && this.#host.budgetTracker.getExhaustedStall(request);
  }

  getModelBudgetStall(): ErrorInfo | undefined {
    const request = this.#peekRequest();
    return request && this.#modelBudgetLimiter.getStall(request);
  }

  /** Describes the limiter that delays the first queued request. */
  getBlockingLimiter(): string | undefined {
    const request = this.#peekRequest();
    const now = this.#host.clock.now();
    return request && this.#limiters.find((limiter) => limiter.getDelayMs(request, now) > 0)?.description;
  }

  close(): void {
    this.#cancelTimer?.();
  }
}
