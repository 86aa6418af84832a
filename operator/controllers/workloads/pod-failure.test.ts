import { expect, test } from '@jest/globals';
import { findPodFailure } from './pod-failure.ts';

const formatPastTime = (seconds) => new Date(Date.now() - seconds * 1000).toISOString();
const buildObject = (seconds, status) => ({
  metadata: { name: 'p', namespace: 'n', creationTimestamp: formatPastTime(seconds) },
  status,
});
const buildPod = (status) =>
  buildObject(100, { phase: 'Running', containerStatuses: [{ restartCount: 0, ...status }] });
const backOff = { waiting: { reason: 'CrashLoopBackOff' } };
const unscheduled = { phase: 'Pending', conditions: [{ type: 'PodScheduled', status: 'False' }] };

test.each([
  ['ImageUnavailable', buildPod({ state: { waiting: { reason: 'ImagePullBackOff' } } })],
  [undefined, buildPod({ restartCount: 1, state: backOff })],
  ['CrashLoop', buildPod({ restartCount: 3, state: backOff })],
  ['CrashLoop', buildPod({ restartCount: 3, state: { running: { startedAt: formatPastTime(1) } } })],
  [undefined, buildPod({ restartCount: 3, state: { running: { startedAt: formatPastTime(60) } } })],
  ['OutOfMemory', buildPod({ restartCount: 3, state: backOff, lastState: { terminated: { reason: 'OOMKilled' } } })],
  [undefined, buildObject(5, unscheduled)],
  ['Unschedulable', buildObject(60, unscheduled)],
  ['PodNotStarting', buildObject(600, { phase: 'Pending' })],
])('case %# is %s', (reason, pod) => expect(findPodFailure([], [pod])?.reason).toBe(reason));

test('a Job without a pod is reported after the scheduling timeout', () => {
  expect(findPodFailure([buildObject(5, {})], [])).toBeUndefined();
  expect(findPodFailure([buildObject(60, {})], []).reason).toBe('PodsRefused');
});
