// The constants in this file are fitted to the simulated endpoints in model-limiter.test.ts, which require over 90% of
// the endpoint's throughput with under 2% of requests rejected.
import { type BackoffPolicy, computeBackoffMs } from '../common/backoff.ts';
import type { RequestReport } from '../llm/request-limiter.ts';
import type { ConcurrencyLimitEstimator } from './concurrency-limiter.ts';
import type { LimitedRequest, Limiter, ModelState } from './limiter.ts';

// For consecutive 429s with no accepted request. maxMs bounds how late a recovery is detected.
const BACKOFF: BackoffPolicy = { initialMs: 50, maxMs: 15_000 };
// However low the estimated rate, one request a minute tests it.
const MAX_REQUEST_GAP_MS = 60_000;
// A Retry-After this long means that a quota window is exhausted. A shorter one is usually rounded up to a second, so it
// applies only after BACKOFFS_BEFORE_RETRY_AFTER backoffs have failed.
const LONG_RETRY_AFTER_MS = 5000;
const BACKOFFS_BEFORE_RETRY_AFTER = 3;
// Timers fire late, so the schedule may catch up by this much.
const TIMER_SLACK_MS = 10;
// After a backoff, the second request waits this many round trips, so that a 429 for the first arrives before it.
const PROBE_ROUND_TRIPS = 1.5;
// The endpoint's token bucket is empty at a 429. It needs this many request gaps to refill enough for the next request.
const REFILL_GAPS = 2;
// An idle endpoint accepts a burst, usually one second of its rate, so the first estimate spans at least this long.
const ASSUMED_BURST_MS = 1000;
// Fewer accepted requests than this do not measure a rate.
const MIN_SAMPLE_SIZE = 20;

/**
 * Handles HTTP 429 and 529 for a Model. It honors Retry-After and attributes each response to a rate limit, which it
 * learns and enforces, to a concurrency limit, which ConcurrencyLimiter enforces, or to background rejections. While the
 * endpoint accepts nothing, as in an outage or an exhausted window, it backs off and keeps its estimates.
 */
export class Http429Limiter implements Limiter {
  readonly description = "the rate learned from the endpoint's HTTP 429 responses and Retry-After";
  rejectedCount = 0;
  readonly #state: Readonly<ModelState>;
  readonly #concurrencyEstimator: ConcurrencyLimitEstimator;
  readonly #backgroundEstimator = new BackgroundRejectionEstimator();
  /** Unset until the first 429. */
  #rateEstimator: RateEstimator | undefined;
  #startedCount = 0;
  /** The most requests started in a window of ASSUMED_BURST_MS. Unlike the mean rate, idle time does not lower it. */
  #peakBurstCount = 0;
  #burstWindow = { startedAt: -Infinity, count: 0 };
  // The current interval holds the requests since the last 429.
  #intervalFirstSequence = 0;
  #intervalStartedAt: number | undefined;
  #nextStartAt = -Infinity;
  /** Consecutive 429s with no accepted request in between. */
  #backoffCount = 0;
  #rejectionRoundTripMs = 0;

  constructor(state: Readonly<ModelState>, concurrencyEstimator: ConcurrencyLimitEstimator) {
    this.#state = state;
    this.#concurrencyEstimator = concurrencyEstimator;
  }

  getDelayMs(_request: LimitedRequest, now: number): number {
    return this.#nextStartAt - now;
  }

  recordStart(request: LimitedRequest, now: number): void {
    this.#intervalStartedAt ??= now;
    if (now - this.#burstWindow.startedAt >= ASSUMED_BURST_MS) this.#burstWindow = { startedAt: now, count: 0 };
    this.#peakBurstCount = Math.max(this.#peakBurstCount, ++this.#burstWindow.count);
    this.#backgroundEstimator.recordStart(this.#state.inFlight);
    if (this.#rateEstimator)
      this.#nextStartAt = Math.max(this.#nextStartAt, now - TIMER_SLACK_MS) + this.#computeGapMs(1, now);
    if (this.#backoffCount && this.#startedCount === this.#intervalFirstSequence)
      this.#delayUntil(now + PROBE_ROUND_TRIPS * this.#rejectionRoundTripMs);
    request.sequence = this.#startedCount++;
  }

  recordResult(request: LimitedRequest, { failure }: RequestReport, now: number): void {
    if (failure?.action !== 'wait') return;
    const { retryAfterMs = 0 } = failure;
    const mark = { time: request.startedAt, acceptedTotal: request.sequence - this.rejectedCount++ };
    if (retryAfterMs >= LONG_RETRY_AFTER_MS) this.#delayUntil(now + retryAfterMs);
    if (this.#backgroundEstimator.consumeAllowance()) return;
    const acceptedCount = request.sequence - this.#intervalFirstSequence;
    // The request was already in flight at the previous 429, so the estimates account for it.
    if (acceptedCount < 0) return;

    const isConcurrencyLimited = this.#concurrencyEstimator.recordRejection(request, acceptedCount > 0);
    this.#backoffCount = this.#rateEstimator && !acceptedCount ? this.#backoffCount + 1 : 0;
    if (!this.#rateEstimator) this.#rateEstimator = new RateEstimator(this.#peakBurstCount / ASSUMED_BURST_MS, mark);
    else if (acceptedCount) this.#updateEstimates(this.#rateEstimator, mark, acceptedCount, isConcurrencyLimited);
    this.#intervalFirstSequence = this.#startedCount;
    this.#intervalStartedAt = now;
    this.#rejectionRoundTripMs = Math.min(now - request.startedAt, BACKOFF.maxMs);

    this.#delayUntil(now + this.#computeGapMs(REFILL_GAPS, now));
    if (!this.#backoffCount || this.#concurrencyEstimator.isConfirmed) return;
    const minDelayMs = this.#backoffCount > BACKOFFS_BEFORE_RETRY_AFTER ? retryAfterMs : 0;
    this.#delayUntil(now + Math.max(minDelayMs, computeBackoffMs(BACKOFF, this.#backoffCount)));
  }

  #updateEstimates(
    rate: RateEstimator,
    mark: RejectionMark,
    acceptedCount: number,
    isConcurrencyLimited: boolean,
  ): void {
    rate.update(mark, acceptedCount, this.#getSendRate(mark.time), isConcurrencyLimited);
    if (acceptedCount >= MIN_SAMPLE_SIZE) this.#backgroundEstimator.decayEstimate();
    if (isConcurrencyLimited) return;
    if (this.#backgroundEstimator.detectBackground(mark.time, this.#startedCount, this.rejectedCount))
      rate.restartFastProbing();
  }

  #getSendRate(now: number): number {
    const requestCount = this.#startedCount - this.#intervalFirstSequence;
    return this.#rateEstimator!.getSendRate(requestCount, now - this.#intervalStartedAt!);
  }

  #computeGapMs(requestCount: number, now: number): number {
    return Math.min(requestCount / this.#getSendRate(now), MAX_REQUEST_GAP_MS);
  }

  #delayUntil(time: number): void {
    this.#nextStartAt = Math.max(this.#nextStartAt, time);
  }
}

// The send rate is probed upward in periods that are counted in requests, so that 429s stay a small fraction at any rate.
// A period lasts at least MIN_PROBE_PERIOD_MS, so that a 429 arrives before the rate has risen much further.
const PROBE_PERIOD = 100;
const MIN_PROBE_PERIOD_MS = 400;
// The first estimates can be far too low, so they use a shorter period.
const FAST_PROBE_PERIOD = 10;
const FAST_PROBE_SAMPLES = 4;
// The send rate starts this far below the estimate and reaches it after one period.
const PROBE_MARGIN = 0.02;
// A quartic term finds a limit that was raised: it doubles the send rate in 5.5 periods.
const PROBE_ACCELERATION = 0.001;
// Bounds the send rate relative to the observed rate, so that it cannot grow while another limiter is the bottleneck.
const MAX_SEND_TO_OBSERVED_RATIO = 4;
// One low sample can span a pause, so the verified rate falls by at most this factor per 429.
const VERIFIED_RATE_DECAY = 0.9;
// A rejected send rate is above the limit, so the next estimate is at most this fraction of it.
const RATE_DECREASE_FACTOR = 0.9;
// Under a concurrency limit, the rate must not be the bottleneck. It rises, up to a multiple of the verified rate.
const RATE_INCREASE_FACTOR = 1.3;
const MAX_RATE_TO_VERIFIED_RATIO = 5;

/** When a rejected request started, and how many requests the endpoint had accepted by then. */
interface RejectionMark {
  time: number;
  acceptedTotal: number;
}

/**
 * Estimates the endpoint's rate limit, in requests per millisecond. Its quota is exhausted at every 429, so the rate that
 * it accepted between two is a lower bound, and the rejected send rate is an upper bound.
 */
class RateEstimator {
  #rate: number;
  /** A decaying maximum of the rates that the endpoint accepted. */
  #verifiedRate = 0;
  #sampleCount = 0;
  #lastMark: RejectionMark;

  constructor(initialRate: number, mark: RejectionMark) {
    this.#rate = initialRate;
    this.#lastMark = mark;
  }

  /** `requestCount` and `elapsedMs` are measured from the last 429. */
  getSendRate(requestCount: number, elapsedMs: number): number {
    const minPeriod = this.#sampleCount < FAST_PROBE_SAMPLES ? FAST_PROBE_PERIOD : PROBE_PERIOD;
    const periods = requestCount / Math.max(minPeriod, this.#rate * MIN_PROBE_PERIOD_MS);
    const probedRate = this.#rate * (1 + PROBE_MARGIN * (periods - 1) + PROBE_ACCELERATION * periods ** 4);
    const maxRate = (MAX_SEND_TO_OBSERVED_RATIO * requestCount) / Math.max(1, elapsedMs);
    return Math.min(probedRate, Math.max(this.#rate, maxRate));
  }

  /** `acceptedCount` is the number of requests between the previous 429 and the one at `mark`. */
  update(mark: RejectionMark, acceptedCount: number, sendRate: number, isConcurrencyLimited: boolean): void {
    // 429s that arrive out of order distort acceptedTotal, but not acceptedCount.
    const count = Math.max(acceptedCount, mark.acceptedTotal - this.#lastMark.acceptedTotal);
    const elapsedMs = Math.max(1, mark.time - this.#lastMark.time);
    if (count >= MIN_SAMPLE_SIZE) this.#lastMark = mark;
    this.#verifiedRate *= VERIFIED_RATE_DECAY;
    if (acceptedCount < MIN_SAMPLE_SIZE) {
      // A small sample can only lower the estimate, and at most by half.
      const lowerBound = Math.max((count + 1) / elapsedMs, this.#rate / 2, this.#verifiedRate);
      if (!isConcurrencyLimited) this.#rate = Math.min(this.#rate, lowerBound);
      return;
    }
    const acceptedRate = Math.min(sendRate, count / elapsedMs);
    this.#verifiedRate = Math.max(this.#verifiedRate, acceptedRate);
    this.#sampleCount++;
    if (isConcurrencyLimited) {
      this.#rate = Math.min(sendRate * RATE_INCREASE_FACTOR, this.#verifiedRate * MAX_RATE_TO_VERIFIED_RATIO);
    } else {
      const upperBound = Math.min(sendRate * RATE_DECREASE_FACTOR, Math.max(acceptedRate * 2, this.#verifiedRate));
      this.#rate = Math.max(acceptedRate, upperBound);
    }
  }

  restartFastProbing(): void {
    this.#sampleCount = 0;
  }
}

// Slowing down to a real limit keeps throughput at that limit. If it falls by this factor, the rate was not the cause.
const THROUGHPUT_DROP_FACTOR = 1.3;
// Throughput is compared over windows that are long enough to average out single 429s.
const MIN_WINDOW_MS = 1000;
const MIN_WINDOW_REJECTIONS = 4;
// Random 429s come in clusters, so the allowance accumulates up to this many, and accrues at twice the measured ratio.
const MAX_ALLOWANCE = 8;
const ALLOWANCE_FACTOR = 2;
// An endpoint that rejects more than this is always treated as rate limited.
const MAX_BACKGROUND_RATIO = 0.5;

/** Estimates the fraction of requests that an overloaded provider rejects at any rate. Those must not lower the rate. */
class BackgroundRejectionEstimator {
  #ratio = 0;
  #allowance = 0;
  #maxThroughput = 0;
  #windowStart: { time: number; startedCount: number; rejectedCount: number } | undefined;
  #windowRejections = 0;

  recordStart(inFlight: number): void {
    this.#allowance = Math.min(this.#allowance + this.#ratio, MAX_ALLOWANCE + inFlight * this.#ratio);
  }

  /** Returns whether a 429 counts as a background rejection. */
  consumeAllowance(): boolean {
    if (this.#allowance < 1) return false;
    this.#allowance--;
    return true;
  }

  /** A 429 beyond the allowance indicates a real limit, which may be the only cause. */
  decayEstimate(): void {
    this.#ratio /= 2;
  }

  /** Records a 429 beyond the allowance, with the running totals. Returns whether it revealed background rejections. */
  detectBackground(time: number, startedCount: number, rejectedCount: number): boolean {
    const start = (this.#windowStart ??= { time, startedCount, rejectedCount });
    if (++this.#windowRejections < MIN_WINDOW_REJECTIONS || time - start.time < MIN_WINDOW_MS) return false;
    this.#windowStart = { time, startedCount, rejectedCount };
    this.#windowRejections = 0;
    const requests = startedCount - start.startedCount;
    const rejections = rejectedCount - start.rejectedCount;
    const throughput = (requests - rejections) / (time - start.time);
    this.#maxThroughput = Math.max(this.#maxThroughput, throughput);
    if (throughput * THROUGHPUT_DROP_FACTOR >= this.#maxThroughput) return false;
    this.#ratio = Math.min(MAX_BACKGROUND_RATIO, (ALLOWANCE_FACTOR * rejections) / requests);
    this.#allowance = MAX_ALLOWANCE;
    this.#maxThroughput = 0;
    return true;
  }
}
