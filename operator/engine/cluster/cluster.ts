import { ValidationError } from '../../api/errors.ts';
import type { Cluster } from '../../api/v1alpha1/match.ts';
import type { Column, TableVersion } from '../../api/v1alpha1/table.ts';
import type { Json, Row } from '../../common/json.ts';
import type { Tables } from '../../tables/tables.ts';
import { isVectorColumn } from '../match/embeddings.ts';
import { findDuplicateColumn, requireColumn } from '../pipeline/columns.ts';
import type { InputLookup, TableOperation } from '../pipeline/table-operation.ts';
import { findComponents, getPairColumnNames } from './components.ts';

const CLUSTER_COLUMN = 'cluster';

interface Clustering {
  idType: string;
  /** Returns a function that gives a row's cluster id. */
  run(getTable: InputLookup<TableVersion>): Promise<(row: Row, rowIndex: number) => Json>;
}

function bindComponents({ from, pairs, key }: Cluster, getColumns: InputLookup<Column[]>, tables: Tables): Clustering {
  const { type } = requireColumn(key!, from, getColumns(from));
  for (const name of getPairColumnNames(key!)) requireColumn(name, pairs!, getColumns(pairs!));
  return {
    idType: type,
    async run(getTable) {
      const getComponent = await findComponents(tables, getTable(from), getTable(pairs!), key!);
      return (row) => getComponent(row[key!]!);
    },
  };
}

function bindKMeans({ from, columns, count }: Cluster, getColumns: InputLookup<Column[]>, tables: Tables): Clustering {
  const invalidColumn = columns!
    .map((name) => requireColumn(name, from, getColumns(from)))
    .find((column) => !isVectorColumn(column));
  if (invalidColumn)
    throw new ValidationError(
      'InvalidSteps',
      `k-means needs vectors, and "${invalidColumn.name}" has the type ${invalidColumn.type}. If it holds lists of numbers, cast it to FLOAT[] in a sql step. Otherwise, first run a template on a Model with "protocol: Embeddings".`,
    );
  return {
    idType: 'BIGINT',
    async run(getTable) {
      const { assignClusters } = await import('./k-means.ts');
      const ids = await assignClusters(tables, getTable(from), columns!, count!);
      return (_, rowIndex) => ids[rowIndex]!;
    },
  };
}

/** Adds the column `cluster` to a table. */
export function bindCluster(spec: Cluster, getColumns: InputLookup<Column[]>, tables: Tables): TableOperation {
  const clustering = (spec.pairs ? bindComponents : bindKMeans)(spec, getColumns, tables);
  const columns = [...getColumns(spec.from), { name: CLUSTER_COLUMN, type: clustering.idType }];
  if (findDuplicateColumn(columns))
    throw new ValidationError(
      'InvalidSteps',
      `"${spec.from}" already has a column "${CLUSTER_COLUMN}". Rename it in a sql step.`,
    );
  return {
    columns,
    async run(getTable) {
      const getClusterId = await clustering.run(getTable);
      const writer = tables.createWriter(columns);
      let rowIndex = 0;
      for await (const rows of tables.readRows(getTable(spec.from)))
        for (const row of rows) writer.append('', { ...row, [CLUSTER_COLUMN]: getClusterId(row, rowIndex++) });
      return writer.finish();
    },
  };
}
