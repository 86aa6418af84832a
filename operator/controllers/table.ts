import { mkdtemp, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { createReadyState, createReconcilingState, createStalledState, type ResourceState } from '../api/conditions.ts';
import { ValidationError } from '../api/errors.ts';
import { ACCOUNTS, type PodOutcome, type TableTask } from '../api/internal/protocol.ts';
import { getReasonTraits } from '../api/reasons.ts';
import { formatOmissions, type Omissions } from '../api/v1alpha1/documents.ts';
import type { Resource } from '../api/v1alpha1/kinds.ts';
import {
  type DataTableSpec,
  type DataTableStatus,
  POSTGRES_CA_KEY,
  type PostgresConnection,
  type S3Location,
  type TableVersion,
} from '../api/v1alpha1/table.ts';
import { computeBackoffMs } from '../common/backoff.ts';
import { computeFingerprint, type Row } from '../common/json.ts';
import { ANNOTATIONS } from '../kube/cluster.ts';
import { assignmentKeys } from '../store/keys.ts';
import { ensureRecord } from '../store/record.ts';
import { readOutcome } from '../store/run-records.ts';
import type { Store } from '../store/store.ts';
import { buildIdentityEgress, resolveEditorRoute, resolvePostgresRoute } from './access/editor-egress.ts';
import { type OptInKind, requireOptIn } from './access/opt-in.ts';
import type { Context, Reconciler, ReconcileResult, ReconcileState } from './context.ts';
import { createTableLookup, listWithAncestors, readCurrentVersions, readStoredVersion } from './inputs.ts';
import { getStagedState } from './job/staged-output.ts';
import type { Route, RouteRules } from './workloads/egress.ts';
import type { Owner, Workload } from './workloads/specs.ts';
import { runWorkloads, syncChildren } from './workloads/sync.ts';

const S3_SECRET_KEYS = ['AWS_ACCESS_KEY_ID', 'AWS_SECRET_ACCESS_KEY', 'AWS_SESSION_TOKEN'];

/** A failure often has an external cause that no watch reports, such as a file that does not exist yet. */
const RETRY_BACKOFF = { initialMs: 5000, maxMs: 3_600_000, multiplier: 3 };

async function resolveS3Route(context: Context, namespace: string, s3: S3Location): Promise<Route> {
  const url = s3.endpoint ?? `https://s3.${s3.region}.amazonaws.com`;
  const route = await resolveEditorRoute(context, namespace, url, s3.network);
  return s3.serviceAccountName ? { ...route, rules: [...route.rules, ...buildIdentityEgress(context)] } : route;
}

async function resolveTaskRoute(context: Context, namespace: string, task: TableTask): Promise<RouteRules | undefined> {
  const { source, network } = 'load' in task ? task.load : { source: { ...task.export, url: undefined } };
  const { s3, postgres, url } = source ?? {};
  if (s3) return resolveS3Route(context, namespace, { ...s3, network: s3.network ?? network });
  if (postgres) return resolvePostgresRoute(context, namespace, { ...postgres, network: postgres.network ?? network });
  return url ? resolveEditorRoute(context, namespace, url, network) : undefined;
}

function listSecretRefs(s3: S3Location | undefined, postgres: PostgresConnection | undefined): Workload['secrets'] {
  if (postgres) return [postgres.secretKey, POSTGRES_CA_KEY].map((key) => ({ name: postgres.secretName, key }));
  return s3?.secretName ? S3_SECRET_KEYS.map((key) => ({ name: s3.secretName!, key })) : [];
}

/** Builds a workload with only the mounts, egress rules and table access that `task` needs. */
function buildTaskWorkload(id: string, task: TableTask, route: RouteRules | undefined): Workload {
  const isLoad = 'load' in task;
  const { s3, volume, postgres } = (isLoad ? task.load.source : task.export) ?? {};
  const inputVersions = isLoad ? Object.values(task.inputs) : [task.table];
  return {
    role: 'table',
    name: id,
    keyPrefix: assignmentKeys.task(id),
    annotations: {
      [ANNOTATIONS.reads]: inputVersions.map(({ digest }) => digest).join(','),
      [ANNOTATIONS.writes]: String(isLoad),
    },
    egress: route?.rules,
    secrets: listSecretRefs(s3, postgres),
    serviceAccountName: s3?.serviceAccountName,
    configMap: isLoad ? task.load.source?.configMap?.name : undefined,
    claim: volume && { claimName: volume.claimName, readOnly: isLoad },
  };
}

/** Checks everything that the task's pod would mount or connect to, and stops a pod that is no longer allowed. */
async function authorizeTask(
  context: Context,
  owner: Owner,
  id: string,
  task: TableTask,
): Promise<{ workload: Workload; route?: RouteRules }> {
  const namespace = owner.metadata.namespace!;
  try {
    const route = await resolveTaskRoute(context, namespace, task);
    const workload = buildTaskWorkload(id, task, route);
    const references: [OptInKind, string | undefined][] = [
      ['ConfigMap', workload.configMap],
      ['PersistentVolumeClaim', workload.claim?.claimName],
      ['Secret', workload.secrets?.[0]?.name],
      ['ServiceAccount', workload.serviceAccountName],
    ];
    for (const [kind, name] of references) if (name) await requireOptIn(context.cluster.kube, kind, namespace, name);
    return { workload, route };
  } catch (error) {
    if (error instanceof ValidationError) await syncChildren(context, owner, []);
    throw error;
  }
}

/** Runs a load, a query or an export in a pod, and retries with backoff unless the failure is permanent. */
export async function runTableTask(
  context: Context,
  owner: Owner,
  store: Store,
  { id, task, runningState }: { id: string; task: TableTask; runningState: ResourceState },
): Promise<ReconcileState | { done: PodOutcome }> {
  const keyPrefix = assignmentKeys.task(id);
  const outcome = await readOutcome(store, keyPrefix);
  if (outcome && !outcome.problem) return { done: outcome };

  const { workload, route } = await authorizeTask(context, owner, id, task);
  let state = runningState;
  if (outcome?.problem) {
    const { reason, message, invalid } = outcome.problem;
    state = createStalledState({
      reason,
      message: route && getReasonTraits(reason).concernsEgress ? `${message} ${route.hint}` : message,
    });
    const isPermanent = invalid && 'load' in task && task.load.derive;
    const waitMs = Date.parse(outcome.time) + computeBackoffMs(RETRY_BACKOFF, outcome.attempts - 1) - Date.now();
    if (isPermanent || waitMs > 0) {
      await syncChildren(context, owner, []);
      return { state, requeueMs: isPermanent ? undefined : waitMs };
    }
  }
  await ensureRecord(store, assignmentKeys.spec(keyPrefix), task);
  return runWorkloads(context, owner, [{ ...workload, attempt: outcome?.attempts }], state);
}

async function deleteTableTask(store: Store, id: string): Promise<void> {
  for (const key of await store.list(assignmentKeys.task(id))) await store.delete(key);
}

type Table = Resource<'DataTable'>;

const MAX_STATUS_COLUMNS = 100;
// The interval at which to detect a version that was deleted from or added to the store, which no watch reports.
const STORE_RECHECK_MS = 300_000;

/** Whether reloading the source can return different rows. */
export function isExternal({ source }: DataTableSpec): boolean {
  return source !== undefined && !source.inline && !source.stored;
}

function buildLoadedResult(
  id: string,
  version: TableVersion,
  lineage: DataTableStatus['lineage'],
  omissions: Omissions | undefined,
): ReconcileResult<'DataTable'> {
  const { digest, rows, columns } = version;
  return {
    state: createReadyState(
      'Loaded',
      `The table has ${rows} ${rows === 1 ? 'row' : 'rows'}.${omissions ? ` ${formatOmissions(omissions)}` : ''}`,
    ),
    status: {
      digest,
      rows,
      columns: columns.slice(0, MAX_STATUS_COLUMNS),
      lineage,
      omissions,
      loaded: id,
      loading: undefined,
    },
    requeueMs: STORE_RECHECK_MS,
  };
}

async function loadInline(
  { scratchDirectory }: Context,
  store: Store,
  { source, columns }: DataTableSpec,
): Promise<TableVersion> {
  const { Tables } = await import('../tables/tables.ts');
  const directory = await mkdtemp(join(scratchDirectory, 'inline-'));
  const tables = new Tables(store, directory);
  try {
    return await tables.loadRows(source!.inline as Row[], columns);
  } finally {
    await tables.close();
    await rm(directory, { recursive: true });
  }
}

function buildLineage({ metadata, spec }: Table, inputs: Record<string, TableVersion>): DataTableStatus['lineage'] {
  if (spec.derive) return { inputs: Object.entries(inputs).map(([name, { digest }]) => ({ name, digest })) };
  const { [ANNOTATIONS.publisher]: job, [ANNOTATIONS.run]: run } = metadata.annotations ?? {};
  return job && spec.source?.stored ? { job, run } : undefined;
}

async function loadTable(
  context: Context,
  table: Table,
  reloadRequested?: string,
): Promise<ReconcileResult<'DataTable'>> {
  const stagedState = getStagedState(table);
  if (stagedState) return { state: stagedState };
  const { metadata, spec, status = {} } = table;
  const namespace = metadata.namespace!;
  const store = await context.tenants.getStore(namespace, metadata.uid!);
  const from = spec.derive?.from ?? [];
  if (listWithAncestors(createTableLookup(context, namespace), from).includes(metadata.name)) {
    throw new ValidationError('DerivationCycle', 'The table derives from itself. Correct derive.from.');
  }
  const { value: inputs, blocked } = await readCurrentVersions(context, store, namespace, from);
  if (blocked) {
    await syncChildren(context, table, []);
    return { state: blocked };
  }

  const id = computeFingerprint([
    metadata.uid,
    spec,
    inputs,
    reloadRequested,
    metadata.annotations?.[ANNOTATIONS.reload],
  ]);
  const lineage = buildLineage(table, inputs);
  if (status.loading && status.loading !== id) await deleteTableTask(store, status.loading);
  const expectedDigest = spec.source?.stored?.digest ?? (status.loaded === id ? status.digest : undefined);
  const storedVersion = expectedDigest ? await readStoredVersion(store, expectedDigest) : undefined;
  if (storedVersion || spec.source?.stored || spec.source?.inline) {
    await Promise.all([syncChildren(context, table, []), deleteTableTask(store, id)]);
    // An inline table starts no pod, which would create the account. A viewer needs it and may not create it.
    if (spec.source?.inline && !storedVersion)
      await context.cluster.kube.ensureServiceAccount(namespace, ACCOUNTS.viewer);
    const version = storedVersion ?? (spec.source!.inline && (await loadInline(context, store, spec)));
    if (version) return buildLoadedResult(id, version, lineage, status.loaded === id ? status.omissions : undefined);
    const message = "This namespace's store has no such version. Push the file again, or run the job that made it.";
    return { state: createStalledState({ reason: 'VersionNotStored', message }), requeueMs: STORE_RECHECK_MS / 10 };
  }

  const runningState = createReconcilingState(
    'Loading',
    spec.derive ? 'A pod is running the query.' : 'A pod is reading the source.',
  );
  const result = await runTableTask(context, table, store, {
    id,
    task: { version: 1, load: spec, inputs },
    runningState,
  });
  if (!('done' in result)) return { ...result, status: { loading: id } };
  const version = result.done.table!;
  if (spec.derive && expectedDigest && version.digest !== expectedDigest) {
    throw new ValidationError(
      'DigestMismatch',
      `The stored version was lost, and the query now gives other rows. To accept them, change the annotation ${ANNOTATIONS.reload}.`,
    );
  }
  return buildLoadedResult(id, version, lineage, result.done.omissions);
}

export const reconcileTable: Reconciler<'DataTable'> = async (context, table) => {
  // A schedule requests a reload through its AgentJob's status, so that nothing writes to the user's DataTable.
  const reloadRequestTimes = context.cluster.resources.AgentJob.listInNamespace(table.metadata.namespace!).flatMap(
    ({ status }) => (status?.reloading?.tables.includes(table.metadata.name) ? [status.reloading.since] : []),
  );
  const reloadRequested = [...reloadRequestTimes, table.status?.reloadRequested ?? ''].sort().at(-1) || undefined;
  const result = await loadTable(context, table, reloadRequested);
  return { ...result, status: { ...result.status, reloadRequested } };
};
