import { parseArgs } from 'node:util';
import { EVALUATOR_SIZE } from '../operator/optimizer/lawa/evaluator.ts';
import { range } from '../operator/optimizer/lawa/graph-executor.ts';
import { mean } from '../operator/optimizer/statistics.ts';
import { measureRecordedAccuracy, trainAndSearch } from './lawa/evaluator.ts';
import { type Outcome, runScenario, scoreRandomChain, summary, type Variant } from './lawa/scenarios.ts';

const { values } = parseArgs({
  options: {
    only: { type: 'string', default: 'speed,margins,scenarios,harder,generate,ablations' },
    // The optimizer was tuned on seeds below 2000.
    seed: { type: 'string', default: '2016' },
    scenarios: { type: 'string', default: '72' },
    // How many scenarios each variant gets.
    variants: { type: 'string', default: '12' },
    'scored-graphs': { type: 'string' },
  },
});
/** The `maxQualityDrop` of every part but `margins`. It can be ruled out on 400 questions, which keeps runs short. */
const WIDE_MARGIN = 0.1;
const listSeeds = (count: string): number[] => range(Number(values.seed), Number(values.seed) + Number(count));
const fewer = listSeeds(values.variants);
const outcomes = new Map<string, Outcome>();

async function compare(variants: Record<string, Variant>, seeds: number[] = fewer): Promise<void> {
  const rows: Record<string, object> = {};
  for (const [name, variant] of Object.entries(variants)) {
    const key = (seed: number): string => JSON.stringify([seed, variant]);
    for (const seed of seeds)
      if (!outcomes.has(key(seed)))
        outcomes.set(key(seed), await runScenario(seed, { margin: WIDE_MARGIN, ...variant }));
    rows[name] = summary(seeds.map((seed) => outcomes.get(key(seed))!));
  }
  console.table(rows);
}

const PARTS: Record<string, () => Promise<void>> = {
  speed: async () => console.table([await trainAndSearch(2048, 1000, EVALUATOR_SIZE)]),
  sizes: async () => {
    const rows = [];
    for (const [graphs, steps] of [[64, 200] as const, [2048, 1000] as const])
      for (const [width, layers] of [[8, 2] as const, [16, 1] as const, [16, 2] as const, [32, 3] as const])
        rows.push(await trainAndSearch(graphs, steps, { width, layers }));
    console.table(rows);
  },
  margins: () =>
    compare({
      '0.02, 400 questions': { margin: 0.02 },
      '0.02, 2,000 questions': { margin: 0.02, questions: 2000 },
      '0.02, 6,000 questions': { margin: 0.02, questions: 6000, budget: Infinity },
    }),
  scenarios: () => compare({ default: {} }, listSeeds(values.scenarios)),
  harder: () =>
    compare({ 'faint effects': { faint: true }, '100 questions': { questions: 100 }, '8,000 calls': { budget: 8000 } }),
  generate: async () => {
    await compare({
      generated: { generate: true },
      'no SFT': { generate: true, without: 'SFT' },
      'no DPO': { generate: true, without: 'DPO' },
      'a random chain': { shuffled: true },
    });
    console.log(`Random chains score ${mean(fewer.map(scoreRandomChain)).toFixed(3)} on average.`);
  },
  ablations: () =>
    compare({
      default: {},
      'no removal': { without: 'removal' },
      'no rewiring': { without: 'rewiring' },
      'no evaluator': { without: 'evaluator' },
      'no gradient filter': { without: 'gradient filter' },
    }),
};

console.log('The agents are simulated. Scores and makespans are their true ones; seconds are CPU time.');
for (const part of values.only.split(',').filter(Boolean)) {
  if (!PARTS[part]) throw new Error(`--only takes any of ${Object.keys(PARTS).join(', ')}.`);
  console.log(`\n${part}`);
  await PARTS[part]();
}
if (values['scored-graphs']) {
  console.log('\nPairwise accuracy on held-out graphs with recorded scores');
  console.table(await measureRecordedAccuracy(values['scored-graphs']));
}
