import type { ServerResponse } from 'node:http';
import { setImmediate as yieldToEventLoop, setTimeout as sleep } from 'node:timers/promises';
import { countTokens, extractPrompt } from '../answer.ts';
import type { Endpoint } from '../endpoint.ts';
import { createServerError } from '../errors.ts';
import type { BatchFault, BatchFaultKind, BatchSummary } from '../options.ts';
import type { Protocol } from '../protocols/protocol.ts';
import { uniform } from '../random.ts';
import { sendJson } from '../wire.ts';

const POLL_MS = 10;
const LINES_PER_TICK = 200;
export const COMPLETION_WINDOW_MS = 24 * 3_600_000;

const FAULT_STAGES = {
  failedUpload: 'upload',
  failedCreate: 'create',
  lostCreateReply: 'create',
  hungCreateReply: 'create',
  tokenLimitExceeded: 'run',
  expire: 'run',
  missingLines: 'run',
  errorLines: 'run',
  noOutputFile: 'run',
  lateOutputFile: 'run',
  failedPoll: 'poll',
  failedDownload: 'download',
  truncatedDownload: 'download',
} as const satisfies Record<BatchFaultKind, string>;

export interface BatchLine {
  customId: string;
  body: unknown;
}

export interface LineResult {
  customId: string;
  /** An HTTP status, or why the line was not processed. */
  status: number | 'expired' | 'cancelled';
  /** JSON. */
  body?: string;
}

export interface BatchRun extends BatchSummary {
  createdAt: number;
  cancelRequestedAt?: number;
  endedAt?: number;
  failedCount: number;
  queuedTokens: number;
  fault: BatchFault | undefined;
}

/** What both providers' batch APIs share: the queue, the faults and the processing of lines. */
export class BatchProcessor {
  readonly #endpoint: Endpoint;
  readonly #faultUses = new WeakMap<BatchFault[], number[]>();
  readonly #activeRuns = new Set<BatchRun>();
  #reportedRuns: BatchRun[] = [];
  #runCount = 0;

  constructor(endpoint: Endpoint) {
    this.#endpoint = endpoint;
  }

  listSummaries(): BatchSummary[] {
    return this.#reportedRuns.map(({ id, status, requestCount, billedCount }) => ({
      id,
      status,
      requestCount,
      billedCount,
    }));
  }

  reset(): void {
    this.#reportedRuns = [];
  }

  cancelAllRuns(): void {
    for (const run of this.#activeRuns) this.cancelRun(run);
  }

  takeFault(stage: (typeof FAULT_STAGES)[BatchFaultKind]): BatchFault | undefined {
    const faults = this.#endpoint.options.batchFaults ?? [];
    const uses = this.#faultUses.getOrInsertComputed(faults, () => faults.map(() => 0));
    return faults.find(({ kind, skip = 0, times = 1 }, index) => {
      if (FAULT_STAGES[kind] !== stage) return false;
      const use = uses[index]!++;
      return use >= skip && use < skip + times;
    });
  }

  /** Returns the run, and whether the queue has capacity for it. The caller then starts or fails it, or drops it. */
  prepareRun(idPrefix: string, protocol: Protocol, lines: BatchLine[]): { run: BatchRun; isQueueFull: boolean } {
    const maxQueuedTokens = this.#endpoint.options.batchLimits?.maxQueuedTokens;
    const run: BatchRun = {
      id: `${idPrefix}_${++this.#runCount}`,
      status: 'in_progress',
      createdAt: Date.now(),
      requestCount: lines.length,
      billedCount: 0,
      failedCount: 0,
      queuedTokens: maxQueuedTokens
        ? lines.reduce((sum, { body }) => sum + this.#countInputTokens(protocol, body), 0)
        : 0,
      fault: this.takeFault('run'),
    };
    const queuedTokens = [run, ...this.#activeRuns].reduce((sum, { queuedTokens }) => sum + queuedTokens, 0);
    return {
      run,
      isQueueFull: run.fault?.kind === 'tokenLimitExceeded' || queuedTokens > (maxQueuedTokens ?? Infinity),
    };
  }

  failRun(run: BatchRun): void {
    this.#reportedRuns.push(run);
    run.status = 'failed';
    run.endedAt = Date.now();
  }

  cancelRun(run: BatchRun): void {
    if (run.status !== 'in_progress') return;
    run.status = 'cancelling';
    run.cancelRequestedAt = Date.now();
  }

  /** Processes the lines in a shuffled order. `storeResults` is called in the tick in which the run ends. */
  async executeRun(
    run: BatchRun,
    protocol: Protocol,
    lines: BatchLine[],
    storeResults: (results: LineResult[]) => void,
  ): Promise<void> {
    this.#reportedRuns.push(run);
    this.#activeRuns.add(run);
    const { kind, fraction = 0.5 } = run.fault ?? {};
    const faultyCount = kind === 'noOutputFile' ? lines.length : Math.ceil(lines.length * fraction);
    const shuffled = lines
      .map((line, index) => ({ line, rank: uniform(this.#endpoint.options.seed ?? 0, run.id, index) }))
      .sort((a, b) => a.rank - b.rank);
    const results: LineResult[] = [];
    for (const [index, { line }] of shuffled.entries()) {
      if (index % LINES_PER_TICK === 0) await yieldToEventLoop();
      while (!this.#isLineDue(run, index)) await sleep(POLL_MS, undefined, { ref: false });
      const { customId } = line;
      const lineFault = index >= lines.length - faultyCount ? kind : undefined;
      if (run.status === 'cancelling') results.push({ customId, status: 'cancelled' });
      else if (lineFault === 'expire') results.push({ customId, status: 'expired' });
      else if (lineFault !== 'missingLines' && lineFault !== 'noOutputFile') {
        const { status, body } =
          lineFault === 'errorLines'
            ? protocol.formatError(createServerError())
            : await this.#endpoint.serveBatchLine(protocol, line.body, run.id);
        run[status === 200 ? 'billedCount' : 'failedCount']++;
        results.push({ customId, status, body: JSON.stringify(body) });
      }
    }
    this.#activeRuns.delete(run);
    run.status = run.status === 'cancelling' ? 'cancelled' : kind === 'expire' ? 'expired' : 'completed';
    run.endedAt = Date.now();
    storeResults(results);
  }

  /** Applies the create faults around `createBatch`, which returns the response body. */
  sendCreated(response: ServerResponse, createBatch: () => object): void {
    const kind = this.takeFault('create')?.kind;
    if (kind === 'failedCreate') throw createServerError();
    const body = createBatch();
    if (kind === 'lostCreateReply') response.socket?.resetAndDestroy();
    else if (kind !== 'hungCreateReply') sendJson(response, 200, body);
  }

  sendDownload(response: ServerResponse, content: Buffer): void {
    const kind = this.takeFault('download')?.kind;
    if (kind === 'failedDownload') throw createServerError();
    response.writeHead(200, { 'content-type': 'application/octet-stream', 'content-length': content.length });
    if (kind === 'truncatedDownload')
      response.write(content.subarray(0, content.length >> 1), () => response.destroy());
    else response.end(content);
  }

  #isLineDue(run: BatchRun, index: number): boolean {
    if (run.status === 'cancelling') return true;
    const { batchHoldAt, batchDurationMs } = this.#endpoint.options;
    const progress = (index + 1) / run.requestCount;
    return progress <= (batchHoldAt ?? 1) && Date.now() - run.createdAt >= progress * (batchDurationMs ?? 0);
  }

  #countInputTokens(protocol: Protocol, body: unknown): number {
    try {
      const { chat, extraTokens } = protocol.parseRequest(body, this.#endpoint.options);
      return countTokens(extractPrompt(chat).all) + extraTokens;
    } catch {
      // An invalid line fails alone, when it is processed.
      return 0;
    }
  }
}
