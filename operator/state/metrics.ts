import express, { type Express } from 'express';
import { collectDefaultMetrics, Gauge, Histogram, register } from 'prom-client';
import { getLastState } from '../api/conditions.ts';
import type { Kind, Resource } from '../api/v1alpha1/kinds.ts';
import type { ClusterCache } from '../kube/cluster.ts';
import { registerUsageMetrics } from './usage-metrics.ts';

export const reconcileSeconds = new Histogram({
  name: 'apwa_reconcile_duration_seconds',
  help: 'Duration of one reconcile.',
  labelNames: ['kind', 'result'],
  buckets: [0.001, 0.01, 0.1, 1, 10],
});
export const queueDepth = new Gauge({ name: 'apwa_queue_depth', help: 'Objects waiting to be reconciled.' });

function getStateLabel(object: Resource<Kind>): string {
  const state = getLastState(object);
  if (object.status?.conditions?.some(({ type }) => type === 'Failed')) return 'Failed';
  return state?.reason === 'Queued' ? 'Queued' : (state?.phase ?? 'Reconciling');
}

/** Call only on the leader, so that a sum over replicas counts each object once. */
export function registerObjectMetrics(cluster: ClusterCache): void {
  registerUsageMetrics(cluster);
  const { resources } = cluster;
  const objects: Gauge = new Gauge({
    name: 'apwa_objects',
    help: 'Objects by kind and state.',
    labelNames: ['kind', 'state'],
    collect: () => {
      objects.reset();
      for (const [kind, informer] of Object.entries(resources))
        for (const object of informer.listAll()) objects.inc({ kind, state: getStateLabel(object) });
    },
  });
  const remainingSubtasks: Gauge = new Gauge({
    name: 'apwa_subtasks_remaining',
    help: 'Subtasks of running jobs that have not finished.',
    collect: () => {
      const running = resources.AgentJob.listAll().flatMap(({ status }) =>
        status?.ended ? [] : (status?.progress ?? []),
      );
      remainingSubtasks.set(running.reduce((sum, { total, succeeded, failed }) => sum + total - succeeded - failed, 0));
    },
  });
}

export function createMonitoringApp(isReady: () => boolean): Express {
  collectDefaultMetrics();
  return express()
    .disable('x-powered-by')
    .get('/healthz', (_request, response) => void response.send('ok'))
    .get('/readyz', (_request, response) => void response.sendStatus(isReady() ? 200 : 503))
    .get('/metrics', async (_request, response) => {
      response.type(register.contentType).send(await register.metrics());
    });
}
