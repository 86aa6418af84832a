// Turns results into status. Nothing here may quote a cell.
import type { CandidateReport, ClassAgreement, StepOptimize } from '../../api/v1alpha1/step-optimization.ts';
import { DEFAULT_CONFIDENCE } from '../../api/v1alpha1/step-optimization.ts';
import { formatInteger, formatPercent } from '../../common/text.ts';
import type { AuditResult } from './audit.ts';
import type { ClassCounts } from './classes.ts';
import type { CandidateResult } from './selection.ts';

const MAX_REPORTED_CLASSES = 100;
const MAX_CLASS_NAME_LENGTH = 128;
const ROWS_PER_PRICE = 1000;

export const roundPrice = (price: number): number => Number(price.toPrecision(4));
export const scalePrice = (rowPrice: number): number => roundPrice(rowPrice * ROWS_PER_PRICE);
/** Rounds down, as `formatPercent` does. */
const roundShare = (share: number | undefined): number | undefined => share && Math.floor(share * 1e4 + 1e-6) / 1e4;
const truncateName = (name: string): string => name.slice(0, MAX_CLASS_NAME_LENGTH).toWellFormed();

export function buildClassReports(classes: ClassCounts[]): ClassAgreement[] {
  return classes
    .map(({ name, matchCount, missIndexes }) => ({
      name: truncateName(name),
      rows: matchCount + missIndexes.length,
      agreeing: matchCount,
    }))
    .sort((a, b) => a.agreeing / a.rows - b.agreeing / b.rows || b.rows - a.rows)
    .slice(0, MAX_REPORTED_CLASSES);
}

export function buildCandidateReport(result: CandidateResult, showsClasses: boolean): CandidateReport {
  const { name, outcome, price, rowCount, agreement, bound, lostClass, failure } = result;
  return {
    name,
    outcome,
    price: scalePrice(price),
    rows: rowCount,
    agreement: roundShare(agreement),
    bound: roundShare(bound),
    lostClass: showsClasses && lostClass?.isDeclared ? truncateName(lostClass.name) : undefined,
    failure,
  };
}

export function formatPassedMessage(
  { name, agreement, bound, packBound, rowCount }: CandidateResult,
  optimize: StepOptimize,
): string {
  const confidence = formatPercent(optimize.confidence ?? DEFAULT_CONFIDENCE);
  const packCaveat =
    packBound !== undefined && packBound < bound!
      ? ` That assumes that the rows of a pack fail independently. If whole packs fail, the bound is ${formatPercent(packBound)}.`
      : '';
  return `Plan ${name} agrees with the reference on ${formatPercent(agreement!)} of ${formatInteger(rowCount)} sampled rows, and on at least ${formatPercent(bound!)} of all rows at ${confidence} confidence.${packCaveat}`;
}

/** Sentences to append to the decision, if a plan failed on every row, as it does when its Model is misconfigured. */
export function formatFailureNotice(results: CandidateResult[]): string {
  const result = results.find(({ failure, rowCount }) => failure?.count === rowCount);
  if (!result) return '';
  return ` Plan ${result.name} failed on all ${formatInteger(result.rowCount)} sampled rows with ${result.failure!.reason}. Check its Model, and change optimize.runId to test again.`;
}

export function formatRefusedMessage({ minAgreement }: StepOptimize): string {
  return `No cheaper plan was shown to agree with the reference on ${formatPercent(minAgreement)} of the rows without losing a class, so the reference runs.`;
}

export function formatAuditMessage(plan: string, { drift, comparisons }: AuditResult, optimize: StepOptimize): string {
  if (!comparisons.length) return `Plan ${plan} passed in an earlier run, and there is no new row to audit.`;
  const agreeingCount = comparisons.filter(({ agrees }) => agrees).length;
  const evidence = `agrees with the reference on ${agreeingCount} of ${comparisons.length} audited new rows`;
  if (!drift) return `Plan ${plan} passed in an earlier run, and ${evidence}.`;
  const cause = drift === 'LostClass' ? 'and loses a class' : `below optimize.minAgreement ${optimize.minAgreement}`;
  return `Plan ${plan} ${evidence}, ${cause}. The reference runs new rows from now on. Change optimize.runId to test again.`;
}
