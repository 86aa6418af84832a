import { readFile } from 'node:fs/promises';
import { setTimeout as sleep } from 'node:timers/promises';
import { afterAll, beforeAll, expect, test } from '@jest/globals';
import { uniform } from '../hack/sim/random.ts';
import { getLastState } from '../operator/api/conditions.ts';
import { LABELS } from '../operator/kube/cluster.ts';
import { isOwnCluster, mountTmpfs, withComponentStopped } from './cluster/control.ts';
import { listPods, openStore, signalPod, waitForOperatorPod, waitForPod } from './faults-support.ts';
import {
  apwa,
  createResource,
  formatList,
  install,
  OPERATOR_NAMESPACE,
  parseJsonLines,
  runCommand,
  TestNamespace,
  upgrade,
  waitUntil,
  withTestNamespace,
} from './harness.ts';
import { createJob, createTemplate, createTickets, createTicketTable } from './redaction.ts';

// `make soak` raises these.
const SEED = Number(process.env.APWA_SOAK_SEED ?? 1);
const ROUNDS = Number(process.env.APWA_SOAK_ROUNDS ?? 1);
const ROWS = 20_000;
const CONCURRENCY = 64;

const testOnOwnCluster = isOwnCluster ? test : test.skip;
const inOperator = (...args) => runCommand('kubectl', ['--namespace', OPERATOR_NAMESPACE, ...args]);
let t, disk, values;

// An operator for one namespace, with caps, on a store that is small enough to fill.
beforeAll(async () => {
  if (!isOwnCluster) return;
  await install();
  t = await TestNamespace.open({ log: true });
  disk = await mountTmpfs(t.namespace, '32m');
  const metadata = { name: t.namespace };
  const [size, common] = [{ storage: '32Mi' }, { storageClassName: '', accessModes: ['ReadWriteOnce'] }];
  const storage = [
    { kind: 'PersistentVolume', spec: { ...common, capacity: size, hostPath: { path: disk.path } } },
    { kind: 'PersistentVolumeClaim', spec: { ...common, resources: { requests: size }, volumeName: t.namespace } },
  ].map((object) => ({ apiVersion: 'v1', metadata, ...object }));
  await runCommand('kubectl', ['--namespace', OPERATOR_NAMESPACE, 'apply', '-f', '-'], formatList(storage));
  const caps = ['caps.runningJobs=1', 'caps.workers=2', 'caps.capabilityImages={localhost/approved/}'];
  values = [`store.existingClaim=${t.namespace}`, `namespaces={${t.namespace}}`, ...caps];
  await upgrade(...values);
});

afterAll(async () => {
  if (!disk) return;
  await upgrade();
  await inOperator('delete', `pvc/${t.namespace}`, `pv/${t.namespace}`, '--wait=false');
  await Promise.all([t.close(), disk.remove()]);
});

/** The row or group that a prompt, or the simulator's answer to it, is about. Both begin by naming it. */
const getSubject = (text) => /<(group )?\d+>/.exec(text)?.[0];
const listRequestedSince = (index) =>
  t.sim
    .stats()
    .log.slice(index)
    .map(({ body }) => getSubject(body.messages.at(-1).content));

async function committed(store) {
  const segments = await Promise.all((await store.list('answers/')).map((key) => store.get(key)));
  // A segment that has vanished was merged into a new one.
  if (segments.includes(undefined)) return committed(store);
  return new Set(segments.flatMap((segment) => segment.toString().split('\n').map(getSubject).filter(Boolean)));
}

const force = async (role) =>
  t.kubectl('delete', 'pod', (await waitForPod(t.namespace, role)).metadata.name, '--force', '--grace-period=0');

const FAULTS = {
  'a worker is killed': async () => signalPod(await waitForPod(t.namespace, 'worker'), 'SIGKILL'),
  "the manager's pod is lost": async (round) =>
    round % 2 ? signalPod(await waitForPod(t.namespace, 'manager'), 'SIGKILL') : force('manager'),
  'the operator is killed': async () => signalPod(await waitForOperatorPod(), 'SIGKILL'),
  'the API server is killed': () => withComponentStopped('apiserver', () => sleep(1000)),
  "the operator's watches are cut": async () => {
    const filter = ['state', 'established', 'sport', '=', ':6443', 'dst', (await waitForOperatorPod()).status.podIP];
    expect(await runCommand('ss', ['--kill', '--no-header', '--tcp', ...filter])).toContain(':6443');
  },
  'a helm upgrade replaces every pod': async (round) => {
    const memory = `${200 + round}Mi`;
    await upgrade(
      ...values,
      ...['manager', 'worker'].map((role) => `pods.resources.${role}.requests.memory=${memory}`),
    );
    await waitUntil('the new pods', async () => {
      const pods = await listPods(t.namespace, LABELS.role);
      return pods.length && pods.every(({ spec }) => spec.containers[0].resources.requests.memory === memory);
    });
  },
  'the store is full': async () => {
    const shell = (script) => inOperator('exec', 'deployment/apwa', '--', 'sh', '-c', script);
    await expect(shell('cat /dev/zero > /store/filler')).rejects.toThrow('No space left');
    await t.waitForCondition('AgentJob', 'summarize', 'StoreUnavailable');
    await waitUntil('the calls in flight', () => !t.sim.stats().inFlight);
    const { requests } = t.sim.stats();
    await sleep(1500);
    expect(t.sim.stats().requests).toBe(requests);
    await shell('rm /store/filler');
  },
};

function createTwoLevelJob(model) {
  const output = { schema: { type: 'object', required: ['summary'], properties: { summary: { type: 'string' } } } };
  const combine = '<group {{ part }}> {% for row in rows %}{{ row.summary }}\n{% endfor %}';
  const steps = [
    { name: 'notes', template: 'note', forEach: 'tickets' },
    { name: 'parts', template: 'combine', forEach: 'notes', groupBy: ['part'] },
  ];
  return [
    model,
    createResource('SubtaskTemplate', 'note', { model: 'small', prompt: '{{ text }}', output }),
    createResource('SubtaskTemplate', 'combine', { model: 'small', prompt: combine, output }),
    createResource('AgentJob', 'summarize', {
      steps,
      outputs: steps.map(({ name }) => ({ name, from: name })),
      workers: 5,
    }),
  ];
}

async function undisturbed(path) {
  let outputs;
  await withTestNamespace({ latency: 0 }, async (other) => {
    const file = await other.writeFile('job.json', formatList(createTwoLevelJob(other.createModel())));
    await apwa('run', '-f', file, '--table', `tickets=${path}`, '--state', other.directory, '--out', other.directory);
    const read = async (name) => parseJsonLines(await readFile(`${other.directory}/${name}.jsonl`, 'utf8'));
    outputs = [await read('notes'), await read('parts')];
  })();
  return outputs;
}

/** Brings each fault once a round, in a seeded order and at seeded points of the run. Reports what each one cost. */
async function disturb() {
  const store = await openStore(t.namespace);
  const plan = Array.from({ length: ROUNDS }, (_, round) => Object.keys(FAULTS).map((name) => ({ name, round })))
    .flat()
    .map((fault, i) => ({ ...fault, at: Math.floor(1 + uniform(SEED, i, 0) * ROWS * 0.7) }))
    .sort((a, b) => a.at - b.at);
  const report = [];
  for (const { name, round, at } of plan) {
    t.sim.configure({ latency: 20 });
    await waitUntil(`${at} rows`, () => t.sim.stats().distinct >= at);
    // Slow enough that the run cannot end during the faults.
    t.sim.configure({ latency: 1000 * ROUNDS });
    const safe = await committed(store);
    const before = t.sim.stats();
    await FAULTS[name](round);
    const after = t.sim.stats();
    const [uncommitted, meanwhile] = [before.distinct - safe.size, after.distinct - before.distinct];
    t.sim.configure({ latency: 200 });
    await waitUntil(`progress after ${name}`, () => t.sim.stats().distinct > after.distinct + 3 * CONCURRENCY);
    await t.waitForCondition('AgentJob', 'summarize', 'Running');

    expect([name, listRequestedSince(before.requests).filter((subject) => safe.has(subject))]).toEqual([name, []]);
    const repeated = t.sim.stats().repeats - before.repeats;
    expect(repeated).toBeLessThanOrEqual(Math.min(uncommitted + meanwhile, 2 * CONCURRENCY));
    report.push(
      `${name} at row ${before.distinct}: ${repeated} calls repeated, of ${uncommitted} not yet committed and ${meanwhile} begun meanwhile`,
    );
  }
  return report;
}

testOnOwnCluster(
  `a two-level job of ${ROWS} rows gives the output of an undisturbed run, whatever is killed (seed ${SEED})`,
  async () => {
    const rows = createTickets(ROWS).map((row, i) => ({ ...row, part: Math.floor(i / 100) }));
    const path = await t.writeFile('tickets.json', JSON.stringify(rows));
    t.sim.configure({ latency: 1000, rules: [{ contains: `<${ROWS - 1}>`, action: 'hold' }] });
    await t.apwa('table', 'push', 'tickets', path);
    await t.apply(...createTwoLevelJob(t.createModel({ limits: { concurrency: CONCURRENCY } })));
    const expected = await undisturbed(path);

    await t.waitForCondition('AgentJob', 'summarize', 'Running');
    await t.apply(createTemplate(), createJob({ sample: 1 }));
    await t.waitForCondition('AgentJob', 'redact', 'Queued');
    await t.patch('AgentJob', 'redact', { suspend: true });
    expect(await listPods(t.namespace, `${LABELS.role}=worker`)).toHaveLength(2);

    const report = await disturb();
    t.sim.configure({ latency: 0, rules: null });
    const { status } = await t.waitForCondition('AgentJob', 'summarize', 'Complete');
    expect(status).toMatchObject({ runNumber: 1, progress: { succeeded: ROWS + ROWS / 100, failed: 0 } });
    expect([await t.readRows('notes'), await t.readRows('parts')]).toEqual(expected);
    const { repeats, distinct } = t.sim.stats();
    process.stdout.write(`${report.join('\n')}\nIn all: ${repeats} repeats among ${distinct} simulated calls.\n`);
  },
  300_000 * ROUNDS,
);

testOnOwnCluster(
  'under a cap of one, a job that is paused releases its slot to another, and queues to continue',
  async () => {
    const withPods = await t.watchJobsWithPods();
    const before = t.sim.stats();
    const calls = () => t.sim.stats().requests - before.requests;
    const own = (name, spec) => [
      createResource('SubtaskTemplate', name, { model: 'small', prompt: `${name}: {{ text }}` }),
      createResource('AgentJob', name, { steps: [{ name: 'clean', template: name, forEach: 'few' }], ...spec }),
    ];
    const yields = (name, reason) => t.waitForCondition('AgentJob', name, reason, ({ status }) => status.yielded);
    // Skips the release delay and the retry delay.
    const backdate = (name, path) => {
      const patch = JSON.stringify([{ op: 'replace', path: `/status/${path}`, value: '2000-01-01T00:00:00Z' }]);
      return t.kubectl('patch', 'agentjob', name, '--subresource=status', '--type=json', '--patch', patch);
    };

    t.sim.configure({ latency: 0, rules: [{ contains: 'slow: Ticket <3>', action: 'hold' }] });
    const few = createResource('DataTable', 'few', { source: { inline: createTickets(4) } });
    await t.apply(t.createModel(), few, ...own('thrifty', { budget: { subtasks: 2 } }));
    const paused = await t.waitForCondition('AgentJob', 'thrifty', 'BudgetExhausted');
    const steps = [
      { name: 'clean', template: 'slow', forEach: 'few' },
      { name: 'whole', template: 'count', forEach: 'clean', groupBy: [] },
    ];
    const count = createResource('SubtaskTemplate', 'count', { model: 'small', prompt: '{{ rows.size }}' });
    await t.apply(count, ...own('slow', { steps }));
    await yields('thrifty', 'BudgetExhausted');
    await waitUntil('the calls of the second job', () => calls() === 6);

    await t.patch('AgentJob', 'thrifty', { budget: { subtasks: 4 } });
    await t.patch('AgentJob', 'slow', { suspend: true });
    await t.waitForCondition('AgentJob', 'thrifty', 'Queued');
    await sleep(3000);
    expect([t.getLatest('AgentJob', 'slow').status.yielded, calls()]).toEqual([undefined, 6]);
    t.sim.configure({ rules: null });
    const { status } = await t.waitForCondition('AgentJob', 'thrifty', 'Complete');
    expect(status).toMatchObject({
      run: paused.status.run,
      progress: { usage: { calls: 4 }, unconfirmed: { tokens: 0 } },
    });
    await yields('slow', 'Suspended');
    expect(calls()).toBe(8);
    await t.patch('AgentJob', 'slow', { suspend: false });
    await t.waitForCondition('AgentJob', 'slow', 'Complete');
    expect(calls()).toBe(9);

    t.sim.configure({ apiKey: 'another' });
    await t.apply(...own('refused'));
    await t.waitForCondition('AgentJob', 'refused', 'Unauthorized');
    await backdate('refused', 'conditions/1/lastTransitionTime');
    await t.apply(...own('next'));
    expect(getLastState(await yields('refused', 'Unauthorized')).message).toMatch(
      /restarts them at .* rejected the key/,
    );
    await t.waitForCondition('AgentJob', 'next', 'Unauthorized');
    await backdate('refused', 'yielded/retryTime');
    await t.waitForCondition('AgentJob', 'refused', 'Queued', (job) => getLastState(job).reason === 'Unauthorized');
    t.sim.configure({ apiKey: null });
    await t.waitForCondition('AgentJob', 'refused', 'Complete');
    await t.waitForCondition('AgentJob', 'next', 'Complete');
    expect(withPods.most).toBe(1);
  },
);

testOnOwnCluster('the operator keeps to its namespaces and to the allowed images', async () => {
  await withTestNamespace({}, async (outside) => {
    await outside.apply(createTicketTable(1));
    await t.apply(
      createResource('Capability', 'shell', {
        image: 'localhost/busybox:dev',
        description: 'A shell.',
        mcp: { command: ['sh'] },
      }),
    );
    await t.waitForCondition('Capability', 'shell', 'ImageNotAllowed');
    expect(outside.getLatest('DataTable', 'tickets').status).toEqual({ observedGeneration: -1 });
    const asOperator = `--as=system:serviceaccount:${OPERATOR_NAMESPACE}:apwa`;
    await expect(outside.kubectl('get', 'jobs', asOperator)).rejects.toThrow('Forbidden');
    await t.kubectl('get', 'jobs', asOperator);
  })();
});
