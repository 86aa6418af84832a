import { z } from 'zod';
import { MAX_SANDBOXES } from '../internal/sandbox.ts';
import {
  columnName,
  count,
  freeFormObject,
  inputName,
  objectName,
  positiveInteger,
  reason,
  requireDependentField,
  requireExactlyOne,
  requireUniqueNames,
  sqlText,
  stepName,
  withRules,
} from './fields.ts';
import { cluster, match } from './match.ts';
import { split } from './split.ts';
import { baseStatus, progress } from './status.ts';
import { stepOptimize } from './step-optimization.ts';
import { postgresTarget, s3Location, volumeLocation } from './table.ts';

export const MAX_ROWS_PER_REQUEST = 200;

export const task = z.strictObject({
  prompt: z.string().min(1).max(16_384).describe('The task, in natural language.'),
  manager: objectName.describe('The Model that plans the task. It must support tool calls.'),
  models: z
    .array(objectName)
    .max(16)
    .default([])
    .describe('The Models that may run subtasks. Default: the manager model.'),
  tables: z.array(objectName).max(64).default([]).describe('The DataTables that the manager model may read.'),
  capabilities: z
    .array(objectName)
    .max(32)
    .optional()
    .describe('The Capabilities that the manager model may assign to subtasks.'),
  cellValues: z
    .enum(['Shown', 'Withheld'])
    .default('Shown')
    .describe(
      'Whether the manager model may see cells and outputs. With Withheld it sees only names, types and counts.',
    ),
  approval: z
    .enum(['None', 'Required'])
    .default('None')
    .describe('Whether a user must approve each batch before it runs.'),
  optimize: stepOptimize
    .pick({ minAgreement: true, confidence: true, judge: true })
    .optional()
    .describe('Lets the manager model optimize steps, at this target. Without it, no planned step is optimized.'),
  maxRowsPerRequest: positiveInteger
    .max(MAX_ROWS_PER_REQUEST)
    .optional()
    .describe('The largest rowsPerRequest that the manager model may set, with no test. Default: 1.'),
  maxRounds: positiveInteger.max(50).default(8).describe('The maximum number of planning rounds.'),
  maxToolCalls: positiveInteger.max(200).default(48).describe('The maximum number of tool calls in one round.'),
});
export type Task = z.output<typeof task>;

export function listWorkerModels({ models, manager }: Task): string[] {
  return models.length ? models : [manager];
}

export const step = withRules(
  z.strictObject({
    name: stepName.describe("The name by which later steps and outputs refer to this step's result."),
    template: objectName.optional().describe('The SubtaskTemplate to run.'),
    forEach: inputName
      .optional()
      .describe('A DataTable or an earlier step, with one subtask per row. Without it there is one subtask.'),
    groupBy: z
      .array(columnName)
      .max(32)
      .optional()
      .describe('Run one subtask per group of rows with equal values in these columns. [] groups the whole table.'),
    oversize: z
      .enum(['Fail', 'Tree'])
      .optional()
      .describe(
        "How to handle a group that exceeds the Model's contextWindow. Tree reduces it in parts. Default: Fail.",
      ),
    combineTemplate: objectName
      .optional()
      .describe("The SubtaskTemplate that combines the outputs of a tree's parts. Default: the step's template."),
    replicas: positiveInteger.max(1000).optional().describe('Run each subtask this many times, numbered in `replica`.'),
    rowsPerRequest: positiveInteger
      .max(MAX_ROWS_PER_REQUEST)
      .optional()
      .describe('Send up to this many rows in one request. Rows of one request can influence each other. Default: 1.'),
    optimize: stepOptimize
      .optional()
      .describe('Test cheaper Models and pack sizes on a sample, and run the cheapest that agrees with the reference.'),
    as: columnName.optional().describe('Nest the output fields under this one column.'),
    explode: columnName.optional().describe('An array field of the output. The result has one row per element.'),
    sql: sqlText.optional().describe('One SELECT statement over DataTables and earlier steps.'),
    split: split.optional().describe('Cut a text column of forEach into one row per chunk, with no model request.'),
    match: match.optional().describe("Find each row's most similar rows, with no model request."),
    cluster: cluster.optional().describe('Group rows by pairs or by k-means, with no model request.'),
    failedInputs: z
      .enum(['Fail', 'Skip'])
      .optional()
      .describe(
        'How to handle a failed input row of a group or query. Skip omits the row and counts it. Default: Fail.',
      ),
  }),
  requireExactlyOne('template', 'sql', 'split', 'match', 'cluster'),
  {
    cel: '!has(self.forEach) || has(self.template) || has(self.split)',
    isSatisfied: ({ forEach, template, split: splitSpec }) => !forEach || Boolean(template ?? splitSpec),
    message: 'forEach needs template or split',
  },
  requireDependentField('split', 'forEach'),
  requireDependentField('groupBy', 'template'),
  requireDependentField('replicas', 'template'),
  requireDependentField('rowsPerRequest', 'template'),
  requireDependentField('rowsPerRequest', 'forEach'),
  requireDependentField('optimize', 'template'),
  requireDependentField('optimize', 'forEach'),
  {
    cel: '!has(self.optimize) || !(has(self.rowsPerRequest) || has(self.groupBy))',
    isSatisfied: ({ optimize, rowsPerRequest, groupBy }) => !optimize || !(rowsPerRequest ?? groupBy),
    message: 'optimize excludes rowsPerRequest and groupBy',
  },
  requireDependentField('as', 'template'),
  requireDependentField('explode', 'template'),
  requireDependentField('groupBy', 'forEach'),
  requireDependentField('oversize', 'groupBy'),
  {
    cel: "!has(self.combineTemplate) || (has(self.oversize) && self.oversize == 'Tree')",
    isSatisfied: ({ combineTemplate, oversize }) => !combineTemplate || oversize === 'Tree',
    message: 'combineTemplate needs "oversize: Tree"',
  },
);
export type Step = z.output<typeof step>;

export function listStepTemplates({ template, combineTemplate }: Step): string[] {
  return [template, combineTemplate].filter((name) => name !== undefined);
}

/** The field that defines what a step does. */
export function getStepKind(stepSpec: Step): string {
  return (['sql', 'split', 'match', 'cluster'] as const).find((field) => stepSpec[field]) ?? 'template';
}

export const contract = z.strictObject({
  rows: count.optional().describe('The exact number of rows.'),
  rowsMatch: inputName
    .optional()
    .describe('The row count must equal that of this DataTable or step. Tolerated failures are included.'),
  unique: z.array(columnName).min(1).max(32).optional().describe('Columns whose combined values must be unique.'),
  schema: freeFormObject.optional().describe('A JSON Schema that every row must satisfy.'),
  checks: z
    .array(
      z.strictObject({
        name: z.string().min(1).max(128).describe('The name under which violations are reported.'),
        sql: sqlText.describe('A SELECT over `output`, DataTables and steps. Any row it returns is a violation.'),
      }),
    )
    .max(32)
    .optional()
    .describe('Checks written in SQL.'),
});
export type Contract = z.output<typeof contract>;

const exportTarget = withRules(
  z.strictObject({
    s3: s3Location.optional().describe('The object to write.'),
    volume: volumeLocation.optional().describe('The file to write.'),
    postgres: postgresTarget.optional().describe('The database table to write, in one transaction.'),
    format: z
      .enum(['jsonl', 'csv', 'parquet', 'xlsx'])
      .optional()
      .describe("The file format. Default: inferred from the file's extension, or else jsonl."),
    spreadsheetSafe: z
      .boolean()
      .default(true)
      .describe('CSV: prefix an apostrophe to text that a spreadsheet would evaluate as a formula.'),
  }),
  requireExactlyOne('s3', 'volume', 'postgres'),
);
export type ExportTarget = z.output<typeof exportTarget>;

const output = z.strictObject({
  name: objectName.describe('The DataTable to publish.'),
  from: stepName
    .optional()
    .describe('The step that produces the rows. Default: the last step. With a task, the manager model selects it.'),
  columns: z.array(columnName).min(1).max(1000).optional().describe('The columns to keep, including in error rows.'),
  contract: contract.optional().describe('Conditions that must be satisfied before any output is published.'),
  export: exportTarget.optional().describe('Also write the rows to a file, atomically.'),
});
export type Output = z.output<typeof output>;

export const budget = z.strictObject({
  tokens: count.optional().describe('The maximum input and output tokens, combined.'),
  cost: z.number().min(0).optional().describe("The maximum cost, in the currency of the Models' pricing."),
  subtasks: count
    .optional()
    .describe('The maximum number of subtasks that are executed. Reused subtasks do not count.'),
});
export type Budget = z.output<typeof budget>;

// Both exclude zero, which Kubernetes reads as no limit.
export const CPU_QUANTITY: RegExp = /^([1-9][0-9]*(m|\.[0-9]+)?|0\.[0-9]{0,2}[1-9][0-9]*)$/;
export const MEMORY_QUANTITY: RegExp = /^[1-9][0-9]*(\.[0-9]+)?[MGT]i?$/;

const quantities = z.strictObject({
  cpu: z
    .string()
    .max(16)
    .regex(CPU_QUANTITY, 'must be a positive CPU quantity, such as "2" or 500m')
    .optional()
    .describe('A CPU quantity as a string, such as "2" or 500m.'),
  memory: z
    .string()
    .max(16)
    .regex(MEMORY_QUANTITY, 'must be a memory quantity, such as 512Mi or 2Gi')
    .optional()
    .describe('A memory quantity, such as 512Mi or 2Gi.'),
});

const podResources = z.strictObject({
  requests: quantities.optional().describe('The resources that Kubernetes reserves for the pod.'),
  limits: quantities.optional().describe('The maximum resources that the pod may use.'),
});
export type PodResources = z.output<typeof podResources>;

const jobFields = z.strictObject({
  steps: withRules(z.array(step).max(64), requireUniqueNames())
    .default([])
    .describe('The steps to run, each listed after its inputs.'),
  task: task.optional().describe('A task in natural language, which a manager model plans.'),
  outputs: withRules(z.array(output).max(32), requireUniqueNames()).default([]).describe('The tables to publish.'),
  budget: budget
    .optional()
    .describe('The maximum spend of one run. An exhausted budget pauses the run until you raise it.'),
  tolerateFailures: count.default(0).describe('The number of subtasks that may fail without failing the job.'),
  sample: positiveInteger
    .max(1000)
    .optional()
    .describe('Run only this many rows, publish nothing, and estimate the cost of the full run.'),
  serviceTier: z
    .enum(['Standard', 'Flex', 'Batch'])
    .optional()
    .describe("The provider's service tier. Flex and Batch are slower and cost less. Default: Standard."),
  workers: positiveInteger.max(256).default(1).describe('The number of worker pods.'),
  resources: z
    .strictObject({
      manager: podResources.optional().describe('The resources of the manager pod, which also runs SQL steps.'),
      worker: podResources.optional().describe('The resources of each worker pod.'),
    })
    .optional()
    .describe(
      "Overrides of the chart's pods.resources, up to its caps.cpu and caps.memory. A change replaces the pods and continues the run.",
    ),
  sandboxes: positiveInteger
    .max(MAX_SANDBOXES)
    .optional()
    .describe('The maximum number of concurrent sandboxes. Default: 16.'),
  suspend: z.boolean().default(false).describe('Start no new model requests while this is true.'),
  schedule: z
    .string()
    .max(128)
    .optional()
    .describe('A cron expression. Each tick reloads the sources and starts a run.'),
  timeZone: z.string().max(64).default('UTC').describe("The schedule's IANA time zone."),
  runId: z.string().max(63).optional().describe('Change it to start a new run. Cached responses are reused.'),
  rerunOnChange: z.boolean().default(false).describe('Start a new run when a table, template or model changes.'),
});

export const agentJobSpec = withRules(jobFields, {
  cel: '(size(self.steps) > 0) != has(self.task)',
  isSatisfied: ({ steps, task }) => steps.length > 0 !== (task !== undefined),
  message: 'set exactly one of steps, task',
});
export type AgentJobSpec = z.output<typeof agentJobSpec>;

export const agentJobStatus = baseStatus.extend({
  run: z.string().optional().describe('The id of the current run.'),
  runNumber: count.optional().describe('The number of runs that have started.'),
  workHash: z
    .string()
    .optional()
    .describe("A hash of the spec fields that define the run's work, used to detect edits."),
  inputsHash: z.string().optional().describe("A hash of the tables, templates and Models in the run's snapshot."),
  startTime: z.string().optional().describe('The time at which the run started.'),
  progress: progress.optional(),
  ended: z
    .object({
      as: z
        .enum(['Complete', 'Failed', 'Invalid'])
        .describe('The outcome. Invalid means that the run failed before any model request.'),
      reason,
      message: z.string().describe('What happened and what to do next.'),
      time: z.string().describe('The time at which the run ended.'),
    })
    .optional()
    .describe('How the run ended.'),
  yielded: z
    .object({
      reason: z.string().describe('The reason that the run could not progress.'),
      terms: z
        .string()
        .describe('A hash of the settings whose edit can end the stall. The job restarts when it changes.'),
      retryTime: z
        .string()
        .optional()
        .describe('The time at which the pods restart to check whether the error has cleared.'),
    })
    .optional()
    .describe('Set while the run is suspended, stalled or waiting for batches, and its pods are released.'),
  canceling: z
    .object({
      since: z.string().describe('The time at which the run was stopped.'),
      isAbandoned: z.boolean().optional().describe('Set if the batches could not be canceled in time.'),
    })
    .optional()
    .describe('Set while the run cancels its batches, before a new run replaces it or the job is deleted.'),
  reloading: z
    .object({
      since: z.string().describe('The time at which the schedule requested the reload.'),
      tables: z.array(z.string()).describe('The DataTables to reload.'),
    })
    .optional()
    .describe('The sources that are being reloaded before the next scheduled run.'),
});
export type AgentJobStatus = z.output<typeof agentJobStatus>;
