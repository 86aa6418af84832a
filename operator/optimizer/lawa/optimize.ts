import { ApwaError } from '../../api/errors.ts';
import type { Optimization } from '../../api/v1alpha1/graph.ts';
import { Random } from '../../common/random.ts';
import { computeQuantile, mean } from '../statistics.ts';
import { Dataset } from './dataset.ts';
import { Evaluator } from './evaluator.ts';
import { composeGraph } from './generator.ts';
import { type GraphExecutor, range } from './graph-executor.ts';
import { computeGraphKey, computeMakespan, describeEdits, type Graph, listEdits, toDag } from './graph.ts';
import { countTestRequests, type SearchPlan, TEST_BUDGET_FRACTION } from './plan.ts';
import { Search, type SearchOptions, type SearchSpace } from './search.ts';
import type { Embeddings } from './transformer.ts';
import { formatLowBaselineMessage, type VerificationResult, verifyCandidates } from './verify.ts';

const DEPTH = { written: 4, generated: 11 };

/** A component to disable, to measure its contribution. */
export type Ablation = 'removal' | 'rewiring' | 'evaluator' | 'gradient filter' | 'SFT' | 'DPO';

/** Measures each agent's P95 latency in milliseconds. */
async function measureAgentLatencies(
  { start, questions }: SearchPlan,
  executor: GraphExecutor,
): Promise<Record<string, number>> {
  const runs: number[][] = [];
  // The first batch is small, because the cost per request is only an estimate until it completes.
  for (const batch of [range(0, 4), range(4, questions.timed)]) {
    const affordable = batch.slice(0, Math.max(0, executor.getRequestCounts().left / start.length / 4));
    runs.push(...(await executor.timeGraphs([start], affordable))[0]!.filter((ms) => ms !== null));
  }
  if (!runs.length)
    throw new ApwaError(
      'CalibrationFailed',
      'Calibration measured no latency: the graph completed none of its timed questions.',
    );
  const samples = Map.groupBy(start.keys(), (i) => start[i]!.agent);
  const computeP95 = (nodeIndices: number[]): number =>
    computeQuantile(
      runs.flatMap((ms) => nodeIndices.map((i) => ms[i]!)),
      0.95,
    );
  return Object.fromEntries(
    [...samples].map(([agent, nodeIndices]) => [agent, Math.max(1, Math.round(computeP95(nodeIndices)))]),
  );
}

function applyEvaluatorAblation(evaluator: Evaluator, ablation: Ablation | undefined): SearchOptions['evaluator'] {
  const rewiringGains = () => () => 0;
  if (ablation === 'evaluator')
    return {
      computeRewiringGains: rewiringGains,
      predictScores: (graphs) => graphs.map(() => 0),
      train: () => undefined,
    };
  if (ablation !== 'gradient filter') return evaluator;
  return {
    computeRewiringGains: rewiringGains,
    predictScores: evaluator.predictScores.bind(evaluator),
    train: evaluator.train.bind(evaluator),
  };
}

/** Returns the fastest graph and, as a fallback, the next fastest one with a higher mean score. */
function selectFinalists([fastest, ...others]: Graph[], dataset: Dataset): Graph[] {
  const getMeanScore = (graph: Graph): number => mean(dataset.getScores(computeGraphKey(graph)));
  const fallback = others.find((graph) => getMeanScore(graph) > getMeanScore(fastest!));
  return [fastest!, ...(fallback ? [fallback] : [])];
}

/**
 * Runs the whole optimization. It is deterministic given the results from `executor`, which checkpoint replay relies
 * on.
 */
export async function optimizeGraph(
  plan: SearchPlan,
  embeddings: Embeddings,
  executor: GraphExecutor,
  ablation?: Ablation,
): Promise<Optimization> {
  const { start, margin, pinned, questions } = plan;
  const random = new Random(1);
  executor.setStage('Calibrate');
  const latenciesMs = await measureAgentLatencies(plan, executor);

  const { made, left } = executor.getRequestCounts();
  const [minTestRequests, fullTestRequests] = [questions.minHeldOut, questions.heldOut].map((n) =>
    countTestRequests(plan, n, executor.scoringRequestCount),
  );
  const reservedRequests = Math.max(minTestRequests!, Math.min(fullTestRequests!, TEST_BUDGET_FRACTION * left));
  const dataset = new Dataset(executor, () =>
    Math.min(
      executor.getRequestCounts().left - reservedRequests,
      made + plan.maxSearchRequests - executor.getRequestCounts().made,
    ),
  );
  const space: SearchSpace = {
    listEdits: (graph) =>
      listEdits(graph, pinned).filter((edit) => ablation !== ('remove' in edit ? 'removal' : 'rewiring')),
    computeMakespan: (graph) => computeMakespan(graph, latenciesMs, plan.executors),
  };

  if (plan.generate) executor.setStage('Generate');
  const commonOptions = { dataset, random, questions: questions.search };
  const original = plan.generate
    ? await composeGraph({ ...commonOptions, fullChain: start, embeddings, ablation })
    : start;

  const searchAndVerify = async (): Promise<VerificationResult> => {
    executor.setStage('Sample');
    const { graphs, converged, score } = await new Search({
      ...commonOptions,
      original,
      margin,
      space,
      depth: DEPTH[plan.generate ? 'generated' : 'written'],
      evaluator: applyEvaluatorAblation(new Evaluator(embeddings, random), ablation),
      onRound: (round) => executor.setStage(`Search, round ${round}`),
    }).run();
    if (score !== undefined && score <= margin)
      return { outcome: 'Inconclusive', message: formatLowBaselineMessage(score, margin), questions: 0 };
    if (graphs.length) {
      executor.setStage('Verify');
      return verifyCandidates(original, selectFinalists(graphs, dataset), plan, executor);
    }
    const message = converged
      ? 'No edit made the graph faster without costing too much of its score.'
      : 'The search ran out of calls before it found a faster graph. A larger optimize.budget may find one.';
    return { outcome: 'NoGain', message, questions: 0 };
  };

  const { graph, ...result } = await searchAndVerify();
  return {
    ...result,
    original: toDag(original, pinned),
    candidate: graph && toDag(graph, pinned),
    edits: graph ? describeEdits(original, graph) : [],
    latenciesMs,
  };
}
