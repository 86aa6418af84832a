import type { CreateEmbeddingResponse } from 'openai/resources/embeddings';
import { getMessageText } from '../messages.ts';
import { buildBearerHeaders } from '../openai-fields.ts';
import { buildTokens, listObjects, type ParsedResponse, type Protocol } from '../protocol.ts';
import { decodeVector, encodeVector } from './vector-text.ts';

/** Some servers ignore encoding_format and send numbers. */
function readVector(embedding: unknown): string {
  if (typeof embedding === 'string') return embedding.replace(/\s/g, '');
  return Array.isArray(embedding) && embedding.every(Number.isFinite) ? encodeVector(embedding as number[]) : '';
}

/** The text has one line for each input. It is `unfinished` unless the indices count from 0 and all vectors are valid. */
function parseResponse({ data, usage }: Partial<CreateEmbeddingResponse>): ParsedResponse {
  const items = listObjects(data)
    // Gemini omits the index.
    .map((item, position) => ({
      index: (item.index as number | undefined) ?? position,
      text: readVector(item.embedding),
    }))
    .sort((a, b) => a.index - b.index);
  const isValid = items.every(({ index, text }, position) => {
    const vector = decodeVector(text);
    return (
      index === position && text.length === items[0]!.text.length && vector.length && vector.every(Number.isFinite)
    );
  });
  return {
    outcome: items.length && isValid ? 'finished' : 'unfinished',
    text: items.map(({ text }) => text).join('\n'),
    toolCalls: [],
    tokens: buildTokens({ input: usage?.prompt_tokens ?? usage?.total_tokens, output: 0 }, false),
  };
}

/** OpenAI's embeddings protocol. Each message is one input. */
export const embeddings: Protocol = {
  getPath: (basePath) => `${basePath}/embeddings`,
  buildHeaders: buildBearerHeaders,
  buildSettings: ({ model, parameters }) => ({ model, encoding_format: 'base64', ...parameters }),
  buildPrompt: (messages) => ({ input: messages.map(getMessageText) }),
  parseResponse,
};
