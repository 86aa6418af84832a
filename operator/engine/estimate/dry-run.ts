import type { RunSpec } from '../../api/internal/run.ts';
import type { Projection, Usage } from '../../api/v1alpha1/status.ts';
import type { Store } from '../../store/store.ts';
import { Pipeline, type StepFailure } from '../pipeline/pipeline.ts';
import type { TemplateStep } from '../pipeline/template-step.ts';
import { createReplayOptimizer } from '../plans/plan-record.ts';
import { withReplay } from '../replay.ts';
import { EstimatingResolver, type ResolverOptions } from './estimating-resolver.ts';
import { EstimatingTables } from './estimating-tables.ts';
import { sumSavings } from './savings.ts';
import { traceDependencies } from './step-dependencies.ts';
import { type EstimateSettings, estimateStep, type StepEstimate } from './step-estimate.ts';
import { readStepPlans } from './step-plans.ts';
import { sumUsage } from './usage-model.ts';

export interface Estimate extends Pick<StepEstimate, 'estimatedUsage' | 'worstCaseUsage' | 'savings'> {
  steps: StepEstimate[];
  /** Excludes failures of steps that read placeholders. */
  failures: StepFailure[];
}

export type DryRunOptions = ResolverOptions & EstimateSettings;

/** The form of `estimate` in status. `spentUsage` is that of a sample, which the full run reuses. */
export function buildProjection({ estimatedUsage, savings }: Estimate, spentUsage?: Usage): Projection {
  const usage = spentUsage ? sumUsage([spentUsage, estimatedUsage]) : estimatedUsage;
  return savings.length ? { ...usage, savings } : usage;
}

/** Estimates the requests that a run has yet to make, by running its steps on cached responses and placeholders. */
export function estimateRun(
  spec: RunSpec,
  store: Store,
  scratchDirectory: string,
  options: DryRunOptions = {},
): Promise<Estimate> {
  return withReplay(spec, store, scratchDirectory, async (replay) => {
    const resolver = new EstimatingResolver(spec, replay.cache, options);
    const tables = new EstimatingTables(replay.store, replay.directory);
    try {
      const optimizer = createReplayOptimizer(spec, store, replay.cache);
      const pipeline = await Pipeline.prepare(spec, { tables, resolver, optimizer });
      const dependencies = await traceDependencies(spec.steps, pipeline);
      const readsPlaceholders = (step: string): boolean => {
        const { subtaskCount, prompts } = dependencies.get(step)!;
        return resolver.findUnpredictableStep([...subtaskCount, ...prompts]) !== undefined;
      };
      tables.readsPlaceholders = (sql) => spec.steps.some((step) => step.sql === sql && readsPlaceholders(step.name));
      for (const { name, template } of spec.steps)
        if (template) resolver.addStep((pipeline.getNode(name) as TemplateStep).setup, dependencies.get(name)!);
      await pipeline.runSteps();

      const findUnpredictableStep = (names: string[]): string | undefined => resolver.findUnpredictableStep(names);
      const context = { ...options, spec, statisticsByStep: resolver.statisticsByStep, findUnpredictableStep };
      const steps: StepEstimate[] = [];
      for (const statistics of resolver.statisticsByStep.values()) {
        const { setup } = statistics;
        const plans = setup.step.optimize && (await readStepPlans(store, spec.job, setup, replay.cache));
        steps.push(estimateStep(statistics, context, plans));
      }
      return {
        steps,
        estimatedUsage: sumUsage(steps.map(({ estimatedUsage }) => estimatedUsage)),
        savings: sumSavings(steps.flatMap(({ savings }) => savings)),
        worstCaseUsage: steps.every(({ worstCaseUsage }) => worstCaseUsage)
          ? sumUsage(steps.map(({ worstCaseUsage }) => worstCaseUsage!))
          : undefined,
        failures: pipeline.listFailures().filter(({ step }) => !readsPlaceholders(step)),
      };
    } finally {
      await tables.close();
    }
  });
}
