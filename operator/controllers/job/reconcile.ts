import { createFailedState, createReconcilingState, type ResourceState } from '../../api/conditions.ts';
import { type ErrorInfo, getPublicErrorInfo, ValidationError } from '../../api/errors.ts';
import type { RunSpec } from '../../api/internal/run.ts';
import { RETRY_ANNOTATION } from '../../api/v1alpha1/fields.ts';
import type { Resource } from '../../api/v1alpha1/kinds.ts';
import { getDriftCondition } from '../../api/v1alpha1/step-optimization.ts';
import { computeFingerprint } from '../../common/json.ts';
import {
  buildControls,
  computeInputsHash,
  computeWorkHash,
  createRunSnapshot,
  getRunTier,
  type Inputs,
  listOutputs,
} from '../../engine/snapshot.ts';
import { hasStoredUnsettledBatches } from '../../engine/batch/stored-state.ts';
import { assignmentKeys } from '../../store/keys.ts';
import { writeRecord } from '../../store/record.ts';
import type { Store } from '../../store/store.ts';
import type { Context, Reconciler, ReconcileResult } from '../context.ts';
import { createTableLookup, getInputNames, type OrBlocked, resolveJobInputs } from '../inputs.ts';
import { STARTING, syncChildren } from '../workloads/sync.ts';
import { cancelBatches, syncBatchFinalizer } from './batches.ts';
import { reconcileReleasedRun, releaseIdlePods } from './pod-release.ts';
import { findOutputConflict } from './publish.ts';
import { getNextTick, isReloadAcknowledged, listExternalSources, needsNewRun } from './run-policy.ts';
import { advanceRun, getEndedState, SUSPENDED } from './run.ts';

type AgentJob = Resource<'AgentJob'>;

const RELOADING = createReconcilingState('Reloading', 'The sources are being reloaded for a scheduled run.');
const OUTDATED: ErrorInfo = {
  reason: 'InputsChanged',
  message: 'A table, template or model has changed since this run began. Change runId to run again.',
};

/**
 * Writes a run's snapshot. Its pods start on the next reconcile, so that status names the run before any pod works on
 * it.
 */
async function startRun(
  context: Context,
  store: Store,
  job: AgentJob,
  inputs: OrBlocked<Inputs>,
): Promise<ReconcileResult<'AgentJob'>> {
  const { metadata, spec, status = {} } = job;
  const lookup = createTableLookup(context, metadata.namespace!);
  await syncChildren(context, job, []);
  if (spec.suspend) return { state: SUSPENDED };
  if (inputs.blocked) return { state: inputs.blocked };
  if (status.reloading && !isReloadAcknowledged(lookup, status.reloading)) return { state: RELOADING };
  const conflict = spec.sample
    ? undefined
    : findOutputConflict(lookup, metadata.name, listOutputs(metadata.name, spec));
  if (conflict) return { state: conflict };
  buildControls(spec, inputs.value.models);

  const runNumber = (status.runNumber ?? 0) + 1;
  const run = `${runNumber}-${computeFingerprint([metadata.uid, computeWorkHash(spec), inputs.value], 8)}`;
  await writeRecord(
    store,
    assignmentKeys.spec(assignmentKeys.run(metadata.name, run)),
    createRunSnapshot(metadata.name, run, spec, inputs.value),
  );
  return {
    state: STARTING,
    status: {
      run,
      runNumber,
      workHash: computeWorkHash(spec),
      inputsHash: computeInputsHash(inputs.value),
      startTime: new Date().toISOString(),
      progress: undefined,
      ended: undefined,
      reloading: undefined,
      yielded: undefined,
      canceling: undefined,
    },
  };
}

/** Releases a finished run's pods and slot, and starts the reload when `nextTick` is due. */
async function reconcileFinishedRun(
  context: Context,
  job: AgentJob,
  state: ResourceState,
  nextTick: Date | undefined,
): Promise<ReconcileResult<'AgentJob'>> {
  context.admission.release(job);
  await syncChildren(context, job, []);
  if (!nextTick || job.spec.suspend) return { state };
  if (nextTick.getTime() > Date.now()) return { state, requeueMs: nextTick.getTime() - Date.now() };
  const tables = listExternalSources(
    createTableLookup(context, job.metadata.namespace!),
    (await getInputNames(job)).tables,
  );
  return { state: RELOADING, status: { reloading: { since: new Date().toISOString(), tables } } };
}

/** Reads the run's snapshot. If the store has lost it, the run cannot proceed, so its pods are deleted. */
async function readCurrentRun(context: Context, store: Store, job: AgentJob, keyPrefix: string): Promise<RunSpec> {
  try {
    return await context.runRegistry.readSpec(store, job.metadata.namespace!, job.metadata.uid!, keyPrefix);
  } catch (error) {
    if (error instanceof ValidationError) await syncChildren(context, job, []);
    throw error;
  }
}

/** While an input is being replaced (`inputs` is undefined), the previous Outdated condition is kept. */
function isOutdated({ status }: AgentJob, inputs: Inputs | undefined): boolean {
  if (inputs) return computeInputsHash(inputs) !== status!.inputsHash;
  return status!.conditions!.some(({ type }) => type === 'Outdated');
}

export const reconcileJob: Reconciler<'AgentJob'> = async (context, job) => {
  const { metadata, spec, status = {} } = job;
  const store = await context.tenants.getStore(metadata.namespace!, metadata.uid!);
  let inputs: OrBlocked<Inputs>;
  try {
    inputs = await resolveJobInputs(context, store, job);
  } catch (error) {
    if (!(error instanceof ValidationError)) throw error;
    inputs = { blocked: createFailedState(getPublicErrorInfo(error)) };
  }
  const nextTick = getNextTick(spec, new Date(status.startTime ?? Date.now()));

  const keyPrefix = assignmentKeys.run(metadata.name, status.run ?? '');
  const isInProgress = status.workHash === computeWorkHash(spec) && !status.ended;
  const run = isInProgress ? await readCurrentRun(context, store, job, keyPrefix) : undefined;
  const heartbeat = context.runRegistry.heartbeats.get(metadata.uid!);
  const state = heartbeat?.keyPrefix === keyPrefix ? heartbeat.state : undefined;
  const hasStarted = Boolean(status.progress ?? state);
  // A run without pods sends no heartbeat to a restarted operator.
  const stallReason = state?.stall?.reason ?? status.yielded?.reason;
  const stall = run && stallReason ? { reason: stallReason, models: run.models } : undefined;
  const isRetryRequested = status.ended && metadata.annotations?.[RETRY_ANNOTATION] === status.run;
  const hasTierChanged = run && run.serviceTier !== getRunTier(spec);
  if (
    isRetryRequested ||
    hasTierChanged ||
    status.canceling ||
    needsNewRun({ spec, status, inputs: inputs.value, hasStarted, stall })
  )
    return (await cancelBatches(context, store, job)) ?? startRun(context, store, job, inputs);
  const finalizerResult = await syncBatchFinalizer(context, job, run?.serviceTier === 'Batch');
  if (finalizerResult) return finalizerResult;

  let result: ReconcileResult<'AgentJob'>;
  if (!run) result = await reconcileFinishedRun(context, job, getEndedState(status.ended!), nextTick);
  else if (status.yielded) result = await reconcileReleasedRun(context, job, run);
  else {
    const isCanceling = spec.suspend && (await hasStoredUnsettledBatches(store, run));
    result = await advanceRun(context, store, job, run, state, isCanceling);
    if (!isCanceling) result = releaseIdlePods(context, job, run, result);
  }
  const extraConditions = {
    ...result.state.extraConditions,
    ...getDriftCondition(result.status?.progress ?? status.progress),
    ...(isOutdated(job, inputs.value) && { Outdated: OUTDATED }),
  };
  return { ...result, state: { ...result.state, extraConditions } };
};
