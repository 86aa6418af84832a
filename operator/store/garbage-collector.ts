import { eraseUnreferencedImages, listUnreferencedImages } from './images.ts';
import {
  addLineageInputs,
  eraseVersion,
  type Inventory,
  listReferencedDigests,
  type LiveReferences,
  readInventory,
} from './inventory.ts';
import { keys, parseDigest, subtaskKeys } from './keys.ts';
import { ignoreDamage, readRecord, writeRecord } from './record.ts';
import type { Backend } from './store.ts';

/** Retention periods in days. Data without a period is kept until it is purged. */
export interface Retention {
  oldVersionDays?: number | null;
  transcriptDays?: number | null;
  answerDays?: number | null;
}

/** The time at which each key became a candidate. File timestamps do not show that, and a restore changes them. */
interface RetentionRecord {
  version: 1;
  since: Record<string, number>;
}

interface Candidate {
  key: string;
  days: number | null | undefined;
  /** The id that a new reference would pass to `GcBarrier.use`. Default: `key`. */
  id?: string;
}

const DAY_MS = 86_400_000;
// The retention period of data that no command can reach.
const ORPHAN_RETENTION_DAYS = 1;

function listCandidates(
  { names, runs, tasks, partitions }: Inventory,
  live: LiveReferences,
  retention: Retention,
): Candidate[] {
  const jobs = new Map(live.jobs.map((job) => [job.name, job]));
  const activePrefixes = new Set(live.keyPrefixes);
  // Only a superseded version or run expires, so a deleted table's last version and a deleted job's runs are kept.
  const oldVersions = [...Map.groupBy(names, ({ table }) => table)].flatMap(([table, versions]) => {
    const currentDigests = live.tables.find(({ name }) => name === table)?.digests ?? [];
    const replaced = versions.toSorted((a, b) => a.time - b.time).slice(0, -1);
    return replaced.filter(({ digest }) => !currentDigests.includes(digest));
  });
  const inactiveRuns = runs.filter(({ key }) => !activePrefixes.has(key));
  const oldRuns = inactiveRuns.filter(({ job, id }) => (jobs.get(job)?.run ?? id) !== id);
  const endedRuns = inactiveRuns.filter(({ job, id }) => jobs.get(job)?.run !== id || jobs.get(job)!.ended);
  return [
    ...oldVersions.map(({ key, digest }) => ({ key, id: digest, days: retention.oldVersionDays })),
    ...oldRuns.map(({ key }) => ({ key, days: retention.oldVersionDays })),
    ...endedRuns
      .filter(({ hasTranscripts }) => hasTranscripts)
      .map(({ key }) => ({ key: key + subtaskKeys.prefix, days: retention.transcriptDays })),
    ...partitions
      .filter(({ readers }) => !readers.some((job) => jobs.has(job)))
      .map(({ id }) => ({ key: keys.cachePartition(id), id, days: retention.answerDays })),
    ...tasks.filter(({ key }) => !activePrefixes.has(key)).map(({ key }) => ({ key, days: ORPHAN_RETENTION_DAYS })),
  ];
}

/** Runs one collection over a tenant's store. Resolves to the erased keys and key prefixes. */
export function collectGarbage(
  store: Backend,
  gcBarrier: GcBarrier,
  getLiveReferences: () => LiveReferences,
  retention: Retention,
  now: number = Date.now(),
): Promise<string[]> {
  return gcBarrier.runCollection(async () => {
    const inventory = await readInventory(store);
    // Read after the inventory, so that `live` includes the owner of everything in the inventory.
    const live = getLiveReferences();
    const previousSince = (await ignoreDamage(readRecord<RetentionRecord>(store, keys.retention)))?.since ?? {};
    const since: RetentionRecord['since'] = {};
    const erasedKeys: string[] = [];
    const eraseIfExpired = async ({ key, days, id = key }: Candidate, erase: () => Promise<void>): Promise<void> => {
      const eligibleSince = previousSince[key] ?? now;
      if (now - eligibleSince < (days ?? Infinity) * DAY_MS) since[key] = eligibleSince;
      else if (await gcBarrier.runIfUnused(id, erase)) erasedKeys.push(key);
    };

    // Their index may be about to arrive, as during a move between stores. Other images expire with their last version.
    const orphanImages = await listUnreferencedImages(store);
    const referencedDigests = await addLineageInputs(store, listReferencedDigests(inventory, live));
    for (const id of inventory.versions.filter((digest) => !referencedDigests.has(digest)))
      await eraseIfExpired({ key: keys.table(id), id, days: ORPHAN_RETENTION_DAYS }, () => eraseVersion(store, id));
    if (orphanImages.size || erasedKeys.length) {
      await eraseUnreferencedImages(store, (id, erase) =>
        eraseIfExpired({ key: keys.image(id), id, days: orphanImages.has(id) ? ORPHAN_RETENTION_DAYS : 0 }, erase),
      );
    }
    for (const candidate of listCandidates(inventory, live, retention))
      await eraseIfExpired(candidate, () => store.erase(candidate.key));
    for (const { key } of inventory.pushes.filter(({ time }) => now - time > ORPHAN_RETENTION_DAYS * DAY_MS))
      await gcBarrier.runIfUnused(parseDigest(key), () => store.delete(key));

    if (JSON.stringify(since) !== JSON.stringify(previousSince))
      await writeRecord(store, keys.retention, { version: 1, since } satisfies RetentionRecord);
    return erasedKeys;
  });
}

/**
 * Stops a garbage collection from erasing what came into use after it read the inventory. A use that precedes the
 * erasure cancels it. A use that follows it finds the key missing and stores a new copy.
 */
export class GcBarrier {
  readonly #pendingUses = new Set<{ id: string }>();
  #usedIds: Set<string> | undefined;
  readonly #erasures = new Map<string, Promise<unknown>>();
  #lastCollection: Promise<unknown> = Promise.resolve();

  /** `writeMarker` stores the reference marker that protects `id` from later collections. */
  async use(id: string, writeMarker: () => Promise<void>): Promise<void> {
    const pendingUse = { id };
    this.#pendingUses.add(pendingUse);
    this.#usedIds?.add(id);
    try {
      await this.#erasures.get(id);
      await writeMarker();
    } finally {
      this.#pendingUses.delete(pendingUse);
    }
  }

  /** Runs one collection at a time. */
  runCollection<T>(operation: () => Promise<T>): Promise<T> {
    const collection = this.#lastCollection.then(() => {
      this.#usedIds = new Set([...this.#pendingUses].map(({ id }) => id));
      return operation().finally(() => (this.#usedIds = undefined));
    });
    this.#lastCollection = Promise.allSettled([collection]);
    return collection;
  }

  /** Must be called within `runCollection`. Resolves to whether `erase` ran. */
  async runIfUnused(id: string, erase: () => Promise<void>): Promise<boolean> {
    if (this.#usedIds!.has(id)) return false;
    const erasure = erase();
    this.#erasures.set(id, Promise.allSettled([erasure]));
    await erasure.finally(() => this.#erasures.delete(id));
    return true;
  }
}
