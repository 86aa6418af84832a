import { setTimeout as sleep } from 'node:timers/promises';
import { beforeAll, expect, test } from '@jest/globals';
import { isOwnCluster } from './cluster/control.ts';
import { signalPod, waitForPod } from './faults-support.ts';
import { install, parseJsonLines, waitUntil, withTestNamespace } from './harness.ts';
import { createJob, createTemplate, createTickets, createTicketTable } from './redaction.ts';

beforeAll(install);

const NAMED = {
  500: 'ServerError',
  reset: 'ConnectionLost',
  hang: 'Timeout',
  html: 'BadResponse',
  endless: 'AnswerTooLarge',
  refuse: 'Refused',
  truncate: 'Truncated',
};

(isOwnCluster ? test.concurrent : test.skip)(
  'each fault of the endpoint ends in a right row or a named error, within the budget, also with a worker killed',
  withTestNamespace({ latency: 100, rateLimit: { perSecond: 40, burst: 5 } }, async (t) => {
    const faults = Object.keys(NAMED);
    const rules = [...faults, 'noUsage'].map((action, row) => ({ contains: `<${row}>`, action }));
    t.sim.configure({ rules: [...rules, { contains: '<9>', action: '429', times: 10 }] });
    const budget = { tokens: 20_000 };
    const model = t.createModel({ parameters: { max_tokens: 40 } });
    await t.apply(model, createTicketTable(300), createTemplate({ retries: 1, timeout: '3s' }), createJob({ budget }));
    const worker = await waitForPod(t.namespace, 'worker');
    await waitUntil('some answers', () => t.sim.stats().billedTokens > 1000);
    await signalPod(worker, 'SIGKILL');
    const stalled = await t.waitForCondition('AgentJob', 'redact', 'BudgetExhausted');
    expect(t.sim.stats().billedTokens).toBeLessThanOrEqual(budget.tokens);

    t.sim.configure({ rateLimit: null });
    await t.patch('AgentJob', 'redact', { budget: null });
    const { progress } = (await t.waitForCondition('AgentJob', 'redact', 'Failed')).status;
    const errors = parseJsonLines(await t.apwa('job', 'errors', 'redact'));
    expect(errors.map(({ _error }) => _error.reason)).toEqual(Object.values(NAMED));
    expect(parseJsonLines(await t.apwa('job', 'results', 'redact'))).toEqual(
      createTickets(300)
        .slice(faults.length)
        .map(({ id, text }) => ({ id, redacted: text })),
    );
    // The stall releases the pods, and each manager pod counts from zero.
    expect(stalled.status.progress.throttled + progress.throttled).toBeGreaterThanOrEqual(10);
  }),
);

test.concurrent(
  "two jobs of two workers each share a Model's concurrency evenly, and never pass it",
  withTestNamespace({ latency: 100, log: true }, async (t) => {
    const names = ['a', 'b'];
    const objects = names.flatMap((name) => [
      { ...createTemplate({ system: name }), metadata: { name } },
      createJob({ steps: [{ name: 'clean', template: name, forEach: 'tickets' }], outputs: [], workers: 2 }, name),
    ]);
    await t.apply(t.createModel({ limits: { concurrency: 8 } }), createTicketTable(2000), ...objects);
    const askers = () => t.sim.stats().log.map(({ body }) => body.messages[0].content[0]);
    await waitUntil('both jobs to call', () =>
      names.every((name) => askers().filter((asker) => asker === name).length > 20),
    );
    const from = askers().length;
    await waitUntil('400 more calls', () => t.sim.stats().requests > from + 400);
    const share =
      askers()
        .slice(from, from + 400)
        .filter((asker) => asker === 'a').length / 400;
    expect(Math.abs(share - 0.5)).toBeLessThan(0.15);
    expect(t.sim.stats().peakInFlight).toBe(8);
  }),
);

test.concurrent(
  "the requests of a job that has ended still count against its Model's minute",
  withTestNamespace({ log: true }, async (t) => {
    await t.apply(
      t.createModel({ limits: { requestsPerMinute: 1 } }),
      createTicketTable(1),
      createTemplate(),
      createJob(),
    );
    await t.waitForCondition('AgentJob', 'redact', 'Complete');
    await t.apply(createTemplate({ system: 'Another' }), createJob({ runId: 'next' }));
    await t.waitForCondition('AgentJob', 'redact', 'Running', ({ status }) => status.progress?.pending);
    await sleep(4000);
    const { log } = t.sim.stats();
    expect(log.filter(({ at }) => at < log[0].at + 60_000)).toHaveLength(1);

    await t.apply(t.createModel({ limits: { requestsPerMinute: 100 } }));
    await t.waitForCondition('AgentJob', 'redact', 'Complete');
    expect(t.sim.stats().requests).toBe(2);
  }),
);
