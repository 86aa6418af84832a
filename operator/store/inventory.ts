import pLimit from 'p-limit';
import { assignmentKeys, keyPrefixes, keys, parseDigest, parseTableName, subtaskKeys } from './keys.ts';
import { ignoreDamage, readRecord, writeRecord } from './record.ts';
import { type Backend, isKeyPrefix, type Store } from './store.ts';

const PARALLEL_READS = 8;

/** The references from outside the store: a namespace's resources, or the local objects of a state directory. */
export interface LiveReferences {
  tables: { name: string; digests: string[]; publisher?: string }[];
  /** AgentJobs and WorkflowGraphs, by their names in the store. */
  jobs: { name: string; run?: string; ended: boolean }[];
  /** The key prefixes that pods and resources are using. */
  keyPrefixes: string[];
}

export interface StoredPrefix {
  key: string;
  /** The table versions that its records reference. */
  digests: string[];
}

export interface StoredRun extends StoredPrefix {
  job: string;
  id: string;
  hasTranscripts: boolean;
}

export interface NameMarker extends ReferenceMarker {
  key: string;
  table: string;
  digest: string;
}

export interface StoredPartition {
  id: string;
  writers: string[];
  /** The jobs that wrote or read its cached responses. */
  readers: string[];
}

export interface Inventory {
  versions: string[];
  names: NameMarker[];
  pushes: (ReferenceMarker & { key: string })[];
  jobs: string[];
  runs: StoredRun[];
  tasks: StoredPrefix[];
  partitions: StoredPartition[];
}

const mapConcurrently = <T, R>(items: T[], read: (item: T) => Promise<R>): Promise<R[]> =>
  pLimit(PARALLEL_READS).map(items, read);

export async function listChildPrefixes(store: Backend, keyPrefix: string): Promise<string[]> {
  return (await store.listChildren(keyPrefix)).filter(isKeyPrefix).map((name) => name.slice(0, -1));
}

async function readMarkers(store: Backend, keyPrefix: string): Promise<(ReferenceMarker & { key: string })[]> {
  const markers = await mapConcurrently(await store.list(keyPrefix), async (key) => {
    const marker = await ignoreDamage(readRecord<ReferenceMarker>(store, key));
    // The key of a damaged marker still has its digest. With the current time, it is the last to expire.
    return { key, note: marker ?? ((await store.has(key)) && { version: 1 as const, time: Date.now() }) };
  });
  return markers.flatMap(({ key, note: marker }) => (marker ? [{ ...marker, key }] : []));
}

async function readKeyPrefix(store: Backend, key: string): Promise<StoredPrefix & { hasTranscripts: boolean }> {
  const names = await store.listChildren(key);
  const markerPrefix = keyPrefixes.createdMarkers(key);
  const hasMarkers = names.some((name) => key + name === markerPrefix);
  const digests = hasMarkers ? (await store.list(markerPrefix)).map(parseDigest) : [];
  for (const name of names) if (!isKeyPrefix(name)) digests.push(...(await readDigests(store, key + name)));
  return { key, digests, hasTranscripts: names.includes(subtaskKeys.prefix) };
}

/** Reads all references in the store. It opens no table, cache segment or transcript, and lists only the tables. */
export async function readInventory(store: Backend): Promise<Inventory> {
  const versions = [...new Set((await store.list(keyPrefixes.tables)).map(parseDigest))];
  const jobs = await listChildPrefixes(store, keyPrefixes.jobs);
  const runs: StoredRun[] = [];
  const partitionReads: { job: string; partition: string }[] = [];
  for (const job of jobs) {
    const nonRunPrefixes = [keyPrefixes.plans(job), keyPrefixes.partitionMarkers(job)];
    const runIds = (await listChildPrefixes(store, keyPrefixes.job(job))).filter(
      (id) => !nonRunPrefixes.includes(assignmentKeys.run(job, id)),
    );
    runs.push(
      ...(await mapConcurrently(runIds, async (id) => ({
        job,
        id,
        ...(await readKeyPrefix(store, assignmentKeys.run(job, id))),
      }))),
    );
    partitionReads.push(
      ...(await store.listChildren(keyPrefixes.partitionMarkers(job))).map((partition) => ({ job, partition })),
    );
  }
  const readsByPartition = Map.groupBy(partitionReads, ({ partition }) => partition);
  const partitions = await mapConcurrently(await listChildPrefixes(store, keyPrefixes.cache), async (id) => {
    const writers = await listChildPrefixes(store, keys.cachePartition(id));
    return {
      id,
      writers,
      readers: [...new Set([...writers, ...(readsByPartition.get(id) ?? []).map(({ job }) => job)])],
    };
  });
  const names = await readMarkers(store, keyPrefixes.nameMarkers);
  return {
    versions,
    names: names.map((marker) => ({ ...marker, table: parseTableName(marker.key), digest: parseDigest(marker.key) })),
    pushes: await readMarkers(store, keyPrefixes.pushMarkers),
    jobs,
    runs,
    tasks: await mapConcurrently(await listChildPrefixes(store, keyPrefixes.tasks), (id) =>
      readKeyPrefix(store, assignmentKeys.task(id)),
    ),
    partitions,
  };
}

/** `digests` and their transitive lineage inputs. */
export async function addLineageInputs(store: Store, digests: Iterable<string>): Promise<Set<string>> {
  const closure = new Set(digests);
  for (let frontier = [...closure]; frontier.length;) {
    const inputs = (await mapConcurrently(frontier, (digest) => readDigests(store, keys.tableMeta(digest)))).flat();
    frontier = [...new Set(inputs)].filter((digest) => !closure.has(digest));
    for (const digest of frontier) closure.add(digest);
  }
  return closure;
}

/** The versions that are referenced directly, not through lineage. */
export function listReferencedDigests({ names, pushes, runs, tasks }: Inventory, live: LiveReferences): string[] {
  return [
    ...[...live.tables, ...runs, ...tasks].flatMap(({ digests }) => digests),
    ...[...names, ...pushes].map(({ key }) => parseDigest(key)),
  ];
}

/** Deletes the Parquet file first, so that an interrupted erasure leaves no rows behind. */
export async function eraseVersion(store: Store, digest: string): Promise<void> {
  await store.delete(keys.table(digest));
  await store.delete(keys.quarantined(keys.table(digest)));
  await store.delete(keys.tableMeta(digest));
  await store.delete(keys.imageIndex(digest));
}

export interface ReferenceMarker {
  version: 1;
  time: number;
  /** The job that published the version as an output. */
  publisher?: string;
}

export function writeMarker(store: Store, key: string, publisher?: string): Promise<void> {
  return writeRecord(store, key, { version: 1, time: Date.now(), publisher } satisfies ReferenceMarker);
}

/** Records are searched as text, so a digest in a new field is protected without a change here. */
export function findDigests(text: string): string[] {
  return [...new Set(text.match(/sha256:[0-9a-f]{64}/g))];
}

async function readDigests(store: Store, key: string): Promise<string[]> {
  return findDigests((await store.get(key))?.toString() ?? '');
}
