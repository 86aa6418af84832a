import type {
  EasyInputMessage,
  FunctionTool,
  ResponseFormatTextConfig,
  ResponseInputContent,
  ResponseInputItem,
} from 'openai/resources/responses/responses';
import { buildParts, type CacheMarks, needsParts, type PartFactory } from '../content-parts.ts';
import { type AssistantMessage, getMessageText, type Message, type ToolDefinition } from '../messages.ts';
import { buildCacheFields, buildDataUrl } from '../openai-fields.ts';
import { type RequestSettings, restoreReasoningItems } from '../protocol.ts';

function buildTextFormat({ outputFormat }: RequestSettings): ResponseFormatTextConfig | undefined {
  if (outputFormat === 'json') return { type: 'json_object' };
  return outputFormat && { type: 'json_schema', name: 'answer', strict: true, schema: outputFormat };
}

/** `strict` defaults to true in this protocol, which would make every optional parameter required. */
function buildTool({ function: { name, description, parameters } }: ToolDefinition): FunctionTool {
  return { type: 'function', name, description, parameters: parameters ?? { type: 'object' }, strict: false };
}

export function buildSettings(settings: RequestSettings): object {
  // The protocol has no seed, which is only a hint elsewhere.
  const {
    reasoning_effort: effort,
    verbosity,
    seed: _seed,
    tool_choice: toolChoice,
    ...parameters
  } = settings.parameters;
  const format = buildTextFormat(settings);
  const toolName = (toolChoice as Partial<ToolDefinition> | undefined)?.function?.name;
  return {
    model: settings.model,
    store: false,
    // Without it, a response that is not stored has no reasoning to send back.
    include: settings.includesEncryptedReasoning ? ['reasoning.encrypted_content'] : undefined,
    ...buildCacheFields(settings),
    ...parameters,
    ...(effort !== undefined && { reasoning: { effort, ...(parameters.reasoning as object) } }),
    ...((format ?? verbosity) !== undefined && { text: { verbosity, ...(parameters.text as object), format } }),
    max_output_tokens: settings.maxOutputTokens,
    ...(settings.isFlex && { service_tier: 'flex' }),
    ...(settings.isStreamed && { stream: true }),
    tools: settings.tools?.map(buildTool),
    tool_choice: toolName ? { type: 'function', name: toolName } : toolChoice,
  };
}

function buildAssistantItems(message: AssistantMessage & Pick<EasyInputMessage, 'phase'>): ResponseInputItem[] {
  const content = getMessageText(message);
  // llama.cpp requires `type` on an assistant message.
  const items: ResponseInputItem[] = content
    ? [{ type: 'message', role: 'assistant', content, phase: message.phase }]
    : [];
  for (const { id, function: call } of message.tool_calls ?? [])
    items.push({ type: 'function_call', call_id: id, name: call.name, arguments: call.arguments });
  return restoreReasoningItems(message, items);
}

const PARTS: PartFactory<ResponseInputContent> = {
  buildText: (text) => ({ type: 'input_text', text }),
  buildImage: (image) => ({ type: 'input_image', image_url: buildDataUrl(image), detail: 'auto' }),
};

export function buildPrompt(messages: Message[], requestedMarks: CacheMarks | undefined): object {
  // Only input parts take a mark, so a prefix that ends with an example's output is marked one message earlier.
  const marks = requestedMarks && {
    ...requestedMarks,
    messageIndexes: requestedMarks.messageIndexes.map((end) =>
      messages.findLastIndex(({ role }, index) => index <= end && role !== 'assistant'),
    ),
  };
  const input = messages.flatMap((message, index): ResponseInputItem[] => {
    if (message.role === 'assistant') return buildAssistantItems(message);
    const content = needsParts(message, index, marks) ? buildParts(message, index, marks, PARTS) : message.content;
    return message.role === 'tool'
      ? [{ type: 'function_call_output', call_id: message.tool_call_id, output: content }]
      : [{ role: message.role, content }];
  });
  return { input };
}
