import type { Step } from '../../api/v1alpha1/job.ts';
import type { Saving, Usage } from '../../api/v1alpha1/status.ts';
import { roundCost } from '../../limits/budget.ts';
import { canPack } from '../packing/pack-size.ts';
import { isPacked } from '../packing/packed-entries.ts';
import type { Scenario, UsageModel } from './usage-model.ts';

/** Published results keep the accuracy of most models up to this size. */
export const SUGGESTED_ROWS_PER_REQUEST = 25;
// Packing can change outputs, so it is not suggested for less than this fraction of a step's cost or tokens.
const MIN_SUGGESTED_FRACTION = 0.1;

function countTokens({ inputTokens, outputTokens }: Usage): number {
  return inputTokens + outputTokens;
}

export function computeSaving(feature: Saving['feature'], applied: boolean, before: Usage, after: Usage): Saving {
  return { feature, applied, tokens: countTokens(before) - countTokens(after), cost: before.cost - after.cost };
}

/** Compares `scenario` with the same scenario in which one feature is switched. */
export function listSavings(model: UsageModel, scenario: Scenario, step: Step): Saving[] {
  const usage = model.predictUsage(scenario);
  const compareWithout = (feature: Saving['feature'], changes: Partial<Scenario>): Saving =>
    computeSaving(feature, true, model.predictUsage({ ...scenario, ...changes }), usage);
  const compareWith = (feature: Saving['feature'], changes: Partial<Scenario>): Saving =>
    computeSaving(feature, false, usage, model.predictUsage({ ...scenario, ...changes }));
  // Packs and batches both need a template with one request per row.
  const isSingleRequest = canPack(scenario.template);

  const savings: Saving[] = [];
  // `optimize` chooses its own pack size, which is part of the saving of its plan.
  if (isPacked(step)) savings.push(compareWithout('Packing', { rowsPerRequest: 1 }));
  else if (isSingleRequest && step.forEach && !step.optimize) {
    const saving = compareWith('Packing', { rowsPerRequest: SUGGESTED_ROWS_PER_REQUEST });
    const fraction = usage.cost ? saving.cost / usage.cost : saving.tokens / countTokens(usage);
    if (fraction >= MIN_SUGGESTED_FRACTION) savings.push(saving);
  }
  savings.push(compareWithout('PromptCaching', { usesPromptCache: false }));
  if (scenario.isDiscounted) savings.push(compareWithout('ServiceTier', { isDiscounted: false }));
  else if (isSingleRequest) savings.push(compareWith('ServiceTier', { isDiscounted: true }));
  return savings;
}

/** Sums the savings of several steps by feature, applied ones first, and leaves out those that change nothing. */
export function sumSavings(savings: Saving[]): Saving[] {
  return [...Map.groupBy(savings, ({ feature, applied }) => `${feature} ${applied}`).values()]
    .map((group) => ({
      ...group[0]!,
      tokens: group.reduce((sum, { tokens }) => sum + tokens, 0),
      cost: roundCost(group.reduce((sum, { cost }) => sum + cost, 0)),
    }))
    .filter(({ tokens, cost }) => tokens || cost)
    .sort((a, b) => Number(b.applied) - Number(a.applied));
}
