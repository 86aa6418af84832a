import { expect, test } from '@jest/globals';
import { getServedWorkflow } from '../agents/workflow/workflow.ts';
import { KINDS } from '../api/v1alpha1/kinds.ts';
import { readLedger, writeLedger } from '../store/run-records.ts';
import { createLocalFixture, createNumberedRows, createOutputSpec, waitUntil } from '../testing/local-fixture.ts';
import { createScriptedPlanner, ONE_ROUND, STAGE } from '../testing/scripted-planner.ts';
import { createSlowChain } from '../testing/slow-chain.ts';

const model = { pricing: { input: 2, output: 7 }, parameters: { max_tokens: 100 } };
const output = createOutputSpec({ answer: { type: 'string' } });
const createJob = (overrides) => ({
  id: 'run',
  model,
  data: { rows: createNumberedRows(10) },
  templates: { first: { prompt: 'First {{ text }}', output, retries: 1 }, second: { prompt: 'Second {{ answer }}' } },
  steps: [
    { name: 'first', template: 'first', forEach: 'rows' },
    { name: 'second', template: 'second', forEach: 'first' },
  ],
  outputs: [{ name: 'out' }],
  ...overrides,
});
const createPlannedJob = (overrides) => ({
  id: 'run',
  model,
  data: { rows: createNumberedRows(5) },
  task: { prompt: 'Answer each row.', manager: 'boss', models: ['m'], tables: ['rows'] },
  outputs: [{ name: 'out', contract: { rowsMatch: 'rows' } }],
  ...overrides,
});
const listCalls = (parts) => parts.map(({ name, usage }) => [name, usage.calls]);

function expectPartsToAddUp({ usage, unconfirmed, steps, manager, otherUsage, models }) {
  const expectSum = (parts, total) => {
    for (const [field, value] of Object.entries(total))
      expect(parts.reduce((sum, part) => sum + (part?.[field] ?? 0), 0)).toBeCloseTo(value, 8);
  };
  expectSum([...steps.map((step) => step.usage), manager?.usage, otherUsage], usage);
  expectSum(
    models.map((entry) => entry.usage),
    usage,
  );
  expectSum(
    models.map((entry) => entry.unconfirmed),
    unconfirmed,
  );
}

/** Runs `job` until its budget of `subtaskCount` subtasks is spent, and stops it. */
async function runPartly({ start }, job, subtaskCount) {
  const { run } = await start({ ...job, budget: { subtasks: subtaskCount } });
  await waitUntil(() => run.getState().stall);
  await run.stop();
  return run.getState().progress;
}

test("a step's usage includes its failed attempts and failed rows, as the endpoint bills them", async () => {
  const rules = [
    { contains: 'First row <1>', action: 'offSchema', times: 1 },
    { contains: 'First row <2>', action: 'offSchema' },
  ];
  const { run, sim } = await createLocalFixture({ rules });
  const { progress } = await run(createJob({ tolerateFailures: 5 }));
  expect(listCalls(progress.steps)).toEqual([
    ['first', 12],
    ['second', 9],
  ]);
  const { promptTokens, completionTokens } = sim.stats();
  const cost = expect.closeTo((2 * promptTokens + 7 * completionTokens) / 1e6, 9);
  expect(progress.models).toMatchObject([
    { name: 'm', usage: { inputTokens: promptTokens, outputTokens: completionTokens, cost } },
  ]);
  expect(progress.otherUsage).toBeUndefined();
  expectPartsToAddUp(progress);
});

test('a cached response adds no usage, and a response without usage is unconfirmed', async () => {
  const { run } = await createLocalFixture({ rules: [{ contains: 'Second', action: 'noUsage', times: 1 }] });
  const { progress } = await run(createJob());
  expect(progress.models[0].unconfirmed.tokens).toBeGreaterThan(100);
  expectPartsToAddUp(progress);
  const rerun = (await run(createJob({ id: 'other' }))).progress;
  expect([listCalls(rerun.steps), rerun.models]).toEqual([
    [
      ['first', 0],
      ['second', 0],
    ],
    [],
  ]);
});

test("a step's usage includes every node of its graph", async () => {
  const { run } = await createLocalFixture();
  const graph = KINDS.WorkflowGraph.spec.parse({ ...createSlowChain(), model: 'm', optimize: undefined });
  const job = createJob({ workflows: { graph: getServedWorkflow(graph) } });
  job.templates.second.workflowGraph = 'graph';
  const { progress } = await run(job);
  expect(listCalls(progress.steps)).toEqual([
    ['first', 10],
    ['second', 30],
  ]);
  expectPartsToAddUp(progress);
});

test('the breakdown survives a restart', async () => {
  const fixture = await createLocalFixture();
  await runPartly(fixture, createJob(), 6);
  const { progress } = await fixture.run(createJob());
  expect(listCalls(progress.steps)).toEqual([
    ['first', 10],
    ['second', 10],
  ]);
  expectPartsToAddUp(progress);
});

test('the usage in a ledger without a breakdown goes to otherUsage and to the only Model', async () => {
  const fixture = await createLocalFixture();
  const before = await runPartly(fixture, createJob(), 6);
  const { steps: _steps, models: _models, ...totals } = await readLedger(fixture.store, 'job', 'run');
  await writeLedger(fixture.store, 'job', 'run', totals);
  const { progress } = await fixture.run(createJob());
  expect(progress.otherUsage).toEqual({ ...before.usage, cost: expect.closeTo(before.usage.cost, 9) });
  expect(listCalls(progress.models)).toEqual([['m', 20]]);
  expectPartsToAddUp(progress);
});

test('a planned job reports the manager model apart, and steps by index', async () => {
  const { run } = await createLocalFixture({ respond: createScriptedPlanner([ONE_ROUND]) });
  const { progress } = await run(createPlannedJob());
  expect([listCalls(progress.steps), progress.manager.usage.calls]).toEqual([[['step-1', 5]], 4]);
  expect(listCalls(progress.models)).toEqual([
    ['boss', 4],
    ['m', 5],
  ]);
  expect(JSON.stringify(progress)).not.toContain(STAGE[1].name);
  expectPartsToAddUp(progress);
});

test("a stall does not quote a planned step's name", async () => {
  const respond = createScriptedPlanner([ONE_ROUND], ({ messages }) =>
    messages.some(({ content }) => /<(0|100|200)>/.test(content)) ? undefined : 'not JSON',
  );
  const { start } = await createLocalFixture({ respond });
  const { run } = await start(createPlannedJob({ data: { rows: createNumberedRows(300) } }));
  await waitUntil(() => run.getState().stall);
  expect(run.getState().stall.message).toContain('of step "step-1" failed');
  await run.stop();
});

test('the budget that a crashed run had reserved has no Model if the run has several', async () => {
  const { run, store } = await createLocalFixture({ respond: createScriptedPlanner([ONE_ROUND]) });
  const usage = { calls: 0, inputTokens: 0, outputTokens: 0, cost: 0 };
  const unconfirmed = { tokens: 500, cost: 0.5 };
  await writeLedger(store, 'job', 'run', { version: 1, usage, unconfirmed, subtasks: 0, steps: [], models: [] });
  const { progress } = await run(createPlannedJob());
  expect(progress.models[0]).toEqual({ usage, unconfirmed });
  expectPartsToAddUp(progress);
});
