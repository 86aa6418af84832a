import { mean, sum } from '../statistics.ts';
import type { ScoredGraph } from './evaluator.ts';
import { type GraphExecutor, range } from './graph-executor.ts';
import { computeGraphKey, type Graph } from './graph.ts';

/** Graphs and their scores. Each graph is scored on a prefix of the questions, so any two have paired scores. */
export class Dataset {
  readonly #executor: GraphExecutor;
  readonly #getRemainingRequests: () => number;
  readonly #entries = new Map<string, { graph: Graph; scores: number[] }>();

  /** `getRemainingRequests` returns how many more requests the dataset may make. */
  constructor(executor: GraphExecutor, getRemainingRequests: () => number) {
    this.#executor = executor;
    this.#getRemainingRequests = getRemainingRequests;
  }

  getScores(key: string): number[] {
    return this.#entries.get(key)?.scores ?? [];
  }

  /** The number of single-question runs of `graph` that the remaining requests cover, assuming no cache hits. */
  countAffordableRuns(graph: Graph): number {
    return Math.floor(this.#getRemainingRequests() / (graph.length + this.#executor.scoringRequestCount));
  }

  /**
   * Scores as many of `graphs` as the budget allows on the first `questionCount` questions. Returns true if all were
   * scored.
   */
  async scoreGraphs(graphs: Graph[], questionCount: number): Promise<boolean> {
    const graphsByKey = new Map(graphs.map((graph) => [computeGraphKey(graph), graph]));
    let remainingRequests = this.#getRemainingRequests();
    const incomplete = [...graphsByKey].filter(([key]) => this.getScores(key).length < questionCount);
    const affordable = incomplete.filter(
      ([key, graph]) =>
        (remainingRequests -=
          (questionCount - this.getScores(key).length) * (graph.length + this.#executor.scoringRequestCount)) >= 0,
    );
    for (const [scoredCount, group] of Map.groupBy(affordable, ([key]) => this.getScores(key).length)) {
      const trials = await this.#executor.scoreGraphs(
        group.map(([, graph]) => graph),
        range(scoredCount, questionCount),
      );
      for (const [i, [key, graph]] of group.entries())
        this.#entries.set(key, { graph, scores: [...this.getScores(key), ...trials[i]!.map(({ score }) => score)] });
    }
    return affordable.length === incomplete.length;
  }

  /** Returns each graph's mean score, adjusted for the difficulty of its questions. */
  listScoredGraphs(): ScoredGraph[] {
    const entries = [...this.#entries.values()];
    let abilities = entries.map(({ scores }) => mean(scores));
    const maxQuestionCount = Math.max(0, ...entries.map(({ scores }) => scores.length));
    // Only good graphs are scored on the later questions, so question effects and graph abilities are fitted
    // alternately.
    for (let iteration = 0; iteration < 4; iteration++) {
      const questionEffects = range(0, maxQuestionCount).map((q) =>
        mean(entries.flatMap(({ scores }, g) => (q < scores.length ? [scores[q]! - abilities[g]!] : []))),
      );
      abilities = entries.map(
        ({ scores }) => mean(scores) - sum(questionEffects.slice(0, scores.length)) / scores.length,
      );
    }
    return entries.map(({ graph, scores }, g) => ({ graph, score: abilities[g]!, weight: scores.length }));
  }
}
