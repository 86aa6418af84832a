import type { JsonSchema } from '../common/json.ts';
import { convertToDraft2020 } from './dialect.ts';
import { isObject, type JsonType, listSubschemas, type ResolvedSchema, Resolver, type Variant } from './resolve.ts';

// OpenAI's limits for a strict schema.
const MAX_DEPTH = 10;
const MAX_PROPERTIES = 5000;
const MAX_ENUM_VALUES = 1000;
const MAX_CHARACTERS = 120_000;
const LARGE_ENUM = { valueCount: 250, maxCharacters: 15_000 };

/** The schema allows values that strict mode cannot express. */
class NotStrictError extends Error {}

/** Whether the variant allows keys that `properties` does not list, on purpose. */
function hasUndeclaredKeys({ parts, properties, required }: Variant): boolean {
  const conditionals = parts
    .flatMap((part) => [part.then, part.else, ...Object.values(part.dependentSchemas ?? part.dependencies ?? {})])
    .filter(isObject)
    .flatMap(listSubschemas);
  const names = [
    ...required,
    ...parts.flatMap((part) => Object.values(part.dependentRequired ?? part.dependencies ?? {}).filter(Array.isArray)),
    ...conditionals.flatMap((part) => [...Object.keys(part.properties ?? {}), ...((part.required ?? []) as string[])]),
  ].flat() as string[];
  return (
    !properties.size ||
    names.some((name) => !properties.has(name)) ||
    conditionals.some(({ $ref }) => $ref) ||
    parts.some((part) => part.additionalProperties || part.patternProperties || part.unevaluatedProperties)
  );
}

function createUnion(branches: JsonSchema[]): JsonSchema {
  const distinct = [...new Map(branches.map((branch) => [JSON.stringify(branch), branch])).values()];
  if (!distinct.length) throw new NotStrictError();
  return distinct.length === 1 ? distinct[0]! : { anyOf: distinct };
}

class StrictSchemaBuilder {
  #propertyCount: number;
  #enumValueCount = 0;
  #branchCount = 0;

  /** `outerPropertyCount` is the number of properties in an enclosing schema, which count toward the same limit. */
  constructor(outerPropertyCount: number = 0) {
    this.#propertyCount = outerPropertyCount;
  }

  /** The depth limit also ends a recursive schema, which not every provider accepts. */
  build(schema: ResolvedSchema, depth: number, addNull: boolean = false): JsonSchema {
    const branches = schema.variants.flatMap((variant) =>
      variant.types
        .filter((type) => type !== 'null' && !(type === 'integer' && variant.types.includes('number')))
        .map((type) => this.#buildBranch(variant, type, depth)),
    );
    const description = schema.variants[0]?.parts.find((part) => part.description)?.description;
    const nullBranches = addNull || schema.isNullable ? [{ type: 'null' }] : [];
    return { ...createUnion([...branches, ...nullBranches]), ...(description ? { description } : {}) };
  }

  #buildBranch(variant: Variant, type: JsonType, depth: number): JsonSchema {
    // Inlining shared definitions can grow exponentially, so this limit applies before the schema is complete.
    if (++this.#branchCount * '{"type":""}'.length > MAX_CHARACTERS) throw new NotStrictError();
    if (type !== 'object' && type !== 'array') return this.#buildScalar(variant, type);
    if (depth >= MAX_DEPTH) throw new NotStrictError();
    if (type === 'object') return this.#buildObject(variant, depth);
    const items = variant.listItems().filter(({ variants }) => variants.length);
    const branches = items.map((item) => this.build(item, depth + 1));
    return { type, items: createUnion(branches.flatMap((branch) => (branch.anyOf as JsonSchema[]) ?? branch)) };
  }

  #buildScalar({ values }: Variant, type: JsonType): JsonSchema {
    if (!values || type === 'boolean') return { type };
    const enumValues = values.filter((value) => typeof value === (type === 'integer' ? 'number' : type));
    this.#enumValueCount += enumValues.length;
    const isTooLong =
      enumValues.length > LARGE_ENUM.valueCount && JSON.stringify(enumValues).length > LARGE_ENUM.maxCharacters;
    return isTooLong || this.#enumValueCount > MAX_ENUM_VALUES ? { type } : { type, enum: enumValues };
  }

  #buildObject(variant: Variant, depth: number): JsonSchema {
    this.#propertyCount += variant.properties.size;
    if (this.#propertyCount > MAX_PROPERTIES || hasUndeclaredKeys(variant)) throw new NotStrictError();
    const entries = [...variant.properties].map(([name, property]) => {
      // A union's discriminator has one value, which is also its default. A null there would fit every branch.
      const isDiscriminator =
        property.defaultValue != null && property.variants.length === 1 && property.variants[0]!.values?.length === 1;
      return [name, this.build(property, depth + 1, !variant.required.has(name) && !isDiscriminator)];
    });
    return {
      type: 'object',
      properties: Object.fromEntries(entries),
      required: [...variant.properties.keys()],
      additionalProperties: false,
    };
  }
}

function tryBuildStrict(build: () => JsonSchema): JsonSchema | undefined {
  try {
    const strictSchema = build();
    const isAccepted = strictSchema.type === 'object' && JSON.stringify(strictSchema).length <= MAX_CHARACTERS;
    return isAccepted ? strictSchema : undefined;
  } catch (error) {
    if (error instanceof NotStrictError) return undefined;
    throw error;
  }
}

function resolveDocument(schema: JsonSchema): ResolvedSchema {
  const document = convertToDraft2020(schema);
  return new Resolver(document).resolve([document]);
}

const valueSchemas = new WeakMap<JsonSchema, JsonSchema>();

/** If `schema` is a result of `buildStrictRecordSchema`, the `valueSchema` that it was built from. */
export function getRecordValueSchema(schema: JsonSchema): JsonSchema | undefined {
  return valueSchemas.get(schema);
}

/**
 * Reduces `schema` to the subset that strict modes share: types, enums, closed objects, arrays and `anyOf`. An optional
 * field becomes required and nullable. Other constraints are dropped, and are checked locally.
 * Returns undefined for a map, a value of any type, recursion, a union at the root, or a schema over the limits.
 */
export function buildStrictSchema(schema: JsonSchema): JsonSchema | undefined {
  // Its references must not be inlined.
  if (valueSchemas.has(schema)) return schema;
  return tryBuildStrict(() => new StrictSchemaBuilder().build(resolveDocument(schema), 0));
}

/**
 * The strict schema of an object with a `valueSchema` under each of `keys`. The value is defined once, because a copy
 * per key would multiply its tokens and its share of the providers' limits.
 */
export function buildStrictRecordSchema(keys: string[], valueSchema: JsonSchema): JsonSchema | undefined {
  const recordSchema = tryBuildStrict(() => ({
    type: 'object',
    properties: Object.fromEntries(keys.map((key) => [key, { $ref: '#/$defs/row' }])),
    required: keys,
    additionalProperties: false,
    $defs: { row: new StrictSchemaBuilder(keys.length).build(resolveDocument(valueSchema), 1) },
  }));
  if (recordSchema) valueSchemas.set(recordSchema, valueSchema);
  return recordSchema;
}
