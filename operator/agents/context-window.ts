import { ApwaError } from '../api/errors.ts';
import type { ModelSpec } from '../api/v1alpha1/model.ts';
import { SPLIT_ADVICE } from '../api/v1alpha1/split.ts';
import { BYTES_PER_TOKEN } from '../common/text.ts';
import { countMessageBytes, getMaxPromptTokens, type Message, type ToolDefinition } from '../llm/messages.ts';

// Tool results are often JSON, code or numbers, which have more tokens per byte than prose.
const BYTES_PER_ADDED_TOKEN = BYTES_PER_TOKEN - 1;
/** A truncated text keeps this much at least, which includes a notice at its end. */
const MIN_TEXT_BYTES = 256;
/** The size of the marker that `truncateMiddle` inserts, with a margin for characters that it splits. */
const MARKER_BYTES = 48;
const OMITTED = '[Omitted to fit the context window.]';
const STANDARD_FIELDS = ['role', 'content', 'tool_calls', 'tool_call_id'];

/** Keeps about `maxBytes` of `text`: its start, and its end, where a tool prints errors. */
export function truncateMiddle(text: string, maxBytes: number): string {
  const buffer = Buffer.from(text.toWellFormed());
  if (buffer.length <= maxBytes) return buffer.toString();
  const halfBytes = Math.floor(maxBytes / 2);
  const [start, end] = [buffer.toString('utf8', 0, halfBytes), buffer.toString('utf8', buffer.length - halfBytes)];
  return `${start}\n[${buffer.length - 2 * halfBytes} bytes left out]\n${end}`;
}

/** Replaces plain-text reasoning. The fields stay because DeepSeek requires them, and signed ones cannot be edited. */
export function omitReasoningText(message: Message): void {
  const fields = message as unknown as Record<string, unknown>;
  for (const name of ['reasoning_content', 'reasoning']) {
    if (typeof fields[name] === 'string' && fields[name].length > OMITTED.length) fields[name] = OMITTED;
  }
}

/** Deletes the provider fields that cannot be shortened, such as `reasoning_details`. */
export function deleteOpaqueFields(message: Message): void {
  for (const [name, value] of Object.entries(message))
    if (typeof value === 'object' && !STANDARD_FIELDS.includes(name)) Reflect.deleteProperty(message, name);
}

export function createPromptTooLongError(model: string): ApwaError {
  return new ApwaError(
    'PromptTooLong',
    `The conversation does not fit the contextWindow of Model "${model}". Lower max_tokens, or shorten the input. ${SPLIT_ADVICE}`,
  );
}

/** Shortens the longest texts of `messages` by `excessBytes` in total, so that short ones stay whole. */
function truncateLongest(messages: Message[], excessBytes: number): void {
  const texts = messages
    .flatMap((message) =>
      typeof message.content === 'string' ? { message, bytes: Buffer.byteLength(message.content) } : [],
    )
    .sort((a, b) => a.bytes - b.bytes);
  let remainingBytes = texts.reduce((sum, { bytes }) => sum + bytes, -excessBytes);
  for (const [index, { message, bytes }] of texts.entries()) {
    const maxBytes = Math.max(MIN_TEXT_BYTES, Math.floor(remainingBytes / (texts.length - index)));
    if (bytes > maxBytes) message.content = truncateMiddle(message.content as string, maxBytes - MARKER_BYTES);
    remainingBytes -= Math.min(bytes, maxBytes);
  }
}

/** Keeps the requests of one conversation within a Model's contextWindow. Ollama would drop the prompt silently. */
export class ContextWindow {
  readonly #maxTokens: number;
  readonly #toolBytes: number;
  #maxBytes: number;

  /** `maxOutputTokens` is a client's own limit, if it has one. */
  constructor(spec: ModelSpec, tools?: ToolDefinition[], maxOutputTokens?: number) {
    this.#maxTokens = getMaxPromptTokens(spec, maxOutputTokens);
    this.#toolBytes = tools && spec.contextWindow ? Buffer.byteLength(JSON.stringify(tools)) : 0;
    this.#maxBytes = this.#maxTokens * BYTES_PER_TOKEN - this.#toolBytes;
  }

  /** Lowers the limit if the endpoint counted more `inputTokens` in `messages` than their size suggests. */
  calibrate(messages: Message[], inputTokens: number | undefined): void {
    if (!inputTokens || this.#maxTokens === Infinity) return;
    this.#maxBytes = Math.min(
      this.#maxTokens * BYTES_PER_TOKEN - this.#toolBytes,
      countMessageBytes(messages) + (this.#maxTokens - inputTokens) * BYTES_PER_ADDED_TOKEN,
    );
  }

  /**
   * `prompt` followed by as much of `turns` as fits, or undefined if `prompt` and the shortest form of the latest turn do
   * not. A turn is an assistant message and the replies to it. `prompt` is never changed.
   */
  fit(prompt: Message[], turns: Message[][] = []): Message[] | undefined {
    const allMessages = turns.length ? [...prompt, ...turns.flat()] : prompt;
    if (this.#maxBytes === Infinity) return allMessages;
    let excessBytes = countMessageBytes(allMessages) - this.#maxBytes;
    if (excessBytes <= 0) return allMessages;

    const earlierTurns = turns.map((turn) => turn.map((message) => ({ ...message })));
    const latestTurn = earlierTurns.pop() ?? [];
    const shrinkMessages = (messages: Message[], change: (message: Message) => void): void => {
      for (const message of messages) {
        if (excessBytes <= 0) return;
        excessBytes -= countMessageBytes([message]);
        change(message);
        excessBytes += countMessageBytes([message]);
      }
    };
    const truncateMessages = (messages: Message[]): void => {
      if (excessBytes <= 0) return;
      const originalBytes = countMessageBytes(messages);
      truncateLongest(messages, excessBytes);
      excessBytes -= originalBytes - countMessageBytes(messages);
    };

    // From the least useful part to the most useful.
    shrinkMessages([...earlierTurns.flat(), ...latestTurn], omitReasoningText);
    truncateMessages(latestTurn.slice(0, 1));
    shrinkMessages(earlierTurns.flat(), (message) => {
      if (message.role === 'tool' && message.content.length > MIN_TEXT_BYTES) message.content = OMITTED;
    });
    // Earlier turns record the work done, so they may keep half of `freeBytes` before the latest results are
    // truncated.
    const freeBytes = this.#maxBytes - countMessageBytes(prompt);
    const dropTurn = (): void => void (excessBytes -= countMessageBytes(earlierTurns.shift()!));
    while (excessBytes > 0 && earlierTurns.length && countMessageBytes(earlierTurns.flat()) > freeBytes / 2) dropTurn();
    truncateMessages(latestTurn.slice(1));
    while (excessBytes > 0 && earlierTurns.length) dropTurn();
    shrinkMessages(latestTurn, deleteOpaqueFields);
    return excessBytes > 0 ? undefined : [...prompt, ...earlierTurns.flat(), ...latestTurn];
  }
}
