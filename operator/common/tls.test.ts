import { once } from 'node:events';
import { text } from 'node:stream/consumers';
import { connect } from 'node:tls';
import { expect, test } from '@jest/globals';
import { waitUntil } from '../testing/local-fixture.ts';
import { authority, TEST_CREDENTIALS, TEST_PEER } from '../testing/tls.ts';
import { createRenewingServer } from './tls.ts';

test('a renewal keeps open connections, and a failed renewal keeps the previous certificate', async () => {
  let credentials = TEST_CREDENTIALS;
  let loadCount = 0;
  const server = await createRenewingServer(
    async () => (loadCount++, credentials),
    5,
    (_request, response) => response.end('body'),
  );
  await once(server.listen(0, '127.0.0.1'), 'listening');
  const sockets = [];
  const getSerialNumber = async () => {
    const socket = connect({ host: '127.0.0.1', port: server.address().port, ...TEST_PEER });
    await once(socket, 'secureConnect');
    sockets.push(socket);
    return socket.getPeerCertificate().serialNumber;
  };
  const replaceCredentials = async (replacement) => {
    [credentials, loadCount] = [replacement, 0];
    await waitUntil(() => loadCount > 1);
  };

  const original = await getSerialNumber();
  const renewed = await authority.issueCredentials(TEST_PEER.servername);
  await replaceCredentials({ cert: renewed.cert, key: TEST_CREDENTIALS.key });
  expect(await getSerialNumber()).toBe(original);
  await replaceCredentials(renewed);
  expect(await getSerialNumber()).not.toBe(original);

  for (const socket of sockets) {
    socket.write('GET / HTTP/1.0\r\n\r\n');
    expect(await text(socket)).toMatch(/^HTTP\/1.1 200[^]*body$/);
  }
  server.close();
});
