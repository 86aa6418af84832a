import { heartbeat, type ServingSpec } from '../api/internal/protocol.ts';
import type { Controls } from '../api/internal/run.ts';
import { buildControls } from '../engine/snapshot.ts';
import type { ClusterCache } from '../kube/cluster.ts';
import type { RunRegistry } from '../state/run-registry.ts';
import { countHeartbeat } from '../state/usage-metrics.ts';
import type { Store } from '../store/store.ts';
import type { PodCaller } from './auth.ts';

interface HeartbeatContext {
  cluster: ClusterCache;
  runRegistry: RunRegistry;
  /** The store of the caller's namespace. */
  store: Store;
}

/** Records the heartbeat of a manager or a serving pod, and returns its controls until the next one. */
export async function handleHeartbeat(
  { cluster, runRegistry, store }: HeartbeatContext,
  { namespace, owner, keyPrefix, pod, role }: PodCaller,
  body: unknown,
): Promise<Controls> {
  const message = heartbeat.parse(body);
  countHeartbeat({ namespace, role, owner }, message);
  if (role === 'server') {
    const serving = await runRegistry.readSpec<ServingSpec>(store, namespace, owner.uid, keyPrefix);
    const controls = buildControls({ suspend: false }, runRegistry.getModels(namespace, serving));
    return runRegistry.allocateLimits(store, { namespace, consumerId: pod.metadata.uid!, pod }, message, controls);
  }
  const run = await runRegistry.readSpec(store, namespace, owner.uid, keyPrefix);
  const job = cluster.resources[run.graph ? 'WorkflowGraph' : 'AgentJob'].get(namespace, owner.name);
  const controls = runRegistry.getControls(namespace, job, run);
  if (job?.metadata.uid === owner.uid)
    runRegistry.heartbeats.set(owner.uid, {
      ...message,
      podUid: pod.metadata.uid!,
      keyPrefix,
      models: Object.keys(run.models),
      suspended: controls.suspend,
    });
  return runRegistry.allocateLimits(store, { namespace, consumerId: owner.uid, pod }, message, controls);
}
