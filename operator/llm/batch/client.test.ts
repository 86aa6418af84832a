import { execFileSync } from 'node:child_process';
import { once } from 'node:events';
import { createServer } from 'node:http';
import { createServer as createSecureServer } from 'node:https';
import { connect } from 'node:net';
import { expect, jest, test } from '@jest/globals';
import * as fc from 'fast-check';
import { modelSpec } from '../../api/v1alpha1/model.ts';
import { BatchClient } from './client.ts';
import { readJsonLines } from './transport.ts';

const OPENSSL_REQUEST = 'req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout - -days 1 -subj /CN=test';

test.each([
  ['ChatCompletions', '/gateway/v1/files?version=1', { authorization: 'Bearer the-key' }],
  ['AnthropicMessages', '/gateway/v1/messages/batches?version=1', { 'x-api-key': 'the-key' }],
])("%s uses the Model's CA, proxy and headers, and nothing from the environment", async (protocol, url, keyHeader) => {
  const args = [...OPENSSL_REQUEST.split(' '), '-addext', 'subjectAltName=DNS:localhost'];
  const pem = execFileSync('openssl', args, { stdio: 'pipe' }).toString();
  const requests = [];
  const endpoint = createSecureServer({ key: pem, cert: pem }, (request, response) => {
    requests.push({ url: request.url, headers: request.headers });
    response.writeHead(401).end('{"error":{"message":"the-key is wrong"}}');
  }).listen(0, '127.0.0.1');
  let tunnelCount = 0;
  const proxy = createServer().listen(0, '127.0.0.1');
  proxy.on('connect', (_request, socket) => {
    tunnelCount++;
    socket.on('error', () => {}).write('HTTP/1.1 200 OK\r\n\r\n');
    socket.pipe(connect(endpoint.address().port, '127.0.0.1').on('error', () => {})).pipe(socket);
  });
  await Promise.all([once(endpoint, 'listening'), once(proxy, 'listening')]);
  const environment = jest.replaceProperty(process, 'env', {
    OPENAI_CUSTOM_HEADERS: 'X-Leak: leak',
    OPENAI_ORG_ID: 'leak',
    ANTHROPIC_CUSTOM_HEADERS: 'X-Leak: leak',
    ANTHROPIC_AUTH_TOKEN: 'leak',
  });
  const createBatch = async (fields) => {
    const spec = modelSpec.parse({
      protocol,
      model: 'm',
      baseURL: `https://localhost:${endpoint.address().port}/gateway/v1?version=1`,
      apiKeySecretRef: { name: 'llm', key: 'key' },
      headers: [{ name: 'X-Team', value: 'support' }],
      ...fields,
    });
    const client = new BatchClient(spec, async () => 'the-key');
    const { error } = await client.call({ method: 'createBatch', args: ['token', [{ id: 'a', body: '{}' }]] });
    client.close();
    return error;
  };

  try {
    expect(await createBatch({})).toMatchObject({ billed: undefined, message: expect.stringContaining('caBundle') });
    const caBundle = pem.slice(pem.indexOf('-----BEGIN CERTIFICATE'));
    for (const proxyURL of [undefined, `http://127.0.0.1:${proxy.address().port}`]) {
      const error = await createBatch({ caBundle, proxyURL });
      expect(error).toMatchObject({ reason: 'Unauthorized', detail: expect.not.stringContaining('the-key') });
    }
    const expectedRequest = { url, headers: { ...keyHeader, 'x-team': 'support' } };
    expect([requests, tunnelCount]).toMatchObject([[expectedRequest, expectedRequest], 1]);
    expect(JSON.stringify(requests)).not.toMatch(/leak|unused/);
  } finally {
    environment.restore();
    endpoint.close().closeAllConnections();
    proxy.close();
  }
});

test('result lines are read whole, wherever the body is split into chunks', async () => {
  const lines = fc.array(fc.record({ text: fc.string({ unit: 'grapheme' }) }));
  const property = fc.asyncProperty(lines, fc.integer({ min: 1, max: 9 }), async (expectedLines, chunkBytes) => {
    const bytes = Buffer.from(expectedLines.map((line) => JSON.stringify(line)).join('\n'));
    const chunks = Array.from({ length: Math.ceil(bytes.length / chunkBytes) }, (_, index) =>
      bytes.subarray(index * chunkBytes, (index + 1) * chunkBytes),
    );
    expect(await Array.fromAsync(readJsonLines(new Response(ReadableStream.from(chunks))))).toEqual(expectedLines);
  });
  await fc.assert(property, { seed: 1, numRuns: 50 });
});
