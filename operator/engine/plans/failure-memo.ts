import { getScope, type SubtaskFailure, type SubtaskOutcome } from '../../agents/subtask.ts';
import { getReasonTraits } from '../../api/reasons.ts';
import { isFailureOfEveryRow } from '../packing/pack-request.ts';
import type { CacheMissExecutor, ResolveRequest } from '../resolver.ts';

/**
 * The failures of an optimized step's unfinished rows. Failures are never cached, and the test, the plan and the
 * reference's fallback chain can each send a row alone to the same Model, which would bill its refusal each time.
 */
export class FailureMemo {
  /** By request key, and then by Model and the cells that assertions read. */
  readonly #failures = new Map<string, Map<string, SubtaskFailure>>();

  /** Executes the request of a single row, unless it has already failed. */
  async execute(request: ResolveRequest, executor: CacheMissExecutor): Promise<SubtaskOutcome> {
    const failure = this.findFailure(request, request.template.model!);
    if (failure) return { failure: { ...failure } };
    const outcome = await executor.execute(request);
    if ('failure' in outcome && !isFailureOfEveryRow(outcome)) {
      const { isOutage, isTransient } = getReasonTraits(outcome.failure.reason);
      if (!isOutage && !isTransient)
        this.#failures
          .getOrInsert(request.key, new Map())
          .set(computeAttemptId(request, request.template.model!), { ...outcome.failure });
    }
    return outcome;
  }

  findFailure(request: ResolveRequest, model: string): SubtaskFailure | undefined {
    return this.#failures.get(request.key)?.get(computeAttemptId(request, model));
  }

  deleteRow({ key }: ResolveRequest): void {
    this.#failures.delete(key);
  }
}

function computeAttemptId({ subtask }: ResolveRequest, model: string): string {
  return JSON.stringify([model, getScope(subtask)]);
}
