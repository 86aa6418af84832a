import { ValidationError } from '../api/errors.ts';
import type { Heartbeat, ServingSpec } from '../api/internal/protocol.ts';
import type { Controls, ModelControls, RunSpec } from '../api/internal/run.ts';
import { getReasonTraits } from '../api/reasons.ts';
import { APPROVED_PLAN_ANNOTATION } from '../api/v1alpha1/fields.ts';
import type { Metadata, Resource } from '../api/v1alpha1/kinds.ts';
import type { ModelBudget, ModelSpec, ModelUsage } from '../api/v1alpha1/model.ts';
import { TtlCache } from '../common/ttl-cache.ts';
import { buildControls } from '../engine/snapshot.ts';
import { type ClusterCache, isLive, LABELS, type Pod } from '../kube/cluster.ts';
import { type Consumer, FairShareAllocator } from '../limits/fair-share.ts';
import { assignmentKeys } from '../store/keys.ts';
import { ignoreDamage, readRecord } from '../store/record.ts';
import type { Store } from '../store/store.ts';
import { StoredModelLedger } from './model-budgets.ts';

export interface ManagerHeartbeat extends Heartbeat {
  podUid: string;
  keyPrefix: string;
  models: string[];
  suspended: boolean;
}

// A RunSpec is immutable, so the TTL only bounds memory.
const SPEC_CACHE_TTL_MS = 60_000;
/** The time between updates of a Model's `status.usage`, each of which enqueues the objects of its namespace. */
export const USAGE_INTERVAL_MS = 5000;
// Every pod that can reach a restarted operator has sent it a heartbeat by then.
const RECOVERY_TIMEOUT_MS = 10_000;

/** The pod that sent a heartbeat. */
interface HeartbeatSender {
  namespace: string;
  /** The owner's UID for a manager, and the pod's UID for a serving pod. */
  consumerId: string;
  pod: Pod;
}

const getRole = ({ metadata }: Pod): string | undefined => metadata.labels?.[LABELS.role];

/** The state of active runs that the HTTP API and the controllers share. */
export class RunRegistry {
  readonly #cluster: ClusterCache;
  readonly #specs = new TtlCache<RunSpec | ServingSpec>(SPEC_CACHE_TTL_MS);
  /** By namespace and Model. */
  readonly #allocators = new Map<string, FairShareAllocator>();
  /** By the namespace's store, so that a recreated namespace inherits none, and by Model. */
  readonly #ledgers = new WeakMap<Store, Map<string, StoredModelLedger>>();
  readonly #usages = new TtlCache<ModelUsage>(USAGE_INTERVAL_MS / 2);
  /** The Models of each pod that has sent a heartbeat to this process, by the pod's UID. */
  readonly #modelsByPod = new Map<string, string[]>();
  readonly #startedAt = Date.now();
  #firstHeartbeatAt: number | undefined;
  /** The last heartbeat, by the job's UID. */
  readonly heartbeats = new Map<string, ManagerHeartbeat>();

  constructor(cluster: ClusterCache) {
    this.#cluster = cluster;
    cluster.pods.onChange(({ metadata: { namespace, name, uid } }) => {
      if (cluster.pods.get(namespace!, name)?.metadata.uid !== uid) this.#modelsByPod.delete(uid!);
    });
    for (const owners of [cluster.resources.AgentJob, cluster.resources.WorkflowGraph]) {
      owners.onChange(({ metadata: { namespace, name, uid } }) => {
        if (owners.get(namespace!, name)?.metadata.uid !== uid) this.heartbeats.delete(uid!);
      });
    }
  }

  /** The pod supplies `jobUid` and `keyPrefix`, so only `namespace` in the cache key isolates tenants. */
  readSpec<T extends RunSpec | ServingSpec = RunSpec>(
    store: Store,
    namespace: string,
    jobUid: string,
    keyPrefix: string,
  ): Promise<T> {
    return this.#specs.get(`${namespace} ${jobUid} ${keyPrefix}`, async () => {
      const spec = await ignoreDamage(readRecord<T>(store, assignmentKeys.spec(keyPrefix)));
      if (!spec)
        throw new ValidationError(
          'RunLost',
          `The store no longer has this run: ${store.locate(assignmentKeys.spec(keyPrefix))} is missing or damaged. Change runId to start a new one.`,
        );
      return spec;
    }) as Promise<T>;
  }

  /** The run's Model snapshots, with `budget`, `limits`, `pricing` and `network` from the live Models. */
  getModels(namespace: string, run: Pick<RunSpec, 'models'>): Record<string, ModelSpec> {
    return Object.fromEntries(
      Object.entries(run.models).map(([name, snapshot]) => {
        const live = this.#cluster.resources.Model.get(namespace, name)?.spec;
        if (!live) return [name, snapshot];
        const { budget, limits, pricing, network } = live;
        // Limits and prices of another endpoint or model do not apply to the snapshot.
        if (live.baseURL !== snapshot.baseURL || live.model !== snapshot.model) return [name, { ...snapshot, budget }];
        return [name, { ...snapshot, budget, limits, pricing, network }];
      }),
    );
  }

  /** Replaces each Model's limits in `controls` with the sender's share, and adds its quota and budget grants. */
  async allocateLimits(
    store: Store,
    { namespace, consumerId, pod }: HeartbeatSender,
    heartbeat: Heartbeat,
    controls: Controls,
  ): Promise<Controls> {
    this.#modelsByPod.set(pod.metadata.uid!, Object.keys(controls.models));
    const pods = this.#listConsumerPods(namespace);
    const isRecovering = this.#isRecovering(pods);
    const processId = heartbeat.process ?? consumerId;
    const models = Object.entries(controls.models).map(async ([name, model]): Promise<[string, ModelControls]> => {
      const allocator = this.#allocators.getOrInsertComputed(`${namespace}/${name}`, () => new FairShareAllocator());
      const report = {
        consumerId,
        processId,
        isRecovering,
        inFlight: heartbeat.inFlight?.[name],
        demand: heartbeat.demands?.[name],
        rateUsage: heartbeat.minutes?.[name],
      };
      const allocation = allocator.allocateLimits(
        model.limits,
        this.#listConsumers(pods, name),
        report,
        performance.now(),
      );
      const [{ budget }, budgetReport] = [model, heartbeat.budgets?.[name]];
      const consumer = { processId, hostId: `${pod.metadata.name}/${pod.metadata.uid}` };
      const budgetGrant =
        budget &&
        budgetReport &&
        (await this.#getLedger(store, namespace, name).grantBudget({ ...model, budget }, consumer, budgetReport));
      return [name, { ...model, ...allocation, budgetGrant }];
    });
    return { ...controls, models: Object.fromEntries(await Promise.all(models)) };
  }

  #getLedger(store: Store, namespace: string, model: string): StoredModelLedger {
    const isHostLive = (hostId: string): boolean => {
      const [name, uid] = hostId.split('/');
      const pod = this.#cluster.pods.get(namespace, name!);
      return pod !== undefined && pod.metadata.uid === uid && isLive(pod);
    };
    return this.#ledgers
      .getOrInsertComputed(store, () => new Map())
      .getOrInsertComputed(model, () => new StoredModelLedger(store, model, isHostLive));
  }

  /** Stores and returns a Model's usage. It is cached, or each status write would cause the next. */
  flushModelUsage(
    store: Store,
    { namespace, name, uid, generation }: Metadata,
    budget: ModelBudget,
  ): Promise<ModelUsage> {
    return this.#usages.get(`${uid} ${generation}`, () => this.#getLedger(store, namespace!, name).flushUsage(budget));
  }

  /** The live manager and serving pods, oldest first. */
  #listConsumerPods(namespace: string): Pod[] {
    return this.#cluster.pods
      .listInNamespace(namespace)
      .filter((pod) => (getRole(pod) === 'manager' || getRole(pod) === 'server') && isLive(pod))
      .sort((a, b) =>
        a.metadata.creationTimestamp! + a.metadata.name < b.metadata.creationTimestamp! + b.metadata.name ? -1 : 1,
      );
  }

  /** Whether one of `pods` may hold slots that the previous operator process granted. */
  #isRecovering(pods: Pod[]): boolean {
    this.#firstHeartbeatAt ??= performance.now();
    return (
      performance.now() - this.#firstHeartbeatAt < RECOVERY_TIMEOUT_MS &&
      pods.some(
        ({ metadata }) =>
          !this.#modelsByPod.has(metadata.uid!) && Date.parse(metadata.creationTimestamp!) < this.#startedAt,
      )
    );
  }

  /** A Model's consumers: the owners of the manager pods, and the serving pods. */
  #listConsumers(pods: Pod[], model: string): Consumer[] {
    const managers = pods.filter((pod) => getRole(pod) === 'manager');
    const runs = [...Map.groupBy(managers, ({ metadata }) => metadata.labels![LABELS.owner]!)].flatMap(
      ([id, owned]) => {
        const heartbeat = this.heartbeats.get(id);
        // A running manager that has sent no heartbeat yet may use any Model.
        if (!heartbeat) return owned.some(({ status }) => status?.phase === 'Running') ? [{ id, isActive: true }] : [];
        const isActive = !heartbeat.suspended && !getReasonTraits(heartbeat.state?.stall?.reason).needsUser;
        return heartbeat.models.includes(model) ? [{ id, isActive }] : [];
      },
    );
    const servers = pods
      .filter((pod) => getRole(pod) === 'server' && this.#modelsByPod.get(pod.metadata.uid!)?.includes(model))
      .map(({ metadata }) => ({ id: metadata.uid!, isActive: true, isServing: true }));
    return [...runs, ...servers];
  }

  /** Suspends a run that is no longer its job's current run, or whose budget cannot be enforced. */
  getControls(
    namespace: string,
    job: Resource<'AgentJob'> | Resource<'WorkflowGraph'> | undefined,
    run: RunSpec,
  ): Controls {
    const models = this.getModels(namespace, run);
    const suspended = { suspend: true, models };
    if (job?.status?.run !== run.id) return suspended;
    try {
      if (job.kind === 'WorkflowGraph')
        return job.spec.optimize ? buildControls({ ...job.spec.optimize, suspend: false }, models) : suspended;
      if (job.status.canceling) return suspended;
      return buildControls(job.spec, models, job.metadata.annotations?.[APPROVED_PLAN_ANNOTATION]);
    } catch (error) {
      if (error instanceof ValidationError) return suspended;
      throw error;
    }
  }
}
