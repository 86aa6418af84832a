// The behavior of S3-compatible servers that SeaweedFS, which store.test.ts uses, does not have.
import { once } from 'node:events';
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import { afterEach, expect, test } from '@jest/globals';
import express from 'express';
import { createTablesFixture } from '../testing/tables.ts';
import { BucketStore, createS3Client } from './bucket.ts';

const { createDirectory } = createTablesFixture();
let server;
afterEach(() => server.close().closeAllConnections());

async function startMockBucket(handleRequest) {
  server = express()
    .use(async (request, response) => {
      const { pathname, searchParams } = new URL(request.url, 'http://mock');
      const key = pathname.slice('/data/'.length);
      const [status, body] = handleRequest({ method: request.method, key, searchParams, body: await text(request) });
      response.writeHead(status).end(body);
    })
    .listen(0, '127.0.0.1');
  await once(server, 'listening');
  const client = await createS3Client({ endpoint: `http://127.0.0.1:${server.address().port}`, region: 'auto' });
  return new BucketStore(client, 'data', 'apwa/');
}

test("on MinIO, whose upload listing takes a prefix for a complete key, only the tenant's uploads are aborted", async () => {
  const uploads = new Set(['apwa/a/table', 'apwa/ab/table', 'other/table']);
  const root = await startMockBucket(({ method, key, searchParams }) => {
    if (method === 'DELETE') return [uploads.delete(key) ? 204 : 404];
    const prefix = searchParams.get('prefix');
    const listed = [...uploads].filter((uploadKey) => !prefix || uploadKey === prefix);
    const elements = listed.map((uploadKey) => `<Upload><Key>${uploadKey}</Key><UploadId>1</UploadId></Upload>`);
    return [200, `<ListMultipartUploadsResult>${elements.join('')}</ListMultipartUploadsResult>`];
  });
  await root.withPrefix('a/').eraseIncompleteWrites();
  expect([...uploads]).toEqual(['apwa/ab/table', 'other/table']);
});

test('on R2, which allows one write a second per key, every write of a ledger is stored in order', async () => {
  const [writes, lastWriteTimes] = [[], new Map()];
  const store = await startMockBucket(({ key, body }) => {
    if (performance.now() - (lastWriteTimes.get(key) ?? -Infinity) < 1000)
      return [429, '<Error><Code>TooManyRequests</Code></Error>'];
    lastWriteTimes.set(key, performance.now());
    writes.push(body);
    return [200];
  });
  const path = join(createDirectory(), 'upload');
  writeFileSync(path, '4');
  await Promise.all([...['1', '2', '3'].map((body) => store.put('ledger', body)), store.putFile('ledger', path)]);
  expect(writes).toEqual(['1', '2', '3', '4']);
}, 30_000);
