import { createStalledState, getLastState, type ResourceState } from '../../api/conditions.ts';
import type { RunSpec } from '../../api/internal/run.ts';
import { getReasonTraits } from '../../api/reasons.ts';
import type { Resource } from '../../api/v1alpha1/kinds.ts';
import { computeFingerprint } from '../../common/json.ts';
import { computeControlsHash } from '../../engine/snapshot.ts';
import type { KubeObject } from '../../kube/client.ts';
import { LABELS, listOwnedBy, type Pod } from '../../kube/cluster.ts';
import type { Context, ReconcileResult } from '../context.ts';
import { isSandbox } from '../sandboxes/controller.ts';
import { findPodFailure } from '../workloads/pod-failure.ts';
import { STARTING, syncChildren } from '../workloads/sync.ts';
import { QUEUED } from './admission.ts';
import { SUSPENDED, WAITING_FOR_BATCHES } from './run.ts';

type AgentJob = Resource<'AgentJob'>;
type JobResult = ReconcileResult<'AgentJob'>;

// A shorter error is left to the manager's probes, which detect a recovery sooner than new pods can.
const RELEASE_DELAY_MS = 30_000;
// The retry delay is a fraction of the stall's duration, so that an early fix is detected soon.
const RETRY_DELAY_RATIO = 0.5;
const MAX_RETRY_DELAY_MS = 300_000;
// A short batch is collected by the pods that created it.
const BATCH_RELEASE_DELAY_MS = 15_000;
// Longer than a retry delay plus the time that restarted pods need to stall again.
const STALL_RECORD_TTL_MS = 3_600_000;

const PODS_KEPT_NOTICE =
  'The pods are kept while a request is in flight, a response is not stored, or an unfinished subtask with tools or a WorkflowGraph holds paid turns.';

/** By job UID, run and token count, so that progress starts a new stall. An operator restart only resets the backoff. */
const stallRecords = new Map<string, { startTime: number; expiresAt: number }>();

function getControlsHash({ runRegistry }: Context, job: AgentJob, run: RunSpec): string {
  return computeControlsHash(runRegistry.getControls(job.metadata.namespace!, job, run));
}

/** Hashes the settings whose edit can end a stall that only a user can end. */
function computeUserTerms(context: Context, job: AgentJob, run: RunSpec, reason: string): string {
  // Its remedy starts a new run. A restart for a new budget or budget period would only repeat the billed failures.
  if (getReasonTraits(reason).concernsTemplate) return computeFingerprint([job.spec.suspend]);
  return getControlsHash(context, job, run);
}

/** Any edit of the job or of its Models may clear an error, such as one of `network`, `budget` or `workers`. */
function computeGenerationsHash({ cluster }: Context, { metadata }: AgentJob, run: RunSpec): string {
  const models = Object.keys(run.models).map((name) => cluster.resources.Model.get(metadata.namespace!, name));
  return computeFingerprint([metadata.generation, models.map((model) => model?.metadata.generation)]);
}

const getRole = ({ metadata }: KubeObject): string | undefined => metadata.labels?.[LABELS.role];
const getWorkload = ({ metadata }: KubeObject): string | undefined => metadata.labels?.[LABELS.workload];
const isRunning = ({ status }: Pod): boolean => Boolean(status?.containerStatuses?.some(({ state }) => state?.running));

/** Whether a pod that the run needs cannot run. One failing worker or sandbox among several does not block it. */
function isBlockedByPods({ cluster, sandboxes }: Context, { metadata }: AgentJob, pods: Pod[]): boolean {
  const jobs = listOwnedBy(cluster.jobs, metadata.namespace!, metadata.uid!).filter((job) => !isSandbox(job));
  const [sandboxPods, otherPods] = [pods.filter(isSandbox), pods.filter((pod) => !isSandbox(pod))];
  if (sandboxes.getPodFailure(metadata.uid!) && !sandboxPods.some(isRunning)) return true;
  return jobs.some((job) => {
    const workloadPods = otherPods.filter((pod) => getWorkload(pod) === getWorkload(job));
    return !workloadPods.some(isRunning) && findPodFailure([job], workloadPods);
  });
}

function appendNotice(state: ResourceState, notice: string): ResourceState {
  return state.message.endsWith(notice) ? state : { ...state, message: `${state.message} ${notice}` };
}

/**
 * Adds `status.yielded` to `result` if the run cannot progress and stopping it loses no paid work. The next reconcile
 * deletes the pods, so status always explains their absence.
 */
export function releaseIdlePods(context: Context, job: AgentJob, run: RunSpec, result: JobResult): JobResult {
  const { cluster, runRegistry } = context;
  const { namespace, uid } = job.metadata as { namespace: string; uid: string };
  const { state } = result;
  const jobs = listOwnedBy(cluster.jobs, namespace, uid);
  const isWaiting = state.reason === WAITING_FOR_BATCHES.reason;
  const isIdle = isWaiting || state.phase === 'Stalled' || state.reason === SUSPENDED.reason;
  if (result.status?.ended || jobs.length === 0 || !isIdle) return result;
  // `suspend` does not stop an export.
  const isSuspended = job.spec.suspend && jobs.some((child) => getRole(child) === 'manager');

  const now = Date.now();
  const stalledCondition = job.status!.conditions!.find(({ type }) => type === 'Stalled');
  const transitionTime = stalledCondition ? Date.parse(stalledCondition.lastTransitionTime) : now;
  const heartbeat = runRegistry.heartbeats.get(uid);
  const pods = listOwnedBy(cluster.pods, namespace, uid);
  // A heartbeat can arrive before the kubelet reports that its pod is running.
  const manager = pods.find(
    (pod) => pod.metadata.uid === heartbeat?.podUid && (isRunning(pod) || pod.status?.phase === 'Pending'),
  );
  // Workers and sandboxes run only on behalf of a manager, whose heartbeat covers them.
  if (pods.some((pod) => pod !== manager && ['manager', 'table'].includes(getRole(pod)!) && isRunning(pod)))
    return result;
  if (manager && heartbeat!.quiescentControlsHash !== getControlsHash(context, job, run)) {
    const isOverdue = isSuspended || now - transitionTime > RELEASE_DELAY_MS;
    return isOverdue ? { ...result, state: appendNotice(state, PODS_KEPT_NOTICE) } : result;
  }

  const releaseUntilEdit = (releasedState: ResourceState): JobResult => ({
    state: releasedState,
    status: {
      ...result.status,
      yielded: { reason: releasedState.reason, terms: computeUserTerms(context, job, run, releasedState.reason) },
    },
  });
  const releaseUntilRetry = (delayMs: number): JobResult => {
    const retryTime = new Date(now + Math.min(delayMs, MAX_RETRY_DELAY_MS)).toISOString();
    const yielded = { reason: state.reason, terms: computeGenerationsHash(context, job, run), retryTime };
    // `state.message` may name a pod or Job that is about to be deleted, so the notice comes first.
    const message = `The job released its pods, and restarts them at ${retryTime}. ${state.message}`;
    return { state: { ...state, message }, status: { ...result.status, yielded } };
  };
  if (isSuspended) return releaseUntilEdit(SUSPENDED);
  if (isWaiting) {
    // The heartbeat of a manager that was released does not describe the batches as they are now.
    const isCurrent = manager && !manager.metadata.deletionTimestamp;
    const waitMs = isCurrent ? now - Date.parse(heartbeat!.state?.waitStartTime ?? '') : 0;
    return waitMs > BATCH_RELEASE_DELAY_MS ? releaseUntilRetry(waitMs) : result;
  }
  const stall = manager && !manager.metadata.deletionTimestamp ? heartbeat!.state?.stall : undefined;
  // No retry can end such a stall, and one of SubtasksFailing would repeat billed requests.
  if (stall && getReasonTraits(stall.reason).needsUser)
    return releaseUntilEdit(stall.reason === state.reason ? state : createStalledState(stall));
  if (!stall && !isBlockedByPods(context, job, pods)) return result;

  for (const [key, { expiresAt }] of stallRecords) if (expiresAt < now) stallRecords.delete(key);
  const usage = heartbeat?.state?.progress.usage;
  const stallKey = `${uid} ${run.id} ${usage?.inputTokens} ${usage?.outputTokens}`;
  const startTime = Math.min(transitionTime, stallRecords.get(stallKey)?.startTime ?? now);
  // A restarted manager that stalls again is released at once. Pending pods get the delay each time, for an autoscaler.
  if (now - (stall ? startTime : transitionTime) <= RELEASE_DELAY_MS) return result;
  stallRecords.set(stallKey, { startTime, expiresAt: now + STALL_RECORD_TTL_MS });
  return releaseUntilRetry((now - startTime) * RETRY_DELAY_RATIO);
}

/** Reconciles a run that has `status.yielded`: deletes its pods, and restarts it when it may be able to continue. */
export async function reconcileReleasedRun(context: Context, job: AgentJob, run: RunSpec): Promise<JobResult> {
  const { admission, runRegistry } = context;
  const { reason, terms, retryTime } = job.status!.yielded!;
  const state = getLastState(job)!;
  const currentTerms = retryTime
    ? computeGenerationsHash(context, job, run)
    : computeUserTerms(context, job, run, reason);
  const hasChanged = terms !== currentTerms || reason !== state.reason;
  // After an edit, pods that still exist may be sending requests again, so they are kept.
  if (!hasChanged) await syncChildren(context, job, []);
  const waitMs = retryTime ? Date.parse(retryTime) - Date.now() : undefined;
  if (!hasChanged && (waitMs === undefined || waitMs > 0)) {
    admission.release(job);
    return { state, requeueMs: waitMs };
  }
  const nextState = job.spec.suspend ? SUSPENDED : admission.tryAdmit(job) ? STARTING : QUEUED;
  // Keep the Stalled condition while queued, so that alerts on the error keep firing.
  if (nextState === QUEUED && !hasChanged) return { state: { ...state, extraConditions: { Queued: QUEUED } } };
  // Delete the previous manager's heartbeat, so that the next reconcile does not read it as current.
  runRegistry.heartbeats.delete(job.metadata.uid!);
  return { state: nextState, status: { yielded: undefined } };
}
