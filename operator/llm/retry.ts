import { setTimeout as sleep } from 'node:timers/promises';
import { computeBackoffMs } from '../common/backoff.ts';
import { RequestError, type RetryAction } from './errors.ts';
import type { LanguageModel } from './language-model.ts';
import {
  type ChatRequest,
  clampOutputLimit,
  type Completion,
  computeMaxPromptTokens,
  getMaxOutputTokens,
  type Tokens,
} from './messages.ts';
import type { PermitRequest, RequestLimiter } from './request-limiter.ts';
import { traceRequest } from './tracing.ts';

const RETRY_BACKOFF = { initialMs: 250, maxMs: 30_000, multiplier: 3, hasJitter: true };

// Added to the template's timeout. OpenAI's guide sets a timeout of 15 minutes for Flex.
const FLEX_QUEUE_TIMEOUT_MS = 900_000;

export interface RetryPolicy {
  retries: number;
  timeoutMs: number;
  /** A longer Retry-After fails the request, so that its row can go to a fallback Model. */
  maxRetryAfterMs?: number;
  /** Set if an HTTP client waits for the response, and aborted when it disconnects. A stall then fails the request. */
  clientSignal?: AbortSignal;
}

/** Sends one subtask's requests. Failed requests and invalid outputs both count against `policy.retries`. */
export class RetryingModelClient {
  readonly tokens: Tokens = { input: 0, output: 0, cached: 0 };
  retryCount = 0;
  /** The total latency of successful requests, excluding the wait for permits. */
  elapsedMs = 0;
  /** Whether the next request follows an output that failed validation. */
  #isCorrecting = false;
  readonly #limiter: RequestLimiter;
  readonly #policy: RetryPolicy;

  constructor(limiter: RequestLimiter, policy: RetryPolicy) {
    this.#limiter = limiter;
    this.#policy = policy;
  }

  /** Uses an attempt on an output that failed validation, if one is left. */
  consumeRetry(): boolean {
    return (this.#isCorrecting = this.#consumeAttempt());
  }

  #consumeAttempt(): boolean {
    if (this.retryCount >= this.#policy.retries) return false;
    this.retryCount++;
    return true;
  }

  async complete(modelName: string, model: LanguageModel, request: ChatRequest): Promise<Completion> {
    const { clientSignal } = this.#policy;
    // An HTTP client's limit can only lower the limit that a budget sets.
    const requestLimit = clientSignal ? undefined : request.maxOutputTokens;
    const modelLimit = getMaxOutputTokens(model.spec);
    const permitRequest: PermitRequest = {
      model: modelName,
      maxPromptTokens: computeMaxPromptTokens(request, model.spec),
      maxOutputTokens: requestLimit
        ? clampOutputLimit(Math.min(requestLimit, modelLimit ?? Infinity), model.spec)
        : modelLimit,
      isCorrection: this.#isCorrecting || undefined,
    };
    this.#isCorrecting = false;
    // A streamed request is not hedged, because both attempts would call onText.
    const hedger = request.onText ? undefined : getHedger(model);
    for (;;) {
      try {
        return await (hedger
          ? hedger.race((hedgeSignal, onStart) => {
              const signal = clientSignal ? AbortSignal.any([clientSignal, hedgeSignal]) : hedgeSignal;
              return this.#sendAttempt(permitRequest, model, request, signal, onStart);
            })
          : this.#sendAttempt(permitRequest, model, request, clientSignal));
      } catch (error) {
        if (!(error instanceof RequestError)) throw error;
        const { retryAfterMs = 0 } = error;
        if (retryAfterMs > (this.#policy.maxRetryAfterMs ?? Infinity)) throw error;
        const action = this.#getAction(error);
        // On `wait` and `stall` the limiter delays all of the Model's requests. This request also honors Retry-After.
        if (action === 'wait' && retryAfterMs) await sleep(retryAfterMs, undefined, { ref: false });
        if (action === 'wait' || action === 'stall') continue;
        if (action === 'review') {
          await this.#reviewRejection(error);
          continue;
        }
        if (action === 'retry' && error.isAttemptExempt) continue;
        if (action === 'fail' || !this.#consumeAttempt()) throw error;
        if (error.reason === 'GenerationFailed') permitRequest.isCorrection = true;
        const backoffMs = computeBackoffMs(RETRY_BACKOFF, this.retryCount - 1);
        await sleep(Math.max(backoffMs, retryAfterMs), undefined, { ref: false });
      }
    }
  }

  /** Resolves if the request is to be sent again. */
  async #reviewRejection(error: RequestError): Promise<void> {
    const { reason, message, detail, modelCause } = error;
    if (await this.#limiter.reviewRejection?.({ reason, message, detail, modelCause })) return;
    // A client's query has no other rows to compare with, so the error text is the only evidence.
    throw this.#policy.clientSignal && modelCause
      ? new RequestError('fail', modelCause.reason, modelCause.message, error)
      : error;
  }

  #getAction({ action }: RequestError): RetryAction {
    return this.#policy.clientSignal && action === 'stall' ? 'fail' : action;
  }

  async #sendAttempt(
    permitRequest: PermitRequest,
    model: LanguageModel,
    request: ChatRequest,
    signal: AbortSignal | undefined,
    onStart?: () => void,
  ): Promise<Completion> {
    const permit = await this.#limiter.acquire(permitRequest);
    if (signal?.aborted) permit.settle({});
    signal?.throwIfAborted();
    const { serviceTier } = permit;
    // A Flex request waits in the provider's queue by design, so it is not hedged.
    if (!serviceTier) onStart?.();
    const startedAt = performance.now();
    try {
      const completion = await traceRequest(
        model.spec,
        model.complete(serviceTier ? { ...request, serviceTier } : request, {
          timeoutMs: this.#policy.timeoutMs + (serviceTier ? FLEX_QUEUE_TIMEOUT_MS : 0),
          maxOutputTokens: permit.maxOutputTokens,
          signal,
        }),
      );
      permit.settle({ billed: completion.tokens ?? 'unknown' });
      this.elapsedMs += performance.now() - startedAt;
      this.tokens.input += completion.tokens?.input ?? 0;
      this.tokens.output += completion.tokens?.output ?? 0;
      this.tokens.cached += completion.tokens?.cached ?? 0;
      return completion;
    } catch (error) {
      if (error instanceof RequestError) {
        const { reason, message, retryAfterMs, billed } = error;
        const isRetry = this.retryCount > 0 || Boolean(this.#policy.clientSignal);
        permit.settle({
          billed,
          isRetry,
          failure: { action: this.#getAction(error), reason, message, retryAfterMs },
        });
      } else permit.settle({ billed: 'unknown' });
      throw error;
    }
  }
}

const SCAN_INTERVAL_MS = 50;
const LATENCY_SAMPLE_COUNT = 1000;
// A request counts as equally slow if it has run for at least this fraction of another's age.
const SIMILAR_AGE_RATIO = 0.9;

interface InFlightRequest {
  startedAt: number;
  /** Unset after the hedge is sent. */
  sendHedge: (() => void) | undefined;
}

/** Sends a second attempt for the slowest `fraction` of requests, and never for more than that fraction of all. */
export class Hedger {
  readonly #fraction: number;
  /** Oldest first. */
  readonly #inFlight = new Set<InFlightRequest>();
  /** A ring buffer of the latest latencies. */
  readonly #latenciesMs: number[] = [];
  /** Runs only while a request is in flight, so a Hedger needs no cleanup. */
  #timer: NodeJS.Timeout | undefined;
  #finishedCount = 0;
  #allowance = 0;

  constructor(fraction: number) {
    this.#fraction = fraction;
  }

  /** Returns the callback for the request's end. */
  trackRequest(sendHedge: () => void, startedAt: number): (now: number) => void {
    const request = { startedAt, sendHedge };
    if (!this.#inFlight.size)
      this.#timer = setInterval(() => this.hedgeSlowRequests(performance.now()), SCAN_INTERVAL_MS).unref();
    this.#inFlight.add(request);
    this.#allowance += this.#fraction;
    return (now) => {
      this.#inFlight.delete(request);
      if (!this.#inFlight.size) clearInterval(this.#timer);
      this.#latenciesMs[this.#finishedCount++ % LATENCY_SAMPLE_COUNT] = now - startedAt;
    };
  }

  /** Fast requests finish first, so finished ones alone underestimate latency. Requests in flight therefore count too. */
  hedgeSlowRequests(now: number): void {
    const requests = [...this.#inFlight];
    let slowInFlightCount = 0;
    for (const request of requests) {
      if (!request.sendHedge) continue;
      const thresholdMs = (now - request.startedAt) * SIMILAR_AGE_RATIO;
      while (slowInFlightCount < requests.length && now - requests[slowInFlightCount]!.startedAt >= thresholdMs)
        slowInFlightCount++;
      const slowFinishedFraction =
        this.#latenciesMs.filter((ms) => ms >= thresholdMs).length / Math.max(1, this.#latenciesMs.length);
      const slowFraction =
        (slowFinishedFraction * this.#finishedCount + slowInFlightCount) / (this.#finishedCount + slowInFlightCount);
      if (this.#allowance < 1 || slowFraction > this.#fraction) return;
      this.#allowance--;
      request.sendHedge();
      request.sendHedge = undefined;
    }
  }

  /** Calls `sendAttempt`, and again concurrently if it is slow. Resolves with the first response and aborts the other. */
  async race<T>(sendAttempt: (signal: AbortSignal, onStart: () => void) => Promise<T>): Promise<T> {
    const controller = new AbortController();
    const hedgeResult = Promise.withResolvers<T>();
    let onEnd: ((now: number) => void) | undefined;
    // The hedge's error is ignored, so hedging never fails a row.
    const sendHedge = (): void =>
      void sendAttempt(controller.signal, () => undefined).then(hedgeResult.resolve, () => undefined);
    try {
      return await Promise.race([
        sendAttempt(controller.signal, () => (onEnd = this.trackRequest(sendHedge, performance.now()))),
        hedgeResult.promise,
      ]);
    } finally {
      onEnd?.(performance.now());
      controller.abort();
    }
  }
}

/** All subtasks of a model share its latency samples and hedge allowance. */
const hedgers = new WeakMap<LanguageModel, Hedger>();

function getHedger(model: LanguageModel): Hedger | undefined {
  const { hedgePercent } = model.spec;
  return hedgePercent ? hedgers.getOrInsertComputed(model, () => new Hedger(hedgePercent / 100)) : undefined;
}
