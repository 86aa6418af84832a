import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { gzipSync, zstdCompressSync } from 'node:zlib';
import { describe, expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import { format as formatSchema } from '../../api/v1alpha1/table.ts';
import { createTablesFixture } from '../../testing/tables.ts';
import { Database } from '../database.ts';
import { loadPath } from '../sources.ts';

const { tables, createDirectory, load, readAllRows } = createTablesFixture();

const CLEAN_CSV = 'id,text\n007,"a, ""b"""\n1.10,\n';
const CLEAN_ROWS = [
  { id: '007', text: 'a, "b"' },
  { id: '1.10', text: '' },
];

test.each([
  ['a.csv', CLEAN_CSV, {}],
  ['A.CSV', `\ufeff${CLEAN_CSV.replaceAll('\n', '\r\n')}`, {}],
  ['cr.csv', CLEAN_CSV.replaceAll('\n', '\r'), {}],
  ['mixed.csv', CLEAN_CSV.replace('\n', '\r\n'), {}],
  ['semicolons.csv', 'id;text\n007;"a, ""b"""\n1.10;', {}],
  ['excel.csv', 'sep=;\nid ; text;;\n007;"a, ""b""";;\n;;;\n1.10;;;\n', {}],
  ['a.tsv', 'id\ttext\n007\ta, "b"\n1.10\t\n', {}],
  ['empty-rows.csv', `\n,\n${CLEAN_CSV}\n,\n`, {}],
  ['title [1].csv', `Report "5\n\n${CLEAN_CSV}`, { skipLines: 2 }],
  ['short.csv', CLEAN_CSV.replace('1.10,', '1.10'), { raggedRows: 'Pad' }],
  ['wide.csv', Buffer.from(`\ufeff${CLEAN_CSV}`, 'utf16le'), { encoding: 'utf-16le' }],
  ['a.csv.gz', gzipSync(CLEAN_CSV), {}],
  ['a.json', JSON.stringify(CLEAN_ROWS), {}],
  ['keyed.json', JSON.stringify({ '007': { text: 'a, "b"' }, '1.10': { text: '' } }), {}],
  ['wrapped.json', JSON.stringify({ n: [2], page: { rows: CLEAN_ROWS }, end: 1 }), { recordsAt: ['page', 'rows'] }],
  ['a.jsonl', `\ufeff${CLEAN_ROWS.map((row) => JSON.stringify(row)).join('\r\n\r\n')}`, {}],
])('%s gives the clean rows', async (name, content, format) => {
  expect(await readAllRows(load({ [name]: content }, { format }))).toEqual(CLEAN_ROWS);
});

test.each([
  ['a.csv', 'a,b\n"1\n1",2\n\n3\n', /a\.csv, line 5 has 1 cells.*format\.raggedRows/],
  ['a.csv', 'a,b\n1,2,3\n', /line 2 has 3 cells/],
  ['a.csv', 'a,b\n1,2\n3,"private\n4,5\n', /line 3 opens a quote/],
  ['a.csv', 'Report\na;b\n1;2\n', /line 1 .* title.*format\.skipLines/],
  ['a.csv', 'Report,\na,b\n1,2\n', /title/],
  ['a.csv', 'Who,,What,\na,b,c,d\n1,2,3,4\n', /line 1 has blank cells.*format\.skipLines/],
  ['a.csv', Buffer.from(`a,b\n${'é,1\n'.repeat(40_000)}`).fill(255, 150_004, 150_005), /line 30002 .*invalidBytes/],
  ['a.txt', Buffer.from('ok\nprivate caf\xe9\n', 'latin1'), /a\.txt, line 2 .*format\.encoding/],
  ['a.csv.gz', gzipSync(CLEAN_CSV).subarray(0, 30), /truncated/],
  ['a.json', '[{"a":1},\n{"a":private}]', /line 2 is not valid JSON/],
  ['a.json', '[{"a":1}', /truncated/],
  ['a.json', '[{"a":1},\n]', /line 2 .*Remove the comma/],
  ['a.json', ' \n', /a\.json is empty/],
  ['a.json', '{"data":[{"a":1}]}', /format\.recordsAt/],
  ['a.json', '['.repeat(100_000), /nested more than 128/],
  ['a.jsonl', `{"a":${'['.repeat(200)}${']'.repeat(200)}}`, /nested more than 128/],
  ['a.jsonl', JSON.stringify(Object.fromEntries(Array(1001).fill(0).entries())), /more than 1000 columns/],
  ['a.txt', 'x'.repeat(2 ** 24 + 1), /16 MiB.*format\.split/],
  ['a.parquet', 'private', /a\.parquet cannot be read/],
  ['a.csv', '', /a\.csv is empty/],
  ['a.dat', '', /format\.type/],
])('error %#, in %s, names its cause and quotes no cell', async (name, content, message) => {
  const error = await load({ [name]: content }).catch((error) => error);
  expect(error.message).toMatch(message);
  expect(error.message).not.toContain('private');
});

test('both CSV readers round-trip any cells', async () => {
  const cell = fc.string({ unit: fc.constantFrom('a', ' ', ',', '"', '\n', '\r\n', ';', 'é', '\\', '#', '\0') });
  const quote = (text) => (/[",\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text);
  await fc.assert(
    fc.property(fc.array(fc.tuple(cell, cell)), fc.constantFrom('\n', '\r\n'), async (cells, newline) => {
      const text = [['a', 'b'], ...cells].map((row) => row.map(quote).join(',')).join(newline);
      const table = await load({ 'a.csv': text });
      expect(await readAllRows(table)).toEqual(cells.filter(([a, b]) => a || b).map(([a, b]) => ({ a, b })));
      expect(await load({ 'a.csv.gz': gzipSync(text) })).toEqual(table);
    }),
    { seed: 1, numRuns: 40 },
  );
});

test('blank and duplicate headers get usable names, and files are matched by column name', async () => {
  expect(await readAllRows(load({ 'a.csv': 'a,A,a,,a_2\n1,2,3,4,5' }))).toEqual([
    { a: '1', A: '2', a_3: '3', column4: '4', a_2: '5' },
  ]);
  expect(await readAllRows(load({ 'pandas.csv': ',,a\n1,2,3' }))).toEqual([{ column1: '1', column2: '2', a: '3' }]);
  expect(await readAllRows(load({ '1.csv': 'a,b\n1,2', '2.csv': 'b;c\n3;4' }))).toEqual([
    { a: '1', b: '2', c: '' },
    { a: '', b: '3', c: '4' },
  ]);
});

test.each([
  [{ type: 'integer' }, ' 007', 7],
  [{ type: 'integer' }, '', null],
  [{ type: 'integer' }, '1.5', undefined],
  [{ type: 'number' }, '1,234', undefined],
  [{ type: 'number', decimalMark: ',' }, '1.234,5', 1234.5],
  [{ type: 'number', decimalMark: ',' }, '1.5', undefined],
  [{ type: 'boolean' }, 'No', false],
  [{ type: 'date' }, '5 Jan 2024', '2024-01-05'],
  [{ type: 'date' }, '01/02/24', undefined],
  [{ type: 'date', pattern: '%d/%m/%Y' }, '01/02/2024', '2024-02-01'],
  [{ type: 'timestamp' }, '2024-01-02T03:04:05+02:00', '2024-01-02T01:04:05'],
  [{ type: 'json' }, '[1, null]', [1, null]],
  [{ type: 'json' }, '[1', undefined],
])('declared %j reads %j as %j', async (column, cell, value) => {
  const table = load({ 'a.csv': `id;Due Now\n1;${cell}\n` }, { columns: [{ name: 'due_now', ...column }] });
  if (value === undefined) await expect(table).rejects.toThrow(`Row 1 of a.csv has no ${column.type} in "due_now"`);
  else expect(await readAllRows(table)).toEqual([{ id: '1', due_now: value }]);
});

test('a table may have 1,000 columns but no row over 16 MiB', async () => {
  const line = Array.from({ length: 1000 }, (_, index) => index).join();
  expect(Object.values((await readAllRows(load({ 'a.csv': `${line}\n${line}\n` })))[0])).toEqual(line.split(','));
  await expect(tables.query("SELECT repeat('x', 17000000)", {})).rejects.toThrow('16 MiB');
});

test('keyColumns gives a row for each nested document', async () => {
  const files = { 'a.json': '{"x": {"2": {"page": 1}, "1": [{"page": 2}, {"page": 3}]}}' };
  expect(await readAllRows(load(files, { format: { keyColumns: ['site', 'page'] } }))).toEqual([
    { site: 'x', page_key: '2', page: 1 },
    { site: 'x', page_key: '1', page: 2 },
    { site: 'x', page_key: '1', page: 3 },
  ]);
});

test('text gives a row for each file or paragraph', async () => {
  const files = { 'a.txt': Buffer.from('\r\none\r\n two\r\n \r\n\r\n\xff', 'latin1'), 'b.txt': 'three\n' };
  expect(await readAllRows(load(files, { format: { split: 'paragraph', invalidBytes: 'Replace' } }))).toEqual([
    { file: 'a.txt', index: 0, text: 'one\n two' },
    { file: 'a.txt', index: 1, text: '\ufffd' },
    { file: 'b.txt', index: 0, text: 'three' },
  ]);
  expect(await readAllRows(load({ 'b.md': 'a\r\n\rb' }))).toEqual([{ file: 'b.md', index: 0, text: 'a\n\nb' }]);
});

test('JSONL gives the same table or the same error with both readers', async () => {
  const key = fc.constantFrom(
    'id',
    'ID',
    'a.b',
    "it's",
    '"',
    '',
    '0',
    '7',
    '__proto__',
    'é',
    '\0',
    'line',
    'cells',
    'json',
  );
  const text = fc.string({ unit: fc.constantFrom('a', '"', '\\', '\n', '\x1f', '\0', 'é', '😀', '\u2028', '/', '1') });
  const regularValues = [
    text.map((s) => JSON.stringify(s)),
    fc.bigInt(-(2n ** 63n), 2n ** 63n - 1n).map(String),
    fc.boolean().map(String),
  ];
  const irregularValues = [
    'null',
    '-0',
    '1.0',
    '1e2',
    '01',
    '"1"',
    '1',
    'true',
    '"true"',
    'NaN',
    '[]',
    '{}',
    '"\\ud800"',
    '"\\u00e9\\/"',
    '"\t"',
    `${2n ** 63n}`,
  ];
  const lines = ['null', '7', '"a"', '{}', '[]', ' ', '\u00a0', '\f', '{"id":1,"id":2}', '// note'];
  const withRareValues = (common, ...others) => fc.oneof({ arbitrary: common, weight: 12 }, fc.constantFrom(...others));
  const layout = fc.uniqueArray(fc.tuple(key, fc.nat(2)), { minLength: 1, maxLength: 3, selector: ([name]) => name });
  const file = fc.tuple(layout, fc.constantFrom('', ' ')).chain(([columns, space]) => {
    const members = columns.map(([name, type]) =>
      withRareValues(regularValues[type], ...irregularValues).map((cell) => `${JSON.stringify(name)}:${space}${cell}`),
    );
    const row = fc
      .tuple(fc.tuple(...members), withRareValues(fc.constant('}'), ',}', ', } ', '} {}', '},', ''))
      .map(([cells, end]) => `{${cells.join(`,${space}`)}${end}`);
    return fc.array(
      fc.tuple(withRareValues(row, ...lines), withRareValues(fc.constant('\n'), '\r\n', '\r', '\n\n', '')),
      {
        minLength: 1,
        maxLength: 4,
      },
    );
  });
  const loadOrGetMessage = (files) => load(files).catch((error) => error.message.replace('.gz', ''));
  await fc.assert(
    fc.property(file, async (parts) => {
      const content = parts.flat().join('');
      expect(await loadOrGetMessage({ 'a.jsonl': content })).toEqual(
        await loadOrGetMessage({ 'a.jsonl.gz': gzipSync(content) }),
      );
    }),
    { numRuns: 300, seed: 3 },
  );
}, 300_000);

const ROWS = [
  { id: '1', text: 'Zoë, a' },
  { id: '2', text: 'b' },
];
const CSV = 'id,text\n1,"Zoë, a"\n2,b\n';
const JSONL = ROWS.map((row) => `${JSON.stringify(row)}\n`).join('');

async function createParquet(select) {
  const path = join(createDirectory(), 'table.parquet');
  const database = await Database.open({});
  await database.queryRows(`COPY (${select}) TO '${path}'`).finally(() => database.close());
  return readFileSync(path);
}

/** Plain files go to DuckDB's reader first, and compressed ones never do. */
const withBothReaders = (name, content) => [{ [name]: content }, { [`${name}.gz`]: gzipSync(content) }];

test.each([
  ['spaces.csv', 'id, text\n1, "Zoë, a"\n2, b\n'],
  ['unspaced-quote.csv', 'id, text\n1,"Zoë, a"\n2, b\n'],
  ['aligned.csv', 'id | text\n1  | Zoë, a\n2  | b\n'],
  ['title.csv', 'Ticket export, May\n\nid;text\n1;Zoë, a\n2;b\n'],
  ['titles.csv', `Tickets,\nMay 2024,\n,\n${CSV}`],
  ['separate-titles.csv', `Tickets\n\nMay\n\n${CSV}`],
  ['title.tsv', 'Tickets\n\nid\ttext\n1\tZoë, a\n2\tb\n'],
  ['double-spaced.csv', CSV.replaceAll('\n', '\r\r\n')],
  ['little-endian.csv', Buffer.from(`\ufeff${CSV}`, 'utf16le')],
  ['big-endian.jsonl', Buffer.from(`\ufeff${JSONL}`, 'utf16le').swap16()],
  ['frames.jsonl.zst', Buffer.concat([JSONL.slice(0, 9), JSONL.slice(9)].map((part) => zstdCompressSync(part)))],
  ['lines.json', JSONL],
])('%s gives the clean table', async (name, content) => {
  expect(await load({ [name]: content })).toEqual(await tables.loadRows(ROWS));
});

test.each([
  ['id,text\n1, a\n', [{ id: '1', text: ' a' }]],
  [
    'id, text\n1,a\n2, b\n',
    [
      { id: '1', text: 'a' },
      { id: '2', text: ' b' },
    ],
  ],
  [
    'id,text\n\n1,a;b;c\n2,d;e;f\n',
    [
      { id: '1', text: 'a;b;c' },
      { id: '2', text: 'd;e;f' },
    ],
  ],
  [
    'id,text\n1,"Hi,\nbye, Ann"\n2,5" nail\n3,"Hi" she said\n',
    [
      { id: '1', text: 'Hi,\nbye, Ann' },
      { id: '2', text: '5" nail' },
      { id: '3', text: '"Hi" she said' },
    ],
  ],
  ['id,text\n1,"""Hi"" she said\nto me"\n', [{ id: '1', text: '"Hi" she said\nto me' }]],
  ['id\ttext\r\n1\t"a\r\nb"\r\n', [{ id: '1', text: 'a\r\nb' }]],
])('the cells of %j are unchanged', async (content, expected) => {
  for (const files of withBothReaders('a.csv', content)) expect(await readAllRows(load(files))).toEqual(expected);
});

test('columns of several CSV files match in any letter case', async () => {
  expect(await readAllRows(load({ '1.csv': 'id,text\n1,"Zoë, a"', '2.csv': 'TEXT,Id\nb,2' }))).toEqual(ROWS);
});

test.each(['"a,\nb"', ' "a, b" '])('many small CSV files with the cell %j give the table of one file', async (cell) => {
  const lines = Array.from({ length: 40 }, (_, index) => `${index},${cell}\n`);
  const files = Object.fromEntries(lines.map((line, index) => [`${index}.csv`, `id,text\n${line}`]));
  expect(await load(files)).toEqual(await load({ 'a.csv': `id,text\n${lines.join('')}` }));
});

test('NaN in JSON is null, and stays text in a string', async () => {
  expect(await readAllRows(load({ 'a.json': '[{"n": NaN, "list": [NaN, 1], "text": "\\" NaN"}]' }))).toEqual([
    { n: null, list: [null, 1], text: '" NaN' },
  ]);
});

const PDF = '%PDF-1.4\n1 0 obj\n<< >>\nendobj\n';
const NOISE = Buffer.from(Array.from({ length: 255 }, (_, index) => ((index * 37) % 255) + 1));

test.each([
  ['a.csv', 'name\n\nSmith, John\nDoe, Jane\n', {}, /looks like a title/],
  ['a.csv', `Ticket export, May\n\n${CSV}`, {}, /line 1 .*looks like a title/],
  ['a.csv', 'Report,May,\nBy,Ann,\n,,\nid,a,b\n1,2,3\n', {}, /line 1 has fewer cells.*skipLines/],
  ['a.jsonl', '{"n": -Infinity}', {}, /line 1 .*no Infinity/],
  ['a.csv.zst', zstdCompressSync(CSV).subarray(0, -4), {}, /truncated or is not Zstandard/],
  ['a.xls', 'PK', {}, /a\.xls is an Excel 97-2003 workbook.*\.xlsx or CSV/],
  ['a.odt', 'PK', {}, /a\.odt is a formatted document/],
  ['a.txt', PDF, {}, /a\.txt is a PDF/],
  ['a.pdf', PDF, { type: 'text', split: 'paragraph' }, /a\.pdf is a PDF/],
  ['a.csv', 'PK\x03\x04', {}, /Office file/],
  ['a.txt', gzipSync('a'), { invalidBytes: 'Replace' }, /is compressed/],
  ['a.txt', NOISE, { invalidBytes: 'Replace' }, /is binary/],
  ['a.txt', NOISE, { encoding: 'windows-1252' }, /is binary/],
  ['a.log', `${'text\n'.repeat(20_000)}\0\0`, {}, /is binary/],
  ['a.csv', Buffer.from('id,text\n1,a\n', 'utf16le'), {}, /utf-16le/],
])('error %#, in %s, names its cause', async (name, content, format, message) => {
  await expect(load({ [name]: content }, { format })).rejects.toThrow(message);
});

test('terminal colors and page breaks are text', async () => {
  const text = '\x1b[31mE\x1b[0m\f\x1b[32mOK\x1b[0m\x1a';
  expect(await readAllRows(load({ 'a.log': text }))).toEqual([{ file: 'a.log', index: 0, text }]);
});

describe('stray quotes', () => {
  test('no placement of them joins rows, and quoting: None reads them as text', async () => {
    const cell = fc.constantFrom('plain', '"opens', 'closes"', 'a 5" nail', '"Hi" she said', '"');
    const delimiter = fc.constantFrom('\t', ',', ';', '|');
    const newline = fc.constantFrom('\n', '\r\n');
    await fc.assert(
      fc.asyncProperty(
        fc.array(cell, { minLength: 2, maxLength: 5 }),
        delimiter,
        newline,
        async (cells, delimiter, newline) => {
          const expected = cells.map((text, index) => ({ id: `T-${index + 8}`, text }));
          const content = [{ id: 'id', text: 'text' }, ...expected]
            .map(({ id, text }) => id + delimiter + text + newline)
            .join('');
          for (const files of withBothReaders('a.csv', content)) {
            const outcome = await load(files).then(
              ({ rows }) => rows,
              ({ message }) => message,
            );
            expect(String(outcome)).toMatch(new RegExp(`^${cells.length}$|line \\d+ .*quote.*format\\.quoting`));
            expect(await readAllRows(load(files, { format: { quoting: 'None' } }))).toEqual(expected);
          }
        },
      ),
      { seed: 1, numRuns: 30 },
    );
  }, 300_000);

  test('quoting: Standard accepts a cell that looks like rows', async () => {
    for (const files of withBothReaders('a.tsv', 'name\ttext\nAnn\t"a\nBo\tb"\n')) {
      await expect(load(files)).rejects.toThrow(/line 2 opens a quote around lines that look like rows/);
      expect(await readAllRows(load(files, { format: { quoting: 'Standard' } }))).toEqual([
        { name: 'Ann', text: 'a\nBo\tb' },
      ]);
    }
  });
});

describe('partition directories', () => {
  test.each([
    ['a.csv', () => 'text\na\nb\n'],
    ['a.csv.gz', () => gzipSync('text\na\nb\n')],
    ['a.jsonl', () => '{"text":"a"}\n{"text":"b"}\n'],
    ['a.json', () => '[{"text":"a"},{"text":"b"}]'],
    ['a.txt', () => 'a\n\nb'],
    ['a.parquet', () => createParquet("SELECT unnest(['a', 'b']) AS text, 9 AS file_index")],
  ])('become columns of %s', async (name, createContent) => {
    const content = await createContent();
    const directories = ["city=Troms%C3%B8%2F5%+'/day=007", 'city=__HIVE_DEFAULT_PARTITION__/day=', 'other'];
    const files = Object.fromEntries(directories.map((directory) => [`${directory}/${name}`, content]));
    const rows = await readAllRows(load(files, { format: { split: 'paragraph' } }));
    const partitions = [
      ["Tromsø/5%+'", '007'],
      [null, ''],
      [null, null],
    ];
    expect(rows.map(({ text, city, day }) => [text, city, day])).toEqual(
      partitions.flatMap((values) => [
        ['a', ...values],
        ['b', ...values],
      ]),
    );
  });

  test('take a declared type, and count only below the fixed part of the path', async () => {
    const root = createDirectory({ 'run=1/day=07/a=b.csv': 'text\na\n' });
    const options = { format: formatSchema.parse({}), columns: [{ name: 'day', type: 'integer' }] };
    expect(await readAllRows(loadPath(tables, join(root, 'run=1/*/*.csv'), options))).toEqual([{ text: 'a', day: 7 }]);
  });

  test('add no column that the files have, unless the values differ', async () => {
    const content = await createParquet('SELECT 7 AS day');
    expect(await load({ 'day=07/a.parquet': content })).toEqual(await load({ 'a.parquet': content }));
    expect(await readAllRows(load({ 'day=7/a.csv': 'day\n7\n8\n' }))).toEqual([
      { day: '7', day_partition: '7' },
      { day: '8', day_partition: '7' },
    ]);
    await expect(load({ 'day=1/day=2/a.csv': 'a\n1' })).rejects.toThrow('"day" two values');
  });
});

describe('Parquet', () => {
  test('a value converts alike in a column, a list, a struct and a map', async () => {
    const values = [
      '0.1::FLOAT',
      "'-inf'::FLOAT",
      "'nan'::DOUBLE",
      '-0.50::DECIMAL(2,2)',
      '1234567890123456789.010::DECIMAL(38,3)',
      '18446744073709551615::UBIGINT',
      "'\\x00\\xFF\\x5Cx41'::BLOB",
      "TIMESTAMP '2024-01-02 03:04:05.25'",
      "TIMESTAMP_MS '2024-01-02 03:04:05'",
      "TIMESTAMP_NS '2024-01-02 03:04:05.123456789'",
      "TIMESTAMPTZ '2024-01-02 03:04:05+02'",
      "DATE '2024-02-29'",
      "TIME '01:02:03'",
      'INTERVAL 2 DAY',
      'NULL::FLOAT',
    ];
    const columns = values.map(
      (sql, index) =>
        `${sql} AS top${index}, {"a, ""b'": [${sql}, NULL], m: MAP {'k': {v: ${sql}}}, json: '{"x":1}'::JSON,
        "empty": [${sql}][2:], "null": CASE WHEN false THEN {v: ${sql}} END} AS nested${index}`,
    );
    const [row] = await readAllRows(load({ 'a.parquet': await createParquet(`SELECT ${columns.join()}`) }));
    for (const index of values.keys()) {
      const value = row[`top${index}`];
      const expected = { 'a, "b\'': [value, null], m: { k: { v: value } }, json: { x: 1 }, empty: [], null: null };
      expect(JSON.stringify(row[`nested${index}`])).toBe(JSON.stringify(expected));
    }
  });

  test('a binary column declared as a string must be UTF-8', async () => {
    const columns = [{ name: 'body', type: 'string' }];
    const loadBinary = async (sql) => load({ 'a.parquet': await createParquet(`SELECT ${sql} AS body`) }, { columns });
    expect(await readAllRows(loadBinary("encode('Zoë')"))).toEqual([{ body: 'Zoë' }]);
    await expect(loadBinary("'\\xFF'::BLOB")).rejects.toThrow(/Row 1 .*"body".*binary/);
  });

  // DuckDB cannot write these. They are from PyArrow, with decimal256 columns, Zstandard and two rows in a row group.
  const readFixture = (name) => readFileSync(new URL(`fixtures/${name}.parquet`, import.meta.url));

  test('decimals of more than 38 digits stay exact', async () => {
    const content = readFixture('wide-decimals');
    const table = await load({ 'p=1/a.parquet': content, 'p=2/a.parquet': await createParquet('SELECT 4 AS id') });
    expect(table.columns.map(({ type }) => type)).toEqual(['BIGINT', 'DECIMAL(38,2)', 'JSON', 'VARCHAR']);
    expect((await readAllRows(table)).map((row) => JSON.stringify(row))).toEqual([
      '{"id":1,"price":19.99,"total":1234567890123456789012345678901234567890.01,"p":"1"}',
      '{"id":2,"price":null,"total":-0.05,"p":"1"}',
      '{"id":3,"price":-12345678901234567890.50,"total":null,"p":"1"}',
      '{"id":4,"price":null,"total":null,"p":"2"}',
    ]);
  });

  test('a nested decimal of more than 38 digits is rejected', async () => {
    await expect(load({ 'a.parquet': readFixture('nested-wide-decimal') })).rejects.toThrow(
      /decimal .*nested in "order"/,
    );
  });
});
