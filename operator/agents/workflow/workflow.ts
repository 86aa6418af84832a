import { type CliTarget, formatPromotionHint } from '../../api/cli-hints.ts';
import { createReadyState, type ResourceState } from '../../api/conditions.ts';
import type { Dag, Workflow, WorkflowGraphSpec, WorkflowGraphStatus } from '../../api/v1alpha1/graph.ts';
import type { Resource } from '../../api/v1alpha1/kinds.ts';
import { computeFingerprint } from '../../common/json.ts';

export function listWorkflowModels({ model, agents }: Pick<Workflow, 'model' | 'agents'>): string[] {
  return [...new Set([model, ...agents.flatMap((agent) => agent.model ?? [])])];
}

/** Hashes the spec fields that an optimization's result depends on. The run's id starts with this hash. */
export function computeGraphHash({ model, agents, nodes, exit, executors, optimize }: WorkflowGraphSpec): string {
  return computeFingerprint(
    [model, agents, nodes, exit, executors, { ...optimize, budget: undefined, promotion: undefined }],
    10,
  );
}

/** The DAG that the optimization of this exact `spec` produced, or undefined if the declared DAG remains. */
export function getOptimizedDag(
  spec: WorkflowGraphSpec,
  { run, optimization }: WorkflowGraphStatus = {},
): Dag | undefined {
  if (!spec.optimize || !optimization || !run?.startsWith(computeGraphHash(spec))) return undefined;
  if (optimization.outcome === 'Passed') return optimization.candidate;
  return spec.optimize.generate ? optimization.original : undefined;
}

/** The id with which a user approves `dag`. */
export function computeDagId(dag: Dag): string {
  return computeFingerprint(dag, 10);
}

export function getPromotedDag(
  spec: WorkflowGraphSpec,
  status: WorkflowGraphStatus | undefined,
  approvedDagId: string | undefined,
): Dag | undefined {
  const dag = getOptimizedDag(spec, status);
  const promotion = spec.optimize?.promotion;
  return dag && (promotion === 'Automatic' || (promotion === 'Approval' && approvedDagId === computeDagId(dag)))
    ? dag
    : undefined;
}

/** The workflow that serves queries: the promoted DAG if there is one, or else the declared DAG. */
export function getServedWorkflow(
  spec: WorkflowGraphSpec,
  status: WorkflowGraphStatus | undefined,
  approvedDagId: string | undefined,
): Workflow {
  const { model, agents, executors, retries, timeout } = spec;
  const { nodes, exit } = getPromotedDag(spec, status, approvedDagId) ?? spec;
  // Latencies only order nodes under an `executors` limit. Without one, a change would restart the servers needlessly.
  const latenciesMs = executors ? status?.optimization?.latenciesMs : undefined;
  return { model, agents, executors, retries, timeout, nodes, exit, latenciesMs };
}

/** The state of a graph with no optimization in progress, in a cluster or in a local run. */
export function getSettledState(
  { metadata, spec }: Resource<'WorkflowGraph'>,
  status: WorkflowGraphStatus,
  approvedDagId: string | undefined,
  cliTarget: CliTarget = metadata,
): ResourceState {
  const { optimization } = status;
  if (!spec.optimize || !optimization) return createReadyState('Serving', 'The graph is served as written.');
  const dag = getOptimizedDag(spec, status);
  if (!dag) return createReadyState(optimization.outcome, optimization.message);
  if (getPromotedDag(spec, status, approvedDagId))
    return createReadyState(
      optimization.outcome === 'Passed' ? 'Optimized' : optimization.outcome,
      optimization.message,
    );
  return spec.optimize.promotion === 'Never'
    ? createReadyState('Pinned', `${optimization.message} The original keeps serving, as optimize.promotion says.`)
    : createReadyState(
        'AwaitingApproval',
        `${optimization.message} ${formatPromotionHint(metadata.name, computeDagId(dag), cliTarget)}`,
      );
}
