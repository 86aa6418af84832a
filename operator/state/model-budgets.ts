import { getPublicErrorInfo } from '../api/errors.ts';
import type { BudgetGrant, BudgetReport } from '../api/internal/protocol.ts';
import type { ModelControls } from '../api/internal/run.ts';
import type { ModelBudget, ModelUsage } from '../api/v1alpha1/model.ts';
import { mapMeasures } from '../limits/budget.ts';
import { type BudgetConsumer, ModelLedger, type ModelLedgerRecord } from '../limits/model-ledger.ts';
import { keys } from '../store/keys.ts';
import { readRecord, RecordDamaged, writeRecord } from '../store/record.ts';
import type { Store } from '../store/store.ts';

/** A ModelLedger in a store. It must be the only writer of its key for as long as it is used. */
export class StoredModelLedger {
  readonly #store: Store;
  readonly #key: string;
  readonly #isHostLive: (hostId: string) => boolean;
  #loading: Promise<ModelLedger> | undefined;
  #writing: Promise<void> | undefined;
  #storedRevision = 0;

  constructor(store: Store, model: string, isHostLive: (hostId: string) => boolean) {
    this.#store = store;
    this.#key = keys.modelLedger(model);
    this.#isHostLive = isHostLive;
  }

  #load(): Promise<ModelLedger> {
    return (this.#loading ??= readRecord<ModelLedgerRecord>(this.#store, this.#key).then(
      (record) => new ModelLedger(record),
      (error: unknown) => {
        this.#loading = undefined;
        if (!(error instanceof RecordDamaged)) throw error;
        const remedy = "Restore it from a backup, or delete it to count the Model's spend from 0.";
        throw new RecordDamaged(this.#store.locate(this.#key), remedy);
      },
    ));
  }

  /** Writes never overlap, and one write serves all callers that waited for the previous one. */
  async #persist(ledger: ModelLedger, minRevision: number): Promise<void> {
    while (this.#storedRevision < minRevision) {
      const { revision } = ledger;
      await (this.#writing ??= writeRecord(this.#store, this.#key, ledger.record)
        .then(() => void (this.#storedRevision = revision))
        .finally(() => (this.#writing = undefined)));
    }
  }

  /** Resolves after the grant is in the store. On a store error, the process keeps at most its previous grant. */
  async grantBudget(
    { budget, pricing }: ModelControls & { budget: ModelBudget },
    consumer: BudgetConsumer,
    report: BudgetReport,
  ): Promise<BudgetGrant> {
    // Only the snapshot of a Model that has since changed its baseURL or model can lack prices.
    if (budget.cost !== undefined && !pricing) {
      const message = 'spec.budget.cost needs prices, and this run started without them. Change runId to restart it.';
      return { ceiling: report.spent, error: { reason: 'PricesMissing', message } };
    }
    let grant: BudgetGrant | undefined;
    try {
      const ledger = await this.#load();
      ledger.closeAccounts(({ hostId }) => !this.#isHostLive(hostId), Date.now());
      grant = ledger.grantBudget(budget, consumer, report, Date.now());
      await this.#persist(ledger, ledger.requiredRevision);
      return grant;
    } catch (error) {
      const { reason, message } = getPublicErrorInfo(error);
      return {
        ceiling: mapMeasures((m) => Math.min((report.ceiling ?? report.spent)[m], grant?.ceiling[m] ?? Infinity)),
        error: {
          reason: error instanceof RecordDamaged ? reason : 'StoreUnavailable',
          message: `Requests are paused because the spend under spec.budget cannot be stored. ${message}`,
        },
      };
    }
  }

  /** Writes the changes that no grant had to wait for, and returns the period's usage. */
  async flushUsage(budget: ModelBudget): Promise<ModelUsage> {
    const ledger = await this.#load();
    ledger.closeAccounts(({ hostId }) => !this.#isHostLive(hostId), Date.now());
    const usage = ledger.getUsage(budget, Date.now());
    await this.#persist(ledger, ledger.revision);
    return usage;
  }
}
