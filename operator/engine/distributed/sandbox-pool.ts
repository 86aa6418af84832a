import { randomBytes } from 'node:crypto';
import type { SandboxClaim } from '../../agents/tools/sandbox-session.ts';
import {
  BRIDGE_PORT,
  type DesiredSandboxes,
  type SandboxEndReason,
  type SandboxState,
  type SandboxStatusList,
} from '../../api/internal/sandbox.ts';
import type { SandboxReply, SandboxRequest } from './connection.ts';

const POLL_INTERVAL_MS = { starting: 250, steady: 1000 };
// Spare sandboxes for this many subtasks hide pod start latency, and leave few pods idle.
const SPARE_SETS = 2;
const SPARE_TTL_MS = 60_000;

interface PooledSandbox extends SandboxState {
  id: string;
  capability: string;
}

interface ClaimRequest {
  capabilities: string[];
  /** Absent for spare sandboxes. */
  grant?(claim: SandboxClaim): void;
}

/** Tells the operator which sandboxes should exist. It deletes the job's other sandboxes. */
export type SyncSandboxes = (desired: DesiredSandboxes) => Promise<SandboxStatusList>;

const isUsable = ({ address, ended }: PooledSandbox): boolean => Boolean(address ?? ended);

/** A run's sandboxes. Each is used by one claim. A claim gets all of its sandboxes at once, so claims cannot deadlock. */
export class SandboxPool {
  readonly #sync: SyncSandboxes;
  readonly #claimed = new Map<PooledSandbox, (end: SandboxEndReason) => void>();
  #unclaimed: PooledSandbox[] = [];
  #pendingRequests: ClaimRequest[] = [];
  #spare: { capabilities: string[]; expiresAt: number };
  #status: SandboxStatusList = { limit: 0, quotaExceeded: false, sandboxes: {} };
  #syncRequested = Promise.withResolvers<void>();

  /** `expected` are the Capabilities that the first subtasks will probably claim. */
  constructor(sync: SyncSandboxes, expected: string[] = []) {
    this.#sync = sync;
    this.#spare = { capabilities: expected, expiresAt: performance.now() + SPARE_TTL_MS };
  }

  claim(capabilities: string[], signal?: AbortSignal): Promise<SandboxClaim> {
    return new Promise((grant) => {
      const request = { capabilities, grant };
      this.#pendingRequests.push(request);
      signal?.addEventListener(
        'abort',
        () => (this.#pendingRequests = this.#pendingRequests.filter((other) => other !== request)),
      );
      this.#syncRequested.resolve();
    });
  }

  /** Reconciles until `sync` rejects. The first sync also deletes a previous manager's sandboxes. */
  async run(): Promise<never> {
    for (;;) {
      this.#syncRequested = Promise.withResolvers();
      const sandboxes = [...this.#claimed.keys(), ...this.#unclaimed];
      this.#status = await this.#sync(Object.fromEntries(sandboxes.map(({ id, capability }) => [id, capability])));
      for (const sandbox of sandboxes) Object.assign(sandbox, this.#status.sandboxes[sandbox.id]);
      for (const [{ ended }, notifyEnded] of this.#claimed) if (ended) notifyEnded(ended);
      this.#allocateSandboxes();
      if (this.#unclaimed.every((sandbox) => sandboxes.includes(sandbox))) {
        const timer = setTimeout(
          this.#syncRequested.resolve,
          POLL_INTERVAL_MS[this.#unclaimed.every(isUsable) ? 'steady' : 'starting'],
        );
        await this.#syncRequested.promise;
        clearTimeout(timer);
      }
    }
  }

  #listRequests(): ClaimRequest[] {
    // Sandboxes for later subtasks could fill the quota that the first one is waiting for.
    if (this.#status.quotaExceeded && !this.#claimed.size) return this.#pendingRequests.slice(0, 1);
    const { capabilities, expiresAt } = this.#spare;
    const spareCount = performance.now() < expiresAt && !this.#status.quotaExceeded ? SPARE_SETS : 0;
    return [...this.#pendingRequests, ...Array.from({ length: spareCount }, () => ({ capabilities }))];
  }

  /** Assigns sandboxes, ready ones first, to the oldest requests, and releases the unassigned ones. */
  #allocateSandboxes(): void {
    const { limit } = this.#status;
    const unassigned = this.#unclaimed
      .filter(({ ended }) => ended !== 'Lost')
      .sort((a, b) => +isUsable(b) - +isUsable(a));
    this.#unclaimed = [];
    for (const request of this.#listRequests()) {
      const heldCount = this.#claimed.size + this.#unclaimed.length;
      // A subtask that needs more than the limit runs alone.
      if (!limit || (heldCount && heldCount + request.capabilities.length > limit)) break;
      const sandboxes = request.capabilities.map((capability) => {
        const index = unassigned.findIndex((sandbox) => sandbox.capability === capability);
        return index < 0 ? { id: randomBytes(16).toString('hex'), capability } : unassigned.splice(index, 1)[0]!;
      });
      if (request.grant && sandboxes.every(isUsable)) this.#grantClaim(request, sandboxes);
      else this.#unclaimed.push(...sandboxes);
    }
  }

  #grantClaim(request: ClaimRequest, sandboxes: PooledSandbox[]): void {
    const ended = Promise.withResolvers<SandboxEndReason>();
    this.#pendingRequests.splice(this.#pendingRequests.indexOf(request), 1);
    this.#spare = { capabilities: request.capabilities, expiresAt: performance.now() + SPARE_TTL_MS };
    for (const sandbox of sandboxes) this.#claimed.set(sandbox, ended.resolve);
    request.grant!({
      sandboxes: sandboxes.map(({ id, capability, address }) => ({ id, capability, address, port: BRIDGE_PORT })),
      ended: ended.promise,
      release: () => {
        for (const sandbox of sandboxes) this.#claimed.delete(sandbox);
        this.#syncRequested.resolve();
      },
    });
  }
}

/** One worker's claims on the pool. They are released when its connection closes. */
export class WorkerClaims {
  readonly #pool: SandboxPool | undefined;
  readonly #send: (reply: SandboxReply) => void;
  readonly #claims = new Map<number, SandboxClaim | AbortController>();

  constructor(pool: SandboxPool | undefined, send: (reply: SandboxReply) => void) {
    this.#pool = pool;
    this.#send = send;
  }

  receive(request: SandboxRequest): void {
    const claimId = request[1];
    if (request[0] === 'release') return this.#releaseClaim(claimId);
    const pending = new AbortController();
    this.#claims.set(claimId, pending);
    void this.#pool?.claim(request[2], pending.signal).then(async (claim) => {
      if (pending.signal.aborted) return claim.release();
      this.#claims.set(claimId, claim);
      this.#send(['claimed', claimId, claim.sandboxes]);
      this.#send(['ended', claimId, await claim.ended]);
    });
  }

  #releaseClaim(claimId: number): void {
    const claim = this.#claims.get(claimId);
    this.#claims.delete(claimId);
    if (claim instanceof AbortController) claim.abort();
    else claim?.release();
  }

  close(): void {
    for (const claimId of this.#claims.keys()) this.#releaseClaim(claimId);
  }
}
