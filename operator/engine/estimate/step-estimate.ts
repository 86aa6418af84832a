import type { CompiledTemplate } from '../../agents/compiled-template.ts';
import type { RunSpec } from '../../api/internal/run.ts';
import type { AgentJobSpec } from '../../api/v1alpha1/job.ts';
import type { Saving, Usage } from '../../api/v1alpha1/status.ts';
import { computeWorstCaseCost } from '../../limits/budget.ts';
import { DEFAULT_MAX_OUTPUT_TOKENS, getMaxOutputTokens, type Message } from '../../llm/messages.ts';
import { getTemplateIdentity } from '../cache/keys.ts';
import { canPack, ROW_OUTPUT_OVERHEAD_TOKENS } from '../packing/pack-size.ts';
import { isPacked } from '../packing/packed-entries.ts';
import type { StepStatistics } from './estimating-resolver.ts';
import { computeSaving, listSavings } from './savings.ts';
import type { StepPlans } from './step-plans.ts';
import { type Scenario, UsageModel } from './usage-model.ts';

export interface StepEstimate {
  name: string;
  reused: number;
  prompts: Message[][];
  estimatedUsage: Usage;
  /** Whether `estimatedUsage` comes from real responses. Otherwise their length is assumed. */
  isMeasured: boolean;
  /** Set for a packed step: the step's `rowsPerRequest`, and the size that the Model's limits allow for average rows. */
  packSize?: { configured: number; expected: number };
  /** For a step with `optimize`: the plan that `estimatedUsage` assumes in place of the reference, if one has passed. */
  plan?: string;
  /** The usage if a candidate ran every row, without its test. It lists those below the reference, cheapest first. */
  candidates: { name: string; usage: Usage }[];
  savings: Saving[];
  /** Set if the step makes requests to a Model without `pricing`. */
  unpricedModel?: string;
  /** Assumes one token per prompt byte, maximum-length responses and no retries. Absent if `unboundedReason` is set. */
  worstCaseUsage?: Usage;
  unboundedReason?: string;
}

export type EstimateSettings = Partial<Pick<AgentJobSpec, 'budget' | 'serviceTier'>>;

interface EstimateContext extends EstimateSettings {
  spec: RunSpec;
  statisticsByStep: Map<string, StepStatistics>;
  findUnpredictableStep(names: string[]): string | undefined;
}

/** Under a token or cost budget, a Model without `max_tokens` is sent the default. */
function getOutputLimit({ modelSpec }: CompiledTemplate, { budget }: EstimateSettings): number | undefined {
  const isBounded = (budget?.tokens ?? budget?.cost) !== undefined;
  return (
    (modelSpec && getMaxOutputTokens(modelSpec)) ?? (isBounded ? DEFAULT_MAX_OUTPUT_TOKENS : modelSpec?.contextWindow)
  );
}

function getUnboundedReason(statistics: StepStatistics, context: EstimateContext): string | undefined {
  const { setup, dependencies, misses, correctsCachedResponse, hasUnusablePlaceholder } = statistics;
  const { step, template } = setup;
  const countSource = context.findUnpredictableStep(dependencies.subtaskCount);
  if (countSource) return `its number of subtasks depends on the results of step "${countSource}"`;
  const promptSource = context.findUnpredictableStep(dependencies.prompts);
  if (promptSource) return `its prompts depend on the results of step "${promptSource}"`;
  if (template.usesTools) return 'its number of turns depends on its tool calls';
  if (!getTemplateIdentity(template)) return 'its template renders differently in each run';
  if (!misses.sums.rowCount) return undefined;
  if (step.optimize) return 'the requests of "optimize" depend on the results of its test';
  if (template.workflow) return "the prompts of its WorkflowGraph depend on the earlier nodes' responses";
  if (step.oversize === 'Tree') return 'the depth of "oversize: Tree" depends on the length of the responses';
  if (hasUnusablePlaceholder) return 'no placeholder fits its output.schema, so the steps after it are not counted';
  if (correctsCachedResponse) return 'it asks for corrections of cached responses that break an assertion';
  return getOutputLimit(template, context) ? undefined : `Model "${template.model}" sets no max_tokens`;
}

/**
 * Placeholders repeat where real responses may not, which creates false duplicates. A step's miss rate is therefore at
 * least that of the steps whose responses it reads.
 */
function predictMissCount({ hits, misses, dependencies }: StepStatistics, context: EstimateContext): number {
  const missRates = dependencies.prompts.map((name) => {
    const source = context.statisticsByStep.get(name);
    const missCount = source?.misses.sums.rowCount;
    return missCount ? missCount / (missCount + source.hits.sums.rowCount) : 0;
  });
  const subtaskCount = hits.sums.rowCount + misses.sums.rowCount;
  return Math.max(misses.sums.rowCount, Math.round(subtaskCount * Math.max(0, ...missRates)));
}

/** Batch serves templates with one request per row. Flex serves every template, but Anthropic has no such tier. */
function isDiscounted(template: CompiledTemplate, { serviceTier }: EstimateSettings): boolean {
  if (serviceTier === 'Batch') return canPack(template);
  return serviceTier === 'Flex' && !template.isEmbedding && template.modelSpec?.protocol !== 'AnthropicMessages';
}

/** For a packed step, every row may go alone or in a pack of two, depending on when it arrives. */
function computeWorstCaseUsage({ setup, misses, maxPromptTokens }: StepStatistics, context: EstimateContext): Usage {
  const { step, template } = setup;
  const calls = misses.sums.rowCount;
  const outputTokens =
    calls && calls * (getOutputLimit(template, context)! + (isPacked(step) ? ROW_OUTPUT_OVERHEAD_TOKENS : 0));
  const cost = computeWorstCaseCost(maxPromptTokens, outputTokens, template.modelSpec?.pricing);
  return { calls, inputTokens: maxPromptTokens, outputTokens, cost };
}

function measureUsage({ cost, inputTokens, outputTokens }: Usage): number {
  return cost || inputTokens + outputTokens;
}

export function estimateStep(statistics: StepStatistics, context: EstimateContext, plans?: StepPlans): StepEstimate {
  const { setup, hits, misses, prompts, profile } = statistics;
  const { template, step } = setup;
  const missCount = predictMissCount(statistics, context);
  const rates = profile.getRates();
  const model = new UsageModel(misses.extendTo(missCount, hits), rates, step.replicas ?? 1, context.spec.models);
  const createScenario = (plan: Pick<Scenario, 'template' | 'rowsPerRequest'>): Scenario => ({
    template: plan.template,
    rowsPerRequest: plan.rowsPerRequest,
    usesPromptCache: true,
    isDiscounted: isDiscounted(plan.template, context),
  });
  const declared = createScenario({ template, rowsPerRequest: step.rowsPerRequest ?? 1 });
  const scenario = plans?.active ? createScenario(plans.active) : declared;
  const estimatedUsage = model.predictUsage(scenario);
  const candidates = (plans?.candidates ?? [])
    .map((plan) => ({ name: plan.name, usage: model.predictUsage(createScenario(plan)) }))
    .filter(({ usage }) => measureUsage(usage) < measureUsage(estimatedUsage))
    .sort((a, b) => measureUsage(a.usage) - measureUsage(b.usage));
  const savings = listSavings(model, scenario, step);
  if (plans?.active) savings.push(computeSaving('CheaperPlan', true, model.predictUsage(declared), estimatedUsage));
  if (candidates[0]) savings.push(computeSaving('CheaperPlan', false, estimatedUsage, candidates[0].usage));
  const unboundedReason = getUnboundedReason(statistics, context);
  return {
    name: step.name,
    reused: hits.sums.rowCount + misses.sums.rowCount - missCount,
    prompts,
    estimatedUsage,
    isMeasured: Boolean(rates),
    packSize:
      missCount && isPacked(step)
        ? { configured: declared.rowsPerRequest, expected: model.getPackSize(declared) }
        : undefined,
    plan: plans?.active?.name,
    candidates,
    savings,
    unpricedModel: estimatedUsage.calls && !template.modelSpec?.pricing ? template.model : undefined,
    ...(unboundedReason ? { unboundedReason } : { worstCaseUsage: computeWorstCaseUsage(statistics, context) }),
  };
}
