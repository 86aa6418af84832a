export interface BackoffPolicy {
  initialMs: number;
  maxMs: number;
  /** Default: 2. */
  multiplier?: number;
  /** Spreads each delay over 50% to 150% of its value, for callers that fail together. */
  hasJitter?: boolean;
}

/** The exponential delay before a retry. `retryIndex` is 0 for the first retry. */
export function computeBackoffMs(
  { initialMs, maxMs, multiplier = 2, hasJitter }: BackoffPolicy,
  retryIndex: number,
): number {
  const delayMs = Math.min(initialMs * multiplier ** retryIndex, maxMs);
  return hasJitter ? delayMs * (0.5 + Math.random()) : delayMs;
}
