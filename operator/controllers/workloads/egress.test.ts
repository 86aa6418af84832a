import { expect, test } from '@jest/globals';
import { buildDeclaredEgress, buildRoute, EgressResolver, parseServiceHost } from './egress.ts';

// These URLs name no Service, so the resolver needs no Kubernetes client.
const resolveRoute = (url, network) => new EgressResolver(undefined).resolveRoute('team', url, network);

test.each(['localhost', 'a.localhost', '127.8.0.1', '0x7f.1', '0.0.0.0', '[::1]', '[::ffff:127.0.0.1]'])(
  '%s is rejected as loopback',
  (host) => expect(resolveRoute(`http://${host}:8000/v1`)).rejects.toMatchObject({ reason: 'LoopbackURL' }),
);

test('a public host name allows DNS and public addresses on its port, with a hint for private addresses', async () => {
  const { rules, hint } = await resolveRoute('https://api.example.com/v1');
  expect(rules.map(({ ports }) => ports[0].port)).toEqual([53, 443]);
  expect(rules[1].to[0].ipBlock.except).toEqual(expect.arrayContaining(['10.0.0.0/8', '169.254.0.0/16']));
  expect(hint).toContain('network.egress: [{cidr: ADDRESS/32, ports: [443]}]');
});

test('an IP address allows only itself and the declared rules', async () => {
  const { rules } = await resolveRoute('http://[2001:db8::1]:81', { egress: [{ cidr: '192.0.2.0/24', ports: [1] }] });
  expect(rules.map(({ to }) => to[0].ipBlock.cidr)).toEqual(['2001:db8::1/128', '192.0.2.0/24']);
  const networkWithoutMask = { egress: [{ cidr: '192.0.2.1', ports: [1] }] };
  await expect(resolveRoute('http://192.0.2.1', networkWithoutMask)).rejects.toMatchObject({
    reason: 'InvalidNetwork',
  });
});

test.each([
  ['llm', { name: 'llm', namespace: 'team', isCertain: true }],
  ['llm.ai', { name: 'llm', namespace: 'ai', isCertain: false }],
  ['llm.ai.svc', { name: 'llm', namespace: 'ai', isCertain: true }],
  ['llm-0.llm.ai.svc.cluster.local', { name: 'llm', namespace: 'ai', isCertain: true }],
  ['llm.ai.svc.example.com', { name: 'llm', namespace: 'ai', isCertain: false }],
  ['api.example.com', undefined],
])('the Service behind %s', (host, service) => expect(parseServiceHost(host, 'team')).toEqual(service));

test('a Service allows the target port of its pods', () => {
  const spec = { selector: { app: 'llm' }, ports: [{ port: 80, targetPort: 'http' }] };
  expect(buildRoute('llm.ai', 80, { metadata: { name: 'llm', namespace: 'ai' }, spec }).rules[1]).toMatchObject({
    to: [{ podSelector: { matchLabels: { app: 'llm' } } }],
    ports: [{ port: 'http' }],
  });
});

test.each([
  '169.254.169.254',
  '0xa9fea9fe',
  '[fe80::1]',
  '[::ffff:169.254.169.254]',
  '[fd00:ec2::254]',
  '[64:ff9b::a9fe:a9fe]',
])('%s is rejected as link-local', (host) =>
  expect(resolveRoute(`http://${host}/`)).rejects.toMatchObject({ reason: 'LinkLocalAddress' }),
);

test.each([
  ['169.254.169.254/32', 'LinkLocalAddress'],
  ['::ffff:a9fe:0/112', 'LinkLocalAddress'],
  ['fe80::/64', 'LinkLocalAddress'],
  ['::ffff:0.0.0.0/96', 'InvalidNetwork'],
])('the declared range %s is rejected', (cidr, reason) =>
  expect(resolveRoute('http://192.0.2.1', { egress: [{ cidr, ports: [80] }] })).rejects.toMatchObject({ reason }),
);

test.each([
  ['0.0.0.0/0', ['169.254.0.0/16']],
  ['169.254.169.254/8', ['169.254.0.0/16']],
  ['::/0', ['fe80::/10', 'fd00:ec2::/32', '64:ff9b::a9fe:0/112', '2002:a9fe::/32']],
  ['10.0.0.0/8', undefined],
])('the declared range %s excludes the link-local ranges that it contains', (cidr, except) =>
  expect(buildDeclaredEgress({ cidr, ports: [80] }).to).toEqual([{ ipBlock: { cidr, except } }]),
);
