import { execFileSync } from 'node:child_process';
import { mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { afterAll, expect, test } from '@jest/globals';
import { parseAllDocuments, stringify } from 'yaml';

const directory = mkdtempSync(join(tmpdir(), 'apwa-alerts-'));
afterAll(() => rmSync(directory, { recursive: true }));

const runCommand = (command, ...args) => execFileSync(command, args, { encoding: 'utf8', maxBuffer: 2 ** 26 });

function renderSpec(kind, ...values) {
  const flags = ['serviceMonitor=true', 'alerts=true', ...values].map((value) => `--set-json=monitoring.${value}`);
  const documents = parseAllDocuments(
    runCommand('helm', 'template', 'apwa', 'charts/apwa', '--set=image=apwa', ...flags),
  );
  return documents.map((document) => document.toJS()).find((object) => object?.kind === kind).spec;
}

function writeYaml(name, value) {
  writeFileSync(join(directory, name), stringify(value));
  return join(directory, name);
}

/** Checks with promtool that, after an hour of `series`, `alert` fires for exactly `namespaces`. */
function expectFiring(rules, alert, series, namespaces) {
  const testCase = {
    interval: '1m',
    input_series: Object.entries(series).map(([name, values]) => ({ series: name, values })),
    promql_expr_test: [
      {
        expr: `count by (namespace) (ALERTS{alertname="${alert}",alertstate="firing"})`,
        eval_time: '60m',
        exp_samples: namespaces.map((namespace) => ({ labels: `{namespace="${namespace}"}`, value: 1 })),
      },
    ],
  };
  const file = writeYaml('test.yaml', { rule_files: [writeYaml('rules.yaml', rules)], tests: [testCase] });
  expect(runCommand('promtool', 'test', 'rules', file)).toContain('SUCCESS');
}

const buildSpendSeries = (namespace, source, confirmed, unconfirmed = '0+0x60') => ({
  [`apwa_model_cost_total{namespace="${namespace}",model="m",source="${source}"}`]: confirmed,
  [`apwa_model_unconfirmed_cost_total{namespace="${namespace}",model="m",source="${source}"}`]: unconfirmed,
});

test.each([
  [[], ['both-sources', 'unconfirmed']],
  [['maxCostPerHour=40.5'], ['both-sources', 'unconfirmed', 'moderate', 'restarted']],
])('with the values %j, ApwaSpendHigh fires for %j', (values, namespaces) => {
  const series = {
    ...buildSpendSeries('both-sources', 'job', '0+1x60'),
    ...buildSpendSeries('both-sources', 'served', '0+1x60'),
    ...buildSpendSeries('unconfirmed', 'job', '0+0x60', '0+2x60'),
    ...buildSpendSeries('moderate', 'job', '0+1x60'),
    ...buildSpendSeries('restarted', 'job', '5000+1x30 0+1x29'),
    ...buildSpendSeries('idle', 'job', '5000+0x60'),
  };
  expectFiring(renderSpec('PrometheusRule', ...values), 'ApwaSpendHigh', series, namespaces);
});

test('ApwaModelBudgetLow fires from 80% of a budget until its period ends', () => {
  const series = Object.entries({ low: '80+0x60', ample: '79+0x60', reset: '99+0x50 0+0x9' }).flatMap(
    ([namespace, used]) => [
      [`apwa_model_budget_used{namespace="${namespace}",model="m",unit="cost"}`, used],
      [`apwa_model_budget_limit{namespace="${namespace}",model="m",unit="cost"}`, '100+0x60'],
    ],
  );
  expectFiring(renderSpec('PrometheusRule'), 'ApwaModelBudgetLow', Object.fromEntries(series), ['low']);
});

test("the ServiceMonitor keeps each series' own namespace label", () => {
  expect(renderSpec('ServiceMonitor').endpoints).toMatchObject([{ honorLabels: true }]);
});
