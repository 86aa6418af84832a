import { readFile } from 'node:fs/promises';
import { setTimeout as sleep } from 'node:timers/promises';
import { beforeAll, expect, test } from '@jest/globals';
import { apwa, createResource, formatList, install, parseJsonLines, waitUntil, withTestNamespace } from './harness.ts';
import { createJob, createSecret, createTemplate, createTickets, createTicketTable } from './redaction.ts';
import { countPeakPerSecond } from './status-writes.ts';

beforeAll(install);

const message = (object) => object.status.conditions[0].message;
const ids = (rows) => rows.map(({ id }) => id);

test.concurrent(
  'a missing key and a wrong one stall the job, and fixing the Model or the Secret lets it finish',
  withTestNamespace({ apiKey: 'right' }, async (t) => {
    const keyed = (name) => t.createModel({ apiKeySecretRef: { name, key: 'apiKey' } });
    await t.apply(
      keyed('absent'),
      createTicketTable(20),
      createTemplate(),
      createJob(),
      createSecret('llm', { apiKey: 'wrong' }),
    );
    expect(message(await t.waitForCondition('AgentJob', 'redact', 'KeyMissing'))).toContain('absent');

    await t.apply(keyed('llm'));
    const stalled = await t.waitForCondition('AgentJob', 'redact', 'Unauthorized');
    expect(stalled.status.progress.failed).toBe(0);
    // A stalled job has its Jobs only between releases.
    const items = await waitUntil('the manager and worker Jobs', async () => {
      const list = JSON.parse(await t.kubectl('get', 'jobs', '-o', 'json'));
      return list.items.length === 2 && list.items;
    });
    const holders = items.filter((item) => JSON.stringify(item.spec).includes('"llm"'));
    expect(holders.map(({ metadata }) => metadata.labels['apwa.dev/role'])).toEqual(['worker']);

    await t.apply(createSecret('llm', { apiKey: 'right' }));
    const done = await t.waitForCondition('AgentJob', 'redact', 'Complete');
    expect(done.status).toMatchObject({ run: stalled.status.run, progress: { succeeded: 20 } });
  }),
);

test.concurrent(
  'a pushed file comes back in order, the same as from a local run, and applying again does nothing',
  withTestNamespace({ latency: { median: 20, p99: 200 } }, async (t) => {
    const path = await t.writeFile('tickets.json', JSON.stringify(createTickets(1000)));
    const manifests = [t.createModel(), createTemplate(), createJob({ workers: 2 })];
    await t.apwa('table', 'push', 'tickets', path);
    await t.apply(...manifests);
    await t.kubectl('wait', 'agentjob/redact', '--for=condition=Complete', '--timeout=120s');
    const rows = await t.readRows('clean-tickets');
    expect(ids(rows)).toEqual(ids(createTickets(1000)));
    expect(t.sim.stats().requests).toBe(1000);

    await waitUntil(
      'the children to go',
      async () => !(await t.kubectl('get', 'pods,jobs,networkpolicies', '-o', 'name')),
    );
    const writes = t.history.length;
    await t.apply(...manifests);
    await sleep(1500);
    expect(t.history).toHaveLength(writes);

    await t.kubectl('delete', 'agentjob', 'redact');
    expect(await t.apwa('table', 'get', 'clean-tickets', '--format=csv', '--limit=1')).toMatch(
      /^id,redacted\n0000,.*\n$/,
    );
    await t.apply(...manifests);
    expect(await t.apwa('job', 'watch', 'redact')).toContain('1,000 reused');
    expect(t.sim.stats().requests).toBe(1000);

    const file = await t.writeFile('job.json', formatList(manifests));
    await apwa(
      'run',
      '-f',
      file,
      '--table',
      `tickets=${path}`,
      '--state',
      `${t.directory}/state`,
      '--out',
      t.directory,
    );
    expect(parseJsonLines(await readFile(`${t.directory}/clean-tickets.jsonl`, 'utf8'))).toEqual(rows);
    expect(parseJsonLines(await apwa('job', 'results', 'redact', '--state', `${t.directory}/state`))).toEqual(rows);
  }),
);

test.concurrent(
  'a truncated and an off-schema answer are error rows, the rest is readable, and the job fails',
  withTestNamespace(
    {
      rules: [
        { contains: '<3>', action: 'truncate' },
        { contains: '<5>', action: 'offSchema' },
      ],
    },
    async (t) => {
      await t.apply(t.createModel(), createTicketTable(10), createTemplate({ retries: 1 }), createJob());
      const failed = await t.waitForCondition('AgentJob', 'redact', 'Failed');
      expect(failed.status.progress).toMatchObject({ succeeded: 8, failed: 2 });
      expect(JSON.stringify(failed.status)).not.toContain('Ticket');
      expect(ids(parseJsonLines(await t.apwa('job', 'errors', 'redact')))).toEqual(['0003', '0005']);
      expect(parseJsonLines(await t.apwa('job', 'results', 'redact'))).toHaveLength(8);
      expect(t.getLatest('DataTable', 'clean-tickets')).toBeUndefined();
    },
  ),
);

test.concurrent(
  'a budget pauses the run, suspend holds it, an edited input outdates it and spends nothing, all at one status a second',
  withTestNamespace({}, async (t) => {
    const writes = await t.watchStatusWrites();
    await t.apply(t.createModel(), createTicketTable(20), createTemplate(), createJob({ budget: { subtasks: 5 } }));
    const paused = await t.waitForCondition('AgentJob', 'redact', 'BudgetExhausted');
    await t.patch('AgentJob', 'redact', { suspend: true, budget: { subtasks: 100 } });
    await t.waitForCondition('AgentJob', 'redact', 'Suspended');
    await sleep(2500);
    expect(t.sim.stats().requests).toBe(5);
    await t.patch('AgentJob', 'redact', { suspend: false });
    expect((await t.waitForCondition('AgentJob', 'redact', 'Complete')).status.run).toBe(paused.status.run);

    await t.apply(createTicketTable(22));
    expect((await t.waitForCondition('AgentJob', 'redact', 'Outdated')).status.run).toBe(paused.status.run);
    expect(t.sim.stats().requests).toBe(20);
    await t.patch('AgentJob', 'redact', { rerunOnChange: true });
    const again = await t.waitForCondition('AgentJob', 'redact', 'Complete');
    expect(again.status.progress).toMatchObject({ succeeded: 22, reused: 20 });
    expect(await t.readRows('clean-tickets')).toHaveLength(22);
    expect(countPeakPerSecond(writes)).toBe(1);

    await t.apply(createJob({}, 'rival'));
    expect(message(await t.waitForCondition('AgentJob', 'rival', 'OutputConflict'))).toContain('"redact"');
  }),
);

test.concurrent(
  'a three-level summary of a derived table runs, applied in reverse order',
  withTestNamespace({}, async (t) => {
    const output = { schema: { type: 'object', required: ['summary'], properties: { summary: { type: 'string' } } } };
    const book = ['One', '', 'Two', 'Three', 'Four'].map((text, i) => ({ chapter: i < 3 ? 'I' : 'II', text }));
    const steps = [
      { name: 'notes', template: 'summarize', forEach: 'paragraphs' },
      { name: 'chapters', template: 'combine', forEach: 'notes', groupBy: ['chapter'] },
      { name: 'whole', template: 'combine', forEach: 'chapters', groupBy: [] },
    ];
    const outputs = [
      { name: 'chapter-summaries', from: 'chapters', contract: { unique: ['chapter'] } },
      { name: 'book-summary', from: 'whole', contract: { rows: 1 } },
    ];
    const sql = 'SELECT chapter, text FROM book WHERE length(text) > 0';
    const combine = '{% for row in rows %}- {{ row.summary }}\n{% endfor %}';
    await t.apply(createResource('AgentJob', 'summarize', { steps, outputs }));
    await t.waitForCondition('AgentJob', 'summarize', 'WaitingForInputs');
    await t.apply(
      createResource('SubtaskTemplate', 'combine', { model: 'small', prompt: combine, output }),
      createResource('SubtaskTemplate', 'summarize', { model: 'small', prompt: '{{ text }}', output }),
      createResource('DataTable', 'paragraphs', { derive: { from: ['book'], sql } }),
      createResource('DataTable', 'book', { source: { inline: book } }),
      t.createModel(),
    );
    await t.waitForCondition('AgentJob', 'summarize', 'Complete');
    expect((await t.readRows('chapter-summaries')).map(({ chapter }) => chapter)).toEqual(['I', 'II']);
    expect(t.sim.stats().requests).toBe(4 + 2 + 1);
    const { digest } = t.getLatest('DataTable', 'book').status;
    expect(t.getLatest('DataTable', 'paragraphs').status.lineage).toEqual({ inputs: [{ name: 'book', digest }] });
    expect(t.getLatest('DataTable', 'book-summary').status).toMatchObject({ rows: 1, lineage: { job: 'summarize' } });
  }),
);

test.concurrent(
  'bad manifests are rejected or explained, and a fixed template starts the job anew as a sample',
  withTestNamespace({}, async (t) => {
    const both = { steps: [{ name: 'clean', template: 'redact', sql: 'SELECT 1' }] };
    await expect(t.apply(createJob(both))).rejects.toThrow('set exactly one of template, sql');
    const loopback = t.createModel({ baseURL: 'http://127.0.0.1:8000/v1' });
    await t.apply(loopback, createTicketTable(10), createTemplate({ prompt: '{{ txet }}' }), createJob({ sample: 3 }));
    await t.waitForCondition('AgentJob', 'redact', 'LoopbackURL');
    await t.apply(t.createModel());
    expect(message(await t.waitForCondition('AgentJob', 'redact', 'Failed'))).toContain('txet');
    await t.apply(createTemplate());
    const sampled = await t.waitForCondition('AgentJob', 'redact', 'Sampled');
    expect(sampled.status.progress).toMatchObject({ usage: { calls: 3 }, projected: { calls: 10 } });
    expect(t.getLatest('DataTable', 'clean-tickets')).toBeUndefined();
  }),
);
