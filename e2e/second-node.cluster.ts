import { expect, test } from '@jest/globals';
import { LABELS } from '../operator/kube/cluster.ts';
import { listPods, waitForOperatorPod, waitForPod } from './faults-support.ts';
import { install, runCommand, upgrade, waitUntil, withTestNamespace } from './harness.ts';
import { createJob, createTemplate, createTickets, createTicketTable } from './redaction.ts';

const ROW_COUNT = 1500;
const [FIRST_NODE, SECOND_NODE] = ['node', 'second-node'];

// Only workers tolerate the second node's taint, and each node gets one of the two.
const SCHEDULING_VALUES = [
  `operator.nodeSelector.kubernetes\\.io/hostname=${FIRST_NODE}`,
  `pods.byRole.worker.tolerations[0].key=${SECOND_NODE}`,
  'pods.byRole.worker.tolerations[0].operator=Exists',
  ...[
    'maxSkew=1',
    'topologyKey=kubernetes.io/hostname',
    'whenUnsatisfiable=DoNotSchedule',
    'labelSelector.matchLabels.apwa\\.dev/role=worker',
  ].map((field) => `pods.byRole.worker.topologySpreadConstraints[0].${field}`),
];

test('a job with workers on two nodes loses no row when one node is lost', async () => {
  await install();
  await upgrade(...SCHEDULING_VALUES);

  await withTestNamespace({ latency: 500 }, async (t) => {
    const model = t.createModel({ limits: { concurrency: 8 } });
    const job = createJob({ workers: 2, budget: { tokens: 5_000_000 } });
    await t.apply(model, createTicketTable(ROW_COUNT), createTemplate(), job);
    const hasProgress = ({ status }) => status.progress?.succeeded > 20;
    const before = (await t.waitForCondition('AgentJob', 'redact', 'Running', hasProgress)).status;

    const workers = await waitUntil('both workers to connect to the endpoint', async () => {
      const pods = await listPods(t.namespace, `${LABELS.role}=worker`);
      const sockets = await runCommand('ss', ['-Htn', 'state', 'established', `sport = :${new URL(t.sim.url).port}`]);
      return pods.length === 2 && pods.every(({ status }) => sockets.includes(`${status.podIP}:`)) && pods;
    });
    expect(new Set(workers.map(({ spec }) => spec.nodeName))).toEqual(new Set([FIRST_NODE, SECOND_NODE]));
    expect((await waitForPod(t.namespace, 'manager')).spec.nodeName).toBe(FIRST_NODE);
    expect((await waitForOperatorPod()).spec.nodeName).toBe(FIRST_NODE);

    await runCommand('e2e/cluster/second-node.sh', ['kill']);
    const requestedCount = t.sim.stats().distinct;
    console.log(`${SECOND_NODE} was killed after ${requestedCount} of ${ROW_COUNT} rows were requested.`);
    expect(requestedCount).toBeLessThan(ROW_COUNT);
    t.sim.configure({ latency: 0 });
    const after = (await t.waitForCondition('AgentJob', 'redact', 'Complete')).status;

    expect(after.run).toBe(before.run);
    const expectedRows = createTickets(ROW_COUNT).map(({ id, text }) => ({ id, redacted: text }));
    expect(await t.readRows('clean-tickets')).toEqual(expectedRows);
    console.log(`${t.sim.stats().repeats} requests were repeated.`);
  })();
});
