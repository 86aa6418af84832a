import { createStalledState, type ResourceState } from '../../api/conditions.ts';
import type { KubeObject } from '../../kube/client.ts';
import { ANNOTATIONS, type BatchJob, type Pod } from '../../kube/cluster.ts';

export const IMAGE_PULL_FAILURES = ['ErrImagePull', 'ImagePullBackOff', 'InvalidImageName', 'ErrImageNeverPull'];
const CRASH_LOOP_RESTART_COUNT = 3;
const RECOVERY_UPTIME_MS = 30_000;
// Allows time for an autoscaler or a busy Job controller. The start timeout also covers a slow image pull.
const SCHEDULING_TIMEOUT_MS = 30_000;
const POD_START_TIMEOUT_MS = 180_000;

export const getAgeMs = ({ metadata }: KubeObject): number => Date.now() - Date.parse(metadata.creationTimestamp!);

function getPodFailure(pod: Pod): ResourceState | undefined {
  const { name, namespace } = pod.metadata;
  const container = pod.status?.containerStatuses?.[0];
  const { waiting, running, terminated } = container?.state ?? {};
  if (IMAGE_PULL_FAILURES.includes(waiting?.reason ?? '')) {
    const message = `Pod ${name} cannot pull ${container!.image}. Check the chart's image and pods.imagePullSecrets.`;
    return createStalledState({ reason: 'ImageUnavailable', message });
  }
  const hasRecovered = running && Date.now() - new Date(running.startedAt!).getTime() > RECOVERY_UPTIME_MS;
  if (container && container.restartCount >= CRASH_LOOP_RESTART_COUNT && !hasRecovered && terminated?.exitCode !== 0) {
    if ((terminated ?? container.lastState?.terminated)?.reason === 'OOMKilled') {
      const jobHint =
        pod.metadata.annotations?.[ANNOTATIONS.owner]?.startsWith('AgentJob/') && container.name !== 'table'
          ? `spec.resources.${container.name}.limits.memory, up to the chart's caps.memory, or `
          : '';
      const message = `Pod ${name} keeps running out of memory. Raise ${jobHint}pods.resources.${container.name} in the chart.`;
      return createStalledState({ reason: 'OutOfMemory', message });
    }
    return createStalledState({
      reason: 'CrashLoop',
      message: `Pod ${name} keeps crashing. See: kubectl logs -n ${namespace} ${name}`,
    });
  }
  if (pod.status?.phase !== 'Pending') return undefined;
  const unscheduled = pod.status.conditions?.find(({ type, status }) => type === 'PodScheduled' && status === 'False');
  if (unscheduled && getAgeMs(pod) > SCHEDULING_TIMEOUT_MS) {
    return createStalledState({
      reason: 'Unschedulable',
      message: `Pod ${name} cannot be scheduled: ${unscheduled.message}`,
    });
  }
  if (getAgeMs(pod) < POD_START_TIMEOUT_MS) return undefined;
  const message = `Pod ${name} does not start. See: kubectl describe pod -n ${namespace} ${name}`;
  return createStalledState({ reason: 'PodNotStarting', message });
}

/** Returns why an owner's pods cannot run, if the failure is unlikely to be transient. */
export function findPodFailure(jobs: BatchJob[], pods: Pod[]): ResourceState | undefined {
  const podFailure = pods
    .filter(({ metadata }) => !metadata.deletionTimestamp)
    .map(getPodFailure)
    .find(Boolean);
  const jobWithoutPod = jobs.find(
    (job) =>
      getAgeMs(job) > SCHEDULING_TIMEOUT_MS && !job.status?.active && !job.status?.failed && !job.status?.succeeded,
  );
  if (podFailure || !jobWithoutPod) return podFailure;
  const { name, namespace } = jobWithoutPod.metadata;
  const message = `Kubernetes creates no pod, often for a quota. See: kubectl describe job -n ${namespace} ${name}`;
  return createStalledState({ reason: 'PodsRefused', message });
}
