import { ACCOUNTS, AUDIENCE, TOKEN_HEADER } from '../operator/api/internal/protocol.ts';
import { buildApiPath, KubeClient } from '../operator/kube/client.ts';
import { isLive, LABELS, type Pod } from '../operator/kube/cluster.ts';
import { HttpStore, OperatorClient } from '../operator/store/http.ts';
import { signalContainer } from './cluster/control.ts';
import { OPERATOR_NAMESPACE, waitUntil } from './harness.ts';

export const kube = new KubeClient();
const SERVICES_PATH = buildApiPath('Service', OPERATOR_NAMESPACE);

export async function listPods(namespace: string, labelSelector: string): Promise<Pod[]> {
  const path = `${buildApiPath('Pod', namespace)}?labelSelector=${encodeURIComponent(labelSelector)}`;
  return (await kube.request<{ items: Pod[] }>('GET', path)).items;
}

function running(namespace: string, selector: string): Promise<Pod> {
  const runs = (pod: Pod): unknown =>
    isLive(pod) && !pod.metadata.deletionTimestamp && pod.status?.containerStatuses?.[0]?.state?.running;
  return waitUntil(`a running pod with ${selector}`, async () => (await listPods(namespace, selector)).find(runs));
}

export const waitForPod = (namespace: string, role: string): Promise<Pod> =>
  running(namespace, `${LABELS.role}=${role}`);
export const waitForOperatorPod = (): Promise<Pod> => running(OPERATOR_NAMESPACE, 'app.kubernetes.io/name=apwa');

export function signalPod(pod: Pod, name: NodeJS.Signals): Promise<void> {
  return signalContainer(pod.status!.containerStatuses![0]!.containerID!.replace('containerd://', ''), name);
}

/** A token such as the kubelet gives this pod, or without a pod, such as the CLI mints for a viewer. */
export async function createToken(namespace: string, pod?: Pod, audience: string = AUDIENCE): Promise<string> {
  const account = pod ? ACCOUNTS.pods : ACCOUNTS.viewer;
  await kube.ensureServiceAccount(namespace, account);
  const boundObjectRef = pod && { kind: 'Pod', name: pod.metadata.name };
  const path = `${buildApiPath('ServiceAccount', namespace, account)}/token`;
  const spec = { audiences: [audience], boundObjectRef };
  return (await kube.request<{ status: { token: string } }>('POST', path, { spec })).status.token;
}

function send(token: string, method: string, path: string, body?: string): ReturnType<KubeClient['send']> {
  return kube.send(method, `${SERVICES_PATH}/https:apwa:api/proxy${path}`, {
    headers: { [TOKEN_HEADER]: token },
    body,
  });
}

/** The HTTP status with which the operator responds. */
export async function sendApiRequest(
  token: string,
  method: string,
  path: string,
  body?: object,
): Promise<number | undefined> {
  return (await send(token, method, `/v1/${path}`, JSON.stringify(body))).resume().statusCode;
}

/** The namespace's store, to read. */
export async function openStore(namespace: string): Promise<HttpStore> {
  const token = await createToken(namespace);
  const client = new OperatorClient(async (method, path) => {
    const body = await send(token, method, path);
    return { status: body.statusCode!, body };
  }, 60_000);
  return new HttpStore(client);
}

export const METRICS = `${SERVICES_PATH}/apwa:metrics/proxy/metrics`;
