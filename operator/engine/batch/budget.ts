import { setTimeout as sleep } from 'node:timers/promises';
import type { ErrorInfo } from '../../api/errors.ts';
import { type BatchRecord, type BatchState, isOutstanding } from '../../api/internal/batch.ts';
import type { Controls } from '../../api/internal/run.ts';
import {
  addAmounts,
  computeCost,
  computeWorstCaseCost,
  getBatchPriceFactor,
  isWithinLimit,
  mapMeasures,
  type SettledBatch,
  type TokensAndCost,
  ZERO_AMOUNT,
} from '../../limits/budget.ts';
import type { RunLimiter } from '../../limits/run-limiter.ts';
import type { UsageTracker } from '../usage-tracker.ts';

const GRANT_POLL_MS = 50;

export interface BudgetedLine {
  maxPromptTokens: number;
  maxOutputTokens: number;
  subtaskCount: number;
}

/** The leading lines that fit every budget. If there are none, `stall` is set unless other consumers hold the budget. */
export interface Admission {
  lineCount: number;
  worstCase: TokensAndCost;
  subtaskCount: number;
  stall?: ErrorInfo;
}

interface BatchBudgetOptions {
  /** Identifies the run to the ledgers of its Models. */
  accountId: string;
  models: string[];
  state: BatchState;
  limiter: RunLimiter;
  usageTracker: UsageTracker;
  getControls(): Controls;
}

/** Holds the worst case of outstanding batches against the job's and the Models' budgets, across processes. */
export class BatchBudget {
  readonly #options: BatchBudgetOptions;

  constructor(options: BatchBudgetOptions) {
    this.#options = options;
    for (const model of options.models) this.#updateReservations(model);
  }

  #sumReserved(model?: string): TokensAndCost {
    return this.#options.state.batches
      .filter((batch) => isOutstanding(batch) && batch.model === (model ?? batch.model))
      .reduce((sum, { reserved }) => addAmounts(sum, reserved), ZERO_AMOUNT);
  }

  #updateReservations(model: string): void {
    const { accountId: id, state, limiter } = this.#options;
    limiter.budgetTracker.batchReserved = this.#sumReserved();
    const account = { id, spent: state.spent[model] ?? ZERO_AMOUNT, reserved: this.#sumReserved(model) };
    limiter.getModelBudgetLimiter(model).batchAccount = account;
  }

  /** Whether a request without an output token limit needs one. */
  isBounded(model: string): boolean {
    const { limiter } = this.#options;
    return limiter.budgetTracker.isBounded || limiter.getModelBudgetLimiter(model).isBounded;
  }

  #computeWorstCase(model: string, { maxPromptTokens, maxOutputTokens }: BudgetedLine): TokensAndCost {
    const { pricing } = this.#options.getControls().models[model]!;
    const cost = computeWorstCaseCost(maxPromptTokens, maxOutputTokens, pricing) * getBatchPriceFactor(pricing);
    return { tokens: maxPromptTokens + maxOutputTokens, cost };
  }

  #fitLines(model: string, lines: BudgetedLine[], modelHeadroom?: TokensAndCost): Admission {
    const headroom = this.#options.limiter.budgetTracker.getHeadroom();
    const limit = mapMeasures((measure) => Math.min(headroom[measure], modelHeadroom?.[measure] ?? Infinity));
    const admission: Admission = { lineCount: 0, worstCase: ZERO_AMOUNT, subtaskCount: 0 };
    for (const line of lines) {
      const worstCase = addAmounts(admission.worstCase, this.#computeWorstCase(model, line));
      const subtaskCount = admission.subtaskCount + line.subtaskCount;
      if (!isWithinLimit(worstCase, limit) || subtaskCount > headroom.subtasks) break;
      Object.assign(admission, { lineCount: admission.lineCount + 1, worstCase, subtaskCount });
    }
    return admission;
  }

  /** Calls `reserve` in the same tick as the last check, if any line fits. */
  async admit(
    model: string,
    lines: BudgetedLine[],
    signal: AbortSignal,
    reserve: (admission: Admission) => void,
  ): Promise<Admission> {
    const { budgetTracker } = this.#options.limiter;
    const modelBudget = this.#options.limiter.getModelBudgetLimiter(model);
    const minimum = this.#computeWorstCase(model, lines[0]!);
    let admission = this.#fitLines(model, lines);
    try {
      if (admission.lineCount && modelBudget.isBounded) {
        modelBudget.requestBatchGrant({ minimum, desired: admission.worstCase });
        while (!modelBudget.getBatchHeadroom()) await sleep(GRANT_POLL_MS, undefined, { signal });
        admission = this.#fitLines(model, lines, modelBudget.getBatchHeadroom());
      }
      signal.throwIfAborted();
      if (!admission.lineCount) return { ...admission, stall: this.#getStall(model, minimum, lines[0]!) };
      reserve(admission);
      budgetTracker.addFinishedSubtasks(admission.subtaskCount);
      this.#updateReservations(model);
      return admission;
    } finally {
      modelBudget.requestBatchGrant(undefined);
    }
  }

  #getStall(model: string, worstCase: TokensAndCost, { subtaskCount }: BudgetedLine): ErrorInfo | undefined {
    const { limiter } = this.#options;
    const { budgetTracker } = limiter;
    if (subtaskCount > budgetTracker.getHeadroom().subtasks) return budgetTracker.getSubtasksStall();
    const modelStall = limiter.getModelBudgetLimiter(model).getExhaustedStall(worstCase);
    return (
      budgetTracker.getExhaustedStall(worstCase) ??
      (modelStall && { ...modelStall, message: `Model "${model}": ${modelStall.message}` })
    );
  }

  /** Replaces the reservation of a batch that is no longer outstanding with what it was billed. */
  settle({ model, step, reserved, requestCount }: BatchRecord, result: BatchBill): void {
    const { state, limiter, usageTracker } = this.#options;
    const { pricing } = this.#options.getControls().models[model]!;
    const { tokens, reportedCount, unreportedCount } = result;
    const unconfirmed = mapMeasures((measure) => (reserved[measure] * unreportedCount) / requestCount);
    const spent = addAmounts({ tokens: tokens.input + tokens.output, cost: computeCost(tokens, pricing) }, unconfirmed);
    const settled: SettledBatch = { callCount: reportedCount + unreportedCount, tokens, pricing, unconfirmed, spent };
    state.spent[model] = addAmounts(state.spent[model] ?? ZERO_AMOUNT, spent);
    limiter.budgetTracker.settleBatch(settled);
    limiter.budgetTracker.addFinishedSubtasks(-result.unprocessedSubtaskCount);
    limiter.getModelBudgetLimiter(model).settleBatch(settled);
    usageTracker.settleBatch(step, settled);
    this.#updateReservations(model);
  }
}

export interface BatchBill {
  tokens: SettledBatch['tokens'];
  /** The requests whose usage is in `tokens`. */
  reportedCount: number;
  /** The requests that may have been billed, and reported no usage. */
  unreportedCount: number;
  /** The subtasks that go into another batch, and count against budget.subtasks there. */
  unprocessedSubtaskCount: number;
}

export function createEmptyBill(): BatchBill {
  const tokens = { input: 0, output: 0, cached: 0, cacheWrite: 0, isDiscounted: true as const };
  return { tokens, reportedCount: 0, unreportedCount: 0, unprocessedSubtaskCount: 0 };
}
