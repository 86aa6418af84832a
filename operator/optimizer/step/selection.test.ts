import { describe, expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import { Random } from '../../common/random.ts';
import {
  compareLabels,
  corruptLabels,
  createSortedLabels,
  simulateSelection,
} from '../../testing/simulated-selection.ts';
import { computeQuantile } from '../statistics.ts';
import { auditPlan } from './audit.ts';
import { ReservoirSample } from './sample.ts';

const runSeeds = (count, run) => Promise.all(Array.from({ length: count }, (_, seed) => run(seed)));
const countPassed = (selections) => selections.filter(({ passedIndex }) => passedIndex >= 0).length;
const BINARY = createSortedLabels(2000, 2);

test('plans just below the target, with their errors at the end of a sorted table, rarely pass', async () => {
  const plans = [101, 102, 104].map((count, i) => ({
    price: 0.01 * (i + 1),
    labels: corruptLabels(BINARY, count, 'last'),
  }));
  expect(countPassed(await runSeeds(100, (seed) => simulateSelection(seed, BINARY, plans, 2)))).toBeLessThanOrEqual(5);
});

test('if whole packs fail, the bound by pack rarely exceeds the true agreement', async () => {
  const plans = [{ price: 0.02, labels: BINARY, rowsPerRequest: 25, packFailureRate: 0.1 }];
  const selections = await runSeeds(100, (seed) => simulateSelection(seed, BINARY, plans, 2));
  const packBounds = selections.map(({ results }) => results[0].packBound);
  expect(packBounds.filter((bound) => bound > 0.9).length).toBeLessThanOrEqual(5);
  expect(Math.max(...packBounds)).toBeGreaterThan(0.3);
});

test('the cheapest plan that agrees is selected, after a hopeless one is stopped early', async () => {
  const plans = [600, 0, 0].map((count, i) => ({
    price: 0.05 * (i + 1),
    labels: corruptLabels(BINARY, count, 'spread'),
  }));
  const { results } = await simulateSelection(1, BINARY, plans, 2);
  expect(results.map(({ outcome }) => outcome)).toEqual(['BelowTarget', 'Passed', 'NotTested']);
  expect(results[0].rowCount).toBeLessThanOrEqual(75);
  expect(results[1].bound).toBeGreaterThanOrEqual(0.95);
});

test('a plan that never outputs a 1% class does not pass at 99% agreement', async () => {
  const reference = BINARY.map((label, index) => (index < 20 ? 'rare' : label));
  const selections = await runSeeds(100, (seed) =>
    simulateSelection(seed, reference, [{ price: 0.02, labels: BINARY }], 3),
  );
  expect(countPassed(selections)).toBeLessThanOrEqual(1);
  expect(selections.filter(({ results }) => results[0].lostClass?.name === 'rare').length).toBeGreaterThan(90);
});

test('a class that the schema lists and no row has does not prevent a pass', async () => {
  const { passedIndex, referenceRowCount } = await simulateSelection(1, BINARY, [{ price: 0.02, labels: BINARY }], 3);
  expect([passedIndex, referenceRowCount <= 550]).toEqual([0, true]);
});

test('77 classes at 97.5% agreement pass on a few hundred reference rows', async () => {
  const reference = createSortedLabels(3080, 77);
  const plans = [{ price: 0.02, labels: corruptLabels(reference, 77, 'spread') }];
  const selections = await runSeeds(40, (seed) => simulateSelection(seed, reference, plans, 77));
  expect(countPassed(selections)).toBeGreaterThanOrEqual(38);
  expect(
    computeQuantile(
      selections.map(({ referenceRowCount }) => referenceRowCount),
      0.5,
    ),
  ).toBeLessThanOrEqual(500);
});

test('a refusal adds at most 10% to the bill, and a pass lowers it', async () => {
  const plan = fc.record({
    price: fc.double({ min: 0.01, max: 0.9, noNaN: true }),
    errorRate: fc.constantFrom(0, 0.03, 0.05, 0.07),
  });
  const property = fc.asyncProperty(
    fc.integer({ min: 1, max: 4000 }),
    fc.array(plan, { minLength: 1, maxLength: 5 }),
    async (rowCount, specs) => {
      const reference = createSortedLabels(rowCount, 2);
      const plans = specs
        .toSorted((a, b) => a.price - b.price)
        .map(({ price, errorRate }) => ({
          price,
          labels: corruptLabels(reference, Math.ceil(errorRate * rowCount), 'spread'),
        }));
      const { passedIndex, billRatio } = await simulateSelection(rowCount, reference, plans, 2);
      expect(billRatio).toBeLessThanOrEqual(passedIndex < 0 ? 1.1 : 1);
    },
  );
  await fc.assert(property, { seed: 1, numRuns: 60 });
});

test('a sample that is cut by its size in bytes is a prefix of the uncut one', () => {
  const drawIndexes = (getBytes) => {
    const sample = new ReservoirSample(7, 200);
    for (let index = 0; index < 1000; index++) sample.add(undefined, getBytes(index));
    return sample.listEntries().map(({ index }) => index);
  };
  const cut = drawIndexes((index) => (index < 500 ? 2 ** 23 : 1));
  expect(cut.length).toBeLessThan(200);
  expect(cut).toEqual(drawIndexes(() => 1).slice(0, cut.length));
});

describe('an audit', () => {
  const runAudit = (seed, agreement, options = {}) => {
    const random = new Random(seed);
    const compareRows = async (start, end) =>
      Array.from({ length: end - start }, () => compareLabels('a', random.next() < agreement ? 'a' : 'b', 0));
    const defaults = { minAgreement: 0.95, confidence: 0.95, newRowCount: 5000, sampleSize: 800, earlierLosses: [] };
    return auditPlan({ compareRows }, { ...defaults, ...options });
  };
  const countDrifts = async (agreement) =>
    (await runSeeds(100, (seed) => runAudit(seed, agreement))).filter(({ drift }) => drift).length;

  test('detects a fall to 85%, and leaves a plan at 97.5% alone', async () => {
    expect(await countDrifts(0.85)).toBeGreaterThanOrEqual(98);
    expect(await countDrifts(0.975)).toBeLessThanOrEqual(1);
  });

  test('adds up the evidence of runs with few new rows', async () => {
    let result = { carriedLosses: [] };
    let runCount = 0;
    for (; !result.drift && runCount < 100; runCount++)
      result = await runAudit(runCount, 0.7, { newRowCount: 2, sampleSize: 2, earlierLosses: result.carriedLosses });
    expect(result.drift).toBe('BelowTarget');
  });
});
