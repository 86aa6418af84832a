import type { Json, Row } from '../common/json.ts';
import { getJsonType, isObject, type ResolvedSchema, type Variant } from './resolve.ts';

/** Object keys, with `[]` for an array element and `*` for a key that the schema does not declare. */
export type FieldPath = string[];

/** `variants` are the branches that fit `object` best, and there is at least one. */
type ObjectVisitor = (object: Row, variants: Variant[], path: FieldPath) => void;

function fitsShallowly(value: Json, schema: ResolvedSchema): boolean {
  const variants = schema.getVariants(getJsonType(value));
  return variants.some(({ values }) => !values || typeof value === 'object' || values.includes(value));
}

function fitsObject(object: Row, { required, properties }: Variant): boolean {
  return (
    required.values().every((name) => Object.hasOwn(object, name)) &&
    Object.entries(object).every(([name, value]) => {
      const property = properties.get(name);
      return !property || (value === null && !required.has(name)) || fitsShallowly(value, property);
    })
  );
}

/** The branches of a union that fit `object` and declare the most of its keys. */
function selectVariants(object: Row, schema: ResolvedSchema): Variant[] {
  const variants = schema.getVariants('object');
  if (variants.length < 2) return variants;
  const candidates = variants.filter((variant) => fitsObject(object, variant));
  const keyCounts = candidates.map(({ properties }) => Object.keys(object).filter((key) => properties.has(key)).length);
  const maxKeyCount = Math.max(...keyCounts);
  return candidates.filter((_, index) => keyCounts[index] === maxKeyCount);
}

/** Visits each object in `value` that the schema describes, children first, so that added defaults are not visited. */
function visitObjects(value: Json, schema: ResolvedSchema, visit: ObjectVisitor, path: FieldPath = []): void {
  const visitChild = (child: Json, childSchema: ResolvedSchema | undefined, segment: string): void => {
    if (childSchema) visitObjects(child, childSchema, visit, [...path, segment]);
  };
  if (Array.isArray(value)) {
    const variants = schema.getVariants('array');
    const anyItem = variants.length === 1 ? undefined : schema.getItems();
    value.forEach((item, index) => {
      if (typeof item === 'object') visitChild(item, anyItem ?? variants[0]!.getItem(index), '[]');
    });
  } else if (isObject(value)) {
    const object = value as Row;
    const variants = selectVariants(object, schema);
    if (!variants[0]) return;
    for (const [name, child] of Object.entries(object)) {
      if (typeof child !== 'object') continue;
      const property = variants[0].properties.get(name);
      visitChild(child, property ?? variants[0].additionalProperties, property ? name : '*');
    }
    visit(object, variants, path);
  }
}

function deleteNulls(object: Row, variants: Variant[]): void {
  for (const [name, value] of Object.entries(object)) {
    const meansOmitted = ({ required, properties }: Variant): boolean =>
      !required.has(name) && properties.get(name)?.isNullable === false;
    if (value === null && variants.every(meansOmitted)) delete object[name];
  }
}

/** Deletes, in place, each null in an optional field that is not nullable. Strict mode has no other way to omit one. */
export function deleteOptionalNulls(value: Json, schema: ResolvedSchema): void {
  visitObjects(value, schema, deleteNulls);
}

/** Gives each omitted field its `default`, in place. The nulls that `deleteOptionalNulls` deletes count as omitted. */
export function applyDefaults(value: Json, schema: ResolvedSchema): void {
  visitObjects(value, schema, (object, variants) => {
    deleteNulls(object, variants);
    for (const [name, { defaultValue }] of variants[0]!.properties) {
      if (defaultValue === undefined || Object.hasOwn(object, name)) continue;
      // Assignment would treat "__proto__" as the prototype.
      Object.defineProperty(object, name, {
        value: defaultValue,
        enumerable: true,
        writable: true,
        configurable: true,
      });
    }
  });
}

export interface UnknownKeys {
  path: FieldPath;
  /** Keys of the value, so they can hold data. */
  unknownKeys: string[];
  /** The declared properties that were expected instead. */
  expectedKeys: string[];
}

function foldKey(key: string): string {
  return key.toLowerCase().replace(/[\s_-]/g, '');
}

function findMissingKeys(object: Row, { properties, parts }: Variant, path: FieldPath): string[] {
  const keys = Object.keys(object);
  const unknownKeys = keys.filter((key) => !properties.has(key));
  if (!unknownKeys.length) return [];
  // Only the root and the elements of its arrays become rows, which lose their undeclared keys.
  const canBeRow = !path.length || (path.length === 2 && path[1] === '[]');
  const isMap = parts.some(({ patternProperties, additionalProperties: extra }) =>
    canBeRow ? patternProperties || (isObject(extra) && Object.keys(extra).length) : patternProperties || extra,
  );
  if (isMap) return [];
  const missingKeys = [...properties.keys()].filter((name) => !Object.hasOwn(object, name));
  if (unknownKeys.length === keys.length) return missingKeys;
  const foldedKeys = new Set(unknownKeys.map(foldKey));
  return missingKeys.filter((name) => foldedKeys.has(foldKey(name)));
}

/**
 * Finds an object that is valid only because its fields are optional: it has only undeclared keys, or a declared key in
 * another spelling. Its fields would silently become nulls and defaults.
 */
export function findUnknownKeys(value: Json, schema: ResolvedSchema): UnknownKeys | undefined {
  let result: UnknownKeys | undefined;
  visitObjects(value, schema, (object, variants, path) => {
    if (result || !variants.every((variant) => findMissingKeys(object, variant, path).length)) return;
    const unknownKeys = Object.keys(object).filter((key) => !variants[0]!.properties.has(key));
    result = { path, unknownKeys, expectedKeys: findMissingKeys(object, variants[0]!, path) };
  });
  return result;
}
