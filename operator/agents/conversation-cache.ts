import { type ChatRequest, countMessageBytes, type Message, type ToolDefinition } from '../llm/messages.ts';

/** Providers cache at least 1,024 tokens. Dense text, such as JSON or CJK, has about 3 bytes per token. */
export const MIN_SHARED_BYTES = 3 * 1024;
// A write costs 0.25 of the input price extra and a read saves 0.9, so a write pays off above this chance of a read.
const MIN_READ_PROBABILITY = 0.25 / 0.9;

/** The fields of a ChatRequest that say where its shared text ends. */
export type CacheMarks = Pick<ChatRequest, 'sharedMessageCount' | 'sharedTextLength'>;

/** Marks all of `messages` for the conversation's next request, if they are long enough for a provider to cache. */
export function markConversation(messages: Message[], tools: ToolDefinition[]): CacheMarks | undefined {
  const byteCount = countMessageBytes(messages) + Buffer.byteLength(JSON.stringify(tools));
  return byteCount < MIN_SHARED_BYTES ? undefined : { sharedMessageCount: messages.length };
}

/** How often each turn of one agent's conversations was followed by another. */
export class TurnStatistics {
  readonly #turns: { responseCount: number; continuedCount: number }[] = [];

  recordTurn(turnIndex: number, isContinued: boolean): void {
    const turn = (this.#turns[turnIndex] ??= { responseCount: 0, continuedCount: 0 });
    turn.responseCount++;
    if (isContinued) turn.continuedCount++;
  }

  /** A turn with no record is assumed to continue. */
  isWorthCaching(turnIndex: number): boolean {
    const { responseCount = 0, continuedCount = 0 } = this.#turns[turnIndex] ?? {};
    return (continuedCount + 1) / (responseCount + 1) > MIN_READ_PROBABILITY;
  }
}
