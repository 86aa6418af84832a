import { ValidationError } from '../../api/errors.ts';
import type { Column, TableVersion } from '../../api/v1alpha1/table.ts';
import { normalizeVector } from '../../common/vector.ts';
import { VECTOR_TYPE } from '../../tables/cells.ts';
import type { Tables } from '../../tables/tables.ts';

/** A list of numbers that was loaded from JSON has the type JSON. */
export function isVectorColumn({ type }: Column): boolean {
  return type === VECTOR_TYPE || type === 'JSON';
}

/** A row's vector cells, each scaled to length 1 and concatenated. A null or zero cell is all zeros. */
export interface Embedding {
  values: Float32Array;
  nonNullCount: number;
}

/** The number of dimensions of each column's first vector, or 0 for a column of nulls. */
export function findDimensions(tables: Tables, table: TableVersion, columns: string[]): Promise<number[]> {
  return Array.fromAsync(columns, async (column) => {
    for await (const vector of tables.readVectors(table, column)) if (vector.length) return vector.length;
    return 0;
  });
}

export async function* readEmbeddings(
  tables: Tables,
  table: TableVersion,
  columns: string[],
  dimensions: number[],
): AsyncGenerator<Embedding> {
  await using stack = new AsyncDisposableStack();
  const readers = columns.map((column) => stack.use(tables.readVectors(table, column)));
  const totalDimension = dimensions.reduce((sum, dimension) => sum + dimension);
  for (let rowIndex = 0; rowIndex < table.rows; rowIndex++) {
    const embedding = { values: new Float32Array(totalDimension), nonNullCount: 0 };
    for (let index = 0, offset = 0; index < columns.length; offset += dimensions[index++]!) {
      const vector = (await readers[index]!.next()).value as Float32Array;
      const length = normalizeVector(vector);
      const location = `Column "${columns[index]}" in row ${rowIndex + 1}`;
      if (!Number.isFinite(length))
        throw new ValidationError(
          'InvalidCell',
          `${location} is not a list of finite numbers. To compare it as text, cast it to VARCHAR in a sql step.`,
        );
      if (!length || !dimensions[index]) continue;
      if (vector.length !== dimensions[index])
        throw new ValidationError(
          'InvalidCell',
          `${location} has ${vector.length} dimensions, and other vectors have ${dimensions[index]}. Use one Model for all of them.`,
        );
      embedding.values.set(vector, offset);
      embedding.nonNullCount++;
    }
    yield embedding;
  }
}
