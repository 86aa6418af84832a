import { createReconcilingState, createStalledState, getCurrentState, type ResourceState } from '../api/conditions.ts';
import type { Capabilities } from '../api/v1alpha1/capability.ts';
import type { Kind, Resource } from '../api/v1alpha1/kinds.ts';
import type { TableVersion } from '../api/v1alpha1/table.ts';
import { TtlCache } from '../common/ttl-cache.ts';
import {
  type InputNames,
  type Inputs,
  listJobInputs,
  listRequiredCapabilities,
  resolveSpecs,
  type ResourceLookup,
} from '../engine/snapshot.ts';
import { getInspectionKeyPrefix } from '../state/live-references.ts';
import { keys } from '../store/keys.ts';
import { readOutcome } from '../store/run-records.ts';
import type { Store } from '../store/store.ts';
import { readVersion } from '../tables/meta.ts';
import type { Context } from './context.ts';

export type TableLookup = (name: string) => Resource<'DataTable'> | undefined;
export type OrBlocked<T> = { value: T; blocked?: undefined } | { value?: undefined; blocked: ResourceState };

const createWaitingState = (kind: Kind, name: string, cause: string): ResourceState =>
  createReconcilingState('WaitingForInputs', `${kind} "${name}" ${cause}.`);

/** Returns the state that explains why `object` is not usable yet, or undefined if it is Ready. */
export function getBlockingState(
  kind: Kind,
  name: string,
  object: Resource<Kind> | undefined,
): ResourceState | undefined {
  if (!object) return createWaitingState(kind, name, 'does not exist yet. Reconciliation resumes when it is created');
  const state = getCurrentState(object);
  if (state?.phase === 'Ready') return undefined;
  if (state?.phase !== 'Stalled' && state?.reason !== 'WaitingForInputs')
    return createWaitingState(kind, name, 'is not ready');
  const message = `${kind} "${name}": ${state.message}`;
  return state.phase === 'Stalled' ? createStalledState({ reason: state.reason, message }) : { ...state, message };
}

export function createTableLookup({ cluster }: Context, namespace: string): TableLookup {
  return (name) => cluster.resources.DataTable.get(namespace, name);
}

/** Returns `names` and every table that they transitively derive from. */
export function listWithAncestors(lookup: TableLookup, names: string[]): string[] {
  const tableNames = new Set(names);
  for (const name of tableNames) for (const input of lookup(name)?.spec.derive?.from ?? []) tableNames.add(input);
  return [...tableNames];
}

/** Checks every ancestor, because a derived table's status can lag behind an input that has just changed. */
function getTablesBlockingState(lookup: TableLookup, names: string[]): ResourceState | undefined {
  for (const name of listWithAncestors(lookup, names)) {
    const table = lookup(name);
    const blocked = getBlockingState('DataTable', name, table);
    if (blocked) return blocked;
    const isStale = table!.status!.lineage?.inputs?.some(
      (input) => lookup(input.name)?.status?.digest !== input.digest,
    );
    if (isStale) return createWaitingState('DataTable', name, 'is not ready');
  }
  return undefined;
}

export async function readStoredVersion(store: Store, digest: string): Promise<TableVersion | undefined> {
  return (await store.has(keys.table(digest))) ? readVersion(store, digest) : undefined;
}

export async function readCurrentVersions(
  context: Context,
  store: Store,
  namespace: string,
  names: string[],
): Promise<OrBlocked<Record<string, TableVersion>>> {
  const lookup = createTableLookup(context, namespace);
  const blocked = getTablesBlockingState(lookup, names);
  if (blocked) return { blocked };
  const value: Record<string, TableVersion> = {};
  // Read every digest before the first await, so that they form a consistent snapshot.
  for (const [name, digest] of names.map((name) => [name, lookup(name)!.status!.digest!] as const)) {
    const version = await readStoredVersion(store, digest);
    if (!version) {
      context.enqueue('DataTable', namespace, name);
      return { blocked: createWaitingState('DataTable', name, 'is not ready') };
    }
    value[name] = version;
  }
  return { value };
}

/** Loads tool definitions from the store, because a Capability's status holds only the tool names. */
async function loadCapabilityTools(
  context: Context,
  store: Store,
  capabilities: Resource<'Capability'>[],
): Promise<OrBlocked<Capabilities | undefined>> {
  const value: Capabilities = {};
  for (const capability of capabilities) {
    const { namespace, name } = capability.metadata;
    const tools = (await readOutcome(store, getInspectionKeyPrefix(capability)))?.tools;
    if (!tools) {
      context.enqueue('Capability', namespace!, name);
      return { blocked: createWaitingState('Capability', name, 'is not ready') };
    }
    value[name] = { spec: capability.spec, tools };
  }
  return { value: capabilities.length ? value : undefined };
}

// Cached because listing the input names parses the job's SQL.
const inputNamesByJob = new TtlCache<Awaited<ReturnType<typeof listJobInputs>>>(600_000);

export function getInputNames({ metadata, spec }: Resource<'AgentJob'>): ReturnType<typeof listJobInputs> {
  return inputNamesByJob.get(`${metadata.uid} ${metadata.generation}`, () => listJobInputs(spec));
}

/** Resolves the current version of every input of `job`. */
export async function resolveJobInputs(
  context: Context,
  store: Store,
  job: Resource<'AgentJob'>,
): Promise<OrBlocked<Inputs>> {
  return resolveInputs(context, store, job.metadata.namespace!, await getInputNames(job));
}

/** Resolves the current versions of the objects in `names` and of the objects that they reference. */
export async function resolveInputs(
  context: Context,
  store: Store,
  namespace: string,
  names: InputNames,
): Promise<OrBlocked<Inputs>> {
  let blocked: ResourceState | undefined;
  const findResource: ResourceLookup = (kind, name) => {
    const object = context.cluster.resources[kind].get(namespace, name);
    blocked ??= getBlockingState(kind, name, object);
    return object;
  };
  const specs = resolveSpecs(names, findResource);
  const requiredCapabilities = listRequiredCapabilities(names, specs.templates).flatMap(
    (name) => findResource('Capability', name) ?? [],
  );
  if (blocked) return { blocked };
  const capabilities = await loadCapabilityTools(context, store, requiredCapabilities);
  if (capabilities.blocked) return capabilities;
  const tables = await readCurrentVersions(context, store, namespace, names.tables);
  return tables.blocked ? tables : { value: { ...specs, capabilities: capabilities.value, tables: tables.value } };
}
