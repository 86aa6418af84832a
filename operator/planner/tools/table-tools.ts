import { z } from 'zod';
import { type Step, step as stepSchema } from '../../api/v1alpha1/job.ts';
import { cluster as clusterSchema, match as matchSchema } from '../../api/v1alpha1/match.ts';
import { split as splitSchema } from '../../api/v1alpha1/split.ts';
import { quoteIdentifier } from '../../tables/sql.ts';
import type { PlanBuilder } from '../plan-builder.ts';
import { formatColumnList, formatTableMetadata, formatTableStatus, previewRows } from '../table-preview.ts';
import { MAX_RESULT_BYTES, truncateLines } from '../truncate.ts';
import { defineTool, nameListSchema, parseOrThrow, tableNameSchema } from './tool.ts';

const limit = z.int().min(1).max(100).default(5);
const offset = z.int().min(0).default(0);

function buildSelectSql(builder: PlanBuilder, table: string, where: string | undefined, columns?: string[]): string {
  builder.requireTableName(table);
  return `SELECT ${columns?.map(quoteIdentifier).join(', ') ?? '*'} FROM ${quoteIdentifier(table)}${where ? ` WHERE ${where}` : ''}`;
}

function formatTableList(builder: PlanBuilder, tableNames: string[], startIndex: number): string {
  const lines = tableNames.slice(startIndex).map((name) => formatTableStatus(builder, name));
  return (
    truncateLines(
      lines,
      MAX_RESULT_BYTES - 200,
      (omittedCount, shownCount) => `(${omittedCount} more: offset ${startIndex + shownCount})`,
    ) || 'None.'
  );
}

export const inspectTools = [
  defineTool(
    'list_tables',
    'Lists the inputs and every table that you have made or staged.',
    { offset },
    (builder, input) => formatTableList(builder, builder.listTableNames(), input.offset),
  ),
  defineTool(
    'get_table_meta',
    "A table's row count, and each column's type, nulls, distinct values, lengths and tokens.",
    { table: z.string(), column_offset: offset },
    async (builder, { table, column_offset }) => {
      builder.requireTableName(table);
      if (builder.findTable(table)) return formatTableMetadata(builder, table, MAX_RESULT_BYTES - 300, column_offset);
      return `${formatTableStatus(builder, table)}\nColumns: ${formatColumnList(await builder.getColumns(table), MAX_RESULT_BYTES - 500)}`;
    },
  ),
  defineTool(
    'preview_rows',
    'Shows some rows. Cells are shortened to fit, so ask for fewer rows or columns to see more of each.',
    { table: z.string(), columns: nameListSchema.optional(), offset, limit },
    (builder, { table, ...options }) => previewRows(builder, builder.getTable(table), options),
  ),
  defineTool(
    'filter_rows',
    'Counts the rows that meet a SQL condition and shows the first ones.',
    { table: z.string(), where: z.string(), columns: nameListSchema.optional(), limit },
    async (builder, { table, where, columns, limit }) => {
      const matches = await builder.runQuery(buildSelectSql(builder, table, where, columns));
      return `${matches.rows} rows match.\n${await previewRows(builder, matches, { limit })}`;
    },
  ),
  defineTool(
    'groupby_aggregate',
    'Groups a table and shows the number of groups and the first ones.',
    {
      table: z.string(),
      by: z.array(z.string()).max(32).describe('Columns. Empty for the whole table.'),
      aggregates: nameListSchema
        .default(['count(*) AS n'])
        .describe('SQL expressions, such as "sum(length(text)) AS chars".'),
      limit: limit.default(30),
    },
    async (builder, { table, by, aggregates, limit }) => {
      builder.requireTableName(table);
      const keys = by.map(quoteIdentifier);
      const grouping = keys.length ? ` GROUP BY ${keys.join(', ')}` : '';
      const groups = await builder.runQuery(
        `SELECT ${[...keys, ...aggregates].join(', ')} FROM ${quoteIdentifier(table)}${grouping}`,
      );
      return `${groups.rows} groups.\n${await previewRows(builder, groups, { limit })}`;
    },
  ),
  defineTool(
    'list_subtasks',
    'Lists the subtasks that you have staged or run, with their counts.',
    { offset },
    (builder, input) => formatTableList(builder, builder.listSubtaskNames(), input.offset),
  ),
  defineTool(
    'get_subtask_result',
    'Shows the rows of a subtask that has run, or with failed=true its error rows and the reasons. Also shows how it was staged.',
    { name: z.string(), failed: z.boolean().default(false), columns: nameListSchema.optional(), offset, limit },
    async (builder, { name, failed, ...options }) => {
      const table = builder.getTable(name);
      const shown = failed ? builder.results.get(name)?.errors : table;
      const definition = truncateLines(
        [JSON.stringify(builder.plan.templates[name] ?? builder.findStep(name)?.sql ?? builder.findStep(name) ?? '')],
        1500,
        String,
      );
      const rows = shown
        ? await previewRows(builder, shown, { ...options, maxBytes: MAX_RESULT_BYTES - 2200 })
        : 'No row failed.';
      return `${formatTableStatus(builder, name)}\nStaged as: ${definition}\n${rows}`;
    },
  ),
];

export const skipFailedSchema = z
  .boolean()
  .optional()
  .describe('Leave out failed input rows, where the job tolerates failures.');

function createSqlTable(builder: PlanBuilder, name: string, sql: string, skipFailed?: boolean): Promise<string> {
  return createTable(builder, { name, sql }, skipFailed);
}

async function createTable(builder: PlanBuilder, step: Step, skipFailed?: boolean): Promise<string> {
  const { name } = step;
  await builder.stageStep(parseOrThrow(stepSchema, { ...step, failedInputs: skipFailed ? 'Skip' : undefined }));
  const table = builder.findTable(name);
  const rows = table ? `\n${await previewRows(builder, table, { limit: 3, maxBytes: 1500 })}` : '';
  return `${formatTableStatus(builder, name)}\nColumns: ${formatColumnList(await builder.getColumns(name))}${rows}`;
}

export const deriveTools = [
  defineTool(
    'create_filtered_table',
    'Makes a table of the rows that meet a SQL condition.',
    { name: tableNameSchema, table: z.string(), where: z.string(), columns: nameListSchema.optional() },
    (builder, { name, table, where, columns }) =>
      createSqlTable(builder, name, buildSelectSql(builder, table, where, columns)),
  ),
  defineTool(
    'create_joined_table',
    'Joins two tables on columns that both have.',
    {
      name: tableNameSchema,
      left: z.string(),
      right: z.string(),
      on: nameListSchema,
      how: z.enum(['inner', 'left', 'full', 'anti']).default('inner'),
    },
    (builder, { name, left, right, on, how: joinType }) =>
      createSqlTable(
        builder,
        name,
        `SELECT * FROM ${quoteIdentifier(left)} ${joinType.toUpperCase()} JOIN ${quoteIdentifier(right)} USING (${on.map(quoteIdentifier).join(', ')})`,
      ),
  ),
  defineTool(
    'create_union_table',
    'Stacks tables, matching columns by name.',
    { name: tableNameSchema, tables: nameListSchema },
    (builder, { name, tables }) =>
      createSqlTable(
        builder,
        name,
        tables.map((table) => buildSelectSql(builder, table, undefined)).join(' UNION ALL BY NAME '),
      ),
  ),
  defineTool(
    'create_sql_table',
    'Makes a table from one DuckDB SELECT, to label, reshape or count, and shows its first 3 rows. Put names with "-" in double quotes. It may read staged subtasks, and then runs after them.',
    { name: tableNameSchema, sql: z.string(), skip_failed: skipFailedSchema },
    (builder, { name, sql, skip_failed }) => createSqlTable(builder, name, sql, skip_failed),
  ),
  defineTool(
    'create_split_table',
    'Cuts long text into a row per chunk, at headings, by size or both, and loses none of it. Prefer it to SQL for books and documents. The result keeps the other columns, and adds one per heading and `chunk`, from 0.',
    {
      name: tableNameSchema,
      table: z.string(),
      column: splitSchema.shape.column,
      headings: splitSchema.shape.headings,
      max_tokens: splitSchema.shape.maxTokens,
      overlap_tokens: splitSchema.shape.overlapTokens,
      skip_failed: skipFailedSchema,
    },
    (builder, { name, table, max_tokens: maxTokens, overlap_tokens: overlapTokens, skip_failed, ...split }) =>
      createTable(builder, { name, forEach: table, split: { ...split, maxTokens, overlapTokens } }, skip_failed),
  ),
  defineTool(
    'create_match_table',
    "Finds each left row's most similar rows, free of charge, to join tables that share no key or, without `right`, to find duplicates. Use it instead of a cross join, then stage a subtask that judges each pair. The result has left_* and right_* columns, `score` and `rank`.",
    {
      name: tableNameSchema,
      left: z.string(),
      right: z.string().optional(),
      columns: matchSchema.shape.columns,
      right_columns: matchSchema.shape.rightColumns,
      top_k: matchSchema.shape.topK,
      min_score: matchSchema.shape.minScore,
      skip_failed: skipFailedSchema,
    },
    (builder, { name, right_columns: rightColumns, top_k: topK, min_score: minScore, skip_failed, ...match }) =>
      createTable(builder, { name, match: { ...match, rightColumns, topK, minScore } }, skip_failed),
  ),
  defineTool(
    'create_cluster_table',
    'Adds the column `cluster` to a table: with pairs and key, to merge the rows judged to be duplicates; with columns and count, to find themes in embeddings.',
    { name: tableNameSchema, ...clusterSchema.shape, skip_failed: skipFailedSchema },
    (builder, { name, skip_failed, ...cluster }) => createTable(builder, { name, cluster }, skip_failed),
  ),
  defineTool(
    'drop_table',
    'Removes a table or subtask that you made, and all that is built on it.',
    { name: z.string() },
    async (builder, { name }) => `Dropped ${(await builder.dropStep(name)).join(', ')}.`,
  ),
];
