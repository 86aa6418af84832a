import { listWorkflowModels } from '../../agents/workflow/workflow.ts';
import { createStalledState } from '../../api/conditions.ts';
import type { ServingSpec } from '../../api/internal/protocol.ts';
import type { Resource } from '../../api/v1alpha1/kinds.ts';
import { ANNOTATIONS, isLive, LABELS, listOwnedBy } from '../../kube/cluster.ts';
import { assignmentKeys } from '../../store/keys.ts';
import { ignoreDamage, readRecord } from '../../store/record.ts';
import type { Context, Reconciler } from '../context.ts';
import { requireOptIn } from './opt-in.ts';

type Graph = Resource<'WorkflowGraph'>;

interface IngressRule {
  from?: { namespaceSelector?: { matchLabels?: Record<string, string> } }[];
}

const isServer = ({ metadata }: { metadata?: { labels?: Record<string, string> } }): boolean =>
  metadata?.labels?.[LABELS.role] === 'server';

/** Lists the Models that existing pods serve without a key. A stuck rollout keeps pods of an earlier spec running. */
async function listRunningAnonymousModels({ cluster, tenants }: Context, { metadata }: Graph): Promise<string[]> {
  const { namespace, uid } = metadata as { namespace: string; uid: string };
  const servers = [
    ...listOwnedBy(cluster.deployments, namespace, uid).map(({ spec }) => spec.template),
    // A terminating pod accepts no new connections.
    ...listOwnedBy(cluster.pods, namespace, uid).filter((pod) => isLive(pod) && !pod.metadata.deletionTimestamp),
  ].filter(isServer);
  const store = await tenants.getStore(namespace, uid);
  const keyPrefixes = new Set(servers.map((server) => server.metadata!.annotations![ANNOTATIONS.keyPrefix]!));
  const specs = await Promise.all(
    [...keyPrefixes].map((keyPrefix) => ignoreDamage(readRecord<ServingSpec>(store, assignmentKeys.spec(keyPrefix)))),
  );
  return specs.flatMap((spec) => (spec && !spec.key ? Object.keys(spec.models) : []));
}

/** Edits the stored policy, because the reconciler leaves it unchanged when the spec is invalid or an input is missing. */
async function removeClientNamespaces({ cluster }: Context, { metadata }: Graph): Promise<void> {
  const { namespace, uid } = metadata as { namespace: string; uid: string };
  const isOwnNamespace = ({ namespaceSelector }: NonNullable<IngressRule['from']>[number]): boolean =>
    namespaceSelector?.matchLabels?.['kubernetes.io/metadata.name'] === namespace;
  const hasOtherClients = ({ from = [] }: IngressRule): boolean =>
    from.some(isOwnNamespace) && !from.every(isOwnNamespace);
  for (const policy of listOwnedBy(cluster.policies, namespace, uid).filter(isServer)) {
    const { ingress = [] } = policy.spec as { ingress?: IngressRule[] };
    if (!ingress.some(hasOtherClients)) continue;
    await cluster.kube.replace('NetworkPolicy', {
      metadata: { ...policy.metadata, annotations: { ...policy.metadata.annotations, [ANNOTATIONS.hash]: '' } },
      spec: {
        ...policy.spec,
        ingress: ingress.map((rule) =>
          hasOtherClients(rule) ? { ...rule, from: rule.from!.filter(isOwnNamespace) } : rule,
        ),
      },
    });
  }
}

/**
 * Wraps the WorkflowGraph reconciler. Other namespaces are admitted only while every Model that is served without a key
 * sets `allowAnonymousServing`, and the Secrets that `serve` names must have opted in.
 */
export function withServingAccess(reconcile: Reconciler<'WorkflowGraph'>): Reconciler<'WorkflowGraph'> {
  return async (context, graph) => {
    const namespace = graph.metadata.namespace!;
    const { serve } = graph.spec;
    const models = context.cluster.resources.Model;
    const lacksConsent = (name: string): boolean => !models.get(namespace, name)?.spec.allowAnonymousServing;
    const deniedModel =
      serve.anonymous && serve.replicas ? listWorkflowModels(graph.spec).find(lacksConsent) : undefined;
    const isRestricted =
      deniedModel !== undefined || (await listRunningAnonymousModels(context, graph)).some(lacksConsent);
    if (isRestricted) await removeClientNamespaces(context, graph);
    // Otherwise an editor could test guesses of any Secret's value against the endpoint, or serve with any certificate.
    for (const name of [serve.anonymous ? undefined : serve.apiKeySecretRef?.name, serve.tls?.secretName]) {
      if (name && serve.replicas) await requireOptIn(context.cluster.kube, 'Secret', namespace, name);
    }
    if (!isRestricted || serve.clientNamespaces.every((client) => client === namespace))
      return reconcile(context, graph);

    const result = await reconcile(context, {
      ...graph,
      spec: { ...graph.spec, serve: { ...serve, clientNamespaces: [] } },
    });
    // A missing Model is already reported, and so is the rollout that replaces anonymous pods.
    if (deniedModel === undefined || !models.get(namespace, deniedModel)) return result;
    const message =
      `Only namespace ${namespace} is served, because Model "${deniedModel}" does not allow anonymous requests from ` +
      `serve.clientNamespaces. Unset serve.anonymous, or have the Model's owner run: ` +
      `kubectl patch model.apwa.dev -n ${namespace} ${deniedModel} --type=merge -p '{"spec":{"allowAnonymousServing":true}}'`;
    return { ...result, state: createStalledState({ reason: 'AnonymousServingNotAllowed', message }) };
  };
}
