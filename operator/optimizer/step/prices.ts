// The price of a row under each plan. Without `pricing`, a price is a number of tokens.
import type { Pricing } from '../../api/v1alpha1/model.ts';
import { BYTES_PER_TOKEN } from '../../common/text.ts';
import { estimatePackOverhead } from '../../engine/packing/pack-size.ts';
import type { ModelPlan } from '../../engine/plans/plan.ts';
import type { ResolveRequest } from '../../engine/resolver.ts';
import { computeCost } from '../../limits/budget.ts';
import { countMessageBytes, type Tokens } from '../../llm/messages.ts';
import { mean, sum } from '../statistics.ts';
import { MAX_PRICE_RATIO } from './selection.ts';

export function computePrice(tokens: Tokens, pricing: Pricing | undefined): number {
  return pricing ? computeCost(tokens, pricing) : tokens.input + tokens.output;
}

/** The mean of `samples` once the provider's prompt cache is warm. A run's first requests miss it only once. */
export function computeSteadyTokens(samples: Tokens[]): Tokens {
  const firstHitIndex = Math.max(
    0,
    samples.findIndex(({ cached }) => cached),
  );
  const steadySamples = samples.slice(firstHitIndex);
  const getMean = (field: 'input' | 'output' | 'cached'): number => mean(steadySamples.map((tokens) => tokens[field]));
  return { ...steadySamples.at(-1), input: getMean('input'), output: getMean('output'), cached: getMean('cached') };
}

/** The fraction of the prompts that a pack sends only once: the system prompt and the examples, if rows share them. */
export function computeSharedFraction(requests: ResolveRequest[]): number {
  const prefixes = requests.map(({ subtask }) => subtask.messages.slice(0, -1));
  if (new Set(prefixes.map((messages) => JSON.stringify(messages))).size > requests.length / 2) return 0;
  return sum(prefixes.map(countMessageBytes)) / (sum(requests.map(({ bytes }) => bytes)) || 1);
}

function estimatePackedTokens(tokens: Tokens, sharedFraction: number, { template, rowsPerRequest }: ModelPlan): Tokens {
  if (rowsPerRequest === 1) return tokens;
  const shared = tokens.input * sharedFraction;
  const overhead = estimatePackOverhead(template, 1 / rowsPerRequest, 1);
  return {
    ...tokens,
    input: tokens.input - shared + shared / rowsPerRequest + overhead.promptBytes / BYTES_PER_TOKEN,
    cached: Math.min(tokens.cached, shared) / rowsPerRequest,
    output: tokens.output + overhead.outputTokens,
  };
}

/**
 * Estimates each plan's price from the reference's `tokens`. It leaves out a plan that is not clearly cheaper than the
 * reference, or than a smaller pack on its Model. `plans` must be in ascending order of pack size.
 */
export function listCheaperPlans(
  plans: ModelPlan[],
  tokens: Tokens,
  sharedFraction: number,
  referencePrice: number,
): { plan: ModelPlan; estimatedPrice: number }[] {
  const lowestPrices = new Map<string, number>();
  return plans.flatMap((plan) => {
    const packedTokens = estimatePackedTokens(tokens, sharedFraction, plan);
    const estimatedPrice = computePrice(packedTokens, plan.template.modelSpec!.pricing);
    if (estimatedPrice >= MAX_PRICE_RATIO * (lowestPrices.get(plan.model) ?? referencePrice)) return [];
    lowestPrices.set(plan.model, estimatedPrice);
    return { plan, estimatedPrice };
  });
}
