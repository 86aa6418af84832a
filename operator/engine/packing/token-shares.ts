import type { Tokens } from '../../llm/messages.ts';

/** Splits `total` into integers that are proportional to `weights` and sum to it. */
function apportion(total: number, weights: number[]): number[] {
  const weightSum = weights.reduce((sum, weight) => sum + weight, 0);
  let [cumulativeWeight, assigned] = [0, 0];
  return weights.map((weight) => {
    cumulativeWeight += weight;
    const share = Math.round((total * cumulativeWeight) / weightSum) - assigned;
    assigned += share;
    return share;
  });
}

/**
 * Splits a pack's tokens between its rows, so that every field sums to the billed count. The input, which is mostly
 * shared text, is split evenly. `outputWeights` has a positive number for each row.
 */
export function apportionTokens(tokens: Tokens, outputWeights: number[]): Tokens[] {
  const inputWeights = outputWeights.map(() => 1);
  const { input, output, cached, cacheWrite = 0 } = tokens;
  // The parts of `input` are split separately, so that rounding cannot make them exceed a row's input.
  const uncachedShares = apportion(input - cached - cacheWrite, inputWeights);
  const cachedShares = apportion(cached, inputWeights);
  const cacheWriteShares = apportion(cacheWrite, inputWeights);
  return apportion(output, outputWeights).map((outputShare, index) => ({
    ...tokens,
    input: uncachedShares[index]! + cachedShares[index]! + cacheWriteShares[index]!,
    output: outputShare,
    cached: cachedShares[index]!,
    ...(cacheWrite && { cacheWrite: cacheWriteShares[index]! }),
  }));
}

/** Adds a row's share of earlier packs to the tokens of its latest request. */
export function sumTokens(latest: Tokens, earlier: Tokens | undefined): Tokens {
  if (!earlier) return latest;
  const cacheWrite = (latest.cacheWrite ?? 0) + (earlier.cacheWrite ?? 0);
  return {
    ...latest,
    input: latest.input + earlier.input,
    output: latest.output + earlier.output,
    cached: latest.cached + earlier.cached,
    ...(cacheWrite && { cacheWrite }),
  };
}
