import { ValidationError, withErrorContext } from '../../api/errors.ts';
import type { OutputRows, StepTables, Violation } from '../../api/internal/run.ts';
import type { Contract, Output } from '../../api/v1alpha1/job.ts';
import type { Column, TableVersion } from '../../api/v1alpha1/table.ts';
import type { Row } from '../../common/json.ts';
import { Schema } from '../../json-schema/schema.ts';
import { listReferencedTables } from '../../tables/query-syntax.ts';
import { quoteIdentifier } from '../../tables/sql.ts';
import type { Tables } from '../../tables/tables.ts';
import { CONTRACT_TABLE_NAME } from '../snapshot.ts';
import { ERROR_COLUMN, ERROR_COLUMNS } from './error-rows.ts';
import { formatSortKeyPart, getColumnsByName, type PipelineNode } from './node.ts';
import type { Pipeline } from './pipeline.ts';

/** Returns an output's rows after the steps have run, with their contract violations if `checkContract` is true. */
export type OutputBuilder = (checkContract: boolean) => Promise<OutputRows>;

async function createOutputBuilder(
  output: Output,
  from: string,
  pipeline: Pipeline,
  tables: Tables,
): Promise<OutputBuilder> {
  const step = pipeline.getNode(from);
  const columns = (output.columns ?? step.columns.map(({ name }) => name)).map((name, i, selectedNames) => {
    const column = step.columns.find((candidate) => candidate.name === name);
    if (column && selectedNames.indexOf(name) === i) return column;
    const violation = column
      ? 'is listed twice'
      : `is not among those of "${from}": ${step.columns.map(({ name }) => name).join(', ')}`;
    throw new ValidationError('InvalidOutput', `the column "${name}" ${violation}.`);
  });
  const contract = await ContractCheck.bind(output, columns, pipeline, tables);
  const names = columns.map(({ name }) => name);

  return async (checkContract) => {
    const { table, errors } = await step.result;
    const passthroughNames = names.filter(
      (name) => !ERROR_COLUMNS.includes(name) && errors?.columns.some((column) => column.name === name),
    );
    const rows = {
      table: table && output.columns ? await tables.selectColumns(table, names) : table,
      errors: errors && (await tables.selectColumns(errors, [...passthroughNames, ERROR_COLUMN])),
    };
    if (!checkContract) return rows;
    const violations = rows.table
      ? await contract.findViolations({ ...rows, table: rows.table })
      : [
          {
            message: `step "${from}" gave no rows, because it failed. If its input rows failed, set failedInputs: Skip on it`,
          },
        ];
    return violations.length ? { ...rows, violations } : rows;
  };
}

/** Validates an output against the pipeline's columns, before any request. */
export function bindOutput(output: Output, pipeline: Pipeline, tables: Tables): Promise<OutputBuilder> {
  return withErrorContext(
    `Output "${output.name}"`,
    createOutputBuilder(output, output.from ?? pipeline.getCounts().at(-1)!.name, pipeline, tables),
  );
}

interface ViolationQuery {
  isSqlCheck?: boolean;
  rule: string;
  sql: string;
  inputNodes: PipelineNode[];
}

function countRows({ table, errors }: StepTables): number {
  return (table?.rows ?? 0) + (errors?.rows ?? 0);
}

function buildUniquenessSql(columns: string[]): string {
  const list = columns.map(quoteIdentifier).join(', ');
  return `SELECT * FROM ${CONTRACT_TABLE_NAME} QUALIFY count(*) OVER (PARTITION BY ${list}) > 1`;
}

/** An output's contract. It is validated against the columns before any request, and against the rows after the run. */
class ContractCheck {
  readonly #name: string;
  readonly #contract: Contract;
  readonly #tables: Tables;
  readonly #schema: Schema | undefined;
  readonly #rowsMatchNode: PipelineNode | undefined;
  readonly #queries: ViolationQuery[] = [];

  private constructor({ name, contract = {} }: Output, pipeline: Pipeline, tables: Tables) {
    this.#name = name;
    this.#contract = contract;
    this.#tables = tables;
    this.#schema = contract.schema && new Schema(contract.schema, 'contract.schema');
    this.#rowsMatchNode = contract.rowsMatch ? pipeline.getNode(contract.rowsMatch) : undefined;
  }

  static async bind(output: Output, columns: Column[], pipeline: Pipeline, tables: Tables): Promise<ContractCheck> {
    const check = new ContractCheck(output, pipeline, tables);
    const { unique, checks = [] } = check.#contract;
    const names = columns.map(({ name }) => name);
    const required = check.#schema?.resolved.getRequired() ?? [];
    const missing = [...(unique ?? []), ...required].find((name) => !names.includes(name));
    if (missing)
      throw new ValidationError(
        'InvalidContract',
        `the contract needs a column "${missing}", and it has ${names.join(', ')}.`,
      );

    if (unique)
      check.#queries.push({ rule: `unique [${unique.join(', ')}]`, sql: buildUniquenessSql(unique), inputNodes: [] });
    for (const { name, sql } of checks) {
      const inputNames = (await listReferencedTables(sql)).filter(
        (tableName) => !(tableName.toLowerCase() in check.#bindOutputNames(true)),
      );
      const inputNodes = inputNames.map((tableName) => pipeline.getNode(tableName));
      await tables.getQueryColumns(sql, { ...getColumnsByName(inputNodes), ...check.#bindOutputNames(columns) });
      check.#queries.push({ isSqlCheck: true, rule: `check "${name}"`, sql, inputNodes });
    }
    return check;
  }

  #bindOutputNames<T>(value: T): Record<string, T> {
    return { [this.#name]: value, [CONTRACT_TABLE_NAME]: value };
  }

  async findViolations(rows: StepTables & { table: TableVersion }): Promise<Violation[]> {
    const { table } = rows;
    const violations: Violation[] = [];
    const expectedRowCount = this.#contract.rows;
    if (expectedRowCount !== undefined && table.rows !== expectedRowCount)
      violations.push({ message: `rows: wanted ${expectedRowCount}, got ${table.rows}` });
    const matchRowCount = this.#rowsMatchNode && countRows(await this.#rowsMatchNode.result);
    if (matchRowCount !== undefined && countRows(rows) !== matchRowCount) {
      violations.push({
        message: `rowsMatch: "${this.#rowsMatchNode!.name}" has ${matchRowCount} rows, got ${countRows(rows)}`,
      });
    }
    if (this.#schema) violations.push(...(await this.#findSchemaViolations(table, this.#schema)));
    for (const query of this.#queries) violations.push(...(await this.#findQueryViolations(table, query)));
    return violations;
  }

  async #findQueryViolations(
    table: TableVersion,
    { rule, sql, inputNodes, isSqlCheck }: ViolationQuery,
  ): Promise<Violation[]> {
    const inputs: Record<string, TableVersion> = {};
    for (const { name, result } of inputNodes) {
      const inputTable = (await result).table;
      if (!inputTable) return [{ message: `${rule}: step "${name}" failed` }];
      inputs[name] = inputTable;
    }
    try {
      const rows = await this.#tables.query(sql, { ...inputs, ...this.#bindOutputNames(table) });
      return rows.rows ? [{ message: `${rule}: ${rows.rows} rows break it`, rows, isSqlCheck }] : [];
    } catch (error) {
      if (error instanceof ValidationError) return [{ message: `${rule} could not run: ${error.message}` }];
      throw error;
    }
  }

  async #findSchemaViolations(table: TableVersion, schema: Schema): Promise<Violation[]> {
    const writer = this.#tables.createWriter(table.columns);
    let firstRule: string | undefined;
    let violationCount = 0;
    for await (const rows of this.#tables.readRows(table)) {
      for (const row of rows) {
        // The validator needs plain numbers, and a table has nulls where an output omitted an optional field.
        const plainRow = JSON.parse(JSON.stringify(row)) as Row;
        const omitNulls = (): Row => Object.fromEntries(Object.entries(plainRow).filter(([, value]) => value !== null));
        const mismatch = schema.findMismatch(plainRow);
        // A timeout for each row of a large table would block the process for hours.
        if (mismatch?.isTimeout) return [{ message: `schema could not be checked: ${mismatch.rule}` }];
        if (!mismatch || !schema.findMismatch(omitNulls())) continue;
        firstRule ??= mismatch.rule;
        writer.append(formatSortKeyPart(violationCount++, 7), row);
      }
    }
    return violationCount
      ? [
          {
            message: `schema: ${violationCount} rows break it. In the first, ${firstRule}`,
            rows: await writer.finish(),
          },
        ]
      : [];
  }
}
