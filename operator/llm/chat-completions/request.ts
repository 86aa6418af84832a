import type { ChatCompletionContentPart, ChatCompletionCreateParams } from 'openai/resources/chat/completions';
import { buildParts, type CacheMarks, needsParts, type PartFactory } from '../content-parts.ts';
import type { Message } from '../messages.ts';
import { buildCacheFields, buildDataUrl } from '../openai-fields.ts';
import type { RequestSettings } from '../protocol.ts';

function buildResponseFormat({ outputFormat }: RequestSettings): ChatCompletionCreateParams['response_format'] {
  if (outputFormat === 'json') return { type: 'json_object' };
  return outputFormat && { type: 'json_schema', json_schema: { name: 'answer', strict: true, schema: outputFormat } };
}

export function buildSettings(settings: RequestSettings): object {
  return {
    model: settings.model,
    // Only OpenAI stores chat completions, and Gemini and Mistral reject the field.
    store: settings.isOpenAiHost ? false : undefined,
    ...buildCacheFields(settings),
    ...settings.parameters,
    [settings.usesMaxCompletionTokens ? 'max_completion_tokens' : 'max_tokens']: settings.maxOutputTokens,
    ...(settings.isFlex && { service_tier: 'flex' }),
    ...(settings.isStreamed && { stream: true, stream_options: { include_usage: true } }),
    tools: settings.tools,
    response_format: buildResponseFormat(settings),
  };
}

const PARTS: PartFactory<ChatCompletionContentPart> = {
  buildText: (text) => ({ type: 'text', text }),
  buildImage: (image) => ({ type: 'image_url', image_url: { url: buildDataUrl(image) } }),
};

export function buildPrompt(messages: Message[], marks: CacheMarks | undefined): object {
  return {
    messages: messages.map((message, index) => {
      if (needsParts(message, index, marks))
        return { ...message, content: buildParts(message, index, marks, PARTS), images: undefined };
      return 'images' in message ? { ...message, images: undefined } : message;
    }),
  };
}
