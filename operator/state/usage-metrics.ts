import { Counter, Gauge } from 'prom-client';
import {
  createEmptyHistogram,
  type Heartbeat,
  LATENCY_BOUNDS,
  type LatencyHistogram,
  type ModelSpend,
  type PodRole,
  QUERY_OUTCOMES,
  type QueryStats,
} from '../api/internal/protocol.ts';
import type { Resource } from '../api/v1alpha1/kinds.ts';
import type { Progress } from '../api/v1alpha1/status.ts';
import { createEmptySpend } from '../engine/usage-tracker.ts';
import type { ClusterCache } from '../kube/cluster.ts';

// The series of a deleted object, and the last values of an ended process, are dropped after this time.
const RETENTION_MS = 3_600_000;
const REFRESH_INTERVAL_MS = 60_000;

type Labels = Record<string, string>;
type Sample = [counter: Counter, labels: Labels, value: number];

// No label holds a job's name, so the number of series does not grow with the number of jobs.
const createCounter = (name: string, help: string, ...labelNames: string[]): Counter =>
  new Counter({ name: `apwa_${name}`, help, labelNames: ['namespace', ...labelNames] });
const createModelCounter = (name: string, help: string, ...labelNames: string[]): Counter =>
  createCounter(`model_${name}_total`, help, 'model', 'source', ...labelNames);

/** Pods report bucket counts, which prom-client's Histogram cannot accept, so its three series are plain counters. */
function createHistogram(
  name: string,
  help: string,
  labelName: string,
): (labels: Labels, histogram?: LatencyHistogram) => Sample[] {
  const bucket = createCounter(`${name}_bucket`, help, labelName, 'le');
  const sum = createCounter(`${name}_sum`, help, labelName);
  const count = createCounter(`${name}_count`, help, labelName);
  return (labels, { counts, seconds } = createEmptyHistogram()) => [
    ...LATENCY_BOUNDS.map((bound, i): Sample => [
      bucket,
      { ...labels, le: bound === Infinity ? '+Inf' : String(bound) },
      counts[i]!,
    ]),
    [sum, labels, seconds],
    [count, labels, counts.at(-1)!],
  ];
}

const calls = createModelCounter('calls', 'Requests that endpoints accepted.');
const cost = createModelCounter('cost', "Spend, in the currency of the Model's prices.");
const tokens = createModelCounter('tokens', 'Tokens that endpoints reported.', 'type');
const unconfirmedCost = createModelCounter('unconfirmed_cost', 'Worst-case cost of requests that reported no usage.');
const unconfirmedTokens = createModelCounter(
  'unconfirmed_tokens',
  'Worst-case tokens of requests that reported no usage.',
);
const retries = createCounter('model_retries_total', 'Failed attempts that jobs retried.');
const throttled = createCounter('model_throttled_total', "Jobs' requests that a rate limit rejected.");
const subtasks = createCounter(
  'subtasks_total',
  'Subtasks that ended. Reused ones also count as succeeded.',
  'outcome',
);
const graphRequests = createCounter('graph_requests_total', 'Queries to served graphs.', 'graph', 'outcome');
const listCallDurationSamples = createHistogram(
  'model_call_duration_seconds',
  'Duration of model requests that received a response.',
  'source',
);
const listQueryDurationSamples = createHistogram(
  'graph_request_duration_seconds',
  'Duration of queries to served graphs that succeeded.',
  'graph',
);

function listSpendSamples(labels: Labels, { usage, unconfirmed }: ModelSpend = createEmptySpend()): Sample[] {
  return [
    [calls, labels, usage.calls],
    [cost, labels, usage.cost],
    [tokens, { ...labels, type: 'input' }, usage.inputTokens],
    [tokens, { ...labels, type: 'output' }, usage.outputTokens],
    [unconfirmedCost, labels, unconfirmed.cost],
    [unconfirmedTokens, labels, unconfirmed.tokens],
  ];
}

function listRetrySamples(namespace: string, progress?: Progress): Sample[] {
  return [
    [retries, { namespace }, progress?.retries ?? 0],
    [throttled, { namespace }, progress?.throttled ?? 0],
  ];
}

function listQuerySamples(labels: Labels, queries?: QueryStats): Sample[] {
  return [
    ...QUERY_OUTCOMES.map((outcome): Sample => [graphRequests, { ...labels, outcome }, queries?.counts[outcome] ?? 0]),
    ...listQueryDurationSamples(labels, queries?.latencies),
  ];
}

function listSubtaskSamples(namespace: string, { succeeded = 0, failed = 0, reused = 0 } = {}): Sample[] {
  return Object.entries({ succeeded, failed, reused }).map(([outcome, value]) => [
    subtasks,
    { namespace, outcome },
    value,
  ]);
}

interface Series {
  counter: Counter;
  labels: Labels;
  updatedAt: number;
}

const seriesByCounter = new Map<Counter, Map<string, Series>>();

function getSeries(counter: Counter, labels: Labels): Series {
  return seriesByCounter
    .getOrInsertComputed(counter, () => new Map())
    .getOrInsertComputed(Object.values(labels).join(' '), () => ({ counter, labels, updatedAt: 0 }));
}

function incrementCounters(samples: Sample[]): void {
  for (const [counter, labels, value] of samples) {
    counter.inc(labels, value);
    getSeries(counter, labels).updatedAt = performance.now();
  }
}

interface HeartbeatSender {
  namespace: string;
  role: PodRole;
  owner: { uid: string; name: string };
}

/** The highest values that each process has reported. */
const processes = new Map<string, { values: Map<Series, number>; updatedAt: number }>();

/**
 * Adds the increase since the previous heartbeat of the same process. The first heartbeat that this operator receives
 * from a process is only a baseline: it is either empty, or holds what an earlier operator has already counted.
 */
export function countHeartbeat({ namespace, role, owner }: HeartbeatSender, heartbeat: Heartbeat): void {
  const source = role === 'server' ? 'served' : 'job';
  const samples = [
    ...Object.entries(heartbeat.spend ?? {}).flatMap(([model, spend]) =>
      listSpendSamples({ namespace, model, source }, spend),
    ),
    ...listCallDurationSamples({ namespace, source }, heartbeat.latencies),
    ...(role === 'server'
      ? listQuerySamples({ namespace, graph: owner.name }, heartbeat.queries)
      : listRetrySamples(namespace, heartbeat.state?.progress)),
  ];
  const processKey = `${owner.uid} ${heartbeat.process}`;
  const previous = processes.get(processKey);
  const values = previous?.values ?? new Map<Series, number>();
  processes.set(processKey, { values, updatedAt: performance.now() });
  incrementCounters(
    samples.map(([counter, labels, value]) => {
      const series = getSeries(counter, labels);
      // Heartbeats can arrive out of order.
      const highest = values.get(series) ?? 0;
      values.set(series, Math.max(highest, value));
      return [counter, labels, previous ? Math.max(0, value - highest) : 0];
    }),
  );
}

/** What has been counted of one run. `executed` is the latest count of subtasks that succeeded without reuse. */
interface CountedSubtasks {
  run: string | undefined;
  succeeded: number;
  failed: number;
  executed: number;
}

/** By the job's UID. */
const countedSubtasks = new Map<string, CountedSubtasks>();

/** Returns the subtasks that ended since the last call. A resumed run counts up from zero again, so maximums are kept. */
function takeNewSubtasks({ metadata, status }: Resource<'AgentJob'>): Sample[] {
  if (!status?.progress) return [];
  const { run, progress } = status;
  const stored = countedSubtasks.get(metadata.uid!);
  const before = stored && stored.run === run ? stored : { succeeded: 0, failed: 0, executed: 0 };
  const executed = progress.succeeded - progress.reused;
  const succeeded = Math.max(0, progress.succeeded - before.succeeded);
  const failed = Math.max(0, progress.failed - before.failed);
  const reused = Math.max(0, succeeded - (executed < before.executed ? executed : executed - before.executed));
  countedSubtasks.set(metadata.uid!, {
    run,
    succeeded: before.succeeded + succeeded,
    failed: before.failed + failed,
    executed,
  });
  return listSubtaskSamples(metadata.namespace!, { succeeded, failed, reused });
}

/** `increase()` misses the first value of a series, so each one starts at zero when its object is created. */
function initializeModelSeries({ metadata }: Resource<'Model'>): void {
  const namespace = metadata.namespace!;
  for (const source of ['job', 'served']) {
    incrementCounters(listSpendSamples({ namespace, model: metadata.name, source }));
    incrementCounters(listCallDurationSamples({ namespace, source }));
  }
  incrementCounters([...listRetrySamples(namespace), ...listSubtaskSamples(namespace)]);
}

function initializeGraphSeries({ metadata }: Resource<'WorkflowGraph'>): void {
  incrementCounters(listQuerySamples({ namespace: metadata.namespace!, graph: metadata.name }));
}

function refreshSeries({ Model, WorkflowGraph }: ClusterCache['resources']): void {
  for (const model of Model.listAll()) initializeModelSeries(model);
  for (const graph of WorkflowGraph.listAll()) initializeGraphSeries(graph);
  const expiredBefore = performance.now() - RETENTION_MS;
  for (const [key, { updatedAt }] of processes) if (updatedAt < expiredBefore) processes.delete(key);
  for (const seriesByLabels of seriesByCounter.values()) {
    for (const [key, { counter, labels, updatedAt }] of seriesByLabels) {
      if (updatedAt >= expiredBefore) continue;
      counter.remove(labels);
      seriesByLabels.delete(key);
    }
  }
}

function registerBudgetGauge(
  models: ClusterCache['resources']['Model'],
  name: string,
  help: string,
  getValue: (model: Resource<'Model'>, unit: 'tokens' | 'cost') => number,
): void {
  const gauge: Gauge = new Gauge({
    name: `apwa_model_budget_${name}`,
    help,
    labelNames: ['namespace', 'model', 'unit'],
    collect: () => {
      gauge.reset();
      for (const model of models.listAll())
        for (const unit of ['tokens', 'cost'] as const)
          if (model.spec.budget?.[unit] !== undefined)
            gauge.set(
              { namespace: model.metadata.namespace!, model: model.metadata.name, unit },
              getValue(model, unit),
            );
    },
  });
}

/** Call only on the leader, so that a sum over replicas counts everything once. */
export function registerUsageMetrics({ resources }: ClusterCache): void {
  const { AgentJob: jobs, Model: models, WorkflowGraph: graphs } = resources;
  // An earlier leader has counted the subtasks in the stored statuses.
  for (const job of jobs.listAll()) takeNewSubtasks(job);
  jobs.onChange((job) => {
    const { namespace, name, uid } = job.metadata;
    if (jobs.get(namespace!, name)?.metadata.uid === uid) incrementCounters(takeNewSubtasks(job));
    else countedSubtasks.delete(uid!);
  });
  models.onChange(initializeModelSeries);
  graphs.onChange(initializeGraphSeries);
  refreshSeries(resources);
  setInterval(refreshSeries, REFRESH_INTERVAL_MS, resources).unref();
  registerBudgetGauge(
    models,
    'limit',
    "The Model's spec.budget for one period.",
    ({ spec }, unit) => spec.budget![unit]!,
  );
  registerBudgetGauge(
    models,
    'used',
    "The Model's spend in the current budget period, including unconfirmed spend.",
    ({ status }, unit) => status?.usage?.[unit] ?? 0,
  );
}
