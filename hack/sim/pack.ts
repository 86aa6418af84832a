import type { ChatRequest } from './options.ts';

const PACK_HEADER = 'Rows follow as one JSON object';

export interface PackedRow {
  key: string;
  /** The request that would carry this row alone. */
  request: ChatRequest;
}

function getRowFormat(format: ChatRequest['response_format']): ChatRequest['response_format'] {
  const schema = format?.json_schema?.schema as { $defs?: { row?: { type?: string } } } | undefined;
  if (!schema) return format;
  const { $defs } = schema;
  if ($defs?.row?.type === 'string') return undefined;
  return { type: 'json_schema', json_schema: { schema: { ...$defs?.row, $defs } } };
}

/** Returns the rows of a request whose last user message is a header line and a JSON object of prompts by row key. */
export function unpackRequest(request: ChatRequest, lastUser: string): PackedRow[] | undefined {
  if (!lastUser.startsWith(PACK_HEADER)) return undefined;
  const prompts = JSON.parse(lastUser.slice(lastUser.indexOf('\n'))) as Record<string, string>;
  const sharedMessages = request.messages.slice(0, -1);
  const format = getRowFormat(request.response_format);
  return Object.entries(prompts).map(([key, content]) => ({
    key,
    request: { ...request, messages: [...sharedMessages, { role: 'user', content }], response_format: format },
  }));
}

/** A row's member of the packed response: its JSON value, or its text if it has no schema or is not JSON. */
export function parseRowOutput(pack: ChatRequest, row: ChatRequest, content: string): unknown {
  if (pack.response_format && !row.response_format) return content;
  try {
    const value: unknown = JSON.parse(content);
    return row.response_format || typeof value === 'object' ? value : content;
  } catch {
    return content;
  }
}
