import { once } from 'node:events';
import { createServer } from 'node:https';
import { text } from 'node:stream/consumers';
import { afterEach, expect, test } from '@jest/globals';
import { Agent, fetch } from 'undici';
import { TEST_CREDENTIALS, TEST_PEER } from '../testing/tls.ts';
import { createLeaderProxy } from './forward.ts';

const dispatcher = new Agent({ connect: TEST_PEER });
const sendRequest = (port, path, init = {}) => fetch(`https://127.0.0.1:${port}${path}`, { ...init, dispatcher });

const servers = [];
afterEach(() => servers.splice(0).forEach((server) => server.close().closeAllConnections()));

async function startServer(listener) {
  const server = createServer(TEST_CREDENTIALS, listener).listen(0, '127.0.0.1');
  servers.push(server);
  await once(server, 'listening');
  return server.address().port;
}

test('a follower forwards requests, and responds with 503 once its leader is deposed', async () => {
  const term = new AbortController();
  const leaderPort = await startServer((request, response) => {
    if (request.url === '/hang') term.abort();
    else void text(request).then((body) => response.writeHead(201).end(`${request.headers['x-apwa-token']} ${body}`));
  });
  const followerPort = await startServer(
    createLeaderProxy(() => ({ address: '127.0.0.1', deposed: term.signal }), leaderPort, TEST_PEER),
  );
  const response = await sendRequest(followerPort, '/', {
    method: 'PUT',
    body: 'b',
    headers: { 'x-apwa-token': 't' },
  });
  expect([response.status, await response.text()]).toEqual([201, 't b']);
  expect((await sendRequest(followerPort, '/hang')).status).toBe(503);
});

test('replicas that each consider the other the leader do not forward in a loop', async () => {
  const getLeader = () => ({ address: '127.0.0.1', deposed: new AbortController().signal });
  let hopCount = 0;
  const port = await startServer(
    (request, response) => (hopCount++, createLeaderProxy(getLeader, port, TEST_PEER)(request, response)),
  );
  expect([(await sendRequest(port, '/')).status, hopCount]).toEqual([503, 2]);
});

test('a follower forwards nothing to a server whose certificate has another name', async () => {
  let requestCount = 0;
  const leaderPort = await startServer((_request, response) => (requestCount++, response.end()));
  const getLeader = () => ({ address: '127.0.0.1', deposed: new AbortController().signal });
  const port = await startServer(createLeaderProxy(getLeader, leaderPort, { ...TEST_PEER, servername: 'apwa' }));
  expect([(await sendRequest(port, '/')).status, requestCount]).toEqual([503, 0]);
});
