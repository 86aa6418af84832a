import { once } from 'node:events';
import { createServer, type IncomingMessage, type ServerResponse } from 'node:http';
import type { AddressInfo } from 'node:net';
import { AnthropicBatchApi } from './batch/anthropic.ts';
import { OpenAiBatchApi } from './batch/openai.ts';
import { BatchProcessor } from './batch/processor.ts';
import { Endpoint } from './endpoint.ts';
import { ApiError, convertToApiError } from './errors.ts';
import type { SimOptions, SimStats } from './options.ts';
import { anthropicMessages } from './protocols/anthropic-messages.ts';
import { chatCompletions } from './protocols/chat-completions.ts';
import { embeddings } from './protocols/embeddings.ts';
import type { Protocol } from './protocols/protocol.ts';
import { responses } from './protocols/responses.ts';
import { sendError, sendJson } from './wire.ts';

const PROTOCOLS = new Map<string, Protocol>(
  [chatCompletions, responses, anthropicMessages, embeddings].map((protocol) => [`POST ${protocol.path}`, protocol]),
);
const BATCH_API_PATH = /^(\/v1\/(?:files|batches|messages\/batches))(?:\/([^/]+)(\/\w+)?)?$/;

export interface Sim {
  /** Ends in /v1. */
  url: string;
  port: number;
  stats(): SimStats;
  configure(options: SimOptions): void;
  /** Zeroes the stats, empties the prompt cache and refills the token limit. Files and batches remain. */
  reset(): void;
  close(): Promise<void>;
}

/** Starts a simulated endpoint with OpenAI's and Anthropic's APIs, by default on a free loopback port. */
export async function startSim(options: SimOptions & { host?: string; port?: number } = {}): Promise<Sim> {
  const { host = '127.0.0.1' } = options;
  const endpoint = new Endpoint();
  endpoint.configure(options);
  const processor = new BatchProcessor(endpoint);
  const openAiBatches = new OpenAiBatchApi(endpoint, processor);
  const anthropicBatches = new AnthropicBatchApi(endpoint, processor);

  const getStats = (): SimStats => ({
    ...endpoint.getStats(),
    batches: processor.listSummaries(),
    storedFiles: openAiBatches.storedCount + anthropicBatches.storedCount,
  });
  function resetStats(): void {
    endpoint.reset();
    processor.reset();
  }
  const getProviderProtocol = ({ url }: IncomingMessage): Protocol =>
    url!.startsWith(anthropicMessages.path) ? anthropicMessages : chatCompletions;

  async function routeRequest(request: IncomingMessage, body: Buffer, response: ServerResponse): Promise<void> {
    const { method, headers } = request;
    const [path, query] = request.url!.split('?', 2) as [string, string?];
    const route = `${method} ${path}`;
    const protocol = PROTOCOLS.get(route);
    if (protocol) return endpoint.serveRequest(protocol, JSON.parse(body.toString()), headers, response);
    if (route === 'GET /stats') return sendJson(response, 200, getStats());
    if (route === 'POST /configure') {
      endpoint.configure(JSON.parse(body.toString()));
      return sendJson(response, 200, {});
    }
    if (route === 'POST /reset') {
      resetStats();
      return sendJson(response, 200, {});
    }

    const [, collection, id = '', action = ''] = BATCH_API_PATH.exec(path) ?? [];
    if (!collection) throw new ApiError(404, 'unknown_url', 'No such path.');
    const provider = getProviderProtocol(request);
    endpoint.authenticate(provider, headers);
    return (provider === anthropicMessages ? anthropicBatches : openAiBatches).handleRequest({
      route: `${method} ${collection}${id && '/:id'}${action}`,
      id,
      query: new URLSearchParams(query),
      headers,
      body,
      response,
    });
  }

  const server = createServer({ keepAliveTimeout: 120_000 }, (request, response) => {
    const chunks: Buffer[] = [];
    request.on('data', (chunk: Buffer) => chunks.push(chunk));
    request.on('end', () => {
      routeRequest(request, chunks.length === 1 ? chunks[0]! : Buffer.concat(chunks), response).catch((error) => {
        if (!response.writableEnded) sendError(response, getProviderProtocol(request), convertToApiError(error));
      });
    });
  });
  // Benchmarks open thousands of connections at once, and a dropped SYN costs a second.
  await once(server.listen({ host, port: options.port ?? 0, backlog: 65_535 }), 'listening');
  const { port } = server.address() as AddressInfo;
  return {
    url: `http://${host}:${port}/v1`,
    port,
    stats: getStats,
    configure: (changes) => endpoint.configure(changes),
    reset: resetStats,
    async close() {
      processor.cancelAllRuns();
      const closed = new Promise((resolve) => server.close(resolve));
      server.closeAllConnections();
      await closed;
    },
  };
}
