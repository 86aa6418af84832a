import { createReconcilingState, createStalledState, getLastState } from '../../api/conditions.ts';
import { ValidationError } from '../../api/errors.ts';
import type { RunSpec } from '../../api/internal/run.ts';
import type { Resource } from '../../api/v1alpha1/kinds.ts';
import { hasStoredUnsettledBatches } from '../../engine/batch/stored-state.ts';
import { ignoreStatusCode, type KubeObject } from '../../kube/client.ts';
import { emitEvent, isLive, LABELS, listOwnedBy } from '../../kube/cluster.ts';
import { assignmentKeys } from '../../store/keys.ts';
import type { Store } from '../../store/store.ts';
import type { Context, ReconcileResult } from '../context.ts';
import { runWorkloads, STARTING, syncChildren } from '../workloads/sync.ts';
import { buildRunWorkloads, CANCELING_BATCHES, getCancelingState } from './run.ts';

type AgentJob = Resource<'AgentJob'>;
type JobResult = ReconcileResult<'AgentJob'>;

/** Keeps a deleted job, and with it its pods, until its batches are canceled. */
const BATCH_FINALIZER = 'apwa.dev/cancel-batches';
// OpenAI takes up to 10 minutes to cancel a batch.
const CANCEL_TIMEOUT_MS = 1_800_000;
const RECHECK_MS = 3000;

const ABANDONED = createStalledState({
  reason: 'BatchesAbandoned',
  message:
    "The run's batches could not be canceled, and the provider may still bill them. Cancel them and delete their files at the provider.",
});
const STOPPING = createReconcilingState('CancelingBatches', "The previous run's pods are stopping.");

export function hasBatchFinalizer({ metadata }: KubeObject): boolean {
  return Boolean(metadata.finalizers?.includes(BATCH_FINALIZER));
}

/** Adds or removes the finalizer. After a change it returns a result, because a status write would now conflict. */
export async function syncBatchFinalizer(
  { cluster }: Context,
  job: AgentJob,
  isRequired: boolean,
): Promise<JobResult | undefined> {
  if (hasBatchFinalizer(job) === isRequired) return undefined;
  const { finalizers: current = [], resourceVersion } = job.metadata;
  const finalizers = isRequired ? [...current, BATCH_FINALIZER] : current.filter((name) => name !== BATCH_FINALIZER);
  await ignoreStatusCode(404, cluster.kube.mergePatch('AgentJob', job, { metadata: { finalizers, resourceVersion } }));
  return { state: getLastState(job) ?? STARTING };
}

/** The job's current run, if it is at the Batch tier and has not ended. */
async function findBatchRun(context: Context, store: Store, job: AgentJob): Promise<RunSpec | undefined> {
  const { metadata, status } = job;
  if (!status?.run || status.ended || status.canceling?.isAbandoned) return undefined;
  const keyPrefix = assignmentKeys.run(metadata.name, status.run);
  const run = await context.runRegistry
    .readSpec(store, metadata.namespace!, metadata.uid!, keyPrefix)
    .catch((error: unknown) => {
      if (!(error instanceof ValidationError)) throw error;
    });
  return run?.serviceTier === 'Batch' ? run : undefined;
}

/**
 * Keeps the current run's pods, suspended, until they have canceled its batches and committed the finished rows.
 * Resolves to undefined when the run may be replaced or the job deleted.
 */
export async function cancelBatches(context: Context, store: Store, job: AgentJob): Promise<JobResult | undefined> {
  const run = await findBatchRun(context, store, job);
  if (!run) return undefined;
  const { namespace, uid } = job.metadata as { namespace: string; uid: string };
  const { canceling } = job.status!;
  // Before the store is read, because a manager can record a batch until it exits.
  const hasManager = listOwnedBy(context.cluster.pods, namespace, uid).some(
    (pod) => pod.metadata.labels?.[LABELS.role] === 'manager' && isLive(pod),
  );
  const isUnsettled = await hasStoredUnsettledBatches(store, run);
  if (!isUnsettled && !hasManager) return undefined;
  // `canceling` suspends the run, so it is stored before any pod starts.
  if (!canceling)
    return { state: CANCELING_BATCHES, status: { canceling: { since: new Date().toISOString() }, yielded: undefined } };
  if (Date.now() - Date.parse(canceling.since) > CANCEL_TIMEOUT_MS)
    return { state: ABANDONED, status: { canceling: { ...canceling, isAbandoned: true } } };
  if (!isUnsettled) {
    await syncChildren(context, job, []);
    return { state: STOPPING, requeueMs: RECHECK_MS };
  }
  try {
    const { workloads, egressHint } = await buildRunWorkloads(context, namespace, run, 1);
    const reported = context.runRegistry.heartbeats.get(uid)?.state;
    const running = await runWorkloads(context, job, workloads, getCancelingState(reported, egressHint));
    return { requeueMs: RECHECK_MS, ...running, status: reported && { progress: reported.progress } };
  } catch (error) {
    if (!(error instanceof ValidationError)) throw error;
    return { state: createStalledState(error), requeueMs: RECHECK_MS };
  }
}

/** Reconciles a deleted job that has the finalizer. */
export async function finalizeJob(context: Context, job: AgentJob): Promise<JobResult> {
  const { namespace, uid } = job.metadata as { namespace: string; uid: string };
  const { kube } = context.cluster;
  // No pod can start in a namespace that is being deleted.
  const isNamespaceLive = !(await kube.get<KubeObject>('Namespace', undefined, namespace))?.metadata.deletionTimestamp;
  // The finalizer must not outlast an error that recurs in every reconcile.
  const isOverdue = Date.now() - Date.parse(job.metadata.deletionTimestamp!) > 2 * CANCEL_TIMEOUT_MS;
  const result =
    isNamespaceLive && !isOverdue
      ? await cancelBatches(context, await context.tenants.getStore(namespace, uid), job)
      : undefined;
  // The Secret was probably deleted together with the job, so waiting would not help.
  if (result?.state.reason === 'KeyMissing') emitEvent(kube, job, ABANDONED);
  else if (result) return result;
  return (await syncBatchFinalizer(context, job, false))!;
}
