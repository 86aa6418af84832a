import type {
  ChatCompletion,
  ChatCompletionChunk,
  ChatCompletionCreateParams,
  ChatCompletionMessageParam,
} from 'openai/resources/chat/completions';
import { createBadRequest } from '../errors.ts';
import type { ChatRequest, SimOptions } from '../options.ts';
import {
  assertCacheFields,
  assertKnownFields,
  assertRequiredFields,
  assertServiceTier,
  assertStrictSchema,
  createUnsupportedParameter,
  formatServiceTier,
  getCacheRules,
  openAiCommon,
} from './openai.ts';
import { getUnixSeconds, type Protocol, signReasoning, splitIntoDeltas, type StreamEvent } from './protocol.ts';
import { SegmentList } from './segments.ts';

// prettier-ignore
const REQUEST_FIELDS = [
  'model', 'messages', 'frequency_penalty', 'logit_bias', 'logprobs', 'max_completion_tokens', 'max_tokens', 'metadata',
  'n', 'parallel_tool_calls', 'prediction', 'presence_penalty', 'prompt_cache_key', 'prompt_cache_options',
  'prompt_cache_retention', 'reasoning_effort', 'response_format', 'safety_identifier', 'seed', 'service_tier', 'stop',
  'store', 'stream', 'stream_options', 'temperature', 'tool_choice', 'tools', 'top_logprobs', 'top_p', 'user', 'verbosity',
] satisfies (keyof ChatCompletionCreateParams)[];
const MESSAGE_FIELDS = ['role', 'content', 'name', 'refusal', 'tool_calls', 'tool_call_id', 'annotations'];

/** DeepSeek's extension, which OpenAI's own endpoint does not have. */
type WithReasoning = { reasoning_content?: string };

function assertToolResults(messages: ChatCompletionMessageParam[]): void {
  const pendingIds = new Set<string>();
  for (const message of [...messages, undefined]) {
    if (message?.role === 'tool' ? !pendingIds.delete(message.tool_call_id) : pendingIds.size > 0) {
      throw createBadRequest("Each of 'tool_calls' must be followed by one tool message with its id.", 'messages');
    }
    if (message?.role === 'assistant') for (const { id } of message.tool_calls ?? []) pendingIds.add(id);
  }
}

function assertStrictRequest(body: ChatCompletionCreateParams, { reasoning }: SimOptions): void {
  assertKnownFields(body, REQUEST_FIELDS);
  assertRequiredFields(body, ['model', 'messages']);
  const unsupported = reasoning && ['max_tokens', 'temperature'].find((name) => name in body);
  if (unsupported) throw createUnsupportedParameter(unsupported);
  if (body.stream_options && !body.stream) {
    throw createBadRequest("'stream_options' is only allowed when 'stream' is enabled.", 'stream_options');
  }
  if (body.response_format?.type === 'json_schema') {
    const format = body.response_format.json_schema;
    assertRequiredFields(format, ['name'], 'response_format.json_schema.');
    assertStrictSchema(format.schema, format.strict, 'response_format');
  }
  for (const [index, tool] of (body.tools ?? []).entries()) {
    assertRequiredFields(tool, ['type', 'function'], `tools[${index}].`);
    if (tool.type === 'function') assertStrictSchema(tool.function.parameters, tool.function.strict, `tools[${index}]`);
  }
  for (const [index, message] of body.messages.entries())
    assertKnownFields(message, MESSAGE_FIELDS, `messages[${index}].`);
  assertToolResults(body.messages);
}

function addMessage(
  segments: SegmentList,
  message: ChatCompletionMessageParam,
  index: number,
  options: SimOptions,
): void {
  const { role, content } = message;
  if (typeof content === 'string') segments.addText(role, content);
  else {
    for (const [partIndex, part] of (content ?? []).entries()) {
      const path = `messages[${index}].content[${partIndex}]`;
      assertCacheFields(part, options, `${path}.`);
      if (options.strict) assertKnownFields(part, ['type', part.type, 'prompt_cache_breakpoint'], `${path}.`);
      if (part.type === 'text') segments.addText(role, part.text, part.prompt_cache_breakpoint);
      else if (part.type === 'image_url' && role === 'user') {
        segments.addImage(part.image_url.url, path, part.prompt_cache_breakpoint);
      } else throw createBadRequest(`Invalid value: '${part.type}' for role '${role}'.`, `${path}.type`);
    }
  }
  if (role !== 'assistant' || !message.tool_calls?.length) return;
  if (options.strict) segments.addJson(role, message.tool_calls);
  else if (
    options.reasoning &&
    (message as WithReasoning).reasoning_content !== signReasoning(message.tool_calls[0]!.id)
  ) {
    throw createBadRequest(`The reasoning_content of messages[${index}] must be passed back to the API.`, 'messages');
  }
}

export const chatCompletions: Protocol<ChatCompletionCreateParams, ChatCompletion> = {
  ...openAiCommon,
  path: '/v1/chat/completions',

  parseRequest(body, options) {
    assertCacheFields(body, options);
    assertServiceTier(body.service_tier, options);
    const segments = new SegmentList();
    if (options.strict) {
      assertStrictRequest(body, options);
      segments.addJson('tools', body.tools);
      if (body.response_format?.type === 'json_schema')
        segments.addJson('schema', body.response_format.json_schema.schema);
    }
    for (const [index, message] of body.messages.entries()) addMessage(segments, message, index, options);
    return {
      chat: body as unknown as ChatRequest,
      isStored: body.store === true,
      cacheRules: getCacheRules(body.prompt_cache_options),
      ...segments.summarize(),
    };
  },

  formatResponse({ model }, { id, text, toolCalls, isRefusal, isTruncated, reasoningTokens, tier, usage }, options) {
    const hasToolCalls = toolCalls.length > 0;
    const message: ChatCompletion.Choice['message'] & WithReasoning = {
      role: 'assistant',
      content: isRefusal || (hasToolCalls && !text) ? null : text,
      refusal: isRefusal ? text : null,
    };
    if (hasToolCalls) {
      message.tool_calls = toolCalls.map((call) => ({
        id: call.id,
        type: 'function',
        function: { name: call.name, arguments: JSON.stringify(call.arguments) },
      }));
    }
    if (options.reasoning && !options.strict) message.reasoning_content = signReasoning(toolCalls[0]?.id);
    const finishReason = isTruncated ? 'length' : hasToolCalls ? 'tool_calls' : 'stop';
    return {
      id: `chatcmpl-${id}`,
      object: 'chat.completion',
      created: getUnixSeconds(),
      model,
      service_tier: formatServiceTier(tier),
      choices: [{ index: 0, message, logprobs: null, finish_reason: finishReason }],
      usage: usage && {
        prompt_tokens: usage.promptTokens,
        completion_tokens: usage.completionTokens,
        total_tokens: usage.promptTokens + usage.completionTokens,
        prompt_tokens_details: options.promptCache
          ? { cached_tokens: usage.cachedTokens, cache_write_tokens: usage.cacheWriteTokens }
          : undefined,
        completion_tokens_details: options.reasoning ? { reasoning_tokens: reasoningTokens } : undefined,
      },
    };
  },

  formatStream(body, { choices, usage, ...envelope }, options) {
    const { message, finish_reason } = choices[0]!;
    const createEvent = (fields: Pick<ChatCompletionChunk, 'choices' | 'usage'>): StreamEvent => ({
      data: { ...envelope, object: 'chat.completion.chunk', ...fields },
    });
    const createDelta = (delta: ChatCompletionChunk.Choice.Delta & WithReasoning): StreamEvent => ({
      ...createEvent({ choices: [{ index: 0, delta, finish_reason: null }] }),
      isContent: !delta.role,
    });
    const events = [
      createDelta({ role: 'assistant', reasoning_content: (message as WithReasoning).reasoning_content }),
    ];
    if (message.refusal) events.push(createDelta({ refusal: message.refusal }));
    if (message.content !== null)
      events.push(...splitIntoDeltas(message.content).map((content) => createDelta({ content })));
    for (const [index, call] of (message.tool_calls ?? []).entries()) {
      if (call.type !== 'function') continue;
      events.push(
        createDelta({ tool_calls: [{ index, ...call, function: { name: call.function.name, arguments: '' } }] }),
        ...splitIntoDeltas(call.function.arguments).map((delta) =>
          createDelta({ tool_calls: [{ index, function: { arguments: delta } }] }),
        ),
      );
    }
    events.push(createEvent({ choices: [{ index: 0, delta: {}, finish_reason }] }));
    if (!options.strict || body.stream_options?.include_usage) events.push(createEvent({ choices: [], usage }));
    return [...events, { data: '[DONE]' }];
  },
};
