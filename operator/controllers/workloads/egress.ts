import { BlockList, isIP } from 'node:net';
import type { V1Service } from '@kubernetes/client-node';
import { ValidationError } from '../../api/errors.ts';
import type { EgressRule } from '../../api/v1alpha1/fields.ts';
import { TtlCache } from '../../common/ttl-cache.ts';
import type { KubeClient } from '../../kube/client.ts';
import {
  containsRange,
  formatHostRange,
  IPV4_MAPPED_RANGE,
  isLinkLocal,
  LINK_LOCAL_RANGES,
  parseRange,
} from './egress-ranges.ts';

/** One rule of a NetworkPolicy's egress. */
export interface Egress {
  to?: object[];
  ports: { protocol: 'TCP' | 'UDP'; port: number | string }[];
}

export interface Route {
  rules: Egress[];
  /** The hint to show if a connection fails. */
  hint: string;
  /** What the rules allow. With a `service`, `port` is the target port of its pods. */
  target: { host: string; port: number | string; service?: V1Service };
}

export type RouteRules = Pick<Route, 'rules' | 'hint'>;

const RESERVED_RANGES = {
  '0.0.0.0/0': [
    '0.0.0.0/8',
    '10.0.0.0/8',
    '100.64.0.0/10',
    '127.0.0.0/8',
    '169.254.0.0/16',
    '172.16.0.0/12',
    '192.0.0.0/24',
    '192.168.0.0/16',
    '198.18.0.0/15',
    '224.0.0.0/3',
  ],
  '2000::/3': ['2002::/16'],
};

// Allows any destination, because a cluster's resolver may be a Service, a node-local cache or the node itself.
export const DNS: Egress = {
  ports: [
    { protocol: 'UDP', port: 53 },
    { protocol: 'TCP', port: 53 },
  ],
};

const LOOPBACK = new BlockList();
LOOPBACK.addSubnet('127.0.0.0', 8);
LOOPBACK.addAddress('0.0.0.0');
LOOPBACK.addSubnet('::', 127, 'ipv6');

export const buildTcpPorts = (...ports: (number | string)[]): Egress['ports'] =>
  ports.map((port) => ({ protocol: 'TCP', port }));

export function buildPodPeer(namespace: string, matchLabels: Record<string, string> = {}): object {
  return {
    namespaceSelector: { matchLabels: { 'kubernetes.io/metadata.name': namespace } },
    podSelector: { matchLabels },
  };
}

export function buildPublicEgress(port: number, clusterRanges: string[]): Egress {
  return { to: buildInternetEgress(clusterRanges).to, ports: buildTcpPorts(port) };
}

// Azure's host agent and Teredo tunnels have addresses in public ranges.
const EXCLUDED_PUBLIC_RANGES = ['168.63.129.16/32', '2001::/32'];

/** Allows every TCP port of public addresses. Kubernetes requires each `except` range to lie within its `cidr`. */
export function buildInternetEgress(clusterRanges: string[]): {
  to: { ipBlock: { cidr: string; except: string[] } }[];
  ports: object[];
} {
  const blocks = Object.entries(RESERVED_RANGES).map(([cidr, except]) => {
    const blockPattern = cidr.includes(':') ? /^[23][0-9a-f]{3}:/i : /^\d+\./;
    const extraRanges = [...EXCLUDED_PUBLIC_RANGES, ...clusterRanges].filter((range) => blockPattern.test(range));
    return { ipBlock: { cidr, except: [...except, ...extraRanges] } };
  });
  return { to: blocks, ports: [{ protocol: 'TCP' }] };
}

function validateRange(cidr: string, subject: string): void {
  if (isLinkLocal(cidr)) {
    throw new ValidationError(
      'LinkLocalAddress',
      `${subject} is link-local. Such addresses serve the node's credentials, so they are never allowed.`,
    );
  }
  // Network plugins differ in whether they read a mapped range as IPv4, which would bypass the IPv4 checks.
  if (containsRange(IPV4_MAPPED_RANGE, cidr)) {
    throw new ValidationError('InvalidNetwork', `${subject} is an IPv4-mapped IPv6 address. Write it as IPv4.`);
  }
}

/** Builds the rule for an entry of `network.egress`, without the link-local ranges that its `cidr` contains. */
export function buildDeclaredEgress({ cidr, namespaceName, podLabels, ports }: EgressRule): Egress {
  if (cidr === undefined) return { to: [buildPodPeer(namespaceName!, podLabels)], ports: buildTcpPorts(...ports) };
  if (!parseRange(cidr)) {
    throw new ValidationError('InvalidNetwork', `network.egress has "${cidr}". Use a range such as 10.2.0.0/16.`);
  }
  validateRange(cidr, `The network.egress range ${cidr}`);
  const except = LINK_LOCAL_RANGES.filter((range) => containsRange(cidr, range));
  return { to: [{ ipBlock: except.length ? { cidr, except } : { cidr } }], ports: buildTcpPorts(...ports) };
}

function parseAddress(url: string): { host: string; port: number } {
  const parsed = URL.parse(url);
  if (!parsed) throw new ValidationError('InvalidURL', 'The URL cannot be parsed. Check its host and port.');
  const host = parsed.hostname.replace(/^\[|\]$|\.$/g, '');
  if (/(^|\.)localhost$/.test(host) || (isIP(host) && LOOPBACK.check(host, isIP(host) === 6 ? 'ipv6' : 'ipv4'))) {
    throw new ValidationError(
      'LoopbackURL',
      `In a cluster, ${host} is the pod itself. Use a Service, such as http://NAME.NAMESPACE.svc:PORT, or a public URL.`,
    );
  }
  if (isIP(host)) validateRange(formatHostRange(host), `The URL's host ${host}`);
  return { host, port: Number(parsed.port) || (parsed.protocol === 'https:' ? 443 : 80) };
}

/** Parses the Service that `host` may refer to. `isCertain` is false for `a.b`, which may also be a public domain. */
export function parseServiceHost(
  host: string,
  namespace: string,
): { name: string; namespace: string; isCertain: boolean } | undefined {
  if (isIP(host)) return undefined;
  const labels = host.split('.');
  const svcIndex = labels.indexOf('svc', 2);
  if (svcIndex === 2 || svcIndex === 3) {
    return {
      name: labels[svcIndex - 2]!,
      namespace: labels[svcIndex - 1]!,
      isCertain: /^$|\.local$/.test(host.split('.svc')[1]!),
    };
  }
  if (labels.length > 2) return undefined;
  return { name: labels[0]!, namespace: labels[1] ?? namespace, isCertain: labels.length === 1 };
}

/** Builds the egress rules for a URL: an IP literal, a Service's pods, or else public addresses. */
export function buildRoute(
  host: string,
  port: number,
  service: V1Service | undefined,
  clusterRanges: string[] = [],
): Route {
  if (isIP(host)) {
    return {
      rules: [{ to: [{ ipBlock: { cidr: formatHostRange(host) } }], ports: buildTcpPorts(port) }],
      target: { host, port },
      hint:
        `The NetworkPolicy allows ${host} on port ${port}. If that is a Service's address, use its name, ` +
        `or add network.egress: [{namespaceName: NAMESPACE, ports: [PORT]}].`,
    };
  }
  const { selector, ports } = service?.spec ?? {};
  if (service && selector) {
    const { namespace, name } = service.metadata!;
    const targetPort = ports?.find((servicePort) => servicePort.port === port)?.targetPort ?? port;
    return {
      rules: [DNS, { to: [buildPodPeer(namespace!, selector)], ports: buildTcpPorts(targetPort) }],
      target: { host, port: targetPort, service },
      hint:
        `The NetworkPolicy allows the pods of Service ${namespace}/${name} on port ${targetPort}. ` +
        `Check that they are ready, and that their own policies admit this namespace.`,
    };
  }
  return {
    rules: [DNS, buildPublicEgress(port, clusterRanges)],
    target: { host, port },
    hint:
      `The NetworkPolicy allows only public addresses on port ${port}. If ${host} has a private address, ` +
      `add network.egress: [{cidr: ADDRESS/32, ports: [${port}]}].`,
  };
}

/** Services are not watched, so an object that waits for one is requeued at this interval. */
export const SERVICE_RECHECK_MS = 5000;

export class ServiceNotFoundError extends ValidationError {}

export class EgressResolver {
  readonly #kube: KubeClient;
  readonly #services = new TtlCache<V1Service | undefined>(SERVICE_RECHECK_MS / 2);

  constructor(kube: KubeClient) {
    this.#kube = kube;
  }

  /** `clusterRanges` are excluded from the public addresses that a host name may resolve to. */
  async resolveRoute(
    namespace: string,
    url: string,
    network: { egress?: EgressRule[] } | undefined,
    clusterRanges: string[] = [],
  ): Promise<Route> {
    const { host, port } = parseAddress(url);
    const declaredRules = (network?.egress ?? []).map(buildDeclaredEgress);
    const serviceRef = parseServiceHost(host, namespace);
    const path = `${serviceRef?.namespace}/${serviceRef?.name}`;
    const service =
      serviceRef &&
      (await this.#services.get(path, () => this.#kube.get('Service', serviceRef.namespace, serviceRef.name)));
    if (serviceRef?.isCertain && !service && declaredRules.length === 0) {
      throw new ServiceNotFoundError('ServiceNotFound', `There is no Service ${path}. Create it, or correct the URL.`);
    }
    const route = buildRoute(host, port, service, clusterRanges);
    return { ...route, rules: [...route.rules, ...declaredRules] };
  }
}
