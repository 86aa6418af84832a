import type { BatchCreateParams, MessageBatch } from '@anthropic-ai/sdk/resources/messages/batches';
import type { Endpoint } from '../endpoint.ts';
import { ApiError, createBadRequest, createNotFound, createRateLimitError, createServerError } from '../errors.ts';
import { anthropicMessages } from '../protocols/anthropic-messages.ts';
import { sendJson } from '../wire.ts';
import { type BatchApiRequest, buildPage, getOrThrow, joinLines } from './http.ts';
import {
  type BatchLine,
  type BatchProcessor,
  type BatchRun,
  COMPLETION_WINDOW_MS,
  type LineResult,
} from './processor.ts';

const MAX_REQUESTS = 100_000;
const MAX_BYTES = 256_000_000;
const CUSTOM_ID = /^[a-zA-Z0-9_-]{1,64}$/;

interface StoredBatch {
  run: BatchRun;
  results?: { content: Buffer; canceled: number; expired: number };
}

function parseRequests({ requests, ...otherFields }: BatchCreateParams, maxRequests: number): BatchLine[] {
  const [unknown] = Object.keys(otherFields);
  if (unknown) throw createBadRequest(`${unknown}: Extra inputs are not permitted`);
  if (requests.length === 0 || requests.length > maxRequests) {
    throw createBadRequest(`requests: List should have between 1 and ${maxRequests} items`);
  }
  const customIds = new Set<string>();
  return requests.map(({ custom_id: customId, params }, index) => {
    if (typeof customId !== 'string' || !CUSTOM_ID.test(customId)) {
      throw createBadRequest(`requests.${index}.custom_id: String should match pattern '${CUSTOM_ID.source}'`);
    }
    if (customIds.has(customId)) throw createBadRequest(`requests.${index}.custom_id: must be unique within a batch`);
    if (!params) throw createBadRequest(`requests.${index}.params: Field required`);
    customIds.add(customId);
    return { customId, body: params };
  });
}

function formatResultLine({ customId, status, body }: LineResult): string {
  let result = `{"type":"errored","error":${body}}`;
  if (status === 200) result = `{"type":"succeeded","message":${body}}`;
  else if (status === 'expired') result = '{"type":"expired"}';
  else if (status === 'cancelled') result = '{"type":"canceled"}';
  return `{"custom_id":"${customId}","result":${result}}`;
}

/** As in Anthropic's API, every request counts as `processing` until the whole batch has ended. */
function formatBatch({ run, results }: StoredBatch, host: string | undefined): MessageBatch {
  const formatTime = (ms: number | undefined): string | null => (ms ? new Date(ms).toISOString() : null);
  return {
    id: run.id,
    type: 'message_batch',
    processing_status: results ? 'ended' : run.status === 'cancelling' ? 'canceling' : 'in_progress',
    request_counts: {
      processing: results ? 0 : run.requestCount,
      succeeded: results ? run.billedCount : 0,
      errored: results ? run.failedCount : 0,
      canceled: results?.canceled ?? 0,
      expired: results?.expired ?? 0,
    },
    created_at: formatTime(run.createdAt)!,
    expires_at: formatTime(run.createdAt + COMPLETION_WINDOW_MS)!,
    cancel_initiated_at: formatTime(run.cancelRequestedAt),
    ended_at: formatTime(run.endedAt),
    archived_at: null,
    results_url: results ? `http://${host}/v1/messages/batches/${run.id}/results` : null,
  };
}

/** /v1/messages/batches. A batch has no metadata, and its results are readable only after it has ended. */
export class AnthropicBatchApi {
  readonly #endpoint: Endpoint;
  readonly #processor: BatchProcessor;
  readonly #batches = new Map<string, StoredBatch>();

  constructor(endpoint: Endpoint, processor: BatchProcessor) {
    this.#endpoint = endpoint;
    this.#processor = processor;
  }

  get storedCount(): number {
    return this.#batches.size;
  }

  handleRequest({ route, id, query, headers, body, response }: BatchApiRequest): void {
    const format = (batch: StoredBatch): MessageBatch => formatBatch(batch, headers.host);
    switch (route) {
      case 'POST /v1/messages/batches':
        return this.#processor.sendCreated(response, () => format(this.#createBatch(body)));
      case 'GET /v1/messages/batches':
        return sendJson(
          response,
          200,
          buildPage(this.#batches, query.get('after_id'), Number(query.get('limit') ?? 20), format),
        );
      case 'GET /v1/messages/batches/:id':
        if (this.#processor.takeFault('poll')) throw createServerError();
        return sendJson(response, 200, format(getOrThrow(this.#batches, id)));
      case 'GET /v1/messages/batches/:id/results':
        return this.#processor.sendDownload(response, this.#getResults(id));
      case 'POST /v1/messages/batches/:id/cancel': {
        const batch = getOrThrow(this.#batches, id);
        if (batch.results) throw createBadRequest(`Batch ${id} cannot be canceled because it has already ended.`);
        this.#processor.cancelRun(batch.run);
        return sendJson(response, 200, format(batch));
      }
      case 'DELETE /v1/messages/batches/:id':
        this.#getResults(id);
        this.#batches.delete(id);
        return sendJson(response, 200, { id, message_batch_id: id, type: 'message_batch_deleted' });
      default:
        throw createNotFound(route);
    }
  }

  #getResults(id: string): Buffer {
    const { results } = getOrThrow(this.#batches, id);
    if (!results) throw createBadRequest(`Batch ${id} is still processing.`);
    return results.content;
  }

  #createBatch(body: Buffer): StoredBatch {
    const { maxBytes = MAX_BYTES, maxRequests = MAX_REQUESTS } = this.#endpoint.options.batchLimits ?? {};
    if (body.length > maxBytes)
      throw new ApiError(413, 'request_too_large', `The request is larger than ${maxBytes} bytes.`);
    const lines = parseRequests(JSON.parse(body.toString()), maxRequests);
    const { run, isQueueFull } = this.#processor.prepareRun('msgbatch', anthropicMessages, lines);
    if (isQueueFull) throw createRateLimitError(1000, 'This batch would exceed the limit of the processing queue.');
    const batch: StoredBatch = { run };
    this.#batches.set(run.id, batch);
    void this.#processor.executeRun(run, anthropicMessages, lines, (results) => {
      const countResults = (status: LineResult['status']): number =>
        results.filter((result) => result.status === status).length;
      batch.results = {
        content: joinLines(results.map(formatResultLine)),
        canceled: countResults('cancelled'),
        expired: countResults('expired'),
      };
    });
    return batch;
  }
}
