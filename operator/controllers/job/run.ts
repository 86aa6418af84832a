import { addFailureHint, formatJobCommand, formatPlanHint } from '../../api/cli-hints.ts';
import {
  createCompleteState,
  createFailedState,
  createReconcilingState,
  createStalledState,
  getLastState,
  type ResourceState,
} from '../../api/conditions.ts';
import type { ErrorInfo } from '../../api/errors.ts';
import type { RunResult, RunSpec, RunState } from '../../api/internal/run.ts';
import { getReasonTraits } from '../../api/reasons.ts';
import { getCapabilitySpecs } from '../../api/v1alpha1/capability.ts';
import type { AgentJobStatus } from '../../api/v1alpha1/job.ts';
import type { Resource } from '../../api/v1alpha1/kinds.ts';
import { listSecretRefs, type ModelSpec } from '../../api/v1alpha1/model.ts';
import type { Progress } from '../../api/v1alpha1/status.ts';
import { computeFingerprint } from '../../common/json.ts';
import { buildControls } from '../../engine/snapshot.ts';
import { listOwnedBy } from '../../kube/cluster.ts';
import { assignmentKeys } from '../../store/keys.ts';
import { readOutcome, readRunResult } from '../../store/run-records.ts';
import type { Store } from '../../store/store.ts';
import type { Context, ReconcileResult, ReconcileState } from '../context.ts';
import { runTableTask } from '../table.ts';
import type { Workload } from '../workloads/specs.ts';
import { runWorkloads, syncChildren } from '../workloads/sync.ts';
import { QUEUED } from './admission.ts';
import { publishTables } from './publish.ts';

/** Publishes and then exports a run's outputs. Resolves to undefined when both are complete. */
async function publishOutputs(
  context: Context,
  store: Store,
  job: Resource<'AgentJob'>,
  run: RunSpec,
  result: RunResult,
): Promise<ReconcileState | undefined> {
  const outputs = run.outputs.map((output) => ({ ...output, table: result.outputs[output.name]!.table! }));
  const versions = outputs.map(({ name, table }) => ({ name, digest: table.digest }));
  const publishState = await publishTables(context, job.metadata.namespace!, run, versions);
  if (publishState) {
    await syncChildren(context, job, []);
    return publishState;
  }

  for (const { name, table, export: target } of outputs) {
    if (!target) continue;
    const exportResult = await runTableTask(context, job, store, {
      id: computeFingerprint([job.metadata.uid, run.id, name]),
      task: { version: 1, export: target, table },
      runningState: createReconcilingState('Exporting', `A pod is exporting "${name}".`),
    });
    if (!('done' in exportResult)) return exportResult;
  }
  return undefined;
}

type AgentJob = Resource<'AgentJob'>;
type EndedStatus = NonNullable<AgentJobStatus['ended']>;

export const SUSPENDED = createReconcilingState('Suspended', 'No model request starts until spec.suspend is unset.');
export const CANCELING_BATCHES = createReconcilingState(
  'CancelingBatches',
  "The run's batches are being canceled, and their finished rows committed. A provider can take 10 minutes.",
);
export const WAITING_FOR_BATCHES = createReconcilingState(
  'WaitingForBatches',
  'The provider can take 24 hours for a batch. See status.progress.batches.',
);

export const getEndedState = (ended: EndedStatus): ResourceState =>
  ended.as === 'Complete' ? createCompleteState(ended) : createFailedState(ended);

function endRun(
  as: EndedStatus['as'],
  { reason, message }: ErrorInfo,
  status: Partial<AgentJobStatus>,
): ReconcileResult<'AgentJob'> {
  const ended = { as, reason, message: message.slice(0, 2000), time: new Date().toISOString() };
  return { state: getEndedState(ended), status: { ...status, ended } };
}

async function finishRun(
  context: Context,
  store: Store,
  job: AgentJob,
  run: RunSpec,
  result: RunResult,
): Promise<ReconcileResult<'AgentJob'>> {
  const status = { progress: result.progress };
  const publishState = result.publish ? await publishOutputs(context, store, job, run, result) : undefined;
  if (publishState) return { ...publishState, status };
  return result.succeeded
    ? endRun('Complete', result, status)
    : endRun('Failed', addFailureHint(result, run, job.metadata), status);
}

function getRunningState(job: AgentJob, state: RunState | undefined, egressHint: string): ResourceState | undefined {
  // After an operator restart, `state` is unknown until the next heartbeat.
  if (!state) {
    const lastState = job.status?.progress && getLastState(job);
    return [QUEUED, SUSPENDED, CANCELING_BATCHES].some(({ reason }) => reason === lastState?.reason)
      ? undefined
      : lastState;
  }
  const { metadata } = job;
  const { stall, progress, waitStartTime } = state;
  if (waitStartTime && !stall) return WAITING_FOR_BATCHES;
  if (!stall)
    return createReconcilingState('Running', `Follow it with: ${formatJobCommand('watch', metadata.name, metadata)}`);
  if (getReasonTraits(stall.reason).concernsTemplate)
    return createStalledState(addFailureHint(stall, { job: metadata.name }, metadata));
  const plan = stall.reason === 'AwaitingApproval' && progress.manager?.plan;
  return plan
    ? createStalledState({ ...stall, message: `${stall.message} ${formatPlanHint(metadata.name, plan, metadata)}` })
    : createStallState(stall, egressHint);
}

export function getCancelingState(state: RunState | undefined, egressHint: string): ResourceState {
  return state?.stall ? createStallState(state.stall, egressHint) : CANCELING_BATCHES;
}

export function createStallState({ reason, message }: ErrorInfo, egressHint: string): ResourceState {
  return createStalledState({
    reason,
    message: getReasonTraits(reason).concernsEgress ? `${message} ${egressHint}` : message,
  });
}

/** Resolves the egress rules and Secrets that a pod needs for `models`, and the hint to show if a connection fails. */
export async function resolveModelAccess(
  context: Context,
  namespace: string,
  models: Record<string, ModelSpec>,
): Promise<Required<Pick<Workload, 'egress' | 'secrets'>> & { egressHint: string }> {
  const specs = Object.values(models);
  const routes = await Promise.all(
    specs.map((model) =>
      context.egressResolver.resolveRoute(namespace, model.proxyURL ?? model.baseURL, model.network),
    ),
  );
  const { endpoint, network } = context.settings.tracing;
  const collectorRoutes = endpoint ? [await context.egressResolver.resolveRoute(namespace, endpoint, network)] : [];
  return {
    egress: [...routes, ...collectorRoutes].flatMap(({ rules }) => rules),
    secrets: specs.flatMap(listSecretRefs),
    egressHint: [...new Set(routes.map((route) => route.hint))].join(' '),
  };
}

/** Builds the manager and worker workloads of a run. */
export async function buildRunWorkloads(
  context: Context,
  namespace: string,
  run: RunSpec,
  workerCount: number,
): Promise<{ workloads: Workload[]; egressHint: string }> {
  const keyPrefix = assignmentKeys.run(run.job, run.id);
  const { egressHint, ...access } = await resolveModelAccess(
    context,
    namespace,
    context.runRegistry.getModels(namespace, run),
  );
  const sandboxes = run.capabilities && getCapabilitySpecs(run.capabilities);
  const workers: Workload[] =
    Object.keys(run.models).length > 0 || sandboxes
      ? [
          {
            role: 'worker',
            name: 'worker',
            keyPrefix,
            podCount: Math.min(workerCount, context.settings.caps.workers),
            sandboxes,
            ...access,
          },
        ]
      : [];
  return { workloads: [{ role: 'manager', name: 'manager', keyPrefix }, ...workers], egressHint };
}

/**
 * Whether a restarted manager is still reading what earlier ones committed. Its counts start at 0, so writing them would
 * show lost progress and count the same subtasks in the metrics again.
 */
function isReplaying(stored: Progress | undefined, reported: Progress): boolean {
  const countTokens = ({ usage, unconfirmed }: Progress): number =>
    usage.inputTokens + usage.outputTokens + unconfirmed.tokens;
  // A planner's counts restart with each trial, and a job without model requests has no tokens to compare.
  if (!stored || reported.manager || !countTokens(stored)) return false;
  return reported.succeeded < stored.succeeded && countTokens(reported) <= countTokens(stored);
}

/** Reconciles a run that has not ended. `isCanceling` is set if it is suspended, and needs its pods to cancel batches. */
export async function advanceRun(
  context: Context,
  store: Store,
  job: AgentJob,
  run: RunSpec,
  state: RunState | undefined,
  isCanceling: boolean,
): Promise<ReconcileResult<'AgentJob'>> {
  const { namespace, uid } = job.metadata as { namespace: string; uid: string };
  const keyPrefix = assignmentKeys.run(run.job, run.id);
  const outcome = await readOutcome(store, keyPrefix);
  if (outcome?.problem) return endRun(outcome.problem.invalid ? 'Invalid' : 'Failed', outcome.problem, {});
  const result = outcome && (await readRunResult(store, run));
  if (result) return finishRun(context, store, job, run, result);
  const isSuspended = job.spec.suspend && !isCanceling;
  if (isSuspended && listOwnedBy(context.cluster.jobs, namespace, uid).length === 0) return { state: SUSPENDED };

  // Throws if a cost budget was added to a run whose Models have no pricing. The manager is paused until that is fixed.
  buildControls(job.spec, context.runRegistry.getModels(namespace, run));
  const { workloads, egressHint } = await buildRunWorkloads(context, namespace, run, job.spec.workers);
  const activeState = isCanceling ? getCancelingState(state, egressHint) : getRunningState(job, state, egressHint);
  const running = await runWorkloads(context, job, workloads, isSuspended ? SUSPENDED : activeState);
  return state && !isReplaying(job.status!.progress, state.progress)
    ? { ...running, status: { progress: state.progress } }
    : running;
}
