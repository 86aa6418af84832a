import { execFileSync } from 'node:child_process';
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { afterAll, beforeAll, expect, test } from '@jest/globals';
import { parseAllDocuments, stringify } from 'yaml';

const { version } = JSON.parse(readFileSync('package.json', 'utf8'));
const dir = mkdtempSync(join(tmpdir(), 'apwa-chart-'));
const archive = join(dir, `apwa-chart-${version}.tgz`);
const MONITORED = ['serviceMonitor=true', 'alerts=true', 'grafanaDashboard=true', 'labels.release=prom'].map(
  (value) => `monitoring.${value}`,
);

const run = (command, ...args) => execFileSync(command, args, { encoding: 'utf8', stdio: 'pipe', maxBuffer: 2 ** 26 });
const render = (chart, ...values) => run('helm', 'template', 'apwa', chart, ...values.map((value) => `--set=${value}`));
const renderObjects = (text) => parseAllDocuments(text).flatMap((document) => document.toJS() ?? []);
const byKind = (text) => Object.fromEntries(renderObjects(text).map((object) => [object.kind, object]));

function saved(name, value) {
  writeFileSync(join(dir, name), stringify(value));
  return join(dir, name);
}

let monitored;
beforeAll(() => {
  run('env', `OUT=${dir}`, 'REGISTRY=registry.example.com', 'hack/release.sh', 'chart');
  monitored = render(archive, ...MONITORED);
});
afterAll(() => rmSync(dir, { recursive: true }));

test('the chart renders the same every time, and passes helm lint', () => {
  expect(render(archive, ...MONITORED)).toBe(monitored);
  expect(run('helm', 'lint', '--strict', archive)).toContain('0 chart(s) failed');
});

test('install.yaml starts with its namespace, names the released image, and holds no test pod or monitoring', () => {
  const objects = byKind(readFileSync(join(dir, 'install.yaml'), 'utf8'));
  expect(Object.keys(objects)[0]).toBe('Namespace');
  expect(objects.Deployment.spec.template.spec.containers[0].image).toBe(`registry.example.com/apwa:${version}`);
  expect(Object.keys(objects).filter((kind) => /^(Pod|ServiceMonitor|PrometheusRule)$/.test(kind))).toEqual([]);
});

test.each([
  ['store.sizes=1Gi', 'sizes'],
  ['caps.workers=0', 'workers'],
  ['caps.memory=8GB', 'memory'],
  ['caps.editorEgress[0].cidr=10.2.0.0/33', 'cidr'],
  ['caps.editorEgress[0].cidr=10.2.0.0/16,caps.editorEgress[0].port=443', 'port'],
  ['imagePullPolicy=Sometimes', 'imagePullPolicy'],
  ['pods.imagePullSecrets={plain}', 'imagePullSecrets'],
])('the values schema refuses %s', (value, named) => {
  expect(() => render(archive, value)).toThrow(new RegExp(`schema[^]*${named}`));
});

test('the values schema takes what Kubernetes takes, and a retention of null', () => {
  const values = ['operator.resources.limits.cpu=2', 'pods.byRole.sandbox.nodeSelector.pool=untrusted'];
  expect(render(archive, ...values, 'store.retention.oldVersionDays=null')).toContain('untrusted');
});

const renderWithApi = (api, ...values) =>
  byKind(run('helm', 'template', 'apwa', archive, `--api-versions=${api}`, ...values.map((value) => `--set=${value}`)));

test("on OpenShift the operator names no UID or group, and may reach the cluster's DNS", () => {
  const getPodSpec = (objects) => objects.Deployment.spec.template.spec;
  const objects = renderWithApi('security.openshift.io/v1', 'store.s3.bucket=b');
  expect(JSON.stringify([getPodSpec(objects), objects.Pod.spec])).not.toMatch(/"(runAsUser|runAsGroup|fsGroup)"/);
  expect(JSON.parse(getPodSpec(objects).containers[0].args[2]).isOpenShift).toBe(true);
  expect(JSON.stringify(objects.NetworkPolicy.spec.egress)).toContain('5353');
  expect(getPodSpec(byKind(monitored)).securityContext.runAsUser).toBe(65_532);
});

test('only an operator with several replicas has a PodDisruptionBudget', () => {
  const { PodDisruptionBudget: budget, Deployment: deployment } = byKind(render(archive, 'store.s3.bucket=b'));
  expect(budget.spec).toMatchObject({ maxUnavailable: 1, selector: deployment.spec.selector });
  expect(byKind(monitored).PodDisruptionBudget).toBeUndefined();
});

test('on Cilium, only an operator that uses a workload identity may reach the host', () => {
  const getPolicy = (...values) => renderWithApi('cilium.io/v2/CiliumNetworkPolicy', ...values).CiliumNetworkPolicy;
  expect(getPolicy('store.s3.bucket=b').spec.egress).toMatchObject([{ toEntities: ['host'] }]);
  expect(getPolicy('store.s3.bucket=b', 'store.s3.secretName=keys')).toBeUndefined();
});

test("the operator's pod takes labels and annotations, and opts out of sidecars", () => {
  const { spec } = byKind(render(archive, 'operator.podLabels.team=a', 'operator.podAnnotations.note=b')).Deployment;
  expect(spec.template.metadata).toMatchObject({
    labels: { ...spec.selector.matchLabels, team: 'a', 'sidecar.istio.io/inject': 'false' },
    annotations: { note: 'b', 'cluster-autoscaler.kubernetes.io/safe-to-evict': 'true' },
  });
});

test("the ServiceMonitor selects the operator's Service and port", () => {
  const { ServiceMonitor: monitor, Service: service } = byKind(monitored);
  expect(service.metadata.labels).toMatchObject(monitor.spec.selector.matchLabels);
  expect(service.spec.ports.map(({ name }) => name)).toContain(monitor.spec.endpoints[0].port);
  expect(monitor.metadata.labels.release).toBe('prom');
});

test.each([
  ['Failed', '1+0x40'],
  ['Stalled', '1 1 1 stale '.repeat(10).trim()],
])(
  'Prometheus fires each alert on its firingSeries, such as a %s job, and none on a healthy operator',
  (state, firingSeries) => {
    const rules = byKind(monitored).PrometheusRule.spec;
    const volume = (figure) => `kubelet_volume_stats_${figure}_bytes{persistentvolumeclaim="apwa-store"}`;
    const series = {
      apwa_subtasks_remaining: ['0+0x40', '0 stale'],
      'apwa_reconcile_duration_seconds_count{kind="Model",result="error"}': ['3+0x40', '0+1x40'],
      [`apwa_objects{kind="AgentJob",state="${state}"}`]: ['1 1 stale', firingSeries],
      apwa_model_calls_total: ['0+100x40', '0+100x40'],
      apwa_model_retries_total: ['0+5x40', '0+50x40'],
      [volume('capacity')]: ['100+0x40', '100+0x40'],
      [volume('available')]: ['50+0x40', '10+0x40'],
    };
    const firing = rules.groups[0].rules.map(({ alert }) => ({ labels: `{alertname="${alert}"}`, value: 1 }));
    const tests = [[], firing].map((samples, i) => ({
      interval: '1m',
      input_series: Object.entries(series).map(([name, values]) => ({ series: name, values: values[i] })),
      promql_expr_test: [
        { expr: 'count by (alertname) (ALERTS{alertstate="firing"})', eval_time: '30m', exp_samples: samples },
      ],
    }));
    const file = saved('alerts-test.yaml', { rule_files: [saved('alerts.yaml', rules)], tests });
    expect(run('promtool', 'test', 'rules', file)).toContain('SUCCESS');
  },
);

test("Prometheus accepts the dashboard's queries", () => {
  const { panels } = JSON.parse(byKind(monitored).ConfigMap.data['apwa.json']);
  const rules = panels
    .flatMap(({ targets }) => targets)
    .map(({ expr }, i) => ({ record: `query${i}`, expr: expr.replaceAll(/\$__\w+/g, '5m') }));
  const file = saved('queries.yaml', { groups: [{ name: 'dashboard', rules }] });
  expect(run('promtool', 'check', 'rules', file)).toContain(`SUCCESS: ${rules.length} rules`);
});

test("a prompt's placeholders survive Helm from a file, from values and escaped", () => {
  expect(renderObjects(render('examples/gitops/helm')).map(({ spec }) => spec.prompt)).toEqual([
    readFileSync('examples/gitops/helm/prompts/digest.liquid', 'utf8'),
    'Translate into French: {{ text }}',
    'Summarize: {{ text }}',
  ]);
});
