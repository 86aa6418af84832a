import type { CompiledTemplate } from '../../agents/compiled-template.ts';
import type { SubtaskFailure } from '../../agents/subtask.ts';
import { BYTES_PER_TOKEN } from '../../common/text.ts';
import type { ResponseCache } from '../cache/response-cache.ts';
import type { StepSetup } from '../pipeline/step-subtasks.ts';
import type { ResolveRequest, SubtaskResolver, SubtaskResult } from '../resolver.ts';

/** The value of the column STEP_plan in rows that the reference produced. The name of every other plan has a slash. */
export const REFERENCE_PLAN_NAME = 'reference';
const PACK_SIZES = [1, 5, 25];

/** One way to produce a step's outputs. Each method takes the request that the step built for its own template. */
export interface Plan {
  readonly name: string;
  /** The Model that receives the row's own request, if any. */
  readonly model?: string;
  /** Must precede the other methods. `subtaskCount` is the expected number of calls to `resolve`. */
  prepare(subtaskCount: number): Promise<void>;
  isCached(request: ResolveRequest): Promise<boolean>;
  resolve(request: ResolveRequest): Promise<SubtaskResult>;
}

const PROMPT_TOO_LONG: SubtaskFailure = {
  reason: 'PromptTooLong',
  message: "The prompt does not fit the contextWindow of the plan's Model.",
};

/** The step's template on one Model, without fallbacks, at one pack size. */
export class ModelPlan implements Plan {
  readonly name: string;
  readonly model: string;
  readonly rowsPerRequest: number;
  readonly template: CompiledTemplate;
  readonly #resolver: SubtaskResolver;
  readonly #cache: ResponseCache;

  constructor({ template, context }: StepSetup, cache: ResponseCache, model: string, rowsPerRequest: number) {
    this.name = model === template.model && rowsPerRequest === 1 ? REFERENCE_PLAN_NAME : `${model}/${rowsPerRequest}`;
    this.model = model;
    this.rowsPerRequest = rowsPerRequest;
    // Each template has its own failure breaker, so one plan's failures do not hold another's requests.
    this.template = template.derive({ model, fallbackModels: undefined });
    this.#resolver = context.resolver;
    this.#cache = cache;
  }

  prepare(subtaskCount: number): Promise<void> {
    return this.#resolver.prepare(this.template, Math.ceil(subtaskCount / this.rowsPerRequest));
  }

  #convertRequest(request: ResolveRequest): ResolveRequest {
    const { template, rowsPerRequest } = this;
    return { ...request, template, rowsPerRequest, subtask: { ...request.subtask, template: template.template } };
  }

  async isCached(request: ResolveRequest): Promise<boolean> {
    const query = this.#convertRequest(request);
    for (let loading; (loading = this.#cache.loadEntries(query));) await loading;
    return this.#cache.find(query) !== undefined;
  }

  async resolve(request: ResolveRequest): Promise<SubtaskResult> {
    if (request.bytes > this.template.maxPromptTokens * BYTES_PER_TOKEN) return { failure: PROMPT_TOO_LONG };
    const result = await this.#resolver.resolve(this.#convertRequest(request));
    // A row that failed in its pack was sent alone, which on the template's own Model is the reference.
    const isReference = this.model === request.template.model && !('text' in result && result.rowsPerRequest);
    return { ...result, model: this.model, plan: isReference ? REFERENCE_PLAN_NAME : this.name };
  }
}

/** The Models and pack sizes that `optimize` can try, by Model and then by ascending size. The first is the reference. */
export function listPlanOptions({ step, template }: StepSetup): { model: string; rowsPerRequest: number }[] {
  const models = [...new Set([template.model!, ...(step.optimize!.models ?? [])])];
  return models.flatMap((model) => PACK_SIZES.map((rowsPerRequest) => ({ model, rowsPerRequest })));
}

export function createPlans(setup: StepSetup, cache: ResponseCache): { reference: ModelPlan; candidates: ModelPlan[] } {
  const [reference, ...candidates] = listPlanOptions(setup).map(
    ({ model, rowsPerRequest }) => new ModelPlan(setup, cache, model, rowsPerRequest),
  );
  return { reference: reference!, candidates };
}

/**
 * Reads the outputs of the template's fallback Models. A Model in `optimize.models` is left out, because its outputs
 * can be those of a discarded plan.
 */
export function createFallbackPlans(setup: StepSetup, cache: ResponseCache): Plan[] {
  const [, ...models] = setup.template.chain.map(({ model }) => model!);
  return models
    .filter((model) => !setup.step.optimize!.models?.includes(model))
    .map((model) => new ModelPlan(setup, cache, model, 1));
}

export async function isCachedUnderAny(plans: Plan[], request: ResolveRequest): Promise<boolean> {
  for (const plan of plans) if (await plan.isCached(request)) return true;
  return false;
}
