import type { GraphMeasurement, Optimization } from '../../api/v1alpha1/graph.ts';
import { computeUpperBound } from '../sequential-test.ts';
import {
  computeMinQuestionCount,
  computeQuantile,
  computeSampleSize,
  computeStandardError,
  computeWilsonInterval,
  countPairedOutcomes,
  isSignificantlyWorse,
  mean,
  type PairedOutcomes,
  sum,
  Z,
} from '../statistics.ts';
import { type GraphExecutor, range, type Trial } from './graph-executor.ts';
import { computeMakespan, type Graph } from './graph.ts';
import { computeTableSize, getQuestionLimits, type SearchPlan } from './plan.ts';

/**
 * Questions per batch. Batches are small for the first `BATCH_SIZE.large` questions, while the cost per request is
 * uncertain.
 */
const BATCH_SIZE = { small: 25, large: 200 };
// With fewer questions, splitting the 5% significance level loses more power than a second finalist adds.
const MIN_QUESTIONS_FOR_TWO_FINALISTS = 100;
const SIGNIFICANCE = 0.05;
const SPLIT_SIGNIFICANCE = [0.045, 0.005];
const MIN_TIMED = 5;
const MIN_SPEEDUP = 1.02;
/** The one-sided 95% quantile of Student's t for `MIN_TIMED` pairs. It is conservative for more pairs. */
const T_QUANTILE = 2.14;
const PIN_ADVICE = 'Keep the original, or set pinned: true on the nodes that the answer depends on to search again.';

export type VerificationResult = Pick<
  Optimization,
  'outcome' | 'message' | 'questions' | 'lossBound' | 'before' | 'after'
> & {
  graph?: Graph;
};

const roundScore = (value: number): number => Number(value.toFixed(3));
const getScores = (trials: Trial[]): number[] => trials.map(({ score }) => score);

/** Returns the query's makespan from its nodes' latencies, which excludes time spent waiting for the run's limiters. */
function computeQueryLatencyMs(graph: Graph, nodeLatenciesMs: number[], executors: number | undefined): number {
  const nodesByIndex = graph.map((node, i) => ({ ...node, agent: String(i) }));
  return Math.max(1, computeMakespan(nodesByIndex, Object.fromEntries(nodeLatenciesMs.entries()), executors));
}

function summarizeTrials(trials: Trial[], times: (number | undefined)[]): GraphMeasurement {
  const [low, high] = computeWilsonInterval(getScores(trials));
  const latenciesMs = times.filter((ms) => ms !== undefined);
  return {
    score: roundScore(mean(getScores(trials))),
    scoreLow: roundScore(low),
    scoreHigh: roundScore(high),
    p50Ms: Math.round(computeQuantile(latenciesMs, 0.5)),
    p95Ms: Math.round(computeQuantile(latenciesMs, 0.95)),
    tokens: Math.round(mean(trials.map(({ tokens }) => tokens))),
  };
}

/** Returns the geometric mean speedup, if it is significantly above `MIN_SPEEDUP`. */
function computeSpeedup(before: (number | undefined)[], after: (number | undefined)[]): number | undefined {
  const logRatios = before.flatMap((ms, i) => (ms && after[i] ? [Math.log(ms / after[i])] : []));
  const isSignificant =
    logRatios.length >= MIN_TIMED &&
    mean(logRatios) - T_QUANTILE * computeStandardError(logRatios) > Math.log(MIN_SPEEDUP);
  return isSignificant ? Math.exp(mean(logRatios)) : undefined;
}

/** What to change after a test that neither ruled out a loss of `margin` nor showed a significant one. */
function formatInconclusiveAdvice({ wins, losses, n }: PairedOutcomes, { margin, questions }: SearchPlan): string {
  const requiredCount = computeSampleSize((wins + losses) / n, margin);
  const alternative = 'To accept a larger loss, raise optimize.maxQualityDrop.';
  if (requiredCount <= n) return `An equally good graph usually passes on this many. ${PIN_ADVICE} ${alternative}`;
  const requirement = `An equally good graph needs about ${requiredCount} held-out questions`;
  const limit = getQuestionLimits(margin).heldOut;
  if (n >= limit)
    return `${requirement}, and the limit is ${limit}. Lower the Model's temperature, so that scores vary less, and change optimize.runId. ${alternative}`;
  const remedies = [
    ...(questions.heldOut < Math.min(requiredCount, limit)
      ? [`extend optimize.table to ${computeTableSize(requiredCount, margin)} different questions`]
      : []),
    ...(n < questions.heldOut ? ['raise optimize.budget'] : []),
  ];
  return `${requirement}: ${remedies.join(' and ')}, then change optimize.runId. Cached responses are reused. ${alternative}`;
}

/**
 * The final test. The finalists and their parts of the 5% significance level are fixed before the first held-out
 * question, and the stopping rule does not read scores. A request that two graphs share is an unbiased sample for each,
 * and questions share no requests, so the pairs are independent.
 */
export async function verifyCandidates(
  original: Graph,
  candidates: Graph[],
  plan: SearchPlan,
  executor: GraphExecutor,
): Promise<VerificationResult> {
  const { search, heldOut, minHeldOut, timed } = plan.questions;
  const countRequestsPerQuestion = (graphs: Graph[]): number =>
    sum(graphs.map(({ length }) => length + executor.scoringRequestCount));
  const canTestTwo =
    heldOut >= Math.max(MIN_QUESTIONS_FOR_TWO_FINALISTS, computeMinQuestionCount(plan.margin, SPLIT_SIGNIFICANCE[1])) &&
    executor.getRequestCounts().left >=
      (heldOut + timed) * countRequestsPerQuestion([original, ...candidates.slice(0, 2)]);
  const finalists = candidates.slice(0, canTestTwo ? 2 : 1);
  const graphs = [original, ...finalists];
  const countAffordableQuestions = (): number =>
    Math.floor(executor.getRequestCounts().left / countRequestsPerQuestion(graphs));
  const budgetExhaustedResult: VerificationResult = {
    outcome: 'Inconclusive',
    message:
      'The budget ran out before the final test could rule out any loss. Raise optimize.budget and change optimize.runId.',
    questions: 0,
  };
  if (countAffordableQuestions() < minHeldOut + MIN_TIMED) return budgetExhaustedResult;

  const timings = await executor.timeGraphs(
    graphs,
    range(search, search + Math.min(timed, countAffordableQuestions() - minHeldOut)),
  );
  const times = graphs.map((graph, g) =>
    timings[g]!.map((ms) => (ms ? computeQueryLatencyMs(graph, ms, plan.executors) : undefined)),
  );
  const trials = graphs.map((): Trial[] => []);
  let questions = 0;
  const getBatchSize = (): number => (questions < BATCH_SIZE.large ? BATCH_SIZE.small : BATCH_SIZE.large);
  for (
    let batchSize;
    (batchSize = Math.min(getBatchSize(), heldOut - questions, Math.ceil(countAffordableQuestions() / 2))) > 0;
    questions += batchSize
  ) {
    const batch = await executor.scoreGraphs(graphs, range(search + questions, search + questions + batchSize));
    for (const [g, graphTrials] of batch.entries()) trials[g]!.push(...graphTrials);
  }
  if (!questions) return budgetExhaustedResult;

  const before = summarizeTrials(trials[0]!, times[0]!);
  const results = finalists.map((graph, f): VerificationResult => {
    const significance = finalists.length === 1 ? SIGNIFICANCE : SPLIT_SIGNIFICANCE[f]!;
    const [candidateScores, originalScores] = [getScores(trials[f + 1]!), getScores(trials[0]!)];
    const paired = countPairedOutcomes(candidateScores, originalScores);
    const losses = originalScores.map((score, i) => score - candidateScores[i]!);
    const bound = computeUpperBound(losses, { limit: plan.margin, significance, plannedCount: questions });
    const roundedBound = Math.ceil(bound * 1000 - 1e-3) / 1000 || 0;
    const measurements = {
      graph,
      questions,
      lossBound: roundedBound,
      before,
      after: summarizeTrials(trials[f + 1]!, times[f + 1]!),
    };
    const speedup = computeSpeedup(times[0]!, times[f + 1]!)?.toFixed(2);
    const testText = `The test on ${questions} held-out questions rules out a loss of more than ${roundedBound} at 95%`;
    if (!speedup)
      return { ...measurements, outcome: 'NoGain', message: `The candidate is not measurably faster. ${testText}.` };
    const speedupText = `The candidate is ${speedup} times as fast.`;
    if (before.score <= plan.margin)
      return { ...measurements, outcome: 'Inconclusive', message: formatLowBaselineMessage(before.score, plan.margin) };
    if (isSignificantlyWorse(candidateScores, originalScores, Z[0.05])) {
      const loss = `It scores significantly worse than the original: ${measurements.after.score} against ${before.score}.`;
      return { ...measurements, outcome: 'Inconclusive', message: `${speedupText} ${loss} ${testText}. ${PIN_ADVICE}` };
    }
    if (bound <= plan.margin) return { ...measurements, outcome: 'Passed', message: `${speedupText} ${testText}.` };
    const message = `${speedupText} ${testText}, but not one of ${plan.margin}. ${formatInconclusiveAdvice(paired, plan)}`;
    return { ...measurements, outcome: 'Inconclusive', message };
  });
  return results.find(({ outcome }) => outcome === 'Passed') ?? results[0]!;
}

export function formatLowBaselineMessage(score: number, margin: number): string {
  return `The original scores only ${roundScore(score)}, so even a graph that is always wrong would lose no more than ${margin}. Check optimize.score, or use questions that the graph can answer.`;
}
