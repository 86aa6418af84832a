// `Send` fans out. A tree is a subgraph for each group, since one graph would wait for every level as a whole.
// Nodes call bare undici or the SDK, which are both lighter than ChatOpenAI, and there is no checkpointer.
import { writeFile } from 'node:fs/promises';
import { Annotation, Send, START, StateGraph } from '@langchain/langgraph';
import { extractOutput, clients, buildGroupPrompt, readWork } from '../../clients/work.ts';
import { buildRequest } from '../../harness/workload.ts';

const work = await readWork(process.argv[2]);
const call = await clients[work.variant](work);
const levels = [work.texts, ...work.levels];

async function solve({ depth, at }) {
  const node = levels[depth][at];
  const prompt = depth === 0 ? node : buildGroupPrompt(node.name, await solveAll(depth - 1, node.children));
  return { answers: [extractOutput(await call(buildRequest(prompt)))] };
}

const append = (all, more) => (all.push(...more), all);
const State = Annotation.Root({ nodes: Annotation(), answers: Annotation({ reducer: append, default: () => [] }) });
const graph = new StateGraph(State)
  .addNode('solve', solve)
  .addConditionalEdges(START, ({ nodes }) => nodes.map((node) => new Send('solve', node)))
  .compile();

async function solveAll(depth, positions) {
  const nodes = positions.map((at) => ({ depth, at }));
  return (await graph.invoke({ nodes }, { maxConcurrency: work.concurrency })).answers;
}

// One invocation with thousands of Sends is far slower than many small ones side by side.
const BATCH = 32;
const positions = levels.at(-1).keys();
const answers = [];
await Promise.all(
  Array.from({ length: Math.ceil(work.concurrency / BATCH) }, async () => {
    for (let batch; (batch = positions.take(BATCH).toArray()).length > 0;) {
      answers.push(...(await solveAll(levels.length - 1, batch)));
    }
  }),
);
await writeFile('answers.jsonl', answers.map((answer) => `${JSON.stringify(answer)}\n`).join(''));
