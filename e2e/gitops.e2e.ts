import { globSync, readFileSync } from 'node:fs';
import { beforeAll, expect, test } from '@jest/globals';
import { parse } from 'yaml';
import { createAgentResponder, createQuestionRows } from '../hack/sim/agents.ts';
import { getCurrentState } from '../operator/api/conditions.ts';
import { KINDS } from '../operator/api/v1alpha1/kinds.ts';
import { createSlowChain, WORLD } from '../operator/testing/slow-chain.ts';
import {
  createResource,
  formatList,
  install,
  OPERATOR_NAMESPACE,
  parseJsonLines,
  runCommand,
  withTestNamespace,
} from './harness.ts';
import { createJob } from './redaction.ts';

const HEALTH_CHECKS = 'examples/gitops/argocd/argocd-cm.yaml';
const VERDICTS = {
  Ready: ['Current', 'Healthy'],
  Reconciling: ['InProgress', 'Progressing'],
  Stalled: ['Failed', 'Degraded'],
};

beforeAll(install);

test(
  'a job and an optimization leave no drift, and Argo CD and kstatus read every status on the way',
  withTestNamespace({ respond: createAgentResponder(WORLD, 0.02) }, async (t) => {
    const workloads = await runCommand('kubectl', ['kustomize', 'examples/gitops/workloads']);
    const others = [
      createResource('DataTable', 'questions', { source: { inline: createQuestionRows(60) } }),
      createResource('WorkflowGraph', 'math', { ...createSlowChain(), model: 'terse' }),
      { ...t.createModel({ parameters: { max_tokens: 20 } }), metadata: { name: 'terse' } },
      createResource('Model', 'loopback', { baseURL: 'http://127.0.0.1:1/v1', model: 'none' }),
      createResource('Capability', 'broken', {
        description: 'It exits.',
        image: process.env.APWA_E2E_IMAGE,
        mcp: { command: ['false'] },
      }),
      createJob(
        {
          steps: [{ name: 'route', template: 'triage', forEach: 'requests' }],
          outputs: [{ name: 'later' }],
          suspend: true,
        },
        'paused',
      ),
    ];
    const files = [
      `--filename=${await t.writeFile('workloads.yaml', workloads.replace('http://llm.ai.svc:8000/v1', t.sim.url))}`,
      `--filename=${await t.writeFile('others.json', formatList(others))}`,
    ];
    await t.kubectl('apply', '--server-side', ...files);
    await t.waitForCondition('AgentJob', 'triage', 'Complete');
    await t.waitForCondition('AgentJob', 'paused', 'Suspended');
    const { metadata } = await t.waitForCondition('WorkflowGraph', 'math', 'Optimized');
    expect(metadata.annotations).toHaveProperty(['apwa.dev/optimized-dag']);
    expect(await t.kubectl('diff', '--server-side', ...files)).toBe('');

    await t.patch('AgentJob', 'paused', { suspend: false });
    const drift = t.kubectl('diff', '--server-side', '--force-conflicts', ...files);
    await expect(drift).rejects.toMatchObject({ code: 1 });

    // The scripts take the way that the manual gives, through kubectl's YAML reader.
    await t.kubectl('create', 'configmap', 'argocd-cm');
    const { data } = parse(
      await t.kubectl('patch', 'configmap', 'argocd-cm', '--patch-file', HEALTH_CHECKS, '-o', 'yaml'),
    );
    const objects = [...t.history];
    const input = objects.map((object) =>
      JSON.stringify({ object, script: data[`resource.customizations.health.apwa.dev_${object.kind}`] }),
    );
    const verdicts = parseJsonLines(await runCommand('apwa-health', [], input.join('\n')));
    objects.forEach((object, i) => {
      const { phase = 'Reconciling', reason, message = 'not seen' } = getCurrentState(object) ?? {};
      const [kstatus, status] = VERDICTS[phase];
      expect({ object, ...verdicts[i] }).toEqual({
        object,
        kstatus,
        argo: { status: reason === 'Suspended' ? reason : status, message: expect.stringContaining(message) },
      });
    });
    expect(new Set(objects.map(({ kind }) => kind))).toEqual(new Set(Object.keys(KINDS)));
    expect(new Set(verdicts.map(({ argo }) => argo.status))).toEqual(
      new Set(['Healthy', 'Progressing', 'Degraded', 'Suspended']),
    );
  }),
);

test(
  'the packaged chart passes helm test, install.yaml is accepted, and each charted metric is served',
  withTestNamespace({}, async (t) => {
    await runCommand('env', [`OUT=${t.directory}`, 'hack/release.sh', 'chart']);
    const helm = (...args) => runCommand('helm', [...args, '--namespace', OPERATOR_NAMESPACE]);
    await helm('upgrade', 'apwa', ...globSync(`${t.directory}/*.tgz`), '--reuse-values');
    expect(await helm('test', 'apwa', '--logs')).toContain('Its API refuses a caller with no token.');
    await runCommand('kubectl', ['delete', 'pod', 'apwa-test', '--namespace', OPERATOR_NAMESPACE]);
    // The tests' claim is smaller, and cannot be resized.
    const plain = readFileSync(`${t.directory}/install.yaml`, 'utf8').replace(/storage: \w+/, 'storage: 1Gi');
    await runCommand('kubectl', ['apply', '--dry-run=server', '--server-side', '--force-conflicts', '-f', '-'], plain);

    const served = await runCommand('kubectl', [
      'get',
      '--raw',
      `/api/v1/namespaces/${OPERATOR_NAMESPACE}/services/apwa:metrics/proxy/metrics`,
    ]);
    for (const file of ['alerts.yaml', 'dashboard.json'])
      for (const metric of readFileSync(`charts/apwa/monitoring/${file}`, 'utf8').match(/\bapwa_\w+/g))
        expect(served).toMatch(new RegExp(`^(# TYPE )?${metric}[{ ]`, 'm'));
  }),
);
