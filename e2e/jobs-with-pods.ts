import { KubeClient } from '../operator/kube/client.ts';
import { ANNOTATIONS, LABELS, type Pod } from '../operator/kube/cluster.ts';
import { Informer } from '../operator/kube/informer.ts';

/** The most AgentJobs that have had a pod at once, pending or stopping ones included. One watch sees the changes in order. */
export async function watchJobsWithPods(namespace: string, signal: AbortSignal): Promise<{ most: number }> {
  const seen = { most: 0 };
  const pods = new Informer<Pod>(new KubeClient(), 'Pod', { namespaces: [namespace], labelSelector: LABELS.owner });
  pods.onChange(() => {
    const owners = pods
      .listAll()
      .filter(({ status }) => status?.phase !== 'Succeeded' && status?.phase !== 'Failed')
      .map(({ metadata }) => metadata.annotations![ANNOTATIONS.owner]!)
      .filter((owner) => owner.startsWith('AgentJob/'));
    seen.most = Math.max(seen.most, new Set(owners).size);
  });
  await pods.start(signal);
  return seen;
}
