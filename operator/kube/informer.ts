import { createInterface } from 'node:readline';
import { text } from 'node:stream/consumers';
import { setTimeout as sleep } from 'node:timers/promises';
import { getPublicErrorInfo } from '../api/errors.ts';
import { computeBackoffMs } from '../common/backoff.ts';
import { log } from '../common/log.ts';
import { type AnyKind, buildApiPath, type KubeClient, KubeError, type KubeObject } from './client.ts';

interface InformerOptions {
  /** Default: the whole cluster. */
  namespaces?: string[];
  labelSelector?: string;
  fieldSelector?: string;
  parse?: (json: string) => unknown;
}

interface Page<T> {
  items: T[];
  metadata: { resourceVersion: string; continue?: string };
}

/** A namespace, or all of them. */
type Scope = string | undefined;

const WATCH_TIMEOUT_SECONDS = 240;

/** A cache of one kind that lists, watches, and lists again after any error. */
export class Informer<T extends KubeObject> {
  readonly #kube: KubeClient;
  readonly #kind: AnyKind;
  readonly #options: InformerOptions;
  readonly #namespaces = new Map<string, Map<string, T>>();
  readonly #listeners: ((object: T) => void)[] = [];

  constructor(kube: KubeClient, kind: AnyKind, options: InformerOptions = {}) {
    this.#kube = kube;
    this.#kind = kind;
    this.#options = options;
  }

  get(namespace: string, name: string): T | undefined {
    return this.#namespaces.get(namespace)?.get(name);
  }

  listInNamespace(namespace: string): T[] {
    return [...(this.#namespaces.get(namespace)?.values() ?? [])];
  }

  listAll(): T[] {
    return [...this.#namespaces.keys()].flatMap((namespace) => this.listInNamespace(namespace));
  }

  /** Called for an object that was added, changed or deleted. */
  onChange(listener: (object: T) => void): void {
    this.#listeners.push(listener);
  }

  /** Caches this process's write before the watch delivers it, unless the cache has already replaced `before`. */
  recordWrite(before: T, after: T): void {
    if (this.get(before.metadata.namespace!, before.metadata.name) === before) this.#set(after);
  }

  /** Resolves after the first complete list, and keeps the cache current until `signal` aborts. */
  async start(signal: AbortSignal): Promise<void> {
    const scopes = this.#options.namespaces?.length ? this.#options.namespaces : [undefined];
    await Promise.all(
      scopes.map((scope) => new Promise<void>((onSynced) => void this.#listAndWatch(scope, signal, onSynced))),
    );
  }

  async #listAndWatch(scope: Scope, signal: AbortSignal, onSynced: () => void): Promise<void> {
    for (let failureCount = 0; !signal.aborted; failureCount++) {
      try {
        let version = await this.#list(scope, signal);
        onSynced();
        for (;;) {
          version = await this.#watch(scope, version, signal);
          failureCount = 0;
          await sleep(100);
        }
      } catch (error) {
        if (signal.aborted) return;
        log.warn({ kind: this.#kind, ...getPublicErrorInfo(error) }, 'watch ended, listing again');
        await sleep(computeBackoffMs({ initialMs: 200, maxMs: 5000 }, failureCount));
      }
    }
  }

  #openStream(
    namespace: Scope,
    query: Record<string, string | undefined>,
    signal: AbortSignal,
  ): ReturnType<KubeClient['stream']> {
    const { labelSelector, fieldSelector } = this.#options;
    const parameters = Object.entries({ labelSelector, fieldSelector, ...query }).filter(([, value]) => value);
    const search = new URLSearchParams(parameters as [string, string][]).toString();
    // The deadline ends a half-open connection.
    const deadline = AbortSignal.any([signal, AbortSignal.timeout((WATCH_TIMEOUT_SECONDS + 15) * 1000)]);
    return this.#kube.stream('GET', `${buildApiPath(this.#kind, namespace)}?${search}`, { signal: deadline });
  }

  #parse(json: string): unknown {
    return (this.#options.parse ?? JSON.parse)(json);
  }

  async #list(scope: Scope, signal: AbortSignal): Promise<string> {
    const items: T[] = [];
    let page: Page<T> | undefined;
    do {
      const response = await this.#openStream(scope, { limit: '500', continue: page?.metadata.continue }, signal);
      page = this.#parse(await text(response)) as Page<T>;
      items.push(...page.items);
    } while (page.metadata.continue);
    const listedUids = new Set(items.map((item) => item.metadata.uid));
    for (const cached of scope ? this.listInNamespace(scope) : this.listAll())
      if (!listedUids.has(cached.metadata.uid)) this.#remove(cached);
    for (const item of items) this.#set(item);
    return page.metadata.resourceVersion;
  }

  async #watch(scope: Scope, startVersion: string, signal: AbortSignal): Promise<string> {
    let resourceVersion = startVersion;
    const query = {
      watch: '1',
      allowWatchBookmarks: 'true',
      timeoutSeconds: String(WATCH_TIMEOUT_SECONDS),
      resourceVersion,
    };
    const response = await this.#openStream(scope, query, signal);
    try {
      for await (const line of createInterface({ input: response })) {
        const { type, object } = this.#parse(line) as { type: string; object: T & { code: number } };
        if (type === 'ERROR') throw new KubeError(object.code, JSON.stringify(object));
        resourceVersion = object.metadata.resourceVersion!;
        if (type === 'DELETED') this.#remove(object);
        else if (type !== 'BOOKMARK' && !this.#isStale(object)) this.#set(object);
      }
    } finally {
      response.destroy();
    }
    return resourceVersion;
  }

  /** The watch can lag behind `recordWrite`. */
  #isStale({ metadata: { namespace = '', name, resourceVersion } }: T): boolean {
    return Number(resourceVersion) < Number(this.get(namespace, name)?.metadata.resourceVersion);
  }

  #set(object: T): void {
    const { namespace = '', name, resourceVersion } = object.metadata;
    if (this.get(namespace, name)?.metadata.resourceVersion === resourceVersion) return;
    Reflect.deleteProperty(object.metadata, 'managedFields');
    this.#namespaces.getOrInsertComputed(namespace, () => new Map()).set(name, object);
    for (const listener of this.#listeners) listener(object);
  }

  #remove(object: T): void {
    const { namespace = '', name } = object.metadata;
    const objects = this.#namespaces.get(namespace);
    objects?.delete(name);
    if (objects?.size === 0) this.#namespaces.delete(namespace);
    for (const listener of this.#listeners) listener(object);
  }
}
