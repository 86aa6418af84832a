import type { Executor, Subtask, SubtaskFailure, SubtaskOutcome } from '../../agents/subtask.ts';
import { ApwaError, type ErrorInfo } from '../../api/errors.ts';
import type { RunLimiter } from '../../limits/run-limiter.ts';
import type { Permit, PermitRequest, RequestLimiter } from '../../llm/request-limiter.ts';
import { ModelHealth } from './model-health.ts';

const SCAN_INTERVAL_MS = 100;
// A probe that a limiter holds for longer, as during a long Retry-After, goes to the fallback.
const PROBE_ADMISSION_TIMEOUT_MS = 5000;

/** A subtask's position in its template's fallback chain. */
export interface FallbackRoute {
  /** False on the last Model, where a subtask waits out an outage. */
  hasFallback: boolean;
  /** The earlier Models that it skipped because they were unavailable. */
  unavailableModels: string[];
}

const RECALLED: SubtaskFailure & { isRecalled: true } = {
  reason: 'ModelUnavailable',
  message: 'The subtask returns to an earlier Model of its fallback chain.',
  isRecalled: true,
};

/** Whether the subtask is to start again from the first Model that it skipped. */
export function isRecalled(failure: SubtaskFailure): boolean {
  return 'isRecalled' in failure;
}

/** A subtask with a route, from its arrival in the scheduler to its outcome. */
export class RoutedSubtask {
  /** Set once it has to leave this Model. */
  withdrawal: SubtaskFailure | undefined;
  isLeased = false;
  /** Whether it tests an unavailable Model. */
  isProbe = false;
  attemptCount = 0;
  /** The requests that were billed or rejected. */
  requestCount = 0;
  hasResponse = false;
  readonly arrivedAt = performance.now();
  /** Ends each of its waits for a permit or a review. */
  readonly waiters = new Set<() => void>();
  readonly step: string;
  readonly model: string;
  readonly route: FallbackRoute;
  /** Undefined on the last Model. */
  readonly health: ModelHealth | undefined;

  constructor(step: string, model: string, route: FallbackRoute, health: ModelHealth | undefined) {
    this.step = step;
    this.model = model;
    this.route = route;
    this.health = health;
  }

  /** It serves as the signal of its permit requests. */
  get aborted(): boolean {
    return this.withdrawal !== undefined;
  }

  /** Whether it is queued or waits for a permit, so that withdrawing it interrupts no request. */
  get isWaiting(): boolean {
    return !this.withdrawal && (!this.isLeased || this.waiters.size > 0);
  }

  withdraw(failure: SubtaskFailure): void {
    this.withdrawal = failure;
    for (const endWait of this.waiters) endWait();
  }
}

/**
 * Keeps the subtasks of fallback chains from waiting on the wrong Model. It withdraws those that wait on an unavailable
 * Model, recalls one from a later Model whenever a probe is due, and recalls the rest once the Model has recovered.
 */
export class FallbackRouter {
  readonly #limiter: Pick<RunLimiter, 'getOutage'>;
  readonly #onWithdrawn: () => void;
  /** By step and Model. */
  readonly #health = new Map<string, ModelHealth>();
  readonly #subtasks = new Set<RoutedSubtask>();
  #timer: NodeJS.Timeout | undefined;

  /** `onWithdrawn` must remove the withdrawn subtasks from the queues. */
  constructor(limiter: Pick<RunLimiter, 'getOutage'>, onWithdrawn: () => void) {
    this.#limiter = limiter;
    this.#onWithdrawn = onWithdrawn;
  }

  #getHealth(step: string, model: string): ModelHealth {
    return this.#health.getOrInsertComputed(
      `${step} ${model}`,
      () => new ModelHealth(() => this.#limiter.getOutage(model)),
    );
  }

  /** Registers a subtask. It is already withdrawn if it should run on another Model. */
  addSubtask(step: string, model: string, route: FallbackRoute): RoutedSubtask {
    const health = route.hasFallback ? this.#getHealth(step, model) : undefined;
    const subtask = new RoutedSubtask(step, model, route, health);
    // A row can wait for its pack until the Model that it skipped has recovered.
    if (route.unavailableModels.some((name) => !this.#getHealth(step, name).getCause(subtask.arrivedAt))) {
      subtask.withdraw(RECALLED);
      return subtask;
    }
    const cause = health?.getCause(subtask.arrivedAt);
    if (cause && !health!.isProbeDue(subtask.arrivedAt)) {
      subtask.withdraw(createUnavailableFailure(cause));
      return subtask;
    }
    if (cause) health!.startProbe();
    subtask.isProbe = cause !== undefined;
    this.#subtasks.add(subtask);
    this.#timer ??= setInterval(() => this.#scanSubtasks(), SCAN_INTERVAL_MS).unref();
    return subtask;
  }

  /** Returns the outcome to report. */
  removeSubtask(subtask: RoutedSubtask, outcome: SubtaskOutcome): SubtaskOutcome {
    const { health, requestCount, isProbe, withdrawal } = subtask;
    const failure = 'failure' in outcome ? (withdrawal ?? outcome.failure) : undefined;
    this.#subtasks.delete(subtask);
    health?.recordOutcome(requestCount, failure, isProbe);
    if (isProbe) health!.finishProbe(performance.now());
    return failure ? { ...outcome, failure } : outcome;
  }

  #scanSubtasks(): void {
    const now = performance.now();
    const probedHealth = new Set<ModelHealth>();
    let hasWithdrawn = false;
    // Newest first, so that a probe is the subtask that would otherwise run last.
    for (const subtask of [...this.#subtasks].reverse()) {
      if (!subtask.isWaiting) continue;
      const failure = this.#findWithdrawal(subtask, now) ?? this.#findRecall(subtask, probedHealth, now);
      if (!failure) continue;
      subtask.withdraw(failure);
      hasWithdrawn = true;
    }
    if (hasWithdrawn) this.#onWithdrawn();
  }

  /** A subtask that has begun continues unless the endpoint is down, because its turns are paid for. */
  #findWithdrawal(subtask: RoutedSubtask, now: number): SubtaskFailure | undefined {
    const cause = subtask.health?.getCause(now);
    if (!cause) return undefined;
    const canContinue = subtask.attemptCount
      ? !this.#limiter.getOutage(subtask.model)
      : subtask.isProbe && now - subtask.arrivedAt < PROBE_ADMISSION_TIMEOUT_MS;
    return canContinue ? undefined : createUnavailableFailure(cause);
  }

  #findRecall(subtask: RoutedSubtask, probedHealth: Set<ModelHealth>, now: number): SubtaskFailure | undefined {
    if (subtask.hasResponse && !this.#limiter.getOutage(subtask.model)) return undefined;
    // A probe is not recalled, or the probes of two unavailable Models could keep displacing each other.
    for (const model of subtask.isProbe ? [] : subtask.route.unavailableModels) {
      const health = this.#getHealth(subtask.step, model);
      if (!health.getCause(now)) return RECALLED;
      if (probedHealth.has(health) || !health.isProbeDue(now)) continue;
      probedHealth.add(health);
      return RECALLED;
    }
    return undefined;
  }

  /** Returns `executor`, wrapped so that a withdrawal ends the subtask at its next permit request. */
  leaseSubtask(subtask: RoutedSubtask, executor: Executor): Executor {
    subtask.isLeased = true;
    return {
      execute: (input: Subtask, limiter: RequestLimiter) =>
        executor.execute(input, {
          acquire: (request) => this.#acquirePermit(subtask, limiter, request),
          reviewRejection: (rejection) =>
            new Promise((resolve) => {
              // The next Model gets a rejected request at once. On the last, a recall makes it ask for a permit again.
              if (!limiter.reviewRejection) return resolve(false);
              const endWait = (shouldResend: boolean = true): void => {
                subtask.waiters.delete(endWait);
                resolve(shouldResend);
              };
              subtask.waiters.add(endWait);
              void limiter.reviewRejection(rejection).then(endWait);
            }),
        }),
    };
  }

  #acquirePermit(subtask: RoutedSubtask, limiter: RequestLimiter, request: PermitRequest): Promise<Permit> {
    // A helper can use another Model, which has no fallback.
    const isOwnModel = request.model === subtask.model;
    return new Promise((resolve, reject) => {
      const endWait = (): void => reject(new ApwaError(subtask.withdrawal!.reason, subtask.withdrawal!.message));
      subtask.withdrawal ??= this.#findWithdrawal(subtask, performance.now());
      if (subtask.withdrawal) return endWait();
      subtask.waiters.add(endWait);
      const hasFallback = isOwnModel && subtask.route.hasFallback;
      void limiter.acquire({ ...request, hasFallback, signal: subtask }).then((permit) => {
        subtask.waiters.delete(endWait);
        if (subtask.withdrawal) return permit.settle({});
        subtask.attemptCount++;
        resolve({
          ...permit,
          settle: (report) => {
            if (report.billed || report.failure?.action === 'review') subtask.requestCount++;
            subtask.hasResponse ||= Boolean(report.billed) && !report.failure;
            permit.settle(report);
          },
        });
      }, reject);
    });
  }

  close(): void {
    clearInterval(this.#timer);
  }
}

function createUnavailableFailure({ reason, message }: ErrorInfo): SubtaskFailure {
  return { reason: 'ModelUnavailable', message: `${reason}: ${message}` };
}
