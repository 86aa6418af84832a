import { expect, test } from '@jest/globals';
import { ModelLedger } from './model-ledger.ts';

const BUDGET = { tokens: 1000, period: 'Month' };
const NOW = Date.parse('2027-01-10T00:00:00Z');
const toAmount = (tokens) => ({ tokens, cost: 0 });

function createLedger() {
  const ledger = new ModelLedger();
  let sequence = 0;
  const report = (processId, { next, batches }) => {
    const zero = toAmount(0);
    const amounts = { spent: zero, unconfirmed: zero, reserved: zero, desired: zero, ceiling: zero, next };
    return ledger.grantBudget(
      BUDGET,
      { processId, hostId: processId },
      { sequence: ++sequence, ...amounts, isClosed: false, batches },
      NOW,
    );
  };
  const reportBatches = (processId, spent, reserved, desired) => {
    const demand = desired && { minimum: toAmount(10), desired: toAmount(desired) };
    return report(processId, { batches: { id: 'run', spent: toAmount(spent), reserved: toAmount(reserved), demand } });
  };
  return { ledger, report, reportBatches };
}

test("a batch's reservation outlives its process, and its spend is counted once", () => {
  const { ledger, report, reportBatches } = createLedger();
  expect(reportBatches('first', 0, 0, 900).batches.ceiling.tokens).toBe(500);
  reportBatches('first', 0, 500);
  ledger.closeAccounts(() => true, NOW);
  expect(ledger.getUsage(BUDGET, NOW).tokens).toBe(0);
  expect(report('other', { next: toAmount(600) }).ceiling.tokens).toBe(0);

  for (const processId of ['second', 'second', 'third']) reportBatches(processId, 70, 0);
  expect(ledger.getUsage(BUDGET, NOW).tokens).toBe(70);
  expect(report('other', { next: toAmount(600) }).ceiling.tokens).toBe(600);
});

test('the reservation of a run that never reports again counts as spent after two days', () => {
  const { ledger, reportBatches } = createLedger();
  reportBatches('first', 0, 0, 300);
  const later = NOW + 49 * 3_600_000;
  ledger.closeAccounts(() => true, later);
  expect(ledger.getUsage(BUDGET, later)).toMatchObject({ tokens: 300, unconfirmed: { tokens: 300 } });
});
