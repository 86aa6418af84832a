import { expect, test } from '@jest/globals';
import { embedText } from '../../hack/sim/protocols/embeddings.ts';
import { estimateRun } from '../engine/estimate/dry-run.ts';
import { embeddings } from '../llm/embeddings/protocol.ts';
import { decodeVector } from '../llm/embeddings/vector-text.ts';
import { createLocalFixture, createNumberedRows, createOutputSpec } from '../testing/local-fixture.ts';

const PRICES = { input: 2, output: 0 };
const STEP = { name: 'vector', template: 'embed', forEach: 'rows' };

function createJob({ rows = createNumberedRows(300), template, model, steps = [STEP], ...fields } = {}) {
  return {
    data: { rows },
    model: { protocol: 'Embeddings', pricing: PRICES, contextWindow: 64, ...model },
    templates: { embed: { prompt: '{{ text }}', ...template } },
    steps,
    ...fields,
  };
}

test.each(['Standard', 'Flex', 'Batch'])(
  'rows share requests and are cached alone, at the tier %s',
  async (serviceTier) => {
    const { run, read, sim } = await createLocalFixture({ models: { '*': { prices: PRICES } } });
    const { steps, progress } = await run(createJob({ serviceTier, budget: { cost: 1 } }));
    expect(steps.vector.table.columns.at(-1)).toEqual({ name: 'vector', type: 'FLOAT[]' });
    for (const { text, vector } of await read(steps.vector.table))
      expect(JSON.parse(JSON.stringify(vector))).toEqual([...embedText(text)]);
    expect(steps.vector.table.rows).toBe(300);
    expect(sim.stats().billedRequests).toBeLessThan(10);
    expect(progress.usage.cost).toBeCloseTo(sim.stats().cost, 9);

    sim.reset();
    await run(createJob({ rows: createNumberedRows(301), steps: [{ ...STEP, rowsPerRequest: 10 }] }));
    expect(sim.stats().log.map(({ body }) => body.input ?? [body.messages[0].content])).toEqual([
      [createNumberedRows(301).at(-1).text],
    ]);
  },
);

test('an input that the endpoint rejects fails alone, and a blank one has no vector', async () => {
  const { run, read } = await createLocalFixture({ rules: [{ contains: 'invalid', action: 'echoError' }] });
  const rows = createNumberedRows(50).with(0, { id: '0', text: ' ' }).with(20, { id: '20', text: 'invalid' });
  const { steps } = await run(createJob({ rows }));
  expect([steps.vector.table.rows, steps.vector.errors.rows]).toEqual([49, 1]);
  expect((await read(steps.vector.table))[0]).toEqual({ id: '0', text: ' ', vector: null });
});

test('vectors work in SQL, match and cluster, and in a dry run', async () => {
  const { start, read, store, dir } = await createLocalFixture();
  const rows = ['red apple', 'blue car', 'apple red', 'car blue'].map((text, id) => ({ id, text }));
  const steps = [
    STEP,
    { name: 'pairs', match: { left: 'vector', columns: ['vector'], topK: 1 } },
    { name: 'themes', cluster: { from: 'vector', columns: ['vector'], count: 2 } },
    { name: 'norms', sql: 'SELECT cluster, list_dot_product(vector, vector) AS norm FROM themes' },
  ];
  const { result, spec } = await start(createJob({ rows, steps }));
  const tables = (await result).steps;
  expect((await read(tables.pairs.table)).map((row) => [row.left_id, row.right_id].join('-'))).toEqual(['0-2', '1-3']);
  expect(await read(tables.norms.table)).toEqual([0, 1, 0, 1].map((cluster) => ({ cluster, norm: 2 })));

  const templates = { embed: { ...spec.templates.embed, prompt: 'new {{ text }}' } };
  const estimate = await estimateRun({ ...spec, templates }, store, dir);
  expect(estimate).toMatchObject({ estimatedUsage: { calls: 1 }, failures: [] });
});

test.each([
  [{ template: { system: 'Be brief.' } }, 'Remove "system"'],
  [{ template: { output: createOutputSpec({ a: { type: 'string' } }) } }, 'Remove "output"'],
  [{ steps: [{ ...STEP, optimize: { minAgreement: 0.9 } }] }, 'do not apply to embeddings'],
])('%j is rejected before any request', async (changes, message) => {
  const { run, sim } = await createLocalFixture();
  await expect(run(createJob(changes))).rejects.toThrow(message);
  expect(sim.stats().requests).toBe(0);
});

test('a response is ordered by index, and is unfinished if a vector is missing or invalid', () => {
  const parse = (...data) => embeddings.parseResponse({ data });
  const { text } = parse({ index: 1, embedding: [3, 4] }, { index: 0, embedding: [1, 2] });
  expect(text.split('\n').flatMap((line) => [...decodeVector(line)])).toEqual([1, 2, 3, 4]);
  const invalidResponses = [
    parse(),
    parse({ index: 1, embedding: [1] }),
    parse({ index: 0, embedding: [null] }),
    parse({ index: 0, embedding: 'abc' }),
    parse({ index: 0, embedding: [1] }, { index: 1, embedding: [1, 2, 3] }),
  ];
  expect(new Set(invalidResponses.map(({ outcome }) => outcome))).toEqual(new Set(['unfinished']));
});
