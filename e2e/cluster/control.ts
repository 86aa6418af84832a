import { execFile } from 'node:child_process';
import { fileURLToPath } from 'node:url';
import { promisify } from 'node:util';

type Component = 'apiserver' | 'policy-agent' | 'controller-manager' | 'scheduler' | 'proxy' | 'kubelet';

/** False when APWA_E2E_KUBECONFIG names someone else's cluster, whose parts are not ours to stop. */
export const isOwnCluster = !process.env.APWA_E2E_KUBECONFIG;

async function cluster(...args: string[]): Promise<string> {
  if (!isOwnCluster) throw new Error("This test needs the project's own cluster: unset APWA_E2E_KUBECONFIG.");
  return (await promisify(execFile)(fileURLToPath(new URL('cluster.sh', import.meta.url)), args)).stdout.trim();
}

/** From outside, because a container's first process ignores SIGKILL and SIGSTOP from within. */
export async function signalContainer(id: string, signal: NodeJS.Signals): Promise<void> {
  await cluster('signal', id, signal);
}

/** A directory on the node with a capacity of `size`, such as 32m. */
export async function mountTmpfs(name: string, size: string): Promise<{ path: string; remove(): Promise<unknown> }> {
  return { path: await cluster('tmpfs', name, size), remove: () => cluster('tmpfs', name) };
}

/** Runs `action` while a component is dead. Without the policy agent, the cluster enforces no policy. */
export async function withComponentStopped<T>(component: Component, action: () => Promise<T>): Promise<T> {
  await cluster('stop', component);
  try {
    return await action();
  } finally {
    await cluster('start', component);
  }
}
