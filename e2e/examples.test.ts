import { globSync } from 'node:fs';
import { resolve } from 'node:path';
import { expect, test } from '@jest/globals';
import { createQuestionRows } from '../hack/sim/agents.ts';
import { createImage, createPdf } from '../operator/testing/documents.ts';
import { createLocalFixture, createResource } from '../operator/testing/local-fixture.ts';
import { startPostgres } from '../operator/testing/postgres-server.ts';
import { answerSchema, calls, createScriptedPlanner, SET_PLAN } from '../operator/testing/scripted-planner.ts';

const ROMAN = ['I', 'II', 'III', 'IV', 'V', 'VI'];
const times = (count, make) => Array.from({ length: count }, (_, i) => make(i)).flat();
const paragraphs = (...lists) => lists.flat().join('\n\n');

// The books' contracts count scenes and chapters, so these have the real books' outline and one line to a section.
const PLAY = paragraphs(
  'THE PROLOGUE',
  'Enter Chorus.',
  [5, 6, 5, 5, 3].flatMap((scenes, act) => [
    `ACT ${ROMAN[act]}`,
    ...times(scenes, (i) => `SCENE ${ROMAN[i]}. A street.`),
  ]),
);
const chapter = (n) =>
  times(n < 12 ? 5 : 4, () => [`Chapter ${'X'.repeat(n / 10)}${'I'.repeat((n % 10) + 1)}`, 'Rome fell.']);
const volume = (v) => paragraphs(times(v < 5 ? 12 : 11, (i) => chapter(12 * v + i)));

const MANAGER = createScriptedPlanner([
  {
    turns: [
      calls(
        SET_PLAN,
        [
          'stage_dataset_subtask',
          { name: 'work', table: 'tickets', prompt: '{{ text }}', output_schema: answerSchema },
        ],
        ['publish_output', { output: 'themed-tickets', from: 'work' }],
        ['publish_output', { output: 'ticket-digest', from: 'work' }],
      ),
    ],
  },
]);

/** For each example that runs with no cluster: its tables' files, and an output with its least number of rows. */
const RUNS = {
  'demo.yaml': { output: ['orders', 20] },
  'match.yaml': { output: ['clustered-offers', 4] },
  'documents.yaml': {
    table: 'invoices',
    files: { 'in.pdf': await createPdf(['Total 19.99']), 'in.png': createImage(8, 8), 'in.html': '<p>Total 5' },
    output: ['invoice-totals', 3],
  },
  'fallback.yaml': { output: ['message-intents', 2] },
  'redact.yaml': { output: ['clean-tickets', 2] },
  'packing.yaml': {
    table: 'tickets',
    files: { 'in.json': JSON.stringify(times(30, (i) => ({ text: `Where is order ${i}?` }))) },
    output: ['ticket-teams', 30],
  },
  'cheaper-plan.yaml': {
    table: 'tickets',
    files: { 'in.json': JSON.stringify(times(200, (i) => ({ text: `Where is card ${i}?` }))) },
    output: ['ticket-intents', 200],
  },
  'gitops/workloads/triage.yaml': { output: ['routed-requests', 2] },
  'books/romeo.yaml': { table: 'romeo-file', files: { 'in.txt': PLAY }, output: ['romeo-scenes', 24] },
  'books/gibbon.yaml': {
    table: 'gibbon-files',
    files: Object.fromEntries(times(6, (v) => [[`in${v}.txt`, volume(v)]])),
    output: ['gibbon-chapters', 71],
  },
  'extraction/chemistry-tables.yaml': {
    table: 'chemistry-tables',
    files: { 'in.json': JSON.stringify([{ id: 'a', table_processed: 'IC50 4 nM' }]) },
    output: ['assays', 1],
  },
  'extraction/ml-tables.yaml': {
    table: 'ml-tables',
    files: { 'in.json': JSON.stringify([{ id: 'a', table_code: 'F1 & 0.9', text_chunk_selected: 'It helps.' }]) },
    output: ['ml-results', 1],
  },
  'extraction/web-pages.yaml': {
    table: 'web-pages',
    files: { 'in.json': JSON.stringify({ book: { shop: { one: { html_cleaned: '<h1>Emma</h1>' } } } }) },
    output: ['page-attributes', 1],
  },
};

async function bench(options) {
  const local = await createLocalFixture(options);
  const model = ([name, id]) =>
    createResource('Model', name, {
      baseURL: local.sim.url,
      model: id,
      parameters: { max_tokens: 500 },
      pricing: { input: 1, output: 1 },
    });
  local.write('models.yaml', Object.entries({ demo: 'sim', small: 'sim', large: 'boss' }).map(model));
  return {
    ...local,
    example: (name, ...args) => local.apwa(['run', '-f', resolve('examples', name), 'models.yaml', '--out=.', ...args]),
  };
}

test('every example is valid, and each is run by a test', async () => {
  const inCluster = ['research/planned.yaml', 'research/topics.yaml', 'gitops/workloads/model.yaml'];
  const names = [...inCluster, ...Object.keys(RUNS), 'graph.yaml', 'database.yaml', 'planned.yaml'];
  const notOurs = ['gitops/{argocd,flux,helm}', '**/kustomization.yaml'];
  expect(globSync('**/*.yaml', { cwd: 'examples', exclude: notOurs }).toSorted()).toEqual(names.toSorted());
  const paths = [...names.map((name) => `examples/${name}`), ...globSync('sandbox-images/*/capability.yaml')];
  const { apwa } = await createLocalFixture();
  expect(await apwa(['validate', '-f', ...paths.map((path) => resolve(path))])).toMatchObject({ code: 0, stderr: '' });
});

test.each(Object.entries(RUNS))('%s runs', async (name, { table, files = {}, output: [output, rows] }) => {
  const { example, write, jsonl } = await bench();
  for (const file of Object.entries(files)) write(...file);
  const ended = await example(name, ...(table ? [`--table=${table}=in*`] : []));
  expect(ended).toEqual(expect.objectContaining({ code: 0 }));
  expect(jsonl(`${output}.jsonl`).length).toBeGreaterThanOrEqual(rows);
});

test('database.yaml upserts a label for each ticket', async () => {
  const { example, write } = await bench();
  const server = await startPostgres();
  try {
    await server.client.query("CREATE TABLE tickets AS SELECT 7 AS id, 'The export button does nothing.' AS text");
    const stringData = { DATABASE_URL: server.url };
    write('secret.yaml', [{ apiVersion: 'v1', kind: 'Secret', metadata: { name: 'support-db' }, stringData }]);
    expect(await example('database.yaml', '-f', 'secret.yaml')).toEqual(expect.objectContaining({ code: 0 }));
    expect((await server.client.query('TABLE ticket_labels')).rows).toEqual([{ id: '7', label: expect.any(String) }]);
  } finally {
    await server.close();
  }
});

test('planned.yaml waits for approval, and then runs', async () => {
  const { example, write, jsonl } = await bench({ respond: MANAGER });
  write('in.csv', 'text\nThe export button does nothing.\n');
  const { stderr } = await example('planned.yaml', '--table=tickets=in.csv');
  const approval = /--approve \w+/.exec(stderr)[0].split(' ');
  expect(await example('planned.yaml', '--table=tickets=in.csv', ...approval)).toEqual(
    expect.objectContaining({ code: 0 }),
  );
  expect(jsonl('themed-tickets.jsonl')).toHaveLength(1);
});

test('graph.yaml is optimized', async () => {
  const { example, write } = await bench({
    respond: ({ messages }) => String(2 * /twice (\d+)/.exec(messages.at(-1).content)[1]),
  });
  write('in.json', JSON.stringify(createQuestionRows(160)));
  const ended = await example('graph.yaml', '--table=questions=in.json', '--output=json');
  expect(ended).toEqual(expect.objectContaining({ code: 0 }));
  expect(JSON.parse(ended.stdout).items.at(-1).status.optimization.outcome).toBe('Passed');
});
