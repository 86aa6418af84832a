import { type DuckDBConnection, type DuckDBDataChunk, DuckDBInstance } from '@duckdb/node-api';
import { ApwaError, ValidationError } from '../api/errors.ts';
import type { Reason } from '../api/reasons.ts';
import type { Column } from '../api/v1alpha1/table.ts';

// Two databases can be active at once, and `memory_limit` is a soft limit. This value keeps a pod under 1 GiB.
export const MEMORY_LIMIT_BYTES: number = 320 * 2 ** 20;

/** An in-memory DuckDB that spills to disk and never fetches an extension. */
export class Database {
  readonly #instance: DuckDBInstance;

  private constructor(instance: DuckDBInstance) {
    this.#instance = instance;
  }

  static async open(settings: Record<string, string>): Promise<Database> {
    const database = new Database(
      await DuckDBInstance.create(':memory:', {
        memory_limit: `${MEMORY_LIMIT_BYTES}B`,
        autoinstall_known_extensions: 'false',
        autoload_known_extensions: 'false',
        ...settings,
      }),
    );
    await database.queryRows("SET GLOBAL TimeZone = 'UTC'; SET GLOBAL Calendar = 'gregorian'");
    return database;
  }

  async #withConnection<T>(operation: (connection: DuckDBConnection) => Promise<T>): Promise<T> {
    const connection = await this.#instance.connect();
    return operation(connection).finally(() => connection.closeSync());
  }

  /** Every row of the result, with 64-bit integers as text. */
  queryRows(sql: string, signal?: AbortSignal): Promise<unknown[][]> {
    return this.#withConnection(async (connection) => {
      // An interrupt that comes between two phases of a query is lost, so it is repeated.
      const interruptTimer = signal && setInterval(() => signal.aborted && connection.interrupt(), 50);
      return (await connection.runAndReadAll(sql).finally(() => clearInterval(interruptTimer))).getRowsJson();
    });
  }

  /** The first column of the result, in chunks. A failed stream can appear to end normally, so rows are counted. */
  async *stream<T = string>(
    sql: string,
    expectedRowCount: number,
    readChunk: (chunk: DuckDBDataChunk) => T[] = (chunk) => chunk.getColumnValues(0) as T[],
  ): AsyncGenerator<T[]> {
    let remainingRowCount = expectedRowCount;
    const connection = await this.#instance.connect();
    try {
      const result = await connection.stream(sql);
      try {
        for await (const chunk of result) {
          const values = readChunk(chunk);
          // V8's garbage collector does not account for native memory, and would free the chunk too late.
          chunk.reset();
          remainingRowCount -= values.length;
          yield values;
        }
        if (remainingRowCount !== 0)
          throw new ApwaError(
            'TableDamaged',
            `The table returned ${expectedRowCount - remainingRowCount} rows, but its record says ${expectedRowCount}.`,
          );
      } finally {
        result.closeSync();
      }
    } finally {
      connection.closeSync();
    }
  }

  /** Binds a query without running it. */
  describeColumns(sql: string): Promise<Column[]> {
    return this.#withConnection(async (connection) => {
      const statement = await connection.prepare(sql);
      return Array.from({ length: statement.columnCount }, (_, index) => {
        const type = statement.columnType(index);
        return { name: statement.columnName(index), type: type.alias ?? type.toString() };
      });
    });
  }

  close(): void {
    this.#instance.closeSync();
  }
}

/** DuckDB's messages can quote cells, so they go in `detail`. Only an error that the input caused is permanent. */
export function translateDuckDbError(error: unknown, reason: Reason, message: string): ApwaError {
  if (error instanceof ApwaError) return error;
  const detail = (error as Error).message;
  if (/No space left on device|max_temp_directory_size/.test(detail)) {
    return new ApwaError(
      'DiskFull',
      'The scratch directory is full. Free disk space, or increase the size of its volume.',
      detail,
    );
  }
  if (detail.includes('Out of Memory Error')) {
    const advice =
      'Use fewer or narrower rows, split long cells, or build smaller values in SQL (repeat, range, list). ' +
      "In a cluster, a query on long cells also uses memory above 1 GiB: raise the job's spec.resources.manager, or the chart's pods.resources.table.";
    return new ValidationError(
      'OutOfMemory',
      `One batch of the table's rows does not fit in memory. ${advice}`,
      detail,
    );
  }
  return new ValidationError(reason, message, detail);
}
