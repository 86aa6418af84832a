import { z } from 'zod';
import type { ToolDefinition } from '../../llm/messages.ts';
import { createPlanError, type PlanBuilder } from '../plan-builder.ts';

export interface Tool {
  definition: ToolDefinition;
  /** Throws a ValidationError, whose message is sent to the planner, if `input` is invalid. */
  run(builder: PlanBuilder, input: unknown): Promise<string>;
}

export function parseOrThrow<S extends z.ZodType>(schema: S, input: unknown): z.output<S> {
  const result = schema.safeParse(input);
  if (result.success) return result.data;
  throw createPlanError(
    result.error.issues.map(({ path, message }) => `${z.core.toDotPath(path) || 'arguments'}: ${message}`).join('; '),
  );
}

// Bounds that only restate a type add tokens to every request, and some providers reject these keywords.
function removeTypeBounds({ jsonSchema }: { jsonSchema: Record<string, unknown> }): void {
  for (const keyword of ['propertyNames', 'minLength', 'maxLength', 'maxItems']) delete jsonSchema[keyword];
  if (jsonSchema.maximum === Number.MAX_SAFE_INTEGER) delete jsonSchema.maximum;
  if (typeof jsonSchema.additionalProperties === 'object') delete jsonSchema.additionalProperties;
}

export function defineTool<Shape extends z.ZodRawShape>(
  name: string,
  description: string,
  shape: Shape,
  run: (builder: PlanBuilder, input: z.output<z.ZodObject<Shape>>) => string | Promise<string>,
): Tool {
  const schema = z.strictObject(shape);
  const { $schema: _, ...parameters } = z.toJSONSchema(schema, { io: 'input', override: removeTypeBounds });
  return {
    definition: { type: 'function', function: { name, description, parameters } },
    async run(builder, input) {
      // Many models fill every optional field with null.
      const args = z.record(z.string(), z.unknown()).safeParse(input).data;
      const nonNullArgs = args && Object.fromEntries(Object.entries(args).filter(([, value]) => value !== null));
      return run(builder, parseOrThrow(schema, nonNullArgs ?? input));
    },
  };
}

/** A name that needs no quotes in SQL, and that an exported template can be named after. */
export const tableNameSchema = z
  .string()
  .max(40)
  .regex(/^[a-z]([a-z0-9_]*[a-z0-9])?$/, 'use lower-case letters, digits and "_", starting with a letter');

export const nameListSchema = z.array(z.string()).min(1).max(200);
