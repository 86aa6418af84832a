import type { BatchState } from '../api/internal/batch.ts';
import type { ModelSpend } from '../api/internal/protocol.ts';
import type { ModelControls } from '../api/internal/run.ts';
import type { Progress, Usage } from '../api/v1alpha1/status.ts';
import {
  addSettledBatch,
  addTokens,
  createEmptyUsage,
  type LedgerRecord,
  roundCost,
  type SettledBatch,
  type TokensAndCost,
} from '../limits/budget.ts';
import type { RunLimiter } from '../limits/run-limiter.ts';
import type { RequestLimiter } from '../llm/request-limiter.ts';

/** The step under which the manager model's requests are counted. It is not a valid step name. */
export const PLANNER_STEP = '(manager)';
/** The Model under which spend of unknown origin is counted. It is not a valid Model name. */
const UNKNOWN_MODEL = '';

/** A ledger with the breakdown of its totals. A ledger can lack the breakdown. */
export interface ItemizedLedger extends LedgerRecord {
  steps?: [name: string, usage: Usage][];
  models?: [name: string, spend: ModelSpend][];
  batches?: BatchState;
}

export function createEmptySpend(): ModelSpend {
  return { usage: createEmptyUsage(), unconfirmed: { tokens: 0, cost: 0 } };
}

/** Returns `base` plus `sign` times the sum of `terms`, field by field. No field is negative. */
function combine<T extends Usage | TokensAndCost>(base: T, sign: 1 | -1, terms: T[]): T {
  // An optional field can be in a term and not in `base`.
  const names = new Set([base, ...terms].flatMap((value) => Object.keys(value) as (keyof T)[]));
  const getField = (value: T, name: keyof T): number => (value[name] as number | undefined) ?? 0;
  const fields = [...names].map((name) => [
    name,
    Math.max(0, getField(base, name) + sign * terms.reduce((sum, term) => sum + getField(term, name), 0)),
  ]);
  return Object.fromEntries(fields) as T;
}

function combineSpend(base: ModelSpend, sign: 1 | -1, terms: ModelSpend[]): ModelSpend {
  return {
    usage: combine(
      base.usage,
      sign,
      terms.map(({ usage }) => usage),
    ),
    unconfirmed: combine(
      base.unconfirmed,
      sign,
      terms.map(({ unconfirmed }) => unconfirmed),
    ),
  };
}

/** Ignores costs, in which a subtraction leaves floating-point error. */
function hasSpend({ usage, unconfirmed }: ModelSpend): boolean {
  return usage.calls > 0 || unconfirmed.tokens > 0;
}

function roundUsage(usage: Usage): Usage {
  return { ...usage, cost: roundCost(usage.cost) };
}

export function roundSpend({ usage, unconfirmed }: ModelSpend): ModelSpend {
  return {
    usage: roundUsage(usage),
    unconfirmed: { tokens: Math.ceil(unconfirmed.tokens), cost: roundCost(unconfirmed.cost) },
  };
}

/** The part of `usage` that neither a listed step nor the manager model has, or undefined if there is none. */
export function computeOtherUsage({ usage, steps, manager }: Progress): Usage | undefined {
  const parts = [...steps, manager].flatMap((part) => part?.usage ?? []);
  const remainder = combine(usage, -1, parts);
  return remainder.calls ? roundUsage(remainder) : undefined;
}

/** Attributes every billed request of a run to its step and its Model, across restarts. */
export class UsageTracker {
  readonly #limiter: RunLimiter;
  readonly #usageByStep: Map<string, Usage>;
  /** The spend of the run's earlier processes. `#limiter` has that of this process. */
  readonly #restoredSpend: Map<string, ModelSpend>;
  readonly #stepLimiters = new Map<string, RequestLimiter>();
  #models: Record<string, ModelControls>;

  constructor(limiter: RunLimiter, models: Record<string, ModelControls>, ledger: ItemizedLedger | undefined) {
    this.#limiter = limiter;
    this.#models = models;
    this.#usageByStep = new Map(ledger?.steps);
    this.#restoredSpend = new Map(ledger?.models);
    // The totals exceed the breakdown by the budget that a crashed process had reserved, which names no Model.
    const remainder = ledger && combineSpend(ledger, -1, [...this.#restoredSpend.values()]);
    if (!remainder || !hasSpend(remainder)) return;
    const names = Object.keys(models);
    addSpend(this.#restoredSpend, names.length === 1 ? names[0]! : UNKNOWN_MODEL, remainder);
  }

  /** Applies the current `pricing` of `models` to later responses. */
  setModels(models: Record<string, ModelControls>): void {
    this.#models = { ...this.#models, ...models };
  }

  /** The run's limiter, wrapped so that what its permits settle is added to the usage of `step`. */
  getStepLimiter(step: string): RequestLimiter {
    return this.#stepLimiters.getOrInsertComputed(step, this.#createStepLimiter);
  }

  readonly #createStepLimiter = (step: string): RequestLimiter => {
    const usage = this.#usageByStep.getOrInsertComputed(step, createEmptyUsage);
    return {
      acquire: async (request) => {
        const permit = await this.#limiter.acquire(request);
        return {
          ...permit,
          settle: (report) => {
            const { billed } = report;
            if (billed) usage.calls++;
            if (billed && billed !== 'unknown') addTokens(usage, billed, this.#models[request.model]!.pricing);
            permit.settle(report);
          },
        };
      },
    };
  };

  settleBatch(step: string, batch: SettledBatch): void {
    addSettledBatch(this.#usageByStep.getOrInsertComputed(step, createEmptyUsage), batch);
  }

  getStepUsage(step: string): Usage {
    return roundUsage(this.#usageByStep.get(step) ?? createEmptyUsage());
  }

  #listSpendByModel(): [string, ModelSpend][] {
    const spendByModel = new Map(this.#restoredSpend);
    for (const [name, spend] of Object.entries(this.#limiter.getSpendByModel()))
      if (hasSpend(spend)) addSpend(spendByModel, name, spend);
    return [...spendByModel].sort(([a], [b]) => (a < b ? -1 : 1));
  }

  listModelUsage(): Progress['models'] {
    return this.#listSpendByModel().map(([name, spend]) => ({ ...(name && { name }), ...roundSpend(spend) }));
  }

  /** Call it synchronously with the creation of `ledger`, so that the breakdown matches its totals. */
  itemizeLedger(ledger: LedgerRecord): ItemizedLedger {
    return { ...ledger, steps: structuredClone([...this.#usageByStep]), models: this.#listSpendByModel() };
  }
}

function addSpend(spendByModel: Map<string, ModelSpend>, model: string, spend: ModelSpend): void {
  spendByModel.set(model, combineSpend(spendByModel.get(model) ?? createEmptySpend(), 1, [spend]));
}
