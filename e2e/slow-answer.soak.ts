import { expect, test } from '@jest/globals';
import { createLocalFixture, createNumberedRows } from '../operator/testing/local-fixture.ts';

// Node's fetch, and undici by default, give up on headers after 300 s.
const LATENCY_MS = 320_000;

test(
  'a response that takes over five minutes arrives, from one request',
  async () => {
    const { run, read, sim } = await createLocalFixture({ latency: LATENCY_MS });
    const { steps } = await run({
      data: { rows: createNumberedRows(1) },
      templates: { echo: { prompt: '{{ text }}' } },
      steps: [{ name: 'slow', template: 'echo', forEach: 'rows' }],
    });
    expect([await read(steps.slow.table), sim.stats().requests]).toEqual([
      [{ id: '0', text: 'row <0>', slow: 'row <0>' }],
      1,
    ]);
  },
  2 * LATENCY_MS,
);
