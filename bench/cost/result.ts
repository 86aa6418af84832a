import type { SimStats } from '../../hack/sim/options.ts';
import { rounded } from '../harness/measure.ts';

export interface Result {
  bill: number;
  tokens: number;
  requests: number;
  agreement: number;
  /** Unset for a batch, whose time is the provider's queue, and for an extrapolation. */
  seconds?: number;
  cpuSeconds?: number;
  peakMiB?: number;
  /** Of every run, if this is the median of several. */
  bills?: number[];
  /** Rows by the plan that produced them. */
  plans?: Record<string, number>;
}

export const summarizeBill = (after: SimStats, before?: SimStats): Pick<Result, 'bill' | 'tokens' | 'requests'> => ({
  bill: after.cost - (before?.cost ?? 0),
  tokens: after.billedTokens - (before?.billedTokens ?? 0),
  requests: after.billedRequests - (before?.billedRequests ?? 0),
});

export function selectMedianResult(results: Result[]): Result {
  const sorted = results.toSorted((a, b) => a.bill - b.bill);
  return { ...sorted[sorted.length >> 1]!, bills: sorted.length > 1 ? sorted.map(({ bill }) => bill) : undefined };
}

/** Valid for a contender whose cost per row is constant, which holds when the provider's cache starts warm. */
export const extrapolateResult = ({ bill, tokens, requests, agreement }: Result, factor: number): Result => ({
  bill: bill * factor,
  tokens: tokens * factor,
  requests: requests * factor,
  agreement,
});

/** `baselines` holds the bills that each row is compared with, by name. */
export function printResults(results: Record<string, Result>, baselines: Record<string, number | undefined>): void {
  const formatRow = ({ bill, tokens, requests, agreement, seconds, cpuSeconds, peakMiB }: Result): object => {
    const cells = {
      bill: rounded(bill, 4),
      ...Object.fromEntries(
        Object.entries(baselines).map(([name, baseline]) => [`${name} ÷ bill`, baseline && rounded(baseline / bill)]),
      ),
      seconds: seconds && rounded(seconds, 1),
      'CPU s': cpuSeconds && rounded(cpuSeconds, 1),
      'peak MiB': peakMiB && Math.round(peakMiB),
      tokens: Math.round(tokens),
      requests: Math.round(requests),
      'agreement %': rounded(agreement * 100),
    };
    return Object.fromEntries(Object.entries(cells).filter(([, value]) => value !== undefined));
  };
  console.table(Object.fromEntries(Object.entries(results).map(([name, result]) => [name, formatRow(result)])));
  for (const [name, { plans, bills }] of Object.entries(results)) {
    if (bills) console.log(`${name}: bills ${bills.map((bill) => rounded(bill, 3)).join(', ')}`);
    if (plans) console.log(`${name}: rows by plan ${JSON.stringify(plans)}`);
  }
}
