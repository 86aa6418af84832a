import { act, createQuestionRows, EXIT, expectedScore, type World } from '../../hack/sim/agents.ts';
import { buildNodeMessages, type NodeOutput } from '../../operator/agents/workflow/dag.ts';
import { estimateTokens } from '../../operator/common/text.ts';
import type { GraphExecutor, Trial } from '../../operator/optimizer/lawa/graph-executor.ts';
import { computeMakespan, type Graph } from '../../operator/optimizer/lawa/graph.ts';
import { computeMatchScore } from '../../operator/optimizer/scorer.ts';
import { sum } from '../../operator/optimizer/statistics.ts';

type Acted = NodeOutput & { ms: number };

/** The simulated agents with no HTTP and no waiting. It counts requests as the engine would send them. */
export class OracleLab implements GraphExecutor {
  readonly scoringRequestCount = 0;
  /** The graphs that were timed last: after a final test, the original and the finalists. */
  timed: Graph[] = [];
  readonly #world: World;
  readonly #budget: number;
  readonly #rows: ReturnType<typeof createQuestionRows>;
  readonly #answers = new Map<string, Acted>();
  #made = 0;

  constructor(world: World, budget: number, questionCount: number) {
    this.#rows = createQuestionRows(questionCount);
    this.#world = world;
    this.#budget = budget;
  }

  #run(graph: Graph, question: number, fresh: boolean): Acted[] {
    const conversation = [{ role: 'user' as const, content: this.#rows[question]!.question }];
    const said: Acted[] = [];
    for (const { agent, after } of graph) {
      const { system } = this.#world.agents.find(({ name }) => name === agent) ?? EXIT;
      const inputs = after.map((i) => said[i]!);
      const user = buildNodeMessages(system, conversation, inputs).at(-1)!.content as string;
      let acted = fresh ? undefined : this.#answers.get(agent + user);
      if (!acted) {
        this.#made++;
        acted = { agent, ...act(this.#world, system, user)! };
        if (!fresh) this.#answers.set(agent + user, acted);
      }
      said.push(acted);
    }
    return said;
  }

  async scoreGraphs(graphs: Graph[], questions: number[]): Promise<Trial[][]> {
    return graphs.map((graph) =>
      questions.map((question) => {
        const said = this.#run(graph, question, false);
        const score = computeMatchScore('number', said.at(-1)!.text, this.#rows[question]!.answer);
        return { score, tokens: sum(said.map(({ text }) => estimateTokens(text))) };
      }),
    );
  }

  async timeGraphs(graphs: Graph[], questions: number[]): Promise<number[][][]> {
    this.timed = graphs;
    return graphs.map((graph) => questions.map((question) => this.#run(graph, question, true).map(({ ms }) => ms)));
  }

  getRequestCounts(): { made: number; left: number } {
    return { made: this.#made, left: this.#budget - this.#made };
  }

  setStage(): void {}
}

/** A graph's expected score and its makespan at the agents' true median times. No agent may appear twice. */
export function computeTrueOutcome(world: World, graph: Graph): { score: number; ms: number } {
  const upstream: Set<string>[] = [];
  const able = new Set<string>();
  for (const { agent, after } of graph) {
    const shown = new Set(after.flatMap((i) => [graph[i]!.agent, ...upstream[i]!]));
    const needs = world.agents.find(({ name }) => name === agent)?.needs;
    if (!needs || shown.has(needs)) able.add(agent);
    upstream.push(shown);
  }
  const times = Object.fromEntries([...world.agents, EXIT].map(({ name, ms }) => [name, ms]));
  return { score: expectedScore(world, able), ms: computeMakespan(graph, times) };
}

/**
 * The least makespan of any graph that scores `floor` or more. A score depends only on which agents can make their
 * findings, and the fastest graph for such a set has just the edges that they need, so every set is tried.
 */
export function findBestAcceptableMs(world: World, floor: number): number {
  let best = Infinity;
  for (let set = 0; set < 2 ** world.agents.length; set++) {
    const chosen = world.agents.filter((_, i) => set & (1 << i));
    const nodes = chosen.map(({ name, needs }) => {
      const input = chosen.findIndex((other) => other.name === needs);
      return { name, agent: name, after: input < 0 ? [] : [input] };
    });
    const { score, ms } = computeTrueOutcome(world, [
      ...nodes,
      { name: 'exit', agent: EXIT.name, after: [...nodes.keys()] },
    ]);
    if (score >= floor - 1e-9) best = Math.min(best, ms);
  }
  return best;
}
