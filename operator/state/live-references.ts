import type { Resource } from '../api/v1alpha1/kinds.ts';
import { computeFingerprint } from '../common/json.ts';
import { getGraphJobName } from '../engine/snapshot.ts';
import { ANNOTATIONS } from '../kube/cluster.ts';
import type { LiveReferences } from '../store/inventory.ts';
import { assignmentKeys } from '../store/keys.ts';
import type { PurgeRequest, PurgeTarget } from '../store/purge.ts';

export type ResourcesByKind = { [K in PurgeRequest['kind']]: Resource<K>[] };

export function getPublisher({ metadata, spec, status }: Resource<'DataTable'>): string | undefined {
  return spec.source?.stored && (metadata.annotations?.[ANNOTATIONS.publisher] ?? status?.lineage?.job);
}

/** Lists the stored data that these objects reference, which garbage collection must keep. */
export function listLiveReferences({ DataTable, AgentJob, WorkflowGraph }: ResourcesByKind): LiveReferences {
  return {
    tables: DataTable.map((table) => ({
      name: table.metadata.name,
      digests: [table.status?.digest, table.spec.source?.stored?.digest].filter((digest) => digest !== undefined),
      publisher: getPublisher(table),
    })),
    jobs: [
      ...AgentJob.map(({ metadata, status }) => ({
        name: metadata.name,
        run: status?.run,
        ended: Boolean(status?.ended),
      })),
      ...WorkflowGraph.map(({ metadata, status }) => ({
        name: getGraphJobName(metadata.name),
        run: status?.run,
        ended: Boolean(status?.optimization ?? status?.failure),
      })),
    ],
    keyPrefixes: DataTable.flatMap(({ status }) => (status?.loading ? [assignmentKeys.task(status.loading)] : [])),
  };
}

export function getPurgeTarget({ kind, name, ...options }: PurgeRequest): PurgeTarget {
  if (kind === 'DataTable') return { table: name, ...options };
  return { job: kind === 'WorkflowGraph' ? getGraphJobName(name) : name, ...options };
}

export function getInspectionKeyPrefix({ metadata, spec }: Resource<'Capability'>): string {
  return assignmentKeys.task(computeFingerprint([metadata.uid, spec]));
}
