import { extname } from 'node:path';
import type { Batch, BatchCreateParams, BatchError } from 'openai/resources/batches';
import type { FileObject } from 'openai/resources/files';
import type { Endpoint } from '../endpoint.ts';
import { ApiError, createBadRequest, createNotFound, createServerError } from '../errors.ts';
import { chatCompletions } from '../protocols/chat-completions.ts';
import { embeddings } from '../protocols/embeddings.ts';
import { assertKnownFields, assertRequiredFields } from '../protocols/openai.ts';
import { getUnixSeconds, type Protocol } from '../protocols/protocol.ts';
import { responses } from '../protocols/responses.ts';
import { sendJson } from '../wire.ts';
import { type BatchApiRequest, buildPage, getOrThrow, joinLines } from './http.ts';
import {
  type BatchLine,
  type BatchProcessor,
  type BatchRun,
  COMPLETION_WINDOW_MS,
  type LineResult,
} from './processor.ts';

const MAX_REQUESTS = 50_000;
const MAX_BYTES = 200_000_000;
const CREATE_FIELDS = ['input_file_id', 'endpoint', 'completion_window'] satisfies (keyof BatchCreateParams)[];
const PROTOCOLS: Protocol[] = [chatCompletions, responses, embeddings];
const QUEUE_FULL: BatchError = {
  code: 'token_limit_exceeded',
  message: 'Enqueued token limit reached. Please try again once some in_progress batches have been completed.',
  line: null,
  param: null,
};

interface StoredBatch {
  run: BatchRun;
  parameters: BatchCreateParams;
  error?: BatchError;
  fileIds?: Pick<Batch, 'output_file_id' | 'error_file_id'>;
  hidesFileIds: boolean;
}

/** Returns the lines of an input file, or the error with which its batch fails validation. */
function parseInputFile(content: Buffer, endpoint: string, maxRequests: number): BatchLine[] | BatchError {
  const texts = content.toString().split('\n').filter(Boolean);
  if (texts.length === 0) return { code: 'empty_file', message: 'The input file is empty.' };
  if (texts.length > maxRequests) {
    return { code: 'too_many_tasks', message: `The input file has more than ${maxRequests} requests.` };
  }
  const lines = new Map<string, BatchLine>();
  let firstModel: unknown;
  for (const [index, text] of texts.entries()) {
    const createError = (code: string, message: string): BatchError => ({ code, message, line: index + 1 });
    let line: { custom_id?: unknown; method?: string; url?: string; body?: { model?: string } };
    try {
      line = { ...JSON.parse(text) };
    } catch {
      return createError('invalid_json_line', 'This line is not parseable as valid JSON.');
    }
    const { custom_id: customId, method, url, body } = line;
    if (typeof customId !== 'string' || method !== 'POST' || !body?.model) {
      return createError('missing_required_parameter', 'A line needs custom_id, method POST, url and body.model.');
    }
    if (url !== endpoint) return createError('mismatched_url', "The url does not match the batch's endpoint.");
    if (lines.has(customId)) return createError('duplicate_custom_id', 'The custom_id is a duplicate.');
    if (body.model !== (firstModel ??= body.model))
      return createError('mismatched_model', 'A batch must use one model.');
    lines.set(customId, { customId, body });
  }
  return [...lines.values()];
}

function formatResultLine({ customId, status, body }: LineResult, index: number): string {
  const head = `{"id":"batch_req_${index}","custom_id":${JSON.stringify(customId)}`;
  if (typeof status === 'number') {
    return `${head},"response":{"status_code":${status},"request_id":"req_${index}","body":${body}},"error":null}`;
  }
  const error = { code: `batch_${status}`, message: `This request was not executed before the batch was ${status}.` };
  return `${head},"response":null,"error":${JSON.stringify(error)}}`;
}

/** Fields without a value are null on the wire, although the SDK types them as optional. */
function formatBatch(batch: StoredBatch): { [Field in keyof Batch]: Batch[Field] | null } {
  const { run, parameters, error } = batch;
  const getEndTime = (status: BatchRun['status']): number | null =>
    run.status === status ? getUnixSeconds(run.endedAt) : null;
  const fileIds = batch.hidesFileIds ? undefined : batch.fileIds;
  if (run.endedAt) batch.hidesFileIds = false;
  return {
    id: run.id,
    object: 'batch',
    endpoint: parameters.endpoint,
    input_file_id: parameters.input_file_id,
    completion_window: parameters.completion_window,
    metadata: parameters.metadata ?? null,
    status: run.status,
    errors: error ? { object: 'list', data: [error] } : null,
    output_file_id: fileIds?.output_file_id ?? null,
    error_file_id: fileIds?.error_file_id ?? null,
    created_at: getUnixSeconds(run.createdAt),
    in_progress_at: error ? null : getUnixSeconds(run.createdAt),
    expires_at: getUnixSeconds(run.createdAt + COMPLETION_WINDOW_MS),
    finalizing_at: getEndTime('completed'),
    completed_at: getEndTime('completed'),
    failed_at: getEndTime('failed'),
    expired_at: getEndTime('expired'),
    cancelling_at: run.cancelRequestedAt ? getUnixSeconds(run.cancelRequestedAt) : null,
    cancelled_at: getEndTime('cancelled'),
    request_counts: { total: error ? 0 : run.requestCount, completed: run.billedCount, failed: run.failedCount },
  };
}

/** /v1/files and /v1/batches. */
export class OpenAiBatchApi {
  readonly #endpoint: Endpoint;
  readonly #processor: BatchProcessor;
  readonly #files = new Map<string, { file: FileObject; content: Buffer }>();
  readonly #batches = new Map<string, StoredBatch>();
  #createdFileCount = 0;

  constructor(endpoint: Endpoint, processor: BatchProcessor) {
    this.#endpoint = endpoint;
    this.#processor = processor;
  }

  get storedCount(): number {
    return this.#files.size;
  }

  async handleRequest(request: BatchApiRequest): Promise<void> {
    const { route, id, query, body, response } = request;
    const sendBody = (value: object): void => sendJson(response, 200, value);
    switch (route) {
      case 'POST /v1/files':
        return sendBody(await this.#uploadFile(request));
      case 'GET /v1/files': {
        const purpose = query.get('purpose');
        const files = new Map(this.#files.entries().filter(([, { file }]) => !purpose || file.purpose === purpose));
        return sendBody(buildPage(files, query.get('after'), Number(query.get('limit') ?? 10_000), ({ file }) => file));
      }
      case 'GET /v1/files/:id':
        return sendBody(getOrThrow(this.#files, id).file);
      case 'GET /v1/files/:id/content':
        return this.#processor.sendDownload(response, getOrThrow(this.#files, id).content);
      case 'DELETE /v1/files/:id':
        if (!this.#files.delete(id)) throw createNotFound(id);
        return sendBody({ id, object: 'file', deleted: true });
      case 'POST /v1/batches':
        return this.#processor.sendCreated(response, () => this.#createBatch(JSON.parse(body.toString())));
      case 'GET /v1/batches': {
        const limit = Number(query.get('limit') ?? 20);
        if (limit > 100) throw createBadRequest("Invalid 'limit': expected a value <= 100.", 'limit');
        return sendBody(buildPage(this.#batches, query.get('after'), limit, formatBatch));
      }
      case 'GET /v1/batches/:id':
        if (this.#processor.takeFault('poll')) throw createServerError();
        return sendBody(formatBatch(getOrThrow(this.#batches, id)));
      case 'POST /v1/batches/:id/cancel': {
        const batch = getOrThrow(this.#batches, id);
        const { status, endedAt } = batch.run;
        if (endedAt && status !== 'cancelled') {
          throw new ApiError(409, 'invalid_request_error', `Cannot cancel a batch with status '${status}'.`);
        }
        this.#processor.cancelRun(batch.run);
        return sendBody(formatBatch(batch));
      }
      default:
        throw createNotFound(route);
    }
  }

  async #uploadFile({ headers, body }: BatchApiRequest): Promise<FileObject> {
    if (this.#processor.takeFault('upload')) throw createServerError();
    const form = await new Response(body, { headers: { 'content-type': headers['content-type'] ?? '' } }).formData();
    const file = form.get('file');
    if (form.get('purpose') !== 'batch') throw createBadRequest("Invalid value for 'purpose'.", 'purpose');
    // The Python SDK names raw bytes `upload`, with no extension, and OpenAI accepts that.
    if (!file || typeof file === 'string' || !['', '.jsonl'].includes(extname(file.name))) {
      throw createBadRequest('Invalid file format for Batch API. Must be .jsonl', 'file');
    }
    const maxBytes = this.#endpoint.options.batchLimits?.maxBytes ?? MAX_BYTES;
    if (file.size > maxBytes) throw new ApiError(413, 'file_too_large', `The file is larger than ${maxBytes} bytes.`);
    return this.#storeFile(file.name, 'batch', Buffer.from(await file.arrayBuffer()));
  }

  #storeFile(filename: string, purpose: FileObject['purpose'], content: Buffer): FileObject {
    const id = `file-${++this.#createdFileCount}`;
    const file: FileObject = {
      id,
      object: 'file',
      bytes: content.length,
      created_at: getUnixSeconds(),
      filename,
      purpose,
      status: 'processed',
    };
    this.#files.set(id, { file, content });
    return file;
  }

  #createBatch(parameters: BatchCreateParams): object {
    assertKnownFields(parameters, [...CREATE_FIELDS, 'metadata', 'output_expires_after']);
    assertRequiredFields(parameters, CREATE_FIELDS);
    const protocol = PROTOCOLS.find(({ path }) => path === parameters.endpoint);
    if (!protocol) throw createBadRequest(`Invalid value: '${parameters.endpoint}'.`, 'endpoint');
    if (parameters.completion_window !== '24h')
      throw createBadRequest("Supported values are: '24h'.", 'completion_window');
    const metadata = Object.entries(parameters.metadata ?? {});
    if (
      metadata.length > 16 ||
      metadata.some(([key, value]) => key.length > 64 || typeof value !== 'string' || value.length > 512)
    ) {
      throw createBadRequest(
        'metadata allows 16 keys of 64 characters with string values of 512 characters.',
        'metadata',
      );
    }
    const { content } = getOrThrow(this.#files, parameters.input_file_id);
    const parsed = parseInputFile(
      content,
      protocol.path,
      this.#endpoint.options.batchLimits?.maxRequests ?? MAX_REQUESTS,
    );
    const lines = Array.isArray(parsed) ? parsed : [];
    const { run, isQueueFull } = this.#processor.prepareRun('batch', protocol, lines);
    const error = Array.isArray(parsed) ? (isQueueFull ? QUEUE_FULL : undefined) : parsed;
    const batch: StoredBatch = { run, parameters, hidesFileIds: run.fault?.kind === 'lateOutputFile' };
    this.#batches.set(run.id, batch);
    // Validation is asynchronous: create succeeds, and a later retrieve shows the failure.
    const created = {
      ...formatBatch(batch),
      status: 'validating',
      request_counts: { total: 0, completed: 0, failed: 0 },
    };
    batch.error = error;
    if (error) this.#processor.failRun(run);
    else void this.#processor.executeRun(run, protocol, lines, (results) => this.#storeResults(batch, results));
    return created;
  }

  #storeResults(batch: StoredBatch, results: LineResult[]): void {
    const { output, error } = Object.groupBy(results, ({ status }) => (status === 200 ? 'output' : 'error'));
    const storeLines = (name: string, lines: LineResult[] | undefined): string | undefined =>
      lines &&
      this.#storeFile(`${batch.run.id}_${name}.jsonl`, 'batch_output', joinLines(lines.map(formatResultLine))).id;
    batch.run.failedCount = error?.length ?? 0;
    batch.fileIds = { output_file_id: storeLines('output', output), error_file_id: storeLines('error', error) };
  }
}
