import type { Response, ResponseOutputItem, ResponseStreamEvent } from 'openai/resources/responses/responses';
import type { Tokens, ToolCall } from '../messages.ts';
import { isDiscountedTier } from '../openai-fields.ts';
import {
  buildTokens,
  extractReasoningItems,
  listObjects,
  type ParsedResponse,
  type StreamAssembler,
} from '../protocol.ts';

function parseUsage(body: Partial<Response>): Tokens | undefined {
  const { usage } = body;
  const counts = {
    input: usage?.input_tokens,
    output: usage?.output_tokens,
    cached: usage?.input_tokens_details?.cached_tokens,
    cacheWrite: usage?.input_tokens_details?.cache_write_tokens,
  };
  return buildTokens(counts, isDiscountedTier(body));
}

function getOutcome({ status, incomplete_details: details, output }: Partial<Response>): ParsedResponse['outcome'] {
  if (details?.reason === 'content_filter') return 'refused';
  if (details?.reason === 'max_output_tokens' || (status === 'incomplete' && !details?.reason)) return 'truncated';
  const isFinished = (status ?? 'completed') === 'completed' && Array.isArray(output);
  if (!isFinished) return 'unfinished';
  return listObjects(output).some((item) => 'status' in item && item.status === 'incomplete')
    ? 'truncated'
    : 'finished';
}

/** An item with only an id refers to a stored response, and there is none. */
function isReplayable(item: ResponseOutputItem): boolean {
  return item.type !== 'reasoning' || Boolean(item.encrypted_content || item.content?.length);
}

export function parseResponse(body: Partial<Response>): ParsedResponse {
  const items = listObjects(body.output).filter(isReplayable);
  const toolCalls = items
    .filter((item) => item.type === 'function_call')
    .map((item, index): ToolCall => ({
      id: item.call_id || `call_${index}`,
      type: 'function',
      function: {
        name: item.name ?? '',
        arguments: typeof item.arguments === 'string' ? item.arguments : JSON.stringify(item.arguments ?? {}),
      },
    }));
  // Commentary announces the model's next action, and is not part of a final output.
  const messages = items
    .filter((item) => item.type === 'message')
    .filter(({ phase }) => toolCalls.length || phase !== 'commentary');
  const parts = messages.flatMap(({ content }) => listObjects(content));
  const refusal = parts.find((part) => part.type === 'refusal');
  const phase = messages.at(-1)?.phase;
  const reasoningFields = extractReasoningItems(items, ({ type }) => type === 'reasoning');
  return {
    outcome: refusal ? 'refused' : getOutcome(body),
    refusal: refusal?.refusal ?? body.incomplete_details?.reason,
    text: parts.map((part) => (part.type === 'output_text' ? part.text : '')).join(''),
    toolCalls,
    tokens: parseUsage(body),
    providerFields: phase ? { ...reasoningFields, phase } : reasoningFields,
  };
}

export class EventAssembler implements StreamAssembler {
  // A stream that ends without a terminal event was interrupted.
  #response: Partial<Response> = { status: 'in_progress' };
  #error: unknown;
  #isCommentary = false;
  readonly #items: ResponseOutputItem[] = [];

  addEvent(event: ResponseStreamEvent): string {
    if (event.type === 'response.output_text.delta') return this.#isCommentary ? '' : (event.delta ?? '');
    if (event.type === 'response.output_item.added')
      this.#isCommentary = event.item?.type === 'message' && event.item.phase === 'commentary';
    else if (event.type === 'response.output_item.done') this.#items.push(event.item);
    else if (['response.completed', 'response.incomplete', 'response.failed'].includes(event.type))
      this.#response = (event as { response: Response }).response;
    else if ('error' in event) this.#error = event.error;
    else if (event.type === 'error') this.#error = { code: event.code, message: event.message };
    return '';
  }

  getBody(): object {
    const { output, error } = this.#response;
    // Some gateways leave the items out of the terminal event.
    return { ...this.#response, output: output?.length ? output : this.#items, error: error ?? this.#error };
  }
}
