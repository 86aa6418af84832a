import { describe, expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import {
  createLocalFixture,
  createNumberedRows,
  createOutputSpec,
  createResource,
  waitUntil,
} from '../testing/local-fixture.ts';
import { FailureWindow } from './failure-breaker.ts';

const createJob = (rows, template = {}, job = {}) => ({
  data: { rows },
  templates: { echo: { prompt: '{{ text }}', ...template } },
  steps: [{ name: 'map', template: 'echo', forEach: 'rows' }],
  outputs: [{ name: 'out' }],
  ...job,
});
const markRows = (rowCount, isBad) =>
  createNumberedRows(rowCount).map((row, index) => (isBad(index) ? { ...row, text: `bad ${row.text}` } : row));
const REJECT_BAD_ROWS = [{ contains: 'bad', action: 'echoError' }];
const OUTPUT = createOutputSpec({ answer: { type: 'string' } });

async function waitForStall(run) {
  await waitUntil(() => run.getState().stall);
  return run.getState().stall;
}

describe('HTTP 400', () => {
  test('for every row from mid-run on stalls the run, fails no row, and ends when a probe is accepted', async () => {
    const { start, sim } = await createLocalFixture();
    const { run, result, controls } = await start(
      createJob(createNumberedRows(3000), {}, { budget: { subtasks: 100 } }),
    );
    await waitForStall(run);
    sim.configure({ rules: [{ contains: '', action: 'echoError' }] });
    run.setControls({ ...controls, budget: undefined });
    const stall = await waitForStall(run);
    expect(stall).toEqual({ reason: 'RequestRejected', message: expect.stringContaining('of step "map" failed') });
    expect(sim.stats().requests).toBeLessThan(400);
    expect(run.getState().progress.failed).toBe(0);

    sim.configure({ rules: null });
    expect((await result).progress).toMatchObject({ succeeded: 3000, failed: 0, usage: { calls: 3000 } });
  });

  test.each([
    ['a sorted run within tolerateFailures', 1000, (index) => index < 500, 500, true],
    ['the last rows', 300, (index) => index >= 290, 10, true],
    ['a third of all rows, beyond tolerateFailures', 900, (index) => index % 3 === 0, 0, false],
  ])('for %s gives error rows, with one request each', async (_name, rowCount, isBad, tolerateFailures, succeeded) => {
    const { run, sim } = await createLocalFixture({ rules: REJECT_BAD_ROWS, latency: 5 });
    const result = await run(createJob(markRows(rowCount, isBad), {}, { tolerateFailures }));
    const failed = [...Array(rowCount).keys()].filter(isBad).length;
    expect(result).toMatchObject({ succeeded, progress: { failed, succeeded: rowCount - failed } });
    expect(sim.stats().requests).toBe(rowCount);
  });

  test('that names a parameter stalls a small job only if no response was ever accepted', async () => {
    const { run, start, sim } = await createLocalFixture();
    const runToFailure = (job) => run(job).then(({ reason, progress }) => [reason, progress.failed]);
    sim.configure({ rules: [{ contains: 'bad', action: 'badParameter' }] });
    const stalled = await start(createJob(markRows(3, () => true)));
    expect((await waitForStall(stalled.run)).message).toContain('does not accept temperature');
    await stalled.run.stop();

    const job = createJob(markRows(6, (index) => index > 2));
    expect(await runToFailure(job)).toEqual(['SubtasksFailed', 3]);
    // Now the good rows are cached, so every request of the run is rejected.
    expect(await runToFailure(job)).toEqual(['SubtasksFailed', 3]);
  });

  test("shows the provider's text on the terminal, and keeps it out of status", async () => {
    const { apwa, write, sim } = await createLocalFixture({ rules: [{ contains: '', action: 'echoError' }] });
    const { templates, steps } = createJob([]);
    write('job.yaml', [
      createResource('Model', 'm', { baseURL: sim.url, model: 'm' }),
      createResource('DataTable', 'rows', { source: { inline: createNumberedRows(500) } }),
      createResource('SubtaskTemplate', 'echo', { model: 'm', ...templates.echo }),
      createResource('AgentJob', 'job', { steps }),
    ]);
    const { code, stdout, stderr } = await apwa(['run', '-f', 'job.yaml', '-o', 'json']);
    expect([code, stderr]).toEqual([1, expect.stringContaining('Cannot process')]);
    expect(stdout).toContain('RequestRejected');
    expect(stdout).not.toContain('Cannot process');
    expect((await apwa(['job', 'errors', 'job', '--state', '.apwa'])).stderr).toContain('Cannot process');
  });
});

describe('billed failures', () => {
  const assertions = [{ that: 'output.answer == "never"', message: 'It must be "never".' }];

  test.each([
    ['SchemaViolation', { output: OUTPUT }, 'offSchema'],
    ['Truncated', {}, 'truncate'],
    ['Refused', {}, 'refuse'],
    ['AssertionFailed', { output: { ...OUTPUT, assertions } }, 'delay'],
  ])('%s on every row stalls the run within 400 requests', async (reason, template, action) => {
    const { start, sim } = await createLocalFixture({ rules: [{ contains: '', action }], latency: 5 });
    const { run } = await start(createJob(createNumberedRows(3000), template));
    expect(await waitForStall(run)).toEqual({ reason: 'SubtasksFailing', message: expect.stringContaining(reason) });
    expect(sim.stats().requests).toBeLessThan(400);
    await run.stop();
  });

  test('a sorted run within tolerateFailures finishes', async () => {
    const { run } = await createLocalFixture({ rules: [{ contains: 'bad', action: 'offSchema' }] });
    const rows = markRows(400, (index) => index < 200);
    const result = await run(createJob(rows, { output: OUTPUT }, { tolerateFailures: 200 }));
    expect(result).toMatchObject({ succeeded: true, progress: { succeeded: 200, failed: 200 } });
  });

  test('rows that all need one correction finish', async () => {
    const respond = ({ messages }) => (messages.length > 2 ? '{"answer":"a"}' : 'no JSON');
    const { run, sim } = await createLocalFixture({ respond });
    expect((await run(createJob(createNumberedRows(400), { output: OUTPUT }))).progress.succeeded).toBe(400);
    expect(sim.stats().requests).toBe(800);
  });
});

test('the window never reports failure while every fifth subtask succeeds', async () => {
  await fc.assert(
    fc.property(fc.array(fc.integer({ min: 1, max: 21 }), { minLength: 200, maxLength: 400 }), (requestCounts) => {
      const window = new FailureWindow();
      return requestCounts.every((requestCount, index) => {
        window.add(requestCount, index % 5 ? { reason: 'Refused', message: '' } : undefined);
        return !window.summarizeIfFailing();
      });
    }),
    { seed: 1, numRuns: 20 },
  );
});
