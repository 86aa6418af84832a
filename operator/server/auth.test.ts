import { expect, test } from '@jest/globals';
import { keys } from '../store/keys.ts';
import { findCurrentManager, isAuthorized } from './auth.ts';

const [inputDigest, otherDigest] = ['a', 'b'].map((digit) => `sha256:${digit.repeat(64)}`);
const buildPodCaller = (role, keyPrefix, annotations = {}) => ({
  role,
  keyPrefix,
  owner: { name: 'mine' },
  pod: { metadata: { annotations } },
});
const callers = {
  manager: buildPodCaller('manager', 'jobs/mine/1/'),
  worker: buildPodCaller('worker', 'jobs/mine/1/'),
  query: buildPodCaller('table', 'tasks/1/', { 'apwa.dev/reads': inputDigest, 'apwa.dev/writes': 'true' }),
  export: buildPodCaller('table', 'tasks/2/', { 'apwa.dev/reads': inputDigest, 'apwa.dev/writes': 'false' }),
  viewer: { role: 'viewer' },
  editor: { role: 'editor' },
};

test.each([
  ['read', keys.table(inputDigest), 'manager query export viewer editor'],
  ['read', keys.table(otherDigest), 'manager viewer editor'],
  ['write', keys.table(otherDigest), 'manager query editor'],
  ['write', 'tables/anything', ''],
  ['read', keys.image(otherDigest), 'manager worker viewer editor'],
  ['write', keys.image(otherDigest), 'query editor'],
  ['delete', keys.image(otherDigest), ''],
  ['list', 'images/', 'viewer editor'],
  ['delete', keys.table(inputDigest), ''],
  ['quarantine', keys.table(inputDigest), 'manager query editor'],
  ['quarantine', keys.table(otherDigest), 'manager editor'],
  ['quarantine', keys.tableMeta(inputDigest), ''],
  ['quarantine', keys.run('mine', '1', 'ledger'), ''],
  ['list', keys.cachePartition('f'), 'manager viewer editor'],
  ['list', '', 'viewer editor'],
  ['write', `${keys.cachePartition('f', 'mine')}1`, 'manager'],
  ['write', `${keys.cachePartition('f', 'mine-too')}1`, ''],
  ['write', keys.segmentIndex(keys.cacheSegment('f', 'mine-too', '1')), 'manager'],
  ['delete', keys.segmentIndex(keys.cacheSegment('f', 'mine-too', '1')), ''],
  ['write', keys.run('mine', '1', 'result'), 'manager'],
  ['write', keys.run('mine', '1', 'spec'), ''],
  ['write', keys.run('mine', '10', 'result'), ''],
  ['read', keys.run('theirs', '1', 'spec'), 'viewer editor'],
  ['write', 'jobs/mine/1/subtasks/a.json', 'manager worker'],
  ['write', 'jobs/mine/2/subtasks/a.json', ''],
  ['read', 'tasks/1/spec.json', 'query viewer editor'],
])('%s %s is allowed for: %s', (verb, key, allowed) => {
  expect(
    Object.keys(callers)
      .filter((name) => isAuthorized(callers[name], verb, key))
      .join(' '),
  ).toBe(allowed);
});

test('a terminating manager is current until it has a successor or its grace period ends', () => {
  const buildManagerPod = (name, deletedInMs) => ({
    metadata: {
      name,
      labels: { 'apwa.dev/role': 'manager' },
      creationTimestamp: '2027-01-01T00:00:00Z',
      deletionTimestamp: deletedInMs && new Date(Date.now() + deletedInMs).toISOString(),
    },
  });
  expect(findCurrentManager([buildManagerPod('old', 30_000)]).metadata.name).toBe('old');
  expect(findCurrentManager([buildManagerPod('old', 30_000), buildManagerPod('new')]).metadata.name).toBe('new');
  expect(findCurrentManager([buildManagerPod('old', -1000)])).toBeUndefined();
});
