// A Model's per-minute limits in the cluster, counted at the endpoint while jobs come and go.
import { setTimeout as sleep } from 'node:timers/promises';
import { HOST, install } from '../e2e/harness.ts';
import type { SimStats } from '../hack/sim/options.ts';
import type { Limits } from '../operator/api/v1alpha1/model.ts';
import { rounded, settings } from './harness/measure.ts';
import { BenchNamespace } from './harness/namespace.ts';
import { spawnSim } from './harness/sim.ts';
import { buildModelManifest, buildTemplateManifest, manifest } from './harness/workload.ts';

interface Trial {
  limits: Limits;
  rows: number;
  jobs: { workers: number; afterSeconds: number }[];
}

const { latency } = settings({ latency: 200 });
using sim = await spawnSim({ latency, log: true }, HOST);
await install();

const twoJobs = [
  { workers: 2, afterSeconds: 0 },
  { workers: 4, afterSeconds: 60 },
];
const trials: Record<string, Trial> = {
  '3,000 requests; a second job joins': { limits: { requestsPerMinute: 3000 }, rows: 4500, jobs: twoJobs },
  '300,000 tokens; a second job joins': { limits: { tokensPerMinute: 300_000 }, rows: 5500, jobs: twoJobs },
  '10 requests; 20 jobs of one row': {
    limits: { requestsPerMinute: 10 },
    rows: 1,
    jobs: Array.from({ length: 20 }, () => ({ workers: 1, afterSeconds: 0 })),
  },
};

async function runJobs({ limits, rows, jobs }: Trial): Promise<SimStats> {
  await using namespace = await BenchNamespace.create();
  await namespace.pushTickets(rows);
  await namespace.kubectl(['apply', '-f', '-'], buildModelManifest(sim.url, 1, { limits }));
  const runJob = async ({ workers, afterSeconds }: Trial['jobs'][number], index: number): Promise<unknown> => {
    const name = `job-${index}`;
    const job = manifest('AgentJob', name, { steps: [{ name: 'clean', template: name, forEach: 'tickets' }], workers });
    await sleep(afterSeconds * 1000);
    return namespace.applyToComplete(buildTemplateManifest(name, `${name}: {{ text }}`) + job, `agentjob/${name}`);
  };
  return await sim.observe(rows * jobs.length, async () => ({ done: await Promise.all(jobs.map(runJob)) }));
}

function countPeakPerMinute(times: number[]): number {
  let first = 0;
  return times.reduce((most, at, last) => {
    while (at - times[first]! >= 60_000) first++;
    return Math.max(most, last - first + 1);
  }, 0);
}

/** From the second job's first request until one of the two is done. */
function together(log: SimStats['log']): SimStats['log'] {
  const second = log.findIndex((call) => !isFirstJob(call));
  const end = Math.min(
    log.findLastIndex(isFirstJob),
    log.findLastIndex((call) => !isFirstJob(call)),
  );
  return log.slice(second, end + 1);
}

const isFirstJob = ({ body }: SimStats['log'][number]): boolean =>
  (body.messages[1]!.content as string).startsWith('job-0:');

const table: Record<string, object> = {};
for (const [label, trial] of Object.entries(trials)) {
  const { log, billedTokens } = await runJobs(trial);
  // The requests are all of nearly one size.
  const callsAllowed = trial.limits.requestsPerMinute ?? trial.limits.tokensPerMinute! / (billedTokens / log.length);
  const times = log.map(({ at }) => at);
  const both = trial.jobs === twoJobs ? together(log) : undefined;
  table[label] = {
    'calls allowed': Math.floor(callsAllowed),
    'calls in the fullest minute': countPeakPerMinute(times),
    ...(both && {
      'limit used': rounded((log.length / callsAllowed) * (60_000 / (times.at(-1)! - times[0]!))),
      "first job's part while both run": rounded(both.filter(isFirstJob).length / both.length),
    }),
  };
}
console.log(`shares: limits per minute on one Model, a simulated endpoint at ${latency} ms.`);
console.table(table);
