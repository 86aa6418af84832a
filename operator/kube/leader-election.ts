import { setMaxListeners } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import { getPublicErrorInfo } from '../api/errors.ts';
import { log } from '../common/log.ts';
import type { KubeClient, KubeObject } from './client.ts';

interface Lease extends KubeObject {
  spec: { holderIdentity?: string; leaseDurationSeconds?: number; renewTime?: string };
}

const LEASE_SECONDS = 15;
// Shorter than the lease, so that a leader stops before another can start.
const RENEW_DEADLINE_MS = 10_000;
const RENEW_INTERVAL_MS = 2500;
const ACQUIRE_INTERVAL_MS = 500;

export interface Leader {
  address: string;
  /** Aborts when another replica leads. */
  deposed: AbortSignal;
}

export class LeaderElection {
  readonly #kube: KubeClient;
  readonly #name: string;
  readonly #identity: string;
  // Expiry is measured from when this process observed the lease change, so clock skew does not matter.
  #observed = { version: '', at: 0 };
  #heldLease: Lease | undefined;
  #isReleased = false;
  #otherLeader: { identity?: string; term: AbortController } = { term: new AbortController() };

  /** `identity` is the pod's name, "_" and its address. */
  constructor(kube: KubeClient, name: string, identity: string) {
    this.#kube = kube;
    this.#name = name;
    this.#identity = identity;
  }

  /** Resolves once this process is the leader. After `onLost` is called, it must stop acting as the leader. */
  async acquire(onLost: () => void): Promise<void> {
    while (!(await this.#tryAcquireOrRenew())) await sleep(ACQUIRE_INTERVAL_MS);
    void this.#runRenewLoop(setTimeout(onLost, RENEW_DEADLINE_MS));
  }

  /** The other replica that holds the lease, if one does. */
  getLeader(): Leader | undefined {
    const address = this.#otherLeader.identity?.split('_')[1];
    return address ? { address, deposed: this.#otherLeader.term.signal } : undefined;
  }

  #setOtherLeader(identity: string | undefined): void {
    if (identity === this.#otherLeader.identity) return;
    this.#otherLeader.term.abort();
    this.#otherLeader = { identity, term: new AbortController() };
    setMaxListeners(0, this.#otherLeader.term.signal);
  }

  /** Releases the lease, so that a successor need not wait for it to expire. */
  async release(): Promise<void> {
    this.#isReleased = true;
    if (this.#heldLease) await this.#kube.replace('Lease', { ...this.#heldLease, spec: {} });
  }

  async #runRenewLoop(deadline: NodeJS.Timeout): Promise<void> {
    for (await sleep(RENEW_INTERVAL_MS); !this.#isReleased; await sleep(RENEW_INTERVAL_MS))
      if (await this.#tryAcquireOrRenew()) deadline.refresh();
    clearTimeout(deadline);
  }

  async #tryAcquireOrRenew(): Promise<boolean> {
    const { namespace } = this.#kube;
    try {
      const lease = await this.#kube.get<Lease>('Lease', namespace, this.#name);
      const version = lease?.metadata.resourceVersion ?? '';
      if (version !== this.#observed.version) this.#observed = { version, at: performance.now() };
      const isHeldByOther = lease?.spec.holderIdentity && lease.spec.holderIdentity !== this.#identity;
      const isOtherLeaseValid = isHeldByOther && performance.now() - this.#observed.at < LEASE_SECONDS * 1000;
      this.#setOtherLeader(isOtherLeaseValid ? lease.spec.holderIdentity : undefined);
      if (isOtherLeaseValid) return false;
      // The API server requires six fractional digits.
      const renewTime = new Date().toISOString().replace('Z', '000Z');
      const spec = { holderIdentity: this.#identity, leaseDurationSeconds: LEASE_SECONDS, renewTime };
      this.#heldLease = await (lease
        ? this.#kube.replace('Lease', { ...lease, spec })
        : this.#kube.create('Lease', { metadata: { namespace, name: this.#name }, spec }));
      return true;
    } catch (error) {
      log.warn(getPublicErrorInfo(error), 'could not claim the lease');
      return false;
    }
  }
}
