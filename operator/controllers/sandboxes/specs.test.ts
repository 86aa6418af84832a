import { expect, test } from '@jest/globals';
import { capabilitySpec } from '../../api/v1alpha1/capability.ts';
import { buildSandbox, buildSandboxPolicy, requireAllowedImage } from './specs.ts';

const buildGroup = (overrides = {}) => ({
  owner: { kind: 'AgentJob', metadata: { namespace: 'n', name: 'job', uid: 'u' } },
  keyPrefix: 'jobs/job/1/',
  capability: 'c',
  spec: capabilitySpec.parse({ description: 'd', image: 'i', mcp: { command: ['serve'] }, ...overrides }),
});
const buildSettings = (sandboxes = {}) => ({
  byRole: {},
  bridge: 'script',
  operator: { address: 'operator', namespace: 'apwa', podLabels: {} },
  resources: { sandbox: { requests: { memory: '64Mi' }, limits: { memory: '512Mi' } } },
  sandboxes: { requireIsolation: true, dns: [], clusterRanges: [], ...sandboxes },
});
const buildPodSpec = (overrides, sandboxes) =>
  buildSandbox(buildGroup(overrides), 'id', buildSettings(sandboxes)).spec.template.spec;

test.each([
  { mcp: { command: ['serve'] } },
  { mcp: { command: ['serve'] }, hasBusyBox: true },
  { mcp: { port: 80 }, hasBusyBox: true },
])('the isolation check runs first, and only requireIsolation=false omits it: %j', (overrides) => {
  const getFirstCommand = (requireIsolation) => {
    const { initContainers, containers } = buildPodSpec(overrides, { requireIsolation });
    return (initContainers ?? containers)[0].command.join(' ');
  };
  expect(getFirstCommand(true)).toMatch(/ isolate operator 7412 7413( stdio 7411 id drop serve)?$/);
  expect(getFirstCommand(false)).not.toContain('isolate');
});

test('memory always has a limit, and never one below the request', () => {
  const getMemoryLimit = (resources) => buildPodSpec({ resources }).containers[0].resources.limits.memory;
  const overrides = [undefined, { requests: { memory: '4Gi' } }, { limits: { memory: '1Gi' } }];
  expect(overrides.map(getMemoryLimit)).toEqual(['512Mi', '4Gi', '1Gi']);
});

test("the cluster's public ranges are excluded from internet egress, and every rule names a peer", () => {
  const clusterRanges = ['198.51.100.0/24', '2001:db8::/48', 'fd00::/8'];
  const { egress } = buildSandboxPolicy(
    buildGroup({ network: { internet: true } }),
    'worker',
    buildSettings({ clusterRanges }),
  ).spec;
  expect(egress.every(({ to }) => to.length)).toBe(true);
  const excepted = egress
    .at(-1)
    .to.map(({ ipBlock }) => ipBlock.except.filter((range) => clusterRanges.includes(range)));
  expect(excepted).toEqual([['198.51.100.0/24'], ['2001:db8::/48']]);
});

const allowed = ['registry.example:5000/tools/', 'acme/shell', 'acme/browser:1'];

test.each(['registry.example:5000/tools/x:1', 'acme/shell:2', 'acme/shell@sha256:00', 'acme/browser:1'])(
  '%s is allowed',
  (image) => {
    expect(() => requireAllowedImage(image, allowed)).not.toThrow();
  },
);

test.each(['registry.example:5000/tools-2/x', 'acme/shell2', 'acme/shell/x', 'acme/browser:2'])(
  '%s is rejected',
  (image) => {
    expect(() => requireAllowedImage(image, allowed)).toThrow('allows only');
  },
);
