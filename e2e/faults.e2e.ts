import { spawn } from 'node:child_process';
import { setTimeout as sleep } from 'node:timers/promises';
import { beforeAll, expect, test } from '@jest/globals';
import { WebSocket } from 'ws';
import { MANAGER_PORT } from '../operator/api/internal/protocol.ts';
import { PROTOCOL } from '../operator/engine/distributed/connection.ts';
import { ANNOTATIONS } from '../operator/kube/cluster.ts';
import { isOwnCluster } from './cluster/control.ts';
import { createToken, kube, METRICS, openStore, sendApiRequest, signalPod, waitForPod } from './faults-support.ts';
import { install, OPERATOR_NAMESPACE, parseJsonLines, runCommand, waitUntil, withTestNamespace } from './harness.ts';
import { createJob, createSecret, createTemplate, createTickets, createTicketTable } from './redaction.ts';

beforeAll(install);

const withSignals = isOwnCluster ? test.concurrent : test.skip;
const hold = (contains) => ({ rules: [{ contains, action: 'hold' }] });
const ids = (rows) => rows.map(({ id }) => id);
const listTables = (token) => sendApiRequest(token, 'GET', 'keys?prefix=tables/');

withSignals(
  'a frozen manager that wakes after its replacement has its writes rejected, and billed tokens stay within the budget',
  withTestNamespace({ latency: 100 }, async (t) => {
    const budget = { tokens: 9000 };
    const model = t.createModel({ limits: { concurrency: 2 }, parameters: { max_tokens: 40 } });
    await t.apply(model, createTicketTable(300), createTemplate(), createJob({ budget }));
    const frozen = await waitForPod(t.namespace, 'manager');
    const token = await createToken(t.namespace, frozen);
    await waitUntil('a third of the budget to be spent', () => t.sim.stats().billedTokens > budget.tokens / 3);
    await signalPod(frozen, 'SIGSTOP');

    // Kubernetes runs a second pod for a Job when it has lost sight of the first.
    const labels = Object.fromEntries(
      Object.entries(frozen.metadata.labels).filter(([key]) => /apwa|managed-by/.test(key)),
    );
    const metadata = { name: 'successor', labels, annotations: frozen.metadata.annotations };
    await t.apply({ apiVersion: 'v1', kind: 'Pod', metadata, spec: frozen.spec });
    await t.waitForCondition('AgentJob', 'redact', 'BudgetExhausted');
    const { requests, billedTokens } = t.sim.stats();
    expect(billedTokens).toBeLessThanOrEqual(budget.tokens);
    expect(billedTokens).toBeGreaterThan(budget.tokens * 0.75);

    expect(await sendApiRequest(token, 'PUT', `blobs/${metadata.annotations[ANNOTATIONS.keyPrefix]}ledger`, {})).toBe(
      409,
    );
    // The stalled job releases this pod soon after its process exits, so the log is opened first.
    const logProcess = spawn('kubectl', ['--namespace', t.namespace, 'logs', '--follow', frozen.metadata.name]);
    let logText = '';
    logProcess.stdout.on('data', (chunk) => (logText += chunk));
    await waitUntil('the log to open', () => logText);
    await signalPod(frozen, 'SIGCONT');
    await waitUntil('the woken manager to stop', () => logText.includes('Superseded')).finally(() => logProcess.kill());
    expect(t.sim.stats().requests).toBe(requests);

    t.sim.configure({ latency: 0 });
    await t.patch('AgentJob', 'redact', { budget: null });
    await t.waitForCondition('AgentJob', 'redact', 'Complete');
    expect(ids(await t.readRows('clean-tickets'))).toEqual(ids(createTickets(300)));
  }),
);

test.concurrent(
  'a token opens only what its role allows, in its own namespace, and not once its pod or namespace is gone',
  withTestNamespace(hold(''), async (t) => {
    const other = `${t.namespace}-other`;
    await t.apply(t.createModel(), createTicketTable(1), createTemplate(), createJob());
    await t.waitForCondition('AgentJob', 'redact', 'Running');
    const [managerPod, workerPod] = await Promise.all(
      ['manager', 'worker'].map((role) => waitForPod(t.namespace, role)),
    );
    const [manager, worker] = await Promise.all([managerPod, workerPod].map((pod) => createToken(t.namespace, pod)));
    const misaddressed = await createToken(t.namespace, managerPod, 'other');
    expect(await Promise.all([manager, worker, misaddressed, ''].map(listTables))).toEqual([200, 403, 401, 401]);

    const keyPrefix = managerPod.metadata.annotations[ANNOTATIONS.keyPrefix];
    const beyondTheRole = [
      sendApiRequest(worker, 'PUT', `blobs/tables/${'0'.repeat(64)}.parquet`, {}),
      sendApiRequest(worker, 'PUT', `blobs/${keyPrefix}result.json`, {}),
      sendApiRequest(worker, 'POST', 'report', {}),
      sendApiRequest(worker, 'POST', 'sandboxes', {}),
      sendApiRequest(manager, 'POST', 'sandboxes', { ['0'.repeat(32)]: 'shell' }),
      sendApiRequest(manager, 'PUT', `blobs/${keyPrefix}spec.json`, {}),
    ];
    expect(await Promise.all(beyondTheRole)).toEqual(beyondTheRole.map(() => 403));

    // Pods of another namespace with the same labels and annotations. They are never scheduled.
    await runCommand('kubectl', ['create', 'namespace', other]);
    await kube.ensureServiceAccount(other, workerPod.spec.serviceAccountName);
    const [foreignManager, foreignWorker] = await Promise.all(
      [managerPod, workerPod].map(async ({ metadata: { name, labels, annotations }, spec }) => {
        const gated = { ...spec, nodeName: undefined, schedulingGates: [{ name: 'never' }] };
        const pod = { metadata: { namespace: other, name, labels, annotations }, spec: gated };
        await kube.create('Pod', { apiVersion: 'v1', kind: 'Pod', ...pod });
        return createToken(other, pod);
      }),
    );
    await waitUntil('those pods to be known', async () => (await listTables(foreignWorker)) === 403);
    const readSpec = (token) => sendApiRequest(token, 'GET', `blobs/${keyPrefix}spec.json`);
    expect([await readSpec(manager), await readSpec(foreignManager)]).toEqual([200, 404]);
    expect(await sendApiRequest(foreignManager, 'POST', 'heartbeat', { address: managerPod.status.podIP })).toBe(400);
    const joins = (token) =>
      new Promise((resolve) => {
        const headers = { authorization: `Bearer ${token}` };
        const socket = new WebSocket(`wss://${managerPod.status.podIP}:${MANAGER_PORT}`, PROTOCOL, {
          headers,
          rejectUnauthorized: false,
        });
        socket.on('open', () => (socket.close(), resolve('joined'))).on('error', ({ message }) => resolve(message));
      });
    const refused = 'Unexpected server response: 401';
    expect(await Promise.all([worker, foreignWorker, manager].map(joins))).toEqual(['joined', refused, refused]);
    await runCommand('kubectl', ['delete', 'namespace', other, '--wait=false']);

    t.sim.configure({ rules: null });
    await t.waitForCondition('AgentJob', 'redact', 'Complete');
    for (const token of [manager, worker])
      await waitUntil("a finished pod's token to die", async () => (await listTables(token)) === 401);
  }),
);

test.concurrent(
  'a namespace that is deleted in mid-run goes away, and one with the same name inherits nothing',
  withTestNamespace({ latency: 200 }, async (t) => {
    await t.apply(
      t.createModel({ limits: { concurrency: 2 } }),
      createTicketTable(2000),
      createTemplate(),
      createJob(),
    );
    await waitUntil('some answers', () => t.sim.stats().requests > 10);
    const viewer = await createToken(t.namespace);
    const old = [viewer, await createToken(t.namespace, await waitForPod(t.namespace, 'manager'))];
    expect(await Promise.all(old.map(listTables))).toEqual([200, 200]);
    expect(await (await openStore(t.namespace)).list('answers/')).not.toEqual([]);

    await runCommand('kubectl', ['delete', 'namespace', t.namespace, '--timeout=120s']);
    const { requests } = t.sim.stats();
    await runCommand('kubectl', ['create', 'namespace', t.namespace]);
    expect(await (await openStore(t.namespace)).list('')).toEqual([]);
    for (const token of old) await waitUntil('an old token to die', async () => (await listTables(token)) === 401);
    expect(t.sim.stats().requests).toBe(requests);
  }),
);

test.concurrent(
  'an edit in mid-run starts a run that repeats no request, and that run outlives its deleted inputs',
  withTestNamespace({ latency: 200 }, async (t) => {
    await t.apply(t.createModel({ limits: { concurrency: 2 } }), createTicketTable(500), createTemplate(), createJob());
    await waitUntil('some answers', () => t.sim.stats().requests > 10);
    await t.patch('AgentJob', 'redact', { outputs: [{ name: 'renamed' }] });
    await t.waitForCondition(
      'AgentJob',
      'redact',
      'Running',
      ({ status }) => status.runNumber === 2 && status.progress,
    );
    await t.kubectl('delete', 'datatable/tickets', 'subtasktemplate/redact', 'model/small');
    expect(t.sim.stats().requests).toBeLessThan(500);
    t.sim.configure({ latency: 0 });

    const { status } = await t.waitForCondition('AgentJob', 'redact', 'Complete');
    expect([status.runNumber, t.sim.stats().requests]).toEqual([2, 500]);
    expect(ids(await t.readRows('renamed'))).toEqual(ids(createTickets(500)));
    expect(t.getLatest('DataTable', 'clean-tickets')).toBeUndefined();
  }),
);

test.concurrent(
  'of two jobs that race for the same names, one publishes all and the other none, and a key rotates under both',
  withTestNamespace({ ...hold('<4>'), apiKey: 'old' }, async (t) => {
    const outputs = { a: ['x', 'y', 'only-a'], b: ['only-b', 'y', 'x'] };
    const jobs = Object.entries(outputs).map(([name, names]) =>
      createJob({ outputs: names.map((output) => ({ name: output })) }, name),
    );
    const model = t.createModel({ apiKeySecretRef: { name: 'llm', key: 'apiKey' } });
    await t.apply(
      createSecret('llm', { apiKey: 'old' }),
      model,
      createTicketTable(5),
      createTemplate({ timeout: '3s', retries: 20 }),
    );
    await t.apply(...jobs);
    await Promise.all(['a', 'b'].map((name) => t.waitForCondition('AgentJob', name, 'Running')));
    t.sim.configure({ apiKey: 'new' });
    await Promise.all(['a', 'b'].map((name) => t.waitForCondition('AgentJob', name, 'Unauthorized')));
    await t.apply(createSecret('llm', { apiKey: 'new' }));
    await Promise.all(['a', 'b'].map((name) => t.waitForCondition('AgentJob', name, 'Running')));
    await waitUntil('both to wait for their last row', () => t.sim.stats().inFlight === 2);
    t.sim.configure({ rules: null });

    const winner = await waitUntil('a winner', () =>
      ['a', 'b'].find((name) => t.getLatest('AgentJob', name).status.ended),
    );
    const loser = winner === 'a' ? 'b' : 'a';
    await t.waitForCondition('AgentJob', loser, 'OutputConflict');
    const publishers = ['x', 'y', `only-${winner}`, `only-${loser}`].map(
      (name) => t.getLatest('DataTable', name)?.metadata.annotations[ANNOTATIONS.publisher],
    );
    expect(publishers).toEqual([winner, winner, winner, undefined]);

    await t.kubectl('delete', 'datatables', 'x', 'y');
    expect((await t.waitForCondition('AgentJob', loser, 'Complete')).status.runNumber).toBe(1);
  }),
);

const MARKER = 'MARKER-7f3a';

/** Runs a job in which cells, group keys and the API key hold the marker, and much goes wrong. Counts its objects. */
async function runMarked(t, rows) {
  const faults = ['echoError', 'offSchema', 'truncate', 'refuse', 'html', '500'];
  const rules = faults.map((action, row) => ({ contains: `<${row}>`, action }));
  t.sim.configure({ apiKey: MARKER, rules: [...rules, { contains: '<9>', action: 'hold' }] });
  const data = createTickets(rows).map(({ id, text }, i) => ({
    id: MARKER + id,
    text: MARKER + text,
    key: MARKER + (i % 3),
  }));
  await t.apwa('table', 'push', 'tickets', await t.writeFile('tickets.json', JSON.stringify(data)));
  const steps = [
    { name: 'clean', template: 'redact', forEach: 'tickets' },
    { name: 'groups', template: 'broken', forEach: 'clean', groupBy: ['key'], failedInputs: 'Skip' },
    { name: 'cast', sql: 'SELECT text::INT FROM tickets' },
  ];
  const broken = createTemplate({ prompt: '{% for row in rows %}{{ row[key] }}{% endfor %}' });
  await t.apply(
    createSecret('llm', { apiKey: MARKER }),
    t.createModel({ apiKeySecretRef: { name: 'llm', key: 'apiKey' } }),
    createTemplate({ retries: 0 }),
    { ...broken, metadata: { name: 'broken' } },
    createJob({ steps, outputs: [{ name: 'out', from: 'clean' }] }),
  );
  await t.waitForCondition('AgentJob', 'redact', 'Running', ({ status }) => status.progress.failed > faults.length);
  const pods = await Promise.all(['manager', 'worker'].map((role) => waitForPod(t.namespace, role)));
  const logs = pods.map(({ metadata }) => t.kubectl('logs', '--follow', metadata.name));
  const objects = await t.kubectl('get', 'apwa,pods,jobs,networkpolicies,configmaps', '-o', 'json');
  await sleep(500);
  t.sim.configure({ rules });

  const { status } = await t.waitForCondition('AgentJob', 'redact', 'Failed');
  expect(status.progress.failed).toBe(faults.length + 3 + 1);
  const shown = await Promise.all([
    ...logs,
    t.kubectl('get', 'events', '-o', 'json'),
    runCommand('kubectl', ['--namespace', OPERATOR_NAMESPACE, 'logs', 'deployment/apwa']),
    runCommand('kubectl', ['get', '--raw', METRICS]),
  ]);
  expect(shown.join('\n')).toMatch(/run ended[^]*SubtasksFailed[^]*SubtasksFailed[^]*apwa_subtasks_total/);
  expect([...shown, objects, JSON.stringify(t.history)].filter((text) => text.includes(MARKER))).toEqual([]);
  expect(JSON.stringify(parseJsonLines(await t.apwa('job', 'errors', 'redact')))).toContain(MARKER);

  const writes = t.history.filter(({ kind }) => kind === 'AgentJob').length;
  expect(writes).toBeLessThan(10 + (Date.parse(status.ended.time) - Date.parse(status.startTime)) / 1000);
  return JSON.parse(objects).items.length;
}

test.concurrent('no cell, key or echoed error reaches an object, event, log or metric, at either size', async () => {
  const counts = [];
  await Promise.all(
    [10, 3000].map((rows) => withTestNamespace({}, async (t) => void counts.push(await runMarked(t, rows)))()),
  );
  expect(counts[0]).toBe(counts[1]);
});

test.concurrent(
  "Kubernetes' view, edit and admin roles carry apwa's, and only admin writes Models and Capabilities",
  withTestNamespace({}, async (t) => {
    const rights = [
      ['list', 'apwa.dev', 'agentjobs'],
      ['create', '', 'serviceaccounts', 'token', 'apwa-viewer'],
      ['create', '', 'serviceaccounts', 'token', 'apwa-editor'],
      ['create', 'apwa.dev', 'agentjobs'],
      ['patch', 'apwa.dev', 'models'],
      ['create', 'apwa.dev', 'capabilities'],
    ];
    const allowed = async (user, [verb, group, resource, subresource, name]) => {
      const resourceAttributes = { namespace: t.namespace, verb, group, resource, subresource, name };
      const path = '/apis/authorization.k8s.io/v1/subjectaccessreviews';
      return Number((await kube.request('POST', path, { spec: { user, resourceAttributes } })).status.allowed);
    };
    const expected = { view: '100000', edit: '111100', admin: '111111', 'apwa-editor': '111100' };
    for (const [role, bits] of Object.entries(expected)) {
      await t.kubectl('create', 'rolebinding', role, `--clusterrole=${role}`, `--user=${role}`);
      await waitUntil(`the role ${role}`, () => allowed(role, rights[0]));
      expect([role, (await Promise.all(rights.map((right) => allowed(role, right)))).join('')]).toEqual([role, bits]);
    }
  }),
);
