import { buildBearerHeaders } from '../openai-fields.ts';
import type { Protocol } from '../protocol.ts';
import { buildPrompt, buildSettings } from './request.ts';
import { ChunkAssembler, parseResponse } from './response.ts';

export const chatCompletions: Protocol = {
  getPath: (basePath) => `${basePath}/chat/completions`,
  buildHeaders: buildBearerHeaders,
  buildSettings,
  buildPrompt,
  parseResponse,
  createStreamAssembler: () => new ChunkAssembler(),
};
