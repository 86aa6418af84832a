import { afterEach, expect, jest, test } from '@jest/globals';
import * as fc from 'fast-check';
import { buildConditions, createStalledState } from '../../api/conditions.ts';
import { LABELS } from '../../kube/cluster.ts';
import { JobAdmission, QUEUED } from './admission.ts';

afterEach(() => jest.useRealTimers());

const STALLED = createStalledState({ reason: 'Unschedulable', message: '' });
const buildStatus = (state) => ({ conditions: buildConditions(state, 1) });
const buildJob = (name, status = {}, namespace = 'a', day = 1) => ({
  metadata: { name, uid: name, namespace, creationTimestamp: `2000-01-0${day}T00:00:00Z` },
  status,
});
const buildChild = (owner) => ({ metadata: { labels: { [LABELS.owner]: owner } } });
const listNames = (jobs) => jobs.map(({ metadata }) => metadata.name);
const createClusterCache = (agentJobs, batchJobOwners, podOwners = []) => ({
  resources: { AgentJob: { listAll: () => agentJobs } },
  jobs: { listAll: () => [...batchJobOwners].map(buildChild) },
  pods: { listAll: () => [...podOwners].map(buildChild) },
});

test('after any sequence of events, at most caps.runningJobs jobs have pods, and every free slot is offered', async () => {
  jest.useFakeTimers();
  const event = fc.tuple(
    fc.constantFrom('admit', 'admit', 'admit', 'stall', 'release', 'deletePods', 'restart', 'wait'),
    fc.nat(5),
  );
  const property = fc.property(
    fc.integer({ min: 1, max: 3 }),
    fc.array(event, { minLength: 40 }),
    (slotCount, events) => {
      const agentJobs = Array.from({ length: 6 }, (_, i) => buildJob(`job-${i}`));
      const [batchJobOwners, podOwners, uncached] = [new Set(), new Set(), new Set()];
      const cluster = createClusterCache(agentJobs, batchJobOwners, podOwners);
      let admission = new JobAdmission(cluster, slotCount);
      const syncCache = () => {
        for (const uid of uncached) for (const cache of [batchJobOwners, podOwners]) cache.add(uid);
        uncached.clear();
      };
      for (const [kind, index] of events) {
        const subject = agentJobs[index];
        const { uid } = subject.metadata;
        if (kind === 'admit') {
          const admitted = admission.tryAdmit(subject);
          subject.status = admitted ? {} : buildStatus(QUEUED);
          if (admitted) uncached.add(uid);
        } else syncCache();
        if (kind === 'stall') subject.status = buildStatus(STALLED);
        if (kind === 'release' && batchJobOwners.delete(uid)) admission.release(subject);
        if (kind === 'deletePods' && !batchJobOwners.has(uid)) podOwners.delete(uid);
        if (kind === 'restart') admission = new JobAdmission(cluster, slotCount);
        if (kind === 'wait') jest.advanceTimersByTime(60_000);
        expect(podOwners.union(uncached).size).toBeLessThanOrEqual(slotCount);
      }
      syncCache();
      for (const waiting of agentJobs) waiting.status = buildStatus(QUEUED);
      expect(admission.selectJobsToAdmit()).toHaveLength(slotCount - podOwners.size);
    },
  );
  await fc.assert(property, { seed: 1 });
});

test('jobs are admitted by fewest running in the namespace, then by age, with retrying jobs last', () => {
  const retryingStatus = {
    ...buildStatus({ ...STALLED, extraConditions: { Queued: QUEUED } }),
    yielded: { retryTime: '2000-01-05T00:00:00Z' },
  };
  const agentJobs = [
    buildJob('running'),
    buildJob('retrying', retryingStatus),
    buildJob('new', buildStatus(QUEUED), 'a', 3),
    buildJob('old', buildStatus(QUEUED), 'a', 2),
    buildJob('other', buildStatus(QUEUED), 'b', 4),
    buildJob('stalled', buildStatus(STALLED)),
  ];
  const createAdmission = (slotCount) => new JobAdmission(createClusterCache(agentJobs, ['running']), slotCount);
  expect(listNames(createAdmission(9).selectJobsToAdmit())).toEqual(['other', 'old', 'new', 'retrying']);
});

test('an unused reservation expires', () => {
  jest.useFakeTimers();
  const agentJobs = [buildJob('first'), buildJob('second')];
  const admission = new JobAdmission(createClusterCache(agentJobs, []), 1);
  expect(agentJobs.map((job) => admission.tryAdmit(job))).toEqual([true, false]);
  jest.advanceTimersByTime(60_000);
  expect(admission.tryAdmit(agentJobs[1])).toBe(true);
});
