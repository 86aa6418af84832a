import { describe, expect, test } from '@jest/globals';
import { Ajv2020 } from 'ajv/dist/2020.js';
import * as fc from 'fast-check';
import { buildStrictSchema } from '../json-schema/strict.ts';
import { OutputValidator } from './output-validator.ts';
import { buildPackPrompt, encodeRowPrompt, getPackSchema, listRowKeys, splitPackOutput } from './pack.ts';

const createValidator = (schema) => new OutputValidator(schema && { schema }, 'template');
const createObjectSchema = (properties) => ({ type: 'object', required: Object.keys(properties), properties });
const textValidator = createValidator();
const objectValidator = createValidator(createObjectSchema({ n: { type: 'number' } }));
const SEED = { seed: 19 };

describe('the prompt', () => {
  const fragment = fc.constantFrom('"', '\\', '\n', '\r', '\u2028', '\u0085', '",\n"r2":"', '\n}', '\ud800', 'a');
  const cells = fc.array(fc.string({ unit: fragment }), { minLength: 2, maxLength: 12 });

  test('has one line per row, whatever the cells hold', async () => {
    await fc.assert(
      fc.property(cells, (prompts) => {
        const content = buildPackPrompt(prompts.map(encodeRowPrompt), textValidator);
        expect(content.split(/[\n\r\u0085\u2028\u2029]/)).toHaveLength(prompts.length + 3);
        expect(Object.values(JSON.parse(content.slice(content.indexOf('\n'))))).toEqual(prompts);
        expect(content.isWellFormed()).toBe(true);
      }),
      SEED,
    );
  });

  test.each([9, 10, 200])('has keys whose alphabetical order is that of its %i rows', (rowCount) => {
    expect(listRowKeys(rowCount).toSorted()).toEqual(listRowKeys(rowCount));
  });
});

describe('the schema', () => {
  test('keeps a large enum for every row, and states it once', () => {
    const labels = Array.from({ length: 900 }, (_, index) => `label-${index}`);
    const schema = buildStrictSchema(getPackSchema(createValidator(createObjectSchema({ l: { enum: labels } })), 200));
    expect(JSON.stringify(schema).match(/label-899/g)).toHaveLength(1);
    expect(schema.required).toEqual(Object.keys(schema.properties));
    expect(schema.required).toHaveLength(200);
  });

  test("resolves the references in a template's schema, also to a definition named row", () => {
    const $defs = { row: { enum: ['a', 'b'] } };
    const validator = createValidator({ ...createObjectSchema({ value: { $ref: '#/$defs/row' } }), $defs });
    const validate = new Ajv2020().compile(buildStrictSchema(getPackSchema(validator, 2)));
    expect(validate({ r1: { value: 'a' }, r2: { value: 'b' } })).toBe(true);
    expect(validate({ r1: { value: 'a' }, r2: { value: 'c' } })).toBe(false);
    expect(validate({ r1: { value: 'a' } })).toBe(false);
  });

  const nest = (depth) => (depth ? createObjectSchema({ inner: nest(depth - 1) }) : { type: 'string' });
  const wide = Object.fromEntries(Array.from({ length: 4990 }, (_, index) => [index.toString(36), { type: 'null' }]));

  test.each([
    ['depth', nest(10)],
    ['property', createObjectSchema(wide)],
  ])("has no strict form if the pack exceeds the providers' %s limit", (_, json) => {
    const validator = { schema: { json } };
    expect(buildStrictSchema(getPackSchema(validator, 25))).toBeUndefined();
  });
});

describe('splitting a response', () => {
  test("returns each row's JSON text unchanged", async () => {
    await fc.assert(
      fc.property(fc.array(fc.json(), { minLength: 2, maxLength: 12 }), (texts) => {
        const members = listRowKeys(texts.length).map((key, index) => `"${key}" :\n ${texts[index]} `);
        expect(splitPackOutput(` {${members.join(', ')}} `, texts.length, objectValidator)).toEqual(texts);
      }),
      SEED,
    );
    expect(splitPackOutput('{"r2":{"n":1.10},"r1":{"n":12345678901234567890}}', 2, objectValidator)).toEqual([
      '{"n":12345678901234567890}',
      '{"n":1.10}',
    ]);
  });

  test('accepts only strings for a template without a schema, and tolerates a gap in the keys', () => {
    expect(splitPackOutput('{"r1":{},"r3":"a\\nb"}', 3, textValidator)).toEqual([undefined, undefined, 'a\nb']);
  });

  test.each([
    ['the last key is missing', '{"r1":"a","r2":"c"}'],
    ['a key is unknown', '{"r1":"a","r2":"a","r3":"b","r4":"c"}'],
    ['a key is repeated', '{"r1":"a","r1":"b","r3":"c"}'],
    ['it is an array', '[{"r1":"a","r2":"b","r3":"c"}]'],
    ['it is not JSON', '{"r1":"a","r2":"b","r3":"c"'],
  ])('trusts no row if %s', (_, text) => {
    expect(splitPackOutput(text, 3, textValidator)).toBeUndefined();
  });
});
