import { expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import { createEmptyHistogram } from '../api/internal/protocol.ts';
import { BudgetTracker } from './budget.ts';
import { FairShareAllocator } from './fair-share.ts';
import { getPeriod, ModelLedger } from './model-ledger.ts';
import { ModelLimiter } from './model-limiter.ts';

const TICK_MS = 50;
const MAX_TOKENS = 100;
const PRICING = { input: 3, output: 3, cacheWrite: 3 };
const NOON = Date.parse('2027-01-15T12:00:00Z');
const MIDNIGHT = Date.parse('2027-01-16T00:00:00Z');
const DEFAULT_CONFIG = {
  startMs: 0,
  lifetimeMs: Infinity,
  requestCount: Infinity,
  parallelism: 4,
  promptTokens: 100,
  usedRatio: 0.5,
  latencyMs: 200,
  // Every response with this index multiple is lost, so the consumer repeats its heartbeat.
  lostResponseInterval: Infinity,
};

/** Real limiters and an operator, on a fake clock. A restarted operator knows only the last required ledger write. */
function createSimulation(spec, configs, startTime = NOON) {
  const simulation = { spec, now: 0, requests: [], peakInFlight: 0, isOperatorUp: true, writeCount: 0 };
  let [ledger, allocator, storedRevision] = [new ModelLedger(), new FairShareAllocator(), 0];
  let storedRecord = structuredClone(ledger.record);
  let reportedIds = new Set();
  const consumers = configs.map((config, index) => {
    const limiter = new ModelLimiter(
      { limits: {}, pricing: PRICING, parameters: { max_tokens: MAX_TOKENS }, ...spec },
      {
        clock: { now: () => simulation.now, setTimer: () => () => {} },
        budgetTracker: new BudgetTracker(),
        latencies: createEmptyHistogram(),
        isAcceptingRequests: () => consumer.respondedAt !== undefined,
        handleSettled: () => {},
      },
    );
    const consumer = { ...DEFAULT_CONFIG, ...config, id: `${index}`, isActive: true, limiter };
    return Object.assign(consumer, { inFlight: [], openCount: 0, responseCount: 0 });
  });
  const isLive = ({ startMs, lifetimeMs }) => startMs <= simulation.now && simulation.now < startMs + lifetimeMs;

  function handleHeartbeat({ id, message }) {
    const { budget, limits = {} } = simulation.spec;
    const time = startTime + simulation.now;
    reportedIds.add(id);
    const live = consumers.filter(isLive);
    const isRecovering = live.some((other) => !reportedIds.has(other.id) && other.startMs < simulation.restartedAt);
    const known = live.filter((other) => reportedIds.has(other.id));
    const report = { ...message, consumerId: id, isRecovering };
    const allocation = allocator.allocateLimits(limits, known, report, simulation.now);
    ledger.closeAccounts(({ hostId }) => !isLive(consumers[hostId]), time);
    const budgetGrant = budget && ledger.grantBudget(budget, { processId: id, hostId: id }, message.budget, time);
    if (storedRevision < ledger.requiredRevision) {
      [storedRecord, storedRevision] = [structuredClone(ledger.record), ledger.revision];
      simulation.writeCount++;
    }
    return { ...allocation, pricing: PRICING, budget, budgetGrant };
  }

  function advanceConsumer(consumer) {
    const { id, limiter, inFlight, promptTokens, isServing } = consumer;
    const { now } = simulation;
    const tokens = Math.ceil((promptTokens + MAX_TOKENS) * consumer.usedRatio);
    for (; inFlight[0]?.endsAt <= now; consumer.openCount--)
      inFlight
        .shift()
        .permit.settle({ billed: consumer.hidesUsage ? 'unknown' : { input: tokens, output: 0, cached: 0 } });
    if (consumer.response) {
      limiter.setControls(consumer.response);
      Object.assign(consumer, { response: undefined, message: undefined, respondedAt: now });
    }
    for (; consumer.requestCount && consumer.openCount < consumer.parallelism; consumer.requestCount--) {
      consumer.openCount++;
      limiter.enqueueRequest({ maxPromptTokens: promptTokens }, (permit) => {
        inFlight.push({ permit, endsAt: simulation.now + consumer.latencyMs });
        simulation.requests.push({ id, tokens, time: startTime + simulation.now });
      });
    }
    limiter.dispatchWaiters();
    if (
      now - (consumer.respondedAt ?? -Infinity) < (isServing ? limiter.getHeartbeatIntervalMs() : 1000) &&
      !consumer.message
    )
      return;
    consumer.message ??= {
      inFlight: limiter.inFlight,
      rateUsage: { ...limiter.reportRateUsage(), closed: false },
      budget: limiter.reportSpend('active'),
      demand: limiter.reportDemand(),
    };
    if (!simulation.isOperatorUp) return;
    const response = handleHeartbeat(consumer);
    if (++consumer.responseCount % consumer.lostResponseInterval) consumer.response = response;
  }

  return Object.assign(simulation, {
    consumers,
    advanceBy(durationMs) {
      for (const endMs = simulation.now + durationMs; simulation.now < endMs; simulation.now += TICK_MS) {
        const live = consumers.filter(isLive);
        for (const consumer of live) {
          advanceConsumer(consumer);
          const inFlightCount = live.reduce((sum, { inFlight }) => sum + inFlight.length, 0);
          simulation.peakInFlight = Math.max(simulation.peakInFlight, inFlightCount);
        }
      }
    },
    restartOperator(downtimeMs) {
      simulation.isOperatorUp = false;
      simulation.advanceBy(downtimeMs);
      [ledger, allocator, storedRevision] = [
        new ModelLedger(structuredClone(storedRecord)),
        new FairShareAllocator(),
        0,
      ];
      reportedIds = new Set();
      Object.assign(simulation, { isOperatorUp: true, restartedAt: simulation.now });
    },
    getUsage: () => ledger.getUsage(simulation.spec.budget, startTime + simulation.now),
    sumTokens: (isIncluded = () => true) =>
      simulation.requests.filter(isIncluded).reduce((sum, { tokens }) => sum + tokens, 0),
    listStalls: () => consumers.map(({ limiter }) => limiter.getModelBudgetStall()?.reason),
  });
}

const healthyConfig = {
  startMs: fc.nat(8000),
  isServing: fc.boolean(),
  parallelism: fc.integer({ min: 1, max: 16 }),
  promptTokens: fc.integer({ min: 1, max: 900 }),
  usedRatio: fc.constantFrom(0.2, 0.5, 1),
  latencyMs: fc.integer({ min: 1, max: 1500 }),
};
const faultyConfig = fc.record({
  ...healthyConfig,
  lifetimeMs: fc.oneof(fc.constant(Infinity), fc.nat(15_000)),
  requestCount: fc.oneof(fc.constant(Infinity), fc.nat(20)),
  hidesUsage: fc.boolean(),
  lostResponseInterval: fc.constantFrom(Infinity, 2, 5),
});

test('through crashes, lost responses and midnight, no period exceeds the budget and no moment the concurrency', async () => {
  const property = fc.property(
    fc.record({
      tokens: fc.integer({ min: 0, max: 60_000 }),
      isPriced: fc.boolean(),
      period: fc.constantFrom('Day', 'Month'),
      concurrency: fc.integer({ min: 1, max: 24 }),
      configs: fc.array(faultyConfig, { minLength: 1, maxLength: 5 }),
      outages: fc.array(fc.tuple(fc.nat(6000), fc.nat(3000)), { maxLength: 4 }),
    }),
    ({ tokens, isPriced, period, concurrency, configs, outages }) => {
      const budget = isPriced ? { cost: (tokens * 3) / 1e6, period } : { tokens, period };
      const simulation = createSimulation({ budget, limits: { concurrency } }, configs, MIDNIGHT - 10_000);
      for (const [uptimeMs, downtimeMs] of outages) {
        simulation.advanceBy(uptimeMs);
        simulation.restartOperator(downtimeMs);
      }
      simulation.advanceBy(20_000);
      const periods =
        period === 'Month' ? [() => true] : [({ time }) => time < MIDNIGHT, ({ time }) => time >= MIDNIGHT];
      for (const isInPeriod of periods) expect(simulation.sumTokens(isInPeriod)).toBeLessThanOrEqual(tokens);
      expect(simulation.peakInFlight).toBeLessThanOrEqual(concurrency);
    },
  );
  await fc.assert(property, { seed: 17, numRuns: 300 });
});

test('consumers spend the budget until none of their requests fits, and then all of them report the stall', async () => {
  const configs = fc.array(fc.record(healthyConfig), { minLength: 1, maxLength: 4 });
  const property = fc.property(configs, fc.integer({ min: 4, max: 24 }), (consumerConfigs, concurrency) => {
    const budget = { tokens: 3000, period: 'Day' };
    const simulation = createSimulation({ budget, limits: { concurrency } }, [
      ...consumerConfigs,
      // An idle serving pod must return its standby grant.
      { isServing: true, requestCount: 1 },
    ]);
    simulation.advanceBy(200_000);
    expect(new Set(simulation.listStalls().slice(0, -1))).toEqual(new Set(['ModelBudgetExhausted']));
    expect(simulation.getUsage().tokens).toBe(simulation.sumTokens());
    const minWorstCase = Math.min(...consumerConfigs.map(({ promptTokens }) => promptTokens)) + MAX_TOKENS;
    expect(simulation.sumTokens() + minWorstCase).toBeGreaterThan(budget.tokens);
  });
  await fc.assert(property, { seed: 17, numRuns: 40 });
});

test('a stalled consumer continues on the next day, and a change of period keeps the spend of the month', () => {
  const simulation = createSimulation({ budget: { tokens: 2000, period: 'Day' } }, [{}], MIDNIGHT - 30_000);
  simulation.advanceBy(29_000);
  expect([simulation.sumTokens(), simulation.listStalls()]).toEqual([1900, ['ModelBudgetExhausted']]);
  simulation.advanceBy(30_000);
  expect(simulation.sumTokens()).toBe(3800);
  expect(simulation.getUsage()).toMatchObject({ periodStart: '2027-01-16T00:00:00Z', tokens: 1900 });

  simulation.spec = { budget: { tokens: 5000, period: 'Month' } };
  simulation.advanceBy(30_000);
  expect([simulation.sumTokens(), simulation.getUsage().tokens]).toEqual([4900, 4900]);
});

test('a budget that is added or lowered applies with the next heartbeat', () => {
  const simulation = createSimulation({}, [{}]);
  const countRequestsUnder = (tokens) => {
    simulation.spec = { budget: { tokens, period: 'Day' } };
    simulation.advanceBy(1100);
    const requestCount = simulation.requests.length;
    simulation.advanceBy(3000);
    return simulation.requests.length - requestCount;
  };
  simulation.advanceBy(3000);
  expect(countRequestsUnder(0)).toBe(0);
  expect(countRequestsUnder(1_000_000)).toBeGreaterThan(50);
  expect(countRequestsUnder(1000)).toBe(0);
});

test("a crashed consumer's grant counts as unconfirmed, and leaves the rest of the budget to others", () => {
  const configs = [{ lifetimeMs: 1500, parallelism: 30 }, { startMs: 3000 }];
  const simulation = createSimulation({ budget: { tokens: 10_000, period: 'Day' } }, configs);
  simulation.advanceBy(60_000);
  const { tokens, unconfirmed } = simulation.getUsage();
  expect(unconfirmed.tokens).toBeGreaterThan(0);
  expect(tokens).toBeGreaterThanOrEqual(simulation.sumTokens());
  expect(simulation.sumTokens(({ id }) => id === '1')).toBeGreaterThan(2000);
});

test('a large budget costs a run under 5% of its requests, and an idle consumer causes no write', () => {
  const [unbounded, bounded] = [{}, { budget: { tokens: 1e9, period: 'Day' } }].map((spec) => {
    const simulation = createSimulation(spec, [{ parallelism: 16, usedRatio: 1 }]);
    simulation.advanceBy(60_000);
    return simulation;
  });
  expect(bounded.requests.length).toBeGreaterThan(unbounded.requests.length * 0.95);
  bounded.consumers[0].requestCount = 0;
  bounded.advanceBy(5000);
  const { writeCount } = bounded;
  bounded.advanceBy(60_000);
  expect(bounded.writeCount).toBe(writeCount);
});

test('three busy replicas take turns with two slots', () => {
  const simulation = createSimulation(
    { limits: { concurrency: 2 } },
    Array(3).fill({ isServing: true, latencyMs: 1000 }),
  );
  simulation.advanceBy(60_000);
  expect(simulation.peakInFlight).toBe(2);
  for (const { id } of simulation.consumers)
    expect(simulation.requests.filter((request) => request.id === id).length).toBeGreaterThan(28);
});

test.each([{ concurrency: 2 }, { requestsPerMinute: 120 }])(
  'under %j, idle replicas leave the limit to a run, and a query still starts within 3 s',
  (limits) => {
    const idleReplica = { isServing: true, requestCount: 0 };
    const simulation = createSimulation({ limits }, [idleReplica, idleReplica, idleReplica, { latencyMs: 1000 }]);
    simulation.advanceBy(60_000);
    expect(simulation.requests.length).toBeGreaterThan(110);
    simulation.consumers[2].requestCount = 1;
    simulation.advanceBy(3000);
    expect(simulation.requests.some(({ id }) => id === '2')).toBe(true);
  },
);

test('busy replicas and a run stay within requestsPerMinute together', () => {
  const simulation = createSimulation({ limits: { requestsPerMinute: 60 } }, [
    { isServing: true },
    { isServing: true },
    {},
  ]);
  simulation.advanceBy(60_000);
  expect(simulation.requests.length).toBeLessThanOrEqual(60);
  for (const { id } of simulation.consumers)
    expect(simulation.requests.filter((request) => request.id === id).length).toBeGreaterThan(15);
});

test('periods follow the UTC calendar', () => {
  const time = Date.parse('2027-12-31T23:59:59Z');
  expect(getPeriod('Day', time)).toEqual({ periodStart: '2027-12-31T00:00:00Z', periodEnd: '2028-01-01T00:00:00Z' });
  expect(getPeriod('Month', time)).toEqual({ periodStart: '2027-12-01T00:00:00Z', periodEnd: '2028-01-01T00:00:00Z' });
});
