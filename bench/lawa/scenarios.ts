import { buildChainSpec, createScenario, EXIT, type World } from '../../hack/sim/agents.ts';
import { sortTopologically } from '../../operator/agents/workflow/dag.ts';
import { type Optimization, workflowGraphSpec, type WorkflowGraphSpec } from '../../operator/api/v1alpha1/graph.ts';
import { Random } from '../../operator/common/random.ts';
import { embedAgents } from '../../operator/optimizer/lawa/embeddings.ts';
import { range } from '../../operator/optimizer/lawa/graph-executor.ts';
import { buildChain } from '../../operator/optimizer/lawa/graph.ts';
import { type Ablation, optimizeGraph } from '../../operator/optimizer/lawa/optimize.ts';
import { buildSearchPlan } from '../../operator/optimizer/lawa/plan.ts';
import type { Embeddings } from '../../operator/optimizer/lawa/transformer.ts';
import { mean } from '../../operator/optimizer/statistics.ts';
import { computeTrueOutcome, findBestAcceptableMs, OracleLab } from './oracle.ts';

export interface Variant {
  faint?: boolean;
  generate?: boolean;
  /** Starts from every agent in a random order. */
  shuffled?: boolean;
  without?: Ablation;
  questions?: number;
  /** `maxQualityDrop`. */
  margin?: number;
  /** In requests. Default: a tenth of the paper's. */
  budget?: number;
}

export interface Outcome {
  seed: number;
  outcome: Optimization['outcome'];
  start: { score: number; ms: number };
  /** What would serve afterwards. */
  served: { score: number; ms: number };
  /** The first finalist, whether or not it passed. */
  proposed: { score: number; ms: number };
  margin: number;
  /** The best makespan with a loss of at most the margin, and with no loss at all. */
  bestMs: number;
  losslessMs: number;
  bad: boolean;
  calls: number;
  paperCalls: number;
}

let allEmbedded: Promise<Embeddings> | undefined;

export async function computeEmbeddings({ agents }: World): Promise<Embeddings> {
  const all = await (allEmbedded ??= embedAgents([...createScenario(5).agents, EXIT]));
  return new Map([...agents, EXIT].map(({ name }) => [name, all.get(name)!]));
}

/** A chain, or for every third scenario a DAG with each edge at a chance of a half, and those that agents need. */
function getSpec(world: World, { generate, shuffled, margin }: Variant): WorkflowGraphSpec {
  const random = new Random(-world.seed);
  const agents = shuffled ? random.shuffle(world.agents) : world.agents;
  const optimize = { table: 't', query: 'q', score: { match: 'number', expected: 'a' }, budget: {}, generate };
  const spec = workflowGraphSpec.parse({
    ...buildChainSpec({ ...world, agents }),
    ...(generate && { nodes: [] }),
    model: 'm',
    optimize: { ...optimize, maxQualityDrop: margin },
  });
  if (!shuffled && Math.floor(world.seed / 6) % 3 === 2)
    for (const [i, node] of spec.nodes.entries())
      node.after = agents
        .slice(0, i)
        .flatMap(({ name }) => (name === agents[i]!.needs || random.next() < 0.5 ? name : []));
  return spec;
}

export async function runScenario(seed: number, variant: Variant): Promise<Outcome> {
  const world = createScenario(seed, variant.faint);
  const spec = getSpec(world, variant);
  // The paper gives no sizes for its random graphs. Taking 1 to n agents, and the exit, is on the low side.
  const paperCalls = 2048 * 50 * ((world.agents.length + 1) / 2 + 1);
  const questionCount = variant.questions ?? 400;
  const lab = new OracleLab(world, variant.budget ?? paperCalls / 10, questionCount);
  const plan = buildSearchPlan(spec, questionCount);
  const { outcome, original, candidate } = await optimizeGraph(
    plan,
    await computeEmbeddings(world),
    lab,
    variant.without,
  );
  const start = computeTrueOutcome(world, sortTopologically(original, spec.agents));
  const served = outcome === 'Passed' ? computeTrueOutcome(world, sortTopologically(candidate!, spec.agents)) : start;
  return {
    seed,
    outcome,
    start,
    served,
    proposed: lab.timed[1] ? computeTrueOutcome(world, lab.timed[1]) : start,
    margin: plan.margin,
    bestMs: findBestAcceptableMs(world, start.score - plan.margin),
    losslessMs: findBestAcceptableMs(world, start.score),
    bad: served.score < start.score - plan.margin,
    calls: lab.getRequestCounts().made,
    paperCalls,
  };
}

/** The mean expected score of chains of every agent in random orders. */
export function scoreRandomChain(seed: number): number {
  const [world, random] = [createScenario(seed), new Random(seed)];
  const names = world.agents.map(({ name }) => name);
  return mean(range(0, 100).map(() => computeTrueOutcome(world, buildChain(random.shuffle(names), EXIT.name)).score));
}

export function summary(outcomes: Outcome[]): Record<string, string | number> {
  const count = (holds: (outcome: Outcome) => boolean): string => `${outcomes.filter(holds).length}/${outcomes.length}`;
  const average = (of: (outcome: Outcome) => number, digits: number): number =>
    Number(mean(outcomes.map(of)).toFixed(digits));
  return {
    'within 10%': count(({ bad, served, bestMs }) => !bad && served.ms <= 1.1 * bestMs),
    'of lossless': count(({ bad, served, losslessMs }) => !bad && served.ms <= 1.1 * losslessMs),
    'before the test': count(
      ({ proposed, start, margin, bestMs }) => proposed.score >= start.score - margin && proposed.ms <= 1.1 * bestMs,
    ),
    promoted: count(({ outcome }) => outcome === 'Passed'),
    bad: count(({ bad }) => bad),
    'start score': average(({ start }) => start.score, 3),
    score: average(({ served }) => served.score, 3),
    'start ms': average(({ start }) => start.ms, 0),
    ms: average(({ served }) => served.ms, 0),
    calls: average(({ calls }) => calls, 0),
    "most of paper's": `${(100 * Math.max(...outcomes.map(({ calls, paperCalls }) => calls / paperCalls))).toFixed(1)}%`,
  };
}
