import { expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import { BudgetTracker, computeCost } from './budget.ts';

test('whenever the process crashes, billed tokens stay within the budget', async () => {
  const event = fc.record({
    kind: fc.constantFrom('start', 'start', 'start', 'finish', 'finish', 'crash'),
    size: fc.integer({ min: 2, max: 60 }),
  });
  const property = fc.property(fc.array(event, { maxLength: 300, size: 'max' }), async (events) => {
    let stored;
    let billed = 0;
    let inFlight = [];
    const resumeTracker = () => Object.assign(new BudgetTracker(structuredClone(stored)), { budget: { tokens: 1000 } });
    let tracker = resumeTracker();
    for (const { kind, size } of events) {
      const worstCase = { tokens: size, cost: 0 };
      if (kind === 'start') {
        if (tracker.checkBudget(worstCase) === 'needsWrite')
          await tracker.persist({ tokens: 2 * size, cost: 0 }, async (record) => void (stored = record));
        if (tracker.checkBudget(worstCase) !== 'fits') continue;
        tracker.reserve(worstCase);
        inFlight.push(worstCase);
        billed += size;
      } else if (kind === 'finish' && inFlight.length) {
        const request = inFlight.shift();
        billed -= request.tokens - Math.min(size, request.tokens);
        tracker.settle(request, { input: Math.min(size, request.tokens), output: 0, cached: 0 });
      } else if (kind === 'crash') [tracker, inFlight] = [resumeTracker(), []];
      expect(billed).toBeLessThanOrEqual(1000);
    }
  });
  await fc.assert(property, { seed: 2, numRuns: 100 });
});

test('cached tokens are part of the input and are priced at cachedInput', () => {
  expect(computeCost({ input: 3e6, output: 1e6, cached: 2e6 }, { input: 1, output: 10, cachedInput: 0.25 })).toBe(11.5);
});

test('settled reservations leave no unconfirmed cost, whatever their rounding errors', async () => {
  const tracker = Object.assign(new BudgetTracker(), { budget: { cost: 5 } });
  const reservations = [0.1, 0.2, 0.3].map((cost) => ({ tokens: 0, cost }));
  for (const worstCase of reservations) tracker.reserve(worstCase);
  for (const worstCase of reservations) tracker.settle(worstCase, undefined, undefined);
  let stored;
  await tracker.persist(undefined, async (record) => void (stored = record));
  expect(stored.unconfirmed).toEqual({ tokens: 0, cost: 0 });
});
