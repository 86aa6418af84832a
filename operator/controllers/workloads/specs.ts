import type { V1Container, V1PodSpec, V1Volume } from '@kubernetes/client-node';
import {
  ACCOUNTS,
  API_PORT,
  AUDIENCE,
  GRAPH_PORT,
  MANAGER_PORT,
  MOUNTS,
  type PodRole,
} from '../../api/internal/protocol.ts';
import { BRIDGE_PORT } from '../../api/internal/sandbox.ts';
import type { CapabilitySpec } from '../../api/v1alpha1/capability.ts';
import { API_VERSION } from '../../api/v1alpha1/fields.ts';
import type { PodResources } from '../../api/v1alpha1/job.ts';
import type { Kind, Metadata, Resource } from '../../api/v1alpha1/kinds.ts';
import { computeFingerprint } from '../../common/json.ts';
import type { KubeObject } from '../../kube/client.ts';
import {
  ANNOTATIONS,
  type BatchJob,
  type Deployment,
  LABELS,
  MANAGED_BY_LABEL,
  type NetworkPolicy,
} from '../../kube/cluster.ts';
import type { Settings } from '../context.ts';
import { buildPodPeer, buildTcpPorts, DNS, type Egress } from './egress.ts';
import { resolveResources } from './resources.ts';

export interface Owner {
  kind: Kind;
  metadata: Metadata;
}

/** A set of identical pods of one owner, with the volumes that they mount and the network access that they need. */
export interface Workload {
  role: PodRole;
  /** Unique among the owner's workloads. */
  name: string;
  keyPrefix: string;
  /** Part of the Job's name hash, so that each attempt gets a new Job. */
  attempt?: number;
  podCount?: number;
  annotations?: Record<string, string>;
  egress?: Egress[];
  ingress?: object[];
  secrets?: { name: string; key: string }[];
  configMap?: string;
  claim?: { claimName: string; readOnly: boolean };
  serviceAccountName?: string;
  /** The Capabilities to whose sandboxes these pods connect. */
  sandboxes?: Record<string, CapabilitySpec>;
}

type WorkloadIdentity = { role: PodRole | 'sandbox'; name: string };

/** The Kubernetes client declares its plain objects as classes. */
type Plain<T> = { [K in keyof T]: T[K] };

const POD_USER_ID = 65_532;

/** A policy applies after the Service has translated port 53 to the port of OpenShift's DNS pods. */
export const OPENSHIFT_DNS: Egress = {
  to: [buildPodPeer('openshift-dns')],
  ports: [
    { protocol: 'UDP', port: 5353 },
    { protocol: 'TCP', port: 5353 },
  ],
};

/** Applies the `restricted` Pod Security Standard. Every pod spec passes through this function. */
export function hardenPodSpec(pod: Plain<V1PodSpec>, { isOpenShift }: Settings): V1PodSpec {
  const hardenContainer = (container: Plain<V1Container>): V1Container => ({
    ...container,
    securityContext: { allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: { drop: ['ALL'] } },
  });
  return {
    ...pod,
    automountServiceAccountToken: false,
    enableServiceLinks: false,
    securityContext: {
      runAsNonRoot: true,
      // OpenShift rejects a UID outside the namespace's range, and assigns one if none is set.
      ...(!isOpenShift && { runAsUser: POD_USER_ID, runAsGroup: POD_USER_ID }),
      seccompProfile: { type: 'RuntimeDefault' },
    },
    initContainers: pod.initContainers?.map(hardenContainer),
    containers: pod.containers.map(hardenContainer),
  };
}

function getResourceOverrides(owner: Owner, role: PodRole): PodResources | undefined {
  if (owner.kind !== 'AgentJob' || (role !== 'manager' && role !== 'worker')) return undefined;
  return (owner as Resource<'AgentJob'>).spec.resources?.[role];
}

/** Secrets and ConfigMaps are optional, so that the pod starts and can report which one is missing. */
function buildVolumes({ secrets = [], configMap, claim }: Workload): [string, V1Volume][] {
  const token = { serviceAccountToken: { audience: AUDIENCE, expirationSeconds: 3600, path: 'token' } };
  const volumes: [string, V1Volume][] = [
    [MOUNTS.scratch, { name: 'scratch', emptyDir: {} }],
    [MOUNTS.token, { name: 'identity', projected: { sources: [token] } }],
  ];
  const sources = [...new Map(secrets.map((ref) => [`${ref.name}/${ref.key}`, ref]))].map(([path, { name, key }]) => ({
    secret: { name, optional: true, items: [{ key, path }] },
  }));
  if (sources.length > 0) volumes.push([MOUNTS.secrets, { name: 'secrets', projected: { sources } }]);
  if (configMap) volumes.push([MOUNTS.configMap, { name: 'files', configMap: { name: configMap, optional: true } }]);
  if (claim) volumes.push([MOUNTS.volume, { name: 'claim', persistentVolumeClaim: claim }]);
  return volumes;
}

/** Returns the administrator's scheduling and image pull settings for `role`. */
export function getSchedulingSettings(settings: Settings, role: PodRole | 'sandbox'): Partial<Plain<V1PodSpec>> {
  const { imagePullSecrets, nodeSelector, tolerations, affinity, topologySpreadConstraints, priorityClassName } = {
    ...settings,
    ...settings.byRole[role],
  };
  return { imagePullSecrets, nodeSelector, tolerations, affinity, topologySpreadConstraints, priorityClassName };
}

/** Adds the administrator's labels and annotations. They override the defaults here, but not those in `metadata`. */
export function buildPodMetadata(
  settings: Settings,
  role: PodRole | 'sandbox',
  metadata: Pick<Metadata, 'labels' | 'annotations'>,
): Required<Pick<Metadata, 'labels' | 'annotations'>> {
  const { podLabels, podAnnotations } = { ...settings, ...settings.byRole[role] };
  return {
    // A service mesh's proxy cannot reach its control plane under the pod's NetworkPolicy.
    labels: { 'sidecar.istio.io/inject': 'false', 'istio.io/dataplane-mode': 'none', ...podLabels, ...metadata.labels },
    annotations: {
      'linkerd.io/inject': 'disabled',
      // An emptyDir otherwise blocks scale-down. A sandbox ends with its subtask, whose requests an eviction would repeat.
      'cluster-autoscaler.kubernetes.io/safe-to-evict': String(role !== 'sandbox'),
      ...podAnnotations,
      ...metadata.annotations,
    },
  };
}

function buildPodSpec(owner: Owner, workload: Workload, settings: Settings): V1PodSpec {
  const { image, imagePullPolicy, tracing } = settings;
  const sendsModelRequests = workload.role === 'worker' || workload.role === 'server';
  const volumes = buildVolumes(workload);
  const container: V1Container = {
    name: workload.role,
    image,
    imagePullPolicy,
    args: ['pod', workload.role],
    env: [
      { name: 'APWA_OPERATOR_URL', value: settings.operator.url },
      { name: 'APWA_CA_CERTIFICATE', value: settings.operator.ca },
      { name: 'APWA_FOLDER', value: workload.keyPrefix },
      { name: 'APWA_POD_IP', valueFrom: { fieldRef: { fieldPath: 'status.podIP' } } },
      { name: 'HOME', value: MOUNTS.scratch },
      { name: 'TMPDIR', value: MOUNTS.scratch },
      ...(sendsModelRequests && tracing.endpoint
        ? [{ name: 'OTEL_EXPORTER_OTLP_ENDPOINT', value: tracing.endpoint }]
        : []),
    ],
    resources: resolveResources(
      settings.resources[workload.role],
      getResourceOverrides(owner, workload.role),
      settings.caps,
    ),
    volumeMounts: volumes.map(([mountPath, { name }]) => ({ name, mountPath })),
  };
  return hardenPodSpec(
    {
      restartPolicy: 'OnFailure',
      serviceAccountName: workload.serviceAccountName ?? ACCOUNTS.pods,
      ...getSchedulingSettings(settings, workload.role),
      containers: [container],
      volumes: volumes.map(([, volume]) => volume),
    },
    settings,
  );
}

export function buildSelector({ metadata }: Owner, workload: string): Record<string, string> {
  return { [LABELS.owner]: metadata.uid!, [LABELS.workload]: workload };
}

export function buildLabelsAndAnnotations(
  owner: Owner,
  { role, name }: WorkloadIdentity,
): Required<Pick<Metadata, 'labels' | 'annotations'>> {
  return {
    labels: { ...MANAGED_BY_LABEL, ...buildSelector(owner, name), [LABELS.role]: role },
    annotations: { [ANNOTATIONS.owner]: `${owner.kind}/${owner.metadata.name}` },
  };
}

/** The name is a hash of the owner and `content`, so that a stale cache cannot create a duplicate child. */
export function buildChildMetadata(
  owner: Owner,
  workload: WorkloadIdentity,
  content: unknown,
): Metadata & { ownerReferences: object[] } {
  const { namespace, name, uid } = owner.metadata;
  const namePrefix = name.replaceAll('.', '-').slice(0, 36);
  return {
    namespace,
    name: `${namePrefix}-${workload.role}-${computeFingerprint([uid, workload.name, content], 10)}`,
    ...buildLabelsAndAnnotations(owner, workload),
    ownerReferences: [{ apiVersion: API_VERSION, kind: owner.kind, name, uid, controller: true }],
  };
}

/** Builds metadata with a fixed `name`, for a child that users refer to. */
export function buildNamedChildMetadata(owner: Owner, workload: Workload, name: string): Metadata {
  return { ...buildChildMetadata(owner, workload, name), name };
}

function buildPodTemplate(
  owner: Owner,
  workload: Workload,
  settings: Settings,
): { metadata: object; spec: Plain<V1PodSpec> } {
  const { labels, annotations } = buildLabelsAndAnnotations(owner, workload);
  return {
    metadata: buildPodMetadata(settings, workload.role, {
      labels,
      annotations: { ...annotations, ...workload.annotations, [ANNOTATIONS.keyPrefix]: workload.keyPrefix },
    }),
    spec: buildPodSpec(owner, workload, settings),
  };
}

/** A new pod is ready before an old one is terminated, and the grace period lets an old one finish its queries. */
export function buildDeployment(owner: Owner, workload: Workload, settings: Settings): Deployment {
  const { metadata: podMetadata, spec: pod } = buildPodTemplate(owner, workload, settings);
  const readinessProbe = {
    httpGet: { path: '/healthz', port: GRAPH_PORT },
    periodSeconds: 1,
    timeoutSeconds: 5,
    failureThreshold: 10,
  };
  const containers = pod.containers.map((container: Plain<V1Container>) => ({ ...container, readinessProbe }));
  const spec = {
    replicas: workload.podCount,
    revisionHistoryLimit: 1,
    selector: { matchLabels: buildSelector(owner, workload.name) },
    strategy: { rollingUpdate: { maxUnavailable: 0, maxSurge: '100%' } },
    template: {
      metadata: podMetadata,
      spec: { ...pod, containers, restartPolicy: 'Always', terminationGracePeriodSeconds: 3600 },
    },
  };
  const metadata = buildChildMetadata(owner, workload, 'deployment');
  metadata.annotations![ANNOTATIONS.hash] = computeFingerprint(spec);
  return { metadata, spec };
}

export function buildDisruptionBudget(owner: Owner, workload: Workload): KubeObject & { spec: object } {
  const selector = { matchLabels: buildSelector(owner, workload.name) };
  return {
    metadata: buildChildMetadata(owner, workload, 'disruption-budget'),
    spec: { selector, maxUnavailable: 1, unhealthyPodEvictionPolicy: 'AlwaysAllow' },
  };
}

export function buildService(owner: Owner, workload: Workload, name: string): KubeObject & { spec: object } {
  const spec = { selector: buildSelector(owner, workload.name), ports: [{ name: 'http', port: GRAPH_PORT }] };
  return { metadata: buildNamedChildMetadata(owner, workload, name), spec };
}

export function buildJob(owner: Owner, workload: Workload, settings: Settings): BatchJob {
  const template = buildPodTemplate(owner, workload, settings);
  return {
    metadata: buildChildMetadata(owner, workload, [template, workload.attempt]),
    // `backoffLimit` is effectively unlimited: the operator detects failures from pod status.
    spec: { parallelism: workload.podCount ?? 1, backoffLimit: 2 ** 31 - 1, template },
  };
}

/** Allows only the operator's API, traffic between a job's manager and workers, and the workload's own rules. */
export function buildPolicy(owner: Owner, workload: Workload, { operator, isOpenShift }: Settings): NetworkPolicy {
  const buildPeers = (role: PodRole): object[] => [{ podSelector: { matchLabels: buildSelector(owner, role) } }];
  const sandboxes = { podSelector: { matchLabels: { [LABELS.owner]: owner.metadata.uid, [LABELS.role]: 'sandbox' } } };
  const spec = {
    podSelector: { matchLabels: buildSelector(owner, workload.name) },
    policyTypes: ['Ingress', 'Egress'],
    ingress:
      workload.role === 'manager'
        ? [{ from: buildPeers('worker'), ports: buildTcpPorts(MANAGER_PORT) }]
        : (workload.ingress ?? []),
    egress: [
      { to: [buildPodPeer(operator.namespace, operator.podLabels)], ports: buildTcpPorts(API_PORT) },
      ...(workload.role === 'worker' ? [{ to: buildPeers('manager'), ports: buildTcpPorts(MANAGER_PORT) }] : []),
      ...(workload.sandboxes ? [{ to: [sandboxes], ports: buildTcpPorts(BRIDGE_PORT) }] : []),
      ...(workload.egress ?? []),
      ...(isOpenShift && workload.egress?.includes(DNS) ? [OPENSHIFT_DNS] : []),
    ],
  };
  const metadata = buildChildMetadata(owner, workload, 'policy');
  metadata.annotations![ANNOTATIONS.hash] = computeFingerprint(spec);
  return { metadata, spec };
}
