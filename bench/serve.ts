// One query at a time through uneven DAGs: what `apwa serve` and LangGraph JS add to the critical path.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdtempDisposable, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { clients } from './clients/work.ts';
import { median, rounded, settings } from './harness/measure.ts';
import { bundleLangGraph, choosePeers } from './harness/peers.ts';
import { spawnSim } from './harness/sim.ts';
import { buildModelManifest, manifest } from './harness/workload.ts';

/** Each request's milliseconds, then the requests that it waits for. Inputs come first, and the exit last. */
type Dag = Record<string, [number, ...string[]]>;

const DAGS: Record<string, Dag> = {
  chain: { a: [40], b: [90, 'a'], c: [20, 'b'], exit: [50, 'c'] },
  'slow call beside a chain': { a: [200], b: [40], c: [70, 'b'], d: [60, 'c'], exit: [40, 'a', 'd'] },
  'crossed branches': { a: [150], b: [30], c: [30, 'a'], d: [150, 'b'], e: [60, 'a', 'b'], exit: [40, 'c', 'd', 'e'] },
  'eleven calls': {
    a: [30],
    b: [120],
    c: [60],
    d: [110, 'a'],
    e: [20, 'b'],
    f: [40, 'a', 'c'],
    g: [30, 'd', 'e'],
    h: [100, 'f'],
    i: [50, 'e'],
    j: [20, 'g', 'i'],
    exit: [40, 'h', 'j'],
  },
};
const CONCURRENCY = 64;

const { queries, warmup, peers } = settings({ queries: 31, warmup: 10, peers: '' });
await using directory = await mkdtempDisposable(join(tmpdir(), 'apwa-bench-'));
const withLangGraph = choosePeers(peers).some(({ id }) => id === 'langgraph');
const langGraph = withLangGraph && (await bundleLangGraph('serve.mjs', directory.path));

/** The milliseconds of each query, which is one request for each system prompt in turn. */
async function timeQueries(url: string, systems: (string | undefined)[]): Promise<number[]> {
  const call = await clients.undici({ url, concurrency: 1 });
  const times = [];
  for (let query = 0; query < warmup + queries; query++) {
    const content = `Question ${query}.`;
    const start = performance.now();
    for (const system of systems) {
      const told = system ? [{ role: 'system' as const, content: system }] : [];
      const reply = await call({ model: 'graph', messages: [...told, { role: 'user', content }] });
      if (!reply.choices?.[0]?.message.content?.includes(content))
        throw new Error(`Bad reply: ${JSON.stringify(reply)}`);
    }
    times.push(performance.now() - start);
  }
  return times.slice(warmup);
}

/** Queries the server that Node starts with `args`. */
async function timeServer(args: string[]): Promise<number[]> {
  using server = spawn(process.execPath, args, { stdio: ['ignore', 'ignore', 'pipe'] });
  const said = `${(await once(server.stderr, 'data'))[0]}`;
  const url = /http:\S+\/v1/.exec(said)?.[0];
  if (!url) throw new Error(`${args[0]} did not start: ${said}`);
  return await timeQueries(url, [undefined]);
}

const computePathLength = (dag: Dag, path: string[]): number => path.reduce((sum, name) => sum + dag[name]![0], 0);

function criticalPath(dag: Dag, name: string = 'exit'): string[] {
  const [, ...after] = dag[name]!;
  const paths = after
    .map((input) => criticalPath(dag, input))
    .sort((a, b) => computePathLength(dag, b) - computePathLength(dag, a));
  return [...(paths[0] ?? []), name];
}

console.log(`serve: a simulated endpoint, ${queries} queries after ${warmup} to warm up, timed at the client.`);
const table: object[] = [];
for (const [title, dag] of Object.entries(DAGS)) {
  const calls = Object.entries(dag).map(([name, [ms, ...after]]) => ({ name, ms, after, system: `You are ${name}.` }));
  const path = criticalPath(dag);
  using sim = await spawnSim({ rules: calls.map(({ system, ms }) => ({ contains: system, action: 'delay', ms })) });
  const file = join(directory.path, 'graph.yaml');
  const graph = manifest('WorkflowGraph', 'graph', {
    model: 'simulated',
    agents: calls.map(({ name, system }) => ({ name, system })),
    nodes: calls.slice(0, -1).map(({ name, after }) => ({ name, agent: name, after })),
    exit: { agent: 'exit', after: calls.at(-1)!.after },
  });
  await writeFile(file, buildModelManifest(sim.url, CONCURRENCY) + graph);

  const servers = new Map([
    ['apwa serve', ['dist/apwa.js', 'serve', '-f', file, '--port', '0', '--state', directory.path]],
  ]);
  for (const api of langGraph ? ['StateGraph', 'tasks'] : []) {
    servers.set(`LangGraph JS, ${api}`, [
      `${langGraph}`,
      api,
      JSON.stringify({ url: sim.url, concurrency: CONCURRENCY, calls }),
    ]);
  }
  const note = (server: string, times: number[]): void =>
    void table.push({
      DAG: title,
      server,
      'critical path ms': computePathLength(dag, path),
      'median beyond': rounded(median(times) - computePathLength(dag, path), 1),
      'worst beyond': rounded(Math.max(...times) - computePathLength(dag, path), 1),
    });
  const systems = path.map((name) => calls.find((call) => call.name === name)!.system);
  note("none: the client makes the path's calls", await timeQueries(sim.url, systems));
  for (const [server, args] of servers) {
    const seen = await sim.observe(calls.length * (warmup + queries), async () => ({ times: await timeServer(args) }));
    note(server, seen.times);
  }
}
console.table(table);
