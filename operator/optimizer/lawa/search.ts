import { setImmediate } from 'node:timers/promises';
import { Random } from '../../common/random.ts';
import { countPairedOutcomes, isSignificantlyWorse, mean, sum, Z } from '../statistics.ts';
import type { Dataset } from './dataset.ts';
import type { Evaluator } from './evaluator.ts';
import { range } from './graph-executor.ts';
import { applyEdit, applyRandomEdits, computeGraphKey, countOrderedPairs, type Edit, type Graph } from './graph.ts';

const INITIAL_QUESTION_COUNT = 25;
const MAX_ROUNDS = 60;
const MAX_IDLE_ROUNDS = 3;
const TRAINING_STEPS = { first: 100, later: 40 };
/**
 * The fraction of the margin that a graph may lose in the search. With a larger loss it would rarely pass the final
 * test.
 */
const TOLERANCE_FRACTION = 0.65;
/** The standard errors beyond the tolerance at which a trial stops early: by default, and before the search ends. */
const EARLY_STOP_Z = { default: 1.5, last: 3 };

export interface SearchOptions {
  original: Graph;
  /** K of Algorithm 1. */
  depth: number;
  margin: number;
  /** The maximum number of questions per graph. */
  questions: number;
  space: SearchSpace;
  dataset: Dataset;
  evaluator: Pick<Evaluator, 'predictScores' | 'computeRewiringGains' | 'train'>;
  random: Random;
  onRound(round: number): void;
}

/**
 * Alternates between Algorithm 1 and measurement. The evaluator proposes candidates, each is compared with the original
 * until it is clearly worse or has used every question, and the evaluator is retrained on the measured scores.
 */
export class Search {
  readonly #options: SearchOptions;
  readonly #original: Candidate;
  readonly #tolerance: number;
  readonly #questionCount: number;
  /** The accepted graphs, each faster than the previous one. */
  readonly #accepted: Candidate[] = [];
  #earlyStopZ = EARLY_STOP_Z.default;

  constructor(options: SearchOptions) {
    this.#options = options;
    this.#original = createCandidate(options.original, options.space);
    this.#tolerance = TOLERANCE_FRACTION * options.margin;
    // On a small budget, about 12 graphs on fewer questions give a better result than a few graphs on all questions.
    const runCount = options.dataset.countAffordableRuns(options.original);
    const affordableCount = Math.floor(Math.max(runCount / 12, Math.min(runCount / 4, INITIAL_QUESTION_COUNT)));
    this.#questionCount = Math.min(options.questions, Math.max(affordableCount, 5));
  }

  /**
   * Returns the accepted graphs (fastest first), whether the search converged within its budget, and the original's
   * score.
   */
  async run(): Promise<{ graphs: Graph[]; converged: boolean; score?: number }> {
    const { dataset, evaluator, original, margin } = this.#options;
    let converged = await dataset.scoreGraphs([original], this.#questionCount);
    if (!converged) return { graphs: [], converged };
    const score = mean(dataset.getScores(this.#original.key));
    if (score <= margin) return { graphs: [], converged, score };
    await dataset.scoreGraphs(this.#sampleInitialGraphs(), Math.min(INITIAL_QUESTION_COUNT, this.#questionCount));

    for (let round = 1, idleRounds = 0; converged && round <= MAX_ROUNDS; round++) {
      this.#options.onRound(round);
      await setImmediate();
      evaluator.train(dataset.listScoredGraphs(), round === 1 ? TRAINING_STEPS.first : TRAINING_STEPS.later);
      const best = this.#getBest();
      const viableEdits = this.#proposeSingleEdits();
      // Many short trials include a false rejection, so the last single edits get a stricter stopping threshold.
      if (!viableEdits.length) this.#earlyStopZ = EARLY_STOP_Z.last;
      const singleEdits = viableEdits.length ? viableEdits : this.#proposeSingleEdits();
      const beamCandidates = idleRounds < MAX_IDLE_ROUNDS ? this.#proposeBeamCandidates() : [];
      if (!singleEdits.length && !beamCandidates.length) break;
      converged = await this.#evaluateSequentially([...beamCandidates, ...singleEdits].sort(compareMakespan));
      idleRounds = this.#getBest() === best ? idleRounds + 1 : 0;
    }
    return { graphs: this.#accepted.map(({ graph }) => graph).reverse(), converged, score };
  }

  #getBest(): Candidate {
    return this.#accepted.at(-1) ?? this.#original;
  }

  /** The initial dataset: graphs at every edit distance from the original, using up to a quarter of the requests. */
  #sampleInitialGraphs(): Graph[] {
    const { original, space, random, dataset } = this.#options;
    const count = Math.min(4 * original.length, dataset.countAffordableRuns(original) / 4 / INITIAL_QUESTION_COUNT);
    return range(0, count).map(() =>
      applyRandomEdits(original, 1 + random.nextInteger(original.length), space.listEdits, random),
    );
  }

  /** Whether the measured scores accept the graph. Undefined if more questions are needed. */
  #isAccepted(key: string): boolean | undefined {
    const { dataset } = this.#options;
    const scores = dataset.getScores(key).slice(0, this.#questionCount);
    if (!scores.length) return undefined;
    const originalScores = dataset.getScores(this.#original.key);
    const { wins, losses, n } = countPairedOutcomes(scores, originalScores);
    const excess = (losses - wins) / n - this.#tolerance;
    if (n === this.#questionCount) {
      // The final test rejects such a graph at any margin. The level is 2.5%, because the search tests many graphs.
      if (isSignificantlyWorse(scores, originalScores, Z[0.025])) return false;
      // A low sample for the original would hide a real loss, so also compare with the mean over the accepted graphs.
      const baselineScore = mean(
        [this.#original, ...this.#accepted].map((accepted) => mean(dataset.getScores(accepted.key).slice(0, n))),
      );
      return excess <= 0 && baselineScore - mean(scores) <= this.#tolerance;
    }
    return excess > (this.#earlyStopZ * Math.sqrt(wins + losses + 1)) / n ? false : undefined;
  }

  #isViable = ({ key, makespan }: Candidate): boolean =>
    makespan < this.#getBest().makespan && this.#isAccepted(key) !== false;

  /** Converts the tolerance to the evaluator's units, by weighted linear regression of measured on predicted scores. */
  #buildGuide(): BeamFilter {
    const { dataset, evaluator } = this.#options;
    const scored = dataset.listScoredGraphs();
    const predicted = evaluator.predictScores(scored.map(({ graph }) => graph));
    const computeWeightedMean = (getValue: (i: number) => number): number =>
      sum(scored.map(({ weight }, i) => weight * getValue(i))) / sum(scored.map(({ weight }) => weight));
    const [x, y] = [computeWeightedMean((i) => predicted[i]!), computeWeightedMean((i) => scored[i]!.score)];
    const slope =
      computeWeightedMean((i) => (predicted[i]! - x) * (scored[i]!.score - y)) /
      computeWeightedMean((i) => (predicted[i]! - x) ** 2);
    const known = (key: string): boolean | undefined => this.#isAccepted(key);
    // Without a positive slope the evaluator has no information, so every edit is allowed.
    if (!(slope > 1e-9)) return { evaluator, isAccepted: known, minScore: -Infinity, maxRewireLoss: Infinity };
    const { score } = scored.find(({ graph }) => computeGraphKey(graph) === this.#original.key)!;
    return {
      evaluator,
      isAccepted: known,
      minScore: x + (score - this.#tolerance - y) / slope,
      maxRewireLoss: this.#tolerance / slope,
    };
  }

  /**
   * Returns each beam's top-scored graph among the fastest and among the rest. The beam from the original can undo an
   * early edit.
   */
  #proposeBeamCandidates(): Candidate[] {
    const { depth, space } = this.#options;
    const guide = this.#buildGuide();
    return [...new Set([this.#getBest(), this.#original])].flatMap(({ graph }) => {
      const beam = runBeamSearch(graph, depth, space, guide).filter(this.#isViable);
      const fastest = beam.filter(({ makespan }) => makespan === beam[0]!.makespan);
      return [...this.#selectTopScored(fastest, 1), ...this.#selectTopScored(beam.slice(fastest.length), 1)];
    });
  }

  /**
   * Returns single edits that shorten the best graph. Each is eventually tested, so an evaluator error only costs
   * requests.
   */
  #proposeSingleEdits(): Candidate[] {
    const { space } = this.#options;
    const { graph } = this.#getBest();
    const singleEdits = space.listEdits(graph).map((edit) => createCandidate(applyEdit(graph, edit), space));
    return this.#selectTopScored(singleEdits.filter(this.#isViable), 2);
  }

  #selectTopScored(candidates: Candidate[], count: number): Candidate[] {
    const scores = this.#options.evaluator.predictScores(candidates.map(({ graph }) => graph));
    const order = [...candidates.keys()].sort((a, b) => scores[b]! - scores[a]!);
    return order.slice(0, count).map((i) => candidates[i]!);
  }

  /**
   * Tests candidates in order, doubling the question count, until one is accepted. Returns false if the budget ran
   * out.
   */
  async #evaluateSequentially(candidates: Candidate[]): Promise<boolean> {
    const { dataset } = this.#options;
    for (const candidate of candidates) {
      for (let n = INITIAL_QUESTION_COUNT; this.#isAccepted(candidate.key) === undefined; n *= 2)
        if (!(await dataset.scoreGraphs([candidate.graph], Math.min(n, this.#questionCount)))) return false;
      if (!this.#isAccepted(candidate.key)) continue;
      this.#accepted.push(candidate);
      this.#earlyStopZ = EARLY_STOP_Z.default;
      break;
    }
    return true;
  }
}

const BEAM_WIDTH = 32;

/** The allowed edits and the objective to minimize. */
export interface SearchSpace {
  listEdits: (graph: Graph) => Edit[];
  computeMakespan: (graph: Graph) => number;
}

export interface BeamFilter {
  evaluator: Pick<Evaluator, 'predictScores' | 'computeRewiringGains'>;
  /** The minimum evaluator score of a graph that stays in the beam. */
  minScore: number;
  /** The maximum first-order score loss of a rewire. */
  maxRewireLoss: number;
  /** Whether measurement accepted the graph, if it has decided. This overrides the evaluator. */
  isAccepted(key: string): boolean | undefined;
}

export interface Candidate {
  graph: Graph;
  key: string;
  makespan: number;
  orderedPairCount: number;
}

function createCandidate(graph: Graph, space: SearchSpace): Candidate {
  return {
    graph,
    key: computeGraphKey(graph),
    makespan: space.computeMakespan(graph),
    orderedPairCount: countOrderedPairs(graph),
  };
}

/** Ties in makespan go to the graph with fewer ordered pairs, which lets the search cross plateaus. */
function compareMakespan(a: Candidate, b: Candidate): number {
  return a.makespan - b.makespan || a.orderedPairCount - b.orderedPairCount;
}

/** Algorithm 1. Returns the last beam, fastest first. */
export function runBeamSearch(start: Graph, depth: number, space: SearchSpace, guide: BeamFilter): Candidate[] {
  const { evaluator, minScore: floor, maxRewireLoss: slack } = guide;
  let beam = [createCandidate(start, space)];
  const seen = new Set([beam[0]!.key]);
  const expanded = new Set<Candidate>();

  for (let round = 0; round < depth; round++) {
    const children: Candidate[] = [];
    for (const parent of beam) {
      if (expanded.has(parent)) continue;
      expanded.add(parent);
      const getGain = evaluator.computeRewiringGains(parent.graph);
      for (const edit of space.listEdits(parent.graph)) {
        if ('from' in edit && getGain(edit.from, edit.to) < -slack) continue;
        const child = createCandidate(applyEdit(parent.graph, edit), space);
        if (!seen.has(child.key)) children.push(child);
        seen.add(child.key);
      }
    }
    // Only the fastest `BEAM_WIDTH` passing children can enter the beam, so the rest are never scored.
    children.sort(compareMakespan);
    const passing: Candidate[] = [];
    while (children.length && passing.length < BEAM_WIDTH) {
      const batch = children.splice(0, BEAM_WIDTH);
      const scores = evaluator.predictScores(batch.map(({ graph }) => graph));
      passing.push(...batch.filter(({ key }, i) => guide.isAccepted(key) ?? scores[i]! >= floor));
    }
    beam = [...beam, ...passing].sort(compareMakespan).slice(0, BEAM_WIDTH);
  }
  return beam;
}
