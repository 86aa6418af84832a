import { randomUUID } from 'node:crypto';
import { writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Traffic } from '../api/internal/protocol.ts';
import type { Controls } from '../api/internal/run.ts';
import type { ModelSpec } from '../api/v1alpha1/model.ts';
import { StoredModelLedger } from '../state/model-budgets.ts';
import { listOtherUsers, openLocalStore, withExclusiveLock, withStateScratch } from './state-directory.ts';

const SYNC_INTERVAL_MS = 100;
const IDLE_SYNC_INTERVAL_MS = 1000;

/** A run, or the limiter of a served graph. */
interface BudgetConsumer {
  getTraffic(): Traffic;
  setControls(controls: Controls): void;
}

interface LocalBudgetOptions {
  stateDirectory: string;
  scratchDirectory: string;
  controls: Controls;
  consumer: BudgetConsumer;
}

const hasBudget = ({ models }: Controls): boolean => Object.values(models).some(({ budget }) => budget);

/**
 * Grants `consumer` its Models' budgets while `use` runs, as the operator does on a cluster. All processes that use
 * `stateDirectory` share the budgets. `use` must close the consumer, so that its unused grants are returned.
 */
export async function withModelBudgets<T>(options: LocalBudgetOptions, use: () => Promise<T>): Promise<T> {
  const { stateDirectory, scratchDirectory, controls, consumer } = options;
  if (!hasBudget(controls)) return use();
  const store = openLocalStore(stateDirectory);
  // This file marks the process as live for as long as its scratch directory is in use.
  const hostId = `budget-${randomUUID()}`;
  await writeFile(join(scratchDirectory, hostId), '');
  const isHostLive = (id: string): boolean =>
    id === hostId || listOtherUsers(stateDirectory, scratchDirectory).some(({ fileNames }) => fileNames.includes(id));

  let lastSyncAt = -Infinity;
  const syncGrants = async (): Promise<void> => {
    const { budgets = {} } = consumer.getTraffic();
    const isIdle = Object.values(budgets).every(
      ({ next, reserved, isClosed }) => !next && !reserved.tokens && !isClosed,
    );
    if (isIdle && performance.now() - lastSyncAt < IDLE_SYNC_INTERVAL_MS) return;
    const models = { ...controls.models };
    await withExclusiveLock(stateDirectory, scratchDirectory, 'budget-lock', async () => {
      for (const [name, model] of Object.entries(models)) {
        const [{ budget }, report] = [model, budgets[name]];
        if (!budget || !report) continue;
        // Another process may have changed the ledger, so it is read and written within each lock.
        const ledger = new StoredModelLedger(store, name, isHostLive);
        const budgetGrant = await ledger.grantBudget({ ...model, budget }, { processId: hostId, hostId }, report);
        if (!('error' in budgetGrant)) await ledger.flushUsage(budget);
        models[name] = { ...model, budgetGrant };
        lastSyncAt = performance.now();
      }
    });
    consumer.setControls({ ...controls, models });
  };

  const result = use();
  const ended = result.then(
    () => true,
    () => true,
  );
  for (let hasEnded = false; !hasEnded;) {
    hasEnded = await Promise.race([ended, sleep(SYNC_INTERVAL_MS, false)]);
    // After a failed write the consumer keeps its previous grant, which is in the ledger, and the next sync retries.
    await syncGrants().catch(() => undefined);
  }
  return result;
}

/** As `withModelBudgets`, for a served graph, which needs a state directory only if a Model has a budget. */
export function withServingBudgets(
  stateDirectory: string,
  models: Record<string, ModelSpec>,
  consumer: BudgetConsumer,
  use: () => Promise<void>,
): Promise<void> {
  const controls = { suspend: false, models };
  if (!hasBudget(controls)) return use();
  return withStateScratch(stateDirectory, (scratchDirectory) =>
    withModelBudgets({ stateDirectory, scratchDirectory, controls, consumer }, use),
  );
}
