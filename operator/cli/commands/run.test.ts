import { existsSync, mkdirSync, readdirSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from '@jest/globals';
import {
  createLocalFixture,
  createNumberedRows,
  createOutputSpec,
  createResource,
  waitUntil,
} from '../../testing/local-fixture.ts';

const RUN = ['run', '-f', 'job.yaml', '--table', 'tickets=tickets.jsonl', '--out', 'out'];

async function createRedactFixture({ rows = 5, sim, model, job, extraResources = [] } = {}) {
  const fixture = await createLocalFixture(sim);
  fixture.write(
    'tickets.jsonl',
    createNumberedRows(rows)
      .map((row) => `${JSON.stringify(row)}\n`)
      .join(''),
  );
  fixture.write('job.yaml', [
    createResource('AgentJob', 'redact', {
      steps: [{ name: 'clean', template: 'redact', forEach: 'tickets' }],
      outputs: [{ name: 'clean-tickets', columns: ['id', 'redacted'], contract: { rowsMatch: 'tickets' } }],
      ...job,
    }),
    createResource('SubtaskTemplate', 'redact', {
      model: 'm',
      prompt: '{{ text }}',
      output: createOutputSpec({ redacted: { type: 'string' } }),
    }),
    createResource('Model', 'm', { baseURL: fixture.sim.url, model: 'sim', ...model }),
    ...extraResources,
  ]);
  return fixture;
}

test('a failed run writes the good rows and the errors, and the next requests only what is missing', async () => {
  const { apwa, jsonl, sim } = await createRedactFixture({
    sim: { rules: [{ contains: '<1>', action: 'refuse', times: 1 }] },
  });
  const failed = await apwa([...RUN, '-o', 'json']);
  expect(failed.code).toBe(1);
  const job = JSON.parse(failed.stdout).items.find(({ kind }) => kind === 'AgentJob');
  expect(job.status.conditions).toContainEqual(
    expect.objectContaining({ type: 'Failed', status: 'True', reason: 'SubtasksFailed' }),
  );
  expect(jsonl('out/clean-tickets.jsonl').map(({ id }) => id)).toEqual(['0', '2', '3', '4']);
  expect(jsonl('out/clean-tickets.errors.jsonl')).toMatchObject([{ id: '1', _error: { reason: 'Refused' } }]);

  expect((await apwa(RUN)).code).toBe(0);
  expect([
    jsonl('out/clean-tickets.jsonl').length,
    jsonl('out/clean-tickets.errors.jsonl'),
    sim.stats().requests,
  ]).toEqual([5, undefined, 6]);
});

test('the first error rows of each reason can be read while a run is in progress, and after it has stalled', async () => {
  const [refuse, hold] = [
    { contains: '<1', action: 'refuse' },
    { contains: '<0>', action: 'hold' },
  ];
  const { apwa, sim } = await createRedactFixture({
    rows: 200,
    sim: { rules: [refuse, hold] },
    job: { budget: { subtasks: 199 } },
  });
  const readErrors = async () =>
    (await apwa(['job', 'errors', 'redact', '--state', '.apwa'])).stdout.split('\n').filter(Boolean).map(JSON.parse);
  const running = apwa(RUN);
  await waitUntil(async () => (await readErrors()).length === 20);
  sim.configure({ rules: [refuse], respond: () => 'not JSON' });
  expect((await running).stderr).toContain('BudgetExhausted');
  const errorsByReason = Object.groupBy(await readErrors(), ({ _error }) => _error.reason);
  expect(errorsByReason.Refused).toHaveLength(20);
  expect(errorsByReason.SchemaViolation).toMatchObject([
    { id: '0', _detail: 'not JSON', _prompt: expect.stringContaining('row <0>') },
  ]);
});

test.each([
  ['SIGINT', 0],
  ['SIGKILL', 16],
])('it resumes after %s, repeating at most %i calls, and two processes cannot run one job', async (signal, repeats) => {
  const sim = { latency: 100, rules: [{ contains: '<39>', action: 'hold' }] };
  const fixture = await createRedactFixture({ rows: 40, sim, model: { limits: { concurrency: 4 } } });
  const first = fixture.apwa(RUN);
  await waitUntil(() => fixture.sim.stats().requests === 40);
  expect((await fixture.apwa(RUN)).stderr).toContain('already running');
  first.child.kill(signal);
  fixture.sim.configure({ rules: null });
  expect((await first).code).not.toBe(0);
  expect((await fixture.apwa(RUN)).code).toBe(0);
  expect(fixture.jsonl('out/clean-tickets.jsonl')).toHaveLength(40);
  expect(fixture.sim.stats().repeats).toBeLessThanOrEqual(repeats);
  expect(readdirSync(join(fixture.dir, '.apwa')).filter((name) => name.startsWith('.run'))).toEqual([]);
});

test("a key comes from a Secret or a named variable, and never from the SDK's own variables", async () => {
  const secret = { apiVersion: 'v1', kind: 'Secret', metadata: { name: 'llm' }, data: { key: btoa('wrong') } };
  const { apwa, sim } = await createRedactFixture({
    sim: { apiKey: 'right' },
    model: { apiKeySecretRef: { name: 'llm', key: 'key' } },
    extraResources: [secret],
  });
  const env = { OPENAI_API_KEY: 'right', OPENAI_CUSTOM_HEADERS: 'Authorization: Bearer right', MINE: 'right' };
  expect(await apwa(RUN, env)).toMatchObject({ code: 1, stderr: expect.stringContaining('Stalled (Unauthorized)') });
  expect(sim.stats().distinct).toBe(0);
  expect((await apwa([...RUN, '--secret', 'llm/key=MINE'], env)).code).toBe(0);
});

test('a sample and a dry run publish nothing, and the dry run counts what the sample cached', async () => {
  const { apwa, sim, jsonl, dir } = await createRedactFixture({ model: { pricing: { input: 1000, output: 1000 } } });
  expect((await apwa([...RUN, '--sample', '2'])).stderr).toMatch(/Projected for every row: 5 calls, \d+ tokens, cost/);
  const { stdout, code } = await apwa([...RUN, '--dry-run']);
  expect(stdout).toMatch(/user: row <0>[^]*estimated: 3 calls, \d+ tokens, cost [\d.]+; 2 reused/);
  expect([code, sim.stats().requests, jsonl('out/clean-tickets.sample.jsonl').length]).toEqual([0, 2, 2]);
  expect(existsSync(join(dir, 'out/clean-tickets.jsonl'))).toBe(false);
});

test('a job runs after the job whose output it reads, and a dry run cannot estimate it', async () => {
  const { apwa, write, jsonl } = await createRedactFixture();
  const steps = [{ name: 'count', sql: 'SELECT count(*) AS n FROM "clean-tickets"' }];
  write('first.yaml', [createResource('AgentJob', 'tally', { steps, outputs: [{ name: 'tally' }] })]);
  expect(await apwa(['run', '-f', 'first.yaml', ...RUN.slice(1), '--dry-run'])).toMatchObject({
    code: 0,
    stdout: expect.stringMatching(/redact, estimated: 5 calls[^]*AgentJob tally cannot be estimated yet/),
    stderr: '',
  });
  expect((await apwa(['run', '-f', 'first.yaml', ...RUN.slice(1)])).code).toBe(0);
  expect(jsonl('out/tally.jsonl')).toEqual([{ n: 5 }]);
});

test('invalid input exits with 2 and names the file, line and field', async () => {
  const { apwa, write, sim } = await createRedactFixture();
  write(
    'bad.yaml',
    '# a comment\n---\napiVersion: apwa.dev/v1alpha1\nkind: SubtaskTemplate\nmetadata: {name: t}\nspec:\n  model: m\n  promt: hi\n',
  );
  const { code, stderr } = await apwa([...RUN, '-f', 'bad.yaml']);
  expect([code, stderr]).toEqual([
    2,
    'error: bad.yaml:8: spec.promt: unknown field\nbad.yaml:6: spec: set exactly one of prompt, tool\n',
  ]);
  expect(await apwa([...RUN, '--table', 'ticket=tickets.jsonl'])).toMatchObject({
    code: 2,
    stderr: expect.stringContaining('only the tables tickets'),
  });
  expect(sim.stats().requests).toBe(0);
});

const PIPE = ['run', '-f', 'job.yaml', '--table', 'tickets=-', '--out', '-'];

test.each([
  ['JSONL by default', '{"id":"0","text":"<0>"}\n{"id":"1","text":"<1>"}\n', [], undefined],
  ['the format of --stdin-format', 'id,text\n0,<0>\n1,<1>\n', ['--stdin-format', 'csv'], { type: 'json' }],
  ["the DataTable's format", 'id|text\n0|<0>\n1|<1>\n', [], { type: 'csv', delimiter: '|' }],
])('standard input is read as %s, and standard output gets only the good rows', async (_, input, flags, format) => {
  const { apwa, dir } = await createRedactFixture({
    sim: { rules: [{ contains: '<1>', action: 'refuse' }] },
    extraResources: format ? [createResource('DataTable', 'tickets', { source: { inline: [] }, format })] : [],
  });
  const running = apwa([...PIPE, ...flags]);
  running.child.stdin.end(input);
  const { code, stdout, stderr } = await running;
  expect([code, JSON.parse(stdout)]).toEqual([1, { id: '0', redacted: expect.any(String) }]);
  expect(stderr).toContain('Error rows not printed: 1. See: apwa job errors redact');
  expect(existsSync(join(dir, '-'))).toBe(false);
});

test.each([
  [['-f', '-'], 'standard input: -f -, --table tickets=-'],
  [['--table', 'other=-'], 'standard input: --table tickets=-, --table other=-'],
  [['-o', 'json'], 'standard output: --out -, -o json'],
  [['-f', 'second.yaml'], 'have 2: clean-tickets, second'],
])('%j conflicts with a pipe', async (flags, expectedMessage) => {
  const { apwa, write } = await createRedactFixture();
  const steps = [{ name: 's', sql: 'SELECT 1' }];
  write('second.yaml', [createResource('AgentJob', 'second', { steps, outputs: [{ name: 'second' }] })]);
  expect(await apwa([...PIPE, ...flags])).toEqual({
    code: 2,
    stdout: '',
    stderr: expect.stringContaining(expectedMessage),
  });
});

const RUN_WITH_OUT = ['run', '-f', 'job.yaml', '--out', 'out'];

async function createOutFixture() {
  const fixture = await createLocalFixture();
  const writeJob = (prompt, job) =>
    fixture.write('job.yaml', [
      createResource('Model', 'm', { baseURL: fixture.sim.url, model: 'sim' }),
      createResource('DataTable', 'rows', { source: { inline: createNumberedRows(3) } }),
      createResource('SubtaskTemplate', 'ask', { model: 'm', prompt }),
      createResource('AgentJob', 'job', {
        steps: [{ name: 'answer', template: 'ask', forEach: 'rows' }],
        outputs: [{ name: 'result' }],
        ...job,
      }),
    ]);
  writeJob('{{ text }}');
  return {
    ...fixture,
    writeJob,
    listOut: () => readdirSync(join(fixture.dir, 'out'), { recursive: true }).map(String).sort(),
  };
}

test('failed and stalled runs keep the last complete result in the archive, and success deletes it', async () => {
  const { apwa, writeJob, write, jsonl, sim, listOut } = await createOutFixture();
  await apwa(RUN_WITH_OUT);
  const completeRows = jsonl('out/result.jsonl');
  write('out/notes.jsonl', '{}');
  writeJob('New {{ text }}');
  sim.configure({ rules: [{ contains: '<1>', action: 'refuse' }] });
  await apwa(RUN_WITH_OUT);
  expect(jsonl('out/result.jsonl')).toHaveLength(2);

  writeJob('Newer {{ text }}', { budget: { subtasks: 1 } });
  expect((await apwa(RUN_WITH_OUT)).stderr).toContain('BudgetExhausted');
  expect(listOut().filter((name) => !name.startsWith('.previous'))).toEqual(['notes.jsonl']);
  expect(jsonl('out/.previous/result.jsonl')).toEqual(completeRows);

  writeJob('{{ text }}');
  await apwa(RUN_WITH_OUT);
  expect(listOut()).toEqual(['notes.jsonl', 'result.jsonl']);
});

test.each([
  ['a manifest that does not parse', ({ write }) => write('job.yaml', 'kind: [')],
  ['an unknown column', ({ writeJob }) => writeJob('{{ missing }}')],
])('a run with %s leaves no earlier result', async (_, breakJob) => {
  const fixture = await createOutFixture();
  await fixture.apwa(RUN_WITH_OUT);
  breakJob(fixture);
  expect((await fixture.apwa(RUN_WITH_OUT)).code).toBe(2);
  expect(fixture.listOut()).toEqual(['.previous', '.previous/result.jsonl']);
});

test('a sample and a dry run keep the result, and a killed run does not', async () => {
  const { apwa, writeJob, sim, listOut } = await createOutFixture();
  await apwa(RUN_WITH_OUT);
  await apwa([...RUN_WITH_OUT, '--sample', '1']);
  const { stdout, stderr } = await apwa([...RUN_WITH_OUT, '--dry-run', '-o', 'json']);
  expect(JSON.parse(stdout).items.at(-1).status.progress.projected.calls).toBe(0);
  expect(stderr).toContain('3 reused');
  expect(listOut()).toEqual(['result.jsonl', 'result.sample.jsonl']);

  writeJob('New {{ text }}');
  sim.configure({ rules: [{ contains: '', action: 'hang' }] });
  const running = apwa(RUN_WITH_OUT);
  await waitUntil(() => sim.stats().requests > 3);
  running.child.kill('SIGKILL');
  await running;
  expect(listOut()).toEqual(['.previous', '.previous/result.jsonl', 'result.sample.jsonl']);
});

test('an input file with the name of an output is not moved', async () => {
  const { apwa, writeJob, write, jsonl, dir } = await createOutFixture();
  mkdirSync(join(dir, 'out'));
  write('out/result.jsonl', '{"text":"a"}\n{"text":"b"}\n');
  writeJob('{{ text }}', { budget: { subtasks: 1 } });
  expect((await apwa([...RUN_WITH_OUT, '--table', 'rows=out/*.jsonl'])).stderr).toMatch(
    /is an input[^]*BudgetExhausted/,
  );
  expect(jsonl('out/result.jsonl')).toEqual([{ text: 'a' }, { text: 'b' }]);
});
