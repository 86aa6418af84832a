import type { ErrorResponse } from '@anthropic-ai/sdk/resources/shared';
import type { Message, RawMessageStreamEvent, StopReason } from '@anthropic-ai/sdk/resources/messages/messages';
import type { Tokens, ToolCall } from '../messages.ts';
import {
  buildTokens,
  clampCount,
  extractReasoningItems,
  listObjects,
  type ParsedResponse,
  type StreamAssembler,
} from '../protocol.ts';

const OUTCOMES = new Map<StopReason | null | undefined, ParsedResponse['outcome']>([
  ['end_turn', 'finished'],
  ['stop_sequence', 'finished'],
  ['tool_use', 'finished'],
  ['max_tokens', 'truncated'],
  ['model_context_window_exceeded', 'truncated'],
  ['refusal', 'refused'],
  ['schema_enforcement_failed', 'generationFailed'],
]);

/** `input_tokens` excludes the tokens that were read from the cache or written to it. */
function parseUsage({ usage }: Partial<Message>): Tokens | undefined {
  if (!usage) return undefined;
  const cached = clampCount(usage.cache_read_input_tokens, Infinity);
  const cacheWrite = clampCount(usage.cache_creation_input_tokens, Infinity);
  const counts = { input: usage.input_tokens + cached + cacheWrite, output: usage.output_tokens, cached, cacheWrite };
  return buildTokens(counts, usage.service_tier === 'batch');
}

export function parseResponse(body: Partial<Message>): ParsedResponse {
  const blocks = listObjects(body.content);
  const toolCalls = blocks
    .filter((block) => block.type === 'tool_use')
    .map(({ id, name, input }, index): ToolCall => ({
      id: id || `call_${index}`,
      type: 'function',
      function: { name: name ?? '', arguments: typeof input === 'string' ? input : JSON.stringify(input ?? {}) },
    }));
  return {
    outcome: OUTCOMES.get(body.stop_reason) ?? 'unfinished',
    refusal: body.stop_details?.explanation ?? 'refusal',
    text: blocks.map((block) => (block.type === 'text' ? block.text : '')).join(''),
    toolCalls,
    tokens: parseUsage(body),
    providerFields: extractReasoningItems(blocks, ({ type }) => type === 'thinking' || type === 'redacted_thinking'),
  };
}

export class EventAssembler implements StreamAssembler {
  readonly #message: Record<string, unknown> = {};
  readonly #usage: Record<string, unknown> = {};
  /** By index. The `input` of a tool call is its JSON text, once a delta has arrived. */
  readonly #blocks = new Map<number, Record<string, unknown>>();

  addEvent(event: RawMessageStreamEvent | ErrorResponse): string {
    if ('error' in event) this.#message.error = event.error;
    else if (event.type === 'message_start') this.#updateUsage(event.message.usage);
    else if (event.type === 'message_delta') {
      Object.assign(this.#message, event.delta);
      this.#updateUsage(event.usage);
    } else if (event.type === 'content_block_start') {
      this.#blocks.set(event.index, { ...event.content_block });
      if (event.content_block.type === 'text') return event.content_block.text ?? '';
    } else if (event.type === 'content_block_delta') {
      const { index, delta } = event;
      if (delta.type === 'text_delta') return this.#append(index, 'text', delta.text);
      if (delta.type === 'thinking_delta') this.#append(index, 'thinking', delta.thinking);
      else if (delta.type === 'signature_delta') this.#append(index, 'signature', delta.signature);
      else if (delta.type === 'input_json_delta') this.#append(index, 'input', delta.partial_json);
    }
    return '';
  }

  /** Counts are cumulative, and null where they have not changed. */
  #updateUsage(usage: object | undefined): void {
    for (const [name, value] of Object.entries(usage ?? {})) this.#usage[name] = value ?? this.#usage[name];
  }

  #append(index: number, field: string, text: string): string {
    const block = this.#blocks.get(index)!;
    if (text) block[field] = (typeof block[field] === 'string' ? block[field] : '') + text;
    return text;
  }

  getBody(): object {
    // The output count of message_start is provisional, so an interrupted stream has no known usage.
    const usage = this.#message.stop_reason ? this.#usage : undefined;
    return { ...this.#message, usage, content: [...this.#blocks.values()] };
  }
}
