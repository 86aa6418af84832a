import type { Usage } from '../api/v1alpha1/status.ts';
import { formatCost, formatInteger } from '../common/text.ts';
import type { Estimate } from '../engine/estimate/dry-run.ts';
import { roundCost } from '../limits/budget.ts';

export function formatUsage({ calls, inputTokens, cachedInputTokens, outputTokens, cost }: Usage): string {
  const cachedText = cachedInputTokens ? ` (${formatInteger(cachedInputTokens)} cached)` : '';
  const costText = cost ? `, cost ${formatCost(cost)}` : '';
  return `${formatInteger(calls)} ${calls === 1 ? 'call' : 'calls'}, ${formatInteger(inputTokens + outputTokens)} tokens${cachedText}${costText}`;
}

/** `formatCost` rounds to the nearest value, which for an upper bound could be too low. */
function roundCostUp(cost: number): number {
  const unit = cost < 1 ? 10 ** (Math.floor(Math.log10(cost)) - 1) : 0.01;
  return cost && Math.ceil(roundCost(cost / unit)) * unit;
}

/** The upper bound of a dry run, or the reasons that there is none. */
export function formatBound({ steps, worstCaseUsage }: Estimate): string {
  if (worstCaseUsage)
    return `At most, before retries: ${formatUsage({ ...worstCaseUsage, cost: roundCostUp(worstCaseUsage.cost) })}`;
  return [
    'There is no upper bound before the run. spec.budget limits what it spends.',
    ...steps.flatMap(({ name, unboundedReason }) => (unboundedReason ? `  Step ${name}: ${unboundedReason}.` : [])),
  ].join('\n');
}
