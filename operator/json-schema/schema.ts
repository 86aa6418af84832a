import type { ErrorObject } from 'ajv';
import { formatLimitDefinition } from 'ajv-formats/dist/limit.js';
import { Ajv2020, type ValidateFunction } from 'ajv/dist/2020.js';
import { ValidationError } from '../api/errors.ts';
import type { Json, JsonSchema } from '../common/json.ts';
import { convertToDraft2020, FORMATS, MULTIPLE_OF } from './dialect.ts';
import {
  applyDefaults,
  deleteOptionalNulls,
  type FieldPath,
  findUnknownKeys,
  type UnknownKeys,
} from './optional-fields.ts';
import { compilePattern, type Pattern } from './pattern.ts';
import { getJsonType, listSubschemas, type ResolvedSchema, Resolver, unescapePointerSegment } from './resolve.ts';
import { MatchTimeoutError, runWithTimeout } from './timeout.ts';

const MAX_LISTED_COUNT = 8;

export interface Mismatch {
  /** The field and the violated rule. It quotes only the schema, never the value. */
  rule: string;
  /** The validation errors, for the model. Their paths can hold data. */
  details: string;
  /** Set if validation did not finish. */
  isTimeout?: boolean;
}

function formatField(path: FieldPath): string {
  return path.length ? `field "${path.join('.').replaceAll('.[]', '[]')}"` : 'the object';
}

function formatKeys(keys: string[]): string {
  const listed = keys.slice(0, MAX_LISTED_COUNT).map((key) => JSON.stringify(key));
  return [...listed, ...(keys.length > MAX_LISTED_COUNT ? ['...'] : [])].join(', ');
}

/** Follows a JSON Pointer into the schema. A key that the schema does not declare is data, and is masked. */
function locateField(pointer: string, root: ResolvedSchema): { path: FieldPath; schema: ResolvedSchema | undefined } {
  const path: FieldPath = [];
  let schema: ResolvedSchema | undefined = root;
  for (const segment of pointer.split('/').slice(1).map(unescapePointerSegment)) {
    const property: ResolvedSchema | undefined = schema?.getProperties().get(segment);
    const isIndex: boolean = /^\d+$/.test(segment) && Boolean(schema?.types.includes('array'));
    path.push(property ? segment : isIndex ? '[]' : '*');
    schema = property ?? (isIndex ? schema!.getItems() : schema?.getVariants('object')[0]?.additionalProperties);
  }
  return { path, schema };
}

/** The first error, unless it comes from one of several branches of a union, of which none need be the intended one. */
function selectError(errors: ErrorObject[], root: ResolvedSchema): ErrorObject {
  const first = errors.find(({ params }) => params.type !== 'null') ?? errors[0]!;
  const union = errors.findLast(({ keyword, instancePath }) => {
    if (!/^(any|one)Of$/.test(keyword) || !`${first.instancePath}/`.startsWith(`${instancePath}/`)) return false;
    const variants = locateField(instancePath, root).schema?.variants ?? [];
    return variants.filter(({ types }) => types.some((type) => type !== 'null')).length > 1;
  });
  return union ?? first;
}

function formatError({ instancePath, message, params }: ErrorObject): string {
  const subject: unknown = params.allowedValues ?? params.allowedValue ?? params.additionalProperty;
  return `${instancePath || 'the object'} ${message}${subject === undefined ? '' : `: ${JSON.stringify(subject)}`}`;
}

function describeErrors(errors: ErrorObject[], root: ResolvedSchema): Mismatch {
  const { instancePath, keyword, message, params } = selectError(errors, root);
  const { path } = locateField(instancePath, root);
  const rule =
    keyword === 'required'
      ? `${formatField([...path, params.missingProperty as string])} is required`
      : `${formatField(path)} ${message}`;
  return { rule, details: errors.slice(0, MAX_LISTED_COUNT).map(formatError).join('; ') };
}

function describeUnknownKeys({ path, unknownKeys, expectedKeys }: UnknownKeys): Mismatch {
  const rule = `${formatField(path)} has undeclared keys instead of ${formatKeys(expectedKeys)}`;
  return { rule, details: `${rule}. The undeclared keys are ${formatKeys(unknownKeys)}` };
}

function describeTimeout(pattern: string | undefined): Mismatch {
  const rule = `matching ${pattern === undefined ? 'a format' : `pattern "${pattern}"`} exceeded the CPU time limit`;
  return { rule, details: rule, isTimeout: true };
}

const MAX_SCHEMA_DEPTH = 64;

function compileValidator(document: JsonSchema, createPattern: (source: string) => Pattern): ValidateFunction {
  // Compiling a keyword checks it, so the meta-schema, which takes longer to compile than a small job runs, is left out.
  const ajv = new Ajv2020({
    allErrors: true,
    meta: false,
    validateSchema: false,
    strictTypes: false,
    strictTuples: false,
    allowMatchingProperties: true,
    formats: FORMATS,
    keywords: [formatLimitDefinition],
    code: { regExp: Object.assign(createPattern, { code: 'compilePattern' }) },
  });
  return ajv.removeKeyword('multipleOf').addKeyword(MULTIPLE_OF).compile(document);
}

/** A default becomes a cell, so it must have its property's type. Pydantic emits `default: null` for any type. */
function checkDefaults(schema: ResolvedSchema): void {
  for (const [name, property] of schema.variants.flatMap(({ properties }) => [...properties])) {
    const { defaultValue, types } = property;
    const type = getJsonType(defaultValue ?? null);
    if (type === 'null' || types.includes(type) || (type === 'integer' && types.includes('number'))) continue;
    throw new Error(`the default of "${name}" has type ${type}, and the property allows ${types.join(', ') || 'null'}`);
  }
}

/**
 * Puts properties in the order of `required`, then by name. The API server sorts keys, so this is the only order that
 * a file and a cluster agree on, and the order matters: a model generates the fields in it, so reasoning must precede the result.
 */
function canonicalizeSchema(
  value: unknown,
  sourceLocation: string,
  depth: number,
  leadingKeys: unknown[] = [],
): unknown {
  if (depth > MAX_SCHEMA_DEPTH)
    throw new ValidationError('InvalidSchema', `${sourceLocation} nests beyond ${MAX_SCHEMA_DEPTH} levels.`);
  if (Array.isArray(value)) return value.map((item) => canonicalizeSchema(item, sourceLocation, depth + 1));
  if (value === null || typeof value !== 'object') return value;
  const object = value as JsonSchema;
  const required = Array.isArray(object.required) ? object.required : [];
  const keys = new Set([...(leadingKeys as string[]), ...Object.keys(object).sort()]);
  return Object.fromEntries(
    [...keys]
      .filter((key) => Object.hasOwn(object, key) && key !== '$schema')
      .map((key) => [
        key,
        canonicalizeSchema(object[key], sourceLocation, depth + 1, key === 'properties' ? required : []),
      ]),
  );
}

export class Schema {
  /** The schema as written, in canonical order. It is part of prompts and cache keys, so it is never rewritten. */
  readonly json: JsonSchema;
  readonly resolved: ResolvedSchema;
  readonly #validate: ValidateFunction;
  /** Without optional fields there are no defaults, forced nulls or unknown keys to look for. */
  readonly #hasOptionalFields: boolean;
  #canBacktrack = false;
  /** The source of the backtracking pattern that is being matched. */
  #activePattern: string | undefined;

  constructor(json: JsonSchema, sourceLocation: string) {
    this.json = canonicalizeSchema(json, sourceLocation, 0) as JsonSchema;
    try {
      const document = convertToDraft2020(this.json);
      this.#validate = compileValidator(document, (source) => this.#createPattern(source));
      const resolver = new Resolver(document);
      this.resolved = resolver.resolve([document]);
      const subschemas = listSubschemas(document).map((subschema) => resolver.resolve([subschema]));
      subschemas.forEach(checkDefaults);
      this.#hasOptionalFields = subschemas
        .flatMap(({ variants }) => variants)
        .some(({ properties, required }) => properties.keys().some((name) => !required.has(name)));
    } catch (error) {
      throw new ValidationError('InvalidSchema', `${sourceLocation}: ${(error as Error).message}`);
    }
  }

  #createPattern(source: string): Pattern {
    const pattern = compilePattern(source);
    if (pattern.isLinear) return pattern;
    this.#canBacktrack = true;
    const test = (text: string): boolean => {
      this.#activePattern = source;
      const isMatch = pattern.test(text);
      this.#activePattern = undefined;
      return isMatch;
    };
    return { ...pattern, test };
  }

  /** Validates `value`, after deleting from it each null that stands for an omitted optional field. */
  findMismatch(value: Json): Mismatch | undefined {
    if (this.#hasOptionalFields) deleteOptionalNulls(value, this.resolved);
    this.#activePattern = undefined;
    try {
      const isValid = this.#canBacktrack
        ? runWithTimeout(() => this.#validate(value), JSON.stringify(value).length)
        : this.#validate(value);
      return isValid ? undefined : describeErrors(this.#validate.errors!, this.resolved);
    } catch (error) {
      if (error instanceof MatchTimeoutError) return describeTimeout(this.#activePattern);
      throw error;
    }
  }

  findUnknownKeys(value: Json): Mismatch | undefined {
    const unknownKeys = this.#hasOptionalFields ? findUnknownKeys(value, this.resolved) : undefined;
    return unknownKeys && describeUnknownKeys(unknownKeys);
  }

  /** Fills the omitted fields of `value` in place, and returns it. */
  applyDefaults(value: Json): Json {
    if (this.#hasOptionalFields) applyDefaults(value, this.resolved);
    return value;
  }
}
