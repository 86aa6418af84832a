import { setTimeout as sleep } from 'node:timers/promises';
import { ApwaError, getPublicErrorInfo } from '../api/errors.ts';
import type { Resource } from '../api/v1alpha1/kinds.ts';
import { log } from '../common/log.ts';
import { TtlCache } from '../common/ttl-cache.ts';
import type { KubeClient, KubeObject } from '../kube/client.ts';
import { ANNOTATIONS, type ClusterCache, isLive } from '../kube/cluster.ts';
import { collectGarbage, GcBarrier, type Retention } from '../store/garbage-collector.ts';
import { listChildPrefixes, type LiveReferences, writeMarker } from '../store/inventory.ts';
import { keyPrefixes, markerKeys } from '../store/keys.ts';
import { purgeFromStore, type PurgeRequest, type PurgeResult } from '../store/purge.ts';
import { QUOTA_ANNOTATION, type QuotaOptions, StoreQuota } from '../store/quota.ts';
import type { Backend, Store } from '../store/store.ts';
import { getInspectionKeyPrefix, getPublisher, getPurgeTarget, listLiveReferences } from './live-references.ts';

export interface Tenant {
  /** The namespace's name, "_" and its UID, so that a recreated namespace inherits no data. */
  keyPrefix: string;
  store: Backend;
  gcBarrier: GcBarrier;
  quota: StoreQuota;
}

export interface QuotaSettings extends Pick<QuotaOptions, 'getFreeBytes' | 'isBucket'> {
  /** The quota of a namespace without `QUOTA_ANNOTATION`. */
  defaultQuota: string;
}

const QUOTA_SETTING_TTL_MS = 2000;

/** Opens a separate store for each namespace. */
export class TenantRegistry {
  readonly #kube: KubeClient;
  readonly #root: Backend;
  readonly #byKeyPrefix = new Map<string, Tenant>();
  readonly #byObjectUid = new TtlCache<Tenant>(600_000);
  readonly #quotaSettings: QuotaSettings;
  readonly #quotaByNamespace = new TtlCache<string>(QUOTA_SETTING_TTL_MS);

  constructor(kube: KubeClient, root: Backend, quotaSettings: QuotaSettings) {
    this.#quotaSettings = quotaSettings;
    this.#kube = kube;
    this.#root = root;
  }

  listKeyPrefixes(): Promise<string[]> {
    return listChildPrefixes(this.#root, keyPrefixes.tenants);
  }

  openByKeyPrefix(keyPrefix: string): Tenant {
    return this.#byKeyPrefix.getOrInsertComputed(keyPrefix, () => {
      const store = this.#root.withPrefix(keyPrefixes.tenant(keyPrefix));
      const namespace = keyPrefix.split('_')[0]!;
      const readSetting = (): Promise<string> => this.#readQuotaSetting(namespace);
      const quota = new StoreQuota(store, { ...this.#quotaSettings, namespace, readSetting });
      return { keyPrefix, store, gcBarrier: new GcBarrier(), quota };
    });
  }

  #readQuotaSetting(namespace: string): Promise<string> {
    return this.#quotaByNamespace.get(namespace, async () => {
      const namespaceObject = await this.#kube.get<KubeObject>('Namespace', undefined, namespace);
      return namespaceObject?.metadata.annotations?.[QUOTA_ANNOTATION] ?? this.#quotaSettings.defaultQuota;
    });
  }

  /** Returns the tenant of the namespace that currently has this name. */
  async findByNamespace(namespace: string): Promise<Tenant | undefined> {
    const namespaceObject = await this.#kube.get<KubeObject>('Namespace', undefined, namespace);
    return namespaceObject && this.openByKeyPrefix(`${namespace}_${namespaceObject.metadata.uid}`);
  }

  /**
   * `objectUid` is the UID of any object in the namespace. No object outlives its namespace, so it is a safe cache key.
   * A user's `account` is fetched again, because its cached TokenReview may predate the namespace.
   */
  resolveForAccount(namespace: string, objectUid: string, account?: string): Promise<Tenant> {
    return this.#byObjectUid.get(objectUid, async () => {
      const tenant = await this.findByNamespace(namespace);
      if (
        account &&
        (await this.#kube.get<KubeObject>('ServiceAccount', namespace, account))?.metadata.uid !== objectUid
      )
        throw new ApwaError('Unauthenticated', "The token's ServiceAccount no longer exists.");
      if (!tenant) throw new ApwaError('NamespaceGone', `The namespace ${namespace} no longer exists.`);
      return tenant;
    });
  }

  async getStore(namespace: string, objectUid: string): Promise<Store> {
    return (await this.resolveForAccount(namespace, objectUid)).store;
  }
}

const FIRST_GC_DELAY_MS = 60_000;
const GC_INTERVAL_MS = 3_600_000;

/** Runs garbage collection and purges for the tenants of a cluster. */
export class RetentionService {
  readonly #cluster: ClusterCache;
  readonly #tenants: TenantRegistry;
  /** The digest in the latest reference marker, by the DataTable's UID. */
  readonly #markedDigests = new Map<string, string>();
  #isLeader = false;

  constructor(cluster: ClusterCache, tenants: TenantRegistry) {
    this.#cluster = cluster;
    this.#tenants = tenants;
  }

  /** Call only on the leader: garbage collection relies on observing every use of the store. */
  async runGarbageCollection(retention: Retention, namespaces: string[]): Promise<never> {
    this.#isLeader = true;
    const tables = this.#cluster.resources.DataTable;
    const logError = (error: unknown): void => log.error(getPublicErrorInfo(error), 'retention failed');
    tables.onChange((table) => void this.#markVersion(table).catch(logError));
    for (let waitMs = FIRST_GC_DELAY_MS; ; waitMs = GC_INTERVAL_MS) {
      for (const table of tables.listAll()) await this.#markVersion(table).catch(logError);
      await sleep(waitMs);
      for (const keyPrefix of (await this.#tenants.listKeyPrefixes().catch(logError)) ?? [])
        await this.#collectTenant(keyPrefix, retention, namespaces).catch(logError);
    }
  }

  /** Skips a namespace that is deleted or not watched, because its live references are unknown. */
  async #collectTenant(keyPrefix: string, retention: Retention, watchedNamespaces: string[]): Promise<void> {
    const namespace = keyPrefix.split('_')[0]!;
    const tenant =
      watchedNamespaces.length && !watchedNamespaces.includes(namespace)
        ? undefined
        : await this.#tenants.findByNamespace(namespace);
    if (tenant?.keyPrefix !== keyPrefix) return;
    const deletedKeys = await collectGarbage(
      tenant.store,
      tenant.gcBarrier,
      () => this.#listLiveReferences(namespace),
      retention,
    ).finally(() => tenant.quota.invalidate());
    if (deletedKeys.length) log.info({ namespace, erased: deletedKeys.length }, 'collected');
  }

  /** Writes a marker that links a version to its table's name after the DataTable has changed or been deleted. */
  async #markVersion(table: Resource<'DataTable'>): Promise<void> {
    const { namespace, name, uid } = table.metadata as Required<typeof table.metadata>;
    if (this.#cluster.resources.DataTable.get(namespace, name)?.metadata.uid !== uid)
      return void this.#markedDigests.delete(uid);
    const digest = table.status?.digest;
    if (!digest || this.#markedDigests.get(uid) === digest) return;
    const { store, gcBarrier } = await this.#tenants.resolveForAccount(namespace, uid);
    await gcBarrier.use(digest, () => writeMarker(store, markerKeys.tableName(name, digest), getPublisher(table)));
    this.#markedDigests.set(uid, digest);
  }

  #listPodAnnotations(namespace: string, key: string): string[] {
    const pods = this.#cluster.pods.listInNamespace(namespace).filter((pod) => isLive(pod));
    return pods.flatMap(({ metadata }) => metadata.annotations?.[key] ?? []);
  }

  #listLiveReferences(namespace: string): LiveReferences {
    const { DataTable, AgentJob, WorkflowGraph, Capability } = this.#cluster.resources;
    const live = listLiveReferences({
      DataTable: DataTable.listInNamespace(namespace),
      AgentJob: AgentJob.listInNamespace(namespace),
      WorkflowGraph: WorkflowGraph.listInNamespace(namespace),
    });
    const inspections = Capability.listInNamespace(namespace).map(getInspectionKeyPrefix);
    return {
      ...live,
      keyPrefixes: [...live.keyPrefixes, ...inspections, ...this.#listPodAnnotations(namespace, ANNOTATIONS.keyPrefix)],
    };
  }

  /** The caller deletes the objects first, so Kubernetes RBAC has already authorized the purge. */
  async purge({ store, gcBarrier, quota }: Tenant, namespace: string, request: PurgeRequest): Promise<PurgeResult> {
    if (!this.#isLeader) throw new ApwaError('NoLeader', 'The operator is starting.');
    const { kind, name, keepOutputs, dryRun } = request;
    const { resources } = this.#cluster;
    const getCheckedReferences = (): LiveReferences => {
      const live = this.#listLiveReferences(namespace);
      const hasOutput = kind === 'AgentJob' && !keepOutputs && live.tables.some(({ publisher }) => publisher === name);
      const hasPods = this.#listPodAnnotations(namespace, ANNOTATIONS.owner).includes(`${kind}/${name}`);
      if (dryRun || !(hasOutput || hasPods || resources[kind].get(namespace, name))) return live;
      throw new ApwaError(
        'StillPresent',
        `${kind} "${name}", a pod or an output of it still exists. If GitOps applies it again, remove it there first.`,
      );
    };
    // Also check before the store is listed, or a pod's last writes could land between the listing and the check.
    getCheckedReferences();
    const purged = await purgeFromStore(store, gcBarrier, getCheckedReferences, getPurgeTarget(request)).finally(
      () => dryRun || quota.invalidate(),
    );
    if (!dryRun) log.info({ object: `${kind}/${namespace}/${name}`, versions: purged.versions }, 'purged');
    return purged;
  }
}
