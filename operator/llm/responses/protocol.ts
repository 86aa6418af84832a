import { buildBearerHeaders } from '../openai-fields.ts';
import type { Protocol } from '../protocol.ts';
import { buildPrompt, buildSettings } from './request.ts';
import { EventAssembler, parseResponse } from './response.ts';

export const responses: Protocol = {
  getPath: (basePath) => `${basePath}/responses`,
  buildHeaders: buildBearerHeaders,
  buildSettings,
  buildPrompt,
  parseResponse,
  createStreamAssembler: () => new EventAssembler(),
};
