import { execFileSync, spawn } from 'node:child_process';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { expect, test } from '@jest/globals';
import { BATCH_FAULTS, createTwoStepJob, PRICES } from '../operator/testing/batch-job.ts';
import { createLocalFixture, createNumberedRows } from '../operator/testing/local-fixture.ts';
import { findFreePort } from '../operator/testing/ports.ts';

const TIMEOUT_MS = 1_200_000;
const RUN = ['run', '-f', 'job.yaml', '--table', 'tickets=tickets.jsonl', '--out', 'out', '-o', 'json'];

async function createJobFixture(rowCount, simOptions) {
  const fixture = await createLocalFixture({ log: false, models: { '*': { prices: PRICES } }, ...simOptions });
  const lines = createNumberedRows(rowCount).map((row) => `${JSON.stringify(row)}\n`);
  fixture.write('tickets.jsonl', lines.join(''));
  const startJob = (job, model) => {
    fixture.write('job.yaml', createTwoStepJob({ baseURL: fixture.sim.url, ...model }, job));
    return fixture.apwa(RUN);
  };
  const runJob = async (job, model) => {
    const { code, stdout, stderr } = await startJob(job, model);
    if (code) throw new Error(stderr);
    const { progress } = JSON.parse(stdout).items.find(({ kind }) => kind === 'AgentJob').status;
    return { progress, rows: fixture.jsonl('out/topics.jsonl'), bill: fixture.sim.stats() };
  };
  return { ...fixture, startJob, runJob };
}

test.each(['ChatCompletions', 'AnthropicMessages'])(
  '120,000 rows in two steps cost half, through a kill and every batch fault, on %s',
  async (protocol) => {
    const rowCount = 120_000;
    const standard = await (await createJobFixture(rowCount)).runJob({}, { protocol });
    const { sim, startJob, runJob } = await createJobFixture(rowCount, { batchFaults: BATCH_FAULTS });
    const killed = startJob({ serviceTier: 'Batch' }, { protocol });
    while (!sim.stats().batches.length && killed.child.exitCode === null) await sleep(100);
    killed.child.kill('SIGKILL');
    expect((await killed).code).toBeNull();

    const { progress, rows, bill } = await runJob({ serviceTier: 'Batch' }, { protocol });
    const figures = { standardBill: standard.bill.cost, batchBill: bill.cost, reported: progress.usage.cost };
    console.log(
      protocol,
      figures,
      bill.batches.map(({ status, requestCount }) => `${status} ${requestCount}`).join(', '),
    );
    expect(rows).toHaveLength(rowCount);
    expect(rows.findIndex((row, index) => JSON.stringify(row) !== JSON.stringify(standard.rows[index]))).toBe(-1);
    expect(bill).toMatchObject({ timesBilled: { 1: 2 * rowCount }, billedRequests: 2 * rowCount, storedFiles: 0 });
    expect(bill.cost / standard.bill.cost).toBeCloseTo(0.5, 6);
    expect(progress.usage.cost / bill.cost).toBeCloseTo(1, 6);
  },
  TIMEOUT_MS,
);

test(
  'a two-step job completes on ogx, a third-party batch server, and leaves no file there',
  async () => {
    const rowCount = 200;
    const { sim, dir, runJob } = await createJobFixture(rowCount, {
      rules: [{ contains: '<7>', action: 'offSchema', times: 1 }],
    });
    const ogxDirectory = join(import.meta.dirname, 'ogx');
    const command = execFileSync(join(ogxDirectory, 'install.sh'), { encoding: 'utf8' }).trim();
    const port = await findFreePort('127.0.0.1');
    const baseURL = `http://127.0.0.1:${port}/v1`;
    // --insecure selects HTTP, on the loopback address that the configuration names.
    const server = spawn(command, ['run', join(ogxDirectory, 'config.yaml'), `--port=${port}`, '--insecure'], {
      env: { PATH: process.env.PATH, HOME: dir, DATA_DIRECTORY: dir, UPSTREAM_URL: sim.url },
    });
    let serverLog = '';
    for (const stream of [server.stdout, server.stderr]) stream.on('data', (chunk) => (serverLog += chunk));
    try {
      while (!(await fetch(`${baseURL}/models`).catch(() => undefined))?.ok) {
        if (server.exitCode !== null) throw new Error(serverLog);
        await sleep(500);
      }
      const { progress, rows, bill } = await runJob({ serviceTier: 'Batch' }, { baseURL, model: 'upstream/sim' });
      expect(rows).toHaveLength(rowCount);
      expect(rows[3].topic).toContain('row <3>');
      expect(progress.batches.map(({ requests }) => requests)).toEqual([rowCount, 1, rowCount]);
      expect(progress.usage).toMatchObject({ calls: bill.billedRequests, inputTokens: bill.promptTokens });
      expect((await (await fetch(`${baseURL}/files`)).json()).data).toEqual([]);
    } finally {
      server.kill();
    }
  },
  TIMEOUT_MS,
);
