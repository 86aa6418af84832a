import { listWorkerModels } from '../api/v1alpha1/job.ts';
import { isEmbeddingModel, DEFAULT_MAX_OUTPUT_TOKENS, getMaxOutputTokens } from '../llm/messages.ts';
import type { Round } from './checkpoint.ts';
import type { PlanBuilder } from './plan-builder.ts';
import { getUserContract, listPlanOutputs } from './plan.ts';
import { formatTableMetadata, formatTableStatus, previewRows } from './table-preview.ts';
import { formatCostOptions } from './tools/cost-options.ts';
import { formatCapabilities } from './tools/plan-tools.ts';
import { truncateJsonText, truncateLines } from './truncate.ts';

const MAX_DESCRIBED_INPUTS = 6;
const MAX_HISTORY_ROUNDS = 3;
// The byte limit of each section, which together bound the prompt.
const SECTION_BYTES = {
  task: 20_000,
  inputs: 7200,
  outputs: 6000,
  models: 2000,
  registry: 3000,
  steps: 4000,
  outcome: 6000,
};

const formatOmittedCount = (omittedCount: number): string => `(${omittedCount} more)`;

export function formatSection(title: string, body: string): string {
  return body && `# ${title}\n${body}`;
}

async function formatInputs(builder: PlanBuilder): Promise<string> {
  const names = Object.keys(builder.inputs);
  const describedNames = names.slice(0, MAX_DESCRIBED_INPUTS);
  const maxBytes = SECTION_BYTES.inputs / Math.max(2, describedNames.length) / 2;
  const parts: string[] = [];
  for (const name of describedNames) {
    parts.push(
      await formatTableMetadata(builder, name, maxBytes),
      await previewRows(builder, builder.getTable(name), { limit: 2, maxBytes }),
    );
  }
  if (names.length > describedNames.length) parts.push(`(${names.length - describedNames.length} more: list_tables)`);
  return parts.join('\n') || 'None.';
}

function formatOutputs({ spec, plan }: PlanBuilder): string {
  const lines = spec.outputs.map((output) => {
    const [userContract, plannerContract] = [getUserContract(output), plan.contracts[output.name]];
    const source = listPlanOutputs({ outputs: [output] }, plan)[0];
    return [
      output.name,
      output.columns && `columns ${JSON.stringify(output.columns)}`,
      userContract
        ? `the user's contract ${JSON.stringify(userContract)}`
        : plannerContract
          ? `the manager's contract ${JSON.stringify(plannerContract)}`
          : 'no contract yet',
      source
        ? `from ${source.from}, ${source.columns ? JSON.stringify(source.columns) : 'all columns'}`
        : 'no source yet',
    ]
      .filter(Boolean)
      .join('; ');
  });
  return truncateLines(lines, SECTION_BYTES.outputs, formatOmittedCount);
}

function formatModels({ spec, task }: PlanBuilder): string {
  const lines = listWorkerModels(task).map((name) => {
    const model = spec.models[name]!;
    const contextWindow = model.contextWindow
      ? `context window ${model.contextWindow}`
      : 'context window not stated (assume 32000)';
    const price = model.pricing ? `; ${model.pricing.input} in and ${model.pricing.output} out per million tokens` : '';
    if (isEmbeddingModel(model))
      return `${name}: ${model.model}; embeddings only: a subtask with just a prompt gives a vector column for create_match_table or create_cluster_table; ${contextWindow}${price}`;
    return `${name}: ${model.model}; ${contextWindow}; answers up to ${getMaxOutputTokens(model) ?? DEFAULT_MAX_OUTPUT_TOKENS} tokens${price}`;
  });
  return [
    truncateLines(lines, SECTION_BYTES.models, formatOmittedCount),
    `Subtasks that may fail: ${spec.tolerateFailures}.`,
    ...formatCostOptions(task),
  ].join('\n');
}

function formatHistory(rounds: Round[]): string {
  const recentRounds = rounds.slice(-MAX_HISTORY_ROUNDS);
  return recentRounds
    .map(({ number, report, outcome = '' }, index) => {
      const title = number ? `Round ${number}` : 'The stored plan of an earlier run';
      return `${title}: ${report ? truncateJsonText(JSON.stringify(report), 800) : ''}\n${truncateJsonText(outcome, index === recentRounds.length - 1 ? SECTION_BYTES.outcome : 400)}`;
    })
    .join('\n');
}

/**
 * Builds the planner's context for one round. It replaces the message history, so the context does not grow with
 * rounds.
 */
export async function buildContextPrompt(builder: PlanBuilder, earlierRounds: Round[]): Promise<string> {
  const { task, plan } = builder;
  const steps = plan.steps.map(({ name }) => formatTableStatus(builder, name));
  return [
    formatSection('Task', truncateJsonText(task.prompt, SECTION_BYTES.task)),
    formatSection('Inputs', await formatInputs(builder)),
    formatSection('Outputs', formatOutputs(builder)),
    formatSection('Worker models', formatModels(builder)),
    formatSection('Capabilities', formatCapabilities(builder, SECTION_BYTES.registry)),
    formatSection('Stored plan', truncateJsonText(JSON.stringify(plan.strategy) ?? '', 3000)),
    formatSection('Tables and subtasks so far', truncateLines(steps, SECTION_BYTES.steps, formatOmittedCount)),
    formatSection('Earlier rounds', formatHistory(earlierRounds)),
  ]
    .filter(Boolean)
    .join('\n\n');
}
