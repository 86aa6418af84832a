import { once } from 'node:events';
import { createServer } from 'node:http';
import { beforeAll, expect, test } from '@jest/globals';
import { getCurrentState } from '../operator/api/conditions.ts';
import { createSlowChain } from '../operator/testing/slow-chain.ts';
import {
  createResource,
  HOST,
  install,
  OPERATOR_NAMESPACE,
  parseJsonLines,
  runCommand,
  waitUntil,
  withTestNamespace,
} from './harness.ts';
import { createJob, createSecret, createTickets, createTicketTable } from './redaction.ts';

beforeAll(install);

const createTable = (name, source, network) => createResource('DataTable', name, { source, network });
const createGraph = (serve) =>
  createResource('WorkflowGraph', 'math', { ...createSlowChain(), optimize: undefined, serve });
const createConfigMap = (name, labels) => ({
  apiVersion: 'v1',
  kind: 'ConfigMap',
  metadata: { name, labels },
  data: { 'a.csv': 'n\n1\n' },
});
const listObjects = async (t, kind) => JSON.parse(await t.kubectl('get', kind, '-o', 'json')).items;

/** Waits for the stall, and returns the arguments of the `kubectl label` command in its message. */
async function waitForLabelCommand(t, kind, name, reason) {
  const { message } = getCurrentState(await t.waitForCondition(kind, name, reason));
  return /kubectl (label .*)/.exec(message)[1].split(' ');
}

/** Serves one CSV file, after `release` is called. */
async function startFileServer() {
  const { promise, resolve } = Promise.withResolvers();
  const requests = [];
  const server = createServer((request, response) => {
    requests.push(request.headers);
    void promise.then(() => response.end('n\n1\n'));
  }).listen(0, HOST);
  await once(server, 'listening');
  return {
    url: `http://${HOST}:${server.address().port}`,
    requests,
    release: resolve,
    [Symbol.dispose]: () => server.close().closeAllConnections(),
  };
}

test.concurrent(
  'the view role reads status but no rows, until apwa-viewer is bound',
  withTestNamespace({}, async (t) => {
    await t.apply(createTicketTable(3));
    await t.kubectl('create', 'serviceaccount', 'analyst');
    const bindRole = (role) =>
      t.kubectl('create', 'rolebinding', role, `--clusterrole=${role}`, `--serviceaccount=${t.namespace}:analyst`);
    await bindRole('view');
    const config = JSON.parse(
      await runCommand('kubectl', ['config', 'view', '--raw', '--minify', '--flatten', '-o', 'json']),
    );
    config.users[0].user = { token: (await t.kubectl('create', 'token', 'analyst')).trim() };
    const asAnalyst = ['--kubeconfig', await t.writeFile('kubeconfig', JSON.stringify(config))];
    await t.waitForCondition('DataTable', 'tickets', 'Ready');

    expect(await t.kubectl('get', 'datatable', 'tickets', '-o', 'jsonpath={.status.rows}', ...asAnalyst)).toBe('3');
    await expect(t.apwa('table', 'get', 'tickets', ...asAnalyst)).rejects.toThrow('--clusterrole apwa-viewer');
    await bindRole('apwa-viewer');
    expect(parseJsonLines(await t.apwa('table', 'get', 'tickets', ...asAnalyst))).toEqual(createTickets(3));
  }),
);

test.concurrent(
  'a ConfigMap and a Secret are used only after they opt in, and the operator can read neither',
  withTestNamespace({}, async (t) => {
    using server = await startFileServer();
    const labels = { 'apwa.dev/allow-tables': 'true' };
    await withTestNamespace({}, async (other) => {
      // The label counts only on an object with the same kind, name and namespace.
      await other.apply(createConfigMap('files', labels));
      await t.apply(
        createConfigMap('keys', labels),
        createConfigMap('files'),
        createSecret('keys', { AWS_ACCESS_KEY_ID: 'id', AWS_SECRET_ACCESS_KEY: 'key', AWS_SESSION_TOKEN: 'session' }),
        createTable('files', { configMap: { name: 'files' } }),
        createTable('objects', { s3: { bucket: 'data', key: 'a.csv', endpoint: server.url, secretName: 'keys' } }),
      );
      const commands = [
        await waitForLabelCommand(t, 'DataTable', 'files', 'ConfigMapNotAllowed'),
        await waitForLabelCommand(t, 'DataTable', 'objects', 'SecretNotAllowed'),
      ];
      expect([await listObjects(t, 'jobs'), server.requests]).toEqual([[], []]);
      for (const command of commands) await runCommand('kubectl', command);
    })();
    await t.waitForCondition('DataTable', 'files', 'Ready');
    expect(await t.readRows('files')).toEqual([{ n: '1' }]);
    expect(await waitUntil('the S3 request', () => server.requests[0])).toMatchObject({
      'x-amz-security-token': 'session',
    });

    expect(await listObjects(t, 'datatables')).toHaveLength(2);
    const asOperator = `--as=system:serviceaccount:${OPERATOR_NAMESPACE}:apwa`;
    await expect(t.kubectl('get', 'secret', 'keys', asOperator)).rejects.toThrow('Forbidden');
    await expect(t.kubectl('get', 'configmap', 'files', asOperator)).rejects.toThrow('Forbidden');
  }),
);

test.concurrent(
  "a claim is mounted only after it opts in, and an export keeps the volume's ownership",
  withTestNamespace({}, async (t) => {
    const claimSpec = { accessModes: ['ReadWriteOnce'], resources: { requests: { storage: '1Mi' } } };
    const container = {
      name: 'setup',
      image: process.env.APWA_E2E_IMAGE,
      imagePullPolicy: 'IfNotPresent',
      command: ['node', '-e', "fs.mkdirSync('/data/private', 0o755)"],
      volumeMounts: [{ name: 'data', mountPath: '/data' }],
      securityContext: { allowPrivilegeEscalation: false, capabilities: { drop: ['ALL'] } },
    };
    const podSpec = {
      restartPolicy: 'Never',
      securityContext: { runAsNonRoot: true, runAsUser: 1000, seccompProfile: { type: 'RuntimeDefault' } },
      containers: [container],
      volumes: [{ name: 'data', persistentVolumeClaim: { claimName: 'data' } }],
    };
    const createExport = (name, path) =>
      createJob(
        {
          steps: [{ name: 'all', sql: 'SELECT id FROM tickets' }],
          outputs: [{ name, export: { volume: { claimName: 'data', path } } }],
        },
        name,
      );
    await t.apply(
      { apiVersion: 'v1', kind: 'PersistentVolumeClaim', metadata: { name: 'data' }, spec: claimSpec },
      { apiVersion: 'batch/v1', kind: 'Job', metadata: { name: 'setup' }, spec: { template: { spec: podSpec } } },
      createTicketTable(3),
      createTable('source', { volume: { claimName: 'data', path: 'out/a.csv' } }),
      createExport('allowed', 'out/a.csv'),
      createExport('denied', 'private/a.parquet'),
    );
    await t.waitForCondition('DataTable', 'source', 'PersistentVolumeClaimNotAllowed');
    await t.kubectl('delete', 'datatable', 'source');
    const command = await waitForLabelCommand(t, 'AgentJob', 'allowed', 'PersistentVolumeClaimNotAllowed');
    await t.kubectl('wait', 'job/setup', '--for=condition=Complete', '--timeout=90s');
    await runCommand('kubectl', command);

    // The test cluster's hostPath volumes ignore fsGroup, so the stored pod template is checked.
    const exportPod = await waitUntil('an export Job', async () =>
      (await listObjects(t, 'jobs'))
        .map(({ spec }) => spec.template.spec)
        .find(({ volumes }) => volumes.some(({ name }) => name === 'claim')),
    );
    expect(exportPod.securityContext).not.toHaveProperty('fsGroup');
    await t.waitForCondition('AgentJob', 'allowed', 'Complete');
    const denied = await t.waitForCondition('AgentJob', 'denied', 'VolumeNotWritable');
    expect(getCurrentState(denied).message).toContain('"private" writable by user 65532');
  }),
);

test.concurrent(
  "an editor's egress stays within the chart's list, and the stored policy excludes link-local addresses",
  withTestNamespace({}, async (t) => {
    using server = await startFileServer();
    const source = { url: `${server.url}/a.csv` };
    const rules = {
      everything: { cidr: '0.0.0.0/0', ports: [443] },
      pods: { namespaceName: OPERATOR_NAMESPACE, ports: [9090] },
      'link-local': { cidr: '169.254.0.0/24', ports: [9] },
    };
    await t.apply(
      ...Object.entries(rules).map(([name, rule]) => createTable(name, source, { egress: [rule] })),
      createTable('service', { url: `http://apwa.${OPERATOR_NAMESPACE}.svc:9090/metrics` }),
    );
    for (const name of ['everything', 'pods', 'service'])
      await t.waitForCondition('DataTable', name, 'EgressNotAllowed');
    await t.waitForCondition('DataTable', 'link-local', 'LinkLocalAddress');
    expect(await listObjects(t, 'networkpolicies,jobs')).toEqual([]);

    // The harness lists HOST and this range in caps.editorEgress. The pod connects only to HOST.
    await t.apply(createTable('listed', source, { egress: [{ cidr: '169.0.0.0/8', ports: [9] }] }));
    const policy = await waitUntil('the policy', async () => (await listObjects(t, 'networkpolicies'))[0]);
    expect(policy.spec.egress.flatMap(({ to = [] }) => to.flatMap(({ ipBlock }) => ipBlock ?? []))).toEqual([
      { cidr: `${HOST}/32` },
      { cidr: '169.0.0.0/8', except: ['169.254.0.0/16'] },
    ]);
    server.release();
    await t.waitForCondition('DataTable', 'listed', 'Ready');
  }),
);

test.concurrent(
  'other namespaces reach an anonymous graph only while its Model consents, whatever the spec says later',
  withTestNamespace({}, async (t) => {
    const isExposed = async () =>
      JSON.stringify((await listObjects(t, 'networkpolicies')).map(({ spec }) => spec.ingress)).includes('"partner"');
    await t.apply(t.createModel(), createGraph({ anonymous: true, clientNamespaces: ['partner'] }));
    await t.waitForCondition('WorkflowGraph', 'math', 'AnonymousServingNotAllowed');
    expect([(await listObjects(t, 'networkpolicies')).length, await isExposed()]).toEqual([1, false]);

    await t.patch('Model', 'small', { allowAnonymousServing: true });
    await t.waitForCondition('WorkflowGraph', 'math', 'Ready');
    expect(await isExposed()).toBe(true);

    // This spec is not anonymous, but it stalls, so the anonymous pod keeps running.
    await t.patch('WorkflowGraph', 'math', {
      serve: { anonymous: false, apiKeySecretRef: { name: 'key', key: 'apiKey' } },
    });
    await t.apply(createSecret('key', { apiKey: 'client-key' }));
    const command = await waitForLabelCommand(t, 'WorkflowGraph', 'math', 'SecretNotAllowed');
    await t.patch('Model', 'small', { allowAnonymousServing: false });
    await waitUntil('the policy to exclude the client', async () => !(await isExposed()));

    await runCommand('kubectl', command);
    await t.waitForCondition('WorkflowGraph', 'math', 'Ready');
    await waitUntil('the policy to admit the client', isExposed);
  }),
);
