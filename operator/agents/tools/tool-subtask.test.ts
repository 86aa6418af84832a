import { once } from 'node:events';
import { createServer } from 'node:net';
import { text } from 'node:stream/consumers';
import { expect, test } from '@jest/globals';
import { McpServer } from '@modelcontextprotocol/server';
import { StdioServerTransport } from '@modelcontextprotocol/server/stdio';
import * as fc from 'fast-check';
import { z } from 'zod';
import {
  createLocalFixture,
  createNumberedRows,
  createOutputSpec,
  createResource,
} from '../../testing/local-fixture.ts';
import { calls } from '../../testing/scripted-planner.ts';
import { truncateMiddle } from '../context-window.ts';
import { SubtaskRunner } from '../subtask.ts';

const TOOLS = ['echo', 'write', 'read', 'end', 'hang', 'fail'];
const capabilities = {
  box: { spec: { mcp: { command: ['x'] } }, tools: TOOLS.map((name) => ({ name, inputSchema: { type: 'object' } })) },
};

function createToolServer(files, end) {
  const server = new McpServer({ name: 'test', version: '1' });
  const actions = {
    echo: (value) => (typeof value === 'string' ? value : JSON.stringify(value)),
    write: (value) => (files.set('out.txt', value), 'written'),
    read: (path) => files.get(path),
    end: (endReason) => new Promise(() => end(endReason)),
    hang: () => new Promise(() => {}),
    fail: (value) => Promise.reject(new Error(value)),
  };
  for (const name of TOOLS) {
    server.registerTool(name, { inputSchema: z.object({ value: z.any().optional() }) }, async ({ value }) => ({
      content: [{ type: 'text', text: await actions[name](value) }],
    }));
  }
  return server;
}

/** Each claim is a real MCP server behind a socket that speaks the bridge's protocol. */
function createSandboxHost() {
  const host = {
    files: new Map(),
    claimCount: 0,
    openCount: 0,
    storeFile: async (key, data) => void host.files.set(key, String(data)),
    listRecords: () => [...host.files].flatMap(([key, data]) => (key.endsWith('.json') ? JSON.parse(data) : [])),
    async claim() {
      const [files, ended] = [new Map(), Promise.withResolvers()];
      const serve = async (socket) => {
        const [, verb, path] = String(
          await once(
            socket.on('error', () => {}),
            'data',
          ),
        )
          .trim()
          .split(' ');
        if (verb === 'get')
          return socket.end(files.has(path) ? `${files.get(path).length}\n${files.get(path)}` : 'none\n');
        socket.write('ok\n');
        if (verb === 'mcp')
          return createToolServer(files, ended.resolve).connect(
            new StdioServerTransport(
              socket.on('end', () => socket.end()),
              socket,
            ),
          );
        files.set(path, await text(socket.iterator({ destroyOnReturn: false })));
        socket.end('ok\n');
      };
      const bridge = createServer({ allowHalfOpen: true }, (socket) => void serve(socket));
      await once(bridge.listen(0, '127.0.0.1'), 'listening');
      host.claimCount++;
      host.openCount++;
      const sandboxes = [{ id: 'id', capability: 'box', ...bridge.address() }];
      return { sandboxes, ended: ended.promise, release: () => (host.openCount--, bridge.close()) };
    },
  };
  return host;
}

const listToolResults = ({ messages }) => messages.filter(({ role }) => role === 'tool').map(({ content }) => content);
const createToolCall = (name, value) => calls([name, { value }]);
const createToolTemplate = (name, value) => ({
  model: undefined,
  prompt: undefined,
  capabilities: undefined,
  tool: { capability: 'box', name, arguments: { value } },
});

async function createFixture(respond) {
  const fixture = await createLocalFixture({ respond });
  const host = createSandboxHost();
  const createJob = (template, { rows = createNumberedRows(1), ...rest } = {}) => ({
    data: { rows },
    templates: { t: { prompt: '{{ text }}', capabilities: ['box'], ...template } },
    steps: [{ name: 'output', template: 't', forEach: 'rows' }],
    host: { executor: (spec) => new SubtaskRunner({ ...spec, capabilities }, async () => undefined, host) },
    ...rest,
  });
  async function run(template, rest) {
    const { steps, progress, message } = await fixture.run(createJob(template, rest));
    expect(host.openCount).toBe(0);
    const reasons = (await fixture.read(steps.output.errors)).map(({ _error }) => _error.reason);
    return { rows: await fixture.read(steps.output.table), reasons, progress, message };
  }
  return { fixture, host, run };
}

test('an agent reads its input, gets errors for invalid tool calls and a missing artifact, and every call is counted', async () => {
  const { run, host, fixture } = await createFixture((request) => {
    if (!listToolResults(request).length)
      return calls(['read', { value: 'in.txt' }], ['nope', {}], ['echo', []], ['fail', { value: 'no' }]);
    if (request.messages.at(-1).content.includes('does not exist')) return createToolCall('write', 'made');
    return JSON.stringify({ answer: listToolResults(request)[0] });
  });
  const files = { inputs: [{ path: 'in.txt', content: 'id {{ id }}' }], artifacts: [{ path: 'out.txt' }] };
  const { rows, progress } = await run({ files, output: createOutputSpec({ answer: { type: 'string' } }) });
  expect([rows[0].answer, progress.usage.calls, progress.retries]).toEqual(['id 0', 4, 1]);
  expect(listToolResults(fixture.sim.stats().log[1].body).map((result) => result.slice(0, 6))).toEqual([
    'id 0',
    'Error:',
    'Error:',
    'Error:',
  ]);
  expect([host.listRecords()[0].artifacts, [...host.files.values()][0]]).toEqual([['out.txt'], 'made']);
});

test('turns, tool output and artifacts are bounded', async () => {
  const { run, fixture } = await createFixture(() => createToolCall('echo', 'x'.repeat(1000)));
  expect((await run({ maxTurns: 3, maxToolOutputBytes: 100 })).reasons).toEqual(['TooManyTurns']);
  const { log } = fixture.sim.stats();
  expect([log.length, listToolResults(log[2].body)[0].length < 150]).toEqual([3, true]);
  expect(log[2].body.messages.at(-1).content).toContain('final answer');
  const files = { artifacts: [{ path: 'out.txt' }], maxArtifactBytes: 3 };
  expect((await run({ ...createToolTemplate('write', 'four'), files })).reasons).toEqual(['ArtifactTooLarge']);
});

test('truncateMiddle returns well-formed text of about maxBytes', async () => {
  const isWithinLimit = (input, maxBytes) =>
    truncateMiddle(input, maxBytes).isWellFormed() &&
    Buffer.byteLength(truncateMiddle(input, maxBytes)) < maxBytes + 48;
  await fc.assert(
    fc.property(fc.string({ unit: 'binary', maxLength: 200 }), fc.integer({ min: 1, max: 300 }), isWithinLimit),
    {
      seed: 1,
    },
  );
});

test('a helper has its own prompt and tools, and no helpers', async () => {
  const { run, fixture } = await createFixture((request) => {
    if (listToolResults(request).length) return `(${listToolResults(request)[0]})`;
    return request.messages[0].content === 'Help.'
      ? createToolCall('echo', 'found')
      : calls(['ask_aide', { request: 'Look.' }]);
  });
  const helpers = [{ name: 'aide', description: 'Looks.', system: 'Help.', capabilities: ['box'] }];
  const { rows, progress } = await run({ capabilities: [], helpers });
  expect([rows[0].output, progress.usage.calls]).toEqual(['((found))', 4]);
  const [leader, helper] = fixture.sim.stats().log.map(({ body }) => body);
  expect([leader, helper].map(({ tools }) => tools.map((tool) => tool.function.name))).toEqual([['ask_aide'], TOOLS]);
  expect(helper.messages.map(({ content }) => content)).toEqual(['Help.', 'Look.']);
});

test('an eviction uses no attempt, and a crash or a timeout does', async () => {
  let evictions = 3;
  const { run, host, fixture } = await createFixture(() => (evictions-- ? createToolCall('end', 'Lost') : 'Done.'));
  expect(await run({ retries: 0 })).toMatchObject({ reasons: [], progress: { retries: 0 } });
  expect(host.claimCount).toBe(4);
  fixture.sim.configure({ respond: () => createToolCall('end', 'OutOfMemory') });
  expect(await run({ retries: 1 })).toMatchObject({ reasons: ['SandboxOutOfMemory'], progress: { retries: 1 } });
  expect((await run({ ...createToolTemplate('hang'), timeout: '50ms', retries: 0 })).reasons).toEqual(['ToolTimeout']);
  expect((await run({ ...createToolTemplate('end', 'Lost') })).reasons).toEqual(['SandboxLost']);
});

test('a tool-only template gets cells as data, is validated once, and keeps its errors out of status', async () => {
  const { run, host, fixture } = await createFixture();
  const rows = [{ n: 7, text: '{{ n }}"' }];
  const output = createOutputSpec({ m: { type: 'integer' }, s: { type: 'string' } });
  const succeeded = await run({ ...createToolTemplate('echo', { m: '{{ n }}', s: '{{ text }}' }), output }, { rows });
  expect(succeeded.rows).toEqual([{ ...rows[0], m: 7, s: rows[0].text }]);
  const failed = await run(createToolTemplate('fail', '{{ text }}'), { rows: [{ text: 'a secret' }] });
  expect([failed.reasons, failed.message.includes('secret'), host.claimCount]).toEqual([['ToolFailed'], false, 2]);
  await expect(run(createToolTemplate('echo', 'cat {{ text }}'))).rejects.toThrow('could run as a command');
  expect(fixture.sim.stats().requests).toBe(0);
});

test('outputs are reused within their run only, and never between identical rows', async () => {
  const { run, host } = await createFixture(() => 'Done.');
  const duplicateRows = { rows: [{ text: 'a' }, { text: 'a' }], model: { parameters: { temperature: 0 } } };
  const countReused = async (id) => (await run({}, { ...duplicateRows, id })).progress.reused;
  expect([await countReused('one'), await countReused('one'), await countReused('two'), host.claimCount]).toEqual([
    0, 2, 0, 4,
  ]);
});

test('a local run rejects capabilities before any request', async () => {
  const { apwa, write, sim } = await createLocalFixture();
  write('job.yaml', [
    createResource('Model', 'm', { baseURL: sim.url, model: 'sim' }),
    createResource('AgentJob', 'job', { task: { prompt: 'Browse.', manager: 'm', capabilities: ['browser'] } }),
  ]);
  const { code, stderr } = await apwa(['run', '-f', 'job.yaml']);
  expect([code, stderr.includes('only in a cluster'), sim.stats().requests]).toEqual([2, true, 0]);
}, 30_000);
