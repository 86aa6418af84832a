import { checkColumnCount } from '../limits.ts';
import { buildSpoolCellSql, type Spool } from '../spool.ts';
import { deduplicateNames, type FileRelation } from '../sql.ts';

/** Renames each column that differs only in letter case from a column of an earlier file, unless `header` has both. */
function matchLetterCase(header: string[], knownNames: string[]): string[] {
  const unmatched = knownNames.filter((name) => !header.includes(name));
  const spellings = new Map(unmatched.map((name) => [name.toLowerCase(), name]));
  return header.map((name) => (knownNames.includes(name) ? name : (spellings.get(name.toLowerCase()) ?? name)));
}

/** Collects the text rows of files that have a header. Files may differ in their columns, which are matched by name. */
export class NamedColumnCollector {
  readonly #spool: Spool;
  /** The index of each column in a spooled row, whose first cell is its file's index. */
  readonly #columnIndexes = new Map<string, number>();

  constructor(spool: Spool) {
    this.#spool = spool;
  }

  #getColumnIndex(name: string): number {
    const columns = this.#columnIndexes;
    if (!columns.has(name)) checkColumnCount(columns.set(name, columns.size + 1).size, 'The table');
    return columns.get(name)!;
  }

  /** Returns the function that adds a row of the file. `cells` may be sparse, and longer than the header. */
  addFile(fileIndex: number, fileHeader: string[]): (cells: string[]) => void {
    const header = matchLetterCase(fileHeader, [...this.#columnIndexes.keys()]);
    let names = deduplicateNames(header);
    // A column without a name counts once it has a cell, because spreadsheets pad rows with separators.
    const columnIndexes = names.map((name, index) => (header[index] ? this.#getColumnIndex(name) : undefined));
    return (cells) => {
      const row = [String(fileIndex)];
      for (let index = 0; index < cells.length; index++) {
        if (!cells[index]) continue;
        if (index >= names.length) names = deduplicateNames(Array.from(cells, (_, other) => header[other] ?? ''));
        row[(columnIndexes[index] ??= this.#getColumnIndex(names[index]!))] = cells[index]!;
      }
      this.#spool.add(row);
    };
  }

  toRelation(): FileRelation {
    const fields = [...this.#columnIndexes].map(([name, columnIndex]) => ({
      name,
      type: 'VARCHAR',
      sql: `coalesce(${buildSpoolCellSql(columnIndex)}, '')`,
    }));
    return { fields, from: this.#spool.buildScanSql(), fileIndex: buildSpoolCellSql(0) };
  }
}
