import {
  buildConditions,
  createReconcilingState,
  createStalledState,
  getCurrentState,
  getLastState,
} from '../api/conditions.ts';
import { getPublicErrorInfo, ValidationError } from '../api/errors.ts';
import { API_VERSION } from '../api/v1alpha1/fields.ts';
import type { AgentJobStatus } from '../api/v1alpha1/job.ts';
import { type Kind, KINDS, type Resource } from '../api/v1alpha1/kinds.ts';
import { computeFingerprint } from '../common/json.ts';
import { log } from '../common/log.ts';
import { ignoreStatusCode, KubeError, type KubeObject } from '../kube/client.ts';
import { ANNOTATIONS, emitEvent } from '../kube/cluster.ts';
import type { Informer } from '../kube/informer.ts';
import { WorkQueue } from '../kube/work-queue.ts';
import { queueDepth, reconcileSeconds } from '../state/metrics.ts';
import { OptInRequiredError } from './access/opt-in.ts';
import { withServingAccess } from './access/serving.ts';
import { reconcileCapability } from './capability.ts';
import type { Context, Reconciler, ReconcileResult } from './context.ts';
import { reconcileGraph } from './graph.ts';
import { createTableLookup, listWithAncestors } from './inputs.ts';
import { JobAdmission } from './job/admission.ts';
import { finalizeJob, hasBatchFinalizer } from './job/batches.ts';
import { reconcileJob } from './job/reconcile.ts';
import { reconcileModel, reconcileTemplate } from './model-and-template.ts';
import { isSandbox } from './sandboxes/controller.ts';
import { reconcileTable } from './table.ts';
import { SERVICE_RECHECK_MS, ServiceNotFoundError } from './workloads/egress.ts';

const MIN_WRITE_INTERVAL_MS = 1000;
// Skips short-lived states, such as waiting for a template from the same `kubectl apply`, which would delay the next
// write.
const DEBOUNCE_MS = 500;

/** Keeps each object's status writes `MIN_WRITE_INTERVAL_MS` apart, and debounces the changes that are not urgent. */
export class StatusWriteThrottle {
  readonly #lastWriteTimes = new Map<string, number>();
  readonly #firstChangeTimes = new Map<string, number>();

  /** Returns the delay before a changed status may be written. */
  getDelayMs(key: string, isUrgent: boolean): number {
    const now = performance.now();
    const debounceEndTime = this.#firstChangeTimes.getOrInsert(key, now) + (isUrgent ? 0 : DEBOUNCE_MS);
    const nextWriteTime = (this.#lastWriteTimes.get(key) ?? -Infinity) + MIN_WRITE_INTERVAL_MS;
    return Math.max(0, debounceEndTime - now, nextWriteTime - now);
  }

  /** Records that the computed status equals the stored one, which resets the debounce. */
  markUnchanged(key: string): void {
    this.#firstChangeTimes.delete(key);
  }

  recordWrite(key: string): void {
    this.#lastWriteTimes.set(key, performance.now());
    this.markUnchanged(key);
  }

  delete(key: string): void {
    this.#lastWriteTimes.delete(key);
    this.markUnchanged(key);
  }
}

const RECONCILERS: { [K in Kind]: Reconciler<K> } = {
  Model: reconcileModel,
  DataTable: reconcileTable,
  SubtaskTemplate: reconcileTemplate,
  Capability: reconcileCapability,
  AgentJob: reconcileJob,
  WorkflowGraph: withServingAccess(reconcileGraph),
};

const CONCURRENCY = 16;
const SWEEP_INTERVAL_MS = 2000;

const isConflictError = (error: unknown): boolean => error instanceof KubeError && error.status === 409;

/** Validates the rules that the API server cannot check, such as those on a Model's `parameters`. */
function validateSpec(kind: Kind, spec: unknown): void {
  const issue = KINDS[kind].spec.safeParse(spec).error?.issues[0];
  if (issue) throw new ValidationError('InvalidSpec', `spec.${issue.path.join('.')}: ${issue.message}`);
}

/** Runs the reconciler of every kind. Each reconcile writes status at most once, and then emits an event. */
export class Controllers {
  readonly #context: Context;
  readonly #queue = new WorkQueue((key) => this.#reconcile(key), CONCURRENCY);
  readonly #statusThrottle = new StatusWriteThrottle();
  #isStarted = false;

  constructor(context: Omit<Context, 'enqueue' | 'admission'>) {
    const admission = new JobAdmission(context.cluster, context.settings.caps.runningJobs);
    this.#context = { ...context, admission, enqueue: (kind, namespace, name) => this.enqueue(kind, namespace, name) };
  }

  enqueue(kind: string, namespace: string, name: string): void {
    if (this.#isStarted && kind in KINDS) this.#queue.add(`${kind}/${namespace}/${name}`);
  }

  /** Call only on the leader, after the informer caches have synced. */
  start(): void {
    this.#isStarted = true;
    const { resources } = this.#context.cluster;
    for (const kind of Object.keys(KINDS) as Kind[]) {
      const enqueueObject = ({ metadata }: KubeObject): void => this.enqueue(kind, metadata.namespace!, metadata.name);
      resources[kind].onChange(enqueueObject);
      resources[kind].listAll().forEach(enqueueObject);
    }
    for (const informer of this.#context.cluster.listChildInformers()) {
      informer.onChange(({ metadata }: KubeObject) => {
        // A sandbox changes about a dozen times, but only its deletion affects its owner.
        if (isSandbox({ metadata }) && informer.get(metadata.namespace!, metadata.name)) return;
        const [kind = '', name = ''] = metadata.annotations?.[ANNOTATIONS.owner]?.split('/') ?? [];
        this.enqueue(kind, metadata.namespace!, name);
      });
    }
    const logSweepError = (error: unknown): void => log.error(getPublicErrorInfo(error), 'sweep failed');
    setInterval(() => void this.#context.sandboxes.sweep().catch(logSweepError), SWEEP_INTERVAL_MS);
    this.#watchDependency('SubtaskTemplate', resources.Model, () => true);
    this.#watchDependency('SubtaskTemplate', resources.Capability, () => true);
    this.#watchDependency('AgentJob', resources.Capability, () => true);
    this.#watchDependency('WorkflowGraph', resources.Capability, () => true);
    this.#watchDependency('DataTable', resources.DataTable, ({ spec }, { metadata }) =>
      listWithAncestors(createTableLookup(this.#context, metadata.namespace!), spec.derive?.from ?? []).includes(
        metadata.name,
      ),
    );
    this.#watchDependency('DataTable', resources.AgentJob, ({ metadata }, job) =>
      Boolean(job.status?.reloading?.tables.includes(metadata.name)),
    );
    // A job's inputs are known only by parsing its SQL, so these predicates are broad. A no-op reconcile sends no
    // request.
    this.#watchDependency(
      'SubtaskTemplate',
      resources.WorkflowGraph,
      ({ spec }, graph) => spec.workflowGraph === graph.metadata.name,
    );
    this.#watchDependency('AgentJob', resources.WorkflowGraph, () => true);
    this.#watchDependency('WorkflowGraph', resources.Model, () => true);
    this.#watchDependency('WorkflowGraph', resources.SubtaskTemplate, () => true);
    this.#watchDependency('WorkflowGraph', resources.DataTable, ({ spec }) => Boolean(spec.optimize));
    this.#watchDependency('AgentJob', resources.Model, () => true);
    this.#watchDependency('AgentJob', resources.SubtaskTemplate, () => true);
    this.#watchDependency('AgentJob', resources.DataTable, ({ metadata, spec }, table) =>
      JSON.stringify([metadata.name, spec]).toLowerCase().includes(table.metadata.name),
    );
    this.#watchAdmissionQueue();
  }

  #watchAdmissionQueue(): void {
    const { cluster, admission } = this.#context;
    const enqueueObject = ({ metadata }: KubeObject): void =>
      this.enqueue('AgentJob', metadata.namespace!, metadata.name);
    const enqueueAdmissibleJobs = (): void => admission.selectJobsToAdmit().forEach(enqueueObject);
    cluster.resources.AgentJob.onChange(enqueueAdmissibleJobs);
    cluster.pods.onChange((pod) => !isSandbox(pod) && enqueueAdmissibleJobs());
    // Slots also expire without a watch event.
    setInterval(enqueueAdmissibleJobs, SWEEP_INTERVAL_MS);
  }

  #watchDependency<K extends Kind, T extends KubeObject>(
    kind: K,
    source: Informer<T>,
    dependsOn: (object: Resource<K>, changed: T) => boolean,
  ): void {
    source.onChange((changed) => {
      const namespace = changed.metadata.namespace!;
      for (const object of this.#context.cluster.resources[kind].listInNamespace(namespace)) {
        if (dependsOn(object, changed)) this.enqueue(kind, namespace, object.metadata.name);
      }
    });
  }

  async #reconcile(key: string): Promise<number | undefined> {
    const [kind, namespace, name] = key.split('/') as [Kind, string, string];
    queueDepth.set(this.#queue.depth);
    const object = this.#context.cluster.resources[kind].get(namespace, name);
    if (!object || (object.metadata.deletionTimestamp && !(kind === 'AgentJob' && hasBatchFinalizer(object)))) {
      this.#statusThrottle.delete(key);
      return undefined;
    }
    const stopTimer = reconcileSeconds.startTimer({ kind });
    try {
      const requeueMs = await this.#writeStatus(key, object, await this.#runReconciler(key, object));
      stopTimer({ result: 'ok' });
      return requeueMs;
    } catch (error) {
      stopTimer({ result: isConflictError(error) ? 'conflict' : 'error' });
      if (!isConflictError(error)) log.error({ object: key, ...getPublicErrorInfo(error) }, 'reconcile failed');
      throw error;
    }
  }

  /** Maps errors to outcomes: a ValidationError stalls the object, and any other error is retried with backoff. */
  async #runReconciler<K extends Kind>(key: string, object: Resource<K>): Promise<ReconcileResult<K>> {
    try {
      if (object.metadata.deletionTimestamp)
        return (await finalizeJob(this.#context, object as Resource<'AgentJob'>)) as ReconcileResult<K>;
      validateSpec(object.kind, object.spec);
      return await RECONCILERS[object.kind](this.#context, object);
    } catch (error) {
      const errorInfo = getPublicErrorInfo(error);
      if (error instanceof ValidationError) {
        const needsPolling = error instanceof ServiceNotFoundError || error instanceof OptInRequiredError;
        return { state: createStalledState(errorInfo), requeueMs: needsPolling ? SERVICE_RECHECK_MS : undefined };
      }
      // A transient error is reported on a Reconciling object, but never overwrites Ready or Stalled.
      if (!isConflictError(error) && (getCurrentState(object)?.phase ?? 'Reconciling') === 'Reconciling') {
        await this.#writeStatus(key, object, {
          state: createReconcilingState(errorInfo.reason, `${errorInfo.message} Trying again.`),
        });
      }
      throw error;
    }
  }

  async #writeStatus<K extends Kind>(
    key: string,
    object: Resource<K>,
    result: ReconcileResult<K>,
  ): Promise<number | undefined> {
    const { kube, resources } = this.#context.cluster;
    const { state, requeueMs } = result;
    const observedGeneration = object.metadata.generation!;
    const oldStatus: AgentJobStatus = object.status ?? {};
    const conditions = buildConditions(state, observedGeneration, oldStatus.conditions);
    const newStatus: AgentJobStatus = { ...oldStatus, ...result.status, observedGeneration, conditions };
    if (computeFingerprint(newStatus) === computeFingerprint(oldStatus)) {
      this.#statusThrottle.markUnchanged(key);
      return requeueMs;
    }

    // A throttled result is discarded, and computed again from current state after `waitMs`.
    const isThrottled =
      object.kind === 'AgentJob' ||
      computeFingerprint({ ...newStatus, progress: oldStatus.progress }) === computeFingerprint(oldStatus);
    const startsOrEndsRun = newStatus.run !== oldStatus.run || newStatus.ended !== oldStatus.ended;
    const waitMs = isThrottled ? this.#statusThrottle.getDelayMs(key, startsOrEndsRun) : 0;
    if (waitMs > 0) return waitMs;

    const updated = { ...object, apiVersion: API_VERSION, status: newStatus };
    const stored = await ignoreStatusCode(404, kube.replace(object.kind, updated, '/status'));
    if (!stored) return undefined;
    this.#statusThrottle.recordWrite(key);
    resources[object.kind].recordWrite(object, {
      ...object,
      metadata: stored.metadata,
      status: stored.status,
    } as Resource<K>);
    const lastState = getLastState(object);
    if (lastState?.phase !== state.phase || lastState.reason !== state.reason) {
      log.info({ object: key, phase: state.phase, reason: state.reason }, state.message);
      emitEvent(kube, updated, state);
    }
    return requeueMs;
  }
}
