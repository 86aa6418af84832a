import { computeMinObservationCount } from './sequential-test.ts';

/** One-sided normal quantiles, by significance level. */
export const Z = { 0.05: 1.6449, 0.025: 1.96, 0.005: 2.5759 } as const;

/** The normal quantile for a power of 80%. */
const Z_POWER = 0.8416;

export const sum = (values: number[]): number => values.reduce((total, value) => total + value, 0);
export const mean = (values: number[]): number => sum(values) / (values.length || 1);

export function computeQuantile(values: number[], fraction: number): number {
  return values.toSorted((a, b) => a - b)[Math.ceil(fraction * values.length) - 1] ?? 0;
}

export function computeStandardError(values: number[]): number {
  const meanValue = mean(values);
  return Math.sqrt(sum(values.map((value) => (value - meanValue) ** 2)) / (values.length - 1) / values.length);
}

/** Wilson's interval, by default at 95%. It is conservative for fractional scores. */
export function computeWilsonInterval(scores: number[], z: number = Z[0.025]): [number, number] {
  const [n, p] = [scores.length, mean(scores)];
  const halfWidth = z * Math.sqrt((p * (1 - p)) / n + (z / (2 * n)) ** 2);
  const computeBound = (sign: number): number => (p + z ** 2 / (2 * n) + sign * halfWidth) / (1 + z ** 2 / n);
  return [Math.max(0, computeBound(-1)), Math.min(1, computeBound(1))];
}

export interface PairedOutcomes {
  wins: number;
  losses: number;
  n: number;
}

/** A fractional score counts as a fractional win or loss. That overstates the variance. */
export function countPairedOutcomes(candidate: number[], original: number[]): PairedOutcomes {
  const differences = candidate.map((score, i) => score - original[i]!);
  const sumWithSign = (sign: number): number => sum(differences.map((difference) => Math.max(0, sign * difference)));
  return { wins: sumWithSign(1), losses: sumWithSign(-1), n: differences.length };
}

/** The minimum question count. With fewer, even a candidate with identical scores cannot pass. */
export function computeMinQuestionCount(margin: number, significance: number = 0.05): number {
  return Math.max(10, computeMinObservationCount(margin, significance));
}

/**
 * The question count at which an equally good candidate passes with about 80% power, if its score differs from the
 * original's on the fraction `discordance` of them. It adds the normal approximation to the minimum.
 */
export function computeSampleSize(discordance: number, margin: number): number {
  return computeMinQuestionCount(margin) + Math.ceil(discordance * ((Z[0.05] + Z_POWER) / margin) ** 2);
}

/**
 * The one-sided paired score test against "no difference", which is McNemar's test for scores of 0 and 1. It does not
 * use `countPairedOutcomes`, whose overstated variance would hide a small, consistent loss in partial scores.
 */
export function isSignificantlyWorse(candidate: number[], original: number[], z: number): boolean {
  const differences = candidate.map((score, i) => score - original[i]!);
  return sum(differences) < -z * Math.hypot(...differences);
}
