import type { Step } from '../../api/v1alpha1/job.ts';
import type { Column, TableVersion } from '../../api/v1alpha1/table.ts';
import type { Tables } from '../../tables/tables.ts';
import { bindCluster } from '../cluster/cluster.ts';
import { bindMatch } from '../match/match.ts';
import { resolveName } from '../snapshot.ts';
import { RowSplitter } from '../split/row-splitter.ts';

/** Returns what is known of the input with this name. */
export type InputLookup<T> = (inputName: string) => T;

/** The work of a step that has no template. */
export interface TableOperation {
  columns: Column[];
  run(getTable: InputLookup<TableVersion>): Promise<TableVersion>;
}

export function createInputLookup<T>(inputs: Record<string, T>): InputLookup<T> {
  return (inputName) => inputs[resolveName(inputName, Object.keys(inputs))]!;
}

/** Validates `step` against the columns of its inputs, which are keyed by name. */
export async function bindTableOperation(
  { sql, match, cluster, split, forEach }: Step,
  inputColumns: Record<string, Column[]>,
  tables: Tables,
): Promise<TableOperation> {
  const getColumns = createInputLookup(inputColumns);
  if (match) return bindMatch(match, getColumns, tables);
  if (cluster) return bindCluster(cluster, getColumns, tables);
  if (split) {
    const splitter = new RowSplitter(split, getColumns(forEach!));
    return { columns: splitter.columns, run: (getTable) => splitter.splitTable(getTable(forEach!), tables) };
  }
  return {
    columns: await tables.getQueryColumns(sql!, inputColumns),
    run: (getTable) =>
      tables.query(sql!, Object.fromEntries(Object.keys(inputColumns).map((name) => [name, getTable(name)]))),
  };
}
