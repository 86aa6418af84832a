import type { SubtaskFailure } from '../../agents/subtask.ts';
import type { ErrorInfo } from '../../api/errors.ts';
import { getReasonTraits, type Reason } from '../../api/reasons.ts';
import { computeProbeIntervalMs } from '../../limits/circuit-breaker.ts';
import { FailureWindow } from '../../limits/failure-breaker.ts';

/** These depend on the row, and a sorted table can have a long run of them. */
const ROW_REASONS = new Set<Reason>(['Refused', 'PromptTooLong']);
// A probe of a Model whose outputs are invalid is billed, so such probes are this many times rarer.
const BILLED_PROBE_FACTOR = 8;

/**
 * Whether one step can use a Model that has a fallback. It cannot during an outage of the endpoint, or while nearly all
 * of its subtasks fail there. It then admits one probe at a time.
 */
export class ModelHealth {
  readonly #getOutage: () => ErrorInfo | undefined;
  readonly #window = new FailureWindow();
  /** The most common failure, while nearly all subtasks fail. */
  #commonFailure: ErrorInfo | undefined;
  #unavailableSince: number | undefined;
  #nextProbeAt = 0;
  #isProbing = false;

  constructor(getOutage: () => ErrorInfo | undefined) {
    this.#getOutage = getOutage;
  }

  /** Undefined while the Model is available. */
  getCause(now: number): ErrorInfo | undefined {
    const cause = this.#getOutage() ?? this.#commonFailure;
    if (!cause) this.#unavailableSince = undefined;
    else if (this.#unavailableSince === undefined) {
      this.#unavailableSince = now;
      this.#scheduleProbe(now);
    }
    return cause;
  }

  #scheduleProbe(now: number): void {
    const factor = this.#commonFailure && this.#commonFailure.reason !== 'BadRequest' ? BILLED_PROBE_FACTOR : 1;
    this.#nextProbeAt = now + factor * computeProbeIntervalMs(now - (this.#unavailableSince ?? now));
  }

  isProbeDue(now: number): boolean {
    return !this.#isProbing && now >= this.#nextProbeAt;
  }

  startProbe(): void {
    this.#isProbing = true;
  }

  finishProbe(now: number): void {
    this.#isProbing = false;
    this.#scheduleProbe(now);
  }

  recordOutcome(requestCount: number, failure: SubtaskFailure | undefined, isProbe: boolean): void {
    if (!requestCount || (failure && (ROW_REASONS.has(failure.reason) || getReasonTraits(failure.reason).isOutage)))
      return;
    if (isProbe && !failure) this.#window.clear();
    this.#window.add(requestCount, failure);
    if (failure || this.#commonFailure) this.#commonFailure = this.#window.summarizeIfFailing()?.failure;
  }
}
