import type { Row } from '../../common/json.ts';
import { type Backlog, waitForCapacity } from './backpressure.ts';
import type { RowsOrFailure } from './step-subtasks.ts';

const INITIAL_ROW_COUNT = 256;
// After a part of fewer rows than this, rendering `INITIAL_ROW_COUNT` rows would cost many times more than the next
// part.
const SMALL_PART_ROWS = 32;

/** A group's rows, read on demand. */
export interface GroupMembers {
  count: number;
  at(index: number): Row;
}

export interface Reducer {
  fitsPrompt(rows: Row[]): boolean;
  reduceRows(rows: Row[]): Promise<RowsOrFailure>;
  getBacklog(): Backlog;
}

/**
 * Returns the longest row range from `start` that fits one prompt. It reads at most twice as many rows, or
 * `initialRowCount`.
 */
export function readFittingRows(
  members: GroupMembers,
  start: number,
  fitsPrompt: Reducer['fitsPrompt'],
  initialRowCount: number = INITIAL_ROW_COUNT,
): Row[] {
  const remainingCount = members.count - start;
  const rows: Row[] = [];
  let fittingCount = 0;
  for (
    let testedCount = Math.min(initialRowCount, remainingCount);
    ;
    testedCount = Math.min(testedCount * 2, remainingCount)
  ) {
    while (rows.length < testedCount) rows.push(members.at(start + rows.length));
    if (!fitsPrompt(rows)) break;
    if (testedCount === remainingCount) return rows;
    fittingCount = testedCount;
  }
  for (let oversizeCount = rows.length; oversizeCount - fittingCount > 1;) {
    const middle = (fittingCount + oversizeCount) >> 1;
    if (fitsPrompt(rows.slice(0, middle))) fittingCount = middle;
    else oversizeCount = middle;
  }
  return rows.slice(0, fittingCount);
}

/** Reduces consecutive row ranges that fit one prompt. Returns undefined unless there are fewer than `maxPartCount`. */
async function reduceParts(
  members: GroupMembers,
  reducer: Reducer,
  maxPartCount: number,
): Promise<RowsOrFailure[] | undefined> {
  const sizes: number[] = [];
  for (let start = 0; start < members.count; start += sizes.at(-1)!) {
    const previousSize = sizes.at(-1) ?? Infinity;
    const initialRowCount = previousSize < SMALL_PART_ROWS ? previousSize + 1 : INITIAL_ROW_COUNT;
    sizes.push(readFittingRows(members, start, (rows) => reducer.fitsPrompt(rows), initialRowCount).length);
    if (!sizes.at(-1) || sizes.length >= maxPartCount) return undefined;
  }
  const parts: Promise<RowsOrFailure>[] = [];
  let start = 0;
  for (const size of sizes) {
    // Each `await` lets cached parts finish. The last check is in the same tick as the request, so that trees that
    // resume together do not all pass it.
    do await waitForCapacity(() => reducer.getBacklog());
    while (reducer.getBacklog());
    parts.push(reducer.reduceRows(Array.from({ length: size }, () => members.at(start++))));
  }
  return Promise.all(parts);
}

/** Reduces row ranges, and then combines ranges of their outputs until one is left. Returns undefined if a level does not shrink. */
export async function reduceAsTree(
  members: GroupMembers,
  reducer: Reducer,
  combiner: Reducer = reducer,
): Promise<RowsOrFailure | undefined> {
  let outputs = await reduceParts(members, reducer, Infinity);
  while (outputs) {
    const failure = outputs.find((output) => !Array.isArray(output));
    if (failure || outputs.length === 1) return failure ?? outputs[0];
    const rows = (outputs as Row[][]).flat();
    if (!rows.length) return [];
    outputs = await reduceParts({ count: rows.length, at: (index) => rows[index]! }, combiner, outputs.length);
  }
  return undefined;
}
