import { readFileSync } from 'node:fs';
import { expect, test } from '@jest/globals';
import { parse } from 'yaml';
import { capabilitySpec } from '../../api/v1alpha1/capability.ts';
import { agentJobSpec } from '../../api/v1alpha1/job.ts';
import { computeWorkHash } from '../../engine/snapshot.ts';
import { buildIsolationCheck, buildSandbox, buildSandboxPolicy } from '../sandboxes/specs.ts';
import { buildRoute } from './egress.ts';
import { buildJob, buildPolicy, OPENSHIFT_DNS } from './specs.ts';

const { pods, caps, sandboxes } = parse(readFileSync('charts/apwa/values.yaml', 'utf8'));
const defaults = { ...pods, caps, sandboxes, bridge: '', operator: { namespace: 'apwa', podLabels: {} } };
const parseSpec = (resources) => agentJobSpec.parse({ steps: [{ name: 's', template: 't' }], resources });
const createOwner = (resources) => ({
  kind: 'AgentJob',
  metadata: { namespace: 'n', name: 'job', uid: 'u' },
  spec: parseSpec(resources),
});
const manager = { role: 'manager', name: 'manager', keyPrefix: 'p/' };
const group = {
  owner: createOwner(),
  keyPrefix: 'p/',
  capability: 'c',
  spec: capabilitySpec.parse({ description: 'd', image: 'i', mcp: { port: 80 }, network: { internet: true } }),
};
const listTemplates = (settings) =>
  [
    buildJob(createOwner(), manager, settings),
    buildSandbox(group, 'id', settings),
    buildIsolationCheck({ namespace: 'n', name: 'check' }, settings).job,
  ].map(({ spec }) => spec.template);

test.each([
  [{ limits: { memory: '1.5Gi' } }, ['50m', '256Mi', '1', '1.5Gi']],
  [{ limits: { cpu: '64', memory: '1T' } }, ['50m', '256Mi', '4', '8Gi']],
  [{ requests: { cpu: '1500m', memory: '9000Mi' } }, ['1500m', '8Gi', '1500m', '8Gi']],
  [{ requests: { cpu: '2' }, limits: { cpu: '0.5', memory: '200M' } }, ['0.5', '200M', '0.5', '200M']],
])("a job's resources stay within the caps, and no request exceeds its limit: %j", (overrides, expected) => {
  const { spec } = buildJob(createOwner({ manager: overrides }), manager, defaults).spec.template;
  const { requests, limits } = spec.containers[0].resources;
  expect([requests.cpu, requests.memory, limits.cpu, limits.memory]).toEqual(expected);
});

test("a request in the chart's values raises the default limit", () => {
  const resources = { manager: { ...pods.resources.manager, requests: { cpu: 2, memory: '1536Mi' } } };
  const { spec } = buildJob(createOwner(), manager, { ...defaults, resources }).spec.template;
  expect(spec.containers[0].resources.limits).toEqual({ cpu: '2', memory: '1536Mi' });
});

test("the workers' resources change neither the manager's Job nor workHash", () => {
  const owner = createOwner({ worker: { limits: { memory: '2Gi' } } });
  expect(buildJob(owner, manager, defaults)).toEqual(buildJob(createOwner(), manager, defaults));
  expect(computeWorkHash(owner.spec)).toBe(computeWorkHash(parseSpec()));
});

test.each([{ cpu: '0' }, { cpu: '0.000' }, { cpu: '0m' }, { memory: '0Gi' }, { memory: '512m' }, { memory: '1e12' }])(
  'the limit %j is rejected',
  (limits) => {
    expect(() => parseSpec({ worker: { limits } })).toThrow('quantity');
  },
);

test('only on OpenShift, no pod names a UID, and the policies that allow DNS allow its DNS pods', () => {
  const worker = { ...manager, role: 'worker', egress: buildRoute('example.com', 443).rules };
  const inspectSpecs = (settings) => ({
    userIds: listTemplates(settings).map(({ spec }) => spec.securityContext.runAsUser),
    allowsDns: [
      buildPolicy(group.owner, worker, settings),
      buildSandboxPolicy(group, 'worker', settings),
      buildPolicy(group.owner, manager, settings),
    ].map(({ spec }) => spec.egress.includes(OPENSHIFT_DNS)),
  });
  expect(inspectSpecs(defaults)).toEqual({ userIds: [65_532, 65_532, 65_532], allowsDns: [false, false, false] });
  expect(inspectSpecs({ ...defaults, isOpenShift: true })).toEqual({
    userIds: [undefined, undefined, undefined],
    allowsDns: [true, true, false],
  });
});

test("every pod has the administrator's labels and annotations, which cannot replace apwa's selectors", () => {
  const templates = listTemplates({
    ...defaults,
    podLabels: { team: 'a', 'apwa.dev/role': 'other' },
    podAnnotations: { note: 'all' },
    byRole: { manager: { podAnnotations: { note: 'manager' } } },
  });
  for (const { metadata } of templates)
    expect(metadata.labels).toMatchObject({ team: 'a', 'sidecar.istio.io/inject': 'false' });
  expect(templates.map(({ metadata }) => metadata.annotations.note)).toEqual(['manager', 'all', 'all']);
  expect(templates[0].metadata.labels['apwa.dev/role']).toBe('manager');
});
