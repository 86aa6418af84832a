import type { ErrorInfo } from '../api/errors.ts';
import type { Budget } from '../api/v1alpha1/job.ts';
import type { Pricing } from '../api/v1alpha1/model.ts';
import type { Usage } from '../api/v1alpha1/status.ts';
import type { Tokens } from '../llm/messages.ts';
import type { RequestReport } from '../llm/request-limiter.ts';
import type { LimitedRequest, Limiter, ModelState } from './limiter.ts';

export interface TokensAndCost {
  tokens: number;
  cost: number;
}

const MEASURES = ['tokens', 'cost'] as const;
// Sums of the same costs differ by a floating-point error that depends on their order.
const ROUNDING_TOLERANCE = 1e-9;

export const ZERO_AMOUNT: Readonly<TokensAndCost> = Object.freeze({ tokens: 0, cost: 0 });

export function mapMeasures(getValue: (measure: keyof TokensAndCost) => number): TokensAndCost {
  return { tokens: getValue('tokens'), cost: getValue('cost') };
}

export function addAmounts(a: TokensAndCost, b: TokensAndCost): TokensAndCost {
  return { tokens: a.tokens + b.tokens, cost: a.cost + b.cost };
}

export function findExceededMeasure(
  amount: TokensAndCost,
  limit: Partial<TokensAndCost>,
): keyof TokensAndCost | undefined {
  return MEASURES.find((measure) => amount[measure] > (limit[measure] ?? Infinity) + ROUNDING_TOLERANCE);
}

export function isWithinLimit(amount: TokensAndCost, limit: TokensAndCost): boolean {
  return !findExceededMeasure(amount, limit);
}

// The surcharge that OpenAI and Anthropic both bill.
const DEFAULT_CACHE_WRITE_FACTOR = 1.25;
const DEFAULT_BATCH_DISCOUNT = 0.5;

function getCacheWritePrice(pricing: Pricing): number {
  return pricing.cacheWrite ?? pricing.input * DEFAULT_CACHE_WRITE_FACTOR;
}

export function getBatchPriceFactor(pricing: Pricing | undefined): number {
  return 1 - (pricing?.batchDiscount ?? DEFAULT_BATCH_DISCOUNT);
}

export function computeCost(tokens: Tokens, pricing: Pricing | undefined): number {
  if (!pricing) return 0;
  const { input, output, cached, cacheWrite = 0, isDiscounted } = tokens;
  const inputCost =
    (input - cached - cacheWrite) * pricing.input +
    cached * (pricing.cachedInput ?? pricing.input) +
    cacheWrite * getCacheWritePrice(pricing);
  const priceFactor = isDiscounted ? getBatchPriceFactor(pricing) : 1;
  return ((inputCost + output * pricing.output) * priceFactor) / 1e6;
}

/** The provider decides which prompt tokens it caches, so all are priced at the highest rate. */
export function computeWorstCaseCost(promptTokens: number, outputTokens: number, pricing: Pricing | undefined): number {
  if (!pricing) return 0;
  const promptPrice = Math.max(pricing.input, pricing.cachedInput ?? 0, getCacheWritePrice(pricing));
  return (promptTokens * promptPrice + outputTokens * pricing.output) / 1e6;
}

export function createEmptyUsage(): Usage {
  return { calls: 0, inputTokens: 0, outputTokens: 0, cost: 0 };
}

export function addTokens(usage: Usage, tokens: Tokens, pricing: Pricing | undefined): void {
  usage.inputTokens += tokens.input;
  if (tokens.cached) usage.cachedInputTokens = (usage.cachedInputTokens ?? 0) + tokens.cached;
  usage.outputTokens += tokens.output;
  usage.cost += computeCost(tokens, pricing);
}

/** What one provider batch was billed. */
export interface SettledBatch {
  callCount: number;
  tokens: Tokens;
  pricing: Pricing | undefined;
  /** The worst case of its requests that reported no usage. */
  unconfirmed: TokensAndCost;
  /** `tokens` and their cost, plus `unconfirmed`. */
  spent: TokensAndCost;
}

export function addSettledBatch(usage: Usage, { callCount, tokens, pricing }: SettledBatch): void {
  usage.calls += callCount;
  addTokens(usage, tokens, pricing);
}

/** Removes the floating-point error of summed prices, for status. */
export function roundCost(cost: number): number {
  return Number(cost.toPrecision(9));
}

export interface LedgerRecord {
  version: 1;
  usage: Usage;
  /** Includes the worst case of every request that may start before the next record is written. */
  unconfirmed: TokensAndCost;
  /** Under budget.subtasks, includes the subtasks that may start before the next record is written. */
  subtasks: number;
}

/**
 * A run's usage and budget. A request starts only under a limit that is already persisted, and a run that resumes after
 * a crash counts all of that limit as spent. A crash therefore cannot make a run exceed its budget.
 */
export class BudgetTracker {
  budget: Budget = {};
  /** The worst case of outstanding batches. A restart restores it from their records, so it is never `unconfirmed`. */
  batchReserved: TokensAndCost = ZERO_AMOUNT;
  readonly usage: Usage;
  readonly unconfirmed: TokensAndCost;
  readonly #reserved: TokensAndCost = { tokens: 0, cost: 0 };
  #persistedLimit: TokensAndCost = { tokens: 0, cost: 0 };
  #finishedSubtaskCount: number;
  #openSubtaskCount = 0;
  #persistedSubtaskLimit = 0;

  constructor(record?: LedgerRecord) {
    this.usage = record?.usage ?? createEmptyUsage();
    this.unconfirmed = record?.unconfirmed ?? { tokens: 0, cost: 0 };
    this.#finishedSubtaskCount = record?.subtasks ?? 0;
  }

  get isBounded(): boolean {
    return this.budget.tokens !== undefined || this.budget.cost !== undefined;
  }

  #getConfirmed(measure: keyof TokensAndCost): number {
    return measure === 'cost' ? this.usage.cost : this.usage.inputTokens + this.usage.outputTokens;
  }

  #getCommitted(measure: keyof TokensAndCost): number {
    return (
      this.#getConfirmed(measure) + this.unconfirmed[measure] + this.#reserved[measure] + this.batchReserved[measure]
    );
  }

  #findExceededMeasure(worstCase: TokensAndCost, limit: Partial<TokensAndCost>): keyof TokensAndCost | undefined {
    for (const measure of MEASURES)
      if (this.#getCommitted(measure) + worstCase[measure] > (limit[measure] ?? Infinity)) return measure;
    return undefined;
  }

  /** 'needsWrite' means that the request fits the budget, but a higher limit must be persisted first. */
  checkBudget(worstCase: TokensAndCost): 'fits' | 'exceeded' | 'needsWrite' {
    if (this.budget.subtasks !== undefined && this.#subtaskCount > this.#persistedSubtaskLimit) return 'needsWrite';
    if (!this.isBounded) return 'fits';
    if (this.#findExceededMeasure(worstCase, this.budget)) return 'exceeded';
    return this.#findExceededMeasure(worstCase, this.#persistedLimit) ? 'needsWrite' : 'fits';
  }

  getExhaustedStall(worstCase: TokensAndCost): ErrorInfo | undefined {
    const measure = this.#findExceededMeasure(worstCase, this.budget);
    if (!measure) return undefined;
    const [spent, required] = [this.#getCommitted(measure), worstCase[measure]].map((amount) =>
      Number(amount.toFixed(6)),
    );
    const message = `${spent} of budget.${measure} ${this.budget[measure]} is spent and the next request may use ${required}. Raise budget.${measure} to continue.`;
    return { reason: 'BudgetExhausted', message };
  }

  reserve(worstCase: TokensAndCost): void {
    for (const measure of MEASURES) this.#reserved[measure] += worstCase[measure];
  }

  settle(worstCase: TokensAndCost, billed: Tokens | 'unknown' | undefined, pricing: Pricing | undefined): void {
    for (const measure of MEASURES) {
      this.#reserved[measure] = Math.max(0, this.#reserved[measure] - worstCase[measure]);
      if (billed === 'unknown') this.unconfirmed[measure] += worstCase[measure];
    }
    if (billed) this.usage.calls++;
    if (billed && billed !== 'unknown') addTokens(this.usage, billed, pricing);
  }

  settleBatch(batch: SettledBatch): void {
    addSettledBatch(this.usage, batch);
    for (const measure of MEASURES) this.unconfirmed[measure] += batch.unconfirmed[measure];
    // The stored limit includes the batch's reservation, which a restart would release without counting it as spent.
    this.#persistedLimit = { tokens: 0, cost: 0 };
  }

  /** Counts the subtasks of a batch, which are never open. A negative `count` returns them. */
  addFinishedSubtasks(count: number): void {
    this.#finishedSubtaskCount += count;
  }

  /** What a new batch may reserve. */
  getHeadroom(): TokensAndCost & { subtasks: number } {
    return {
      ...mapMeasures((measure) => (this.budget[measure] ?? Infinity) - this.#getCommitted(measure)),
      subtasks: (this.budget.subtasks ?? Infinity) - this.#subtaskCount,
    };
  }

  getSubtasksStall(): ErrorInfo {
    const message = `budget.subtasks ${this.budget.subtasks} is spent. Raise it to continue.`;
    return { reason: 'BudgetExhausted', message };
  }

  get #subtaskCount(): number {
    return this.#finishedSubtaskCount + this.#openSubtaskCount;
  }

  fitsSubtasks(count: number): boolean {
    return this.#subtaskCount + count <= (this.budget.subtasks ?? Infinity);
  }

  openSubtask(count: number = 1): void {
    this.#openSubtaskCount += count;
  }

  /** Closes subtasks without counting them. */
  refundSubtasks(count: number): void {
    this.#finishedSubtaskCount -= count;
  }

  finishSubtask(count: number = 1): void {
    this.#openSubtaskCount -= count;
    this.#finishedSubtaskCount += count;
  }

  /** What finished requests and subtasks have left of the budget. */
  getRemaining(): TokensAndCost & { subtasks: number } {
    const { tokens = Infinity, cost = Infinity, subtasks = Infinity } = this.budget;
    return {
      tokens: tokens - this.#getConfirmed('tokens') - this.unconfirmed.tokens,
      cost: cost - this.#getConfirmed('cost') - this.unconfirmed.cost,
      subtasks: subtasks - this.#finishedSubtaskCount,
    };
  }

  /** Writes the usage, and a limit that admits `pendingSpend` without another write. Undefined means no more requests. */
  async persist(
    pendingSpend: TokensAndCost | undefined,
    write: (record: LedgerRecord) => Promise<void>,
  ): Promise<void> {
    const limit = { tokens: 0, cost: 0 };
    const unconfirmed = { tokens: 0, cost: 0 };
    for (const measure of MEASURES) {
      const committed = this.#getCommitted(measure);
      const desiredLimit = Math.min(
        committed + (this.isBounded && pendingSpend ? pendingSpend[measure] : 0),
        this.budget[measure] ?? Infinity,
      );
      limit[measure] = Math.max(committed, desiredLimit);
      // Rounded, so that a floating-point residue does not show as unconfirmed spend.
      unconfirmed[measure] = Math.max(
        0,
        Number((limit[measure] - this.#getConfirmed(measure) - this.batchReserved[measure]).toFixed(12)),
      );
      // Until the write completes, the store may hold either record, so the lower limit applies.
      this.#persistedLimit[measure] = Math.min(this.#persistedLimit[measure], limit[measure]);
    }
    const subtasks =
      pendingSpend && this.budget.subtasks !== undefined
        ? Math.max(this.#subtaskCount, Math.min(this.#subtaskCount + this.#openSubtaskCount, this.budget.subtasks))
        : this.#finishedSubtaskCount;
    this.#persistedSubtaskLimit = Math.min(this.#persistedSubtaskLimit, subtasks);
    await write({ version: 1, usage: { ...this.usage }, unconfirmed, subtasks });
    this.#persistedLimit = limit;
    this.#persistedSubtaskLimit = subtasks;
  }
}

/** Applies a run's BudgetTracker to the requests of one Model. */
export class BudgetLimiter implements Limiter {
  readonly description = 'the budget, which waits for a store write';
  readonly #state: Readonly<ModelState>;
  readonly #tracker: BudgetTracker;
  readonly #requestWrite: () => void;

  constructor(state: Readonly<ModelState>, tracker: BudgetTracker, requestWrite: () => void) {
    this.#state = state;
    this.#tracker = tracker;
    this.#requestWrite = requestWrite;
  }

  getDelayMs(request: LimitedRequest): number {
    const result = this.#tracker.checkBudget(request);
    if (result === 'needsWrite') this.#requestWrite();
    return result === 'fits' ? 0 : Infinity;
  }

  recordStart(request: LimitedRequest): void {
    this.#tracker.reserve(request);
  }

  recordResult(request: LimitedRequest, { billed }: RequestReport): void {
    this.#tracker.settle(request, billed, this.#state.pricing);
  }
}
