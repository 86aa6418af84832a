import { expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import { apportionTokens, sumTokens } from './token-shares.ts';

test("the rows' shares are valid counts that sum to the pack's tokens", async () => {
  const count = fc.nat(100_000);
  const weights = fc.array(fc.integer({ min: 1, max: 5000 }), { minLength: 1, maxLength: 200 });
  await fc.assert(
    fc.property(count, count, count, count, weights, (uncached, cached, written, output, outputWeights) => {
      const tokens = { input: uncached + cached + written + 1, output, cached, cacheWrite: written + 1 };
      const shares = apportionTokens(tokens, outputWeights);
      expect(shares.reduce(sumTokens)).toEqual(tokens);
      const counts = shares.flatMap((share) => [
        ...Object.values(share),
        share.input - share.cached - share.cacheWrite,
      ]);
      expect(counts.every((value) => Number.isInteger(value) && value >= 0)).toBe(true);
    }),
    { seed: 19 },
  );
});
