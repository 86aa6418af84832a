import { afterEach, describe, expect, jest, test } from '@jest/globals';
import * as fc from 'fast-check';
import TinyQueue from 'tinyqueue';
import { uniform } from '../../hack/sim/random.ts';
import { createEmptyHistogram } from '../api/internal/protocol.ts';
import { createLocalFixture, createNumberedRows, waitUntil } from '../testing/local-fixture.ts';
import { BudgetTracker } from './budget.ts';
import { ModelLimiter } from './model-limiter.ts';
import { RunLimiter } from './run-limiter.ts';

const SUCCESS = { billed: { input: 1, output: 1, cached: 0 } };
const TIMEOUT = { billed: 'unknown', failure: { action: 'retry', reason: 'Timeout', message: '' } };
const createRejection = (retryAfterMs) => ({
  failure: { action: 'wait', reason: 'RateLimited', message: '', retryAfterMs },
});

/** A clock with a resolution of 1 ms that skips to the next timer. */
function createFakeClock() {
  const timers = new TinyQueue([], (a, b) => a.dueAt - b.dueAt || a.sequence - b.sequence);
  let [now, sequence] = [1, 0];
  return {
    now: () => now,
    setTimer(callback, delayMs) {
      const timer = { callback, dueAt: Math.ceil(now + delayMs), sequence: sequence++ };
      timers.push(timer);
      return () => (timer.callback = undefined);
    },
    advanceTo(time, onTickEnd) {
      while (timers.length && timers.peek().dueAt <= time) {
        const { callback, dueAt } = timers.pop();
        now = dueAt;
        callback?.();
        if (timers.peek()?.dueAt !== now) onTickEnd?.();
      }
      now = time;
    },
  };
}

function createLimiter(limits, isAcceptingRequests = () => true) {
  const clock = createFakeClock();
  const limiter = new ModelLimiter(
    { limits, parameters: { max_tokens: 1 } },
    {
      clock,
      budgetTracker: new BudgetTracker(),
      latencies: createEmptyHistogram(),
      isAcceptingRequests: () => isAcceptingRequests(clock.now()),
      handleSettled: () => limiter.dispatchWaiters(),
    },
  );
  const acquirePermit = () => {
    let permit;
    limiter.enqueueRequest({ maxPromptTokens: 1 }, (issued) => (permit = issued));
    return permit;
  };
  /** Keeps one request queued at all times. */
  const saturateQueue = (promptTokens, onPermit) =>
    limiter.enqueueRequest({ maxPromptTokens: promptTokens }, (permit) => {
      onPermit(permit);
      saturateQueue(promptTokens, onPermit);
    });
  return { clock, limiter, acquirePermit, saturateQueue };
}

/** Runs a client with unlimited work against a simulated endpoint that has `slots` parallel workers and a queue. */
function simulate({
  admits = () => true,
  slots = Infinity,
  latencyMs,
  spread = 0,
  concurrency,
  seconds,
  timeoutMs = Infinity,
  getRetryAfterMs,
  roundTripMs = 2,
  requestCount = 0,
  suspension = [],
}) {
  // Requests start after all events of a millisecond, so the order of simultaneous events does not matter.
  let isTickEnd = true;
  const { clock, limiter, saturateQueue } = createLimiter(
    { concurrency },
    (now) => isTickEnd && !(now > suspension[0] && now < suspension[1]),
  );
  if (suspension.length) clock.setTimer(undefined, suspension[1] - clock.now());
  limiter.expectRequests(requestCount);
  const { log, exp, sqrt, cos, PI } = Math;
  let seed = 7;
  const nextRandom = () => (seed = (seed * 48_271) % 2_147_483_647) / 2_147_483_647;
  const sampleLatencyMs = () =>
    latencyMs * exp(spread * sqrt(-2 * log(nextRandom())) * cos(2 * PI * nextRandom()) - spread ** 2 / 2);
  const sampleTransitMs = () => roundTripMs * (0.4 + 0.2 * nextRandom());
  const endMs = seconds * 1000;
  const queue = [];
  let [serving, servingMs, succeeded] = [0, 0, 0];

  const settleRequest = (request, report) => {
    if (request.isSettled) return;
    request.isSettled = true;
    if (report === SUCCESS) succeeded++;
    request.permit.settle(report);
  };
  const serveQueue = () => {
    while (queue.length && serving < slots) {
      const request = queue.shift();
      if (request.isSettled) continue;
      const durationMs = Math.ceil(sampleLatencyMs());
      serving++;
      servingMs += Math.min(durationMs, endMs - clock.now());
      clock.setTimer(() => {
        serving--;
        clock.setTimer(() => settleRequest(request, SUCCESS), sampleTransitMs());
      }, durationMs);
    }
  };
  saturateQueue(1, (permit) => {
    const request = { permit, isSettled: false };
    clock.setTimer(() => {
      if (admits(clock.now(), serving + queue.length)) queue.push(request);
      else
        clock.setTimer(
          () => settleRequest(request, createRejection(getRetryAfterMs?.(clock.now()))),
          sampleTransitMs(),
        );
    }, sampleTransitMs());
    if (timeoutMs < Infinity) clock.setTimer(() => settleRequest(request, TIMEOUT), timeoutMs);
  });
  isTickEnd = false;
  clock.advanceTo(endMs, () => {
    isTickEnd = true;
    limiter.dispatchWaiters();
    isTickEnd = false;
    serveQueue();
  });
  return {
    succeeded,
    inFlight: limiter.inFlight,
    perSecond: succeeded / seconds,
    meanServing: servingMs / endMs,
    rejectedRatio: limiter.throttled / (limiter.throttled + succeeded),
  };
}

function createTokenBucket(perSecond, burst) {
  let [level, refilledAt] = [burst, 0];
  return (now) => {
    [level, refilledAt] = [Math.min(burst, level + ((now - refilledAt) * perSecond) / 1000), now];
    return level >= 1 && level-- > 0;
  };
}

function createFixedWindow(limit, windowMs) {
  const counts = new Map();
  return (now) =>
    counts
      .set(Math.floor(now / windowMs), (counts.get(Math.floor(now / windowMs)) ?? 0) + 1)
      .get(Math.floor(now / windowMs)) <= limit;
}

function createSlidingWindow(limit, windowMs) {
  const acceptedTimes = [];
  return (now) => !(acceptedTimes.at(-limit) > now - windowMs) && acceptedTimes.push(now) > 0;
}

const WORKLOADS = [
  { latencyMs: 200, spread: 0, concurrency: 2048 },
  { latencyMs: 1000, spread: 1, concurrency: 2048 },
  { latencyMs: 100, spread: 0.5, concurrency: undefined },
  { latencyMs: 1500, spread: 0.5, concurrency: 512, roundTripMs: 20 },
];
const crossWithWorkloads = (cases) => cases.flatMap((testCase) => WORKLOADS.map((workload) => [...testCase, workload]));

test.each(
  crossWithWorkloads([
    ["a second's burst", 300, 30, () => createTokenBucket(300, 300)],
    ["a second's burst", 100, 60, () => createTokenBucket(100, 100)],
    ["a second's burst", 10, 600, () => createTokenBucket(10, 10)],
    ["a second's burst", 2, 2000, () => createTokenBucket(2, 2)],
    ["a minute's burst", 50, 300, () => createTokenBucket(50, 3000)],
    ['almost no burst', 100, 120, () => createTokenBucket(100, 3)],
    ['calendar seconds', 100, 120, () => createFixedWindow(100, 1000)],
    ['a sliding second', 100, 120, () => createSlidingWindow(100, 1000)],
  ]),
)(
  'a limit with %s of %i a second is learned within %i s, case %#',
  (_name, perSecond, seconds, createLimit, workload) => {
    const result = simulate({
      ...workload,
      seconds,
      requestCount: perSecond * seconds,
      admits: createLimit(),
      getRetryAfterMs: () => 1000,
    });
    expect(result.perSecond / perSecond).toBeGreaterThan(0.9);
    expect(result.rejectedRatio).toBeLessThan(0.02);
  },
);

test.each(WORKLOADS)('a rate that falls to a fifth and recovers is tracked: %j', (workload) => {
  const [high, low] = [createTokenBucket(100, 100), createTokenBucket(20, 20)];
  const result = simulate({
    ...workload,
    seconds: 300,
    admits: (now) => (now > 100_000 && now < 200_000 ? low : high)(now),
  });
  expect(result.succeeded / 22_000).toBeGreaterThan(0.85);
  expect(result.rejectedRatio).toBeLessThan(0.02);
});

test.each([
  [1000, 32],
  [40_000, 200],
  [1_000_000, 512],
])('a job of %i requests starts with %i at once', (requestCount, inFlight) => {
  expect(simulate({ ...WORKLOADS[0], seconds: 0.01, requestCount }).inFlight).toBe(inFlight);
});

test.each(crossWithWorkloads([[8], [100]]))('a limit of %i requests in flight is learned: %j', (limit, workload) => {
  const result = simulate({
    ...workload,
    seconds: Math.max(limit > 10 ? 40 : 300, (8 * workload.latencyMs) / limit),
    admits: (_now, serving) => serving < limit,
  });
  expect(result.meanServing / limit).toBeGreaterThan(0.9);
  expect(result.rejectedRatio).toBeLessThan(0.02);
});

test.each(
  crossWithWorkloads([
    ['rate', () => createTokenBucket(50, 50)],
    ['number in flight', () => (_now, serving) => serving < 16],
  ]),
)('a limit on the %s is retained while the job is suspended, case %#', (_name, createLimit, workload) => {
  const steady = simulate({ ...workload, seconds: 200, admits: createLimit() });
  const suspended = simulate({ ...workload, seconds: 2000, suspension: [100_000, 1_900_000], admits: createLimit() });
  expect(suspended.succeeded / steady.succeeded).toBeGreaterThan(0.9);
});

test.each(crossWithWorkloads([[4], [150]]))(
  'a server that queues beyond %i requests stays saturated: %j',
  (slots, workload) => {
    const result = simulate({ ...workload, seconds: slots > 10 ? 20 : 120, slots, timeoutMs: 30_000 });
    expect(result.meanServing / slots).toBeGreaterThan(0.9);
    expect(result.inFlight / slots).toBeLessThan(30_000 / workload.latencyMs);
  },
);

test.each([
  ['1% of requests at random', (now) => uniform(now) > 0.01],
  ['15% of requests at random', (now) => uniform(now) > 0.15],
  ['every request for 5 s', (now) => now < 20_000 || now > 25_000],
  ['every request for the first 10 s', (now) => now > 10_000],
])('an endpoint that rejects %s, at any rate, stays saturated', (_name, admits) => {
  let requestCount = 0;
  const result = simulate({
    latencyMs: 500,
    spread: 0.3,
    concurrency: 64,
    seconds: 300,
    admits: (now) => admits(now + ++requestCount / 1e6),
  });
  expect(result.meanServing / 64).toBeGreaterThan(0.8);
});

test('idle time before the first 429 does not lower the estimated rate', () => {
  const { clock, acquirePermit, saturateQueue } = createLimiter({ concurrency: 64 });
  acquirePermit().settle(SUCCESS);
  clock.advanceTo(60_000);
  const permits = Array.from({ length: 20 }, acquirePermit);
  for (const [index, permit] of permits.entries()) permit.settle(index < 19 ? SUCCESS : createRejection(0));
  let startedCount = 0;
  saturateQueue(1, () => startedCount++);
  clock.advanceTo(61_000);
  expect(startedCount).toBeGreaterThan(15);
});

test('a limit per calendar minute is learned', () => {
  const result = simulate({
    ...WORKLOADS[1],
    concurrency: 256,
    seconds: 600,
    admits: createFixedWindow(1200, 60_000),
    getRetryAfterMs: (now) => 60_000 - (now % 60_000),
  });
  expect(result.perSecond / 20).toBeGreaterThan(0.9);
  expect(result.rejectedRatio).toBeLessThan(0.02);
});

test('a share of 0 after a timeout does not become the learned concurrency limit', () => {
  const { clock, limiter, acquirePermit } = createLimiter({ concurrency: 17 });
  const [timedOut, ...permits] = Array.from({ length: 17 }, acquirePermit);
  timedOut.settle(TIMEOUT);
  clock.advanceTo(2);
  limiter.setControls({ limits: { concurrency: 0 } });
  for (const permit of permits) permit.settle(SUCCESS);
  limiter.setControls({ limits: { concurrency: 16 } });
  expect(limiter.getConcurrencyLimit()).toBe(1);
});

test('no 60 s window exceeds the per-minute limits, and a saturated queue uses 95% of the lower one', async () => {
  const limitsArbitrary = fc.record({
    requestsPerMinute: fc.integer({ min: 1, max: 200 }),
    tokensPerMinute: fc.integer({ min: 2000, max: 20_000 }),
  });
  const property = fc.property(limitsArbitrary, fc.integer({ min: 1, max: 100 }), (limits, tokens) => {
    const { clock, saturateQueue } = createLimiter({ ...limits, concurrency: 2048 });
    const startTimes = [];
    saturateQueue(tokens - 1, () => startTimes.push(clock.now()));
    clock.advanceTo(300_000);
    const allowed = Math.min(limits.requestsPerMinute, Math.floor(limits.tokensPerMinute / tokens));
    expect(startTimes.every((time, i) => i < allowed || time - startTimes[i - allowed] > 60_000)).toBe(true);
    expect(startTimes.length).toBeGreaterThanOrEqual(allowed * 5 * 0.95);
  });
  await fc.assert(property, { seed: 4, numRuns: 50 });
});

test('consecutive 429s over 10 minutes are a stall, until another response arrives', () => {
  const { clock, limiter, acquirePermit } = createLimiter({});
  const permits = Array.from({ length: 4 }, acquirePermit);
  permits[0].settle(createRejection());
  clock.advanceTo(600_000);
  permits[1].settle(createRejection());
  clock.advanceTo(3_600_000);
  expect(limiter.getEndpointStall()).toBeUndefined();
  permits[2].settle(createRejection());
  expect(limiter.getEndpointStall().reason).toBe('RateLimited');
  permits[3].settle({ billed: 'unknown' });
  expect(limiter.getEndpointStall()).toBeUndefined();
});

test.each([
  ['the circuit breaker', { failure: { action: 'stall', reason: 'Unauthorized', message: '' } }],
  ['HTTP 429', createRejection(30_000)],
])('getBlockingLimiter names %s', (description, report) => {
  const { limiter, acquirePermit } = createLimiter({});
  acquirePermit().settle(report);
  expect(limiter.getBlockingLimiter()).toBeUndefined();
  expect(acquirePermit()).toBeUndefined();
  expect(limiter.getBlockingLimiter()).toContain(description);
});

test('slow start takes one step per socket poll in a busy process', async () => {
  const limiter = new RunLimiter({ models: { m: { limits: { concurrency: 2048 } } } });
  const startsByIteration = [0];
  let immediate = setImmediate(function countIteration() {
    startsByIteration.push(0);
    immediate = setImmediate(countIteration);
  });
  const startRequest = async () => {
    await limiter.acquire({ model: 'm', maxPromptTokens: 1 });
    startsByIteration[startsByIteration.length - 1]++;
    Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 4);
    // A response would also dispatch the waiters.
    limiter.dispatchWaiters();
  };
  await Promise.all(Array.from({ length: 79 }, startRequest));
  clearImmediate(immediate);
  expect(startsByIteration.filter(Boolean)).toEqual([32, 8, 10, 13, 16]);
});

describe('the NoProgress watchdog', () => {
  const JOB = {
    data: { rows: createNumberedRows(3) },
    templates: { echo: { prompt: '{{ text }}' } },
    steps: [{ name: 'map', template: 'echo', forEach: 'rows' }],
    suspend: true,
  };

  function advanceClock(ms) {
    const now = performance.now.bind(performance);
    const advanced = now() + ms;
    jest.spyOn(performance, 'now').mockImplementation(() => advanced);
  }
  afterEach(() => jest.restoreAllMocks());

  test.each([
    [{ concurrency: 0 }, 'share of limits.concurrency'],
    [{ requestsPerMinute: 0 }, 'limits.requestsPerMinute'],
  ])('a share of %j stalls the run after 10 minutes and names the limiter', async (limits, limiter) => {
    const { start } = await createLocalFixture();
    const { run, result, controls } = await start(JOB);
    await waitUntil(() => run.getState().progress.pending === 3);
    advanceClock(3_600_000);
    expect(run.getState().stall).toBeUndefined();

    run.setControls({ ...controls, suspend: false, models: { m: { limits } } });
    advanceClock(599_000);
    expect(run.getState().stall).toBeUndefined();
    advanceClock(2000);
    expect(run.getState().stall).toEqual({ reason: 'NoProgress', message: expect.stringContaining(limiter) });

    jest.restoreAllMocks();
    run.setControls({ ...controls, suspend: false });
    expect((await result).succeeded).toBe(true);
  });

  test('subtasks that no worker runs stall the run', async () => {
    const { start } = await createLocalFixture();
    const executor = () => ({ execute: () => new Promise(() => {}), close() {} });
    const { run } = await start({ ...JOB, suspend: false, host: { executor } });
    await waitUntil(() => run.getState().progress.pending === 3);
    advanceClock(601_000);
    expect(run.getState().stall.message).toContain('No worker has asked');
    jest.restoreAllMocks();
    await run.stop();
  });
});
