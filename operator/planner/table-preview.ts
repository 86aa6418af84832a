import { getStepKind } from '../api/v1alpha1/job.ts';
import type { Column, TableVersion } from '../api/v1alpha1/table.ts';
import type { Json, Row } from '../common/json.ts';
import { isBinary } from '../tables/cells.ts';
import type { TableDescription } from '../tables/tables.ts';
import type { PlanBuilder } from './plan-builder.ts';
import { MAX_RESULT_BYTES, truncateJsonText, truncateLines } from './truncate.ts';

const MAX_PREVIEW_COLUMNS = 30;
const MIN_CELL_BYTES = 60;
const MAX_NAME_BYTES = 120;
const WITHHELD_NOTICE = '(Cell values are withheld from you in this job.)';

/** Wraps cell data in a tag. Escaping "<" keeps a cell from closing the tag, and does not change the JSON value. */
export function wrapUntrusted(json: string): string {
  return `<untrusted_data>\n${json.replaceAll(/<(?=\s*\/?\s*untrusted)/gi, '\\u003c')}\n</untrusted_data>`;
}

function truncateCell(value: Json, maxBytes: number): Json {
  const text = typeof value === 'string' ? value : JSON.stringify(value);
  const truncated = truncateJsonText(text, maxBytes);
  return truncated === text ? value : truncated;
}

export interface PreviewOptions {
  columns?: string[];
  offset?: number;
  limit?: number;
  maxBytes?: number;
}

/** Formats rows, with long cells truncated to fit `maxBytes`. Every row that the planner sees passes through here. */
export async function previewRows(
  builder: PlanBuilder,
  table: TableVersion,
  options: PreviewOptions = {},
): Promise<string> {
  if (builder.task.cellValues === 'Withheld') return WITHHELD_NOTICE;
  const { offset = 0, limit = 5, maxBytes = MAX_RESULT_BYTES - 500 } = options;
  const columns = (options.columns ?? table.columns.map(({ name }) => name)).slice(0, MAX_PREVIEW_COLUMNS);
  let rows: Row[] = [];
  for await (const batch of builder.tables.readRows(table, { columns, limit: offset + limit }))
    rows = [...rows, ...batch].slice(-limit);
  rows = rows.slice(Math.max(0, rows.length - Math.max(0, table.rows - offset)));
  if (!rows.length) return '(No rows.)';

  for (const { name } of table.columns.filter(isBinary)) for (const row of rows) row[name] &&= '(binary)';

  const formatRows = (cellBytes: number): string[] =>
    rows.map((row) =>
      JSON.stringify(
        Object.fromEntries(
          columns.map((name) => [truncateJsonText(name, MAX_NAME_BYTES), truncateCell(row[name]!, cellBytes)]),
        ),
      ),
    );
  let cellBytes = maxBytes;
  while (cellBytes > MIN_CELL_BYTES && Buffer.byteLength(JSON.stringify(formatRows(cellBytes))) > maxBytes)
    cellBytes = Math.floor(cellBytes * 0.7);
  return wrapUntrusted(
    truncateLines(formatRows(cellBytes), maxBytes, (omittedCount) => `(${omittedCount} more rows did not fit.)`),
  );
}

export function formatColumnList(columns: Column[], maxBytes: number = 1000): string {
  return truncateJsonText(columns.map(({ name, type }) => `${JSON.stringify(name)} ${type}`).join(', '), maxBytes);
}

const descriptions = new WeakMap<TableVersion, TableDescription>();

export async function formatTableMetadata(
  builder: PlanBuilder,
  name: string,
  maxBytes: number,
  offset: number = 0,
): Promise<string> {
  const table = builder.getTable(name);
  if (!descriptions.has(table)) descriptions.set(table, await builder.tables.describe(table));
  const { rows, tokens, columns } = descriptions.get(table)!;
  const lines = columns
    .slice(offset)
    .map(
      ({ name, type, nulls, distinct, length, tokens }) =>
        `  ${truncateJsonText(JSON.stringify(name), MAX_NAME_BYTES)} ${truncateJsonText(type, MAX_NAME_BYTES)}: ${nulls} null, ${distinct} distinct, length ${length.min}-${length.max} (mean ${Math.round(length.mean)}), ${tokens.total} tokens`,
    );
  const formatOmitted = (omittedCount: number, shownCount: number): string =>
    `  (${omittedCount} more columns: get_table_meta with column_offset ${offset + shownCount})`;
  return `Table ${name}: ${rows} rows, about ${tokens} tokens\n${truncateLines(lines, maxBytes, formatOmitted)}`;
}

/** A one-line summary of an input or a step. */
export function formatTableStatus(builder: PlanBuilder, name: string): string {
  const step = builder.findStep(name);
  const { table, errors } = builder.results.get(name) ?? { table: builder.findTable(name) };
  const unit = step?.groupBy ? `group by [${step.groupBy.join(', ')}]` : 'row';
  const kind = !step
    ? 'input'
    : step.sql
      ? 'SQL table'
      : !step.template
        ? `${getStepKind(step)} table`
        : step.forEach
          ? `subtask per ${unit} of ${step.forEach}`
          : 'single subtask';
  return `${name}: ${kind}; ${table || errors ? `${table?.rows ?? 0} rows` : 'staged, no rows yet'}${errors ? `, ${errors.rows} failed` : ''}`;
}
