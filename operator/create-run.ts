import type { RunSpec } from './api/internal/run.ts';
import { DECLARED_STRATEGY, Run, type RunOptions, type RunStrategy } from './engine/run.ts';

/** The planner and the optimizer are imported on demand, so that other runs do not load them. */
async function selectStrategy({ graph, task }: RunSpec): Promise<RunStrategy> {
  if (graph) return new (await import('./optimizer/lawa/strategy.ts')).GraphOptimizationStrategy();
  if (task) return new (await import('./planner/strategy.ts')).PlannedStrategy();
  return DECLARED_STRATEGY;
}

async function loadStepOptimizer({ spec, store, controls }: RunOptions): Promise<RunOptions['createOptimizer']> {
  if (![spec.task, ...spec.steps].some((part) => part?.optimize)) return undefined;
  const { createStepOptimizer } = await import('./optimizer/step/optimizer.ts');
  return (context) => createStepOptimizer({ spec, store, context, isFlex: Boolean(controls.isFlex) });
}

export async function createRun(options: RunOptions): Promise<Run> {
  return new Run({ ...options, createOptimizer: await loadStepOptimizer(options) }, await selectStrategy(options.spec));
}
