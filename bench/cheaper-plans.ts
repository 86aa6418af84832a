// How often the test of `optimize` passes a plan, and what it costs. It sends no request: each plan's outputs are given.
// `--recorded` is a JSON Lines file with the labels of the models `large`, `small` and `smallZeroShot`.
import { readFileSync } from 'node:fs';
import { parseArgs } from 'node:util';
import { computeQuantile } from '../operator/optimizer/statistics.ts';
import {
  corruptLabels,
  createSortedLabels,
  type SimulatedPlan,
  simulateSelection,
} from '../operator/testing/simulated-selection.ts';

const { values } = parseArgs({ options: { seeds: { type: 'string', default: '1000' }, recorded: { type: 'string' } } });
/** Of a cheaper Model at 25, 5 and 1 rows per request, and of the reference's Model at 25 and 5. */
const PRICE_RATIOS = [0.024, 0.03, 0.05, 0.47, 0.59];
const results: Record<string, object> = {};

async function measureScenario(
  name: string,
  reference: string[],
  getLabels: (index: number) => string[],
): Promise<void> {
  const plans = PRICE_RATIOS.map((price, index): SimulatedPlan => ({ price, labels: getLabels(index) }));
  const classes = new Set(reference);
  const isBad = plans.map(
    ({ labels }) =>
      labels.filter((label, index) => label === reference[index]).length < 0.95 * reference.length ||
      !classes.isSubsetOf(new Set(labels)),
  );
  const selections = [];
  for (let seed = 0; seed < Number(values.seeds); seed++)
    selections.push(await simulateSelection(seed, reference, plans, classes.size));
  const billRatios = selections.map(({ billRatio }) => Number(billRatio.toFixed(3)));
  results[name] = {
    passed: selections.filter(({ passedIndex }) => passedIndex >= 0).length,
    'cheapest passed': selections.filter(({ passedIndex }) => passedIndex === 0).length,
    'bad plan passed': selections.filter(({ passedIndex }) => isBad[passedIndex]).length,
    'median reference rows': computeQuantile(
      selections.map(({ referenceRowCount }) => referenceRowCount),
      0.5,
    ),
    'median bill': computeQuantile(billRatios, 0.5),
    'P90 bill': computeQuantile(billRatios, 0.9),
    'highest bill': Math.max(...billRatios),
  };
}

for (const rowCount of [3080, 20_000]) {
  const reference = createSortedLabels(rowCount, 2);
  const errorCount = Math.floor(0.05 * rowCount) + 1;
  // Each plan errs on other rows, so that the five give five independent attempts.
  await measureScenario(`${rowCount}: one error too many, spread`, reference, (plan) => {
    const labels = corruptLabels(reference, errorCount, 'spread');
    return reference.map((label, index) => (labels[(index + plan) % rowCount] === 'wrong' ? 'wrong' : label));
  });
  await measureScenario(`${rowCount}: one error too many, sorted last`, reference, () =>
    corruptLabels(reference, errorCount, 'last'),
  );
  const withRareClass = reference.map((label, index) => (index < rowCount / 100 ? 'rare' : label));
  await measureScenario(`${rowCount}: never outputs a 1% class`, withRareClass, () => reference);
  for (const agreement of [0.88, 0.965, 0.99]) {
    const labels = corruptLabels(reference, Math.round((1 - agreement) * rowCount), 'spread');
    await measureScenario(`${rowCount}: agreement ${agreement}`, reference, () => labels);
  }
}

if (values.recorded) {
  const rows = readFileSync(values.recorded, 'utf8')
    .trim()
    .split('\n')
    .map((line) => JSON.parse(line) as Record<string, string>);
  const getColumn = (name: string): string[] => rows.map((row) => row[name]!);
  for (const model of ['small', 'smallZeroShot'])
    await measureScenario(`recorded: ${model}`, getColumn('large'), (plan) => getColumn(plan < 3 ? model : 'large'));
}
console.table(results);

// The test treats rows as independent, which these plans violate.
const packResults = [];
for (const classCount of [2, 77]) {
  const labels = createSortedLabels(3080, classCount);
  for (const packFailureRate of [0.051, 0.1, 0.2]) {
    const plan = { price: PRICE_RATIOS[0]!, labels, rowsPerRequest: 25, packFailureRate };
    const counts = { passed: 0, 'bound by pack too high': 0 };
    for (let seed = 0; seed < Number(values.seeds); seed++) {
      const [result] = (await simulateSelection(seed, labels, [plan], classCount)).results;
      if (result!.outcome === 'Passed') counts.passed++;
      if (result!.packBound! > 1 - packFailureRate) counts['bound by pack too high']++;
    }
    packResults.push({ classCount, packFailureRate, ...counts });
  }
}
console.table(packResults);
