import { once } from 'node:events';
import type { Server } from 'node:https';
import { setTimeout as sleep } from 'node:timers/promises';
import { type WebSocket, WebSocketServer } from 'ws';
import type { Executor, Subtask, SubtaskOutcome } from '../../agents/subtask.ts';
import { type ErrorInfo, getPublicErrorInfo } from '../../api/errors.ts';
import type { RunSpec } from '../../api/internal/run.ts';
import { Queue } from '../../common/queue.ts';
import type { BatchCall, BatchCallResult, BatchGateway } from '../../llm/batch/gateway.ts';
import type { Permit, RequestLimiter } from '../../llm/request-limiter.ts';
import { MAX_FRAME_BYTES, PROTOCOL, type ToManager, type ToWorker, WorkerConnection } from './connection.ts';
import { type SandboxPool, WorkerClaims } from './sandbox-pool.ts';

// Each further loss narrows the suspects by this factor. A larger one saves worker restarts, each of which the kubelet
// delays longer, and a smaller one keeps more of the unrelated subtasks running in parallel.
const NARROWING_FACTOR = 8;

interface Isolation {
  /** How many workers died while they ran the subtask. */
  lossCount: number;
  /** The maximum number of leases on its worker, including this one. */
  maxLeaseCount: number;
}

const NOT_ISOLATED: Isolation = { lossCount: 0, maxLeaseCount: Infinity };

/**
 * How to run a subtask after its worker died while running `suspectCount` subtasks. Undefined if the subtask is the cause.
 * A first loss is usually an eviction or a node failure, so it changes nothing.
 */
function narrowIsolation({ lossCount, maxLeaseCount }: Isolation, suspectCount: number): Isolation | undefined {
  if (maxLeaseCount === 1) return undefined;
  const narrowed = Math.max(1, Math.floor(Math.min(suspectCount, maxLeaseCount) / NARROWING_FACTOR));
  return { lossCount: lossCount + 1, maxLeaseCount: lossCount ? narrowed : Infinity };
}

const CLOSE_TIMEOUT_MS = 1000;
const MULTI_TURN_KINDS = new Set<Subtask['kind']>(['agent', 'toolCall', 'workflow']);
const WORKER_LOST: ErrorInfo = {
  reason: 'WorkerLost',
  message:
    "The worker died each time that it ran this subtask, the last time alone. Check the worker's log and its memory limit, pods.resources.worker in the chart.",
};
const BATCH_CALL_LOST: BatchCallResult = {
  error: {
    action: 'retry',
    reason: 'WorkerLost',
    message: 'The worker that made the call stopped.',
    billed: 'unknown',
  },
};

interface Lease {
  subtask: Subtask;
  limiter: RequestLimiter;
  isolation: Isolation;
  /** Whether its current worker has begun work that could kill that worker. */
  hasStarted: boolean;
  /** Whether it has received a billed response on its current worker. */
  hasReceivedResponse?: boolean;
  resolve(outcome: SubtaskOutcome): void;
}

interface Worker {
  connection: WorkerConnection<ToWorker, ToManager>;
  leases: Map<number, Lease>;
  permits: Map<number, Pick<Permit, 'settle'>>;
  /** The ids of the templates that it has been sent. A planned run creates templates while it runs. */
  templateIds: Map<Subtask['template'], number>;
  claims: WorkerClaims;
  batchCalls: Map<number, (result: BatchCallResult) => void>;
  isLeaving: boolean;
  /** The `isolation.maxLeaseCount` of its leases. */
  maxLeaseCount: number;
}

export interface WorkerPoolOptions {
  spec: RunSpec;
  /** The pool makes it listen on `port`, and closes it. */
  server: Server;
  port: number;
  sandboxes?: SandboxPool;
  admit(token: string): Promise<boolean>;
}

/** The manager pod's executor. It leases subtasks to connected workers, and grants a permit for each of their requests. */
export class WorkerPool implements Executor, BatchGateway {
  readonly #spec: RunSpec;
  readonly #sandboxes: SandboxPool | undefined;
  readonly #httpsServer: Server;
  readonly #server: WebSocketServer;
  readonly #workers = new Set<Worker>();
  readonly #unleased = new Queue<Lease>();
  /** Leases that may have killed a worker. They go first, so that other leases cannot keep every worker busy. */
  readonly #suspects = new Queue<Lease>();
  #lastLeaseId = 0;
  #lastBatchCallId = 0;
  #workerConnected = Promise.withResolvers<void>();

  constructor(options: WorkerPoolOptions) {
    this.#spec = options.spec;
    this.#sandboxes = options.sandboxes;
    this.#httpsServer = options.server.listen(options.port);
    this.#server = new WebSocketServer({
      server: options.server,
      maxPayload: MAX_FRAME_BYTES,
      handleProtocols: (offered) => offered.has(PROTOCOL) && PROTOCOL,
      verifyClient: ({ req }, respond) => {
        const token = req.headers.authorization?.replace(/^Bearer /, '') ?? '';
        options.admit(token).then(respond, () => respond(false, 503));
      },
    });
    this.#server.on('connection', (socket) => this.#handleConnection(socket));
  }

  execute(subtask: Subtask, limiter: RequestLimiter): Promise<SubtaskOutcome> {
    return new Promise((resolve) => {
      this.#unleased.push({ subtask, limiter, isolation: NOT_ISOLATED, hasStarted: false, resolve });
      this.#dispatchLeases();
    });
  }

  /** The oldest worker takes every call, because it holds the download that a call continues. */
  async callBatchApi(call: BatchCall): Promise<BatchCallResult> {
    let worker: Worker | undefined;
    while (!(worker = this.#workers.values().find(({ isLeaving }) => !isLeaving))) await this.#workerConnected.promise;
    const { promise, resolve } = Promise.withResolvers<BatchCallResult>();
    worker.batchCalls.set(++this.#lastBatchCallId, resolve);
    worker.connection.send(['batchCall', this.#lastBatchCallId, call]);
    return promise;
  }

  /** Whether a subtask with tools or a graph may hold paid turns, which are committed only when it ends. */
  hasUncommittedTurns(): boolean {
    const leases = this.#workers.values().flatMap((worker) => worker.leases.values());
    return leases.some(({ subtask, hasReceivedResponse }) => hasReceivedResponse && MULTI_TURN_KINDS.has(subtask.kind));
  }

  #dispatchLeases(): void {
    for (const queue of [this.#suspects, this.#unleased]) {
      while (queue.size) {
        if (!this.#tryLease(queue.peek()!)) return;
        queue.shift();
      }
    }
  }

  #tryLease(lease: Lease): boolean {
    const { maxLeaseCount } = lease.isolation;
    let leastLoaded: Worker | undefined;
    for (const worker of this.#workers) {
      if (!worker.leases.size) worker.maxLeaseCount = Infinity;
      // An isolated lease shares its worker only with leases of the same maxLeaseCount.
      const isEligible =
        !worker.leases.size || (worker.maxLeaseCount === maxLeaseCount && worker.leases.size < maxLeaseCount);
      if (isEligible && !worker.isLeaving && worker.leases.size < (leastLoaded?.leases.size ?? Infinity))
        leastLoaded = worker;
    }
    if (!leastLoaded) return false;
    leastLoaded.maxLeaseCount = maxLeaseCount;
    leastLoaded.leases.set(++this.#lastLeaseId, lease);
    // Tools run without a permit.
    lease.hasStarted = lease.subtask.kind === 'toolCall';
    lease.hasReceivedResponse = false;
    const { template, ...fields } = lease.subtask;
    if (!leastLoaded.templateIds.has(template)) {
      leastLoaded.templateIds.set(template, leastLoaded.templateIds.size);
      leastLoaded.connection.send(['template', leastLoaded.templateIds.get(template)!, template]);
    }
    leastLoaded.connection.send(['lease', this.#lastLeaseId, leastLoaded.templateIds.get(template)!, fields]);
    return true;
  }

  #handleConnection(socket: WebSocket): void {
    const connection = new WorkerConnection<ToWorker, ToManager>(
      socket,
      (message) => this.#handleMessage(worker, message),
      () => this.#handleDisconnect(worker),
    );
    const claims = new WorkerClaims(this.#sandboxes, (reply) => connection.send(reply));
    const worker: Worker = {
      connection,
      claims,
      leases: new Map(),
      permits: new Map(),
      batchCalls: new Map(),
      templateIds: new Map(),
      isLeaving: false,
      maxLeaseCount: Infinity,
    };
    this.#workers.add(worker);
    connection.send(['spec', this.#spec]);
    this.#workerConnected.resolve();
    this.#workerConnected = Promise.withResolvers();
    this.#dispatchLeases();
  }

  #handleMessage(worker: Worker, message: ToManager): void {
    switch (message[0]) {
      case 'acquire': {
        const [, requestId, leaseId, permitRequest] = message;
        const lease = worker.leases.get(leaseId);
        // The subtasks whose outcomes would release a held request may be waiting for an isolated lease's worker.
        if (worker.maxLeaseCount < Infinity) permitRequest.isCorrection = false;
        return void lease?.limiter.acquire(permitRequest).then(
          (permit) => {
            if (worker.isLeaving) return permit.settle({});
            lease.hasStarted = true;
            worker.permits.set(requestId, {
              settle: (report) => {
                lease.hasReceivedResponse ||= Boolean(report.billed) && !report.failure;
                permit.settle(report);
              },
            });
            worker.connection.send(['grant', requestId, permit.maxOutputTokens ?? null, permit.serviceTier ?? null]);
          },
          (error: unknown) => worker.connection.send(['deny', requestId, getPublicErrorInfo(error)]),
        );
      }
      case 'review': {
        const [, requestId, leaseId, rejection] = message;
        if (worker.maxLeaseCount < Infinity) return worker.connection.send(['reviewed', requestId, false]);
        return void worker.leases
          .get(leaseId)
          ?.limiter.reviewRejection?.(rejection)
          .then((shouldResend) => worker.connection.send(['reviewed', requestId, shouldResend]));
      }
      case 'settle':
        worker.permits.get(message[1])?.settle(message[2]);
        worker.permits.delete(message[1]);
        break;
      case 'outcome':
        worker.leases.get(message[1])?.resolve(message[2]);
        worker.leases.delete(message[1]);
        return this.#dispatchLeases();
      case 'batchResult':
        worker.batchCalls.get(message[1])?.(message[2]);
        worker.batchCalls.delete(message[1]);
        break;
      case 'claim':
      case 'release':
        return worker.claims.receive(message);
      case 'leave':
        worker.isLeaving = true;
    }
    // The last request's outcome is in the same frame as its settlement, so closing does not lose it.
    if (worker.isLeaving && !worker.permits.size && !worker.batchCalls.size) worker.connection.close();
  }

  #handleDisconnect(worker: Worker): void {
    const hasCrashed = !worker.isLeaving;
    worker.isLeaving = true;
    this.#workers.delete(worker);
    worker.claims.close();
    for (const resolve of worker.batchCalls.values()) resolve(BATCH_CALL_LOST);
    // These requests will never be reported, and the endpoint may have billed them in full.
    for (const permit of worker.permits.values())
      permit.settle({ billed: 'unknown', failure: { action: 'fail', ...WORKER_LOST } });
    const leases = [...worker.leases.values()];
    const suspectCount = leases.filter(({ hasStarted }) => hasStarted).length;
    for (const lease of leases) {
      const isolation =
        hasCrashed && lease.hasStarted ? narrowIsolation(lease.isolation, suspectCount) : lease.isolation;
      if (!isolation) lease.resolve({ failure: WORKER_LOST });
      else (isolation.maxLeaseCount === Infinity ? this.#unleased : this.#suspects).push({ ...lease, isolation });
    }
    this.#dispatchLeases();
  }

  /** Tells the workers that the run is over. */
  async close(): Promise<void> {
    for (const { connection } of this.#workers) {
      connection.send(['done']);
      connection.close();
    }
    this.#httpsServer.close();
    this.#server.close();
    await Promise.race([once(this.#server, 'close'), sleep(CLOSE_TIMEOUT_MS, undefined, { ref: false })]);
    for (const socket of this.#server.clients) socket.terminate();
  }
}
