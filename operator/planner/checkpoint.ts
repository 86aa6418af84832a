import type { RunSpec, StepTables } from '../api/internal/run.ts';
import { computeFingerprint } from '../common/json.ts';
import { keys } from '../store/keys.ts';
import { ignoreDamage, readRecord, writeRecord } from '../store/record.ts';
import type { Store } from '../store/store.ts';
import { listPlanOutputs, type Plan } from './plan.ts';

export interface ToolUse {
  tool: string;
  arguments: string;
  result: string;
}

export interface Turn {
  thought: string;
  uses: ToolUse[];
}

export interface RoundReport {
  done: string;
  next: string;
  blocked: string;
}

export interface PlanReview {
  problems: string[];
  approved: boolean;
}

export interface Round {
  /** Round 0 is the stored plan of an earlier run. */
  number: number;
  turns: Turn[];
  report?: RoundReport;
  trial?: string;
  verdict?: PlanReview;
  /** The round's result, which the next round's context prompt includes. */
  outcome?: string;
  /** The id of the plan that it delegated, and how many subtasks failed. */
  delegated?: string;
  /** The error message of a failed planner request. */
  broke?: string;
}

/** The planner's stored state, which `apwa job logs` and `apwa job plan` also read. */
export interface PlannerCheckpoint {
  version: 1;
  plan: Plan;
  results: Record<string, StepTables>;
  rounds: Round[];
  calls: number;
  /** The last round passed validation, and its batch is next. */
  validated: boolean;
}

interface StoredPlan {
  version: 1;
  plan: Plan;
}

/** Runs with the same task, outputs and input columns have the same hash, and share a stored plan. */
function computeTaskHash({ task, tables, outputs, tolerateFailures, capabilities }: RunSpec): string {
  const { prompt, models, tables: tableNames, capabilities: capabilityNames = [] } = task!;
  const tools = capabilityNames.map((name) => [name, capabilities![name]!.tools.map((tool) => tool.name)]);
  const columns = Object.fromEntries(Object.entries(tables).map(([name, table]) => [name, table.columns]));
  const expectedOutputs = outputs.map(({ name, columns, contract }) => ({ name, columns, contract }));
  // A stored plan must not keep an option that the task no longer allows.
  const { optimize, maxRowsPerRequest } = task!;
  const costOptions = (optimize ?? maxRowsPerRequest) ? [{ optimize, maxRowsPerRequest }] : [];
  const definition = [prompt, models, tableNames, columns, expectedOutputs, tolerateFailures > 0];
  return computeFingerprint([...definition, ...tools, ...costOptions]);
}

export async function readPlan(spec: RunSpec, store: Store): Promise<Plan | undefined> {
  return (await ignoreDamage(readRecord<StoredPlan>(store, keys.plan(spec.job, computeTaskHash(spec)))))?.plan;
}

export function writePlan(spec: RunSpec, store: Store, plan: Plan): Promise<void> {
  return writeRecord(store, keys.plan(spec.job, computeTaskHash(spec)), { version: 1, plan } satisfies StoredPlan);
}

/** The run as declared steps, from its own plan or else a stored one. Undefined for a task that has never been planned. */
export async function readPlannedSpec(spec: RunSpec, store: Store): Promise<RunSpec | undefined> {
  if (!spec.task) return spec;
  const checkpoint = await readRecord<PlannerCheckpoint>(store, keys.run(spec.job, spec.id, 'manager'));
  const plan = checkpoint?.plan.steps.length ? checkpoint.plan : await readPlan(spec, store);
  return plan && { ...spec, steps: plan.steps, templates: plan.templates, outputs: listPlanOutputs(spec, plan) };
}
