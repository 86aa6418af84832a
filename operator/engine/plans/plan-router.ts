import type { CompiledTemplate } from '../../agents/compiled-template.ts';
import type { SubtaskFailure } from '../../agents/subtask.ts';
import type { ResolveRequest, SubtaskResolver, SubtaskResult } from '../resolver.ts';
import { FailureMemo } from './failure-memo.ts';
import { isCachedUnderAny, type Plan, REFERENCE_PLAN_NAME } from './plan.ts';

export interface PlanSelection {
  reference: Plan;
  plan?: Plan;
  /** A row that one of these has cached failed under the reference earlier, and is not requested again. */
  fallbacks?: Plan[];
  /** Whether `plan` produces new outputs. If not, only those that it has cached are used. */
  isActive: boolean;
  /** The keys of the reference requests that this run's test sent, whose rows therefore do not count as reused. */
  requestedKeys?: Set<string>;
  /** Set if the test waits for a batch. Every row then gets this failure, and the next pass continues the test. */
  pendingFailure?: SubtaskFailure;
}

/** Gives each row its cached reference output, or else the plan's output, or else a new one from the reference. */
export class PlanRouter implements SubtaskResolver {
  selection: PlanSelection | undefined;
  planRowCount = 0;
  readonly failureMemo = new FailureMemo();
  readonly #resolver: SubtaskResolver;

  constructor(resolver: SubtaskResolver) {
    this.#resolver = resolver;
  }

  prepare(template: CompiledTemplate, subtaskCount?: number): Promise<void> {
    return this.#resolver.prepare(template, subtaskCount);
  }

  waitForCapacity(): Promise<unknown> | undefined {
    return this.#resolver.waitForCapacity();
  }

  /** Whether a row that has no reference output goes to `plan` first. */
  async #usesPlan(plan: Plan, request: ResolveRequest): Promise<boolean> {
    const { isActive, fallbacks = [] } = this.selection!;
    const hasFailed = plan.model !== undefined && this.failureMemo.findFailure(request, plan.model) !== undefined;
    return (isActive && !hasFailed && !(await isCachedUnderAny(fallbacks, request))) || plan.isCached(request);
  }

  async resolve(request: ResolveRequest): Promise<SubtaskResult> {
    const { reference, plan, requestedKeys, pendingFailure } = this.selection ?? {};
    if (pendingFailure) return { failure: pendingFailure };
    request.failureMemo = this.failureMemo;
    try {
      if (plan && !(await reference!.isCached(request)) && (await this.#usesPlan(plan, request))) {
        const result = await plan.resolve(request);
        if ('text' in result) {
          if (result.plan !== REFERENCE_PLAN_NAME) this.planRowCount++;
          return result;
        }
        if (result.failure.reason === 'BatchPending') return result;
      }
      const result = await this.#resolver.resolve(request);
      return { ...result, plan: REFERENCE_PLAN_NAME, reused: !requestedKeys?.delete(request.key) && result.reused };
    } finally {
      this.failureMemo.deleteRow(request);
    }
  }
}
