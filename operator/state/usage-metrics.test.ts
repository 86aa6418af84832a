import { randomUUID } from 'node:crypto';
import { afterAll, expect, jest, test } from '@jest/globals';
import { register } from 'prom-client';
import { createEmptyHistogram, recordLatency } from '../api/internal/protocol.ts';
import { createEmptyProgress } from '../engine/run.ts';
import { countHeartbeat, registerUsageMetrics } from './usage-metrics.ts';

function createInformer() {
  const objects = new Map();
  const listeners = [];
  return {
    get: (namespace) => objects.get(namespace),
    listAll: () => [...objects.values()],
    onChange: (listener) => listeners.push(listener),
    delete: (namespace) => objects.delete(namespace),
    set(namespace, fields) {
      objects.set(namespace, { metadata: { namespace, name: 'm', uid: namespace }, spec: {}, ...fields });
      for (const listener of listeners) listener(objects.get(namespace));
    },
  };
}

const resources = { AgentJob: createInformer(), Model: createInformer(), WorkflowGraph: createInformer() };
const writeProgress = (namespace, run, counts) =>
  resources.AgentJob.set(namespace, { status: { run, progress: { ...createEmptyProgress(), ...counts } } });

jest.useFakeTimers();
afterAll(() => jest.useRealTimers());
writeProgress('stored', 'a', { succeeded: 1000 });
registerUsageMetrics({ resources });

async function listValues(name, labels) {
  const { values } = await register.getSingleMetric(`apwa_${name}`).get();
  return values
    .filter((sample) => Object.entries(labels).every(([label, value]) => sample.labels[label] === value))
    .map(({ value }) => value);
}

/** Returns a function that sends the heartbeats of a new process, given its request count. */
function startProcess(namespace, role = 'manager') {
  const process = randomUUID();
  return (calls, fields) => {
    const usage = { calls, inputTokens: 10 * calls, outputTokens: calls, cost: calls / 2 };
    const spend = { m: { usage, unconfirmed: { tokens: 3 * calls, cost: calls / 4 } } };
    countHeartbeat({ namespace, role, owner: { uid: namespace, name: 'owner-name' } }, { process, spend, ...fields });
  };
}

test("spend is counted by namespace, Model and source, without the job's name", async () => {
  for (const [namespace, role, calls] of [
    ['a', 'manager', 4],
    ['a', 'server', 2],
    ['b', 'manager', 8],
  ]) {
    const sendHeartbeat = startProcess(namespace, role);
    sendHeartbeat(0);
    sendHeartbeat(calls);
  }
  const labels = { namespace: 'a', model: 'm', source: 'job' };
  const names = ['calls', 'cost', 'tokens', 'unconfirmed_cost', 'unconfirmed_tokens'];
  expect(await Promise.all(names.map((name) => listValues(`model_${name}_total`, labels)))).toEqual([
    [4],
    [2],
    [40, 4],
    [1],
    [12],
  ]);
  expect(await listValues('model_cost_total', { ...labels, source: 'served' })).toEqual([1]);
  expect(await register.metrics()).not.toMatch(/namespace="b".*owner-name/);
});

test('a restarted operator does not count again what a running pod has reported before', async () => {
  const sendHeartbeat = startProcess('operator-restart');
  sendHeartbeat(1000);
  sendHeartbeat(1003);
  expect(await listValues('model_calls_total', { namespace: 'operator-restart' })).toEqual([3]);
});

test('restarted pods, replicas and reordered heartbeats count each request once', async () => {
  const [first, second] = [startProcess('replicas', 'server'), startProcess('replicas', 'server')];
  for (const calls of [0, 10, 7, 12]) first(calls);
  for (const calls of [0, 5]) second(calls);
  first(13);
  expect(await listValues('model_calls_total', { namespace: 'replicas' })).toEqual([18]);
});

test("a graph's queries are counted by outcome, with their durations", async () => {
  const sendHeartbeat = startProcess('queries', 'server');
  const latencies = createEmptyHistogram();
  sendHeartbeat(0);
  recordLatency(latencies, 0.75);
  sendHeartbeat(1, { queries: { counts: { succeeded: 1, overloaded: 2 }, latencies } });
  const labels = { namespace: 'queries', graph: 'owner-name' };
  expect(await listValues('graph_requests_total', { ...labels, outcome: 'overloaded' })).toEqual([2]);
  expect((await listValues('graph_request_duration_seconds_bucket', labels)).slice(2, 4)).toEqual([0, 1]);
  expect(await listValues('graph_request_duration_seconds_sum', labels)).toEqual([0.75]);
});

test('subtasks that a stored status holds, or that a resumed run replays, are not counted again', async () => {
  const listSubtaskCounts = () => listValues('subtasks_total', { namespace: 'stored' });
  writeProgress('stored', 'a', { succeeded: 1010, failed: 1 });
  writeProgress('stored', 'a', { succeeded: 400, reused: 400 });
  writeProgress('stored', 'a', { succeeded: 1015, reused: 1010, failed: 1 });
  expect(await listSubtaskCounts()).toEqual([15, 1, 0]);
  writeProgress('stored', 'b', { succeeded: 20, reused: 5 });
  expect(await listSubtaskCounts()).toEqual([35, 1, 5]);
});

test("a Model's series start at zero, and are dropped an hour after its deletion", async () => {
  for (const namespace of ['kept', 'deleted']) resources.Model.set(namespace);
  expect(await listValues('model_cost_total', { namespace: 'deleted' })).toEqual([0, 0]);
  resources.Model.delete('deleted');
  jest.advanceTimersByTime(3_700_000);
  expect(await register.metrics()).not.toContain('namespace="deleted"');
  expect(await listValues('model_cost_total', { namespace: 'kept' })).toEqual([0, 0]);
});

test('the budget gauges cover only the units that spec.budget limits', async () => {
  resources.Model.set('budget', { spec: { budget: { cost: 5 } }, status: { usage: { cost: 4, tokens: 900 } } });
  expect([await listValues('model_budget_used', {}), await listValues('model_budget_limit', {})]).toEqual([[4], [5]]);
});
