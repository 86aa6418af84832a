import { describe, expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import { sortTopologically } from '../../agents/workflow/dag.ts';
import { Random } from '../../common/random.ts';
import { Dataset } from './dataset.ts';
import type { GraphExecutor } from './graph-executor.ts';
import {
  applyEdit,
  applyRandomEdits,
  buildChain,
  computeGraphKey,
  computeMakespan,
  listEdits,
  permute,
  removeNode,
  rewire,
  toDag,
} from './graph.ts';
import { runBeamSearch, Search } from './search.ts';

const AGENTS = ['a', 'b', 'c', 'd', 'e'];
const NO_PINNED_NODES = new Set();
const assertProperty = (...parts) => fc.assert(fc.property(...parts), { seed: 1, numRuns: 200 });

const graphs = fc
  .array(fc.tuple(fc.constantFrom(...AGENTS), fc.nat(511), fc.boolean()), { minLength: 1, maxLength: 9, size: 'max' })
  .map((generated) => {
    const nodes = generated.map(([agent, bits], i) => ({
      name: `n${i}`,
      agent,
      after: [...Array(i).keys()].filter((j) => bits & (1 << j)),
    }));
    const exitInputs = [...nodes.keys()].filter(
      (i) => generated[i][2] || !nodes.some(({ after }) => after.includes(i)),
    );
    return [...nodes, { name: 'exit', agent: 'a', after: exitInputs }];
  });
const latencies = fc.record(Object.fromEntries(AGENTS.map((agent) => [agent, fc.integer({ min: 1, max: 999 })])));

/** Returns "u>v" for each pair of nodes connected by a path. */
function listPaths(graph) {
  const ancestors = [];
  for (const { after } of graph) ancestors.push(new Set(after.flatMap((i) => [i, ...ancestors[i]])));
  return ancestors.flatMap((set, v) => [...set].map((u) => `${graph[u].name}>${graph[v].name}`)).sort();
}
const listEdges = (graph) => graph.flatMap(({ name, after }) => after.map((i) => `${graph[i].name}>${name}`)).sort();

describe("the paper's theorems", () => {
  test('3.4: an edit keeps every path but those of the removed node, or the rewired pair', () =>
    assertProperty(graphs, (graph) => {
      for (const edit of listEdits(graph, NO_PINNED_NODES)) {
        const isUnaffected = (path) =>
          'remove' in edit
            ? !path.split('>').includes(graph[edit.remove].name)
            : path !== `${graph[edit.from].name}>${graph[edit.to].name}`;
        expect(listPaths(applyEdit(graph, edit)).filter(isUnaffected).join()).toBe(
          listPaths(graph).filter(isUnaffected).join(),
        );
      }
    }));

  test('3.5: no edit lengthens the makespan', () =>
    assertProperty(graphs, latencies, (graph, latenciesMs) =>
      listEdits(graph, NO_PINNED_NODES).every(
        (edit) => computeMakespan(applyEdit(graph, edit), latenciesMs) <= computeMakespan(graph, latenciesMs),
      ),
    ));

  // Appendix A.3 iterates from the end. A rewire also gives `to` the inputs of `from`, which later iterations remove.
  test('3.6: permutation, removal and rewiring turn any chain into any transitively reduced DAG', () =>
    assertProperty(graphs, fc.nat(), (generated, seed) => {
      const reachablePairs = listPaths(generated);
      const target = generated.map((node) => ({
        ...node,
        after: node.after.filter((i) => !node.after.some((k) => reachablePairs.includes(`n${i}>n${k}`))),
      }));
      const names = [...target.slice(0, -1).map(({ name }) => name), 'spare'];
      const shuffled = new Random(seed).shuffle(names);
      const order = names.map((name) => shuffled.indexOf(name));
      let graph = removeNode(permute(buildChain(shuffled, 'a'), order), names.length - 1);
      for (let from = graph.length - 2; from >= 0; from--)
        for (let to = from + 1; to < graph.length; to++)
          if (graph[to].after.includes(from) && !target[to].after.includes(from)) graph = rewire(graph, from, to);
      expect(listEdges(graph)).toEqual(listEdges(target));
    }));
});

test('edits disconnect no node, and keep pinned nodes and their order', () =>
  assertProperty(graphs, fc.nat(511), fc.nat(), (graph, bits, seed) => {
    const pinned = new Set(graph.filter((_, i) => i < graph.length - 1 && bits & (1 << i)).map(({ name }) => name));
    const edited = applyRandomEdits(graph, 12, (current) => listEdits(current, pinned), new Random(seed));
    const listPinnedPaths = (source) =>
      listPaths(source).filter((path) => path.split('>').every((name) => pinned.has(name)));
    expect(listPinnedPaths(edited)).toEqual(listPinnedPaths(graph));
    expect(edited.filter(({ name }) => pinned.has(name))).toHaveLength(pinned.size);
    const agents = AGENTS.map((name) => ({ name }));
    expect(computeGraphKey(sortTopologically(toDag(edited, pinned), agents))).toBe(computeGraphKey(edited));
  }));

test('two nodes of one agent are never rewired', () => {
  const repeatedAgentGraph = buildChain(['a', 'b'], 'c').with(1, { name: 'again', agent: 'a', after: [0] });
  expect(listEdits(repeatedAgentGraph, NO_PINNED_NODES)).toEqual([{ remove: 0 }, { remove: 1 }]);
});

test('a key ignores names and order, and distinguishes duplicate nodes', () => {
  const buildFanIn = (...agents) => [
    ...agents.map((agent, i) => ({ name: `n${i}`, agent, after: [] })),
    { name: 'exit', agent: 'e', after: [...agents.keys()] },
  ];
  expect(computeGraphKey(buildFanIn('a', 'b'))).toBe(computeGraphKey(buildFanIn('b', 'a')));
  expect(
    new Set(
      [buildFanIn('a'), buildFanIn('a', 'a'), buildFanIn('a', 'b'), buildChain(['a', 'b'], 'e')].map(computeGraphKey),
    ).size,
  ).toBe(4);
});

describe('the beam search', () => {
  const latenciesMs = { a: 5, b: 5, c: 5, d: 5, e: 1 };
  const runSearch = (executors, gain = 0) =>
    runBeamSearch(
      buildChain(['a', 'b', 'c', 'd'], 'e'),
      11,
      {
        listEdits: (graph) => listEdits(graph, NO_PINNED_NODES),
        computeMakespan: (graph) => computeMakespan(graph, latenciesMs, executors),
      },
      {
        evaluator: {
          predictScores: (candidates) => candidates.map(({ length }) => length),
          computeRewiringGains: () => () => gain,
        },
        minScore: 5,
        maxRewireLoss: 0,
        isAccepted: () => undefined,
      },
    );

  test('crosses plateaus to the fastest graph that scores enough, with no duplicates', () => {
    const beam = runSearch();
    expect([beam[0].makespan, beam[0].graph.length]).toEqual([6, 5]);
    expect(new Set(beam.map(({ key }) => key)).size).toBe(32);
  });

  test('respects the executor limit', () =>
    expect([1, 2].map((executors) => runSearch(executors)[0].makespan)).toEqual([21, 11]));
  test('skips rewires with a negative first-order gain', () => expect(runSearch(undefined, -1)).toHaveLength(1));
});

test('the search keeps a node whose removal is significantly worse, although the loss is within its tolerance', async () => {
  // Without the checker, 1 question in 20 is answered wrongly.
  const getScore = (graph, question) => Number(question % 20 > 0 || graph.some(({ agent }) => agent === 'checker'));
  const executor: Partial<GraphExecutor> = {
    scoringRequestCount: 0,
    scoreGraphs: async (graphs, questions) =>
      graphs.map((graph) => questions.map((question) => ({ score: getScore(graph, question), tokens: 1 }))),
  };
  const { graphs } = await new Search({
    original: buildChain(['planner', 'checker'], 'exit'),
    depth: 4,
    margin: 0.1,
    questions: 200,
    space: {
      listEdits: (graph) => listEdits(graph, new Set()),
      computeMakespan: (graph) => computeMakespan(graph, { planner: 500, checker: 100, exit: 100 }),
    },
    dataset: new Dataset(executor, () => Infinity),
    evaluator: {
      predictScores: (candidates) => candidates.map(() => 0),
      computeRewiringGains: () => () => 0,
      train: () => {},
    },
    random: new Random(1),
    onRound: () => {},
  }).run();
  expect(graphs[0].map(({ agent }) => agent)).toEqual(['checker', 'exit']);
});
