import { z } from 'zod';
import { toolName } from './capability.ts';
import {
  columnName,
  count,
  duration,
  freeFormObject,
  objectName,
  positiveInteger,
  requireDependentField,
  requireExactlyOne,
  requireUniqueNames,
  withRules,
} from './fields.ts';
import { requestParameters } from './model.ts';

export const DEFAULT_MAX_TURNS = 20;
export const DEFAULT_TOOL_OUTPUT_BYTES = 16_384;
export const DEFAULT_ARTIFACT_BYTES = 8 * 1024 * 1024;

const capabilityNames = z.array(objectName).max(8);

// These descriptions are sent to the manager model, so changing them changes cache keys.
export const helper = z.strictObject({
  name: z
    .string()
    .max(40)
    .regex(/^[a-z][-a-z0-9_]*$/, 'use lower-case letters, digits, "-" and "_"')
    .describe('The leader calls it as the tool ask_NAME.'),
  description: z.string().min(1).max(1024).describe('What the leader is told that it is good for.'),
  system: z.string().max(65_536).optional().describe("Its system prompt. It sees only this and the leader's request."),
  model: objectName.optional().describe("Its Model. Default: the leader's."),
  capabilities: capabilityNames.optional().describe('The Capabilities whose tools it may call.'),
});
export type Helper = z.output<typeof helper>;

export const artifactPath = z
  .string()
  .max(255)
  .regex(/^(\w[-\w.]*\/)*\w[-\w.]*$/, 'use a relative path of letters, digits, "-", "_" and "."')
  .describe('A path relative to /workspace.');

const files = z.strictObject({
  inputs: z
    .array(
      z.strictObject({
        path: artifactPath,
        content: z.string().max(262_144).describe("The file's content, a Liquid template."),
      }),
    )
    .max(32)
    .optional()
    .describe('Files to write to each sandbox before the first tool call.'),
  artifacts: z
    .array(
      z.strictObject({
        path: artifactPath,
        optional: z.boolean().optional().describe('The subtask may succeed without this file.'),
      }),
    )
    .max(32)
    .optional()
    .describe('Files to store after the subtask. `apwa job files` downloads them.'),
  maxArtifactBytes: positiveInteger
    .max(64 * 1024 * 1024)
    .optional()
    .describe("The maximum total size of one subtask's artifacts, in bytes. Default: 8 MiB."),
});

/**
 * The tool-related fields of a SubtaskTemplate. The planner's tool schemas include the descriptions of `helpers` and
 * `maxTurns`, so changing them changes cache keys.
 */
export const agentFields = {
  capabilities: capabilityNames.optional().describe('The Capabilities whose tools the model may call.'),
  helpers: withRules(z.array(helper).max(8), requireUniqueNames())
    .optional()
    .describe('Agents that the model may ask.'),
  maxTurns: positiveInteger.max(500).optional().describe('The most replies of an agent with tools. Default: 20.'),
  maxToolOutputBytes: positiveInteger
    .max(1_048_576)
    .optional()
    .describe("The maximum bytes of one tool's output that are sent to the model. Default: 16384."),
  tool: z
    .strictObject({
      capability: objectName.describe('The Capability that provides the tool.'),
      name: toolName.describe("The tool's name."),
      arguments: freeFormObject
        .optional()
        .describe("The tool's arguments. Each string is a constant or one whole {{ placeholder }}."),
    })
    .optional()
    .describe('Run this single tool call for each row, without a model.'),
  files: files.optional().describe('The input files and artifacts of the sandboxes.'),
};
export type AgentFields = z.output<z.ZodObject<typeof agentFields>>;

/** Lists the Capabilities for which each subtask gets one sandbox. */
export function listCapabilities({ capabilities = [], helpers = [], tool }: AgentFields): string[] {
  const helperCapabilities = helpers.flatMap((entry) => entry.capabilities ?? []);
  return [...new Set([...capabilities, ...helperCapabilities, ...(tool ? [tool.capability] : [])])];
}

export function usesTools({ capabilities, helpers, tool }: AgentFields): boolean {
  return Boolean(capabilities?.length || helpers?.length || tool);
}

const promptText = z.string().max(262_144);

const assertion = z.strictObject({
  that: z
    .string()
    .min(1)
    .max(4096)
    .describe("A Liquid condition over the row's columns and `output`, the model's output."),
  message: z.string().min(1).max(1024).describe('The feedback that the model receives when the condition is false.'),
});

const example = z.strictObject({
  input: freeFormObject.describe('The columns of an example row. They are rendered with the prompt.'),
  output: z
    .unknown()
    .refine((output) => output !== undefined, 'set output')
    .meta({ 'x-kubernetes-preserve-unknown-fields': true })
    .describe('The expected output: an object that matches output.schema, or a string if there is no schema.'),
});
export type Example = z.output<typeof example>;

export const examples = z.array(example).max(256);

const templateFields = z.strictObject({
  model: objectName.optional().describe('The Model that generates the output.'),
  fallbackModels: z
    .array(objectName)
    .max(8)
    .optional()
    .describe('Models to try in order, after an outage, a refusal, an oversized prompt or exhausted retries.'),
  parameters: requestParameters.optional().describe("Request fields, merged over each Model's parameters."),
  workflowGraph: objectName
    .optional()
    .describe('A WorkflowGraph that generates the output, with the prompt as its query.'),
  system: promptText.optional().describe('The system prompt, a Liquid template.'),
  prompt: promptText.min(1).optional().describe("The user prompt, a Liquid template over the row's columns."),
  examples: examples.optional().describe('Example rows and their outputs, sent as earlier turns of every request.'),
  attachments: z
    .array(columnName)
    .max(32)
    .optional()
    .describe(
      'Columns whose images are sent with the prompt. A cell holds an image or a list of them, and null is omitted.',
    ),
  ...agentFields,
  retries: count
    .max(20)
    .default(3)
    .describe('The maximum retries after a failed attempt. A rate limit response does not count as an attempt.'),
  timeout: duration.default('10m').describe('The timeout of one model request or tool call.'),
  output: z
    .strictObject({
      schema: freeFormObject.optional().describe('A JSON Schema for an object. Its properties become columns.'),
      assertions: z.array(assertion).max(32).optional().describe('Conditions that every output must satisfy.'),
    })
    .optional()
    .describe("The output's schema and assertions. Default: one text column named after the step."),
  cache: z
    .strictObject({
      revision: z.string().max(63).describe('Part of the cache key. Change it to request new responses.'),
    })
    .optional()
    .describe('Controls the reuse of cached responses.'),
});

export const subtaskTemplateSpec = withRules(
  templateFields,
  requireExactlyOne('model', 'workflowGraph', 'tool'),
  requireExactlyOne('prompt', 'tool'),
  requireDependentField('system', 'prompt'),
  requireDependentField('capabilities', 'model'),
  requireDependentField('helpers', 'model'),
  requireDependentField('attachments', 'model'),
  requireDependentField('fallbackModels', 'model'),
  requireDependentField('parameters', 'model'),
  requireDependentField('examples', 'model'),
);
export type SubtaskTemplateSpec = z.output<typeof subtaskTemplateSpec>;
