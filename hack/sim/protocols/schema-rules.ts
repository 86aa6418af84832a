// The subsets of JSON Schema that the providers accept for constrained decoding, from their structured output guides.
type SchemaNode = Record<string, unknown>;
type Check = (node: SchemaNode) => string | undefined;

const OPENAI_UNSUPPORTED = 'oneOf allOf not if then else dependentRequired dependentSchemas uniqueItems'.split(' ');
const ANTHROPIC_UNSUPPORTED =
  'oneOf not minimum maximum exclusiveMinimum exclusiveMaximum multipleOf minLength maxLength maxItems uniqueItems'.split(
    ' ',
  );

function findViolation(node: SchemaNode, check: Check): string | undefined {
  const children = [
    ...['properties', '$defs', 'definitions'].flatMap((keyword) => Object.values(node[keyword] ?? {})),
    ...['anyOf', 'allOf', 'items'].flatMap((keyword) => node[keyword] ?? []),
  ] as SchemaNode[];
  return (
    check(node) ??
    children
      .values()
      .map((child) => findViolation(child, check))
      .find(Boolean)
  );
}

function checkKeywords(node: SchemaNode, root: SchemaNode, unsupported: string[]): string | undefined {
  const keyword = unsupported.find((name) => name in node);
  if (keyword) return `'${keyword}' is not supported`;
  if ([node.type].flat().includes('object') && node.additionalProperties !== false) {
    return "'additionalProperties' is required to be supplied and to be false";
  }
  if (typeof node.$ref !== 'string') return undefined;
  const [anchor, ...keys] = node.$ref.split('/');
  const target = keys.reduce<SchemaNode | undefined>((parent, key) => parent?.[key] as SchemaNode | undefined, root);
  return anchor === '#' && target ? undefined : `reference '${node.$ref}' was not found in the schema`;
}

export function findOpenAiSchemaViolation(root: SchemaNode): string | undefined {
  if (root.type !== 'object') return `schema must be a JSON Schema of 'type: "object"'`;
  return findViolation(root, (node) => {
    const required = (node.required ?? []) as string[];
    const optional = Object.keys(node.properties ?? {}).find((name) => !required.includes(name));
    if (optional) return `'required' must include every key in properties. Missing '${optional}'`;
    return checkKeywords(node, root, OPENAI_UNSUPPORTED);
  });
}

export function findAnthropicSchemaViolation(root: SchemaNode): string | undefined {
  return findViolation(root, (node) => {
    if (Number(node.minItems) > 1) return "'minItems' values other than 0 or 1 are not supported";
    if (node.$ref === '#') return 'recursive schemas are not supported';
    return checkKeywords(node, root, ANTHROPIC_UNSUPPORTED);
  });
}
