import type { RequestReport } from '../llm/request-limiter.ts';
import type { LimitedRequest, Limiter, ModelState } from './limiter.ts';

// Slow start bounds the 429s that an unknown limit causes. A large job starts with a larger window: it can afford to
// have INITIAL_WINDOW_RATIO of its requests rejected.
const MIN_INITIAL_WINDOW = 32;
const MAX_INITIAL_WINDOW = 512;
const INITIAL_WINDOW_RATIO = 0.005;
// A 429 arrives long before a completion, so the window grows with time and not with responses: 32 to 2,048 in 0.5 s.
const SLOW_START_STEP_MS = 25;
const SLOW_START_FACTOR = 1.25;
// The documented range of the limit when limits.concurrency is not set.
const DEFAULT_INITIAL_LIMIT = 64;
const DEFAULT_MAX_LIMIT = 1024;
// Doubling the limit at a saturated endpoint doubles the latency. This ratio is halfway between that and no change.
const MAX_LATENCY_RATIO = 1.5;
// Fast responses arrive first, so mean latency is sampled over several rounds, plus a few responses for small limits.
const SAMPLE_ROUNDS = 2;
const EXTRA_SAMPLES = 8;

/**
 * Decides how many requests may be in flight: the minimum of `limits.concurrency`, the limit learned from latency and
 * timeouts, the limit learned from 429s, and the slow start window.
 */
export class ConcurrencyLimiter implements Limiter {
  readonly description = "this job's share of limits.concurrency";
  /** Http429Limiter reports the 429s to it. */
  readonly estimator = new ConcurrencyLimitEstimator();
  readonly #state: Readonly<ModelState>;
  #slowStartWindow = MIN_INITIAL_WINDOW;
  #nextStepAt: number | undefined;
  /** Set only after a timeout, or if limits.concurrency is not set. */
  #latencyLimit: number | undefined;
  #successCount = 0;
  #sample = { startedAt: 0, count: 0, totalMs: 0, reachedLimit: false };
  #minMeanLatencyMs = Infinity;

  constructor(state: Readonly<ModelState>) {
    this.#state = state;
  }

  expectRequests(requestCount: number): void {
    const window = Math.min(MAX_INITIAL_WINDOW, requestCount * INITIAL_WINDOW_RATIO);
    this.#slowStartWindow = Math.max(this.#slowStartWindow, window);
  }

  /** Excludes slow start and the limit learned from 429s, which can rise at any moment. */
  getLimit(): number {
    const { concurrency } = this.#state.limits;
    return Math.min(concurrency ?? DEFAULT_MAX_LIMIT, this.#latencyLimit ?? concurrency ?? DEFAULT_INITIAL_LIMIT);
  }

  getDelayMs(_request: LimitedRequest, now: number): number {
    const { inFlight, lastPollAt } = this.#state;
    if (inFlight >= this.getLimit()) {
      this.#sample.reachedLimit = true;
      return Infinity;
    }
    if (inFlight >= this.estimator.getLimit()) return Infinity;
    if (inFlight < this.#slowStartWindow) return 0;
    this.#nextStepAt ??= now + SLOW_START_STEP_MS;
    // Without a socket poll between steps, a busy process would send several steps in one burst before it read a 429.
    if (lastPollAt < this.#nextStepAt) return Math.max(1, this.#nextStepAt - now);
    this.#nextStepAt = undefined;
    this.#slowStartWindow *= SLOW_START_FACTOR;
    return 0;
  }

  recordStart(request: LimitedRequest): void {
    request.priorSuccessCount = this.#successCount;
    this.estimator.recordStart(request, this.#state.inFlight);
  }

  recordResult(request: LimitedRequest, { billed, failure }: RequestReport, now: number): void {
    const limit = this.getLimit();
    // A suspended run has a share of 0, which must not become the learned limit.
    if (!limit) return;
    if (failure?.reason === 'Timeout') {
      // The endpoint completed this many requests within one timeout, so a queue of half as many does not time out.
      const safeLimit = Math.max(1, Math.floor((this.#successCount - request.priorSuccessCount) / 2));
      if (safeLimit < limit) {
        this.#latencyLimit = safeLimit;
        this.#resetSample(now);
      }
    }
    if (failure || !billed) return;
    this.#successCount++;
    const sample = this.#sample;
    if (request.startedAt < sample.startedAt) return;
    sample.totalMs += now - request.startedAt;
    if (++sample.count < SAMPLE_ROUNDS * limit + EXTRA_SAMPLES) return;
    const meanMs = sample.totalMs / sample.count;
    const shouldGrow = sample.reachedLimit && meanMs < this.#minMeanLatencyMs * MAX_LATENCY_RATIO;
    this.#minMeanLatencyMs = Math.min(this.#minMeanLatencyMs, meanMs);
    if (this.#latencyLimit !== undefined || this.#state.limits.concurrency === undefined)
      this.#latencyLimit = Math.max(this.#latencyLimit ?? 0, shouldGrow ? limit * 2 : limit);
    this.#resetSample(now);
  }

  #resetSample(now: number): void {
    this.#sample = { startedAt: now, count: 0, totalMs: 0, reachedLimit: false };
  }
}

// The endpoint does not count requests and responses in transit, so one limit shows as slightly different counts.
const IN_FLIGHT_TOLERANCE = 0.05;
// For the same reason, this many requests can be accepted at a limit that was confirmed twice without refuting it.
const MAX_TOLERATED_PEERS = 40;
// The limit is probed upward in periods that are counted in requests. The period doubles with each confirmation, up to
// the larger of MAX_PROBE_PERIOD and the limit, so that probing causes 429s for few requests.
const INITIAL_PROBE_PERIOD = 3;
const MAX_PROBE_PERIOD = 100;
// The probe adds 1 after this many periods, and then grows with their cube.
const PERIODS_TO_FIRST_PROBE = 2;
// A term relative to the limit, so that a large limit that was lifted is left as quickly: it doubles in 8.4 periods.
const RELATIVE_PROBE_GAIN = 0.0002;

/**
 * Estimates the endpoint's concurrency limit from 429s. Such a limit rejects at the same in-flight count each time, and
 * accepts no request at that count in between. Any other 429 is attributed to a rate limit, and clears the estimate.
 */
export class ConcurrencyLimitEstimator {
  #limit = Infinity;
  #rejectedInFlight = -Infinity;
  #confirmationCount = 0;
  // The next three cover the requests since the last 429.
  #startedCount = 0;
  #peakInFlight = -1;
  #startsAtPeak = 0;

  get isConfirmed(): boolean {
    return this.#confirmationCount > 0;
  }

  getLimit(): number {
    const limit = this.#limit;
    if (limit === Infinity) return Infinity;
    const period = Math.min(INITIAL_PROBE_PERIOD * 2 ** this.#confirmationCount, Math.max(MAX_PROBE_PERIOD, limit));
    const periods = this.#startedCount / period;
    return Math.floor(limit + (periods / PERIODS_TO_FIRST_PROBE) ** 3 + limit * RELATIVE_PROBE_GAIN * periods ** 4);
  }

  recordStart(request: LimitedRequest, inFlight: number): void {
    this.#startedCount++;
    if (inFlight > this.#peakInFlight) {
      this.#peakInFlight = inFlight;
      this.#startsAtPeak = 0;
    }
    const belowPeak = this.#peakInFlight - inFlight;
    request.priorInFlight = inFlight;
    request.peerCount = belowPeak ? this.#startsAtPeak + belowPeak : this.#startsAtPeak++;
  }

  /** Returns whether a concurrency limit explains the 429. Only one that follows accepted requests confirms it. */
  recordRejection({ priorInFlight, peerCount }: LimitedRequest, followsAccepted: boolean): boolean {
    const tolerance = priorInFlight * IN_FLIGHT_TOLERANCE + Number(this.isConfirmed);
    const isAtLimit =
      priorInFlight > 0 &&
      Math.abs(priorInFlight - this.#rejectedInFlight) <= tolerance &&
      peerCount <= (this.#confirmationCount > 1 ? MAX_TOLERATED_PEERS : 0);
    this.#limit = isAtLimit ? Math.max(1, priorInFlight - Math.min(1, peerCount)) : Infinity;
    this.#confirmationCount = isAtLimit ? this.#confirmationCount + Number(followsAccepted) : 0;
    if (!isAtLimit) this.#rejectedInFlight = priorInFlight;
    this.#startedCount = this.#startsAtPeak = 0;
    this.#peakInFlight = -1;
    return isAtLimit;
  }
}
