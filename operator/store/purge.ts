import { z } from 'zod';
import { ValidationError } from '../api/errors.ts';
import { objectName } from '../api/v1alpha1/fields.ts';
import type { GcBarrier } from './garbage-collector.ts';
import { eraseUnreferencedImages } from './images.ts';
import {
  addLineageInputs,
  eraseVersion,
  type Inventory,
  listReferencedDigests,
  type LiveReferences,
  readInventory,
} from './inventory.ts';
import { assignmentKeys, keyPrefixes, keys, parseDigest } from './keys.ts';
import type { Backend } from './store.ts';

export const purgeRequest = z.object({
  kind: z.enum(['DataTable', 'AgentJob', 'WorkflowGraph']),
  name: objectName,
  keepOutputs: z.boolean().optional(),
  dryRun: z.boolean().optional(),
});
export type PurgeRequest = z.output<typeof purgeRequest>;

export interface PurgeTarget extends Pick<PurgeRequest, 'keepOutputs' | 'dryRun'> {
  table?: string;
  /** An AgentJob's or a WorkflowGraph's name in the store. */
  job?: string;
}

/** Another table or job that holds the same data, or data derived from it. */
export interface RetainedReference {
  why: 'same' | 'derived' | 'read' | 'input' | 'output' | 'requested' | 'reused';
  table?: string;
  job?: string;
}

export interface PurgeResult {
  /** Whether the name existed in the store or the namespace. */
  found: boolean;
  /** The purged DataTables: the target, or the target job's outputs. */
  tables: string[];
  versions: number;
  runs: number;
  answerSets: number;
  remnants: RetainedReference[];
}

type NamedTable = LiveReferences['tables'][number];

/** Every table name in the store or the namespace, with all its versions and its latest publisher. */
function listNamedTables({ names }: Inventory, live: LiveReferences): NamedTable[] {
  const markedTables = names
    .toSorted((a, b) => a.time - b.time)
    .map(({ table, digest, publisher }) => ({ name: table, digests: [digest], publisher }));
  return [...Map.groupBy([...markedTables, ...live.tables], ({ name }) => name)].map(([name, entries]) => ({
    name,
    digests: entries.flatMap(({ digests }) => digests),
    publisher: entries.at(-1)!.publisher,
  }));
}

interface PurgePlan extends Omit<PurgeResult, 'versions'> {
  digests: string[];
  /** The key prefixes to erase, ordered so that an interrupted purge can be repeated. */
  prefixes: string[];
}

async function planPurge(
  store: Backend,
  inventory: Inventory,
  live: LiveReferences,
  target: PurgeTarget,
): Promise<PurgePlan> {
  const { table, job, keepOutputs } = target;
  const isOutput = ({ publisher }: NamedTable): boolean => job !== undefined && publisher === job;
  const namedTables = listNamedTables(inventory, live);
  const purgedTables = namedTables.filter(
    (candidate) => candidate.name === table || (isOutput(candidate) && !keepOutputs),
  );
  const keptTables = namedTables.filter((candidate) => !purgedTables.includes(candidate));
  const purgedRuns = inventory.runs.filter((run) => run.job === job);
  const keptRuns = inventory.runs.filter((run) => run.job !== job);
  const tableDigests = new Set(purgedTables.flatMap(({ digests }) => digests));
  const runDigests = await addLineageInputs(
    store,
    purgedRuns.flatMap(({ digests }) => digests),
  );
  const keptDigests = new Set(keptTables.flatMap(({ digests }) => digests));

  const readingRuns = keptRuns.filter(({ digests }) => digests.some((digest) => tableDigests.has(digest)));
  const activeReader = live.jobs.find(
    ({ name, run, ended }) => run && !ended && readingRuns.some(({ key }) => key === assignmentKeys.run(name, run)),
  );
  if (activeReader) {
    throw new ValidationError(
      'InUse',
      `The run of "${activeReader.name}" reads these rows. Let it end, or purge it first.`,
    );
  }

  // Only another table name protects the target's versions. Lineage, finished runs and push markers do not.
  const isPurged = (digest: string): boolean => tableDigests.has(digest) || runDigests.has(digest);
  const activeTasks = inventory.tasks.filter(({ key }) => live.keyPrefixes.includes(key));
  const pushes = inventory.pushes.filter(({ key }) => !isPurged(parseDigest(key)));
  const referencedDigests = new Set(
    listReferencedDigests(
      { ...inventory, names: [], pushes, runs: keptRuns, tasks: activeTasks },
      { ...live, tables: keptTables },
    ),
  );
  const ancestors = await addLineageInputs(
    store,
    [...referencedDigests].filter((digest) => !isPurged(digest)),
  );
  // Unreferenced versions are erased too, because an interrupted push or run may have left a copy of the rows.
  const digests = inventory.versions.filter((digest) =>
    tableDigests.has(digest)
      ? !keptDigests.has(digest)
      : !referencedDigests.has(digest) && (runDigests.has(digest) || !ancestors.has(digest)),
  );

  const retained: RetainedReference[] = [
    ...readingRuns.map((run): RetainedReference => ({ why: 'read', job: run.job })),
    ...purgedTables.flatMap(({ publisher }): RetainedReference[] =>
      publisher !== job && inventory.jobs.includes(publisher!) ? [{ why: 'read', job: publisher }] : [],
    ),
    ...keptRuns
      .filter((run) =>
        run.digests.some((digest) => runDigests.has(digest) && !tableDigests.has(digest) && !keptDigests.has(digest)),
      )
      .map((run): RetainedReference => ({ why: 'same', job: run.job })),
  ];
  for (const keptTable of keptTables) {
    const hasVersionIn = (digestSet: Set<string>): boolean => keptTable.digests.some((digest) => digestSet.has(digest));
    if (hasVersionIn(tableDigests)) retained.push({ why: 'same', table: keptTable.name });
    else if (hasVersionIn(runDigests))
      retained.push({ why: isOutput(keptTable) ? 'output' : 'input', table: keptTable.name });
    else if (!(await addLineageInputs(store, keptTable.digests)).isDisjointFrom(tableDigests))
      retained.push({ why: 'derived', table: keptTable.name });
  }
  const partitions = inventory.partitions.filter(({ readers }) => readers.includes(job!));
  for (const { writers, readers } of partitions) {
    for (const reader of readers.filter((name) => name !== job)) {
      if (writers.includes(reader)) retained.push({ why: 'requested', job: reader });
      if (writers.includes(job!)) retained.push({ why: 'reused', job: reader });
    }
  }

  const cachePrefixes = partitions
    .filter(({ writers }) => writers.includes(job!))
    .map(({ id }) => keys.cachePartition(id, job));
  return {
    found:
      purgedTables.length + cachePrefixes.length > 0 ||
      [...inventory.jobs, ...live.jobs.map(({ name }) => name)].includes(job!),
    tables: purgedTables.map(({ name }) => name),
    runs: purgedRuns.length,
    answerSets: cachePrefixes.length,
    remnants: [...new Map(retained.map((reference) => [JSON.stringify(reference), reference])).values()],
    digests,
    prefixes: [
      ...cachePrefixes,
      // A failed load's record holds the invalid cell, and a graph server's spec holds its prompts.
      ...inventory.tasks.filter((task) => !activeTasks.includes(task)).map(({ key }) => key),
      ...purgedTables.map(({ name }) => keyPrefixes.tableNameMarkers(name)),
      ...(job ? [keyPrefixes.job(job)] : []),
    ],
  };
}

/** Permanently erases a table or a job. Every process that writes for the target must have stopped. */
export function purgeFromStore(
  store: Backend,
  gcBarrier: GcBarrier,
  getLiveReferences: () => LiveReferences,
  target: PurgeTarget,
): Promise<PurgeResult> {
  return gcBarrier.runCollection(async () => {
    const inventory = await readInventory(store);
    const { digests, prefixes, ...result } = await planPurge(store, inventory, getLiveReferences(), target);
    if (target.dryRun) return { ...result, versions: digests.length };
    let erasedCount = 0;
    for (const digest of digests)
      if (await gcBarrier.runIfUnused(digest, () => eraseVersion(store, digest))) erasedCount++;
    if (erasedCount < digests.length) {
      throw new ValidationError('InUse', 'A push or a run has just stored the same rows again. Repeat the purge.');
    }
    await eraseUnreferencedImages(store, (digest, erase) => gcBarrier.runIfUnused(digest, erase));
    await store.eraseIncompleteWrites();
    for (const keyPrefix of prefixes) await store.erase(keyPrefix);
    return { ...result, versions: erasedCount };
  });
}
