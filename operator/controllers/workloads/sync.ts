import { createReconcilingState } from '../../api/conditions.ts';
import { ACCOUNTS } from '../../api/internal/protocol.ts';
import type { Resource } from '../../api/v1alpha1/kinds.ts';
import { type AnyKind, ignoreStatusCode, type KubeClient, type KubeObject } from '../../kube/client.ts';
import { ANNOTATIONS, type BatchJob, type ClusterCache, isLive, LABELS, listOwnedBy } from '../../kube/cluster.ts';
import type { Informer } from '../../kube/informer.ts';
import type { Context, ReconcileState } from '../context.ts';
import { QUEUED } from '../job/admission.ts';
import { isSandbox } from '../sandboxes/controller.ts';
import { buildSandboxPolicy } from '../sandboxes/specs.ts';
import { findPodFailure, getAgeMs } from './pod-failure.ts';
import { buildDeployment, buildDisruptionBudget, buildJob, buildPolicy, type Owner, type Workload } from './specs.ts';

/** Some pod failures are timeouts, which no watch event reports. */
const POD_RECHECK_MS = 3000;
// Prevents a pod that fails immediately from being replaced in a tight loop.
const MIN_JOB_AGE_MS = 3000;

export const STARTING = createReconcilingState('Starting', 'The pods are starting.');

const getWorkloadName = ({ metadata }: KubeObject): string | undefined => metadata.labels?.[LABELS.workload];

/** Kubernetes replaces a failed pod only after a backoff of up to six minutes, and never replaces a succeeded one. */
function needsReplacement(job: BatchJob): boolean {
  const { active, failed, succeeded } = job.status ?? {};
  return !active && Boolean(failed || succeeded) && getAgeMs(job) > MIN_JOB_AGE_MS;
}

/** Creates `desired`, or replaces the existing child if its hash annotation differs. */
async function syncByHash<T extends KubeObject>(
  kube: KubeClient,
  kind: AnyKind,
  cache: Informer<T>,
  desired: T,
): Promise<void> {
  const existing = cache.get(desired.metadata.namespace!, desired.metadata.name);
  if (!existing) await ignoreStatusCode(409, kube.create(kind, desired));
  else if (existing.metadata.annotations?.[ANNOTATIONS.hash] !== desired.metadata.annotations![ANNOTATIONS.hash]) {
    await kube.replace(kind, desired);
  }
}

async function syncJob({ kube, jobs }: ClusterCache, desired: BatchJob, mayCreate: boolean): Promise<void> {
  const existing = jobs.get(desired.metadata.namespace!, desired.metadata.name);
  const { parallelism } = desired.spec;
  if (!existing) {
    if (mayCreate) await ignoreStatusCode(409, kube.create('Job', desired));
  } else if (needsReplacement(existing)) await kube.delete('Job', existing);
  else if (existing.spec.parallelism !== parallelism) await kube.mergePatch('Job', existing, { spec: { parallelism } });
}

/** A server with several replicas has a PodDisruptionBudget, so that a drain evicts one replica at a time. */
async function syncDisruptionBudget(
  { kube, disruptionBudgets }: ClusterCache,
  owner: Owner,
  workloads: Workload[],
): Promise<void> {
  const server = workloads.find(({ role, podCount = 1 }) => role === 'server' && podCount > 1);
  const [existing] = listOwnedBy(disruptionBudgets, owner.metadata.namespace!, owner.metadata.uid!);
  if (server && !existing)
    await ignoreStatusCode(409, kube.create('PodDisruptionBudget', buildDisruptionBudget(owner, server)));
  else if (!server && existing) await kube.delete('PodDisruptionBudget', existing);
}

/** Reconciles the owner's children with `workloads`. A policy is created before its pods and deleted after them. */
export async function syncChildren({ cluster, settings }: Context, owner: Owner, workloads: Workload[]): Promise<void> {
  const { kube } = cluster;
  const { namespace, uid } = owner.metadata as { namespace: string; uid: string };
  // A sandbox that is past its grace period may still be running, and must not outlive its policy.
  const pods = listOwnedBy(cluster.pods, namespace, uid).filter((pod) => isLive(pod) || isSandbox(pod));
  const jobs = listOwnedBy(cluster.jobs, namespace, uid);
  const sandboxPolicies = workloads.flatMap(({ name, keyPrefix, sandboxes = {} }) =>
    Object.entries(sandboxes).map(([capability, spec]) =>
      buildSandboxPolicy({ owner, keyPrefix, capability, spec }, name, settings),
    ),
  );
  // The SandboxController creates and deletes these Jobs at the request of their client pod.
  const isActiveSandbox = (job: BatchJob): boolean =>
    sandboxPolicies.some((policy) => getWorkloadName(policy) === getWorkloadName(job));
  const desired = workloads.map((workload) => ({ workload, job: buildJob(owner, workload, settings) }));
  const isDesired = ({ metadata }: BatchJob): boolean => desired.some(({ job }) => job.metadata.name === metadata.name);

  const deployments = listOwnedBy(cluster.deployments, namespace, uid);
  const hasServer = workloads.some(({ role }) => role === 'server');

  if (desired.length > jobs.filter(isDesired).length + deployments.length) {
    await Promise.all(Object.values(ACCOUNTS).map((name) => kube.ensureServiceAccount(namespace, name)));
  }
  const activeWorkloads = new Set([
    ...workloads.map(({ name }) => name),
    ...[...pods, ...jobs, ...sandboxPolicies].map(getWorkloadName),
  ]);
  await Promise.all([
    syncDisruptionBudget(cluster, owner, workloads),
    ...sandboxPolicies.map((policy) => syncByHash(kube, 'NetworkPolicy', cluster.policies, policy)),
    ...desired.map(async ({ workload, job }) => {
      await syncByHash(kube, 'NetworkPolicy', cluster.policies, buildPolicy(owner, workload, settings));
      if (workload.role === 'server')
        return syncByHash(kube, 'Deployment', cluster.deployments, buildDeployment(owner, workload, settings));
      // A terminating manager still commits responses, which a concurrent successor would request again.
      await syncJob(
        cluster,
        job,
        workload.role !== 'manager' || !pods.some((pod) => getWorkloadName(pod) === 'manager'),
      );
    }),
    ...(hasServer ? [] : deployments.map((deployment) => kube.delete('Deployment', deployment))),
    ...(hasServer
      ? []
      : listOwnedBy(cluster.services, namespace, uid).map((service) => kube.delete('Service', service))),
    ...jobs.filter((job) => !isDesired(job) && !isActiveSandbox(job)).map((job) => kube.delete('Job', job)),
    ...listOwnedBy(cluster.policies, namespace, uid)
      .filter((policy) => !activeWorkloads.has(getWorkloadName(policy)))
      .map((policy) => kube.delete('NetworkPolicy', policy)),
  ]);
}

/** Runs `workloads`. The state is `defaultState`, unless the job is queued for a slot or a pod has failed. */
export async function runWorkloads(
  context: Context,
  owner: Owner,
  workloads: Workload[],
  defaultState: ReconcileState['state'] = STARTING,
): Promise<ReconcileState> {
  if (owner.kind === 'AgentJob' && !context.admission.tryAdmit(owner as Resource<'AgentJob'>)) return { state: QUEUED };
  await syncChildren(context, owner, workloads);
  const { namespace, uid } = owner.metadata as { namespace: string; uid: string };
  const { jobs, pods } = context.cluster;
  const listNonSandboxChildren = <T extends KubeObject>(cache: Informer<T>): T[] =>
    listOwnedBy(cache, namespace, uid).filter((child) => !isSandbox(child));
  const podFailure =
    findPodFailure(listNonSandboxChildren(jobs), listNonSandboxChildren(pods)) ?? context.sandboxes.getPodFailure(uid);
  return { state: podFailure ?? defaultState, requeueMs: POD_RECHECK_MS };
}
