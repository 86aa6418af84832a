import { expect, test } from '@jest/globals';
import { createTablesFixture } from '../testing/tables.ts';
import { classifyColumnUse } from './query-long-cells.ts';
import { parseSelect } from './query-syntax.ts';

const { tables, readAllRows } = createTablesFixture();

const createText = (id) => `${(id * 7) % 10} "é"\n\u2028\\${'x'.repeat(9000)}${id}`;
const rows = Array.from({ length: 30 }, (_, id) => ({
  id,
  text: id === 3 ? null : id % 5 ? createText(id) : `short ${id}`,
  document: { body: createText(id + 1) },
  score: id / 7,
}));
const inputs = {
  t: await tables.loadRows(rows),
  u: await tables.loadRows([{ id: 4 }, { id: 3 }, { id: 4 }, { id: 99 }]),
};
const texts = rows.flatMap(({ text }) => text ?? []);

test.each([
  ['SELECT * FROM t ORDER BY id DESC', rows.toReversed()],
  ['SELECT text FROM u LEFT JOIN t USING (id)', [rows[4].text, null, rows[4].text, null].map((text) => ({ text }))],
  ['SELECT text FROM t WHERE text IS NOT NULL ORDER BY 1', texts.toSorted().map((text) => ({ text }))],
  ['SELECT length(text) AS n, document FROM t WHERE id = 1', [{ n: rows[1].text.length, document: rows[1].document }]],
  ['SELECT [id] AS list, text FROM t WHERE id = 2', [{ list: [2], text: rows[2].text }]],
  ["SELECT '' AS a FROM t WHERE id < 2", [{ a: '' }, { a: '' }]],
  ["SELECT '' AS a, '-' AS b, '' AS c FROM t WHERE id = 1", [{ a: '', b: '-', c: '' }]],
  ['SELECT * FROM t WHERE id < 0', []],
])('long cells reach the result unchanged: %s', async (sql, expected) => {
  expect(await readAllRows(tables.query(sql, inputs))).toEqual(expected);
});

test('a sort by long cells is in the order of their UTF-8 bytes, and ties keep their order', async () => {
  const shared = 'x'.repeat(9000);
  const endings = ['\u{1F600}', '\uFFFD', 'b', '', 'b', 'a\0', 'a'];
  const texts = [...endings.map((ending) => shared + ending), 'y', '', shared.slice(0, 32), shared.slice(0, 33), 'y'];
  const t = await tables.loadRows([...texts, null].map((text, id) => ({ id, text })));
  const compareTexts = (a, b) => Buffer.compare(Buffer.from(a), Buffer.from(b));
  const expected = texts
    .map((text, id) => ({ id, text, rank: 1 + texts.filter((other) => compareTexts(other, text) < 0).length }))
    .sort((a, b) => b.rank - a.rank);
  const sql = 'SELECT *, rank() OVER (ORDER BY text) AS rank FROM t ORDER BY text DESC';
  expect(await readAllRows(tables.query(sql, { t }))).toEqual([...expected, { id: 12, text: null, rank: 13 }]);
});

test('a copy of a table with long cells has its digest', async () => {
  expect(await tables.query('FROM t', inputs)).toEqual(inputs.t);
});

test('a join and sort whose batch of long cells is larger than the memory limit', async () => {
  const text = 'x'.repeat(200_000);
  const documents = await tables.loadRows([{ text }]);
  const ids = await tables.loadRows(Array.from({ length: 1000 }, (_, id) => ({ id })));
  let expectedId = 1000;
  const result = await tables.query('SELECT id, text FROM ids, documents ORDER BY id DESC', { ids, documents });
  for await (const batch of tables.readRows(result)) {
    for (const row of batch) expect([row.id, row.text === text]).toEqual([--expectedId, true]);
  }
  expect(expectedId).toBe(0);
}, 120_000);

test.each([
  'SELECT * FROM t ORDER BY id DESC',
  'SELECT count(*) FROM t',
  'SELECT t.*, u.text AS name FROM u JOIN t USING (id)',
  'WITH w AS (SELECT id, text AS body FROM t) SELECT body FROM w QUALIFY row_number() OVER (PARTITION BY id) = 1',
  'SELECT DISTINCT ON (id) * FROM t',
  'SELECT text, tag FROM t, unnest(tags) u(tag) WHERE id IN (SELECT id FROM v)',
])('only copies the column: %s', async (sql) => {
  expect(classifyColumnUse(await parseSelect(sql), 'Text')).toBe('copy');
});

test.each([
  'SELECT length(TEXT) FROM t',
  'SELECT text.field FROM t',
  'SELECT * FROM t ORDER BY text COLLATE nocase',
  'SELECT * FROM t ORDER BY lower(text)',
  'SELECT rank() OVER (PARTITION BY text) FROM t',
  'SELECT text FROM t GROUP BY 1',
  'SELECT text, count(*) FROM t GROUP BY ALL',
  'SELECT DISTINCT text FROM t',
  'SELECT DISTINCT ON (1) text FROM t',
  'SELECT id FROM t JOIN u USING (text)',
  'SELECT id FROM t NATURAL JOIN u',
  'SELECT text FROM t UNION SELECT text FROM u',
  'SELECT t FROM t',
  'SELECT to_json(x) FROM (FROM t) x',
  'SELECT to_json(unnamed_subquery) FROM (FROM t)',
  'SELECT struct_pack(*COLUMNS(*)) FROM t',
  "SELECT length(COLUMNS('te.*')) FROM t",
  'SELECT length(b) FROM t x(a, b)',
  'WITH w(a) AS (SELECT text FROM t) SELECT length(a) FROM w',
  'SELECT length(b) FROM (SELECT a AS b FROM (SELECT text AS a FROM t))',
  'SELECT length(a) FROM (SELECT * RENAME (text AS a) FROM t)',
  'SELECT length(text_1) FROM (SELECT * FROM t, u)',
  'SELECT id FROM u WHERE name IN (SELECT text FROM t)',
  'SELECT id FROM u WHERE name IN (FROM t)',
  'SELECT * REPLACE (upper(text) AS text) FROM t',
  'FROM t UNPIVOT (v FOR k IN (text))',
])('can read the column: %s', async (sql) => {
  expect(classifyColumnUse(await parseSelect(sql), 'Text')).toBe('compute');
});

test.each([
  'SELECT * FROM t ORDER BY text',
  'SELECT text FROM t ORDER BY 1',
  'SELECT text FROM t ORDER BY #1',
  'SELECT text FROM t ORDER BY ALL',
  'SELECT text AS body FROM t ORDER BY body DESC',
  'SELECT rank() OVER (ORDER BY t.text) FROM t',
])('sorts by the column: %s', async (sql) => {
  expect(classifyColumnUse(await parseSelect(sql), 'Text')).toBe('sort');
});
