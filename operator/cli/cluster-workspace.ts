import { ApwaError, ValidationError } from '../api/errors.ts';
import { ACCOUNTS, AUDIENCE, OPERATOR_SERVICE, TOKEN_HEADER } from '../api/internal/protocol.ts';
import { GROUP } from '../api/v1alpha1/fields.ts';
import { type Kind, KINDS, type Resource } from '../api/v1alpha1/kinds.ts';
import { TtlCache } from '../common/ttl-cache.ts';
import { buildApiPath, ignoreStatusCode, KubeClient, KubeError, type KubeObject } from '../kube/client.ts';
import { Informer } from '../kube/informer.ts';
import { HttpStore, OperatorClient, type OperatorTransport } from '../store/http.ts';
import { checkProxyResponse } from './proxy-failure.ts';
import type { TargetFlags, Workspace } from './workspace.ts';

// The shortest token lifetime that the API server allows.
const TOKEN_SECONDS = 600;
const RETRY_TIMEOUT_MS = 30_000;

const createNotInstalledError = (): ApwaError =>
  new ApwaError('NotInstalled', 'apwa is not installed in this cluster. Install its Helm chart.');

async function requestToken(kube: KubeClient, account: string): Promise<string> {
  const path = `${buildApiPath('ServiceAccount', kube.namespace, account)}/token`;
  const request = { spec: { audiences: [AUDIENCE], expirationSeconds: TOKEN_SECONDS } };
  const createToken = (): Promise<{ status: { token: string } }> =>
    kube.request<{ status: { token: string } }>('POST', path, request).catch((error: unknown) => {
      if (!(error instanceof KubeError) || error.status !== 403) throw error;
      throw new ValidationError(
        'Forbidden',
        `This command needs the ClusterRole ${account} or edit in namespace ${kube.namespace}. Ask an administrator to run: ` +
          `kubectl create rolebinding NAME -n ${kube.namespace} --clusterrole ${account} --user USER`,
      );
    });
  const tokenRequest = await ignoreStatusCode(404, createToken());
  if (tokenRequest) return tokenRequest.status.token;
  await kube.ensureServiceAccount(kube.namespace, account);
  return (await createToken()).status.token;
}

/** The chart records the operator's namespace on the CRDs, which every user may read. */
async function getProxyPath(kube: KubeClient): Promise<string> {
  const crd = await kube.get<KubeObject>('CustomResourceDefinition', undefined, `${KINDS.AgentJob.plural}.${GROUP}`);
  const namespace = crd?.metadata.annotations?.[`${GROUP}/operator-namespace`];
  if (!namespace) throw createNotInstalledError();
  return `${buildApiPath('Service', namespace)}/https:${OPERATOR_SERVICE}:api/proxy`;
}

/** Reaches the store through the API server, with a token that the user's RBAC lets them create. */
function createProxyTransport(kube: KubeClient, account: string): OperatorTransport {
  const credentials = new TtlCache<[string, string]>((TOKEN_SECONDS / 2) * 1000);
  return async (method, path, body) => {
    const [token, proxy] = await credentials.get(account, () =>
      Promise.all([requestToken(kube, account), getProxyPath(kube)]),
    );
    const response = await kube.send(method, proxy + path, { headers: { [TOKEN_HEADER]: token }, body });
    // The operator's own 404 has no body. This one is the API server's, for a Service that is gone.
    if (response.statusCode === 404 && response.headers['content-type']) {
      response.resume();
      throw createNotInstalledError();
    }
    return { status: response.statusCode!, body: await checkProxyResponse(response) };
  };
}

export class ClusterWorkspace implements Workspace {
  readonly kube: KubeClient;
  readonly title: string;
  readonly operator: OperatorClient;
  readonly store: HttpStore;

  constructor(target: TargetFlags, access: 'viewer' | 'editor') {
    this.kube = new KubeClient(target);
    this.title = `namespace ${this.kube.namespace}`;
    this.operator = new OperatorClient(createProxyTransport(this.kube, ACCOUNTS[access]), RETRY_TIMEOUT_MS);
    this.store = new HttpStore(this.operator);
  }

  async list<K extends Kind>(kind: K): Promise<Resource<K>[]> {
    return (await this.kube.request<{ items: Resource<K>[] }>('GET', buildApiPath(kind, this.kube.namespace))).items;
  }

  async find<K extends Kind>(kind: K, name: string): Promise<Resource<K>> {
    const object = await this.kube.get<Resource<K>>(kind, this.kube.namespace, name);
    if (!object) throw new ValidationError('NotFound', `Namespace ${this.kube.namespace} has no ${kind} "${name}".`);
    return object;
  }

  /** Calls `isDone` with every version of the object, until it returns true. */
  async watchUntil<K extends Kind>(
    kind: K,
    name: string,
    isDone: (object: Resource<K>) => boolean,
  ): Promise<Resource<K>> {
    await this.find(kind, name);
    const { namespace } = this.kube;
    const informer = new Informer<Resource<K>>(this.kube, kind, {
      namespaces: [namespace],
      fieldSelector: `metadata.name=${name}`,
    });
    const abortController = new AbortController();
    return new Promise<Resource<K>>((resolve, reject) => {
      informer.onChange((object) => {
        if (!informer.get(namespace, name)) reject(new ApwaError('Deleted', `The ${kind} was deleted.`));
        else if (isDone(object)) resolve(object);
      });
      void informer.start(abortController.signal);
    }).finally(() => abortController.abort());
  }
}
