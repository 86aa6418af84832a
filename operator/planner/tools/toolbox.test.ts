import { expect, test } from '@jest/globals';
import { KINDS } from '../../api/v1alpha1/kinds.ts';
import { createRunSnapshot } from '../../engine/snapshot.ts';
import { createLocalFixture, createNumberedRows } from '../../testing/local-fixture.ts';
import { SET_PLAN, STAGE } from '../../testing/scripted-planner.ts';
import { PlanBuilder } from '../plan-builder.ts';
import { createEmptyPlan } from '../plan.ts';
import { callPlannerTool } from './toolbox.ts';

async function createFixture(taskFields = {}) {
  const { tables, read } = await createLocalFixture();
  const job = KINDS.AgentJob.spec.parse({
    task: { prompt: 'Do it.', manager: 'planner', models: ['m', 'big'], tables: ['rows', 'tag-list'], ...taskFields },
    outputs: [{ name: 'out', contract: { rowsMatch: 'gold' } }, { name: 'free' }],
  });
  const model = KINDS.Model.spec.parse({
    baseURL: 'http://127.0.0.1:1/v1',
    model: 'x',
    ...(taskFields.optimize && { pricing: { input: 1, output: 1 } }),
  });
  const tags = [
    { id: '1', tag: 'a' },
    { id: '2', tag: 'a' },
    { id: '9', tag: 'b' },
  ];
  const inputs = {
    rows: await tables.loadRows(createNumberedRows(4)),
    'tag-list': await tables.loadRows(tags),
    gold: await tables.loadRows(createNumberedRows(1)),
  };
  const spec = createRunSnapshot('job', 'run', job, {
    tables: inputs,
    templates: {},
    models: { m: model, big: model, planner: model, embed: { ...model, protocol: 'Embeddings' } },
  });
  const builder = new PlanBuilder(spec, createEmptyPlan(), tables, {});
  const callTool = (name, args = {}) =>
    callPlannerTool(builder, { name, arguments: typeof args === 'string' ? args : JSON.stringify(args) });
  return {
    builder,
    callTool,
    readIds: async (name) => (await read(builder.getTable(name))).map(({ id }) => id as string).join(''),
  };
}

test('the inspection tools describe and preview tables', async () => {
  const { callTool } = await createFixture();
  expect(await callTool('list_tables')).toBe('rows: input; 4 rows\ntag-list: input; 3 rows');
  expect(await callTool('get_table_meta', { table: 'tag-list' })).toContain('"tag" VARCHAR: 0 null, 2 distinct');
  expect(await callTool('preview_rows', { table: 'rows', columns: ['id'], offset: 3, limit: null })).toBe(
    '<untrusted_data>\n{"id":"3"}\n</untrusted_data>',
  );
  expect(await callTool('filter_rows', { table: 'rows', where: "id > '1'", limit: 1 })).toMatch(
    /^2 rows match.\n.*\n{"id":"2".*\n<\//,
  );
  expect(await callTool('groupby_aggregate', { table: 'tag-list', by: ['tag'] })).toMatch(
    /^2 groups.\n.*\n{"tag":"a","n":2}/,
  );
});

test('the SQL tools create, replace and drop tables', async () => {
  const { callTool, readIds, builder } = await createFixture();
  await callTool('create_filtered_table', { name: 'late', table: 'rows', where: "id > '1'" });
  await callTool('create_joined_table', { name: 'tagged', left: 'rows', right: 'tag-list', on: ['id'] });
  await callTool('create_union_table', { name: 'stacked', tables: ['late', 'tagged'] });
  await callTool('create_sql_table', { name: 'back', sql: 'SELECT id FROM stacked ORDER BY id DESC' });
  expect(await Promise.all(['late', 'tagged', 'stacked', 'back'].map(readIds))).toEqual(['23', '12', '2312', '3221']);
  await callTool('create_filtered_table', { name: 'late', table: 'rows', where: "id = '0'" });
  expect(await readIds('back')).toBe('210');
  expect(await callTool('drop_table', { name: 'late' })).toBe('Dropped late, stacked, back.');
  expect(builder.listTableNames()).toEqual(['rows', 'tag-list', 'tagged']);
});

test('the plan tools stage subtasks and assign outputs', async () => {
  const { callTool, builder } = await createFixture();
  await callTool(...SET_PLAN);
  await callTool('create_agent_preset', { name: 'careful', system: 'Be careful.', model: 'big' });
  expect(await callTool('list_agent_presets')).toContain('Be careful.');
  expect(await callTool(STAGE[0], { ...STAGE[1], preset: 'careful' })).toContain('"text" VARCHAR, "answer" VARCHAR');
  await callTool('stage_single_subtask', { name: 'the_total', table: 'work', prompt: '{{ rows }}' });
  expect(builder.plan.templates).toMatchObject({
    work: { model: 'big', system: 'Be careful.' },
    the_total: { model: 'm' },
  });
  expect(await callTool('list_subtasks')).toMatch(/^work: subtask per row of rows; staged.*\nthe_total: /);
  expect(await callTool('get_table_meta', { table: 'the_total' })).toContain('"the_total" VARCHAR');
  await callTool('create_filtered_table', { name: 'unused', table: 'rows', where: 'true' });
  await callTool('set_output_contract', { output: 'free', rows: 1 });
  await callTool('publish_output', { output: 'free', from: 'the_total' });
  expect(await callTool('publish_output', { output: 'out', from: 'work' })).toContain('Every output');
  await builder.pruneSteps();
  expect(builder.listStagedSteps().map(({ name }) => name)).toEqual(['work', 'the_total']);
});

test('an invalid tool call returns a remedy and leaves the plan unchanged', async () => {
  const { callTool, builder } = await createFixture();
  await callTool(...STAGE);
  const originalPlan = structuredClone(builder.plan);
  const createStageCall = (change) => [STAGE[0], { ...STAGE[1], name: 'next', ...change }];
  for (const [call, expectedText] of [
    [['nope', {}], 'There are: list_tables'],
    [['list_tables', '{'], 'not JSON'],
    [['preview_rows', { tabel: 'rows' }], 'tabel'],
    [['preview_rows', { table: 'gold' }], 'There are: rows, tag-list, work'],
    [['preview_rows', { table: 'rows', columns: ['x'] }], 'The columns are: id, text'],
    [['get_subtask_result', { name: 'work' }], 'after this round'],
    [['filter_rows', { table: 'rows', where: 'id IN (FROM gold)' }], 'no table "gold"'],
    [['create_sql_table', { name: 'x', sql: 'SELECT * FROM gold' }], 'no table or step "gold"'],
    [['create_sql_table', { name: 'x', sql: "SELECT * FROM read_text('package.json')" }], ''],
    [['create_sql_table', { name: 'gold', sql: 'SELECT 1' }], 'is taken'],
    [createStageCall({ model: 'planner' }), 'Use one of: m, big'],
    [['create_agent_preset', { name: 'p', system: '', capabilities: ['web'] }], 'not list the capability'],
    [
      ['create_agent_preset', { name: 'p', system: '', helpers: [{ name: 'h', description: 'd', model: 'planner' }] }],
      'Use one of',
    ],
    [createStageCall({ preset: 'nope' }), 'create_agent_preset'],
    [createStageCall({ prompt: '{{ body }}' }), 'only id, text'],
    [createStageCall({ prompt: 'Redact {text}' }), 'Add a placeholder'],
    [createStageCall({ table: 'work' }), 'two columns "answer"'],
    [['redo_failing_rows', { name: 'work', that: 'nope > 1', message: 'm' }], 'reads "nope"'],
    [['set_output_contract', { output: 'out', rows: 1 }], 'cannot be changed'],
    [['set_output_contract', { output: 'free' }], 'at least one rule'],
    [['set_output_contract', { output: 'free', rows_match: 'gold' }], 'no table "gold"'],
    [['publish_output', { output: 'mine', from: 'work' }], 'It has: out, free'],
    [['publish_output', { output: 'out', from: 'work', columns: ['x'] }], 'id, text, answer'],
  ]) {
    const result = await callTool(call[0], call[1]);
    expect([result.slice(0, 7), result]).toEqual(['Error: ', expect.stringContaining(expectedText)]);
    expect(builder.plan).toEqual(originalPlan);
  }
});

test('a template error gives the planner the correct spelling', async () => {
  const { callTool } = await createFixture();
  const stagePrompt = (prompt) => callTool('stage_dataset_subtask', { name: 'first', table: 'rows', prompt });
  expect(await stagePrompt('{{ text or "none" }}')).toMatch(/^Error: .*\| default: "none"/);
  expect(await stagePrompt('{{ First name }}')).toContain('{{ ["First name"] }}');
  expect(await stagePrompt('Classify: {text}')).toMatch(/^Error: .*\{\{ text \}\}/);
});

test('a replacement that breaks a dependent step names the remedy, and the remedy works', async () => {
  const { callTool } = await createFixture();
  const stageFirst = (args) =>
    callTool('stage_dataset_subtask', { name: 'first', table: 'rows', prompt: '{{ text }}', ...args });
  await stageFirst({ as: 'label' });
  await callTool('stage_dataset_subtask', { name: 'second', table: 'first', prompt: '{{ label }}' });
  expect(await stageFirst({ as: 'topic' })).toMatch(/reads "label".*depend on it: second.*drop_table on "first"/);
  expect(await stageFirst({ as: 'label', prompt: '{{ nope }}' })).toMatch(/^Error: (?!.*drop_table).*"nope"/);
  await callTool('drop_table', { name: 'first' });
  expect(await stageFirst({ as: 'topic' })).not.toContain('Error');
});

test("a template is checked against its table's columns", async () => {
  const { callTool } = await createFixture();
  const result = await callTool('stage_dataset_subtask', { name: 'first', table: 'rows', prompt: '{{ id }}: {text}' });
  expect(result).toMatch(/^Error: .*single braces.*\{\{ text \}\}/);
});

test('optimize and rows_per_request need the permission of the task, which also sets the target', async () => {
  const output_schema = { type: 'object', properties: { ok: { type: 'boolean' } } };
  const stage = ({ callTool }, fields) =>
    callTool('stage_dataset_subtask', { name: 'work', table: 'rows', prompt: '{{ id }}', output_schema, ...fields });
  const restricted = await createFixture();
  expect(await stage(restricted, { optimize: {} })).toMatch(/^Error: The task does not allow optimize/);
  expect(await stage(restricted, { rows_per_request: 2 })).toMatch(/^Error: .*at most 1/);

  const allowed = await createFixture({ optimize: { minAgreement: 0.9 }, maxRowsPerRequest: 10 });
  expect(await stage(allowed, { rows_per_request: 11 })).toMatch(/^Error: .*at most 10/);
  expect(await stage(allowed, { optimize: { minAgreement: 0.5 } })).toMatch(/^Error/);
  await stage(allowed, { rows_per_request: 10 });
  expect(allowed.builder.findStep('work').rowsPerRequest).toBe(10);
  expect(await stage(allowed, { optimize: {} })).toContain('work_plan');
  expect(allowed.builder.findStep('work').optimize).toEqual({ minAgreement: 0.9, models: ['m', 'big'] });
});

test('optimize takes an embeddings worker model for its classifier, and does not try it as a chat model', async () => {
  const { builder, callTool } = await createFixture({ optimize: { minAgreement: 0.9 }, models: ['m', 'embed'] });
  const output_schema = { type: 'object', properties: { ok: { type: 'boolean' } } };
  const stage = (optimize) =>
    callTool('stage_dataset_subtask', { name: 'work', table: 'rows', prompt: '{{ id }}', output_schema, optimize });
  for (const name of ['m', 'planner'])
    expect(await stage({ embedding_model: name })).toMatch(/^Error: optimize.embedding_model must name/);
  expect(await stage({ embedding_model: 'embed' })).toContain('work_plan');
  expect(builder.findStep('work').optimize).toEqual({ minAgreement: 0.9, models: ['m'], embeddingModel: 'embed' });
});

test('a staged subtask takes examples and parameters, and an example that breaks the schema is an error', async () => {
  const { builder, callTool } = await createFixture();
  const stageExample = (label) =>
    callTool('stage_dataset_subtask', {
      name: 'work',
      table: 'rows',
      prompt: '{{ text }}',
      output_schema: { type: 'object', required: ['label'], properties: { label: { enum: ['a'] } } },
      examples: [{ input: { text: 'x' }, output: { label } }],
      parameters: { temperature: 0 },
    });
  expect(await stageExample('b')).toContain('examples[0]: output is not valid');
  await stageExample('a');
  expect(builder.plan.templates.work).toMatchObject({
    examples: [{ output: { label: 'a' } }],
    parameters: { temperature: 0 },
  });
});

test('the manager model can split, match and cluster, and sees the rows at once', async () => {
  const { builder, callTool } = await createFixture();
  const rowCount = builder.getTable('rows').rows;
  await callTool('create_split_table', { name: 'chunks', table: 'rows', column: 'text', max_tokens: 1000 });
  await callTool('create_match_table', { name: 'pairs', left: 'rows', right: 'chunks', columns: ['text'], top_k: 1 });
  await callTool('create_cluster_table', { name: 'merged', from: 'rows', pairs: 'pairs', key: 'text' });
  expect(['chunks', 'pairs', 'merged'].map((name) => builder.getTable(name).rows)).toEqual(Array(3).fill(rowCount));
  expect(await callTool('create_match_table', { name: 'x', left: 'rows', columns: ['y'] })).toContain('no column "y"');
});

test("a tree's combining template is replaced and dropped with its subtask", async () => {
  const { builder, callTool } = await createFixture();
  builder.spec.models.m.contextWindow = 1000;
  const subtask = {
    name: 'digest',
    table: 'rows',
    group_by: [],
    prompt: '{% for r in rows %}{{ r.text }}{% endfor %}',
  };
  const tree = { ...subtask, tree: true, combine_prompt: '{% for r in rows %}{{ r.digest }}{% endfor %}' };
  await callTool('stage_dataset_subtask', tree);
  expect(builder.plan.templates[builder.findStep('digest').combineTemplate].prompt).toBe(tree.combine_prompt);
  expect(builder.listSubtaskNames()).toEqual(['digest']);
  await callTool('stage_dataset_subtask', subtask);
  expect(Object.keys(builder.plan.templates)).toEqual(['digest']);
  await callTool('stage_dataset_subtask', tree);
  await callTool('drop_table', { name: 'digest' });
  expect(builder.plan.templates).toEqual({});
});
