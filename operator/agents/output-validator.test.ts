import { describe, expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import { z } from 'zod';
import pydantic from '../json-schema/pydantic-2.14.json' with { type: 'json' };
import { OutputValidator } from './output-validator.ts';

const createObject = (properties, required = Object.keys(properties)) => ({ type: 'object', properties, required });
const createValidator = (schema, assertions) => new OutputValidator({ schema, assertions }, 'template');
const getMessage = (schema, value) => createValidator(schema).validate(JSON.stringify(value))?.message;
const STRING = { type: 'string' };
const ORDER = { level: 1, status: null, size: 1.5, code: 'a', price: 2, payment: { kind: 'card', digits: '1' } };

describe('generated schemas', () => {
  test.each(['draft-2020-12', 'draft-7', 'draft-4', 'openapi-3.0'])('Zod, target %s', (target) => {
    const named = z.object({ name: z.string() }).meta({ id: `Named-${target}` });
    const type = z.object({
      positive: z.number().positive().nullable(),
      tuple: z.tuple([z.string()], z.number()),
      named: named.nullable(),
      email: z.email(),
      duration: z.iso.duration(),
      emoji: z.emoji(),
      ulid: z.ulid(),
      lowercase: z.string().lowercase().startsWith('a'),
      token: z.jwt().optional(),
      price: z.number().multipleOf(0.01),
      get child() {
        return type.optional();
      },
    });
    const schema = z.toJSONSchema(type, { target });
    const value = {
      positive: null,
      tuple: ['a', 1],
      named: null,
      email: 'a@b.co',
      duration: 'P1D',
      emoji: '😀',
      ulid: '01ARZ3NDEKTSV4RRFFQ69G5FAV',
      lowercase: 'ab',
      price: 19.99,
    };
    expect(getMessage(schema, { ...value, child: value })).toBeUndefined();
    const invalid = { positive: 0, tuple: ['a', true], named: {}, email: 'a', duration: 'P', emoji: 'a', ulid: 'a' };
    for (const [name, cell] of Object.entries({ ...invalid, lowercase: 'aB', price: 19.999, child: {} }))
      expect(getMessage(schema, { ...value, [name]: cell })).toContain(`field "${name}`);
  });

  test("Pydantic's standard types", () => {
    const value = {
      url: 'https://a.example',
      contact: 'A <a@b.co>',
      uuid: '9f1c0a52-3f0b-4c56-8d0e-6f4f8a1b2c3d',
      path: '/a',
      blob: 'YQ==',
      address: '::1',
      network: '10.0.0.0/8',
      embedded: '{}',
      pair: [1, 'a'],
      counts: { EUR: 1 },
      anything: [],
      ratio: '1/2',
      code: 'é-1',
      above_one: 2,
    };
    expect(getMessage(pydantic.Standard, value)).toBeUndefined();
    for (const [name, cell] of Object.entries({ uuid: 'a', address: 'a', pair: ['a', 1], code: '1-1', above_one: 1 }))
      expect(getMessage(pydantic.Standard, { ...value, [name]: cell })).toContain(`field "${name}`);
  });

  test.each([
    [{ type: 'string', maxLenght: 3 }, 'unknown keyword: "maxLenght"'],
    [{ anyOf: [{ tpye: 'string' }, { type: 'null' }] }, 'unknown keyword: "tpye"'],
    [{ type: 'array', items: [{ enmu: [1] }] }, 'unknown keyword: "enmu"'],
    [{ type: 'string', format: 'emial' }, 'unknown format "emial"'],
    [{ $ref: '#/$defs/Missing' }, "can't resolve reference"],
    [{ anyOf: [{ $ref: '#/properties/field' }, STRING] }, 'refers to itself'],
    [{ type: 'integer', default: 'none' }, 'the default of "field" has type string'],
    [{ $async: true }, '$async'],
  ])('%j is rejected', (field, message) => {
    expect(() => createValidator(createObject({ field }))).toThrow(message);
  });

  test('the prompt states the schema as written, and a property may be named like an annotation', () => {
    const validator = createValidator(createObject({ id: { type: 'string', nullable: true, example: 'a' } }));
    expect(validator.getInstructions()).toContain('{"id":{"example":"a","nullable":true,"type":"string"}}');
    expect(validator.validate('{"id":1}').message).toContain('field "id" must be string');
  });

  test.each([{ type: ['string', 'null'] }, { type: 'string', nullable: true }])(
    '%j makes an enum nullable',
    (field) => {
      const schema = createObject({ field: { ...field, enum: ['a'] } });
      expect([null, 'a', 'b'].map((value) => !getMessage(schema, { field: value }))).toEqual([true, true, false]);
    },
  );
});

describe('defaults', () => {
  test('apply in arrays and in the matching branch of a union, and a nullable field keeps its null', () => {
    const text = JSON.stringify({
      ...ORDER,
      currency: null,
      note: null,
      items: [{ name: 'a', quantity: null }],
      payment: { kind: 'cash' },
    });
    const validator = createValidator(pydantic.Order);
    expect(validator.validate(text)).toBeUndefined();
    expect(validator.parseValue(text)).toEqual({
      ...ORDER,
      amount: null,
      currency: 'EUR',
      note: null,
      items: [{ name: 'a', quantity: 1 }],
      payment: { kind: 'cash', change: 0 },
    });
    expect(validator.parseValue(JSON.stringify(ORDER))).toEqual({
      ...ORDER,
      amount: null,
      currency: 'EUR',
      note: 'none',
      items: null,
    });
  });

  test('are visible to assertions, and do not replace a required field', () => {
    const properties = { count: { type: 'integer', default: 1 } };
    const validator = createValidator(createObject(properties, []), [{ that: 'output.count == 1', message: 'Not 1.' }]);
    expect(validator.validate('{}')).toBeUndefined();
    expect(getMessage(createObject(properties), { count: null })).toContain('field "count" must be integer');
  });
});

describe('error messages', () => {
  test.each([
    [{ items: [{ name: 'a', quantity: 'SECRET' }] }, 'field "items[].quantity" must be integer'],
    [{ items: [{}] }, 'field "items[].name" is required'],
    [{ currency: 'SECRET' }, 'field "currency" must be equal to one of the allowed values'],
    [{ payment: { kind: 'cash', change: 'SECRET' } }, 'field "payment" must match exactly one schema in oneOf'],
  ])('name the field for %j', (changes, rule) => {
    expect(getMessage(pydantic.Order, { ...ORDER, ...changes })).toBe(`The answer breaks the schema: ${rule}.`);
  });

  test('do not quote the keys of a map', () => {
    const schema = createObject({ people: { type: 'object', additionalProperties: createObject({ city: STRING }) } });
    expect(getMessage(schema, { people: { 5550100: { city: 1 } } })).toContain('field "people.*.city" must be string');
  });
});

describe('undeclared keys', () => {
  const address = createObject({ city: STRING, zip_code: STRING }, []);
  const schema = createObject({ ...address.properties, others: { type: 'array', items: address } }, []);

  test.each([
    { SECRET: { city: 'Oslo' } },
    { City: 'Oslo' },
    { city: 'Oslo', zipCode: '0150' },
    { others: [{ SECRET: 'Oslo' }] },
  ])('%j is rejected', (value) => {
    expect(getMessage(schema, value)).toMatch(/has undeclared keys instead of "(city|zip_code)"/);
    expect(getMessage(schema, value)).not.toContain('SECRET');
    expect(() => createValidator(schema).parseOutput(JSON.stringify(value))).toThrow('undeclared keys');
  });

  test.each([{}, { city: null }, { city: 'Oslo', comment: 'a' }])('%j is accepted', (value) => {
    expect(getMessage(schema, value)).toBeUndefined();
  });

  test('are accepted in a map', () => {
    expect(getMessage({ ...address, additionalProperties: STRING }, { street: 'a' })).toBeUndefined();
  });
});

describe('JSON inside prose', () => {
  const validator = createValidator(createObject({ label: STRING }));

  test('any one object is extracted unchanged', async () => {
    const prose = fc.constantFrom(
      '',
      'Here it is: ',
      '\n```json\n',
      '\n```\n',
      'For {name}, "quoted" [1]. ',
      'It\'s 5" ',
    );
    await fc.assert(
      fc.property(prose, fc.dictionary(fc.string(), fc.jsonValue(), { minKeys: 1 }), prose, (before, value, after) => {
        expect(validator.extractOutput(before + JSON.stringify(value) + after)).toBe(JSON.stringify(value));
      }),
      { seed: 1 },
    );
  });

  test.each([
    'Either {"label":"a"} or {"label":"b"}',
    '```json\n{"label":"a"}\n```\n```json\n{"label":"b"}\n```',
    'First {"label":"a"}, but really {label: "b"}',
    'First {"label":"a"}, but really {"label":"b',
    '{"result": {"label":"a"}, oops}',
    '"result": {"label":"a"}}',
    '{"label":"a"}, "more": 1}',
    '[{"label":"a"}]',
  ])('%j is rejected', (text) => {
    expect(validator.validate(validator.extractOutput(text)).reason).toBe('SchemaViolation');
  });

  test('text without a schema is unchanged', () => {
    expect(createValidator(undefined).extractOutput('See {"a":1}.')).toBe('See {"a":1}.');
  });
});
