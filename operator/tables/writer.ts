import type { Column, TableVersion } from '../api/v1alpha1/table.ts';
import type { Row } from '../common/json.ts';
import { createRowDecoder, createRowEncoder } from './cells.ts';
import { MAX_ROW_BYTES } from './limits.ts';
import type { ScratchSpace } from './scratch-space.ts';
import { buildSpoolCellSql, exceedsByteLimit } from './spool.ts';
import type { Relation } from './sql.ts';

/** Takes rows in any order and keeps them on disk. Keys that are not columns are dropped; missing ones are null. */
export interface TableWriter {
  /** Returns a handle for `read`. */
  append(sortKey: string, row: Row): number;
  read(handle: number): Row;
  /** Stores the rows in the byte order of `sortKey`, and closes the writer. Rows with equal keys keep insertion order. */
  finish(): Promise<TableVersion>;
}

// DuckDB may print a number or a time a little longer than it was written.
const MARGIN_BYTES_PER_CELL = 32;

/** Returns a predicate that is true for a row that is too large for `TableWriter.finish`. */
export function createRowSizeCheck(columns: Column[]): (row: Row) => boolean {
  const encode = createRowEncoder(columns);
  const limit = MAX_ROW_BYTES - MARGIN_BYTES_PER_CELL * columns.length;
  return (row) => exceedsByteLimit(encode(row), limit);
}

export function createTableWriter(
  columns: Column[],
  scratch: ScratchSpace,
  save: (relation: Relation) => Promise<TableVersion>,
): TableWriter {
  const encode = createRowEncoder(columns);
  const decode = createRowDecoder(columns);
  const [unsorted, index] = [scratch.createSpool(), scratch.createSpool()];
  let rowCount = 0;
  return {
    append(sortKey, row) {
      const handle = unsorted.add(encode(row));
      index.add([sortKey.toWellFormed(), `${handle}`, `${unsorted.size - handle}`]);
      rowCount++;
      return handle;
    },
    read: (handle) => decode(unsorted.read(handle)),
    // Only the index is sorted. Sorting the rows themselves is slower, and long ones would not fit in memory.
    async finish() {
      const sorted = scratch.createSpool();
      const [sortKey, handle, bytes] = [buildSpoolCellSql(0), buildSpoolCellSql(1), buildSpoolCellSql(2)];
      const sql = `SELECT ${handle} || ' ' || ${bytes} FROM ${index.buildScanSql()} ORDER BY ${sortKey}, ${handle}::BIGINT`;
      // Most rows are appended in order, so adjacent byte ranges are copied together.
      let [start, end] = [0, 0];
      for await (const ranges of (await scratch.getDatabase()).stream(sql, rowCount)) {
        for (const range of ranges) {
          const separatorIndex = range.indexOf(' ');
          const offset = Number(range.slice(0, separatorIndex));
          if (offset !== end) {
            sorted.copy(unsorted, start, end);
            start = offset;
          }
          end = offset + Number(range.slice(separatorIndex + 1));
        }
      }
      sorted.copy(unsorted, start, end);
      scratch.discardSpool(unsorted);
      scratch.discardSpool(index);
      const fields = columns.map((column, columnIndex) => ({
        ...column,
        sql: `CAST(${buildSpoolCellSql(columnIndex)} AS ${column.type})`,
      }));
      return save({ fields, from: sorted.buildScanSql() }).finally(() => scratch.discardSpool(sorted));
    },
  };
}
