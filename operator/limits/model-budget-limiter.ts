import type { ErrorInfo } from '../api/errors.ts';
import type { BatchAccountReport, BudgetGrant, BudgetReport, ModelSpend } from '../api/internal/protocol.ts';
import type { ModelBudget } from '../api/v1alpha1/model.ts';
import type { RequestReport } from '../llm/request-limiter.ts';
import {
  addAmounts,
  addSettledBatch,
  addTokens,
  createEmptyUsage,
  findExceededMeasure,
  isWithinLimit,
  mapMeasures,
  type SettledBatch,
  type TokensAndCost,
  ZERO_AMOUNT,
} from './budget.ts';
import type { LimitedRequest, Limiter, ModelState } from './limiter.ts';

// A grant covers this many times the spend between two reports, so that it lasts until the next while the rate rises.
const GRANT_REPORT_COUNT = 3;
// An idle consumer asks for this many requests, so that its next ones do not wait for a grant.
const STANDBY_REQUEST_COUNT = 8;

/** Counts one process's spend on a Model, and keeps it within the grants of the Model's ModelLedger. */
export class ModelBudgetLimiter implements Limiter {
  readonly description = "the Model's spec.budget, whose remainder is granted to other jobs or graphs";
  readonly spend: ModelSpend = { usage: createEmptyUsage(), unconfirmed: ZERO_AMOUNT };
  /** Set for a run at the Batch tier. */
  batchAccount: Omit<BatchAccountReport, 'demand'> | undefined;
  readonly #state: Readonly<ModelState>;
  readonly #reserved: TokensAndCost = { tokens: 0, cost: 0 };
  #budget: ModelBudget | undefined;
  #grant: BudgetGrant | undefined;
  #latestWorstCase: TokensAndCost = ZERO_AMOUNT;
  #reportedSpend: TokensAndCost = ZERO_AMOUNT;
  #sequence = 0;
  /** The part of `spend` that `batchAccount` reports. */
  #batchSpend: TokensAndCost = ZERO_AMOUNT;
  #batchDemand: { amounts: BatchAccountReport['demand']; afterSequence: number } | undefined;

  constructor(state: Readonly<ModelState>, budget: ModelBudget | undefined) {
    this.#state = state;
    this.#budget = budget;
  }

  get isBounded(): boolean {
    return this.#budget !== undefined;
  }

  /** Under a budget, no request starts without a grant. */
  setGrant(budget: ModelBudget | undefined, grant: BudgetGrant | undefined): void {
    this.#budget = budget;
    this.#grant = grant;
  }

  #getSpent(): TokensAndCost {
    const { usage, unconfirmed } = this.spend;
    return {
      tokens: Math.max(0, usage.inputTokens + usage.outputTokens + unconfirmed.tokens - this.#batchSpend.tokens),
      cost: Math.max(0, usage.cost + unconfirmed.cost - this.#batchSpend.cost),
    };
  }

  /** Asks for budget for a batch in the next reports. Undefined withdraws the request. */
  requestBatchGrant(amounts: BatchAccountReport['demand']): void {
    this.#batchDemand = amounts && { amounts, afterSequence: this.#sequence };
  }

  /** What a new batch may reserve. Undefined until the request for it has a response. */
  getBatchHeadroom(): TokensAndCost | undefined {
    if (!this.#budget) return { tokens: Infinity, cost: Infinity };
    if (this.#grant && 'error' in this.#grant) return ZERO_AMOUNT;
    const batches = this.#grant?.batches;
    if (!batches || batches.sequence <= this.#batchDemand!.afterSequence) return undefined;
    return mapMeasures((m) => batches.ceiling[m] - this.batchAccount!.reserved[m]);
  }

  settleBatch(batch: SettledBatch): void {
    this.#batchSpend = addAmounts(this.#batchSpend, batch.spent);
    this.spend.unconfirmed = addAmounts(this.spend.unconfirmed, batch.unconfirmed);
    addSettledBatch(this.spend.usage, batch);
  }

  getDelayMs(request: LimitedRequest): number {
    if (!this.#budget) return 0;
    const committed = addAmounts(this.#getSpent(), addAmounts(this.#reserved, request));
    return isWithinLimit(committed, this.#grant?.ceiling ?? ZERO_AMOUNT) ? 0 : Infinity;
  }

  recordStart(request: LimitedRequest): void {
    this.#reserved.tokens += request.tokens;
    this.#reserved.cost += request.cost;
    this.#latestWorstCase = request;
  }

  recordResult(request: LimitedRequest, { billed }: RequestReport): void {
    this.#reserved.tokens -= request.tokens;
    this.#reserved.cost = this.#reserved.tokens && Math.max(0, this.#reserved.cost - request.cost);
    if (!billed) return;
    this.spend.usage.calls++;
    if (billed === 'unknown') this.spend.unconfirmed = addAmounts(this.spend.unconfirmed, request);
    else addTokens(this.spend.usage, billed, this.#state.pricing);
  }

  /** `next` is the request that waits to start, and `pendingSpend` is the worst case of the next round of requests. */
  reportSpend(
    activity: 'active' | 'paused' | 'closed',
    next: TokensAndCost | undefined,
    pendingSpend: TokensAndCost,
  ): BudgetReport {
    const spent = this.#getSpent();
    const reserved = { ...this.#reserved };
    const desired = mapMeasures((m) => {
      const recentSpend = GRANT_REPORT_COUNT * (spent[m] - this.#reportedSpend[m]);
      const standby = STANDBY_REQUEST_COUNT * (next ?? this.#latestWorstCase)[m];
      return reserved[m] + (activity === 'active' ? Math.max(pendingSpend[m] + recentSpend, standby) : 0);
    });
    this.#reportedSpend = spent;
    // Returning the grant in this report frees it for other consumers one report earlier.
    if (activity !== 'active' && this.#grant) this.#grant = { ...this.#grant, ceiling: spent };
    return {
      sequence: ++this.#sequence,
      spent,
      unconfirmed: this.spend.unconfirmed,
      reserved,
      ceiling: this.#budget && (this.#grant?.ceiling ?? spent),
      next: activity === 'active' && next ? { tokens: next.tokens, cost: next.cost } : undefined,
      desired,
      isClosed: activity === 'closed',
      batches: this.batchAccount && { ...this.batchAccount, demand: this.#batchDemand?.amounts },
    };
  }

  /** Why `request` cannot start, unless it only waits for other requests or grants to release their share. */
  getStall(request: LimitedRequest): ErrorInfo | undefined {
    return this.getDelayMs(request) ? this.getExhaustedStall(request) : undefined;
  }

  /** Set if `request` would not fit the budget even if no other request held any of it. */
  getExhaustedStall(request: TokensAndCost): ErrorInfo | undefined {
    const [budget, grant] = [this.#budget, this.#grant];
    if (!budget || !grant) return undefined;
    if ('error' in grant) return grant.error;
    const spent = this.#getSpent();
    const periodSpend = mapMeasures((m) => grant.usage[m] + spent[m] - grant.reportedSpend[m]);
    const measure = findExceededMeasure(addAmounts(periodSpend, request), budget);
    if (!measure) return undefined;
    const [used, required] = [periodSpend[measure], request[measure]].map((amount) => Number(amount.toFixed(6)));
    const remedy =
      request[measure] > budget[measure]!
        ? `Raise spec.budget.${measure}, or lower parameters.max_tokens.`
        : `Requests continue at ${grant.usage.periodEnd}, or when spec.budget.${measure} is raised.`;
    return {
      reason: 'ModelBudgetExhausted',
      message: `${used} of spec.budget.${measure} ${budget[measure]} per ${budget.period.toLowerCase()} is spent and the next request may use ${required}. ${remedy}`,
    };
  }
}
