import type { ChatCompletion, ChatCompletionChunk } from 'openai/resources/chat/completions';
import { type Completion, getMessageText, type Tokens, type ToolCall } from '../messages.ts';
import { isDiscountedTier } from '../openai-fields.ts';
import { buildTokens, listObjects, type ParsedResponse, type StreamAssembler } from '../protocol.ts';

// The values of finish_reason for a normal stop, which differ by server. Some servers omit it.
const FINISHED = /^(|stop|tool_calls|function_call|eos|eos_token|end_turn|stop_sequence)$/i;
// A reason can have a suffix, as in Gemini's "content_filter: PROHIBITED_CONTENT".
const FILTERED = /^(content_filter|refusal|safety|recitation|prohibited_content|blocklist|spii|sensitive|guardrail)/i;
const TRUNCATED = /^(length|max_tokens|model_length|model_context_window_exceeded)\b/i;
// The fields of OpenAI's response message. Other servers reject some of them in a request.
const STANDARD_FIELDS = new Set(['role', 'content', 'tool_calls', 'function_call', 'refusal', 'annotations', 'audio']);

type Usage = NonNullable<ChatCompletion['usage']> & {
  cache_creation_input_tokens?: number;
  prompt_tokens_details?: { cache_creation_input_tokens?: number; cache_creation_tokens?: number };
};

function parseUsage(body: Partial<ChatCompletion>): Tokens | undefined {
  const usage: Usage | undefined = body.usage;
  const details = usage?.prompt_tokens_details;
  const counts = {
    input: usage?.prompt_tokens,
    output: usage?.completion_tokens,
    cached: details?.cached_tokens,
    // The first name is OpenAI's and OpenRouter's, the second Alibaba's, and the other two LiteLLM's.
    cacheWrite:
      details?.cache_write_tokens ||
      details?.cache_creation_input_tokens ||
      details?.cache_creation_tokens ||
      usage?.cache_creation_input_tokens,
  };
  const tokens = buildTokens(counts, isDiscountedTier(body));
  // Gemini counts reasoning in the total alone.
  if (tokens) tokens.output = Math.max(tokens.output, usage!.total_tokens - tokens.input || 0);
  return tokens;
}

function getProviderFields(message: object): Completion['providerFields'] {
  let fields: Completion['providerFields'];
  for (const [name, value] of Object.entries(message)) {
    const isProviderField = name === 'content' ? Array.isArray(value) : !STANDARD_FIELDS.has(name) && value !== null;
    if (isProviderField) (fields ??= {})[name] = value;
  }
  return fields;
}

/** Some servers leave out the id or send the arguments as an object. Other fields are kept because Gemini requires them. */
function normalizeToolCall(toolCall: Partial<ToolCall> | null, index: number): ToolCall {
  const rawArguments: unknown = toolCall?.function?.arguments ?? {};
  const text = typeof rawArguments === 'string' ? rawArguments : JSON.stringify(rawArguments);
  return {
    ...toolCall,
    id: toolCall?.id || `call_${index}`,
    type: 'function',
    function: { name: String(toolCall?.function?.name ?? ''), arguments: text },
  };
}

function getOutcome(choice: ChatCompletion.Choice | undefined): ParsedResponse['outcome'] {
  const finishReason: string = choice?.finish_reason ?? '';
  const isFinished = FINISHED.test(finishReason);
  if (choice?.message?.refusal || (!isFinished && FILTERED.test(finishReason))) return 'refused';
  if (!choice?.message) return 'unfinished';
  if (isFinished) return 'finished';
  return TRUNCATED.test(finishReason) ? 'truncated' : 'unfinished';
}

export function parseResponse(body: Partial<ChatCompletion>): ParsedResponse {
  const choice = body.choices?.[0];
  const message: Partial<ChatCompletion.Choice['message']> = choice?.message ?? {};
  return {
    outcome: getOutcome(choice),
    refusal: message.refusal || choice?.finish_reason,
    text: getMessageText(message),
    toolCalls: Array.isArray(message.tool_calls) ? (message.tool_calls as ToolCall[]).map(normalizeToolCall) : [],
    tokens: parseUsage(body),
    providerFields: getProviderFields(message),
  };
}

type Fields = Record<string, unknown>;

// A stream splits these strings across chunks. It repeats any other string, such as an id, or sends it once.
const SPLIT_STRINGS = new Set(['content', 'refusal', 'reasoning', 'reasoning_content', 'arguments', 'text', 'summary']);

/** Whether `delta` continues `item`. Gemini gives parallel tool calls the same index, or none, and different ids. */
function isContinuation(item: Fields, delta: Fields): boolean {
  const agreesOn = (name: string): boolean => !delta[name] || !item[name] || delta[name] === item[name];
  const isNewToolCall = delta.index === undefined && Boolean((delta.function as Fields | undefined)?.name) && !delta.id;
  return (delta.index ?? item.index) === item.index && agreesOn('id') && agreesOn('type') && !isNewToolCall;
}

function toParts(content: unknown): Fields[] {
  if (typeof content !== 'string') return listObjects(content as Fields[]);
  return content ? [{ type: 'text', text: content }] : [];
}

function mergeItems(items: Fields[], deltas: Fields[], isContent: boolean): Fields[] {
  for (const delta of deltas) {
    // Content parts have no index, so only adjacent ones of the same kind are joined.
    const candidates = isContent ? items.slice(-1).filter(({ thought }) => thought === delta.thought) : items;
    const item = candidates.findLast((candidate) => isContinuation(candidate, delta));
    if (item) mergeDelta(item, delta);
    else items.push(delta);
  }
  return items;
}

function mergeDelta(target: Fields, delta: Fields): Fields {
  for (const [name, value] of Object.entries(delta)) {
    const current = target[name];
    if (value === null || name === '__proto__') continue;
    // Mistral's `content` alternates between strings and lists of parts.
    if (Array.isArray(value) || Array.isArray(current))
      target[name] = mergeItems(
        Array.isArray(current) ? current : toParts(current),
        toParts(value),
        name === 'content',
      );
    else if (typeof value === 'object')
      target[name] = mergeDelta(current && typeof current === 'object' ? (current as Fields) : {}, value as Fields);
    else if (typeof value === 'string' && typeof current === 'string')
      target[name] = SPLIT_STRINGS.has(name) ? current + value : value || current;
    else target[name] = value;
  }
  return target;
}

export class ChunkAssembler implements StreamAssembler {
  readonly #message: Fields = {};
  readonly #body: Fields = {};
  // A stream that ends without a finish_reason was interrupted.
  #finishReason = 'interrupted';

  addEvent(chunk: ChatCompletionChunk & Fields): string {
    const choice = chunk.choices?.[0] as (ChatCompletionChunk.Choice & Fields) | undefined;
    for (const name of ['usage', 'service_tier', 'x_groq', 'error']) this.#body[name] = chunk[name] ?? this.#body[name];
    this.#body.error ??= choice?.error;
    this.#finishReason = choice?.finish_reason || this.#finishReason;
    const delta = choice?.delta ?? {};
    const text = getMessageText(delta);
    mergeDelta(this.#message, delta as Fields);
    return text;
  }

  getBody(): object {
    for (const toolCall of listObjects(this.#message.tool_calls as Fields[])) delete toolCall.index;
    return { ...this.#body, choices: [{ message: this.#message, finish_reason: this.#finishReason }] };
  }
}
