import type {
  ContentBlock,
  ContentBlockParam,
  Message,
  MessageCreateParams,
  MessageParam,
  RawContentBlockDelta,
  RawMessageStreamEvent,
  Tool,
} from '@anthropic-ai/sdk/resources/messages';
import { createBadRequest } from '../errors.ts';
import type { ChatRequest, ChatTool, SimOptions } from '../options.ts';
import { type Protocol, REASONING_TEXT, signReasoning, splitIntoDeltas } from './protocol.ts';
import { findAnthropicSchemaViolation } from './schema-rules.ts';
import { type ChatPart, joinParts, SegmentList } from './segments.ts';

const CACHE_TTL_MS = 5 * 60_000;
const MAX_BREAKPOINTS = 4;
// prettier-ignore
const REQUEST_FIELDS = [
  'model', 'messages', 'max_tokens', 'cache_control', 'inference_geo', 'metadata', 'output_config', 'service_tier',
  'speed', 'stop_sequences', 'stream', 'system', 'thinking', 'tool_choice', 'tools',
] satisfies (keyof MessageCreateParams)[];
/** Gone from the SDK's types, and still accepted by older models. */
const SAMPLING_FIELDS = ['temperature', 'top_p', 'top_k'];
const BLOCK_FIELDS: Record<string, string[]> = {
  text: ['type', 'text', 'citations', 'cache_control'],
  image: ['type', 'source', 'cache_control'],
  tool_use: ['type', 'id', 'name', 'input', 'caller', 'cache_control'],
  tool_result: ['type', 'tool_use_id', 'content', 'is_error', 'cache_control'],
  thinking: ['type', 'thinking', 'signature'],
  redacted_thinking: ['type', 'data'],
};
const ERROR_TYPES: Record<number, string> = {
  401: 'authentication_error',
  404: 'not_found_error',
  413: 'request_too_large',
  429: 'rate_limit_error',
  500: 'api_error',
  529: 'overloaded_error',
};

function assertKnownFields(value: object, fields: string[], prefix: string, { promptCache }: SimOptions): void {
  const unknown = Object.keys(value).find(
    (name) => !fields.includes(name) || (name === 'cache_control' && promptCache === 'rejected'),
  );
  if (unknown) throw createBadRequest(`${prefix}${unknown}: Extra inputs are not permitted`);
}

function assertSchema(schema: Record<string, unknown>, path: string): void {
  const violation = findAnthropicSchemaViolation(schema);
  if (violation) throw createBadRequest(`${path}: ${violation}`);
}

const listBlocks = (content: MessageParam['content']): ContentBlockParam[] =>
  typeof content === 'string' ? [{ type: 'text', text: content }] : content;

/** A user turn becomes one chat message per tool result, followed by one for its other blocks. */
function convertTurn(
  role: string,
  content: MessageParam['content'],
  path: string,
  segments: SegmentList,
  options: SimOptions,
): ChatRequest['messages'] {
  const messages: ChatRequest['messages'] = [];
  const parts: ChatPart[] = [];
  const toolCalls: object[] = [];
  for (const [index, block] of listBlocks(content).entries()) {
    const blockPath = `${path}.${index}`;
    const fields = BLOCK_FIELDS[block.type];
    if (!fields)
      throw createBadRequest(`${blockPath}: Input tag '${block.type}' does not match any of the expected tags`);
    assertKnownFields(block, fields, `${blockPath}.`, options);
    if (block.type === 'text') {
      if (!block.text.trim())
        throw createBadRequest(`${blockPath}: text content blocks must contain non-whitespace text`);
      segments.addText(role, block.text, block.cache_control);
      parts.push({ type: 'text', text: block.text });
    } else if (block.type === 'image') {
      const { source } = block;
      const url = source.type === 'base64' ? `data:${source.media_type};base64,${source.data}` : '';
      segments.addImage(url, blockPath, block.cache_control);
      parts.push({ type: 'image_url', image_url: { url } });
    } else if (block.type === 'tool_use') {
      if (typeof block.input !== 'object' || block.input === null || Array.isArray(block.input)) {
        throw createBadRequest(`${blockPath}.tool_use.input: Input should be a valid dictionary`);
      }
      const call = {
        id: block.id,
        type: 'function',
        function: { name: block.name, arguments: JSON.stringify(block.input) },
      };
      segments.addJson(role, call, block.cache_control);
      toolCalls.push(call);
    } else if (block.type === 'tool_result') {
      if (parts.length > 0) throw createBadRequest(`${blockPath}: tool_result blocks must come first in the content`);
      const result = (block.content || []) as MessageParam['content'];
      const [converted] = convertTurn('tool', result, `${blockPath}.content`, segments, options);
      messages.push({ role: 'tool', content: '', ...converted, tool_call_id: block.tool_use_id });
      if (block.cache_control) segments.markLastSegment();
    }
  }
  if (toolCalls.length > 0) messages.push({ role, content: joinParts(parts) || null, tool_calls: toolCalls });
  else if (parts.length > 0) messages.push({ role, content: joinParts(parts) });
  return messages;
}

function assertTurn(turns: MessageParam[], index: number, options: SimOptions): void {
  const turn = turns[index]!;
  const path = `messages.${index}`;
  assertKnownFields(turn, ['role', 'content'], `${path}.`, options);
  if (turn.role !== 'user' && turn.role !== 'assistant')
    throw createBadRequest(`${path}: Unexpected role "${turn.role}"`);
  if (turn.content.length === 0) throw createBadRequest(`${path}: all messages must have non-empty content`);
  const listCallIds = (content: MessageParam['content'] = []): string[] =>
    listBlocks(content).flatMap((block) => (block.type === 'tool_use' ? [block.id] : []));
  const blocks = listBlocks(turn.content);
  const resultIds = blocks.flatMap((block) => (block.type === 'tool_result' ? [block.tool_use_id] : []));
  if (new Set(resultIds).symmetricDifference(new Set(listCallIds(turns[index - 1]?.content))).size > 0) {
    throw createBadRequest(`${path}: each \`tool_use\` block must have one \`tool_result\` block in the next message`);
  }
  const [callId] = listCallIds(turn.content);
  if (!options.reasoning || !callId) return;
  const first = blocks[0]!;
  if (first.type !== 'thinking')
    throw createBadRequest(`${path}.content.0.type: Expected \`thinking\`, but found \`${first.type}\``);
  if (first.signature !== signReasoning(callId) || first.thinking !== REASONING_TEXT) {
    throw createBadRequest(`${path}.content.0: Invalid \`signature\` in \`thinking\` block`);
  }
}

function assertParameters(body: MessageCreateParams, options: SimOptions): void {
  assertKnownFields(body, [...REQUEST_FIELDS, ...SAMPLING_FIELDS], '', options);
  const missing = (['model', 'messages', 'max_tokens'] as const).find((name) => body[name] == null);
  if (missing) throw createBadRequest(`${missing}: Field required`);
  if (body.messages.length === 0) throw createBadRequest('messages: at least one message is required');
  const deprecated = options.reasoning && SAMPLING_FIELDS.find((name) => name in body);
  if (deprecated) throw createBadRequest(`\`${deprecated}\` is deprecated for this model.`);
  if (!['auto', 'standard_only'].includes(body.service_tier ?? 'auto')) {
    throw createBadRequest("service_tier: Input should be 'auto' or 'standard_only'");
  }
  if (body.tool_choice && !['auto', 'any', 'tool', 'none'].includes(body.tool_choice.type)) {
    throw createBadRequest("tool_choice: Input should be an object with type 'auto', 'any', 'tool' or 'none'");
  }
  assertKnownFields(body.output_config ?? {}, ['format', 'effort'], 'output_config.', options);
  const format = body.output_config?.format;
  if (!format) return;
  assertKnownFields(format, ['type', 'schema'], 'output_config.format.', options);
  assertSchema(format.schema, 'output_config.format.schema');
}

function convertTool(tool: Tool, index: number, segments: SegmentList, options: SimOptions): ChatTool {
  assertKnownFields(
    tool,
    ['type', 'name', 'description', 'input_schema', 'strict', 'cache_control'],
    `tools.${index}.`,
    options,
  );
  if (tool.input_schema?.type !== 'object')
    throw createBadRequest(`tools.${index}.input_schema.type: Input should be 'object'`);
  if (tool.strict) assertSchema(tool.input_schema, `tools.${index}.input_schema`);
  const definition = { name: tool.name, description: tool.description, parameters: tool.input_schema };
  segments.addJson('tools', definition, tool.cache_control);
  return { type: 'function', function: definition };
}

function splitBlock(block: ContentBlock): [start: ContentBlock, deltas: RawContentBlockDelta[]] {
  switch (block.type) {
    case 'thinking':
      return [
        { ...block, thinking: '', signature: '' },
        [
          ...splitIntoDeltas(block.thinking).map((thinking) => ({ type: 'thinking_delta' as const, thinking })),
          { type: 'signature_delta', signature: block.signature },
        ],
      ];
    case 'tool_use':
      return [
        { ...block, input: {} },
        splitIntoDeltas(JSON.stringify(block.input)).map((json) => ({ type: 'input_json_delta', partial_json: json })),
      ];
    case 'text':
      return [{ ...block, text: '' }, splitIntoDeltas(block.text).map((text) => ({ type: 'text_delta', text }))];
    default:
      return [block, []];
  }
}

export const anthropicMessages: Protocol<
  MessageCreateParams,
  Omit<Message, 'usage'> & Partial<Pick<Message, 'usage'>>
> = {
  path: '/v1/messages',

  getApiKey(headers) {
    if (!headers['anthropic-version']) throw createBadRequest('anthropic-version: header is required');
    return headers['x-api-key'] ?? /^Bearer (.*)/.exec(headers.authorization ?? '')?.[1];
  },

  parseRequest(body, options) {
    assertParameters(body, options);
    const segments = new SegmentList();
    const tools = body.tools?.map((tool, index) => convertTool(tool as Tool, index, segments, options));
    const schema = body.output_config?.format?.schema;
    segments.addJson('schema', schema);
    const messages = convertTurn('system', body.system || [], 'system', segments, options);
    for (const [index, { role, content }] of body.messages.entries()) {
      assertTurn(body.messages, index, options);
      messages.push(...convertTurn(role, content, `messages.${index}.content`, segments, options));
    }
    if (body.cache_control) segments.markLastSegment();
    if (segments.markCount > MAX_BREAKPOINTS) {
      throw createBadRequest(`A maximum of ${MAX_BREAKPOINTS} blocks with cache_control may be provided.`);
    }
    const { model, max_tokens, stream } = body;
    const format = schema && { type: 'json_schema', json_schema: { schema } };
    return {
      chat: { model, messages, tools, response_format: format, max_tokens, stream },
      isStored: false,
      cacheRules: { hasImplicitBreakpoint: false, hasLookback: true, ttlMs: CACHE_TTL_MS },
      ...segments.summarize(),
    };
  },

  formatResponse({ model }, { id, text, toolCalls, isRefusal, isTruncated, reasoningTokens, tier, usage }) {
    const content: ContentBlock[] = [];
    if (reasoningTokens > 0) {
      content.push({ type: 'thinking', thinking: REASONING_TEXT, signature: signReasoning(toolCalls[0]?.id) });
    }
    if (text) content.push({ type: 'text', text, citations: null });
    for (const call of toolCalls) {
      content.push({
        type: 'tool_use',
        id: call.id,
        name: call.name,
        input: call.arguments,
        caller: { type: 'direct' },
      });
    }
    return {
      id: `msg_${id}`,
      type: 'message',
      role: 'assistant',
      model,
      content,
      container: null,
      diagnostics: null,
      stop_reason: isRefusal ? 'refusal' : isTruncated ? 'max_tokens' : toolCalls.length > 0 ? 'tool_use' : 'end_turn',
      stop_details: isRefusal ? { type: 'refusal', category: null, explanation: null } : null,
      stop_sequence: null,
      usage: usage && {
        input_tokens: usage.promptTokens - usage.cachedTokens - usage.cacheWriteTokens,
        cache_read_input_tokens: usage.cachedTokens,
        cache_creation_input_tokens: usage.cacheWriteTokens,
        cache_creation: { ephemeral_5m_input_tokens: usage.cacheWriteTokens, ephemeral_1h_input_tokens: 0 },
        output_tokens: usage.completionTokens,
        output_tokens_details: reasoningTokens > 0 ? { thinking_tokens: reasoningTokens } : null,
        service_tier: tier === 'batch' ? 'batch' : 'standard',
        inference_geo: null,
        server_tool_use: null,
        speed: null,
      },
    };
  },

  formatStream(_body, message) {
    const { content, stop_reason, stop_details, stop_sequence, container, usage } = message;
    const started = {
      ...message,
      content: [],
      stop_reason: null,
      stop_details: null,
      usage: usage && { ...usage, output_tokens: 1 },
    };
    const blockEvents = content.flatMap((block, index): RawMessageStreamEvent[] => {
      const [start, deltas] = splitBlock(block);
      return [
        { type: 'content_block_start', index, content_block: start },
        ...deltas.map((delta) => ({ type: 'content_block_delta' as const, index, delta })),
        { type: 'content_block_stop', index },
      ];
    });
    return [
      { type: 'message_start', message: started },
      { type: 'ping' },
      ...blockEvents,
      {
        type: 'message_delta',
        delta: { stop_reason, stop_details, stop_sequence, container },
        // Only the output count is certain to be here. The input counts are in message_start.
        usage: usage && { output_tokens: usage.output_tokens, output_tokens_details: usage.output_tokens_details },
      },
      { type: 'message_stop' },
    ].map((event) => ({ name: event.type, data: event, isContent: event.type === 'content_block_delta' }));
  },

  formatError(error) {
    const isOutOfCredit = error.code === 'insufficient_quota';
    const status = isOutOfCredit ? 400 : error.status === 503 ? 529 : error.status;
    const message = isOutOfCredit ? 'Your credit balance is too low to access the Anthropic API.' : error.message;
    const type = ERROR_TYPES[status] ?? 'invalid_request_error';
    return { status, body: { type: 'error', error: { type, message }, request_id: 'req_simulated' } };
  },
};
