import { execFile } from 'node:child_process';
import { setTimeout as sleep } from 'node:timers/promises';
import { promisify } from 'node:util';
import { afterAll, beforeAll, expect, test } from '@jest/globals';
import { startSim } from '../../hack/sim/server.ts';
import { isOwnCluster, withComponentStopped } from './control.ts';

// The other tests prove nothing about isolation unless this cluster really enforces policies.
const namespace = `self-check-${Date.now()}`;
const check = isOwnCluster ? test : test.skip;
let sim;

async function kubectl(args, input = '') {
  const running = promisify(execFile)('kubectl', ['--namespace', namespace, ...args]);
  running.child.stdin.end(input);
  return (await running).stdout;
}
const apply = (...items) => kubectl(['apply', '-f', '-'], JSON.stringify({ apiVersion: 'v1', kind: 'List', items }));
const object = (kind, name, spec) => ({ apiVersion: 'v1', kind, metadata: { name, labels: { name } }, spec });
const pod = (name) =>
  object('Pod', name, {
    terminationGracePeriodSeconds: 0,
    volumes: [{ name: 'data', persistentVolumeClaim: { claimName: 'data' } }],
    containers: [
      {
        name,
        image: 'localhost/busybox:dev',
        command: ['sh', '-c', 'echo stored >/data/index.html && httpd -f -p 8080 -h /data'],
        volumeMounts: [{ name: 'data', mountPath: '/data' }],
      },
    ],
  });
const policy = (name, spec) => ({
  ...object('NetworkPolicy', name, { podSelector: { matchLabels: { name } }, ...spec }),
  apiVersion: 'networking.k8s.io/v1',
});

/** Rules take a moment to follow a policy, so this waits for the expected picture. */
async function expectReach(expected) {
  const probe = (url) => `(timeout 1 wget -qO- ${url} >/dev/null && echo true || echo false)`;
  const script = `${probe('http://server:8080')}; ${probe(new URL('/stats', sim.url))}`;
  let seen;
  for (let attempt = 0; attempt < 20; attempt++, await sleep(250)) {
    const [pod, node] = (await kubectl(['exec', 'client', '--', 'sh', '-c', script])).split('\n');
    seen = { pod: pod === 'true', node: node === 'true' };
    if (seen.pod === expected.pod && seen.node === expected.node) break;
  }
  expect(seen).toEqual(expected);
}

beforeAll(async () => {
  sim = await startSim({ host: process.env.APWA_E2E_HOST });
  await kubectl(['create', 'namespace', namespace]);
  await kubectl(['wait', '--for=create', 'serviceaccount/default']);
  await apply(
    object('PersistentVolumeClaim', 'data', {
      accessModes: ['ReadWriteOnce'],
      resources: { requests: { storage: '1Gi' } },
    }),
    object('Service', 'server', { selector: { name: 'server' }, ports: [{ port: 8080 }] }),
    pod('server'),
    pod('client'),
  );
  await kubectl(['wait', '--for=condition=Ready', '--timeout=120s', 'pod', '--all']);
});

afterAll(async () => {
  await sim.close();
  await kubectl(['delete', 'namespace', namespace, '--wait=false']);
});

check('policies are enforced both ways, and only while the agent runs', async () => {
  await expectReach({ pod: true, node: true });
  await apply(policy('server', { policyTypes: ['Ingress'] }));
  await expectReach({ pod: false, node: true });
  await apply(
    policy('server', { ingress: [{ from: [{ podSelector: { matchLabels: { name: 'client' } } }] }] }),
    policy('client', { policyTypes: ['Egress'], egress: [{ to: [{ namespaceSelector: {} }] }] }),
  );
  await expectReach({ pod: true, node: false });
  const sims = { to: [{ ipBlock: { cidr: `${process.env.APWA_E2E_HOST}/32` } }], ports: [{ port: sim.port }] };
  await apply(policy('client', { policyTypes: ['Egress'], egress: [sims] }));
  await expectReach({ pod: false, node: true });
  await withComponentStopped('policy-agent', () => expectReach({ pod: true, node: true }));
  await expectReach({ pod: false, node: true });
});

check('the service proxy reads what a non-root pod wrote to a claim, after the API server was killed', async () => {
  const read = () => kubectl(['get', '--raw', `/api/v1/namespaces/${namespace}/services/server:8080/proxy/`]);
  await withComponentStopped('apiserver', () => expect(read()).rejects.toThrow(/refused/));
  expect(await read()).toBe('stored\n');
});
