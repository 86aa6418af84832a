import { afterAll, beforeAll, expect, test } from '@jest/globals';
import { dataTableSpec, postgresTarget } from '../../api/v1alpha1/table.ts';
import { startPostgres } from '../../testing/postgres-server.ts';
import { createMountedAccess, createTablesFixture } from '../../testing/tables.ts';
import { authority } from '../../testing/tls.ts';
import { exportTable } from '../export.ts';
import { loadTable } from '../sources.ts';

const { tables, readAllRows } = createTablesFixture();
let server;
beforeAll(async () => {
  server = await startPostgres('127.0.0.1', await authority.issueCredentials('localhost'));
  await server.client.query("ALTER ROLE admin SET DateStyle = 'German'; ALTER ROLE admin SET TimeZone = 'Asia/Tokyo'");
}, 180_000);
afterAll(() => server?.close());

function loadQuery(query, secret = { DATABASE_URL: server.url }) {
  const spec = dataTableSpec.parse({ source: { postgres: { secretName: 'db', query } } });
  return loadTable(tables, spec, {}, createMountedAccess('', secret));
}

async function exportRows(rows, target) {
  const table = Array.isArray(rows) ? await tables.loadRows(rows) : rows;
  const postgres = postgresTarget.parse({ secretName: 'db', ...target });
  await exportTable(tables, table, { postgres }, createMountedAccess('', { DATABASE_URL: server.url }));
}

const selectRows = async (text) => (await server.client.query({ text, rowMode: 'array' })).rows;
const getError = (operation) =>
  operation.then(
    () => expect('success').toBe('an error'),
    (error) => error,
  );

const TYPE_CASES = [
  ['9223372036854775807', 'BIGINT', '9223372036854775807'],
  ['0.1::real', 'DOUBLE', '0.1'],
  ["'-Infinity'::float8", 'DOUBLE', '"-inf"'],
  ['1.1::numeric(6,2)', 'DECIMAL(6,2)', '1.10'],
  ['12345678901234567890.123', 'DECIMAL(38,3)', '12345678901234567890.123'],
  [`${'9'.repeat(40)}.5`, 'JSON', `${'9'.repeat(40)}.5`],
  ["'NaN'::numeric", 'JSON', '"NaN"'],
  ['true', 'BOOLEAN', 'true'],
  ["'007'", 'VARCHAR', '"007"'],
  ['NULL::int', 'BIGINT', 'null'],
  ["date '2026-03-04'", 'DATE', '"2026-03-04"'],
  ["date '0044-03-15 BC'", 'DATE', '"0044-03-15 (BC)"'],
  ["timestamp '2026-03-04 05:06:07.123456'", 'TIMESTAMP', '"2026-03-04T05:06:07.123456"'],
  ["timestamptz '2026-03-04 05:00+02'", 'TIMESTAMP WITH TIME ZONE', '"2026-03-04T03:00:00Z"'],
  ["time '13:30'", 'TIME', '"13:30:00"'],
  ["interval '1 day 2 hours'", 'VARCHAR', '"P1DT2H"'],
  ["'\\x00ff'::bytea", 'BLOB', '"AP8="'],
  [`'{"n": 1.10}'::jsonb`, 'JSON', '{"n":1.10}'],
  [`'"text"'::jsonb`, 'JSON', '"text"'],
  ['ARRAY[[1, NULL], [3, 9007199254740993]]', 'JSON', '[[1,null],[3,9007199254740993]]'],
  [`ARRAY['a,"b"', 'NULL', NULL]`, 'JSON', '["a,\\"b\\"","NULL",null]'],
];
const TYPES_QUERY = `SELECT ${TYPE_CASES.map(([sql], index) => `${sql} AS c${index}`).join(', ')}; -- comment`;

test("values are exact, whatever the role's settings, and survive an export", async () => {
  const table = await loadQuery(TYPES_QUERY);
  const formatCells = async (version) =>
    Object.values((await readAllRows(version))[0]).map((cell) => JSON.stringify(cell));
  expect(table.columns.map(({ type }) => type)).toEqual(TYPE_CASES.map(([, type]) => type));
  expect(await formatCells(table)).toEqual(TYPE_CASES.map(([, , json]) => json));
  await exportRows(table, { table: 'all_types', mode: 'Replace' });
  const exported = await loadQuery('TABLE all_types');
  expect([exported.columns, await formatCells(exported)]).toEqual([table.columns, await formatCells(table)]);
});

test('a result of several batches keeps its order, and an empty one its columns', async () => {
  const rows = await readAllRows(loadQuery('SELECT n, n FROM generate_series(1, 40000) AS n'));
  expect([rows.length, rows.every((row, index) => row.n === index + 1 && row.n_2 === row.n)]).toEqual([40_000, true]);
  expect(await loadQuery('SELECT 1 AS n WHERE false')).toMatchObject({
    rows: 0,
    columns: [{ name: 'n', type: 'BIGINT' }],
  });
});

test('a source changes no data', async () => {
  await server.client.query(`CREATE TABLE guarded AS SELECT 1 AS n;
    CREATE FUNCTION clear_guarded() RETURNS void LANGUAGE sql AS 'DELETE FROM guarded'`);
  for (const query of [
    'DELETE FROM guarded RETURNING n',
    'SELECT 1; COMMIT; DELETE FROM guarded',
    'WITH deleted AS (DELETE FROM guarded RETURNING n) TABLE deleted',
    'SELECT clear_guarded()',
  ])
    await expect(loadQuery(query)).rejects.toMatchObject({ reason: 'DatabaseRejected' });
  expect(await selectRows('TABLE guarded')).toEqual([[1]]);
});

test('an error names its cause, and quotes no value or password', async () => {
  await server.client.query("CREATE TABLE notes AS SELECT 'private' AS note");
  const castError = await getError(loadQuery('SELECT note::int FROM notes'));
  expect([castError.message, castError.detail]).toEqual([
    'PostgreSQL returned SQLSTATE 22P02: a value does not fit its type.',
    expect.stringContaining('private'),
  ]);
  for (const [url, message] of [
    [server.url.replace(server.password, 'private'), /authentication failed/],
    [server.url.replace(server.password, 'pri/vate#private'), /percent-encoded/],
    ['host=127.0.0.1 password=private', /must have the form/],
    [undefined, /DATABASE_URL of Secret "db" is missing/],
  ]) {
    const error = await getError(loadQuery('SELECT 1', { DATABASE_URL: url }));
    expect(error.message).toMatch(message);
    expect(`${error.message}${error.detail}`).not.toContain('private');
  }
});

test('a connection that ends during the result is an error, not a shorter table', async () => {
  const query =
    'SELECT CASE WHEN n = 30000 THEN pg_terminate_backend(pg_backend_pid()) END FROM generate_series(1, 40000) AS n';
  await expect(loadQuery(query)).rejects.toThrow(/SQLSTATE 57P01|connection/);
});

test.each([
  ['localhost', 'verify-full', true, true],
  ['localhost', 'verify-full', false, 'InvalidCertificate'],
  ['127.0.0.1', 'verify-full', true, 'InvalidCertificate'],
  ['127.0.0.1', 'verify-ca', true, true],
  ['127.0.0.1', 'verify-ca', false, 'InvalidCertificate'],
  ['127.0.0.1', 'require', false, true],
  ['127.0.0.1', 'disable', false, false],
])('host %s with sslmode=%s and CA %s gives TLS %s', async (host, sslMode, hasCa, expected) => {
  const secret = {
    DATABASE_URL: `${server.url.replace('127.0.0.1', host)}?sslmode=${sslMode}`,
    'ca.crt': hasCa ? authority.rootCertificate : undefined,
  };
  const rows = readAllRows(loadQuery('SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()', secret));
  expect(
    await rows.then(
      ([{ ssl }]) => ssl,
      ({ reason }) => reason,
    ),
  ).toBe(expected);
});

test('names and values stay data', async () => {
  const name = `a"; DROP TABLE x; --$1`;
  const rows = [{ [name]: "'); DROP TABLE x; --\\", 'Mixed Case': '' }];
  for (const mode of ['Replace', 'Upsert', 'Replace'])
    await exportRows(rows, { schema: 'public', table: name, mode, keyColumns: [name] });
  expect(await readAllRows(loadQuery('TABLE "a""; DROP TABLE x; --$1"'))).toEqual(rows);
});

test("an upsert sets only the output's columns, in the table's own types", async () => {
  await server.client.query(`CREATE TYPE level AS ENUM ('low', 'high');
    CREATE TABLE tickets (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, body text NOT NULL, level level, tags text[]);
    INSERT INTO tickets (body) VALUES ('a'), ('b')`);
  await exportRows([{ id: '2', level: 'high', tags: ['x'] }], { table: 'tickets', mode: 'Upsert', keyColumns: ['id'] });
  expect(await selectRows('TABLE tickets ORDER BY id')).toEqual([
    [1, 'a', null, null],
    [2, 'b', 'high', ['x']],
  ]);
});

test('a failed export leaves the table unchanged', async () => {
  await server.client.query(
    `CREATE TABLE codes (id int PRIMARY KEY, code varchar(3)); INSERT INTO codes VALUES (1, 'old')`,
  );
  const upsert = { table: 'codes', mode: 'Upsert', keyColumns: ['id'] };
  const replace = { table: 'codes', mode: 'Replace' };
  for (const [rows, target, message] of [
    [
      [
        { id: 2, code: 'new' },
        { id: 3, code: 'too long' },
      ],
      replace,
      /SQLSTATE 22001/,
    ],
    [[{ id: 1.5 }], replace, /SQLSTATE 22P02/],
    [[{ id: 2 }, { id: 2 }], upsert, /1 rows repeat the key/],
    [[{ id: 2 }, { id: null }], upsert, /1 rows have a null key/],
    [[{ code: 'a' }], upsert, /no column "id"/],
    [[{ id: 2, Code: 'a' }], replace, /has no column "Code"/],
    [[{ ['é'.repeat(32)]: 1 }], { table: 'long_names', mode: 'Replace' }, /limit of 63 bytes/],
  ])
    await expect(exportRows(rows, target)).rejects.toThrow(message);
  await server.client.query('CREATE TABLE uses (id int REFERENCES codes ON DELETE CASCADE)');
  await expect(exportRows([{ id: 2 }], replace)).rejects.toThrow(/would also change table uses/);
  expect(await selectRows('TABLE codes')).toEqual([[1, 'old']]);
});
