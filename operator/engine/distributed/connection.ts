import type { WebSocket } from 'ws';
import type { Subtask, SubtaskOutcome } from '../../agents/subtask.ts';
import type { Sandbox } from '../../agents/tools/sandbox-session.ts';
import type { ErrorInfo } from '../../api/errors.ts';
import type { RunSpec } from '../../api/internal/run.ts';
import type { SandboxEndReason } from '../../api/internal/sandbox.ts';
import type { SubtaskTemplateSpec } from '../../api/v1alpha1/template.ts';
import { parseExact } from '../../common/json.ts';
import type { BatchCall, BatchCallResult } from '../../llm/batch/gateway.ts';
import type { PermitRequest, RequestRejection, RequestReport } from '../../llm/request-limiter.ts';

export type SandboxRequest = ['claim', claimId: number, capabilities: string[]] | ['release', claimId: number];
export type SandboxReply = ['claimed', claimId: number, Sandbox[]] | ['ended', claimId: number, SandboxEndReason];

/** Distributes over the union, which `Omit` alone would collapse. */
type WithoutTemplate<T> = T extends unknown ? Omit<T, 'template'> : never;

export type ToWorker =
  | ['spec', RunSpec]
  | ['template', templateId: number, SubtaskTemplateSpec]
  | ['lease', leaseId: number, templateId: number, WithoutTemplate<Subtask>]
  | ['grant', requestId: number, maxOutputTokens: number | null, serviceTier: 'Flex' | null]
  | ['deny', requestId: number, ErrorInfo]
  | ['reviewed', requestId: number, shouldResend: boolean]
  | ['batchCall', callId: number, BatchCall]
  | SandboxReply
  | ['done'];

export type ToManager =
  | ['acquire', requestId: number, leaseId: number, PermitRequest]
  | ['review', requestId: number, leaseId: number, RequestRejection]
  | ['settle', requestId: number, RequestReport]
  | ['outcome', leaseId: number, SubtaskOutcome]
  | ['batchResult', callId: number, BatchCallResult]
  | SandboxRequest
  | ['leave'];

export const PROTOCOL = 'apwa.v3';
export const MAX_FRAME_BYTES = 512 * 1024 * 1024;
const PING_INTERVAL_MS = 5000;
const MAX_MISSED_PINGS = 6;

/**
 * The connection between a manager and a worker. It is also the worker's lease: when it closes or times out, its
 * subtasks go to another worker. Messages from one turn of the event loop are sent as one frame.
 */
export class WorkerConnection<Out, In> {
  readonly #socket: WebSocket;
  #batch: Out[] = [];

  constructor(socket: WebSocket, onMessage: (message: In) => void, onClose: () => void) {
    this.#socket = socket;
    let missedPingCount = 0;
    const heartbeat = setInterval(
      () => (++missedPingCount > MAX_MISSED_PINGS ? socket.terminate() : socket.ping()),
      PING_INTERVAL_MS,
    );
    socket.on('pong', () => (missedPingCount = 0));
    socket.on('message', (frame: Buffer) => {
      missedPingCount = 0;
      const text = frame.toString();
      // Only the cells in a scope can hold digits that a double would lose.
      const messages = text.includes('"scope":') ? parseExact(text) : (JSON.parse(text) as unknown);
      for (const message of messages as In[]) onMessage(message);
    });
    socket.on('error', () => socket.terminate());
    socket.on('close', () => {
      clearInterval(heartbeat);
      onClose();
    });
  }

  send(message: Out): void {
    if (this.#batch.push(message) === 1) setImmediate(() => this.#flush());
  }

  #flush(): void {
    if (this.#batch.length) this.#socket.send(JSON.stringify(this.#batch.splice(0)));
  }

  close(): void {
    this.#flush();
    this.#socket.close();
  }
}
