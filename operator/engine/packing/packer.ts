import type { CompiledTemplate } from '../../agents/compiled-template.ts';
import type { SubtaskOutcome } from '../../agents/subtask.ts';
import type { CacheMissExecutor, ResolveRequest } from '../resolver.ts';
import { AdaptivePackSize } from './adaptive-pack-size.ts';
import type { PackBudget, PackSpend } from './pack-budget.ts';
import {
  buildPackRequest,
  isFailureOfEveryRow,
  markRowOutcome,
  readRowOutput,
  splitPackOutcome,
} from './pack-request.ts';
import { PackSizer } from './pack-size.ts';
import { createPendingRow, type PendingRow, type RowQueue, RowQueues } from './row-queue.ts';
import { sumTokens } from './token-shares.ts';

// Waits are counted in ticks, so that a blocked event loop does not end them early.
const TICK_MS = 20;
const MAX_WAIT_TICKS = 50;
// Enough waiting rows to fill the packs of several hundred system prompts or replicas.
const MAX_QUEUED_ROWS = 16_384;
// While a full pack waits for a slot, more rows would only hold memory.
const MAX_QUEUED_ROWS_WITH_FULL_PACK = 2048;
const MAX_QUEUED_BYTES = 64 * 1024 * 1024;
const RESUME_FRACTION = 0.75;
// An open row holds several kilobytes in its step, so this bounds the memory at any concurrency.
const MAX_OPEN_ROWS = 32_768;
const MAX_OPEN_BYTES = 128 * 1024 * 1024;
// Until a pack succeeds, its size may be wrong for the Model, and every failed pack is billed.
const MAX_UNPROVEN_REQUESTS = 8;
// Bounds the failures that earlier successes can offset in the failure breaker.
const MAX_PEER_SUCCESSES = 1024;
// Sorts before every group, so that the rows of a failed pack do not wait behind new packs.
const RETRY_GROUP = -1;

export interface PackerHost {
  readonly executor: CacheMissExecutor;
  readonly budget: PackBudget;
  /** Set when the run has ended. Its steps can still add rows, and a timer would keep the process alive. */
  isClosed: boolean;
  getConcurrencyLimit(model: string): number;
  /** Calls `dispatch` on every packer, because they share the budget. */
  dispatch(): void;
}

function sumPromptBytes(rows: PendingRow[]): number {
  return rows.reduce((sum, { promptBytes }) => sum + promptBytes, 0);
}

function resolveRow({ earlierTokens, retryCount, resolve }: PendingRow, outcome: SubtaskOutcome): void {
  if (earlierTokens && outcome.tokens) outcome.tokens = sumTokens(outcome.tokens, earlierTokens);
  if (retryCount) outcome.retried = (outcome.retried ?? 0) + retryCount;
  resolve(outcome);
}

/**
 * Packs the rows of one step and template. A pack is formed only when its request can start soon, so it is full under
 * load, and has the size that the latest responses and the remaining budget allow.
 */
export class Packer {
  readonly #host: PackerHost;
  readonly #template: CompiledTemplate;
  readonly #sizer: PackSizer;
  readonly #size: AdaptivePackSize;
  readonly #queues = new RowQueues();
  readonly #fullQueues = new Set<RowQueue>();
  /** The queues whose rows have waited long enough for a partial pack. */
  readonly #dueQueues = new Set<RowQueue>();
  readonly #open = { requestCount: 0, rowCount: 0, bytes: 0 };
  #lastRow: PendingRow | undefined;
  #timer: NodeJS.Timeout | undefined;
  #tickCount = 0;
  #isProven = false;
  /** The rows that succeeded in packs, which the failure breaker does not see. */
  #peerSuccessCount = 0;
  #capacityAvailable: PromiseWithResolvers<void> | undefined;

  constructor(template: CompiledTemplate, rowsPerRequest: number, host: PackerHost) {
    this.#host = host;
    this.#template = template;
    this.#sizer = new PackSizer(template);
    this.#size = new AdaptivePackSize(rowsPerRequest);
  }

  /** Whether it has no waiting row and no open request. */
  get isIdle(): boolean {
    return !this.#queues.rowCount && !this.#open.requestCount;
  }

  addRow(request: ResolveRequest): Promise<SubtaskOutcome> {
    return new Promise((resolve) => {
      const queue = this.#queues.push((this.#lastRow = createPendingRow(request, this.#tickCount, resolve)));
      if (!this.#host.isClosed) this.#timer ??= setInterval(() => this.#handleTick(), TICK_MS);
      if (this.#isFull(queue)) this.#fullQueues.add(queue);
      this.dispatch();
    });
  }

  #isFull({ rows, sharedBytes, promptBytes }: RowQueue): boolean {
    return rows.size >= this.#size.rowCount || !this.#sizer.fitsRequest(rows.size, sharedBytes, promptBytes);
  }

  #handleTick(): void {
    // Rows can arrive after the step's last input, while their cache lookups wait for the store.
    const { arrivalTick, request } = this.#lastRow!;
    const hasEnded = arrivalTick < this.#tickCount++ && !request.hasMoreRows?.();
    // Rows that wait for a slot are not delayed by waiting for more rows.
    if (!this.#hasFreeSlot() && !hasEnded) return;
    for (const queue of this.#queues.all)
      if (hasEnded || this.#tickCount - queue.rows.peek()!.arrivalTick >= MAX_WAIT_TICKS) this.#dueQueues.add(queue);
    // From here on, only the end of a request or a change of controls can allow a dispatch.
    if (hasEnded || !this.#queues.rowCount) this.stopTimer();
    this.dispatch();
  }

  #hasFreeSlot(): boolean {
    const { requestCount, rowCount, bytes } = this.#open;
    // The scheduler leases the same surplus, for requests that are in backoff or in transit to a worker.
    const maxRequestCount = this.#host.getConcurrencyLimit(this.#template.model!) * 1.25 + 4;
    const isUnproven = !this.#isProven && this.#size.rowCount > 1;
    return (
      requestCount < Math.min(maxRequestCount, isUnproven ? MAX_UNPROVEN_REQUESTS : Infinity) &&
      rowCount < MAX_OPEN_ROWS &&
      bytes < MAX_OPEN_BYTES
    );
  }

  #selectQueue(): RowQueue | undefined {
    const anyQueues = this.#isBacklogAbove(RESUME_FRACTION) ? this.#queues.all : undefined;
    // A due queue goes first, so that full packs cannot starve the rows of a rare system prompt.
    const queues = this.#dueQueues.size ? this.#dueQueues : this.#fullQueues.size ? this.#fullQueues : anyQueues;
    return queues?.values().next().value;
  }

  dispatch(): void {
    for (let queue; (queue = this.#selectQueue()) && this.#hasFreeSlot();) {
      const rows = this.#takeRows(queue);
      if (!rows.length) break;
      this.#fullQueues.delete(queue);
      if (queue.rows.size && this.#isFull(queue)) this.#fullQueues.add(queue);
      // While the timer runs, its next tick decides about the remaining rows.
      if (!queue.rows.size || this.#timer) this.#dueQueues.delete(queue);
      this.#sendRows(rows, queue.sharedBytes, false);
    }
    if (this.#capacityAvailable && !this.#isBacklogAbove(RESUME_FRACTION)) {
      this.#capacityAvailable.resolve();
      this.#capacityAvailable = undefined;
    }
  }

  /** Removes the rows of the next pack. Returns none if open requests may still release the budget for a full one. */
  #takeRows(queue: RowQueue): PendingRow[] {
    const { sharedBytes } = queue;
    const { budget } = this.#host;
    let [rowCount, promptBytes] = [0, 0];
    for (let row; rowCount < this.#size.rowCount && (row = queue.rows.at(rowCount)); rowCount++) {
      promptBytes += row.promptBytes;
      if (rowCount && !this.#sizer.fitsRequest(rowCount + 1, sharedBytes, promptBytes)) break;
      if (budget.fits(this.#computeWorstCase(rowCount + 1, sharedBytes, promptBytes))) continue;
      if (budget.openRequestCount) return [];
      break;
    }
    // One row is sent even if it does not fit the budget, so that the limiters report the stall.
    return Array.from({ length: Math.max(1, rowCount) }, () => this.#queues.shift(queue));
  }

  #computeWorstCase(rowCount: number, sharedBytes: number, promptBytes: number): PackSpend {
    return { ...this.#sizer.computeWorstCase(rowCount, sharedBytes, promptBytes), subtasks: rowCount };
  }

  #buildRequest(rows: PendingRow[], isRetry: boolean): ResolveRequest {
    // A row counts against budget.subtasks once.
    const overrides = isRetry ? { subtaskCount: 0, group: RETRY_GROUP } : { subtaskCount: rows.length };
    if (rows.length > 1) {
      const requests = rows.map(({ request }) => request);
      const prompts = rows.map(({ encodedPrompt }) => encodedPrompt);
      return { ...buildPackRequest(requests, prompts, this.#sizer.getMaxOutputTokens(rows.length)), ...overrides };
    }
    const hasPeerSuccess = this.#peerSuccessCount > 0;
    if (hasPeerSuccess) this.#peerSuccessCount--;
    return { ...rows[0]!.request, ...overrides, hasPeerSuccess };
  }

  #sendRows(rows: PendingRow[], sharedBytes: number, isRetry: boolean): void {
    const { budget, executor } = this.#host;
    const request = this.#buildRequest(rows, isRetry);
    const spend = this.#computeWorstCase(rows.length, sharedBytes, sumPromptBytes(rows));
    spend.subtasks = request.subtaskCount!;
    const updateOpen = (sign: 1 | -1): void => {
      this.#open.requestCount += sign;
      this.#open.rowCount += sign * rows.length;
      this.#open.bytes += sign * request.bytes;
    };
    budget.reserve(spend);
    updateOpen(1);
    void executor.execute(request).then((outcome) => {
      budget.release(spend);
      updateOpen(-1);
      if (rows.length > 1) this.#handlePackOutcome(rows, sharedBytes, isRetry, outcome);
      else this.#handleRowOutcome(rows[0]!, isRetry, outcome);
      this.#host.dispatch();
    });
  }

  #handleRowOutcome(row: PendingRow, isRetry: boolean, outcome: SubtaskOutcome): void {
    if ('text' in outcome && !isRetry) this.#size.recordSuccess(this.#open.requestCount);
    resolveRow(row, markRowOutcome(outcome, row.request));
  }

  #handlePackOutcome(rows: PendingRow[], sharedBytes: number, isRetry: boolean, outcome: SubtaskOutcome): void {
    rows[0]!.retryCount += outcome.retried ?? 0;
    if (isFailureOfEveryRow(outcome)) {
      for (const row of rows) resolveRow(row, { ...outcome, retried: 0 });
      return;
    }
    const parts = splitPackOutcome(outcome, rows.length, this.#template);
    const failedRows: PendingRow[] = [];
    for (const [index, row] of rows.entries()) {
      const output = readRowOutput(parts, index, row.request);
      if (output) resolveRow(row, output);
      else {
        row.earlierTokens = sumTokens(parts.tokenShares[index]!, row.earlierTokens);
        row.retryCount++;
        failedRows.push(row);
      }
    }
    this.#recordPackResult(rows.length, rows.length - failedRows.length, isRetry);
    const retrySize = parts.texts ? 1 : Math.min(this.#size.rowCount, Math.ceil(rows.length / 2));
    for (let start = 0; start < failedRows.length; start += retrySize)
      this.#sendRows(failedRows.slice(start, start + retrySize), sharedBytes, true);
  }

  #recordPackResult(rowCount: number, successCount: number, isRetry: boolean): void {
    this.#peerSuccessCount = Math.min(MAX_PEER_SUCCESSES, this.#peerSuccessCount + successCount);
    // The small packs that isolate one failing row are no evidence about the current size.
    if (isRetry && rowCount < this.#size.rowCount) return;
    const isSuccess = successCount * 2 >= rowCount;
    this.#isProven ||= isSuccess;
    if (isSuccess) this.#size.recordSuccess(this.#open.requestCount);
    else this.#size.recordFailure(rowCount);
  }

  #isBacklogAbove(fraction: number): boolean {
    const { rowCount, requestBytes } = this.#queues;
    const maxRowCount = this.#fullQueues.size ? MAX_QUEUED_ROWS_WITH_FULL_PACK : MAX_QUEUED_ROWS;
    return rowCount >= fraction * maxRowCount || requestBytes >= fraction * MAX_QUEUED_BYTES;
  }

  waitForCapacity(): Promise<void> | undefined {
    return this.#isBacklogAbove(1) ? (this.#capacityAvailable ??= Promise.withResolvers()).promise : undefined;
  }

  /** The next row starts it again. */
  stopTimer(): void {
    clearInterval(this.#timer);
    this.#timer = undefined;
  }
}
