import { createHash, randomBytes } from 'node:crypto';
import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import { parseExact } from '../common/json.ts';
import { FileSystemStore } from '../store/file-system.ts';
import { eraseVersion } from '../store/inventory.ts';
import { keys } from '../store/keys.ts';
import { OverlayStore } from '../store/overlay.ts';
import { createTablesFixture } from '../testing/tables.ts';
import { hasPlainType } from './cells.ts';
import { Database } from './database.ts';
import { readMeta } from './meta.ts';
import { Tables } from './tables.ts';

const { tables, store, createDirectory, load, readAllRows } = createTablesFixture();

async function copyThroughWriter(table) {
  const writer = tables.createWriter(table.columns);
  const rows = await readAllRows(table);
  for (const [index, row] of [...rows.entries()].reverse()) {
    expect(JSON.stringify(writer.read(writer.append(String(index).padStart(9, '0'), row)))).toBe(JSON.stringify(row));
  }
  return writer.finish();
}

test('any JSON rows survive a load and a JSONL export, and rows -> writer gives the same digest', async () => {
  const exactNumber = fc
    .constantFrom('1.10', '-0', '1e3', '9007199254740993', '1234567890123456789012345')
    .map(parseExact);
  const text = fc.oneof(
    fc.string({ unit: 'binary' }),
    fc.constantFrom('\ufeffa', '2024-01-02', '\0', 'null', '\\ud800'),
  );
  const double = fc.double({ noNaN: true, noDefaultInfinity: true });
  const kinds = [
    text,
    fc.boolean(),
    fc.maxSafeInteger(),
    double,
    exactNumber,
    fc.oneof(exactNumber, fc.jsonValue({ maxDepth: 2 })),
  ];
  const name = fc.constantFrom('a', 'A', 'a.b', 'x"y', "it's", '__proto__', 'constructor', 'rowid', ' ', 'c0');
  const table = fc
    .uniqueArray(fc.tuple(name, fc.constantFrom(...kinds)), { selector: ([key]) => key, minLength: 1 })
    .chain((columns) =>
      fc.array(fc.tuple(...columns.map(([key, kind]) => fc.tuple(fc.constant(key), fc.option(kind))))),
    )
    .map((rows) => rows.map((entries) => Object.fromEntries(entries)));
  await fc.assert(
    fc.property(table, async (rows) => {
      const loaded = await load({ 'rows.json': JSON.stringify(rows, null, 1) });
      expect(JSON.stringify(await readAllRows(loaded))).toBe(JSON.stringify(rows));
      expect(await copyThroughWriter(loaded)).toEqual(loaded);
      const path = join(createDirectory(), 'rows.jsonl');
      for (const written of [
        loaded,
        await tables.selectColumns(
          loaded,
          loaded.columns.filter(hasPlainType).map((column) => column.name),
        ),
      ]) {
        await tables.writeFile(written, path, { format: 'jsonl' });
        const lines = readFileSync(path, 'utf8').split('\n').slice(0, -1);
        expect(JSON.stringify(lines.map(parseExact))).toBe(JSON.stringify(await readAllRows(written)));
      }
    }),
    { seed: 1, numRuns: 60 },
  );
});

test('cells near the limit are written as JSONL', async () => {
  const content = [0, 1, 2, 3]
    .map((id) => `{"id":${id},"text":"${randomBytes(6_000_000).toString('hex')}"}\n`)
    .join('');
  const path = join(createDirectory(), 'rows.jsonl');
  await tables.writeFile(await load({ 'rows.jsonl': content }), path, { format: 'jsonl' });
  expect(readFileSync(path, 'utf8') === content).toBe(true);
});

test('every Parquet type survives the writer and a Parquet export', async () => {
  const values = {
    '1::TINYINT': 1,
    '18446744073709551615::UBIGINT': parseExact('18446744073709551615'),
    '-0.50::DECIMAL(2,2)': parseExact('-0.50'),
    '0.1::FLOAT': 0.1,
    "'-0.0'::DOUBLE": -0,
    "'nan'::DOUBLE": 'nan',
    "DATE '2024-02-29'": '2024-02-29',
    "TIME '01:02:03.5'": '01:02:03.5',
    "TIMESTAMP '2024-01-02 03:04:05.25'": '2024-01-02T03:04:05.25',
    "TIMESTAMP_NS '2024-01-02 03:04:05.123456789'": '2024-01-02T03:04:05.123456789',
    "TIMESTAMPTZ '2024-01-02 03:04:05+02'": '2024-01-02T01:04:05Z',
    "'\\x00\\xFF'::BLOB": 'AP8=',
    'INTERVAL 2 DAY': '2 days',
    "{a: [1, NULL], b: MAP {'k': 'v'}}": { a: [1, null], b: { k: 'v' } },
    NULL: null,
  };
  const path = join(createDirectory(), 'in.parquet');
  const database = await Database.open({});
  await database.queryRows(
    `COPY (SELECT ${Object.keys(values)
      .map((sql, i) => `${sql} AS x${i}`)
      .join()}) TO '${path}'`,
  );
  database.close();
  const table = await load({ 'in.parquet': readFileSync(path) });
  expect(JSON.stringify(Object.values((await readAllRows(table))[0]))).toBe(JSON.stringify(Object.values(values)));
  expect(await copyThroughWriter(table)).toEqual(table);
  await tables.writeFile(table, path, { format: 'parquet' });
  expect(await load({ 'out.parquet': readFileSync(path) })).toEqual(table);
});

test('the digest is the documented hash of the content, whatever the source', async () => {
  const table = await tables.loadRows([{ s: 'é', n: 1, d: 1e21, b: true, j: [1] }, { d: 0.5 }]);
  const columns = '[["s","VARCHAR"],["n","BIGINT"],["d","DOUBLE"],["b","BOOLEAN"],["j","JSON"]]';
  const computeSha256 = (text) => createHash('sha256').update(text).digest('hex');
  expect(table.digest).toBe(
    `sha256:${computeSha256(`${columns}${computeSha256('2:é1:15:1e+214:true3:[1]')}\n${computeSha256('--3:0.5--')}\n`)}`,
  );
  expect(await load({ 'a.csv': 'x,y\n1,\n' })).toEqual(await tables.loadRows([{ x: '1', y: '' }]));
});

test('the writer sorts by bytes, keeps ties in order, and accepts lone surrogates and extra keys', async () => {
  const writer = tables.createWriter([
    { name: 'text', type: 'VARCHAR' },
    { name: 'data', type: 'JSON' },
  ]);
  const long = 'é'.repeat(300_000);
  writer.append('a', { text: 'half \ud83d\0', data: { 'k\udc00': '\ud83d' }, extra: 1 });
  const handle = writer.append('a', { text: long });
  writer.append('B', { data: 'text' });
  expect(writer.read(handle).text).toBe(long);
  expect(await readAllRows(writer.finish())).toEqual([
    { text: null, data: 'text' },
    { text: 'half \ufffd\0', data: { 'k\ufffd': '\ufffd' } },
    { text: long, data: null },
  ]);
});

test('tables without rows or without columns work', async () => {
  const empty = await tables.createWriter([{ name: 'a', type: 'BIGINT' }]).finish();
  expect(await readAllRows(empty)).toEqual([]);
  expect((await tables.describe(empty)).columns[0]).toMatchObject({ nulls: 0, distinct: 0, length: { max: 0 } });
  expect(await readAllRows(tables.loadRows([{}, {}]))).toEqual([{}, {}]);
  expect((await tables.loadRows([], [{ name: 'n', type: 'integer' }])).columns).toEqual([
    { name: 'n', type: 'BIGINT' },
  ]);
});

test('select, rows with a limit, and describe', async () => {
  const table = await tables.loadRows([{ a: 'secret', b: 1 }, { a: 'é', b: 1 }, { b: 1 }]);
  expect(await readAllRows(tables.selectColumns(table, ['b']))).toEqual([{ b: 1 }, { b: 1 }, { b: 1 }]);
  expect(await Array.fromAsync(tables.readRows(table, { columns: ['a'], limit: 1 }))).toEqual([[{ a: 'secret' }]]);
  await expect(tables.selectColumns(table, ['c'])).rejects.toThrow('no column "c"');
  const { columns } = await tables.describe(table);
  const [length, tokens] = [
    { min: 1, mean: 3.5, max: 6 },
    { total: 2, max: 2 },
  ];
  expect(columns[0]).toEqual({ name: 'a', type: 'VARCHAR', nulls: 1, distinct: 2, length, tokens });
});

test('CSV output escapes formulas and keeps negative numbers', async () => {
  const cells = ['=1+1', '-5', -2.5, '-1+1', '@a', ' =x', 'a;=b', 'say "hi"\n', null];
  const table = await tables.loadRows(cells.map((cell) => ({ '=h': cell })));
  const path = join(createDirectory(), 'out.csv');
  await tables.writeFile(table, path, { format: 'csv' });
  expect(readFileSync(path, 'utf8')).toBe(`'=h\n'=1+1\n-5\n-2.5\n'-1+1\n'@a\n' =x\n"a;=b"\n"say ""hi""\n"\n""\n`);
  await tables.writeFile(table, path, { format: 'csv', spreadsheetSafe: false });
  expect(readFileSync(path, 'utf8')).toMatch(/^=h\n=1\+1\n/);
});

test('a failed write leaves no file', async () => {
  const table = await tables.loadRows([{ lost: true }]);
  await store.delete(keys.table(table.digest));
  const outputDirectory = createDirectory();
  await expect(tables.writeFile(table, join(outputDirectory, 'a.csv'), { format: 'csv' })).rejects.toThrow(
    'does not hold table',
  );
  expect(readdirSync(outputDirectory)).toEqual([]);
});

test('a newer stored format is rejected', async () => {
  const digest = `sha256:${'0'.repeat(64)}`;
  await store.put(keys.tableMeta(digest), '{"format":2}');
  await expect(tables.getStoredVersion(digest)).rejects.toThrow('Upgrade apwa');
});

/** Reads as a new process would. */
async function readWithNewTables(table, source = store) {
  const reader = new Tables(source, createDirectory());
  return (await Array.fromAsync(reader.readRows(table)).finally(() => reader.close())).flat();
}

const DAMAGE = {
  'a changed cell': (data) => Buffer.from(data.toString('latin1').replaceAll('cell', 'cull'), 'latin1'),
  truncation: (data) => data.subarray(0, data.length >> 1),
  'an empty file': () => '',
};

async function damageTable({ digest }, damage = DAMAGE['a changed cell']) {
  await store.put(keys.table(digest), damage(await store.get(keys.table(digest))));
}

test.each(Object.keys(DAMAGE).flatMap((name) => [true, false].map((hasChecksum) => [name, hasChecksum])))(
  '%s is never served, and a reload repairs it (file checksum: %s)',
  async (name, hasChecksum) => {
    const rows = [{ text: 'cell', name, hasChecksum }];
    const table = await tables.loadRows(rows);
    if (!hasChecksum) await store.put(keys.tableMeta(table.digest), JSON.stringify({ format: 1, version: table }));
    expect(await readWithNewTables(table)).toEqual(rows);
    await damageTable(table, DAMAGE[name]);
    await expect(readWithNewTables(table)).rejects.toThrow(store.locate(keys.table(table.digest)));
    await tables.loadRows(rows);
    await damageTable(table, DAMAGE[name]);
    await tables.loadRows(rows);
    expect(await readWithNewTables(table)).toEqual(rows);
    await eraseVersion(store, table.digest);
    expect((await store.list('tables/')).filter((key) => key.includes(table.digest.slice(7)))).toEqual([]);
  },
);

test('a damaged table is rebuilt from its lineage, and an overlay leaves the lower store as it is', async () => {
  const derived = await tables.query('SELECT lower(a) AS b FROM t', { t: await tables.loadRows([{ a: 'CELL' }]) });
  await damageTable(derived);
  const before = await store.list('');
  expect(await readWithNewTables(derived, new OverlayStore(new FileSystemStore(createDirectory()), store))).toEqual([
    { b: 'cell' },
  ]);
  expect(await store.list('')).toEqual(before);
  expect(await readWithNewTables(derived)).toEqual([{ b: 'cell' }]);
});

test('a record with wrong columns is an error that leaves the intact table in the store', async () => {
  const table = await tables.loadRows([{ name: 'x' }]);
  const damaged = { ...table, columns: [{ name: 'mame', type: 'VARCHAR' }] };
  await expect(readWithNewTables(damaged)).rejects.toMatchObject({ reason: 'RecordDamaged' });
  expect([await tables.isIntact(damaged), await tables.isIntact(table)]).toEqual([false, true]);
});

test('the replacement for a damaged table record does not derive the table from itself', async () => {
  const table = await tables.loadRows([{ same: 'rows' }]);
  await store.put(keys.tableMeta(table.digest), '');
  await tables.query('SELECT * FROM t', { t: table });
  expect(await readMeta(store, table.digest)).toEqual({ version: table, fileChecksum: expect.any(String) });
});
