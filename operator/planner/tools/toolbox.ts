import { ValidationError } from '../../api/errors.ts';
import type { ToolCall, ToolDefinition } from '../../llm/messages.ts';
import { createPlanError, type PlanBuilder } from '../plan-builder.ts';
import { wrapUntrusted } from '../table-preview.ts';
import { MAX_RESULT_BYTES, truncateJsonText } from '../truncate.ts';
import { capabilityTools, outputTools, presetTools, stageTools } from './plan-tools.ts';
import { deriveTools, inspectTools } from './table-tools.ts';

const TOOLS = new Map(
  [...inspectTools, ...deriveTools, ...stageTools, ...capabilityTools, ...presetTools, ...outputTools].map((tool) => [
    tool.definition.function.name,
    tool,
  ]),
);

export const TOOL_DEFINITIONS: ToolDefinition[] = [...TOOLS.values()].map(({ definition }) => definition);

/** `detail` can quote a cell, so it is included only if cellValues is Shown, and is marked as untrusted. */
export function formatToolError(builder: PlanBuilder, { message, detail }: ValidationError): string {
  return detail && builder.task.cellValues === 'Shown'
    ? `${message}\n${wrapUntrusted(truncateJsonText(detail, 1000))}`
    : message;
}

function parseArguments(text: string): unknown {
  try {
    return JSON.parse(text || '{}');
  } catch (error) {
    throw createPlanError(`The arguments are not JSON: ${(error as Error).message}`);
  }
}

/** Runs one tool call. An invalid call leaves the plan unchanged, and its error is returned as the result. */
export async function callPlannerTool(
  builder: PlanBuilder,
  { name, arguments: argumentsJson }: ToolCall['function'],
): Promise<string> {
  try {
    const tool = TOOLS.get(name);
    if (!tool) throw createPlanError(`There is no tool "${name}". There are: ${[...TOOLS.keys()].join(', ')}.`);
    return truncateJsonText(await tool.run(builder, parseArguments(argumentsJson)), MAX_RESULT_BYTES);
  } catch (error) {
    if (!(error instanceof ValidationError)) throw error;
    return `Error: ${truncateJsonText(formatToolError(builder, error), MAX_RESULT_BYTES)}`;
  }
}
