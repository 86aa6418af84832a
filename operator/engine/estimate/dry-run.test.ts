import { describe, expect, test } from '@jest/globals';
import { getServedWorkflow } from '../../agents/workflow/workflow.ts';
import { KINDS } from '../../api/v1alpha1/kinds.ts';
import { createLocalFixture, createNumberedRows, createOutputSpec } from '../../testing/local-fixture.ts';
import { createRunSnapshot } from '../snapshot.ts';
import { estimateRun } from './dry-run.ts';

const pricing = { input: 10, cachedInput: 1, output: 30 };
const model = { parameters: { max_tokens: 50 }, pricing };
const templates = {
  echo: { prompt: '{{ text }}' },
  reply: { prompt: 'Reply to {{ text }}' },
  check: { prompt: 'Check {{ first }}' },
  combine: { prompt: '{% for row in rows %}{{ row.text }}{% endfor %}' },
  list: {
    prompt: '{{ text }}',
    output: createOutputSpec({ items: { anyOf: [{ type: 'array', items: { type: 'integer' } }, { type: 'null' }] } }),
  },
};
const first = { name: 'first', template: 'echo', forEach: 'rows' };
const createLastStep = (forEach, overrides) => ({ name: 'last', template: 'reply', forEach, ...overrides });
const createSqlSteps = (sql) => [first, { name: 'kept', sql }, createLastStep('kept')];
const createJob = (steps, overrides) => ({
  data: { rows: createNumberedRows(20) },
  templates,
  model,
  steps,
  ...overrides,
});

async function estimateJob({ store, tables, sim, dir }, { data, templates, model, workflows, ...job }) {
  const spec = createRunSnapshot('job', 'estimate', KINDS.AgentJob.spec.parse(job), {
    models: { m: KINDS.Model.spec.parse({ baseURL: sim.url, model: 'sim', ...model }) },
    templates: Object.fromEntries(
      Object.entries(templates).map(([name, template]) => [
        name,
        KINDS.SubtaskTemplate.spec.parse({ model: template.workflowGraph ? undefined : 'm', ...template }),
      ]),
    ),
    tables: { rows: await tables.loadRows(data.rows) },
    workflows,
  });
  return estimateRun(spec, store, dir, { budget: job.budget, serviceTier: job.serviceTier });
}

describe('a dry run', () => {
  const agents = [{ name: 'agent', system: 'Help.' }];
  const graph = { model: 'm', agents, nodes: [{ name: 'node', agent: 'agent' }], exit: { agent: 'agent' } };

  test.each([
    ['a later step that reads only input columns', createJob([first, createLastStep('first')]), 40],
    ['a step after SQL over a table', createJob([{ name: 'few', sql: 'FROM rows LIMIT 3' }, createLastStep('few')]), 3],
    ['no max_tokens under a budget', createJob([first], { model: { pricing }, budget: { cost: 100 } }), 20],
  ])('bounds %s', async (_, job, requestCount) => {
    const fixture = await createLocalFixture();
    const { worstCaseUsage } = await estimateJob(fixture, job);
    expect(fixture.sim.stats().requests).toBe(0);
    const { usage } = (await fixture.run(job)).progress;
    expect([worstCaseUsage.calls, usage.calls]).toEqual([requestCount, requestCount]);
    for (const field of ['inputTokens', 'outputTokens', 'cost'])
      expect(worstCaseUsage[field]).toBeGreaterThan(usage[field]);
  });

  test.each([
    [
      'a filter on responses',
      createJob(createSqlSteps("FROM first WHERE first = 'a'")),
      40,
      /number of subtasks.*"first"/,
    ],
    [
      'a cast of responses',
      createJob(createSqlSteps('SELECT text, first::INT AS n FROM first')),
      40,
      /number of subtasks/,
    ],
    ['random SQL', createJob([{ name: 'few', sql: 'FROM rows USING SAMPLE 3' }, createLastStep('few')]), 3, /"few"/],
    [
      'explode',
      createJob([{ ...first, template: 'list', explode: 'items' }, createLastStep('first')]),
      40,
      /number of subtasks/,
    ],
    [
      'a prompt built from a response',
      createJob([first, createLastStep('first', { template: 'check' })]),
      40,
      /its prompts/,
    ],
    [
      'a group on a response',
      createJob([first, createLastStep('first', { template: 'combine', groupBy: ['first'] })]),
      40,
      /number of subtasks/,
    ],
    [
      'a tree',
      createJob([{ name: 'text', template: 'combine', forEach: 'rows', groupBy: [], oversize: 'Tree' }], {
        model: { ...model, contextWindow: 8000 },
      }),
      1,
      /Tree/,
    ],
    ['no max_tokens', createJob([first], { model: { pricing } }), 20, /max_tokens/],
    [
      'a graph',
      createJob([first], {
        templates: { echo: { workflowGraph: 'graph', prompt: '{{ text }}' } },
        workflows: { graph: getServedWorkflow(KINDS.WorkflowGraph.spec.parse(graph)) },
      }),
      40,
      /WorkflowGraph/,
    ],
  ])('counts every step but states no bound for %s', async (_, job, requestCount, expectedReason) => {
    const { estimatedUsage, worstCaseUsage, steps, failures } = await estimateJob(await createLocalFixture(), job);
    expect([estimatedUsage.calls, worstCaseUsage, failures]).toEqual([requestCount, undefined, []]);
    expect(steps.at(-1).unboundedReason).toMatch(expectedReason);
  });

  test('bounds the steps after SQL once the responses that it reads are cached', async () => {
    const fixture = await createLocalFixture({
      respond: ({ messages }) => (messages.at(-1).content.includes('<1') ? 'a' : 'b'),
    });
    await fixture.run(createJob([first]));
    const { worstCaseUsage } = await estimateJob(fixture, createJob(createSqlSteps("FROM first WHERE first = 'a'")));
    expect(worstCaseUsage.calls).toBe(11);
  });
});

describe('a sample', () => {
  const deterministic = { ...model, parameters: { ...model.parameters, temperature: 0 } };
  const duplicatedRows = Array.from({ length: 300 }, (_, index) => ({ text: `row <${index % 23}>` }));

  test.each([
    ['one step', [first], 23],
    ['a step after SQL', createSqlSteps('FROM first'), 46],
    ['a step that reads the responses', [first, createLastStep('first', { template: 'check' })], 46],
  ])('projects duplicate rows once in %s', async (_, steps, requestCount) => {
    const { run, sim } = await createLocalFixture({ respond: ({ messages }) => `About ${messages.at(-1).content}` });
    const job = createJob(steps, { data: { rows: duplicatedRows }, model: deterministic });
    const { projected, usage } = (await run({ ...job, sample: 5 })).progress;
    const remaining = (await run(job)).progress.usage;
    expect(sim.stats().requests).toBe(requestCount);
    expect(Math.abs(projected.calls - requestCount)).toBeLessThanOrEqual(1);
    expect(projected.cost / (usage.cost + remaining.cost)).toBeCloseTo(1, 1);
  });

  test('does not project the responses that are cached', async () => {
    const { run } = await createLocalFixture();
    await run(createJob([first], { data: { rows: createNumberedRows(15) } }));
    expect((await run(createJob([first], { sample: 2 }))).progress.projected.calls).toBe(5);
  });

  test.each([
    ['reads after a first write', (index) => (index ? { cached: 900 } : { cacheWrite: 900 }), 0.01255 + 99 * 0.0022],
    ['writes without reads', () => ({ cacheWrite: 1000 }), 100 * 0.0128],
  ])('prices prompt cache %s', async (_, getCacheTokens, expectedCost) => {
    const { run } = await createLocalFixture();
    let requestCount = 0;
    const executor = () => ({
      close() {},
      async execute(_subtask, limiter) {
        const permit = await limiter.acquire({ model: 'm', maxPromptTokens: 1000 });
        const tokens = { input: 1000, output: 10, cached: 0, ...getCacheTokens(requestCount++) };
        permit.settle({ billed: tokens });
        return { text: 'a', tokens };
      },
    });
    const rows = Array.from({ length: 100 }, (_, index) => ({ text: `row ${100 + index}` }));
    const { progress } = await run(createJob([first], { data: { rows }, sample: 5, host: { executor } }));
    expect(progress.projected.cost).toBeCloseTo(expectedCost, 6);
  });
});

describe('packing, prompt caching and service tiers', () => {
  const simOptions = { strict: true, promptCache: 'breakpoints', models: { '*': { prices: pricing } } };
  const classify = {
    system: 'Classify the text. '.repeat(330),
    prompt: '{{ text }}',
    output: createOutputSpec({ label: { enum: ['yes', 'no'] } }),
  };
  const createClassifyJob = (step, overrides) =>
    createJob([{ ...first, ...step }], {
      data: { rows: createNumberedRows(200).map((row) => ({ ...row, team: row.id % 4 })) },
      templates: { echo: classify },
      model: { pricing, protocol: 'Responses', parameters: { max_tokens: 1000 } },
      ...overrides,
    });
  const findSaving = ({ savings }, name) => savings.find(({ feature }) => feature === name);
  const byTeam = { templates: { echo: { ...classify, system: `{{ team }} ${classify.system}` } } };

  test.each([
    ['single rows', createClassifyJob()],
    ['packs', createClassifyJob({ rowsPerRequest: 25 })],
    ['packs by system prompt', createClassifyJob({ rowsPerRequest: 10 }, byTeam)],
    ['packs of replicas', createClassifyJob({ rowsPerRequest: 40, replicas: 2 })],
  ])('are estimated for %s within 10%% of the bill, and bounded', async (_, job) => {
    const fixture = await createLocalFixture(simOptions);
    const { estimatedUsage, worstCaseUsage } = await estimateJob(fixture, job);
    const { usage } = (await fixture.run(job)).progress;
    expect(estimatedUsage.calls).toBe(usage.calls);
    expect(Math.abs(estimatedUsage.cost / fixture.sim.stats().cost - 1)).toBeLessThan(0.1);
    expect(worstCaseUsage.cost).toBeGreaterThan(usage.cost);
  });

  test('project full packs from a sample that fills none', async () => {
    const { run, sim } = await createLocalFixture(simOptions);
    const job = createClassifyJob({ rowsPerRequest: 28 });
    const { projected } = (await run({ ...job, sample: 4 })).progress;
    await run(job);
    expect(projected.calls).toBe(sim.stats().requests);
    expect(Math.abs(projected.cost / sim.stats().cost - 1)).toBeLessThan(0.1);
    expect(findSaving(projected, 'Packing')).toMatchObject({ applied: true });
  });

  test('project the batch price from a sample at the standard tier', async () => {
    const { run, sim } = await createLocalFixture();
    const job = createJob([first], {
      data: { rows: Array(100).fill({ text: 'row' }) },
      serviceTier: 'Batch',
      sample: 4,
    });
    const { projected, usage } = (await run(job)).progress;
    expect(sim.stats().byTier.batch?.billedRequests ?? 0).toBe(0);
    expect(projected.cost).toBeCloseTo(usage.cost * (1 + 24 / 2), 6);
  });

  test('state a possible saving as the difference that applying it makes', async () => {
    const fixture = await createLocalFixture();
    const plain = await estimateJob(fixture, createClassifyJob());
    const variants = {
      Packing: createClassifyJob({ rowsPerRequest: 25 }),
      ServiceTier: createClassifyJob({}, { serviceTier: 'Batch' }),
    };
    for (const [feature, job] of Object.entries(variants)) {
      const estimate = await estimateJob(fixture, job);
      const cost = expect.closeTo(plain.estimatedUsage.cost - estimate.estimatedUsage.cost, 6);
      expect(estimate.estimatedUsage.cost).toBeLessThan(0.6 * plain.estimatedUsage.cost);
      expect(findSaving(plain, feature)).toMatchObject({ applied: false, cost });
      expect(findSaving(estimate, feature)).toMatchObject({ applied: true, cost });
    }
  });

  test('list the candidates of optimize, and then assume the plan that has passed', async () => {
    const fixture = await createLocalFixture({ respond: () => '{"label":"yes"}' });
    const createOptimizedJob = (rowCount) =>
      createClassifyJob({ optimize: { minAgreement: 0.8 } }, { data: { rows: createNumberedRows(rowCount) } });
    const before = await estimateJob(fixture, createOptimizedJob(1000));
    expect(before.steps[0].candidates.map(({ name, usage }) => [name, usage.calls])).toEqual([
      ['m/25', 40],
      ['m/5', 200],
    ]);
    expect([before.estimatedUsage.calls, fixture.sim.stats().requests]).toEqual([1000, 0]);
    expect(findSaving(before, 'CheaperPlan')).toMatchObject({ applied: false });

    await fixture.run(createOptimizedJob(1000));
    const after = await estimateJob(fixture, createOptimizedJob(1100));
    expect(after.steps[0]).toMatchObject({ plan: 'm/25', reused: 1000, estimatedUsage: { calls: 4 } });
    expect(findSaving(after, 'CheaperPlan')).toMatchObject({ applied: true });
  });

  test('are not promised for long rows, or for a provider that a sample shows not to cache', async () => {
    const { run } = await createLocalFixture();
    const rows = createNumberedRows(20).map(({ id }) => ({ text: `${id} ${'word '.repeat(15_000)}` }));
    const overrides = { data: { rows }, sample: 5, model: { pricing } };
    const { projected } = (await run(createClassifyJob({}, overrides))).progress;
    expect(projected.savings.map(({ feature }) => feature)).toEqual(['ServiceTier']);
  });
});
