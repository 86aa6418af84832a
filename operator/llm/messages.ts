import type { ModelSpec } from '../api/v1alpha1/model.ts';
import type { JsonSchema } from '../common/json.ts';

// Cache keys and cached planner turns contain these types as JSON, so their field names and field order must not change.

export interface Image {
  /** Identifies the image's bytes in cache keys. */
  digest: string;
  mediaType: string;
  width: number;
  height: number;
  /** The bytes in base64. It is set just before the request is sent, and is never part of a key. */
  data?: string;
}

export interface TextMessage {
  role: 'system' | 'user';
  content: string;
  /** Only on a user message. They are sent before `content`. */
  images?: Image[];
}

/** At run time it can also carry a completion's `providerFields`, which may replace `content` with a list of parts. */
export interface AssistantMessage {
  role: 'assistant';
  content: string | null;
  tool_calls?: ToolCall[];
}

export interface ToolResultMessage {
  role: 'tool';
  tool_call_id: string;
  content: string;
}

export type Message = TextMessage | AssistantMessage | ToolResultMessage;

export interface ToolCall {
  id: string;
  type: 'function';
  /** `arguments` is the model's JSON text, which may be invalid. */
  function: { name: string; arguments: string };
}

export interface ToolDefinition {
  type: 'function';
  function: { name: string; description?: string; parameters?: Record<string, unknown> };
}

export interface ChatRequest {
  messages: Message[];
  schema?: JsonSchema;
  tools?: ToolDefinition[];
  /** This request's output token limit. The Model's limit applies if it is lower. */
  maxOutputTokens?: number;
  /** Asks for the embedding of each message. */
  isEmbedding?: boolean;
  /** Overrides the Model's parameters. */
  parameters?: Record<string, unknown>;
  /** The number of leading messages to mark for the provider's cache, because other requests start with them too. */
  sharedMessageCount?: number;
  /** The length, in UTF-16 units, of the shared text that starts the message after those. */
  sharedTextLength?: number;
  /** Absent for the standard tier. */
  serviceTier?: 'Flex';
  /** If set, the response is streamed and this receives each text delta. */
  onText?: (text: string) => void;
}

/** `cached` and `cacheWrite` are disjoint parts of `input`. Reasoning tokens are part of `output`. */
export interface Tokens {
  input: number;
  output: number;
  cached: number;
  /** Tokens written to the provider's prompt cache. Absent when there are none. */
  cacheWrite?: number;
  /** Set if the response was billed at the Batch or Flex price. */
  isDiscounted?: boolean;
}

export interface Completion {
  text: string;
  toolCalls: ToolCall[];
  truncated: boolean;
  tokens?: Tokens;
  /** The message's nonstandard fields, such as `reasoning_content`, and `content` if it is a list of parts. */
  providerFields?: Record<string, unknown>;
}

const MIN_RESPONSES_OUTPUT_TOKENS = 16;

/** Raises `limit` to the lowest that the protocol accepts. */
export function clampOutputLimit(limit: number, { protocol }: Pick<ModelSpec, 'protocol'>): number {
  return protocol === 'Responses' ? Math.max(limit, MIN_RESPONSES_OUTPUT_TOKENS) : limit;
}

export function isEmbeddingModel({ protocol }: Pick<ModelSpec, 'protocol'>): boolean {
  return protocol === 'Embeddings';
}

/** The output token limit in the Model's parameters, under any of its names. */
export function getMaxOutputTokens({
  parameters,
  protocol,
}: Pick<ModelSpec, 'parameters' | 'protocol'>): number | undefined {
  // An embedding has no output tokens, and callers read 0 as no limit.
  if (isEmbeddingModel({ protocol })) return 1;
  const nativeLimit = protocol === 'Responses' ? parameters?.max_output_tokens : undefined;
  const limit = parameters?.max_completion_tokens ?? parameters?.max_tokens ?? nativeLimit;
  return typeof limit === 'number' && limit > 0 ? clampOutputLimit(limit, { protocol }) : undefined;
}

/** A budget needs a worst case for every request, so this limit applies if the Model sets none. */
export const DEFAULT_MAX_OUTPUT_TOKENS = 4096;

/** The share of contextWindow that is reserved for the output of a Model that sets no limit. */
export function getDefaultOutputTokens({ contextWindow = Infinity }: ModelSpec): number {
  return Math.min(contextWindow / 4, DEFAULT_MAX_OUTPUT_TOKENS);
}

/** The tokens that contextWindow leaves for a prompt. `maxOutputTokens` can only lower the share of the output. */
export function getMaxPromptTokens(spec: ModelSpec, maxOutputTokens: number = Infinity): number {
  const contextWindow = spec.contextWindow ?? Infinity;
  return contextWindow - Math.min(maxOutputTokens, getMaxOutputTokens(spec) ?? getDefaultOutputTokens(spec));
}

/** The text of a message or a stream delta, without reasoning parts. Mistral's reasoning models send a list of parts. */
export function getMessageText({ content }: { content?: unknown }): string {
  if (!Array.isArray(content)) return String((content as string | null | undefined) ?? '');
  return (content as ({ type?: string; text?: string; thought?: boolean } | null)[])
    .map((part) => (part?.thought || /think|thought|reason/.test(part?.type ?? '') ? '' : (part?.text ?? '')))
    .join('');
}

/** Undefined if `message` has none. */
export function getImages(message: Message): Image[] | undefined {
  return message.role === 'user' && message.images?.length ? message.images : undefined;
}

/** Images are not counted. */
export function countMessageBytes(messages: Message[]): number {
  let bytes = 0;
  for (const message of messages) {
    const { content } = message;
    // An assistant message can have tool calls and provider fields.
    const isTextOnly =
      typeof content === 'string' && (message.role !== 'assistant' || Object.keys(message).length === 2);
    bytes += Buffer.byteLength(isTextOnly ? content : JSON.stringify(message));
  }
  return bytes;
}

// Role markers per message, and the system prompt that some chat templates add by themselves.
const MESSAGE_OVERHEAD_TOKENS = 8;
const TEMPLATE_OVERHEAD_TOKENS = 64;

const definitionSizes = new WeakMap<object, number>();

/** Every request of a step sends the same schema, so it is measured once. */
function countDefinitionBytes(definition: object | undefined): number {
  if (!definition) return 0;
  return definitionSizes.getOrInsertComputed(definition, () => Buffer.byteLength(JSON.stringify(definition)));
}

// Pixtral has the smallest patch of the models that bill by area: one token for 16 by 16 pixels, and one per row.
const MIN_PATCH_PIXELS = 16;
// Models that bill by tile scale any image to a fixed grid. Llama 3.2 Vision has the largest: 4 tiles of 1,601 tokens.
const MAX_TILED_IMAGE_TOKENS = 6500;
// gpt-4o-mini bills 2,833 tokens plus 5,667 for each of up to 8 tiles.
const MAX_GPT_4O_MINI_IMAGE_TOKENS = 48_169;

/** An upper bound on the tokens of one image. `model` is the model's id at its endpoint. */
export function computeMaxImageTokens({ width, height }: Pick<Image, 'width' | 'height'>, model: string = ''): number {
  if (model.includes('4o-mini')) return MAX_GPT_4O_MINI_IMAGE_TOKENS;
  const patchCount = (Math.ceil(width / MIN_PATCH_PIXELS) + 1) * Math.ceil(height / MIN_PATCH_PIXELS);
  return Math.max(patchCount, MAX_TILED_IMAGE_TOKENS);
}

// Anthropic adds a system prompt of its own to a request with tools or an output format.
const ANTHROPIC_OVERHEAD_TOKENS = 800;

/** An upper bound on the prompt's tokens, for any tokenizer, because none produces more than one token per byte. */
export function computeMaxPromptTokens({ messages, schema, tools }: ChatRequest, spec?: ModelSpec): number {
  let addedTokens = spec?.protocol === 'AnthropicMessages' && (schema ?? tools) ? ANTHROPIC_OVERHEAD_TOKENS : 0;
  for (const message of messages)
    for (const image of getImages(message) ?? []) addedTokens += computeMaxImageTokens(image, spec?.model);
  const definitionByteCount = countDefinitionBytes(schema) + countDefinitionBytes(tools);
  return (
    countMessageBytes(messages) +
    definitionByteCount +
    addedTokens +
    messages.length * MESSAGE_OVERHEAD_TOKENS +
    TEMPLATE_OVERHEAD_TOKENS
  );
}
