// The step options that trade quality for price. The task must allow each, and it sets the target, not the planner.
import { z } from 'zod';
import { listWorkerModels, type Step, type Task } from '../../api/v1alpha1/job.ts';
import { isEmbeddingModel } from '../../llm/messages.ts';
import { createPlanError, type PlanBuilder } from '../plan-builder.ts';
import { nameListSchema } from './tool.ts';

export const costFields = {
  optimize: z
    .strictObject({
      fields: nameListSchema.nullish().describe('The output properties to compare. Default: all.'),
      embedding_model: z
        .string()
        .nullish()
        .describe(
          'An embeddings worker model, to also try a classifier. Only if all output properties are enums or booleans.',
        ),
    })
    .optional()
    .describe('Only if allowed under "Worker models".'),
  rows_per_request: z.int().min(1).optional().describe('Only if allowed under "Worker models".'),
};

/** What the task allows, for the planner's context. Empty if it allows neither option. */
export function formatCostOptions({ optimize, maxRowsPerRequest = 1 }: Task): string[] {
  return [
    optimize &&
      "Allowed: optimize, on per-row subtasks without tools. It tests the other worker models and packing on a sample, and runs the cheapest that agrees with the subtask's model. Use it for hundreds of rows or more, and name the most capable model.",
    maxRowsPerRequest > 1 &&
      `Allowed: rows_per_request up to ${maxRowsPerRequest}, on subtasks without tools. It sends the system prompt once for that many short rows, with no test.`,
  ].filter((line) => typeof line === 'string');
}

export function getCostOptions(
  { task, spec }: PlanBuilder,
  { optimize, rows_per_request: rowsPerRequest = 1 }: z.output<z.ZodObject<typeof costFields>>,
): Pick<Step, 'optimize' | 'rowsPerRequest'> {
  if (optimize && !task.optimize) throw createPlanError('The task does not allow optimize. Leave it out.');
  const { maxRowsPerRequest = 1 } = task;
  if (rowsPerRequest > maxRowsPerRequest)
    throw createPlanError(`The task allows a rows_per_request of at most ${maxRowsPerRequest}.`);
  const workerModels = listWorkerModels(task);
  const models = workerModels.filter((name) => !isEmbeddingModel(spec.models[name]!));
  const embeddingModel = optimize?.embedding_model ?? undefined;
  if (embeddingModel !== undefined && (!workerModels.includes(embeddingModel) || models.includes(embeddingModel)))
    throw createPlanError('optimize.embedding_model must name a worker model that is listed as "embeddings only".');
  return {
    ...(rowsPerRequest > 1 && { rowsPerRequest }),
    ...(optimize && {
      optimize: { ...task.optimize!, fields: optimize.fields ?? undefined, models, embeddingModel },
    }),
  };
}
