import { expect, test } from '@jest/globals';
import { Random } from '../../../common/random.ts';
import { estimateRun } from '../../../engine/estimate/dry-run.ts';
import { withPartialResults } from '../../../engine/replay.ts';
import { formatOptimizations } from '../../../local/format-optimization.ts';
import { createLocalFixture, createOutputSpec, waitUntil } from '../../../testing/local-fixture.ts';

const PRICES = {
  large: { input: 2, output: 10 },
  small: { input: 0.05, output: 0.25 },
  embed: { input: 0.02, output: 0 },
};
const TOPICS = ['card', 'transfer', 'refund'];
const PLAN = 'embed/classifier';

/** The simulator's embeddings count words. Every 25th row has no word that shows its topic. */
const createRow = (id) => ({ id, text: `${id % 25 ? `${TOPICS[id % 3]} `.repeat(3) : 'hello '}${id}` });
const getTopic = (id) => TOPICS[id % 3];
const getOptimization = (result) => result.progress.steps[0].optimization;

async function createClassifierFixture(getOutput = (id) => ({ topic: getTopic(id) })) {
  const referenceIds = [];
  const fixture = await createLocalFixture({
    log: false,
    models: Object.fromEntries(Object.entries(PRICES).map(([name, prices]) => [name, { prices }])),
    respond: ({ model, messages }, position) => {
      if (model === 'embed') return undefined;
      const id = Number(/\d+/.exec(messages.at(-1).content)[0]);
      if (model === 'large' && !position) referenceIds.push(id);
      // Packs of the reference's Model are wrong, so that they do not compete.
      return JSON.stringify(model === 'large' && position ? { ...getOutput(id), topic: 'card' } : getOutput(id));
    },
  });
  const createJob = ({ rowCount = 1100, optimize, template, models, ...job } = {}) => ({
    data: { rows: Array.from({ length: rowCount }, (_, id) => createRow(id)) },
    models: {
      large: { model: 'large', pricing: PRICES.large, parameters: { temperature: 0 } },
      small: { model: 'small', pricing: PRICES.small },
      embed: { model: 'embed', pricing: PRICES.embed, protocol: 'Embeddings' },
      ...models,
    },
    templates: {
      topic: {
        model: 'large',
        prompt: '{{ text }}',
        output: createOutputSpec({ topic: { enum: TOPICS } }),
        ...template,
      },
    },
    steps: [
      {
        name: 'topics',
        template: 'topic',
        forEach: 'rows',
        optimize: { minAgreement: 0.9, embeddingModel: 'embed', ...optimize },
      },
    ],
    ...job,
  });
  return {
    ...fixture,
    referenceIds,
    createJob,
    runJob: (options) => fixture.run(createJob(options)),
    readTopics: (result) => fixture.read(result.steps.topics.table),
    countEmbeddingRequests: () => fixture.sim.stats().byModel.embed?.billedRequests ?? 0,
  };
}

test('a classifier is trained and tested on different rows, and a rerun, a replay and a dry run reuse its outputs', async () => {
  const fixture = await createClassifierFixture();
  const { spec, result: pendingResult } = await fixture.start(fixture.createJob());
  const result = await pendingResult;
  const rows = await fixture.readTopics(result);
  const { outcome, plan, planRows, trainingRows, candidates, saving, referencePrice } = getOptimization(result);
  const referenceRows = rows.filter((row) => row.topics_plan === 'reference');
  expect([outcome, plan, planRows]).toEqual(['Passed', PLAN, 1100 - referenceRows.length]);
  expect(referenceRows.map(({ id }) => id)).toEqual(fixture.referenceIds.toSorted((a, b) => a - b));
  expect(referenceRows.length).toBeGreaterThanOrEqual(trainingRows + candidates.find(({ name }) => name === PLAN).rows);
  expect(planRows).toBeGreaterThan(550);
  // Training labels most of the uninformative rows, and a uniform sample of its size would have a third of them.
  expect(referenceRows.filter(({ id }) => id % 25 === 0).length).toBeGreaterThan(33);
  expect(rows.filter(({ id, topic }) => id % 25 && topic !== getTopic(id))).toEqual([]);
  expect(result.progress).toMatchObject({ succeeded: 1100, reused: 0 });
  expect(saving / (1.1 * referencePrice - fixture.sim.stats().cost)).toBeCloseTo(1, 1);
  expect(formatOptimizations(result.progress).join('\n')).toMatch(/embed\/classifier.*Passed[^]*trained on \d+/);

  const { requests } = fixture.sim.stats();
  expect(await fixture.readTopics(await fixture.runJob())).toEqual(rows);
  expect((await estimateRun(spec, fixture.store, fixture.dir)).estimatedUsage.calls).toBe(0);
  const partialRows = await withPartialResults(spec, [], fixture.store, fixture.dir, async ({ steps }, tables) =>
    (await Array.fromAsync(tables.readRows(steps.topics.table))).flat(),
  );
  expect(partialRows).toEqual(rows);
  expect(fixture.sim.stats().requests).toBe(requests);
});

test('a later run audits the classifier on new rows, and earlier rows keep their outputs after drift', async () => {
  const fixture = await createClassifierFixture((id) => ({ topic: getTopic(id < 1300 ? id : id + 1) }));
  const rows = await fixture.readTopics(await fixture.runJob());
  fixture.referenceIds.length = 0;
  const reusedResult = await fixture.runJob({ rowCount: 1300 });
  expect(getOptimization(reusedResult)).toMatchObject({ outcome: 'Reused', plan: PLAN, audit: { newRows: 200 } });
  expect(Math.min(...fixture.referenceIds)).toBeGreaterThanOrEqual(1100);
  expect(fixture.referenceIds.length).toBeLessThan(100);

  const driftedResult = await fixture.runJob({ rowCount: 1400 });
  const laterRows = await fixture.readTopics(driftedResult);
  expect(getOptimization(driftedResult).outcome).toBe('Drifted');
  expect(laterRows.slice(0, 1100)).toEqual(rows);
  expect(laterRows.slice(1300).filter((row) => row.topics_plan !== 'reference')).toEqual([]);
});

test('a run that restarts during training, or waits for batches, repeats no request and gives the same rows', async () => {
  const batchFixture = await createClassifierFixture();
  const expectedRows = await batchFixture.readTopics(await batchFixture.runJob({ serviceTier: 'Batch' }));
  expect(Object.keys(batchFixture.sim.stats().byTier)).toEqual(['batch']);
  expect(Object.keys(batchFixture.sim.stats().timesBilled)).toEqual(['1']);
  expect(expectedRows.some((row) => row.topics_plan === PLAN)).toBe(true);

  const fixture = await createClassifierFixture();
  const { run } = await fixture.start(fixture.createJob({ id: 'run', budget: { subtasks: 1250 } }));
  await waitUntil(() => run.getState().stall?.reason === 'BudgetExhausted');
  expect(fixture.referenceIds.length).toBeGreaterThan(100);
  expect(run.getState().progress.steps[0].optimization.outcome).toBe('Testing');
  await run.stop();
  expect(await fixture.readTopics(await fixture.runJob({ id: 'run' }))).toEqual(expectedRows);
  expect(Object.keys(fixture.sim.stats().timesBilled)).toEqual(['1']);
});

test('it produces booleans and optional fields, and passes on a row whose output fails an assertion', async () => {
  const fixture = await createClassifierFixture((id) => ({
    topic: id % 50 === 1 ? 'other' : getTopic(id),
    ...(id % 3 && { isUrgent: id % 3 === 1 }),
  }));
  const { schema } = createOutputSpec({ topic: { enum: [...TOPICS, 'other'] } });
  const output = {
    schema: { ...schema, properties: { ...schema.properties, isUrgent: { type: 'boolean' } } },
    assertions: [{ that: 'isOther == false or output.topic == "other"', message: 'Use "other".' }],
  };
  const job = fixture.createJob({ template: { output } });
  for (const row of job.data.rows) row.isOther = row.id % 50 === 1;
  const rows = await fixture.readTopics(await fixture.run(job));
  const classifiedRows = rows.filter((row) => row.topics_plan !== 'reference' && row.id % 25);
  expect(rows.filter(({ topic }) => topic === 'other').length).toBe(22);
  expect(classifiedRows.length).toBeGreaterThan(100);
  expect(classifiedRows.map(({ isUrgent }) => isUrgent)).toEqual(
    classifiedRows.map(({ id }) => [null, true, false][id % 3]),
  );
});

test('outputs that do not depend on the text are refused, and training adds only the embeddings to the bill', async () => {
  const getRandomTopic = (id) => new Random(id).pick(TOPICS);
  const fixture = await createClassifierFixture((id) => ({ topic: getRandomTopic(id) }));
  const result = await fixture.runJob({ optimize: { minAgreement: 0.97 } });
  const { outcome, trainingRows, referencePrice } = getOptimization(result);
  expect(outcome).toBe('Refused');
  // The three rounds that always run, and the calibration.
  expect(trainingRows).toBe(311);
  expect((await fixture.readTopics(result)).filter(({ id, topic }) => topic !== getRandomTopic(id))).toEqual([]);
  expect(fixture.sim.stats().cost).toBeLessThan(1.1 * 1.1 * referencePrice);
});

test.each([
  ['the table is too small', { rowCount: 300 }],
  ['a cheaper Model passes', { optimize: { models: ['small'] } }],
  [
    'embeddings are too expensive',
    { models: { embed: { model: 'embed', protocol: 'Embeddings', pricing: { input: 20, output: 0 } } } },
  ],
])('nothing is embedded or labeled if %s', async (_case, options) => {
  const fixture = await createClassifierFixture();
  const { trainingRows } = getOptimization(await fixture.runJob(options));
  expect([trainingRows, fixture.countEmbeddingRequests()]).toEqual([undefined, 0]);
});

test.each([
  [
    {
      optimize: { fields: ['topic'] },
      template: { output: createOutputSpec({ topic: { enum: TOPICS }, reason: { type: 'string' } }) },
    },
    /cannot produce the output field "reason"/,
  ],
  [{ template: { output: createOutputSpec({ tags: { type: 'array', items: { enum: TOPICS } } }) } }, /field "tags"/],
  [{ template: { output: createOutputSpec({ code: { enum: [...Array(300).keys()] } }) } }, /256 values.*lists 300/],
  [{ template: { output: undefined } }, /needs an output.schema/],
  [{ optimize: { embeddingModel: 'small' } }, /Model "small", which needs "protocol: Embeddings"/],
  [{ models: { embed: { model: 'embed', protocol: 'Embeddings' } } }, /Set spec.pricing on Model "embed"/],
])('an invalid step is rejected before any request (%#)', async (options, expectedMessage) => {
  const fixture = await createClassifierFixture();
  await expect(fixture.runJob({ rowCount: 5, ...options })).rejects.toThrow(expectedMessage);
  expect(fixture.sim.stats().requests).toBe(0);
});
