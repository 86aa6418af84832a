import { mkdtemp, rm } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { ApwaError, ValidationError } from '../api/errors.ts';
import type { PodOutcome } from '../api/internal/protocol.ts';
import { formatOmissions } from '../api/v1alpha1/documents.ts';
import type { Kind, Resource } from '../api/v1alpha1/kinds.ts';
import { listLocalObjects, openLocalStore, readLocalObject, replaceStaleState } from '../local/state-directory.ts';
import { assignmentKeys } from '../store/keys.ts';
import { readRecord } from '../store/record.ts';
import type { Store } from '../store/store.ts';
import { Tables } from '../tables/tables.ts';
import type { ClusterWorkspace } from './cluster-workspace.ts';

export interface TargetFlags {
  namespace?: string;
  context?: string;
  kubeconfig?: string;
  state?: string;
}

/** The objects and the store of a namespace, or of local runs. */
export interface Workspace {
  title: string;
  store: Store;
  list<K extends Kind>(kind: K): Promise<Resource<K>[]>;
  find<K extends Kind>(kind: K, name: string): Promise<Resource<K>>;
}

/** The Kubernetes client is slow to import, and commands with `--state` do not need it. */
export async function openClusterWorkspace(
  target: TargetFlags,
  access: 'viewer' | 'editor',
): Promise<ClusterWorkspace> {
  return new (await import('./cluster-workspace.ts')).ClusterWorkspace(target, access);
}

export async function openWorkspace(target: TargetFlags): Promise<Workspace> {
  const { state } = target;
  if (state === undefined) return openClusterWorkspace(target, 'viewer');
  return {
    title: state,
    store: openLocalStore(state),
    list: async (kind) => (await listLocalObjects(state, kind)).map((object) => replaceStaleState(state, object)),
    async find<K extends Kind>(kind: K, name: string): Promise<Resource<K>> {
      const object = await readLocalObject(state, kind, name);
      if (!object) throw new ValidationError('NotFound', `No run in ${state} has a ${kind} "${name}".`);
      return replaceStaleState(state, object as Resource<K>);
    },
  };
}

export async function withScratchDirectory<T>(use: (scratchDirectory: string) => Promise<T>): Promise<T> {
  const scratchDirectory = await mkdtemp(join(tmpdir(), 'apwa-'));
  try {
    return await use(scratchDirectory);
  } finally {
    await rm(scratchDirectory, { recursive: true });
  }
}

/** Without a store, the tables are deleted with the scratch directory. */
export function withTables<T>(store: Store | undefined, use: (tables: Tables) => Promise<T>): Promise<T> {
  return withScratchDirectory(async (scratchDirectory) => {
    const tables = new Tables(store ?? openLocalStore(join(scratchDirectory, 'store')), scratchDirectory);
    tables.onOmissions = (omissions) => console.error(formatOmissions(omissions));
    try {
      return await use(tables);
    } finally {
      await tables.close();
    }
  });
}

/** The error that a pod reported, with the detail that status may not hold. */
export async function readReportedError(store: Store, keyPrefix: string): Promise<ApwaError | undefined> {
  const error = (await readRecord<PodOutcome>(store, assignmentKeys.outcome(keyPrefix)))?.problem;
  return error && new ApwaError(error.reason, error.message, error.detail);
}
