import { fork } from 'node:child_process';
import { once } from 'node:events';
import { rm } from 'node:fs/promises';
import { totalmem } from 'node:os';
import { extname } from 'node:path';
import { ApwaError, type ErrorInfo, ValidationError } from '../api/errors.ts';
import type { Column } from '../api/v1alpha1/table.ts';
import { toStorableField } from './cells.ts';
import { Database, MEMORY_LIMIT_BYTES, translateDuckDbError } from './database.ts';
import { type StagedTable, stageTable } from './parquet.ts';
import { LongCells } from './query-long-cells.ts';
import {
  collectTableNames,
  createInvalidSqlError,
  parseSelect,
  preserveInputOrder,
  type SyntaxNode,
  walkSyntax,
} from './query-syntax.ts';
import { ScratchSpace } from './scratch-space.ts';
import {
  aliasColumnsByPosition,
  buildNamedSelectSql,
  deduplicateNames,
  quoteIdentifier,
  quoteLiteral,
  type Relation,
} from './sql.ts';

// `MEMORY_LIMIT_BYTES`, Node.js, and the allocations that DuckDB does not count.
const MAX_RESIDENT_BYTES = 768 * 2 ** 20;
// A sort or a join holds a batch in its input, in its own buffers and in its output, in blocks that can be half empty.
const BATCH_COPIES = 6;
// Only the memory beyond this is used for large batches.
const BASE_POD_BYTES = 2 ** 30;

/** The entries of `inputs` that `sql` references. Names are case-insensitive, as everywhere in SQL. */
export async function selectReferencedInputs<T>(sql: string, inputs: Record<string, T>): Promise<[string, T][]> {
  const names = Object.keys(inputs);
  const referencedNames = collectTableNames(await parseSelect(sql)).map((referencedName) => {
    const name = names.includes(referencedName)
      ? referencedName
      : names.find((candidate) => candidate.toLowerCase() === referencedName.toLowerCase());
    if (name !== undefined) return name;
    throw createInvalidSqlError(
      `it reads "${referencedName}", which is not among its inputs (${names.join(', ') || 'none'}).`,
    );
  });
  return [...new Set(referencedNames)].map((name) => [name, inputs[name]!]);
}

/** Runs `operation` in a new database. */
async function withDatabase<T>(scratch: ScratchSpace, operation: (database: Database) => Promise<T>): Promise<T> {
  // A single thread makes order-dependent results, such as a sum of doubles, deterministic.
  const database = await Database.open({ threads: '1', temp_directory: scratch.createPath() });
  try {
    return await operation(database);
  } catch (error) {
    throw translateDuckDbError(error, 'QueryFailed', `The SQL failed on the data (${getErrorKind(error)}).`);
  } finally {
    database.close();
  }
}

/** Loads the inputs. After that, the database can write only `outputPaths`, and cannot be reconfigured. */
async function lockDown(database: Database, inputs: [string, Relation][], outputPaths: string[]): Promise<void> {
  for (const [name, input] of inputs)
    await database.queryRows(`CREATE TABLE ${quoteIdentifier(name)} AS ${buildNamedSelectSql(input)}`);
  await database.queryRows(`
    SET GLOBAL disabled_optimizers = 'join_order,build_side_probe_side';
    SET allowed_paths = [${outputPaths.map(quoteLiteral).join(', ')}];
    SET enable_external_access = false;
    SET lock_configuration = true`);
}

function getErrorKind(error: unknown): string {
  return /\b(Conversion|Invalid Input|Out of Range|Permission) Error/.exec((error as Error).message)?.[0] ?? 'Error';
}

async function bindColumns(database: Database, sql: string): Promise<Column[]> {
  const columns = await database.describeColumns(sql).catch(({ message }: Error) => {
    // Binding sees names and types, never a cell.
    throw createInvalidSqlError(message.replace(/\s*LINE \d+:.*/s, '').replace(/\s*\n\s*/g, ' '));
  });
  const names = deduplicateNames(columns.map(({ name }) => name));
  return columns.map(({ type }, index) => ({ name: names[index]!, type }));
}

export async function bindQuery(scratch: ScratchSpace, sql: string, inputs: [string, Column[]][]): Promise<Column[]> {
  const emptyInputs = inputs.map(([name, columns]): [string, Relation] => [
    name,
    { from: 'range(0)', fields: columns.map((column) => ({ ...column, sql: `NULL::${column.type}` })) },
  ]);
  const request = { sql, inputs: emptyInputs, scratchDirectory: scratch.createPath() };
  const columns = await (canBuildLargeConstants(await parseSelect(sql))
    ? runQueryInChild(request)
    : executeBind(request));
  return columns.map(({ name, type }) => ({ name, type: toStorableField({ name, type, sql: '' }).type }));
}

/** Starts a limit on the resident memory of the process. Only a child process has one. */
type MemoryLimiter = (maxBytes: number) => Disposable;

export async function executeBind(
  { sql, inputs, scratchDirectory }: BindRequest,
  limitResidentMemory?: MemoryLimiter,
): Promise<Column[]> {
  using _ = limitResidentMemory?.(MAX_RESIDENT_BYTES);
  return await withDatabase(new ScratchSpace(scratchDirectory), async (database) => {
    // The optimizer would evaluate every constant expression.
    await database.queryRows('SET GLOBAL enable_optimizer = false');
    await lockDown(database, inputs, []);
    return bindColumns(database, sql);
  });
}

export async function runQuery(
  scratch: ScratchSpace,
  sql: string,
  inputs: [string, Relation][],
  timeoutMs: number,
): Promise<StagedTable> {
  const request = { sql, inputs, timeoutMs, scratchDirectory: scratch.createPath(), outputPath: scratch.createPath() };
  try {
    return await (canBuildLargeValues(await parseSelect(sql)) ? runQueryInChild(request) : executeQuery(request));
  } finally {
    await rm(request.scratchDirectory, { recursive: true, force: true });
  }
}

export const getTotalMemoryBytes = (): number => Math.min(totalmem(), process.constrainedMemory() || Infinity);

/** DuckDB's `memory_limit`, and the limit on the whole process. They grow with the batch, which cannot be spilled. */
function computeMemoryLimits(batchBytes: number): { databaseBytes: number; residentBytes: number } {
  const spareBytes = Math.max(0, getTotalMemoryBytes() - BASE_POD_BYTES);
  const extraBytes = Math.floor(Math.min(batchBytes * BATCH_COPIES, spareBytes / 3));
  return { databaseBytes: MEMORY_LIMIT_BYTES + extraBytes, residentBytes: MAX_RESIDENT_BYTES + 2 * extraBytes };
}

async function bindInNaturalOrder(database: Database, sql: string): Promise<Relation> {
  const columns = await bindColumns(database, sql);
  const canBind = (candidate: string): Promise<boolean> =>
    database.describeColumns(candidate).then(
      ({ length }) => length === columns.length,
      () => false,
    );
  return aliasColumnsByPosition(columns, `(${await preserveInputOrder(await parseSelect(sql), canBind)})`);
}

/** The part of `runQuery` that can run in a child process. */
export async function executeQuery(
  { sql, inputs, timeoutMs, scratchDirectory, outputPath }: QueryRequest,
  limitResidentMemory?: MemoryLimiter,
): Promise<StagedTable> {
  const scratch = new ScratchSpace(scratchDirectory);
  await using cleanup = new AsyncDisposableStack();
  cleanup.defer(() => scratch.close());
  using longCells = new LongCells(scratch, await parseSelect(sql));
  const linesPath = scratch.createPath();
  const result = await withDatabase(scratch, async (database) => {
    const relations: [string, Relation][] = [];
    for (const [name, input] of inputs) relations.push([name, await longCells.replaceCells(database, input)]);
    const { databaseBytes, residentBytes } = computeMemoryLimits(longCells.batchBytes);
    await database.queryRows(`SET GLOBAL memory_limit = '${databaseBytes}B'`);
    await lockDown(database, relations, [longCells.isNeeded ? linesPath : outputPath]);

    using _ = limitResidentMemory?.(residentBytes);
    const relation = await bindInNaturalOrder(database, sql);
    const signal = AbortSignal.timeout(timeoutMs);
    try {
      if (!longCells.isNeeded) return await stageTable(database, relation, outputPath, signal);
      await longCells.exportRows(database, relation, linesPath, signal);
      return relation;
    } catch (error) {
      if (!signal.aborted) throw error;
      throw new ValidationError(
        'QueryTimeout',
        `The SQL ran for over ${timeoutMs / 1000} s. Check its join conditions.`,
      );
    }
  });
  if ('path' in result) return result;
  return await withDatabase(scratch, async (database) =>
    stageTable(database, await longCells.restoreRows(result.fields, linesPath), outputPath),
  );
}

export interface QueryRequest {
  sql: string;
  inputs: [string, Relation][];
  timeoutMs: number;
  scratchDirectory: string;
  outputPath: string;
}

/** Without an `outputPath`, the query is only bound. */
export type BindRequest = Pick<QueryRequest, 'sql' | 'inputs' | 'scratchDirectory'>;

export type QueryResponse =
  { result: StagedTable | Column[] } | { error: ErrorInfo & { detail?: string; isInvalidInput: boolean } };

// The bundle has query-child.js in the same directory as its chunks.
const CHILD_URL = new URL(`./query-child${extname(import.meta.url)}`, import.meta.url);

// Common functions whose result is a number, a boolean, or about the size of one argument at most. `~~` is LIKE.
const BOUNDED_FUNCTIONS = new Set(
  `+ - * / // % ~~ !~~ ~~* !~~* count count_star count_if sum avg min max any_value first last arg_min arg_max round abs floor ceil
  row_number rank dense_rank lag lead length len strlen contains starts_with ends_with regexp_matches lower upper trim left right
  substr substring nullif least greatest hash md5 unnest json_each`.split(/\s+/),
);

/** Whether a query needs `runQueryInChild`. Starting a process costs several times more than a small query does. */
export function canBuildLargeValues(statement: SyntaxNode): boolean {
  return walkSyntax(statement).some(([{ type, function_name: name }]) =>
    name ? !BOUNDED_FUNCTIONS.has(name) : type === 'RECURSIVE_CTE_NODE' || type === 'PIVOT',
  );
}

/** Whether binding needs `runQueryInChild`. It evaluates some constant expressions, such as the argument of `range`. */
function canBuildLargeConstants(statement: SyntaxNode): boolean {
  const readsColumn = (node: SyntaxNode): boolean => walkSyntax(node).some(([inner]) => inner.class === 'COLUMN_REF');
  return walkSyntax(statement).some(([node]) => node.function_name && !readsColumn(node) && canBuildLargeValues(node));
}

/**
 * Runs a query in a process of its own. DuckDB neither counts the values that functions build towards `memory_limit` nor
 * interrupts a function, so only the end of its process can stop one such as `repeat(text, 400000000)`.
 */
export function runQueryInChild(request: QueryRequest): Promise<StagedTable>;
export function runQueryInChild(request: BindRequest): Promise<Column[]>;
export async function runQueryInChild(request: BindRequest): Promise<StagedTable | Column[]> {
  // Detached, so that Ctrl-C reaches only this process. The child exits when its IPC channel closes.
  const child = fork(CHILD_URL, [String(getTotalMemoryBytes() - process.memoryUsage.rss())], {
    execArgv: [],
    stdio: ['ignore', 'ignore', 'ignore', 'ipc'],
    detached: true,
  });
  let response: QueryResponse | undefined;
  child.once('message', (message) => (response = message as QueryResponse));
  child.send(request, () => undefined);
  const [exitCode, signal] = (await once(child, 'close')) as [number | null, string | null];

  if (!response) {
    const hint = signal === 'SIGKILL' ? ' The system may be out of memory.' : '';
    throw new ApwaError('QueryFailed', `The SQL process ended with ${signal ?? `exit code ${exitCode}`}.${hint}`);
  }
  if ('result' in response) return response.result;
  const { reason, message, detail, isInvalidInput } = response.error;
  throw new (isInvalidInput ? ValidationError : ApwaError)(reason, message, detail);
}
