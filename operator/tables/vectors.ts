import type { DuckDBDataChunk } from '@duckdb/node-api';
import duckdb from '@duckdb/node-bindings';
import { VECTOR_TYPE } from './cells.ts';

// DuckDB's list entry: a 64-bit offset and a 64-bit length.
const LIST_ENTRY_BYTES = 16;

/** An expression with no nulls at any level: a null cell is empty, and a cell that is not a list of numbers holds NaN. */
export function buildVectorSql(cellSql: string): string {
  const list = `TRY_CAST(${cellSql} AS ${VECTOR_TYPE})`;
  return `CASE WHEN ${cellSql} IS NULL THEN []::${VECTOR_TYPE} WHEN list_count(${list}) = len(${list}) THEN ${list}
    ELSE ['nan']::${VECTOR_TYPE} END`;
}

/** Copies a chunk of `buildVectorSql` from native memory, which is many times faster than reading it as text. */
export function readVectorChunk({ chunk, rowCount }: DuckDBDataChunk): Float32Array[] {
  const lists = duckdb.data_chunk_get_vector(chunk, 0);
  const copyData = (vector: duckdb.Vector, byteCount: number): ArrayBuffer =>
    new Uint8Array(duckdb.vector_get_data(vector, byteCount)).buffer;
  const entries = new BigUint64Array(copyData(lists, rowCount * LIST_ENTRY_BYTES));
  const byteCount = duckdb.list_vector_get_size(lists) * Float32Array.BYTES_PER_ELEMENT;
  const values = new Float32Array(copyData(duckdb.list_vector_get_child(lists), byteCount));
  return Array.from({ length: rowCount }, (_, row) =>
    values.subarray(Number(entries[2 * row]), Number(entries[2 * row]! + entries[2 * row + 1]!)),
  );
}
