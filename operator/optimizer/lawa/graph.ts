import { computeBottomLevels, type GraphNode, simulateSchedule } from '../../agents/workflow/dag.ts';
import type { Dag } from '../../api/v1alpha1/graph.ts';
import { Random } from '../../common/random.ts';

/** Nodes in topological order, with the exit last. Every node receives the query, so there is no entry node. */
export type Graph = GraphNode[];

export type Edit = { remove: number } | { from: number; to: number };

const mergeIndices = (a: number[], b: number[]): number[] => [...new Set([...a, ...b])].sort((x, y) => x - y);

/** Definition 3.2: the node's successors read its inputs instead. */
export function removeNode(graph: Graph, nodeIndex: number): Graph {
  return graph.toSpliced(nodeIndex, 1).map((node, i) => {
    if (i < nodeIndex) return node;
    const inputs = node.after.includes(nodeIndex) ? mergeIndices(node.after, graph[nodeIndex]!.after) : node.after;
    return {
      ...node,
      after: inputs.filter((input) => input !== nodeIndex).map((input) => input - Number(input > nodeIndex)),
    };
  });
}

/** Definition 3.1: `to` reads the inputs of `from` instead of its output, and the successors of `to` read both. */
export function rewire(graph: Graph, from: number, to: number): Graph {
  return graph.map((node, i) => {
    if (i === to)
      return { ...node, after: mergeIndices(node.after, graph[from]!.after).filter((input) => input !== from) };
    return node.after.includes(to) ? { ...node, after: mergeIndices(node.after, [from]) } : node;
  });
}

/** Definition 3.3: the same edges, with node `order[i]` at index i. The exit stays last. */
export function permute(graph: Graph, order: number[]): Graph {
  return graph.map(({ after }, i) => ({ ...graph[order[i] ?? i]!, after }));
}

export function applyEdit(graph: Graph, edit: Edit): Graph {
  return 'remove' in edit ? removeNode(graph, edit.remove) : rewire(graph, edit.from, edit.to);
}

/**
 * Lists the allowed edits. Rewiring an edge to the exit would disconnect a node. A rewire changes the order of its two
 * nodes only, so excluding edges between pinned nodes preserves the order of all pinned nodes.
 */
export function listEdits(graph: Graph, pinned: ReadonlySet<string>): Edit[] {
  return graph.slice(0, -1).flatMap(({ name, agent, after }, to) => {
    const rewirableInputs = after.filter(
      (i) => graph[i]!.agent !== agent && !(pinned.has(name) && pinned.has(graph[i]!.name)),
    );
    return [...(pinned.has(name) ? [] : [{ remove: to }]), ...rewirableInputs.map((from) => ({ from, to }))];
  });
}

/** Applies up to `editCount` edits, each drawn from `getEdits`. */
export function applyRandomEdits(
  graph: Graph,
  editCount: number,
  getEdits: (graph: Graph) => Edit[],
  random: Random,
): Graph {
  const edits = editCount > 0 ? getEdits(graph) : [];
  if (!edits.length) return graph;
  // A dense graph has many more edges than nodes, so the kind is drawn first.
  const isRemoval = random.next() < 0.5;
  const editsOfKind = edits.filter((edit) => 'remove' in edit === isRemoval);
  return applyRandomEdits(
    applyEdit(graph, random.pick(editsOfKind.length ? editsOfKind : edits)),
    editCount - 1,
    getEdits,
    random,
  );
}

export function buildChain(agents: string[], exit: string): Graph {
  const nodes = [...agents.map((agent) => ({ name: agent, agent })), { name: 'exit', agent: exit }];
  return nodes.map((node, i) => ({ ...node, after: i ? [i - 1] : [] }));
}

function hashText(text: string): string {
  let [high, low] = [0x811c9dc5, 0x1b873593];
  for (let i = 0; i < text.length; i++) {
    high = Math.imul(high ^ text.charCodeAt(i), 0x01000193);
    low = Math.imul((low << 5) | (low >>> 27), 0x85ebca6b) ^ high;
  }
  return `${(high >>> 0).toString(36)}.${(low >>> 0).toString(36)}`;
}

/** Hashes each node's agent and inputs, ignoring its name and index. Duplicates in one graph get a distinct suffix. */
export function computeNodeIdentities(graph: Graph): string[] {
  const ids: string[] = [];
  for (const { agent, after } of graph) {
    const inputs = after.map((input) => ids[input]!).sort();
    let id = hashText(`${agent}(${inputs.join()})`);
    while (ids.includes(id)) id += '+';
    ids.push(id);
  }
  return ids;
}

/** Returns a key that is equal for graphs that make the same requests. */
export function computeGraphKey(graph: Graph): string {
  return computeNodeIdentities(graph).at(-1)!;
}

/** Equation 1, or the length of the HLFET schedule if executors are limited. */
export function computeMakespan(graph: Graph, latenciesMs: Record<string, number>, executors?: number): number {
  return executors
    ? simulateSchedule(graph, latenciesMs, executors).at(-1)!.endMs
    : Math.max(...computeBottomLevels(graph, latenciesMs));
}

/** Counts the pairs of nodes that are connected by a path. */
export function countOrderedPairs(graph: Graph): number {
  // A bit for each node, of which there are at most 32.
  const ancestorBits: number[] = [];
  let pairCount = 0;
  for (const { after } of graph) {
    ancestorBits.push(after.reduce((bits, input) => bits | (1 << input) | ancestorBits[input]!, 0));
    for (let bits = ancestorBits.at(-1)!; bits; bits &= bits - 1) pairCount++;
  }
  return pairCount;
}

const getInputNames = (graph: Graph, { after }: GraphNode): string[] => after.map((input) => graph[input]!.name);

export function toDag(graph: Graph, pinned: ReadonlySet<string>): Dag {
  const exit = graph.at(-1)!;
  const nodes = graph.slice(0, -1).map((node) => ({
    name: node.name,
    agent: node.agent,
    ...(node.after.length ? { after: getInputNames(graph, node) } : {}),
    ...(pinned.has(node.name) ? { pinned: true } : {}),
  }));
  return { nodes, exit: { agent: exit.agent, after: getInputNames(graph, exit) } };
}

/** Describes the differences between `original` and `edited`, one line per node. */
export function describeEdits(original: Graph, edited: Graph): string[] {
  const formatInputs = (graph: Graph, node: GraphNode): string =>
    getInputNames(graph, node).sort().join(', ') || 'the query alone';
  return original.flatMap((node, i) => {
    const editedNode =
      i === original.length - 1 ? edited.at(-1) : edited.slice(0, -1).find(({ name }) => name === node.name);
    if (!editedNode) return [`Remove ${node.name}.`];
    const [before, after] = [formatInputs(original, node), formatInputs(edited, editedNode)];
    return before === after ? [] : [`Let ${node.name} read ${after} instead of ${before}.`];
  });
}
