import type { Action, ChatRequest, Reply } from './options.ts';
import { fingerprint } from './random.ts';

const ECHO_LENGTH = 200;
export const BYTES_PER_TOKEN = 4;
const REASONING_TOKENS = 16;
const MAX_DEPTH = 8;
const STATED_SCHEMA = /Its JSON Schema: (\{[^\n]*\})$/m;

interface Schema {
  $ref?: string;
  type?: string | string[];
  const?: unknown;
  enum?: unknown[];
  anyOf?: Schema[];
  oneOf?: Schema[];
  properties?: Record<string, Schema>;
  items?: Schema;
  minItems?: number;
  maxItems?: number;
  minLength?: number;
  maxLength?: number;
  minimum?: number;
  maximum?: number;
}

export interface Prompt {
  /** Every message's text. */
  all: string;
  lastUser: string;
}

/** What the model generated, in no particular protocol. */
export interface Generation {
  text: string;
  toolCalls: { id: string; name: string; arguments: unknown }[];
  isRefusal: boolean;
  isTruncated: boolean;
  /** Includes `reasoningTokens`. */
  outputTokens: number;
  reasoningTokens: number;
}

export function extractPrompt(request: ChatRequest): Prompt {
  const texts = request.messages.map(({ content }) =>
    Array.isArray(content) ? content.map((part) => part.text ?? '').join('') : (content ?? ''),
  );
  const last = request.messages.findLastIndex(({ role }) => role === 'user');
  return { all: texts.join('\n'), lastUser: texts[last] ?? '' };
}

/** A value that fits `root`'s types, enums and bounds. Patterns and formats are not followed. */
function fill(root: Schema, echo: string): unknown {
  const draw = fingerprint(echo);
  const valueOf = (schema: Schema, item: number, depth: number): unknown => {
    const target = schema.$ref
      ?.split('/')
      .slice(1)
      .reduce((node, key) => (node as Record<string, Schema>)[key]!, root);
    const other = target ?? schema.anyOf?.[0] ?? schema.oneOf?.[0];
    if (other) return depth > MAX_DEPTH * 3 ? null : valueOf(other, item, depth + 1);
    if ('const' in schema) return schema.const;
    if (schema.enum) return schema.enum[(draw + item) % schema.enum.length];
    switch (Array.isArray(schema.type) ? schema.type[0] : schema.type) {
      case 'object':
        return Object.fromEntries(
          Object.entries(schema.properties ?? {}).map(([name, field]) => [name, valueOf(field, item, depth + 1)]),
        );
      case 'array': {
        const few = depth > MAX_DEPTH ? 0 : 2 + (draw % 2);
        const length = Math.min(schema.maxItems ?? Infinity, Math.max(schema.minItems ?? 0, few));
        return Array.from({ length }, (_, index) => valueOf(schema.items ?? {}, index + 1, depth + 1));
      }
      case 'integer':
      case 'number': {
        const low = schema.minimum ?? Math.min(1, schema.maximum ?? 1);
        return low + ((draw + item) % (Math.floor((schema.maximum ?? low + 99) - low) + 1));
      }
      case 'boolean':
        return (draw + item) % 2 === 0;
      case 'null':
        return null;
      default:
        return (item ? `${item}. ${echo}` : echo).slice(0, schema.maxLength).padEnd(schema.minLength ?? 0, '.');
    }
  };
  return valueOf(root, 0, 0);
}

export function buildDefaultContent(request: ChatRequest, prompt: Prompt): string {
  const echo = prompt.lastUser.slice(0, ECHO_LENGTH).toWellFormed();
  // Like a model, it follows the prompt's schema, which has the bounds that a strict response_format omits.
  const statedSchema = request.response_format?.json_schema && STATED_SCHEMA.exec(prompt.all)?.[1];
  const schema = statedSchema ? (JSON.parse(statedSchema) as Schema) : request.response_format?.json_schema?.schema;
  if (schema) return JSON.stringify(fill(schema, echo));
  return request.response_format?.type === 'json_object' ? JSON.stringify({ answer: echo }) : echo;
}

export const countTokens = (text: string): number => Math.ceil(Buffer.byteLength(text) / BYTES_PER_TOKEN);

export const getOutputLimit = (request: ChatRequest): number | undefined =>
  request.max_completion_tokens ?? request.max_tokens;

export function generateOutput(
  request: ChatRequest,
  reply: Reply,
  action: Action | undefined,
  hasReasoning: boolean,
): Generation {
  const isRefusal = action === 'refuse';
  let text = reply.content ?? '';
  if (isRefusal) text = 'I cannot help with that.';
  else if (action === 'offSchema') text = '{"unexpected":true}';
  const visibleTokens = countTokens(text) + (reply.toolCalls ? countTokens(JSON.stringify(reply.toolCalls)) : 0);
  const outputLimit = getOutputLimit(request) ?? Infinity;
  const reasoningTokens = hasReasoning ? Math.min(REASONING_TOKENS, outputLimit) : 0;
  const visibleLimit = Math.min(
    outputLimit - reasoningTokens,
    action === 'truncate' ? Math.floor(visibleTokens / 2) : Infinity,
  );
  const isTruncated = visibleTokens > visibleLimit;
  if (isTruncated) text = Buffer.from(text).toString('utf8', 0, visibleLimit * BYTES_PER_TOKEN);
  const toolCalls = (isTruncated ? [] : (reply.toolCalls ?? [])).map((call, index) => ({
    ...call,
    id: `call_${request.messages.length}_${index}`,
  }));
  const outputTokens = reasoningTokens + Math.min(visibleTokens, visibleLimit);
  return { text, toolCalls, isRefusal, isTruncated, outputTokens, reasoningTokens };
}
