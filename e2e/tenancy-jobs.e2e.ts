import { beforeAll, expect, test } from '@jest/globals';
import { getCurrentState } from '../operator/api/conditions.ts';
import { createResource, install, waitUntil, withTestNamespace } from './harness.ts';
import { createJob, createSecret, createTemplate, createTicketTable } from './redaction.ts';

beforeAll(install);

const listPodNames = async (t) => (await t.kubectl('get', 'pods', '-o', 'name')).split('\n').filter(Boolean);

async function waitForRelease(t, reason) {
  const job = await t.waitForCondition('AgentJob', 'redact', reason, ({ status }) => status.yielded);
  await waitUntil('the pods to be deleted', async () => (await listPodNames(t)).length === 0);
  return job;
}

test.concurrent(
  'a suspended job keeps its pods only until its requests end, and repeats no request, not even a failed one',
  withTestNamespace({}, async (t) => {
    const truncateRule = { contains: '<0>', action: 'truncate' };
    t.sim.configure({ rules: [truncateRule, { contains: '<3>', action: 'hold' }] });
    const job = createJob({ budget: { subtasks: 4 }, tolerateFailures: 1 });
    await t.apply(t.createModel(), createTicketTable(8), createTemplate(), job);
    await t.waitForCondition('AgentJob', 'redact', 'Running', ({ status }) => status.progress?.failed);
    await waitUntil('the held request', () => t.sim.stats().requests === 4);
    await t.patch('AgentJob', 'redact', { suspend: true });
    await t.waitForCondition('AgentJob', 'redact', 'Suspended', (object) =>
      getCurrentState(object).message.includes('The pods are kept'),
    );
    expect(await listPodNames(t)).toHaveLength(2);

    t.sim.configure({ rules: [truncateRule] });
    const { status } = await waitForRelease(t, 'Suspended');
    await t.patch('AgentJob', 'redact', { suspend: false, budget: null });
    expect((await t.waitForCondition('AgentJob', 'redact', 'Complete')).status).toMatchObject({
      run: status.run,
      progress: { succeeded: 7, failed: 1, usage: { calls: 8 }, unconfirmed: { tokens: 0 } },
    });
    expect(t.sim.stats().requests).toBe(8);
  }),
);

test.concurrent(
  'a job with a wrong key releases its pods, and finishes by itself after the Secret is corrected',
  withTestNamespace({ apiKey: 'right' }, async (t) => {
    const model = t.createModel({ apiKeySecretRef: { name: 'llm', key: 'apiKey' } });
    await t.apply(createSecret('llm', { apiKey: 'wrong' }), model, createTicketTable(5), createTemplate(), createJob());
    await t.waitForCondition('AgentJob', 'redact', 'Unauthorized');
    // Skips the release delay. The retry delay that follows is the real one.
    const value = new Date(Date.now() - 30_000).toISOString().replace(/\.\d+/, '');
    const patch = JSON.stringify([{ op: 'replace', path: '/status/conditions/1/lastTransitionTime', value }]);
    await t.kubectl('patch', 'agentjob', 'redact', '--subresource=status', '--type=json', '--patch', patch);
    const { status } = await waitForRelease(t, 'Unauthorized');

    await t.apply(createSecret('llm', { apiKey: 'right' }));
    expect((await t.waitForCondition('AgentJob', 'redact', 'Complete')).status).toMatchObject({
      run: status.run,
      progress: { succeeded: 5, failed: 0 },
    });
  }),
);

/** Rejects updates of the DataTable `third`. Dry runs pass, so that the rejection comes after other writes. */
function createRejectionPolicy(namespace) {
  const common = { apiVersion: 'admissionregistration.k8s.io/v1', metadata: { name: namespace } };
  const rule = { apiGroups: ['apwa.dev'], apiVersions: ['*'], operations: ['UPDATE'], resources: ['datatables'] };
  const expression = "object.metadata.name != 'third' || request.dryRun";
  const namespaceSelector = { matchLabels: { 'kubernetes.io/metadata.name': namespace } };
  return [
    {
      ...common,
      kind: 'ValidatingAdmissionPolicy',
      spec: {
        matchConstraints: { resourceRules: [rule], namespaceSelector },
        validations: [{ expression, message: 'third is frozen' }],
      },
    },
    {
      ...common,
      kind: 'ValidatingAdmissionPolicyBinding',
      spec: { policyName: namespace, validationActions: ['Deny'] },
    },
  ];
}

test.concurrent(
  'after one rejected write, no consumer sees the outputs of two runs as Ready',
  withTestNamespace({}, async (t) => {
    const names = ['first', 'second', 'third'];
    const createProducer = (version) =>
      createResource('AgentJob', 'producer', {
        steps: [{ name: 'rows', sql: `SELECT id, '${version}' AS version FROM tickets` }],
        outputs: names.map((name) => ({ name, from: 'rows' })),
      });
    const sql = 'SELECT a.version AS a, b.version AS b, c.version AS c FROM "first" a, "second" b, "third" c';
    const joined = createResource('DataTable', 'joined', { derive: { from: names, sql } });
    await t.apply(createTicketTable(1), createProducer('old'), joined);
    const oldJoin = await t.waitForCondition('DataTable', 'joined', 'Ready');
    expect(await t.readRows('joined')).toEqual([{ a: 'old', b: 'old', c: 'old' }]);

    await t.apply(...createRejectionPolicy(t.namespace));
    try {
      await waitUntil('the policy to take effect', () =>
        t.kubectl('label', 'datatable/third', '--overwrite', `probe=${Date.now()}`).then(
          () => false,
          (error) => error.message.includes('third is frozen'),
        ),
      );
      await t.apply(createProducer('new'));
      const stalled = await t.waitForCondition('AgentJob', 'producer', 'KubernetesRefused');
      expect(getCurrentState(stalled)).toMatchObject({ phase: 'Stalled', message: expect.stringContaining('frozen') });
      await t.waitForCondition('DataTable', 'first', 'Publishing');
      await t.waitForCondition('DataTable', 'joined', 'WaitingForInputs');
      await expect(t.readRows('first')).rejects.toThrow('is not ready');
      await expect(t.kubectl('wait', 'datatable/first', '--for=condition=Ready', '--timeout=0')).rejects.toThrow();
      expect(await t.readRows('third')).toMatchObject([{ version: 'old' }]);
    } finally {
      await t.kubectl('delete', 'validatingadmissionpolicybinding,validatingadmissionpolicy', t.namespace);
    }

    await t.waitForCondition('AgentJob', 'producer', 'Complete');
    await t.waitForCondition('DataTable', 'joined', 'Ready', ({ status }) => status.digest !== oldJoin.status.digest);
    expect(await t.readRows('joined')).toEqual([{ a: 'new', b: 'new', c: 'new' }]);
    const readyRuns = new Map();
    const joinDigests = new Set();
    for (const { kind, metadata, status } of t.history) {
      if (kind !== 'DataTable') continue;
      if (metadata.name === 'joined' && status.digest) joinDigests.add(status.digest);
      if (!names.includes(metadata.name)) continue;
      if (status.conditions?.[0].status === 'True') readyRuns.set(metadata.name, status.lineage.run);
      else readyRuns.delete(metadata.name);
      expect(new Set(readyRuns.values()).size).toBeLessThanOrEqual(1);
    }
    expect(joinDigests.size).toBe(2);
  }),
);
