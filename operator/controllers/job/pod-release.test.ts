import { randomUUID } from 'node:crypto';
import { afterEach, beforeEach, expect, jest, test } from '@jest/globals';
import { buildConditions, createReconcilingState, createStalledState } from '../../api/conditions.ts';
import { computeControlsHash } from '../../engine/snapshot.ts';
import { LABELS } from '../../kube/cluster.ts';
import { reconcileReleasedRun, releaseIdlePods } from './pod-release.ts';

beforeEach(() => jest.useFakeTimers({ now: Date.parse('2030-01-01T00:00:00Z') }));
afterEach(() => jest.useRealTimers());

const RUN = { id: '1-a', models: { small: {} } };
const RUNNING = { phase: 'Running', containerStatuses: [{ state: { running: {} } }] };
const UNSCHEDULABLE = { phase: 'Pending', conditions: [{ type: 'PodScheduled', status: 'False' }] };
const createLister = (list) => ({ listInNamespace: list });

/** A job that has been in the state `reason` for `seconds`. By default its manager is quiescent and reports that stall. */
function createFixture({
  reason,
  seconds = 1,
  stallReason = reason,
  suspend = reason === 'Suspended',
  podStatuses = [
    ['manager', RUNNING],
    ['worker', RUNNING],
  ],
  heartbeat: heartbeatFields = {},
  sandboxFailure,
}) {
  const uid = randomUUID();
  const isStalled = !['Running', 'Suspended'].includes(reason);
  const state = isStalled
    ? createStalledState({ reason, message: 'Cause.' })
    : createReconcilingState(reason, 'Cause.');
  const job = { metadata: { namespace: 'a', uid, generation: 1 }, spec: { suspend }, status: {} };
  const model = { metadata: { generation: 1 } };
  const buildMetadata = (role) => ({
    uid: role,
    creationTimestamp: '2000-01-01T00:00:00Z',
    labels: { [LABELS.role]: role, [LABELS.workload]: role, [LABELS.owner]: uid },
  });
  const pods = podStatuses.map(([role, status]) => ({ metadata: buildMetadata(role), status }));
  const jobs = podStatuses.map(([role]) => ({ metadata: buildMetadata(role), status: { active: 1 } }));
  const getControls = () => ({ ...job.spec, models: {} });
  const usage = { inputTokens: 1, outputTokens: 1 };
  const heartbeat = heartbeatFields && {
    podUid: 'manager',
    quiescentControlsHash: computeControlsHash(getControls()),
    state: { progress: { usage }, stall: isStalled && stallReason ? { reason: stallReason, message: '' } : undefined },
    ...heartbeatFields,
  };
  const deleteChild = jest.fn();
  const context = {
    cluster: {
      kube: { delete: deleteChild },
      resources: { Model: { get: () => model } },
      pods: createLister(() => pods),
      jobs: createLister(() => jobs),
      ...Object.fromEntries(
        ['deployments', 'services', 'policies', 'disruptionBudgets'].map((name) => [name, createLister(() => [])]),
      ),
    },
    runRegistry: { getControls, heartbeats: { get: () => heartbeat ?? undefined, delete() {} } },
    sandboxes: { getPodFailure: () => sandboxFailure },
    admission: { tryAdmit: () => true, release() {} },
  };
  const writeStatus = (result) => {
    job.status = {
      ...job.status,
      ...result.status,
      conditions: buildConditions(result.state, 1, job.status.conditions),
    };
    return result;
  };
  writeStatus({ state });
  jest.advanceTimersByTime(seconds * 1000);
  return {
    job,
    model,
    usage,
    deleteChild,
    release: () => writeStatus(releaseIdlePods(context, job, RUN, { state })),
    reconcile: async () => writeStatus(await reconcileReleasedRun(context, job, RUN)),
  };
}

const unauthorized = { reason: 'Unauthorized', seconds: 60 };
const unschedulable = { reason: 'Unschedulable', stallReason: null, seconds: 60 };
const noWorker = [
  ['manager', RUNNING],
  ['worker', UNSCHEDULABLE],
];
const oneWorkerOfTwo = [...noWorker, ['worker', RUNNING]];

test.each([
  ['an exhausted budget', 'until an edit', { reason: 'BudgetExhausted' }],
  ['a plan to approve', 'until an edit', { reason: 'AwaitingApproval' }],
  ['billed failures', 'until an edit', { reason: 'SubtasksFailing', seconds: 600 }],
  ['billed failures and a pod failure', 'until an edit', { ...unschedulable, stallReason: 'SubtasksFailing' }],
  ['suspend', 'until an edit', { reason: 'Suspended' }],
  ['suspend and a pod failure', 'until an edit', { ...unschedulable, suspend: true, podStatuses: oneWorkerOfTwo }],
  ['a persistent error', 'until a retry', unauthorized],
  ['no worker', 'until a retry', { ...unschedulable, podStatuses: noWorker }],
  ['no sandbox', 'until a retry', { ...unschedulable, sandboxFailure: {} }],
  ['no export pod', 'until a retry', { ...unschedulable, podStatuses: [['table', UNSCHEDULABLE]], heartbeat: null }],
  ['one worker of two', 'never', { ...unschedulable, podStatuses: oneWorkerOfTwo }],
  ['a run between two requests', 'never', { reason: 'Running', seconds: 60 }],
  ['a recent error', 'never', { ...unauthorized, seconds: 5 }],
  ['uncommitted turns', 'never', { reason: 'Suspended', heartbeat: { quiescentControlsHash: undefined } }],
  ['controls that the manager lacks', 'never', { ...unauthorized, heartbeat: { quiescentControlsHash: 'earlier' } }],
  ['a manager without a heartbeat', 'never', { ...unauthorized, heartbeat: null }],
  ['a heartbeat from the previous manager', 'never', { ...unauthorized, heartbeat: { podUid: 'old' } }],
  ['an export that is being retried', 'never', { ...unauthorized, podStatuses: [['table', RUNNING]] }],
  ['an export retry that is starting', 'never', { ...unauthorized, podStatuses: [['table', undefined]] }],
])('with %s, the pods are released: %s', (_, expected, options) => {
  const yielded = createFixture(options).release().status?.yielded;
  expect(yielded ? `until ${yielded.retryTime ? 'a retry' : 'an edit'}` : 'never').toBe(expected);
});

test('a suspended job that must keep its pods says why', () => {
  const { release } = createFixture({ reason: 'Suspended', heartbeat: { quiescentControlsHash: undefined } });
  expect(release().state.message).toContain('The pods are kept while');
});

test('the retry delay grows with the stall up to 5 minutes, and progress resets it', async () => {
  const { release, reconcile, usage } = createFixture({ ...unauthorized, seconds: 40 });
  const delays = [];
  for (let i = 0; i < 9; i++) {
    release();
    const { requeueMs } = await reconcile();
    delays.push(Math.round(requeueMs / 1000));
    jest.advanceTimersByTime(requeueMs);
    expect((await reconcile()).state.reason).toBe('Starting');
  }
  expect(delays).toEqual([20, 30, 45, 68, 101, 152, 228, 300, 300]);
  usage.inputTokens++;
  expect(release().status).toBeUndefined();
});

test.each([
  ['a raised budget', { reason: 'BudgetExhausted' }, ({ job }) => (job.spec.budget = { tokens: 9 })],
  ['a resume', { reason: 'Suspended' }, ({ job }) => (job.spec.suspend = false)],
  ['an edit of the job', unauthorized, ({ job }) => job.metadata.generation++],
  ['an edit of a Model', unauthorized, ({ model }) => model.metadata.generation++],
])('%s restarts a released run, and deletes no pod that may be working again', async (_, options, edit) => {
  const fixture = createFixture(options);
  fixture.release();
  expect((await fixture.reconcile()).state.reason).toBe(options.reason);
  expect(fixture.deleteChild).toHaveBeenCalledTimes(2);
  edit(fixture);
  expect((await fixture.reconcile()).state.reason).toBe('Starting');
  expect(fixture.job.status.yielded).toBeUndefined();
  expect(fixture.deleteChild).toHaveBeenCalledTimes(2);
});

test('a new budget does not restart a run whose subtasks all fail', async () => {
  const { job, release, reconcile } = createFixture({ reason: 'SubtasksFailing' });
  release();
  job.spec.budget = { tokens: 9 };
  expect((await reconcile()).state.reason).toBe('SubtasksFailing');
});
