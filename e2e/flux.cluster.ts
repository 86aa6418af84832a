// Run by e2e/flux.sh, which starts Flux's controllers and deletes the namespaces afterwards.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { cpSync, readFileSync, writeFileSync } from 'node:fs';
import { createServer } from 'node:http';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { beforeAll, expect, test } from '@jest/globals';
import { startSim } from '../hack/sim/server.ts';
import { apwa, formatList, HOST, install, parseJsonLines, runCommand, waitUntil } from './harness.ts';

const REPOSITORY = join(process.env.APWA_FLUX_WORK_DIRECTORY, 'repository');
const HEALTH_POLL_INTERVAL_MS = 5000;

const runGit = (...args) =>
  runCommand('git', ['-C', REPOSITORY, '-c', 'user.name=test', '-c', 'user.email=test@example.com', ...args]);

async function createRepository(baseURL) {
  cpSync('examples/gitops', REPOSITORY, { recursive: true });
  const modelPath = join(REPOSITORY, 'workloads/model.yaml');
  writeFileSync(modelPath, readFileSync(modelPath, 'utf8').replace('http://llm.ai.svc:8000/v1', baseURL));
  // The operator's Helm release and namespace are shared with other tests, so Flux must not manage them.
  writeFileSync(
    join(REPOSITORY, 'flux/operator/apwa.yaml'),
    JSON.stringify({ apiVersion: 'v1', kind: 'Namespace', metadata: { name: 'support' } }),
  );
  await runGit('init', '--initial-branch=main');
  await runGit('add', '.');
  await runGit('commit', '--no-gpg-sign', '--message=Add the example');
}

/** Serves REPOSITORY on loopback over Git's smart HTTP protocol, because Flux accepts only HTTP and SSH. */
async function startGitServer() {
  const server = createServer((request, response) => {
    const isDiscovery = request.method === 'GET';
    response.setHeader('content-type', `application/x-git-upload-pack-${isDiscovery ? 'advertisement' : 'result'}`);
    if (isDiscovery) response.write('001e# service=git-upload-pack\n0000');
    const child = spawn('git', [
      'upload-pack',
      '--stateless-rpc',
      ...(isDiscovery ? ['--advertise-refs'] : []),
      REPOSITORY,
    ]);
    request.pipe(child.stdin);
    child.stdout.pipe(response);
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  return server;
}

async function getCondition(namespace, resource, type) {
  const { status } = JSON.parse(await runCommand('kubectl', ['--namespace', namespace, 'get', resource, '-o', 'json']));
  return status?.conditions?.find((condition) => condition.type === type);
}

const getSupportCondition = (type) => getCondition('flux-system', 'kustomization/support', type);
const getJobCondition = (type) => getCondition('support', 'agentjob/triage', type);

beforeAll(install);

test('Flux applies the workloads, and their Kustomization is Ready only once the job is Complete', async () => {
  const sim = await startSim({ host: HOST, rules: [{ contains: '', action: 'hold' }] });
  const gitServer = await startGitServer();
  try {
    await createRepository(sim.url);
    const source = {
      apiVersion: 'source.toolkit.fluxcd.io/v1',
      kind: 'GitRepository',
      metadata: { name: 'flux-system', namespace: 'flux-system' },
      spec: {
        interval: '10s',
        url: `http://127.0.0.1:${gitServer.address().port}/repository`,
        ref: { branch: 'main' },
      },
    };
    await runCommand('kubectl', ['apply', '-f', '-'], formatList([source]));
    await runCommand('kubectl', [
      '-n',
      'flux-system',
      'wait',
      '--for=condition=Ready',
      'gitrepository/flux-system',
      '--timeout=60s',
    ]);
    await runCommand('kubectl', ['apply', '-f', 'examples/gitops/flux/cluster/apwa.yaml']);

    await waitUntil('a model request from the job', () => sim.stats().requests > 0);
    await waitUntil('the health check to start', () => getSupportCondition('Healthy'));
    // A health check that ignored the running job would pass within these polls.
    await sleep(2.5 * HEALTH_POLL_INTERVAL_MS);
    expect(await getJobCondition('Complete')).not.toEqual(expect.objectContaining({ status: 'True' }));
    expect(await getSupportCondition('Ready')).toMatchObject({ status: 'Unknown', reason: 'Progressing' });

    sim.configure({ rules: null });
    await waitUntil(
      'the Kustomization to be Ready',
      async () => (await getSupportCondition('Ready')).status === 'True',
    );
    expect(await getJobCondition('Complete')).toMatchObject({ status: 'True' });
    expect(parseJsonLines(await apwa('table', 'get', 'routed-requests', '--namespace', 'support'))).toHaveLength(2);
  } finally {
    gitServer.close();
    await sim.close();
  }
});
