import type { ServerResponse } from 'node:http';
import { Readable } from 'node:stream';
import { ApiError, createRateLimitError, createServerError } from './errors.ts';
import type { Action } from './options.ts';
import type { Protocol, StreamEvent } from './protocols/protocol.ts';

export function sendJson(response: ServerResponse, status: number, body: unknown): void {
  const text = JSON.stringify(body);
  response.writeHead(status, { 'content-type': 'application/json', 'content-length': Buffer.byteLength(text) });
  response.end(text);
}

export function sendError(response: ServerResponse, protocol: Protocol, error: ApiError): void {
  if (response.headersSent) return void response.destroy();
  for (const [name, value] of Object.entries(error.headers)) response.setHeader(name, value);
  const { status, body } = protocol.formatError(error);
  sendJson(response, status, body);
}

export function openStream(response: ServerResponse): void {
  if (!response.headersSent) response.writeHead(200, { 'content-type': 'text/event-stream' });
}

/** With `isCut`, the stream ends after its first content event. */
export function sendStream(response: ServerResponse, events: StreamEvent[], isCut: boolean): void {
  openStream(response);
  for (const { name, data, isContent } of events) {
    response.write(
      `${name ? `event: ${name}\n` : ''}data: ${typeof data === 'string' ? data : JSON.stringify(data)}\n\n`,
    );
    if (isCut && isContent) break;
  }
  response.end();
}

function* generateEndlessBody(): Generator<string> {
  yield '{"choices":[{"message":{"content":"';
  for (;;) yield 'a'.repeat(65_536);
}

/** The actions that send an error response, and so bill nothing. */
export const ERROR_FAULTS: Partial<Record<Action, (prompt: string) => ApiError>> = {
  429: () => createRateLimitError(100),
  500: createServerError,
  overloaded: () => new ApiError(503, 'server_is_overloaded', 'Overloaded'),
  flexUnavailable: () =>
    new ApiError(429, 'resource_unavailable', 'Resource unavailable: flex processing has insufficient capacity.'),
  badParameter: () => new ApiError(400, 'unsupported_parameter', 'temperature is not supported.'),
  echoError: (prompt) => new ApiError(400, 'invalid_request_error', `Cannot process: ${prompt}`),
};

/** The actions that send no valid response, and so bill nothing. */
export const CONNECTION_FAULTS: Partial<Record<Action, (response: ServerResponse) => void>> = {
  reset: (response) => response.socket?.resetAndDestroy(),
  hang: () => {},
  html: (response) => response.writeHead(200, { 'content-type': 'text/html' }).end('<html><h1>Sign in</h1></html>'),
  endless: (response) =>
    Readable.from(generateEndlessBody()).pipe(response.writeHead(200, { 'content-type': 'application/json' })),
};
