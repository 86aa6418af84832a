import type { BillTotals, Prices, SimStats, Tier } from './options.ts';

export type Usage = Omit<BillTotals, 'billedRequests' | 'cost'>;

const createEmptyTotals = (): BillTotals => ({
  billedRequests: 0,
  promptTokens: 0,
  cachedTokens: 0,
  cacheWriteTokens: 0,
  completionTokens: 0,
  cost: 0,
});

function computeCost(usage: Usage, tier: Tier, prices: Prices): number {
  const { input, output, cachedInput = input / 10, cacheWrite = input * 1.25, batchDiscount = 0.5 } = prices;
  const listPrice =
    (usage.promptTokens - usage.cachedTokens - usage.cacheWriteTokens) * input +
    usage.cachedTokens * cachedInput +
    usage.cacheWriteTokens * cacheWrite +
    usage.completionTokens * output;
  return (listPrice / 1e6) * (tier === 'standard' ? 1 : 1 - batchDiscount);
}

/** What the provider would charge. */
export class Bill {
  readonly #total = createEmptyTotals();
  readonly #byModel = new Map<string, { totals: BillTotals; countByPrompt: Map<number, number> }>();
  readonly #byTier: SimStats['byTier'] = {};
  readonly #timesBilled: SimStats['timesBilled'] = {};

  addCharge(model: string, promptId: number, tier: Tier, usage: Usage, prices: Prices | undefined): void {
    const account = this.#byModel.getOrInsertComputed(model, () => ({
      totals: createEmptyTotals(),
      countByPrompt: new Map(),
    }));
    const cost = prices ? computeCost(usage, tier, prices) : 0;
    for (const totals of [this.#total, account.totals, (this.#byTier[tier] ??= createEmptyTotals())]) {
      totals.billedRequests++;
      totals.promptTokens += usage.promptTokens;
      totals.cachedTokens += usage.cachedTokens;
      totals.cacheWriteTokens += usage.cacheWriteTokens;
      totals.completionTokens += usage.completionTokens;
      totals.cost += cost;
    }
    const count = (account.countByPrompt.get(promptId) ?? 0) + 1;
    account.countByPrompt.set(promptId, count);
    this.#timesBilled[count] = (this.#timesBilled[count] ?? 0) + 1;
    if (count > 1) this.#timesBilled[count - 1]!--;
  }

  getStats(): BillTotals & Pick<SimStats, 'billedTokens' | 'byModel' | 'byTier' | 'timesBilled'> {
    return {
      ...this.#total,
      billedTokens: this.#total.promptTokens + this.#total.completionTokens,
      byModel: Object.fromEntries(this.#byModel.entries().map(([model, { totals }]) => [model, { ...totals }])),
      byTier: Object.fromEntries(Object.entries(this.#byTier).map(([tier, totals]) => [tier, { ...totals }])),
      timesBilled: Object.fromEntries(Object.entries(this.#timesBilled).filter(([, count]) => count > 0)),
    };
  }
}
