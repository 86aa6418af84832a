import { isIP } from 'node:net';
import type { Format, FuncKeywordDefinition } from 'ajv';
import { fullFormats } from 'ajv-formats/dist/formats.js';
import type { JsonSchema } from '../common/json.ts';
import { mapSubschemas } from './resolve.ts';
import { runWithTimeout } from './timeout.ts';

/** The formats' regular expressions take polynomial time, which is negligible up to this string length. */
const MAX_UNTIMED_LENGTH = 128;

/** Formats of the specification, Pydantic and Zod that have no validator here. They only inform the model. */
const ANNOTATION_FORMATS = `iri iri-reference idn-email idn-hostname path file-path directory-path name-email color
  multi-host-uri json-string time-delta zoneinfo fraction decimal phone base64 base64url jwt ipv4network ipv6network
  ipv4interface ipv6interface ipvanynetwork ipvanyinterface`.split(/\s+/);

function addTimeout(format: Format): Format {
  if (typeof format !== 'function' && !(format instanceof RegExp)) return format;
  const test = typeof format === 'function' ? format : (text: string) => format.test(text);
  return (text: string) =>
    text.length <= MAX_UNTIMED_LENGTH ? test(text) : runWithTimeout(() => test(text), text.length);
}

export const FORMATS: Record<string, Format> = {
  ...Object.fromEntries(Object.entries(fullFormats).map(([name, format]) => [name, addTimeout(format)])),
  ...Object.fromEntries(ANNOTATION_FORMATS.map((name) => [name, true])),
  ...Object.fromEntries([1, 3, 4, 5, 6, 7, 8].map((version) => [`uuid${version}`, fullFormats.uuid])),
  ipvanyaddress: (text: string) => isIP(text) !== 0,
};

/** Zod names many formats of its own, each beside the `pattern` that defines it. */
function isGeneratorFormat({ format, pattern, allOf }: JsonSchema): boolean {
  const hasPattern = pattern !== undefined || (Array.isArray(allOf) && allOf.some((part: JsonSchema) => part?.pattern));
  return hasPattern && typeof format === 'string' && !Object.hasOwn(FORMATS, format);
}

function parseDecimal(value: number): { digits: bigint; exponent: number } {
  const [mantissa, exponent] = value.toExponential().split('e') as [string, string];
  const [integerPart, fraction = ''] = mantissa.split('.');
  return { digits: BigInt(integerPart + fraction), exponent: Number(exponent) - fraction.length };
}

function validateMultiple(divisor: number, value: number): boolean {
  if (!divisor || !Number.isFinite(value)) return false;
  const [dividend, step] = [parseDecimal(value), parseDecimal(divisor)];
  const scale = 10n ** BigInt(Math.abs(dividend.exponent - step.exponent));
  const remainder =
    dividend.exponent > step.exponent
      ? (dividend.digits * scale) % step.digits
      : dividend.digits % (step.digits * scale);
  return remainder === 0n;
}

/** `multipleOf` in decimal arithmetic. In binary floating point, 19.99 is not a multiple of 0.01. */
export const MULTIPLE_OF: FuncKeywordDefinition = {
  keyword: 'multipleOf',
  type: 'number',
  schemaType: 'number',
  errors: false,
  validate: validateMultiple,
  error: { message: ({ schema }) => `must be multiple of ${schema as number}` },
};

/** Keywords that generators emit and that constrain nothing. Any other unknown keyword is an error. */
const ANNOTATION = /^(x-.*|id|example|discriminator|externalDocs|xml|max_digits|decimal_places)$/;

/** Pydantic emits a constraint under its Python name when the field is a union or has a validator. */
const PYDANTIC_KEYWORDS = new Map([
  ['gt', 'exclusiveMinimum'],
  ['ge', 'minimum'],
  ['lt', 'exclusiveMaximum'],
  ['le', 'maximum'],
  ['multiple_of', 'multipleOf'],
]);

const EXCLUSIVE_BOUNDS = [
  ['exclusiveMinimum', 'minimum'],
  ['exclusiveMaximum', 'maximum'],
] as const;

function convertNullable({ nullable, ...schema }: JsonSchema): JsonSchema {
  if (nullable !== undefined && typeof nullable !== 'boolean') throw new Error('nullable must be true or false');
  if (nullable && !schema.type) {
    const { default: defaultValue, ...constraints } = schema;
    return { anyOf: [constraints, { type: 'null' }], ...(defaultValue !== undefined && { default: defaultValue }) };
  }
  if (nullable) schema.type = [...new Set([schema.type, 'null'].flat())];
  // `type: [string, "null"]` beside an enum without null is how OpenAI's documentation writes a nullable enum.
  if ([schema.type].flat().includes('null') && Array.isArray(schema.enum) && !schema.enum.includes(null))
    schema.enum = [...(schema.enum as unknown[]), null];
  return schema;
}

/** Rewrites the spellings of drafts 4 to 2019-09, OpenAPI 3.0 and Pydantic as draft 2020-12. */
export function convertToDraft2020(source: JsonSchema): JsonSchema {
  const schema = mapSubschemas(source, convertToDraft2020);
  if (schema.$async) throw new Error('unknown keyword: "$async"');
  for (const [keyword, value] of Object.entries(schema)) {
    const standardKeyword = PYDANTIC_KEYWORDS.get(keyword);
    if (standardKeyword) schema[standardKeyword] = value;
    if (standardKeyword || ANNOTATION.test(keyword)) delete schema[keyword];
  }
  if (Array.isArray(schema.items)) [schema.prefixItems, schema.items] = [schema.items, schema.additionalItems ?? true];
  delete schema.additionalItems;
  for (const [exclusive, inclusive] of EXCLUSIVE_BOUNDS) {
    if (schema[exclusive] === false) delete schema[exclusive];
    else if (schema[exclusive] === true && inclusive in schema) schema[exclusive] = schema[inclusive];
  }
  if (isGeneratorFormat(schema)) delete schema.format;
  return convertNullable(schema);
}
