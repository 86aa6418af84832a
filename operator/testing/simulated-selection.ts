// Runs a step's sampling and selection on a table whose outputs are known, with no request.
import { Random } from '../common/random.ts';
import { ReservoirSample } from '../optimizer/step/sample.ts';
import { type CandidateResult, type Comparison, selectCandidate } from '../optimizer/step/selection.ts';

export interface SimulatedPlan {
  /** As a fraction of the reference's price. */
  price: number;
  labels: string[];
  rowsPerRequest?: number;
  /** The probability that every label of a pack is wrong. */
  packFailureRate?: number;
}

export interface SimulatedSelection {
  results: CandidateResult[];
  /** The index of the plan that passed, or -1. */
  passedIndex: number;
  referenceRowCount: number;
  /** As a fraction of the reference's bill. */
  billRatio: number;
}

export function compareLabels(reference: string, label: string, price: number): Comparison {
  const agrees = reference === label;
  return { agrees, classes: [{ name: reference, isDeclared: true, isMatched: agrees }], price, testCost: price };
}

/** `plans` must be in ascending order of price. */
export async function simulateSelection(
  seed: number,
  reference: string[],
  plans: SimulatedPlan[],
  classCount: number,
): Promise<SimulatedSelection> {
  const rowCount = reference.length;
  const reservoir = new ReservoirSample<undefined>(seed, 3000);
  for (let index = 0; index < rowCount; index++) reservoir.add(undefined, 0);
  const indexes = reservoir.listEntries().map(({ index }) => index);
  const random = new Random(seed + 2 ** 30);
  const candidates = plans.map(({ price, labels, rowsPerRequest = 1, packFailureRate = 0 }, planIndex) => {
    let isPackWrong = false;
    const compareRow = (index: number, position: number): Comparison => {
      if (position % rowsPerRequest === 0) isPackWrong = random.next() < packFailureRate;
      return compareLabels(reference[index]!, isPackWrong ? 'wrong' : labels[index]!, price);
    };
    return {
      name: String(planIndex),
      estimatedPrice: price,
      rowsPerRequest,
      compareRows: async (start: number, end: number) => indexes.slice(start, end).map(compareRow),
    };
  });
  const results = await selectCandidate(candidates, {
    minAgreement: 0.95,
    confidence: 0.95,
    populationSize: rowCount,
    sampleSize: indexes.length,
    requestCount: rowCount,
    classCount,
    getReferencePrice: () => 1,
  });
  const passedIndex = results.findIndex(({ outcome }) => outcome === 'Passed');
  const referenceRowCount = Math.max(...results.map((result) => result.rowCount));
  const testCost = results.reduce((sum, result) => sum + result.testCost, 0);
  const bill = testCost + referenceRowCount + (rowCount - referenceRowCount) * (plans[passedIndex]?.price ?? 1);
  return { results, passedIndex, referenceRowCount, billRatio: bill / rowCount };
}

/** `classCount` equally frequent classes, in sorted order. */
export function createSortedLabels(rowCount: number, classCount: number): string[] {
  return Array.from({ length: rowCount }, (_, index) => `class-${Math.floor((index * classCount) / rowCount)}`);
}

/** Changes `errorCount` labels: the last ones, or evenly spaced ones. */
export function corruptLabels(labels: string[], errorCount: number, placement: 'last' | 'spread'): string[] {
  const rate = errorCount / labels.length;
  const isWrong = (index: number): boolean =>
    placement === 'last'
      ? index >= labels.length - errorCount
      : Math.floor((index + 1) * rate + 1e-9) > Math.floor(index * rate + 1e-9);
  return labels.map((label, index) => (isWrong(index) ? 'wrong' : label));
}
