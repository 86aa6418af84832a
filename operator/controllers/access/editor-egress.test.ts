import { expect, test } from '@jest/globals';
import { EgressResolver } from '../workloads/egress.ts';
import { resolveEditorRoute, resolvePostgresRoute } from './editor-egress.ts';

const kube = {
  get: async (_kind, namespace, name) => ({
    metadata: { namespace, name, labels: { 'apwa.dev/allow-tables': String(name === 'labeled') } },
    spec: { selector: { app: name }, ports: [{ port: 80, targetPort: 9000 }] },
  }),
};

function getVerdict(editorEgress, url, egress) {
  const settings = { caps: { editorEgress }, sandboxes: { clusterRanges: ['203.0.113.0/24'] } };
  return resolveEditorRoute({ egressResolver: new EgressResolver(kube), settings }, 'team', url, { egress }).then(
    () => 'Allowed',
    (error) => error.reason,
  );
}

const ALLOWLIST = [
  { cidr: '10.2.0.0/16', ports: [443] },
  { cidr: 'fd12::/16' },
  { namespaceName: 'storage', podLabels: { app: 'minio' }, ports: [9000] },
];

test.each([
  ['https://files.example.com/a.csv', 'Allowed', 'Allowed'],
  ['http://192.0.2.1/a.csv', 'Allowed', 'Allowed'],
  ['http://203.0.113.5/a.csv', 'EgressNotAllowed', 'EgressNotAllowed'],
  ['https://10.2.3.4/a.csv', 'EgressNotAllowed', 'Allowed'],
  ['http://10.2.3.4/a.csv', 'EgressNotAllowed', 'EgressNotAllowed'],
  ['http://[fd12::1]:81/a.csv', 'EgressNotAllowed', 'Allowed'],
  ['http://[::ffff:10.9.0.1]/a.csv', 'InvalidNetwork', 'InvalidNetwork'],
  ['http://minio.storage.svc/a.csv', 'EgressNotAllowed', 'Allowed'],
  ['http://labeled.storage/a.csv', 'EgressNotAllowed', 'EgressNotAllowed'],
  ['http://labeled/a.csv', 'Allowed', 'Allowed'],
  ['http://billing/a.csv', 'ServiceNotAllowed', 'ServiceNotAllowed'],
])('%s is %s by default and %s with an allowlist', async (url, ...expected) => {
  expect([await getVerdict([], url), await getVerdict(ALLOWLIST, url)]).toEqual(expected);
});

test.each([
  [{ cidr: '10.2.8.0/24', ports: [443] }, 'Allowed'],
  [{ cidr: '10.2.0.0/15', ports: [443] }, 'EgressNotAllowed'],
  [{ cidr: '10.2.8.0/24', ports: [443, 22] }, 'EgressNotAllowed'],
  [{ cidr: '0.0.0.0/0', ports: [443] }, 'EgressNotAllowed'],
  [{ namespaceName: 'storage', podLabels: { app: 'minio', zone: 'a' }, ports: [9000] }, 'Allowed'],
  [{ namespaceName: 'storage', ports: [9000] }, 'EgressNotAllowed'],
  [{ namespaceName: 'team', ports: [9000] }, 'EgressNotAllowed'],
])('the rule %j is rejected by default and %s with an allowlist', async (rule, expected) => {
  const url = 'https://files.example.com/a.csv';
  expect([await getVerdict([], url, [rule]), await getVerdict(ALLOWLIST, url, [rule])]).toEqual([
    'EgressNotAllowed',
    expected,
  ]);
});

test('an allowlist of every address does not allow a link-local URL', async () => {
  expect(await getVerdict([{ cidr: '0.0.0.0/0' }], 'http://169.254.169.254/')).toBe('LinkLocalAddress');
});

test.each([
  [{}, 'Allowed'],
  [{ host: 'labeled' }, 'Allowed'],
  [{ host: 'Billing' }, 'ServiceNotAllowed'],
  [{ host: '10.2.3.4' }, 'EgressNotAllowed'],
  [{ host: 'fd12::1' }, 'EgressNotAllowed'],
  [{ network: { egress: [{ cidr: '10.2.0.0/16', ports: [5432] }] } }, 'EgressNotAllowed'],
])('the rules for the PostgreSQL connection %j are %s', async (connection, expected) => {
  const settings = { caps: { editorEgress: [] }, sandboxes: { clusterRanges: [] } };
  const context = { egressResolver: new EgressResolver(kube), settings };
  const route = resolvePostgresRoute(context, 'team', { port: 5432, ...connection });
  expect(
    await route.then(
      () => 'Allowed',
      (error) => error.reason,
    ),
  ).toBe(expected);
});
