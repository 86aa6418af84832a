import { existsSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import { strFromU8, unzipSync } from 'fflate';
import { createTablesFixture } from '../../testing/tables.ts';
import { createWorkbook, createZip } from '../../testing/workbook.ts';
import { writeWorkbook } from './write.ts';

const { tables, load, readAllRows, createDirectory } = createTablesFixture();
const loadSheets = (sheets, spec, properties) =>
  readAllRows(load({ 'a.xlsx': createWorkbook(sheets, properties) }, spec));
const loadCell = async (cell, properties) =>
  (
    await loadSheets(
      [
        {
          rows: [
            ['id', 'cell'],
            [1, cell],
          ],
        },
      ],
      {},
      properties,
    )
  )[0].cell;

const HEADER = ['id', 'text'];
const BODY = [
  [1, 'a'],
  [2, 'b'],
];
const CLEAN_ROWS = [
  { id: '1', text: 'a' },
  { id: '2', text: 'b' },
];

test('a cell is its displayed text, and a date is ISO text', async () => {
  const cases = [
    ['007', '007'],
    [{ value: 7, format: '000' }, '007'],
    [0.1 + 0.2, '0.3'],
    [123456789012345, '123456789012345'],
    [{ value: 0.155, format: '0.0%' }, '15.5%'],
    [{ value: -1234.5, format: '_("$"* #,##0.00_);_("$"* (#,##0.00)' }, '$(1,234.50)'],
    [{ value: 46085, format: 'd/m/yy' }, '2026-03-04'],
    [{ value: 1, format: 'd-mmm' }, '1900-01-01'],
    [{ value: 46085.999999999, format: 'm/d/yy h:mm' }, '2026-03-05T00:00:00'],
    [{ value: 0.5625, format: 'h:mm AM/PM' }, '13:30:00'],
    [{ value: 1234.5, format: '[$€-407] #,##0.00' }, '€ 1,234.50'],
    [{ value: 1.5, format: '[h]:mm' }, '36:00'],
    [{ value: 5, format: '0 "days"' }, '5 days'],
    [{ attributes: 't="d"', xml: '<v>2026-03-04T00:00:00</v>' }, '2026-03-04'],
    [{ attributes: 't="b"', xml: '<f>1=1</f><v>1</v>' }, 'TRUE'],
    [{ attributes: 't="e"', xml: '<f>1/0</f><v>#DIV/0!</v>' }, '#DIV/0!'],
    [{ attributes: 't="str"', xml: '<f>""</f><v></v>' }, ''],
    [{ xml: '<f>1-1</f><v>0</v>' }, '0'],
    [
      {
        attributes: 't="inlineStr"',
        xml: '<is><r><t>a </t></r>\n<r><rPr><b/></rPr><t>&#128512;</t></r><rPh><t>x</t></rPh></is>',
      },
      'a 😀',
    ],
    ['a_x000D_\nb _x005F_x0041_', 'a\r\nb _x0041_'],
    ['é'.repeat(100_000), 'é'.repeat(100_000)],
  ];
  const rows = await loadSheets([{ rows: [['id', 'cell'], ...cases.map(([cell], index) => [index, cell])] }]);
  expect(rows.map(({ cell }) => cell)).toEqual(cases.map(([, expected]) => expected));
  expect(await loadCell({ value: 44623, format: 'd/m/yy' }, '<workbookPr date1904="1"/>')).toBe('2026-03-04');
});

test('a column that is declared numeric has the stored numbers', async () => {
  const rows = [
    ['Share', 'Price'],
    [{ value: 0.1234, format: '0%' }, 1.125],
    ['0.5', '1.000,5'],
  ];
  const columns = [
    { name: 'share', type: 'number' },
    { name: 'Price', type: 'number', decimalMark: ',' },
  ];
  expect(await loadSheets([{ rows }], { columns })).toEqual([
    { share: 0.1234, Price: 1.125 },
    { share: 0.5, Price: 1000.5 },
  ]);
});

test.each([
  ['a merged title and an empty row', [{ rows: [['Ticket export, May'], [], HEADER, ...BODY], merges: ['A1:B1'] }]],
  [
    'empty rows and columns',
    [{ rows: [[], [null, 'id', null, 'text'], [null, 1, null, 'a'], [], [null, 2, null, 'b']] }],
  ],
  ['an empty and a hidden sheet', [{ rows: [] }, { state: 'hidden', rows: [['lookup']] }, { rows: [HEADER, ...BODY] }]],
  ['a selected sheet', [{ rows: [['notes']] }, { name: 'Data', rows: [HEADER, ...BODY] }], { sheet: 'data' }],
  ['a title and skipLines', [{ rows: [['Title'], HEADER, ...BODY] }], { skipLines: 1 }],
  [
    'group labels and skipLines',
    [{ rows: [['id', 'Body'], [null, 'text'], ...BODY], merges: ['A1:A2'] }],
    { skipLines: 1 },
  ],
  ['columns merged in every row', [{ rows: [HEADER, ...BODY], merges: ['B1:C1', 'B2:C2', 'B3:C3'] }]],
])('a workbook with %s gives the clean rows', async (_name, sheets, format = {}) => {
  expect(await loadSheets(sheets, { format })).toEqual(CLEAN_ROWS);
});

test('a merged cell gives its value to each row that it covers', async () => {
  const rows = await loadSheets([{ rows: [HEADER, [1, 'a'], [2], [3]], merges: ['B2:B3'] }]);
  expect(rows.map(({ text }) => text)).toEqual(['a', 'a', '']);
});

test('an unnamed column with data keeps its position', async () => {
  const rows = await loadSheets([
    {
      rows: [
        [null, ...HEADER],
        [0, 1, 'a'],
      ],
    },
  ]);
  expect(Object.keys(rows[0])).toEqual(['column1', 'id', 'text']);
});

test('workbooks are matched by column name, and an Office lock file is skipped', async () => {
  const files = {
    '1.xlsx': createWorkbook([{ rows: [HEADER, BODY[0]] }]),
    '2.xlsx': createWorkbook([
      {
        rows: [
          ['Text', 'id'],
          ['b', 2],
        ],
      },
    ]),
    '~$1.xlsx': 'lock',
  };
  expect(await readAllRows(load(files))).toEqual(CLEAN_ROWS);
});

const createSingleCell = (cell, properties) => createWorkbook([{ rows: [HEADER, [1, cell]] }], properties);

test.each([
  [
    createWorkbook([
      { name: 'May', rows: [HEADER] },
      { name: 'June', rows: [HEADER] },
    ]),
    {},
    /2 sheets.*"May", "June"/,
  ],
  [createWorkbook([{ rows: [HEADER] }]), { sheet: 'Data' }, /no sheet "Data".*"Sheet1"/],
  [createWorkbook([{ rows: [] }, { state: 'hidden', rows: [HEADER] }]), {}, /no visible sheet.*"Sheet2" \(hidden\)/],
  [createWorkbook([{ rows: [['Title'], HEADER, ...BODY] }]), {}, /"Sheet1", row 1 .*skipLines/],
  [
    createWorkbook([
      {
        rows: [
          ['id', 'Name'],
          [null, 'first', 'last'],
          [1, 'a', 'b'],
        ],
        merges: ['B1:C1'],
      },
    ]),
    {},
    /merged cells.*skipLines/,
  ],
  [
    createWorkbook([{ rows: [['Report', 'May'], ['By', 'Ann'], [], ['id', 'a', 'b'], [1, 2, 3]] }]),
    {},
    /row 1 has fewer cells.*skipLines/,
  ],
  [createSingleCell({ xml: '<f>A2*2</f><v/>' }), {}, /cell B2 has a formula with no stored result/],
  [createSingleCell({ xml: '<f>A2*2</f><v>0</v>' }, '<calcPr fullCalcOnLoad="1"/>'), {}, /cell B2 has a formula/],
  [createSingleCell({ attributes: 't="s"', xml: '<v>99</v>' }), {}, /cell B2 has an invalid value/],
  [createSingleCell({ xml: '<x>'.repeat(100) }), {}, /nested more than 64/],
  [createSingleCell({ xml: '<!--' }), {}, /is truncated/],
  [createSingleCell('a').subarray(0, -30), {}, /a\.xlsx is truncated/],
  [Buffer.from('d0cf11e0a1b11ae1', 'hex'), {}, /encrypted or in the Excel 97-2003 format/],
  [createZip({ 'a.txt': 'a' }), {}, /not a complete workbook/],
])('invalid workbook %# names its cause', async (content, format, message) => {
  await expect(load({ 'a.xlsx': content }, { format })).rejects.toThrow(message);
});

async function writeAndLoad(table) {
  const path = join(createDirectory(), 'out.xlsx');
  await tables.writeFile(table, path, { format: 'xlsx' });
  const content = readFileSync(path);
  return {
    rows: await readAllRows(load({ 'a.xlsx': content })),
    xml: strFromU8(unzipSync(content)['xl/worksheets/sheet1.xml']),
  };
}

test('any text is written as text and read back unchanged', async () => {
  const fragment = fc.constantFrom(
    '=1+1',
    '007',
    '#N/A',
    '_x0041_',
    '_x0041',
    '_',
    '\r',
    '\n',
    ' ',
    '\0',
    '\uffff',
    '<&>',
    '😀',
  );
  const texts = await fc.sample(fc.string({ unit: fc.oneof(fragment, fc.string({ unit: 'binary' })), maxLength: 4 }), {
    seed: 1,
    numRuns: 1000,
  });
  const expectedRows = ['=1+1', '#N/A', ...texts].map((text, index) => ({ id: `0${index}`, text }));
  const { rows, xml } = await writeAndLoad(await tables.loadRows(expectedRows));
  expect(rows).toEqual(expectedRows);
  expect(xml).not.toMatch(/<f>|<v>/);
});

test('numbers and dates are typed cells unless Excel would change them', async () => {
  const { rows, xml } = await writeAndLoad(
    await tables.query(
      `SELECT 123456789012 AS n, 1.10 AS price, DATE '2026-03-04' AS opened, TIMESTAMP '2026-03-04 05:06:07' AS seen, true AS flag,
        1234567890123456789 AS long_id, DATE '1850-01-01' AS early, [1, 2] AS list, NULL AS missing`,
      {},
    ),
  );
  expect(Object.values(rows[0])).toEqual([
    '123456789012',
    '1.10',
    '2026-03-04',
    '2026-03-04T05:06:07',
    'TRUE',
    '1234567890123456789',
    '1850-01-01',
    '[1,2]',
    '',
  ]);
  expect(xml.match(/<v>/g)).toHaveLength(5);
});

test("a table past Excel's limits is an error, and leaves no file", async () => {
  const path = join(createDirectory(), 'out.xlsx');
  const table = await tables.loadRows([{ text: 'a'.repeat(32_767) }, { text: 'a'.repeat(32_768) }]);
  await expect(tables.writeFile(table, path, { format: 'xlsx' })).rejects.toThrow(/sheet row 3 has 32,768 characters/);
  await expect(writeWorkbook(path, table.columns, 1_048_576, tables.readRows(table))).rejects.toThrow(
    /holds 1,048,575/,
  );
  expect(existsSync(path)).toBe(false);
});
