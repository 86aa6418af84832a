import { expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import { Random } from '../common/random.ts';
import { computeUpperBound, runSequentialTest } from './sequential-test.ts';

/** The exact probability of a rejection within `length` draws, by enumerating every sequence of 0 and 1. */
function computeRejectionProbability(length, options, getProbability, prefix = []) {
  if (runSequentialTest(prefix, options).isRejected) return 1;
  if (prefix.length === length) return 0;
  const probability = getProbability(prefix);
  const branch = (value, weight) =>
    weight && weight * computeRejectionProbability(length, options, getProbability, [...prefix, value]);
  return branch(1, probability) + branch(0, 1 - probability);
}

test('a true null hypothesis is rejected at most at the significance level, at any stopping time', async () => {
  const property = fc.property(
    fc.integer({ min: 1, max: 11 }),
    fc.constantFrom(0.01, 0.05, 0.3),
    fc.constantFrom(undefined, 5, 12),
    fc.boolean(),
    (oneCount, significance, plannedCount, isFinite) => {
      const options = { limit: oneCount / 12, significance, plannedCount, populationSize: isFinite ? 12 : undefined };
      const getProbability = (prefix) =>
        isFinite ? (oneCount - prefix.filter(Boolean).length) / (12 - prefix.length) : options.limit;
      expect(computeRejectionProbability(12, options, getProbability)).toBeLessThanOrEqual(significance + 1e-9);
    },
  );
  await fc.assert(property, { seed: 1, numRuns: 40 });
});

test.each([undefined, 600])('half the limit is mostly rejected in 600 observations (planned: %s)', (plannedCount) => {
  const results = Array.from({ length: 100 }, (_, seed) => {
    const random = new Random(seed);
    const observations = Array.from({ length: 600 }, () => Number(random.next() < 0.025));
    return runSequentialTest(observations, { limit: 0.05, significance: 0.05, plannedCount });
  });
  expect(results.filter(({ isRejected }) => isRejected).length).toBeGreaterThan(75);
});

test('the upper bound is within the limit exactly if the limit is rejected', async () => {
  const observations = fc.array(fc.constantFrom(0, 0, 0, 0, 0, 1, -1, 0.5), { maxLength: 200, size: 'max' });
  const property = fc.property(observations, fc.double({ min: 0.001, max: 0.6, noNaN: true }), (values, limit) => {
    const options = { limit, significance: 0.05, plannedCount: values.length };
    expect(computeUpperBound(values, options) <= limit).toBe(runSequentialTest(values, options).isRejected);
  });
  await fc.assert(property, { seed: 1 });
});
