// Estimates a classifier's error rate from its confidence. It only selects thresholds: the test gives the guarantee.

/** A prediction that was made before the classifier was trained on the row. */
export interface CalibrationPoint {
  confidence: number;
  isWrong: boolean;
  weight: number;
}

/** An unlabeled row, which stands for `weight` rows of the table. */
export interface ScoredRow {
  confidence: number;
  weight: number;
  isHoldout: boolean;
}

export type ErrorModel = (row: Pick<ScoredRow, 'confidence'>) => number;

const NEWTON_ITERATIONS = 30;
const MAX_STEP = 0.5;
/** The precision of a Gaussian prior that the classifier is already calibrated. */
const PRIOR_PRECISION = 1;
const MIN_SLOPE = 0.01;

/** Platt scaling: a logistic regression of errors on the confidence, by damped Newton steps. */
export function fitErrorModel(points: CalibrationPoint[]): ErrorModel {
  let [intercept, slope] = [0, 1];
  const getErrorRate: ErrorModel = ({ confidence }) => 1 / (1 + Math.exp(intercept + slope * confidence));
  for (let iteration = 0; iteration < NEWTON_ITERATIONS; iteration++) {
    let [interceptGradient, slopeGradient] = [PRIOR_PRECISION * intercept, PRIOR_PRECISION * (slope - 1)];
    let [interceptCurvature, mixedCurvature, slopeCurvature] = [PRIOR_PRECISION, 0, PRIOR_PRECISION];
    for (const { confidence, isWrong, weight } of points) {
      const errorRate = getErrorRate({ confidence });
      const residual = weight * (Number(isWrong) - errorRate);
      const variance = weight * errorRate * (1 - errorRate);
      interceptGradient += residual;
      slopeGradient += residual * confidence;
      interceptCurvature += variance;
      mixedCurvature += variance * confidence;
      slopeCurvature += variance * confidence ** 2;
    }
    const determinant = interceptCurvature * slopeCurvature - mixedCurvature ** 2;
    const interceptStep = (slopeCurvature * interceptGradient - mixedCurvature * slopeGradient) / determinant;
    const slopeStep = (interceptCurvature * slopeGradient - mixedCurvature * interceptGradient) / determinant;
    const damping = Math.min(1, MAX_STEP / Math.hypot(interceptStep, slopeStep));
    intercept -= damping * interceptStep;
    slope = Math.max(MIN_SLOPE, slope - damping * slopeStep);
  }
  return getErrorRate;
}

export interface Threshold {
  /** The classifier passes on every row at or below this confidence. */
  confidence: number;
  /** The expected number of rows that it passes on. */
  passedOnCount: number;
  passedOnShare: number;
}

/** The lowest threshold at which the expected errors are at most `maxErrorCount`. */
export function selectThreshold(
  rows: ScoredRow[],
  getErrorRate: (row: ScoredRow) => number,
  maxErrorCount: number,
): Threshold {
  const totalCount = rows.reduce((total, { weight }) => total + weight, 0);
  let passedOnCount = totalCount;
  let errorCount = 0;
  for (const row of rows.toSorted((a, b) => b.confidence - a.confidence)) {
    const { confidence, weight } = row;
    errorCount += weight * getErrorRate(row);
    if (errorCount > maxErrorCount) return { confidence, passedOnCount, passedOnShare: passedOnCount / totalCount };
    passedOnCount -= weight;
  }
  return { confidence: -Number.MAX_VALUE, passedOnCount: 0, passedOnShare: 0 };
}
