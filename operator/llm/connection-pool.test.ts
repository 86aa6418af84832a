import { execFile, execFileSync } from 'node:child_process';
import { once } from 'node:events';
import { createServer } from 'node:http';
import { createServer as createSecureServer } from 'node:https';
import { connect } from 'node:net';
import { fileURLToPath } from 'node:url';
import { promisify } from 'node:util';
import { expect, test } from '@jest/globals';
import { createLocalFixture, createNumberedRows, createResource } from '../testing/local-fixture.ts';
import { ConnectionPool } from './connection-pool.ts';

test('an endpoint is reached with a custom CA, directly and through a proxy, and not without it', async () => {
  const request = 'req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout - -days 1 -subj /CN=test';
  const pem = execFileSync('openssl', [...request.split(' '), '-addext', 'subjectAltName=DNS:localhost'], {
    stdio: 'pipe',
  }).toString();
  const caBundle = pem.slice(pem.indexOf('-----BEGIN CERTIFICATE'));
  const endpoint = createSecureServer({ key: pem, cert: pem }, (_request, response) => response.end('hello')).listen(
    0,
    '127.0.0.1',
  );
  const tunnels = [];
  const proxy = createServer().listen(0, '127.0.0.1');
  proxy.on('connect', ({ url }, socket) => {
    tunnels.push(url);
    socket.write('HTTP/1.1 200 OK\r\n\r\n');
    socket
      .on('error', () => {})
      .pipe(connect(endpoint.address().port, '127.0.0.1').on('error', () => {}))
      .pipe(socket);
  });
  await Promise.all([once(endpoint, 'listening'), once(proxy, 'listening')]);
  const host = `localhost:${endpoint.address().port}`;
  const post = (overrides) => {
    const pool = new ConnectionPool({ baseURL: `https://${host}/v1`, ...overrides });
    return pool.post({ path: '/', headers: [] }, '{}', { timeoutMs: 20_000 }).finally(() => pool.close());
  };

  try {
    await expect(post({})).rejects.toMatchObject({ action: 'stall', message: expect.stringContaining('caBundle') });
    expect([(await post({ caBundle })).body, tunnels]).toEqual(['hello', []]);
    expect([(await post({ caBundle, proxyURL: `http://127.0.0.1:${proxy.address().port}` })).body, tunnels]).toEqual([
      'hello',
      [host],
    ]);
  } finally {
    endpoint.close().closeAllConnections();
    proxy.close();
  }
});

const CLI = fileURLToPath(new URL('../../dist/apwa.js', import.meta.url));

test('two Models whose concurrency exceeds the limit of open files lose no response', async () => {
  const { sim, dir, write, jsonl } = await createLocalFixture({ latency: 300 });
  const names = ['a', 'b'];
  write('job.yaml', [
    createResource('DataTable', 'rows', { source: { inline: createNumberedRows(500) } }),
    ...names.flatMap((name) => [
      createResource('Model', name, { baseURL: sim.url, model: name, limits: { concurrency: 512 } }),
      createResource('SubtaskTemplate', name, { model: name, prompt: `${name} {{ text }}` }),
    ]),
    createResource('AgentJob', 'job', {
      steps: [
        { name: 'a', template: 'a', forEach: 'rows' },
        { name: 'b', template: 'b', forEach: 'a' },
      ],
      outputs: [{ name: 'result' }],
    }),
  ]);
  const command = ['-c', 'ulimit -n 256 && exec "$@"', 'sh', process.execPath, CLI];
  await promisify(execFile)('sh', [...command, 'run', '-f', 'job.yaml', '--out', 'out'], { cwd: dir });
  expect([jsonl('out/result.jsonl').length, sim.stats().requests]).toEqual([500, 1000]);
});
