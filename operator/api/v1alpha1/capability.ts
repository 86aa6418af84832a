import { z } from 'zod';
import {
  duration,
  freeFormObject,
  network,
  objectName,
  positiveInteger,
  requireDependentField,
  requireExactlyOne,
  secretKeyRef,
  withRules,
} from './fields.ts';
import { baseStatus } from './status.ts';

export const MAX_TOOLS = 120;
export const toolName = z.string().min(1).max(100);
const argumentList = z.array(z.string().max(16_384)).min(1).max(64);
const quantities = z.record(z.string(), z.string().max(32));

const mcp = withRules(
  z.strictObject({
    command: argumentList
      .optional()
      .describe('The command of an MCP server on standard input and output. It starts in /workspace.'),
    port: positiveInteger
      .max(65_535)
      .optional()
      .describe("The port of a Streamable HTTP server that the image's entry point starts."),
    path: z
      .string()
      .max(256)
      .regex(/^\/\S*$/)
      .optional()
      .describe('The HTTP path of the MCP endpoint. Default: /mcp.'),
    args: argumentList.optional().describe("Arguments for the image's entry point."),
  }),
  requireExactlyOne('command', 'port'),
  requireDependentField('path', 'port'),
  requireDependentField('args', 'port'),
);

const environmentVariable = withRules(
  z.strictObject({
    name: z.string().min(1).max(253).describe("The variable's name."),
    value: z.string().max(16_384).optional().describe("The variable's value."),
    secretKeyRef: secretKeyRef
      .optional()
      .describe("The variable's value, from a Secret. Code that the tools run can read it."),
  }),
  requireExactlyOne('value', 'secretKeyRef'),
);

export const capabilitySpec = z.strictObject({
  description: z
    .string()
    .min(1)
    .max(1024)
    .describe('What the tools can do. The manager model selects Capabilities by this text.'),
  image: z.string().min(1).max(512).describe('A container image that contains an MCP server.'),
  mcp: mcp.describe('How to start and connect to the MCP server.'),
  hasBusyBox: z
    .boolean()
    .optional()
    .describe(
      "The image contains Debian's static BusyBox at /.apwa/busybox, so sandboxes need no init container. Only for mcp.command.",
    ),
  tools: z.array(toolName).min(1).max(MAX_TOOLS).optional().describe('An allowlist of tool names. Default: all tools.'),
  env: z.array(environmentVariable).max(64).optional().describe("The server's environment variables."),
  resources: z
    .strictObject({
      requests: quantities.optional().describe('Container resource requests, with each quantity in quotes.'),
      limits: quantities.optional().describe('Container resource limits, with each quantity in quotes.'),
    })
    .optional()
    .describe("The compute resources of one sandbox. Default: the chart's pods.resources.sandbox."),
  runtimeClassName: objectName.optional().describe('A RuntimeClass, such as gVisor or Kata.'),
  deadline: duration
    .default('2h')
    .describe('The maximum lifetime of a sandbox. When it expires, the subtask restarts.'),
  network: network
    .extend({ internet: z.boolean().optional().describe('Allow DNS, and TCP to public addresses.') })
    .optional()
    .describe('The destinations that a sandbox may connect to. Default: none.'),
});
export type CapabilitySpec = z.output<typeof capabilitySpec>;

export const capabilityStatus = baseStatus.extend({
  tools: z.array(z.string()).optional().describe('The names of the available tools.'),
});

export const toolSpec = z.object({ name: toolName, description: z.string().optional(), inputSchema: freeFormObject });
export type ToolSpec = z.output<typeof toolSpec>;

/** A Capability in a run's snapshot. */
export interface Capability {
  spec: CapabilitySpec;
  tools: ToolSpec[];
}
export type Capabilities = Record<string, Capability>;

export function getCapabilitySpecs(capabilities: Capabilities = {}): Record<string, CapabilitySpec> {
  return Object.fromEntries(Object.entries(capabilities).map(([name, { spec }]) => [name, spec]));
}
