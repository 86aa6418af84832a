import { listRunsWithBatches, readBatchState } from '../engine/batch/stored-state.ts';
import { listLiveReferences } from '../state/live-references.ts';
import { FileSystemStore } from '../store/file-system.ts';
import { eraseUnreferencedImages } from '../store/images.ts';
import { addLineageInputs, eraseVersion, findDigests, listChildPrefixes } from '../store/inventory.ts';
import { assignmentKeys, isTableKey, keyPrefixes, keys, parseDigest, parseRunKey } from '../store/keys.ts';
import { ignoreDamage, readJson, readRecord, writeRecord } from '../store/record.ts';
import type { ByteRange } from '../store/store.ts';
import { listLocalObjects, pinTable, withPruneLock } from './state-directory.ts';

/** The versions that were unreferenced at the previous pass. */
interface Candidates {
  version: 1;
  digests: string[];
}

/** The versions that a command can still read, or that a resumed run needs. Throws if a record is damaged. */
async function listReferencedVersions(store: FileSystemStore, stateDirectory: string): Promise<string[]> {
  const { tables, jobs } = listLiveReferences({
    DataTable: await listLocalObjects(stateDirectory, 'DataTable'),
    AgentJob: await listLocalObjects(stateDirectory, 'AgentJob'),
    WorkflowGraph: await listLocalObjects(stateDirectory, 'WorkflowGraph'),
  });
  const digests = tables.flatMap((table) => table.digests);
  for (const job of await listChildPrefixes(store, keyPrefixes.jobs)) {
    const currentRun = jobs.find(({ name }) => name === job)?.run;
    const storedKeys = new Set(await store.list(keyPrefixes.job(job)));
    const isReferenced = (key: string): boolean => {
      const { run } = parseRunKey(key);
      // A job whose object names no run may have lost it, so all of its runs count.
      if (!currentRun || key.startsWith(assignmentKeys.run(job, currentRun)) || key === keys.finishedSteps(job))
        return true;
      return key === keys.run(job, run, 'manager') && !storedKeys.has(keys.run(job, run, 'result'));
    };
    // Committing the responses of a batch needs the rows that it was made from.
    for (const run of await listRunsWithBatches(store, job))
      digests.push(...findDigests(JSON.stringify([run, await readBatchState(store, run)])));
    for (const key of storedKeys)
      if (key.endsWith('.json') && !key.includes('/ledger') && isReferenced(key))
        digests.push(...findDigests(JSON.stringify((await readJson(store, key)) ?? {})));
  }
  return digests;
}

/**
 * Erases the table versions that were unreferenced at the previous pass and still are. The delay of one pass protects a
 * command that is reading the version which this run replaced. Cached responses and run records are never erased.
 */
export function pruneTables(stateDirectory: string, scratchDirectory: string): Promise<void> {
  const store = new FileSystemStore(stateDirectory);
  // Pins are read before records: a run saves its objects before it releases its pins.
  return withPruneLock(stateDirectory, scratchDirectory, async (pinned) => {
    const referenced = await addLineageInputs(store, [
      ...pinned,
      ...(await listReferencedVersions(store, stateDirectory)),
    ]);
    const unreferenced = new Set((await store.list(keyPrefixes.tables)).map(parseDigest)).difference(referenced);
    const previous = new Set((await ignoreDamage(readRecord<Candidates>(store, keys.pruneCandidates)))?.digests);
    for (const digest of unreferenced.intersection(previous)) await eraseVersion(store, digest);
    // A pinned version without a record is being written, and its image index may not be stored yet.
    const areCommitted = await Promise.all([...pinned].map((digest) => store.has(keys.tableMeta(digest))));
    if (areCommitted.every(Boolean)) await eraseUnreferencedImages(store);
    const digests = [...unreferenced.difference(previous)];
    if (digests.length + previous.size)
      await writeRecord(store, keys.pruneCandidates, { version: 1, digests } satisfies Candidates);
  });
}

/** A state directory's store that pins each table version before its first use, so that no other run prunes it. */
export class PinningStore extends FileSystemStore {
  readonly #stateDirectory: string;
  readonly #scratchDirectory: string;
  readonly #pinned = new Set<string>();

  constructor(stateDirectory: string, scratchDirectory: string) {
    super(stateDirectory);
    this.#stateDirectory = stateDirectory;
    this.#scratchDirectory = scratchDirectory;
  }

  async #pin(key: string): Promise<void> {
    const hash = isTableKey(key) ? parseDigest(key).slice('sha256:'.length) : undefined;
    if (!hash || this.#pinned.has(hash)) return;
    await pinTable(this.#stateDirectory, this.#scratchDirectory, hash);
    this.#pinned.add(hash);
  }

  override async get(key: string, range?: ByteRange): Promise<Buffer | undefined> {
    await this.#pin(key);
    return super.get(key, range);
  }

  /** `fetchFile` and every write of a table call this first. */
  override async has(key: string): Promise<boolean> {
    await this.#pin(key);
    return super.has(key);
  }
}
