// Checks a reused plan on a random share of a run's new rows.
import { runSequentialTest } from '../sequential-test.ts';
import { mean } from '../statistics.ts';
import { ClassTally } from './classes.ts';
import { type Candidate, type Comparison, ROUND_UNIT } from './selection.ts';

const AUDIT_SHARE = 0.02;
/** An audit that is still below the target after this many rows counts as drift, even if it is not significant. */
export const MAX_AUDIT_ROWS = 800;

export interface AuditOptions {
  minAgreement: number;
  confidence: number;
  newRowCount: number;
  sampleSize: number;
  /** The `carriedLosses` of the previous audit. */
  earlierLosses: number[];
}

export interface AuditResult {
  drift?: 'BelowTarget' | 'LostClass';
  comparisons: Comparison[];
  tally: ClassTally;
  /** Not empty if the sample ran out while the audit was below the target. The next audit continues from them. */
  carriedLosses: number[];
}

/** Doubles the audit for as long as its agreement is below the target, or a class is mostly missed. */
export async function auditPlan(plan: Pick<Candidate, 'compareRows'>, options: AuditOptions): Promise<AuditResult> {
  const { minAgreement, confidence, newRowCount, sampleSize, earlierLosses } = options;
  const comparisons: Comparison[] = [];
  const tally = new ClassTally();
  const agreements = earlierLosses.map((loss) => 1 - loss);
  const createResult = (drift?: AuditResult['drift']): AuditResult => ({
    drift,
    comparisons,
    tally,
    carriedLosses: [],
  });
  let end = Math.min(MAX_AUDIT_ROWS / 2, Math.ceil((AUDIT_SHARE * newRowCount) / ROUND_UNIT) * ROUND_UNIT);
  for (; comparisons.length < sampleSize; end *= 2) {
    for (const comparison of await plan.compareRows(comparisons.length, Math.min(end, sampleSize))) {
      comparisons.push(comparison);
      agreements.push(comparison.agrees ? 1 : 0);
      tally.addRow(comparison.classes);
    }
    const isBelowTarget = mean(agreements) < minAgreement;
    if (isBelowTarget) {
      // The alternative is twice the tolerated disagreement. Every run audits, so a false alarm must be rare.
      const priorRatio = (2 * minAgreement - 1) / minAgreement;
      const test = { limit: minAgreement, significance: (1 - confidence) / 5, priorRatio };
      if (agreements.length >= MAX_AUDIT_ROWS || runSequentialTest(agreements, test).isRejected)
        return createResult('BelowTarget');
    }
    if (tally.findLostClass()) return createResult('LostClass');
    if (
      !isBelowTarget &&
      !tally.listDeclaredClasses().some(({ matchCount, missIndexes }) => missIndexes.length > matchCount + 1)
    )
      return createResult();
  }
  const isBelowTarget = mean(agreements) < minAgreement;
  return { ...createResult(), carriedLosses: isBelowTarget ? agreements.map((agreement) => 1 - agreement) : [] };
}
