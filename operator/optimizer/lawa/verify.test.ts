import { expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import { workflowGraphSpec } from '../../api/v1alpha1/graph.ts';
import { Random } from '../../common/random.ts';
import { createSlowChain } from '../../testing/slow-chain.ts';
import { computeUpperBound } from '../sequential-test.ts';
import {
  computeMinQuestionCount,
  computeSampleSize,
  computeWilsonInterval,
  isSignificantlyWorse,
  Z,
} from '../statistics.ts';
import { type GraphExecutor, range } from './graph-executor.ts';
import { buildChain } from './graph.ts';
import { buildSearchPlan, computeTableSize, getQuestionLimits } from './plan.ts';
import { verifyCandidates } from './verify.ts';

test('the minimum question count is the smallest that can pass', () => {
  const getBound = (n) => computeUpperBound(Array(n).fill(0), { limit: 0.1, significance: 0.05, plannedCount: n });
  expect(getBound(computeMinQuestionCount(0.1))).toBeLessThanOrEqual(0.1);
  expect(getBound(computeMinQuestionCount(0.1) - 1)).toBeGreaterThan(0.1);
});

test("Wilson's interval", () => {
  const [low, high] = computeWilsonInterval([...Array(8).fill(1), 0, 0]);
  expect([low.toFixed(3), high.toFixed(3)]).toEqual(['0.490', '0.943']);
});

const PLAN = { margin: 0.1, questions: { search: 50, heldOut: 200, minHeldOut: 29, timed: 24 } };
const [SLOW, FAST, OTHER] = [['a', 'b'], ['a'], ['b']].map((agents) => buildChain(agents, 'e'));

function runFinalTest({
  seed = 1,
  scores,
  getLatencyMs = () => 100,
  budget = Infinity,
  candidates = [FAST, OTHER],
  plan = PLAN,
  getScore,
}) {
  const random = new Random(seed);
  const usedQuestions = [];
  let made = 0;
  const mapTrials = (graphs, questions, run) =>
    graphs.map((graph) =>
      questions.map((question) => {
        made += graph.length;
        usedQuestions.push(question);
        return run(graph, question);
      }),
    );
  const executor: Partial<GraphExecutor> = {
    scoringRequestCount: 0,
    getRequestCounts: () => ({ made, left: budget - made }),
    timeGraphs: async (graphs, questions) =>
      mapTrials(graphs, questions, (graph) => graph.map(() => getLatencyMs(graph, random))),
    scoreGraphs: async (graphs, questions) =>
      mapTrials(graphs, questions, (graph, q) => {
        if (getScore) return { score: getScore(graph === SLOW, q - plan.questions.search), tokens: 1 };
        const draw = random.next() < 0.3 ? random.next() : new Random(seed * 10_000 + q).next();
        return { score: Number(draw < scores[graph === SLOW ? 0 : 1]), tokens: 1 };
      }),
  };
  return verifyCandidates(SLOW, candidates, plan, executor).then((result) => ({ ...result, made, usedQuestions }));
}

test('finalists that lose the whole margin pass at a rate of about 5%, and equal ones at over 85%', async () => {
  const getPassRate = async (scores, runs) => {
    const results = await Promise.all(range(0, runs).map((seed) => runFinalTest({ seed, scores })));
    return results.filter(({ outcome }) => outcome === 'Passed').length / runs;
  };
  expect(await getPassRate([0.8, 0.7], 400)).toBeLessThan(0.075);
  expect(await getPassRate([0.8, 0.8], 50)).toBeGreaterThan(0.85);
});

test('a worse graph is Inconclusive, with the bound, on held-out questions only', async () => {
  const { outcome, lossBound, message, usedQuestions } = await runFinalTest({ scores: [0.9, 0.6] });
  expect(outcome).toBe('Inconclusive');
  expect(lossBound).toBeGreaterThan(0.25);
  expect(message).toContain(`rules out a loss of more than ${lossBound}`);
  expect([Math.min(...usedQuestions), Math.max(...usedQuestions)]).toEqual([50, 249]);
});

test('a graph with no measured speedup is NoGain', async () => {
  const getLatencyMs = (graph, random) => (300 / graph.length) * (0.5 + random.next());
  expect((await runFinalTest({ scores: [1, 1], getLatencyMs })).outcome).toBe('NoGain');
});

test('no candidate passes if the original scores below the margin', async () => {
  expect((await runFinalTest({ scores: [0.02, 0] })).outcome).toBe('Inconclusive');
});

test.each([0, 100, 180, 400])('the test stays within %d requests', async (budget) => {
  const { made, outcome } = await runFinalTest({ scores: [1, 1], budget });
  expect(made).toBeLessThanOrEqual(budget);
  expect(outcome).toBe(budget > 100 ? 'Passed' : 'Inconclusive');
});

const createPlan = (questionCount, maxQualityDrop) =>
  buildSearchPlan(workflowGraphSpec.parse(createSlowChain({ maxQualityDrop })), questionCount);

async function getPromotionRate(options, runCount) {
  const results = await Promise.all(
    range(0, runCount).map((seed) => runFinalTest({ seed, candidates: [FAST], ...options })),
  );
  return results.filter(({ outcome }) => outcome === 'Passed').length / runCount;
}

test.each([
  [400, undefined, 0.02],
  [2000, undefined, 0],
  [2000, 0.1, 0.02],
  [2000, 0.5, 0.02],
])('a fall from 90%% to 85%% is not promoted on %d questions at margin %s', async (questionCount, margin, maxRate) => {
  const plan = createPlan(questionCount, margin);
  expect(await getPromotionRate({ scores: [0.9, 0.85], plan }, 100)).toBeLessThanOrEqual(maxRate);
});

test('an equally good graph is mostly promoted at the default margin on 3,000 questions', async () => {
  expect(await getPromotionRate({ scores: [0.9, 0.9], plan: createPlan(3000) }, 100)).toBeGreaterThan(0.8);
});

/** Scores of 0 and 1 with exactly these counts of discordant pairs, on the first held-out questions, losses first. */
const createScores = (wins, losses) => (isOriginal, index) =>
  Number(isOriginal ? index < losses || index >= wins + losses : index >= losses);

/** Permutes `count` questions, because the test expects a random order. */
const spreadScores = (getScore, count) => (isOriginal, index) => getScore(isOriginal, (index * 37) % count);

test.each([
  ['3 wins and 8 losses', spreadScores(createScores(3, 8), 200), 'Passed'],
  ['3 wins and 9 losses', spreadScores(createScores(3, 9), 200), 'Inconclusive'],
  ['a loss of 0.01 on every question', (isOriginal) => (isOriginal ? 0.9 : 0.89), 'Inconclusive'],
])('significance decides within a wide margin: %s', async (_, getScore, expected) => {
  const { outcome, lossBound, message } = await runFinalTest({ getScore });
  expect(lossBound).toBeLessThan(PLAN.margin);
  expect(outcome).toBe(expected);
  expect(/significantly worse.*pinned: true/.test(message)).toBe(expected !== 'Passed');
});

test('a graph that is identical or better is not significantly worse', () => {
  expect(isSignificantlyWorse([1, 0, 1], [1, 0, 1], Z[0.05])).toBe(false);
  expect(isSignificantlyWorse(Array(50).fill(1), Array(50).fill(0), Z[0.05])).toBe(false);
});

test('a second finalist does not make the smallest test impossible to pass', async () => {
  expect((await runFinalTest({ scores: [1, 1], plan: createPlan(160) })).outcome).toBe('Passed');
});

test.each([
  [
    400,
    Infinity,
    [10, 10],
    /needs about \d+ held-out questions: extend optimize.table to \d+ different questions, then/,
  ],
  [6000, 1500, [10, 10], /questions: raise optimize.budget, then change optimize.runId/],
  [400, 1000, [10, 10], /different questions and raise optimize.budget, then/],
  [6000, Infinity, [1500, 1550], /the limit is 5000. Lower the Model's temperature/],
  [2000, Infinity, [55, 73], /usually passes on this many.*pinned: true/],
])('Inconclusive on %d questions and %d requests names the remedy', async (questionCount, budget, counts, expected) => {
  const plan = createPlan(questionCount);
  const getScore = spreadScores(createScores(...counts), budget < Infinity ? 200 : plan.questions.heldOut);
  const { outcome, message } = await runFinalTest({ plan, budget, getScore });
  expect(outcome).toBe('Inconclusive');
  expect(message).toMatch(expected);
});

test('the sample size for 80% power matches the normal approximation, and the minimum at no discordance', () => {
  expect(computeSampleSize(0, 0.02)).toBe(computeMinQuestionCount(0.02));
  expect(computeSampleSize(0.2, 0.02) / ((0.2 * (1.6449 + 0.8416) ** 2) / 0.02 ** 2)).toBeCloseTo(1.05, 1);
});

const getSplit = (questionCount, maxQualityDrop) =>
  buildSearchPlan(workflowGraphSpec.parse(createSlowChain({ maxQualityDrop })), questionCount).questions;
const margins = fc.integer({ min: 1, max: 500 }).map((thousandths) => thousandths / 1000);

test.each([
  [160, undefined, 10, 150],
  [400, undefined, 200, 200],
  [2000, undefined, 500, 1500],
  [100_000, undefined, 1000, 5000],
  [39, 0.1, 10, 29],
  [61, 0.1, 30, 31],
  [400, 0.1, 200, 200],
  [100_000, 0.1, 200, 1000],
])('%d questions at margin %s give %d to the search and hold out %d', (questionCount, margin, search, heldOut) => {
  expect(getSplit(questionCount, margin)).toMatchObject({ search, heldOut });
});

test('every question is used up to the limits, and enough are held out for the margin', async () => {
  const property = fc.asyncProperty(margins, fc.nat(7000), async (margin, extraCount) => {
    const questionCount = computeMinQuestionCount(margin) + 10 + extraCount;
    const { search, heldOut, minHeldOut } = getSplit(questionCount, margin);
    expect(search).toBeGreaterThanOrEqual(10);
    expect(heldOut).toBeGreaterThanOrEqual(minHeldOut);
    expect(heldOut).toBe(Math.min(questionCount - search, getQuestionLimits(margin).heldOut));
  });
  await fc.assert(property, { seed: 1 });
});

test('the recommended table size holds out the required number of questions', async () => {
  const property = fc.asyncProperty(margins, fc.nat(5000), async (margin, extraCount) => {
    const requiredCount = computeMinQuestionCount(margin) + extraCount;
    const { heldOut } = getSplit(computeTableSize(requiredCount, margin), margin);
    expect(heldOut).toBeGreaterThanOrEqual(Math.min(requiredCount, getQuestionLimits(margin).heldOut));
  });
  await fc.assert(property, { seed: 1 });
});
