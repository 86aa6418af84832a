import { expect, test } from '@jest/globals';
import { Ajv2020 } from 'ajv/dist/2020.js';
import * as fc from 'fast-check';
import { z } from 'zod';
import { OutputValidator } from '../agents/output-validator.ts';
import { Codec } from '../llm/codec.ts';
import { compilePattern } from './pattern.ts';
import pydantic from './pydantic-2.14.json' with { type: 'json' };
import { listSubschemas } from './resolve.ts';
import { Schema } from './schema.ts';
import { buildStrictSchema } from './strict.ts';

function buildResponseFormat(schema, structuredOutput) {
  const codec = new Codec({ baseURL: 'http://127.0.0.1/v1', model: 'm', structuredOutput });
  return JSON.parse(codec.encode({ messages: [], schema }).body).response_format;
}

test('a pattern matches exactly what the same ECMAScript pattern matches', async () => {
  const atoms = String.raw`a é 😀 . \. \\ \s \S \w \W \d [\s] [^\s] [\Sa] [^\S\n] [.\]] [^] [] \p{L} \P{Lu} \u00e9
    \u{1F600} \ud83d\ude00 [\u0061-\u00ff] (a|\s) (?:\S.) (?i:A) (?s:.) (?<=a)é`.split(/\s+/);
  const term = fc
    .tuple(fc.constantFrom(...atoms), fc.constantFrom('', '*', '+?', '{1,2}'))
    .map((parts) => parts.join(''));
  const source = fc
    .tuple(fc.constantFrom('', '^', '(?!a)'), fc.array(term, { minLength: 1, maxLength: 3 }), fc.constantFrom('', '$'))
    .map((parts) => parts.flat().join(''));
  const text = fc.string({
    unit: fc.constantFrom(...Array.from('aAé😀1.\\] \n\r\v\u00a0\u2028\u200b\ufeff')),
    maxLength: 4,
  });
  await fc.assert(
    fc.property(source, fc.array(text, { minLength: 8 }), (patternSource, texts) => {
      const [pattern, reference] = [compilePattern(patternSource), new RegExp(patternSource, 'u')];
      expect(texts.map((value) => pattern.test(value))).toEqual(texts.map((value) => reference.test(value)));
    }),
    { seed: 1, numRuns: 600 },
  );
});

test.each([
  [String.raw`^[A-Z]\-\d\z`, 'A-1', 'A-1z'],
  [String.raw`^(?P<name>\p{Greek}+)$`, 'αβ', 'ab'],
  ['(?is)^a.b$', 'A\nB', 'AB'],
  ['^[[:alpha:].]+$', 'a.b', 'a]'],
  [String.raw`^(?=\p{Lu})\p{L}+\-\d$`, 'Éa-1', 'éa-1'],
  [String.raw`^(?!\.)[\w-.]+$`, 'a-b.c', '.a'],
  [String.raw`^(\w)\1$`, 'aa', 'ab'],
])('%s matches %j and not %j', (source, matching, other) => {
  const pattern = compilePattern(source);
  expect([pattern.test(matching), pattern.test(other)]).toEqual([true, false]);
});

test.each(['(', '[b-a]', String.raw`(?=a)a\z`])('%s is rejected', (pattern) => {
  expect(() => new Schema({ pattern }, 'schema')).toThrow('Invalid regular expression');
});

const NESTED_QUANTIFIER = String.raw`^(\w+\s?)*$`;
const WITH_LOOKAHEAD = String.raw`^(?=a)(\w+\s?)*$`;
const NEAR_MATCH = `${'a'.repeat(60)}!`;

test('nested quantifiers give the exact result', () => {
  expect(new Schema({ pattern: NESTED_QUANTIFIER }, '').findMismatch(NEAR_MATCH).rule).toContain('must match pattern');
  expect(new Schema({ pattern: `${NESTED_QUANTIFIER}|!$` }, '').findMismatch(NEAR_MATCH)).toBeUndefined();
});

test.each([
  [{ pattern: WITH_LOOKAHEAD }, NEAR_MATCH, 'a b', WITH_LOOKAHEAD],
  [{ not: { pattern: WITH_LOOKAHEAD } }, NEAR_MATCH, 'b', WITH_LOOKAHEAD],
  [{ patternProperties: { [WITH_LOOKAHEAD]: { type: 'string' } } }, { [NEAR_MATCH]: 1 }, { a: 'b' }, WITH_LOOKAHEAD],
  [{ format: 'url' }, `http://${':@'.repeat(100_000)} `, `https://example.com/${'a'.repeat(500)}`, 'a format'],
])('backtracking in %j times out, and the schema still works afterwards', (json, slowValue, validValue, subject) => {
  const schema = new Schema(json, '');
  expect(schema.findMismatch(slowValue)).toMatchObject({ isTimeout: true, rule: expect.stringContaining(subject) });
  expect(schema.findMismatch(validValue)).toBeUndefined();
});

const createObject = (properties, required = Object.keys(properties)) => ({ type: 'object', properties, required });
const STRICT_KEYWORDS = 'type properties required additionalProperties items enum anyOf description'.split(' ');

function expectStrictSubset(strictSchema) {
  for (const subschema of listSubschemas(strictSchema)) {
    expect(STRICT_KEYWORDS).toEqual(expect.arrayContaining(Object.keys(subschema)));
    if (subschema.type === 'object')
      expect(subschema).toMatchObject({ required: Object.keys(subschema.properties), additionalProperties: false });
  }
}

test('bounds are dropped, an optional field is nullable, and a property may be named like a keyword', () => {
  const schema = createObject({ maximum: { type: 'integer', maximum: 5 }, note: { type: 'string', format: 'date' } }, [
    'maximum',
  ]);
  expect(buildResponseFormat(schema, 'Schema').json_schema).toEqual({
    name: 'answer',
    strict: true,
    schema: {
      ...createObject({ maximum: { type: 'integer' }, note: { anyOf: [{ type: 'string' }, { type: 'null' }] } }),
      additionalProperties: false,
    },
  });
});

test("a discriminator with a default is not nullable in the strict form of Pydantic's union", () => {
  const strictSchema = buildStrictSchema(pydantic.Order);
  expectStrictSubset(strictSchema);
  expect(strictSchema.properties.payment.anyOf[1].properties.kind).toEqual({ type: 'string', enum: ['cash'] });
});

test('an enum over the limit of 1,000 values is sent as its type', () => {
  const schema = createObject({ code: { enum: Array.from({ length: 1001 }, (_, index) => `c${index}`) } });
  expect(buildStrictSchema(schema).properties.code).toEqual({ type: 'string' });
});

test.each([
  ['a map', createObject({ counts: { type: 'object', additionalProperties: { type: 'integer' } } })],
  ['any value', createObject({ value: {} })],
  ['recursion', pydantic.Topic],
  [
    'a union at the root',
    { anyOf: [createObject({ a: { type: 'string' } }), createObject({ b: { type: 'string' } })] },
  ],
  ['a conditional property', { ...createObject({ a: { type: 'string' } }), dependentRequired: { a: ['b'] } }],
])('a schema with %s is not sent as response_format', (_, schema) => {
  expect(buildResponseFormat(schema, 'Schema')).toBeUndefined();
});

/** A Zod type, an input for it, and that input as strict mode makes a model write it. */
const { object: objectCase } = fc.letrec((tie) => ({
  value: fc.oneof(
    { maxDepth: 3 },
    fc.constantFrom([z.int().min(1), 3, 3], [z.enum(['a', 'b']), 'b', 'b'], [z.string().max(3), 'x', 'x']),
    tie('value').map(([type]) => [type.nullable(), null, null]),
    tie('value').map(([type, input, strictInput]) => [z.array(type).max(2), [input], [strictInput]]),
    tie('object'),
  ),
  field: fc.oneof(
    tie('value'),
    tie('value').map(([type, input, strictInput]) => [type.optional(), input, strictInput]),
    fc.constantFrom([z.number().optional(), undefined, null], [z.int().default(7), undefined, null]),
  ),
  object: fc.dictionary(fc.constantFrom('a', 'b', 'c'), tie('field'), { minKeys: 1 }).map((fields) => {
    const pick = (index) => Object.fromEntries(Object.entries(fields).map(([name, field]) => [name, field[index]]));
    return [z.object(pick(0)), pick(1), pick(2)];
  }),
}));

test('a strict response gives the value that Zod gives for the input, in every target', async () => {
  const target = fc.constantFrom('draft-2020-12', 'draft-7', 'draft-4', 'openapi-3.0');
  const ajv = new Ajv2020();
  await fc.assert(
    fc.property(objectCase, target, fc.constantFrom('ref', 'inline'), ([type, input, strictInput], dialect, reused) => {
      const validator = new OutputValidator(
        { schema: z.toJSONSchema(type, { io: 'input', target: dialect, reused }) },
        '',
      );
      const strictSchema = buildStrictSchema(validator.schema.json);
      expectStrictSubset(strictSchema);
      expect(ajv.validate(strictSchema, strictInput)).toBe(true);
      for (const text of [JSON.stringify(strictInput), JSON.stringify(input)]) {
        expect(validator.validate(text)).toBeUndefined();
        expect(validator.parseOutput(text)).toEqual(type.parse(input));
      }
    }),
    { seed: 1, numRuns: 100 },
  );
});
