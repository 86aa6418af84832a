import type { V1PodSpec, V1ResourceRequirements, V1TopologySpreadConstraint } from '@kubernetes/client-node';
import type { ResourceState } from '../api/conditions.ts';
import type { PodRole } from '../api/internal/protocol.ts';
import type { EgressRule } from '../api/v1alpha1/fields.ts';
import type { Kind, Resource, StatusOf } from '../api/v1alpha1/kinds.ts';
import type { ClusterCache } from '../kube/cluster.ts';
import type { RunRegistry } from '../state/run-registry.ts';
import type { TenantRegistry } from '../state/tenants.ts';
import type { JobAdmission } from './job/admission.ts';
import type { SandboxController } from './sandboxes/controller.ts';
import type { EgressResolver } from './workloads/egress.ts';

interface PodMetadataSettings {
  podLabels: Record<string, string>;
  podAnnotations: Record<string, string>;
}

/** Administrator settings for the pods that the operator starts. The chart generates them. */
export interface PodSettings extends PodMetadataSettings {
  /** OpenShift assigns each pod's UID, and has its own DNS namespace and port. */
  isOpenShift: boolean;
  image: string;
  imagePullPolicy: string;
  imagePullSecrets: { name: string }[];
  nodeSelector: Record<string, string>;
  tolerations: object[];
  affinity: object;
  topologySpreadConstraints: V1TopologySpreadConstraint[];
  priorityClassName: string;
  /** Overrides the scheduling and metadata settings for one pod role. */
  byRole: Partial<Record<PodRole | 'sandbox', Partial<V1PodSpec & PodMetadataSettings>>>;
  identityEgress: { cidr: string; ports: number[] }[];
  tracing: { endpoint: string; network?: { egress?: EgressRule[] } };
  resources: Record<PodRole | 'sandbox', V1ResourceRequirements>;
  caps: {
    runningJobs: number;
    workers: number;
    sandboxes: number;
    cpu: string | number;
    memory: string;
    editorEgress: Partial<EgressRule>[];
    capabilityImages: string[];
  };
  /** The namespaces to watch. Empty means all namespaces. */
  namespaces: string[];
  sandboxes: {
    requireIsolation: boolean;
    /** The DNS resolver, as NetworkPolicy peers. */
    dns: object[];
    clusterRanges: string[];
  };
}

export interface Settings extends PodSettings {
  /** The text of bridge.sh. */
  bridge: string;
  operator: {
    url: string;
    address: string;
    namespace: string;
    podLabels: Record<string, string>;
    /** The PEM root certificate with which pods verify the operator and their manager. */
    ca: string;
  };
}

export interface Context {
  cluster: ClusterCache;
  tenants: TenantRegistry;
  runRegistry: RunRegistry;
  admission: JobAdmission;
  egressResolver: EgressResolver;
  sandboxes: SandboxController;
  settings: Settings;
  /** A directory for temporary files. */
  scratchDirectory: string;
  enqueue(kind: Kind, namespace: string, name: string): void;
}

export interface ReconcileState {
  state: ResourceState;
  /** The delay before the next reconcile, even if no watch event arrives. */
  requeueMs?: number;
}

export interface ReconcileResult<K extends Kind> extends ReconcileState {
  /** The status fields to update. */
  status?: Partial<StatusOf<K>>;
}

export type Reconciler<K extends Kind> = (context: Context, object: Resource<K>) => Promise<ReconcileResult<K>>;
