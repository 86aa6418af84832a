import {
  createReconcilingState,
  createStalledState,
  getCurrentState,
  type ResourceState,
} from '../../api/conditions.ts';
import type { RunSpec } from '../../api/internal/run.ts';
import { API_VERSION } from '../../api/v1alpha1/fields.ts';
import { buildApiPath, KubeError } from '../../kube/client.ts';
import { ANNOTATIONS } from '../../kube/cluster.ts';
import type { Context, ReconcileState } from '../context.ts';
import { createTableLookup, getBlockingState, type TableLookup } from '../inputs.ts';
import { getStagedState, STAGED_ANNOTATION } from './staged-output.ts';

interface OutputVersion {
  name: string;
  digest: string;
}

type Publisher = Pick<RunSpec, 'job' | 'id'>;

/** The first publisher owns a table name. Publishers are compared by name, so a recreated job keeps its outputs. */
export function findOutputConflict(
  lookup: TableLookup,
  job: string,
  outputs: { name: string }[],
): ResourceState | undefined {
  for (const { name } of outputs) {
    const table = lookup(name);
    const publisher = table?.spec.source?.stored && table.metadata.annotations?.[ANNOTATIONS.publisher];
    if (!table || publisher === job) continue;
    const ownership = publisher ? `was published by AgentJob "${publisher}"` : 'exists and no job published it';
    const message = `DataTable "${name}" ${ownership}. Rename the output, or delete that DataTable.`;
    return createStalledState({ reason: 'OutputConflict', message });
  }
  return undefined;
}

const PUBLISHING = createReconcilingState('Publishing', 'The outputs are being published.');
// Longer than the informer's lag for a new DataTable.
const CLAIM_TTL_MS = 5000;
const claims = new Map<string, { job: string; expiresAt: number }>();

/** Claims all of `names` or none, so that two jobs that end together cannot each publish part of their outputs. */
function tryClaimNames(names: string[], job: string): boolean {
  const now = Date.now();
  for (const [name, { expiresAt }] of claims) if (expiresAt < now) claims.delete(name);
  if (names.some((name) => (claims.get(name)?.job ?? job) !== job)) return false;
  for (const name of names) claims.set(name, { job, expiresAt: now + CLAIM_TTL_MS });
  return true;
}

// The statuses with which an admission policy, a webhook or a quota rejects a write. No watch reports their end.
const REJECTION_STATUSES = [400, 403, 422];
const REJECTION_RECHECK_MS = 5000;

/** Sets no owner reference and no label, so that neither garbage collection nor a GitOps prune deletes a result. */
async function writeOutput(
  { cluster: { kube, resources } }: Context,
  namespace: string,
  run: Publisher,
  { name, digest }: OutputVersion,
  mode: 'dryRun' | 'stage' | 'commit',
): Promise<void> {
  const existing = resources.DataTable.get(namespace, name);
  const annotations = { [ANNOTATIONS.publisher]: run.job, [ANNOTATIONS.run]: run.id };
  const staged = mode === 'commit' ? undefined : digest;
  const spec = { source: { stored: { digest } } };
  const path = buildApiPath('DataTable', namespace, existing && name) + (mode === 'dryRun' ? '?dryRun=All' : '');
  if (existing) {
    const { resourceVersion } = existing.metadata;
    const metadata = { resourceVersion, annotations: { ...annotations, [STAGED_ANNOTATION]: staged ?? null } };
    await kube.request('PATCH', path, { metadata, spec }, 'application/merge-patch+json');
  } else {
    const metadata = { namespace, name, annotations: { ...annotations, [STAGED_ANNOTATION]: staged } };
    await kube.request('POST', path, { apiVersion: API_VERSION, kind: 'DataTable', metadata, spec });
  }
}

/**
 * Performs the next phase of a two-phase commit, whose whole state is on the DataTables. No output is committed until
 * every output is staged and its status says so. At any point, the outputs that are Ready are therefore of one run.
 */
async function advanceCommit(
  context: Context,
  namespace: string,
  run: Publisher,
  outputs: OutputVersion[],
): Promise<void> {
  const lookup = createTableLookup(context, namespace);
  const writeOutputs = (selected: OutputVersion[], mode: Parameters<typeof writeOutput>[4]): Promise<unknown> =>
    Promise.all(selected.map((output) => writeOutput(context, namespace, run, output, mode)));
  const unwritten = outputs.filter(({ name, digest }) => {
    const table = lookup(name);
    return table?.spec.source?.stored?.digest !== digest || table.metadata.annotations?.[ANNOTATIONS.run] !== run.id;
  });
  if (unwritten.length === 0) {
    const staged = outputs.filter(({ name }) => getStagedState(lookup(name)!));
    if (staged.every(({ name }) => getCurrentState(lookup(name)!)?.reason === PUBLISHING.reason))
      await writeOutputs(staged, 'commit');
  } else if (outputs.length === 1) await writeOutputs(unwritten, 'commit');
  else {
    // A rejection that the dry run finds leaves all of the previous run's outputs Ready.
    await writeOutputs(unwritten, 'dryRun');
    await writeOutputs(unwritten, 'stage');
  }
}

/** Publishes a run's outputs as DataTables. Resolves to undefined when all of them are Ready. */
export async function publishTables(
  context: Context,
  namespace: string,
  run: Publisher,
  outputs: OutputVersion[],
): Promise<ReconcileState | undefined> {
  const lookup = createTableLookup(context, namespace);
  const conflict = findOutputConflict(lookup, run.job, outputs);
  if (conflict) return { state: conflict };
  const newNames = outputs.flatMap(({ name }) => (lookup(name) ? [] : `${namespace}/${name}`));
  if (!tryClaimNames(newNames, run.job)) return { state: PUBLISHING, requeueMs: CLAIM_TTL_MS / 5 };
  try {
    await advanceCommit(context, namespace, run, outputs);
  } catch (error) {
    if (!(error instanceof KubeError) || !REJECTION_STATUSES.includes(error.status)) throw error;
    const message = `The write of an output was rejected, and is retried every ${REJECTION_RECHECK_MS / 1000} s. ${error.message}`;
    return { state: createStalledState({ reason: error.reason, message }), requeueMs: REJECTION_RECHECK_MS };
  }

  for (const { name, digest } of outputs) {
    const table = lookup(name);
    const blockingState = getBlockingState('DataTable', name, table);
    if (blockingState?.phase === 'Stalled') return { state: blockingState };
    // An output whose digest is unchanged is Ready before it is staged, so its lineage is checked too.
    if (blockingState || table!.status!.digest !== digest || table!.status!.lineage?.run !== run.id)
      return { state: PUBLISHING };
  }
  return undefined;
}
