import { expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import { KINDS } from '../api/v1alpha1/kinds.ts';
import { Codec } from '../llm/codec.ts';
import { countMessageBytes } from '../llm/messages.ts';
import { countJsonBytes, fitTurns } from '../planner/truncate.ts';
import { GraphService } from '../serving/graph-service.ts';
import { createLocalFixture, createNumberedRows, createOutputSpec } from '../testing/local-fixture.ts';
import { createPlainAgent, runAgent, runSingleTurn } from './agent-loop.ts';
import { ContextWindow } from './context-window.ts';
import { ToolRegistry } from './tools/tool-subtask.ts';
import { getServedWorkflow } from './workflow/workflow.ts';

const PROMPT = [{ role: 'user', content: 'The row.' }];
const TOOL_CALL = { id: 'abc', type: 'function', function: { name: 'look', arguments: '{}' } };
const SMALL_MODEL = { contextWindow: 1200, parameters: { max_tokens: 200 } };

/** An agent whose model sends `responses` in order, and the messages of each request. */
function createAgent(responses, { spec = {}, toolResult, ...options } = {}) {
  const requests = [];
  let retryCount = 0;
  const client = {
    consumeRetry: () => retryCount++ < 3,
    async complete(_model, _endpoint, { messages }) {
      const { finish_reason = 'stop', usage, ...message } = responses[requests.push(messages) - 1];
      const body = JSON.stringify({ choices: [{ message, finish_reason }], usage });
      return new Codec({ baseURL: 'http://127.0.0.1' }).decode({ status: 200, headers: {}, body }, { messages: [] });
    },
  };
  const toolRegistry =
    toolResult && new ToolRegistry([{ name: 'look', inputSchema: {}, run: async () => toolResult }], 65_536);
  const agent = { ...createPlainAgent('m', { spec }), toolRegistry, ...options };
  return { agent, client, requests, run: (messages = PROMPT) => runAgent(agent, messages, client) };
}

test('provider fields and inline reasoning go back as received, and nothing else does', async () => {
  const received = { content: '<think>Look.</think>', reasoning_content: '', reasoning_details: [{ data: 'x' }] };
  const { run, requests } = createAgent(
    [
      { ...received, tool_calls: [TOOL_CALL], reasoning: null, refusal: null, annotations: [] },
      { content: null, tool_calls: [TOOL_CALL] },
      { content: '', reasoning_content: 'Hm.' },
      { content: 'Done.' },
    ],
    { toolResult: 'a fact' },
  );
  expect(await run()).toBe('Done.');
  expect(requests[3].filter(({ role }) => role === 'assistant')).toEqual([
    { role: 'assistant', ...received, tool_calls: [TOOL_CALL] },
    { role: 'assistant', content: null, tool_calls: [TOOL_CALL] },
    { role: 'assistant', content: '(empty)', reasoning_content: 'Hm.' },
  ]);
});

test("the planner's turn keeps its provider fields, and has no new member without them", async () => {
  const responses = [{ content: 'Hm.</think>Go.', reasoning_content: 'Why.' }, { content: 'Go.' }];
  const { agent, client } = createAgent(responses);
  expect(JSON.parse(await runSingleTurn(agent, PROMPT, [], client))).toEqual({
    content: 'Go.',
    toolCalls: [],
    providerFields: responses[0],
  });
  expect(await runSingleTurn(agent, PROMPT, [], client)).toBe('{"content":"Go.","toolCalls":[]}');
});

test("the planner's reasoning is dropped before its tool results", () => {
  const reply = { role: 'assistant', reasoning_content: 'r'.repeat(9000), reasoning_details: ['d'.repeat(9000)] };
  const result = { role: 'tool', content: 'a'.repeat(1000) };
  const messages = fitTurns(PROMPT, [[reply, result]], 2000);
  expect(messages).toEqual([...PROMPT, { role: 'assistant', reasoning_content: expect.any(String) }, result]);
  expect(countJsonBytes(messages)).toBeLessThanOrEqual(2000);
});

test('the last-turn notice is part of the tool result, and survives its truncation', async () => {
  const options = { spec: SMALL_MODEL, toolResult: 'fact '.repeat(5000), maxTurns: 2 };
  const { run, requests } = createAgent([{ tool_calls: [TOOL_CALL] }, { content: 'Done.' }], options);
  await run();
  expect(requests[1].map(({ role }) => role)).toEqual(['user', 'assistant', 'tool']);
  expect(requests[1][2].content).toMatch(/^fact .*bytes left out.*final answer now/s);
  expect(countMessageBytes(requests[1])).toBeLessThanOrEqual(4000);
});

test("the endpoint's token count lowers the limit for the next turn", async () => {
  const usage = { prompt_tokens: 800, completion_tokens: 1 };
  const options = { spec: SMALL_MODEL, toolResult: 'fact '.repeat(400) };
  const { run, requests } = createAgent([{ tool_calls: [TOOL_CALL], usage }, { content: 'Done.' }], options);
  await run([{ role: 'user', content: '界'.repeat(400) }]);
  expect(countMessageBytes(requests[1].slice(1))).toBeLessThanOrEqual(600);
});

test('a correction fits the window, and a prompt that does not is never sent', async () => {
  const validateOutput = (text) => (text === 'Done.' ? undefined : { feedback: 'Say Done.' });
  const createCorrectedAgent = () =>
    createAgent([{ content: 'x'.repeat(7000) }, { content: 'Done.' }], { spec: SMALL_MODEL, validateOutput });
  for (const [promptLength, messageCount] of [
    [3000, 3],
    [4000, 1],
  ]) {
    const { run, requests } = createCorrectedAgent();
    expect(await run([{ role: 'user', content: 'a'.repeat(promptLength) }])).toBe('Done.');
    expect([requests[1].length, countMessageBytes(requests[1]) <= 4000]).toEqual([messageCount, true]);
  }
  const { run, requests } = createCorrectedAgent();
  await expect(run([{ role: 'user', content: 'a'.repeat(4001) }])).rejects.toMatchObject({ reason: 'PromptTooLong' });
  expect(requests).toEqual([]);
});

test('any conversation fits with its prompt unchanged and its latest turn present', async () => {
  const text = fc.tuple(fc.constantFrom('a', '界', '😀', '"'), fc.nat(3000)).map(([unit, count]) => unit.repeat(count));
  const turn = fc
    .tuple(text, text, fc.array(text, { minLength: 1, maxLength: 3 }))
    .map(([content, reasoning_content, results]) => [
      { role: 'assistant', content, reasoning_content, tool_calls: results.map(() => TOOL_CALL) },
      ...results.map((result) => ({ role: 'tool', content: result })),
    ]);
  await fc.assert(
    fc.property(fc.array(turn, { minLength: 1, maxLength: 30 }), (turns) => {
      const original = structuredClone(turns);
      const messages = new ContextWindow(SMALL_MODEL).fit(PROMPT, turns);
      expect(countMessageBytes(messages)).toBeLessThanOrEqual(4000);
      expect([messages[0], messages[1].role]).toEqual([PROMPT[0], 'assistant']);
      const callCount = messages.flatMap((message) => message.tool_calls ?? []).length;
      expect(messages.filter(({ role }) => role === 'tool')).toHaveLength(callCount);
      expect(turns).toEqual(original);
    }),
    { seed: 1, numRuns: 60 },
  );
});

test('a truncated output is not retried, and a truncated tool call is retried once with advice', async () => {
  const truncated = { content: 'par', finish_reason: 'length' };
  const failure = { reason: 'Truncated', message: expect.stringContaining('max_tokens') };
  const plain = createAgent([truncated]);
  await expect(plain.run()).rejects.toMatchObject(failure);
  await expect(runSingleTurn(plain.agent, PROMPT, [], createAgent([truncated]).client)).rejects.toMatchObject(failure);
  const toolCall = { ...truncated, tool_calls: [TOOL_CALL] };
  const { run, requests } = createAgent([toolCall, toolCall], { toolResult: 'a fact' });
  await expect(run()).rejects.toMatchObject(failure);
  expect([requests.length, requests[1].at(-1).content]).toEqual([2, expect.stringContaining('smaller tool calls')]);
});

test("a tag from a tool's result is kept, and unclosed reasoning is retried", async () => {
  const quotation = 'The file has a stray </think> tag.';
  const responses = [{ tool_calls: [TOOL_CALL] }, { content: '<think>Alex' }, { content: quotation }];
  const { run, requests } = createAgent(responses, { toolResult: quotation });
  expect(await run()).toBe(quotation);
  expect(requests[2].at(-1).content).toContain('only reasoning');
});

const createJob = (template, overrides) => ({
  data: { rows: createNumberedRows(1) },
  templates: { t: { prompt: '{{ text }}', ...template } },
  steps: [{ name: 'output', template: 't', forEach: 'rows' }],
  ...overrides,
});

test.each([
  ['Alex\n</think>\n\ncall [NAME]', 'call [NAME]', 1],
  ['<reasoning>Alex</reasoning>call [NAME]', 'call [NAME]', 1],
  ['<think>Alex', 'PLACEHOLDER', 2],
])('the cached text %j gives %j after %i requests in all', async (cachedText, expected, requestCount) => {
  const { run, read, sim, store } = await createLocalFixture({ respond: () => 'PLACEHOLDER' });
  await run(createJob());
  const [key] = await store.list('answers/');
  const lines = String(await store.get(key)).split('\n');
  const requestKey = lines.find((line) => line.includes('PLACEHOLDER')).slice(0, 32);
  await store.put(key, `apwa-answers 1\n${requestKey} ${JSON.stringify([cachedText, 1, 1, 0])}\n`);
  const { steps } = await run(createJob());
  expect([(await read(steps.output.table))[0].output, sim.stats().requests]).toEqual([expected, requestCount]);
});

test('a committed output that looks like reasoning is reused unchanged', async () => {
  const { run, read } = await createLocalFixture();
  let executionCount = 0;
  const text = 'The file has a stray </think> tag.';
  const execute = async () => (executionCount++, { text, tokens: { input: 1, output: 1, cached: 0 } });
  const job = createJob({}, { host: { executor: () => ({ execute, close() {} }) } });
  await run(job);
  expect([(await read((await run(job)).steps.output.table))[0].output, executionCount]).toEqual([text, 1]);
});

const WORKFLOW = getServedWorkflow(
  KINDS.WorkflowGraph.spec.parse({
    model: 'm',
    agents: ['draft', 'judge'].map((name) => ({ name, system: name })),
    nodes: [{ name: 'draft', agent: 'draft' }],
    exit: { agent: 'judge' },
  }),
);

test('no node of a workflow passes on its reasoning', async () => {
  const respond = () => 'Alex {"verdict": "no"}\n</think>\n\n{"verdict": "yes"}';
  const { run, read, prompts } = await createLocalFixture({ respond });
  const template = { workflowGraph: 'g', output: createOutputSpec({ verdict: { type: 'string' } }) };
  const { steps } = await run(createJob(template, { workflows: { g: WORKFLOW } }));
  expect([(await read(steps.output.table))[0].verdict, prompts().join().includes('Alex')]).toEqual(['yes', false]);
});

test('a served graph returns and streams no reasoning, and keeps to contextWindow', async () => {
  const { sim } = await createLocalFixture({
    respond: () => 'It is Alex, so I replace that.\n</think>\n\ncall [NAME] now',
  });
  const model = KINDS.Model.spec.parse({ baseURL: sim.url, model: 'sim', ...SMALL_MODEL });
  const service = new GraphService(WORKFLOW, { m: model }, async () => undefined);
  const sendQuery = (content, options, onText) =>
    service.complete(
      { query: { conversation: [{ role: 'user', content }] }, ...options },
      new AbortController().signal,
      onText,
    );
  try {
    const chunks = [];
    expect((await sendQuery('q')).text).toBe('call [NAME] now');
    await sendQuery('q', {}, (text) => chunks.push(text));
    expect([chunks.join(''), chunks.length > 1]).toEqual(['call [NAME] now', true]);
    expect(await sendQuery('q', { maxOutputTokens: 4 })).toMatchObject({ text: '', truncated: true });
    // The node's prompt fits. The exit's, which includes the node's output, does not.
    await expect(sendQuery('q'.repeat(3990))).rejects.toMatchObject({ reason: 'PromptTooLong' });
    expect(sim.stats().requests).toBe(7);
  } finally {
    service.close();
  }
});
