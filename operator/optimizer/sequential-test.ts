// A betting test for a bounded mean (Waudby-Smith and Ramdas, 2024). Under the null hypothesis the e-value is a
// nonnegative supermartingale for any bets that depend only on earlier observations. By Ville's inequality it ever
// reaches 1 / significance with at most that probability, so a caller may stop at any time and for any reason.

const { log1p, max, min, sqrt } = Math;

/** A bet of 1 would end the test at the first observation of 1. */
const MAX_BET = 0.99;
const MIN_BET = 0.05;
/** The weight of `priorMean`, as the number of rare outcomes that the null hypothesis expects. */
const PRIOR_EVENT_COUNT = 8;
/** The weight of the initial variance estimate, in observations. */
const PRIOR_VARIANCE_COUNT = 10;
const BOUND_RESOLUTION = 1000;

export interface TestOptions {
  /** The null hypothesis is that the mean is at least `limit`, in (0, 1). No observation may exceed 1. */
  limit: number;
  significance: number;
  /** Set if the observations are a uniform sample, without replacement, of this many values in [0, 1]. */
  populationSize?: number;
  /** If set, the bets maximize the power at this many observations. Otherwise they minimize the time to reject. */
  plannedCount?: number;
  /** The initial estimate of the mean, as a fraction of `limit`. It affects only the power. Default: 0.5. */
  priorRatio?: number;
}

export interface TestResult {
  /** Whether the observations, or any prefix of them, show that the mean is below `limit`. */
  isRejected: boolean;
  /** The amount by which the logarithm of the e-value must still grow. */
  missingEvidence: number;
}

/** Tests the null hypothesis that the mean of `observations`, in the order of sampling, is at least `limit`. */
export function runSequentialTest(observations: number[], options: TestOptions): TestResult {
  const { limit, significance, populationSize, plannedCount, priorRatio = 0.5 } = options;
  const minVariance = limit * (1 - limit);
  const priorCount = PRIOR_EVENT_COUNT / min(limit, 1 - limit);
  let missingEvidence = -Math.log(significance);
  let total = 0;
  let squaredDeviations = 0;
  for (let count = 0; count < observations.length; count++) {
    const nullMean = populationSize ? (limit * populationSize - total) / (populationSize - count) : limit;
    // The remaining values cannot raise the mean to `limit`, or the observed ones already have.
    if (nullMean > 1) return { isRejected: true, missingEvidence: 0 };
    if (nullMean <= 0) return { isRejected: false, missingEvidence: Infinity };
    if (nullMean < 1) {
      let bet: number;
      if (plannedCount) {
        // Target-recalculating bets (Voráček and Orabona, 2025).
        const variance = (squaredDeviations + PRIOR_VARIANCE_COUNT * minVariance) / (count + PRIOR_VARIANCE_COUNT);
        const remainingVariance = max(1, plannedCount - count) * max(minVariance, variance);
        bet = min(MAX_BET, (1 - nullMean) * sqrt((2 * missingEvidence) / remainingVariance));
      } else {
        // The Kelly bet for values of 0 and 1, at the estimated mean.
        const estimatedMean = (total + priorCount * priorRatio * limit) / (count + priorCount);
        bet = min(MAX_BET, max(MIN_BET, 1 - estimatedMean / nullMean));
      }
      missingEvidence -= log1p((bet * (nullMean - observations[count]!)) / (1 - nullMean));
      if (missingEvidence <= 0) return { isRejected: true, missingEvidence: 0 };
    }
    total += observations[count]!;
    squaredDeviations += (observations[count]! - limit) ** 2;
  }
  return { isRejected: false, missingEvidence };
}

/** The lowest limit that the test rejects, by bisection to 0.001. It exceeds `options.limit` unless that is rejected. */
export function computeUpperBound(observations: number[], options: TestOptions): number {
  const isRejected = (limit: number): boolean => runSequentialTest(observations, { ...options, limit }).isRejected;
  let bound = isRejected(options.limit) ? options.limit : 1;
  let low = bound < 1 ? 0 : Math.floor(options.limit * BOUND_RESOLUTION + 1e-9);
  for (let high = Math.ceil(bound * BOUND_RESOLUTION - 1e-9); high - low > 1;) {
    const middle = (low + high) >> 1;
    if (isRejected(middle / BOUND_RESOLUTION)) bound = (high = middle) / BOUND_RESOLUTION;
    else low = middle;
  }
  return bound;
}

/** The fewest observations of 0 that can reject `limit`, when sampling with replacement. */
export function computeMinObservationCount(limit: number, significance: number): number {
  return Math.ceil(-Math.log(significance) / log1p((MAX_BET * limit) / (1 - limit)));
}

/** The evidence per observation that the best bet gains against `limit`, for values of 0 and 1 with mean `mean`. */
export function computeEvidenceRate(mean: number, limit: number): number {
  if (mean >= limit) return 0;
  return (mean && mean * Math.log(mean / limit)) + (1 - mean) * Math.log((1 - mean) / (1 - limit));
}
