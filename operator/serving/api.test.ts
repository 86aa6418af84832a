import { afterEach, expect, test } from '@jest/globals';
import OpenAI from 'openai';
import { getServedWorkflow } from '../agents/workflow/workflow.ts';
import { KINDS } from '../api/v1alpha1/kinds.ts';
import { listenOnLoopback } from '../cli/commands/serve.ts';
import { createLocalFixture, createNumberedRows, createOutputSpec, waitUntil } from '../testing/local-fixture.ts';
import { createGraphApi } from './api.ts';
import { GraphService } from './graph-service.ts';

const workflow = getServedWorkflow(
  KINDS.WorkflowGraph.spec.parse({
    model: 'm',
    retries: 0,
    agents: ['LEFT', 'RIGHT', 'JUDGE'].map((system) => ({ name: system.toLowerCase(), system })),
    nodes: ['left', 'right'].map((name) => ({ name, agent: name })),
    exit: { agent: 'judge' },
  }),
);
const respond = ({ messages, response_format }) => {
  const text = `${messages[0].content.split('\n')[0].toLowerCase()} saw ${messages.at(-1).content.replaceAll(/\s*## Answer from \w+\s/g, ' | ')}`;
  return response_format ? JSON.stringify({ verdict: text }) : text;
};
const createRequest = (overrides) => ({ model: 'math', messages: [{ role: 'user', content: 'q' }], ...overrides });
const EXPECTED_OUTPUT = 'judge saw q | left saw q | right saw q';

let closeServer;
afterEach(() => closeServer?.());

async function startServer(simOptions = {}, concurrency = 8) {
  const { sim } = await createLocalFixture({ respond, ...simOptions });
  const model = KINDS.Model.spec.parse({ baseURL: sim.url, model: 'sim', parameters: { max_tokens: 100 } });
  const service = new GraphService(workflow, { m: model }, async () => undefined);
  const server = await listenOnLoopback(
    createGraphApi({ name: 'math', service, concurrency, key: async () => 'key' }),
    0,
  );
  closeServer = () => {
    service.close();
    server.close().closeAllConnections();
  };
  const createClient = (apiKey) =>
    new OpenAI({ baseURL: `http://127.0.0.1:${server.address().port}/v1`, apiKey, maxRetries: 0 });
  return { sim, createClient, chat: createClient('key').chat.completions };
}

test('the official client gets the output of the exit node, with the history forwarded and usage summed', async () => {
  const { chat, createClient, sim } = await startServer();
  const history = [
    { role: 'user', content: [{ type: 'text', text: 'earlier' }] },
    { role: 'assistant', content: 'reply' },
  ];
  const { choices, usage } = await chat.create(
    createRequest({
      messages: [{ role: 'system', content: 'Be brief.' }, ...history, ...createRequest().messages],
      temperature: 0.5,
      max_tokens: 9999,
    }),
  );
  expect(choices[0]).toMatchObject({ message: { content: EXPECTED_OUTPUT }, finish_reason: 'stop' });
  const { log, billedTokens } = sim.stats();
  expect(usage.total_tokens).toBe(billedTokens);
  expect(log[0].body.messages.map(({ content }) => content).slice(1)).toEqual(['earlier', 'reply', 'q']);
  expect(
    log.map(({ body }) => [body.messages[0].content.endsWith('Be brief.'), body.temperature, body.max_tokens]),
  ).toEqual([
    [true, undefined, 100],
    [true, undefined, 100],
    [true, 0.5, 100],
  ]);
  expect((await createClient('key').models.list()).data).toMatchObject([{ id: 'math' }]);
  expect((await chat.create(createRequest({ max_tokens: 2 }))).choices[0].finish_reason).toBe('length');
});

test('the exit node streams, and an interrupted stream is an error', async () => {
  const { chat, sim } = await startServer();
  const stream = chat.stream(createRequest({ stream_options: { include_usage: true } }));
  const deltas = [];
  stream.on('content', (delta) => deltas.push(delta));
  const { choices, usage } = await stream.finalChatCompletion();
  expect([choices[0].message.content, deltas.length, usage.total_tokens]).toEqual([
    EXPECTED_OUTPUT,
    11,
    sim.stats().billedTokens,
  ]);
  sim.configure({ rules: [{ contains: 'JUDGE', action: 'cutStream' }] });
  await expect(chat.stream(createRequest()).finalChatCompletion()).rejects.toThrow('not a finished');
});

test('unsupported parameters and an incorrect key are rejected without a model request', async () => {
  const { chat, createClient, sim } = await startServer();
  const image = [{ role: 'user', content: [{ type: 'image_url', image_url: { url: 'x' } }] }];
  for (const overrides of [
    { tools: [] },
    { n: 2 },
    { response_format: { type: 'json_object' } },
    { messages: image },
    { messages: [{ role: 'assistant', content: 'a' }] },
  ]) {
    await expect(chat.create(createRequest(overrides))).rejects.toMatchObject({
      status: 400,
      message: expect.stringContaining(Object.keys(overrides)[0]),
    });
  }
  await expect(createClient('wrong').chat.completions.create(createRequest())).rejects.toMatchObject({ status: 401 });
  expect(sim.stats().requests).toBe(0);
});

test('concurrency is limited, and a client that disconnects cancels its model requests', async () => {
  const { chat, sim } = await startServer({ rules: [{ contains: '', action: 'hold' }] }, 1);
  const controller = new AbortController();
  const queries = [0, 1, 2].map(() =>
    chat.create(createRequest(), { signal: controller.signal }).catch((error) => error),
  );
  expect(await Promise.race(queries)).toMatchObject({ status: 429 });
  await waitUntil(() => sim.stats().inFlight === 2);
  controller.abort();
  await waitUntil(() => sim.stats().inFlight === 0);
  sim.configure({ rules: null });
  expect((await chat.create(createRequest())).choices[0].message.content).toBe(EXPECTED_OUTPUT);
  expect(sim.stats().log.filter(({ body }) => body.messages[0].content === 'JUDGE')).toHaveLength(1);
});

test("a node's failure ends the query at once with its reason, and stops the other nodes", async () => {
  const { chat, sim } = await startServer({
    rules: [
      { contains: 'LEFT', action: 'truncate' },
      { contains: 'RIGHT', action: 'hold' },
    ],
  });
  await expect(chat.create(createRequest())).rejects.toMatchObject({ status: 502, code: 'Truncated' });
  await waitUntil(() => sim.stats().inFlight === 0);
  sim.configure({ rules: null, apiKey: 'other' });
  await expect(chat.create(createRequest())).rejects.toMatchObject({ status: 502, code: 'Unauthorized' });
});

test('each row of a job can run through a workflow, and a changed graph is a new request', async () => {
  const { run, read, sim } = await createLocalFixture({ respond });
  const createJob = (math) => ({
    data: { rows: createNumberedRows(3) },
    workflows: { math },
    templates: {
      solve: { workflowGraph: 'math', prompt: '{{ id }}', output: createOutputSpec({ verdict: { type: 'string' } }) },
    },
    steps: [{ name: 'solved', template: 'solve', forEach: 'rows' }],
  });
  const result = await run(createJob(workflow));
  expect((await read(result.steps.solved.table))[2].verdict).toBe('judge saw 2 | left saw 2 | right saw 2');
  expect(sim.stats().log.filter(({ body }) => body.messages[0].content.includes('JSON'))).toHaveLength(3);
  await run(createJob(workflow));
  expect([result.progress.usage.calls, sim.stats().requests]).toEqual([9, 9]);
  await run(createJob({ ...workflow, nodes: [] }));
  expect(sim.stats().requests).toBe(12);
});
