// Bottom-up summaries with long-tailed latencies: apwa against the critical path, a level-by-level run and peers.
import { mkdtempDisposable } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { extractPrompt } from '../hack/sim/answer.ts';
import type { SimStats } from '../hack/sim/options.ts';
import { drawLatencyMs } from '../hack/sim/random.ts';
import type { Work } from './clients/work.ts';
import { runApwa, runLoop } from './harness/contenders.ts';
import { atLeast, type Measured, median, rounded, settings } from './harness/measure.ts';
import { choosePeers, reportFailure, runPeer, warmUp } from './harness/peers.ts';
import { spawnSim } from './harness/sim.ts';
import { buildTreeManifests, foldTree, leaves, levels, NODE_NAME, writeLeaves } from './harness/tree.ts';
import { manifests, writeRows } from './harness/workload.ts';

type Run = (work: Work) => Promise<Measured>;

const flags = settings({ ample: 4096, short: 128, scale: 1, seed: 1, stagger: 20, peers: '', cap: 300 });
const { ample, short, scale, seed, stagger, cap } = flags;
const options = { seed, latency: { median: 2000 / scale, p99: 20_000 / scale }, latencyKey: NODE_NAME, log: true };
const getSeconds = (name: string): number => drawLatencyMs(name, options) / 1000;
const latencies = foldTree(getSeconds);
const sum = (values: number[]): number => values.reduce((total, value) => total + value, 0);
const criticalPath = foldTree((name, children) => getSeconds(name) + Math.max(0, ...children)).at(-1)![0]!;

await using directory = await mkdtempDisposable(join(tmpdir(), 'apwa-bench-'));
const input = join(directory.path, 'tickets.jsonl');
const peers = await warmUp(choosePeers(flags.peers), input);

/** All that `apwa run` takes for one row that is answered at once. */
async function measureStartUp(): Promise<number> {
  using sim = await spawnSim({});
  await writeRows(input, 1);
  const times = [];
  for (let round = 0; round < 3; round++) times.push((await runApwa(manifests(sim.url, 1), input, 1)).seconds);
  return median(times);
}
const startUp = await measureStartUp();
await writeLeaves(input);

/** When each node was answered, by level. Throws if one was asked before its children were answered. */
function getFinishTimes(log: SimStats['log'], start: number): number[][] {
  const asked = new Map(
    log.map(({ at, body }) => [extractPrompt(body).lastUser.match(NODE_NAME)?.[0], (at - start) / 1000]),
  );
  const timerSlack = 0.005;
  return foldTree((name, children) => {
    const at = asked.get(name);
    if (at === undefined || at + timerSlack < Math.max(...children)) throw new Error(`${name} was not asked in turn.`);
    return at + getSeconds(name);
  });
}

const computeBoundAt = (concurrency: number): number => Math.max(criticalPath, sum(latencies.flat()) / concurrency);

/** Each contender has an endpoint of its own, and all draw the same latencies. */
async function measure(run: Run, concurrency: number): Promise<object> {
  using sim = await spawnSim(options);
  const result = await sim.observe(latencies.flat().length, () => run({ url: sim.url, concurrency, input, levels }));
  const [, sections, chapters] = result.stopped ? [] : getFinishTimes(result.log, result.startedAt);
  return {
    seconds: atLeast(result.seconds, result),
    '/ (bound + start-up)': atLeast(result.seconds / (computeBoundAt(concurrency) + startUp), result),
    'first section s': sections && rounded(Math.min(...sections), 1),
    'median section s': sections && rounded(median(sections), 1),
    'median chapter s': chapters && rounded(median(chapters), 1),
    'peak MiB': Math.round(result.peakMiB),
    'peak in flight': result.peakInFlight,
    requests: result.requests,
  };
}

const ours: [string, Run][] = [
  ['apwa run', ({ url, concurrency }) => runApwa(buildTreeManifests(url, concurrency), input, 1)],
  ['level by level, bare undici', (work) => runLoop('undici', work)],
];
const theirs = peers.map((peer): [string, Run] => [peer.name, (work) => runPeer(peer, work, 1, cap)]);
const cases = [
  { concurrency: short, contenders: ours, rows: [] as Promise<[string, object | undefined]>[] },
  { concurrency: ample, contenders: [...ours, ...theirs], rows: [] },
];

console.log(`tree: ${[leaves, ...levels].map(({ length }) => length).join(', ')} calls to a simulated endpoint.`);
console.log(`Median ${2 / scale} s, p99 ${20 / scale} s, seed ${seed}. apwa's start-up: ${rounded(startUp)} s.`);
const slowestOfEach = sum(latencies.map((level) => Math.max(...level)));
console.log(`Critical path: ${rounded(criticalPath)} s. The slowest call of each level: ${rounded(slowestOfEach)} s.`);
for (const { concurrency, contenders, rows } of cases) {
  for (const [name, run] of contenders) {
    const figures = measure(run, concurrency).catch((error) => reportFailure(name, error));
    rows.push(figures.then((row) => [name, row]));
    // A contender mostly sleeps once its leaves are sent, so the next need not wait for its end.
    await Promise.race([figures, sleep(stagger * 1000, undefined, { ref: false })]);
  }
}
for (const { concurrency, rows } of cases) {
  console.log(`Concurrency ${concurrency}. No run can take less than ${rounded(computeBoundAt(concurrency))} s.`);
  console.table(Object.fromEntries((await Promise.all(rows)).filter(([, row]) => row)));
}
