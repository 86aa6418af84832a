import { afterEach, beforeEach, expect, jest, test } from '@jest/globals';
import { RunLimiter } from '../limits/run-limiter.ts';
import { HeartbeatLoop } from './heartbeat-loop.ts';

beforeEach(() => jest.useFakeTimers());
afterEach(() => jest.useRealTimers());

/** The operator grants on-demand slots for the Model "limited", and no limit for "unlimited". */
async function startLoop() {
  const limiter = new RunLimiter({ models: { limited: { limits: { concurrency: 2 } }, unlimited: { limits: {} } } });
  const operator = { isUp: true, heartbeats: [] };
  const loop = new HeartbeatLoop(limiter, async (traffic) => {
    if (!operator.isUp) return new Promise(() => {});
    operator.heartbeats.push(traffic);
    const limited = { limits: { concurrency: traffic.demands.limited.current }, isOnDemand: true };
    return { suspend: false, models: { limited, unlimited: { limits: {} } } };
  });
  await loop.start();
  const acquirePermit = async (model, durationMs) => {
    let result;
    const recordResult = (value) => (result = value);
    limiter.acquire({ model, maxPromptTokens: 10 }).then(recordResult, recordResult);
    await jest.advanceTimersByTimeAsync(durationMs);
    return result;
  };
  return { loop, operator, acquirePermit };
}

test('a slot is requested and returned without waiting for the heartbeat interval', async () => {
  const { loop, operator, acquirePermit } = await startLoop();
  (await acquirePermit('limited', 10)).settle({});
  await jest.advanceTimersByTimeAsync(10);
  expect(operator.heartbeats.map(({ demands }) => [demands.limited.current, demands.limited.slotLimit])).toEqual([
    [0, 0],
    [1, 0],
    [0, 0],
  ]);
  await jest.advanceTimersByTimeAsync(5000);
  expect(operator.heartbeats).toHaveLength(8);
  await loop.stop();
  expect(operator.heartbeats.at(-1).budgets.limited.isClosed).toBe(true);
});

test('while the operator is away, only a request that needs a grant fails', async () => {
  const { operator, acquirePermit } = await startLoop();
  operator.isUp = false;
  expect(await acquirePermit('limited', 31_000)).toMatchObject({
    reason: 'OperatorUnreachable',
    message: expect.stringContaining('Model "limited"'),
  });
  expect(await acquirePermit('unlimited', 0)).toHaveProperty('settle');
});
