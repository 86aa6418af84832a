import Anthropic from '@anthropic-ai/sdk';
import { afterEach, describe, expect, test } from '@jest/globals';
import OpenAI, { toFile } from 'openai';
import { startSim } from './server.ts';

const ROW_IDS = Array.from({ length: 20 }, (_, index) => `row-${index}`);
const buildBody = (id) => ({ model: 'm', max_tokens: 20, messages: [{ role: 'user', content: id }] });

let sim, openai, anthropic;
afterEach(() => sim.close());

async function startClients(options = {}) {
  sim = await startSim({ models: { m: { prices: { input: 2, output: 10 } } }, ...options });
  openai = new OpenAI({ baseURL: sim.url, apiKey: 'key', maxRetries: 0 });
  anthropic = new Anthropic({ baseURL: new URL(sim.url).origin, apiKey: 'key', maxRetries: 0 });
}

async function waitUntil(isDone) {
  while (!isDone()) await new Promise((resolve) => setTimeout(resolve, 5));
}
const waitUntilEnded = () =>
  waitUntil(() => !['in_progress', 'cancelling'].includes(sim.stats().batches.at(-1).status));

/** `readResults` returns each line's custom id with its text, or with undefined if it failed. */
const CLIENTS = {
  openai: {
    getBatches: () => openai.batches,
    async createBatch(ids = ROW_IDS) {
      const url = '/v1/chat/completions';
      const lines = ids.map((id) => JSON.stringify({ custom_id: id, method: 'POST', url, body: buildBody(id) }));
      const file = await openai.files.create({
        purpose: 'batch',
        file: await toFile(Buffer.from(lines.join('\n')), 'in.jsonl'),
      });
      return openai.batches.create({ input_file_id: file.id, endpoint: url, completion_window: '24h' });
    },
    async readResults(id) {
      const batch = await openai.batches.retrieve(id);
      let text = '';
      for (const fileId of [batch.output_file_id, batch.error_file_id].filter(Boolean)) {
        text += await (await openai.files.content(fileId)).text();
      }
      const lines = text
        .split('\n')
        .filter(Boolean)
        .map((line) => JSON.parse(line));
      return lines.map((line) => [line.custom_id, line.response?.body.choices?.[0].message.content]);
    },
  },
  anthropic: {
    getBatches: () => anthropic.messages.batches,
    createBatch: () =>
      anthropic.messages.batches.create({ requests: ROW_IDS.map((id) => ({ custom_id: id, params: buildBody(id) })) }),
    readResults: async (id) =>
      Array.fromAsync(await anthropic.messages.batches.results(id), (line: any) => [
        line.custom_id,
        line.result.message?.content[0].text,
      ]),
  },
};

describe.each(Object.entries(CLIENTS))('%s', (_name, client) => {
  async function runBatch() {
    const { id } = await client.createBatch();
    await waitUntilEnded();
    return client.readResults(id);
  }

  test('results are unordered and cost half', async () => {
    await startClients();
    const results = await runBatch();
    expect(results.map(([id]) => id)).not.toEqual(ROW_IDS);
    expect(Object.fromEntries(results)).toEqual(Object.fromEntries(ROW_IDS.map((id) => [id, id])));
    for (const id of ROW_IDS) await openai.chat.completions.create(buildBody(id));
    const { byTier, timesBilled } = sim.stats();
    expect(byTier.batch.cost / byTier.standard.cost).toBeCloseTo(0.5);
    expect(timesBilled).toEqual({ 2: 20 });
  });

  test.each([
    ['expire', 20, 15],
    ['errorLines', 20, 15],
    ['missingLines', 15, 15],
    ['noOutputFile', 0, 0],
  ])('%s returns %d lines and bills %d, once', async (kind, lineCount, billedCount) => {
    await startClients({ batchFaults: [{ kind, fraction: 0.25 }] });
    const results = await runBatch();
    expect(results).toHaveLength(lineCount);
    expect(results.filter(([, text]) => text)).toHaveLength(billedCount);
    expect(sim.stats().billedRequests).toBe(billedCount);
    expect((await runBatch()).filter(([, text]) => text)).toHaveLength(20);
  });

  test('a cancelled batch returns and bills its finished lines', async () => {
    await startClients({ batchHoldAt: 0.4 });
    const { id } = await client.createBatch();
    await waitUntil(() => sim.stats().billedRequests === 8);
    await client.getBatches().cancel(id);
    await waitUntilEnded();
    expect((await client.readResults(id)).filter(([, text]) => text)).toHaveLength(8);
    expect(sim.stats().batches).toEqual([{ id, status: 'cancelled', requestCount: 20, billedCount: 8 }]);
  });

  test('a batch whose create response was lost is listed', async () => {
    await startClients({ batchFaults: [{ kind: 'failedCreate' }, { kind: 'lostCreateReply' }] });
    await expect(client.createBatch()).rejects.toMatchObject({ status: 500 });
    await expect(client.createBatch()).rejects.toThrow('Connection');
    await client.createBatch();
    expect(await Array.fromAsync(client.getBatches().list({ limit: 1 }))).toHaveLength(2);
  });

  test.each(['failedPoll', 'failedDownload', 'truncatedDownload'])('%s fails one attempt', async (kind) => {
    await startClients({ batchFaults: [{ kind }] });
    await expect(runBatch()).rejects.toThrow();
    expect(await client.readResults(sim.stats().batches[0].id)).toHaveLength(20);
  });
});

test('a full queue fails an OpenAI batch after create, and rejects an Anthropic create', async () => {
  await startClients({ batchHoldAt: 0, batchLimits: { maxQueuedTokens: 60 } });
  await CLIENTS.openai.createBatch();
  const { id, status } = await CLIENTS.openai.createBatch();
  expect(status).toBe('validating');
  expect(await openai.batches.retrieve(id)).toMatchObject({
    status: 'failed',
    errors: { data: [{ code: 'token_limit_exceeded' }] },
  });
  await expect(CLIENTS.anthropic.createBatch()).rejects.toMatchObject({ status: 429 });
});

test('an input file with duplicate ids or too many lines fails validation', async () => {
  await startClients({ batchLimits: { maxRequests: 19 } });
  for (const [ids, code] of [
    [['a', 'a'], 'duplicate_custom_id'],
    [ROW_IDS, 'too_many_tasks'],
  ] as const) {
    const { id } = await CLIENTS.openai.createBatch([...ids]);
    expect((await openai.batches.retrieve(id)).errors.data[0].code).toBe(code);
  }
  expect(sim.stats().storedFiles).toBe(2);
  for (const { id } of (await openai.files.list()).data) await openai.files.delete(id);
  expect(sim.stats().storedFiles).toBe(0);
});
