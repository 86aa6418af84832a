// A million rows in the cluster against a tenth of that, then a new run with nothing changed, and one with 1% more rows.
import { HOST, install } from '../e2e/harness.ts';
import { countPeakPerSecond, watchStatusWrites } from '../e2e/status-writes.ts';
import { rounded, settings } from './harness/measure.ts';
import { BenchNamespace } from './harness/namespace.ts';
import { watchPods } from './harness/pods.ts';
import { spawnSim } from './harness/sim.ts';
import { manifests } from './harness/workload.ts';

const { rows, concurrency, latency } = settings({ rows: 1_000_000, concurrency: 1024, latency: 200 });
using sim = await spawnSim({ latency }, HOST);
await install();
const table: Record<string, object> = {};

for (const count of [rows / 10, rows]) {
  await using namespace = await BenchNamespace.create();
  await namespace.pushTickets(count);
  const stop = new AbortController();
  const allWrites = await watchStatusWrites(namespace.name, stop.signal);

  const measure = async (label: string, calls: number, yaml: string): Promise<void> => {
    const earlier = allWrites.length;
    const { result, pods } = await watchPods(() =>
      sim.observe(calls, () => namespace.applyToComplete(yaml, 'agentjob/redact')),
    );
    const writes = allWrites.slice(earlier);
    const gaps = writes.slice(1).map(({ seenMs }, i) => (seenMs - writes[i]!.seenMs) / 1000);
    const perRow = (seconds: number = 0): number => Math.round((seconds * 1e6) / count);
    table[label] = {
      seconds: rounded(result.seconds, 1),
      'µs a row': perRow(result.seconds),
      'manager CPU µs': perRow(pods.manager?.cpuSeconds),
      'worker CPU µs': perRow(pods.worker?.cpuSeconds),
      'MiB: manager, worker, operator': [pods.manager, pods.worker, pods.operator]
        .map((use) => use?.peakMiB)
        .join(', '),
      'status bytes': Math.max(...writes.map(({ status }) => status.length)),
      writes: writes.length,
      'most in a second': countPeakPerSecond(writes),
      'least gap seen': rounded(Math.min(...gaps)),
    };
  };
  await measure(`${count} rows`, count, manifests(sim.url, concurrency));
  await measure(`${count} rows again`, 0, manifests(sim.url, concurrency, { runId: 'again' }));
  await namespace.pushTickets(count + count / 100);
  await measure(`${count} rows and 1% more`, count / 100, manifests(sim.url, concurrency, { runId: 'more' }));
  stop.abort();
}
console.log(`scale: from apply to Complete, concurrency ${concurrency}, a simulated endpoint at ${latency} ms.`);
console.table(table);
