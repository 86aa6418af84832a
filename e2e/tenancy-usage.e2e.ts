import { beforeAll, expect, test } from '@jest/globals';
import OpenAI from 'openai';
import { createAgentResponder } from '../hack/sim/agents.ts';
import { createNumberedRows } from '../operator/testing/rows.ts';
import { createSlowChain, QUESTION, WORLD } from '../operator/testing/slow-chain.ts';
import { METRICS, signalPod, waitForPod } from './faults-support.ts';
import { createResource, install, runCommand, waitUntil, withTestNamespace } from './harness.ts';

beforeAll(install);

const pricing = { input: 2, output: 7 };
const readMetrics = () => runCommand('kubectl', ['get', '--raw', METRICS]);

/** The sum of the series of the metric `name` that have all of `labels`. */
async function sumMetric(name, labels) {
  const matchers = Object.entries(labels).map(([label, value]) => `${label}="${String(value)}"`);
  return (await readMetrics())
    .split('\n')
    .filter((line) => line.startsWith(`apwa_${name}{`) && matchers.every((matcher) => line.includes(matcher)))
    .reduce((sum, line) => sum + Number(line.split(' ').at(-1)), 0);
}

test.concurrent(
  'status and metrics attribute usage to steps and Models, and count nothing twice after a manager restart',
  withTestNamespace({ latency: 0, rules: [{ contains: 'Second', action: 'hold' }] }, async (t) => {
    const { namespace } = t;
    const model = t.createModel({ pricing });
    const createModel = (name) => ({ ...model, metadata: { ...model.metadata, name } });
    await t.apply(
      ...['small', 'large', 'unused'].map(createModel),
      createResource('DataTable', 'rows', { source: { inline: createNumberedRows(10) } }),
      createResource('SubtaskTemplate', 'first', { model: 'small', prompt: 'First {{ text }}' }),
      createResource('SubtaskTemplate', 'second', { model: 'large', prompt: 'Second {{ row_count }}' }),
      createResource('AgentJob', 'itemized-job', {
        steps: [
          { name: 'first', template: 'first', forEach: 'rows' },
          { name: 'counted', sql: 'SELECT count(*) AS row_count FROM "first"' },
          { name: 'second', template: 'second', forEach: 'counted' },
        ],
      }),
    );
    await t.waitForCondition('AgentJob', 'itemized-job', 'Running', ({ status }) => status.progress?.succeeded >= 10);
    await waitUntil('the held request', () => t.sim.stats().requests === 11);
    const { promptTokens, completionTokens } = t.sim.stats();
    await signalPod(await waitForPod(namespace, 'manager'), 'SIGTERM');
    await waitUntil('the repeated request', () => t.sim.stats().requests === 12);
    t.sim.configure({ rules: null });

    const { progress } = (await t.waitForCondition('AgentJob', 'itemized-job', 'Complete')).status;
    const cost = expect.closeTo((pricing.input * promptTokens + pricing.output * completionTokens) / 1e6, 9);
    const usage = { calls: 10, inputTokens: promptTokens, outputTokens: completionTokens, cost };
    expect(progress.steps).toMatchObject([
      { usage },
      { usage: { calls: 0 } },
      { usage: { calls: progress.usage.calls - 10 } },
    ]);
    expect(progress.models.filter(({ name }) => name)).toMatchObject([
      { name: 'large', usage: progress.steps[2].usage },
      { name: 'small', usage },
    ]);
    await waitUntil('the last request in the metrics', () =>
      sumMetric('model_cost_total', { namespace, model: 'large' }),
    );
    expect(await sumMetric('model_calls_total', { namespace, model: 'small', source: 'job' })).toBe(10);
    expect(await sumMetric('model_cost_total', { namespace, model: 'small' })).toEqual(cost);
    expect(await sumMetric('subtasks_total', { namespace, outcome: 'succeeded' })).toBe(progress.succeeded);
    const metrics = await readMetrics();
    expect(metrics).toContain(`apwa_model_cost_total{namespace="${namespace}",model="unused",source="job"} 0\n`);
    expect(metrics).not.toContain('itemized-job');
  }),
);

test.concurrent(
  "metrics count a served graph's queries and spend as the endpoint bills it",
  withTestNamespace({ respond: createAgentResponder(WORLD, 0.05) }, async (t) => {
    const { namespace } = t;
    const { optimize: _optimize, ...graph } = createSlowChain();
    await t.apply(t.createModel({ pricing }), createResource('WorkflowGraph', 'math', graph));
    const { status } = await t.waitForCondition('WorkflowGraph', 'math', 'Ready');
    const apiKey = atob(await t.kubectl('get', 'secret', status.keySecret, '-o', 'jsonpath={.data.apiKey}'));
    const address = await t.kubectl('get', 'service', 'math-graph', '-o', 'jsonpath={.spec.clusterIP}');
    const client = new OpenAI({
      baseURL: status.url.replace(`math-graph.${namespace}.svc`, address),
      apiKey,
      maxRetries: 0,
    });
    await waitUntil('the Service', () => client.models.list({ timeout: 500 }).catch(() => undefined));
    for (let i = 0; i < 3; i++) await client.chat.completions.create(QUESTION);

    const labels = { namespace, graph: 'math' };
    await waitUntil(
      '3 queries in the metrics',
      async () => (await sumMetric('graph_requests_total', { ...labels, outcome: 'succeeded' })) === 3,
    );
    expect(await sumMetric('graph_request_duration_seconds_count', labels)).toBe(3);
    expect(await sumMetric('model_tokens_total', { namespace, source: 'served' })).toBe(t.sim.stats().billedTokens);
    expect(await sumMetric('model_tokens_total', { namespace, source: 'job' })).toBe(0);
  }),
);
