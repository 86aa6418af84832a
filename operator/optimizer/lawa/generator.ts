import { Random } from '../../common/random.ts';
import { mean } from '../statistics.ts';
import type { Dataset } from './dataset.ts';
import type { ScoredGraph } from './evaluator.ts';
import { range } from './graph-executor.ts';
import { applyRandomEdits, buildChain, computeGraphKey, type Graph, listEdits, permute } from './graph.ts';
import {
  centerAndProjectEmbeddings,
  computePreferenceGradient,
  type Embeddings,
  Matrix,
  Tape,
  Transformer,
} from './transformer.ts';

const GENERATOR_SIZE = { width: 16, layers: 2 };
const BATCH_SIZE = 16;
const TRAINING_STEPS = 80;
const TOP_FRACTION = 0.2;
const BETA = 0.5;
const PAIR_COUNT = 512;

function buildCausalMask(length: number): Matrix {
  // Attention is already causal. The decay with distance encodes the token order.
  return Matrix.fromRows(Array.from({ length }, (_, i) => Array.from({ length }, (_, j) => 0.8 ** Math.abs(i - j))));
}

/** The Graph Generator: samples a chain one agent at a time, with each agent at most once. */
export class Generator {
  readonly #agents: string[];
  readonly #network: Transformer;
  readonly #random: Random;
  readonly #masks: Matrix[];
  /** The token that starts a chain as the entry, and ends it as the exit. */
  readonly #endToken: number;

  constructor(embeddings: Embeddings, random: Random) {
    this.#agents = [...embeddings.keys()];
    const vectors = centerAndProjectEmbeddings(embeddings);
    const tokens = [...vectors.map((vector) => [...vector, 0]), [...vectors[0]!.map(() => 0), 1]];
    this.#network = new Transformer(tokens, GENERATOR_SIZE, random);
    this.#random = random;
    this.#masks = tokens.map((_, i) => buildCausalMask(i + 1));
    this.#endToken = vectors.length;
  }

  /** Computes the next-token probabilities (Equation 10) after every prefix of every chain. */
  #predictNextTokens(tape: Tape, chains: number[][]): { logits: Matrix; probabilities: number[][][] } {
    const vocabulary = this.#network.embedVocabulary(tape);
    const inputs = chains.map((chain) => [this.#endToken, ...chain]);
    const masks = chains.map((chain) => this.#masks[chain.length]!);
    const logits = tape.matmulTransposed(this.#network.encode(tape, vocabulary, inputs, masks), vocabulary);
    let row = 0;
    const probabilities = chains.map((chain) =>
      Array.from({ length: chain.length + 1 }, (_, t) => {
        const rowLogits = [...logits.values.subarray(row * logits.columns, ++row * logits.columns)];
        for (const used of chain.slice(0, t)) rowLogits[used] = -Infinity;
        const maxLogit = Math.max(...rowLogits);
        const weights = rowLogits.map((logit) => Math.exp((logit - maxLogit) / Math.sqrt(GENERATOR_SIZE.width)));
        const total = weights.reduce((sum, value) => sum + value);
        return weights.map((value) => value / total);
      }),
    );
    return { logits, probabilities };
  }

  #computeLogLikelihoods(
    chains: number[][],
    probabilities = this.#predictNextTokens(new Tape(), chains).probabilities,
  ): number[] {
    return chains.map((chain, c) =>
      probabilities[c]!.reduce((sum, row, t) => sum + Math.log(row[chain[t] ?? this.#endToken]! + 1e-12), 0),
    );
  }

  /** One training step. `computeGradients` returns the loss's derivative for each chain's log-likelihood. */
  #trainStep(chains: number[][], learningRate: number, computeGradients: (logLikelihoods: number[]) => number[]): void {
    const tape = new Tape();
    const { logits, probabilities } = this.#predictNextTokens(tape, chains);
    const gradients = computeGradients(this.#computeLogLikelihoods(chains, probabilities));
    let index = 0;
    for (const [c, chain] of chains.entries())
      for (const [t, row] of probabilities[c]!.entries())
        for (const [token, probability] of row.entries())
          logits.gradient[index++] = gradients[c]! * (Number(token === (chain[t] ?? this.#endToken)) - probability);
    this.#network.updateWeights(tape, learningRate);
  }

  /** Returns a random topological order of the graph's nodes. */
  #linearize(graph: Graph): number[] {
    const visited = new Set<number>();
    const nodes = [...graph.keys()].slice(0, -1);
    while (visited.size < nodes.length)
      visited.add(
        this.#random.pick(nodes.filter((i) => !visited.has(i) && graph[i]!.after.every((j) => visited.has(j)))),
      );
    return [...visited].map((i) => this.#agents.indexOf(graph[i]!.agent));
  }

  /** Supervised training on the best graphs, Equation 11. */
  trainSupervised(dataset: ScoredGraph[]): void {
    const topGraphs = dataset.toSorted((a, b) => b.score - a.score).slice(0, Math.ceil(dataset.length * TOP_FRACTION));
    for (let step = 0; step < TRAINING_STEPS; step++) {
      const chains = Array.from({ length: BATCH_SIZE }, () => this.#linearize(this.#random.pick(topGraphs).graph));
      this.#trainStep(chains, 0.01, (likelihoods) => likelihoods.map(() => -1));
    }
  }

  /** DPO with the current model as the reference, Equation 12. */
  trainDpo(dataset: ScoredGraph[]): void {
    const pairs = Array.from(
      { length: PAIR_COUNT },
      () => [this.#random.pick(dataset), this.#random.pick(dataset)] as const,
    )
      .map(([a, b]) => ({ scoreGap: Math.abs(a.score - b.score), ranked: a.score > b.score ? [a, b] : [b, a] }))
      .filter(({ scoreGap }) => scoreGap > 0)
      .map(({ scoreGap, ranked }) => {
        const chains = ranked.map(({ graph }) => this.#linearize(graph));
        const [winner, loser] = this.#computeLogLikelihoods(chains);
        return { scoreGap, chains, reference: winner! - loser! };
      });
    for (let step = 0; pairs.length && step < TRAINING_STEPS; step++) {
      const batch = Array.from({ length: BATCH_SIZE / 2 }, () => this.#random.pick(pairs));
      const computeGradients = (likelihoods: number[]): number[] =>
        batch.flatMap(({ scoreGap, reference }, i) => {
          const gradient =
            scoreGap * computePreferenceGradient(BETA * (likelihoods[2 * i]! - likelihoods[2 * i + 1]! - reference));
          return [gradient, -gradient];
        });
      this.#trainStep(
        batch.flatMap(({ chains }) => chains),
        0.003,
        computeGradients,
      );
    }
  }

  sample(): string[] {
    const chain: number[] = [];
    for (;;) {
      let remainingMass = this.#random.next();
      const probabilities = this.#predictNextTokens(new Tape(), [chain]).probabilities[0]!.at(-1)!;
      const token = probabilities.findIndex((probability) => (remainingMass -= probability) < 0);
      if (token < 0 || token === this.#endToken) return chain.map((agent) => this.#agents[agent]!);
      chain.push(token);
    }
  }
}

const MAX_GRAPHS = 128;
const QUESTIONS_PER_GRAPH = 25;
const CHAIN_COUNT = 8;

/** Returns a graph over a random subset and order of the chain's agents. By Theorem 3.6, edits can reach every DAG. */
export function createRandomGraph(chain: Graph, random: Random): Graph {
  const shuffled = permute(chain, random.shuffle(range(0, chain.length - 1)));
  return applyRandomEdits(shuffled, random.nextInteger(chain.length), (graph) => listEdits(graph, new Set()), random);
}

export interface ComposeOptions {
  /** A chain of every agent. */
  fullChain: Graph;
  embeddings: Embeddings;
  dataset: Dataset;
  questions: number;
  random: Random;
  /** The component to disable in an ablation. */
  ablation?: string;
}

/** Generates the search's initial chain, using up to half of the remaining requests. */
export async function composeGraph({
  fullChain,
  embeddings,
  dataset,
  questions,
  random,
  ablation,
}: ComposeOptions): Promise<Graph> {
  const runCount = dataset.countAffordableRuns(fullChain);
  const sampleQuestionCount = Math.min(QUESTIONS_PER_GRAPH, questions);
  const samples = range(0, Math.min(MAX_GRAPHS, runCount / 3 / sampleQuestionCount)).map(() =>
    createRandomGraph(fullChain, random),
  );
  await dataset.scoreGraphs(samples, sampleQuestionCount);
  const scored = dataset.listScoredGraphs();
  if (!scored.length) return fullChain;

  const generator = new Generator(
    new Map(fullChain.slice(0, -1).map(({ agent }) => [agent, embeddings.get(agent)!])),
    random,
  );
  if (ablation !== 'SFT') generator.trainSupervised(scored);
  if (ablation !== 'DPO') generator.trainDpo(scored);

  // The chain is the baseline of every later comparison, so it is selected from `CHAIN_COUNT` samples by successive
  // halving.
  let chains = range(0, CHAIN_COUNT).map(() => buildChain(generator.sample(), fullChain.at(-1)!.agent));
  const getMeanScore = (chain: Graph): number => mean(dataset.getScores(computeGraphKey(chain)));
  for (let n = Math.min(2 * sampleQuestionCount, Math.ceil(runCount / 18 / CHAIN_COUNT)); chains.length > 1; n *= 2) {
    await dataset.scoreGraphs(chains, Math.min(n, questions));
    chains = chains.toSorted((a, b) => getMeanScore(b) - getMeanScore(a)).slice(0, chains.length / 2);
  }
  return chains[0]!;
}
