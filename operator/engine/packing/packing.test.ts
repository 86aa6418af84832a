import { describe, expect, test } from '@jest/globals';
import { SubtaskRunner } from '../../agents/subtask.ts';
import { getServedWorkflow } from '../../agents/workflow/workflow.ts';
import { KINDS } from '../../api/v1alpha1/kinds.ts';
import { computeImageDigest, readImage } from '../../store/images.ts';
import { keys } from '../../store/keys.ts';
import { createImage } from '../../testing/documents.ts';
import { createLocalFixture, createNumberedRows, createOutputSpec, waitUntil } from '../../testing/local-fixture.ts';
import { startPooledRun } from '../../testing/pooled-run.ts';

const echo = {
  system: 'Repeat the text.',
  prompt: '{{ text }}',
  output: createOutputSpec({ echo: { type: 'string' } }),
};

/** The prompts of a request by row key, or undefined if it is not a pack. */
function parsePack({ messages }) {
  const { content } = messages.at(-1);
  return content.startsWith('Rows follow') ? JSON.parse(content.slice(content.indexOf('\n'))) : undefined;
}

/** An endpoint that answers each row with `answerRow(prompt, position)`. `position` is set for a row in a pack. */
async function createFixture({ answerRow = (prompt) => ({ echo: prompt }), ...options } = {}) {
  const respond = ({ messages }, position) => {
    const { content } = messages.findLast(({ role, content }) => role === 'user' && !content.startsWith('That answer'));
    const answer = answerRow(content, position);
    return typeof answer === 'string' ? answer : JSON.stringify(answer);
  };
  const fixture = await createLocalFixture({ respond, ...options });
  const listBodies = () => fixture.sim.stats().log.map(({ body }) => body);
  const listPacks = () => listBodies().map((body) => Object.values(parsePack(body) ?? [body.messages.at(-1).content]));
  const listSizes = () =>
    listPacks()
      .map(({ length }) => length)
      .sort((a, b) => b - a);
  return { ...fixture, listBodies, listPacks, listSizes };
}

const createJob = (rows, { template, step, ...overrides } = {}) => ({
  data: { rows: typeof rows === 'number' ? createNumberedRows(rows) : rows },
  templates: { echo: { ...echo, ...template } },
  steps: [{ name: 'map', template: 'echo', forEach: 'rows', rowsPerRequest: 10, ...step }],
  outputs: [{ name: 'out' }],
  ...overrides,
});

async function expectEchoes({ read }, result, rowCount) {
  const rows = await read(result.outputs.out.table);
  expect(rows.map((row) => row.echo)).toEqual(rows.map(({ text }) => text));
  expect(rows).toHaveLength(rowCount);
}

describe('a packed step', () => {
  test('fills every pack but the last, with one schema, and reports the bill', async () => {
    const fixture = await createFixture({ latency: { median: 2, p99: 20 } });
    const result = await fixture.run(createJob(1005, { model: { limits: { concurrency: 200 } } }));
    await expectEchoes(fixture, result, 1005);
    expect(fixture.listSizes()).toEqual([...Array(100).fill(10), 5]);
    expect(new Set(fixture.listBodies().map((body) => JSON.stringify(body.response_format))).size).toBe(2);
    const { promptTokens: inputTokens, completionTokens: outputTokens } = fixture.sim.stats();
    expect(result.progress).toMatchObject({ succeeded: 1005, usage: { calls: 101, inputTokens, outputTokens } });
  });

  test('sends the system prompt and the examples once, and supports text outputs', async () => {
    const fixture = await createFixture({ answerRow: (prompt) => `"${prompt}"\n` });
    const template = { output: undefined, examples: [{ input: { text: 'in' }, output: 'out' }] };
    const result = await fixture.run(createJob(3, { template }));
    expect((await fixture.read(result.outputs.out.table)).map(({ map }) => map.trim())).toEqual(
      createNumberedRows(3).map(({ text }) => `"${text}"`),
    );
    const [{ messages }] = fixture.listBodies();
    expect(messages.slice(0, -1).map(({ content }) => content)).toEqual(['Repeat the text.', 'in', 'out']);
  });

  test('runs in a worker', async () => {
    const fixture = await createFixture();
    const { result, startWorker } = await startPooledRun(
      fixture,
      createJob(25, { template: { parameters: { max_tokens: 20 } } }),
    );
    const session = startWorker();
    await expectEchoes(fixture, await result, 25);
    await session;
    expect(fixture.listSizes()).toEqual([10, 10, 5]);
  });

  test('sends a row with an image alone', async () => {
    const { run, store, sim } = await createLocalFixture();
    const bytes = createImage(8, 4);
    const image = { digest: computeImageDigest(bytes), mediaType: 'image/png', width: 8, height: 4 };
    await store.put(keys.image(image.digest), bytes);
    const rows = createNumberedRows(5).map((row) => ({ ...row, image: row.id < 2 ? image : null }));
    const executor = (spec) =>
      new SubtaskRunner(
        spec,
        async () => undefined,
        undefined,
        (digest) => readImage(store, digest),
      );
    const { progress } = await run(createJob(rows, { template: { attachments: ['image'] }, host: { executor } }));
    const texts = sim.stats().log.map(({ body }) => JSON.stringify(body.messages.at(-1)));
    expect(progress).toMatchObject({ succeeded: 5, usage: { calls: 3 } });
    expect(texts.filter((text) => text.includes('image_url') && !text.includes('Rows follow'))).toHaveLength(2);
  });

  test('packs groups', async () => {
    const fixture = await createFixture();
    const rows = createNumberedRows(12).map(({ id }) => ({ id, text: `${id % 4}` }));
    await expectEchoes(fixture, await fixture.run(createJob(rows, { step: { groupBy: ['text'] } })), 4);
    expect(fixture.listSizes()).toEqual([4]);
  });

  test('works with explode', async () => {
    const fixture = await createFixture({ answerRow: (prompt) => ({ items: [prompt, prompt] }) });
    const output = createOutputSpec({ items: { type: 'array', items: { type: 'string' } } });
    const result = await fixture.run(createJob(4, { template: { output }, step: { explode: 'items' } }));
    const rows = await fixture.read(result.outputs.out.table);
    expect(rows.map(({ items }) => items)).toEqual(createNumberedRows(4).flatMap(({ text }) => [text, text]));
    expect(fixture.listSizes()).toEqual([4]);
  });

  test('packs by the value of the system prompt', async () => {
    const fixture = await createFixture();
    const rows = createNumberedRows(60).map((row, index) => ({
      ...row,
      text: `${index % 3} ${row.id}`,
      team: index % 3,
    }));
    await expectEchoes(fixture, await fixture.run(createJob(rows, { template: { system: '{{ team }}' } })), 60);
    expect(fixture.listSizes()).toEqual(Array(6).fill(10));
    for (const body of fixture.listBodies())
      expect(Object.values(parsePack(body)).map(([team]) => team)).toEqual(Array(10).fill(body.messages[0].content[0]));
  });

  test('never puts two replicas of a row in one pack', async () => {
    const fixture = await createFixture();
    await fixture.run(createJob(10, { step: { replicas: 3 } }));
    expect(fixture.listPacks()).toEqual(Array(3).fill(createNumberedRows(10).map(({ text }) => text)));
  });

  test('sends identical prompts once at temperature 0', async () => {
    const fixture = await createFixture();
    const rows = createNumberedRows(30).map(({ id }) => ({ id, text: `${id % 5}` }));
    await expectEchoes(fixture, await fixture.run(createJob(rows, { model: { parameters: { temperature: 0 } } })), 30);
    expect(fixture.listSizes()).toEqual([5]);
  });

  test('sends a partial pack while an upstream row is still pending', async () => {
    const fixture = await createFixture({ rules: [{ contains: 'row <3>', action: 'hold' }] });
    const job = createJob(4, { step: { forEach: 'first', as: 'second' } });
    job.steps.unshift({ name: 'first', template: 'first', forEach: 'rows' });
    job.templates.first = { ...echo, system: 'First.' };
    const { result } = await fixture.start(job);
    await waitUntil(() => fixture.listBodies().some(({ messages }) => messages[0].content.startsWith('Repeat')));
    fixture.sim.configure({ rules: null });
    expect((await result).progress.succeeded).toBe(8);
  });

  test('is rejected for a template with tools, before any request', async () => {
    const fixture = await createFixture();
    const template = { helpers: [{ name: 'helper', description: 'Helps.', system: 'Help.' }] };
    await expect(fixture.run(createJob(2, { template }))).rejects.toThrow(/rowsPerRequest.*uses tools/);
    expect(fixture.sim.stats().requests).toBe(0);
  });

  test('is rejected for a template with a WorkflowGraph, before any request', async () => {
    const fixture = await createFixture();
    const graph = { model: 'm', agents: [{ name: 'a', system: 'Answer.' }], nodes: [], exit: { agent: 'a' } };
    const workflows = { graph: getServedWorkflow(KINDS.WorkflowGraph.spec.parse(graph)) };
    const job = createJob(2, { template: { workflowGraph: 'graph', system: undefined }, workflows });
    await expect(fixture.run(job)).rejects.toThrow(/rowsPerRequest.*runs a WorkflowGraph/);
    expect(fixture.sim.stats().requests).toBe(0);
  });
});

describe('with a provider', () => {
  const prices = { input: 2, cachedInput: 0.2, output: 10 };
  const template = { system: 'Repeat the text. '.repeat(400) };

  test.each(['ChatCompletions', 'Responses', 'AnthropicMessages'])(
    '%s accepts the schema, and the prompt cache holds between packs',
    async (protocol) => {
      const fixture = await createFixture({ strict: true, promptCache: 'breakpoints', models: { '*': { prices } } });
      const model = { protocol, pricing: prices, structuredOutput: 'SchemaOnly', parameters: { max_tokens: 999 } };
      const result = await fixture.run(createJob(103, { template, model }));
      await expectEchoes(fixture, result, 103);
      const { cost, cachedTokens, cacheWriteTokens } = fixture.sim.stats();
      expect(result.progress.usage.cost).toBeCloseTo(cost, 8);
      expect(cachedTokens).toBeGreaterThan(9 * 1600);
      expect(cacheWriteTokens).toBeLessThan(2 * 1700);
      expect(JSON.stringify(fixture.listBodies()[0].messages)).not.toContain('JSON Schema');
    },
  );

  test.each([
    ['one refused row', { contains: 'row <5>', action: 'refuse' }, 1],
    ['an outage', { contains: '', action: '500' }, 30],
  ])('%s moves to the fallback Model, within budget.subtasks', async (_, rule, movedCount) => {
    const fixture = await createFixture({ rules: [{ ...rule, model: 'sim' }] });
    const overrides = { template: { fallbackModels: ['spare'], retries: 0 }, budget: { subtasks: 30 } };
    const result = await fixture.run(createJob(30, { ...overrides, models: { spare: { model: 'spare' } } }));
    await expectEchoes(fixture, result, 30);
    expect(result.progress.steps[0].models.at(-1)).toMatchObject({ name: 'spare', succeeded: movedCount });
    expect(fixture.listBodies().filter(({ model }) => model === 'spare').length).toBeLessThan(30);
  });
});

describe('the cache', () => {
  test('makes an inserted row cost one request', async () => {
    const fixture = await createFixture();
    await fixture.run(createJob(30));
    const rows = [{ id: 'new', text: 'new' }, ...createNumberedRows(30)];
    await expectEchoes(fixture, await fixture.run(createJob(rows)), 31);
    expect(fixture.listPacks().slice(3)).toEqual([['new']]);
  });

  test.each([
    [undefined, 10, 20],
    [5, 10, 20],
    [10, 5, 0],
    [10, undefined, 0],
    [10, 1, 0],
  ])('after rowsPerRequest %s, a run with %s reuses %i outputs', async (first, second, reused) => {
    const { run } = await createFixture();
    await run(createJob(20, { step: { rowsPerRequest: first } }));
    expect((await run(createJob(20, { step: { rowsPerRequest: second } }))).progress.reused).toBe(reused);
  });
});

describe('a failure', () => {
  test.each([
    ['breaks the schema', { echo: 1 }],
    ['fails its assertion', { echo: 'row <5>' }],
    ['is null', null],
  ])('of one row that %s retries only that row, alone', async (_, wrongAnswer) => {
    const answerRow = (echo, isPacked) => (isPacked && echo === 'row <4>' ? wrongAnswer : { echo });
    const fixture = await createFixture({ answerRow });
    const output = { ...echo.output, assertions: [{ that: 'output.echo == text', message: 'Repeat it.' }] };
    const result = await fixture.run(createJob(10, { template: { output, retries: 0 } }));
    await expectEchoes(fixture, result, 10);
    expect(fixture.listPacks().slice(1)).toEqual([['row <4>']]);
    expect(result.progress.retries).toBe(1);
  });

  test('that shifts rows commits none of them', async () => {
    const fixture = await createFixture();
    const executor = (spec) => {
      const runner = new SubtaskRunner(spec, async () => undefined);
      const execute = async (subtask, limiter) => {
        const outcome = await runner.execute(subtask, limiter);
        if (subtask.pack.rowCount < 10) return outcome;
        const entries = Object.entries(JSON.parse(outcome.text));
        const shifted = entries.slice(1).map(([, answer], index) => [entries[index][0], answer]);
        return { ...outcome, text: JSON.stringify(Object.fromEntries(shifted)) };
      };
      return { execute, close: () => runner.close() };
    };
    await expectEchoes(fixture, await fixture.run(createJob(10, { host: { executor } })), 10);
    expect(fixture.listSizes()).toEqual([10, 5, 5]);
  });

  test.each([
    ['refuse', 'Refused'],
    ['truncate', 'Truncated'],
    ['echoError', 'BadRequest'],
    ['500', 'ServerError'],
  ])('of a whole pack (%s) splits it until only the cause fails', async (action, reason) => {
    const fixture = await createFixture({ rules: [{ contains: 'row <5>', action }] });
    const job = createJob(8, { template: { retries: 0 }, tolerateFailures: 1 });
    const result = await fixture.run(job);
    await expectEchoes(fixture, result, 7);
    const errors = await fixture.read(result.outputs.out.errors);
    expect(errors.map(({ id, _error }) => [id, _error.reason])).toEqual([['5', reason]]);
    expect(JSON.stringify(errors)).not.toContain('row <4>');
    expect(fixture.listSizes()).toEqual([8, 4, 4, 2, 2, 1, 1]);
  });

  test('of every full pack lowers the size of later packs', async () => {
    const answerRow = (echo, position) => ({ echo: position?.rowCount > 5 ? echo.repeat(100) : echo });
    const fixture = await createFixture({ answerRow });
    await expectEchoes(
      fixture,
      await fixture.run(createJob(400, { model: { parameters: { max_tokens: 500 }, limits: { concurrency: 100 } } })),
      400,
    );
    expect(fixture.listSizes().filter((size) => size > 5).length).toBeLessThanOrEqual(12);
    expect(fixture.listSizes().at(-1)).toBe(5);
  });

  test('of every row stops the run early', async () => {
    const fixture = await createFixture({ answerRow: () => ({ echo: 1 }) });
    const { run } = await fixture.start(createJob(5000, { model: { limits: { concurrency: 8 } } }));
    await waitUntil(() => run.getState().stall);
    expect(run.getState().stall.reason).toBe('SubtasksFailing');
    expect(fixture.sim.stats().requests).toBeLessThan(250);
    await run.stop();
  });

  test('of a fifth of the rows does not stop the others', async () => {
    const fixture = await createFixture({ answerRow: (echo) => ({ echo: /[05]>/.test(echo) ? 1 : echo }) });
    const { progress } = await fixture.run(createJob(600, { model: { limits: { concurrency: 100 } } }));
    expect(progress).toMatchObject({ succeeded: 480, failed: 120 });
  });
});

describe('the limits', () => {
  test("multiply the template's max_tokens by the rows, up to the Model's", async () => {
    const fixture = await createFixture();
    const overrides = { template: { parameters: { max_tokens: 45 } }, model: { parameters: { max_tokens: 200 } } };
    await expectEchoes(fixture, await fixture.run(createJob(11, overrides)), 11);
    expect(fixture.listSizes()).toEqual([4, 4, 3]);
    expect(
      fixture
        .listBodies()
        .map((body) => body.max_tokens)
        .sort((a, b) => a - b),
    ).toEqual([150, 200, 200]);
  });

  test('keep a pack within the context window', async () => {
    const fixture = await createFixture({ answerRow: () => ({ echo: 'ok' }) });
    const rows = createNumberedRows(20).map(({ id }) => ({ id, text: `${id} ${'word '.repeat(200)}` }));
    const model = { contextWindow: 2000, parameters: { max_tokens: 400 } };
    expect((await fixture.run(createJob(rows, { model }))).progress).toMatchObject({ succeeded: 20, retries: 0 });
    expect(fixture.listSizes()).toEqual([3, 3, 3, 3, 3, 3, 2]);
  });

  test('count each row once against budget.subtasks, and resume with full packs', async () => {
    const answerRow = (echo, isPacked) => ({ echo: isPacked && echo === 'row <12>' ? 1 : echo });
    const fixture = await createFixture({ answerRow });
    const { run, result, controls } = await fixture.start(createJob(56, { budget: { subtasks: 16 } }));
    await waitUntil(() => run.getState().stall && run.getState().progress.succeeded === 16);
    expect(run.getState().stall.reason).toBe('BudgetExhausted');
    expect(fixture.listSizes()).toEqual([10, 6, 1]);
    run.setControls({ ...controls, budget: { subtasks: 56 } });
    await expectEchoes(fixture, await result, 56);
    expect(fixture.listSizes()).toEqual([10, 10, 10, 10, 9, 6, 1, 1]);
  });

  test('spend a budget that is too small for a full pack on smaller ones', async () => {
    const fixture = await createFixture();
    const job = createJob(100, { template: { parameters: { max_tokens: 500 } }, budget: { tokens: 3000 } });
    const { run } = await fixture.start(job);
    await waitUntil(() => run.getState().stall);
    expect(run.getState().stall.reason).toBe('BudgetExhausted');
    expect(fixture.listSizes()[0]).toBe(3);
    expect(fixture.sim.stats().billedTokens).toBeGreaterThan(2000);
    expect(fixture.sim.stats().billedTokens).toBeLessThanOrEqual(3000);
    await run.stop();
  });
});
