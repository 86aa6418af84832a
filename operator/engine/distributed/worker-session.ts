import { WebSocket } from 'ws';
import type { ReadImage } from '../../agents/attachments.ts';
import { type Subtask, SubtaskRunner } from '../../agents/subtask.ts';
import type { Sandbox, SandboxClaim, SandboxHost } from '../../agents/tools/sandbox-session.ts';
import { ApwaError } from '../../api/errors.ts';
import type { SandboxEndReason } from '../../api/internal/sandbox.ts';
import type { TlsPeer } from '../../common/tls.ts';
import { DirectBatchGateway } from '../../llm/batch/gateway.ts';
import type { ReadKey } from '../../llm/language-model.ts';
import type { Permit, RequestLimiter } from '../../llm/request-limiter.ts';
import {
  MAX_FRAME_BYTES,
  PROTOCOL,
  type SandboxReply,
  type SandboxRequest,
  type ToManager,
  type ToWorker,
  WorkerConnection,
} from './connection.ts';

// Packets are dropped until the NetworkPolicy takes effect, and a new attempt connects sooner than TCP's next retransmission.
const HANDSHAKE_TIMEOUT_MS = 3000;
// Within the 30 s that a pod has after SIGTERM.
const DRAIN_TIMEOUT_MS = 20_000;

export interface WorkerOptions extends TlsPeer {
  url: string;
  token: string;
  readKey: ReadKey;
  readImage?: ReadImage;
  storeFile?: SandboxHost['storeFile'];
  /** Asks the worker to finish its requests in flight and leave. */
  signal: AbortSignal;
}

export type DisconnectReason = 'done' | 'lost';

/** Claims sandboxes from the manager's pool. */
class RemoteSandboxes implements SandboxHost {
  readonly #send: (request: SandboxRequest) => void;
  readonly #storeFile: SandboxHost['storeFile'] | undefined;
  readonly #claims = new Map<number, { grant(sandboxes: Sandbox[]): void; end(reason: SandboxEndReason): void }>();
  #lastClaimId = 0;
  #closed = false;

  constructor(send: (request: SandboxRequest) => void, storeFile: SandboxHost['storeFile'] | undefined) {
    this.#send = send;
    this.#storeFile = storeFile;
  }

  async claim(capabilities: string[]): Promise<SandboxClaim> {
    const claimId = ++this.#lastClaimId;
    const [granted, ended] = [Promise.withResolvers<Sandbox[]>(), Promise.withResolvers<SandboxEndReason>()];
    this.#claims.set(claimId, { grant: granted.resolve, end: ended.resolve });
    this.#send(['claim', claimId, capabilities]);
    const release = (): void => {
      this.#claims.delete(claimId);
      this.#send(['release', claimId]);
    };
    return { sandboxes: await granted.promise, ended: ended.promise, release };
  }

  /** After a disconnect, another worker has the subtask, and its files must not be overwritten. */
  async storeFile(key: string, data: Uint8Array | string): Promise<void> {
    if (!this.#closed) await this.#storeFile!(key, data);
  }

  receive(reply: SandboxReply): void {
    if (reply[0] === 'claimed') this.#claims.get(reply[1])?.grant(reply[2]);
    else this.#claims.get(reply[1])?.end(reply[2]);
  }

  close(): void {
    this.#closed = true;
    for (const claim of this.#claims.values()) claim.end('Lost');
  }
}

/** Runs leased subtasks in a worker. Every request first gets a permit from the manager. */
class WorkerSession {
  readonly #connection: WorkerConnection<ToManager, ToWorker>;
  readonly #readKey: ReadKey;
  readonly #readImage: ReadImage | undefined;
  readonly #sandboxes: RemoteSandboxes;
  readonly #pendingPermits = new Map<number, (permit: Permit | Promise<Permit>) => void>();
  readonly #pendingReviews = new Map<number, (shouldResend: boolean) => void>();
  readonly #templates = new Map<number, Subtask['template']>();
  #runner: SubtaskRunner | undefined;
  #batchGateway: DirectBatchGateway | undefined;
  #disconnectReason: DisconnectReason = 'lost';
  #lastRequestId = 0;

  constructor(
    socket: WebSocket,
    { readKey, readImage, storeFile }: WorkerOptions,
    onEnd: (reason: DisconnectReason) => void,
  ) {
    this.#readKey = readKey;
    this.#readImage = readImage;
    this.#sandboxes = new RemoteSandboxes((request) => this.#connection.send(request), storeFile);
    this.#connection = new WorkerConnection(
      socket,
      (message) => this.#handleMessage(message),
      () => {
        this.#sandboxes.close();
        this.#runner?.close();
        this.#batchGateway?.close();
        onEnd(this.#disconnectReason);
      },
    );
  }

  #createLimiter(leaseId: number): RequestLimiter {
    return {
      acquire: (permitRequest) =>
        new Promise((resolve) => {
          this.#pendingPermits.set(++this.#lastRequestId, resolve);
          this.#connection.send(['acquire', this.#lastRequestId, leaseId, permitRequest]);
        }),
      reviewRejection: (rejection) =>
        new Promise((resolve) => {
          this.#pendingReviews.set(++this.#lastRequestId, resolve);
          this.#connection.send(['review', this.#lastRequestId, leaseId, rejection]);
        }),
    };
  }

  #handleMessage(message: ToWorker): void {
    switch (message[0]) {
      case 'spec':
        this.#batchGateway = new DirectBatchGateway(message[1].models, this.#readKey);
        return void (this.#runner = new SubtaskRunner(message[1], this.#readKey, this.#sandboxes, this.#readImage));
      case 'template':
        return void this.#templates.set(message[1], message[2]);
      case 'lease':
        return void this.#runner!.execute(
          { ...message[3], template: this.#templates.get(message[2])! },
          this.#createLimiter(message[1]),
        ).then((outcome) => this.#connection.send(['outcome', message[1], outcome]));
      case 'grant':
        return this.#handleGrant(message[1], message[2] ?? undefined, message[3] ?? undefined);
      case 'deny':
        this.#pendingPermits.get(message[1])!(Promise.reject(new ApwaError(message[2].reason, message[2].message)));
        return void this.#pendingPermits.delete(message[1]);
      case 'reviewed':
        this.#pendingReviews.get(message[1])!(message[2]);
        return void this.#pendingReviews.delete(message[1]);
      case 'batchCall':
        return void this.#batchGateway!.callBatchApi(message[2]).then((result) =>
          this.#connection.send(['batchResult', message[1], result]),
        );
      case 'claimed':
      case 'ended':
        return this.#sandboxes.receive(message);
      case 'done':
        this.#disconnectReason = 'done';
    }
  }

  #handleGrant(requestId: number, maxOutputTokens: number | undefined, serviceTier: Permit['serviceTier']): void {
    this.#pendingPermits.get(requestId)!({
      maxOutputTokens,
      serviceTier,
      settle: (report) => this.#connection.send(['settle', requestId, report]),
    });
    this.#pendingPermits.delete(requestId);
  }

  /** The manager grants no more permits, and closes the connection once those in flight are settled. */
  leave(): void {
    this.#connection.send(['leave']);
    setTimeout(() => this.#connection.close(), DRAIN_TIMEOUT_MS).unref();
  }
}

export function runWorkerSession(options: WorkerOptions): Promise<DisconnectReason> {
  const { url, ca, servername, token, signal } = options;
  const headers = { authorization: `Bearer ${token}` };
  const peer: TlsPeer = { ca, servername };
  const socket = new WebSocket(url, PROTOCOL, {
    ...peer,
    headers,
    handshakeTimeout: HANDSHAKE_TIMEOUT_MS,
    maxPayload: MAX_FRAME_BYTES,
  });
  return new Promise((resolve) => {
    socket.on('error', () => resolve('lost'));
    socket.once('open', () => {
      const leave = (): void => session.leave();
      const session = new WorkerSession(socket, options, (reason) => {
        signal.removeEventListener('abort', leave);
        resolve(reason);
      });
      if (signal.aborted) leave();
      else signal.addEventListener('abort', leave);
    });
  });
}
