import { randomUUID } from 'node:crypto';
import { beforeAll, expect, test } from '@jest/globals';
import { install, OPERATOR_NAMESPACE, runCommand, TestNamespace, waitUntil, withTestNamespace } from './harness.ts';
import { createJob, createTemplate, createTickets } from './redaction.ts';

const ROW_COUNT = 600;

beforeAll(install);

const setQuota = (t, quota) =>
  t.kubectl('annotate', 'namespace', t.namespace, `apwa.dev/store-quota=${quota}`, '--overwrite');

async function pushRows(t, name, rows) {
  const path = await t.writeFile(`${name}.jsonl`, rows.map((row) => JSON.stringify(row)).join('\n'));
  return t.apwa('table', 'push', name, path);
}

const createRandomRows = (count) => Array.from({ length: count }, () => ({ id: randomUUID() }));

/** The namespace's line of `apwa store list`. */
async function getStoreListing(t) {
  const command = ['exec', 'deploy/apwa', '--', 'node', 'dist/apwa.js', 'store', 'list'];
  const listing = await runCommand('kubectl', ['--namespace', OPERATOR_NAMESPACE, ...command]);
  return listing.split('\n').find((line) => line.startsWith(t.namespace));
}

test.concurrent(
  'a namespace over its quota stalls alone, keeps its responses, and continues after a purge',
  withTestNamespace({ latency: 20 }, async (t) => {
    await Promise.all([
      pushRows(t, 'tickets', createTickets(ROW_COUNT)),
      pushRows(t, 'noise', createRandomRows(20_000)),
    ]);
    const listing = await getStoreListing(t);
    expect(listing).toMatch(/\tin use\t[\d.]+ KiB of [\d.]+ [MGT]iB$/);
    // The responses of a part of the rows fill the remainder.
    await setQuota(t, `${Math.ceil(Number(/([\d.]+) KiB/.exec(listing)[1])) + 20}Ki`);
    await t.apply(t.createModel({ limits: { concurrency: 4 } }), createTemplate(), createJob());

    const { status } = await t.waitForCondition('AgentJob', 'redact', 'StoreQuotaExceeded');
    expect(JSON.stringify(status.conditions)).toContain(`kubectl annotate namespace ${t.namespace}`);
    await expect(pushRows(t, 'more', createRandomRows(20_000))).rejects.toThrow('has reached its store quota');
    const stalledRequestCount = t.sim.stats().requests;
    expect(stalledRequestCount).toBeGreaterThan(0);
    expect(stalledRequestCount).toBeLessThan(ROW_COUNT);
    await waitUntil('every response to be committed and its spend reported', () => {
      const { succeeded, usage } = t.getLatest('AgentJob', 'redact').status.progress;
      return succeeded === stalledRequestCount && usage.calls === stalledRequestCount;
    });
    expect(await t.readRows('tickets')).toHaveLength(ROW_COUNT);

    const neighbor = await TestNamespace.open();
    await pushRows(neighbor, 'more', createRandomRows(20_000)).finally(() => neighbor.close());
    expect(t.sim.stats().requests).toBe(stalledRequestCount);

    await t.apwa('table', 'purge', 'noise');
    await t.waitForCondition('AgentJob', 'redact', 'Complete');
    expect([t.sim.stats().requests, t.sim.stats().repeats]).toEqual([ROW_COUNT, 0]);
  }),
);

test.concurrent(
  "a job reuses another job's responses through the indexes of their segments",
  withTestNamespace({ latency: 0 }, async (t) => {
    await pushRows(t, 'tickets', createTickets(3000));
    await t.apply(t.createModel({ limits: { concurrency: 256 } }), createTemplate(), createJob());
    await t.waitForCondition('AgentJob', 'redact', 'Complete');
    const command = [
      'exec',
      'deploy/apwa',
      '--',
      'node',
      '-p',
      "fs.globSync('/store/tenants/*/answers/**/*.index').join()",
    ];
    expect(await runCommand('kubectl', ['--namespace', OPERATOR_NAMESPACE, ...command])).toContain(t.namespace);

    await t.apply(createJob({ sample: 10, outputs: [{ name: 'sampled', from: 'clean' }] }, 'sample'));
    const { status } = await t.waitForCondition('AgentJob', 'sample', 'Complete');
    expect([status.progress.reused, t.sim.stats().requests]).toEqual([10, 3000]);
  }),
);
