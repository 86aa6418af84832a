import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from '@jest/globals';
import { createEmptyProgress } from '../engine/run.ts';
import { createLocalFixture, createResource } from '../testing/local-fixture.ts';
import { formatProgressLine, resolveFormat } from './output.ts';

test('the progress line shows unconfirmed spend when the confirmed cost is 0', () => {
  const progress = { ...createEmptyProgress(), unconfirmed: { tokens: 5000, cost: 0.25 } };
  expect(formatProgressLine({ progress })).toContain('0 tokens (unconfirmed: up to 5,000 more tokens, cost 0.25)');
  expect(formatProgressLine({ progress: createEmptyProgress() })).not.toContain('unconfirmed');
});

test.each([
  [{}, 'jsonl'],
  [{ file: 'rows.parquet' }, 'parquet'],
  [{ file: 'ROWS.CSV' }, 'csv'],
  [{ file: 'rows.yml' }, 'yaml'],
  [{ file: 'rows.json' }, 'json'],
  [{ file: 'rows.ndjson', format: 'jsonl' }, 'jsonl'],
  [{ file: 'rows.txt', format: 'csv' }, 'csv'],
  [{ file: 'dir.csv/rows' }, 'jsonl'],
])('%j selects %s', (flags, expectedFormat) => {
  expect(resolveFormat(flags)).toBe(expectedFormat);
});

test.each([
  [{ file: 'rows.parquet', format: 'jsonl' }, /--format jsonl conflicts with --file rows.parquet/],
  [{ file: 'rows.csv.gz' }, /does not write .gz/],
  [{ file: 'rows.xls', format: 'csv' }, /does not write .xls/],
  [{ file: 'rows.parquet', limit: 1 }, /--limit/],
  [{ spreadsheetSafe: false }, /only to csv/],
])('%j is rejected', (flags, expectedMessage) => {
  expect(() => resolveFormat(flags)).toThrow(expectedMessage);
});

test('CSV has the spreadsheet apostrophe unless --no-spreadsheet-safe is given', async () => {
  const { apwa, write, dir } = await createLocalFixture();
  write('table.yaml', [createResource('DataTable', 'rows', { source: { inline: [{ text: '=1+1' }] } })]);
  await apwa(['run', '-f', 'table.yaml']);
  const getTable = ['table', 'get', 'rows', '--state', '.apwa'];
  expect((await apwa([...getTable, '-o', 'csv'])).stdout).toBe("text\n'=1+1\n");
  await apwa([...getTable, '--file', 'rows.csv', '--no-spreadsheet-safe']);
  expect(readFileSync(join(dir, 'rows.csv'), 'utf8')).toBe('text\n=1+1\n');
});
