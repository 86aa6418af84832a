import { expect, test } from '@jest/globals';
import { createLocalFixture, createResource } from '../testing/local-fixture.ts';
import { createWorkbook } from '../testing/workbook.ts';
import { formatLoadFlags, parseLoadOverrides } from './load-flags.ts';

const COPY_JOB = createResource('AgentJob', 'copy', {
  steps: [{ name: 'all', sql: 'SELECT * FROM input' }],
  outputs: [{ name: 'result' }],
});

test('only the flags that are set override a DataTable, and they print as shell words', () => {
  const flags = { format: 'xlsx', sheet: "Ann's data", skipLines: 0, column: ['n=integer'] };
  expect(parseLoadOverrides(flags)).toEqual({
    format: { type: 'xlsx', sheet: "Ann's data", skipLines: 0 },
    columns: [{ name: 'n', type: 'integer' }],
  });
  expect(formatLoadFlags(flags)).toBe(
    String.raw` --format xlsx --sheet 'Ann'\''s data' --skip-lines 0 --column n=integer`,
  );
  expect(() => parseLoadOverrides({ raggedRows: 'pad' })).toThrow('--ragged-rows');
});

test("init's advice for a Windows-1252 file can be followed", async () => {
  const { apwa, write } = await createLocalFixture();
  write('a.csv', Buffer.from('text\nZoë\n', 'latin1'));
  expect(await apwa(['init', 'a.csv'])).toMatchObject({ code: 2, stderr: expect.stringContaining('--encoding') });
  const { stdout } = await apwa(['init', 'a.csv', '--encoding', 'windows-1252']);
  expect(stdout).toContain('--table a="a.csv" --encoding windows-1252');
});

test('run reads a sheet, and --out writes a file or a format', async () => {
  const { apwa, write } = await createLocalFixture();
  write('job.json', JSON.stringify(COPY_JOB));
  write('a.xlsx', createWorkbook([{ rows: [['notes']] }, { name: 'Data', rows: [['id'], ['007']] }]));
  const runJob = (path, ...flags) => apwa(['run', '-f', 'job.json', '--table', `input=${path}`, ...flags]);
  expect(await runJob('a.xlsx', '--sheet', 'Data', '--out', 'out/rows.xlsx')).toMatchObject({ code: 0 });
  expect(await runJob('out/rows.xlsx', '--out', 'out', '--out-format', 'parquet')).toMatchObject({ code: 0 });
  expect(await runJob('out/result.parquet', '--out', '-', '--out-format', 'csv')).toMatchObject({
    stdout: 'id\n007\n',
  });
});
