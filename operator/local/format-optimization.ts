import type { Progress } from '../api/v1alpha1/status.ts';
import type { CandidateReport, StepOptimization } from '../api/v1alpha1/step-optimization.ts';
import { formatCost, formatInteger, formatPercent } from '../common/text.ts';

const MAX_LISTED_CLASSES = 5;

function formatColumns(rows: string[][]): string[] {
  const widths = rows[0]!.map((_, column) => Math.max(...rows.map((cells) => cells[column]!.length)));
  return rows.map((cells) =>
    cells
      .map((cell, column) => cell.padEnd(widths[column]!))
      .join('  ')
      .trimEnd(),
  );
}

function formatDetails(optimization: StepOptimization): string[] {
  const { unit, referencePrice, candidates = [], classes = [], plan, planRows, saving, testPrice } = optimization;
  const formatPrice = (price: number): string =>
    unit === 'Cost' ? formatCost(price) : `${formatInteger(Math.round(price))} tokens`;
  const formatShare = (share: number | undefined): string => (share === undefined ? '-' : formatPercent(share));
  const formatResult = ({ outcome, lostClass, failure }: CandidateReport): string =>
    outcome +
    (lostClass ? ` (${JSON.stringify(lostClass)})` : '') +
    (failure ? `, ${formatInteger(failure.count)} failed with ${failure.reason}` : '');
  const formatCandidate = (candidate: CandidateReport): string[] => [
    candidate.name,
    `${candidate.rows ? '' : '~'}${formatPrice(candidate.price)}`,
    formatInteger(candidate.rows),
    formatShare(candidate.agreement),
    formatShare(candidate.bound),
    formatResult(candidate),
  ];
  const lines = candidates.length
    ? formatColumns([
        ['PLAN', 'PER 1,000 ROWS', 'SAMPLE', 'AGREEMENT', 'AT LEAST', 'RESULT'],
        ...candidates.map(formatCandidate),
        ['reference', formatPrice(referencePrice!), '', '', '', ''],
      ])
    : [];
  if (classes.length) {
    const lowest = classes
      .slice(0, MAX_LISTED_CLASSES)
      .map(({ name, rows, agreeing }) => `${JSON.stringify(name)} ${agreeing}/${rows}`);
    lines.push(
      `Agreement by class, lowest first: ${lowest.join(', ')}${classes.length > lowest.length ? ', ...' : '.'}`,
    );
  }
  if (optimization.trainingRows)
    lines.push(`The classifier was trained on ${formatInteger(optimization.trainingRows)} reference outputs.`);
  if (plan) lines.push(`Plan ${plan} produced ${formatInteger(planRows ?? 0)} outputs.`);
  if (saving! > 0)
    lines.push(`Estimated saving: ${formatPrice(saving!)}, after ${formatPrice(testPrice!)} for the test.`);
  else if (testPrice) lines.push(`The test added ${formatPrice(testPrice)}.`);
  return lines;
}

/** The decision, candidates and saving of each optimized step. Empty if no step has decided. */
export function formatOptimizations({ steps }: Pick<Progress, 'steps'>): string[] {
  return steps.flatMap(({ name, optimization }) =>
    optimization && optimization.outcome !== 'Testing'
      ? [
          `Step ${name}: ${optimization.outcome}. ${optimization.message}`,
          ...formatDetails(optimization).map((line) => `  ${line}`),
        ]
      : [],
  );
}
