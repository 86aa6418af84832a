export class TokenBucket {
  #tokens = Infinity;
  #updatedAt = 0;

  get remaining(): number {
    return Math.max(0, Math.floor(this.#tokens));
  }

  /** Takes `amount` and returns 0, or takes nothing and returns the milliseconds until `amount` is available. */
  tryTake(amount: number, capacity: number, refillPerMs: number): number {
    const now = performance.now();
    this.#tokens = Math.min(capacity, this.#tokens + (now - this.#updatedAt) * refillPerMs);
    this.#updatedAt = now;
    if (this.#tokens < amount) return (amount - this.#tokens) / refillPerMs;
    this.#tokens -= amount;
    return 0;
  }

  /** May leave the bucket in debt. */
  forceTake(amount: number): void {
    this.#tokens -= amount;
  }
}
