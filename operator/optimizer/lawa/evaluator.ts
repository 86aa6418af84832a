import { Random } from '../../common/random.ts';
import type { Graph } from './graph.ts';
import {
  centerAndProjectEmbeddings,
  computePreferenceGradient,
  type Embeddings,
  Matrix,
  type NetworkSize,
  Tape,
  Transformer,
} from './transformer.ts';

export interface ScoredGraph {
  graph: Graph;
  score: number;
  /** The sample size behind `score`, such as the number of questions. */
  weight: number;
}

/** Larger networks rank no better (`make bench B=lawa FLAGS=--only=sizes`): the mask already spans every path. */
export const EVALUATOR_SIZE: NetworkSize = { width: 16, layers: 1 };
const BATCH_SIZE = 24;
const BETA = 1;
const LEARNING_RATE = 0.01;
const STEPS_PER_CHECK = 100;
// A smaller dataset has no validation split, and is validated on its training graphs.
const MIN_FOR_VALIDATION = 256;
/** The attention weight's decay per edge on a path. */
const PATH_DECAY = 0.7;

/** Entry [i, j] is 1 if node i reads node j: the transpose of the paper's A. */
export function buildAdjacencyMatrix(graph: Graph): Matrix {
  const matrix = new Matrix(graph.length, graph.length);
  for (const [i, { after }] of graph.entries()) for (const j of after) matrix.values[i * graph.length + j] = 1;
  return matrix;
}

/** Computes I + fA + (fA)² + ... with f = `PATH_DECAY`, so that a node attends to all of its ancestors. */
function computePathWeights(tape: Tape, adjacency: Matrix): Matrix {
  const { rows } = adjacency;
  const buildDiagonal = (value: number): Matrix => {
    const matrix = new Matrix(rows, rows);
    for (let i = 0; i < rows; i++) matrix.values[i * rows + i] = value;
    return matrix;
  };
  let [sum, power] = [buildDiagonal(1), tape.matmul(buildDiagonal(PATH_DECAY), adjacency)];
  for (let pathLength = 1; pathLength < rows; pathLength *= 2)
    [sum, power] = [tape.matmul(power, sum, sum), tape.matmul(power, power)];
  return sum;
}

/** Counts the pairs with different `scores`, and those that `predicted` orders correctly. A tie counts half. */
export function computePairwiseAccuracy(
  scores: number[],
  predicted: number[],
): { correctCount: number; pairCount: number } {
  let [right, pairs] = [0, 0];
  for (let i = 0; i < scores.length; i++)
    for (let j = 0; j < scores.length; j++) {
      if (scores[i]! <= scores[j]!) continue;
      pairs++;
      right += (1 + Math.sign(predicted[i]! - predicted[j]!)) / 2;
    }
  return { correctCount: right, pairCount: pairs };
}

/** The Graph Evaluator, Equation 13. Its scores rank graphs and have no unit. */
export class Evaluator {
  readonly #agents: Map<string, number>;
  readonly #network: Transformer;
  readonly #hidden: Matrix;
  readonly #output: Matrix;
  readonly #random: Random;
  readonly #masks = new WeakMap<Graph, Matrix>();

  constructor(embeddings: Embeddings, random: Random, size: NetworkSize = EVALUATOR_SIZE) {
    this.#agents = new Map([...embeddings.keys()].map((agent, i) => [agent, i]));
    // Each agent is two tokens: as a node, and as the exit.
    const tokens = centerAndProjectEmbeddings(embeddings).flatMap((vector) =>
      [0, 1].map((isExit) => [...vector, isExit]),
    );
    this.#network = new Transformer(tokens, size, random);
    this.#hidden = this.#network.createWeight(size.width, size.width);
    this.#output = this.#network.createWeight(size.width, 1);
    this.#random = random;
  }

  #forward(tape: Tape, graphs: Graph[], masks: Matrix[] = graphs.map((graph) => this.#getMask(graph))): Matrix {
    const sequences = graphs.map((graph) =>
      graph.map(({ agent }, i) => 2 * this.#agents.get(agent)! + Number(i === graph.length - 1)),
    );
    const nodes = this.#network.encode(tape, this.#network.embedVocabulary(tape), sequences, masks);
    let row = 0;
    const members = graphs.map((graph) => graph.map(() => row++));
    const pooled = tape.gather(nodes, members, 0.3);
    return tape.matmul(tape.leakyRelu(tape.matmul(pooled, this.#hidden)), this.#output);
  }

  #getMask(graph: Graph): Matrix {
    return this.#masks.getOrInsertComputed(graph, () => computePathWeights(new Tape(), buildAdjacencyMatrix(graph)));
  }

  predictScores(graphs: Graph[]): number[] {
    const scores: number[] = [];
    for (let i = 0; i < graphs.length; i += BATCH_SIZE)
      scores.push(...this.#forward(new Tape(), graphs.slice(i, i + BATCH_SIZE)).values);
    return scores;
  }

  /** Returns the score for real-valued edge weights, and writes its gradient to `adjacency.gradient`. */
  differentiate(graph: Graph, adjacency: Matrix): number {
    const tape = new Tape();
    const score = this.#forward(tape, [graph], [computePathWeights(tape, adjacency)]);
    score.gradient[0] = 1;
    tape.backward();
    return score.values[0]!;
  }

  /** Equation 15: the first-order change of score from rewiring an edge, for all edges from one backward pass. */
  computeRewiringGains(graph: Graph): (from: number, to: number) => number {
    const adjacency = buildAdjacencyMatrix(graph);
    this.differentiate(graph, adjacency);
    const getEdge = (i: number, j: number): number => adjacency.values[j * graph.length + i]!;
    const getGradient = (i: number, j: number): number => adjacency.gradient[j * graph.length + i]!;
    const getAdditionGain = (i: number, j: number): number => getGradient(i, j) * (1 - getEdge(i, j));
    return (i, j) =>
      graph.reduce(
        (sum, _, k) => sum + getAdditionGain(i, k) * getEdge(j, k) + getEdge(k, i) * getAdditionGain(k, j),
        -getGradient(i, j) * getEdge(i, j),
      );
  }

  /**
   * Equation 14, continuing from the current weights. The best model so far is the reference, and is restored at the
   * end.
   */
  train(dataset: ScoredGraph[], steps: number): void {
    const shuffled = this.#random.shuffle(dataset);
    const validationCount = dataset.length < MIN_FOR_VALIDATION ? 0 : Math.round(dataset.length / 8);
    const training = shuffled.slice(validationCount);
    const validation = validationCount ? shuffled.slice(0, validationCount) : training;
    const predict = (set: ScoredGraph[]): number[] => this.predictScores(set.map(({ graph }) => graph));
    const measured = validation.map(({ score }) => score);
    let best = { right: -1, restore: (): void => undefined };
    let reference = training.map(() => 0);

    for (let step = 1; step <= steps; step++) {
      this.#trainStep(training, reference);
      if (step % STEPS_PER_CHECK && step < steps) continue;
      const { correctCount: right } = computePairwiseAccuracy(measured, predict(validation));
      if (right <= best.right) continue;
      best = { right, restore: this.#network.snapshotWeights() };
      if (step < steps) reference = predict(training);
    }
    best.restore();
  }

  #trainStep(training: ScoredGraph[], reference: number[]): void {
    const batch = [...new Set(Array.from({ length: BATCH_SIZE }, () => this.#random.nextInteger(training.length)))];
    const tape = new Tape();
    const { values, gradient } = this.#forward(
      tape,
      batch.map((i) => training[i]!.graph),
    );
    for (const [w, winner] of batch.entries())
      for (const [l, loser] of batch.entries()) {
        const [better, worse] = [training[winner]!, training[loser]!];
        if (better.score <= worse.score) continue;
        // Weight each pair by its standardized score difference, because most small differences are noise.
        const pairWeight = (better.score - worse.score) / Math.sqrt(1 / better.weight + 1 / worse.weight);
        const margin = values[w]! - values[l]! - (reference[winner]! - reference[loser]!);
        const slope = pairWeight * BETA * computePreferenceGradient(BETA * margin);
        gradient[w]! += slope;
        gradient[l]! -= slope;
      }
    this.#network.updateWeights(tape, LEARNING_RATE);
  }
}
