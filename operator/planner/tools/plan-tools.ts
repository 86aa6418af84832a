import { z } from 'zod';
import { freeFormObject } from '../../api/v1alpha1/fields.ts';
import {
  contract as contractSchema,
  listWorkerModels,
  type Output,
  type Step,
  step as stepSchema,
} from '../../api/v1alpha1/job.ts';
import { agentFields, listCapabilities, subtaskTemplateSpec } from '../../api/v1alpha1/template.ts';
import { CONTRACT_TABLE_NAME } from '../../engine/snapshot.ts';
import { Schema } from '../../json-schema/schema.ts';
import { listReferencedTables } from '../../tables/query-syntax.ts';
import { createPlanError, type PlanBuilder } from '../plan-builder.ts';
import { getUserContract, PATTERNS } from '../plan.ts';
import { formatColumnList, formatTableStatus } from '../table-preview.ts';
import { MAX_RESULT_BYTES, truncateJsonText, truncateLines } from '../truncate.ts';
import { costFields, getCostOptions } from './cost-options.ts';
import { skipFailedSchema } from './table-tools.ts';
import { defineTool, nameListSchema, parseOrThrow, tableNameSchema } from './tool.ts';

const assertionSchema = z.strictObject({
  that: z
    .string()
    .describe(
      'A Liquid condition over the columns and `output`, such as "output.sources.size > 0". Put parentheses around mixed and/or.',
    ),
  message: z.string().describe('What the worker is told when it is false.'),
});

// Guidance goes here and not in the system prompt: messages are part of a stored call's key, and tool definitions are not.
const subtaskFields = {
  name: tableNameSchema.describe(
    'Also the name of the result table. Using a name again replaces that subtask. If others read it, keep the columns that they use, or drop_table it first and stage them again.',
  ),
  prompt: z
    .string()
    .describe(
      'A Liquid template, not Jinja: {{ text | default: "none" }}. A column name with a space: {{ ["First name"] }}, or {{ row["First name"] }} in a loop.',
    ),
  system: z.string().optional().describe('Instructions that are the same for every row.'),
  output_schema: freeFormObject
    .optional()
    .describe(
      'A JSON Schema of type object. Its properties become columns. Without it: one text column, named after the subtask.',
    ),
  explode: z
    .string()
    .optional()
    .describe("An array property. The result has a row per element, with the element's properties as columns."),
  as: z.string().optional().describe('Put the whole answer in this one column.'),
  assertions: z.array(assertionSchema).optional(),
  replicas: z.int().min(2).optional().describe('Independent attempts, numbered in the column `replica`.'),
  examples: z
    .array(z.strictObject({ input: freeFormObject, output: z.union([freeFormObject, z.string()]) }))
    .optional()
    .describe(
      'Shown to every worker as earlier turns. `input` has the columns that the prompt reads. `output` matches output_schema, or is text without one. Use a few where the format or a boundary between labels is hard to describe.',
    ),
  parameters: z
    .strictObject({ temperature: z.number().min(0).max(2).optional(), max_tokens: z.int().min(1).optional() })
    .optional()
    .describe(
      "Overrides the model's own. Leave it out unless the task asks for it, or answers were Truncated: some models reject a temperature, and reasoning counts toward max_tokens.",
    ),
  model: z.string().optional().describe('Default: the first worker model.'),
  preset: z.string().optional().describe('Run each subtask as the agent of this preset.'),
};

function requireModel(builder: PlanBuilder, model: string | undefined): void {
  const workerModels = listWorkerModels(builder.task);
  if (model && !workerModels.includes(model))
    throw createPlanError(`The job does not list the model "${model}". Use one of: ${workerModels.join(', ')}.`);
}

async function stageSubtask(
  builder: PlanBuilder,
  input: z.output<z.ZodObject<typeof subtaskFields>>,
  stepFields: Partial<Step>,
  combinePrompt?: string,
): Promise<string> {
  const { name, prompt, output_schema: schema, assertions, explode, as, replicas } = input;
  const { name: presetName, ...preset } =
    builder.plan.presets.find((candidate) => candidate.name === input.preset) ?? {};
  if (input.preset && !presetName)
    throw createPlanError(`There is no preset "${input.preset}". Make it with create_agent_preset.`);
  requireModel(builder, input.model);
  const agent: Partial<z.input<typeof subtaskTemplateSpec>> = preset;
  const model = input.model ?? agent.model ?? listWorkerModels(builder.task)[0]!;
  const system = [agent.system, input.system].filter(Boolean).join('\n\n') || undefined;
  const template = parseOrThrow(subtaskTemplateSpec, {
    ...agent,
    model,
    system,
    prompt,
    output: { schema, assertions },
    ...(input.examples && { examples: input.examples }),
    ...(input.parameters && { parameters: input.parameters }),
  });
  // Within a plan a template has its step's name, which need not be a valid name for an object.
  const step = parseOrThrow(stepSchema, { name, template: 'own', explode, as, replicas, ...stepFields });
  const templates = { [name]: template };
  if (combinePrompt !== undefined) {
    if (!step.oversize) throw createPlanError('combine_prompt needs tree.');
    // No step's name has a dot.
    step.combineTemplate = `${name}.combine`;
    templates[step.combineTemplate] = parseOrThrow(subtaskTemplateSpec, {
      ...template,
      prompt: combinePrompt,
      examples: undefined,
      output: { schema },
    });
  }
  await builder.stageStep({ ...step, template: name }, templates);
  return `${formatTableStatus(builder, name)}\nIt will have the columns: ${formatColumnList(await builder.getColumns(name))}`;
}

export const stageTools = [
  defineTool(
    'stage_dataset_subtask',
    'Stages one subtask per row of a table: the prompt sees the columns, as in {{ text }}, and the result keeps them. With group_by, one per group: the prompt sees the keys and `rows`, and the result keeps only the keys. The table may itself be staged.',
    {
      ...subtaskFields,
      table: z.string(),
      group_by: z.array(z.string()).optional().describe('Key columns. [] makes the whole table one group.'),
      tree: z
        .boolean()
        .optional()
        .describe(
          'Reduce a group that exceeds the context window in parts. Without combine_prompt, the prompt must then read only fields of its own output.',
        ),
      combine_prompt: z
        .string()
        .optional()
        .describe("For a tree: the prompt that merges the parts' outputs, which it loops over as `rows`."),
      skip_failed: skipFailedSchema,
      ...costFields,
    },
    (builder, { table, group_by, tree, combine_prompt, skip_failed, optimize, rows_per_request, ...input }) => {
      const stepFields = {
        ...getCostOptions(builder, { optimize, rows_per_request }),
        forEach: table,
        groupBy: group_by,
        oversize: tree ? 'Tree' : undefined,
        failedInputs: skip_failed ? 'Skip' : undefined,
      } as const;
      if (!group_by && !/\{[{%]/.test(input.prompt + (input.system ?? ''))) {
        throw createPlanError(
          'The prompt shows no column, so every row would get the same one. Add a placeholder such as {{ text }}.',
        );
      }
      return stageSubtask(builder, input, stepFields, combine_prompt);
    },
  ),
  defineTool(
    'stage_single_subtask',
    'Stages one subtask. With `table`, its prompt can loop over all of that table as `rows`.',
    { ...subtaskFields, table: z.string().optional() },
    (builder, { table, ...input }) => stageSubtask(builder, input, table ? { forEach: table, groupBy: [] } : {}),
  ),
  defineTool(
    'redo_failing_rows',
    'Adds an assertion to a subtask that has run. Only the rows whose answers break it are asked again, with the message; all others keep their answers. Prefer this to staging it anew, which pays for every row again.',
    { name: z.string(), ...assertionSchema.shape },
    async (builder, { name, that, message }) => {
      const step = builder.findStep(name);
      if (!step?.template)
        throw createPlanError(`There is no subtask "${name}". There are: ${builder.listSubtaskNames().join(', ')}.`);
      const template = builder.plan.templates[name]!;
      const assertions = [...(template.output?.assertions ?? []), { that, message }];
      await builder.stageStep(step, {
        [name]: parseOrThrow(subtaskTemplateSpec, { ...template, output: { ...template.output, assertions } }),
      });
      return `The rows of ${name} that break it are redone when this round is delegated.`;
    },
  ),
];

function requireCapabilities({ task }: PlanBuilder, names: string[] = []): void {
  const unlisted = names.find((name) => !task.capabilities?.includes(name));
  if (unlisted === undefined) return;
  throw createPlanError(
    `The job does not list the capability "${unlisted}". It lists: ${task.capabilities?.join(', ') || 'none'}.`,
  );
}

/** A line for each Capability that the task lists. */
export function formatCapabilities({ task, spec }: PlanBuilder, maxBytes: number): string {
  const names = task.capabilities ?? [];
  const lines = names.map((name) => {
    const { spec: capability, tools } = spec.capabilities![name]!;
    const networkAccess = capability.network?.internet
      ? 'the internet'
      : capability.network?.egress?.length
        ? 'chosen hosts'
        : 'no network';
    const line = `${name}: ${capability.description} Reaches ${networkAccess}. Tools: ${tools.map((toolSpec) => toolSpec.name).join(', ')}.`;
    return truncateJsonText(line, Math.max(160, maxBytes / names.length - 40));
  });
  return truncateLines(lines, maxBytes, (omittedCount) => `(${omittedCount} more)`);
}

export const capabilityTools = [
  defineTool(
    'list_capabilities',
    'Lists the tool servers that workers can be given or, with a name, the tools of one.',
    { name: z.string().optional() },
    (builder, { name }) => {
      if (!name) return formatCapabilities(builder, MAX_RESULT_BYTES - 100) || 'None.';
      requireCapabilities(builder, [name]);
      const lines = builder.spec.capabilities![name]!.tools.map((toolSpec) =>
        truncateJsonText(`${toolSpec.name}: ${toolSpec.description ?? ''}`, 240),
      );
      return truncateLines(lines, MAX_RESULT_BYTES - 100, (omittedCount) => `(${omittedCount} more)`);
    },
  ),
];

export const presetTools = [
  defineTool(
    'create_agent_preset',
    'Defines a worker for subtasks to name: its instructions, tools and helpers.',
    {
      name: tableNameSchema,
      system: z.string(),
      model: z.string().optional(),
      capabilities: z.array(z.string()).optional(),
      helpers: agentFields.helpers,
      max_turns: agentFields.maxTurns,
    },
    (builder, { max_turns: maxTurns, ...args }) => {
      const preset = { ...args, maxTurns };
      for (const { model } of [preset, ...(preset.helpers ?? [])]) requireModel(builder, model);
      requireCapabilities(builder, listCapabilities(preset));
      builder.plan = {
        ...builder.plan,
        presets: [...builder.plan.presets.filter(({ name }) => name !== preset.name), preset],
      };
      return `Made the preset ${preset.name}.`;
    },
  ),
  defineTool('list_agent_presets', 'Lists the presets that you have made.', {}, ({ plan }) => {
    const lines = plan.presets.map((preset) => truncateJsonText(JSON.stringify(preset), 600));
    return truncateLines(lines, MAX_RESULT_BYTES - 100, (omittedCount) => `(${omittedCount} more)`) || 'None.';
  }),
];

function getOutput({ spec }: PlanBuilder, name: string): Output {
  const output = spec.outputs.find((candidate) => candidate.name === name);
  if (output) return output;
  throw createPlanError(
    `The job has no output "${name}". It has: ${spec.outputs.map((other) => other.name).join(', ')}.`,
  );
}

export const outputTools = [
  defineTool(
    'set_plan',
    'Stores your plan. You are shown it in every later round.',
    {
      pattern: z.enum(PATTERNS),
      partition: z.string().max(1000).describe('What one subtask gets, and why the subtasks are independent.'),
      stages: z.array(z.string().max(300)).max(16),
    },
    (builder, strategy) => {
      builder.plan = { ...builder.plan, strategy };
      return 'Stored.';
    },
  ),
  defineTool(
    'set_output_contract',
    'For an output that has no contract from the user: says what code must find true of it before the job is done.',
    {
      output: z.string(),
      rows: z
        .int()
        .min(0)
        .optional()
        .describe('An exact count. Prefer rows_match, which still holds when the input grows.'),
      rows_match: z.string().optional().describe('As many rows as this table.'),
      unique: nameListSchema.optional(),
      schema: freeFormObject.optional().describe('A JSON Schema for each row.'),
      checks: z
        .array(z.strictObject({ name: z.string(), sql: z.string() }))
        .optional()
        .describe('SELECTs over `output` and other tables, staged ones included. Any row returned is a violation.'),
    },
    async (builder, { output, rows_match, ...rules }) => {
      if (getUserContract(getOutput(builder, output)))
        throw createPlanError(`The user's contract for "${output}" cannot be changed. Meet it.`);
      const contract = parseOrThrow(contractSchema, rows_match ? { ...rules, rowsMatch: rows_match } : rules);
      if (!contract.checks?.length) delete contract.checks;
      if (!Object.keys(contract).length) throw createPlanError('Give at least one rule.');
      if (contract.schema) new Schema(contract.schema, 'schema').findMismatch({});
      const referencedNames = (
        await Promise.all((contract.checks ?? []).map(({ sql }) => listReferencedTables(sql)))
      ).flat();
      for (const name of [...referencedNames, rows_match ?? CONTRACT_TABLE_NAME].map((tableName) =>
        tableName.toLowerCase(),
      )) {
        // A contract may come before the tables that it names, but it must not reach one that the task does not list.
        if (Object.hasOwn(builder.spec.tables, name)) builder.requireTableName(name);
      }
      await builder.setPlan({ ...builder.plan, contracts: { ...builder.plan.contracts, [output]: contract } });
      return 'Stored.';
    },
  ),
  defineTool(
    'publish_output',
    'Names the table that becomes an output. It may be staged. It is published only after all has run and its contract holds.',
    { output: z.string(), from: z.string(), columns: nameListSchema.optional().describe('Only these. Default: all.') },
    async (builder, { output, from, columns }) => {
      getOutput(builder, output);
      builder.requireTableName(from);
      if (!builder.findStep(from))
        throw createPlanError(`"${from}" is an input. An output comes from a table or subtask that you made.`);
      await builder.setPlan({ ...builder.plan, sources: { ...builder.plan.sources, [output]: { from, columns } } });
      return builder.isFinal
        ? 'Every output now has a source. End the round, and the plan is checked and run.'
        : 'Stored.';
    },
  ),
];
