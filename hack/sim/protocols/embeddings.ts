import type { EmbeddingCreateParams } from 'openai/resources/embeddings';
import { createBadRequest } from '../errors.ts';
import { fingerprint } from '../random.ts';
import { chatCompletions } from './chat-completions.ts';
import type { Protocol } from './protocol.ts';

const MAX_INPUTS = 2048;
const DEFAULT_DIMENSIONS = 64;

/** Counts the text's words by their hashes, so texts that share words are similar. */
export function embedText(text: string, dimensions: number = DEFAULT_DIMENSIONS): Float32Array {
  const vector = new Float32Array(dimensions);
  for (const word of text.toLowerCase().split(/[^\p{L}\p{N}]+/u)) vector[fingerprint(word) % dimensions]!++;
  return vector;
}

const listInputs = ({ input }: EmbeddingCreateParams): string[] => [input as string | string[]].flat();

/** A request is admitted, delayed and billed like a chat request whose one message holds all the inputs. */
export const embeddings: Protocol<EmbeddingCreateParams, object> = {
  ...chatCompletions,
  path: '/v1/embeddings',
  parseRequest(body, options) {
    const {
      model,
      input: _input,
      encoding_format: _format,
      dimensions: _dimensions,
      user: _user,
      ...unknownFields
    } = body;
    const inputs = listInputs(body);
    const [unknownField] = Object.keys(unknownFields);
    if (unknownField) throw createBadRequest(`Unknown parameter: '${unknownField}'.`);
    if (inputs.length > MAX_INPUTS || !inputs.every(Boolean)) throw createBadRequest("'$.input' is invalid.");
    return chatCompletions.parseRequest({ model, messages: [{ role: 'user', content: inputs.join('\n') }] }, options);
  },
  formatResponse: (body, { usage }) => ({
    object: 'list',
    model: body.model,
    data: listInputs(body).map((text, index) => {
      const vector = embedText(text, body.dimensions);
      const embedding = body.encoding_format === 'base64' ? Buffer.from(vector.buffer).toString('base64') : [...vector];
      return { object: 'embedding', index, embedding };
    }),
    usage: usage && { prompt_tokens: usage.promptTokens, total_tokens: usage.promptTokens },
  }),
  formatStream: () => [],
};
