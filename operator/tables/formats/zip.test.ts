import { expect, test } from '@jest/globals';
import { strToU8, zipSync } from 'fflate';
import { createTablesFixture } from '../../testing/tables.ts';
import { createWorkbook, createZip } from '../../testing/workbook.ts';

const { load, readAllRows } = createTablesFixture();
const loadZip = (content, format) => readAllRows(load({ 'a.zip': content }, { format }));

const CENTRAL_HEADER_OFFSETS = { flags: 8, checksum: 16, uncompressedSize: 24 };

function patchCentralHeader(field, value) {
  const content = Buffer.from(createZip({ 'a.csv': `id\n${'1\n'.repeat(100)}` }));
  const offset = content.indexOf('PK\x01\x02') + CENTRAL_HEADER_OFFSETS[field];
  content.writeUIntLE(value, offset, field === 'flags' ? 2 : 4);
  return content;
}

test('an archive loads as a directory does, without the files that macOS adds', async () => {
  const content = createZip({ './b/10.txt': 'ten', './b/2.txt': 'two', '.DS_Store': '\0', '__MACOSX/b/x.txt': '\0' });
  expect(await loadZip(content)).toEqual([
    { file: 'a.zip/b/2.txt', index: 0, text: 'two' },
    { file: 'a.zip/b/10.txt', index: 0, text: 'ten' },
  ]);
});

test('format.entries selects among files of different formats', async () => {
  const content = createZip({ 'README.txt': 'a', 'year=2026/a.xlsx': createWorkbook([{ rows: [['id'], ['007']] }]) });
  await expect(loadZip(content)).rejects.toThrow(/differ in format.*format\.entries/);
  expect(await loadZip(content, { entries: '**/*.xlsx' })).toEqual([{ id: '007', year: '2026' }]);
});

test.each([
  [createZip({ '../a.csv': 'id\n1\n' }), /absolute or contains "\.\."/],
  [createZip({ '/a.csv': 'id\n1\n' }), /absolute or contains/],
  [createZip({ '..\\a.csv': 'id\n1\n' }), /absolute or contains/],
  [zipSync({ 'a.csv': [strToU8('b.csv'), { os: 3, attrs: 0o120777 << 16 }] }), /symbolic link/],
  [createZip({ 'a.csv': 'id\n1\n', './a.csv': 'id\n2\n' }), /occurs twice/],
  [createZip({ 'b.zip': createZip({ 'a.csv': 'id\n1\n' }) }), /a\.zip\/b\.zip is a nested archive/],
  [patchCentralHeader('uncompressedSize', 2 ** 30), /expands to more than 256 MiB/],
  [patchCentralHeader('uncompressedSize', 10), /a\.csv is corrupt/],
  [patchCentralHeader('checksum', 1), /CRC-32/],
  [patchCentralHeader('flags', 1), /is encrypted/],
  [createZip({}), /No file matches a\.zip/],
  ['id\n1\n', /a\.zip is truncated or is not/],
])('invalid archive %# names its cause', async (content, message) => {
  await expect(loadZip(content)).rejects.toThrow(message);
});
