import { writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { expect, test } from '@jest/globals';
import OpenAI from 'openai';
import { getServedWorkflow } from '../agents/workflow/workflow.ts';
import { createEmptyHistogram } from '../api/internal/protocol.ts';
import { KINDS } from '../api/v1alpha1/kinds.ts';
import { listenOnLoopback } from '../cli/commands/serve.ts';
import { runManifests } from '../index.ts';
import { createGraphApi } from '../serving/api.ts';
import { GraphService } from '../serving/graph-service.ts';
import { keys } from '../store/keys.ts';
import { createLocalFixture, createResource } from '../testing/local-fixture.ts';
import { createNumberedRows } from '../testing/rows.ts';
import { withServingBudgets } from './model-budgets.ts';

async function createFixture() {
  const { sim, dir } = await createLocalFixture({ log: true });
  const stateDirectory = join(dir, 'state');
  const createModel = (tokens) => ({ baseURL: sim.url, model: 'sim', budget: { tokens, period: 'Month' } });
  const runJob = async (name, tokens, rowCount = 300, { step, template } = {}) => {
    const { jobs } = await runManifests({
      resources: [
        createResource('Model', 'm', createModel(tokens)),
        createResource('SubtaskTemplate', 't', {
          model: 'm',
          prompt: `${name} ${'word '.repeat(50)} {{ text }}`,
          ...template,
        }),
        createResource('AgentJob', name, { steps: [{ name: 's', template: 't', forEach: 'rows', ...step }] }),
      ],
      tables: { rows: createNumberedRows(rowCount) },
      stateDirectory,
    });
    return jobs[name].conditions.find(({ status }) => status === 'True');
  };
  return { sim, stateDirectory, createModel, runJob };
}

test('jobs and a served graph share a budget in one state directory, and a raised budget resumes a job', async () => {
  const { sim, stateDirectory, createModel, runJob } = await createFixture();
  const tokens = 6000;
  const models = { m: KINDS.Model.spec.parse(createModel(tokens)) };
  const graph = { model: 'm', agents: [{ name: 'a', system: 'Answer.' }], nodes: [], exit: { agent: 'a' } };
  const service = new GraphService(getServedWorkflow(KINDS.WorkflowGraph.spec.parse(graph)), models, async () => '');
  const stats = { counts: {}, latencies: createEmptyHistogram() };
  const server = await listenOnLoopback(createGraphApi({ name: 'g', service, concurrency: 4, stats }), 0);
  const client = new OpenAI({ baseURL: `http://127.0.0.1:${server.address().port}/v1`, apiKey: 'unused' });
  const sendQuery = (content) => client.chat.completions.create({ model: 'g', messages: [{ role: 'user', content }] });

  await withServingBudgets(stateDirectory, models, service.limiter, async () => {
    try {
      await sendQuery('q');
      for (const condition of await Promise.all([runJob('first', tokens), runJob('second', tokens)]))
        expect(condition).toMatchObject({
          reason: 'ModelBudgetExhausted',
          message: expect.stringMatching(/^Model "m": \d+ of spec/),
        });
      await expect(sendQuery('q'.repeat(500))).rejects.toMatchObject({ status: 429, code: 'ModelBudgetExhausted' });
    } finally {
      service.close();
      server.close().closeAllConnections();
    }
  });
  // The official client retries a 429 unless the response forbids it.
  expect(stats.counts).toEqual({ succeeded: 1, budget_exhausted: 1 });
  const { billedTokens, requests, log } = sim.stats();
  expect(log.every(({ body }) => body.max_tokens === 4096)).toBe(true);
  expect(billedTokens).toBeGreaterThan(tokens - 4096 - 500);
  expect(billedTokens).toBeLessThanOrEqual(tokens);

  expect((await runJob('third', tokens)).reason).toBe('ModelBudgetExhausted');
  expect(sim.stats().requests).toBe(requests);
  expect((await runJob('first', 10_000_000)).reason).toBe('Succeeded');
  expect(sim.stats().repeats).toBe(0);
}, 60_000);

test.each([
  ['no pack', 3000, false],
  ['some packs', 8000, true],
])(
  'a packed job whose budget fits %s stalls with the reason, and resumes',
  async (_, tokens, hasRequests) => {
    const { sim, runJob } = await createFixture();
    const overrides = { step: { rowsPerRequest: 10 }, template: { parameters: { max_tokens: 200 } } };
    expect(await runJob('packed', tokens, 100, overrides)).toMatchObject({
      reason: 'ModelBudgetExhausted',
      message: expect.stringMatching(/the next request may use \d+.*spec\.budget\.tokens/),
    });
    expect(sim.stats().requests > 0).toBe(hasRequests);
    expect(sim.stats().billedTokens).toBeLessThanOrEqual(tokens);
    expect((await runJob('packed', 10_000_000, 100, overrides)).reason).toBe('Succeeded');
    expect(sim.stats().requests).toBe(10);
  },
  60_000,
);

test('a damaged ledger stops requests instead of resetting the spend', async () => {
  const { sim, stateDirectory, runJob } = await createFixture();
  expect((await runJob('first', 1_000_000, 1)).reason).toBe('Succeeded');
  await writeFile(join(stateDirectory, keys.modelLedger('m')), '{"checksum":"00000000","version":1}');
  expect((await runJob('second', 1_000_000, 1)).reason).toBe('RecordDamaged');
  expect(sim.stats().requests).toBe(1);
}, 60_000);

test.each([
  [{ period: 'Day' }, 'set tokens or cost'],
  [{ cost: 1, period: 'Day' }, 'budget.cost needs pricing'],
])('the budget %j is rejected', (budget, message) => {
  const { error } = KINDS.Model.spec.safeParse({ baseURL: 'http://127.0.0.1/v1', model: 'sim', budget });
  expect(error.issues).toMatchObject([{ message }]);
});
