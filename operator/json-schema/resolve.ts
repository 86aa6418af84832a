import { isDeepStrictEqual } from 'node:util';
import type { Json, JsonSchema } from '../common/json.ts';

const SCHEMA_KEYWORDS = new Set(
  `items prefixItems additionalItems unevaluatedItems contains additionalProperties unevaluatedProperties propertyNames
   allOf anyOf oneOf not if then else contentSchema`.split(/\s+/),
);
const SCHEMA_MAP_KEYWORDS = new Set(
  'properties patternProperties dependentSchemas dependencies $defs definitions'.split(' '),
);

export function isObject(value: unknown): value is Record<string, unknown> {
  return value !== null && typeof value === 'object' && !Array.isArray(value) && !JSON.isRawJSON(value);
}

/** Copies `schema` with `transform` applied to each direct subschema. The values of `enum` or `default` are not schemas. */
export function mapSubschemas(schema: JsonSchema, transform: (subschema: JsonSchema) => JsonSchema): JsonSchema {
  const mapValue = (value: unknown): unknown =>
    Array.isArray(value) ? value.map(mapValue) : isObject(value) ? transform(value) : value;
  return Object.fromEntries(
    Object.entries(schema).map(([keyword, value]) => {
      if (SCHEMA_KEYWORDS.has(keyword)) return [keyword, mapValue(value)];
      if (!SCHEMA_MAP_KEYWORDS.has(keyword) || !isObject(value)) return [keyword, value];
      return [keyword, Object.fromEntries(Object.entries(value).map(([name, inner]) => [name, mapValue(inner)]))];
    }),
  );
}

/** `schema` and its subschemas at every depth. It does not follow `$ref`. */
export function listSubschemas(schema: JsonSchema): JsonSchema[] {
  const subschemas = [schema];
  mapSubschemas(schema, (subschema) => {
    subschemas.push(...listSubschemas(subschema));
    return subschema;
  });
  return subschemas;
}

const JSON_TYPES = ['string', 'integer', 'number', 'boolean', 'object', 'array', 'null'] as const;
export type JsonType = (typeof JSON_TYPES)[number];

/** `allOf` multiplies the branches of its unions. A union that would exceed this count is treated as any value. */
const MAX_VARIANTS = 1024;

/** Subschemas that all apply to one value. */
type Conjunction = JsonSchema[];

export function getJsonType(value: unknown): JsonType {
  if (JSON.isRawJSON(value)) return getJsonType(Number(value.rawJSON));
  if (typeof value === 'number') return Math.trunc(value) === value ? 'integer' : 'number';
  return value === null ? 'null' : Array.isArray(value) ? 'array' : (typeof value as JsonType);
}

function getDeclaredProperties({ properties }: JsonSchema): Record<string, unknown> {
  return isObject(properties) ? properties : {};
}

function hasType({ type }: JsonSchema, candidate: JsonType): boolean {
  const types = [type].flat();
  return !type || types.includes(candidate) || (candidate === 'integer' && types.includes('number'));
}

/** One branch of a schema's unions, with its `$ref` and `allOf` merged. */
export class Variant {
  readonly parts: Conjunction;
  /** The types that it allows. `number` is always accompanied by `integer`, unless `values` lists no integer. */
  readonly types: JsonType[];
  /** The values that `enum` and `const` allow, if either is set. */
  readonly values: Json[] | undefined;
  readonly required: Set<string>;
  readonly #resolver: Resolver;
  #properties: Map<string, ResolvedSchema> | undefined;
  readonly #items: ResolvedSchema[] = [];
  /** The number of leading array elements that have a schema of their own. */
  readonly tupleLength: number;

  constructor(parts: Conjunction, resolver: Resolver) {
    this.parts = parts;
    this.#resolver = resolver;
    const types = JSON_TYPES.filter((type) => parts.every((part) => hasType(part, type)));
    const enums = parts.flatMap((part) => [
      ...('const' in part ? [[part.const as Json]] : []),
      ...(Array.isArray(part.enum) ? [part.enum as Json[]] : []),
    ]);
    const [firstEnum, ...otherEnums] = enums;
    this.values = firstEnum?.filter(
      (value) =>
        types.includes(getJsonType(value)) &&
        otherEnums.every((values) => values.some((other) => isDeepStrictEqual(other, value))),
    );
    // An enum of whole numbers that is declared as `number` keeps that type.
    const isDeclaredNumber = types.includes('number') && parts.some(({ type }) => type);
    const valueTypes = this.values?.map(getJsonType);
    if (isDeclaredNumber && valueTypes?.includes('integer')) valueTypes.push('number');
    this.types = types.filter((type) => valueTypes?.includes(type) ?? true);
    this.required = new Set(parts.flatMap(({ required }) => (Array.isArray(required) ? (required as string[]) : [])));
    this.tupleLength = Math.max(0, ...parts.map(({ prefixItems }) => (prefixItems as unknown[])?.length ?? 0));
  }

  get properties(): Map<string, ResolvedSchema> {
    if (this.#properties) return this.#properties;
    const declarations = Map.groupBy(
      this.parts.flatMap((part) => Object.entries(getDeclaredProperties(part))),
      ([name]) => name,
    );
    return (this.#properties = new Map(
      [...declarations].map(([name, entries]) => [name, this.#resolver.resolve(entries.map(([, schema]) => schema))]),
    ));
  }

  /** The schema of the values of a map, or undefined if `additionalProperties` does not give one for every other key. */
  get additionalProperties(): ResolvedSchema | undefined {
    const schemas = this.parts.flatMap((part) => (part.patternProperties ? [] : (part.additionalProperties ?? [])));
    return schemas.some(isObject) ? this.#resolver.resolve(schemas) : undefined;
  }

  getItem(index: number): ResolvedSchema {
    return (this.#items[Math.min(index, this.tupleLength)] ??= this.#resolver.resolve(
      this.parts.map(({ prefixItems, items, maxItems }) =>
        index >= ((maxItems as number) ?? Infinity) ? false : ((prefixItems as unknown[])?.[index] ?? items ?? true),
      ),
    ));
  }

  /** The schemas of all array elements: each tuple position, then the rest. */
  listItems(): ResolvedSchema[] {
    return Array.from({ length: this.tupleLength + 1 }, (_, index) => this.getItem(index));
  }
}

/**
 * The structure of a schema, with `$ref`, `allOf`, `anyOf` and `oneOf` resolved. It allows every value that the schema
 * allows, and can allow more. Children are resolved on first use, so a schema can be recursive.
 */
export class ResolvedSchema {
  readonly variants: Variant[];
  /** The `default`, or undefined if it has none. */
  readonly defaultValue: Json | undefined;
  readonly isNullable: boolean;
  /** The types that it allows, without `null`, and without `integer` if it allows `number`. */
  readonly types: JsonType[];
  readonly #variantsByType = new Map<JsonType, Variant[]>();

  constructor(variants: Variant[]) {
    this.variants = variants.filter(({ types }) => types.length);
    this.defaultValue = variants.flatMap(({ parts }) => parts).find((part) => 'default' in part)?.default as Json;
    const types = new Set(variants.flatMap((variant) => variant.types));
    this.isNullable = types.delete('null');
    if (types.has('number')) types.delete('integer');
    this.types = [...types];
  }

  getVariants(type: JsonType): Variant[] {
    return this.#variantsByType.getOrInsertComputed(type, () =>
      this.variants.filter(({ types }) => types.includes(type)),
    );
  }

  /** The properties that any object variant declares, in the order of their declaration. */
  getProperties(): Map<string, ResolvedSchema> {
    const declarations = Map.groupBy(
      this.getVariants('object').flatMap(({ properties }) => [...properties]),
      ([name]) => name,
    );
    return new Map(
      [...declarations].map(([name, entries]) => [name, createUnion(entries.map(([, schema]) => schema))]),
    );
  }

  /** The properties that every object variant requires. */
  getRequired(): string[] {
    const [first, ...others] = this.getVariants('object');
    return [...(first?.required ?? [])].filter((name) => others.every(({ required }) => required.has(name)));
  }

  /** The schema of any element of any array variant. */
  getItems(): ResolvedSchema {
    return createUnion(this.getVariants('array').flatMap((variant) => variant.listItems()));
  }
}

function createUnion(schemas: ResolvedSchema[]): ResolvedSchema {
  return schemas.length === 1 ? schemas[0]! : new ResolvedSchema(schemas.flatMap(({ variants }) => variants));
}

function intersect(left: Conjunction[], right: Conjunction[]): Conjunction[] {
  if (left.length * right.length > MAX_VARIANTS) return left;
  return left.flatMap((leftParts) => right.map((rightParts) => [...new Set([...leftParts, ...rightParts])]));
}

/** Resolves the subschemas of one draft 2020-12 document. */
export class Resolver {
  readonly #document: JsonSchema;
  readonly #expansions = new Map<JsonSchema, Conjunction[] | 'pending'>();
  readonly #ids = new Map<unknown, number>();
  readonly #resolved = new Map<string, ResolvedSchema>();

  constructor(document: JsonSchema) {
    this.#document = document;
  }

  /** Resolves the conjunction of `schemas`. The same schemas give the same object, which lets callers detect recursion. */
  resolve(schemas: unknown[]): ResolvedSchema {
    const key = schemas.map((schema) => this.#ids.getOrInsert(schema, this.#ids.size)).join();
    return this.#resolved.getOrInsertComputed(key, () => {
      const conjunctions = schemas.map((schema) => this.#expand(schema)).reduce(intersect, [[]]);
      return new ResolvedSchema(conjunctions.map((parts) => new Variant(parts, this)));
    });
  }

  #findTarget(reference: string): unknown {
    const [base, fragment = ''] = reference.split('#') as [string, string?];
    const resource = base ? listSubschemas(this.#document).find(({ $id }) => $id === base) : this.#document;
    if (resource && /^[^/]/.test(fragment)) return listSubschemas(resource).find(({ $anchor }) => $anchor === fragment);
    const segments = fragment.split('/').slice(1).map(decodeURIComponent).map(unescapePointerSegment);
    return segments.reduce<unknown>((parent, segment) => (parent as JsonSchema | undefined)?.[segment], resource);
  }

  /** The disjunctive normal form of `schema`. */
  #expand(schema: unknown): Conjunction[] {
    if (!isObject(schema)) return schema === false ? [] : [[]];
    if (isDeepStrictEqual(schema.not, {})) return [];
    const cached = this.#expansions.get(schema);
    if (cached === 'pending') throw new Error('a $ref refers to itself without passing through a property or an item');
    if (cached) return cached;

    this.#expansions.set(schema, 'pending');
    const expandAll = (subschemas: unknown): Conjunction[][] =>
      (subschemas as unknown[]).map((subschema) => this.#expand(subschema));
    const factors = [
      ...(typeof schema.$ref === 'string' ? [this.#expand(this.#findTarget(schema.$ref))] : []),
      ...expandAll(schema.allOf ?? []),
      ...[schema.anyOf, schema.oneOf].filter(Boolean).map((branches) => expandAll(branches).flat()),
    ];
    const expansion = factors.reduce(intersect, [[schema]]);
    this.#expansions.set(schema, expansion);
    return expansion;
  }
}

export function unescapePointerSegment(segment: string): string {
  return segment.replaceAll('~1', '/').replaceAll('~0', '~');
}
