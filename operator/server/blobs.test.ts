import { once } from 'node:events';
import { readdirSync } from 'node:fs';
import { afterEach, expect, test } from '@jest/globals';
import express from 'express';
import { request } from 'undici';
import { RetryingWriter } from '../engine/retrying-writer.ts';
import { FileSystemStore } from '../store/file-system.ts';
import { collectGarbage, GcBarrier } from '../store/garbage-collector.ts';
import { HttpStore, OperatorClient } from '../store/http.ts';
import { computeImageDigest } from '../store/images.ts';
import { keys } from '../store/keys.ts';
import { StoreQuota } from '../store/quota.ts';
import { Tables } from '../tables/tables.ts';
import { waitUntil } from '../testing/local-fixture.ts';
import { createTablesFixture } from '../testing/tables.ts';
import { createBlobRoutes } from './blobs.ts';

const DAY = 86_400_000;
const TABLE = keys.table('a'.repeat(64));
const MANAGER = { role: 'manager', keyPrefix: 'jobs/job/1/', pod: {} };
const { createDirectory } = createTablesFixture();
let server;
afterEach(() => server.close().closeAllConnections());

async function startServer(caller, quotaSetting = 'Auto') {
  const [store, gcBarrier, scratchDirectory] = [
    new FileSystemStore(createDirectory()),
    new GcBarrier(),
    createDirectory(),
  ];
  const quota = new StoreQuota(store, {
    namespace: 'team',
    readSetting: async () => quotaSetting,
    getFreeBytes: async () => Infinity,
  });
  server = express()
    .use(
      (_request, response, next) => (
        Object.assign(response.locals, { caller, tenant: { store, gcBarrier, quota } }),
        next()
      ),
    )
    .use(createBlobRoutes({ scratchDirectory, maxUploadBytes: 1000, assertNotSuperseded: () => {} }))
    .use(({ reason, message }, _request, response, _next) => response.status(400).json({ reason, message }))
    .listen(0, '127.0.0.1');
  await once(server, 'listening');
  const transport = async (method, path, body) => {
    const response = await request(`http://127.0.0.1:${server.address().port}${path}`, { method, body });
    return { status: response.statusCode, body: response.body };
  };
  const live = { tables: [], jobs: [{ name: 'job', run: '1', ended: false }], keyPrefixes: [] };
  const runGcAfterDays = (days) =>
    collectGarbage(store, gcBarrier, () => live, { answerDays: 1 }, Date.now() + days * DAY);
  return {
    store,
    scratch: scratchDirectory,
    pass: runGcAfterDays,
    remote: new HttpStore(new OperatorClient(transport, 0)),
  };
}

test.each([
  [MANAGER, true],
  [{ role: 'editor' }, true],
  [{ role: 'viewer' }, false],
])('an expired version that %j finds in the store is retained: %s', async (caller, isRetained) => {
  const { store, remote, pass: runGcAfterDays } = await startServer(caller);
  await store.put(TABLE, 'rows');
  await runGcAfterDays(-5);
  expect(await remote.has(TABLE)).toBe(true);
  await runGcAfterDays(0);
  expect(await store.has(TABLE)).toBe(isRetained);
});

test('an image is stored only under its own digest, and counts toward the quota', async () => {
  const { store, remote } = await startServer({ role: 'editor' }, '1k');
  const [first, second] = [Buffer.alloc(600, 1), Buffer.alloc(600, 2)];
  const key = keys.image(computeImageDigest(first));
  await remote.put(key, first);
  await expect(remote.put(key, 'other bytes')).rejects.toMatchObject({ reason: 'BadRequest' });
  await expect(remote.put(keys.image(computeImageDigest(second)), second)).rejects.toMatchObject({
    reason: 'StoreQuotaExceeded',
  });
  expect(await store.get(key)).toEqual(first);
});

test("listing a deleted job's cache partition retains it", async () => {
  const { store, remote, pass: runGcAfterDays } = await startServer(MANAGER);
  for (const cachePartition of ['read', 'unread'])
    await store.put(`${keys.cachePartition(cachePartition, 'deleted')}1.log`, '');
  await runGcAfterDays(-5);
  await remote.list(keys.cachePartition('read'));
  expect(await runGcAfterDays(0)).toEqual([keys.cachePartition('unread')]);
});

test("an upload over the limit is rejected with the chart value's name, and leaves no file", async () => {
  const { store, remote, scratch: scratchDirectory } = await startServer({ role: 'editor' });
  await expect(remote.put(TABLE, Buffer.alloc(1001))).rejects.toThrow('store.maxUploadMiB');
  expect([await store.list(''), readdirSync(scratchDirectory)]).toEqual([[], []]);
  await remote.put(TABLE, Buffer.alloc(1000));
  expect(await store.has(TABLE)).toBe(true);
});

async function withRemoteTables(remote, callback) {
  const tables = new Tables(remote, createDirectory());
  return callback(tables).finally(() => tables.close());
}

const readRows = async (tables, table) => (await Array.fromAsync(tables.readRows(table))).flat();

async function replaceText(store, key, text, replacement) {
  await store.put(key, Buffer.from((await store.get(key)).toString('latin1').replaceAll(text, replacement), 'latin1'));
}

test('a manager rebuilds a damaged table from its lineage, and cannot quarantine an intact one', async () => {
  const { store, remote } = await startServer(MANAGER);
  const derived = await withRemoteTables(remote, async (tables) =>
    tables.query('SELECT upper(text) AS text FROM t', { t: await tables.loadRows([{ text: 'original' }]) }),
  );
  const key = keys.table(derived.digest);
  await remote.quarantine(key);
  expect(await store.has(key)).toBe(true);
  await replaceText(store, key, 'ORIGINAL', 'MODIFIED');
  expect(await withRemoteTables(remote, (tables) => readRows(tables, derived))).toEqual([{ text: 'ORIGINAL' }]);
  expect((await store.get(key)).includes('MODIFIED')).toBe(false);
});

test('a second push replaces a damaged table and record, but nothing replaces an intact record', async () => {
  const { store, remote } = await startServer({ role: 'editor' });
  const pushTable = () => withRemoteTables(remote, (tables) => tables.loadRows([{ text: 'original' }]));
  const table = await pushTable();
  const stored = [keys.table(table.digest), keys.tableMeta(table.digest)];
  const expected = await Promise.all(stored.map((key) => store.get(key)));
  await replaceText(store, stored[0], 'original', 'modified');
  await replaceText(store, stored[1], 'text', 'test');
  await pushTable();
  await remote.put(stored[1], '{}');
  expect(await Promise.all(stored.map((key) => store.get(key)))).toEqual(expected);
});

test('a viewer gets the name of a damaged table, and changes nothing', async () => {
  const { store, remote } = await startServer({ role: 'viewer' });
  const table = await withRemoteTables(store, (tables) => tables.loadRows([{ text: 'original' }]));
  await replaceText(store, keys.table(table.digest), 'original', 'modified');
  await expect(withRemoteTables(remote, (tables) => readRows(tables, table))).rejects.toThrow(keys.table(table.digest));
  expect(await store.has(keys.table(table.digest))).toBe(true);
});

test('a pod that may not read a stored table loads the same rows again', async () => {
  const annotations = { 'apwa.dev/reads': '', 'apwa.dev/writes': 'true' };
  const { store, remote } = await startServer({
    role: 'table',
    keyPrefix: 'tasks/1/',
    pod: { metadata: { annotations } },
  });
  const loadTable = () => withRemoteTables(remote, (tables) => tables.loadRows([{ text: 'original' }]));
  const table = await loadTable();
  await store.put(keys.tableMeta(table.digest), '');
  expect(await loadTable()).toEqual(table);
  expect(await withRemoteTables(store, (tables) => tables.getStoredVersion(table.digest))).toEqual(table);
});

test('over its quota a manager stores responses and reads, and pauses until there is space', async () => {
  const { store, remote } = await startServer(MANAGER, '10');
  const ended = new AbortController();
  const writer = new RetryingWriter(() => {}, ended.signal);
  const [first, second] = ['1', '2'].map((id) => keys.cacheSegment('f', 'job', id));
  await remote.quota.refresh();
  await remote.put(first, '01234');
  writer.pauseIfOverQuota(remote);
  expect(writer.isBehind).toBe(false);

  await remote.put(second, '56789abc');
  writer.pauseIfOverQuota(remote);
  expect([writer.isBehind, writer.hasUnsavedWrites, writer.stall.reason]).toEqual([true, false, 'StoreQuotaExceeded']);
  expect((await remote.get(second, { start: 1, end: 3 })).toString()).toBe('678');
  await expect(remote.put(TABLE, 'rows')).rejects.toThrow('has reached its store quota of 10 B, with 13 B stored');
  expect(await store.has(TABLE)).toBe(false);

  await remote.delete(second);
  await waitUntil(() => !writer.isBehind);
  await remote.put(TABLE, 'rows');
  ended.abort();
});

test("another job's segment is indexed only while it exists", async () => {
  const { store, remote } = await startServer(MANAGER);
  const [kept, purged] = ['1', '2'].map((id) => keys.cacheSegment('f', 'other', id));
  await store.put(kept, 'entries');
  for (const key of [kept, purged]) await remote.put(keys.segmentIndex(key), 'index');
  expect(await store.list('answers/')).toEqual([kept, keys.segmentIndex(kept)]);
});
