import { buffer } from 'node:stream/consumers';
import { expect, jest, test } from '@jest/globals';
import { createTablesFixture } from '../testing/tables.ts';
import { FileSystemStore } from './file-system.ts';
import { keys } from './keys.ts';
import { StoreQuota } from './quota.ts';

const { createDirectory } = createTablesFixture();
const getTableKey = (digit) => keys.table(`${digit}`.repeat(64));
const SEGMENT = keys.cacheSegment('f', 'job', '1');
const LEDGER = keys.run('job', '1', 'ledger');

function createTenant(options = {}, store = new FileSystemStore(createDirectory())) {
  const settings = { quota: '1000' };
  const quota = new StoreQuota(store, {
    namespace: 'team',
    isBucket: false,
    readSetting: async () => (settings.isUnreachable ? Promise.reject(new Error('Unreachable.')) : settings.quota),
    getFreeBytes: async () => 10 ** 15,
    ...options,
  });
  const uploadChunks = (key, chunks) =>
    quota.upload(key, chunks, async (body) => store.put(key, await buffer(body)).then(() => true));
  return { store, quota, settings, uploadChunks, upload: (key, bytes) => uploadChunks(key, [Buffer.alloc(bytes)]) };
}

test('writes, overwrites and deletions are counted with one listing', async () => {
  const { store, quota, upload } = createTenant();
  await store.put(getTableKey(1), Buffer.alloc(300));
  const sumSizes = jest.spyOn(store, 'sumSizes');
  await upload(getTableKey(2), 300);
  for (const bytes of [200, 100]) await upload(SEGMENT, bytes);
  await expect(upload(getTableKey(3), 301)).rejects.toThrow(
    'would exceed its store quota of 1000 B, with 700 B stored',
  );
  await quota.delete(SEGMENT);
  await upload(getTableKey(3), 400);
  expect([quota.error.reason, sumSizes.mock.calls.length]).toEqual(['StoreQuotaExceeded', 1]);
});

test('an upload in progress counts until it fails', async () => {
  const { upload, uploadChunks } = createTenant();
  const [started, aborted] = [Promise.withResolvers(), Promise.withResolvers()];
  async function* createSlowBody() {
    yield Buffer.alloc(600);
    started.resolve();
    await aborted.promise;
  }
  const slowUpload = uploadChunks(getTableKey(1), createSlowBody());
  await started.promise;
  await expect(upload(getTableKey(2), 600)).rejects.toThrow('store quota');
  aborted.reject(new Error('Connection reset.'));
  await expect(slowUpload).rejects.toThrow('Connection reset.');
  await upload(getTableKey(2), 600);
});

test('a namespace that is far over its quota stores a bounded amount of responses, and always its spend', async () => {
  const mebibyte = Buffer.alloc(2 ** 20);
  const { quota } = createTenant({}, { sumSizes: async () => 2 ** 40, getSize: async () => undefined });
  const upload = (key) => quota.upload(key, [mebibyte], async (body) => (await Array.fromAsync(body)).length > 0);
  await expect(upload(getTableKey(1))).rejects.toThrow('kubectl annotate namespace team apwa.dev/store-quota=SIZE');
  for (let index = 0; index < 128; index++) await upload(keys.cacheSegment('f', 'job', `${index}`));
  await expect(upload(SEGMENT)).rejects.toThrow('has reached its store quota');
  await upload(LEDGER);
});

test('a raised quota or a purge ends the stall, and an API server outage changes nothing', async () => {
  const { store, quota, settings } = createTenant();
  const isExceeded = () => quota.refresh().then(() => Boolean(quota.error));
  await store.put(getTableKey(1), Buffer.alloc(1500));
  expect(await isExceeded()).toBe(true);
  settings.quota = '1.5Ki';
  expect(await isExceeded()).toBe(false);
  settings.quota = '1.5k';
  expect(await isExceeded()).toBe(true);
  settings.isUnreachable = true;
  expect(await isExceeded()).toBe(true);
  await store.erase('tables/');
  quota.invalidate();
  expect(await isExceeded()).toBe(false);
});

test('an invalid quota is named in the error', async () => {
  const { upload } = createTenant({ readSetting: async () => '5 GB' });
  await expect(upload(getTableKey(1), 1)).rejects.toThrow('is invalid: it must be Auto or a size such as 5Gi');
});

test('with the automatic quota, a namespace that takes all it can leaves space for the next', async () => {
  const volume = new FileSystemStore(createDirectory());
  const options = { readSetting: async () => 'Auto', getFreeBytes: async () => 10_000 - (await volume.sumSizes('')) };
  const [first, second] = ['a/', 'b/'].map((keyPrefix) => createTenant(options, volume.withPrefix(keyPrefix)));
  await first.upload(getTableKey(1), 8000);
  await expect(first.upload(getTableKey(2), 1)).rejects.toThrow("enlarge the store's volume");
  await second.upload(getTableKey(1), 1600);
  await expect(second.upload(getTableKey(2), 1)).rejects.toThrow('store quota');
});

test("with a bucket, the automatic quota is 1 TiB, and uploads cannot fill the operator's disk", async () => {
  const options = { isBucket: true, readSetting: async () => 'Auto', getFreeBytes: async () => 1000 };
  const { quota, upload } = createTenant(options);
  for (const digit of [1, 2]) await upload(getTableKey(digit), 800);
  await expect(upload(getTableKey(3), 801)).rejects.toThrow('temporary disk');
  expect(await quota.refresh()).toEqual({ storedBytes: 1600, limitBytes: 2 ** 40 });
});
