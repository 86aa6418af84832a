import type {
  Base64ImageSource,
  ContentBlockParam,
  JSONOutputFormat,
  Tool,
} from '@anthropic-ai/sdk/resources/messages/messages';
import { addCacheMark, buildParts, type CacheMarks, type PartFactory } from '../content-parts.ts';
import type { Message, ToolDefinition } from '../messages.ts';
import { type RequestSettings, restoreReasoningItems } from '../protocol.ts';

function buildTool({ function: { name, description, parameters } }: ToolDefinition): Tool {
  return { name, description, input_schema: { ...parameters, type: 'object' } };
}

/** Accepts the forms of ChatCompletions and of this protocol. */
function buildToolChoice(toolChoice: unknown, allowsParallelCalls: unknown): object | undefined {
  const name = (toolChoice as Partial<ToolDefinition> | undefined)?.function?.name;
  let choice = name ? { type: 'tool', name } : (toolChoice as object | undefined);
  if (typeof toolChoice === 'string') choice = { type: toolChoice === 'required' ? 'any' : toolChoice };
  return allowsParallelCalls === false ? { type: 'auto', ...choice, disable_parallel_tool_use: true } : choice;
}

export function buildSettings(settings: RequestSettings): object {
  const {
    reasoning_effort: effort,
    stop,
    // The protocol has no seed, which is only a hint elsewhere.
    seed: _seed,
    tool_choice: toolChoice,
    parallel_tool_calls: allowsParallelCalls,
    ...parameters
  } = settings.parameters;
  const { outputFormat, tools } = settings;
  // The protocol has no format for JSON without a schema.
  const format: JSONOutputFormat | undefined =
    typeof outputFormat === 'object' ? { type: 'json_schema', schema: outputFormat } : undefined;
  return {
    model: settings.model,
    stop_sequences: stop ? [stop].flat() : undefined,
    ...parameters,
    ...((format ?? effort) !== undefined && {
      output_config: { effort, ...(parameters.output_config as object), format },
    }),
    max_tokens: settings.maxOutputTokens,
    ...(settings.isStreamed && { stream: true }),
    tools: tools?.map(buildTool),
    tool_choice: tools && buildToolChoice(toolChoice, allowsParallelCalls),
  };
}

/** The protocol requires an object. The tool's result already tells the model that its arguments were invalid. */
function parseToolInput(text: string): unknown {
  try {
    const input: unknown = JSON.parse(text);
    return input && typeof input === 'object' && !Array.isArray(input) ? input : {};
  } catch {
    return {};
  }
}

const PARTS: PartFactory<ContentBlockParam> = {
  buildText: (text) => ({ type: 'text', text }),
  buildImage: ({ mediaType, data }) => ({
    type: 'image',
    source: { type: 'base64', media_type: mediaType as Base64ImageSource['media_type'], data: data! },
  }),
};

function buildBlocks(message: Message, index: number, marks: CacheMarks | undefined): ContentBlockParam[] {
  if (message.role === 'system' || message.role === 'user') return buildParts(message, index, marks, PARTS);
  const blocks = buildParts(message, index, undefined, PARTS);
  if (message.role === 'assistant')
    for (const { id, function: call } of message.tool_calls ?? [])
      blocks.push({ type: 'tool_use', id, name: call.name, input: parseToolInput(call.arguments) });
  const turn: ContentBlockParam[] =
    message.role === 'tool'
      ? [{ type: 'tool_result', tool_use_id: message.tool_call_id, content: message.content }]
      : restoreReasoningItems(message, blocks);
  if (marks?.messageIndexes.includes(index)) addCacheMark(turn.at(-1), marks);
  return turn;
}

export function buildPrompt(messages: Message[], marks: CacheMarks | undefined): object {
  const system: ContentBlockParam[] = [];
  const turns: { role: 'user' | 'assistant'; content: ContentBlockParam[] }[] = [];
  for (const [index, message] of messages.entries()) {
    const blocks = buildBlocks(message, index, marks);
    const role = message.role === 'tool' ? 'user' : message.role;
    if (role === 'system') system.push(...blocks);
    // The results of parallel tool calls must be in one message.
    else if (turns.at(-1)?.role === role) turns.at(-1)!.content.push(...blocks);
    else turns.push({ role, content: blocks });
  }
  return { system: system.length ? system : undefined, messages: turns };
}
