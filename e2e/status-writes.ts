import type { V1ObjectMeta } from '@kubernetes/client-node';
import { KubeClient } from '../operator/kube/client.ts';
import { Informer } from '../operator/kube/informer.ts';

export interface StatusWrite {
  status: string;
  /** The API server's own note of when, which is in whole seconds. */
  second: string;
  /** When the watch showed it, by `performance.now()`. */
  seenMs: number;
}

interface WatchEvent {
  object?: { metadata: V1ObjectMeta; status?: object };
}

/** A list that grows with each write to the status of the namespace's one AgentJob. */
export async function watchStatusWrites(namespace: string, signal: AbortSignal): Promise<StatusWrite[]> {
  const writes: StatusWrite[] = [];
  // The cache drops managedFields, so they are read on the way in.
  const parse = (json: string): WatchEvent => {
    const event = JSON.parse(json) as WatchEvent;
    const time = event.object?.metadata.managedFields?.find(({ subresource }) => subresource === 'status')?.time;
    const status = JSON.stringify(event.object?.status);
    if (time && status !== writes.at(-1)?.status)
      writes.push({ status, second: String(time), seenMs: performance.now() });
    return event;
  };
  await new Informer(new KubeClient(), 'AgentJob', { namespaces: [namespace], parse }).start(signal);
  return writes;
}

export const countPeakPerSecond = (writes: StatusWrite[]): number =>
  Math.max(...[...Map.groupBy(writes, ({ second }) => second).values()].map(({ length }) => length));
