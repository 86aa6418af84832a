import { OpenAI } from 'openai/client';
import type { Batch, BatchCreateParams } from 'openai/resources/batches';
import { MAX_DETAIL_LENGTH, RequestError } from '../errors.ts';
import {
  type BatchApi,
  type BatchLine,
  type BatchQuery,
  type BatchResultLine,
  MAX_CLOCK_SKEW_MS,
  type ProviderBatch,
} from './batch-api.ts';
import { type BatchTransport, ignoreStatus, isQueueFullError, readJsonLines } from './transport.ts';

const TOKEN_METADATA_KEY = 'apwa_token';
const PAGE_SIZE = 100;
const UNPROCESSED_CODE = /^batch_(expired|cancell?ed)$/;

const PHASES: Record<Batch['status'], ProviderBatch['phase']> = {
  validating: 'Validating',
  in_progress: 'Running',
  finalizing: 'Running',
  cancelling: 'Canceling',
  completed: 'Ended',
  failed: 'Ended',
  expired: 'Ended',
  cancelled: 'Ended',
};

/** A line of an output file or an error file. The SDK has no type for it. */
interface OutputLine {
  custom_id: string;
  response?: { status_code: number; body?: object | string | null } | null;
  error?: { code?: string; message?: string } | null;
}

const getFileName = (token: string): string => `apwa-${token}.jsonl`;

function toProviderBatch({ id, status, request_counts: counts, errors, output_file_id }: Batch): ProviderBatch {
  const detail = (errors?.data ?? []).map(({ code, message }) => `${code} ${message}`).join('\n');
  const isRejected = status === 'failed' && !output_file_id;
  return {
    id,
    phase: PHASES[status] ?? 'Running',
    succeededCount: counts?.completed ?? 0,
    failedCount: counts?.failed ?? 0,
    isInterrupted: status === 'expired' || status === 'cancelled',
    rejection: isRejected
      ? { isQueueFull: isQueueFullError(detail), detail: detail.slice(0, MAX_DETAIL_LENGTH) }
      : undefined,
  };
}

function toResultLine({ custom_id: id, response, error }: OutputLine): BatchResultLine {
  if (UNPROCESSED_CODE.test(error?.code ?? '')) return { id };
  // ogx sends the body as JSON text.
  if (typeof response?.body === 'string')
    return { id, response: { status: response.status_code, body: response.body } };
  if (response?.body) {
    // The Responses API repeats these parts of the request, which would be stored once per row.
    const body = JSON.stringify({ ...response.body, instructions: undefined, text: undefined });
    return { id, response: { status: response.status_code, body } };
  }
  // An error without a response was not billed, and may not recur, as with HTTP 503.
  return { id, response: { status: 503, body: JSON.stringify({ error }) } };
}

/** OpenAI's files and batches API. The token is in the input file's name and in the batch's metadata. */
export class OpenAIBatchApi implements BatchApi {
  readonly #transport: BatchTransport;
  readonly #client: OpenAI;
  readonly #endpoint: BatchCreateParams['endpoint'];

  constructor(transport: BatchTransport, endpoint: BatchCreateParams['endpoint']) {
    this.#transport = transport;
    this.#client = new OpenAI(transport.getClientOptions());
    this.#endpoint = endpoint;
  }

  async createBatch(token: string, lines: BatchLine[]): Promise<ProviderBatch> {
    const batch = await this.#client.batches.create({
      input_file_id: await this.#uploadFile(token, lines),
      endpoint: this.#endpoint,
      completion_window: '24h',
      metadata: { [TOKEN_METADATA_KEY]: token },
    });
    return toProviderBatch(batch);
  }

  async #uploadFile(token: string, lines: BatchLine[]): Promise<string> {
    const text = lines
      .map(({ id, body }) => `{"custom_id":"${id}","method":"POST","url":"${this.#endpoint}","body":${body}}\n`)
      .join('');
    try {
      return (await this.#client.files.create({ file: new File([text], getFileName(token)), purpose: 'batch' })).id;
    } catch (error) {
      // Without `billed`, because no batch exists yet.
      const { action, reason, message, detail } = this.#transport.classifyError(error);
      throw new RequestError(action, reason, message, { detail });
    }
  }

  async findBatch({ token, createdAt }: BatchQuery): Promise<ProviderBatch | undefined> {
    for await (const batch of this.#client.batches.list({ limit: PAGE_SIZE })) {
      if (batch.metadata?.[TOKEN_METADATA_KEY] === token) return toProviderBatch(batch);
      // The list is newest first.
      if (batch.created_at * 1000 < createdAt - MAX_CLOCK_SKEW_MS) break;
    }
    return undefined;
  }

  async retrieveBatch(id: string): Promise<ProviderBatch | undefined> {
    const batch = await ignoreStatus([404], this.#client.batches.retrieve(id));
    return batch && toProviderBatch(batch);
  }

  async cancelBatch(id: string): Promise<void> {
    // A batch that has just ended cannot be canceled.
    await ignoreStatus([400, 404, 409], this.#client.batches.cancel(id));
  }

  async *readResults(id: string): AsyncGenerator<BatchResultLine> {
    const batch = await this.#client.batches.retrieve(id);
    for (const fileId of [batch.output_file_id, batch.error_file_id]) {
      const response = fileId && (await ignoreStatus([404], this.#client.files.content(fileId)));
      if (response) for await (const line of readJsonLines<OutputLine>(response)) yield toResultLine(line);
    }
  }

  async deleteData(token: string, id: string | undefined): Promise<void> {
    const batch = id && (await ignoreStatus([404], this.#client.batches.retrieve(id)));
    const fileIds = batch
      ? [batch.input_file_id, batch.output_file_id, batch.error_file_id]
      : [await ignoreStatus([404, 405, 501], this.#findInputFile(token))];
    for (const fileId of fileIds) if (fileId) await ignoreStatus([404, 405, 501], this.#client.files.delete(fileId));
  }

  async #findInputFile(token: string): Promise<string | undefined> {
    for await (const { id, filename } of this.#client.files.list({ purpose: 'batch' }))
      if (filename === getFileName(token)) return id;
    return undefined;
  }
}
