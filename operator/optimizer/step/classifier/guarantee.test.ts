import { expect, test } from '@jest/globals';
import { compareLabels } from '../../../testing/simulated-selection.ts';
import { ReservoirSample } from '../sample.ts';
import { selectCandidate } from '../selection.ts';

const ROW_COUNT = 3000;
const TRAINING_ROW_COUNT = 1000;
const SEEDS = [...Array(400).keys()];
/** 5% of the seeds, plus three standard deviations. */
const MAX_ERROR_COUNT = 33;
const OPTIONS = {
  minAgreement: 0.95,
  confidence: 0.95,
  populationSize: ROW_COUNT,
  sampleSize: 1500,
  requestCount: ROW_COUNT,
  classCount: 2,
  getReferencePrice: () => 1,
};

/** It was trained on the last rows. On the first `errorCount` rows it misses the reference's `missedClass`. */
function createTrainedCandidate(seed, errorCount, missedClass = 'a', trainedPrice = 0.01) {
  const reservoir = new ReservoirSample(seed, OPTIONS.sampleSize);
  for (let index = 0; index < ROW_COUNT; index++) reservoir.add(index, 0);
  const indexes = reservoir.listEntries().flatMap(({ item }) => (item < ROW_COUNT - TRAINING_ROW_COUNT ? item : []));
  const compareRow = (index) =>
    index < errorCount ? compareLabels(missedClass, 'b', 0.01) : compareLabels('a', 'a', 0.01);
  const trained = {
    cost: 0,
    estimatedPrice: trainedPrice,
    sampleSize: indexes.length,
    excludedRowCount: TRAINING_ROW_COUNT,
    compareRows: async (start, end) => indexes.slice(start, end).map(compareRow),
  };
  return { name: 'classifier', estimatedPrice: 0.1, train: async () => trained };
}

async function listPassedResults(errorCount, missedClass) {
  const results = await Promise.all(
    SEEDS.map((seed) => selectCandidate([createTrainedCandidate(seed, errorCount, missedClass)], OPTIONS)),
  );
  return results.flat().filter(({ outcome }) => outcome === 'Passed');
}

test('training rows count as agreeing in the bound over all rows, and no further', async () => {
  expect((await listPassedResults(151)).length).toBeLessThanOrEqual(MAX_ERROR_COUNT);
  // It is wrong on 5% of the rows that it was not trained on.
  const results = await listPassedResults(100);
  expect(results.length).toBeGreaterThan(280);
  expect(results.filter(({ bound }) => bound < 0.95 - 1e-9)).toEqual([]);
  expect(results.filter(({ bound }) => bound > 1 - 100 / ROW_COUNT).length).toBeLessThanOrEqual(MAX_ERROR_COUNT);
});

test('a classifier that never outputs a class with 1% of the rows does not pass', async () => {
  expect((await listPassedResults(30, 'rare')).length).toBeLessThanOrEqual(10);
});

test('a classifier that training shows to be expensive is tested after a cheaper plan', async () => {
  const compareRows = async (start, end) => Array(end - start).fill(compareLabels('a', 'a', 0.2));
  const candidates = [createTrainedCandidate(0, 0, 'a', 0.5), { name: 'small/1', estimatedPrice: 0.2, compareRows }];
  const results = await selectCandidate(candidates, { ...OPTIONS, requestCount: 10 * ROW_COUNT });
  expect(results.map(({ name, outcome }) => `${name} ${outcome}`)).toEqual(['small/1 Passed', 'classifier NotTested']);
});
