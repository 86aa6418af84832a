import { setTimeout as sleep } from 'node:timers/promises';
import { ApwaError, getPublicErrorInfo, ValidationError } from '../../api/errors.ts';
import { objectName } from '../../api/v1alpha1/fields.ts';
import { listRunsWithBatches } from '../../engine/batch/stored-state.ts';
import { getGraphJobName, listGraphInputs, listJobInputs } from '../../engine/snapshot.ts';
import type { KubeObject } from '../../kube/client.ts';
import { listLocalObjects, listOtherUsers, withStateScratch } from '../../local/state-directory.ts';
import { getPublisher, getPurgeTarget, listLiveReferences, type ResourcesByKind } from '../../state/live-references.ts';
import { FileSystemStore } from '../../store/file-system.ts';
import { GcBarrier } from '../../store/garbage-collector.ts';
import { assignmentKeys, keys } from '../../store/keys.ts';
import { purgeFromStore, type PurgeRequest, type PurgeResult, type RetainedReference } from '../../store/purge.ts';
import { openClusterWorkspace, type TargetFlags } from '../workspace.ts';

export type PurgeFlags = TargetFlags & Pick<PurgeRequest, 'keepOutputs' | 'dryRun'>;

// Longer than a pod's grace period.
const DELETION_TIMEOUT_MS = 120_000;

function requireFound(purged: PurgeResult, { kind, name }: PurgeRequest): PurgeResult {
  if (purged.found) return purged;
  throw new ValidationError('NotFound', `Neither the objects nor the store have a ${kind} "${name}".`);
}

async function purgeInCluster(request: PurgeRequest, target: TargetFlags): Promise<PurgeResult> {
  const workspace = await openClusterWorkspace(target, 'editor');
  const { kube, operator } = workspace;
  const requestPurge = async (dryRun: boolean): Promise<PurgeResult> =>
    (await operator.requestJson<PurgeResult>('PUT', 'purges', { ...request, dryRun }))!;
  // The dry run comes first, so that a rejected purge deletes no object.
  const planned = requireFound(await requestPurge(true), request);
  if (request.dryRun) return planned;

  const { kind, name, keepOutputs } = request;
  const object = await kube.get<KubeObject>(kind, kube.namespace, name);
  if (object) await kube.delete(kind, object);
  for (const table of kind === 'AgentJob' && !keepOutputs ? await workspace.list('DataTable') : [])
    if (getPublisher(table) === name) await kube.delete('DataTable', table);
  for (const deadline = Date.now() + DELETION_TIMEOUT_MS; ; await sleep(500)) {
    try {
      return await requestPurge(false);
    } catch (error) {
      if (getPublicErrorInfo(error).reason !== 'StillPresent' || Date.now() > deadline) throw error;
    }
  }
}

/** The tables that each job reads, from its stored object. */
async function listLocalTableReads({
  DataTable,
  AgentJob,
  WorkflowGraph,
}: ResourcesByKind): Promise<{ job: string; table: string }[]> {
  const reads = WorkflowGraph.flatMap(({ metadata, spec }) =>
    spec.optimize ? listGraphInputs(spec).tables.map((table) => ({ job: getGraphJobName(metadata.name), table })) : [],
  );
  for (const { metadata, spec } of AgentJob)
    reads.push(...(await listJobInputs(spec)).tables.map((table) => ({ job: metadata.name, table })));
  return reads.filter(({ table }) => DataTable.some(({ metadata }) => metadata.name === table));
}

async function purgeLocally(request: PurgeRequest, state: string): Promise<PurgeResult> {
  const store = new FileSystemStore(state);
  const objects: ResourcesByKind = {
    DataTable: await listLocalObjects(state, 'DataTable'),
    AgentJob: await listLocalObjects(state, 'AgentJob'),
    WorkflowGraph: await listLocalObjects(state, 'WorkflowGraph'),
  };
  const live = listLiveReferences(objects);
  for (const job of live.jobs) job.ended = true;
  const target = getPurgeTarget(request);
  const planned = requireFound(
    await purgeFromStore(store, new GcBarrier(), () => live, { ...target, dryRun: true }),
    request,
  );
  const [batchRun] = target.job ? await listRunsWithBatches(store, target.job) : [];
  if (batchRun) {
    const directory = store.locate(assignmentKeys.run(batchRun.job, batchRun.id));
    throw new ValidationError(
      'InUse',
      `AgentJob "${batchRun.job}" has batches at its provider. To cancel them, run it with spec.suspend set. To abandon them, delete ${directory}.`,
    );
  }
  for (const { job, table } of await listLocalTableReads(objects)) {
    const reference: RetainedReference = job === target.job ? { why: 'input', table } : { why: 'read', job };
    if (job === target.job || planned.tables.includes(table)) planned.remnants.push(reference);
  }
  if (request.dryRun) return planned;

  // This also deletes the scratch directories of runs that were killed.
  return withStateScratch(state, async (scratchDirectory) => {
    if (listOtherUsers(state, scratchDirectory).length)
      throw new ApwaError('InUse', `Another apwa process is using ${state}. Let it end first.`);
    await purgeFromStore(store, new GcBarrier(), () => live, target);
    for (const table of planned.tables) await store.delete(keys.localObject('DataTable', table));
    await store.delete(keys.localObject(request.kind, request.name));
    return planned;
  });
}

export async function runPurge(kind: PurgeRequest['kind'], name: string, flags: PurgeFlags): Promise<void> {
  if (!objectName.safeParse(name).success) throw new ValidationError('InvalidName', `"${name}" cannot name a ${kind}.`);
  const { state, keepOutputs, dryRun } = flags;
  const request = { kind, name, keepOutputs, dryRun };
  const purged = await (state === undefined ? purgeInCluster(request, flags) : purgeLocally(request, state));
  console.log(formatPurgeResult(request, purged));
}

const RETENTION_REASONS: Record<RetainedReference['why'], string> = {
  same: 'has the same rows',
  derived: 'was derived from these rows',
  read: 'read or made these rows, so its results and cached responses may repeat them',
  input: 'is an input, or has the rows of one step',
  output: 'is an output that was kept',
  requested: 'requested responses that this job may have reused',
  reused: 'may have reused these responses: its results stay, and a new run would request them again',
};

const UNREACHABLE_COPIES =
  'Out of reach: sources, exports and fetched files; manifests in Git and in etcd; what model providers keep; ' +
  "backups, snapshots and a bucket's old object versions; freed disk blocks.";

const formatCount = (count: number, noun: string): string => `${count} ${noun}${count === 1 ? '' : 's'}`;

function formatRetainedReference({ why, table, job = '' }: RetainedReference): string {
  const graph = job.startsWith(getGraphJobName('')) && job.slice(getGraphJobName('').length);
  const [kind, noun, name] = table
    ? ['DataTable', 'table', table]
    : graph
      ? ['WorkflowGraph', 'graph', graph]
      : ['AgentJob', 'job', job];
  return `Not erased: ${kind} "${name}" ${RETENTION_REASONS[why]}. See: apwa ${noun} purge ${name}`;
}

function formatPurgeResult({ kind, name, dryRun }: PurgeRequest, purged: PurgeResult): string {
  const { tables, versions, runs, answerSets, remnants } = purged;
  const parts = [formatCount(versions, 'table version')];
  if (kind !== 'DataTable') {
    parts.push(
      `${formatCount(runs, 'run')} with all transcripts and files`,
      `${formatCount(answerSets, 'set')} of cached responses`,
    );
    parts.push(...tables.map((table) => `the output "${table}"`));
  }
  return [
    `${dryRun ? 'Would erase' : 'Erased'} ${kind} "${name}": ${parts.join(', ')}.`,
    ...new Set(remnants.map(formatRetainedReference)),
    ...(kind === 'DataTable'
      ? []
      : ['Not erased: the templates and Models that it names, and responses that other jobs requested.']),
    UNREACHABLE_COPIES,
  ].join('\n');
}
