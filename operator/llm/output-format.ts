import type { ModelSpec } from '../api/v1alpha1/model.ts';
import type { JsonSchema } from '../common/json.ts';
import { buildStrictSchema, getRecordValueSchema } from '../json-schema/strict.ts';
import type { Message } from './messages.ts';
import type { RequestSettings } from './protocol.ts';

/** The end of a system message that states `schema`. It is part of cache keys, whether or not it is sent. */
export function formatSchemaStatement(schema: JsonSchema): string {
  return ` Its JSON Schema: ${JSON.stringify(schema)}`;
}

interface StrictForm {
  schema: JsonSchema | undefined;
  /** The statement that `schema` makes redundant. Undefined if the strict form lacks a constraint or a description. */
  redundantStatement: string | undefined;
}

const strictForms = new WeakMap<JsonSchema, StrictForm>();

/** Whether `strictText`, the JSON of the strict form, tells the model everything that `schema` does. */
function isCoveredBy(schema: unknown, strictText: string): boolean {
  const includesValue = (value: unknown): boolean => value === null || strictText.includes(JSON.stringify(value));
  const coversAll = (schemas: unknown): boolean =>
    Object.values(schemas as object).every((subschema) => isCoveredBy(subschema, strictText));
  return Object.entries(schema as object).every(([keyword, value]) => {
    if (['properties', '$defs', 'definitions', 'anyOf'].includes(keyword)) return coversAll(value);
    if (keyword === 'items') return isCoveredBy(value, strictText);
    if (keyword === 'enum') return (value as unknown[]).every(includesValue);
    if (keyword === 'const' || keyword === 'description') return includesValue(value);
    return ['type', 'required', 'additionalProperties', '$ref', '$schema'].includes(keyword);
  });
}

function getStrictForm(schema: JsonSchema): StrictForm {
  return strictForms.getOrInsertComputed(schema, () => {
    const strictSchema = buildStrictSchema(schema);
    // The system message of a pack states the schema of one row.
    const statedSchema = getRecordValueSchema(schema) ?? schema;
    const isComplete = strictSchema && isCoveredBy(statedSchema, JSON.stringify(strictSchema));
    return { schema: strictSchema, redundantStatement: isComplete ? formatSchemaStatement(statedSchema) : undefined };
  });
}

export function getOutputFormat(
  schema: JsonSchema,
  mode: ModelSpec['structuredOutput'],
): RequestSettings['outputFormat'] {
  if (mode === 'Prompt') return undefined;
  // Some providers reject both `strict: false` and `json_object`, so without a strict form only the prompt has the schema.
  return mode === 'JSON' ? 'json' : getStrictForm(schema).schema;
}

/** For an endpoint that shows the strict form of `schema` to the model. */
export function omitSchemaStatement(messages: Message[], schema: JsonSchema): Message[] {
  const statement = getStrictForm(schema).redundantStatement;
  if (!statement) return messages;
  return messages.map((message) =>
    message.role === 'system' && message.content.endsWith(statement)
      ? { ...message, content: message.content.slice(0, -statement.length) }
      : message,
  );
}
