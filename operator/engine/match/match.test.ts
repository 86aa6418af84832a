import { join } from 'node:path';
import { describe, expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import { format } from '../../api/v1alpha1/table.ts';
import { Random } from '../../common/random.ts';
import { createLocalFixture } from '../../testing/local-fixture.ts';
import { bindTableOperation, createInputLookup } from '../pipeline/table-operation.ts';

async function runOperation(fixture, step, data) {
  const inputs = {};
  for (const [name, rows] of Object.entries(data)) inputs[name] = await fixture.tables.loadRows(rows);
  const columns = Object.fromEntries(Object.entries(inputs).map(([name, table]) => [name, table.columns]));
  const operation = await bindTableOperation(step, columns, fixture.tables);
  return fixture.read(await operation.run(createInputLookup(inputs)));
}

const runMatch = async (match, data) => runOperation(await createLocalFixture(), { match }, data);
const runCluster = async (cluster, data) => runOperation(await createLocalFixture(), { cluster }, data);
const createRows = (column, cells) => cells.map((cell, id) => ({ id, [column]: cell }));
const listPairs = (rows) => rows.map((row) => `${row.left_id}-${row.right_id}`);

describe('match', () => {
  const spec = { left: 'a', right: 'b', columns: ['name'] };

  test('text is compared without case, accents or punctuation, and a null matches nothing', async () => {
    const a = createRows('name', ['Sony PS-LX350H', 'CAFÉ Müller', null, '北京大学', 'zzz']);
    const b = createRows('title', ['cafe muller', 'Sony Bravia', 'sony pslx350h', null, '北京的大学', '上海']);
    const rows = await runMatch({ ...spec, rightColumns: ['title'] }, { a, b });
    expect(listPairs(rows)).toEqual(['0-2', '0-1', '1-0', '3-4']);
    expect(rows[0]).toEqual({
      left_id: 0,
      left_name: 'Sony PS-LX350H',
      right_id: 2,
      right_title: 'sony pslx350h',
      score: 1,
      rank: 1,
    });
    expect(listPairs(await runMatch({ ...spec, rightColumns: ['title'], minScore: 0.9 }, { a, b }))).toEqual([
      '0-2',
      '1-0',
    ]);
  });

  test('a self-match lists each pair of distinct rows once', async () => {
    const a = createRows('name', ['red apple', 'blue pear', 'red apple', 'red apples', 'blue pears']);
    expect(listPairs(await runMatch({ left: 'a', columns: ['name'], topK: 1 }, { a }))).toEqual(['0-2', '1-4', '3-0']);
  });

  test('a self-match connects two groups of equal rows that are larger than topK', async () => {
    const a = createRows('name', [...Array(6).fill('red apple'), ...Array(6).fill('red apples')]);
    const pairs = listPairs(await runMatch({ left: 'a', columns: ['name'], topK: 2 }, { a }));
    expect(pairs).toEqual(expect.arrayContaining(['5-0', '0-6', '11-6']));
  });

  test('columns that are ambiguous alone are searched together', async () => {
    const b = Array.from({ length: 6400 }, (_, id) => ({ id, first: `f${id % 80}x`, last: `l${(id / 80) | 0}x` }));
    const rows = await runMatch({ ...spec, columns: ['first', 'last'], topK: 1 }, { a: [b[6399], b[4321]], b });
    expect(listPairs(rows)).toEqual(['6399-6399', '4321-4321']);
  });

  test('the score of a text and a vector column is their mean, and the vectors are not copied', async () => {
    const a = [{ id: 0, name: 'alpha', v: [3, 4] }];
    const b = [
      { id: 0, name: 'omicron', v: [2, 0] },
      { id: 1, name: 'alpha', v: [0, 1] },
    ];
    expect(await runMatch({ ...spec, columns: ['name', 'v'] }, { a, b })).toEqual([
      { left_id: 0, left_name: 'alpha', right_id: 1, right_name: 'alpha', score: 0.9, rank: 1 },
      { left_id: 0, left_name: 'alpha', right_id: 0, right_name: 'omicron', score: 0.3, rank: 2 },
    ]);
  });

  test('vector search agrees with an exact search among many equal vectors, and is deterministic', async () => {
    const random = new Random(1);
    const createVector = () => Array.from({ length: 16 }, () => random.next() - 0.5);
    const a = createRows('v', Array.from({ length: 100 }, createVector));
    const repeated = createVector();
    const b = createRows(
      'v',
      Array.from({ length: 3000 }, (_, id) => (id < 1000 ? repeated : createVector())),
    );
    const computeCosine = (x, y) => x.reduce((sum, value, i) => sum + value * y[i], 0) / Math.hypot(...y);
    const expected = a.map(({ id, v }) => {
      const best = b.reduce((x, y) => (computeCosine(v, y.v) > computeCosine(v, x.v) ? y : x));
      return `${id}-${best.id}`;
    });
    const rows = await runMatch({ ...spec, columns: ['v'] }, { a, b });
    expect(listPairs(rows.filter(({ rank }) => rank === 1))).toEqual(expected);
    expect(await runMatch({ ...spec, columns: ['v'] }, { a, b })).toEqual(rows);
  });

  test.each([
    [['x'], [[1, 2]], /cannot compare "name" \(VARCHAR\) with "name" \(JSON\)/],
    [[[1, 2, 3]], [[1, 2]], /row 1 has 3 dimensions, and other vectors have 2/],
    [[[1, 2]], [[1, 2], ['x']], /row 2 is not a list of finite numbers/],
    [[[1, null]], [[1, 2]], /row 1 is not a list of finite numbers/],
  ])('%j and %j are rejected', async (a, b, message) => {
    await expect(runMatch(spec, { a: createRows('name', a), b: createRows('name', b) })).rejects.toThrow(message);
  });
});

describe('cluster', () => {
  const spec = { from: 'items', pairs: 'pairs', key: 'id' };
  const createPairs = (pairs) => pairs.map(([left, right]) => ({ left_id: left, right_id: right }));

  test("a cluster's id is the smallest key that is connected to the row, in any order of rows and pairs", async () => {
    const fixture = await createLocalFixture();
    const ids = Array.from({ length: 12 }, (_, id) => id);
    const pair = fc.tuple(fc.nat(11), fc.nat(11));
    const order = fc.shuffledSubarray(ids, { minLength: 12 });
    const property = fc.asyncProperty(order, fc.array(pair, { minLength: 1 }), async (keys, pairs) => {
      const labels = [...ids];
      for (const _ of ids) for (const [x, y] of pairs) labels[x] = labels[y] = Math.min(labels[x], labels[y]);
      const data = { items: keys.map((id) => ({ id })), pairs: createPairs(pairs) };
      const expected = keys.map((id) => ({ id, cluster: labels[id] }));
      expect(await runOperation(fixture, { cluster: spec }, data)).toEqual(expected);
    });
    await fc.assert(property, { seed: 1, numRuns: 6 });
  });

  test.each([
    [[1, 1], /key "id" is repeated/],
    [[1, null], /key "id" is null/],
    [[1, 3], /no row of cluster.from has/],
  ])('the keys %j are rejected', async (keys, message) => {
    const data = { items: keys.map((id) => ({ id })), pairs: createPairs([[1, 2]]) };
    await expect(runCluster(spec, data)).rejects.toThrow(message);
  });

  test('k-means finds separate groups, numbered by their first rows', async () => {
    const random = new Random(2);
    const createVector = (group) => Array.from({ length: 8 }, (_, axis) => Number(axis === group) + random.next() / 5);
    const groups = Array.from({ length: 2000 }, (_, id) => (id === 9 ? null : id % 5));
    const items = createRows(
      'v',
      groups.map((group) => (group === null ? null : createVector(group))),
    );
    const rows = await runCluster({ from: 'items', columns: ['v'], count: 5 }, { items });
    expect(rows.map(({ cluster }) => cluster)).toEqual(groups);
  });

  test('k-means makes no more clusters than there are distinct vectors', async () => {
    const items = createRows('v', [
      [1, 0],
      [0, 1],
      [2, 0],
    ]);
    const rows = await runCluster({ from: 'items', columns: ['v'], count: 9 }, { items });
    expect(rows.map(({ cluster }) => cluster)).toEqual([0, 1, 0]);
  });
});

test('a job matches and clusters, also with empty inputs', async () => {
  const fixture = await createLocalFixture();
  const steps = [
    { name: 'similar', match: { left: 'papers', columns: ['title'], minScore: 0.5 } },
    { name: 'Entities', cluster: { from: 'papers', pairs: 'similar', key: 'id' } },
    { name: 'none', sql: 'SELECT title, [1]::FLOAT[] AS v FROM entities WHERE false' },
    { name: 'unmatched', match: { left: 'none', columns: ['title', 'v'] } },
    { name: 'themes', cluster: { from: 'none', columns: ['v'], count: 2 } },
  ];
  const papers = createRows('title', ['Learning to rank', 'Graph cuts', 'learning to rank.']);
  const result = await fixture.run({ data: { papers }, steps });
  expect((await fixture.read(result.steps.Entities.table)).map(({ cluster }) => cluster)).toEqual([0, 1, 0]);
  expect([result.steps.unmatched.table.rows, result.steps.themes.table.rows]).toEqual([0, 0]);
});

test('a vector stays a list of floats through SQL, a writer and a Parquet file', async () => {
  const { tables, read, dir } = await createLocalFixture();
  const table = await tables.query("SELECT [0.1, NULL, 'nan'::FLOAT]::FLOAT[3] AS v UNION ALL SELECT NULL", {});
  const rows = await read(table);
  expect([table.columns[0].type, rows]).toEqual(['FLOAT[]', [{ v: [0.1, null, 'nan'] }, { v: null }]]);
  const writer = tables.createWriter(table.columns);
  for (const row of rows) writer.append('', row);
  expect(await writer.finish()).toEqual(table);
  const path = join(dir, 'vectors.parquet');
  await tables.writeFile(table, path, { format: 'parquet' });
  expect(await tables.loadFiles([{ name: 'vectors.parquet', path }], { format: format.parse({}) })).toEqual(table);
});
