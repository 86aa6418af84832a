import { z } from 'zod';
import { count, reason } from './fields.ts';
import { stepOptimization } from './step-optimization.ts';

const condition = z.object({
  type: z.string().describe('Ready, Reconciling, Stalled, or a type specific to the kind.'),
  status: z.enum(['True', 'False', 'Unknown']).describe('The status of the condition.'),
  reason: z.string().describe('The cause, as a CamelCase identifier.'),
  message: z.string().describe('What happened and what to do next.'),
  observedGeneration: z.int().optional().describe('The generation that the condition describes.'),
  lastTransitionTime: z.string().describe("The time at which the condition's status last changed."),
});
export type Condition = z.output<typeof condition>;

export const baseStatus = z.object({
  observedGeneration: z.int().optional().describe('The generation that the operator last reconciled.'),
  conditions: z.array(condition).optional().describe("The object's conditions, compatible with kstatus."),
});

export const usage = z.object({
  calls: count.describe('Requests that the endpoint accepted, retries included.'),
  inputTokens: count.describe('Input (prompt) tokens.'),
  cachedInputTokens: count
    .optional()
    .describe("The input tokens that were read from the provider's prompt cache, if any."),
  outputTokens: count.describe('Output tokens, including reasoning tokens.'),
  cost: z.number().describe('The cost of the tokens, for Models with pricing.'),
});
export type Usage = z.output<typeof usage>;

const saving = z.object({
  feature: z.enum(['Packing', 'PromptCaching', 'ServiceTier', 'CheaperPlan']).describe('What causes the saving.'),
  applied: z.boolean().describe('Whether the estimate includes it. If not, it is possible in addition.'),
  tokens: z.int().describe('The tokens that it saves. Negative if it adds tokens.'),
  cost: z.number().describe('The cost that it saves. Negative if it adds cost.'),
});
export type Saving = z.output<typeof saving>;

const projection = usage.extend({
  savings: z
    .array(saving)
    .optional()
    .describe('The effect of each feature while the others are unchanged. The entries do not add up.'),
});
export type Projection = z.output<typeof projection>;

const counts = z.object({
  expanded: count.describe('Subtasks known so far: succeeded + failed + pending.'),
  succeeded: count.describe('Subtasks with a committed output.'),
  failed: count.describe('Subtasks that ended as an error row.'),
  pending: count.describe('Subtasks that are waiting or running.'),
  reused: count.describe('Succeeded subtasks that reused an earlier response at no cost.'),
  skipped: count.describe('Failed input rows that were skipped.'),
  total: count.describe('The expected total number of subtasks. It can change as steps finish.'),
});
export type Counts = z.output<typeof counts>;

const unconfirmed = z.object({
  tokens: count.describe('The worst-case token count.'),
  cost: z.number().describe('The worst-case cost.'),
});

const stepModels = z.array(
  z.object({
    name: z.string().describe("The Model's name."),
    succeeded: count.describe('The succeeded subtasks whose output it produced, including reused ones.'),
    lastFailure: z
      .object({ reason, message: z.string().describe('What happened.') })
      .optional()
      .describe('Why a subtask last moved from this Model to a later one.'),
  }),
);
export type StepModels = z.output<typeof stepModels>;

const stepProgress = counts.extend({
  name: z.string().describe("The step's name."),
  optimization: stepOptimization.optional(),
  usage: usage.optional().describe("The step's part of usage, including failed attempts, helpers and graph nodes."),
  models: stepModels.optional().describe('The succeeded subtasks by Model, if the template has fallbackModels.'),
});

const modelUsage = z.object({
  name: z
    .string()
    .optional()
    .describe("The Model's name. Absent if it is unknown, as for the budget that a crashed manager had reserved."),
  usage: usage.describe("The Model's part of usage."),
  unconfirmed: unconfirmed.describe("The Model's part of unconfirmed."),
});

const batchProgress = z.object({
  id: z.string().optional().describe("The provider's id of the batch, once it is known."),
  step: z.string().describe('The step whose requests it holds.'),
  model: z.string().describe("The Model's name."),
  phase: z
    .enum(['Creating', 'Validating', 'Running', 'Canceling', 'Collecting', 'Deleting', 'Done'])
    .describe("The batch's phase. Done means that its results are stored and its files deleted at the provider."),
  createTime: z.string().describe('The time at which the batch was recorded.'),
  requests: count.describe('The number of requests in the batch.'),
  succeeded: count.describe('The requests that the provider reports as succeeded.'),
  failed: count.describe('The requests that the provider reports as failed.'),
});
export type BatchProgress = z.output<typeof batchProgress>;

export const progress = counts
  .extend({
    steps: z.array(stepProgress).describe('The counts and usage by step.'),
    models: z.array(modelUsage).optional().describe('The usage by Model. The entries add up to usage and unconfirmed.'),
    usage: usage.describe("The run's usage so far."),
    otherUsage: usage
      .optional()
      .describe(
        'The part of usage that is in neither steps nor manager, such as that of steps that a plan has dropped.',
      ),
    unconfirmed: unconfirmed.describe(
      'The worst-case usage of requests that reported none. It counts against the budget.',
    ),
    retries: count.describe('Failed attempts that were retried, since the manager pod started.'),
    throttled: count.describe('Requests that the endpoint rejected with a rate limit, since the manager pod started.'),
    batches: z
      .array(batchProgress)
      .optional()
      .describe('At the Batch tier, the unfinished and the latest batches, at most 20.'),
    secondsLeft: count.optional().describe('The estimated remaining time, at the recent rate.'),
    manager: z
      .object({
        round: count.describe('The current planning round.'),
        phase: z
          .enum(['Explore', 'Report', 'Trial', 'Validate', 'Approval', 'Run'])
          .describe('The current phase of the round.'),
        calls: count.describe('Requests to the manager model in this run.'),
        usage: usage.optional().describe("The part of the run's usage that was spent on planning."),
        plan: z.string().optional().describe('The id of the plan that runs or awaits approval.'),
      })
      .optional()
      .describe('The planning progress of a job with a task.'),
    stage: z.string().optional().describe('The current stage of an optimization.'),
    projected: projection
      .optional()
      .describe('The estimated usage of the full run. Set after a sample or a trial, and before an optimization.'),
  })
  .describe("The run's progress.");
export type Progress = z.output<typeof progress>;
