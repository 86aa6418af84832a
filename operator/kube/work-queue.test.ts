import { setImmediate } from 'node:timers/promises';
import { expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import { WorkQueue } from './work-queue.ts';

test('a key is never handled concurrently, and is always handled after its last add', () =>
  fc.assert(
    fc.property(fc.array(fc.tuple(fc.constantFrom('a', 'b', 'c', 'd'), fc.boolean())), async (adds) => {
      const running = new Set();
      const pending = new Set();
      let hasViolation = false;
      const queue = new WorkQueue(async (key) => {
        hasViolation ||= running.has(key) || running.size >= 2;
        running.add(key);
        pending.delete(key);
        await setImmediate();
        running.delete(key);
      }, 2);
      for (const [key, pause] of adds) {
        pending.add(key);
        queue.add(key);
        if (pause) await setImmediate();
      }
      while (queue.depth || running.size) await setImmediate();
      expect({ hasViolation, pending: pending.size }).toEqual({ hasViolation: false, pending: 0 });
    }),
    { seed: 1 },
  ));

test('a key whose handler fails is retried', async () => {
  const { promise, resolve } = Promise.withResolvers();
  let attemptCount = 0;
  new WorkQueue(async () => {
    if (++attemptCount < 3) throw new Error('not yet');
    resolve(attemptCount);
  }, 1).add('a');
  expect(await promise).toBe(3);
});
