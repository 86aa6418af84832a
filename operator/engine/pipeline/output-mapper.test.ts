import { expect, test } from '@jest/globals';
import pydantic from '../../json-schema/pydantic-2.14.json' with { type: 'json' };
import { createLocalFixture } from '../../testing/local-fixture.ts';

const ORDER = { level: 1, status: 'open', size: 1.5, code: 7, price: 2, payment: { kind: 'cash' } };
const createObject = (properties, required = Object.keys(properties)) => ({ type: 'object', properties, required });
const createJob = (schema, step, output) => ({
  data: { rows: [{ text: 'x' }] },
  templates: { extract: { prompt: '{{ text }}', retries: 0, output: { schema } } },
  steps: [{ name: 'extracted', template: 'extract', forEach: 'rows', ...step }],
  outputs: [{ name: 'out', ...output }],
});
const getColumnTypes = ({ columns }) => Object.fromEntries(columns.map(({ name, type }) => [name, type]));

async function runJob(output, job) {
  const { run, read } = await createLocalFixture({ respond: () => JSON.stringify(output) });
  const result = await run(job);
  const { table, errors } = result.steps.extracted;
  return { result, table, rows: await read(table), errorRows: await read(errors) };
}

test("Pydantic's schema gives typed columns, and explode follows Optional and $ref", async () => {
  const output = { ...ORDER, items: [{ name: 'a' }, { name: 'b', quantity: 2 }] };
  const { table, rows } = await runJob(output, createJob(pydantic.Order, { explode: 'items' }));
  expect(getColumnTypes(table)).toEqual({
    text: 'VARCHAR',
    level: 'BIGINT',
    status: 'VARCHAR',
    size: 'DOUBLE',
    code: 'JSON',
    price: 'JSON',
    payment: 'JSON',
    amount: 'DOUBLE',
    currency: 'VARCHAR',
    name: 'VARCHAR',
    quantity: 'BIGINT',
    note: 'VARCHAR',
  });
  expect(rows).toMatchObject([
    { name: 'a', quantity: 1, currency: 'EUR', amount: null },
    { name: 'b', quantity: 2, currency: 'EUR', amount: null },
  ]);
});

test('allOf merges properties, and a union at the root has the columns of all its branches', async () => {
  const schema = {
    $defs: { Base: createObject({ count: { type: 'number' } }) },
    allOf: [{ $ref: '#/$defs/Base' }, { properties: { count: { type: 'integer' } } }],
    anyOf: [createObject({ flag: { const: true } }), createObject({ ratio: { type: 'number', enum: [1, 2] } })],
  };
  const { table, rows } = await runJob({ count: 2, flag: true }, createJob(schema));
  expect(getColumnTypes(table)).toEqual({ text: 'VARCHAR', count: 'BIGINT', flag: 'BOOLEAN', ratio: 'DOUBLE' });
  expect(rows).toEqual([{ text: 'x', count: 2, flag: true, ratio: null }]);

  const { errorRows } = await runJob({ count: 2, flag: true, ratio: 'high' }, createJob(schema));
  expect(errorRows[0]._error.message).toContain('field "ratio" does not fit a DOUBLE column');
});

test('a cached response gets defaults, unless it has only undeclared keys', async () => {
  const schema = createObject({ city: { type: 'string' }, count: { type: 'integer', default: 1 } }, []);
  for (const [text, expectedCity, expectedRequestCount] of [
    ['{"city":"Bergen"}', 'Bergen', 0],
    ['{"properties":{"city":"Bergen"}}', 'Oslo', 1],
  ]) {
    const { run, read, sim } = await createLocalFixture({ respond: () => '{"city":"Oslo"}' });
    // This executor commits the text without validation.
    const executor = () => ({
      execute: async () => ({ text, tokens: { input: 1, output: 1, cached: 0 } }),
      close() {},
    });
    await run({ ...createJob(schema), host: { executor } });
    const { steps } = await run(createJob(schema));
    expect(await read(steps.extracted.table)).toEqual([{ text: 'x', city: expectedCity, count: 1 }]);
    expect(sim.stats().requests).toBe(expectedRequestCount);
  }
});

test('a contract follows $ref, and accepts a required null beside an omitted optional field', async () => {
  const row = createObject({ city: { type: ['string', 'null'] }, count: { type: 'integer' } }, ['city']);
  const createContract = (definition) => ({
    contract: { schema: { $defs: { Row: definition }, $ref: '#/$defs/Row' } },
  });
  const { result } = await runJob({ city: null }, createJob(row, {}, createContract(row)));
  expect(result.succeeded).toBe(true);
  await expect(runJob({}, createJob(row, {}, createContract({ ...row, required: ['zip'] })))).rejects.toThrow(
    'needs a column "zip"',
  );
});

test('a backtracking pattern in a contract is a violation', async () => {
  const contract = { schema: createObject({ name: { type: 'string', pattern: '^(?=a)(a+)+$' } }) };
  const job = createJob(createObject({ name: { type: 'string' } }), {}, { contract });
  const { result } = await runJob({ name: `${'a'.repeat(60)}!` }, job);
  expect(result).toMatchObject({ reason: 'ContractViolated', message: expect.stringContaining('CPU time limit') });
});
