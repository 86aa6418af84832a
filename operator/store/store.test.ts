import { randomBytes, randomUUID } from 'node:crypto';
import { existsSync, mkdirSync, mkdtempSync, readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import { CreateMultipartUploadCommand, HeadObjectCommand, ListMultipartUploadsCommand } from '@aws-sdk/client-s3';
import { afterAll, describe, expect, test } from '@jest/globals';
import pLimit from 'p-limit';
import { startS3 } from '../testing/s3-server.ts';
import { BucketStore, createS3Client } from './bucket.ts';
import { FileSystemStore } from './file-system.ts';
import { transferFiles } from './store.ts';

const directory = mkdtempSync(join(tmpdir(), 'apwa-store-'));
const s3 = await startS3();
const createClient = (secret) =>
  createS3Client({ endpoint: s3.endpoint, region: 'us-east-1', secretName: 'keys' }, async (_, key) => secret[key]);
const client = await createClient(s3.secret);
afterAll(async () => {
  client.destroy();
  await s3.close();
  rmSync(directory, { recursive: true });
});

function createFile(content) {
  const path = join(directory, randomUUID());
  writeFileSync(path, content);
  return path;
}

const Bucket = s3.bucket;
describe.each([
  {
    name: 'FileSystemStore',
    root: new FileSystemStore(join(directory, 'root')),
    createIncompleteWrite: async (keyPrefix) => {
      mkdirSync(join(directory, 'root', keyPrefix), { recursive: true });
      writeFileSync(join(directory, 'root', keyPrefix, `.${randomUUID()}`), 'half');
    },
    countIncompleteWrites: async (keyPrefix) =>
      readdirSync(join(directory, 'root', keyPrefix)).filter((name) => name[0] === '.').length,
  },
  {
    name: 'BucketStore',
    root: new BucketStore(client, Bucket, 'root/'),
    createIncompleteWrite: (keyPrefix) =>
      client.send(new CreateMultipartUploadCommand({ Bucket, Key: `root/${keyPrefix}half` })),
    countIncompleteWrites: async (keyPrefix) =>
      (await client.send(new ListMultipartUploadsCommand({ Bucket, Prefix: `root/${keyPrefix}` }))).Uploads?.length ??
      0,
  },
])('$name', ({ root, createIncompleteWrite, countIncompleteWrites }) => {
  const createEmptyStore = () => root.withPrefix(`${randomUUID()}/`);

  test('a range is cut at the end of its blob, and sizes are summed by prefix', async () => {
    const store = createEmptyStore();
    await Promise.all([store.put('a/b', '0123456789'), store.put('a/c/d', '012'), store.put('e', '0')]);
    const readRange = async (key, start, end) => (await store.get(key, { start, end }))?.toString();
    expect(
      await Promise.all([
        readRange('a/b', 2, 4),
        readRange('a/b', 8, 20),
        readRange('a/b', 15, 20),
        readRange('f', 0, 1),
      ]),
    ).toEqual(['234', '89', '', undefined]);
    expect(
      await Promise.all([store.getSize('a/b'), store.getSize('f'), store.sumSizes('a/'), store.sumSizes('')]),
    ).toEqual([10, undefined, 13, 14]);
  });

  test('a blob is written, read, replaced and deleted', async () => {
    const store = createEmptyStore();
    const readState = async () => [await store.has('a/b'), (await store.get('a/b'))?.toString()];
    expect([...(await readState()), await store.open('a/b'), await store.fetchFile('a/b', directory)]).toEqual([
      false,
      undefined,
      undefined,
      undefined,
    ]);
    await store.put('a/b', '');
    expect(await readState()).toEqual([true, '']);
    const path = createFile('é');
    await store.putFile('a/b', path);
    expect([await text(await store.open('a/b')), existsSync(path)]).toEqual(['é', false]);
    await store.delete('a/b');
    await store.delete('a/b');
    expect(await readState()).toEqual([false, undefined]);
  });

  test('quarantine frees the key and keeps the first damaged blob', async () => {
    const store = createEmptyStore();
    for (const content of ['first', 'second']) {
      await store.put('a/b.parquet', content);
      await store.quarantine('a/b.parquet', directory);
    }
    await store.quarantine('a/b.parquet', directory);
    expect([await store.list(''), String(await store.get('a/b.damaged'))]).toEqual([['a/b.damaged'], 'first']);
  });

  test('a key prefix is isolated from its siblings', async () => {
    const store = createEmptyStore();
    for (const key of ['a/1', 'a/b/2', 'a-too/3', 'top']) await store.put(key, key);
    expect(await store.listChildren('')).toEqual(['a-too/', 'a/', 'top']);
    expect(await store.withPrefix('a/').list('')).toEqual(['1', 'b/2']);
    for (const key of ['../a-too/3', '/top', 'b//2', '.hidden'])
      await expect(async () => store.withPrefix('a/').get(key)).rejects.toThrow('Invalid store key');
    await store.erase('a/');
    expect(await store.list('')).toEqual(['a-too/3', 'top']);
  });

  test('a listing of more than one page of 1,000 keys is complete and sorted', async () => {
    const store = createEmptyStore();
    const keys = Array.from({ length: 1003 }, (_, n) => `many/${n}`).sort();
    await pLimit(15).map(keys, (key) => store.put(key, 'x'));
    expect(await store.list('many/')).toEqual(keys);
    expect(await store.listChildren('many/')).toHaveLength(1003);
  });

  test.each([100, 9 * 2 ** 20])('addFile keeps the first of two files of %d bytes', async (size) => {
    const store = createEmptyStore();
    const content = randomBytes(size);
    await store.addFile('tables/t', createFile(content));
    await store.addFile('tables/t', createFile(randomBytes(size)));
    expect(readFileSync(await store.fetchFile('tables/t', directory)).equals(content)).toBe(true);
  });

  test('unfinished writes are removed, only below the key prefix', async () => {
    await Promise.all(['mine/tables/', 'theirs/tables/'].map(createIncompleteWrite));
    await root.put('mine/tables/whole', 'x');
    await root.withPrefix('mine/').eraseIncompleteWrites();
    expect(await Promise.all(['mine/tables/', 'theirs/tables/'].map(countIncompleteWrites))).toEqual([0, 1]);
    expect(await root.list('mine/')).toEqual(['mine/tables/whole']);
  });

  test("transferFiles moves every blob and keeps the destination's existing keys", async () => {
    const [source, destination] = [createEmptyStore(), createEmptyStore()];
    await Promise.all([source.put('a/1', 'old'), source.put('b/2', 'old'), destination.put('b/2', 'new')]);
    await transferFiles(source, destination, directory);
    expect([await source.list(''), String(await destination.get('a/1')), String(await destination.get('b/2'))]).toEqual(
      [[], 'old', 'new'],
    );
  });
});

test('a large file is stored with a multipart upload', async () => {
  await new BucketStore(client, Bucket, '').putFile('large', createFile(Buffer.alloc(9 * 2 ** 20)));
  expect((await client.send(new HeadObjectCommand({ Bucket, Key: 'large' }))).ETag).toMatch(/-2"$/);
});

test('a missing bucket or a wrong key is an outage, and not an empty store', async () => {
  const unauthorizedStore = new BucketStore(
    await createClient({ ...s3.secret, AWS_SECRET_ACCESS_KEY: 'wrong' }),
    Bucket,
    '',
  );
  await expect(unauthorizedStore.has('a')).rejects.toMatchObject({ reason: 'StoreUnavailable' });
  await expect(unauthorizedStore.list('')).rejects.toThrow('403 SignatureDoesNotMatch');
  await expect(new BucketStore(client, 'absent', '').get('a')).rejects.toThrow('NoSuchBucket');
});
