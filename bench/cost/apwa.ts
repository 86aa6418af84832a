import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdtempDisposable, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { getChildCpuSeconds, getResidentMiB } from '../harness/process-usage.ts';
import { spawnSim } from '../harness/sim.ts';
import { manifest } from '../harness/workload.ts';
import { type Result, summarizeBill } from './result.ts';
import {
  buildEndpointOptions,
  computeAgreement,
  type InputTable,
  type OutputRow,
  PRICES,
  readJsonLines,
  type Workload,
} from './workload.ts';

const SAMPLE_MS = 20;

export interface Variant {
  name: string;
  /** Fields of the step. */
  step?: { rowsPerRequest?: number; optimize?: object };
  serviceTier?: 'Batch';
}

function buildManifests(
  { system, schema }: Workload,
  baseURL: string,
  { step, serviceTier }: Variant,
  seed: number,
): string[] {
  return [
    // SchemaOnly is what apwa chooses by itself for OpenAI's host. The endpoint's cache writes are free.
    ...Object.entries(PRICES).map(([model, prices]) =>
      manifest('Model', model.toLowerCase(), {
        baseURL,
        model,
        structuredOutput: 'SchemaOnly',
        pricing: { ...prices, cacheWrite: prices.input },
      }),
    ),
    manifest('SubtaskTemplate', 'intent', { model: 'large', system, prompt: '{{ text }}', output: { schema } }),
    // The job's name seeds the optimizer's sample.
    manifest('AgentJob', `classify-${seed}`, {
      serviceTier,
      steps: [{ name: 'intents', template: 'intent', forEach: 'tickets', ...step }],
      outputs: [{ name: 'result', contract: { rowsMatch: 'tickets' } }],
    }),
  ];
}

function countRowsByPlan(outputs: { intents_plan?: string }[]): Result['plans'] {
  if (!outputs[0]?.intents_plan) return undefined;
  const groups = Map.groupBy(outputs, (row) => row.intents_plan!);
  return Object.fromEntries(groups.entries().map(([plan, rows]) => [plan, rows.length]));
}

/** The built `apwa run`, with an empty store and a cold prompt cache. It is not told the token limit. */
export async function measureApwa(
  workload: Workload,
  table: InputTable,
  tokensPerMinute: number | undefined,
  variant: Variant,
  seed: number,
): Promise<Result> {
  using sim = await spawnSim(buildEndpointOptions(workload, tokensPerMinute));
  await using state = await mkdtempDisposable(`${table.path}-apwa-`);
  const jobPath = join(state.path, 'job.yaml');
  await writeFile(jobPath, buildManifests(workload, sim.url, variant, seed));
  const flags = ['-f', jobPath, '--table', `tickets=${table.path}`, '--state', state.path, '--out', state.path];

  const [startMs, startCpuSeconds] = [performance.now(), getChildCpuSeconds()];
  const child = spawn(process.execPath, ['dist/apwa.js', 'run', ...flags], { stdio: ['ignore', 'ignore', 'pipe'] });
  let [errors, peakMiB] = ['', 0];
  child.stderr.on('data', (chunk) => (errors += chunk));
  using _sampler = setInterval(() => (peakMiB = Math.max(peakMiB, getResidentMiB(child.pid!))), SAMPLE_MS);
  const [exitCode] = await once(child, 'close');
  const [seconds, cpuSeconds] = [(performance.now() - startMs) / 1000, getChildCpuSeconds() - startCpuSeconds];
  if (exitCode !== 0) throw new Error(`apwa run exited with code ${exitCode}:\n${errors}`);

  const outputs = await readJsonLines<OutputRow & { intents_plan?: string }>(join(state.path, 'result.jsonl'));
  return {
    ...summarizeBill(await sim.getStats()),
    agreement: computeAgreement(table, outputs),
    seconds: variant.serviceTier ? undefined : seconds,
    cpuSeconds,
    peakMiB,
    plans: countRowsByPlan(outputs),
  };
}
