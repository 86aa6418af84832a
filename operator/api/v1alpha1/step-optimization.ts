import { z } from 'zod';
import type { ErrorInfo } from '../errors.ts';
import { columnName, count, objectName } from './fields.ts';

export const DEFAULT_CONFIDENCE = 0.95;

export const stepOptimize = z.strictObject({
  minAgreement: z
    .number()
    .min(0.5)
    .max(0.999)
    .describe("The share of rows whose output must agree with the reference: the template's own Model, unpacked."),
  confidence: z
    .number()
    .min(0.5)
    .max(0.9999)
    .optional()
    .describe('The confidence at which the sample must show minAgreement. Default: 0.95.'),
  fields: z
    .array(columnName)
    .min(1)
    .max(256)
    .optional()
    .describe('The properties of output.schema to compare. Default: all of them.'),
  models: z.array(objectName).max(16).optional().describe('Cheaper Models to try. Packing is always tried.'),
  embeddingModel: objectName
    .optional()
    .describe('An Embeddings Model. If it is set, a classifier that is trained on reference outputs is also tried.'),
  judge: objectName.optional().describe('A Model that decides whether two free-text values agree.'),
  runId: z.string().max(63).optional().describe('Change it to discard the stored decision and test again.'),
});
export type StepOptimize = z.output<typeof stepOptimize>;

const classAgreement = z.object({
  name: z.string().describe('A field and one of the values that output.schema lists for it.'),
  rows: count.describe('The sampled rows to which the reference gave this class.'),
  agreeing: count.describe('How many of those rows the plan gave the same class.'),
});
export type ClassAgreement = z.output<typeof classAgreement>;

const candidateReport = z.object({
  name: z.string().describe('The plan, as MODEL/ROWS_PER_REQUEST, MODEL/classifier or MODEL/strict-classifier.'),
  outcome: z
    .enum(['Passed', 'BelowTarget', 'LostClass', 'Inconclusive', 'NoSaving', 'NotTested'])
    .describe('The result of its test.'),
  price: z
    .number()
    .describe('The price of 1,000 rows. It is measured if the plan was tested, and otherwise estimated.'),
  rows: count.describe('The sampled rows on which it was compared with the reference.'),
  agreement: z.number().optional().describe('The share of those rows on which it agrees with the reference.'),
  bound: z.number().optional().describe('The lower confidence bound on its agreement over all rows.'),
  lostClass: z.string().optional().describe('A class that it misses more often than it matches.'),
  failure: z
    .object({
      reason: z.string().describe('The reason, as in an error row.'),
      count: count.describe('The sampled rows that failed with it.'),
    })
    .optional()
    .describe('Its most frequent failure on the sampled rows.'),
});
export type CandidateReport = z.output<typeof candidateReport>;

export const stepOptimization = z
  .object({
    outcome: z
      .enum(['Testing', 'Passed', 'Reused', 'Drifted', 'Refused', 'NoSaving', 'TooFewRows'])
      .describe('With Passed and Reused the cheaper plan runs, and otherwise the reference.'),
    message: z.string().describe('The decision and its evidence.'),
    plan: z.string().optional().describe('The plan that passed the test.'),
    planRows: count.optional().describe('The subtasks whose output came from that plan.'),
    trainingRows: count.optional().describe('The rows on whose reference output the latest test trained a classifier.'),
    unit: z.enum(['Cost', 'Tokens']).describe('The unit of every price. It is Tokens if the reference has no pricing.'),
    referencePrice: z.number().optional().describe("The reference's measured price of 1,000 rows."),
    testPrice: z.number().optional().describe("What this run's test or audit added to the bill."),
    saving: z
      .number()
      .optional()
      .describe("This run's estimated saving against the reference, after testPrice. It can be negative."),
    candidates: z.array(candidateReport).optional().describe('The plans of the latest test, cheapest first.'),
    classes: z
      .array(classAgreement)
      .optional()
      .describe('The agreement of up to 100 classes, lowest first, for the plan that passed or else the first tested.'),
    audit: z
      .object({
        newRows: count.describe('The subtasks that had no cached output.'),
        rows: count.describe('How many of them were compared with the reference.'),
        agreeing: count.describe('How many of those agree.'),
      })
      .optional()
      .describe('The audit of a reused plan.'),
  })
  .describe('The state of a step with optimize.');
export type StepOptimization = z.output<typeof stepOptimization>;

/** The extra condition of a job in which an audit has returned a step to its reference. */
export function getDriftCondition(progress?: {
  steps: { name: string; optimization?: StepOptimization }[];
}): { Drifted: ErrorInfo } | undefined {
  const step = progress?.steps.find(({ optimization }) => optimization?.outcome === 'Drifted');
  return step && { Drifted: { reason: 'PlanDrifted', message: `Step "${step.name}": ${step.optimization!.message}` } };
}
