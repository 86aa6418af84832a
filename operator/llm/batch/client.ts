import type { BatchCreateParams } from 'openai/resources/batches';
import type { ModelSpec } from '../../api/v1alpha1/model.ts';
import { Codec } from '../codec.ts';
import { loadCredentials } from '../credentials.ts';
import type { ReadKey } from '../language-model.ts';
import { AnthropicBatchApi } from './anthropic.ts';
import type { BatchApi, BatchResultLine } from './batch-api.ts';
import type { BatchCall, BatchCallResult } from './gateway.ts';
import { OpenAIBatchApi } from './openai.ts';
import { BatchTransport } from './transport.ts';

const MAX_PAGE_LINES = 2000;
const MAX_PAGE_LENGTH = 4 * 1024 * 1024;

interface Download {
  id: string;
  offset: number;
  lines: AsyncGenerator<BatchResultLine>;
}

/** Runs the gateway's calls for one Model. */
export class BatchClient {
  readonly #transport: BatchTransport;
  readonly #api: BatchApi;
  /** A run downloads one batch at a time. */
  #download: Download | undefined;

  constructor(spec: ModelSpec, readKey: ReadKey) {
    const { protocol } = new Codec(spec);
    this.#transport = new BatchTransport(spec, () => loadCredentials(spec, protocol, readKey));
    this.#api =
      spec.protocol === 'AnthropicMessages'
        ? new AnthropicBatchApi(this.#transport)
        : new OpenAIBatchApi(this.#transport, protocol.getPath('/v1') as BatchCreateParams['endpoint']);
  }

  async call({ method, args }: BatchCall): Promise<BatchCallResult> {
    try {
      const value =
        method === 'readResultPage'
          ? await this.#readResultPage(...(args as BatchCall<'readResultPage'>['args']))
          : await (this.#api[method] as (...parameters: unknown[]) => Promise<unknown>)(...args);
      return { value };
    } catch (error) {
      const { action, reason, message, detail, billed } = this.#transport.classifyError(error);
      return { error: { action, reason, message, detail, billed } };
    }
  }

  async #readResultPage(id: string, offset: number): Promise<BatchResultLine[]> {
    if (this.#download?.id !== id || this.#download.offset !== offset) {
      await this.#download?.lines.return(undefined);
      this.#download = { id, offset: 0, lines: this.#api.readResults(id) };
    }
    const download = this.#download;
    const page: BatchResultLine[] = [];
    for (let length = 0; page.length < MAX_PAGE_LINES && length < MAX_PAGE_LENGTH;) {
      const { done, value: line } = await download.lines.next().catch((error: unknown) => {
        this.#download = undefined;
        throw error;
      });
      if (done) break;
      // A download that broke off, or that another worker began, is read again up to `offset`.
      if (download.offset++ < offset) continue;
      if (line.response && line.response.status !== 200)
        line.response.body = this.#transport.redact(line.response.body);
      page.push(line);
      length += line.response?.body.length ?? 0;
    }
    if (!page.length) this.#download = undefined;
    return page;
  }

  close(): void {
    this.#transport.close();
  }
}
