// Stops the first Model's simulated endpoint in mid-run and starts it again. Each time is until the 100th response.
import { setTimeout as sleep } from 'node:timers/promises';
import { type Sim, startSim } from '../hack/sim/server.ts';
import { runLabelJob } from './label-job.ts';

const ROW_COUNT = 8000;
const OUTAGE_MS = 10_000;
const latency = 200;

async function measureSecondsUntilBilled(sim: Sim, requestCount: number): Promise<number> {
  const startedAt = performance.now();
  while (sim.stats().billedRequests < requestCount) await sleep(10);
  return Number(((performance.now() - startedAt) / 1000).toFixed(1));
}

const [firstSim, secondSim] = [await startSim({ latency }), await startSim({ latency })];
const limits = { concurrency: 64 };
const models = { first: { baseURL: firstSim.url, limits }, second: { baseURL: secondSim.url, limits } };
const job = runLabelJob(ROW_COUNT, models, { fallbackModels: ['second'] });
await measureSecondsUntilBilled(firstSim, 1000);
await firstSim.close();
const [secondsToFallBack] = await Promise.all([measureSecondsUntilBilled(secondSim, 100), sleep(OUTAGE_MS)]);
const restartedSim = await startSim({ latency, port: firstSim.port });
const secondsToReturn = await measureSecondsUntilBilled(restartedSim, 100);
const { failed, steps } = await job;
const rowsByModel = Object.fromEntries(steps[0]!.models!.map(({ name, succeeded }) => [name, succeeded]));
console.table([{ secondsToFallBack, secondsToReturn, ...rowsByModel, failed }]);
await Promise.all([restartedSim.close(), secondSim.close()]);
