import { Stream } from 'openai/core/streaming';
import type { StreamAssembler } from './protocol.ts';

/** Forwards a stream's text deltas to `onText`, and assembles the body of the equivalent non-streamed response. */
export class StreamReader {
  /** Whether the model has generated any text, which is billed even if the stream then fails. */
  hasText = false;
  readonly #writer: WritableStreamDefaultWriter<Uint8Array>;
  readonly #body: Promise<string>;

  constructor(assembler: StreamAssembler, onText?: (text: string) => void) {
    const { readable, writable } = new TransformStream<Uint8Array, Uint8Array>();
    this.#writer = writable.getWriter();
    this.#body = this.#readEvents(readable, assembler, onText).catch((error: unknown) => String(error));
  }

  async #readEvents(
    body: ReadableStream<Uint8Array>,
    assembler: StreamAssembler,
    onText: ((text: string) => void) | undefined,
  ): Promise<string> {
    // The SDK would log an event that it cannot parse, which contains response text.
    const silentClient = { logLevel: 'off', logger: console } as never;
    const events = Stream.fromSSEResponse<never>(
      new Response(body),
      new AbortController(),
      silentClient,
      false,
      'events',
    );
    for await (const event of events) {
      const text = assembler.addEvent(event);
      if (!text) continue;
      this.hasText = true;
      onText?.(text);
    }
    return JSON.stringify(assembler.getBody());
  }

  write(chunk: Uint8Array): void {
    this.#writer.write(chunk).catch(() => undefined);
  }

  end(): Promise<string> {
    this.#writer.close().catch(() => undefined);
    return this.#body;
  }
}
