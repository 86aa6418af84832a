import { Readable } from 'node:stream';
import { text } from 'node:stream/consumers';
import { expect, test } from '@jest/globals';
import { checkProxyResponse } from './proxy-failure.ts';

const createResponse = (cause) =>
  Object.assign(Readable.from([JSON.stringify({ message: `error trying to reach service: ${cause}` })]), {
    statusCode: 503,
  });

test('a dial timeout names the firewall and its port', async () => {
  await expect(checkProxyResponse(createResponse('dial tcp: i/o timeout'))).rejects.toThrow(/firewall.*port 8080/);
});

test('a refused connection is left to the retry loop, with its body', async () => {
  expect(await text(await checkProxyResponse(createResponse('connection refused')))).toContain('connection refused');
});
