import { describe, expect, test } from '@jest/globals';
import { estimateRun } from '../../engine/estimate/dry-run.ts';
import { formatOptimizations } from '../../local/format-optimization.ts';
import { createLocalFixture, createOutputSpec, waitUntil } from '../../testing/local-fixture.ts';

const PRICES = { large: { input: 2, output: 10 }, small: { input: 0.1, output: 0.5 } };
const MODELS = Object.fromEntries(Object.entries(PRICES).map(([name, pricing]) => [name, { model: name, pricing }]));
const LABEL = { enum: ['even', 'odd'] };
const createRows = (count) => Array.from({ length: count }, (_, id) => ({ id }));
const getLabel = (id) => (id % 2 ? 'odd' : 'even');
const getOptimization = (result) => result.progress.steps.find(({ name }) => name === 'labels').optimization;

/** `getOutput(id, model, position)` can override the response for a row. */
async function createOptimizeFixture(getOutput = () => undefined) {
  const calls = [];
  const fixture = await createLocalFixture({
    log: false,
    models: Object.fromEntries(Object.entries(PRICES).map(([name, prices]) => [name, { prices }])),
    respond: ({ model, messages }, position) => {
      const prompt = messages.find(({ role }) => role === 'user').content;
      const id = Number(/\d+/.exec(prompt)[0]);
      calls.push({ id, model, isPacked: Boolean(position) });
      return JSON.stringify(getOutput(id, model, position, prompt) ?? { label: getLabel(id) });
    },
  });
  const createJob = ({ rowCount = 400, optimize, step, template, ...job } = {}) => ({
    data: { rows: createRows(rowCount) },
    models: MODELS,
    templates: {
      label: {
        model: 'large',
        system: 'Say whether it is even. '.repeat(40),
        prompt: 'Row {{ id }}',
        output: createOutputSpec({ label: LABEL }),
        ...template,
      },
    },
    steps: [
      {
        name: 'labels',
        template: 'label',
        forEach: 'rows',
        optimize: { minAgreement: 0.9, models: ['small'], ...optimize },
        ...step,
      },
    ],
    ...job,
  });
  return {
    ...fixture,
    calls,
    createJob,
    runJob: (options) => fixture.run(createJob(options)),
    readLabels: (result) => fixture.read(result.steps.labels.table),
    listReferenceIds: () => calls.filter(({ model, isPacked }) => model === 'large' && !isPacked).map(({ id }) => id),
  };
}

const flipLabel = (id) => ({ label: getLabel(id + 1) });

test('a plan that agrees runs the other rows, and sampled rows keep their reference output', async () => {
  const fixture = await createOptimizeFixture((id, model) =>
    model === 'small' && id % 50 === 0 ? flipLabel(id) : undefined,
  );
  const result = await fixture.runJob();
  const rows = await fixture.readLabels(result);
  const referenceRows = rows.filter((row) => row.labels_plan === 'reference');
  const optimization = getOptimization(result);
  expect(rows.map(({ id }) => id)).toEqual(createRows(400).map(({ id }) => id));
  expect(referenceRows.map(({ id }) => id)).toEqual(fixture.listReferenceIds().sort((a, b) => a - b));
  expect(rows.filter(({ id, label }) => label !== getLabel(id))).toEqual(
    rows.filter((row) => row.id % 50 === 0 && row.labels_plan === 'small/25'),
  );
  expect(optimization).toMatchObject({ outcome: 'Passed', plan: 'small/25', planRows: 400 - referenceRows.length });
  expect(optimization.classes.map(({ name }) => name).sort()).toEqual(['label=even', 'label=odd']);
  expect(result.progress).toMatchObject({ succeeded: 400, total: 400, reused: 0 });
  const referenceBill = (optimization.referencePrice * 400) / 1000;
  expect(optimization.saving / (referenceBill - fixture.sim.stats().cost)).toBeCloseTo(1, 1);
  expect(formatOptimizations(result.progress).join('\n')).toMatch(
    /agrees with the reference.*If whole packs fail, the bound is [\d.]+%[^]*small\/25.*Passed[^]*saving/,
  );
});

test('a Model that fails at large packs passes at a smaller size', async () => {
  const fixture = await createOptimizeFixture((id, _model, position) =>
    position?.index > 9 ? flipLabel(id) : undefined,
  );
  const { plan, candidates } = getOptimization(await fixture.runJob());
  expect([plan, candidates[0].name, candidates[0].outcome]).toEqual(['small/5', 'small/25', 'BelowTarget']);
});

test('a refusal adds at most 10% to the bill, and is not tested again on a similar table', async () => {
  const fixture = await createOptimizeFixture((id, model, position) =>
    (model === 'small' || position) && id % 7 === 0 ? flipLabel(id) : undefined,
  );
  const result = await fixture.runJob();
  const { outcome, referencePrice } = getOptimization(result);
  expect(outcome).toBe('Refused');
  expect(
    (await fixture.readLabels(result)).filter(
      (row) => row.labels_plan !== 'reference' || row.label !== getLabel(row.id),
    ),
  ).toEqual([]);
  expect(fixture.sim.stats().cost).toBeLessThan((1.1 * referencePrice * 400) / 1000);
  fixture.calls.length = 0;
  await fixture.runJob({ rowCount: 600 });
  expect([fixture.calls.length, fixture.listReferenceIds().length]).toEqual([200, 200]);
});

test('a Model whose every output is invalid is refused without stalling the job', async () => {
  const fixture = await createOptimizeFixture((_id, model) => (model === 'small' ? { label: 'neither' } : undefined));
  const result = await fixture.runJob({ rowCount: 1000 });
  expect([result.succeeded, getOptimization(result).plan]).toEqual([true, 'large/25']);
});

test.each([
  ['TooFewRows', { rowCount: 10 }],
  ['TooFewRows', { rowCount: 70 }],
  [
    'NoSaving',
    {
      rowCount: 100,
      template: { system: undefined, prompt: `{{ id }} ${'long '.repeat(900)}` },
      optimize: { models: [] },
    },
  ],
  [undefined, { sample: 20 }],
])('outcome %s sends only reference requests', async (expected, options) => {
  const fixture = await createOptimizeFixture();
  const result = await fixture.runJob(options);
  expect(getOptimization(result)?.outcome).toBe(expected);
  expect(fixture.calls.length).toBe(options.rowCount ?? options.sample);
  expect((await fixture.readLabels(result)).every((row) => row.labels_plan === 'reference')).toBe(true);
});

test('without pricing, pack sizes are ranked by tokens', async () => {
  const fixture = await createOptimizeFixture();
  const result = await fixture.runJob({
    rowCount: 600,
    models: { large: { model: 'large' } },
    optimize: { models: [] },
  });
  expect(getOptimization(result)).toMatchObject({ plan: 'large/25', unit: 'Tokens' });
});

test('later runs reuse the plan, audit new rows, and return to the reference on drift', async () => {
  const fixture = await createOptimizeFixture((id, model) =>
    model === 'small' && id >= 800 && id % 3 === 0 ? flipLabel(id) : undefined,
  );
  const runWithRows = async (rowCount, optimize) => {
    fixture.calls.length = 0;
    const result = await fixture.runJob({ rowCount, optimize });
    return { ...getOptimization(result), rows: await fixture.readLabels(result) };
  };
  const first = await runWithRows(400);
  expect(await runWithRows(400)).toMatchObject({ outcome: 'Reused', rows: first.rows });
  expect(fixture.calls).toEqual([]);

  expect(await runWithRows(800)).toMatchObject({ outcome: 'Reused', audit: { newRows: 400, rows: 25, agreeing: 25 } });
  expect([fixture.listReferenceIds().length, fixture.calls.every(({ id }) => id >= 400)]).toEqual([25, true]);

  const drifted = await runWithRows(1000);
  expect(drifted.outcome).toBe('Drifted');
  expect(drifted.rows.filter(({ id, label }) => label !== getLabel(id))).toEqual([]);
  expect(fixture.calls.every(({ id }) => id >= 800)).toBe(true);
  expect((await runWithRows(1050)).outcome).toBe('Drifted');
  expect([fixture.calls.length, fixture.listReferenceIds().length]).toEqual([50, 50]);
  expect((await runWithRows(1050, { runId: '2' })).outcome).not.toBe('Drifted');
});

test('a Model that rejects every request is reported with the reason', async () => {
  const fixture = await createOptimizeFixture();
  fixture.sim.configure({ rules: [{ model: 'small', contains: 'Row', action: 'echoError' }] });
  const result = await fixture.runJob({ rowCount: 600 });
  const { message, candidates } = getOptimization(result);
  expect(candidates[0]).toMatchObject({ name: 'small/25', failure: { reason: 'BadRequest', count: 25 } });
  expect(message).toContain('Plan small/25 failed on all 25 sampled rows with BadRequest.');
  expect(formatOptimizations(result.progress).join('\n')).toMatch(/BelowTarget.*, 25 failed with BadRequest/);
});

test('an edit of max_tokens or a lower target keeps the decision, and a new test counts its references', async () => {
  const fixture = await createOptimizeFixture();
  const runEdited = async (optimize, parameters) => {
    fixture.sim.reset();
    return getOptimization(await fixture.runJob({ optimize, template: { parameters } }));
  };
  await runEdited({}, { max_tokens: 32 });
  for (const optimize of [{}, { minAgreement: 0.8 }, {}, { confidence: 0.9 }]) {
    expect((await runEdited(optimize, { max_tokens: 64 })).outcome).toBe('Reused');
    expect(fixture.sim.stats().requests).toBe(0);
  }
  const { outcome, testPrice } = await runEdited({ minAgreement: 0.96, confidence: 0.9 });
  expect(outcome).toBe('Passed');
  expect(testPrice / fixture.sim.stats().byModel.large.cost).toBeGreaterThanOrEqual(1);
  expect((await runEdited({ minAgreement: 0.96, confidence: 0.9 }, { temperature: 1 })).outcome).not.toBe('Reused');
});

test('a dry run counts the outputs of the stored plan as cached', async () => {
  const fixture = await createOptimizeFixture();
  let spec;
  await fixture.runJob({ host: { executor: (runSpec) => void (spec = runSpec) } });
  const { steps } = await estimateRun(spec, fixture.store, fixture.dir);
  expect([steps[0].reused, steps[0].estimatedUsage.calls]).toEqual([400, 0]);
});

test.each([
  ['test', 0],
  ['audit', 400],
])(
  'a run that its budget stops during the %s resumes with the same sample and decision',
  async (_, earlierRowCount) => {
    const runToEnd = async (isInterrupted) => {
      const fixture = await createOptimizeFixture();
      if (earlierRowCount) await fixture.runJob({ rowCount: earlierRowCount });
      const job = fixture.createJob({ id: 'resumed', rowCount: earlierRowCount + 400 });
      if (isInterrupted) {
        const { run } = await fixture.start({ ...job, budget: { subtasks: 30 } });
        await waitUntil(() => run.getState().stall?.reason === 'BudgetExhausted');
        expect(run.getState().progress.steps[0].optimization.outcome).toBe('Testing');
        await run.stop();
      }
      const result = await fixture.run(job);
      const { outcome, plan, audit, message } = getOptimization(result);
      return { outcome, plan, audit, message, rows: await fixture.readLabels(result), callCount: fixture.calls.length };
    };
    expect(await runToEnd(true)).toEqual(await runToEnd(false));
  },
);

test('it reads an earlier step with failed rows, with replicas and explode, and feeds a group', async () => {
  const fixture = await createOptimizeFixture((id, model, _position, prompt) => {
    if (!prompt.startsWith('Row')) return undefined;
    return model === 'small' && id === 7 ? { tags: 'invalid' } : { tags: [getLabel(id), 'even'] };
  });
  const job = fixture.createJob({
    rowCount: 200,
    template: { output: createOutputSpec({ tags: { type: 'array', items: LABEL } }) },
    step: { forEach: 'first', replicas: 2, explode: 'tags', failedInputs: 'Skip' },
    tolerateFailures: 1,
  });
  const result = await fixture.run({
    ...job,
    templates: {
      ...job.templates,
      first: { model: 'small', prompt: 'First {{ id | times: id | divided_by: id }}' },
      count: { model: 'small', prompt: 'Count {{ rows.size }}' },
    },
    steps: [
      { name: 'first', template: 'first', forEach: 'rows' },
      ...job.steps,
      { name: 'counts', template: 'count', forEach: 'labels', groupBy: ['replica'] },
    ],
  });
  const rows = await fixture.readLabels(result);
  expect([result.succeeded, getOptimization(result).outcome, rows.length]).toEqual([true, 'Passed', 199 * 4]);
  expect(rows.filter(({ id }) => id === 7).map((row) => row.labels_plan)).toEqual(Array(4).fill('reference'));
  expect(rows.every((row) => row.labels_plan)).toBe(true);
  expect(fixture.calls.filter(({ id }) => id === 199 * 2)).toHaveLength(2);
});

test('in the Batch tier the test waits for batches, between an earlier and a later step, and an audit does not', async () => {
  const fixture = await createOptimizeFixture();
  const runWithRows = (rowCount) => {
    const job = fixture.createJob({ rowCount, serviceTier: 'Batch', step: { forEach: 'first' } });
    const templates = { ...job.templates, note: { model: 'small', prompt: 'Note {{ id }}' } };
    const createNoteStep = (name, forEach) => ({ name, template: 'note', forEach });
    return fixture.run({
      ...job,
      templates,
      steps: [createNoteStep('first', 'rows'), ...job.steps, createNoteStep('last', 'labels')],
    });
  };
  const result = await runWithRows(200);
  expect([getOptimization(result).plan, result.steps.last.table.rows]).toEqual(['small/25', 200]);
  expect(Object.keys(fixture.sim.stats().byTier)).toEqual(['batch']);
  expect(new Set(fixture.listReferenceIds()).size).toBe(fixture.listReferenceIds().length);
  expect(getOptimization(await runWithRows(300))).toMatchObject({
    outcome: 'Reused',
    audit: { newRows: 100, rows: 25 },
  });
  expect(fixture.sim.stats().byTier.standard.billedRequests).toBe(26);
});

describe('with fallbackModels', () => {
  const REFUSED_IDS = createRows(400).flatMap(({ id }) => (id % 40 === 3 ? id : []));

  test.each([
    ['small/25', 'Standard', ['small']],
    ['large/25', 'Standard', []],
    ['small/25', 'Batch', ['small']],
  ])('plan %s in the %s tier sends a refused row alone to each Model once', async (plan, serviceTier, models) => {
    const fixture = await createOptimizeFixture();
    const createRules = (model) => REFUSED_IDS.map((id) => ({ model, action: 'refuse', contains: `Row <${id}>` }));
    fixture.sim.configure({ rules: ['large', 'small'].flatMap(createRules) });
    const job = fixture.createJob({
      serviceTier,
      models: { ...MODELS, spare: { model: 'spare', pricing: PRICES.large } },
      template: { prompt: 'Row <{{ id }}>', fallbackModels: ['spare'] },
      optimize: { minAgreement: 0.7, models },
    });
    const result = await fixture.run(job);
    const rows = await fixture.readLabels(result);
    expect(getOptimization(result).plan).toBe(plan);
    expect(rows.filter((row) => row.labels_model === 'spare').map(({ id }) => id)).toEqual(REFUSED_IDS);
    expect(Object.keys(fixture.sim.stats().timesBilled)).toEqual(['1']);

    fixture.sim.reset();
    expect(await fixture.readLabels(await fixture.run(job))).toEqual(rows);
    expect(fixture.sim.stats().billedRequests).toBe(0);
  });
});

describe('free text', () => {
  const template = { output: createOutputSpec({ label: LABEL, note: { type: 'string' } }) };
  const getOutput = (isJudgedEqual) => (id, model, position, prompt) =>
    prompt.startsWith('## Question')
      ? { agrees: isJudgedEqual }
      : { label: getLabel(id), note: `private ${model} ${position?.rowCount}` };

  test.each([
    [{ fields: ['label'] }, false, 'Passed'],
    [{ judge: 'small' }, true, 'Passed'],
    [{ judge: 'small' }, false, 'Refused'],
    [{ fields: ['note'], minAgreement: 0.5 }, false, 'Refused'],
  ])('with %j and a judge that says %s, the outcome is %s', async (optimize, isJudgedEqual, expected) => {
    const fixture = await createOptimizeFixture(getOutput(isJudgedEqual));
    const optimization = getOptimization(
      await fixture.runJob({ template, optimize, rowCount: optimize.minAgreement ? 900 : 300 }),
    );
    expect(optimization.outcome).toBe(expected);
    expect(JSON.stringify(optimization)).not.toContain('private');
  });

  test.each([
    [{ template }, /"note" is free text.*optimize.fields.*optimize.judge/],
    [
      { template: { output: createOutputSpec({ items: { type: 'array', items: template.output.schema } }) } },
      /"items" is free text/,
    ],
    [{ template: { output: undefined } }, /is free text.*output.schema/],
    [{ optimize: { fields: ['lable'] } }, /"lable".*properties are: label/],
    [{ models: { ...MODELS, small: { model: 'small' } } }, /spec.pricing on Model "small"/],
    [{ step: { rowsPerRequest: 5 } }, /optimize excludes/],
    [{ step: { groupBy: [] } }, /optimize excludes/],
  ])('an invalid step is rejected before any request (%#)', async (options, message) => {
    const fixture = await createOptimizeFixture();
    await expect(fixture.runJob(options)).rejects.toThrow(message);
    expect(fixture.calls).toEqual([]);
  });
});
