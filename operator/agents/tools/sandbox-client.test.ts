import { once } from 'node:events';
import { createServer as createHttpServer } from 'node:http';
import { createServer } from 'node:net';
import { createInterface } from 'node:readline';
import { buffer } from 'node:stream/consumers';
import { afterEach, expect, test } from '@jest/globals';
import { createMcpHandler, McpServer } from '@modelcontextprotocol/server';
import { serveStdio, StdioServerTransport } from '@modelcontextprotocol/server/stdio';
import { z } from 'zod';
import { Bridge, McpClient } from './sandbox-client.ts';

const cleanups = [];
afterEach(() => cleanups.splice(0).forEach((cleanup) => cleanup()));

/** The tool's result names the protocol era in which it was called. */
function createToolServer({ era }) {
  const server = new McpServer({ name: 'test', version: '1' });
  server.registerTool('echo', { inputSchema: z.object({ value: z.string() }) }, ({ value }) => ({
    content: [{ type: 'text', text: `${era} ${value}` }],
  }));
  return server;
}

async function connectClient(mcp, serveConnection) {
  const abortController = new AbortController();
  const server = createServer((socket) =>
    socket.on('error', () => {}).once('data', () => (socket.write('ok\n'), serveConnection(socket))),
  );
  await once(server.listen(0, '127.0.0.1'), 'listening');
  cleanups.push(() => (abortController.abort(), server.close()));
  const bridge = new Bridge({ id: 'id', ...server.address() }, abortController.signal);
  return McpClient.connect(bridge, mcp, abortController.signal);
}

const connectors = {
  stdio: (rejectsInitialize) =>
    connectClient({ command: ['x'] }, (socket) =>
      serveStdio(createToolServer, {
        legacy: rejectsInitialize ? 'reject' : 'serve',
        transport: new StdioServerTransport(socket, socket),
      }),
    ),
  http: (rejectsInitialize) => {
    const handler = createMcpHandler(createToolServer, rejectsInitialize ? { legacy: 'reject' } : {});
    const handleRequest = async (request, response) => {
      const { method, headers, url } = request;
      const body = method === 'POST' ? await buffer(request) : undefined;
      const result = await handler.fetch(new Request(`http://localhost${url}`, { method, headers, body }));
      response.writeHead(result.status, Object.fromEntries(result.headers)).end(await result.text());
    };
    const server = createHttpServer((request, response) => void handleRequest(request, response));
    return connectClient({ port: 80 }, (socket) => server.emit('connection', socket));
  },
};

test.each([
  ['stdio', 'modern'],
  ['stdio', 'legacy'],
  ['http', 'modern'],
  ['http', 'legacy'],
])('tools are listed and called over %s on a server of the %s protocol era', async (transport, era) => {
  const client = await connectors[transport](era === 'modern');
  expect(await client.listTools()).toMatchObject([{ name: 'echo', inputSchema: { required: ['value'] } }]);
  expect(await client.callTool('echo', { value: 'a' })).toMatchObject({ text: `${era} a`, failed: false });
  expect(await client.callTool('absent', {})).toMatchObject({ text: expect.stringContaining('absent'), failed: true });
});

test('an older server gets initialize first, and its exit rejects the pending tool call', async () => {
  const methods = [];
  const client = await connectClient({ command: ['x'] }, (socket) =>
    createInterface({ input: socket }).on('line', (line) => {
      const { id, method, params } = JSON.parse(line);
      methods.push(method);
      if (params?.name === 'exit') return socket.destroy();
      const result =
        method === 'initialize'
          ? { protocolVersion: '2024-11-05', capabilities: { tools: {} }, serverInfo: { name: 'old', version: '1' } }
          : { content: [{ type: 'text', text: 'a' }] };
      if (id !== undefined) socket.write(`banner\n${JSON.stringify({ jsonrpc: '2.0', id, result })}\n`);
    }),
  );
  expect(await client.callTool('echo', {})).toMatchObject({ text: 'a', failed: false });
  expect(methods[0]).toBe('initialize');
  await expect(client.callTool('exit', {})).rejects.toThrow('closed');
});
