import type { ModelSpec } from '../../api/v1alpha1/model.ts';
import { RequestError } from '../../llm/errors.ts';
import type { LanguageModel } from '../../llm/language-model.ts';
import type { ChatRequest, Completion } from '../../llm/messages.ts';
import type { RequestLimiter } from '../../llm/request-limiter.ts';
import { RetryingModelClient } from '../../llm/retry.ts';
import type { BatchCodecs } from './codecs.ts';
import type { BatchResponse } from './responses.ts';

export interface ReplayAttempt {
  /** The number of requests that the subtask made before this one. */
  index: number;
  model: string;
  spec: ModelSpec;
  chatRequest: ChatRequest;
}

const NO_LIMITER: RequestLimiter = { acquire: () => Promise.reject(new Error('A replay sends no request.')) };

/** Gives one subtask the stored response to each of its requests, with the retry rules of a live client. */
export class ReplayClient extends RetryingModelClient {
  /** Whether the provider has billed any of the responses. */
  isBilled = false;
  /** The stored responses that it has read. */
  responseCount = 0;
  readonly #getResponse: (attempt: ReplayAttempt) => Promise<BatchResponse>;
  readonly #codecs: BatchCodecs;

  constructor(retries: number, getResponse: (attempt: ReplayAttempt) => Promise<BatchResponse>, codecs: BatchCodecs) {
    super(NO_LIMITER, { retries, timeoutMs: Infinity });
    this.#getResponse = getResponse;
    this.#codecs = codecs;
    this.tokens.isDiscounted = true;
  }

  override async complete(model: string, { spec }: LanguageModel, chatRequest: ChatRequest): Promise<Completion> {
    for (;;) {
      const response = await this.#getResponse({ index: this.responseCount, model, spec, chatRequest });
      this.responseCount++;
      this.isBilled ||= response.status === 200;
      try {
        const completion = this.#codecs.getCodec(model, spec).decode({ ...response, headers: {} }, chatRequest);
        for (const field of ['input', 'output', 'cached'] as const)
          this.tokens[field] += completion.tokens?.[field] ?? 0;
        return completion;
      } catch (error) {
        if (!(error instanceof RequestError)) throw error;
        const { action, reason, message, modelCause } = error;
        if (modelCause) throw new RequestError('fail', reason, `${message} ${modelCause.message}`, error);
        if (action === 'fail' || action === 'review' || !this.consumeRetry()) throw error;
      }
    }
  }
}
