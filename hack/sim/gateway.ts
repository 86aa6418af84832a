import type { ServerResponse } from 'node:http';
import type { SimOptions } from './options.ts';
import { openStream } from './wire.ts';

/** Cuts a silent response after `timeoutMs`, or keeps a stream active with comments. Dispose of it before responding. */
export function startGateway(
  response: ServerResponse,
  { timeoutMs, action = '504' }: NonNullable<SimOptions['gateway']>,
  isStreamed: boolean,
): Disposable {
  if (isStreamed) {
    openStream(response);
    return setInterval(() => response.write(': keep-alive\n\n'), timeoutMs / 2).unref();
  }
  return setTimeout(() => {
    if (action === 'reset') response.destroy();
    else response.writeHead(504, { 'content-type': 'text/html' }).end('<html><h1>504 Gateway Time-out</h1></html>');
  }, timeoutMs).unref();
}
