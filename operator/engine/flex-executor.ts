import type { Executor, Subtask, SubtaskOutcome } from '../agents/subtask.ts';
import { ValidationError } from '../api/errors.ts';
import type { AgentJobSpec } from '../api/v1alpha1/job.ts';
import type { ModelSpec } from '../api/v1alpha1/model.ts';
import type { RequestLimiter } from '../llm/request-limiter.ts';

/** Throws if a job with the Flex tier would send a row to a Model whose protocol has no such tier. */
export function checkFlexModels(task: AgentJobSpec['task'], models: Record<string, ModelSpec>): void {
  const managerOnlyModel = task?.models.length && !task.models.includes(task.manager) ? task.manager : undefined;
  for (const [name, { protocol }] of Object.entries(models)) {
    if (protocol !== 'AnthropicMessages' || name === managerOnlyModel) continue;
    const message = `Model "${name}" has the protocol ${protocol}, which has no Flex tier. Set serviceTier to Batch or Standard.`;
    throw new ValidationError('InvalidModel', message);
  }
}

/**
 * Executes subtasks at the Flex tier while `isEnabled`. Each permit carries the tier, so an edit of serviceTier also
 * applies to a subtask that is waiting for Flex capacity.
 */
export class FlexExecutor implements Executor {
  isEnabled = false;
  readonly #executor: Executor;

  constructor(executor: Executor) {
    this.#executor = executor;
  }

  execute(subtask: Subtask, limiter: RequestLimiter): Promise<SubtaskOutcome> {
    if (!this.isEnabled) return this.#executor.execute(subtask, limiter);
    return this.#executor.execute(subtask, {
      acquire: async (request) => {
        const permit = await limiter.acquire(request);
        if (!this.isEnabled) return permit;
        return { maxOutputTokens: permit.maxOutputTokens, serviceTier: 'Flex', settle: permit.settle.bind(permit) };
      },
      reviewRejection: limiter.reviewRejection?.bind(limiter),
    });
  }
}
