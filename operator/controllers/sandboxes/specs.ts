import type { V1Container, V1PodSpec, V1ResourceRequirements, V1VolumeMount } from '@kubernetes/client-node';
import { ValidationError } from '../../api/errors.ts';
import { ACCOUNTS } from '../../api/internal/protocol.ts';
import { BRIDGE_PORT, PROBE_PORTS } from '../../api/internal/sandbox.ts';
import type { CapabilitySpec } from '../../api/v1alpha1/capability.ts';
import { parseDurationMs } from '../../api/v1alpha1/fields.ts';
import { computeFingerprint } from '../../common/json.ts';
import { ANNOTATIONS, type BatchJob, LABELS, type NetworkPolicy } from '../../kube/cluster.ts';
import type { Settings } from '../context.ts';
import { buildDeclaredEgress, buildInternetEgress, buildPodPeer, buildTcpPorts, DNS } from '../workloads/egress.ts';
import {
  buildChildMetadata,
  buildLabelsAndAnnotations,
  buildPodMetadata,
  buildSelector,
  getSchedulingSettings,
  hardenPodSpec,
  OPENSHIFT_DNS,
  type Owner,
} from '../workloads/specs.ts';

/**
 * An entry of `allowed` is a repository, an exact image, or a prefix that ends in "/". `acme/x` does not match
 * `acme/xy`.
 */
export function requireAllowedImage(image: string, allowed: string[]): void {
  const repository = image.replace(/(:[\w.-]+)?(@.*)?$/, '');
  const matchesImage = (entry: string): boolean =>
    entry.endsWith('/') ? image.startsWith(entry) : [image, repository].includes(entry);
  if (allowed.length && !allowed.some(matchesImage)) {
    throw new ValidationError('ImageNotAllowed', `The administrator allows only these images: ${allowed.join(', ')}.`);
  }
}

export const CONTAINERS = { isolation: 'isolation', tools: 'tools', bridge: 'bridge' };

/** The bridge's directory, both in apwa's image and in a Capability's container. */
const BRIDGE_DIRECTORY = '/.apwa';
export const BRIDGE_SCRIPT = `${BRIDGE_DIRECTORY}/bridge.sh`;
const SHELL = [`${BRIDGE_DIRECTORY}/busybox`, 'sh'];
const COPY_MOUNT = { name: 'bridge', mountPath: '/copy' };
const WORKSPACE = '/workspace';
const BRIDGE_RESOURCES = { requests: { cpu: '10m', memory: '8Mi' }, limits: { cpu: '1', memory: '64Mi' } };

type BridgeArguments = (string | number)[];

/** The bridge.sh arguments that verify the pod's NetworkPolicy and then run any arguments that follow. */
const buildIsolationArguments = ({ operator }: Settings): BridgeArguments => [
  'isolate',
  operator.address,
  PROBE_PORTS.control,
  PROBE_PORTS.canary,
];

function buildBridgeContainer(
  name: string,
  bridgeArguments: BridgeArguments,
  { image, imagePullPolicy }: Settings,
  ...volumeMounts: V1VolumeMount[]
): V1Container {
  const command = [...SHELL, BRIDGE_SCRIPT, ...bridgeArguments.map(String)];
  return { name, image, imagePullPolicy, command, resources: BRIDGE_RESOURCES, volumeMounts };
}

/** Embeds `script` in the command, so that its version matches this operator and not the Capability's image. */
function buildInlineBridgeCommand(script: string): string[] {
  const startCommand = `printf %s "$0" >/tmp/.apwa.sh && exec ${SHELL.join(' ')} /tmp/.apwa.sh "$@"`;
  // Kubernetes expands $(NAME) in a command, and reads $$ as $.
  return [...SHELL, '-c', startCommand, script.replace(/^ *(#.*\n)?/gm, '').replaceAll('$', '$$$$')];
}

/**
 * Drops a default limit for any resource that the Capability requests, which could exceed it. Memory always has a
 * limit.
 */
function buildResources({ resources }: CapabilitySpec, defaults: V1ResourceRequirements): V1ResourceRequirements {
  const limits = Object.entries(defaults.limits ?? {}).filter(([name]) => !resources?.requests?.[name]);
  const { memory } = resources?.requests ?? {};
  return {
    // Without a request, Kubernetes reserves the whole limit, such as all the disk that a sandbox may use.
    requests: { 'ephemeral-storage': '0', ...defaults.requests, ...resources?.requests },
    limits: { ...Object.fromEntries(limits), ...(memory && { memory }), ...resources?.limits },
  };
}

function buildEnvironment({ env = [] }: CapabilitySpec): V1Container['env'] {
  const variables = env.map(({ name, value, secretKeyRef }) =>
    secretKeyRef ? { name, valueFrom: { secretKeyRef } } : { name, value },
  );
  return [...(env.some(({ name }) => name === 'HOME') ? [] : [{ name: 'HOME', value: '/tmp' }]), ...variables];
}

const buildEmptyDirVolumes = (...names: string[]): V1PodSpec['volumes'] =>
  names.map((name) => ({ name, emptyDir: {} }));

/**
 * The Capability's server starts only after the bridge has verified isolation. An image without BusyBox gets it from
 * an init container. An entry point cannot be wrapped, so an HTTP server's bridge runs in a separate container.
 */
function buildSandboxContainers(
  spec: CapabilitySpec,
  id: string,
  logMode: 'keep' | 'drop',
  settings: Settings,
): Pick<V1PodSpec, 'initContainers' | 'containers' | 'volumes'> {
  const { command, port, args } = spec.mcp;
  const isolationArguments = settings.sandboxes.requireIsolation ? buildIsolationArguments(settings) : [];
  const workspace = { name: 'workspace', mountPath: WORKSPACE };
  const toolsContainer = {
    name: CONTAINERS.tools,
    image: spec.image,
    env: buildEnvironment(spec),
    resources: buildResources(spec, settings.resources.sandbox),
    volumeMounts: [workspace, { name: 'tmp', mountPath: '/tmp' }],
  };
  const volumes = buildEmptyDirVolumes('workspace', 'tmp');
  if (!command) {
    const bridgeContainer = buildBridgeContainer(
      CONTAINERS.bridge,
      ['http', BRIDGE_PORT, id, port!],
      settings,
      workspace,
    );
    const containers = [{ ...toolsContainer, args }, bridgeContainer];
    return {
      initContainers: [buildBridgeContainer(CONTAINERS.isolation, isolationArguments, settings)],
      containers,
      volumes,
    };
  }
  const serveArguments = ['stdio', `${BRIDGE_PORT}`, id, logMode, ...command];
  if (spec.hasBusyBox) {
    const wrappedCommand = [
      ...buildInlineBridgeCommand(settings.bridge),
      ...isolationArguments.map(String),
      ...serveArguments,
    ];
    return { containers: [{ ...toolsContainer, command: wrappedCommand, workingDir: WORKSPACE }], volumes };
  }
  const initContainer = buildBridgeContainer(
    CONTAINERS.isolation,
    ['copy', COPY_MOUNT.mountPath, ...isolationArguments],
    settings,
    COPY_MOUNT,
  );
  const volumeMounts = [
    ...toolsContainer.volumeMounts,
    { name: COPY_MOUNT.name, mountPath: BRIDGE_DIRECTORY, readOnly: true },
  ];
  return {
    initContainers: [initContainer],
    containers: [
      { ...toolsContainer, command: [...SHELL, BRIDGE_SCRIPT, ...serveArguments], workingDir: WORKSPACE, volumeMounts },
    ],
    volumes: buildEmptyDirVolumes('workspace', 'tmp', COPY_MOUNT.name),
  };
}

// A fallback that deletes a finished Job while the operator is down.
const TTL_SECONDS = 600;

/** The sandboxes of one Capability in one run or inspection. They share only a NetworkPolicy. */
export interface SandboxGroup {
  owner: Owner;
  keyPrefix: string;
  capability: string;
  spec: CapabilitySpec;
}

export function getSandboxWorkload({ keyPrefix, capability }: SandboxGroup): { role: 'sandbox'; name: string } {
  return { role: 'sandbox', name: `sandbox-${computeFingerprint([keyPrefix, capability], 12)}` };
}

export function buildSandbox(group: SandboxGroup, id: string, settings: Settings): BatchJob {
  const workload = getSandboxWorkload(group);
  // A server's log can quote a row, so it is kept only for an inspection, which sees no rows.
  const logMode = group.owner.kind === 'Capability' ? 'keep' : 'drop';
  const { labels, annotations } = buildLabelsAndAnnotations(group.owner, workload);
  const podMetadata = { labels: { ...labels, [LABELS.sandbox]: id }, annotations };
  const pod = hardenPodSpec(
    {
      restartPolicy: 'Never',
      terminationGracePeriodSeconds: 1,
      serviceAccountName: ACCOUNTS.pods,
      runtimeClassName: group.spec.runtimeClassName,
      ...getSchedulingSettings(settings, 'sandbox'),
      ...buildSandboxContainers(group.spec, id, logMode, settings),
    },
    settings,
  );
  return {
    metadata: { ...buildChildMetadata(group.owner, workload, id), ...podMetadata },
    spec: {
      backoffLimit: 0,
      activeDeadlineSeconds: Math.max(1, Math.ceil(parseDurationMs(group.spec.deadline) / 1000)),
      ttlSecondsAfterFinished: TTL_SECONDS,
      template: { metadata: buildPodMetadata(settings, 'sandbox', podMetadata), spec: pod },
    },
  };
}

/**
 * Allows ingress only from the owner's `client` pods. It has no owner reference, because garbage collection would
 * delete it while its pods were still running, which would leave their egress unrestricted.
 */
export function buildSandboxPolicy(group: SandboxGroup, client: string, settings: Settings): NetworkPolicy {
  const { operator, sandboxes } = settings;
  const { internet, egress = [] } = group.spec.network ?? {};
  const workload = getSandboxWorkload(group);
  const needsDns = internet || egress.some(({ namespaceName }) => namespaceName);
  const spec = {
    podSelector: { matchLabels: buildSelector(group.owner, workload.name) },
    policyTypes: ['Ingress', 'Egress'],
    ingress: [
      {
        from: [{ podSelector: { matchLabels: buildSelector(group.owner, client) } }],
        ports: buildTcpPorts(BRIDGE_PORT),
      },
    ],
    egress: [
      { to: [buildPodPeer(operator.namespace, operator.podLabels)], ports: buildTcpPorts(PROBE_PORTS.control) },
      ...(needsDns && sandboxes.dns.length ? [{ ...DNS, to: sandboxes.dns }] : []),
      ...(needsDns && settings.isOpenShift ? [OPENSHIFT_DNS] : []),
      ...(internet ? [buildInternetEgress(sandboxes.clusterRanges)] : []),
      ...egress.map(buildDeclaredEgress),
    ],
  };
  const { ownerReferences: _ownerReferences, ...metadata } = buildChildMetadata(group.owner, workload, 'policy');
  metadata.annotations![ANNOTATIONS.hash] = computeFingerprint(spec);
  return { metadata, spec };
}

/** Builds a Job that succeeds only if the cluster enforces its NetworkPolicy. */
export function buildIsolationCheck(
  metadata: { namespace: string; name: string },
  settings: Settings,
): { policy: NetworkPolicy; job: BatchJob } {
  const { operator } = settings;
  const labels = { 'apwa.dev/isolation-check': metadata.name };
  const egress = [
    { to: [buildPodPeer(operator.namespace, operator.podLabels)], ports: buildTcpPorts(PROBE_PORTS.control) },
  ];
  const containers = [buildBridgeContainer('probe', buildIsolationArguments(settings), settings)];
  const template = {
    metadata: buildPodMetadata(settings, 'sandbox', { labels }),
    spec: hardenPodSpec(
      { ...getSchedulingSettings(settings, 'sandbox'), restartPolicy: 'Never', containers },
      settings,
    ),
  };
  return {
    policy: { metadata, spec: { podSelector: { matchLabels: labels }, policyTypes: ['Ingress', 'Egress'], egress } },
    job: { metadata, spec: { backoffLimit: 0, ttlSecondsAfterFinished: 300, template } },
  };
}
