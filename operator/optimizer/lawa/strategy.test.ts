import { mkdtempSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from '@jest/globals';
import { buildChainSpec, createAgentResponder, createQuestionRows } from '../../../hack/sim/agents.ts';
import { SubtaskRunner } from '../../agents/subtask.ts';
import { KINDS } from '../../api/v1alpha1/kinds.ts';
import { Run } from '../../engine/run.ts';
import { buildControls } from '../../engine/snapshot.ts';
import { keys } from '../../store/keys.ts';
import { readRecord } from '../../store/record.ts';
import { createLocalFixture, waitUntil } from '../../testing/local-fixture.ts';
import { createSlowChain, WORLD } from '../../testing/slow-chain.ts';
import { createEmptyCheckpoint } from './graph-executor.ts';
import { prepareOptimization } from './plan.ts';
import { GraphOptimizationStrategy } from './strategy.ts';

async function createOptimizerFixture({
  rows = createQuestionRows(60),
  optimize,
  respond,
  templates = {},
  graph: changes,
} = {}) {
  const agents = createAgentResponder(WORLD, 0.01);
  const fixture = await createLocalFixture({ respond: (request) => respond?.(request) ?? agents(request) });
  const graph = KINDS.WorkflowGraph.spec.parse({
    ...createSlowChain(optimize),
    model: 'm',
    retries: 0,
    ...changes,
  });
  const models = {
    m: KINDS.Model.spec.parse({ baseURL: fixture.sim.url, model: 'sim', parameters: { max_tokens: 20 } }),
  };
  const tables = { questions: await fixture.tables.loadRows(rows) };
  for (const name in templates) templates[name] = KINDS.SubtaskTemplate.spec.parse({ model: 'm', ...templates[name] });
  const spec = { version: 1, job: 'g', id: 'a', steps: [], outputs: [], graph, tables, models, templates };
  const controls = buildControls({ budget: graph.optimize.budget, suspend: false }, models);
  const start = (id = 'a') => {
    const executor = new SubtaskRunner(spec, async () => undefined);
    const scratch = mkdtempSync(join(fixture.dir, 'scratch-'));
    const run = new Run(
      { ...fixture, spec: { ...spec, id }, controls, scratchDirectory: scratch, executor },
      new GraphOptimizationStrategy(),
    );
    const result = run.execute().finally(() => executor.close());
    result.catch(() => {});
    return { run, result };
  };
  return { ...fixture, start, estimate: () => prepareOptimization(spec, controls, fixture.tables) };
}

test('the unneeded agent of a slow chain is removed, and a restart repeats no request', async () => {
  const { start, sim, estimate } = await createOptimizerFixture();
  const first = start();
  await waitUntil(() => first.run.getState().progress.stage.startsWith('Search'));
  expect(first.run.getState().progress.projected).toEqual((await estimate()).usage);
  await first.run.stop();

  const { optimization, progress, reason } = await start().result;
  expect(reason).toBe('Passed');
  expect(optimization.candidate).toEqual({
    nodes: [{ name: 'resolver', agent: 'resolver' }],
    exit: { agent: 'judge', after: ['resolver'] },
  });
  expect(optimization.edits).toEqual(['Remove planner.', 'Let resolver read the query alone instead of planner.']);
  expect(optimization.after.p50Ms).toBeLessThan(optimization.before.p50Ms);
  expect(optimization.message).toMatch(/30 held-out questions rules out a loss of more than 0/);
  expect(JSON.stringify([optimization, progress])).not.toMatch(/twice|Note/);
  const { requests } = sim.stats();
  expect(progress.usage.calls).toBe(requests);
  expect(requests).toBeLessThan(progress.projected.calls);

  expect((await start().result).optimization).toEqual(optimization);
  expect(sim.stats().requests).toBe(requests);

  // A new run reuses the scores, and times 24 queries again: twice for the original, and once for the candidate.
  const rerun = await start('b').result;
  expect(rerun.progress.usage.calls).toBeGreaterThanOrEqual(24 * (3 + 3 + 2));
  expect(rerun.progress.usage.calls).toBeLessThan(requests / 2);
});

test('the minimum budget in the BudgetTooSmall message is enough to finish', async () => {
  const smallBudgetFixture = await createOptimizerFixture({ optimize: { budget: { tokens: 100 } } });
  const tokens = Number(
    /about (\d+) tokens/.exec(await smallBudgetFixture.estimate().catch(({ message }) => message))[1],
  );
  const { progress, optimization } = await (await createOptimizerFixture({ optimize: { budget: { tokens } } })).start()
    .result;
  expect(progress.usage.inputTokens + progress.usage.outputTokens).toBeLessThanOrEqual(tokens);
  expect(optimization.latenciesMs.planner).toBeGreaterThan(40);
});

test('the default margin promotes a graph that loses nothing, on more than 400 questions', async () => {
  const respond = ({ messages }) => String(2 * /twice (\d+)/.exec(messages.at(-1).content)[1]);
  const fixture = await createOptimizerFixture({
    rows: createQuestionRows(450),
    optimize: { maxQualityDrop: undefined },
    respond,
  });
  const { optimization } = await fixture.start().result;
  expect(optimization).toMatchObject({ questions: 250, lossBound: 0.013, candidate: { nodes: [] } });
});

test('a smaller margin draws more questions and keeps their order, so cached responses still apply', async () => {
  const getQueries = async (maxQualityDrop) => {
    const { estimate } = await createOptimizerFixture({ rows: createQuestionRows(1500), optimize: { maxQualityDrop } });
    return (await estimate()).questions.map(({ query }) => query);
  };
  const [wide, narrow] = [await getQueries(0.1), await getQueries(0.02)];
  expect([wide.length, narrow.length]).toEqual([1200, 1500]);
  expect(narrow.slice(0, 1200)).toEqual(wide);
});

test.each([
  [400, 50_000_000, /extend optimize.table to \d+ different questions, or/],
  [3000, 500_000, /likely, raise optimize.budget to \d+ tokens, or/],
  [3000, 50_000_000, /final test.\nAbout \d+ calls.*only optimize.budget bounds the spend.$/],
])('the estimate for %d questions and %d tokens names what limits the test', async (rowCount, tokens, expected) => {
  const optimize = { maxQualityDrop: undefined, budget: { tokens } };
  const { lines } = await (await createOptimizerFixture({ rows: createQuestionRows(rowCount), optimize })).estimate();
  expect(lines.join('\n')).toMatch(expected);
});

test('a replay that diverges from its checkpoint discards the later budget readings', async () => {
  const { start, store } = await createOptimizerFixture();
  const staleReading = { made: 0, left: 1e9 };
  const key = keys.run('g', 'a', 'lab');
  await store.put(key, JSON.stringify({ ...createEmptyCheckpoint(), readings: Array(100).fill(staleReading) }));
  await start().result;
  expect((await readRecord(store, key)).readings.slice(1)).not.toContainEqual(staleReading);
});

const gradeResponse = ({ messages }) => {
  const [, expected, actual] = /(\d+)\s+## Response\nIt is (\d+)/.exec(messages.at(-1).content) ?? [];
  return expected && JSON.stringify({ agrees: expected === actual });
};

test.each([
  ['a judge', { judge: 'm', expected: '{{ answer }}' }],
  ['a template', { template: 'check', pass: `output contains 'true'` }],
])('%s can score, and a pinned node stays', async (_, score) => {
  const nodes = buildChainSpec(WORLD).nodes.map((node) => ({ ...node, pinned: node.name === 'resolver' }));
  const templates = { check: { prompt: '{{ answer }}\n## Response\n{{ response }}' } };
  const fixture = await createOptimizerFixture({
    optimize: { score },
    templates,
    respond: gradeResponse,
    graph: { nodes },
  });
  const { optimization } = await fixture.start().result;
  expect(optimization.before.score).toBeGreaterThan(0.6);
  expect(optimization.before.score).toBeLessThan(1);
  expect(optimization.candidate.nodes).toEqual([{ name: 'resolver', agent: 'resolver', pinned: true }]);
});

test('a graph that fails every request ends with the cause', async () => {
  const { start, sim } = await createOptimizerFixture();
  sim.configure({ rules: [{ contains: 'Plan.', action: 'truncate' }] });
  await expect(start().result).rejects.toMatchObject({ reason: 'Truncated' });
});

test.each([
  ['TooFewQuestions', { rows: createQuestionRows(19) }],
  ['TooFewQuestions', { rows: Array(5).fill(createQuestionRows(10)).flat() }],
  ['TooFewQuestions', { rows: createQuestionRows(159), optimize: { maxQualityDrop: undefined } }],
  ['BudgetTooSmall', { optimize: { budget: { tokens: 1000 } } }],
  ['InvalidTemplate', { optimize: { query: '{{ nothing }}' } }],
  ['InvalidTemplate', { optimize: { score: { template: 't', pass: 'output' } }, templates: { t: { prompt: 'Hi' } } }],
  ['InvalidQuestion', { rows: [...createQuestionRows(60), { question: 'Why?', answer: 'Because.' }] }],
  ['InvalidGraph', { graph: { nodes: [] } }],
  ['InvalidGraph', { graph: { nodes: [{ name: 'a', agent: 'resolver', after: ['a'] }] } }],
])('%s is reported before any request', async (reason, options) => {
  const { start, sim } = await createOptimizerFixture(options);
  await expect(start().result).rejects.toMatchObject({ reason });
  expect(sim.stats().requests).toBe(0);
});
