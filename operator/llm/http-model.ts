import type { ModelSpec } from '../api/v1alpha1/model.ts';
import { Codec, type EncodedRequest } from './codec.ts';
import { ConnectionPool, type RequestTarget } from './connection-pool.ts';
import { type Credentials, loadCredentials } from './credentials.ts';
import { type HttpResponse, RequestError } from './errors.ts';
import type { LanguageModel, ReadKey, RequestOptions } from './language-model.ts';
import type { ChatRequest, Completion } from './messages.ts';
import type { OptionalField } from './protocol.ts';
import { StreamReader } from './stream-reader.ts';

type AuthenticatedTarget = RequestTarget & Pick<Credentials, 'redact'>;

const DEFAULT_HEADERS = { accept: 'application/json', 'content-type': 'application/json', 'user-agent': 'apwa' };

// 524 is Cloudflare's.
const GATEWAY_TIMEOUT_STATUSES = [408, 504, 524];
// A connection that is closed sooner was not closed by an idle timeout.
const MIN_IDLE_TIMEOUT_MS = 1000;
// Omitting these changes no output, so they are omitted on suspicion too.
const SPECULATIVE_FIELDS = new Set<OptionalField>(['cacheMarks', 'cacheKey', 'stream']);

/**
 * The client for every protocol. It sends requests through the connection pool, because the per-request overhead of the
 * providers' SDKs exceeds all the other CPU time that the engine spends on a row.
 */
export class HttpLanguageModel implements LanguageModel {
  readonly spec: ModelSpec;
  readonly #readKey: ReadKey;
  readonly #pool: ConnectionPool;
  readonly #codec: Codec;
  /** The optional fields of successful requests. */
  readonly #acceptedFields = new Set<OptionalField>();
  /** A promise only until it is built, because an await per request has a measurable cost. */
  #target: AuthenticatedTarget | Promise<AuthenticatedTarget> | undefined;
  /** Set after a gateway has timed out a request. A stream is not idle while the model generates. */
  #prefersStream = false;

  constructor(spec: ModelSpec, readKey: ReadKey) {
    this.spec = spec;
    this.#readKey = readKey;
    this.#pool = new ConnectionPool(spec);
    this.#codec = new Codec(spec);
  }

  async #buildTarget(): Promise<AuthenticatedTarget> {
    const { protocol, url } = this.#codec;
    const { headers, redact } = await loadCredentials(this.spec, protocol, this.#readKey);
    const path = url.pathname + url.search;
    return (this.#target = { path, headers: Object.entries({ ...DEFAULT_HEADERS, ...headers }).flat(), redact });
  }

  complete(request: ChatRequest, options: RequestOptions): Promise<Completion> {
    return this.#send(request, options, undefined);
  }

  /** `omittedFields` may have caused a rejection of this request. If it now succeeds, no later request has them. */
  async #send(
    request: ChatRequest,
    options: RequestOptions,
    omittedFields: OptionalField[] | undefined,
  ): Promise<Completion> {
    const { maxOutputTokens, timeoutMs, signal } = options;
    const encoded = this.#codec.encode(request, { maxOutputTokens, prefersStream: this.#prefersStream, omittedFields });
    const stream = encoded.isStreamed
      ? new StreamReader(this.#codec.protocol.createStreamAssembler!(), request.onText)
      : undefined;
    const startedAt = performance.now();
    let target: AuthenticatedTarget | undefined;
    let response: HttpResponse | undefined;
    try {
      const cachedTarget = (this.#target ??= this.#buildTarget());
      target = cachedTarget instanceof Promise ? await cachedTarget : cachedTarget;
      const onEvents = stream && ((chunk: Buffer) => stream.write(chunk));
      response = await this.#pool.post(target, encoded.body, { timeoutMs, signal, onEvents });
      if (stream && response.status === 200) response.body ||= await stream.end();
      const completion = this.#codec.decode(response, request, options);
      for (const field of encoded.optionalFields) this.#acceptedFields.add(field);
      if (omittedFields) this.#codec.omitFields(omittedFields);
      return completion;
    } catch (error) {
      await stream?.end();
      if (!(error instanceof RequestError)) throw error;
      // A rejected request is not billed, so it is sent again under the same permit.
      if (response && this.#codec.omitNamedFields(response, request.messages, encoded.optionalFields))
        return this.#send(request, options, omittedFields);
      const suspectedFields = omittedFields ? [] : this.#listSuspectedFields(error, encoded);
      if (suspectedFields.length) return this.#send(request, options, suspectedFields);
      // The next request reads the Secrets again, which is how a rotated one takes effect.
      if (error.action === 'stall' || error.modelCause) this.#target = undefined;
      const startsStreaming =
        !stream && !this.#codec.hasRejected('stream') && isIdleTimeout(error, response, performance.now() - startedAt);
      this.#prefersStream ||= startsStreaming;
      const { reason, message, detail, retryAfterMs, modelCause } = error;
      throw new RequestError(request.onText && stream?.hasText ? 'fail' : error.action, reason, message, {
        detail: detail && target ? target.redact(detail) : detail,
        billed: error.billed ?? (stream?.hasText ? 'unknown' : undefined),
        retryAfterMs,
        modelCause,
        isAttemptExempt: startsStreaming && !omittedFields,
      });
    }
  }

  /** The fields that may have caused a rejection whose text names none. */
  #listSuspectedFields({ action, billed }: RequestError, { optionalFields }: EncodedRequest): OptionalField[] {
    if (action !== 'review' || billed) return [];
    return optionalFields.filter((field) => SPECULATIVE_FIELDS.has(field) && !this.#acceptedFields.has(field));
  }

  close(): void {
    this.#pool.close();
  }
}

/** Whether a gateway may have ended the request because no byte of the response had arrived. */
function isIdleTimeout({ reason }: RequestError, response: HttpResponse | undefined, elapsedMs: number): boolean {
  if (response && GATEWAY_TIMEOUT_STATUSES.includes(response.status)) return true;
  return elapsedMs >= MIN_IDLE_TIMEOUT_MS && (reason === 'ConnectionLost' || response?.status === 502);
}
