import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import { createServer } from 'node:http';
import { BlockList } from 'node:net';
import { afterAll, beforeAll, expect, test } from '@jest/globals';
import { parseAllDocuments } from 'yaml';
import { createNumberedRows } from '../operator/testing/rows.ts';
import { calls, createScriptedPlanner, SET_PLAN } from '../operator/testing/scripted-planner.ts';
import { isOwnCluster, withComponentStopped } from './cluster/control.ts';
import {
  createResource,
  HOST,
  install,
  OPERATOR_NAMESPACE,
  parseJsonLines,
  runCommand,
  TestNamespace,
  waitUntil,
} from './harness.ts';
import { command, createOneStepJob, loadBundledCapability } from './sandbox-support.ts';

const SANDBOXES = '--selector=apwa.dev/role=sandbox';
const visits = [];
// The fact is written by a script, so only a real browser can read it.
const site = createServer(({ url }, response) => {
  visits.push(url);
  const [, page, n] = url.split('/');
  const fact = `<p id="f"></p><script>f.textContent = 'The figure is ' + ${Number(n)} * 111</script>`;
  response.setHeader('content-type', 'text/html').end(page === 'topic' ? `<a href="/fact/${n}">Details</a>` : fact);
});
let t;

const get = async (...args) => JSON.parse(await t.kubectl('get', ...args, '-o', 'json')).items;
const listJobObjects = (job) => `--selector=apwa.dev/owner-uid=${t.getLatest('AgentJob', job).metadata.uid}`;
const results = ({ messages }) => messages.filter(({ role }) => role === 'tool').map(({ content }) => content);
const prompt = ({ messages }) => messages.find(({ role }) => role === 'user').content;
const python = (code) => calls(['python', { code }]);
const example = (name) =>
  parseAllDocuments(readFileSync(`examples/research/${name}.yaml`, 'utf8')).map((d) => d.toJS());
const waitForCleanup = (selector) =>
  waitUntil('the clean-up', async () => !(await get('pods,jobs,networkpolicies', selector)).length);

/** The sandboxes of a job whose tools have started. */
async function running(job, count) {
  await waitUntil('the job', () => t.getLatest('AgentJob', job));
  return waitUntil('sandboxes', async () => {
    const pods = await get(
      'pods',
      `${listJobObjects(job)},apwa.dev/role=sandbox`,
      '--field-selector=status.phase=Running',
    );
    const live = pods.filter(({ metadata }) => !metadata.deletionTimestamp);
    return live.length >= count && live;
  });
}

beforeAll(async () => {
  await Promise.all([install(), once(site.listen(0, HOST), 'listening')]);
  t = await TestNamespace.open({ latency: 0 });
  const network = { egress: [{ cidr: `${HOST}/32`, ports: [site.address().port] }] };
  const server = (name, image, mcp) => createResource('Capability', name, { description: name, image, mcp });
  await t.apply(
    t.createModel(),
    createResource('Model', 'large', { baseURL: t.sim.url, model: 'boss' }),
    { apiVersion: 'v1', kind: 'Secret', metadata: { name: 'tool' }, stringData: { key: 'sesame' } },
    loadBundledCapability('shell', {
      resources: { limits: { memory: '128Mi' } },
      env: [{ name: 'KEY', secretKeyRef: { name: 'tool', key: 'key' } }],
    }),
    loadBundledCapability('shell', { network }, 'granted'),
    loadBundledCapability('browser', { network }),
    server('files', 'localhost/third-party-server:dev', { command: ['mcp-server-filesystem', '/workspace'] }),
    server('no-server', 'localhost/busybox:dev', { command: ['true'] }),
    loadBundledCapability('shell', { runtimeClassName: 'absent' }, 'no-runtime'),
    server('no-image', 'Not An Image', { port: 80 }),
  );
});

afterAll(async () => {
  site.close();
  await runCommand('kubectl', ['delete', 'namespace', `${t.namespace}-other`, '--ignore-not-found', '--wait=false']);
  await t.close();
});

test('a Capability lists its tools, or says what is wrong with it', async () => {
  const { status } = await t.waitForCondition('Capability', 'shell', 'Ready');
  expect(status.tools).toEqual(['bash', 'python', 'read_file', 'write_file']);
  await t.waitForCondition('Capability', 'no-runtime', 'PodsRefused');
  await t.waitForCondition('Capability', 'no-server', 'SandboxExited');
  await t.waitForCondition('Capability', 'no-image', 'ImageUnavailable');
  await t.kubectl('delete', 'capability', 'no-server', 'no-image', 'no-runtime');
});

test('agents run Python in 20 sandboxes, each with its own files, and a loop and a hog fail alone', async () => {
  const programs = { loop: 'while True: pass', hog: 'x = []\nwhile True: x.append(b"x" * 10**7)' };
  const square = `import os
n = int(open("in.txt").read())
seen = sorted(os.listdir(".")) + [name for name in os.listdir("/tmp") if name.startswith("mark")]
open(f"/tmp/mark{n}", "w"), open(f"mark{n}", "w"), open("out.txt", "w").write(f"{n} squared")
print(__import__("json").dumps({"square": n * n, "seen": seen, "pod": os.uname().nodename}))`;
  t.sim.configure({
    respond: (request) =>
      results(request).length ? JSON.parse(results(request)[0]).stdout : python(programs[prompt(request)] ?? square),
  });
  const ids = Array.from({ length: 20 }, (_, n) => `${n}`);
  const properties = { square: { type: 'integer' }, seen: { type: 'array' }, pod: { type: 'string' } };
  const template = {
    model: 'small',
    prompt: '{{ id }}',
    capabilities: ['shell'],
    files: { inputs: [{ path: 'in.txt', content: '{{ id }}' }], artifacts: [{ path: 'out.txt' }] },
    output: { schema: { type: 'object', required: Object.keys(properties), properties } },
    timeout: '12s',
    retries: 0,
  };
  const rows = ['loop', 'hog', ...ids].map((id) => ({ id }));
  await t.apply(...createOneStepJob('python', rows, template, { tolerateFailures: 2, sandboxes: 22 }));
  await t.waitForCondition('AgentJob', 'python', 'Complete');

  const answers = await t.readRows('python-out');
  expect(answers).toMatchObject(ids.map((id) => ({ id, square: id * id, seen: ['in.txt'] })));
  expect(new Set(answers.map(({ pod }) => pod)).size).toBe(20);
  const errors = parseJsonLines(await t.apwa('job', 'errors', 'python')).map(({ id, _error }) => [id, _error.reason]);
  expect(Object.fromEntries(errors)).toEqual({ loop: 'ToolTimeout', hog: 'SandboxOutOfMemory' });
  const fetched = parseJsonLines(await t.apwa('job', 'files', 'python', '--out', t.directory));
  expect(Object.fromEntries(fetched.map(({ row, files }) => [row.id, readFileSync(files[0], 'utf8')]))).toEqual(
    Object.fromEntries(ids.map((id) => [id, `${id} squared`])),
  );
  expect(await t.apwa('job', 'transcripts', 'python', '--failed')).toMatch(/leader call: python .*while True: pass/);
  await waitForCleanup(listJobObjects('python'));
});

function browse(request) {
  const seen = results(request);
  const url = /http\S+/.exec(prompt(request))[0];
  const answer = (text) => JSON.stringify({ brief: /The figure is \d+/.exec(text)[0], sources: [url] });
  if (request.tools[0].function.name === 'ask_reader') {
    return seen.length ? answer(seen[0]) : calls(['ask_reader', { request: `Read ${url}` }]);
  }
  if (!seen.length) return calls(['browser_navigate', { url }], ['browser_snapshot', {}]);
  if (seen.length > 2) return answer(seen.at(-1));
  const target = /link "Details" \[ref=(\w+)/.exec(seen[1])[1];
  return calls(['browser_click', { target }], ['browser_snapshot', {}]);
}

function topics(count) {
  const start = (n) => `http://${HOST}:${site.address().port}/topic/${n}`;
  const inline = Array.from({ length: count }, (_, n) => ({ topic: `topic ${n}`, start: start(n) }));
  return createResource('DataTable', 'topics', { source: { inline } });
}
const briefs = async (table) => (await t.readRows(table)).map(({ brief }) => brief);
const figures = (count) => Array.from({ length: count }, (_, n) => `The figure is ${n * 111}`);

test('a leader and its helper research ten topics in the browser', async () => {
  t.sim.configure({ respond: browse });
  await t.apply(topics(10), ...example('topics').slice(1));
  await t.waitForCondition('AgentJob', 'research', 'Complete');
  expect(await briefs('briefs')).toEqual(figures(10));
  expect(new Set(visits.filter((url) => url.startsWith('/fact/'))).size).toBe(10);
  expect(await t.apwa('job', 'transcripts', 'research')).toContain('reader call: browser_click');
});

test('a manager finds the browser in the registry and gives it to its workers', async () => {
  const output_schema = { type: 'object', required: ['brief'], properties: { brief: { type: 'string' } } };
  const stage = (capability) =>
    calls(
      SET_PLAN,
      ['create_agent_preset', { name: 'surfer', system: 'Browse.', capabilities: [capability] }],
      [
        'stage_dataset_subtask',
        { name: 'work', table: 'topics', prompt: '{{ start }}', preset: 'surfer', output_schema },
      ],
      ['publish_output', { output: 'planned-briefs', from: 'work' }],
    );
  t.sim.configure({
    respond(request) {
      const found = /^(\S+): .*Tools: browser_/m.exec(results(request)[0] ?? '')?.[1];
      return createScriptedPlanner([{ turns: [calls(['list_capabilities', {}]), stage(found)] }], browse)(request);
    },
  });
  await t.apply(topics(1));
  await t.apply(...example('planned'));
  await t.waitForCondition('AgentJob', 'planned-research', 'Complete');
  expect(await briefs('planned-briefs')).toEqual(figures(1));
  const plan = await t.apwa('job', 'plan', 'planned-research');
  expect(plan).toMatch(/capabilities:\n\s+- browser/);
  await t.kubectl('apply', '--dry-run=server', '-f', await t.writeFile('plan.yaml', plan));
});

test("a third party's stdio server works unmodified, and row text reaches a command as data", async () => {
  const text = `'"; $(touch pwned) \`id\` {{ id }}\né`;
  const tool = { capability: 'files', name: 'read_text_file', arguments: { path: '/workspace/a/in.txt' } };
  const files = { inputs: [{ path: 'a/in.txt', content: '{{ text }}' }] };
  await t.apply(
    ...createOneStepJob('third', [{ text }], { tool, files }, { sandboxes: 1 }),
    ...createOneStepJob('data', [{ text }], command('printf %s "$TEXT$KEY"; ls; exit 3', { TEXT: '{{ text }}' }), {
      sandboxes: 1,
    }),
  );
  await Promise.all(['third', 'data'].map((job) => t.waitForCondition('AgentJob', job, 'Complete')));
  expect(await t.readRows('third-out')).toEqual([{ text, work: text }]);
  expect(await t.readRows('data-out')).toEqual([{ text, exitCode: 3, stdout: `${text}sesame` }]);
});

test('a sandbox reaches only what is granted, and none runs a tool where policies are not enforced', async () => {
  const elsewhere = `${t.namespace}-other`;
  await runCommand('kubectl', ['create', 'namespace', elsewhere]);
  const inOther = (...args) => runCommand('kubectl', ['--namespace', elsewhere, ...args]);
  await waitUntil('the default account', () => inOther('get', 'serviceaccount/default', '--ignore-not-found'));
  await inOther('run', 'other', '--image=localhost/busybox:dev', '--', 'nc', '-ll', '-p', '8000', '-e', 'true');

  const [enforced, open, probed] = Array.from({ length: 3 }, () => Promise.withResolvers());
  const seen = [];
  t.sim.configure({
    async respond(request) {
      if (prompt(request) !== '0') return probed.promise;
      const turn = results(request).length;
      if (turn) seen[turn - 1] = JSON.parse(JSON.parse(results(request).at(-1)).stdout);
      return turn < 2 ? [enforced, open][turn].promise : 'Done.';
    },
  });
  await t.apply(
    ...createOneStepJob(
      'probe',
      createNumberedRows(2),
      { model: 'small', prompt: '{{ id }}', capabilities: ['granted'] },
      { sandboxes: 2 },
    ),
  );
  const sandboxes = await running('probe', 2);
  const address = async (namespace, selector) => {
    const args = ['-n', namespace, 'get', 'pods', '-l', selector, '-o', 'jsonpath={.items[*].status.podIP}'];
    return waitUntil(selector, () => runCommand('kubectl', args));
  };
  const operator = await address(OPERATOR_NAMESPACE, 'app.kubernetes.io/name=apwa');
  const targets = {
    manager: [await address(t.namespace, `${listJobObjects('probe').slice(11)},apwa.dev/role=manager`), 7000],
    operator: [operator, 8080],
    metrics: [operator, 9090],
    model: [HOST, Number(new URL(t.sim.url).port)],
    other: [await address(elsewhere, 'run=other'), 8000],
    granted: [HOST, site.address().port],
  };
  const probe = python(`import json, os, socket
targets = ${JSON.stringify(targets)}
pods = ${JSON.stringify(Object.fromEntries(sandboxes.map((pod) => [pod.metadata.name, pod.status.podIP])))}
del pods[os.uname().nodename]
targets["sibling"] = [*pods.values(), 7411]
def reaches(host, port):
    with socket.socket() as s:
        s.settimeout(1)
        return s.connect_ex((host, port)) == 0
print(json.dumps({name: reaches(*target) for name, target in targets.items()}))`);
  const all = (value) => Object.fromEntries([...Object.keys(targets), 'sibling'].map((name) => [name, value]));
  enforced.resolve(probe);
  expect(await waitUntil('the probe', () => seen[0])).toEqual({ ...all(false), granted: true });
  const { spec } = sandboxes[0];
  expect([spec.automountServiceAccountToken, spec.volumes.every(({ emptyDir }) => emptyDir)]).toEqual([false, true]);

  if (!isOwnCluster) {
    for (const turn of [open, probed]) turn.resolve('Done.');
    await t.waitForCondition('AgentJob', 'probe', 'Complete');
    return;
  }
  const visit = {
    tool: { capability: 'granted', name: 'bash', arguments: { command: `curl ${HOST}:${site.address().port}/ran` } },
  };
  await withComponentStopped('policy-agent', async () => {
    open.resolve(probe);
    await t.apply(...createOneStepJob('unenforced', createNumberedRows(1), visit, { sandboxes: 1 }));
    expect(await waitUntil('the control', () => seen[1])).toEqual(all(true));
    probed.resolve('Done.');
    await t.waitForCondition('AgentJob', 'unenforced', 'NetworkPolicyNotEnforced');
    expect(visits).not.toContain('/ran');
  });
  await t.waitForCondition('AgentJob', 'unenforced', 'Complete');
  expect(visits).toContain('/ran');
});

test('the stored policy for the internet leaves out private, link-local and cluster ranges', async () => {
  // No image, so nothing ever runs under this policy.
  await t.apply(loadBundledCapability('shell', { image: 'Not An Image', network: { internet: true } }, 'online'));
  const { metadata } = await t.waitForCondition('Capability', 'online', 'ImageUnavailable');
  const selector = `--selector=apwa.dev/owner-uid=${metadata.uid}`;
  const { spec } = await waitUntil(
    'the policy',
    async () => (await get('networkpolicies', `${selector},apwa.dev/role=sandbox`))[0],
  );
  const family = (text) => (text.includes(':') ? 'ipv6' : 'ipv4');
  const within = (ip, range) => {
    const list = new BlockList();
    list.addSubnet(range.split('/')[0], Number(range.split('/')[1]), family(range));
    return family(ip) === family(range) && list.check(ip, family(ip));
  };
  const blocks = spec.egress.flatMap(({ to }) => to.flatMap(({ ipBlock }) => ipBlock ?? []));
  const allowed = (ip) => blocks.some(({ cidr, except }) => within(ip, cidr) && !except.some((e) => within(ip, e)));
  const closed = [
    HOST,
    '10.0.0.1',
    '172.16.0.1',
    '192.168.0.1',
    '100.64.0.1',
    '169.254.0.1',
    'fd00::1',
    'fe80::1',
    '::1',
  ];
  expect([...closed, '203.0.113.1', '2001:db8::1'].filter(allowed)).toEqual(['203.0.113.1', '2001:db8::1']);
  expect(spec.ingress[0].from).toHaveLength(1);
  await t.kubectl('delete', 'capability', 'online');
  await waitForCleanup(selector);
});

test('a quota means waiting, an eviction uses no attempt, and a killed manager or deleted job leaves nothing', async () => {
  await waitForCleanup(SANDBOXES);
  // Only sandboxes have a limit on their disk.
  const hard = { 'limits.ephemeral-storage': '0' };
  await t.apply({ apiVersion: 'v1', kind: 'ResourceQuota', metadata: { name: 'none' }, spec: { hard } });
  await t.apply(
    ...createOneStepJob(
      'slow',
      createNumberedRows(1),
      { ...command('touch began; sleep 600'), retries: 0 },
      { sandboxes: 1 },
    ),
  );
  await t.waitForCondition('AgentJob', 'slow', 'WaitingForQuota');
  await t.kubectl('delete', 'resourcequota', 'none');

  const began = async (before) => {
    const name = await waitUntil('another sandbox', async () =>
      (await running('slow', 1)).map(({ metadata }) => metadata.name).find((name) => name !== before),
    );
    await waitUntil('the command', () => t.kubectl('exec', name, '-c', 'tools', '--', 'ls'));
    return name;
  };
  const evicted = await began();
  const eviction = JSON.stringify({ apiVersion: 'policy/v1', kind: 'Eviction', metadata: { name: evicted } });
  await runCommand(
    'kubectl',
    ['create', '--raw', `/api/v1/namespaces/${t.namespace}/pods/${evicted}/eviction`, '-f', '-'],
    eviction,
  );
  const orphan = await began(evicted);

  await t.kubectl('delete', 'pods', `${listJobObjects('slow')},apwa.dev/role=manager`, '--force');
  await t.kubectl('wait', `pod/${orphan}`, '--for=delete', '--timeout=60s');
  await began(orphan);
  expect(t.getLatest('AgentJob', 'slow').status.progress).toMatchObject({ failed: 0, retries: 0 });

  await t.kubectl('delete', 'agentjob', 'slow');
  await waitForCleanup(listJobObjects('slow'));
});
