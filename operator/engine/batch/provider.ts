import type { ErrorInfo } from '../../api/errors.ts';
import { getReasonTraits } from '../../api/reasons.ts';
import type { BatchCall, BatchCallError, BatchGateway, PagedBatchApi } from '../../llm/batch/gateway.ts';
import { RequestError } from '../../llm/errors.ts';

// An outage shorter than this is retried without a stall, which would end a local run.
const OUTAGE_TIMEOUT_MS = 60_000;
const FALLBACK_DELAY_MS = 5000;
const COOLDOWN_MS = 30_000;

/** Submitting and tracking fail independently, so the success of one must not hide the failure of the other. */
export type Activity = 'submit' | 'track';

interface Failure {
  model: string;
  activity: Activity;
  error: BatchCallError;
  since: number;
}

const isOutage = ({ action, reason }: BatchCallError): boolean =>
  action !== 'stall' || Boolean(getReasonTraits(reason).concernsEgress);

/** Calls the providers' batch APIs, and reports the failures that persist. */
export class BatchProviders {
  readonly #gateway: BatchGateway;
  readonly #ended: AbortSignal;
  readonly #failures = new Map<string, Failure>();
  readonly #cooldownEndTimes = new Map<string, number>();

  constructor(gateway: BatchGateway, ended: AbortSignal) {
    this.#gateway = gateway;
    this.#ended = ended;
  }

  /** A failure rejects with a RequestError. */
  async call<Method extends keyof PagedBatchApi>(
    model: string,
    method: Method,
    ...args: BatchCall<Method>['args']
  ): Promise<Awaited<ReturnType<PagedBatchApi[Method]>>> {
    this.#ended.throwIfAborted();
    const result = await this.#gateway.callBatchApi({ model, method, args });
    this.#ended.throwIfAborted();
    if (!('error' in result)) return result.value as Awaited<ReturnType<PagedBatchApi[Method]>>;
    const { action, reason, message, ...details } = result.error;
    throw new RequestError(action, reason, message, details);
  }

  /**
   * Lists batches before one is recorded, because only a working endpoint can resolve an interrupted create call.
   * Returns false on an outage or a repeat of the last submit failure. Other errors may concern only the list call.
   */
  async probeEndpoint(model: string): Promise<boolean> {
    try {
      await this.call(model, 'findBatch', { token: 'probe', createdAt: Date.now(), requestCount: 0, excludedIds: [] });
      return true;
    } catch (error) {
      if (!(error instanceof RequestError)) throw error;
      const isRepeated = error.reason === this.#failures.get(`submit ${model}`)?.error.reason;
      if (error.action === 'wait' || !(isOutage(error) || isRepeated)) return true;
      this.recordFailure(model, 'submit', error);
      return false;
    }
  }

  recordFailure(model: string, activity: Activity, error: BatchCallError): void {
    const key = `${activity} ${model}`;
    this.#failures.set(key, { model, activity, error, since: this.#failures.get(key)?.since ?? performance.now() });
  }

  clearFailure(model: string, activity: Activity): void {
    this.#failures.delete(`${activity} ${model}`);
  }

  /** Records a batch that was accepted and then failed as a whole. The next one must not follow at once. */
  recordFailedBatch(model: string, error: BatchCallError): void {
    this.recordFailure(model, 'submit', error);
    this.#cooldownEndTimes.set(model, performance.now() + COOLDOWN_MS);
  }

  getCooldownMs(model: string): number {
    return Math.max(0, (this.#cooldownEndTimes.get(model) ?? 0) - performance.now());
  }

  /** Whether the endpoint has been unable to take a batch for long enough to use a fallback Model. */
  isUnavailable(model: string): boolean {
    const failure = this.#failures.get(`submit ${model}`);
    return failure !== undefined && isOutage(failure.error) && performance.now() - failure.since > FALLBACK_DELAY_MS;
  }

  get hasFailures(): boolean {
    return this.#failures.size > 0;
  }

  /** `detail` is the provider's error text, which can quote a row. */
  getStall(isSubmitting: boolean): (ErrorInfo & { detail?: string }) | undefined {
    for (const { model, activity, error, since } of this.#failures.values()) {
      const { action, reason, message, detail } = error;
      if (activity === 'submit' && !isSubmitting) continue;
      if (isOutage(error) && performance.now() - since < OUTAGE_TIMEOUT_MS) continue;
      const text = `Model "${model}": ${action === 'stall' ? '' : 'Calls to the batch API keep failing. '}${message}`;
      return { reason: action === 'stall' ? reason : 'EndpointFailing', message: text, detail };
    }
    return undefined;
  }
}
