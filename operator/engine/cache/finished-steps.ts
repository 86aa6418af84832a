import type { StepModels } from '../../api/v1alpha1/status.ts';
import type { TableVersion } from '../../api/v1alpha1/table.ts';
import { keys } from '../../store/keys.ts';
import { ignoreDamage, readJson, writeRecord } from '../../store/record.ts';
import type { Store } from '../../store/store.ts';
import type { Tables } from '../../tables/tables.ts';

export interface FinishedStep {
  table: TableVersion;
  subtasks: number;
  models?: StepModels;
}

/** By each step's identity. */
export type FinishedSteps = Record<string, FinishedStep>;

// The tables of version 1 can hold a model's reasoning, so their steps run again from the cache.
const FORMAT_VERSION = 2;

interface FinishedStepsRecord {
  version: number;
  steps: FinishedSteps;
}

/** The steps that a job last finished with no failure. A step whose table is missing or damaged is left out. */
export async function readFinishedSteps(
  store: Store,
  job: string,
  identities: string[],
  tables: Tables,
): Promise<FinishedSteps> {
  const record = await ignoreDamage(readJson<FinishedStepsRecord>(store, keys.finishedSteps(job)));
  const steps = record?.version === FORMAT_VERSION ? record.steps : {};
  const intactSteps: FinishedSteps = {};
  for (const identity of identities) {
    const step = steps[identity];
    if (step && (await tables.isIntact(step.table))) intactSteps[identity] = step;
  }
  return intactSteps;
}

export function writeFinishedSteps(store: Store, job: string, steps: FinishedSteps): Promise<void> {
  return writeRecord(store, keys.finishedSteps(job), { version: FORMAT_VERSION, steps } satisfies FinishedStepsRecord);
}
