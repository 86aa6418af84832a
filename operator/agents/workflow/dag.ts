import { ValidationError } from '../../api/errors.ts';
import type { Dag, GraphAgent, Workflow } from '../../api/v1alpha1/graph.ts';
import type { Message } from '../../llm/messages.ts';

/** One node of a graph, which makes one model request. */
export interface GraphNode {
  name: string;
  agent: string;
  /** The indexes of the nodes whose outputs it receives. */
  after: number[];
}

/** Returns each node after its inputs, with the exit last. Throws a ValidationError if the graph is invalid. */
export function sortTopologically({ nodes, exit }: Dag, agents: Pick<GraphAgent, 'name'>[]): GraphNode[] {
  const createGraphError = (message: string): Error => new ValidationError('InvalidGraph', message);
  const sortedNodes: GraphNode[] = [];
  const indexByName = new Map<string, number>();

  const visitNode = (name: string, agent: string, after: string[], path: string[]): number => {
    if (!agents.some((candidate) => candidate.name === agent))
      throw createGraphError(`"${name}" calls the agent "${agent}", which is not among agents.`);
    const inputs = [...new Set(after)].map((input) => {
      const node = nodes.find((candidate) => candidate.name === input);
      if (!node) throw createGraphError(`"${name}" comes after "${input}", which is not among nodes.`);
      if (path.includes(input))
        throw createGraphError(
          `The nodes form a cycle: ${[...path.slice(path.indexOf(input)), input].join(' after ')}.`,
        );
      if (!indexByName.has(input))
        indexByName.set(input, visitNode(input, node.agent, node.after ?? [], [...path, input]));
      return indexByName.get(input)!;
    });
    return sortedNodes.push({ name, agent, after: inputs }) - 1;
  };

  const sinkNames = nodes
    .filter(({ name }) => !nodes.some(({ after }) => after?.includes(name)))
    .map(({ name }) => name);
  for (const { name, agent, after = [] } of nodes)
    if (!indexByName.has(name)) indexByName.set(name, visitNode(name, agent, after, [name]));
  const unusedName = sinkNames.find((name) => exit.after && !exit.after.includes(name));
  if (unusedName)
    throw createGraphError(`Nothing reads the output of node "${unusedName}". Add it to exit.after, or remove it.`);
  visitNode('exit', exit.agent, exit.after ?? sinkNames, []);
  return sortedNodes;
}

/** For each node, the latency of the longest path from its start to the end of the exit. */
export function computeBottomLevels(sortedNodes: GraphNode[], latenciesMs: Record<string, number> = {}): number[] {
  const levels = sortedNodes.map(() => 0);
  for (let i = sortedNodes.length - 1; i >= 0; i--) {
    levels[i]! += latenciesMs[sortedNodes[i]!.agent] ?? 1;
    for (const input of sortedNodes[i]!.after) levels[input] = Math.max(levels[input]!, levels[i]!);
  }
  return levels;
}

export interface NodeOutput {
  agent: string;
  text: string;
}

/** Inputs are labeled and ordered by agent, so that graphs that differ only in node names share cache keys. */
export function buildNodeMessages(system: string, conversation: Message[], inputs: NodeOutput[]): Message[] {
  const sortedInputs = inputs.toSorted((a, b) =>
    a.agent === b.agent ? (a.text < b.text ? -1 : 1) : a.agent < b.agent ? -1 : 1,
  );
  const inputSections = sortedInputs.map(({ agent, text }) => `\n\n## Answer from ${agent}\n${text}`).join('');
  const query = conversation.at(-1)!;
  return [
    { role: 'system', content: system },
    ...conversation.slice(0, -1),
    { role: 'user', content: `${query.content as string}${inputSections}` },
  ];
}

/**
 * Starts each node as soon as its inputs are complete. Under an `executors` limit, the highest bottom level goes
 * first (HLFET). Resolves to every node's result, or rejects with the first failure and starts no more nodes.
 */
export function runNodes<T>(
  sortedNodes: GraphNode[],
  { executors = Infinity, latenciesMs }: Pick<Workflow, 'executors' | 'latenciesMs'>,
  runNode: (node: GraphNode, inputs: T[], isExit: boolean) => Promise<T>,
): Promise<T[]> {
  const levels = computeBottomLevels(sortedNodes, latenciesMs);
  const pendingIndexes = new Set([...sortedNodes.keys()].sort((a, b) => levels[b]! - levels[a]!));
  const results = new Map<number, T>();
  let runningCount = 0;

  return new Promise((resolve, reject) => {
    const startReadyNodes = (): void => {
      if (results.size === sortedNodes.length) return resolve(sortedNodes.map((_, i) => results.get(i)!));
      for (const i of pendingIndexes) {
        const node = sortedNodes[i]!;
        if (runningCount >= executors || !node.after.every((input) => results.has(input))) continue;
        pendingIndexes.delete(i);
        runningCount++;
        runNode(
          node,
          node.after.map((input) => results.get(input)!),
          i === sortedNodes.length - 1,
        ).then(
          (result) => {
            runningCount--;
            results.set(i, result);
            startReadyNodes();
          },
          (error: Error) => {
            pendingIndexes.clear();
            reject(error);
          },
        );
      }
    };
    startReadyNodes();
  });
}

export interface ScheduledInterval {
  startMs: number;
  endMs: number;
}

/** When each node would run, given `latenciesMs` by agent. The last interval's `endMs` is the makespan. */
export function simulateSchedule(
  sortedNodes: GraphNode[],
  latenciesMs: Record<string, number>,
  executors: number = Infinity,
): ScheduledInterval[] {
  const levels = computeBottomLevels(sortedNodes, latenciesMs);
  const order = [...sortedNodes.keys()].sort((a, b) => levels[b]! - levels[a]!);
  const intervals: ScheduledInterval[] = [];
  for (let nowMs = 0, scheduledCount = 0; scheduledCount < sortedNodes.length;) {
    const previousCount = scheduledCount;
    for (const i of order) {
      if (intervals[i] || !sortedNodes[i]!.after.every((input) => intervals[input] && intervals[input].endMs <= nowMs))
        continue;
      if (intervals.filter(({ endMs }) => endMs > nowMs).length >= executors) break;
      intervals[i] = { startMs: nowMs, endMs: nowMs + (latenciesMs[sortedNodes[i]!.agent] ?? 1) };
      scheduledCount++;
    }
    // A node with zero latency makes its successors ready at once, so `nowMs` advances only if no node could start.
    if (scheduledCount === previousCount)
      nowMs = Math.min(...intervals.flatMap(({ endMs }) => (endMs > nowMs ? [endMs] : [])));
  }
  return intervals;
}
