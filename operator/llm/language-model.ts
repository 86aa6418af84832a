import type { SecretKeyRef } from '../api/v1alpha1/fields.ts';
import type { ModelSpec } from '../api/v1alpha1/model.ts';
import { HttpLanguageModel } from './http-model.ts';
import type { ChatRequest, Completion } from './messages.ts';

export type ReadKey = (ref: SecretKeyRef) => Promise<string | undefined>;

export interface RequestOptions {
  timeoutMs: number;
  signal?: AbortSignal;
  /** The budget's output token limit, for a Model whose parameters set none. */
  maxOutputTokens?: number;
}

/** One Model's client. It implements only the wire protocol: RetryingModelClient adds admission, retries and hedging. */
export interface LanguageModel {
  readonly spec: ModelSpec;
  /** Makes one attempt. A failure rejects with a RequestError, whose `action` tells the caller what to do next. */
  complete(request: ChatRequest, options: RequestOptions): Promise<Completion>;
  /** Aborts the requests in flight and releases the connections. */
  close(): void;
}

export function createLanguageModel(spec: ModelSpec, readKey: ReadKey): LanguageModel {
  return new HttpLanguageModel(spec, readKey);
}
