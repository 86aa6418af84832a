import type { Limits, Pricing } from '../api/v1alpha1/model.ts';
import type { RequestReport } from '../llm/request-limiter.ts';

/** One condition for starting a request. ModelLimiter starts a request when no limiter delays it. */
export interface Limiter {
  /** Completes "Requests are held by ...", for the message of a NoProgress stall. */
  readonly description: string;
  /** 0 or less admits `request`. Infinity waits for an event: a response, a store write or new controls. */
  getDelayMs(request: LimitedRequest, now: number): number;
  recordStart(request: LimitedRequest, now: number): void;
  recordResult(request: LimitedRequest, report: RequestReport, now: number): void;
}

/** What the limiters of one Model share. Only ModelLimiter writes it. */
export interface ModelState {
  /** On a cluster, this consumer's share of the Model's limits, which can be 0. */
  limits: Limits;
  pricing: Pricing | undefined;
  /** Excludes the request that is passed to `getDelayMs` or `recordStart`. */
  inFlight: number;
  /** When a timer last fired, which implies that the event loop has polled its sockets. */
  lastPollAt: number;
}

/** A request's entry in the per-minute window. It outlives the request. */
export interface RateReservation {
  startedAt: number;
  tokens: number;
  msPerToken: number;
  isExpired: boolean;
}

/** One record per request holds the state of every limiter, so that none allocates its own. */
export interface LimitedRequest {
  /** Worst-case usage. */
  tokens: number;
  cost: number;
  startedAt: number;
  /** Set by ConcurrencyLimiter: the Model's successful responses before this request started. */
  priorSuccessCount: number;
  /** Set by Http429Limiter: the number of requests that started before this one. */
  sequence: number;
  /** Set by ConcurrencyLimitEstimator: the other requests in flight when this one started. */
  priorInFlight: number;
  /** Set by ConcurrencyLimitEstimator: a lower bound on the starts at `priorInFlight` or above since the last 429. */
  peerCount: number;
  /** Set by SlidingWindowRateLimiter, if the Model has a per-minute limit. */
  reservation: RateReservation | undefined;
  /** Set by CircuitBreaker: the request only tests whether a stalled endpoint has recovered. */
  isProbe: boolean;
}

export interface Clock {
  /** Monotonic time in milliseconds. */
  now(): number;
  /** Calls `callback` after `delayMs` and after pending I/O. Returns a function that cancels the timer. */
  setTimer(callback: () => void, delayMs: number): () => void;
}

export const systemClock: Clock = {
  now: () => performance.now(),
  setTimer(callback, delayMs) {
    // Node.js runs all due timers before it polls sockets, and immediates after that.
    const timer = setTimeout(() => setImmediate(callback), delayMs);
    return () => clearTimeout(timer);
  },
};
