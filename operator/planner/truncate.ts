import { deleteOpaqueFields, omitReasoningText } from '../agents/context-window.ts';
import type { Message } from '../llm/messages.ts';

/** The maximum size of a planner request, for any number of rows, columns and rounds. */
export const MAX_REQUEST_BYTES = 96 * 1024;
export const MAX_RESULT_BYTES = 6000;

export function countJsonBytes(value: unknown): number {
  return Buffer.byteLength(JSON.stringify(value));
}

/** Truncates `text` to about `maxBytes` of JSON, and appends the number of omitted characters. */
export function truncateJsonText(text: string, maxBytes: number): string {
  let retained = text.slice(0, maxBytes);
  for (let size = countJsonBytes(retained); size > maxBytes + 2; size = countJsonBytes(retained)) {
    retained = retained.slice(0, Math.floor((retained.length * maxBytes) / size));
  }
  return retained.length === text.length
    ? text
    : `${retained.toWellFormed()}…[${text.length - retained.length} more characters]`;
}

/** Joins the lines that fit `maxBytes`, followed by the result of `formatOmitted` if any are omitted. */
export function truncateLines(
  lines: string[],
  maxBytes: number,
  formatOmitted: (omittedCount: number, shownCount: number) => string,
): string {
  let totalBytes = 0;
  const overflowIndex = lines.findIndex((line, index) => (totalBytes += countJsonBytes(line)) > maxBytes && index > 0);
  const shownLines =
    overflowIndex < 0
      ? lines
      : [...lines.slice(0, overflowIndex), formatOmitted(lines.length - overflowIndex, overflowIndex)];
  return shownLines.map((line) => truncateJsonText(line, maxBytes)).join('\n');
}

const DROPPED_RESULT = '[Dropped to save room. Call the tool again if you need it.]';

/**
 * Fits `turns` after `initialMessages` by removing reasoning, then old tool results, then old turns. The result feeds
 * cache keys, so it cannot use ContextWindow, whose limit depends on the endpoint's token counts.
 */
export function fitTurns(initialMessages: Message[], turns: Message[][], maxBytes: number): Message[] {
  const retained = structuredClone(turns);
  const isWithinLimit = (): boolean => countJsonBytes([initialMessages, retained]) <= maxBytes;
  for (const message of retained.flat()) if (!isWithinLimit()) omitReasoningText(message);
  // Signed reasoning cannot be shortened, so it is deleted if it takes over half of the available bytes.
  for (const [assistantMessage] of retained)
    if (!isWithinLimit() && countJsonBytes(assistantMessage) > (maxBytes - countJsonBytes(initialMessages)) / 2)
      deleteOpaqueFields(assistantMessage!);
  for (const message of retained.flat()) {
    if (isWithinLimit()) break;
    if (message.role === 'tool' && message.content.length > DROPPED_RESULT.length) message.content = DROPPED_RESULT;
  }
  while (retained.length && !isWithinLimit()) retained.shift();
  return [...initialMessages, ...retained.flat()];
}
