import { readdirSync, rmSync, writeFileSync } from 'node:fs';
import { mkdir, mkdtemp, readdir, rm, writeFile } from 'node:fs/promises';
import { basename, join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { buildConditions, createReconcilingState, createStalledState, type ResourceState } from '../api/conditions.ts';
import { ApwaError } from '../api/errors.ts';
import type { Kind, Resource } from '../api/v1alpha1/kinds.ts';
import { FileSystemStore } from '../store/file-system.ts';
import { keyPrefixes, keys, parseDigest } from '../store/keys.ts';
import { readJson, writeRecord } from '../store/record.ts';
import type { Store } from '../store/store.ts';

export const DEFAULT_STATE_DIRECTORY = '.apwa';

const SCRATCH_NAME = /^\.run-(\d+)-/;
// The start time distinguishes this process, with all of its threads, from a dead one with the same id, as in a container.
const PROCESS_SCRATCH_PREFIX = `.run-${process.pid}-${Math.trunc(performance.timeOrigin)}-`;
const RUNNING_MESSAGE = /^Process (\d+) runs it\.$/;
const PIN_PREFIX = 'pin-';
const PRUNE_LOCK = 'prune-lock';
const LOCK_POLL_MS = 20;

export async function createStateDirectory(stateDirectory: string): Promise<void> {
  // Prompts and responses do not belong in Git.
  if (await mkdir(stateDirectory, { recursive: true, mode: 0o700 }))
    await writeFile(join(stateDirectory, '.gitignore'), '*\n');
}

export function openLocalStore(stateDirectory: string): Store {
  return new FileSystemStore(stateDirectory);
}

/** Without a cluster, resources are kept in the store. Their `apiVersion` serves as the format version. */
export async function readLocalObject<K extends Kind>(
  stateDirectory: string,
  kind: K,
  name: string,
): Promise<Resource<K> | undefined> {
  return readJson(openLocalStore(stateDirectory), keys.localObject(kind, name));
}

export async function listLocalObjects<K extends Kind>(stateDirectory: string, kind: K): Promise<Resource<K>[]> {
  const store = openLocalStore(stateDirectory);
  const objectKeys = await store.list(keyPrefixes.localObjects(kind));
  const objects = await Promise.all(objectKeys.map((key) => readJson<Resource<K>>(store, key)));
  return objects.flatMap((object) => object ?? []);
}

export function saveLocalObject(stateDirectory: string, resource: Resource<Kind>): Promise<void> {
  return writeRecord(openLocalStore(stateDirectory), keys.localObject(resource.kind, resource.metadata.name), resource);
}

/** Whether the process that created the scratch directory `name` is still running. */
function isOwnerAlive(name: string, pid: number): boolean {
  if (pid === process.pid) return name.startsWith(PROCESS_SCRATCH_PREFIX);
  try {
    return process.kill(pid, 0);
  } catch (error) {
    return (error as NodeJS.ErrnoException).code === 'EPERM';
  }
}

function parseOwnerPid(name: string): number {
  return Number(SCRATCH_NAME.exec(name)?.[1]);
}

/** The state that this process stores while it runs an object. */
export function createRunningState(): ResourceState {
  return createReconcilingState('Running', `Process ${process.pid} runs it.`);
}

/** A killed process stores no final state, so this reports its Running state as Interrupted. */
export function replaceStaleState<T extends Resource<Kind>>(stateDirectory: string, object: T): T {
  const message = object.status?.conditions?.find((condition) => RUNNING_MESSAGE.test(condition.message))?.message;
  if (!message) return object;
  const pid = Number(RUNNING_MESSAGE.exec(message)![1]);
  if (readdirSync(stateDirectory).some((name) => parseOwnerPid(name) === pid && isOwnerAlive(name, pid))) return object;
  const state = createStalledState({
    reason: 'Interrupted',
    message: `Process ${pid} ended before the run did. Run the same command again to resume.`,
  });
  return { ...object, status: { ...object.status, conditions: buildConditions(state, 1) } };
}

/**
 * Calls `use` with a scratch directory that also holds the caller's lock files, and deletes those of dead processes.
 * It is inside `stateDirectory` because /tmp is often backed by memory.
 */
export async function withStateScratch<T>(stateDirectory: string, use: (scratch: string) => Promise<T>): Promise<T> {
  const scratchDirectory = await createScratchDirectory(stateDirectory);
  try {
    return await use(scratchDirectory);
  } finally {
    await rm(scratchDirectory, { recursive: true, force: true });
  }
}

/** As `withStateScratch`, for a caller that deletes the directory itself. */
export async function createScratchDirectory(stateDirectory: string): Promise<string> {
  await createStateDirectory(stateDirectory);
  for (const name of await readdir(stateDirectory)) {
    const pid = parseOwnerPid(name);
    if (pid && !isOwnerAlive(name, pid)) await rm(join(stateDirectory, name), { recursive: true, force: true });
  }
  return mkdtemp(join(stateDirectory, PROCESS_SCRATCH_PREFIX));
}

/** The other live users of `stateDirectory`, in this process or another, each with the files in its scratch directory. */
export function listOtherUsers(
  stateDirectory: string,
  scratchDirectory: string,
): { pid: number; fileNames: string[] }[] {
  return readdirSync(stateDirectory).flatMap((name) => {
    const pid = parseOwnerPid(name);
    if (!pid || name === basename(scratchDirectory) || !isOwnerAlive(name, pid)) return [];
    try {
      return { pid, fileNames: readdirSync(join(stateDirectory, name)) };
    } catch (error) {
      if ((error as NodeJS.ErrnoException).code === 'ENOENT') return [];
      throw error;
    }
  });
}

/**
 * Two runs of one job would make every request twice. Each writes its lock before it reads the others, so at least one
 * detects the conflict. This is synchronous so that, of two runs on one thread, exactly one gets the lock.
 */
export function lockJob(stateDirectory: string, scratchDirectory: string, job: string): void {
  const lockName = `job-${job.slice(0, 200)}`;
  writeFileSync(join(scratchDirectory, lockName), '');
  const holder = listOtherUsers(stateDirectory, scratchDirectory).find(({ fileNames }) => fileNames.includes(lockName));
  if (!holder) return;
  rmSync(join(scratchDirectory, lockName));
  throw new ApwaError('AlreadyRunning', `Process ${holder.pid} is already running "${job}" in ${stateDirectory}.`);
}

/** Calls `use` while no other user of `stateDirectory` holds `lockName`. The lock of a dead process does not count. */
export async function withExclusiveLock(
  stateDirectory: string,
  scratchDirectory: string,
  lockName: string,
  use: () => Promise<void>,
): Promise<void> {
  const lockPath = join(scratchDirectory, lockName);
  for (;;) {
    writeFileSync(lockPath, '');
    if (!listOtherUsers(stateDirectory, scratchDirectory).some(({ fileNames }) => fileNames.includes(lockName))) break;
    rmSync(lockPath);
    await sleep(Math.random() * LOCK_POLL_MS);
  }
  try {
    await use();
  } finally {
    rmSync(lockPath);
  }
}

/**
 * Protects a table version from pruning while `scratchDirectory` exists. A pin is written before prune locks are read,
 * and a lock before pins are read, so either the pruner sees the pin or this function waits until it has finished.
 */
export async function pinTable(stateDirectory: string, scratchDirectory: string, hash: string): Promise<void> {
  await writeFile(join(scratchDirectory, PIN_PREFIX + hash), '');
  while (listOtherUsers(stateDirectory, scratchDirectory).some(({ fileNames }) => fileNames.includes(PRUNE_LOCK)))
    await sleep(LOCK_POLL_MS);
}

/** Calls `prune` with the digests that other users have pinned. Their `pinTable` calls block until it resolves. */
export async function withPruneLock(
  stateDirectory: string,
  scratchDirectory: string,
  prune: (pinnedDigests: string[]) => Promise<void>,
): Promise<void> {
  await writeFile(join(scratchDirectory, PRUNE_LOCK), '');
  try {
    const fileNames = listOtherUsers(stateDirectory, scratchDirectory).flatMap((user) => user.fileNames);
    await prune(fileNames.filter((name) => name.startsWith(PIN_PREFIX)).map(parseDigest));
  } finally {
    await rm(join(scratchDirectory, PRUNE_LOCK));
  }
}
