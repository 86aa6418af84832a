import type { ModelSpec } from '../../api/v1alpha1/model.ts';
import type { RequestError } from '../errors.ts';
import type { ReadKey } from '../language-model.ts';
import type { BatchApi, BatchResultLine } from './batch-api.ts';
import type { BatchClient } from './client.ts';

/** BatchApi with its stream read in pages, so that every argument and result is JSON. */
export interface PagedBatchApi extends Omit<BatchApi, 'readResults'> {
  /** The next lines, or none at the end. `offset` is the number of lines read so far. */
  readResultPage(id: string, offset: number): Promise<BatchResultLine[]>;
}

export interface BatchCall<Method extends keyof PagedBatchApi = keyof PagedBatchApi> {
  model: string;
  method: Method;
  args: Parameters<PagedBatchApi[Method]>;
}

export type BatchCallError = Pick<RequestError, 'action' | 'reason' | 'message'> &
  Partial<Pick<RequestError, 'detail' | 'billed'>>;
export type BatchCallResult = { value?: unknown } | { error: BatchCallError };

/** Calls a provider's batch API in a process that has the Model's key. `callBatchApi` never rejects. */
export interface BatchGateway {
  callBatchApi(call: BatchCall): Promise<BatchCallResult>;
}

/** The gateway of a worker or a local run. */
export class DirectBatchGateway implements BatchGateway {
  readonly #models: Record<string, ModelSpec>;
  readonly #readKey: ReadKey;
  readonly #clients = new Map<string, BatchClient>();

  constructor(models: Record<string, ModelSpec>, readKey: ReadKey) {
    this.#models = models;
    this.#readKey = readKey;
  }

  async callBatchApi(call: BatchCall): Promise<BatchCallResult> {
    // On demand, so that other jobs do not load the SDKs.
    const { BatchClient } = await import('./client.ts');
    const createClient = (model: string): BatchClient => new BatchClient(this.#models[model]!, this.#readKey);
    return this.#clients.getOrInsertComputed(call.model, createClient).call(call);
  }

  close(): void {
    for (const client of this.#clients.values()) client.close();
  }
}
