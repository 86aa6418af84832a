import { isIP } from 'node:net';
import { ValidationError } from '../../api/errors.ts';
import type { EgressRule } from '../../api/v1alpha1/fields.ts';
import type { PostgresConnection } from '../../api/v1alpha1/table.ts';
import type { Context } from '../context.ts';
import { containsRange, formatHostRange } from '../workloads/egress-ranges.ts';
import {
  buildDeclaredEgress,
  buildInternetEgress,
  buildPublicEgress,
  buildTcpPorts,
  DNS,
  type Route,
  type RouteRules,
} from '../workloads/egress.ts';
import { createOptInError, hasOptInLabel } from './opt-in.ts';

/** An egress rule whose ports may be a Service's named target ports. */
type Destination = Omit<EgressRule, 'ports'> & { ports: (number | string)[] };

function coversPeer({ cidr, namespaceName, podLabels = {} }: Partial<EgressRule>, destination: Destination): boolean {
  if (destination.cidr !== undefined) return cidr !== undefined && containsRange(cidr, destination.cidr);
  return (
    namespaceName === destination.namespaceName &&
    Object.entries(podLabels).every(([key, value]) => destination.podLabels?.[key] === value)
  );
}

function isAllowed(allowlist: Partial<EgressRule>[], destination: Destination): boolean {
  const entries = allowlist.filter((entry) => coversPeer(entry, destination));
  return destination.ports.every((port) => entries.some(({ ports }) => ports?.includes(port as number) ?? true));
}

function requireAllowed(allowlist: Partial<EgressRule>[], destination: Destination, subject: string): void {
  if (isAllowed(allowlist, destination)) return;
  // Only an entry without ports covers a named port.
  const ports = destination.ports.every(Number.isInteger) ? destination.ports : undefined;
  throw new ValidationError(
    'EgressNotAllowed',
    `${subject} is outside the chart's caps.editorEgress. To allow it, an administrator adds the entry ${JSON.stringify({ ...destination, ports })}.`,
  );
}

function requireRulesAllowed(allowlist: Partial<EgressRule>[], rules: EgressRule[] = []): void {
  for (const [index, rule] of rules.entries()) requireAllowed(allowlist, rule, `network.egress[${index}]`);
}

function isPublicRange(cidr: string, clusterRanges: string[]): boolean {
  return buildInternetEgress(clusterRanges).to.some(
    ({ ipBlock }) => containsRange(ipBlock.cidr, cidr) && !ipBlock.except.some((range) => containsRange(range, cidr)),
  );
}

/**
 * Resolves the route for a URL in a DataTable or an export. An editor may reach public addresses, Services of the same
 * namespace that have opted in, and the destinations in `caps.editorEgress`.
 */
export async function resolveEditorRoute(
  { egressResolver, settings }: Pick<Context, 'egressResolver' | 'settings'>,
  namespace: string,
  url: string,
  network: { egress?: EgressRule[] } | undefined,
): Promise<Route> {
  const { editorEgress } = settings.caps;
  const { clusterRanges } = settings.sandboxes;
  const route = await egressResolver.resolveRoute(namespace, url, network, clusterRanges);
  const { host, port, service } = route.target;
  requireRulesAllowed(editorEgress, network?.egress);
  if (isIP(host) && !isPublicRange(formatHostRange(host), clusterRanges)) {
    requireAllowed(editorEgress, { cidr: formatHostRange(host), ports: [port] }, `The private address ${host}`);
  }
  if (service) {
    const { namespace: namespaceName, name } = service.metadata!;
    const pods = { namespaceName, podLabels: service.spec!.selector, ports: [port] };
    if (namespaceName !== namespace) requireAllowed(editorEgress, pods, `Service ${namespaceName}/${name}`);
    else if (!hasOptInLabel(service) && !isAllowed(editorEgress, pods))
      throw createOptInError('Service', namespace, name!);
  }
  return route;
}

/** The operator cannot read the connection string, so the manifest's `host` and `port` determine the rules. */
export async function resolvePostgresRoute(
  context: Pick<Context, 'egressResolver' | 'settings'>,
  namespace: string,
  { host, port, network }: PostgresConnection,
): Promise<RouteRules> {
  if (host)
    return resolveEditorRoute(
      context,
      namespace,
      `postgresql://${isIP(host) === 6 ? `[${host}]` : host.toLowerCase()}:${port}`,
      network,
    );
  const { caps, sandboxes } = context.settings;
  const declaredRules = (network?.egress ?? []).map(buildDeclaredEgress);
  requireRulesAllowed(caps.editorEgress, network?.egress);
  return {
    rules: [DNS, buildPublicEgress(port, sandboxes.clusterRanges), ...declaredRules],
    hint: `The NetworkPolicy allows public addresses on port ${port}. For a Service, a private address or another port, set postgres.host and postgres.port.`,
  };
}

/** The rules with which a workload identity is exchanged for credentials, at a public or a node-local token service. */
export function buildIdentityEgress({ settings }: Pick<Context, 'settings'>): Route['rules'] {
  return [
    buildPublicEgress(443, settings.sandboxes.clusterRanges),
    ...settings.identityEgress.map(({ cidr, ports }) => ({
      to: [{ ipBlock: { cidr } }],
      ports: buildTcpPorts(...ports),
    })),
  ];
}
