// One request per row: the built `apwa run`, with durable results, against loops that store nothing and against peers.
import { mkdtempDisposable } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import type { SimStats } from '../hack/sim/options.ts';
import { runApwa, runLoop } from './harness/contenders.ts';
import { atLeast, type Measured, rounded, settings } from './harness/measure.ts';
import { choosePeers, reportFailure, runPeer, warmUp } from './harness/peers.ts';
import { spawnSim } from './harness/sim.ts';
import { manifests, writeRows } from './harness/workload.ts';

interface Contender {
  name: string;
  run: () => Promise<Measured>;
  results: (Measured & SimStats)[];
}

const flags = settings({ rows: 40_960, concurrency: 2048, latency: 200, rounds: 3, peers: '', cap: 60 });
const { rows, concurrency, latency, rounds, cap } = flags;
using sim = await spawnSim({ latency });
await using directory = await mkdtempDisposable(join(tmpdir(), 'apwa-bench-'));
const work = { url: sim.url, concurrency, input: join(directory.path, 'tickets.jsonl'), levels: [] };
const chosen = await warmUp(choosePeers(flags.peers), work.input);

console.log(`flat: ${rows} rows, concurrency ${concurrency}, a simulated endpoint at ${latency} ms.`);
console.log(
  `Whole processes, taking turns; the median of ${rounds}. A peer that needs over ${cap} s is stopped, and not run again.`,
);
// Warms the endpoint up, so that the first contender does not pay for that, and gives apwa the run that peers have had.
await writeRows(work.input, concurrency * 4);
await runLoop('undici', work);
await runApwa(manifests(sim.url, concurrency), work.input, concurrency * 4);
await writeRows(work.input, rows);

const apwaResult = Object.entries({
  'apwa run': () => runApwa(manifests(sim.url, concurrency), work.input, rows),
  'openai SDK, default fetch': () => runLoop('sdk', work),
  'openai SDK, pooled undici fetch': () => runLoop('pooled', work),
  'bare undici': () => runLoop('undici', work),
}).map(([name, run]): Contender => ({ name, run, results: [] }));
let peers = chosen.map((peer): Contender => ({
  name: peer.name,
  run: () => runPeer(peer, work, rows, cap),
  results: [],
}));
for (let round = 0; round < rounds; round++) {
  for (const { run, results } of apwaResult) results.push(await sim.observe(rows, run));
  for (const { name, run, results } of peers.filter((peer) => !peer.results.at(-1)?.stopped)) {
    const result = await sim.observe(rows, run).catch((error) => reportFailure(name, error));
    if (result) results.push(result);
  }
  peers = peers.filter(({ results }) => results.length);
}
for (const { results } of [...apwaResult, ...peers]) results.sort((a, b) => a.seconds - b.seconds);

const middle = ({ results }: Contender): Measured & SimStats => results[results.length >> 1]!;
peers.sort((a, b) => middle(a).seconds - middle(b).seconds || middle(b).distinct - middle(a).distinct);
const computeRatioToApwa = (run: Pick<Measured, 'seconds' | 'stopped'>): number | string =>
  atLeast(run.seconds / middle(apwaResult[0]!).seconds, run);
const table = [...apwaResult, ...peers].map((contender) => {
  const [run, { results }] = [middle(contender), contender];
  const figures = {
    seconds: atLeast(run.seconds, run),
    'time / apwa': computeRatioToApwa(run),
    range: results.length > 1 ? `${rounded(results[0]!.seconds)}-${rounded(results.at(-1)!.seconds)}` : '',
    'CPU s': rounded(run.cpuSeconds, 1),
    'peak MiB': Math.round(Math.max(...results.map(({ peakMiB }) => peakMiB))),
    'peak in flight': run.peakInFlight,
    'rows sent': run.distinct,
    repeats: run.repeats,
  };
  return [contender.name, figures];
});
const bound = (Math.ceil(rows / concurrency) * latency) / 1000;
console.table({
  ...Object.fromEntries(table),
  'lower bound': { seconds: rounded(bound), 'time / apwa': computeRatioToApwa({ seconds: bound }) },
});
console.log(`apwa's speed is ${computeRatioToApwa(middle(apwaResult[1]!))} times the plain SDK loop's.`);
if (peers[0]) console.log(`It is ${computeRatioToApwa(middle(peers[0]))} times the fastest peer's (${peers[0].name}).`);
