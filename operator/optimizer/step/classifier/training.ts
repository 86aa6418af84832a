// Active learning: each round labels the rows on which the classifier is least confident, and trains it again.
import { Random } from '../../../common/random.ts';
import { type ClassifierHead, LinearClassifier } from '../../../engine/plans/classifier-model.ts';
import { sum } from '../../statistics.ts';
import {
  type CalibrationPoint,
  fitErrorModel,
  type ScoredRow,
  selectThreshold,
  type Threshold,
} from './calibration.ts';
import { fitClassifier, type LabeledRow, visitInSlices } from './regression.ts';

const MIN_ROUND_SIZE = 100;
const INITIAL_LABELS_PER_CLASS = 5;
/** A round adds this fraction of the labels so far. */
const ROUND_GROWTH = 0.25;
const MAX_LABEL_COUNT = 8000;
/** The share of the pool that is never trained on, and so represents the rows outside the pool. */
const HOLDOUT_SHARE = 0.1;
/** The share of a round that is drawn at every confidence, so that the calibration covers the confident rows too. */
const EXPLORATION_SHARE = 0.12;
/** The weight of a round's calibration points against the next round's, whose classifier is closer to the final one. */
const CALIBRATION_DECAY = 0.7;
/** The share of the holdout that is labeled to calibrate the final classifier, and the weight of the rounds' points there. */
const CALIBRATION_SHARE = 0.1;
const POOL_CALIBRATION_WEIGHT = 0.05;
/** The thresholds aim at these fractions of the tolerated disagreement. A smaller margin needs a much longer test. */
const TARGET_RATIOS = { standard: 0.4, strict: 0.3 };

export interface TrainingOptions {
  heads: ClassifierHead[];
  /** The normalized embeddings of a uniform sample, in random order. Training consumes the array. */
  embeddings: Float32Array[];
  /** The number of rows that the sample stands for. */
  rowCount: number;
  minAgreement: number;
  seed: number;
  /** The reference's classes for these indexes of `embeddings`. An element is undefined if the reference failed. */
  labelRows(indexes: number[]): Promise<(number[] | undefined)[]>;
  canAffordRound(): boolean;
}

export interface TrainingResult {
  classifier: LinearClassifier;
  /** For the unlabeled rows of this table, from which labeling has removed the hardest. */
  standard: Threshold;
  /** For rows that were not available for labeling. */
  strict: Threshold;
}

interface PoolRow extends ScoredRow {
  index: number;
  features: Float32Array;
  classes: number[];
}

/** The size of the first round, which is a uniform sample. */
export function countInitialLabels(heads: ClassifierHead[]): number {
  return Math.max(MIN_ROUND_SIZE, INITIAL_LABELS_PER_CLASS * sum(heads.map(({ classCount }) => classCount)));
}

async function computeCenter(embeddings: Float32Array[]): Promise<Float32Array> {
  const center = new Float32Array(embeddings[0]!.length);
  await visitInSlices(embeddings, center.length, (embedding) => {
    for (let index = 0; index < center.length; index++) center[index]! += embedding[index]! / embeddings.length;
  });
  return center;
}

/** A weighted sample without replacement (Efraimidis and Spirakis). It favors rows that can be wrong, and excludes none. */
function sampleByUncertainty(rows: PoolRow[], size: number, random: Random): PoolRow[] {
  return rows
    .map((row) => ({ row, priority: -Math.log(1 - random.next()) * Math.exp(row.confidence / 2) }))
    .sort((a, b) => a.priority - b.priority)
    .slice(0, size)
    .map(({ row }) => row);
}

function selectRound(rows: PoolRow[], size: number, random: Random): PoolRow[] {
  const sortedRows = rows.filter(({ isHoldout }) => !isHoldout).sort((a, b) => a.confidence - b.confidence);
  const uncertainRows = sortedRows.splice(0, Math.ceil(size * (1 - EXPLORATION_SHARE)));
  return [...uncertainRows, ...sampleByUncertainty(sortedRows, size - uncertainRows.length, random)];
}

/** A row on which the reference failed counts as an error. */
function toCalibrationPoint(heads: ClassifierHead[], row: PoolRow, label: number[] | undefined): CalibrationPoint {
  const isWrong = heads.some(({ isCompared }, index) => isCompared && row.classes[index] !== label?.[index]);
  return { confidence: row.confidence, isWrong, weight: 1 };
}

/**
 * A row that no round selected was never uncertain, so it is right more often than a new row of the same confidence. New
 * rows therefore get their own calibration, from holdout rows that are labeled but not trained on.
 */
async function selectFinalThresholds(
  options: TrainingOptions,
  rows: PoolRow[],
  points: CalibrationPoint[],
  random: Random,
): Promise<Omit<TrainingResult, 'classifier'>> {
  const { heads, rowCount, minAgreement } = options;
  const holdoutRows = rows.filter(({ isHoldout }) => isHoldout);
  const calibrationRows = sampleByUncertainty(holdoutRows, Math.ceil(CALIBRATION_SHARE * holdoutRows.length), random);
  const labels = await options.labelRows(calibrationRows.map(({ index }) => index));
  const poolModel = fitErrorModel(points);
  const holdoutModel = fitErrorModel([
    ...points.map((point) => ({ ...point, weight: point.weight * POOL_CALIBRATION_WEIGHT })),
    ...calibrationRows.map((row, index) => toCalibrationPoint(heads, row, labels[index])),
  ]);
  // Each still stands for the rows outside the pool, but keeps its own reference output.
  for (const row of calibrationRows) row.weight -= 1;
  const getErrorRate = (row: ScoredRow): number => (row.isHoldout ? holdoutModel : poolModel)(row);
  const standard = selectThreshold(rows, getErrorRate, TARGET_RATIOS.standard * (1 - minAgreement) * rowCount);
  const newRows = holdoutRows.map((row) => ({ ...row, weight: 1 }));
  const strict = selectThreshold(newRows, holdoutModel, TARGET_RATIOS.strict * (1 - minAgreement) * newRows.length);
  return { standard, strict: strict.confidence > standard.confidence ? strict : standard };
}

/** `savedCount` is the number of rows that the last round, of `roundSize` labels, kept from being passed on. */
function isRoundRepaid({ passedOnCount, passedOnShare }: Threshold, savedCount: number, roundSize: number): boolean {
  if (passedOnCount < MIN_ROUND_SIZE) return false;
  // Labeling a row that would be passed on always saves that row, so a weak classifier must show more than that.
  return savedCount >= roundSize * (passedOnShare > 0.5 ? 1.5 : 0.75);
}

/** The same options and labels give the same result, so a restart finds every label in the cache. */
export async function trainClassifier(options: TrainingOptions): Promise<TrainingResult> {
  const { heads, embeddings, rowCount, minAgreement } = options;
  const random = new Random(options.seed);
  const classifier = new LinearClassifier(heads, await computeCenter(embeddings));
  const poolSize = embeddings.length;
  const holdoutCount = Math.ceil(HOLDOUT_SHARE * poolSize);
  const holdoutWeight = 1 + Math.max(0, rowCount - poolSize) / holdoutCount;
  let rows: PoolRow[] = [];
  await visitInSlices([...embeddings.keys()].reverse(), 10 * classifier.center.length, (index) => {
    const isHoldout = index < holdoutCount;
    const features = classifier.computeFeatures(embeddings.pop()!);
    rows.push({ index, features, weight: isHoldout ? holdoutWeight : 1, isHoldout, classes: [], confidence: 0 });
  });

  const maxLabelCount = Math.min(MAX_LABEL_COUNT, poolSize / 2);
  const labeledRows: LabeledRow[] = [];
  const points: CalibrationPoint[] = [];
  let round = rows.slice(0, Math.min(maxLabelCount, countInitialLabels(heads)));
  for (let roundIndex = 0; ; roundIndex++) {
    const labels = await options.labelRows(round.map(({ index }) => index));
    for (const point of points) point.weight *= CALIBRATION_DECAY;
    for (const [index, row] of round.entries()) {
      const classes = labels[index];
      if (classes) labeledRows.push({ features: row.features, classes });
      if (roundIndex) points.push(toCalibrationPoint(heads, row, classes));
    }
    const earlierScores = rows.map(({ confidence, weight, isHoldout }) => ({ confidence, weight, isHoldout }));
    const roundRows = new Set(round);
    rows = rows.filter((row) => !roundRows.has(row));
    await fitClassifier(classifier, labeledRows, random);
    await visitInSlices(rows, classifier.weights.length, (row) => Object.assign(row, classifier.predict(row.features)));

    const errorModel = fitErrorModel(points);
    const maxErrorCount = TARGET_RATIOS.standard * (1 - minAgreement) * rowCount;
    const standard = selectThreshold(rows, errorModel, maxErrorCount);
    const savedCount = selectThreshold(earlierScores, errorModel, maxErrorCount).passedOnCount - standard.passedOnCount;
    const labelCount = poolSize - rows.length;
    const size = Math.floor(Math.max(MIN_ROUND_SIZE, Math.min(ROUND_GROWTH * labelCount, standard.passedOnCount / 2)));
    // The first two rounds give too few calibration points to judge a round.
    const isRepaid = roundIndex < 2 || isRoundRepaid(standard, savedCount, round.length);
    if (!isRepaid || labelCount + size > maxLabelCount || !options.canAffordRound())
      return { classifier, ...(await selectFinalThresholds(options, rows, points, random)) };
    round = selectRound(rows, size, random);
  }
}
