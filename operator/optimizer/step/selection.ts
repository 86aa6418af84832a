// Selects the cheapest plan that passes the sequential test. It reaches Models only through `SelectionOptions`.
import { computeEvidenceRate, computeUpperBound, runSequentialTest, type TestOptions } from '../sequential-test.ts';
import { computeWilsonInterval, mean, sum, Z } from '../statistics.ts';
import { type ClassCounts, type ClassObservation, ClassTally, isBelowMinShare } from './classes.ts';

/** A multiple of every pack size, so that the tested packs are full. A first round cannot open a failure breaker. */
export const ROUND_UNIT = 25;
/** The most that a test may add to the reference's bill. It leaves a margin below 10%, because prices are estimates. */
const MAX_TEST_COST_RATIO = 0.09;
/** A plan that costs more than this fraction of the reference's price is not worth any disagreement. */
export const MAX_PRICE_RATIO = 0.9;
/** The cheapest candidate's part of the significance level. The others share the rest equally. */
const FIRST_WEIGHT = 0.6;
/** The tests of classes use at most this part of the significance level. */
const MAX_CLASS_WEIGHT = 0.2;
/** The most disagreement that is tolerated in the rows that a candidate was not trained on. */
const MAX_LIMIT = 0.5;

/** One sampled row under a candidate and under the reference. Prices and costs are per row. */
export interface Comparison {
  agrees: boolean;
  classes: ClassObservation[];
  /** Set if the row failed under the candidate. */
  failureReason?: string;
  /** What the row costs under the candidate. */
  price: number;
  /** What comparing the row added to the bill of the reference. */
  testCost: number;
}

export interface Candidate {
  name: string;
  /** It must not depend on the rows that `compareRows` reads, because it assigns the significance level. */
  estimatedPrice: number;
  /** How many consecutive rows of the sample share a request. Default: 1. */
  rowsPerRequest?: number;
  /** Compares the rows of a uniform sample from index `start` to before `end`. */
  compareRows(start: number, end: number): Promise<Comparison[]>;
  /** Set if it needs training before its test. Training must not depend on the sample. */
  train?(): Promise<TrainedCandidate>;
}

/** Its `compareRows` reads the sample without the training rows. */
export interface TrainedCandidate extends Pick<Candidate, 'estimatedPrice' | 'compareRows'> {
  /** What training added to the bill of the reference. */
  cost: number;
  sampleSize: number;
  excludedRowCount: number;
}

export interface SelectionOptions {
  minAgreement: number;
  confidence: number;
  /** The number of rows from which the sample is drawn, without replacement. */
  populationSize: number;
  /** How many of those a candidate was trained on. They keep their reference output, and are not in its sample. */
  excludedRowCount?: number;
  sampleSize: number;
  /** The number of requests that the reference would send for the whole table. */
  requestCount: number;
  /** See `ClassTally.isCleared`. */
  classCount: number;
  getReferencePrice(): number;
}

export interface CandidateResult {
  name: string;
  outcome: 'Passed' | 'BelowTarget' | 'LostClass' | 'Inconclusive' | 'NoSaving' | 'NotTested';
  price: number;
  rowCount: number;
  testCost: number;
  agreement?: number;
  bound?: number;
  /** For a packed plan, the bound with one observation per pack. Unlike `bound`, it holds if whole packs fail. */
  packBound?: number;
  classes: ClassCounts[];
  lostClass?: ClassCounts;
  /** The most frequent one. */
  failure?: { reason: string; count: number };
}

const roundDown = (rowCount: number): number => Math.floor(rowCount / ROUND_UNIT) * ROUND_UNIT;

/** One candidate's test. */
class CandidateTest {
  readonly #candidate: Candidate;
  readonly #options: SelectionOptions;
  readonly #test: TestOptions;
  readonly #classTest: { significance: number; populationSize: number };
  readonly #earlierCost: number;
  /** The share of the population that can disagree. */
  readonly #testedShare: number;
  readonly #comparisons: Comparison[] = [];
  readonly #losses: number[] = [];
  readonly #tally = new ClassTally();

  constructor(candidate: Candidate, weight: number, earlierCost: number, options: SelectionOptions) {
    const { minAgreement, confidence, excludedRowCount = 0 } = (this.#options = options);
    const populationSize = options.populationSize - excludedRowCount;
    this.#testedShare = excludedRowCount ? populationSize / options.populationSize : 1;
    const limit = Math.min(MAX_LIMIT, (1 - minAgreement) / this.#testedShare);
    this.#candidate = candidate;
    this.#earlierCost = earlierCost;
    this.#test = { limit, significance: weight * (1 - confidence), populationSize };
    this.#classTest = { significance: Math.min(weight, MAX_CLASS_WEIGHT) * (1 - confidence), populationSize };
  }

  #getMean(field: 'price' | 'testCost'): number {
    const values = this.#comparisons.map((comparison) => comparison[field]);
    return values.length ? mean(values) : this.#candidate.estimatedPrice;
  }

  /** The most rows that the sample has, that the cost limit covers, and that a pass would clearly repay. */
  #getMaxRowCount(): number {
    const { sampleSize, requestCount } = this.#options;
    const referencePrice = this.#options.getReferencePrice();
    const remainingBudget = MAX_TEST_COST_RATIO * requestCount * referencePrice - this.#earlierCost;
    const affordableCount = remainingBudget / Math.max(this.#getMean('testCost'), Number.MIN_VALUE);
    const repaidCount = (requestCount * (1 - this.#getMean('price') / referencePrice)) / 2;
    return roundDown(Math.max(0, Math.min(sampleSize, affordableCount, repaidCount)));
  }

  /** Whether the candidate would pass if it agreed on all of `rowCount` rows. */
  #canPassWithin(rowCount: number): boolean {
    if (!runSequentialTest(Array<number>(rowCount).fill(0), this.#test).isRejected) return false;
    return this.#options.classCount < Infinity || isBelowMinShare([], rowCount, this.#classTest);
  }

  /** Returns the outcome, or the size of the next round. */
  #decide(): CandidateResult['outcome'] | number {
    const losses = this.#losses;
    const { limit } = this.#test;
    const remainingCount = this.#getMaxRowCount() - losses.length;
    if (!losses.length) return this.#canPassWithin(remainingCount) ? ROUND_UNIT : 'NotTested';
    const { isRejected, missingEvidence } = runSequentialTest(losses, this.#test);
    // Stopping for futility cannot cause a false pass, so this estimate need not be valid at every round.
    const [optimisticLoss] = computeWilsonInterval(losses, Z[0.005]);
    if (optimisticLoss >= limit) return 'BelowTarget';
    if (this.#tally.findLostClass()) return 'LostClass';
    if (this.#getMean('price') > MAX_PRICE_RATIO * this.#options.getReferencePrice()) return 'NoSaving';
    if (isRejected && this.#tally.isCleared(this.#options.classCount, this.#classTest)) return 'Passed';
    if (remainingCount <= 0 || missingEvidence > remainingCount * computeEvidenceRate(optimisticLoss, limit))
      return mean(losses) > limit ? 'BelowTarget' : 'Inconclusive';
    // Half of the expected need, so that few reference requests are sent after the point at which it passes.
    const expectedCount = missingEvidence && missingEvidence / computeEvidenceRate(mean(losses), limit);
    const roundSize = Math.max(2 * ROUND_UNIT, losses.length / 8, Math.min(expectedCount / 2, losses.length));
    return Math.min(remainingCount, roundDown(roundSize));
  }

  #findMostFrequentFailure(): CandidateResult['failure'] {
    const reasons = this.#comparisons.flatMap(({ failureReason }) => failureReason ?? []);
    const failures = [...Map.groupBy(reasons, String)].map(([reason, { length }]) => ({ reason, count: length }));
    return failures.sort((a, b) => b.count - a.count)[0];
  }

  #computePackBound(): number | undefined {
    const { rowsPerRequest = 1 } = this.#candidate;
    if (rowsPerRequest === 1) return undefined;
    const packLosses = Array.from({ length: Math.floor(this.#losses.length / rowsPerRequest) }, (_, index) =>
      mean(this.#losses.slice(index * rowsPerRequest, (index + 1) * rowsPerRequest)),
    );
    // The run forms other packs, so these are not drawn from a finite population.
    return 1 - computeUpperBound(packLosses, { ...this.#test, populationSize: undefined, priorRatio: 0.1 });
  }

  get canStart(): boolean {
    return typeof this.#decide() === 'number';
  }

  async run(): Promise<CandidateResult> {
    let next;
    while (typeof (next = this.#decide()) === 'number') {
      for (const comparison of await this.#candidate.compareRows(this.#losses.length, this.#losses.length + next)) {
        this.#comparisons.push(comparison);
        this.#losses.push(comparison.agrees ? 0 : 1);
        this.#tally.addRow(comparison.classes);
      }
    }
    const losses = this.#losses;
    return {
      name: this.#candidate.name,
      outcome: next,
      price: this.#getMean('price'),
      rowCount: losses.length,
      testCost: sum(this.#comparisons.map(({ testCost }) => testCost)),
      classes: this.#tally.listDeclaredClasses(),
      lostClass: this.#tally.findLostClass(),
      failure: this.#findMostFrequentFailure(),
      ...(losses.length && {
        agreement: 1 - mean(losses),
        bound: 1 - this.#testedShare * computeUpperBound(losses, this.#test),
        packBound: this.#computePackBound(),
      }),
    };
  }
}

/**
 * Tests the candidates on one sample, cheapest first, until one passes. Their parts of the significance level are fixed
 * beforehand and sum to it, so the probability that any plan below `minAgreement` passes is at most 1 - `confidence`.
 */
export async function selectCandidate(candidates: Candidate[], options: SelectionOptions): Promise<CandidateResult[]> {
  const results: CandidateResult[] = [];
  const firstWeight = candidates.length > 1 ? FIRST_WEIGHT : 1;
  const queue = candidates
    .toSorted((a, b) => a.estimatedPrice - b.estimatedPrice)
    .map((candidate, index) => {
      const weight = index ? (1 - firstWeight) / (candidates.length - 1) : firstWeight;
      return { candidate, index, weight, sampleSize: options.sampleSize, excludedRowCount: 0 };
    });
  let trainingCost = 0;
  for (let entry; (entry = queue.shift());) {
    const { candidate, weight, excludedRowCount } = entry;
    const earlierCost = trainingCost + sum(results.map(({ testCost }) => testCost));
    const sampleSize = results.some(({ outcome }) => outcome === 'Passed') ? 0 : entry.sampleSize;
    const test = new CandidateTest(candidate, weight, earlierCost, { ...options, sampleSize, excludedRowCount });
    if (!candidate.train || !test.canStart) {
      results.push(await test.run());
      continue;
    }
    // Training can show that another candidate is cheaper. That changes the order, but no weight.
    const trained = await candidate.train();
    trainingCost += trained.cost;
    queue.push({
      ...entry,
      candidate: { name: candidate.name, ...trained },
      sampleSize: trained.sampleSize,
      excludedRowCount: trained.excludedRowCount,
    });
    queue.sort((a, b) => a.candidate.estimatedPrice - b.candidate.estimatedPrice || a.index - b.index);
  }
  return results;
}
