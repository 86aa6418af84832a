import type { Json } from '../../common/json.ts';
import type { ResolvedSchema } from '../../json-schema/resolve.ts';

const MAX_PLACEHOLDER_DEPTH = 4;

/**
 * Builds a value that matches `schema` to replace an uncached output, so that later steps can be rendered and counted.
 */
export function buildPlaceholder(
  schema: ResolvedSchema | undefined,
  label: string,
  ancestors: ResolvedSchema[] = [],
): Json {
  const type = schema?.types[0];
  if (!schema || !type) return `<${label}>`;
  if (ancestors.includes(schema) || ancestors.length > MAX_PLACEHOLDER_DEPTH) return null;
  const value = schema.getVariants(type)[0]?.values?.find((candidate) => candidate !== null);
  if (value !== undefined) return value;
  const path = [...ancestors, schema];
  if (schema.types.includes('string')) return `<${label}>`;
  switch (type) {
    case 'object':
      return Object.fromEntries(
        schema
          .getProperties()
          .entries()
          .map(([name, property]) => [name, buildPlaceholder(property, `${name} of ${label}`, path)]),
      );
    case 'array':
      return [buildPlaceholder(schema.getItems(), label, path)].filter((item) => item !== null);
    default:
      return type === 'boolean' ? true : 0;
  }
}

/** Whether every value of `schema` is about as long as its placeholder, because it has no free text, array or map. */
export function hasFixedLength(schema: ResolvedSchema, depth: number = 0): boolean {
  return schema.variants.every(({ values, types, properties }) => {
    if (values) return true;
    if (types.includes('string') || types.includes('array') || depth > MAX_PLACEHOLDER_DEPTH) return false;
    if (!types.includes('object')) return true;
    return properties.size > 0 && properties.values().every((property) => hasFixedLength(property, depth + 1));
  });
}
