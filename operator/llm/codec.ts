import { hash } from 'node:crypto';
import type { ModelSpec } from '../api/v1alpha1/model.ts';
import { anthropicMessages } from './anthropic-messages/protocol.ts';
import { chatCompletions } from './chat-completions/protocol.ts';
import type { CacheMarks } from './content-parts.ts';
import { findEmbeddedError } from './embedded-error.ts';
import { embeddings } from './embeddings/protocol.ts';
import { classifyHttpError, type HttpResponse, MAX_DETAIL_LENGTH, RequestError } from './errors.ts';
import {
  isEmbeddingModel,
  type ChatRequest,
  clampOutputLimit,
  type Completion,
  computeMaxPromptTokens,
  getDefaultOutputTokens,
  getMaxOutputTokens,
  getMessageText,
  type Message,
  type Tokens,
} from './messages.ts';
import { getOutputFormat, omitSchemaStatement } from './output-format.ts';
import { isPromptTruncated } from './prompt-truncation.ts';
import type { OptionalField, Protocol, RequestSettings } from './protocol.ts';
import { responses } from './responses/protocol.ts';

const PROTOCOLS: Record<NonNullable<ModelSpec['protocol']>, Protocol> = {
  ChatCompletions: chatCompletions,
  Responses: responses,
  AnthropicMessages: anthropicMessages,
  Embeddings: embeddings,
};

const OPENAI_HOST = /(^|\.)(api\.openai\.com|openai\.azure\.com)$/;
const ANTHROPIC_HOST = 'api.anthropic.com';
const GEMINI_HOST = 'generativelanguage.googleapis.com';
// OpenAI's models before GPT-5.6, which cache any prefix for free and reject marks.
const EARLY_OPENAI_MODEL = /^(openai\/|ft:)?(gpt-[34]|gpt-5(\.[0-5])?(?![.\d])|o[134](-|:|$))/;
// Gateways pass Anthropic's cache_control through on ChatCompletions.
const ANTHROPIC_MODEL = /claude|anthropic/i;
// No provider caches a shorter prompt.
const MIN_CACHED_TOKENS = 1024;
// The steps of a job alternate, so the settings of several are kept.
const MAX_CACHED_SETTINGS = 8;

/** How the error text of a server that rejects each field names it. */
const FIELD_PATTERNS = Object.entries({
  cacheMarks: /prompt_cache_(options|breakpoint)|cache_control/,
  cacheKey: /prompt_cache_key/,
  encryptedReasoning: /encrypted.content.{0,40}not supported|\binclude\b/i,
  // Anthropic limits the complexity of a schema, and its older models have no output format.
  outputFormat: /output_config|output.format|too complex|union types|compiled grammar/i,
  // Reasoning models accept only max_completion_tokens, and Ollama only max_tokens.
  maxTokens: /max_tokens.*max_completion_tokens|unsupported parameter\W+max_tokens/is,
  stream: /\bstream/i,
} satisfies Record<OptionalField, RegExp>) as [OptionalField, RegExp][];

export interface EncodeOptions {
  /** The budget's output token limit, for a Model that sets none. */
  maxOutputTokens?: number;
  /** Streams the response although the request has no `onText`. */
  prefersStream?: boolean;
  /** Omitted from this request, in addition to the fields that the endpoint has rejected. */
  omittedFields?: OptionalField[];
}

export interface EncodedRequest {
  /** JSON text. */
  body: string;
  isStreamed: boolean;
  /** The optional fields in `body`. */
  optionalFields: OptionalField[];
}

/** RequestSettings before the Model's and the request's parameters are merged, so that members compare by identity. */
type SettingsKey = Omit<RequestSettings, 'model' | 'parameters' | 'isOpenAiHost'> & Pick<ChatRequest, 'parameters'>;

function parseJsonObject(text: string): object {
  try {
    const value: unknown = JSON.parse(text);
    return typeof value === 'object' && value ? value : {};
  } catch {
    // Reported like any other response without a message.
    return {};
  }
}

/** Encodes one Model's requests and decodes its responses, for live and batch requests alike. It does no I/O. */
export class Codec {
  readonly protocol: Protocol;
  /** The URL of the endpoint, with the query string of spec.baseURL. */
  readonly url: URL;
  readonly #spec: ModelSpec;
  readonly #isOpenAiHost: boolean;
  readonly #cacheMarkField: CacheMarks['field'];
  /** llama.cpp and SGLang accept a schema on every protocol and never show it, and no response reveals that. */
  readonly #showsSchemaToModel: boolean;
  readonly #rejectedFields = new Set<OptionalField>();
  readonly #cachedSettings: { key: SettingsKey; text: string }[] = [];
  /** Whether the endpoint may bill a cache write that the request did not ask for. */
  #billsImplicitWrites: boolean;

  constructor(spec: ModelSpec) {
    const { protocol = 'ChatCompletions', structuredOutput } = spec;
    this.#spec = spec;
    this.protocol = PROTOCOLS[protocol];
    this.url = new URL(spec.baseURL);
    this.url.pathname = this.protocol.getPath(this.url.pathname.replace(/\/+$/, ''));
    this.#isOpenAiHost = OPENAI_HOST.test(this.url.hostname);
    this.#billsImplicitWrites = this.#isOpenAiHost || protocol === 'Responses';
    const hasAnthropicRules =
      protocol === 'AnthropicMessages' || (protocol === 'ChatCompletions' && ANTHROPIC_MODEL.test(spec.model));
    this.#cacheMarkField = hasAnthropicRules ? 'cache_control' : 'prompt_cache_breakpoint';
    // Known in advance, because a batch would learn of a rejection only hours later.
    if (EARLY_OPENAI_MODEL.test(spec.model)) this.omitFields(['cacheMarks']);
    if (this.url.hostname === GEMINI_HOST) this.omitFields(['cacheMarks', 'cacheKey']);
    if (isEmbeddingModel(spec)) this.omitFields(['cacheMarks', 'cacheKey', 'stream']);
    const isFirstParty = protocol === 'AnthropicMessages' ? this.url.hostname === ANTHROPIC_HOST : this.#isOpenAiHost;
    this.#showsSchemaToModel = isFirstParty || structuredOutput === 'SchemaOnly';
  }

  encode(request: ChatRequest, options: EncodeOptions = {}): EncodedRequest {
    const { protocol = 'ChatCompletions', structuredOutput, parameters } = this.#spec;
    const { messages, schema, tools, sharedMessageCount, sharedTextLength } = request;
    if (isEmbeddingModel(this.#spec) && !request.isEmbedding)
      throw new RequestError(
        'fail',
        'InvalidModel',
        'The Model has "protocol: Embeddings", so it cannot generate text.',
      );
    const optionalFields: OptionalField[] = [];
    const useField = (field: OptionalField): boolean =>
      !this.#rejectedFields.has(field) && !options.omittedFields?.includes(field) && optionalFields.push(field) > 0;

    const hasOpenAiRules = this.#cacheMarkField === 'prompt_cache_breakpoint';
    const hasSharedPrefix = Boolean(sharedMessageCount || sharedTextLength);
    // OpenAI adds a breakpoint at the end of each prompt. Only the next turn of a conversation with tools reads it.
    const disablesImplicitWrite =
      hasOpenAiRules &&
      !tools &&
      (hasSharedPrefix || (this.#billsImplicitWrites && computeMaxPromptTokens(request) >= MIN_CACHED_TOKENS));
    const isMarkImplicit = hasOpenAiRules && tools && sharedMessageCount === messages.length;
    const hasMarks = ((hasSharedPrefix && !isMarkImplicit) || disablesImplicitWrite) && useField('cacheMarks');

    let outputFormat = schema && getOutputFormat(schema, structuredOutput);
    if (outputFormat && protocol === 'AnthropicMessages' && !useField('outputFormat')) outputFormat = undefined;
    const maxOutputTokens = this.#computeOutputLimit(request, options.maxOutputTokens);
    const isStreamed = Boolean(request.onText ?? (options.prefersStream && useField('stream')));
    const settings = this.#serializeSettings({
      parameters: request.parameters,
      maxOutputTokens,
      usesMaxCompletionTokens:
        protocol === 'ChatCompletions' &&
        maxOutputTokens !== undefined &&
        (Boolean(request.parameters?.max_completion_tokens ?? parameters?.max_completion_tokens) ||
          this.url.hostname === 'api.openai.com' ||
          !useField('maxTokens')),
      outputFormat,
      tools,
      isStreamed,
      isFlex: request.serviceTier === 'Flex',
      includesEncryptedReasoning: protocol === 'Responses' && Boolean(tools) && useField('encryptedReasoning'),
      cacheKey: hasSharedPrefix && hasOpenAiRules && useField('cacheKey') ? computeCacheKey(request) : undefined,
      isCacheExplicit: hasMarks && disablesImplicitWrite,
    });
    const isSchemaShown = this.#showsSchemaToModel && typeof outputFormat === 'object';
    const prompt = this.protocol.buildPrompt(
      isSchemaShown ? omitSchemaStatement(messages, schema!) : messages,
      hasMarks ? buildCacheMarks(request, this.#cacheMarkField) : undefined,
    );
    return { body: settings + JSON.stringify(prompt).slice(1), isStreamed, optionalFields };
  }

  /** The lowest of the limits in the parameters, the request and the budget. */
  #computeOutputLimit(request: ChatRequest, budgetLimit: number | undefined): number | undefined {
    const parameterLimit =
      getMaxOutputTokens({ protocol: this.#spec.protocol, parameters: request.parameters }) ??
      getMaxOutputTokens(this.#spec);
    const limit = Math.min(parameterLimit ?? Infinity, request.maxOutputTokens ?? Infinity, budgetLimit ?? Infinity);
    if (limit < Infinity) return clampOutputLimit(limit, this.#spec);
    // The protocol requires a limit.
    return this.#spec.protocol === 'AnthropicMessages' ? Math.ceil(getDefaultOutputTokens(this.#spec)) : undefined;
  }

  /** Returns a JSON object with a comma in place of its closing brace. */
  #serializeSettings(key: SettingsKey): string {
    const names = Object.keys(key) as (keyof SettingsKey)[];
    const cached = this.#cachedSettings.find((entry) => names.every((name) => entry.key[name] === key[name]));
    if (cached) return cached.text;
    const {
      max_tokens: _maxTokens,
      max_completion_tokens: _maxCompletionTokens,
      ...parameters
    } = { ...this.#spec.parameters, ...key.parameters };
    const settings = { ...key, model: this.#spec.model, parameters, isOpenAiHost: this.#isOpenAiHost };
    const text = `${JSON.stringify(this.protocol.buildSettings(settings)).slice(0, -1)},`;
    if (this.#cachedSettings.unshift({ key, text }) > MAX_CACHED_SETTINGS) this.#cachedSettings.pop();
    return text;
  }

  /**
   * Omits from later requests those of `sentFields` that an error response names. Returns whether it names any, in which
   * case the request is to be encoded and sent again. By default every field counts as sent.
   */
  omitNamedFields({ status, body }: HttpResponse, messages: Message[], sentFields?: OptionalField[]): boolean {
    if (status !== 400 && status !== 422) return false;
    const namedFields = FIELD_PATTERNS.filter(
      ([field, pattern]) =>
        (sentFields?.includes(field) ?? true) && pattern.test(body) && !isEcho(pattern, body, messages),
    ).map(([field]) => field);
    this.omitFields(namedFields);
    return namedFields.length > 0;
  }

  omitFields(fields: OptionalField[]): void {
    for (const field of fields) this.#rejectedFields.add(field);
  }

  hasRejected(field: OptionalField): boolean {
    return this.#rejectedFields.has(field);
  }

  /** Returns the completion in a response to `request`, or throws a RequestError. */
  decode(
    response: HttpResponse,
    request: ChatRequest,
    options: Pick<EncodeOptions, 'maxOutputTokens'> = {},
  ): Completion {
    const { messages } = request;
    if (response.status !== 200) throw classifyHttpError(response, messages);
    const body = parseJsonObject(response.body);
    const parsed = this.protocol.parseResponse(body as never);
    const { outcome, text, toolCalls, tokens, providerFields } = parsed;
    const billed = tokens ?? 'unknown';
    if (tokens?.cacheWrite) this.#billsImplicitWrites = true;
    const embeddedError = findEmbeddedError(body);
    if (embeddedError) {
      const failure = classifyHttpError({ ...embeddedError, headers: response.headers }, messages);
      // Whatever the status, a generation that had started is billed.
      throw tokens || text ? Object.assign(failure, { billed }) : failure;
    }
    if (outcome === 'refused') {
      const detail = String(parsed.refusal).slice(0, MAX_DETAIL_LENGTH);
      throw new RequestError('fail', 'Refused', 'The model or its filter refused to answer.', { billed, detail });
    }
    if (outcome === 'generationFailed') {
      const message = 'The endpoint could not generate an output that matches the schema.';
      throw new RequestError('retry', 'GenerationFailed', message, { billed });
    }
    if (outcome === 'unfinished') {
      const detail = response.body.slice(0, MAX_DETAIL_LENGTH);
      const expected = request.isEmbedding ? 'a list of embeddings' : 'a finished chat completion';
      throw new RequestError('retry', 'BadResponse', `The reply is not ${expected}.`, {
        billed,
        detail,
      });
    }
    if (tokens && isPromptTruncated(messages, tokens)) {
      const message = `The endpoint cut the prompt to ${tokens.input} tokens. Raise its context size, or cut the text with a "split" step.`;
      throw new RequestError('fail', 'PromptTooLong', message, { billed });
    }
    const truncated = outcome === 'truncated' || this.#hasHiddenTruncation(tokens, request, options.maxOutputTokens);
    return { text, toolCalls, truncated, tokens, providerFields };
  }

  /** On Responses, llama.cpp and Ollama report a response that stopped at a limit as completed. */
  #hasHiddenTruncation(tokens: Tokens | undefined, request: ChatRequest, budgetLimit: number | undefined): boolean {
    const { protocol, contextWindow } = this.#spec;
    if (protocol !== 'Responses' || this.#isOpenAiHost || !tokens) return false;
    return (
      tokens.output === this.#computeOutputLimit(request, budgetLimit) || tokens.input + tokens.output === contextWindow
    );
  }
}

function buildCacheMarks(request: ChatRequest, field: CacheMarks['field']): CacheMarks {
  const { messages, tools, sharedMessageCount = 0, sharedTextLength } = request;
  if (sharedTextLength)
    return { field, messageIndexes: [], partial: { messageIndex: sharedMessageCount, length: sharedTextLength } };
  const messageIndexes = sharedMessageCount ? [sharedMessageCount - 1] : [];
  // The conversations of other rows share the system message. A mark inside a marked prefix costs nothing.
  if (tools && sharedMessageCount > 1 && messages[0]!.role === 'system') messageIndexes.push(0);
  return { field, messageIndexes };
}

/** OpenAI routes requests with the same key to the same cache. Only the first message is the same in every turn. */
function computeCacheKey({ messages, sharedMessageCount, sharedTextLength }: ChatRequest): string {
  const text = getMessageText(messages[0]!);
  return hash('sha256', sharedMessageCount ? text : text.slice(0, sharedTextLength)).slice(0, 32);
}

// The number of characters beside a match that must equal the prompt's for the match to count as quoted.
const ECHO_CONTEXT_LENGTH = 8;

/** Whether the match of `pattern` in `errorText` is a quotation of the prompt. */
function isEcho(pattern: RegExp, errorText: string, messages: Message[]): boolean {
  const { 0: match, index } = pattern.exec(errorText)!;
  const end = index + match.length;
  const excerpts = [
    errorText.slice(Math.max(0, index - ECHO_CONTEXT_LENGTH), end),
    errorText.slice(index, end + ECHO_CONTEXT_LENGTH),
  ];
  return messages.some((message) => excerpts.some((excerpt) => getMessageText(message).includes(excerpt)));
}
