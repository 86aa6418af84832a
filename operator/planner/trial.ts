import type { StepTables } from '../api/internal/run.ts';
import type { Step } from '../api/v1alpha1/job.ts';
import type { TableVersion } from '../api/v1alpha1/table.ts';
import { DETAIL_COLUMN, summarizeFailures } from '../engine/pipeline/error-rows.ts';
import type { PipelineResult, PipelineSpec } from '../engine/pipeline/pipeline.ts';
import type { PlanBuilder } from './plan-builder.ts';
import { formatTableStatus, previewRows } from './table-preview.ts';
import { truncateJsonText } from './truncate.ts';

export const TRIAL_ROWS = 3;
// For a smaller batch, a trial takes about as long as running the batch itself.
const LARGE_BATCH_SUBTASKS = 30;
const RESULT_BYTES = 5000;

function estimateSubtaskCount(builder: PlanBuilder, { forEach, groupBy, replicas = 1 }: Step): number {
  if (!forEach || groupBy?.length === 0) return replicas;
  const input = builder.findStep(forEach);
  const isRowCountUnknown = !input?.template || input.explode;
  return (
    replicas *
    (builder.findTable(forEach)?.rows ?? (isRowCountUnknown ? Infinity : estimateSubtaskCount(builder, input)))
  );
}

/** The steps that have never run. A step with failed rows has run. */
function listUnexecutedSteps(builder: PlanBuilder): Step[] {
  return builder.plan.steps.filter(({ name }) => !builder.findTable(name));
}

export function isLargeBatch(builder: PlanBuilder): boolean {
  return listUnexecutedSteps(builder).some(
    (step) => step.template && estimateSubtaskCount(builder, step) > LARGE_BATCH_SUBTASKS,
  );
}

/** A pipeline of only the unexecuted steps, on a sample of `rows` rows of the existing tables. */
export function buildTrialSpec(builder: PlanBuilder, rows: number): PipelineSpec {
  const tables: Record<string, TableVersion> = { ...builder.inputs };
  for (const [name, { table }] of builder.results) if (table) tables[name] = table;
  return { ...builder.buildPipelineSpec(), steps: listUnexecutedSteps(builder), tables, outputs: [], sample: rows };
}

async function formatFailures(builder: PlanBuilder, { failures, steps }: PipelineResult): Promise<string[]> {
  const cause = failures.find(({ reason }) => reason !== 'InputFailed');
  if (!cause) return [];
  const errorDetails = await previewRows(builder, steps[cause.step]!.errors!, {
    columns: [DETAIL_COLUMN],
    limit: 2,
    maxBytes: 1000,
  });
  return [
    `Failures: ${truncateJsonText(summarizeFailures(failures), 1200)}`,
    `What came back for failed rows of ${cause.step}:`,
    errorDetails,
  ];
}

/** Formats a trial's result for the planner. */
export async function formatTrialResult(builder: PlanBuilder, pipelineResult: PipelineResult): Promise<string> {
  const stepsWithRows = Object.entries(pipelineResult.steps).filter(
    ([name, { table }]) => builder.findStep(name)!.template && table?.rows,
  );
  const previewedSteps = stepsWithRows.slice(0, 4);
  const { calls, inputTokens, outputTokens, cost } = pipelineResult.projected!;
  const parts = [
    `Projected for the whole batch: ${calls} calls, ${inputTokens + outputTokens} tokens${cost ? `, cost ${cost}` : ''}.`,
  ];
  for (const [name, { table }] of previewedSteps as [string, Required<StepTables>][]) {
    // Output columns come last, and matter most if the preview cannot show every column.
    const columns = table.columns.map((column) => column.name).slice(-12);
    parts.push(
      `${name} gave ${table.rows} rows:`,
      await previewRows(builder, table, { columns, limit: TRIAL_ROWS, maxBytes: RESULT_BYTES / previewedSteps.length }),
    );
  }
  return [...parts, ...(await formatFailures(builder, pipelineResult))].join('\n');
}

/** Formats, for the planner, the result of a batch that did not complete the job. */
export async function formatBatchResult(builder: PlanBuilder, pipelineResult: PipelineResult): Promise<string> {
  const parts = [
    'The batch ran.',
    truncateJsonText(
      builder
        .listSubtaskNames()
        .map((name) => formatTableStatus(builder, name))
        .join('\n'),
      1000,
    ),
  ];
  if (pipelineResult.failures.length) {
    parts.push(
      ...(await formatFailures(builder, pipelineResult)),
      'Failed rows, and only those, are tried again whenever the plan is delegated again.',
    );
  }
  const violations = Object.entries(pipelineResult.outputs).flatMap(([name, { violations = [] }]) =>
    violations.map((violation) => ({ name, ...violation })),
  );
  // A user's check can return rows of a table that the task does not list.
  const hasUnlistedTables = Object.keys(builder.spec.tables).length > Object.keys(builder.inputs).length;
  for (const { name, message, rows, isSqlCheck } of violations.slice(0, 3)) {
    parts.push(`The output ${name} breaks its contract. ${truncateJsonText(message, 300)}`);
    if (rows && !(hasUnlistedTables && isSqlCheck))
      parts.push(await previewRows(builder, rows, { limit: 3, maxBytes: 900 }));
  }
  if (violations.some(({ rows }) => rows))
    parts.push('Use redo_failing_rows, so that the good rows are not paid for again.');
  return parts.join('\n');
}
