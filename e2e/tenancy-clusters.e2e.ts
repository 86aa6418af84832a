import { once } from 'node:events';
import { readFile } from 'node:fs/promises';
import { createServer } from 'node:https';
import { join } from 'node:path';
import { json } from 'node:stream/consumers';
import { beforeAll, expect, test } from '@jest/globals';
import { createSlowChain } from '../operator/testing/slow-chain.ts';
import { kube, listPods, waitForPod } from './faults-support.ts';
import { createResource, HOST, install, runCommand, waitUntil, withTestNamespace } from './harness.ts';
import { createJob, createTemplate, createTicketTable } from './redaction.ts';

beforeAll(install);

const ASSIGNED_UID = 1_000_660_000;

const createCoreObject = (kind, spec) => ({ apiVersion: 'v1', kind, metadata: { name: 'test' }, spec });

/** Resolves to the pod as admitted, or to the error. No pod is created. */
const tryAdmitPod = (namespace, limits) =>
  kube
    .request('POST', `/api/v1/namespaces/${namespace}/pods?dryRun=All`, {
      metadata: { name: 'probe' },
      spec: {
        securityContext: { runAsNonRoot: true, seccompProfile: { type: 'RuntimeDefault' } },
        containers: [
          {
            name: 'probe',
            image: 'unused',
            resources: { limits },
            securityContext: { allowPrivilegeEscalation: false, capabilities: { drop: ['ALL'] } },
          },
        ],
      },
    })
    .catch((error) => error);

/** Assigns a UID to the namespace's pods as OpenShift does, with an admission webhook. */
async function startUidWebhook(t) {
  const [keyPath, certificatePath] = [join(t.directory, 'key.pem'), join(t.directory, 'certificate.pem')];
  const options = `req -x509 -newkey rsa:2048 -nodes -subj /CN=webhook -addext subjectAltName=IP:${HOST}`;
  await runCommand('openssl', [...options.split(' '), '-keyout', keyPath, '-out', certificatePath]);
  const [key, cert] = await Promise.all([readFile(keyPath), readFile(certificatePath)]);
  const fields = { runAsUser: ASSIGNED_UID, runAsGroup: 0, fsGroup: ASSIGNED_UID };
  const patch = Object.entries(fields).map(([name, value]) => ({
    op: 'add',
    path: `/spec/securityContext/${name}`,
    value,
  }));
  const handleReview = async (request, response) => {
    const { apiVersion, kind, request: review } = await json(request);
    const result = { uid: review.uid, allowed: true, patchType: 'JSONPatch', patch: btoa(JSON.stringify(patch)) };
    response.setHeader('content-type', 'application/json').end(JSON.stringify({ apiVersion, kind, response: result }));
  };
  const server = createServer({ key, cert }, (request, response) => void handleReview(request, response));
  await once(server.listen(0, HOST).unref(), 'listening');
  await t.apply({
    apiVersion: 'admissionregistration.k8s.io/v1',
    kind: 'MutatingWebhookConfiguration',
    metadata: { name: t.namespace },
    webhooks: [
      {
        name: 'uid.test.apwa.dev',
        admissionReviewVersions: ['v1'],
        sideEffects: 'None',
        namespaceSelector: { matchLabels: { 'kubernetes.io/metadata.name': t.namespace } },
        rules: [{ apiGroups: [''], apiVersions: ['v1'], operations: ['CREATE'], resources: ['pods'] }],
        clientConfig: { url: `https://${HOST}:${server.address().port}/`, caBundle: cert.toString('base64') },
      },
    ],
  });
  return {
    async [Symbol.asyncDispose]() {
      await t.kubectl('delete', 'mutatingwebhookconfiguration', t.namespace);
      server.close().closeAllConnections();
    },
  };
}

test.concurrent(
  'a default job completes with an assigned UID, under a limits.cpu quota and a 1 GiB LimitRange',
  withTestNamespace({ latency: 1000 }, async (t) => {
    await using _ = await startUidWebhook(t);
    await t.apply(
      createCoreObject('ResourceQuota', { hard: { 'limits.cpu': '2', 'limits.memory': '2Gi' } }),
      createCoreObject('LimitRange', { limits: [{ type: 'Container', max: { memory: '1Gi' } }] }),
    );
    await waitUntil('the webhook and the quota', async () => {
      const pod = await tryAdmitPod(t.namespace, { cpu: '1', memory: '1Gi' });
      return pod.spec?.securityContext.runAsUser === ASSIGNED_UID;
    });
    expect((await tryAdmitPod(t.namespace, { memory: '1Gi' })).message).toContain('limits.cpu');
    expect((await tryAdmitPod(t.namespace, { cpu: '1', memory: '2Gi' })).message).toContain('maximum memory');

    await t.apply(t.createModel(), createTicketTable(4), createTemplate(), createJob());
    const { metadata, spec } = await waitForPod(t.namespace, 'worker');
    expect(spec.securityContext.runAsUser).toBe(ASSIGNED_UID);
    expect(metadata.annotations['cluster-autoscaler.kubernetes.io/safe-to-evict']).toBe('true');
    await t.waitForCondition('AgentJob', 'redact', 'Complete');
    expect(await t.readRows('clean-tickets')).toHaveLength(4);
  }),
);

test.concurrent(
  "an edit of a job's resources replaces its pods within the caps, and the run continues with no repeated request",
  withTestNamespace({ latency: 500 }, async (t) => {
    await t.apply(t.createModel({ limits: { concurrency: 1 } }), createTicketTable(200), createTemplate(), createJob());
    const before = await t.waitForCondition(
      'AgentJob',
      'redact',
      'Running',
      ({ status }) => status.progress?.succeeded,
    );
    const resources = { manager: { limits: { memory: '64Gi' } }, worker: { limits: { cpu: '1500m' } } };
    await t.patch('AgentJob', 'redact', { resources });
    const waitForLimits = (role, expected) =>
      waitUntil(`a ${role} with the limits ${expected}`, async () =>
        (await listPods(t.namespace, `apwa.dev/role=${role}`)).some(({ spec }) => {
          const { cpu, memory } = spec.containers[0].resources.limits;
          return `${cpu} ${memory}` === expected;
        }),
      );
    await Promise.all([waitForLimits('manager', '1 8Gi'), waitForLimits('worker', '1500m 1Gi')]);
    t.sim.configure({ latency: 0 });
    const { status } = await t.waitForCondition('AgentJob', 'redact', 'Complete');
    expect(status).toMatchObject({ run: before.status.run, workHash: before.status.workHash, runNumber: 1 });
    expect([status.progress.succeeded, t.sim.stats().requests]).toEqual([200, 200]);
  }),
);

test.concurrent(
  'a drain evicts one replica of a served graph at a time, and a single replica has no PodDisruptionBudget',
  withTestNamespace({}, async (t) => {
    const { optimize: _optimize, ...spec } = createSlowChain();
    await t.apply(t.createModel(), createResource('WorkflowGraph', 'math', { ...spec, serve: { replicas: 2 } }));
    const listBudgets = async () => JSON.parse(await t.kubectl('get', 'poddisruptionbudgets', '-o', 'json')).items;
    await waitUntil('an allowed disruption', async () => (await listBudgets())[0]?.status.disruptionsAllowed === 1);
    expect((await listBudgets())[0].status).toMatchObject({ expectedPods: 2, desiredHealthy: 1 });

    await t.patch('WorkflowGraph', 'math', { serve: { replicas: 1 } });
    await waitUntil('the deletion of the PodDisruptionBudget', async () => (await listBudgets()).length === 0);
  }),
);

test.concurrent(
  'in a 1 GiB manager a large sort spills, and a query that builds too large values fails with its own error',
  withTestNamespace({}, async (t) => {
    const createSqlJob = (name, sql) => createResource('AgentJob', name, { steps: [{ name: 'result', sql }] });
    await t.apply(
      createTicketTable(4),
      createSqlJob('sort', 'SELECT repeat(md5(i::VARCHAR), 16) AS text FROM range(800000) AS r(i) ORDER BY text'),
      createSqlJob('repeat', 'SELECT length(repeat(text, 100000000)) AS size FROM tickets'),
    );
    await t.waitForCondition('AgentJob', 'sort', 'Complete');
    const { status } = await t.waitForCondition('AgentJob', 'repeat', 'Failed');
    expect(status.ended.message).toContain('OutOfMemory in step "result": The SQL needs more than');
  }),
);
