import { ValidationError } from '../api/errors.ts';
import type { StepTables } from '../api/internal/run.ts';
import type { SubtaskRecord } from '../api/internal/sandbox.ts';
import type { TableVersion } from '../api/v1alpha1/table.ts';
import type { Row } from '../common/json.ts';
import { TtlCache } from '../common/ttl-cache.ts';
import { readRunRows } from '../engine/error-sample.ts';
import {
  DETAIL_COLUMN,
  ERROR_COLUMN,
  ERROR_COLUMNS,
  PROMPT_COLUMN,
  SUBTASK_COLUMN,
} from '../engine/pipeline/error-rows.ts';
import { assignmentKeys, subtaskKeys } from '../store/keys.ts';
import { readRecord } from '../store/record.ts';
import {
  buildPath,
  type Content,
  type DashboardSource,
  formatCell,
  markup,
  type Page,
  renderCard,
  renderLink,
  renderPreformatted,
  renderTable,
  truncateCell,
} from './components.ts';

const PAGE_ROWS = 100;
const MAX_PREVIEW_COLUMNS = 4;

export interface FailureGroup {
  step: string;
  reason: string;
  message: string;
  /** Indexes into the step's error rows. */
  rowIndexes: number[];
}

const groupsByTable = new TtlCache<FailureGroup[]>(600_000);

async function groupErrorRows(
  { tables }: DashboardSource,
  step: string,
  errors: TableVersion,
): Promise<FailureGroup[]> {
  const groups = new Map<string, FailureGroup>();
  let rowIndex = 0;
  for await (const rows of tables.readRows(errors, { columns: [ERROR_COLUMN] })) {
    for (const row of rows) {
      const { step: failedStep, reason, message } = row[ERROR_COLUMN] as Record<'step' | 'reason' | 'message', string>;
      // A row that failed in an earlier step is listed there.
      if (failedStep === step)
        groups.getOrInsert(reason, { step, reason, message, rowIndexes: [] }).rowIndexes.push(rowIndex);
      rowIndex++;
    }
  }
  return [...groups.values()];
}

export async function listFailureGroups(
  source: DashboardSource,
  steps: Record<string, StepTables>,
): Promise<FailureGroup[]> {
  const groups = Object.entries(steps).map(async ([step, { errors }]) =>
    errors ? groupsByTable.get(`${step} ${errors.digest}`, () => groupErrorRows(source, step, errors)) : [],
  );
  return (await Promise.all(groups)).flat();
}

interface FailedRows {
  run: string;
  group: FailureGroup;
  rows: Map<number, Row>;
}

async function readFailedRows(
  source: DashboardSource,
  job: string,
  step: string,
  reason: string,
  selectIndexes: (indexes: number[]) => number[],
): Promise<FailedRows> {
  const run = (await source.find('AgentJob', job)).status?.run ?? '';
  const { steps } = await readRunRows(source.store, job, run);
  const group = (await listFailureGroups(source, steps)).find(
    (candidate) => candidate.step === step && candidate.reason === reason,
  );
  const selectedIndexes = new Set(group && selectIndexes(group.rowIndexes));
  if (!group || !selectedIndexes.size)
    throw new ValidationError('NotFound', "The job's current run has no such failure.");
  const rows = new Map<number, Row>();
  let rowIndex = 0;
  for await (const batch of source.tables.readRows(steps[step]!.errors!, { limit: Math.max(...selectedIndexes) + 1 })) {
    for (const row of batch) if (selectedIndexes.has(rowIndex++)) rows.set(rowIndex - 1, row);
  }
  return { run, group, rows };
}

const listInputColumns = (row: Row): string[] => Object.keys(row).filter((name) => !ERROR_COLUMNS.includes(name));

export async function buildFailuresPage(
  source: DashboardSource,
  job: string,
  step: string,
  reason: string,
  offset: number,
): Promise<Page> {
  const { group, rows } = await readFailedRows(source, job, step, reason, (indexes) =>
    indexes.slice(offset, offset + PAGE_ROWS),
  );
  const groupPath = buildPath('jobs', job, 'failures', step, reason);
  const columns = listInputColumns(rows.values().next().value!).slice(0, MAX_PREVIEW_COLUMNS);
  const tableRows = [...rows].map(([index, row]) => [
    renderLink(`${groupPath}/${index}`, `Subtask ${index + 1}`),
    ...columns.map((name) => truncateCell(row[name])),
  ]);
  return {
    breadcrumbs: [[job, buildPath('jobs', job)], [`${reason} in ${step}`]],
    body: [
      markup`<p class="headline">${group.message}</p>`,
      renderCard(`${group.rowIndexes.length} failed`, renderTable(['', ...columns], tableRows)),
      offset + PAGE_ROWS < group.rowIndexes.length && renderLink(`${groupPath}?from=${offset + PAGE_ROWS}`, 'More'),
    ],
  };
}

export async function buildSubtaskPage(
  source: DashboardSource,
  job: string,
  step: string,
  reason: string,
  index: number,
): Promise<Page> {
  const { run, rows } = await readFailedRows(source, job, step, reason, (indexes) =>
    indexes.filter((rowIndex) => rowIndex === index),
  );
  const row = rows.get(index)!;
  const id = row[SUBTASK_COLUMN] as string | null;
  const record = id
    ? await readRecord<SubtaskRecord>(source.store, assignmentKeys.run(job, run) + subtaskKeys.record(id))
    : undefined;
  const renderColumnCard = (title: string, column: string): Content =>
    row[column] != null && renderCard(title, renderPreformatted(formatCell(row[column])));
  return {
    breadcrumbs: [
      [job, buildPath('jobs', job)],
      [`${reason} in ${step}`, buildPath('jobs', job, 'failures', step, reason)],
      [`Subtask ${index + 1}`],
    ],
    body: [
      markup`<p class="headline"><span class="badge Failed">${reason}</span> ${(row[ERROR_COLUMN] as { message: string }).message}</p>`,
      renderColumnCard('Prompt', PROMPT_COLUMN),
      renderColumnCard('Response', DETAIL_COLUMN),
      record &&
        renderCard(
          'Transcript',
          renderTable(
            ['Agent', 'Kind', 'Text'],
            record.transcript.map(({ agent, kind, text }) => [agent, kind, renderPreformatted(text)]),
          ),
        ),
      renderCard(
        'Row',
        renderTable(
          ['Column', 'Value'],
          listInputColumns(row).map((name) => [name, renderPreformatted(formatCell(row[name]))]),
        ),
      ),
    ],
  };
}
