import { expect, test } from '@jest/globals';
import { ValidationError } from '../api/errors.ts';
import { keys } from '../store/keys.ts';
import { createTablesFixture } from '../testing/tables.ts';
import { listReferencedTables, parseSelect } from './query-syntax.ts';
import { canBuildLargeValues } from './query.ts';

const { tables, store, createDirectory, readAllRows } = createTablesFixture();

const items = Array.from({ length: 9000 }, (_, n) => ({ n, kind: (n * 7919) % 13, tags: [n % 3, 7, 5] }));
const kinds = [11, 2, 7, 2].map((kind, position) => ({ kind, position }));
const inputs = { 'my-items': await tables.loadRows(items), kinds: await tables.loadRows(kinds) };
const queryFirstColumn = async (sql) =>
  (await readAllRows(tables.query(sql, inputs))).map((row) => Object.values(row)[0]);
const listNumbers = (rows) => rows.map(({ n }) => n);
const byKind = listNumbers(items.toSorted((a, b) => b.kind - a.kind));
const firstSeen = [...new Set(items.map(({ kind }) => kind))];
const matchingItems = items.filter((item) => kinds.some(({ kind }) => kind === item.kind));

test.each([
  ['SELECT n FROM "my-items" WHERE n % 2 = 0; -- even', listNumbers(items.filter(({ n }) => n % 2 === 0))],
  ['SELECT n FROM "my-items" ORDER BY kind DESC', byKind],
  ['SELECT n FROM "my-items" ORDER BY kind DESC LIMIT 50', byKind.slice(0, 50)],
  ['WITH w AS (FROM "my-items") SELECT n FROM w ORDER BY kind DESC', byKind],
  ['SELECT kind, count(*) FROM "my-items" GROUP BY kind', firstSeen],
  ['SELECT kind, count(*) FROM "my-items" GROUP BY ALL', firstSeen],
  ['SELECT DISTINCT kind FROM "my-items"', firstSeen],
  ['SELECT n, rank() OVER (PARTITION BY kind ORDER BY n DESC) FROM "my-items"', listNumbers(items)],
  ['SELECT n FROM "my-items" WHERE kind IN (SELECT kind FROM Kinds)', listNumbers(matchingItems)],
  [
    'SELECT [n, position] FROM "my-items" i LEFT JOIN kinds USING (kind)',
    items.flatMap(({ n, kind }) => {
      const matches = kinds.filter((other) => other.kind === kind);
      return matches.length > 0 ? matches.map(({ position }) => [n, position]) : [[n, null]];
    }),
  ],
  ['SELECT count(*) FROM "my-items" SEMI JOIN kinds USING (kind)', [matchingItems.length]],
  ['SELECT unnest(tags::INT[]) FROM "my-items"', items.flatMap(({ tags }) => tags)],
  ['SELECT tag FROM "my-items", unnest(tags::INT[]) u(tag)', items.flatMap(({ tags }) => tags)],
  ['SELECT * EXCLUDE (n, kind, tags) FROM "my-items", unnest(tags::INT[])', items.flatMap(({ tags }) => tags)],
  ['SELECT e.value FROM "my-items", json_each(tags) e', items.flatMap(({ tags }) => tags)],
  ["SELECT [1.5, 'nan'::DOUBLE]", [[1.5, 'nan']]],
  ['SELECT kind FROM kinds UNION ALL SELECT n FROM "my-items"', [11, 2, 7, 2, ...listNumbers(items)]],
  ['WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM r WHERE n < 3) FROM r', [1, 2, 3]],
])('input order is preserved: %s', async (sql, expected) => {
  expect(await queryFirstColumn(sql)).toEqual(expected);
});

test('queryColumns agrees with query, and repeated names are numbered', async () => {
  const sql = 'SELECT a.kind, b.kind, sum(a.position), [1] AS "x""y" FROM kinds a, kinds b GROUP BY ALL';
  const columns = await tables.getQueryColumns(sql, { kinds: inputs.kinds.columns });
  expect(columns.map(({ name }) => name)).toEqual(['kind', 'kind_2', expect.stringContaining('sum'), 'x"y']);
  expect((await tables.query(sql, inputs)).columns).toEqual(columns);
});

test('listReferencedTables respects the scope of a CTE', async () => {
  const sql =
    'WITH a AS (FROM a), b AS (FROM a, "c-d") FROM b WHERE x IN (WITH e AS (FROM f) FROM e) AND y IN (FROM e)';
  expect((await listReferencedTables(sql)).sort()).toEqual(['a', 'c-d', 'e', 'f']);
});

test('only one SELECT over the inputs is accepted', async () => {
  const file = `${createDirectory({ 'a.csv': 'a\n1\n' })}/a.csv`;
  const expectedMessages = {
    'SELECT 1; SELECT 2': 'exactly one SELECT',
    [`COPY kinds TO '${file}'`]: 'exactly one SELECT',
    'SET threads = 8': 'exactly one SELECT',
    [`FROM read_csv('${file}')`]: 'only its input tables',
    [`FROM '${file}'`]: 'not among its inputs',
    "SELECT getenv('HOME')": 'getenv',
    'SELECT * FROM my-items': 'double quotes',
    'SELECT nope FROM kinds': '"nope" not found',
  };
  for (const [sql, message] of Object.entries(expectedMessages))
    await expect(tables.query(sql, inputs)).rejects.toThrow(message);
  const settings = "SELECT [current_setting('enable_external_access'), current_setting('lock_configuration')]";
  expect(await queryFirstColumn(settings)).toEqual([[false, true]]);
});

test('a cell reaches only the detail of an error', async () => {
  const t = await tables.loadRows([{ a: 'private' }]);
  const error = await tables.query('SELECT a::INT FROM t', { t }).catch((error) => error);
  expect(error.message).toBe('The SQL failed on the data (Conversion Error).');
  expect(error.detail).toContain('private');
});

test('a query that runs too long is stopped', async () => {
  const longRunningSql = 'SELECT max(hash(range)) FROM range(1000000000000)';
  await expect(tables.query(longRunningSql, {}, 50)).rejects.toMatchObject({ reason: 'QueryTimeout' });
});

test('a lost table is rebuilt through its lineage, and the digest is checked', async () => {
  const first = await tables.query('SELECT kind + 1 AS k FROM kinds', inputs);
  const second = await tables.query('SELECT k * 2 AS k FROM first', { first });
  const random = await tables.query('SELECT uuid() FROM kinds', inputs);
  await tables.close();
  for (const { digest } of [first, second, random]) await store.delete(keys.table(digest));
  expect(await readAllRows(second)).toEqual([{ k: 24 }, { k: 6 }, { k: 16 }, { k: 6 }]);
  await expect(readAllRows(random)).rejects.toThrow('now gives other rows');
});

const privateTable = await tables.loadRows([{ text: 'private' }]);

test.each([
  'SELECT repeat(text, 400000000) FROM t',
  'SELECT length(repeat(text, 1000000)) + range FROM t, range(2000) WHERE repeat(text || range, 1000000) <> text',
])('a query that builds too large values is stopped: %s', async (sql) => {
  const error = await tables.query(sql, { t: privateTable }).catch((error) => error);
  expect(error).toBeInstanceOf(ValidationError);
  expect(error).toMatchObject({ reason: 'OutOfMemory', message: expect.stringMatching(/more than 768 MiB.*repeat/) });
});

test('binding evaluates a constant only if it must, and then under the same limit', async () => {
  const constant = "repeat('abcd', 400000000)";
  expect(await tables.getQueryColumns(`SELECT ${constant} AS a`, {})).toEqual([{ name: 'a', type: 'VARCHAR' }]);
  await expect(tables.getQueryColumns(`FROM range(length(${constant}))`, {})).rejects.toMatchObject({
    reason: 'OutOfMemory',
  });
});

test.each([
  ["SELECT lpad(text, 9, 'x') FROM t", true],
  ['SELECT text.repeat(9) FROM t', true],
  ['SELECT text || text FROM t', true],
  ['SELECT string_agg(text) OVER () FROM t', true],
  ['WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM r) FROM r', true],
  ["SELECT id + 1, count(*), row_number() OVER () FROM t JOIN u USING (id) WHERE text LIKE 'a%' GROUP BY id", false],
])('%s needs a child process: %s', async (sql, expected) => {
  expect(canBuildLargeValues(await parseSelect(sql))).toBe(expected);
});
