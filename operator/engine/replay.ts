import { mkdtemp, rm } from 'node:fs/promises';
import { join } from 'node:path';
import type { RunResult, RunSpec } from '../api/internal/run.ts';
import type { Step } from '../api/v1alpha1/job.ts';
import type { Counts } from '../api/v1alpha1/status.ts';
import { FileSystemStore } from '../store/file-system.ts';
import { OverlayStore } from '../store/overlay.ts';
import type { Store } from '../store/store.ts';
import { Tables } from '../tables/tables.ts';
import { ResponseCache } from './cache/response-cache.ts';
import { Pipeline } from './pipeline/pipeline.ts';
import { createReplayOptimizer } from './plans/plan-record.ts';
import { type SubtaskResolver, UNFINISHED } from './resolver.ts';
import { RetryingWriter } from './retrying-writer.ts';
import { listStepInputs } from './snapshot.ts';

export interface Replay {
  /** Reads the real store, and writes to `directory`. */
  store: Store;
  directory: string;
  cache: ResponseCache;
}

/** Provides what steps need to run over the cached responses, with no request and no write to `store`. */
export async function withReplay<T>(
  { job, id }: Pick<RunSpec, 'job' | 'id'>,
  store: Store,
  scratchDirectory: string,
  use: (replay: Replay) => Promise<T>,
): Promise<T> {
  const directory = await mkdtemp(join(scratchDirectory, 'replay-'));
  const overlay = new OverlayStore(new FileSystemStore(join(directory, 'store')), store);
  const writer = new RetryingWriter(() => undefined, AbortSignal.abort());
  const cache = new ResponseCache({ store: overlay, scratchDirectory: directory, job, writer }, id);
  try {
    return await use({ store: overlay, directory, cache });
  } finally {
    cache.close();
    await rm(directory, { recursive: true, force: true });
  }
}

/**
 * The cache does not tell a failed row from a pending one. So `failedInputs: Skip` is removed from the steps whose inputs
 * `stepCounts` shows as unfinished, or an aggregate over part of the rows would look like a finished row.
 */
async function requireFinishedInputs(steps: Step[], stepCounts: Counts[]): Promise<Step[]> {
  const unfinishedSteps = new Set<string>();
  const strictSteps: Step[] = [];
  for (const [index, step] of steps.entries()) {
    const counts = stepCounts[index];
    const hasUnfinishedInput = (await listStepInputs(step)).some((name) => unfinishedSteps.has(name));
    if (hasUnfinishedInput || !counts || counts.succeeded + counts.failed < counts.total)
      unfinishedSteps.add(step.name.toLowerCase());
    strictSteps.push(hasUnfinishedInput ? { ...step, failedInputs: undefined } : step);
  }
  return strictSteps;
}

/** Replays the steps of an unfinished run over the cache. The tables passed to `use` hold the rows finished so far. */
export function withPartialResults<T>(
  spec: RunSpec,
  stepCounts: Counts[],
  store: Store,
  scratchDirectory: string,
  use: (result: Pick<RunResult, 'steps' | 'outputs'>, tables: Tables) => Promise<T>,
): Promise<T> {
  return withReplay(spec, store, scratchDirectory, async ({ cache, ...replay }) => {
    const resolver: SubtaskResolver = {
      prepare: (template) => cache.open(template),
      waitForCapacity: () => cache.waitForCapacity(),
      resolve: async (request) =>
        cache.loadEntries(request)?.then(() => resolver.resolve(request)) ??
        cache.find(request) ?? { failure: UNFINISHED },
    };
    const steps = await requireFinishedInputs(spec.steps, stepCounts);
    const outputs = spec.outputs.map((output) => ({ ...output, contract: undefined }));
    const tables = new Tables(replay.store, replay.directory);
    try {
      const optimizer = createReplayOptimizer(spec, store, cache);
      const pipeline = await Pipeline.prepare({ ...spec, steps, outputs }, { tables, resolver, optimizer });
      return await use(await pipeline.run({}), tables);
    } finally {
      await tables.close();
    }
  });
}
