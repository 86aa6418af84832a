// A few failures are expected at any size, such as the refusal of one row.
const EXCESS_FAILURES_TO_SHRINK = 4;
const MIN_SUCCESSES_TO_GROW = 100;
// A size that still fails costs one round of open requests, so it is tried only after this many rounds.
const ROUNDS_TO_GROW = 16;

/** Halves the pack size while packs fail more often than they succeed, and doubles it again after many successes. */
export class AdaptivePackSize {
  rowCount: number;
  readonly #maxRowCount: number;
  #excessFailureCount = 0;
  #successCount = 0;
  #shrinkCount = 0;

  constructor(maxRowCount: number) {
    this.rowCount = this.#maxRowCount = maxRowCount;
  }

  recordFailure(rowCount: number): void {
    // A larger pack was sent before the last change.
    if (rowCount > this.rowCount || ++this.#excessFailureCount < EXCESS_FAILURES_TO_SHRINK) return;
    this.rowCount = Math.ceil(rowCount / 2);
    this.#excessFailureCount = this.#successCount = 0;
    this.#shrinkCount++;
  }

  recordSuccess(openRequestCount: number): void {
    this.#excessFailureCount = Math.max(0, this.#excessFailureCount - 1);
    const requiredCount = Math.max(MIN_SUCCESSES_TO_GROW * this.#shrinkCount, ROUNDS_TO_GROW * openRequestCount);
    if (this.rowCount === this.#maxRowCount || ++this.#successCount < requiredCount) return;
    this.rowCount = Math.min(this.#maxRowCount, this.rowCount * 2);
    this.#successCount = 0;
  }
}
