import { expect, test } from '@jest/globals';
import { StoredModelLedger } from './model-budgets.ts';

const MODEL = { limits: {}, budget: { tokens: 1000, period: 'Month' } };
const CONSUMER = { processId: 'process', hostId: 'pod' };
const createAmount = (tokens) => ({ tokens, cost: 0 });

function createReport(sequence, desiredTokens, ceilingTokens = 0) {
  const [zero, desired, ceiling] = [0, desiredTokens, ceilingTokens].map(createAmount);
  return { sequence, spent: zero, unconfirmed: zero, reserved: zero, desired, ceiling, isClosed: false };
}

function createMemoryStore() {
  const values = new Map();
  const store = {
    isFailing: false,
    get: async (key) => values.get(key),
    async put(key, data) {
      if (store.isFailing) throw new Error('The write failed.');
      values.set(key, Buffer.from(data));
    },
  };
  return store;
}

test('a grant is returned only after it is stored, and counts as spent if its process never reports again', async () => {
  const store = createMemoryStore();
  const ledger = new StoredModelLedger(store, 'm', () => true);
  expect((await ledger.grantBudget(MODEL, CONSUMER, createReport(1, 100))).ceiling.tokens).toBe(100);

  store.isFailing = true;
  for (const sequence of [2, 3]) {
    expect(await ledger.grantBudget(MODEL, CONSUMER, createReport(sequence, 400, 100))).toMatchObject({
      ceiling: { tokens: 100 },
      error: { reason: 'StoreUnavailable' },
    });
  }
  store.isFailing = false;
  expect((await ledger.grantBudget(MODEL, CONSUMER, createReport(4, 400, 100))).ceiling.tokens).toBe(400);

  const usage = await new StoredModelLedger(store, 'm', () => false).flushUsage(MODEL.budget);
  expect(usage).toMatchObject({ tokens: 400, unconfirmed: { tokens: 400 } });
});

test('a delayed heartbeat does not release a later grant', async () => {
  let isLive = true;
  const ledger = new StoredModelLedger(createMemoryStore(), 'm', () => isLive);
  for (const report of [createReport(2, 300), createReport(2, 0), createReport(1, 0)])
    await ledger.grantBudget(MODEL, CONSUMER, report);
  isLive = false;
  expect((await ledger.flushUsage(MODEL.budget)).tokens).toBe(300);
});

test('a cost budget grants nothing to a run without prices', async () => {
  const model = { limits: {}, budget: { cost: 1, period: 'Day' } };
  const grant = await new StoredModelLedger(createMemoryStore(), 'm', () => true).grantBudget(
    model,
    CONSUMER,
    createReport(1, 100),
  );
  expect(grant).toMatchObject({ ceiling: { tokens: 0 }, error: { reason: 'PricesMissing' } });
});
