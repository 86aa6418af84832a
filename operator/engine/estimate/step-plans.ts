import type { Store } from '../../store/store.ts';
import type { ResponseCache } from '../cache/response-cache.ts';
import type { StepSetup } from '../pipeline/step-subtasks.ts';
import { readPlanRecord } from '../plans/plan-record.ts';
import { createPlans, type ModelPlan } from '../plans/plan.ts';

/** The plans that a step with `optimize` may run. */
export interface StepPlans {
  /** The plan that has passed its test and has not drifted. */
  active?: ModelPlan;
  /** Empty if the step has an active plan. */
  candidates: ModelPlan[];
}

export async function readStepPlans(
  store: Store,
  job: string,
  setup: StepSetup,
  cache: ResponseCache,
): Promise<StepPlans> {
  const { candidates } = createPlans(setup, cache);
  const { report, classifier } = (await readPlanRecord(store, job, setup)).decision ?? {};
  // Which rows a classifier passes on is unknown without their vectors, so they are estimated at the reference's price.
  if (classifier) return { candidates: [] };
  const active = report?.outcome === 'Drifted' ? undefined : candidates.find(({ name }) => name === report?.plan);
  return active ? { active, candidates: [] } : { candidates };
}
