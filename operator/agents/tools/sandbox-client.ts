import { once } from 'node:events';
import { connect, type Socket } from 'node:net';
import { text } from 'node:stream/consumers';
import { setTimeout as sleep } from 'node:timers/promises';
import {
  type CallToolResult,
  Client,
  deserializeMessage,
  type FetchLike,
  ProtocolError,
  SdkHttpError,
  StreamableHTTPClientTransport,
  type Transport,
} from '@modelcontextprotocol/client';
import { Agent, fetch } from 'undici';
import { ApwaError } from '../../api/errors.ts';
import { type CapabilitySpec, MAX_TOOLS, type ToolSpec } from '../../api/v1alpha1/capability.ts';

export interface BridgeAddress {
  /** The sandbox's id. */
  id: string;
  /** Undefined if the sandbox ended before it got an IP address. */
  address?: string;
  port: number;
}

// Packets are dropped until the NetworkPolicy takes effect, and a new connection succeeds sooner than TCP's next
// retry.
const CONNECT_TIMEOUT_MS = 1500;
const RECONNECT_DELAY_MS = 200;
const MAX_STATUS_LINE_BYTES = 32;

/** Reads the first line, and leaves the remaining bytes in `socket`. */
function readStatusLine(socket: Socket): Promise<string> {
  return new Promise((resolve, reject) => {
    let line = '';
    const onClose = (): void => reject(new Error('The bridge closed the connection.'));
    const onReadable = (): void => {
      for (let byte: Buffer | null; (byte = socket.read(1) as Buffer | null);) {
        if (byte[0] === 10) {
          socket.off('readable', onReadable).off('close', onClose);
          return resolve(line);
        }
        if ((line += byte.toString()).length > MAX_STATUS_LINE_BYTES) return void socket.destroy();
      }
    };
    socket.on('readable', onReadable).on('close', onClose);
  });
}

/** The worker's end of `bridge.sh`. The tools can tamper with the other end, so nothing that it sends is trusted. */
export class Bridge {
  readonly #sandbox: BridgeAddress;
  readonly #signal: AbortSignal;

  /** `signal` closes every connection. */
  constructor(sandbox: BridgeAddress, signal: AbortSignal) {
    this.#sandbox = sandbox;
    this.#signal = signal;
  }

  async #connect(): Promise<Socket> {
    const { address: host, port } = this.#sandbox;
    const signal = this.#signal;
    for (; ; await sleep(RECONNECT_DELAY_MS, undefined, { signal })) {
      if (!host) continue;
      const socket = connect({ host, port, noDelay: true }).on('error', () => socket.destroy());
      try {
        await once(socket, 'connect', { signal: AbortSignal.timeout(CONNECT_TIMEOUT_MS) });
        signal.throwIfAborted();
        const close = (): void => void socket.destroy();
        signal.addEventListener('abort', close);
        return socket.on('close', () => signal.removeEventListener('abort', close));
      } catch {
        socket.destroy();
      }
    }
  }

  /** Pod IP addresses are reused, so each request starts with the id of its sandbox. */
  async #sendRequest(request: string): Promise<[Socket, string]> {
    const socket = await this.#connect();
    socket.write(`${this.#sandbox.id} ${request}\n`);
    return [socket, await readStatusLine(socket)];
  }

  /** A connection to the MCP server: its standard input and output, or its port. */
  async connectMcp(): Promise<Socket> {
    return (await this.#sendRequest('mcp'))[0];
  }

  async writeFile(path: string, content: string): Promise<void> {
    const [socket] = await this.#sendRequest(`put ${path}`);
    if ((await text(socket.end(content))) !== 'ok\n')
      throw new Error('The bridge failed to write a file in files.inputs.');
  }

  async readFile(path: string, maxBytes: number): Promise<Buffer | 'missing' | 'large'> {
    const [socket, statusLine] = await this.#sendRequest(`get ${path}`);
    const size = Number(statusLine);
    if (!(size <= maxBytes)) {
      socket.destroy();
      return statusLine === 'none' ? 'missing' : 'large';
    }
    const chunks: Buffer[] = [];
    let receivedBytes = 0;
    for await (const chunk of socket as AsyncIterable<Buffer>) {
      chunks.push(chunk);
      if ((receivedBytes += chunk.length) >= size) break;
    }
    if (receivedBytes < size) throw new Error(`The bridge sent ${receivedBytes} of ${size} bytes of an artifact.`);
    return Buffer.concat(chunks, size);
  }
}

const MAX_MESSAGE_BYTES = 16 * 1024 * 1024;
// SandboxSession enforces the timeout, by closing the sandbox's connections.
const NO_TIMEOUT = { timeout: 2 ** 31 - 1 };

export interface ToolResult {
  text: string;
  /** JSON of the result's structured form, if it has one. */
  structured?: string;
  failed: boolean;
}

/**
 * Lines of JSON over a socket. The SDK's own transport starts a process, and buffers a line of any length. `close`
 * leaves the socket open for another transport, because the Bridge's signal closes it.
 */
function createStdioTransport(socket: Socket): Transport {
  let pendingChunks: Buffer[] = [];
  let pendingBytes = 0;
  const transport: Transport = {
    send: async (message) => void socket.write(`${JSON.stringify(message)}\n`),
    close: async () => onClose(),
    start: async () => void socket.on('data', onData).on('close', onClose).resume(),
  };
  function onClose(): void {
    socket.off('data', onData).off('close', onClose);
    transport.onclose?.();
  }
  function onData(chunk: Buffer): void {
    for (let end; (end = chunk.indexOf(10)) >= 0; chunk = chunk.subarray(end + 1)) {
      const line = Buffer.concat([...pendingChunks, chunk.subarray(0, end)]).toString();
      [pendingChunks, pendingBytes] = [[], 0];
      try {
        transport.onmessage?.(deserializeMessage(line));
      } catch {
        // Many servers also print banners and logs.
      }
    }
    pendingChunks.push(chunk);
    if ((pendingBytes += chunk.length) > MAX_MESSAGE_BYTES) socket.destroy();
  }
  return transport;
}

/** The Host header is localhost, which servers with DNS rebinding protection require. */
function createHttpTransport(bridge: Bridge, { port, path = '/mcp' }: CapabilitySpec['mcp']): Transport {
  const dispatcher = new Agent({
    connect: (_options, done) =>
      void bridge.connectMcp().then(
        (socket) => done(null, socket),
        (error: Error) => done(error, null),
      ),
    maxResponseSize: MAX_MESSAGE_BYTES,
    headersTimeout: 0,
    bodyTimeout: 0,
  });
  const fetchOverBridge = (url: string, init: object): unknown => fetch(url, { ...init, dispatcher });
  return new StreamableHTTPClientTransport(new URL(`http://localhost:${port}${path}`), {
    fetch: fetchOverBridge as FetchLike,
  });
}

function formatToolResult({ content, structuredContent }: CallToolResult): string {
  const parts = content.map((part) => {
    if (part.type === 'text') return part.text;
    return part.type === 'resource' && 'text' in part.resource ? part.resource.text : `[${part.type} left out]`;
  });
  return parts.join('\n') || (JSON.stringify(structuredContent) ?? '');
}

/** A session with the MCP server of one sandbox. */
export class McpClient {
  readonly #client: Client;

  private constructor(client: Client) {
    this.#client = client;
  }

  /**
   * Sends `initialize` first, and `server/discover` (revision 2026-07-28) only if that is rejected. Some older servers
   * exit on any request before `initialize`, and a sandbox cannot restart its server.
   */
  static async connect(bridge: Bridge, mcp: CapabilitySpec['mcp'], signal: AbortSignal): Promise<McpClient> {
    const socket = mcp.command && (await bridge.connectMcp());
    const connectClient = async (mode: 'legacy' | 'auto'): Promise<McpClient> => {
      signal.throwIfAborted();
      const client = new Client({ name: 'apwa', version: '1' }, { versionNegotiation: { mode } });
      const transport = socket ? createStdioTransport(socket) : createHttpTransport(bridge, mcp);
      signal.addEventListener('abort', () => void transport.close());
      await client.connect(transport, NO_TIMEOUT);
      return new McpClient(client);
    };
    try {
      return await connectClient('legacy');
    } catch (error) {
      if (!(error instanceof ProtocolError || error instanceof SdkHttpError)) throw error;
      return await connectClient('auto');
    }
  }

  async listTools(allowedNames?: string[]): Promise<ToolSpec[]> {
    const tools: ToolSpec[] = [];
    let cursor: string | undefined;
    do {
      // Not listTools(), which would also compile every output schema.
      const page = await this.#client.request({ method: 'tools/list', params: { cursor } });
      for (const { name, description, inputSchema } of page.tools) {
        if (allowedNames?.includes(name) ?? true) tools.push({ name, description, inputSchema });
      }
      if (tools.length > MAX_TOOLS) {
        throw new ApwaError(
          'TooManyTools',
          `The MCP server lists more than ${MAX_TOOLS} tools. Select a subset with spec.tools.`,
        );
      }
      cursor = page.nextCursor;
    } while (cursor);
    return tools;
  }

  /** Rejects only if the connection is closed. An MCP error response becomes a result with `failed` set. */
  async callTool(name: string, args: Record<string, unknown>): Promise<ToolResult> {
    try {
      const result = await this.#client.callTool({ name, arguments: args }, NO_TIMEOUT);
      return {
        text: formatToolResult(result),
        structured: JSON.stringify(result.structuredContent),
        failed: !!result.isError,
      };
    } catch (error) {
      if (!(error instanceof ProtocolError)) throw error;
      return { text: `MCP error ${error.code}: ${error.message}`, failed: true };
    }
  }
}
