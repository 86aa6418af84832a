// The bill and time of classifying banking77 against an endpoint that replays recorded outputs and bills at the server.
import { mkdtempDisposable } from 'node:fs/promises';
import { homedir, tmpdir } from 'node:os';
import { join, resolve } from 'node:path';
import { measureApwa, type Variant } from './cost/apwa.ts';
import { getPeerResults, LOOP_NAME, PACK_SIZES } from './cost/peers.ts';
import { extrapolateResult, printResults, type Result, selectMedianResult } from './cost/result.ts';
import { BURST_TOKENS, loadWorkload, writeInputTable } from './cost/workload.ts';
import { settings } from './harness/measure.ts';
import { choosePeers, reportFailure } from './harness/peers.ts';

const flags = settings({
  data: '',
  peers: '',
  peerResults: join(process.env.XDG_CACHE_HOME ?? join(homedir(), '.cache'), 'apwa/cost-peers.json'),
  /** A regular expression that selects runs by "CASE: CONTENDER". "CASE: peers" selects a case with no run of apwa. */
  only: '.',
  /** The runs of each optimized job, each on another sample. The table shows the run with the median bill. */
  seeds: 5,
  tokensPerMinute: 2_000_000,
  lowTokensPerMinute: 300_000,
  drawnRows: 100_000,
  memoryRows: 1_000_000,
});
if (!flags.data) {
  console.error(
    '--data must name a directory with train.csv (text, category) and recorded.jsonl (id, text, category, and the ' +
      'outputs large, small and smallZeroShot). See docs/performance.md.',
  );
  process.exit(1);
}

interface Case {
  name: string;
  description: string;
  rowCount: number;
  hasLongRows?: boolean;
  tokensPerMinute?: number;
  getPeers?: () => Promise<Record<string, Result>>;
  variants: Variant[];
}

const createPacked = (size: number): Variant => ({
  name: `apwa, rowsPerRequest ${size}`,
  step: { rowsPerRequest: size },
});
const createOptimized = (name: string, models?: string[], serviceTier?: 'Batch'): Variant => ({
  name: `apwa, optimize ${name}`,
  step: { optimize: { minAgreement: 0.95, models } },
  serviceTier,
});
const describeLimit = (tokensPerMinute: number): string =>
  `200 ms plus 1 ms per output token, and ${tokensPerMinute} tokens a minute per model with a burst of ${BURST_TOKENS}`;
const UNPACKED: Variant = { name: 'apwa, one row per request' };
const OPTIMIZED_PACKING = createOptimized('packing only');
const OPTIMIZED_ZERO_SHOT = createOptimized('with smallZeroShot', ['smallzeroshot']);
const OPTIMIZED_SMALL = [
  createOptimized('with small', ['small']),
  createOptimized('with small, Batch', ['small'], 'Batch'),
];

const workload = await loadWorkload(resolve(flags.data));
const recordedCount = workload.records.length;
await using directory = await mkdtempDisposable(join(tmpdir(), 'apwa-bench-'));
const peerSettings = {
  workload,
  table: await writeInputTable(workload, join(directory.path, 'peers.jsonl'), recordedCount, false),
  peerIds: choosePeers(flags.peers).map(({ id }) => id),
  resultsPath: flags.peerResults,
};
let recordedPeerResults: Promise<Record<string, Result>> | undefined;
/** On the recorded rows they are measured, once. On any other `rowCount` they are extrapolated. */
async function getScaledPeerResults(rowCount: number): Promise<Record<string, Result>> {
  recordedPeerResults ??= getPeerResults({
    ...peerSettings,
    tokensPerMinute: flags.tokensPerMinute,
    isPackedOnly: false,
  });
  const factor = rowCount / recordedCount;
  const entries = Object.entries(await recordedPeerResults);
  return Object.fromEntries(
    entries.map(([name, result]) => [name, factor === 1 ? result : extrapolateResult(result, factor)]),
  );
}

const CASES: Case[] = [
  {
    name: 'recorded',
    description: describeLimit(flags.tokensPerMinute),
    rowCount: recordedCount,
    tokensPerMinute: flags.tokensPerMinute,
    getPeers: () => getScaledPeerResults(recordedCount),
    variants: [
      UNPACKED,
      ...PACK_SIZES.map(createPacked),
      OPTIMIZED_PACKING,
      createOptimized('packing only, Batch', undefined, 'Batch'),
      ...OPTIMIZED_SMALL,
      OPTIMIZED_ZERO_SHOT,
    ],
  },
  {
    name: 'low limit',
    description: `${describeLimit(flags.lowTokensPerMinute)}, at which the packing contenders are limit-bound too`,
    rowCount: recordedCount,
    tokensPerMinute: flags.lowTokensPerMinute,
    getPeers: () => getPeerResults({ ...peerSettings, tokensPerMinute: flags.lowTokensPerMinute, isPackedOnly: true }),
    variants: PACK_SIZES.map(createPacked),
  },
  {
    name: 'drawn',
    description: `no token limit; the other contenders are extrapolated linearly from their runs on ${recordedCount} rows`,
    rowCount: flags.drawnRows,
    getPeers: () => getScaledPeerResults(flags.drawnRows),
    variants: [OPTIMIZED_PACKING, ...OPTIMIZED_SMALL],
  },
  {
    name: 'long',
    description: 'each padded to 8,000 tokens, so that packing cannot gain; no token limit',
    rowCount: recordedCount,
    hasLongRows: true,
    variants: [UNPACKED, createPacked(25), OPTIMIZED_PACKING, OPTIMIZED_ZERO_SHOT],
  },
  { name: 'memory', description: 'no token limit', rowCount: flags.memoryRows, variants: [createPacked(25)] },
];

console.log(
  'cost: a simulated endpoint replays recorded outputs. A packed row gets the output that it got alone, so packed ' +
    "accuracy is assumed. Agreement is with the reference Model. apwa's figures include its test.",
);
for (const { name, description, rowCount, hasLongRows = false, tokensPerMinute, getPeers, variants } of CASES) {
  const isSelected = (contender: string): boolean => new RegExp(flags.only).test(`${name}: ${contender}`);
  const selected = variants.filter((variant) => isSelected(variant.name));
  if (selected.length === 0 && !isSelected('peers')) continue;
  const table = await writeInputTable(workload, join(directory.path, `${name}.jsonl`), rowCount, hasLongRows);
  const results = (await getPeers?.()) ?? {};
  const { [LOOP_NAME]: loop, ...tools } = results;
  const toolBills = Object.values(tools).map(({ bill }) => bill);
  for (const variant of selected) {
    const runs: Result[] = [];
    try {
      for (let seed = 1; seed <= (variant.step?.optimize ? flags.seeds : 1); seed++) {
        runs.push(await measureApwa(workload, table, tokensPerMinute, variant, seed));
        console.error(`${name}: ${variant.name}`, JSON.stringify(runs.at(-1)));
      }
      results[variant.name] = selectMedianResult(runs);
    } catch (error) {
      reportFailure(variant.name, error);
    }
  }
  console.log(`\n${name}: ${rowCount} rows; ${description}.`);
  const bestPeerBill = toolBills.length > 0 ? Math.min(...toolBills) : undefined;
  printResults(
    results,
    getPeers ? { loop: loop?.bill, 'best peer': bestPeerBill } : { unpacked: results[UNPACKED.name]?.bill },
  );
}
