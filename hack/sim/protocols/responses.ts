import type {
  EasyInputMessage,
  Response,
  ResponseCreateParams,
  ResponseInputItem,
  ResponseOutputItem,
  ResponseOutputMessage,
  ResponseStreamEvent,
} from 'openai/resources/responses/responses';
import { ApiError, createBadRequest } from '../errors.ts';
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
import { type Completion, getUnixSeconds, type Protocol, signReasoning, splitIntoDeltas } from './protocol.ts';
import { type ChatPart, joinParts, SegmentList } from './segments.ts';

const MIN_OUTPUT_TOKENS = 16;
// prettier-ignore
const REQUEST_FIELDS = [
  'model', 'input', 'instructions', 'include', 'max_output_tokens', 'max_tool_calls', 'metadata', 'parallel_tool_calls',
  'prompt_cache_key', 'prompt_cache_options', 'prompt_cache_retention', 'reasoning', 'safety_identifier', 'service_tier',
  'store', 'stream', 'stream_options', 'temperature', 'text', 'tool_choice', 'tools', 'top_logprobs', 'top_p',
  'truncation', 'user',
] satisfies (keyof ResponseCreateParams)[];
const ITEM_FIELDS: Record<string, { required: string[]; optional: string[] }> = {
  message: { required: ['role', 'content'], optional: ['phase'] },
  function_call: { required: ['call_id', 'name', 'arguments'], optional: [] },
  function_call_output: { required: ['call_id', 'output'], optional: [] },
  reasoning: { required: ['id', 'summary'], optional: ['encrypted_content', 'content'] },
};
const PART_FIELDS: Record<string, string[]> = {
  input_text: ['type', 'text', 'prompt_cache_breakpoint'],
  input_image: ['type', 'image_url', 'detail', 'prompt_cache_breakpoint'],
  output_text: ['type', 'text', 'annotations', 'logprobs'],
  refusal: ['type', 'refusal'],
};

type Content = EasyInputMessage['content'] | ResponseOutputMessage['content'];
type UnnumberedEvent<Event = ResponseStreamEvent> = Event extends unknown ? Omit<Event, 'sequence_number'> : never;

function convertContent(
  content: Content,
  role: string,
  path: string,
  segments: SegmentList,
  options: SimOptions,
): string | ChatPart[] {
  if (typeof content === 'string') {
    segments.addText(role, content);
    return content;
  }
  const supportedTypes = role === 'assistant' ? ['output_text', 'refusal'] : ['input_text', 'input_image'];
  const parts = content.map((part, index): ChatPart => {
    const partPath = `${path}[${index}]`;
    if (!supportedTypes.includes(part.type)) {
      throw createBadRequest(
        `Invalid value: '${part.type}'. Supported values are: ${supportedTypes.join(', ')}.`,
        partPath,
      );
    }
    assertCacheFields(part, options, `${partPath}.`);
    assertKnownFields(part, PART_FIELDS[part.type]!, `${partPath}.`);
    const mark = 'prompt_cache_breakpoint' in part && part.prompt_cache_breakpoint;
    if (part.type === 'input_image') {
      segments.addImage(part.image_url ?? '', partPath, mark);
      return { type: 'image_url', image_url: { url: part.image_url! } };
    }
    const text = 'text' in part ? part.text : '';
    segments.addText(role, text, mark);
    return { type: 'text', text };
  });
  return joinParts(parts);
}

function convertInput(items: ResponseInputItem[], segments: SegmentList, options: SimOptions): ChatRequest['messages'] {
  const messages: ChatRequest['messages'] = [];
  const pendingCallIds = new Set<string>();
  let encryptedReasoning: string | undefined;
  for (const [index, item] of items.entries()) {
    const path = `input[${index}]`;
    const fields = ITEM_FIELDS[item.type ?? 'message'];
    if (!fields) throw createBadRequest(`Invalid value: '${item.type}'.`, `${path}.type`);
    assertKnownFields(item, ['type', 'id', 'status', ...fields.required, ...fields.optional], `${path}.`);
    assertRequiredFields(item, fields.required, `${path}.`);
    if (item.type === 'reasoning') {
      if (!item.encrypted_content) {
        const message = `Item with id '${item.id}' not found. Items are not persisted when \`store\` is set to false.`;
        throw new ApiError(404, 'invalid_request_error', message, { param: 'input' });
      }
      encryptedReasoning = item.encrypted_content;
    } else if (item.type === 'function_call') {
      if (options.reasoning && pendingCallIds.size === 0 && encryptedReasoning !== signReasoning(item.call_id)) {
        throw createBadRequest(
          `${path} of type 'function_call' was provided without its required 'reasoning' item.`,
          'input',
        );
      }
      pendingCallIds.add(item.call_id);
      const call = { id: item.call_id, type: 'function', function: { name: item.name, arguments: item.arguments } };
      segments.addJson('assistant', call);
      if (messages.at(-1)?.role !== 'assistant') messages.push({ role: 'assistant', content: null });
      ((messages.at(-1)!.tool_calls ??= []) as object[]).push(call);
    } else if (item.type === 'function_call_output') {
      if (!pendingCallIds.delete(item.call_id!)) {
        throw createBadRequest(`No tool call found for function call output with call_id ${item.call_id}.`, 'input');
      }
      const content = convertContent(item.output as Content, 'tool', `${path}.output`, segments, options);
      messages.push({ role: 'tool', tool_call_id: item.call_id, content });
    } else {
      const { role, content } = item as EasyInputMessage;
      if (!['system', 'developer', 'user', 'assistant'].includes(role)) {
        throw createBadRequest(`Invalid value: '${role}'.`, `${path}.role`);
      }
      messages.push({ role, content: convertContent(content, role, `${path}.content`, segments, options) });
    }
  }
  const [unansweredId] = pendingCallIds;
  if (unansweredId) throw createBadRequest(`No tool output found for function call ${unansweredId}.`, 'input');
  return messages;
}

function convertTools(tools: ResponseCreateParams['tools']): ChatRequest['tools'] {
  return tools?.map((tool, index) => {
    const path = `tools[${index}]`;
    assertRequiredFields(tool, ['type', 'name'], `${path}.`);
    assertKnownFields(tool, ['type', 'name', 'description', 'parameters', 'strict'], `${path}.`);
    if (tool.type !== 'function') throw createBadRequest(`Invalid value: '${tool.type}'.`, `${path}.type`);
    assertStrictSchema(tool.parameters, tool.strict, path);
    const { type, ...definition } = tool;
    return { type, function: definition };
  });
}

function convertFormat(text: ResponseCreateParams['text'] = {}): ChatRequest['response_format'] {
  assertKnownFields(text, ['format', 'verbosity'], 'text.');
  const { format } = text;
  if (format?.type !== 'json_schema') return format;
  assertRequiredFields(format, ['name', 'schema'], 'text.format.');
  assertKnownFields(format, ['type', 'name', 'schema', 'description', 'strict'], 'text.format.');
  assertStrictSchema(format.schema, format.strict, 'text.format.schema');
  const { type, ...definition } = format;
  return { type, json_schema: definition };
}

function buildOutput(body: ResponseCreateParams, completion: Completion): ResponseOutputItem[] {
  const { id, text, toolCalls, isRefusal, isTruncated, reasoningTokens } = completion;
  const output: ResponseOutputItem[] = [];
  if (reasoningTokens > 0) {
    const isEncrypted = body.store === false || body.include?.includes('reasoning.encrypted_content');
    const encrypted = isEncrypted ? signReasoning(toolCalls[0]?.id) : null;
    output.push({ type: 'reasoning', id: `rs_${id}`, summary: [], encrypted_content: encrypted });
  }
  if (text || (toolCalls.length === 0 && !isTruncated)) {
    output.push({
      type: 'message',
      id: `msg_${id}`,
      role: 'assistant',
      status: isTruncated ? 'incomplete' : 'completed',
      content: [isRefusal ? { type: 'refusal', refusal: text } : { type: 'output_text', text, annotations: [] }],
    });
  }
  for (const call of toolCalls) {
    output.push({
      type: 'function_call',
      id: `fc_${id}_${call.id}`,
      call_id: call.id,
      name: call.name,
      arguments: JSON.stringify(call.arguments),
      status: 'completed',
    });
  }
  return output;
}

function* generateItemEvents(item: ResponseOutputItem, output_index: number): Generator<UnnumberedEvent> {
  const position = { item_id: item.id!, output_index };
  if (item.type === 'message') {
    const part = item.content[0]!;
    const partPosition = { ...position, content_index: 0 };
    yield { type: 'response.output_item.added', output_index, item: { ...item, status: 'in_progress', content: [] } };
    if (part.type === 'refusal') {
      yield { type: 'response.content_part.added', ...partPosition, part: { ...part, refusal: '' } };
      yield { type: 'response.refusal.delta', ...partPosition, delta: part.refusal };
      yield { type: 'response.refusal.done', ...partPosition, refusal: part.refusal };
    } else {
      yield { type: 'response.content_part.added', ...partPosition, part: { ...part, text: '' } };
      for (const delta of splitIntoDeltas(part.text)) {
        yield { type: 'response.output_text.delta', ...partPosition, delta, logprobs: [] };
      }
      yield { type: 'response.output_text.done', ...partPosition, text: part.text, logprobs: [] };
    }
    yield { type: 'response.content_part.done', ...partPosition, part };
  } else if (item.type === 'function_call') {
    yield { type: 'response.output_item.added', output_index, item: { ...item, status: 'in_progress', arguments: '' } };
    for (const delta of splitIntoDeltas(item.arguments)) {
      yield { type: 'response.function_call_arguments.delta', ...position, delta };
    }
    yield { type: 'response.function_call_arguments.done', ...position, arguments: item.arguments };
  } else yield { type: 'response.output_item.added', output_index, item };
  yield { type: 'response.output_item.done', output_index, item };
}

/** `output_text` is added by the SDK and is not on the wire. */
export const responses: Protocol<ResponseCreateParams, Omit<Response, 'output_text'>> = {
  ...openAiCommon,
  path: '/v1/responses',

  parseRequest(body, options) {
    assertCacheFields(body, options);
    assertKnownFields(body, REQUEST_FIELDS);
    assertRequiredFields(body, ['model', 'input']);
    assertServiceTier(body.service_tier, options);
    if (body.stream_options) assertKnownFields(body.stream_options, ['include_obfuscation'], 'stream_options.');
    if (options.reasoning && 'temperature' in body) throw createUnsupportedParameter('temperature');
    if ((body.max_output_tokens ?? Infinity) < MIN_OUTPUT_TOKENS) {
      const message = `Invalid 'max_output_tokens': integer below minimum value. Expected a value >= ${MIN_OUTPUT_TOKENS}.`;
      throw createBadRequest(message, 'max_output_tokens', 'integer_below_min_value');
    }
    const [tools, format] = [convertTools(body.tools), convertFormat(body.text)];
    const segments = new SegmentList();
    segments.addJson('tools', tools);
    segments.addJson('schema', format?.json_schema?.schema);
    const messages = [
      ...(body.instructions ? convertInput([{ role: 'system', content: body.instructions }], segments, options) : []),
      ...convertInput(
        typeof body.input === 'string' ? [{ role: 'user', content: body.input }] : body.input!,
        segments,
        options,
      ),
    ];
    const { model, stream, service_tier, max_output_tokens } = body;
    return {
      chat: {
        model: model!,
        messages,
        tools,
        response_format: format,
        max_tokens: max_output_tokens ?? undefined,
        stream,
        service_tier,
      },
      isStored: body.store !== false,
      cacheRules: getCacheRules(body.prompt_cache_options),
      ...segments.summarize(),
    };
  },

  formatResponse(body, completion) {
    const { id, isTruncated, reasoningTokens, tier, usage } = completion;
    return {
      id: `resp_${id}`,
      object: 'response',
      created_at: getUnixSeconds(),
      model: body.model!,
      status: isTruncated ? 'incomplete' : 'completed',
      incomplete_details: isTruncated ? { reason: 'max_output_tokens' } : null,
      error: null,
      access_programs: null,
      instructions: body.instructions ?? null,
      metadata: body.metadata ?? {},
      parallel_tool_calls: body.parallel_tool_calls ?? true,
      temperature: body.temperature ?? 1,
      top_p: body.top_p ?? 1,
      tool_choice: body.tool_choice ?? 'auto',
      tools: body.tools ?? [],
      service_tier: formatServiceTier(tier),
      output: buildOutput(body, completion),
      usage: usage && {
        input_tokens: usage.promptTokens,
        input_tokens_details: { cached_tokens: usage.cachedTokens, cache_write_tokens: usage.cacheWriteTokens },
        output_tokens: usage.completionTokens,
        output_tokens_details: { reasoning_tokens: reasoningTokens },
        total_tokens: usage.promptTokens + usage.completionTokens,
      },
    };
  },

  formatStream(_body, wireResponse) {
    const response = wireResponse as Response;
    const started: Response = {
      ...response,
      status: 'in_progress',
      incomplete_details: null,
      output: [],
      usage: undefined,
    };
    const events: UnnumberedEvent[] = [
      { type: 'response.created', response: started },
      { type: 'response.in_progress', response: started },
      ...response.output.flatMap((item, index) => [...generateItemEvents(item, index)]),
      { type: response.status === 'completed' ? 'response.completed' : 'response.incomplete', response },
    ];
    return events.map((event, index) => ({
      name: event.type,
      data: { ...event, sequence_number: index },
      isContent: event.type.endsWith('.delta'),
    }));
  },
};
