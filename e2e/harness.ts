import { execFile } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import { mkdtemp, rm, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import type { SimOptions } from '../hack/sim/options.ts';
import { type Sim, startSim } from '../hack/sim/server.ts';
import { getCurrentState } from '../operator/api/conditions.ts';
import { API_VERSION } from '../operator/api/v1alpha1/fields.ts';
import { type Kind, KINDS, type Resource } from '../operator/api/v1alpha1/kinds.ts';
import type { Row } from '../operator/common/json.ts';
import { KubeClient } from '../operator/kube/client.ts';
import { Informer } from '../operator/kube/informer.ts';
import { watchJobsWithPods } from './jobs-with-pods.ts';
import { checkStatus } from './status-rules.ts';
import { type StatusWrite, watchStatusWrites } from './status-writes.ts';

export const OPERATOR_NAMESPACE = 'apwa-system';
export const HOST = process.env.APWA_E2E_HOST!;
if (!HOST) throw new Error('Run this through `make e2e`, which never uses your own kubeconfig.');

const ROOT = join(import.meta.dirname, '..');
const WAIT_MS = 150_000;

/** Resolves to standard output. A failure's error has `code`, and standard error in its message. */
export function runCommand(command: string, args: string[], input: string = ''): Promise<string> {
  return new Promise((resolve, reject) => {
    const child = execFile(command, args, { cwd: ROOT, maxBuffer: 2 ** 30 }, (error, stdout) =>
      error ? reject(error) : resolve(stdout),
    );
    child.stdin!.on('error', () => {}).end(input);
  });
}

export const apwa = (...args: string[]): Promise<string> => runCommand(process.execPath, ['dist/apwa.js', ...args]);

export const parseJsonLines = (text: string): Row[] =>
  text
    .split('\n')
    .filter(Boolean)
    .map((line) => JSON.parse(line) as Row);

export const formatList = (items: object[]): string => JSON.stringify({ apiVersion: 'v1', kind: 'List', items });

export function createResource(kind: Kind, name: string, spec: object): object {
  return { apiVersion: API_VERSION, kind, metadata: { name }, spec };
}

export async function waitUntil<T>(what: string, look: () => T | Promise<T>): Promise<NonNullable<T>> {
  for (const deadline = Date.now() + WAIT_MS; Date.now() < deadline; await sleep(100)) {
    const found = await look();
    if (found) return found;
  }
  throw new Error(`Timed out waiting for ${what}.`);
}

function buildRestrictedNamespace(name: string): object {
  return {
    apiVersion: 'v1',
    kind: 'Namespace',
    metadata: { name, labels: { 'pod-security.kubernetes.io/enforce': 'restricted' } },
  };
}

const inOperator = ['--namespace', OPERATOR_NAMESPACE];
const waitForRollout = (): Promise<string> =>
  runCommand('kubectl', [...inOperator, 'rollout', 'status', 'deployment/apwa', '--timeout=120s']);

// Tests serve tables from HOST, a private address. The second range is only ever checked on a stored policy.
const EDITOR_EGRESS = [
  `caps.editorEgress[0].cidr=${HOST}/32`,
  'caps.editorEgress[1].cidr=169.0.0.0/8',
  'caps.editorEgress[1].ports[0]=9',
];

function applyChart(values: string[]): Promise<string> {
  const sets = [`image=${process.env.APWA_E2E_IMAGE}`, 'store.size=1Gi', ...EDITOR_EGRESS, ...values].flatMap((set) => [
    '--set',
    set,
  ]);
  return runCommand('helm', ['upgrade', '--install', 'apwa', 'charts/apwa', ...inOperator, ...sets]);
}

/** Upgrades the release to the tests' usual values and these. */
export async function upgrade(...values: string[]): Promise<void> {
  await applyChart(values);
  await waitForRollout();
}

/** Installs the chart, once for all the test files of a run, since each run may bring a new image under the old tag. */
export async function install(): Promise<void> {
  const note = `${process.pid} ${performance.timeOrigin}`;
  const label = 'jsonpath={.spec.template.metadata.annotations.test-run}';
  const before = await runCommand('kubectl', [
    ...inOperator,
    'get',
    'deployment/apwa',
    '--ignore-not-found',
    '-o',
    label,
  ]);
  if (before === note) return;
  await runCommand('kubectl', ['apply', '-f', '-'], formatList([buildRestrictedNamespace(OPERATOR_NAMESPACE)]));
  await applyChart([]);
  const patch = JSON.stringify({ spec: { template: { metadata: { annotations: { 'test-run': note } } } } });
  await runCommand('kubectl', [...inOperator, 'patch', 'deployment/apwa', '--patch', patch]);
  await waitForRollout();
}

/** A namespace under the `restricted` standard with its own simulated endpoint. Every status in it is checked. */
export class TestNamespace {
  readonly namespace = `e2e-${randomBytes(4).toString('hex')}`;
  /** Every version of every apwa object, in order. */
  readonly history: Resource<Kind>[] = [];
  readonly sim: Sim;
  readonly directory: string;
  readonly #stop = new AbortController();

  private constructor(sim: Sim, directory: string) {
    this.sim = sim;
    this.directory = directory;
  }

  static async open(options: SimOptions = {}): Promise<TestNamespace> {
    const tenant = new TestNamespace(
      await startSim({ ...options, host: HOST }),
      await mkdtemp(join(tmpdir(), 'apwa-e2e-')),
    );
    const { namespace } = tenant;
    await tenant.apply(buildRestrictedNamespace(namespace));
    const kube = new KubeClient();
    for (const kind of Object.keys(KINDS) as Kind[]) {
      const informer = new Informer<Resource<Kind>>(kube, kind, { namespaces: [namespace] });
      informer.onChange((object) => tenant.history.push(object));
      await informer.start(tenant.#stop.signal);
    }
    return tenant;
  }

  kubectl(...args: string[]): Promise<string> {
    return runCommand('kubectl', ['--namespace', this.namespace, ...args]);
  }

  apwa(...args: string[]): Promise<string> {
    return apwa(...args, '--namespace', this.namespace);
  }

  apply(...items: object[]): Promise<string> {
    return runCommand('kubectl', ['--namespace', this.namespace, 'apply', '-f', '-'], formatList(items));
  }

  patch(kind: Kind, name: string, spec: object): Promise<string> {
    return this.kubectl('patch', kind, name, '--type=merge', '--patch', JSON.stringify({ spec }));
  }

  /** A Model for this tenant's endpoint. */
  createModel(spec: object = {}): object {
    return createResource('Model', 'small', { baseURL: this.sim.url, model: 'sim', ...spec });
  }

  async writeFile(name: string, content: string): Promise<string> {
    await writeFile(join(this.directory, name), content);
    return join(this.directory, name);
  }

  async readRows(table: string): Promise<Row[]> {
    return parseJsonLines(await this.apwa('table', 'get', table));
  }

  watchStatusWrites(): Promise<StatusWrite[]> {
    return watchStatusWrites(this.namespace, this.#stop.signal);
  }

  watchJobsWithPods(): Promise<{ most: number }> {
    return watchJobsWithPods(this.namespace, this.#stop.signal);
  }

  getLatest<K extends Kind>(kind: K, name: string): Resource<K> | undefined {
    return this.history.findLast((object) => object.kind === kind && object.metadata.name === name) as Resource<K>;
  }

  /** Waits until the object's present generation has a condition of this type, or with this reason, that holds. */
  async waitForCondition<K extends Kind>(
    kind: K,
    name: string,
    typeOrReason: string,
    also: (object: Resource<K>) => unknown = () => true,
  ): Promise<Resource<K>> {
    const { generation } = (JSON.parse(await this.kubectl('get', kind, name, '-o', 'json')) as Resource<K>).metadata;
    const look = (): Resource<K> | undefined => {
      const object = this.getLatest(kind, name);
      if (!object || !getCurrentState(object) || object.metadata.generation! < generation!) return undefined;
      const holding = object.status!.conditions!.filter(({ status }) => status === 'True');
      return holding.some(({ type, reason }) => [type, reason].includes(typeOrReason)) && also(object)
        ? object
        : undefined;
    };
    return waitUntil(typeOrReason, look).catch(async () => {
      const pods = await this.kubectl('get', 'pods');
      throw new Error(
        `${kind} ${name} is not ${typeOrReason}: ${JSON.stringify(this.getLatest(kind, name)?.status)}\n${pods}`,
      );
    });
  }

  async close(): Promise<void> {
    this.#stop.abort();
    await Promise.all([
      this.sim.close(),
      rm(this.directory, { recursive: true }),
      this.kubectl('delete', 'namespace', this.namespace, '--wait=false'),
    ]);
    this.history.forEach(checkStatus);
  }
}

/** A test body with a tenant of its own. */
export function withTestNamespace(
  options: SimOptions,
  body: (tenant: TestNamespace) => Promise<void>,
): () => Promise<void> {
  return async () => {
    const tenant = await TestNamespace.open(options);
    try {
      await body(tenant);
    } finally {
      await tenant.close();
    }
  };
}
