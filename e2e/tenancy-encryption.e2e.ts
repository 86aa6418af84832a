import { spawn } from 'node:child_process';
import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { join } from 'node:path';
import { connect } from 'node:tls';
import { beforeAll, expect, test } from '@jest/globals';
import { Agent, fetch } from 'undici';
import { API_PORT, GRAPH_TLS_PORT, MANAGER_PORT } from '../operator/api/internal/protocol.ts';
import { LABELS } from '../operator/kube/cluster.ts';
import { authority } from '../operator/testing/tls.ts';
import { isOwnCluster } from './cluster/control.ts';
import { listPods, waitForOperatorPod, waitForPod } from './faults-support.ts';
import { createResource, install, OPERATOR_NAMESPACE, runCommand, waitUntil, withTestNamespace } from './harness.ts';
import { createJob, createSecret, createTemplate, createTicketTable } from './redaction.ts';

beforeAll(install);

// The base64url encoding of `{"alg"`, with which every ServiceAccount token starts.
const TOKEN_PREFIX = 'eyJhbGci';

/** Captures the pod bridge during `action`. Resolves to a function that prints the packets that match a filter. */
async function capturePackets(path, action) {
  const options = ['--interface=cni0', '--relinquish-privileges=root', '--immediate-mode', '--buffer-size=131072'];
  const tcpdump = spawn('tcpdump', [...options, '-w', path, 'tcp']);
  const closed = once(tcpdump, 'close');
  let stderr = '';
  tcpdump.stderr.on('data', (chunk) => (stderr += chunk));
  try {
    await waitUntil('tcpdump to start', () => stderr.includes('listening on') || tcpdump.exitCode !== null);
    await action();
  } finally {
    tcpdump.kill('SIGINT');
    await closed;
  }
  expect(stderr).toMatch(/^0 packets dropped by kernel/m);
  return (filter) => runCommand('tcpdump', ['--relinquish-privileges=root', '-nqA', '-r', path, filter]);
}

/** Rejects unless the server's certificate is valid for `peer`. */
async function getSerialNumber(host, port, peer) {
  const socket = connect({ host, port, ...peer });
  try {
    await once(socket, 'secureConnect');
    return socket.getPeerCertificate().serialNumber;
  } finally {
    socket.destroy();
  }
}

(isOwnCluster ? test.concurrent : test.skip)(
  'a capture of a push, a job and a read has no cell and no token, except the requests to an http endpoint',
  withTestNamespace({}, async (t) => {
    const cell = randomUUID();
    const rows = Array.from({ length: 20 }, (_, id) => JSON.stringify({ id, text: `${cell} ${id}` }));
    const printPackets = await capturePackets(join(t.directory, 'pods.pcap'), async () => {
      await t.apwa('table', 'push', 'tickets', await t.writeFile('tickets.jsonl', rows.join('\n')));
      await t.apply(t.createModel(), createTemplate(), createJob());
      await t.waitForCondition('AgentJob', 'redact', 'Complete');
      expect(await t.readRows('clean-tickets')).toHaveLength(rows.length);
      expect((await t.readRows('tickets'))[0].text).toContain(cell);
    });

    const endpointFilter = `port ${new URL(t.sim.url).port}`;
    expect((await printPackets(endpointFilter)).includes(cell)).toBe(true);
    const otherPackets = await printPackets(`not ${endpointFilter}`);
    expect([cell, TOKEN_PREFIX].filter((secret) => otherPackets.includes(secret))).toEqual([]);
    // Compression alone can hide a cell, so each hop must also show a TLS handshake and no HTTP.
    for (const [port, servername] of [
      [API_PORT, 'apwa'],
      [MANAGER_PORT, '.manager.apwa'],
    ]) {
      const packets = await printPackets(`port ${port}`);
      expect([port, packets.includes(servername), packets.includes('HTTP/1.1')]).toEqual([port, true, false]);
    }
  }),
);

test.concurrent(
  'a served graph gains TLS from a Secret, keeps its http URL, and loads a renewed certificate without a new pod',
  withTestNamespace({}, async (t) => {
    const peer = { ca: authority.rootCertificate, servername: `math-graph.${t.namespace}.svc` };
    const applyCertificate = async () => {
      const { cert, key } = await authority.issueCredentials(peer.servername);
      const metadata = { name: 'math-tls', labels: { 'apwa.dev/allow-tables': 'true' } };
      await t.apply({ ...createSecret('math-tls', { 'tls.crt': cert, 'tls.key': key }), metadata });
    };
    const spec = {
      model: 'small',
      agents: [{ name: 'solver', system: 'Solve it.' }],
      exit: { agent: 'solver' },
      serve: { anonymous: true, tls: { secretName: 'math-tls' } },
    };
    await applyCertificate();
    await t.apply(t.createModel(), createResource('WorkflowGraph', 'math', spec));
    const { status } = await t.waitForCondition('WorkflowGraph', 'math', 'Ready');
    const address = await t.kubectl('get', 'service', 'math-graph', '-o', 'jsonpath={.spec.clusterIP}');
    const dispatcher = new Agent({ connect: { ...peer, timeout: 1000 } });
    const body = JSON.stringify({ model: 'math', messages: [{ role: 'user', content: '1 + 1' }] });
    const request = { method: 'POST', headers: { 'content-type': 'application/json' }, body, dispatcher };
    expect([status.url, status.tlsURL]).toEqual([
      `http://${peer.servername}:8000/v1`,
      `https://${peer.servername}:8443/v1`,
    ]);
    for (const baseURL of [status.url, status.tlsURL]) {
      const url = `${baseURL.replace(peer.servername, address)}/chat/completions`;
      expect((await waitUntil(url, () => fetch(url, request).catch(() => undefined))).status).toBe(200);
    }

    const pod = await waitForPod(t.namespace, 'server');
    const getServedSerialNumber = () => getSerialNumber(pod.status.podIP, GRAPH_TLS_PORT, peer);
    const original = await getServedSerialNumber();
    await applyCertificate();
    let syncCount = 0;
    await waitUntil('the renewed certificate', async () => {
      // A change to the pod makes the kubelet refresh its volumes before the periodic sync.
      await t.kubectl('annotate', 'pod', pod.metadata.name, '--overwrite', `sync=${Math.floor(syncCount++ / 10)}`);
      return (await getServedSerialNumber()) !== original;
    });
    expect((await waitForPod(t.namespace, 'server')).status.containerStatuses).toEqual(pod.status.containerStatuses);
  }),
);

test(
  "a job keeps its pods and repeats no request when the operator's certificate changes",
  withTestNamespace({ latency: 500 }, async (t) => {
    const runKubectl = (...args) => runCommand('kubectl', ['--namespace', OPERATOR_NAMESPACE, ...args]);
    const ca = atob(await runKubectl('get', 'secret', 'apwa-ca', '-o', 'jsonpath={.data.tls\\.crt}'));
    const getOperatorSerialNumber = async () =>
      getSerialNumber((await waitForOperatorPod()).status.podIP, API_PORT, { ca, servername: 'apwa' });
    const listContainers = async () =>
      (await listPods(t.namespace, `${LABELS.role} in (manager,worker)`)).map(
        ({ status }) => status.containerStatuses?.[0].containerID,
      );
    await t.apply(t.createModel({ limits: { concurrency: 1 } }), createTicketTable(400), createTemplate(), createJob());
    await waitUntil('the first requests', () => t.sim.stats().requests > 1);
    const [original, containers] = [await getOperatorSerialNumber(), await listContainers()];

    await runKubectl('delete', 'pod', (await waitForOperatorPod()).metadata.name);
    await runKubectl('rollout', 'status', 'deployment/apwa', '--timeout=120s');
    expect(await waitUntil('the new operator', () => getOperatorSerialNumber().catch(() => undefined))).not.toBe(
      original,
    );
    const requestCount = t.sim.stats().requests;
    await t.waitForCondition(
      'AgentJob',
      'redact',
      'Running',
      ({ status }) => status.progress?.succeeded > requestCount,
    );
    expect(await listContainers()).toEqual(containers);

    t.sim.configure({ latency: 0 });
    await t.waitForCondition('AgentJob', 'redact', 'Complete');
    expect(t.sim.stats().requests).toBe(400);
  }),
);
