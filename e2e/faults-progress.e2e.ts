import { beforeAll, expect, test } from '@jest/globals';
import { isOwnCluster } from './cluster/control.ts';
import { signalPod, waitForPod } from './faults-support.ts';
import { install, parseJsonLines, waitUntil, withTestNamespace } from './harness.ts';
import { createJob, createTemplate, createTicketTable } from './redaction.ts';

beforeAll(install);

(isOwnCluster ? test.concurrent : test.skip)(
  'a row that kills its worker is isolated and fails alone, and its requests show as unconfirmed spend',
  withTestNamespace({ latency: 100 }, async (t) => {
    let killCount = 0;
    const respond = async ({ messages }) => {
      if (!messages.at(-1).content.includes('<7>')) return undefined;
      killCount++;
      await signalPod(await waitForPod(t.namespace, 'worker'), 'SIGKILL');
      return new Promise(() => {});
    };
    t.sim.configure({ respond });
    const model = t.createModel({ pricing: { input: 1, output: 1 } });
    await t.apply(model, createTicketTable(12), createTemplate(), createJob({ tolerateFailures: 1 }));
    const { progress } = (await t.waitForCondition('AgentJob', 'redact', 'Complete')).status;
    expect([killCount, progress.succeeded, progress.failed]).toEqual([3, 11, 1]);
    expect(t.sim.stats().requests).toBeLessThanOrEqual(3 * 12);
    expect(progress.unconfirmed.cost).toBeGreaterThan(0);
    expect(await t.kubectl('get', 'agentjob', 'redact')).toContain(String(progress.unconfirmed.cost));
    expect(parseJsonLines(await t.apwa('job', 'errors', 'redact'))).toMatchObject([
      { _error: { reason: 'WorkerLost' } },
    ]);
  }),
);

test.concurrent(
  'a job that is suspended after a timeout, with requests in flight, finishes when it is resumed',
  withTestNamespace({ latency: 4000, rules: [{ contains: '<0>', action: 'hang', times: 1 }] }, async (t) => {
    await t.apply(
      t.createModel({ limits: { concurrency: 32 } }),
      createTicketTable(200),
      createTemplate({ timeout: '6s' }),
      createJob(),
    );
    // The timeout lowers the learned limit during the second round. The third round ends while the job's share is 0.
    await waitUntil('the third round of requests', () => t.sim.stats().requests > 70);
    await t.patch('AgentJob', 'redact', { suspend: true });
    await t.waitForCondition('AgentJob', 'redact', 'Suspended', ({ status }) => status.progress?.unconfirmed.tokens);
    await waitUntil('the responses', () => !t.sim.stats().inFlight);
    t.sim.configure({ latency: 0 });

    await t.patch('AgentJob', 'redact', { suspend: false });
    expect((await t.waitForCondition('AgentJob', 'redact', 'Complete')).status.progress.succeeded).toBe(200);
  }),
);

test.concurrent(
  'a job whose rows all fail stalls, and goes on when its template is edited',
  withTestNamespace({ rules: [{ contains: 'Broken', action: 'offSchema' }] }, async (t) => {
    await t.apply(t.createModel(), createTicketTable(1000), createTemplate({ system: 'Broken' }), createJob());
    await t.waitForCondition('AgentJob', 'redact', 'SubtasksFailing');
    expect(t.sim.stats().requests).toBeLessThan(400);
    await t.apply(createTemplate({ system: 'Repaired' }));
    expect((await t.waitForCondition('AgentJob', 'redact', 'Complete')).status.progress.succeeded).toBe(1000);
  }),
);
