import { afterAll, beforeAll, expect, jest, test } from '@jest/globals';
import * as fc from 'fast-check';
import { StatusWriteThrottle } from './controllers.ts';

beforeAll(() => void jest.useFakeTimers());
afterAll(() => void jest.useRealTimers());

test('status writes are at least one second apart, and no change is delayed by more than one second', async () => {
  const change = fc.record({ afterMs: fc.nat(1500), urgent: fc.boolean() });
  const property = fc.property(fc.array(change, { minLength: 1, maxLength: 40 }), (changes) => {
    const throttle = new StatusWriteThrottle();
    const writeTimes = [-Infinity];
    let oldestChangeTime, timer;
    const reconcile = (urgent) => {
      clearTimeout(timer);
      oldestChangeTime ??= performance.now();
      const delayMs = throttle.getDelayMs('job', urgent);
      if (delayMs > 0) return void (timer = setTimeout(reconcile, delayMs, urgent));
      expect(performance.now() - writeTimes.at(-1)).toBeGreaterThanOrEqual(1000);
      expect(performance.now() - oldestChangeTime).toBeLessThanOrEqual(1000);
      throttle.recordWrite('job');
      writeTimes.push(performance.now());
      oldestChangeTime = undefined;
    };
    for (const { afterMs, urgent } of changes) {
      jest.advanceTimersByTime(afterMs);
      reconcile(urgent);
    }
    jest.runAllTimers();
    expect(oldestChangeTime).toBeUndefined();
  });
  await fc.assert(property, { seed: 3, numRuns: 200 });
});

test('an urgent change skips the debounce, and objects are throttled independently', () => {
  const throttle = new StatusWriteThrottle();
  throttle.recordWrite('other');
  expect(throttle.getDelayMs('job', false)).toBeGreaterThan(100);
  jest.advanceTimersByTime(100);
  expect(throttle.getDelayMs('job', true)).toBe(0);
});

test('a reverted change does not shorten the next debounce', () => {
  const throttle = new StatusWriteThrottle();
  const firstDelayMs = throttle.getDelayMs('job', false);
  throttle.markUnchanged('job');
  jest.advanceTimersByTime(5000);
  expect(throttle.getDelayMs('job', false)).toBe(firstDelayMs);
});
