import { sortTopologically } from '../agents/workflow/dag.ts';
import { getOptimizedDag, getPromotedDag, getSettledState } from '../agents/workflow/workflow.ts';
import { createReadyState, createStalledState, type ResourceState } from '../api/conditions.ts';
import { withErrorContext } from '../api/errors.ts';
import type { RunResult } from '../api/internal/run.ts';
import { APPROVED_PLAN_ANNOTATION, OPTIMIZED_DAG_ANNOTATION } from '../api/v1alpha1/fields.ts';
import type { Resource } from '../api/v1alpha1/kinds.ts';
import { buildControls, computeInputsHash, createOptimizationSnapshot, listGraphInputs } from '../engine/snapshot.ts';
import { keys } from '../store/keys.ts';
import { ignoreDamage, readRecord } from '../store/record.ts';
import { formatUsage } from './format.ts';
import type { LocalRunner } from './runner.ts';

/** Optimizes a graph, unless the state directory already has the result for the same inputs. */
export async function optimizeLocally(runner: LocalRunner, graph: Resource<'WorkflowGraph'>): Promise<ResourceState> {
  const { manifests, store, tables, dryRun, approve, stateDirectory, listener } = runner.options;
  const { metadata, spec } = graph;
  const sourceLocation = manifests.getSourceLocation(graph);
  await withErrorContext(
    sourceLocation,
    Promise.try(() => sortTopologically(spec, spec.agents)),
  );
  if (!spec.optimize) return createReadyState('Valid', 'It has nothing to optimize. Serve it with: apwa serve');

  const run = createOptimizationSnapshot(
    metadata.name,
    spec,
    await runner.catalog.resolveInputs(listGraphInputs(spec), sourceLocation),
  );
  const controls = buildControls({ budget: spec.optimize.budget, suspend: false }, run.models);
  let result = await ignoreDamage(readRecord<RunResult>(store, keys.run(run.job, run.id, 'result')));
  if (!result) {
    const { prepareOptimization } = await import('../optimizer/lawa/plan.ts');
    const { usage, lines } = await withErrorContext(sourceLocation, prepareOptimization(run, controls, tables));
    const estimateText = [...lines, `WorkflowGraph ${metadata.name}, estimated: ${formatUsage(usage)}`].join('\n');
    listener.onEstimateText?.(estimateText);
    if (dryRun) return createReadyState('DryRun', 'No call was made.');
    const outcome = await runner.execute(graph, run, controls);
    if ('stall' in outcome) return createStalledState(outcome.stall);
    result = outcome;
  }
  graph.status = {
    run: run.id,
    inputsHash: computeInputsHash(run),
    progress: result.progress,
    optimization: result.optimization,
  };
  const dag = getOptimizedDag(spec, graph.status);
  if (dag) metadata.annotations = { ...metadata.annotations, [OPTIMIZED_DAG_ANNOTATION]: JSON.stringify(dag) };
  if (approve) metadata.annotations = { ...metadata.annotations, [APPROVED_PLAN_ANNOTATION]: approve };
  const approved = metadata.annotations?.[APPROVED_PLAN_ANNOTATION];
  graph.status.serving = getPromotedDag(spec, graph.status, approved) ? 'Optimized' : 'Original';
  return getSettledState(graph, graph.status, approved, { state: stateDirectory });
}
