// CPU time and peak memory of `apwa run` at the Batch tier, as the table grows.
import { mkdtempDisposableSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { createTwoStepJob } from '../operator/testing/batch-job.ts';
import { measureNode, rounded, settings } from './harness/measure.ts';
import { spawnSim } from './harness/sim.ts';

const { rows: rowCounts } = settings({ rows: '100000,1000000' });

for (const rowCount of rowCounts.split(',').map(Number)) {
  using sim = await spawnSim({ latency: 0 });
  using directory = mkdtempDisposableSync(join(tmpdir(), 'apwa-bench-'));
  const [manifests, table] = [join(directory.path, 'job.yaml'), join(directory.path, 'tickets.jsonl')];
  const steps = [{ name: 'summaries', template: 'summary', forEach: 'tickets' }];
  const resources = createTwoStepJob({ baseURL: sim.url }, { serviceTier: 'Batch', steps });
  writeFileSync(manifests, resources.map((resource) => JSON.stringify(resource)).join('\n---\n'));
  writeFileSync(table, Array.from({ length: rowCount }, (_, id) => `{"text":"Ticket ${id} is open."}\n`).join(''));
  const run = ['run', '-f', manifests, `--table=tickets=${table}`, `--state=${join(directory.path, 'state')}`];
  const { cpuSeconds, peakMiB, batches } = await sim.observe(rowCount, () => measureNode(['dist/apwa.js', ...run]));
  console.log({ rowCount, batchCount: batches.length, cpuSeconds: rounded(cpuSeconds), peakMiB: Math.round(peakMiB) });
}
