import type { RE2JS } from 're2js';
import { ValidationError } from '../../api/errors.ts';
import type { Split } from '../../api/v1alpha1/split.ts';
import type { Column, TableVersion } from '../../api/v1alpha1/table.ts';
import type { Row } from '../../common/json.ts';
import { BYTES_PER_TOKEN } from '../../common/text.ts';
import type { Tables } from '../../tables/tables.ts';
import { findDuplicateColumn } from '../pipeline/columns.ts';
import { cutText } from './cut.ts';
import { compileHeading, findSections } from './sections.ts';

const CHUNK_COLUMN: Column = { name: 'chunk', type: 'BIGINT' };

/** Turns a row into one row per chunk of its text column. */
export class RowSplitter {
  readonly columns: Column[];
  readonly #split: Split;
  readonly #patterns: RE2JS[];

  constructor(split: Split, inputColumns: Column[]) {
    const { column, headings = [] } = split;
    const type = inputColumns.find(({ name }) => name === column)?.type;
    if (type !== 'VARCHAR') {
      const textColumns = inputColumns.filter((candidate) => candidate.type === 'VARCHAR').map(({ name }) => name);
      const cause = type ? `has the type ${type}` : 'does not exist';
      throw new ValidationError(
        'InvalidSteps',
        `split.column "${column}" ${cause}. The input's text columns are: ${textColumns.join(', ') || 'none'}.`,
      );
    }
    this.#split = split;
    this.#patterns = headings.map(compileHeading);
    this.columns = [...inputColumns, ...headings.map(({ name }) => ({ name, type: 'VARCHAR' })), CHUNK_COLUMN];
    const duplicate = findDuplicateColumn(this.columns);
    if (duplicate)
      throw new ValidationError(
        'InvalidSteps',
        `the result would have two columns "${duplicate.name}". Rename the heading, or the input's column in a sql step.`,
      );
  }

  /** Yields at least one row, so that a null or empty cell keeps its row. */
  *splitRow(row: Row): Generator<Row> {
    const { column, headings = [], maxTokens = Infinity, overlapTokens = 0 } = this.#split;
    const cell = (row[column] ?? null) as string | null;
    let chunk = 0;
    for (const section of findSections(cell ?? '', this.#patterns)) {
      const headingCells = Object.fromEntries(headings.map(({ name }, level) => [name, section.headings[level]!]));
      for (const text of cutText(section.text, maxTokens * BYTES_PER_TOKEN, overlapTokens * BYTES_PER_TOKEN))
        yield { ...row, ...headingCells, [column]: cell && text, chunk: chunk++ };
    }
  }

  async splitTable(table: TableVersion, tables: Tables): Promise<TableVersion> {
    const writer = tables.createWriter(this.columns);
    for await (const rows of tables.readRows(table))
      for (const row of rows) for (const chunkRow of this.splitRow(row)) writer.append('', chunkRow);
    return writer.finish();
  }
}
