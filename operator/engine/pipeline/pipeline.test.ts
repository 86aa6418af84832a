import { join } from 'node:path';
import { describe, expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import { Database } from '../../tables/database.ts';
import {
  createLocalFixture,
  createNumberedRows,
  createOutputSpec,
  createResource,
  waitUntil,
} from '../../testing/local-fixture.ts';
import { countFailure, MAX_MESSAGES_PER_REASON, summarizeFailures } from './error-rows.ts';
import { reduceAsTree } from './tree.ts';

const text = { type: 'string' };
const getLastPrompt = ({ messages }) => messages.at(-1).content;
const echoOptions = { respond: (request) => JSON.stringify({ summary: getLastPrompt(request) }) };
const templates = {
  summarize: { prompt: '{{ text }}', output: createOutputSpec({ summary: text }), retries: 0 },
  combine: {
    prompt: '({% for row in rows %}{{ row.summary }}{% endfor %})',
    output: createOutputSpec({ summary: text }),
  },
};
const book = 'abcdef'.split('').map((text, i) => ({ chapter: 'yxyzzx'[i], text: `<${text}>` }));
const createBookJob = (chapters = {}) => ({
  data: { book },
  templates,
  steps: [
    { name: 'notes', template: 'summarize', forEach: 'book' },
    { name: 'chapters', template: 'combine', forEach: 'notes', groupBy: ['chapter'], ...chapters },
    { name: 'whole', template: 'combine', forEach: 'chapters', groupBy: [] },
  ],
  outputs: [
    { name: 'chapter-summaries', from: 'chapters', contract: { unique: ['chapter'] } },
    { name: 'book-summary' },
  ],
});

describe('groups', () => {
  test('every other chapter is summarized while one paragraph is pending', async () => {
    const { start, sim, read } = await createLocalFixture({
      ...echoOptions,
      rules: [{ contains: '<a>', action: 'hold' }],
    });
    const { run, result } = await start(createBookJob());
    await waitUntil(() => run.getState().progress.steps[1]?.succeeded === 2);
    expect(run.getState().progress).toMatchObject({ succeeded: 7, total: 10 });
    sim.configure({ rules: null });
    expect(await read((await result).outputs['book-summary'].table)).toEqual([
      { summary: '((<a><c>)(<b><f>)(<d><e>))' },
    ]);
  });

  test('a failed paragraph fails its chapter and the book, and the other chapters are readable', async () => {
    const { run, read } = await createLocalFixture({ ...echoOptions, rules: [{ contains: '<a>', action: 'refuse' }] });
    const { outputs, progress, message } = await run(createBookJob());
    expect((await read(outputs['chapter-summaries'].table)).map(({ chapter }) => chapter)).toEqual(['x', 'z']);
    expect(await read(outputs['chapter-summaries'].errors)).toMatchObject([
      { chapter: 'y', _error: { reason: 'InputFailed' } },
    ]);
    expect([outputs['book-summary'].table.rows, outputs['book-summary'].errors.rows, progress.failed]).toEqual([
      0, 1, 3,
    ]);
    expect(message).toMatch(/^3 subtasks failed. 1 Refused/);
  });

  test('failed inputs can be skipped, counted and tolerated', async () => {
    const { run, read } = await createLocalFixture({ ...echoOptions, rules: [{ contains: '<a>', action: 'refuse' }] });
    const job = createBookJob({ failedInputs: 'Skip' });
    job.outputs.push({ name: 'all', from: 'notes', contract: { rowsMatch: 'book' } });
    expect((await run(job)).succeeded).toBe(false);
    const result = await run({ ...job, tolerateFailures: 1 });
    expect(result).toMatchObject({ publish: true, progress: { failed: 1, skipped: 1 } });
    expect(await read(result.outputs['book-summary'].table)).toEqual([{ summary: '((<c>)(<b><f>)(<d><e>))' }]);
  });

  test('a failed row could belong to any group of a generated column', async () => {
    const { run } = await createLocalFixture({ ...echoOptions, rules: [{ contains: '<a>', action: 'refuse' }] });
    const steps = [
      createBookJob().steps[0],
      { name: 'by', template: 'combine', forEach: 'notes', groupBy: ['summary'], as: 'all' },
    ];
    const { progress } = await run({ data: { book }, templates, steps });
    expect(progress.steps[1]).toMatchObject({ succeeded: 0, failed: 5 });
  });

  test('a group beyond the context window fails with a hint, or is reduced as a tree over every row', async () => {
    const respond = (request) =>
      JSON.stringify({
        summary: `${getLastPrompt(request)
          .match(/\d+/g)
          .reduce((a, b) => a + +b, 0)};`,
      });
    const { run, read, prompts } = await createLocalFixture({ respond });
    const job = (oversize) => ({
      data: { notes: Array.from({ length: 3000 }, (_, i) => ({ summary: `${i};` })) },
      templates,
      model: { contextWindow: 150, parameters: { max_tokens: 50 } },
      steps: [{ name: 'sum', template: 'combine', forEach: 'notes', groupBy: [], oversize }],
    });
    expect((await run(job())).message).toContain('oversize: Tree');
    expect(prompts()).toEqual([]);
    expect(await read((await run(job('Tree'))).steps.sum.table)).toEqual([{ summary: `${(2999 * 3000) / 2};` }]);
    expect(Math.max(...prompts().map(({ length }) => length))).toBeLessThan(400);
  });

  test('a tree runs its template on the rows, and combineTemplate on the outputs', async () => {
    const respond = (request) => {
      const [operation, ...values] = getLastPrompt(request).trim().split(' ');
      return String(operation === 'count' ? values.length : values.reduce((sum, value) => sum + Number(value), 0));
    };
    const { run, read } = await createLocalFixture({ respond });
    const createJob = (add) => ({
      data: { words: Array.from({ length: 2000 }, (_, i) => ({ word: `w${i}` })) },
      templates: { count: { prompt: 'count {% for row in rows %}{{ row.word }} {% endfor %}' }, add },
      model: { contextWindow: 150, parameters: { max_tokens: 50 } },
      steps: [
        { name: 'total', template: 'count', forEach: 'words', groupBy: [], oversize: 'Tree', combineTemplate: 'add' },
      ],
      wholeSteps: true,
    });
    const getTotal = async (prompt) => read((await run(createJob({ prompt }))).steps.total.table);
    expect(await getTotal('add {% for row in rows %}{{ row.total }} {% endfor %}')).toEqual([{ total: '2000' }]);
    expect(await getTotal('add {% for row in rows %}0 {% endfor %}')).toEqual([{ total: '0' }]);
    await expect(getTotal('{% for row in rows %}{{ row.word }}{% endfor %}')).rejects.toThrow('"add" reads "word"');
    await expect(run(createJob({ ...templates.combine }))).rejects.toThrow('the same output.schema');
  });

  test('replicas, explode and nested groups match a sequential reference implementation', async () => {
    const respond = (request) => {
      const prompt = getLastPrompt(request);
      return prompt.startsWith('split ') ? JSON.stringify({ letters: prompt.slice(6).split('') }) : prompt;
    };
    const { run, read } = await createLocalFixture({ respond, latency: { median: 2, p99: 20 } });
    const row = fc.record({ a: fc.nat(1), b: fc.nat(2), word: fc.stringMatching(/^[p-s]{0,3}$/) });
    const join = (field) => ({ prompt: `({% for row in rows %}{{ row.${field} }}{% endfor %})` });
    const mapGroups = (rows, key, inner) => [...Map.groupBy(rows, (r) => r[key]).values()].map(inner);

    const property = fc.property(fc.array(row, { minLength: 1, maxLength: 12 }), async (words) => {
      const result = await run({
        data: { words },
        templates: {
          split: { prompt: 'split {{ word }}', output: createOutputSpec({ letters: { type: 'array', items: text } }) },
          mark: { prompt: '{{ letters }}{{ replica }}' },
          inner: join('marked'),
          outer: join('low'),
        },
        steps: [
          { name: 'split', template: 'split', forEach: 'words', explode: 'letters' },
          { name: 'marked', template: 'mark', forEach: 'split', replicas: 2 },
          { name: 'low', template: 'inner', forEach: 'marked', groupBy: ['a', 'b'] },
          { name: 'high', template: 'outer', forEach: 'low', groupBy: ['a'] },
        ],
      });
      const marked = words.flatMap((w) =>
        w.word.split('').flatMap((letter) => [0, 1].map((n) => ({ ...w, mark: letter + n }))),
      );
      const low = (rows) => `(${rows.map(({ mark }) => mark).join('')})`;
      const high = mapGroups(marked, 'a', (rows) => ({
        a: rows[0].a,
        high: `(${mapGroups(rows, 'b', low).join('')})`,
      }));
      expect(await read(result.steps.high.table)).toEqual(high);
      expect(result.progress.succeeded).toBe(result.progress.total);
    });
    await fc.assert(property, { seed: 3, numRuns: 15 });
  });
});

describe('other steps', () => {
  test('a step without forEach feeds explode, SQL and "as"', async () => {
    const response = '{"items": [{"n": 2, "price": 1.10}, {"n": 9007199254740993}, {"n": 1.0}]}';
    const { run, read } = await createLocalFixture({
      respond: (request) => (getLastPrompt(request) === 'list' ? response : '{"n": 0}'),
    });
    const item = { type: 'object', properties: { n: { type: 'integer' }, price: { type: 'number' } } };
    const { steps } = await run({
      templates: {
        list: { prompt: 'list', output: createOutputSpec({ items: { type: 'array', items: item } }) },
        again: { prompt: '{{ n }}', output: createOutputSpec({ n: { type: 'integer' } }) },
      },
      steps: [
        { name: 'all', template: 'list', explode: 'items' },
        { name: 'big', sql: 'SELECT * FROM "all" WHERE n > 1' },
        { name: 'last', template: 'again', forEach: 'big', as: 'inner' },
      ],
    });
    expect(JSON.stringify(await read(steps.last.table))).toBe(
      '[{"n":2,"price":1.1,"inner":{"n":0}},{"n":9007199254740993,"price":null,"inner":{"n":0}}]',
    );
  });

  test('a SQL step with a failed input fails, as do its consumers', async () => {
    const { run } = await createLocalFixture({ rules: [{ contains: '<1>', action: 'refuse' }] });
    const job = (failedInputs) => ({
      data: { rows: createNumberedRows(3) },
      templates,
      tolerateFailures: 9,
      steps: [
        { name: 'notes', template: 'summarize', forEach: 'rows' },
        { name: 'kept', sql: 'SELECT id, summary FROM notes', failedInputs },
        { name: 'each', template: 'combine', forEach: 'kept', groupBy: ['id'] },
      ],
      outputs: [{ name: 'out', from: 'kept' }],
    });
    const failed = await run(job());
    expect(failed.progress.steps.map((step) => step.failed)).toEqual([1, 1, 1]);
    expect(failed.publish).toBe(false);
    expect((await run(job('Skip'))).steps.each.table.rows).toBe(2);
  });

  test.each([
    [{ template: 'combine' }, 'reads "rows"'],
    [{ template: 'summarize' }, 'two columns "summary"'],
    [{ template: 'combine', groupBy: ['part'] }, 'cannot group by "part"'],
    [{ template: 'typo', groupBy: [] }, 'reads "sumary"'],
    [{ template: 'combine', groupBy: [], explode: 'summary' }, 'array property'],
    [{ template: 'combine', groupBy: [], oversize: 'Tree' }, 'needs contextWindow'],
    [{ forEach: undefined, sql: 'SELECT nope FROM notes' }, 'nope'],
  ])('%j is rejected before any request', async (secondStep, message) => {
    const { run, sim } = await createLocalFixture();
    const all = { ...templates, typo: { prompt: '{% for r in rows %}{{ r.sumary }}{% endfor %}' } };
    const steps = [createBookJob().steps[0], { name: 'next', forEach: 'notes', ...secondStep }];
    const job = {
      data: { book },
      steps,
      templates:
        secondStep.groupBy || secondStep.template === 'summarize' ? all : { ...all, combine: { prompt: '{{ rows }}' } },
    };
    await expect(run(job)).rejects.toThrow(message);
    expect(sim.stats().requests).toBe(0);
  });
});

describe('contracts', () => {
  const job = (contract) => ({
    data: { book, other: createNumberedRows(2) },
    templates,
    steps: [createBookJob().steps[0]],
    outputs: [{ name: 'out', contract }],
  });
  const schema = (maxLength) => ({
    type: 'object',
    required: ['summary'],
    properties: { summary: { ...text, maxLength } },
  });
  const checks = (letter) => [
    { name: 'c', sql: `SELECT * FROM output JOIN book USING (text) WHERE summary = '<${letter}>'` },
  ];

  test.each([
    [{ rows: 6 }, { rows: 5 }, 'rows: wanted 5, got 6'],
    [{ rowsMatch: 'book' }, { rowsMatch: 'other' }, '"other" has 2 rows, got 6'],
    [{ unique: ['chapter', 'text'] }, { unique: ['chapter'] }, 'unique [chapter]: 6 rows'],
    [{ schema: schema(3) }, { schema: schema(2) }, 'schema: 6 rows'],
    [{ checks: checks('q') }, { checks: checks('a') }, 'check "c": 1 rows'],
  ])('%j is satisfied, and its violated variant prevents publishing', async (satisfied, violated, message) => {
    const { run } = await createLocalFixture(echoOptions);
    expect((await run(job(satisfied))).publish).toBe(true);
    expect(await run(job(violated))).toMatchObject({
      publish: false,
      reason: 'ContractViolated',
      message: expect.stringContaining(message),
    });
  });

  test('a contract that reads a missing column is rejected before any request', async () => {
    const { run, sim } = await createLocalFixture();
    await expect(run(job({ unique: ['nope'] }))).rejects.toThrow('needs a column "nope"');
    await expect(run(job({ checks: [{ name: 'c', sql: 'SELECT nope FROM output' }] }))).rejects.toThrow('nope');
    expect(sim.stats().requests).toBe(0);
  });
});

async function runOverBinaryColumn(prompt, step = {}) {
  const fixture = await createLocalFixture();
  const database = await Database.open({});
  const query = "SELECT 'caption' AS text, '\\x00\\xFF'::BLOB AS image";
  await database.queryRows(`COPY (${query}) TO '${join(fixture.dir, 'in.parquet')}'`).finally(() => database.close());
  fixture.write('job.yaml', [
    createResource('Model', 'm', { baseURL: fixture.sim.url, model: 'sim' }),
    createResource('SubtaskTemplate', 't', { model: 'm', prompt }),
    createResource('AgentJob', 'j', {
      steps: [{ name: 's', template: 't', forEach: 'in', ...step }],
      outputs: [{ name: 'result' }],
    }),
  ]);
  const result = await fixture.apwa(['run', '-f', 'job.yaml', '--table', 'in=in.parquet', '--out', 'out']);
  return { ...result, prompts: fixture.prompts(), rows: fixture.jsonl('out/result.jsonl') };
}

test('a prompt that reads a binary column is rejected before any request', async () => {
  const { code, stderr, prompts } = await runOverBinaryColumn('{{ image }}');
  expect(stderr).toContain('reads "image", which is binary');
  expect([code, prompts]).toEqual([2, []]);
});

test('a binary column that no prompt reads reaches the output', async () => {
  expect((await runOverBinaryColumn('{{ text }}')).rows).toMatchObject([{ text: 'caption', image: 'AP8=' }]);
});

test("a group's rows leave out a binary column", async () => {
  expect((await runOverBinaryColumn('{{ rows | json }}', { groupBy: [] })).prompts).toEqual(['[{"text":"caption"}]']);
});

const CAPACITY = 1000;
const sumLengths = (rows) => rows.reduce((sum, { length }) => sum + length, 0);

async function reduceLengths(lengths) {
  const partSizes = [];
  let renderedRowCount = 0;
  const reducer = {
    fitsPrompt(rows) {
      renderedRowCount += rows.length;
      return sumLengths(rows) <= CAPACITY;
    },
    async reduceRows(rows) {
      if (sumLengths(rows)) partSizes.push(rows.length);
      return [{ length: 0 }];
    },
    getBacklog: () => undefined,
  };
  await reduceAsTree({ count: lengths.length, at: (index) => ({ length: lengths[index] }) }, reducer);
  return { partSizes, renderedRowCount };
}

test('each part is the longest run of rows that fits, which cache keys depend on', async () => {
  const run = fc.tuple(fc.constantFrom(1, 3, 30, 33, 200, 501, 1000), fc.integer({ min: 1, max: 400 }));
  const property = fc.asyncProperty(fc.array(run, { minLength: 1, maxLength: 6 }), async (runs) => {
    const lengths = runs.flatMap(([length, count]) => Array(count).fill(length));
    const expected = [];
    let used = Infinity;
    for (const length of lengths) {
      if (used + length > CAPACITY) [used, expected[expected.length]] = [0, 0];
      used += length;
      expected[expected.length - 1]++;
    }
    expect((await reduceLengths(lengths)).partSizes).toEqual(expected);
  });
  await fc.assert(property, { seed: 1, numRuns: 100 });
});

test.each([30, 300, 3000])('%i long rows are each rendered a bounded number of times', async (rowCount) => {
  const { renderedRowCount } = await reduceLengths(Array(rowCount).fill(300));
  expect(renderedRowCount / rowCount).toBeLessThan(8);
});

test('a summary shows a message of each reason first, and counts the rows whose message it omits', () => {
  const failures = [
    ['InputFailed', 90, 'Input.'],
    ['SchemaViolation', 5, 'Field a.'],
    ['SchemaViolation', 7, 'Field b.'],
    ['SchemaViolation', 4, 'Field c.'],
    ['SchemaViolation', 2, 'Field d.'],
    ['Refused', 1, 'No.'],
  ].map(([reason, count, message]) => ({ step: 's', reason, count, message }));
  expect(summarizeFailures(failures)).toBe(
    '7 SchemaViolation in step "s": Field b. 1 Refused in step "s": No. 5 SchemaViolation in step "s": Field a. ' +
      'With other messages: 6 SchemaViolation, 90 InputFailed.',
  );
});

test('rows that fail for one reason are counted under their own messages', async () => {
  const fixture = await createLocalFixture();
  const assertions = [
    { that: 'id >= 2', message: 'The id is too low.' },
    { that: 'id < 7', message: 'The id is too high.' },
  ];
  const { message } = await fixture.run({
    data: { input: Array.from({ length: 10 }, (_, id) => ({ id, text: `row ${id}` })) },
    templates: { t: { prompt: '{{ text }}', retries: 0, output: { assertions } } },
    steps: [{ name: 'answer', template: 't', forEach: 'input' }],
    outputs: [{ name: 'result' }],
  });
  expect(message).toMatch(/2 AssertionFailed in step "answer": [^"]*too low/);
  expect(message).toMatch(/3 AssertionFailed in step "answer": [^"]*too high/);
});

test('the number of entries is bounded per reason, and no failure is lost or given another message', () => {
  const counts = new Map();
  for (let index = 0; index < 1000; index++) countFailure(counts, { reason: 'A', message: `items[${index % 100}]` });
  countFailure(counts, { reason: 'B', message: 'items[99]' });
  const entries = [...counts.values()];
  expect(entries).toHaveLength(MAX_MESSAGES_PER_REASON + 2);
  expect(entries[0]).toEqual({ reason: 'A', count: 10, message: 'items[0]' });
  expect(entries.slice(-2)).toEqual([
    { reason: 'A', count: 1000 - 10 * MAX_MESSAGES_PER_REASON, message: expect.stringMatching(/^Other messages/) },
    { reason: 'B', count: 1, message: 'items[99]' },
  ]);
});
