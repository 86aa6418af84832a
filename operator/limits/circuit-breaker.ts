import type { ErrorInfo } from '../api/errors.ts';
import type { Reason } from '../api/reasons.ts';
import type { RequestReport } from '../llm/request-limiter.ts';
import type { LimitedRequest, Limiter } from './limiter.ts';

// Consecutive failures of this many different subtasks indicate an outage.
const FAILURE_THRESHOLD = 32;
// Long enough that a dropped connection or a restarting server is not reported as a stall.
const STALL_DELAY_MS: Partial<Record<Reason, number>> = { EndpointUnreachable: 5000, EndpointFailing: 15_000 };
// Longer than the window of a per-minute limit, and than most Retry-After values.
const RATE_LIMITED_TIMEOUT_MS = 600_000;
const RATE_LIMITED_STALL: ErrorInfo = {
  reason: 'RateLimited',
  message: `Every request returned HTTP 429 for ${RATE_LIMITED_TIMEOUT_MS / 1000} s. The job resumes when a request succeeds. Check the provider's rate limits and spec.limits.`,
};
// The probe interval is a fraction of the outage's duration, so that detecting the recovery adds at most that fraction.
const PROBE_INTERVAL_RATIO = 0.25;
const MIN_PROBE_INTERVAL_MS = 250;
const MAX_PROBE_INTERVAL_MS = 10_000;

// How long an outage must last before rows go to a fallback Model. A dropped connection or a burst of 429s is no outage.
const FALLBACK_DELAY_MS = 1000;
const RATE_LIMITED_FALLBACK_DELAY_MS = 15_000;
/** With a fallback Model, a row waits out a per-minute limit, and no longer Retry-After. */
export const FALLBACK_RETRY_AFTER_MS = 60_000;
const LONG_RETRY_AFTER: ErrorInfo = {
  reason: 'RateLimited',
  message: `The endpoint sent a Retry-After of over ${FALLBACK_RETRY_AFTER_MS / 1000} s.`,
};
const ALL_RATE_LIMITED: ErrorInfo = { reason: 'RateLimited', message: 'Every request returns HTTP 429 or 529.' };

export function computeProbeIntervalMs(outageMs: number): number {
  return Math.min(Math.max(MIN_PROBE_INTERVAL_MS, outageMs * PROBE_INTERVAL_RATIO), MAX_PROBE_INTERVAL_MS);
}

/** Opens when no request to an endpoint can succeed. It then admits only probes, so that rows keep their attempts. */
export class CircuitBreaker implements Limiter {
  readonly description = 'the circuit breaker';
  /** The requests in flight that started during a stall. */
  probeCount = 0;
  /** Set while the breaker is open. */
  #outage: (ErrorInfo & { startedAt: number }) | undefined;
  #nextProbeAt = 0;
  #consecutiveFailures = 0;
  /** The end of a long Retry-After. It holds the Model's requests even if those in flight then succeed. */
  #longRetryAfterEndsAt = -Infinity;
  /** The first and the latest of consecutive 429s. */
  #rejections: { firstAt: number; lastAt: number } | undefined;

  getStall(now: number): ErrorInfo | undefined {
    const rejections = this.#rejections;
    if (rejections && rejections.lastAt - rejections.firstAt >= RATE_LIMITED_TIMEOUT_MS) return RATE_LIMITED_STALL;
    const outage = this.#outage;
    return outage && now - outage.startedAt >= (STALL_DELAY_MS[outage.reason] ?? 0)
      ? { reason: outage.reason, message: outage.message }
      : undefined;
  }

  /** Set while rows that have a fallback Model should use it. */
  getOutage(now: number): ErrorInfo | undefined {
    if (this.#outage && now - this.#outage.startedAt >= FALLBACK_DELAY_MS) return this.#outage;
    if (now < this.#longRetryAfterEndsAt) return LONG_RETRY_AFTER;
    return this.#rejections && now - this.#rejections.firstAt >= RATE_LIMITED_FALLBACK_DELAY_MS
      ? ALL_RATE_LIMITED
      : undefined;
  }

  getDelayMs(_request: LimitedRequest, now: number): number {
    return this.#outage ? this.#nextProbeAt - now : 0;
  }

  recordStart(request: LimitedRequest, now: number): void {
    request.isProbe = this.getStall(now) !== undefined;
    if (request.isProbe) this.probeCount++;
    if (this.#outage) this.#nextProbeAt = now + computeProbeIntervalMs(now - this.#outage.startedAt);
  }

  recordResult(request: LimitedRequest, { billed, failure, isRetry }: RequestReport, now: number): void {
    if (request.isProbe) this.probeCount--;
    const retryAfterMs = (failure?.action === 'wait' && failure.retryAfterMs) || 0;
    if (retryAfterMs > FALLBACK_RETRY_AFTER_MS) this.#longRetryAfterEndsAt = now + retryAfterMs;
    if (failure?.action === 'wait') this.#rejections = { firstAt: this.#rejections?.firstAt ?? now, lastAt: now };
    else if (failure || billed) this.#rejections = undefined;
    if (failure?.action === 'stall') return this.#trip(failure.reason, failure.message, now);
    if (failure?.action === 'retry' && failure.reason !== 'GenerationFailed') {
      if (!isRetry) this.#consecutiveFailures++;
      if (this.#consecutiveFailures < FAILURE_THRESHOLD) this.#outage = undefined;
      else
        this.#trip(
          'EndpointFailing',
          `At least ${FAILURE_THRESHOLD} consecutive requests failed. ${failure.message}`,
          now,
        );
    } else if (failure || billed) {
      this.#outage = undefined;
      this.#consecutiveFailures = 0;
    }
  }

  #trip(reason: Reason, message: string, now: number): void {
    if (!this.#outage) this.#nextProbeAt = now + MIN_PROBE_INTERVAL_MS;
    this.#outage = { reason, message, startedAt: this.#outage?.startedAt ?? now };
  }
}
