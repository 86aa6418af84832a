import { afterAll, beforeAll, expect, test } from '@jest/globals';
import { BucketStore } from '../operator/store/bucket.ts';
import { findMarkerLocations } from '../operator/testing/marker.ts';
import { startS3 } from '../operator/testing/s3-server.ts';
import { isOwnCluster } from './cluster/control.ts';
import { kube, listPods, signalPod } from './faults-support.ts';
import {
  createResource,
  formatList,
  HOST,
  install,
  OPERATOR_NAMESPACE,
  runCommand,
  TestNamespace,
  waitUntil,
  withTestNamespace,
} from './harness.ts';
import { createJob, createSecret, createTemplate, createTickets } from './redaction.ts';

const CONCURRENCY = 10;
const MARKER = 'Ticket <';
const TABLES = ['tickets', 'first', 'clean-tickets'];
const inOperator = ['--namespace', OPERATOR_NAMESPACE];

const uninstall = () =>
  runCommand('helm', ['uninstall', 'apwa', ...inOperator, '--wait', '--cascade=foreground', '--ignore-not-found']);
const admin = (...args) =>
  runCommand('kubectl', [...inOperator, 'exec', 'deploy/apwa', '--', 'node', 'dist/apwa.js', 'store', ...args]);
const first = createResource('DataTable', 'first', {
  derive: { from: ['tickets'], sql: 'SELECT * FROM tickets LIMIT 2' },
});

async function push(t, count) {
  const lines = createTickets(count).map((row) => JSON.stringify(row));
  return t.apwa('table', 'push', 'tickets', await t.writeFile('tickets.jsonl', lines.join('\n')));
}

function contents(t, names) {
  const read = async (name) => [
    (await t.waitForCondition('DataTable', name, 'Ready')).status.digest,
    await t.readRows(name),
  ];
  return Promise.all(names.map(read));
}

// A tenant on the volume, whose data has to outlast the other installs.
let old, before, s3;
beforeAll(async () => {
  const starting = startS3(HOST).then((server) => (s3 = server));
  await install();
  old = await TestNamespace.open({ latency: 0 });
  await push(old, 5);
  await old.apply(old.createModel(), createTemplate(), createJob(), first);
  await old.waitForCondition('AgentJob', 'redact', 'Complete');
  before = await contents(old, TABLES);
  await Promise.all([starting, uninstall()]);
});

let onBucket = false;
async function installDefault() {
  if (onBucket) await uninstall();
  onBucket = false;
  await install();
}
afterAll(async () => {
  await installDefault();
  // Its namespace is gone already, unless a test failed.
  await Promise.allSettled([s3?.close(), old?.close()]);
});

(isOwnCluster ? test : test.skip)(
  'on a bucket, a job outlives either replica, and purges leave no row there',
  withTestNamespace({ latency: 200, rules: [{ contains: '<299>', action: 'hold' }] }, async (t) => {
    onBucket = true;
    await runCommand(
      'kubectl',
      [...inOperator, 'apply', '-f', '-'],
      formatList([createSecret('store-keys', s3.secret)]),
    );
    const store = {
      maxUploadMiB: 1,
      s3: { bucket: s3.bucket, prefix: 'apwa', endpoint: s3.endpoint, secretName: 'store-keys' },
    };
    const values = JSON.stringify({ image: process.env.APWA_E2E_IMAGE, store });
    await runCommand('helm', ['install', 'apwa', 'charts/apwa', ...inOperator, '--values=-'], values);
    await runCommand('kubectl', [...inOperator, 'rollout', 'status', 'deployment/apwa', '--timeout=90s']);

    await push(t, 300);
    await t.apply(t.createModel({ limits: { concurrency: CONCURRENCY } }), createTemplate(), createJob());
    for (const leads of [false, true]) {
      const target = Math.min(300, t.sim.stats().distinct + 50);
      await waitUntil(`${target} rows to be asked for`, () => t.sim.stats().distinct >= target);
      const holder = (await kube.get('Lease', OPERATOR_NAMESPACE, 'apwa')).spec.holderIdentity;
      const replicas = await listPods(OPERATOR_NAMESPACE, 'app.kubernetes.io/name=apwa');
      const victim = replicas.find(({ metadata }) => holder.startsWith(metadata.name) === leads);
      // As if its node had died: it neither gives up the lease nor comes back.
      await signalPod(victim, 'SIGSTOP');
      await runCommand('kubectl', [
        ...inOperator,
        'delete',
        'pod',
        victim.metadata.name,
        '--grace-period=1',
        '--wait=false',
      ]);
    }
    await expect(t.apwa('table', 'purge', 'tickets')).rejects.toThrow('The run of "redact" reads these rows');
    t.sim.configure({ rules: null });
    expect((await t.waitForCondition('AgentJob', 'redact', 'Complete')).status.runNumber).toBe(1);
    expect((await t.readRows('clean-tickets')).map(({ id }) => id)).toEqual(createTickets(300).map(({ id }) => id));
    expect(t.sim.stats().repeats).toBe(0);

    const noise = Array.from({ length: 100_000 }, () => crypto.randomUUID()).join('\n');
    const tooLarge = t.apwa('table', 'push', 'noise', await t.writeFile('noise.csv', `id\n${noise}`));
    await expect(tooLarge).rejects.toThrow('store.maxUploadMiB');

    const { uid } = (await kube.get('Namespace', undefined, t.namespace)).metadata;
    const tenant = new BucketStore(s3.client, s3.bucket, `apwa/tenants/${t.namespace}_${uid}/`);
    expect(await t.apwa('table', 'purge', 'tickets')).toContain('Not erased: AgentJob "redact"');
    expect(await findMarkerLocations(tenant, MARKER)).not.toEqual([]);
    expect(await t.apwa('job', 'purge', 'redact')).toContain('the output "clean-tickets"');
    expect((await tenant.list('')).filter((key) => !/^(pushes\/|retention)/.test(key))).toEqual([]);
    expect(await t.kubectl('get', 'agentjobs,datatables', '-o', 'name')).toBe('');
  }),
);

test(
  'after an uninstall every table opens with the same digest, and an administrator can hand the data over',
  withTestNamespace({}, async (t) => {
    await installDefault();
    expect(await contents(old, TABLES)).toEqual(before);

    const keyPrefix = `${old.namespace}_${(await kube.get('Namespace', undefined, old.namespace)).metadata.uid}`;
    await expect(admin('hand-over', keyPrefix, t.namespace)).rejects.toThrow('exists, and its data is its own');
    const saved = await old.kubectl('get', 'apwa', '-o', 'yaml');
    await old.kubectl('delete', 'namespace', old.namespace, '--wait=false');
    await waitUntil('the namespace to go', async () => !(await kube.get('Namespace', undefined, old.namespace)));
    await admin('hand-over', keyPrefix, t.namespace);
    expect(await admin('list')).not.toContain(keyPrefix);

    await runCommand('kubectl', ['apply', '-f', '-'], saved.replaceAll(old.namespace, t.namespace));
    expect((await t.waitForCondition('AgentJob', 'redact', 'Complete')).status.progress.reused).toBe(5);
    expect(old.sim.stats().requests).toBe(5);
    expect(await contents(t, TABLES)).toEqual(before);
  }),
);
