import type { PodOutcome } from '../api/internal/protocol.ts';
import type { RunResult, RunSpec } from '../api/internal/run.ts';
import { assignmentKeys, keys } from './keys.ts';
import { ignoreDamage, readRecord, RecordDamaged, writeRecord } from './record.ts';
import type { Store } from './store.ts';

const LEDGER_REMEDY =
  "It holds the run's spend, so no request starts. Restore it from a backup, or change spec.runId to start a new run with a new budget. Deleting it also resets the spend to zero. Cached responses are reused.";

const getLedgerKeys = (job: string, run: string): string[] => [
  keys.run(job, run, 'ledger'),
  keys.run(job, run, 'ledger-copy'),
];

/**
 * Spend cannot be recomputed, so it is stored twice. Requests start under a persisted limit only after both writes have
 * resolved, so either copy alone is an upper bound on the spend.
 */
export async function writeLedger(store: Store, job: string, run: string, record: object): Promise<void> {
  // Both writes must end before a retry, or the slower one could overwrite a later record.
  const writes = await Promise.allSettled(getLedgerKeys(job, run).map((key) => writeRecord(store, key, record)));
  for (const write of writes) if (write.status === 'rejected') throw write.reason;
}

/** Undefined for a run that has no ledger yet. Throws `RecordDamaged` if it has one and no copy is intact. */
export async function readLedger<T extends { version: 1 }>(
  store: Store,
  job: string,
  run: string,
): Promise<T | undefined> {
  let damagedKey: string | undefined;
  for (const key of getLedgerKeys(job, run)) {
    const record = await ignoreDamage(readRecord<T>(store, key));
    if (record) return record;
    if (await store.has(key)) damagedKey ??= key;
  }
  if (damagedKey) throw new RecordDamaged(store.locate(damagedKey), LEDGER_REMEDY);
  return undefined;
}

/** A pod's final report. A damaged one counts as missing, so the pod runs again. */
export function readOutcome(store: Store, keyPrefix: string): Promise<PodOutcome | undefined> {
  return ignoreDamage(readRecord<PodOutcome>(store, assignmentKeys.outcome(keyPrefix)));
}

/** A damaged result counts as missing, so the manager rebuilds it from the cache. */
export function readRunResult(store: Store, { job, id }: RunSpec): Promise<RunResult | undefined> {
  return ignoreDamage(readRecord<RunResult>(store, keys.run(job, id, 'result')));
}
