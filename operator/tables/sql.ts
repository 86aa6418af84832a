import type { Column } from '../api/v1alpha1/table.ts';

export function quoteIdentifier(name: string): string {
  return `"${name.replaceAll('"', '""')}"`;
}

export function quoteLiteral(text: string): string {
  return `'${text.replaceAll("'", "''")}'`;
}

/** A path for DuckDB's readers, which would otherwise take `a[1].csv` for a glob. */
export function quoteExactPath(path: string): string {
  return quoteLiteral(path.replace(/[*?[]/g, '[$&]'));
}

export function buildParquetScanSql(path: string): string {
  return `read_parquet(${quoteExactPath(path)}, hive_partitioning = false)`;
}

/** COPY options that write a single column verbatim, one line per row. */
export const LINES_COPY_OPTIONS = `FORMAT csv, HEADER false, QUOTE '', ESCAPE '', NEW_LINE '\\n', USE_TMP_FILE false`;

export interface Field extends Column {
  /** The SQL expression of the column. */
  sql: string;
}

/** An unevaluated set of rows. Column names are not part of the SQL, so any name is valid. */
export interface Relation {
  fields: Field[];
  /** The SQL after FROM. */
  from: string;
}

/** The rows of a source's files. */
export interface FileRelation extends Relation {
  /** The expression for the zero-based index of the file that a row is from. */
  fileIndex: string;
}

/** A relation over `from`, whose columns are named c0, c1, ..., as in every stored file. */
export function createPositionalRelation(columns: Column[], from: string): Relation {
  return { from, fields: columns.map(({ name, type }, index) => ({ name, type, sql: `c${index}` })) };
}

/** A relation that aliases the columns of the table expression `table` to c0, c1, ... */
export function aliasColumnsByPosition(columns: Column[], table: string): Relation {
  return createPositionalRelation(columns, `${table} AS source(${columns.map((_, index) => `c${index}`).join(', ')})`);
}

/** Names a blank column by its position, and adds a suffix to a duplicate. Names are compared after `normalize`. */
export function deduplicateNames(names: string[], normalize: (name: string) => string = (name) => name): string[] {
  const originalNames = new Set(names.map(normalize));
  const usedNames = new Set<string>();
  return names.map((original, index) => {
    const base = original || `column${index + 1}`;
    let name = base;
    for (
      let suffix = 2;
      usedNames.has(normalize(name)) || (name !== original && originalNames.has(normalize(name)));
      suffix++
    )
      name = `${base}_${suffix}`;
    usedNames.add(normalize(name));
    return name;
  });
}

/** A SELECT with the columns' names, adjusted for SQL, which ignores case and needs at least one column. */
export function buildNamedSelectSql({ fields, from }: Relation): string {
  const names = deduplicateNames(
    fields.map(({ name }) => name.replaceAll('\0', '')),
    (name) => name.toLowerCase(),
  );
  const selectList = fields.map(({ sql }, index) => `${sql} AS ${quoteIdentifier(names[index]!)}`);
  return `SELECT ${selectList.join(', ') || 'NULL::VARCHAR AS column1'} FROM ${from}`;
}
