import { encodeRowPrompt } from '../../agents/pack.ts';
import type { SubtaskOutcome } from '../../agents/subtask.ts';
import { Queue } from '../../common/queue.ts';
import { countMessageBytes, type Tokens } from '../../llm/messages.ts';
import type { ResolveRequest } from '../resolver.ts';

export interface PendingRow {
  request: ResolveRequest;
  encodedPrompt: string;
  promptBytes: number;
  /** The packer's tick count when it arrived. */
  arrivalTick: number;
  /** Its share of the packs in which it failed. */
  earlierTokens: Tokens | undefined;
  retryCount: number;
  resolve: (outcome: SubtaskOutcome) => void;
}

export function createPendingRow(
  request: ResolveRequest,
  arrivalTick: number,
  resolve: PendingRow['resolve'],
): PendingRow {
  const encodedPrompt = encodeRowPrompt(request.subtask.messages.at(-1)!.content!);
  const promptBytes = Buffer.byteLength(encodedPrompt);
  return { request, encodedPrompt, promptBytes, arrivalTick, earlierTokens: undefined, retryCount: 0, resolve };
}

/** The waiting rows that can share a request. */
export interface RowQueue {
  system: string;
  replica: number;
  /** The size of the messages that precede each row's prompt. */
  sharedBytes: number;
  rows: Queue<PendingRow>;
  promptBytes: number;
}

/** Groups waiting rows by their system prompt, and keeps replicas apart, so that they stay independent samples. */
export class RowQueues {
  /** The queues that have rows, oldest first. */
  readonly all = new Set<RowQueue>();
  rowCount = 0;
  requestBytes = 0;
  // Nested, because a combined key would copy and hash the system prompt for every row.
  readonly #queuesBySystem = new Map<string, Map<number, RowQueue>>();

  push(row: PendingRow): RowQueue {
    const { subtask, replica = 0, bytes } = row.request;
    const { messages } = subtask;
    const system = messages[0]!.role === 'system' ? messages[0]!.content : '';
    const queue = this.#queuesBySystem
      .getOrInsertComputed(system, () => new Map())
      .getOrInsertComputed(replica, () => {
        const sharedBytes = countMessageBytes(messages.slice(0, -1));
        return { system, replica, sharedBytes, rows: new Queue(), promptBytes: 0 };
      });
    this.all.add(queue);
    queue.rows.push(row);
    queue.promptBytes += row.promptBytes;
    this.rowCount++;
    this.requestBytes += bytes;
    return queue;
  }

  shift(queue: RowQueue): PendingRow {
    const row = queue.rows.shift()!;
    queue.promptBytes -= row.promptBytes;
    this.rowCount--;
    this.requestBytes -= row.request.bytes;
    if (queue.rows.size) return row;
    this.all.delete(queue);
    const queuesByReplica = this.#queuesBySystem.get(queue.system)!;
    queuesByReplica.delete(queue.replica);
    if (!queuesByReplica.size) this.#queuesBySystem.delete(queue.system);
    return row;
  }
}
