import { expect, test } from '@jest/globals';
import { Random } from '../../common/random.ts';
import { mean } from '../statistics.ts';
import { embedAgents } from './embeddings.ts';
import { buildAdjacencyMatrix, computePairwiseAccuracy, Evaluator } from './evaluator.ts';
import { createRandomGraph, Generator } from './generator.ts';
import { range } from './graph-executor.ts';
import { buildChain, listEdits, rewire } from './graph.ts';
import { Matrix, Tape } from './transformer.ts';

const EPSILON = 1e-6;
const AGENTS = ['a', 'b', 'c', 'd'];
const createNoise = (length, random) => range(0, length).map(() => random.next() - 0.5);
const createEmbeddings = (names) => new Map(names.map((name, i) => [name, createNoise(20, new Random(i))]));

/** The reference score: +1 if a is an ancestor of b, and -0.5 if the graph uses c. */
function computeReferenceScore(graph) {
  const ancestors = [];
  for (const { after } of graph) ancestors.push(after.flatMap((i) => [graph[i].agent, ...ancestors[i]]));
  return (
    Number(graph.some(({ agent }, i) => agent === 'b' && ancestors[i].includes('a'))) -
    ancestors.at(-1).includes('c') / 2
  );
}
function createDataset(size, seed) {
  const random = new Random(seed);
  const graphs = range(0, size).map(() => createRandomGraph(buildChain(AGENTS, 'e'), random));
  return graphs.map((graph) => ({ graph, score: computeReferenceScore(graph), weight: 1 }));
}

test("every operation's gradient agrees with finite differences", () => {
  const random = new Random(1);
  const createMatrix = (rows, columns) =>
    new Matrix(rows, columns, Float64Array.from(createNoise(rows * columns, random)));
  const inputs = [
    createMatrix(3, 4),
    createMatrix(4, 4),
    createMatrix(4, 4),
    Matrix.fromRows([[1]]),
    Matrix.fromRows(Array(3).fill([0.5, 1, 2])),
  ];
  const computeLoss = (tape, [table, a, b, ...masks] = inputs) => {
    const x = tape.gather(table, [[0], [1, 2], [2], [0, 1]], 3);
    const attention = tape.maskedAttention(tape.matmul(x, a), tape.matmul(x, b), x, masks);
    const output = tape.matmulTransposed(tape.leakyRelu(tape.matmul(x, b, attention), x), table);
    output.gradient.set(output.values);
    return output.values.reduce((sum, value) => sum + value ** 2 / 2, 0);
  };
  const tape = new Tape();
  const baseLoss = computeLoss(tape);
  tape.backward();
  for (const { values, gradient } of inputs)
    for (const i of values.keys()) {
      values[i] += EPSILON;
      expect(gradient[i]).toBeCloseTo((computeLoss(new Tape()) - baseLoss) / EPSILON, 3);
      values[i] -= EPSILON;
    }
});

test('Equation 15 agrees with finite differences along each rewire', () => {
  const evaluator = new Evaluator(createEmbeddings([...AGENTS, 'e']), new Random(1));
  evaluator.train(createDataset(50, 1), 10);
  const gains = createDataset(40, 2).flatMap(({ graph }) =>
    listEdits(graph, new Set(['x']))
      .filter((edit) => 'from' in edit)
      .map(({ from, to }) => {
        const [before, after] = [buildAdjacencyMatrix(graph), buildAdjacencyMatrix(rewire(graph, from, to))];
        const scoreInterpolated = (fraction) => {
          const values = before.values.map((value, i) => value + fraction * (after.values[i] - value));
          return evaluator.differentiate(graph, new Matrix(graph.length, graph.length, values));
        };
        const gain = evaluator.computeRewiringGains(graph)(from, to);
        expect(gain).toBeCloseTo((scoreInterpolated(EPSILON) - scoreInterpolated(-EPSILON)) / (2 * EPSILON), 5);
        return Math.abs(gain);
      }),
  );
  expect(gains.filter((gain) => gain > 0.001).length).toBeGreaterThan(20);
});

test('the evaluator learns presence and order, and ranks graphs that it has not seen', () => {
  const evaluator = new Evaluator(createEmbeddings([...AGENTS, 'e']), new Random(1));
  evaluator.train(createDataset(100, 1), 100);
  const unseen = createDataset(100, 2);
  const { correctCount: right, pairCount: pairs } = computePairwiseAccuracy(
    unseen.map(({ score }) => score),
    evaluator.predictScores(unseen.map(({ graph }) => graph)),
  );
  expect(right / pairs).toBeGreaterThan(0.9);
});

test.each(['trainSupervised', 'trainDpo'])('the generator samples better chains after %s', (stage) => {
  const generator = new Generator(createEmbeddings(AGENTS), new Random(1));
  const sampleMeanScore = () =>
    mean(range(0, 50).map(() => computeReferenceScore(buildChain(generator.sample(), 'e'))));
  const before = sampleMeanScore();
  generator[stage](createDataset(100, 1));
  expect(sampleMeanScore()).toBeGreaterThan(before + 0.3);
});

test('MiniLM gives similar roles similar embeddings, regardless of prompt length', async () => {
  const [adder, calculator, poet] = (
    await embedAgents([
      { name: 'adder', system: 'Add up the numbers.' },
      { name: 'calculator', system: 'Do the arithmetic. '.repeat(200) },
      { name: 'poet', system: 'Write a sonnet about the sea.' },
    ])
  ).values();
  const computeCosine = (a, b) => a.reduce((sum, value, i) => sum + value * b[i], 0);
  expect(adder).toHaveLength(384);
  expect(computeCosine(adder, calculator)).toBeGreaterThan(computeCosine(adder, poet) + 0.15);
});
