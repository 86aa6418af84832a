import type { BudgetTracker, TokensAndCost } from '../../limits/budget.ts';

export interface PackSpend extends TokensAndCost {
  subtasks: number;
}

const MEASURES = ['tokens', 'cost', 'subtasks'] as const;

/**
 * Predicts whether a pack will fit the run's budget, so that the remainder of a budget is spent on smaller packs
 * instead of stalling on a full one. The limiters still enforce the budget.
 */
export class PackBudget {
  openRequestCount = 0;
  readonly #tracker: Pick<BudgetTracker, 'getRemaining'>;
  /** The worst case of all open requests, including those that the scheduler has not started. */
  readonly #open: PackSpend = { tokens: 0, cost: 0, subtasks: 0 };

  constructor(tracker: Pick<BudgetTracker, 'getRemaining'>) {
    this.#tracker = tracker;
  }

  fits(spend: PackSpend): boolean {
    const remaining = this.#tracker.getRemaining();
    return MEASURES.every((measure) => this.#open[measure] + spend[measure] <= remaining[measure]);
  }

  reserve(spend: PackSpend): void {
    this.openRequestCount++;
    for (const measure of MEASURES) this.#open[measure] += spend[measure];
  }

  release(spend: PackSpend): void {
    this.openRequestCount--;
    for (const measure of MEASURES) this.#open[measure] -= spend[measure];
  }
}
