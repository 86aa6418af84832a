import { ValidationError } from '../../api/errors.ts';
import type { Column } from '../../api/v1alpha1/table.ts';

const MAX_LISTED_COLUMNS = 40;

/** Returns the column `name` of the table or step `inputName`, or throws an error that lists its columns. */
export function requireColumn(name: string, inputName: string, columns: Column[]): Column {
  const column = columns.find((candidate) => candidate.name === name);
  if (column) return column;
  const names = columns.slice(0, MAX_LISTED_COLUMNS).map((candidate) => candidate.name);
  throw new ValidationError('InvalidSteps', `"${inputName}" has no column "${name}", only ${names.join(', ')}.`);
}

/** SQL ignores case, so names that differ only in case are duplicates. */
export function findDuplicateColumn(columns: Column[]): Column | undefined {
  const names = columns.map(({ name }) => name.toLowerCase());
  return columns.find((_, index) => names.indexOf(names[index]!) < index);
}
