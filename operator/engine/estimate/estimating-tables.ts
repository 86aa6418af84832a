import { ValidationError } from '../../api/errors.ts';
import type { TableVersion } from '../../api/v1alpha1/table.ts';
import { quoteIdentifier, quoteLiteral } from '../../tables/sql.ts';
import { Tables } from '../../tables/tables.ts';

/**
 * Tables for a dry run. A query that rejects every placeholder gets a substitute result, so that later steps are
 * counted.
 */
export class EstimatingTables extends Tables {
  /** Whether the inputs of the query `sql` hold placeholders. */
  readsPlaceholders: (sql: string) => boolean = () => false;

  override async query(...parameters: Parameters<Tables['query']>): Promise<TableVersion> {
    const [sql, inputs] = parameters;
    if (!this.readsPlaceholders(sql)) return super.query(...parameters);
    const result = await super.query(...parameters).catch((error: unknown) => {
      if (!(error instanceof ValidationError)) throw error;
    });
    return result?.rows ? result : this.#buildSubstitute(sql, inputs);
  }

  /** A table with the columns of `sql` and a row for each row of its largest input. */
  async #buildSubstitute(sql: string, inputs: Record<string, TableVersion>): Promise<TableVersion> {
    const inputColumns = Object.fromEntries(Object.entries(inputs).map(([name, { columns }]) => [name, columns]));
    const source = Object.values(inputs).reduce((largest, table) => (table.rows > largest.rows ? table : largest));
    const expressions = (await this.getQueryColumns(sql, inputColumns)).map(({ name, type }) => {
      if (source.columns.some((column) => column.name === name && column.type === type)) return quoteIdentifier(name);
      const value = type === 'VARCHAR' ? quoteLiteral(`<${name}>`) : `TRY_CAST('0' AS ${type})`;
      return `${value} AS ${quoteIdentifier(name)}`;
    });
    return super.query(`SELECT ${expressions.join(', ')} FROM source`, { source });
  }
}
