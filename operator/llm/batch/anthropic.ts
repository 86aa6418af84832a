import { Anthropic } from '@anthropic-ai/sdk/client';
import type { MessageBatch, MessageBatchIndividualResponse } from '@anthropic-ai/sdk/resources/messages/batches';
import {
  type BatchApi,
  type BatchLine,
  type BatchQuery,
  type BatchResultLine,
  MAX_CLOCK_SKEW_MS,
  type ProviderBatch,
} from './batch-api.ts';
import { type BatchTransport, ignoreStatus, readJsonLines } from './transport.ts';

const PATH = '/v1/messages/batches';
const PAGE_SIZE = 100;
// The longest time from a batch's record to its creation.
const MAX_CREATE_DELAY_MS = 600_000;

const PHASES: Record<MessageBatch['processing_status'], ProviderBatch['phase']> = {
  in_progress: 'Running',
  canceling: 'Canceling',
  ended: 'Ended',
};

/** The HTTP status of each error type. Any other type was not billed and may not recur, as with HTTP 503. */
const ERROR_STATUSES: Record<string, number> = {
  invalid_request_error: 400,
  authentication_error: 401,
  billing_error: 402,
  permission_error: 403,
  not_found_error: 404,
  request_too_large: 413,
  rate_limit_error: 429,
  overloaded_error: 529,
};

function toProviderBatch({ id, processing_status: status, request_counts: counts }: MessageBatch): ProviderBatch {
  return { id, phase: PHASES[status] ?? 'Running', succeededCount: counts.succeeded, failedCount: counts.errored };
}

function countRequests({ request_counts: counts }: MessageBatch): number {
  return counts.processing + counts.succeeded + counts.errored + counts.canceled + counts.expired;
}

function toResultLine({ custom_id: customId, result }: MessageBatchIndividualResponse): BatchResultLine {
  const id = customId.slice(customId.indexOf('-') + 1);
  if (result.type === 'succeeded') return { id, response: { status: 200, body: JSON.stringify(result.message) } };
  if (result.type !== 'errored') return { id };
  const status = ERROR_STATUSES[result.error.error.type] ?? 503;
  return { id, response: { status, body: JSON.stringify(result.error) } };
}

/** Anthropic's message batches. A batch has no metadata, so the token is a prefix of every `custom_id`. */
export class AnthropicBatchApi implements BatchApi {
  readonly #client: Anthropic;

  constructor(transport: BatchTransport) {
    const options = transport.getClientOptions();
    // The SDK's paths start with the version.
    this.#client = new Anthropic({ ...options, baseURL: options.baseURL.replace(/\/v1$/, '') });
  }

  async createBatch(token: string, lines: BatchLine[]): Promise<ProviderBatch> {
    // The bodies are JSON text already, and `batches.create` would need a parsed copy of them all.
    const requests = lines.map(({ id, body }) => `{"custom_id":"${token}-${id}","params":${body}}`);
    const batch = await this.#client.post<MessageBatch>(PATH, {
      body: `{"requests":[${requests.join(',')}]}`,
      headers: { 'content-type': 'application/json' },
    });
    return toProviderBatch(batch);
  }

  /** Time and size only select candidates. Another client's batch must never be adopted, canceled or deleted. */
  async findBatch(query: BatchQuery): Promise<ProviderBatch | 'undecided' | undefined> {
    let isUndecided = false;
    for await (const batch of this.#client.messages.batches.list({ limit: PAGE_SIZE })) {
      const delayMs = Date.parse(batch.created_at) - query.createdAt;
      // The list is newest first.
      if (delayMs < -MAX_CLOCK_SKEW_MS) break;
      if (delayMs > MAX_CREATE_DELAY_MS + MAX_CLOCK_SKEW_MS) continue;
      if (countRequests(batch) !== query.requestCount || query.excludedIds.includes(batch.id)) continue;
      if (batch.processing_status !== 'ended') isUndecided = true;
      else if (await this.#hasToken(batch.id, query.token)) return toProviderBatch(batch);
    }
    return isUndecided ? 'undecided' : undefined;
  }

  async #hasToken(id: string, token: string): Promise<boolean> {
    for await (const line of this.#readLines(id)) return line.custom_id.startsWith(`${token}-`);
    return false;
  }

  async retrieveBatch(id: string): Promise<ProviderBatch | undefined> {
    const batch = await ignoreStatus([404], this.#client.messages.batches.retrieve(id));
    return batch && toProviderBatch(batch);
  }

  async cancelBatch(id: string): Promise<void> {
    // A batch that has just ended cannot be canceled.
    await ignoreStatus([400, 404, 409], this.#client.messages.batches.cancel(id));
  }

  /** `batches.results` would follow `results_url`, which bypasses a gateway in `spec.baseURL`. */
  async *#readLines(id: string): AsyncGenerator<MessageBatchIndividualResponse> {
    const request = this.#client.get(`${PATH}/${encodeURIComponent(id)}/results`, { headers: { accept: '*/*' } });
    const response = await ignoreStatus([404], request.asResponse());
    if (response) yield* readJsonLines(response);
  }

  async *readResults(id: string): AsyncGenerator<BatchResultLine> {
    for await (const line of this.#readLines(id)) yield toResultLine(line);
  }

  async deleteData(_token: string, id: string | undefined): Promise<void> {
    if (id) await ignoreStatus([404], this.#client.messages.batches.delete(id));
  }
}
