import { runSequentialTest } from '../sequential-test.ts';

/** The smallest share of the rows at which a class is protected. */
export const MIN_CLASS_SHARE = 0.01;
/** A class is lost once it has this many more misses than twice its matches. */
const LOST_MISS_COUNT = 3;

/** A class that the reference gave a row. */
export interface ClassObservation {
  name: string;
  /** Whether the schema lists it. Any other name holds a cell, and must not be reported. */
  isDeclared: boolean;
  isMatched: boolean;
}

export interface ClassCounts {
  name: string;
  isDeclared: boolean;
  matchCount: number;
  /** The sample indexes at which the plan missed it. */
  missIndexes: number[];
}

interface ShareTestOptions {
  significance: number;
  populationSize: number;
}

/** Whether `missIndexes`, in a sample of `rowCount`, show that the misses are below MIN_CLASS_SHARE of all rows. */
export function isBelowMinShare(missIndexes: number[], rowCount: number, options: ShareTestOptions): boolean {
  const misses = Array<number>(rowCount).fill(0);
  for (const index of missIndexes) misses[index] = 1;
  return runSequentialTest(misses, { ...options, limit: MIN_CLASS_SHARE, priorRatio: 0.1 }).isRejected;
}

/**
 * Counts a plan's matches and misses by class. A class that the plan never outputs has no match, so it can be cleared
 * only by a test that its share is small. A plan must clear every class, so these tests need no correction.
 */
export class ClassTally {
  readonly #classes = new Map<string, ClassCounts>();
  #rowCount = 0;

  addRow(observations: ClassObservation[]): void {
    for (const { name, isDeclared, isMatched } of observations) {
      const counts = this.#classes.getOrInsert(name, { name, isDeclared, matchCount: 0, missIndexes: [] });
      if (isMatched) counts.matchCount++;
      else counts.missIndexes.push(this.#rowCount);
    }
    this.#rowCount++;
  }

  listDeclaredClasses(): ClassCounts[] {
    return [...this.#classes.values()].filter(({ isDeclared }) => isDeclared);
  }

  findLostClass(): ClassCounts | undefined {
    return this.#classes
      .values()
      .find(({ matchCount, missIndexes }) => missIndexes.length >= LOST_MISS_COUNT + 2 * matchCount);
  }

  /** `classCount` is the number of classes that an output can have, or Infinity if the schema does not list them. */
  isCleared(classCount: number, options: ShareTestOptions): boolean {
    const hasUnseenClass = this.listDeclaredClasses().length < classCount;
    if (hasUnseenClass && !isBelowMinShare([], this.#rowCount, options)) return false;
    return this.#classes.values().every(
      ({ isDeclared, matchCount, missIndexes }) =>
        // An unlisted value, such as an invoice number, counts as a class only once it repeats.
        missIndexes.length <= Math.max(matchCount, isDeclared ? 0 : 1) ||
        isBelowMinShare(missIndexes, this.#rowCount, options),
    );
  }
}
