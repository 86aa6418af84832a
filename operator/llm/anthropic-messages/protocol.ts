import type { Protocol } from '../protocol.ts';
import { buildPrompt, buildSettings } from './request.ts';
import { EventAssembler, parseResponse } from './response.ts';

// Anthropic keeps serving this version, and it is the one that gateways and compatible servers implement.
const API_VERSION = '2023-06-01';

export const anthropicMessages: Protocol = {
  // Providers document this protocol's base URL without /v1, because Anthropic's SDK appends it.
  getPath: (basePath) => `${basePath.replace(/\/v1$/, '')}/v1/messages`,
  buildHeaders: (key) => ({ 'anthropic-version': API_VERSION, ...(key && { 'x-api-key': key }) }),
  buildSettings,
  buildPrompt,
  parseResponse,
  createStreamAssembler: () => new EventAssembler(),
};
