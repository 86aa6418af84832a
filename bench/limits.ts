// Endpoints whose limits apwa is not told, and stragglers with and without hedging.
import { mkdtempDisposable } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import type { SimOptions, SimStats } from '../hack/sim/options.ts';
import { runApwa } from './harness/contenders.ts';
import { type Measured, rounded, settings } from './harness/measure.ts';
import { spawnSim } from './harness/sim.ts';
import { buildModelManifest, manifests, writeRows } from './harness/workload.ts';

const { seconds, rate, capacity } = settings({ seconds: 40, rate: 300, capacity: 200 });
await using directory = await mkdtempDisposable(join(tmpdir(), 'apwa-bench-'));

async function trial(name: string, rows: number, endpoint: SimOptions, model: object): Promise<Measured & SimStats> {
  using sim = await spawnSim(endpoint);
  const input = join(directory.path, `${name}.jsonl`);
  await writeRows(input, rows);
  // The later Model replaces the earlier one.
  return await sim.observe(rows, () =>
    runApwa(manifests(sim.url, 1) + buildModelManifest(sim.url, 1, model), input, rows),
  );
}

const LATENCY = 500;
const table: Record<string, object> = {};
for (const [label, limits] of Object.entries({ 'no limits': {}, 'concurrency 2048': { concurrency: 2048 } })) {
  for (const [kind, perSecond, endpoint] of [
    [`429 above ${rate} a second`, rate, { rateLimit: { perSecond: rate } }],
    [`the same, with a burst of ${rate / 10}`, rate, { rateLimit: { perSecond: rate, burst: rate / 10 } }],
    [`queues above ${capacity} at once`, (capacity * 1000) / LATENCY, { capacity }],
  ] as const) {
    const rows = perSecond * seconds;
    const result = await trial(`${Object.keys(table).length}`, rows, { latency: LATENCY, ...endpoint }, { limits });
    table[`${kind}; ${label}`] = {
      rows,
      'capacity used': rounded(seconds / result.seconds),
      'refused %': rounded((100 * result.refused) / result.requests),
      'peak in flight': result.peakInFlight,
    };
  }
}
console.log(`limits: a simulated endpoint at ${LATENCY} ms. Whole-process time, start-up included.`);
console.table(table);

const ROWS = 2000;
const longTail = { latency: { median: 1000, p99: 10_000 }, latencyPerAttempt: true };
const hedged: Record<string, object> = {};
for (const hedgePercent of [undefined, 3]) {
  const times: number[] = [];
  let requests = 0;
  for (const seed of [1, 2, 3]) {
    const result = await trial('tail', ROWS, { ...longTail, seed }, { limits: { concurrency: ROWS }, hedgePercent });
    times.push(rounded(result.seconds, 1));
    requests += result.requests;
  }
  hedged[`hedgePercent ${hedgePercent ?? 'unset'}`] = {
    'seconds, by seed': times.join(', '),
    'extra calls %': rounded((requests / ROWS / 3 - 1) * 100),
  };
}
console.log(`stragglers: ${ROWS} rows at once, median 1 s and p99 10 s, drawn anew for each attempt.`);
console.table(hedged);
