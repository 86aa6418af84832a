// The share of 1,500 shared tokens that the simulated endpoint bills as cached, under each provider's rules.
import { startSim } from '../hack/sim/server.ts';
import { runLabelJob } from './label-job.ts';

const ROW_COUNT = 1000;
const SHARED_TOKENS = 1500;
const pricing = { input: 2, cachedInput: 0.2, output: 10 };
const CASES = [
  ['AnthropicMessages', 'breakpoints'],
  ['Responses', 'breakpoints'],
  ['ChatCompletions', 'breakpoints'],
  ['Responses', 'automatic'],
  ['ChatCompletions', 'automatic'],
  ['ChatCompletions', 'rejected'],
] as const;

const results = [];
for (const [protocol, promptCache] of CASES) {
  const sim = await startSim({ latency: 100, strict: true, promptCache, models: { '*': { prices: pricing } } });
  const first = { baseURL: sim.url, protocol, pricing };
  const { usage } = await runLabelJob(ROW_COUNT, { first }, { system: 'Rule. '.repeat(1000) });
  const { cachedTokens, cacheWriteTokens, refused, cost } = sim.stats();
  const cachedPercent = Number(((100 * cachedTokens) / (ROW_COUNT * SHARED_TOKENS)).toFixed(1));
  const [bill, reportedCost] = [cost, usage.cost].map((amount) => Number(amount.toFixed(4)));
  results.push({ protocol, promptCache, cachedPercent, cacheWriteTokens, rejected: refused, bill, reportedCost });
  await sim.close();
}
console.table(results);
