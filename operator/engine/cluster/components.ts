import { ValidationError } from '../../api/errors.ts';
import type { TableVersion } from '../../api/v1alpha1/table.ts';
import type { Json } from '../../common/json.ts';
import { toPlainText } from '../../tables/cells.ts';
import { quoteIdentifier } from '../../tables/sql.ts';
import type { Tables } from '../../tables/tables.ts';

export function getPairColumnNames(key: string): [string, string] {
  return [`left_${key}`, `right_${key}`];
}

/**
 * Returns a function from a row's key to the smallest key of its connected component. That id does not depend on the
 * order of the rows or pairs, or on the other components.
 */
export async function findComponents(
  tables: Tables,
  rows: TableVersion,
  pairs: TableVersion,
  key: string,
): Promise<(keyCell: Json) => Json> {
  const keys: Json[] = [];
  const indexByKey = new Map<string, number>();
  const sortedKeys = await tables.query(`SELECT ${quoteIdentifier(key)} AS k FROM input ORDER BY 1`, { input: rows });
  for await (const batch of tables.readRows(sortedKeys)) {
    for (const { k: cell = null } of batch) {
      if (cell === null || indexByKey.getOrInsert(toPlainText(cell), keys.length) !== keys.length) {
        const cause = cell === null ? 'null' : 'repeated';
        throw new ValidationError('InvalidCell', `The key "${key}" is ${cause} in a row.`, toPlainText(cell));
      }
      keys.push(cell);
    }
  }

  // A union-find forest in which a root is the smallest index of its tree.
  const parents = Uint32Array.from(keys.keys());
  function findRoot(cell: Json): number {
    let index = indexByKey.get(toPlainText(cell));
    if (index === undefined) {
      const message = `A pair names a value of "${key}" that no row of cluster.from has.`;
      throw new ValidationError('InvalidCell', message, toPlainText(cell));
    }
    while (parents[index] !== index) index = parents[index] = parents[parents[index]!]!;
    return index;
  }
  const [leftName, rightName] = getPairColumnNames(key);
  for await (const batch of tables.readRows(pairs, { columns: [leftName, rightName] })) {
    for (const pair of batch) {
      const [leftRoot, rightRoot] = [findRoot(pair[leftName]!), findRoot(pair[rightName]!)];
      parents[Math.max(leftRoot, rightRoot)] = Math.min(leftRoot, rightRoot);
    }
  }
  return (keyCell) => keys[findRoot(keyCell)]!;
}
