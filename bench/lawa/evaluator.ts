import { readFileSync } from 'node:fs';
import { createScenario, EXIT } from '../../hack/sim/agents.ts';
import { sortTopologically } from '../../operator/agents/workflow/dag.ts';
import { Random } from '../../operator/common/random.ts';
import { embedAgents } from '../../operator/optimizer/lawa/embeddings.ts';
import { computePairwiseAccuracy, Evaluator, type ScoredGraph } from '../../operator/optimizer/lawa/evaluator.ts';
import { createRandomGraph } from '../../operator/optimizer/lawa/generator.ts';
import { range } from '../../operator/optimizer/lawa/graph-executor.ts';
import { buildChain, computeMakespan, listEdits } from '../../operator/optimizer/lawa/graph.ts';
import { runBeamSearch } from '../../operator/optimizer/lawa/search.ts';
import type { NetworkSize } from '../../operator/optimizer/lawa/transformer.ts';
import { computeQuantile, mean, sum } from '../../operator/optimizer/statistics.ts';
import { computeTrueOutcome } from './oracle.ts';
import { computeEmbeddings } from './scenarios.ts';

const ELEVEN_AGENTS = 5;
const QUESTIONS = 50;
const FOLDS = 5;

function cpuSeconds(work: () => void): number {
  const before = process.cpuUsage();
  work();
  const { user, system } = process.cpuUsage(before);
  return Number(((user + system) / 1e6).toFixed(2));
}

const percent = (counts: { correctCount: number; pairCount: number }[]): string =>
  `${((100 * sum(counts.map(({ correctCount }) => correctCount))) / sum(counts.map(({ pairCount }) => pairCount))).toFixed(1)}%`;

/** Trains on random graphs of 11 simulated agents, each scored on 50 questions, and then searches from their chain. */
export async function trainAndSearch(graphs: number, steps: number, size: NetworkSize): Promise<object> {
  const [world, random] = [createScenario(ELEVEN_AGENTS), new Random(1)];
  const chain = buildChain(
    world.agents.map(({ name }) => name),
    EXIT.name,
  );
  const dataset = range(0, graphs).map((): ScoredGraph => {
    const graph = createRandomGraph(chain, random);
    const { score } = computeTrueOutcome(world, graph);
    return { graph, score: mean(range(0, QUESTIONS).map(() => Number(random.next() < score))), weight: QUESTIONS };
  });
  const evaluator = new Evaluator(await computeEmbeddings(world), random, size);
  const training = cpuSeconds(() => evaluator.train(dataset, steps));

  const unseen = range(0, 500).map(() => createRandomGraph(chain, random));
  const truths = unseen.map((graph) => computeTrueOutcome(world, graph).score);
  const predicted = evaluator.predictScores(unseen);
  const times = Object.fromEntries(world.agents.map(({ name, ms }) => [name, ms]));
  const search = (depth: number): number =>
    cpuSeconds(() =>
      runBeamSearch(
        chain,
        depth,
        {
          listEdits: (graph) => listEdits(graph, new Set()),
          computeMakespan: (graph) => computeMakespan(graph, times),
        },
        // A floor that a fifth of all graphs reach keeps the beam full, and no rewire is spared by its gradient.
        { evaluator, minScore: computeQuantile(predicted, 0.8), maxRewireLoss: Infinity, isAccepted: () => undefined },
      ),
    );
  const accuracy = percent([computePairwiseAccuracy(truths, predicted)]);
  return { graphs, ...size, accuracy, 'training s': training, 'K=4 s': search(4), 'K=11 s': search(11) };
}

interface Recorded {
  benchmark: string;
  series: string;
  score: number;
  nodes: { id: string; op: string; prompt: string; reaches_exit: boolean }[];
  edges: [string, string][];
}

/** Cross-validation within each series of a file of scored workflows. Only pairs of two held-out graphs count. */
export async function measureRecordedAccuracy(path: string): Promise<object[]> {
  const lines = readFileSync(path, 'utf8').trim().split('\n');
  const records = lines.map((line) => JSON.parse(line) as Recorded);
  const all: Record<'evaluator' | 'size', ReturnType<typeof computePairwiseAccuracy>[]> = { evaluator: [], size: [] };
  const rows: object[] = [];
  const row = (series: string, from: number): object => ({
    series,
    pairCount: sum(all.size.slice(from).map(({ pairCount }) => pairCount)),
    evaluator: percent(all.evaluator.slice(from)),
    'more nodes': percent(all.size.slice(from)),
  });

  for (const [series, members] of Map.groupBy(records, (record) => `${record.benchmark}/${record.series}`)) {
    const roles = new Map([['exit', { name: 'exit', system: '' }]]);
    const dataset = members.map(({ nodes: written, edges, score }): ScoredGraph => {
      const used = written.filter((node) => node.reaches_exit);
      const inputs = (id: string): string[] =>
        edges.flatMap(([from, to]) => (to === id && used.some((node) => node.id === from) ? from : []));
      const nodes = used.map(({ id, op, prompt }) => {
        const role = JSON.stringify([op, prompt]);
        // Agents' names must differ, and spaces change no embedding.
        const agent = roles.getOrInsert(role, { name: op + ' '.repeat(roles.size), system: prompt });
        return { name: id, agent: agent.name, after: inputs(id) };
      });
      // A few recorded nodes reach the exit with no edge to a reader. The exit reads them here.
      const unread = nodes.filter(({ name }) => !nodes.some(({ after }) => after.includes(name)));
      const exit = { agent: 'exit', after: [...inputs('exit'), ...unread.map(({ name }) => name)] };
      return { graph: sortTopologically({ nodes, exit }, [...roles.values()]), score, weight: 1 };
    });
    const embeddings = await embedAgents([...roles.values()]);

    const from = all.size.length;
    for (const seed of range(0, 4)) {
      const shuffled = new Random(seed).shuffle(dataset);
      for (const fold of range(0, FOLDS)) {
        const held = shuffled.filter((_, i) => i % FOLDS === fold);
        const evaluator = new Evaluator(embeddings, new Random(seed));
        evaluator.train(
          shuffled.filter((scored) => !held.includes(scored)),
          100,
        );
        const [scores, graphs] = [held.map(({ score }) => score), held.map(({ graph }) => graph)];
        const sizes = graphs.map(({ length }) => length);
        all.evaluator.push(computePairwiseAccuracy(scores, evaluator.predictScores(graphs)));
        all.size.push(computePairwiseAccuracy(scores, sizes));
      }
    }
    rows.push(row(series, from));
  }
  return [...rows, row('all', 0)];
}
