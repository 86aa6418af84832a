import { once } from 'node:events';
import { createServer } from 'node:http';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import { expect, test } from '@jest/globals';
import OpenAI from 'openai';
import { parse } from 'yaml';
import { createAgentResponder, createQuestionRows } from '../../hack/sim/agents.ts';
import { createLocalFixture, createNumberedRows, createResource, waitUntil } from '../testing/local-fixture.ts';
import { findFilesContaining } from '../testing/marker.ts';
import { calls, createScriptedPlanner, PUBLISH, SET_PLAN, STAGE } from '../testing/scripted-planner.ts';
import { createSlowChain, QUESTION, WORLD } from '../testing/slow-chain.ts';

test('init gives a job that validates and runs, its rows print as JSON and YAML, and its traces hold no content', async () => {
  const { apwa, write, sim, prompts } = await createLocalFixture();
  const bodies = [];
  const collector = createServer(
    (request, response) => void text(request).then((body) => response.end('{}', () => bodies.push(body))),
  );
  await once(collector.listen(0, '127.0.0.1'), 'listening');
  write('My Notes.csv', 'id;summary;"The ""text"" }}"\n007;a;SECRET words, many of them\n008;b;SECRET more\n');
  write('job.yaml', (await apwa(['init', 'My Notes.csv', '--base-url', sim.url])).stdout);
  expect(await apwa(['validate', '-f', 'job.yaml'])).toMatchObject({
    code: 0,
    stdout: expect.stringContaining('columns of my-notes'),
  });
  const env = { OTEL_EXPORTER_OTLP_ENDPOINT: `http://127.0.0.1:${collector.address().port}` };
  const { code } = await apwa(['run', '-f', 'job.yaml', '--table', 'my-notes=My Notes.csv'], env);
  collector.close();
  expect([code, prompts().sort((a, b) => a.length - b.length)]).toEqual([
    0,
    ['SECRET more', 'SECRET words, many of them'],
  ]);
  expect(bodies.join().match(/gen_ai\.usage\.input_tokens/g)).toHaveLength(2);
  expect(bodies.join()).not.toContain('SECRET');

  const printTable = async (format) =>
    (await apwa(['table', 'get', 'my-notes-results', '--state', '.apwa', '-o', format])).stdout;
  const rows = JSON.parse(await printTable('json'));
  expect([rows.map(({ id }) => id), parse(await printTable('yaml'))]).toEqual([['007', '008'], rows]);
});

test('validate names each object that cannot work', async () => {
  const { apwa, write } = await createLocalFixture();
  const createJob = (name, template, extraSpec) =>
    createResource('AgentJob', name, { steps: [{ name: 's', template, forEach: 'rows' }], ...extraSpec });
  write('all.yaml', [
    createResource('Model', 'm', { baseURL: 'http://127.0.0.1:1/v1', model: 'x' }),
    createResource('DataTable', 'rows', { source: { inline: [{ text: 'a' }] } }),
    createResource('SubtaskTemplate', 'good', { model: 'm', prompt: '{{ text }}', system: null }),
    createResource('SubtaskTemplate', 'typo', { model: 'm', prompt: '{{ txet }}' }),
    createResource('SubtaskTemplate', 'open', { model: 'm', prompt: '{% if a %}' }),
    createJob('fine', 'good'),
    createJob('column', 'typo'),
    createJob('prices', 'good', { budget: { cost: 1 } }),
    createJob('cron', 'good', { schedule: 'every day' }),
  ]);
  const { code, stderr } = await apwa(['validate', '-f', 'all.yaml']);
  expect([code, [...stderr.matchAll(/all\.yaml:\d+: \w+ "(\w+)"/g)].map(([, name]) => name)]).toEqual([
    2,
    ['open', 'column', 'prices', 'cron'],
  ]);
});

const answersStep = { name: 'answers', template: 'ask', forEach: 'rows' };

async function createJobFixture(job, simOptions) {
  const fixture = await createLocalFixture(simOptions);
  fixture.write('job.yaml', [
    ...['small', 'boss'].map((name) => createResource('Model', name, { baseURL: fixture.sim.url, model: name })),
    createResource('DataTable', 'rows', {
      source: { inline: createNumberedRows(6).map((row, index) => ({ ...row, half: index < 3 })) },
    }),
    createResource('SubtaskTemplate', 'ask', { model: 'small', prompt: '{{ text }}' }),
    createResource('SubtaskTemplate', 'combine', { model: 'small', prompt: 'Combine {{ rows | size }} of {{ half }}' }),
    createResource('AgentJob', 'job', job),
  ]);
  async function readPartial(...flags) {
    const result = await fixture.apwa(['job', 'results', 'job', '--state', '.apwa', '--partial', ...flags]);
    return { ...result, rows: result.stdout.split('\n').filter(Boolean).map(JSON.parse) };
  }
  return { ...fixture, readPartial, startRun: () => fixture.apwa(['run', '-f', 'job.yaml']) };
}

test('--partial gives the finished rows and groups of a running or killed run, with no request and no write', async () => {
  const steps = [
    answersStep,
    { name: 'halves', template: 'combine', forEach: 'answers', groupBy: ['half'], failedInputs: 'Skip' },
    { name: 'total', sql: 'SELECT count(*) AS n FROM answers', failedInputs: 'Skip' },
  ];
  const outputs = [{ name: 'result', from: 'answers', columns: ['id'], contract: { rowsMatch: 'rows' } }];
  const { startRun, readPartial, sim, store } = await createJobFixture(
    { steps, outputs },
    { rules: [{ contains: '<4>', action: 'hang' }] },
  );
  const running = startRun();
  await waitUntil(async () => (await readPartial()).stderr.includes('answers 5, halves 1'));
  running.child.kill('SIGKILL');
  await running;

  const storedTables = await store.list('tables/');
  expect((await readPartial()).rows).toEqual(['0', '1', '2', '3', '5'].map((id) => ({ id })));
  expect((await readPartial('--step', 'halves')).rows).toMatchObject([{ half: true }]);
  expect(await readPartial('--step', 'total')).toMatchObject({
    code: 1,
    rows: [],
    stderr: expect.stringContaining('--step'),
  });
  expect([sim.stats().requests, await store.list('tables/')]).toEqual([7, storedTables]);
});

test('--partial skips the failed rows of a finished step, as the run did', async () => {
  const steps = [
    answersStep,
    { name: 'kept', sql: "SELECT id, 'Again ' || text AS text FROM answers", failedInputs: 'Skip' },
    { name: 'again', template: 'ask', forEach: 'kept' },
  ];
  const { startRun, readPartial } = await createJobFixture(
    { steps, budget: { subtasks: 8 } },
    { rules: [{ contains: '<0>', action: 'refuse' }] },
  );
  expect((await startRun()).stderr).toContain('BudgetExhausted');
  expect((await readPartial()).rows.map(({ id }) => id)).toEqual(['1', '2']);
});

test("--partial follows a manager's plan, and gives the result once the run has ended", async () => {
  const stage = [STAGE[0], { ...STAGE[1], prompt: 'Q: {{ text }}' }];
  const task = { prompt: 'Answer.', manager: 'boss', models: ['small'], tables: ['rows'] };
  const { startRun, readPartial, sim } = await createJobFixture(
    { task, outputs: [{ name: 'out', contract: { rowsMatch: 'rows' } }] },
    {
      respond: createScriptedPlanner([{ turns: [calls(SET_PLAN, stage, PUBLISH)] }]),
      rules: [{ contains: 'Q: row <5>', action: 'hold' }],
    },
  );
  const running = startRun();
  await waitUntil(async () => (await readPartial()).rows.length === 5);
  sim.configure({ rules: null });
  await running;
  const { stderr, rows } = await readPartial();
  expect([stderr, rows.length]).toEqual(['', 6]);
});

test("job errors --file replaces an earlier run's error rows when no row failed", async () => {
  const { startRun, apwa, write, jsonl } = await createJobFixture({ steps: [answersStep] });
  await startRun();
  write('errors.jsonl', '{"id":"0"}\n');
  await apwa(['job', 'errors', 'job', '--state', '.apwa', '--file', 'errors.jsonl']);
  expect(jsonl('errors.jsonl')).toEqual([]);
});

test('purging a table and its job leaves no row, prompt or response in the state directory, even of a killed run', async () => {
  const { apwa, write, sim, dir } = await createLocalFixture();
  const findMarker = (marker) => findFilesContaining(join(dir, '.apwa'), marker);
  const purge = (...args) => apwa([args[0], 'purge', ...args.slice(1), '--state', '.apwa']);
  const startRun = (text) => {
    write('rows.csv', `text\n${text} one\n${text} two\n`);
    return apwa(['run', '-f', 'job.yaml', '--table', 'rows=rows.csv']);
  };
  write('job.yaml', [
    createResource('Model', 'm', { baseURL: sim.url, model: 'sim' }),
    createResource('SubtaskTemplate', 'echo', { model: 'm', prompt: '{{ text }}' }),
    createResource('DataTable', 'other', { source: { inline: [{ word: 'INNOCENT' }] } }),
    createResource('AgentJob', 'job', {
      steps: [
        { name: 'word', sql: 'SELECT * FROM other' },
        { name: 'echo', template: 'echo', forEach: 'rows' },
      ],
      outputs: [{ name: 'out', from: 'echo' }],
    }),
  ]);
  expect(await startRun('SECRET')).toMatchObject({ code: 0 });
  expect(new Set((await findMarker('SECRET')).map((path) => path.split('/')[0]))).toEqual(
    new Set(['answers', 'tables']),
  );

  sim.configure({ rules: [{ contains: 'two', action: 'hold' }] });
  const killed = startRun('SECRET again');
  await waitUntil(() => sim.stats().requests === 4);
  expect((await purge('job', 'job')).stderr).toContain('Another apwa process');
  killed.child.kill('SIGKILL');
  await killed;

  expect((await purge('table', 'rows')).stdout).toMatch(/Not erased: AgentJob "job"[^]*Out of reach/);
  expect(await findMarker('SECRET')).not.toEqual([]);
  expect((await purge('job', 'job')).stdout).toMatch(/the output "out"[^]*Not erased: DataTable "other"/);
  expect(await findMarker('SECRET')).toEqual([]);
  expect((await apwa(['table', 'get', 'other', '--state', '.apwa'])).stdout).toContain('INNOCENT');
  expect(await purge('job', 'job')).toMatchObject({ code: 2 });
});

test('a graph is optimized once, drawn and exported, and serves its result when approved', async () => {
  const { apwa, write, sim } = await createLocalFixture({ respond: createAgentResponder(WORLD, 0.03) });
  write('graph.yaml', [
    createResource('Model', 'small', { baseURL: sim.url, model: 'sim', parameters: { max_tokens: 20 } }),
    createResource('DataTable', 'questions', { source: { inline: createQuestionRows(60) } }),
    createResource('WorkflowGraph', 'math', createSlowChain({ promotion: 'Approval' })),
  ]);
  const countRequestsPerQuery = async (...flags) => {
    const server = apwa(['serve', '-f', 'graph.yaml', '--port', '0', ...flags]);
    const [baseURL] = /http\S+/.exec(await once(server.child.stderr, 'data'));
    const before = sim.stats().requests;
    await new OpenAI({ baseURL, apiKey: 'none' }).chat.completions.create(QUESTION);
    server.child.kill();
    expect((await server).code).toBe(0);
    return sim.stats().requests - before;
  };

  const { stdout, stderr } = await apwa(['run', '-f', 'graph.yaml', '-o', 'json']);
  const { metadata } = JSON.parse(stdout).items.find(({ kind }) => kind === 'WorkflowGraph');
  const requestCount = sim.stats().requests;
  expect([(await apwa(['run', '-f', 'graph.yaml'])).code, sim.stats().requests]).toEqual([0, requestCount]);
  expect([
    await countRequestsPerQuery(),
    await countRequestsPerQuery(.../--approve \w+/.exec(stderr)[0].split(' ')),
  ]).toEqual([3, 2]);

  const runGraphCommand = async (...args) => (await apwa(['graph', ...args, 'math', '--state', '.apwa'])).stdout;
  expect(parse(await runGraphCommand('export')).spec).toMatchObject(
    JSON.parse(metadata.annotations['apwa.dev/optimized-dag']),
  );
  expect(await runGraphCommand('draw', '--format', 'mermaid')).toMatch(/Before[^]*planner[^]*gantt[^]*After/);
});

test('init --only splits its output between the Model and the objects that an editor may apply', async () => {
  const { apwa, write } = await createLocalFixture();
  write('notes.csv', 'text\nwords\n');
  const printManifests = async (...flags) =>
    (await apwa(['init', 'notes.csv', '--model-name', 'shared', ...flags])).stdout
      .split('---\n')
      .map((text) => parse(text));
  const [all, model, job] = await Promise.all(
    [[], ['--only', 'model'], ['--only', 'job']].map((flags) => printManifests(...flags)),
  );
  expect(model).toMatchObject([{ kind: 'Model', metadata: { name: 'shared' } }]);
  expect(job).toMatchObject([{ kind: 'SubtaskTemplate', spec: { model: 'shared' } }, { kind: 'AgentJob' }]);
  expect([...model, ...job]).toEqual(all);
});
