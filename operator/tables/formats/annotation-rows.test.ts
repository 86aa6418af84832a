import { gzipSync } from 'node:zlib';
import { describe, expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import { format as formatSchema } from '../../api/v1alpha1/table.ts';
import { createTablesFixture } from '../../testing/tables.ts';
import { createWorkbook } from '../../testing/workbook.ts';
import { copyDataRows } from './annotation-rows.ts';

const { load, readAllRows } = createTablesFixture();

const HEADER = ['item', 'note', 'amount', 'weight'];
const UNITS = ['', '', '$', 'kg'];
const BODY = [
  ['a', 'two\nlines', '1,200.50', '3'],
  ['b', 'fine', '4.25', '7'],
];
const TOTALS = ['Total', '', '1,204.75', '10'];

const formatCsv = (rows, delimiter) =>
  `${rows.map((cells) => cells.map((cell) => (/[,\n]/.test(cell) ? `"${cell}"` : cell)).join(delimiter)).join('\r\n')}\r\n`;

describe.each([
  ['a.csv', (rows) => `${formatCsv(rows, ',')},,,\r\n`, 'a.csv, line 2', 'a.csv, line 5'],
  ['a.tsv', (rows) => formatCsv(rows, '\t'), 'a.tsv, line 2', 'a.tsv, line 5'],
  ['a.csv.gz', (rows) => gzipSync(formatCsv(rows, ';')), 'a.csv.gz, line 2', 'a.csv.gz, line 5'],
  ['a.xlsx', (rows) => createWorkbook([{ rows }]), '"Sheet1", row 2', '"Sheet1", row 4'],
])('%s', (name, serialize, unitsLocation, totalsLocation) => {
  const loadRows = (rows, format = {}) => load({ [name]: serialize([HEADER, ...rows]) }, { format });

  test('a row of units or totals is an error that names its line and its option', async () => {
    await expect(loadRows([UNITS, ...BODY])).rejects.toThrow(new RegExp(`${unitsLocation} .*format.unitsRow`));
    await expect(loadRows([...BODY, TOTALS])).rejects.toThrow(new RegExp(`${totalsLocation} .*format.totalsRow`));
  });

  test('Skip gives the clean table, and Keep loads every row', async () => {
    const rows = [UNITS, ...BODY, TOTALS];
    const skip = { unitsRow: 'Skip', totalsRow: 'Skip' };
    const expected = await loadRows(BODY);
    expect(await loadRows(rows, skip)).toEqual(expected);
    expect(await loadRows(BODY, skip)).toEqual(expected);
    const keptRows = await readAllRows(loadRows(rows, { unitsRow: 'Keep', totalsRow: 'Keep' }));
    expect(keptRows.map(Object.values)).toEqual(rows);
  });
});

test('each file of a source is checked, to the end of a large one', async () => {
  const files = { '1.csv': 'id,n\na,1\n', '2.csv': `id,n\n${'a,2\n'.repeat(20_000)}Total,40000` };
  await expect(load(files)).rejects.toThrow('2.csv, line 20002 looks like a row of totals');
});

async function copyRows(rows, format = {}) {
  const copiedRows = [];
  const readRows = async (onRow) => rows.forEach((cells, index) => onRow(cells, index + 2));
  await copyDataRows(readRows, (cells) => copiedRows.push(cells), formatSchema.parse(format), 'a.csv, line');
  return copiedRows;
}

const parseRows = (text) => text.split(' | ').map((line) => line.split(';'));

test.each([
  ['a;1 | b;2 | TOTAL:;3', 'totalsRow'],
  ['a;1.200,50 € | b;-0,25 € | Summe;1.200,25 €', 'totalsRow'],
  ['a;$(5.00) | b;$20.00 | Grand Total;$15.00', 'totalsRow'],
  ['a;33.33 | b;33.33 | c;33.33 | Total;100.00', 'totalsRow'],
  ['a;120;4;1 | b;35;2;3 | Total;155;3;2', 'totalsRow'],
  ['1;Ann;5 | 2;Bob;6 | ;;11', 'totalsRow'],
  ['1;Ann;5 | Total;;5', 'totalsRow'],
  ['[s];[m/s²];widgets | 0;1.5;3 | 1;2.5;4', 'unitsRow'],
  ['Unit;yyyy-mm-dd;EUR | a;2026-01-01;5 | b;2026-01-02;n/a | c;2026-01-03;6', 'unitsRow'],
  [';- | a;1 | b;2', 'unitsRow'],
])('%s needs format.%s', async (text, field) => {
  await expect(copyRows(parseRows(text))).rejects.toThrow(`format.${field}`);
});

test.each([
  'Shell;380 | BP;240 | Total;218',
  'Shell;UK;1 | BP;UK;2 | Total;France;3',
  'Shell;1;380 | BP;2;240 | Total;3;218',
  'Shell;5 | Total;5',
  'Shell;1.00;380 | BP;2.00;240 | Total;3.00;218',
  'Shell;0 | BP;0 | Total;0',
  'a;1 | b;2 | c;3',
  '1;10 | 2;20 | 3;30',
  'a;1 | b;2 | Total;3 | c;4',
  'Sum;noun | Total;',
  'kg;$ | lb;€ | m;%',
  'Ann;n/a | Bob;1 | Li;2',
  ';N/A | Bob;1 | Li;2',
  'Ann;- | Bob;1 | Li;2',
  '-;- | 1;2 | 3;4',
  'kg;- | lb;1 | g;2',
  'Shirt;L | Shoe;42 | Boot;44',
  'L | 42 | 44 | m',
  ';kg',
])('%s is data', async (text) => {
  expect(await copyRows(parseRows(text))).toEqual(parseRows(text));
});

test('Skip omits exactly the units and the totals, for any number of rows', async () => {
  const formatAmount = (cents) => (cents / 100).toFixed(2);
  await fc.assert(
    fc.asyncProperty(fc.array(fc.integer({ min: 1, max: 1e9 }), { minLength: 2, size: 'medium' }), async (amounts) => {
      const body = amounts.map((cents) => ['a', formatAmount(cents)]);
      const totals = ['Total', formatAmount(amounts.reduce((sum, cents) => sum + cents))];
      expect(await copyRows(body)).toEqual(body);
      expect(await copyRows([['', '$'], ...body, totals], { unitsRow: 'Skip', totalsRow: 'Skip' })).toEqual(body);
    }),
    { seed: 1 },
  );
});
