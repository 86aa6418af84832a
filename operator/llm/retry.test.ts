import { expect, test } from '@jest/globals';
import { createLocalFixture, createNumberedRows } from '../testing/local-fixture.ts';
import { Hedger } from './retry.ts';

test('only the slowest requests are hedged, and no more than the configured fraction', () => {
  const hedger = new Hedger(0.03);
  const hedged = [];
  const endCallbacks = Array.from({ length: 200 }, (_, i) => hedger.trackRequest(() => hedged.push(i), 0));
  for (let i = 0; i < 198; i++) {
    endCallbacks[i](10 * (i + 1));
    hedger.hedgeSlowRequests(10 * (i + 1));
  }
  hedger.hedgeSlowRequests(100_000);
  for (const onEnd of endCallbacks.slice(198)) onEnd(100_000);
  expect(hedged).toEqual([198, 199]);
});

test('a hedge completes a request that hangs, whose worst case counts as unconfirmed', async () => {
  const { run, sim } = await createLocalFixture({ rules: [{ contains: '<7>', action: 'hang', times: 1 }] });
  const { progress } = await run({
    data: { rows: createNumberedRows(100) },
    model: { hedgePercent: 3 },
    templates: { echo: { prompt: '{{ text }}', retries: 0 } },
    steps: [{ name: 'map', template: 'echo', forEach: 'rows' }],
  });
  expect(progress.succeeded).toBe(100);
  expect(progress.unconfirmed.tokens).toBeGreaterThan(4096);
  expect(sim.stats().requests).toBeLessThanOrEqual(103);
});
