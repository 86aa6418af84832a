// Enforces Model.spec.budget over all consumers. ModelBudgetLimiter is the consumer's side.
import type { BatchAccountReport, BudgetGrant, BudgetReport } from '../api/internal/protocol.ts';
import type { ModelBudget, ModelUsage } from '../api/v1alpha1/model.ts';
import { addAmounts, isWithinLimit, mapMeasures, roundCost, type TokensAndCost, ZERO_AMOUNT } from './budget.ts';

// A consumer reports every second, so a waiter that is silent for this long no longer keeps budget from the others.
const WAITER_TTL_MS = 5000;
// A batch ends within 24 hours. A reservation whose run is silent for this long counts as spent.
const BATCH_ACCOUNT_TTL_MS = 48 * 3_600_000;

/** One process's cumulative spend at its last report, and the cumulative spend that it may reach. */
interface Account extends Pick<BudgetReport, 'sequence' | 'spent' | 'unconfirmed' | 'ceiling'> {
  hostId: string;
  ceiling: TokensAndCost;
  /** Its next request, while the grants of other processes leave no budget for it. */
  waiter?: { worstCase: TokensAndCost; since: number; reportedAt: number };
}

/** One run's cumulative spend on batches at its last report, and what its batches may have reserved. */
interface BatchAccount {
  spent: TokensAndCost;
  ceiling: TokensAndCost;
  reportedAt: number;
}

export interface ModelLedgerRecord {
  version: 1;
  /** By UTC date, so that an edit of `period` keeps the spend. `spent` includes `unconfirmed`. */
  days: Record<string, { spent: TokensAndCost; unconfirmed: TokensAndCost }>;
  /** By process id. */
  accounts: Record<string, Account>;
  /** By run. Only runs with a reservation have one. */
  batchAccounts?: Record<string, BatchAccount>;
}

export interface BudgetConsumer {
  processId: string;
  /** The pod that runs the process, or its local equivalent. A host runs one process at a time. */
  hostId: string;
}

const formatDate = (time: number): string => new Date(time).toISOString().slice(0, 10);

/** The bounds of the UTC day or month that contains `now`. */
export function getPeriod(period: ModelBudget['period'], now: number): Pick<ModelUsage, 'periodStart' | 'periodEnd'> {
  const date = new Date(now);
  const [year, month, day] = [date.getUTCFullYear(), date.getUTCMonth(), date.getUTCDate()];
  const formatBound = (offset: number): string =>
    `${formatDate(period === 'Day' ? Date.UTC(year, month, day + offset) : Date.UTC(year, month + offset))}T00:00:00Z`;
  return { periodStart: formatBound(0), periodEnd: formatBound(1) };
}

const subtractAmounts = (a: TokensAndCost, b: TokensAndCost): TokensAndCost =>
  mapMeasures((measure) => Math.max(0, a[measure] - b[measure]));

/**
 * One Model's spend and grants. The period's spend plus all unused grants stays within the budget. A grant outlasts its
 * period, and spend counts on the day of its report, so no consumer needs a clock.
 */
export class ModelLedger {
  readonly record: ModelLedgerRecord;
  /** Counts the changes to `record`. */
  revision = 0;
  /** The revision that must be in the store before a grant is returned to its consumer. */
  requiredRevision = 0;

  constructor(record: ModelLedgerRecord = { version: 1, days: {}, accounts: {} }) {
    this.record = record;
  }

  #addSpend(spent: TokensAndCost, unconfirmed: TokensAndCost, now: number): void {
    if (!spent.tokens && !spent.cost) return;
    const { days } = this.record;
    const day = (days[formatDate(now)] ??= { spent: ZERO_AMOUNT, unconfirmed: ZERO_AMOUNT });
    day.spent = addAmounts(day.spent, spent);
    day.unconfirmed = addAmounts(day.unconfirmed, unconfirmed);
    const monthStart = getPeriod('Month', now).periodStart.slice(0, 10);
    for (const date of Object.keys(days)) if (date < monthStart) delete days[date];
    this.revision++;
  }

  #sumPeriod(budget: ModelBudget, field: 'spent' | 'unconfirmed', now: number): TokensAndCost {
    const startDate = getPeriod(budget.period, now).periodStart.slice(0, 10);
    return Object.entries(this.record.days).reduce(
      (sum, [date, day]) => (date >= startDate ? addAmounts(sum, day[field]) : sum),
      ZERO_AMOUNT,
    );
  }

  /** Counts the whole grant of each process that has exited without a final report as spent. */
  closeAccounts(hasExited: (consumer: BudgetConsumer) => boolean, now: number): void {
    for (const [processId, { hostId, ceiling, spent }] of Object.entries(this.record.accounts)) {
      if (!hasExited({ processId, hostId })) continue;
      const unreported = subtractAmounts(ceiling, spent);
      this.#addSpend(unreported, unreported, now);
      delete this.record.accounts[processId];
      this.revision++;
    }
    for (const [id, { ceiling, reportedAt }] of Object.entries(this.record.batchAccounts ?? {})) {
      if (now - reportedAt < BATCH_ACCOUNT_TTL_MS) continue;
      this.#addSpend(ceiling, ceiling, now);
      delete this.record.batchAccounts![id];
    }
  }

  /** What batches may have reserved, except those of the run `excludedId`. */
  #sumBatchCeilings(excludedId?: string): TokensAndCost {
    return Object.entries(this.record.batchAccounts ?? {}).reduce(
      (sum, [id, { ceiling }]) => (id === excludedId ? sum : addAmounts(sum, ceiling)),
      ZERO_AMOUNT,
    );
  }

  /** Records a run's batches, and returns what they may reserve in total. */
  #grantBatches(budget: ModelBudget, { id, spent, reserved, demand }: BatchAccountReport, now: number): TokensAndCost {
    const accounts = (this.record.batchAccounts ??= {});
    const previous = accounts[id];
    if (previous) this.#addSpend(subtractAmounts(spent, previous.spent), ZERO_AMOUNT, now);
    let ceiling = reserved;
    if (demand) {
      const granted = Object.values(this.record.accounts).reduce(
        (sum, account) => addAmounts(sum, subtractAmounts(account.ceiling, account.spent)),
        addAmounts(this.#sumBatchCeilings(id), reserved),
      );
      const periodSpend = this.#sumPeriod(budget, 'spent', now);
      ceiling = mapMeasures((m) => {
        const available = Math.max(0, (budget[m] ?? Infinity) - periodSpend[m] - granted[m]);
        // A batch holds its reservation for hours, so half of the remainder is left to other consumers.
        const share = Math.min(demand.desired[m], available, Math.max(demand.minimum[m], available / 2));
        // The process may be about to use the response to an earlier report of this demand.
        return Math.max(reserved[m] + share, previous?.ceiling[m] ?? 0);
      });
    }
    if (ceiling.tokens) accounts[id] = { spent, ceiling, reportedAt: now };
    else delete accounts[id];
    if (ceiling.tokens !== (previous?.ceiling.tokens ?? 0)) this.requiredRevision = ++this.revision;
    return ceiling;
  }

  /** Records `report`, and returns what its process may spend. A repeated or reordered report is safe. */
  grantBudget(budget: ModelBudget, consumer: BudgetConsumer, report: BudgetReport, now: number): BudgetGrant {
    const { processId, hostId } = consumer;
    const { accounts } = this.record;
    const { sequence, spent, unconfirmed, reserved } = report;
    this.closeAccounts((other) => other.hostId === hostId && other.processId !== processId, now);
    const previous = accounts[processId];
    const isStale = previous !== undefined && sequence < previous.sequence;
    if (previous && !isStale) {
      // Without a ceiling the process ran while the Model had no budget, so only its earlier grant counts.
      const counted = report.ceiling ? spent : mapMeasures((m) => Math.min(spent[m], previous.ceiling[m]));
      const newSpend = subtractAmounts(counted, previous.spent);
      const newUnconfirmed = mapMeasures((m) => Math.min(newSpend[m], unconfirmed[m] - previous.unconfirmed[m]));
      this.#addSpend(newSpend, newUnconfirmed, now);
    }
    const batches =
      report.batches && !isStale ? { ceiling: this.#grantBatches(budget, report.batches, now), sequence } : undefined;
    const periodSpend = this.#sumPeriod(budget, 'spent', now);
    const unspent = mapMeasures((m) => (budget[m] ?? Infinity) - periodSpend[m]);
    const usage = this.getUsage(budget, now);
    // The consumer already has the response to a later report, so it never reads this one.
    if (isStale) return { ceiling: spent, reportedSpend: spent, usage };

    const { headroom, waiter } = this.#computeHeadroom(unspent, processId, report, now);
    const ceiling = addAmounts(spent, headroom);
    // The process uses its previous ceiling until the response arrives, and may have the response to a duplicate.
    const duplicateCeiling = previous?.sequence === sequence ? previous.ceiling : ZERO_AMOUNT;
    const heldCeiling = mapMeasures((m) =>
      Math.max(ceiling[m], report.ceiling?.[m] ?? 0, spent[m] + reserved[m], duplicateCeiling[m]),
    );
    if (report.isClosed && !reserved.tokens) {
      delete accounts[processId];
      if (previous) this.requiredRevision = ++this.revision;
    } else {
      accounts[processId] = { hostId, sequence, spent, unconfirmed, ceiling: heldCeiling, waiter };
      if (!previous || !isWithinLimit(heldCeiling, previous.ceiling)) this.requiredRevision = ++this.revision;
      else if (waiter || previous.waiter || !isWithinLimit(previous.ceiling, heldCeiling)) this.revision++;
    }
    return { ceiling, reportedSpend: spent, usage, batches };
  }

  /** What the process may spend beyond `report.spent`, including its requests in flight. */
  #computeHeadroom(
    unspent: TokensAndCost,
    processId: string,
    { spent, reserved, ceiling = spent, next, desired }: BudgetReport,
    now: number,
  ): { headroom: TokensAndCost; waiter?: Account['waiter'] } {
    const since = this.record.accounts[processId]?.waiter?.since ?? now;
    const others = Object.entries(this.record.accounts).flatMap(([id, account]) => (id === processId ? [] : account));
    let available = subtractAmounts(unspent, this.#sumBatchCeilings());
    let isContended = false;
    for (const { waiter, ...account } of others) {
      available = subtractAmounts(available, subtractAmounts(account.ceiling, account.spent));
      if (!waiter || now - waiter.reportedAt > WAITER_TTL_MS || !isWithinLimit(waiter.worstCase, unspent)) continue;
      isContended = true;
      // Budget is left for earlier waiters, so that a large request cannot starve.
      if (waiter.since < since) available = subtractAmounts(available, waiter.worstCase);
    }
    const required = addAmounts(reserved, next ?? ZERO_AMOUNT);
    if (!isWithinLimit(required, available)) {
      return {
        headroom: mapMeasures((m) => Math.max(0, Math.min(reserved[m], available[m]))),
        waiter: next && isWithinLimit(next, unspent) ? { worstCase: next, since, reportedAt: now } : undefined,
      };
    }
    if (isContended) return { headroom: required };
    // One share stays ungranted, for a new consumer, and so that a crash cannot forfeit the whole budget.
    const target = mapMeasures((m) => Math.max(required[m], Math.min(desired[m], available[m] / (others.length + 2))));
    // Keeping a ceiling that is high enough saves a store write.
    const current = subtractAmounts(ceiling, spent);
    const minimum = mapMeasures((m) => Math.max(required[m], target[m] / 2));
    return { headroom: isWithinLimit(minimum, current) && isWithinLimit(current, target) ? current : target };
  }

  getUsage(budget: ModelBudget, now: number): ModelUsage {
    const roundPeriodSum = (field: 'spent' | 'unconfirmed'): TokensAndCost => {
      const { tokens, cost } = this.#sumPeriod(budget, field, now);
      return { tokens: Math.ceil(tokens), cost: roundCost(cost) };
    };
    return { ...getPeriod(budget.period, now), ...roundPeriodSum('spent'), unconfirmed: roundPeriodSum('unconfirmed') };
  }
}
