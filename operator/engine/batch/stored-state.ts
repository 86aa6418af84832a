import { type BatchState, hasUnsettledBatches } from '../../api/internal/batch.ts';
import type { RunSpec } from '../../api/internal/run.ts';
import { keyPrefixes, keys, parseRunKey } from '../../store/keys.ts';
import { ignoreDamage, readRecord } from '../../store/record.ts';
import { readLedger } from '../../store/run-records.ts';
import type { Store } from '../../store/store.ts';

export async function readBatchState(store: Store, { job, id }: RunSpec): Promise<BatchState | undefined> {
  return (await ignoreDamage(readLedger<{ version: 1; batches?: BatchState }>(store, job, id)))?.batches;
}

export async function hasStoredUnsettledBatches(store: Store, run: RunSpec): Promise<boolean> {
  return run.serviceTier === 'Batch' && hasUnsettledBatches(await readBatchState(store, run));
}

/** The runs of `job` that have unsettled batches. */
export async function listRunsWithBatches(store: Store, job: string): Promise<RunSpec[]> {
  const storedKeys = new Set(await store.list(keyPrefixes.job(job)));
  const runs: RunSpec[] = [];
  for (const id of new Set(storedKeys.values().map((key) => parseRunKey(key).run))) {
    if (!storedKeys.has(keys.run(job, id, 'ledger')) || storedKeys.has(keys.run(job, id, 'result'))) continue;
    const run = await ignoreDamage(readRecord<RunSpec>(store, keys.run(job, id, 'spec')));
    if (run && (await hasStoredUnsettledBatches(store, run))) runs.push(run);
  }
  return runs;
}
