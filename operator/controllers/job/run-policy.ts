import { Cron } from 'croner';
import { ValidationError } from '../../api/errors.ts';
import { getReasonTraits } from '../../api/reasons.ts';
import type { AgentJobSpec, AgentJobStatus } from '../../api/v1alpha1/job.ts';
import type { ModelSpec } from '../../api/v1alpha1/model.ts';
import { computeFingerprint } from '../../common/json.ts';
import { computeInputsHash, computeWorkHash, type Inputs } from '../../engine/snapshot.ts';
import { listWithAncestors, type TableLookup } from '../inputs.ts';
import { isExternal } from '../table.ts';

interface RunPolicyInput {
  spec: AgentJobSpec;
  status: AgentJobStatus;
  /** Undefined while an input is missing or not Ready. */
  inputs: Inputs | undefined;
  /** Whether a manager has sent a heartbeat for the run. */
  hasStarted: boolean;
  /** Set while the engine is stalled: the reason, and the Models in the run's snapshot. */
  stall?: { reason: string; models: Record<string, ModelSpec> };
}

/** Hashes the Model fields that a snapshot fixes. A run picks up changes to the others. */
function computeModelsHash(models: Record<string, ModelSpec>): string {
  const mutableFields = {
    limits: undefined,
    pricing: undefined,
    network: undefined,
    budget: undefined,
    allowAnonymousServing: undefined,
  };
  return computeFingerprint(
    Object.fromEntries(Object.entries(models).map(([name, spec]) => [name, { ...spec, ...mutableFields }])),
  );
}

/** Whether the job needs a new run, in place of its current one if it has one. */
export function needsNewRun({ spec, status, inputs, hasStarted, stall }: RunPolicyInput): boolean {
  if (!status.run || status.workHash !== computeWorkHash(spec) || status.reloading) return true;
  // The objects of one `kubectl apply` arrive one by one, so a run tracks its inputs until its manager has started.
  const isProvisional = !hasStarted && !status.ended;
  if (!inputs) return isProvisional;
  const { concernsModel, concernsTemplate = false } = getReasonTraits(stall?.reason);
  if (stall && concernsModel && computeModelsHash(stall.models) !== computeModelsHash(inputs.models)) return true;
  const hasInputsChanged = computeInputsHash(inputs) !== status.inputsHash;
  return (
    hasInputsChanged && (isProvisional || spec.rerunOnChange || status.ended?.as === 'Invalid' || concernsTemplate)
  );
}

/** Returns the first tick after `after`, so that all ticks missed during a run cause a single further run. */
export function getNextTick({ schedule, timeZone }: AgentJobSpec, after: Date): Date | undefined {
  if (!schedule) return undefined;
  try {
    return new Cron(schedule, { timezone: timeZone }).nextRun(after) ?? undefined;
  } catch (error) {
    const message = `Correct schedule or timeZone, such as "0 6 * * *" and Europe/Paris. ${(error as Error).message}`;
    throw new ValidationError('InvalidSchedule', message);
  }
}

/** Lists the tables to reload before a scheduled run, including the ancestors of derived tables. */
export function listExternalSources(lookup: TableLookup, tables: string[]): string[] {
  return listWithAncestors(lookup, tables).filter((name) => {
    const table = lookup(name);
    return table && isExternal(table.spec);
  });
}

/** Whether every table has recorded the reload request. After that, a table is not Ready until it has reloaded. */
export function isReloadAcknowledged(
  lookup: TableLookup,
  { since, tables }: NonNullable<AgentJobStatus['reloading']>,
): boolean {
  return listExternalSources(lookup, tables).every(
    (name) => !tables.includes(name) || (lookup(name)!.status?.reloadRequested ?? '') >= since,
  );
}
