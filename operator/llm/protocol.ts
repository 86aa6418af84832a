import type { JsonSchema } from '../common/json.ts';
import type { CacheMarks } from './content-parts.ts';
import type { Completion, Message, Tokens, ToolDefinition } from './messages.ts';

/** A request field that apwa adds by itself, and omits after the endpoint rejects it. */
export type OptionalField = 'cacheMarks' | 'cacheKey' | 'encryptedReasoning' | 'outputFormat' | 'maxTokens' | 'stream';

/** Everything in a request body except its messages. The rows of a step share it. */
export interface RequestSettings {
  model: string;
  /** The Model's and the request's parameters, without the output token limit. */
  parameters: Record<string, unknown>;
  maxOutputTokens: number | undefined;
  /** Whether ChatCompletions sends the limit as max_completion_tokens. */
  usesMaxCompletionTokens: boolean;
  /** A strict schema, 'json' for any JSON object, or undefined for no constraint. */
  outputFormat: JsonSchema | 'json' | undefined;
  tools: ToolDefinition[] | undefined;
  isStreamed: boolean;
  isFlex: boolean;
  isOpenAiHost: boolean;
  includesEncryptedReasoning: boolean;
  /** OpenAI's prompt_cache_key. */
  cacheKey: string | undefined;
  /** Whether to disable the breakpoint that OpenAI adds at the end of each prompt, which is billed as a write. */
  isCacheExplicit: boolean;
}

/** The content of an HTTP 200 response. `unfinished` covers an interrupted generation and a body of any other shape. */
export interface ParsedResponse extends Omit<Completion, 'truncated'> {
  outcome: 'finished' | 'truncated' | 'refused' | 'generationFailed' | 'unfinished';
  /** The model's or the filter's explanation, with `refused`. */
  refusal?: string;
}

/** Builds the body of the equivalent non-streamed response from a stream's events. */
export interface StreamAssembler {
  /** Returns the output text that `event` adds. */
  addEvent(event: never): string;
  getBody(): object;
}

/** The stateless translation between apwa's message types and one wire protocol. */
export interface Protocol {
  /** The path of the endpoint. `basePath` is that of spec.baseURL, without a trailing slash. */
  getPath(basePath: string): string;
  /** `key` is empty if the Model has none. Names are in lower case. */
  buildHeaders(key: string): Record<string, string>;
  buildSettings(settings: RequestSettings): object;
  /** The members of the request body that hold `messages`. */
  buildPrompt(messages: Message[], marks: CacheMarks | undefined): object;
  /** `body` is a JSON object from the server, and may have any shape. */
  parseResponse(body: never): ParsedResponse;
  /** Absent if the protocol has no streams. */
  createStreamAssembler?(): StreamAssembler;
}

/** A count that is not a number, or is out of range, would make the spend NaN or negative. */
export function clampCount(count: number | null | undefined, maximum: number): number {
  return Math.max(0, Math.min(count ?? 0, maximum)) || 0;
}

/** Undefined unless `input` and `output` are valid counts. `input` includes `cached` and `cacheWrite`. */
export function buildTokens(
  { input, output, cached, cacheWrite }: Partial<Record<'input' | 'output' | 'cached' | 'cacheWrite', number | null>>,
  isDiscounted: boolean,
): Tokens | undefined {
  if (!input || output == null || !Number.isInteger(input + output) || input < 0 || output < 0) return undefined;
  const tokens: Tokens = { input, output, cached: clampCount(cached, input) };
  const writtenCount = clampCount(cacheWrite, input - tokens.cached);
  if (writtenCount) tokens.cacheWrite = writtenCount;
  if (isDiscounted) tokens.isDiscounted = true;
  return tokens;
}

/** The objects in `value`, which a faulty server may send as any JSON value. */
export function listObjects<T>(value: T[] | null | undefined): T[] {
  return Array.isArray(value) ? value.filter((item) => item && typeof item === 'object') : [];
}

/**
 * Providers require signed reasoning back unchanged and in its position, whereas the text of a turn may be shortened.
 * So `reasoning_items` holds a response's reasoning items, and null in place of each of its other items.
 */
export function extractReasoningItems<T>(items: T[], isReasoning: (item: T) => boolean): Completion['providerFields'] {
  const end = items.findLastIndex(isReasoning) + 1;
  return end ? { reasoning_items: items.slice(0, end).map((item) => (isReasoning(item) ? item : null)) } : undefined;
}

/** Inserts the reasoning items of `message` among `items`. Providers reject reasoning that no other item follows. */
export function restoreReasoningItems<T>(message: Message, items: T[]): T[] {
  const { reasoning_items: slots } = message as { reasoning_items?: (T | null)[] };
  if (!slots || !items.length) return items;
  const remainingItems = items.slice(0, -1);
  const leadingItems = slots.flatMap((slot) => slot ?? remainingItems.shift() ?? []);
  return [...leadingItems, ...remainingItems, items.at(-1)!] as T[];
}
