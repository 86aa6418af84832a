import { createReconcilingState } from '../../api/conditions.ts';
import type { Resource } from '../../api/v1alpha1/kinds.ts';
import { type ClusterCache, isLive, LABELS } from '../../kube/cluster.ts';

type AgentJob = Resource<'AgentJob'>;

export const QUEUED = createReconcilingState(
  'Queued',
  "The job starts when a slot is free. The chart's caps.runningJobs limits the number of running jobs.",
);

// Covers API server latency, informer lag, and the gap between a run's pods and its export pods.
const RESERVATION_TTL_MS = 30_000;

const isQueued = ({ status }: AgentJob): boolean =>
  Boolean(status?.conditions?.some(({ reason }) => reason === QUEUED.reason));

interface AdmissionSnapshot {
  holders: AgentJob[];
  waiting: AgentJob[];
  freeSlotCount: number;
}

/** Selects the waiting jobs for the free slots: first by the fewest running jobs in the namespace, then by age. */
function selectWaitingJobs({ holders, waiting, freeSlotCount }: AdmissionSnapshot): AgentJob[] {
  if (!freeSlotCount) return [];
  const holdersByNamespace = Map.groupBy(holders, ({ metadata }) => metadata.namespace);
  const getSortKey = ({ metadata, status }: AgentJob): string => {
    const runningCount = String(holdersByNamespace.get(metadata.namespace)?.length ?? 0).padStart(9);
    // A retrying job is ordered by `retryTime`, so that stalled jobs cannot starve a new one.
    return `${runningCount} ${status?.yielded?.retryTime ?? metadata.creationTimestamp} ${metadata.name}`;
  };
  return waiting.toSorted((a, b) => (getSortKey(a) < getSortKey(b) ? -1 : 1)).slice(0, freeSlotCount);
}

/** Allocates the `caps.runningJobs` slots. A job holds its slot until its last pod is deleted. */
export class JobAdmission {
  readonly #cluster: ClusterCache;
  readonly #slotCount: number;
  /** The time of each job's latest admission, by UID. */
  readonly #admissionTimes = new Map<string, number>();

  constructor(cluster: ClusterCache, slotCount: number) {
    this.#cluster = cluster;
    this.#slotCount = slotCount;
  }

  #getSnapshot(requestingJob?: AgentJob): AdmissionSnapshot {
    const { resources, jobs, pods } = this.#cluster;
    const now = Date.now();
    for (const [uid, time] of this.#admissionTimes)
      if (now - time > RESERVATION_TTL_MS) this.#admissionTimes.delete(uid);
    const children = [...jobs.listAll(), ...pods.listAll().filter((pod) => isLive(pod, now))];
    const ownerUids = new Set(children.map(({ metadata }) => metadata.labels?.[LABELS.owner]));
    const holdsSlot = ({ metadata }: AgentJob): boolean =>
      ownerUids.has(metadata.uid) || this.#admissionTimes.has(metadata.uid!);
    const agentJobs = resources.AgentJob.listAll();
    const holders = agentJobs.filter(holdsSlot);
    const waiting = agentJobs.filter(
      (job) => !holdsSlot(job) && (job.metadata.uid === requestingJob?.metadata.uid || isQueued(job)),
    );
    return { holders, waiting, freeSlotCount: Math.max(0, this.#slotCount - holders.length) };
  }

  selectJobsToAdmit(): AgentJob[] {
    return selectWaitingJobs(this.#getSnapshot());
  }

  tryAdmit(job: AgentJob): boolean {
    const uid = job.metadata.uid!;
    if (!this.#admissionTimes.has(uid)) {
      const snapshot = this.#getSnapshot(job);
      if (![...snapshot.holders, ...selectWaitingJobs(snapshot)].some(({ metadata }) => metadata.uid === uid))
        return false;
    }
    this.#admissionTimes.set(uid, Date.now());
    return true;
  }

  /** Drops the job's reservation, so that its slot is free as soon as its pods are deleted. */
  release(job: AgentJob): void {
    this.#admissionTimes.delete(job.metadata.uid!);
  }
}
