import { randomUUID } from 'node:crypto';
import type {
  V1DeploymentSpec,
  V1DeploymentStatus,
  V1JobSpec,
  V1JobStatus,
  V1PodStatus,
} from '@kubernetes/client-node';
import type { ResourceState } from '../api/conditions.ts';
import { getPublicErrorInfo } from '../api/errors.ts';
import { GROUP } from '../api/v1alpha1/fields.ts';
import type { Kind, Resource } from '../api/v1alpha1/kinds.ts';
import { parseExact } from '../common/json.ts';
import { log } from '../common/log.ts';
import type { KubeClient, KubeObject } from './client.ts';
import { Informer } from './informer.ts';

export const MANAGED_BY_LABEL = { 'app.kubernetes.io/managed-by': 'apwa-operator' };

export const LABELS = {
  owner: `${GROUP}/owner-uid`,
  role: `${GROUP}/role`,
  workload: `${GROUP}/workload`,
  sandbox: `${GROUP}/sandbox`,
};

export const ANNOTATIONS = {
  /** Kind/name. Names are too long for a label. */
  owner: `${GROUP}/owner`,
  /** The store key prefix of a pod's assignment. */
  keyPrefix: `${GROUP}/folder`,
  /** The table versions that a table pod may read, and whether it may add one. */
  reads: `${GROUP}/reads`,
  writes: `${GROUP}/writes`,
  hash: `${GROUP}/hash`,
  publisher: `${GROUP}/published-by`,
  run: `${GROUP}/run`,
  reload: `${GROUP}/reload`,
};

export interface Pod extends KubeObject {
  status?: V1PodStatus;
}

export interface BatchJob extends KubeObject {
  spec: V1JobSpec;
  status?: V1JobStatus;
}

export interface Deployment extends KubeObject {
  spec: V1DeploymentSpec;
  status?: V1DeploymentStatus;
}

export interface NetworkPolicy extends KubeObject {
  spec: object;
}

/** Whether a pod may still be running. Its deletionTimestamp is the end of its grace period. */
export function isLive({ metadata, status }: Pod, now: number = Date.now()): boolean {
  if (status?.phase === 'Succeeded' || status?.phase === 'Failed') return false;
  return !metadata.deletionTimestamp || Date.parse(metadata.deletionTimestamp) > now;
}

export function listOwnedBy<T extends KubeObject>(informer: Informer<T>, namespace: string, uid: string): T[] {
  return informer.listInNamespace(namespace).filter(({ metadata }) => metadata.labels?.[LABELS.owner] === uid);
}

/** Informer caches of apwa's resources and of the built-in objects that the operator created. */
export class ClusterCache {
  readonly kube: KubeClient;
  readonly resources: { [K in Kind]: Informer<Resource<K>> };
  readonly pods: Informer<Pod>;
  readonly jobs: Informer<BatchJob>;
  readonly deployments: Informer<Deployment>;
  readonly services: Informer<KubeObject>;
  readonly disruptionBudgets: Informer<KubeObject>;
  readonly policies: Informer<NetworkPolicy>;

  constructor(kube: KubeClient, namespaces: string[] = []) {
    const managedOnly = { namespaces, labelSelector: Object.entries(MANAGED_BY_LABEL)[0]!.join('=') };
    this.kube = kube;
    this.resources = {
      Model: new Informer(kube, 'Model', { namespaces }),
      // Inline rows may hold integers that a double would round.
      DataTable: new Informer(kube, 'DataTable', { namespaces, parse: parseExact }),
      SubtaskTemplate: new Informer(kube, 'SubtaskTemplate', { namespaces }),
      Capability: new Informer(kube, 'Capability', { namespaces }),
      AgentJob: new Informer(kube, 'AgentJob', { namespaces }),
      WorkflowGraph: new Informer(kube, 'WorkflowGraph', { namespaces }),
    };
    this.pods = new Informer(kube, 'Pod', managedOnly);
    this.jobs = new Informer(kube, 'Job', managedOnly);
    this.deployments = new Informer(kube, 'Deployment', managedOnly);
    this.services = new Informer(kube, 'Service', managedOnly);
    this.disruptionBudgets = new Informer(kube, 'PodDisruptionBudget', managedOnly);
    this.policies = new Informer(kube, 'NetworkPolicy', managedOnly);
  }

  listChildInformers(): Pick<Informer<KubeObject>, 'start' | 'onChange' | 'get'>[] {
    return [this.pods, this.jobs, this.deployments, this.services, this.disruptionBudgets, this.policies];
  }

  async start(signal: AbortSignal): Promise<void> {
    const informers = [...Object.values(this.resources), ...this.listChildInformers()];
    await Promise.all(informers.map((informer) => informer.start(signal)));
  }
}

/** Events are best effort: the request is not awaited, and a failure is only logged. */
export function emitEvent(kube: KubeClient, { apiVersion, kind, metadata }: KubeObject, state: ResourceState): void {
  const { namespace, name, uid } = metadata;
  const now = new Date().toISOString();
  const event = {
    metadata: { namespace, name: `${name.slice(0, 200).replace(/[-.]+$/, '')}.${randomUUID()}` },
    involvedObject: { apiVersion, kind, namespace, name, uid },
    type: state.phase === 'Stalled' ? 'Warning' : 'Normal',
    reason: state.reason,
    message: state.message.slice(0, 1024),
    source: { component: 'apwa' },
    firstTimestamp: now,
    lastTimestamp: now,
    count: 1,
  };
  kube.create('Event', event).catch((error: unknown) => log.debug(getPublicErrorInfo(error), 'event dropped'));
}
