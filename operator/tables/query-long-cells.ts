import { randomUUID } from 'node:crypto';
import { closeSync, createReadStream, openSync, readSync, writeFileSync } from 'node:fs';
import { toStorableField } from './cells.ts';
import type { Database } from './database.ts';
import { createRowTooLargeError } from './limits.ts';
import { type SyntaxNode, walkSyntax } from './query-syntax.ts';
import type { ScratchSpace } from './scratch-space.ts';
import { buildSpoolCellSql, exceedsByteLimit } from './spool.ts';
import { type Field, LINES_COPY_OPTIONS, quoteLiteral, type Relation } from './sql.ts';

const PREFIX_BYTES = 32;

export interface StoredCell {
  offset: number;
  bytes: number;
  /** The first bytes, one per character, which decide most comparisons. */
  prefix: string;
}

/** Cells in a scratch file, which can be read and sorted with at most two of them in memory. */
class CellFile implements Disposable {
  readonly #file: number;
  #size = 0;

  constructor(path: string) {
    this.#file = openSync(path, 'wx+', 0o600);
  }

  append(text: string): StoredCell {
    const buffer = Buffer.from(text);
    writeFileSync(this.#file, buffer);
    this.#size += buffer.length;
    return {
      offset: this.#size - buffer.length,
      bytes: buffer.length,
      prefix: buffer.toString('latin1', 0, PREFIX_BYTES),
    };
  }

  read({ offset, bytes }: StoredCell, target: Buffer = Buffer.allocUnsafe(bytes)): Buffer {
    return target.subarray(0, readSync(this.#file, target, 0, bytes, offset));
  }

  /** Each cell's rank in the order of their UTF-8 bytes, which is DuckDB's order. Equal cells have the same rank. */
  computeRanks(cells: StoredCell[]): number[] {
    const maxBytes = cells.reduce((max, { bytes }) => Math.max(max, bytes), 0);
    const [left, right] = [Buffer.allocUnsafe(maxBytes), Buffer.allocUnsafe(maxBytes)];
    const compareCells = (leftIndex: number, rightIndex: number): number => {
      const [a, b] = [cells[leftIndex]!, cells[rightIndex]!];
      if (a.prefix !== b.prefix) return a.prefix < b.prefix ? -1 : 1;
      if (Math.min(a.bytes, b.bytes) <= PREFIX_BYTES) return a.bytes - b.bytes;
      return Buffer.compare(this.read(a, left), this.read(b, right));
    };
    const ranks = cells.map(() => 0);
    [...cells.keys()].sort(compareCells).forEach((index, position, sorted) => {
      const previous = sorted[position - 1];
      ranks[index] = previous !== undefined && compareCells(previous, index) === 0 ? ranks[previous]! : position;
    });
    return ranks;
  }

  [Symbol.dispose](): void {
    closeSync(this.#file);
  }
}

/** Whether the node uses columns without naming them, so that it could read any of them. */
function readsUnnamedColumns(node: SyntaxNode): boolean {
  const positions = [...(node.group_expressions ?? []), ...(node.distinct_on_targets ?? [])];
  return Boolean(
    (node.type?.endsWith('_NODE') && node.type !== 'SELECT_NODE') ||
    node.type === 'PIVOT' ||
    node.type === 'POSITIONAL_REFERENCE' ||
    node.ref_type === 'NATURAL' ||
    node.aggregate_handling === 'FORCE_AGGREGATES' ||
    (node.type === 'DISTINCT_MODIFIER' && !node.distinct_on_targets?.length) ||
    (node.class === 'STAR' && (node.columns || node.rename_list?.length)) ||
    (node.type !== 'TABLE_FUNCTION' && node.column_name_alias?.length) ||
    node.aliases?.length ||
    positions.some((expression) => expression.class === 'CONSTANT'),
  );
}

/** DuckDB ignores case, and gives the second `text` of a subquery the name `text_1` or `text:1`. */
function normalizeName(name: string): string {
  return name.toLowerCase().replace(/([_:]\d+)+$/, '');
}

/** `ORDER BY 1`, `ORDER BY #1` and `ORDER BY ALL`. */
function isPositionalKey(key: SyntaxNode): boolean {
  return key.class === 'CONSTANT' || key.class === 'POSITIONAL_REFERENCE' || (key.class === 'STAR' && !key.expr);
}

/**
 * What a query can do with a column. With "copy", any other values in place of its cells give the same rows in the same
 * order. With "sort", any other values that sort alike do. It is "compute" wherever neither is certain.
 */
export function classifyColumnUse(statement: SyntaxNode, column: string): 'copy' | 'sort' | 'compute' {
  const allNodes = [...walkSyntax(statement)].map(([node]) => node);
  const sortKeys = new Set(allNodes.flatMap(({ orders = [] }) => orders.map(({ expression }) => expression!)));
  const nodes = allNodes.filter((node) => !(sortKeys.has(node) && isPositionalKey(node)));
  if (nodes.some(readsUnnamedColumns)) return 'compute';

  const inExpression = new Set(
    nodes.flatMap((node) => (node.class === 'SUBQUERY' ? [...walkSyntax(node)].map(([inner]) => inner) : [])),
  );
  const selected = new Set(nodes.flatMap((node) => (inExpression.has(node) ? [] : (node.select_list ?? []))));
  const references = nodes.filter((node) => node.class === 'COLUMN_REF');
  const getLastName = (reference: SyntaxNode): string => normalizeName(reference.column_names!.at(-1)!);

  const names = new Set([normalizeName(column)]);
  for (const name of names) {
    for (const reference of references) {
      if (reference.alias && getLastName(reference) === name) names.add(normalizeName(reference.alias));
    }
  }
  const isColumnName = (name: string): boolean => names.has(normalizeName(name));

  // The name of a table or subquery stands for its whole row.
  const rowNames = nodes.flatMap((node) => (node.class ? [] : [node.alias, node.table_name]));
  const isRowName = (name: string): boolean =>
    name.startsWith('unnamed_subquery') || rowNames.some((rowName) => rowName && normalizeName(rowName) === name);

  const isOnlyCopiedOrSorted = nodes.every((node) => {
    if (node.class === 'STAR') return selected.has(node);
    if (node.class !== 'COLUMN_REF') return !node.using_columns?.some(isColumnName);
    if (isRowName(getLastName(node)) || node.column_names!.slice(0, -1).some(isColumnName)) return false;
    return selected.has(node) || sortKeys.has(node) || !names.has(getLastName(node));
  });
  if (!isOnlyCopiedOrSorted) return 'compute';
  const isSorted = sortKeys
    .values()
    .some((key) => isPositionalKey(key) || (key.class === 'COLUMN_REF' && names.has(getLastName(key))));
  return isSorted ? 'sort' : 'copy';
}

/** DuckDB cannot spill the batch of rows that it is working on, whatever their size. */
const BATCH_ROWS = 2048;
const LONG_CELL_BYTES = 8 * 1024;
// Rows with long cells are exported through JavaScript, which costs too much if only a few cells are long.
const MIN_LONG_BYTES = 16 * 2 ** 20;
const MIN_LONG_BYTES_PER_ROW = 256;
// Ranking takes about 200 bytes of memory per row.
const MAX_RANKED_ROWS = 500_000;
const ID_DIGITS = 12;
const NULL_CELL = '-';

async function* readLines(path: string): AsyncGenerator<string[]> {
  let remainder = '';
  for await (const text of createReadStream(path, { encoding: 'utf8', highWaterMark: 2 ** 20 })) {
    const lines = (text as string).split('\n');
    lines[0] = remainder + lines[0]!;
    remainder = lines.pop()!;
    yield lines;
  }
}

/**
 * Keeps long cells on disk while a query joins or sorts short placeholders for them, and restores them in its result.
 */
export class LongCells implements Disposable {
  /** Whether any input has long cells. If so, the result must go through `exportRows` and `restoreRows`. */
  isNeeded = false;
  /** The maximum size, in one batch, of the long cells that the query computes on and that therefore stay in place. */
  batchBytes = 0;
  readonly #scratch: ScratchSpace;
  readonly #statement: SyntaxNode;
  // A placeholder is a JSON string, so that it is valid in a JSON column too.
  readonly #prefix = `"${randomUUID()}:`;
  readonly #cells = new Map<string, StoredCell>();
  readonly #file: CellFile;
  #columnCount = 0;

  constructor(scratch: ScratchSpace, statement: SyntaxNode) {
    this.#scratch = scratch;
    this.#statement = statement;
    this.#file = new CellFile(scratch.createPath());
  }

  /** The same rows, with placeholders for the long cells that the query only copies or sorts. */
  async replaceCells(database: Database, { fields, from }: Relation): Promise<Relation> {
    const replaced: Field[] = [];
    for (const field of fields) {
      const isText = field.type === 'VARCHAR' || field.type === 'JSON';
      replaced.push(isText ? await this.#replaceColumn(database, field, from) : field);
    }
    return { fields: replaced, from };
  }

  async #replaceColumn(database: Database, field: Field, from: string): Promise<Field> {
    const bytes = `strlen(${field.sql})`;
    const isLong = `${bytes} > ${LONG_CELL_BYTES}`;
    const [aggregates = []] = await database.queryRows(
      `SELECT count(*), sum(${bytes}) FILTER (${isLong}), max(${bytes}) FROM ${from}`,
    );
    const [rowCount = 0, longBytes = 0, maxBytes = 0] = aggregates.map(Number);
    if (longBytes <= Math.min(MIN_LONG_BYTES, rowCount * MIN_LONG_BYTES_PER_ROW)) return field;
    this.isNeeded = true;
    // `buildNamedSelectSql` drops a NUL from a name.
    const use = field.name.includes('\0') ? 'compute' : classifyColumnUse(this.#statement, field.name);
    const isSorted = use === 'sort';
    if (use === 'compute' || (isSorted && rowCount > MAX_RANKED_ROWS)) {
      this.batchBytes += Math.min(longBytes, BATCH_ROWS * maxBytes);
      return field;
    }

    // Placeholders sort by their id, so a sort key needs one for every cell, with the cell's rank as its id.
    const isReplaced = isSorted ? `${field.sql} IS NOT NULL` : isLong;
    const cellsByRow = new Map<number, StoredCell>();
    let rowIndex = 0;
    const select = `SELECT if(${isReplaced}, ${field.sql}::VARCHAR, '') FROM ${from}`;
    for await (const texts of database.stream(select, rowCount)) {
      for (const text of texts) {
        if (text || isSorted) cellsByRow.set(rowIndex, this.#file.append(text));
        rowIndex++;
      }
    }
    const ranks = isSorted ? this.#file.computeRanks([...cellsByRow.values()]) : undefined;
    const prefix = `${this.#prefix}${this.#columnCount++}:`;
    for (const [index, cell] of cellsByRow) {
      this.#cells.set(`${prefix}${String(ranks?.[index] ?? index).padStart(ID_DIGITS, '0')}"`, cell);
    }
    const id = ranks ? `('[${ranks.join()}]'::INTEGER[])[row_number() OVER ()]` : '(row_number() OVER () - 1)';
    const placeholder = `(${quoteLiteral(prefix)} || lpad(${id}::VARCHAR, ${ID_DIGITS}, '0') || '"')::${field.type}`;
    return { ...field, sql: `if(${isReplaced}, ${placeholder}, ${field.sql})` };
  }

  /**
   * Writes the rows to `path` as lines of base64 cells. A Parquet file would get a whole batch in one row group, too large
   * to read, and `json_array` reserves six times the size of a batch.
   */
  async exportRows(database: Database, { fields, from }: Relation, path: string, signal: AbortSignal): Promise<void> {
    const cells = fields
      .map((field) => `coalesce(base64(encode((${toStorableField(field).sql})::VARCHAR)), '${NULL_CELL}')`)
      .join(', ');
    await database.queryRows(
      `COPY (SELECT ${cells} FROM ${from}) TO ${quoteLiteral(path)} (${LINES_COPY_OPTIONS})`,
      signal,
    );
  }

  /** The rows that `exportRows` wrote for `fields`, with their long cells. */
  async restoreRows(fields: Field[], path: string): Promise<Relation> {
    const restored = this.#scratch.createSpool();
    const restoreCell = (encoded: string): string | null => {
      if (encoded === NULL_CELL) return null;
      const cell = Buffer.from(encoded, 'base64').toString();
      const stored = cell.startsWith(this.#prefix) ? this.#cells.get(cell) : undefined;
      return stored ? this.#file.read(stored).toString() : cell;
    };
    for await (const lines of readLines(path)) {
      for (const line of lines) {
        const cells = line.split(',').map(restoreCell);
        if (exceedsByteLimit(cells)) throw createRowTooLargeError('A row');
        restored.add(cells);
      }
    }
    return {
      fields: fields
        .map(toStorableField)
        .map((field, index) => ({ ...field, sql: `CAST(${buildSpoolCellSql(index)} AS ${field.type})` })),
      from: restored.buildScanSql(),
    };
  }

  [Symbol.dispose](): void {
    this.#file[Symbol.dispose]();
  }
}
