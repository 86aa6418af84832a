import { once } from 'node:events';
import { readdirSync, readFileSync, symlinkSync } from 'node:fs';
import { createServer } from 'node:http';
import { join } from 'node:path';
import { gzipSync } from 'node:zlib';
import { HeadObjectCommand, PutObjectCommand } from '@aws-sdk/client-s3';
import { afterAll, expect, test } from '@jest/globals';
import { dataTableSpec, s3Location } from '../api/v1alpha1/table.ts';
import { startS3 } from '../testing/s3-server.ts';
import { createMountedAccess, createTablesFixture } from '../testing/tables.ts';
import { exportTable } from './export.ts';
import { loadPath, loadTable } from './sources.ts';

const { tables, createDirectory, load, readAllRows } = createTablesFixture();
const loadSource = (root, source) => loadTable(tables, dataTableSpec.parse({ source }), {}, createMountedAccess(root));
const createVolumeSource = (path) => ({ volume: { claimName: 'data', path } });
const readFileNames = async (table) => (await readAllRows(table)).map(({ file }) => file);

test('globs and directories list their files in natural order', async () => {
  const root = createDirectory({ 'a/10.txt': '', 'a/2.txt': '', 'a/b/1.txt': '', 'a/.hidden': '', 'a/_SUCCESS': '' });
  expect(await readFileNames(loadSource(root, createVolumeSource('a')))).toEqual(['2.txt', '10.txt', 'b/1.txt']);
  expect(await readFileNames(loadSource(root, createVolumeSource('/a/*.txt')))).toEqual(['2.txt', '10.txt']);
  expect(await readFileNames(loadSource(root, createVolumeSource('**/1*.txt')))).toEqual(['a/10.txt', 'a/b/1.txt']);
  const { format } = dataTableSpec.parse({ source: { inline: [] } });
  expect(await readFileNames(loadPath(tables, `${root}/a/{2,3}.txt`, { format }))).toEqual(['2.txt']);
  await expect(loadSource(root, createVolumeSource('a/*.csv'))).rejects.toThrow('No file matches a/*.csv');
});

test('a ConfigMap is read as the kubelet mounts it', async () => {
  const root = createDirectory({ '..2027/a.txt': 'a' });
  symlinkSync('..2027', join(root, '..data'));
  symlinkSync('..data/a.txt', join(root, 'a.txt'));
  expect(await readFileNames(loadSource(root, { configMap: { name: 'notes' } }))).toEqual(['a.txt']);
});

test('neither a source nor an export leaves its volume', async () => {
  const parent = createDirectory({ 'volume/ok.txt': '', 'outside/a.txt': '' });
  const root = join(parent, 'volume');
  symlinkSync('../outside', join(root, 'link'));
  symlinkSync('../outside/a.txt', join(root, 'file.txt'));
  for (const path of ['../outside/a.txt', '../outside/*', 'link/a.txt', '*.txt']) {
    await expect(loadSource(root, createVolumeSource(path))).rejects.toThrow('out of the volume');
  }
  const table = await tables.loadRows([{ a: 1 }]);
  const exportTo = (path) =>
    exportTable(tables, table, { ...createVolumeSource(path), spreadsheetSafe: true }, createMountedAccess(root));
  for (const path of ['../b.csv', 'link/new/b.csv']) await expect(exportTo(path)).rejects.toThrow('out of the volume');
  await exportTo('new/b.csv');
  expect(readdirSync(join(root, 'new'))).toEqual(['b.csv']);
  expect(readFileSync(join(root, 'new/b.csv'), 'utf8')).toBe('a\n1\n');
});

test('a URL is downloaded whole or not at all, and its query stays out of errors', async () => {
  const server = createServer(({ url }, response) => {
    if (url.startsWith('/a.csv.gz')) response.end(gzipSync('a\n1\n'));
    else if (url.startsWith('/cut'))
      response.writeHead(200, { 'content-length': 99 }).write('a\n1\n', () => response.destroy());
    else response.writeHead(404).end();
  }).listen(0, '127.0.0.1');
  await once(server, 'listening');
  const loadUrl = (path) =>
    load({}, { source: { url: `http://127.0.0.1:${server.address().port}/${path}?key=private` } });
  try {
    expect(await readAllRows(loadUrl('a.csv.gz'))).toEqual([{ a: '1' }]);
    await expect(loadUrl('b.csv')).rejects.toThrow(/returned HTTP 404 for b\.csv\. Check/);
    await expect(loadUrl('cut.csv')).rejects.toMatchObject({ reason: 'Unreachable' });
  } finally {
    server.close();
  }
});

const s3Server = await startS3();
afterAll(() => s3Server.close());

const { endpoint, bucket, client } = s3Server;
const access = createMountedAccess('', s3Server.secret);
const createLocation = (key, rest) => s3Location.parse({ endpoint, bucket, key, secretName: 'keys', ...rest });
const loadObjects = (s3, sourceAccess = access) =>
  loadTable(tables, dataTableSpec.parse({ source: { s3 } }), {}, sourceAccess);

test('a prefix of more than one page loads in natural order', async () => {
  const rows = Array.from({ length: 1005 }, (_, n) => ({ n }));
  const putRow = (row) =>
    client.send(new PutObjectCommand({ Bucket: bucket, Key: `in/${row.n}.jsonl`, Body: JSON.stringify(row) }));
  for (let n = 0; n < rows.length; n += 15) await Promise.all(rows.slice(n, n + 15).map(putRow));
  expect(await readAllRows(loadObjects(createLocation('in/')))).toEqual(rows);
  expect(await readAllRows(loadObjects(createLocation('in/?.jsonl')))).toEqual(rows.slice(0, 10));
  await expect(loadObjects(createLocation('none/'))).rejects.toThrow('No file matches s3://data/none/');
});

test('a large export uses a multipart upload and loads as the same table', async () => {
  const table = await tables.query("SELECT range AS n, repeat('x', 2000) AS text FROM range(9000)", {});
  await exportTable(tables, table, { s3: createLocation('out/rows.jsonl'), spreadsheetSafe: true }, access);
  const { ETag } = await client.send(new HeadObjectCommand({ Bucket: bucket, Key: 'out/rows.jsonl' }));
  expect(ETag).toMatch(/-2"$/);
  expect(await loadObjects(createLocation('out/rows.jsonl'))).toEqual(table);
});

test('wrong or missing credentials are named, and nothing else is tried', async () => {
  const wrongAccess = createMountedAccess('', { ...s3Server.secret, AWS_SECRET_ACCESS_KEY: 'wrong' });
  await expect(loadObjects(createLocation('a.csv'), wrongAccess)).rejects.toThrow(/SignatureDoesNotMatch.*secretName/);
  await expect(loadObjects(createLocation('a.csv'), createMountedAccess(''))).rejects.toThrow(
    'Secret keys needs the keys',
  );
  await expect(loadObjects(createLocation('a.csv', { secretName: undefined }))).rejects.toThrow('AccessDenied');
  await expect(
    loadObjects(createLocation('a.csv', { secretName: undefined, serviceAccountName: 'reader' })),
  ).rejects.toThrow('no workload identity');
  await expect(loadObjects(createLocation('a.csv'))).rejects.toThrow('NoSuchKey');
});
