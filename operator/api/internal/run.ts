import type { ErrorInfo } from '../errors.ts';
import type { Capabilities } from '../v1alpha1/capability.ts';
import type { Optimization, Workflow, WorkflowGraphSpec } from '../v1alpha1/graph.ts';
import type { AgentJobSpec, Budget, Output, Step, Task } from '../v1alpha1/job.ts';
import type { Limits, ModelBudget, ModelSpec, Pricing } from '../v1alpha1/model.ts';
import type { Progress } from '../v1alpha1/status.ts';
import type { TableVersion } from '../v1alpha1/table.ts';
import type { SubtaskTemplateSpec } from '../v1alpha1/template.ts';
import type { BudgetGrant, QuotaGrant } from './protocol.ts';

/** The immutable snapshot of a run's inputs. */
export interface RunSpec {
  version: 1;
  job: string;
  id: string;
  steps: Step[];
  task?: Task;
  /** Set if the run optimizes this graph. It then has no steps. */
  graph?: WorkflowGraphSpec;
  outputs: Output[];
  tolerateFailures: number;
  sample?: number;
  /** The other tiers can change during a run. */
  serviceTier?: 'Batch';
  /** The job's tier when the run started, at which a sample or a trial prices the full run. */
  projectedTier?: AgentJobSpec['serviceTier'];
  tables: Record<string, TableVersion>;
  templates: Record<string, SubtaskTemplateSpec>;
  models: Record<string, ModelSpec>;
  /** Absent if the run uses none. */
  capabilities?: Capabilities;
  /** The workflow that each referenced WorkflowGraph served when the run started. */
  workflows?: Record<string, Workflow>;
}

export interface ModelControls {
  limits: Limits;
  pricing?: Pricing;
  /** Set on a cluster, if the Model has a per-minute limit. */
  credit?: QuotaGrant;
  /** Set if a serving pod must return each concurrency slot as soon as it has no request for it. */
  isOnDemand?: boolean;
  budget?: ModelBudget;
  /** The start of the current period of `budget`. */
  periodStart?: string;
  budgetGrant?: BudgetGrant;
}

/** The settings that can change during a run. */
export interface Controls {
  budget?: Budget;
  suspend: boolean;
  /** Set if the job's serviceTier is Flex. */
  isFlex?: boolean;
  /** The id of the plan that a user has approved. */
  approved?: string;
  models: Record<string, ModelControls>;
}

export interface RunState {
  progress: Progress;
  /** Why no request can start. The run resumes automatically when the cause is resolved. */
  stall?: ErrorInfo;
  /** Set while only a provider's batch queue can advance the run: the time of its last progress. */
  waitStartTime?: string;
}

/** Error rows hold the passthrough columns and `_error`: step, reason and message. */
export interface StepTables {
  table?: TableVersion;
  errors?: TableVersion;
}

export interface Violation {
  /** Set for a rule in `contract.checks`, whose rows can come from any table that its SQL reads. */
  isSqlCheck?: boolean;
  message: string;
  /** The violating rows, for a row-level rule. */
  rows?: TableVersion;
}

export interface OutputRows extends StepTables {
  violations?: Violation[];
}

/** The first error rows of each reason, by step, of a run that has not ended. */
export interface ErrorSample {
  version: 1;
  /** The provider's error text while rejected requests stall the run. It can quote a row. */
  providerError?: string;
  steps: Record<string, StepTables>;
}

/** How a run ended. Outputs may be published only if `publish` is set. */
export interface RunResult extends ErrorInfo {
  version: 1;
  succeeded: boolean;
  publish: boolean;
  progress: Progress;
  steps: Record<string, StepTables>;
  outputs: Record<string, OutputRows>;
  optimization?: Optimization;
}
