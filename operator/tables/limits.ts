import { ValidationError } from '../api/errors.ts';

export const MAX_ROW_BYTES = 16 * 2 ** 20;
const MAX_COLUMNS = 1000;
export const MAX_NESTING = 128;
export const QUERY_TIMEOUT_MS = 600_000;

export function createRowTooLargeError(
  location: string,
  advice: string = 'Split it into smaller rows.',
): ValidationError {
  return new ValidationError(
    'RowTooLarge',
    `${location} is over the limit of ${MAX_ROW_BYTES / 2 ** 20} MiB. ${advice}`,
  );
}

export function checkColumnCount(count: number, location: string): void {
  if (count > MAX_COLUMNS)
    throw new ValidationError('TooManyColumns', `${location} has more than ${MAX_COLUMNS} columns.`);
}

export function isDeeperThan(value: unknown, levels: number): boolean {
  if (value === null || typeof value !== 'object' || JSON.isRawJSON(value)) return false;
  return levels === 0 || Object.values(value).some((inner) => isDeeperThan(inner, levels - 1));
}

export function createNestingError(location: string): ValidationError {
  return new ValidationError('NestedTooDeep', `${location} is nested more than ${MAX_NESTING} levels deep.`);
}

export function checkNesting(value: unknown, location: string): void {
  if (isDeeperThan(value, MAX_NESTING)) throw createNestingError(location);
}
