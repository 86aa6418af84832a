import { expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import { FairShareAllocator } from './fair-share.ts';
import { SlidingWindowRateLimiter } from './rate-limiter.ts';

const TICK_MS = 50;
const DEFAULT_CONFIG = {
  startAt: 0,
  lifetimeMs: Infinity,
  remainingCount: Infinity,
  worstCaseTokens: 100,
  usedRatio: 1,
  latencyMs: 200,
  heartbeatMs: TICK_MS,
};

/** Each consumer sends requests from `startAt` until none remains or it crashes. Returns all requests. */
function simulate(limits, configs, seconds) {
  const allocator = new FairShareAllocator();
  const requests = [];
  const consumers = configs.map((config, id) => {
    const state = { limits: { requestsPerMinute: 0 } };
    return {
      ...DEFAULT_CONFIG,
      ...config,
      id,
      isActive: true,
      state,
      limiter: new SlidingWindowRateLimiter(state),
      inFlight: [],
    };
  });
  for (let now = 0; now < seconds * 1000; now += TICK_MS) {
    const live = consumers.filter(
      ({ startAt, lifetimeMs, isDone }) => startAt <= now && now < startAt + lifetimeMs && !isDone,
    );
    for (const consumer of live) {
      const { id, limiter, worstCaseTokens, inFlight } = consumer;
      const tokens = Math.ceil(worstCaseTokens * consumer.usedRatio);
      while (inFlight[0]?.startedAt + consumer.latencyMs <= now)
        limiter.recordResult(inFlight.shift(), { billed: { input: tokens, output: 0 } });
      consumer.isDone = !consumer.remainingCount && !inFlight.length;
      if (consumer.isDone || (!consumer.response && now >= (consumer.nextHeartbeatAt ?? 0))) {
        const rateUsage = { ...limiter.reportUsage(now), closed: consumer.isDone };
        const allocation = allocator.allocateLimits(limits, live, { consumerId: id, rateUsage }, now);
        consumer.response = { ...allocation, arrivesAt: now + consumer.heartbeatMs };
      }
      if (consumer.response?.arrivesAt <= now) {
        consumer.state.limits = consumer.response.limits;
        limiter.setGrant(consumer.response.credit, now);
        Object.assign(consumer, { response: undefined, nextHeartbeatAt: now + 1000 });
      }
      for (; consumer.remainingCount; consumer.remainingCount--) {
        const request = { tokens: worstCaseTokens, startedAt: now };
        if (limiter.getDelayMs(request, now) > 0) break;
        limiter.recordStart(request, now);
        inFlight.push(request);
        requests.push({ time: now, id, tokens });
      }
    }
  }
  return requests;
}

const filterByTime = (requests, from, to) => requests.filter(({ time }) => time >= from && time < to);
const sumTokens = (requests) => requests.reduce((sum, { tokens }) => sum + tokens, 0);

test('as consumers start, finish and crash, no 60 s window exceeds the limits', async () => {
  const limitsArbitrary = fc.oneof(
    fc.record({ requestsPerMinute: fc.integer({ min: 1, max: 120 }) }),
    fc.record({ tokensPerMinute: fc.integer({ min: 2000, max: 20_000 }), requestsPerMinute: fc.constant(120) }),
  );
  const config = fc.record({
    startAt: fc.nat(100).map((second) => second * 850),
    lifetimeMs: fc.oneof(fc.constant(Infinity), fc.integer({ min: 500, max: 70_000 })),
    remainingCount: fc.constantFrom(1, 2, 10, Infinity),
    worstCaseTokens: fc.integer({ min: 50, max: 2000 }),
    usedRatio: fc.constantFrom(1, 0.5, 0.1),
    latencyMs: fc.constantFrom(50, 3000, 59_500),
    heartbeatMs: fc.constantFrom(0, 50, 1500),
  });
  const property = fc.property(
    limitsArbitrary,
    fc.array(config, { minLength: 1, maxLength: 12 }),
    (limits, configs) => {
      const requests = simulate(limits, configs, 200);
      const windows = requests.map(({ time }) => filterByTime(requests, time, time + 60_000));
      expect(Math.max(0, ...windows.map(({ length }) => length))).toBeLessThanOrEqual(limits.requestsPerMinute);
      expect(Math.max(0, ...windows.map(sumTokens))).toBeLessThanOrEqual(limits.tokensPerMinute ?? Infinity);
    },
  );
  await fc.assert(property, { seed: 5, numRuns: 60 });
});

test.each([
  [{ requestsPerMinute: 600 }, 1],
  [{ tokensPerMinute: 60_000 }, 1],
  [{ tokensPerMinute: 60_000 }, 0.1],
])('under %j, a run that joins gets half immediately, and over 93% of the limit is used', (limits, usedRatio) => {
  const config = { worstCaseTokens: 100 / usedRatio, usedRatio };
  const requests = simulate(limits, [config, { ...config, startAt: 90_300 }], 300);
  expect(requests.length / (600 * 5)).toBeGreaterThan(0.93);
  const joined = filterByTime(requests, 95_000, 115_000);
  expect(joined.filter(({ id }) => id).length / joined.length).toBeCloseTo(0.5, 1);
});

test('consecutive short runs use the whole limit', () => {
  const configs = Array.from({ length: 10 }, (_, i) => ({ startAt: i * 3000, remainingCount: 1 }));
  expect(simulate({ requestsPerMinute: 10 }, configs, 35)).toHaveLength(10);
});

test.each([9000, 25_000])(
  'a request of %i tokens is not starved by small ones, which continue after it',
  (worstCaseTokens) => {
    const requests = simulate(
      { tokensPerMinute: 10_000 },
      [{}, { startAt: 30_000, remainingCount: 1, worstCaseTokens }],
      240,
    );
    const large = requests.find(({ id }) => id);
    expect(large.time).toBeLessThan(100_000);
    expect(requests.at(-1).time).toBeGreaterThan(230_000);
  },
);

test('as runs start and end, their requests never exceed limits.concurrency, and their shares converge to an even split', async () => {
  const event = fc.record({
    id: fc.constantFrom('a', 'b', 'c'),
    kind: fc.constantFrom('heartbeat', 'heartbeat', 'heartbeat', 'end', 'toggle'),
  });
  const property = fc.property(
    fc.integer({ min: 1, max: 50 }),
    fc.array(event, { maxLength: 60, size: 'max' }),
    (total, events) => {
      const allocator = new FairShareAllocator();
      const runs = new Map();
      const sendHeartbeat = (run) => {
        const { concurrency } = allocator.allocateLimits(
          { concurrency: total },
          [...runs.values()],
          { consumerId: run.id, inFlight: run.inFlight },
          0,
        ).limits;
        // At most 3 requests end per heartbeat, and the run uses its whole grant.
        Object.assign(run, { concurrency, inFlight: Math.max(concurrency, run.inFlight - 3) });
        expect([...runs.values()].reduce((sum, { inFlight }) => sum + inFlight, 0)).toBeLessThanOrEqual(total);
      };
      for (const { id, kind } of events) {
        if (!runs.has(id)) runs.set(id, { id, isActive: true, inFlight: 0 });
        if (kind === 'end') runs.delete(id);
        else if (kind === 'toggle') runs.get(id).isActive = !runs.get(id).isActive;
        else sendHeartbeat(runs.get(id));
      }
      for (let round = 0; round < 25; round++) runs.forEach(sendHeartbeat);
      const shares = [...runs.values()].filter(({ isActive }) => isActive).map(({ concurrency }) => concurrency);
      expect(shares.reduce((sum, share) => sum + share, 0)).toBe(shares.length && total);
      expect(Math.max(...shares) - Math.min(...shares)).toBeLessThanOrEqual(1);
    },
  );
  await fc.assert(property, { seed: 8, numRuns: 100 });
});
