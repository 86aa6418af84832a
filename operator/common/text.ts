/** Thousands separators without Intl, which takes tens of milliseconds to load. */
export function formatInteger(count: number): string {
  return String(count).replace(/(?<!\.\d*)\B(?=(\d{3})+(\.|$))/g, ',');
}

export function formatCost(cost: number): string {
  return cost < 1 ? String(Number(cost.toPrecision(2))) : cost.toFixed(2);
}

export function formatSeconds(seconds: number): string {
  if (seconds < 90) return `${seconds}s`;
  return seconds < 5400 ? `${Math.round(seconds / 60)}m` : `${(seconds / 3600).toFixed(1)}h`;
}

/** Typical of English text with current tokenizers. Used for estimates, never for budgets. */
export const BYTES_PER_TOKEN = 4;

export function estimateTokens(text: string): number {
  return Math.ceil(Buffer.byteLength(text) / BYTES_PER_TOKEN);
}

/** Rounds down, so that a share below a target never prints as the target. */
export function formatPercent(share: number): string {
  return `${Math.floor(share * 10_000 + 1e-6) / 100}%`;
}
