import { createReconcilingState, createStalledState, type ResourceState } from '../../api/conditions.ts';
import { ApwaError } from '../../api/errors.ts';
import {
  DEFAULT_SANDBOXES,
  type DesiredSandboxes,
  type SandboxEndReason,
  type SandboxState,
  type SandboxStatusList,
} from '../../api/internal/sandbox.ts';
import type { CapabilitySpec } from '../../api/v1alpha1/capability.ts';
import type { Kind, Resource } from '../../api/v1alpha1/kinds.ts';
import { TtlCache } from '../../common/ttl-cache.ts';
import { buildApiPath, ignoreStatusCode, KubeError, type KubeObject } from '../../kube/client.ts';
import { ANNOTATIONS, type BatchJob, type ClusterCache, LABELS, listOwnedBy, type Pod } from '../../kube/cluster.ts';
import type { PodCaller } from '../../server/auth.ts';
import type { Settings } from '../context.ts';
import { findPodFailure, getAgeMs, IMAGE_PULL_FAILURES } from '../workloads/pod-failure.ts';
import { buildSandbox, CONTAINERS, getSandboxWorkload, requireAllowedImage, type SandboxGroup } from './specs.ts';

const QUOTA_FULL = 'WaitingForQuota';

/** Failure states by the exit code of `isolate` in bridge.sh. */
const ISOLATION_FAILURES: Record<number, ResourceState> = {
  3: createStalledState({
    reason: 'NetworkPolicyNotEnforced',
    message:
      'A sandbox reached a port that its NetworkPolicy forbids, so no tool is run. Use a network plugin that enforces ' +
      'policies, or have an administrator set sandboxes.requireIsolation=false in the chart.',
  }),
  4: createStalledState({
    reason: 'IsolationUnproven',
    message:
      "A sandbox cannot reach the operator's control port, so it cannot show that it is isolated, and no tool is run. " +
      'Check that no other policy or firewall blocks it.',
  }),
};

interface ObservedSandbox extends SandboxState {
  podFailure?: ResourceState;
  /** Whether the isolation check failed. */
  hasIsolationFailure?: boolean;
}

function getEndReason({ metadata, status }: Pod): SandboxEndReason | undefined {
  const isDisrupted = status?.conditions?.some(({ type, status }) => type === 'DisruptionTarget' && status === 'True');
  if (isDisrupted || metadata.deletionTimestamp) return 'Lost';
  // The kubelet marks every eviction as a disruption, except for a pod that exceeds its own storage limit.
  if (status?.reason === 'Evicted') return 'OutOfDisk';
  const terminated = status?.containerStatuses?.find(({ state }) => state?.terminated)?.state?.terminated;
  if (terminated) return terminated.reason === 'OOMKilled' ? 'OutOfMemory' : 'Exited';
  return status?.phase === 'Failed' ? 'Lost' : undefined;
}

function findStartFailure(pod: Pod): ResourceState | undefined {
  const { image, state } = pod.status?.containerStatuses?.find(({ name }) => name === CONTAINERS.tools) ?? {};
  const { reason = '', message } = state?.waiting ?? {};
  if (IMAGE_PULL_FAILURES.includes(reason)) {
    const hint = "Check the Capability's image and the chart's pods.imagePullSecrets.";
    return createStalledState({ reason: 'ImageUnavailable', message: `A sandbox cannot pull ${image}. ${hint}` });
  }
  return reason.startsWith('CreateContainer')
    ? createStalledState({ reason: 'SandboxMisconfigured', message: `A sandbox cannot start: ${message}` })
    : findPodFailure([], [pod]);
}

function observePod(pod: Pod): ObservedSandbox {
  const { podIP, initContainerStatuses, containerStatuses } = pod.status ?? {};
  const exitCode = (initContainerStatuses ?? containerStatuses)?.[0]?.state?.terminated?.exitCode;
  const ended = getEndReason(pod);
  if (exitCode && (initContainerStatuses || ISOLATION_FAILURES[exitCode]) && !pod.metadata.deletionTimestamp) {
    const message = `apwa's own container in a sandbox exited with ${exitCode}. Check the Capability's runtimeClassName.`;
    return {
      ended: 'Lost',
      hasIsolationFailure: true,
      podFailure: ISOLATION_FAILURES[exitCode] ?? createStalledState({ reason: 'IsolationUnproven', message }),
    };
  }
  if (ended) return { ended };
  return podIP && containerStatuses?.every(({ state }) => state?.running)
    ? { address: podIP }
    : { podFailure: findStartFailure(pod) };
}

/** Converts the message with which Kubernetes rejected a sandbox's Job or pod. */
function getRejectionState(kubeMessage: string): ResourceState {
  const quota = /exceeded quota: ([^,]+)/.exec(kubeMessage)?.[1];
  return quota
    ? createReconcilingState(
        QUOTA_FULL,
        `The ResourceQuota "${quota}" is full. Sandboxes start as quota becomes available.`,
      )
    : createStalledState({
        reason: 'PodsRefused',
        message: `Kubernetes rejected a sandbox: ${kubeMessage.replace(/ "[^"]*-sandbox-[^"]*"/, '')}`,
      });
}

// How long a Job may have no pod before its events are queried for the reason.
const POD_CREATION_TIMEOUT_MS = 4000;
// Kubernetes retries a rejected pod with exponential backoff, so its Job is replaced after this timeout.
const REJECTED_JOB_TIMEOUT_MS = 10_000;
// A Job that is still missing from the informer cache after this timeout is assumed to be deleted.
const MISSING_JOB_TIMEOUT_MS = 20_000;

/** In-memory state for one client pod. None of it has to survive an operator restart. */
interface ClientState {
  namespace: string;
  podUid: string;
  /** By sandbox id: when its Job was requested, and the resulting state if Kubernetes rejected it. */
  requests: Map<string, { requestTime: number; rejection?: ResourceState }>;
  startedIds: Set<string>;
  deletedIds: Set<string>;
  podFailure?: ResourceState;
  /**
   * Set after a failed isolation check. Later sandboxes run the check in an init container, before a subtask gets
   * them.
   */
  forceInitContainer?: boolean;
}

export const isSandbox = ({ metadata }: KubeObject): boolean => metadata.labels?.[LABELS.role] === 'sandbox';

function indexBySandboxId<T extends KubeObject>(objects: T[]): Map<string, T> {
  return new Map(objects.filter(isSandbox).map((object) => [object.metadata.labels![LABELS.sandbox]!, object]));
}

function getSandboxLimit(owner: Resource<Kind>): number {
  if (owner.kind !== 'AgentJob') return owner.kind === 'Capability' ? 1 : DEFAULT_SANDBOXES;
  const { spec, status } = owner as Resource<'AgentJob'>;
  return spec.suspend || status?.ended ? 0 : (spec.sandboxes ?? DEFAULT_SANDBOXES);
}

/** Reconciles an owner's sandboxes with those that its manager or inspector requests, within the owner's limit. */
export class SandboxController {
  readonly #cluster: ClusterCache;
  readonly #settings: Settings;
  readonly #clientStates = new Map<string, ClientState>();
  readonly #rejections = new TtlCache<ResourceState | undefined>(POD_CREATION_TIMEOUT_MS / 2);

  constructor(cluster: ClusterCache, settings: Settings) {
    this.#cluster = cluster;
    this.#settings = settings;
  }

  /** Returns why an owner's sandboxes are not starting. The failure is cleared when one starts. */
  getPodFailure(ownerUid: string): ResourceState | undefined {
    return this.#clientStates.get(ownerUid)?.podFailure;
  }

  #getClientState({ namespace, owner, pod }: PodCaller): ClientState {
    const podUid = pod.metadata.uid!;
    if (this.#clientStates.get(owner.uid)?.podUid !== podUid) {
      this.#clientStates.set(owner.uid, {
        namespace,
        podUid,
        requests: new Map(),
        startedIds: new Set(),
        deletedIds: new Set(),
      });
    }
    return this.#clientStates.get(owner.uid)!;
  }

  async sync(
    caller: PodCaller,
    capabilitySpecs: Record<string, CapabilitySpec>,
    desired: DesiredSandboxes,
  ): Promise<SandboxStatusList> {
    const { kube, resources, policies } = this.#cluster;
    const { namespace, keyPrefix } = caller;
    const { kind, name, uid } = caller.owner;
    if (Object.values(desired).some((capability) => !Object.hasOwn(capabilitySpecs, capability))) {
      throw new ApwaError('Forbidden', "A requested Capability is not in the run's snapshot.");
    }
    for (const capability of new Set(Object.values(desired)))
      requireAllowedImage(capabilitySpecs[capability]!.image, this.#settings.caps.capabilityImages);
    const owner = resources[kind as Kind].get(namespace, name);
    if (owner?.metadata.uid !== uid) return { limit: 0, quotaExceeded: false, sandboxes: {} };
    const client = this.#getClientState(caller);
    const jobs = indexBySandboxId(listOwnedBy(this.#cluster.jobs, namespace, uid));
    const pods = indexBySandboxId(listOwnedBy(this.#cluster.pods, namespace, uid));
    const workloadsWithPolicy = listOwnedBy(policies, namespace, uid).map(
      ({ metadata }) => metadata.labels![LABELS.workload],
    );

    const obsoleteJobs = [...jobs].filter(([id]) => !desired[id]);
    await Promise.all(obsoleteJobs.flatMap(([id, job]) => (client.deletedIds.has(id) ? [] : kube.delete('Job', job))));
    client.deletedIds = new Set(obsoleteJobs.map(([id]) => id));
    for (const id of client.requests.keys()) if (!desired[id]) client.requests.delete(id);

    const limit = Math.min(getSandboxLimit(owner), this.#settings.caps.sandboxes);
    const hasSandbox = (id: string): boolean => jobs.has(id) || client.requests.has(id);
    // One subtask may need a sandbox of every Capability at the same time.
    let freeSlotCount =
      (limit && Math.max(limit, Object.keys(capabilitySpecs).length)) - Object.keys(desired).filter(hasSandbox).length;
    const reconcileSandbox = async ([id, capability]: [string, string]): Promise<[string, ObservedSandbox]> => {
      const spec = { ...capabilitySpecs[capability]!, ...(client.forceInitContainer && { hasBusyBox: false }) };
      const sandbox = { owner, keyPrefix, capability, spec };
      if (!hasSandbox(id) && workloadsWithPolicy.includes(getSandboxWorkload(sandbox).name) && freeSlotCount-- > 0) {
        await this.#createSandbox(sandbox, id, client);
      }
      const pod = pods.get(id);
      return [id, pod ? observePod(pod) : await this.#observeMissingPod(id, jobs.get(id), client)];
    };
    const observed = await Promise.all(Object.entries(desired).map(reconcileSandbox));

    const startedIds = observed.flatMap(([id, { address }]) => (address ? [id] : []));
    const hasRecovered = !observed.length || startedIds.some((id) => !client.startedIds.has(id));
    client.startedIds = new Set(startedIds);
    client.forceInitContainer ||= observed.some(([, { hasIsolationFailure }]) => hasIsolationFailure);
    client.podFailure =
      observed.find(([, { podFailure }]) => podFailure)?.[1].podFailure ??
      (hasRecovered ? undefined : client.podFailure);
    const sandboxes = Object.fromEntries(observed.map(([id, { address, ended }]) => [id, { address, ended }]));
    return { limit, quotaExceeded: client.podFailure?.reason === QUOTA_FULL, sandboxes };
  }

  async #createSandbox(group: SandboxGroup, id: string, { requests }: ClientState): Promise<void> {
    requests.set(id, { requestTime: Date.now() });
    try {
      await ignoreStatusCode(409, this.#cluster.kube.create('Job', buildSandbox(group, id, this.#settings)));
    } catch (error) {
      // After any other error the Job may exist. If it never appears in the cache, the sandbox is reported as Lost.
      if (error instanceof KubeError && error.status < 429)
        requests.get(id)!.rejection = getRejectionState(error.message);
    }
  }

  async #observeMissingPod(
    id: string,
    job: BatchJob | undefined,
    { requests, startedIds }: ClientState,
  ): Promise<ObservedSandbox> {
    if (startedIds.has(id) || job?.status?.failed || job?.status?.succeeded) return { ended: 'Lost' };
    const { requestTime = Date.now(), rejection } = requests.get(id) ?? {};
    const ageMs = job ? getAgeMs(job) : Date.now() - requestTime;
    const podFailure = job && ageMs > POD_CREATION_TIMEOUT_MS ? await this.#findRejection(job) : rejection;
    const isLost = podFailure ? ageMs > REJECTED_JOB_TIMEOUT_MS : !job && ageMs > MISSING_JOB_TIMEOUT_MS;
    return { podFailure, ended: isLost ? 'Lost' : undefined };
  }

  /** Only a FailedCreate event records why a Job has no pod. */
  #findRejection({ metadata }: BatchJob): Promise<ResourceState | undefined> {
    const query = new URLSearchParams({ fieldSelector: `involvedObject.uid=${metadata.uid},reason=FailedCreate` });
    const path = `${buildApiPath('Event', metadata.namespace)}?${query.toString()}`;
    return this.#rejections.get(metadata.uid!, async () => {
      const { items } = await this.#cluster.kube.request<{ items: { message: string }[] }>('GET', path);
      return items.length ? getRejectionState(items.at(-1)!.message) : undefined;
    });
  }

  /** Deletes the client state of deleted pods, and the policies of deleted owners that have no sandbox left. */
  async sweep(): Promise<void> {
    const { kube, resources, policies, pods, jobs } = this.#cluster;
    for (const [uid, { namespace, podUid }] of this.#clientStates) {
      if (!listOwnedBy(pods, namespace, uid).some(({ metadata }) => metadata.uid === podUid))
        this.#clientStates.delete(uid);
    }
    for (const policy of policies.listAll().filter(isSandbox)) {
      const { namespace = '', labels = {}, annotations = {} } = policy.metadata;
      const [kind, name = ''] = annotations[ANNOTATIONS.owner]?.split('/') ?? [];
      const uid = labels[LABELS.owner]!;
      if (resources[kind as Kind]?.get(namespace, name)?.metadata.uid === uid) continue;
      if (![...listOwnedBy(jobs, namespace, uid), ...listOwnedBy(pods, namespace, uid)].some(isSandbox)) {
        await kube.delete('NetworkPolicy', policy);
      }
    }
  }
}
