import { expect, test } from '@jest/globals';
import { listPods } from './faults-support.ts';
import { install, OPERATOR_NAMESPACE, runCommand, upgrade, waitUntil, withTestNamespace } from './harness.ts';
import { createJob, createTemplate, createTickets, createTicketTable } from './redaction.ts';

const ROW_COUNT = 1500;
const CONCURRENCY = 8;
const RELEASE_IMAGE = 'localhost/apwa:release';

test('a job that is running under the release finishes through a helm upgrade, and repeats no committed request', async () => {
  await install();
  const inOperator = ['--namespace', OPERATOR_NAMESPACE];
  const values = ['--set', `image=${RELEASE_IMAGE}`, '--set', 'store.size=1Gi'];
  await runCommand('helm', ['upgrade', 'apwa', process.env.APWA_RELEASE_CHART, ...inOperator, ...values]);
  await runCommand('kubectl', [...inOperator, 'rollout', 'status', 'deployment/apwa', '--timeout=120s']);

  await withTestNamespace({ latency: 500, log: true }, async (t) => {
    const listImages = async () =>
      (await listPods(t.namespace, 'apwa.dev/role')).map(({ spec }) => spec.containers[0].image);
    const model = t.createModel({ limits: { concurrency: CONCURRENCY } });
    await t.apply(model, createTicketTable(ROW_COUNT), createTemplate(), createJob({ budget: { tokens: 5_000_000 } }));
    const hasProgress = ({ status }) => status.progress?.succeeded > 50;
    const before = (await t.waitForCondition('AgentJob', 'redact', 'Running', hasProgress)).status;
    expect(await listImages()).toEqual([RELEASE_IMAGE, RELEASE_IMAGE]);

    await upgrade();
    await waitUntil('the new pods', async () => {
      const images = await listImages();
      return images.length === 2 && !images.includes(RELEASE_IMAGE);
    });
    expect(t.sim.stats().distinct).toBeLessThan(ROW_COUNT);
    t.sim.configure({ latency: 0 });
    const after = (await t.waitForCondition('AgentJob', 'redact', 'Complete')).status;

    expect(after.run).toBe(before.run);
    const expectedRows = createTickets(ROW_COUNT).map(({ id, text }) => ({ id, redacted: text }));
    expect(await t.readRows('clean-tickets')).toEqual(expectedRows);
    // Every response that the old manager committed is reused, and each other row is requested once by the new one.
    const { repeats, log } = t.sim.stats();
    expect(after.progress.reused).toBeGreaterThanOrEqual(before.progress.succeeded);
    const requestsByPrompt = Map.groupBy(log, ({ body }) => body.messages.at(-1).content);
    const committedFirst = [...requestsByPrompt.values()].slice(0, before.progress.succeeded - CONCURRENCY);
    expect(committedFirst.filter((requests) => requests.length > 1)).toEqual([]);
    // The old manager stops requesting once a commit is 2 s late, which is 4 rounds of requests and the one in flight.
    expect(repeats).toBeLessThanOrEqual(6 * CONCURRENCY);
    console.log(`${after.progress.reused} responses were reused, and ${repeats} uncommitted requests were repeated.`);
  })();
});
