import { once } from 'node:events';
import http, { type IncomingMessage } from 'node:http';
import https from 'node:https';
import type { Readable } from 'node:stream';
import { text } from 'node:stream/consumers';
import { KubeConfig } from '@kubernetes/client-node';
import { ApwaError, ValidationError } from '../api/errors.ts';
import { API_VERSION } from '../api/v1alpha1/fields.ts';
import { type Kind, KINDS, type Metadata } from '../api/v1alpha1/kinds.ts';

export interface KubeObject {
  apiVersion?: string;
  kind?: string;
  metadata: Metadata;
}

interface Collection {
  apiVersion: string;
  plural: string;
}

const BUILT_IN_KINDS = {
  Namespace: { apiVersion: 'v1', plural: 'namespaces' },
  PersistentVolumeClaim: { apiVersion: 'v1', plural: 'persistentvolumeclaims' },
  Pod: { apiVersion: 'v1', plural: 'pods' },
  Service: { apiVersion: 'v1', plural: 'services' },
  ServiceAccount: { apiVersion: 'v1', plural: 'serviceaccounts' },
  Secret: { apiVersion: 'v1', plural: 'secrets' },
  Deployment: { apiVersion: 'apps/v1', plural: 'deployments' },
  Event: { apiVersion: 'v1', plural: 'events' },
  Job: { apiVersion: 'batch/v1', plural: 'jobs' },
  NetworkPolicy: { apiVersion: 'networking.k8s.io/v1', plural: 'networkpolicies' },
  PodDisruptionBudget: { apiVersion: 'policy/v1', plural: 'poddisruptionbudgets' },
  Lease: { apiVersion: 'coordination.k8s.io/v1', plural: 'leases' },
  TokenReview: { apiVersion: 'authentication.k8s.io/v1', plural: 'tokenreviews' },
  CustomResourceDefinition: { apiVersion: 'apiextensions.k8s.io/v1', plural: 'customresourcedefinitions' },
} satisfies Record<string, Collection>;

export type AnyKind = Kind | keyof typeof BUILT_IN_KINDS;

export function buildApiPath(kind: AnyKind, namespace?: string, name?: string): string {
  const { apiVersion, plural } =
    kind in KINDS
      ? { apiVersion: API_VERSION, plural: KINDS[kind as Kind].plural }
      : BUILT_IN_KINDS[kind as keyof typeof BUILT_IN_KINDS];
  const scope = namespace ? `/namespaces/${encodeURIComponent(namespace)}` : '';
  const item = name ? `/${encodeURIComponent(name)}` : '';
  return `${apiVersion === 'v1' ? '/api' : '/apis'}/${apiVersion}${scope}/${plural}${item}`;
}

export class KubeError extends ApwaError {
  readonly status: number;

  constructor(status: number, body: string) {
    const message = body.startsWith('{') ? (JSON.parse(body) as { message?: string }).message : body;
    super('KubernetesRefused', `The Kubernetes API returned HTTP ${status}: ${message}`);
    this.status = status;
  }
}

/** Resolves to undefined if `request` fails with the HTTP status `status`. */
export async function ignoreStatusCode<T>(status: number, request: Promise<T>): Promise<T | undefined> {
  try {
    return await request;
  } catch (error) {
    if (error instanceof KubeError && error.status === status) return undefined;
    throw error;
  }
}

interface SendOptions {
  headers?: Record<string, string>;
  body?: Uint8Array | string | Readable;
  signal?: AbortSignal;
}

const REQUEST_TIMEOUT_MS = 30_000;

/**
 * A JSON client with keep-alive connections and the library's kubeconfig handling. The library's typed clients open a
 * connection per request and rename fields, which drops a NetworkPolicy's `from` and so allows all ingress.
 */
export class KubeClient {
  readonly namespace: string;
  readonly #config = new KubeConfig();
  readonly #agent = new https.Agent({ keepAlive: true });

  constructor(options: { kubeconfig?: string; context?: string; namespace?: string } = {}) {
    if (options.kubeconfig) this.#config.loadFromFile(options.kubeconfig);
    else this.#config.loadFromDefault();
    if (options.context) this.#config.setCurrentContext(options.context);
    const context = this.#config.getContextObject(this.#config.getCurrentContext());
    // Without a kubeconfig, the library creates this default context for localhost:8080.
    if (!context || context.name === 'loaded-context') {
      throw new ValidationError('NoCluster', 'No such kubeconfig context. Check --kubeconfig and --context.');
    }
    this.namespace = options.namespace ?? context.namespace ?? 'default';
  }

  async send(method: string, path: string, { headers, body, signal }: SendOptions = {}): Promise<IncomingMessage> {
    const cluster = this.#config.getCurrentCluster()!;
    const options: https.RequestOptions = { method, headers: { ...headers }, signal };
    await this.#config.applyToHTTPSOptions(options);
    const isHttps = cluster.server.startsWith('https:');
    if (isHttps && !cluster.proxyUrl) options.agent = this.#agent;
    const request = (isHttps ? https : http).request(cluster.server.replace(/\/$/, '') + path, options);
    if (typeof body === 'object' && 'pipe' in body) body.on('error', (error) => request.destroy(error)).pipe(request);
    else request.end(body);
    // After the response has begun, a failure reaches the caller through the response.
    request.on('error', () => {});
    return ((await once(request, 'response')) as [IncomingMessage])[0];
  }

  async stream(method: string, path: string, options: SendOptions): Promise<IncomingMessage> {
    const response = await this.send(method, path, options).catch((error: NodeJS.ErrnoException) => {
      throw new ApwaError('KubernetesUnreachable', `Cannot reach the Kubernetes API: ${error.message}`);
    });
    if (response.statusCode! >= 300) throw new KubeError(response.statusCode!, await text(response));
    return response;
  }

  async request<T>(method: string, path: string, body?: unknown, contentType: string = 'application/json'): Promise<T> {
    const json = body === undefined ? '' : JSON.stringify(body);
    const response = await this.stream(method, path, {
      headers: { 'content-type': contentType, 'content-length': String(Buffer.byteLength(json)) },
      body: json,
      signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS),
    });
    return JSON.parse(await text(response)) as T;
  }

  get<T>(kind: AnyKind, namespace: string | undefined, name: string): Promise<T | undefined> {
    return ignoreStatusCode(404, this.request<T>('GET', buildApiPath(kind, namespace, name)));
  }

  create<T extends KubeObject>(kind: AnyKind, object: T): Promise<T> {
    return this.request('POST', buildApiPath(kind, object.metadata.namespace), object);
  }

  /** Fails with 409 if the object has changed since its resourceVersion. */
  replace<T extends KubeObject>(kind: AnyKind, object: T, subresource: '' | '/status' = ''): Promise<T> {
    return this.request(
      'PUT',
      buildApiPath(kind, object.metadata.namespace, object.metadata.name) + subresource,
      object,
    );
  }

  mergePatch<T>(kind: AnyKind, { metadata }: KubeObject, patch: unknown): Promise<T> {
    return this.request(
      'PATCH',
      buildApiPath(kind, metadata.namespace, metadata.name),
      patch,
      'application/merge-patch+json',
    );
  }

  /** Deletes the object with a UID precondition, so that a newer object of the same name is kept. */
  async delete(kind: AnyKind, { metadata: { namespace, name, uid } }: KubeObject): Promise<void> {
    const options = { propagationPolicy: 'Background', preconditions: { uid } };
    await ignoreStatusCode(
      409,
      ignoreStatusCode(404, this.request('DELETE', buildApiPath(kind, namespace, name), options)),
    );
  }

  async ensureServiceAccount(namespace: string, name: string): Promise<void> {
    const account = { metadata: { namespace, name }, automountServiceAccountToken: false };
    await ignoreStatusCode(409, this.create('ServiceAccount', account));
  }
}
