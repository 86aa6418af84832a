import { ValidationError } from '../../api/errors.ts';
import { API_VERSION, GROUP } from '../../api/v1alpha1/fields.ts';
import { buildApiPath, type KubeClient, KubeError, type KubeObject } from '../../kube/client.ts';

const ALLOW_TABLES_LABEL = `${GROUP}/allow-tables`;
/** The denial message of the policies in the chart's opt-in.yaml. */
const OPTED_IN_MARKER = 'The probed object has opted in.';

export type OptInKind = 'ConfigMap' | 'PersistentVolumeClaim' | 'Secret' | 'ServiceAccount';

/** No watch reports the label, so an object that is stalled with this error is polled. */
export class OptInRequiredError extends ValidationError {}

export function hasOptInLabel(object: { metadata?: { labels?: Record<string, string> } } | undefined): boolean {
  return object?.metadata?.labels?.[ALLOW_TABLES_LABEL] === 'true';
}

export function createOptInError(kind: OptInKind | 'Service', namespace: string, name: string): OptInRequiredError {
  return new OptInRequiredError(
    `${kind}NotAllowed`,
    `${kind} "${name}" must exist and opt in: kubectl label ${kind.toLowerCase()} -n ${namespace} ${name} ${ALLOW_TABLES_LABEL}=true`,
  );
}

/** Checks the label of an object that the operator may not read. Only the policy's denial counts as an opt-in. */
async function probeOptIn(kube: KubeClient, kind: OptInKind, namespace: string, name: string): Promise<boolean> {
  const probe = {
    apiVersion: API_VERSION,
    kind: 'DataTable',
    metadata: {
      generateName: 'opt-in-probe-',
      labels: { [`${GROUP}/probe-kind`]: kind },
      annotations: { [`${GROUP}/probe-name`]: name },
    },
    spec: { source: { inline: [] } },
  };
  try {
    await kube.request('POST', `${buildApiPath('DataTable', namespace)}?dryRun=All`, probe);
    return false;
  } catch (error) {
    if (error instanceof KubeError && error.message.endsWith(OPTED_IN_MARKER)) return true;
    throw error;
  }
}

/** Throws unless the object has opted in. An editor's kinds may name objects that the editor's RBAC does not cover. */
export async function requireOptIn(kube: KubeClient, kind: OptInKind, namespace: string, name: string): Promise<void> {
  const hasOptedIn =
    kind === 'Secret' || kind === 'ConfigMap'
      ? await probeOptIn(kube, kind, namespace, name)
      : hasOptInLabel(await kube.get<KubeObject>(kind, namespace, name));
  if (!hasOptedIn) throw createOptInError(kind, namespace, name);
}
