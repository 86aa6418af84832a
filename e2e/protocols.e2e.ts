import { beforeAll, expect, test } from '@jest/globals';
import { install, waitUntil, withTestNamespace } from './harness.ts';
import { createJob, createSecret, createTemplate, createTicketTable } from './redaction.ts';

beforeAll(install);

const prices = { input: 2, output: 10 };
const simOptions = { requiredHeaders: { 'x-team': 'support', 'x-gateway-key': 'token' }, models: { '*': { prices } } };

test(
  'a Flex job on Responses sends headers from a Secret that only workers mount, and reports the bill',
  withTestNamespace(simOptions, async (t) => {
    await expect(t.apply(t.createModel({ headers: [{ name: 'Host', value: 'a' }] }))).rejects.toThrow('cannot be one');
    const headers = [
      { name: 'X-Team', value: 'support' },
      { name: 'X-Gateway-Key', secretKeyRef: { name: 'gateway', key: 'token' } },
    ];
    t.sim.configure({ rules: [{ contains: '<2>', action: 'hold' }] });
    await t.apply(
      createSecret('gateway', { token: 'token' }),
      t.createModel({ protocol: 'Responses', headers, pricing: prices }),
      createTicketTable(5),
      createTemplate(),
      createJob({ serviceTier: 'Flex' }),
    );
    await waitUntil('a request in flight', () => t.sim.stats().inFlight > 0);
    const { items } = JSON.parse(await t.kubectl('get', 'pods', '-o', 'json'));
    const mountingPods = items.filter(({ spec }) => JSON.stringify(spec.volumes).includes('"gateway"'));
    expect(mountingPods.map(({ metadata }) => metadata.name)).toEqual([expect.stringContaining('worker')]);

    t.sim.configure({ rules: null });
    const { status } = await t.waitForCondition('AgentJob', 'redact', 'Complete');
    expect(t.sim.stats()).toMatchObject({ byTier: { flex: { billedRequests: 5 } }, storedResponses: 0 });
    expect(status.progress.usage.cost).toBeCloseTo(t.sim.stats().cost, 8);
  }),
);
