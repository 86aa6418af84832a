export interface BatchLine {
  id: string;
  /** The JSON text of a request's body. */
  body: string;
}

export interface BatchResultLine {
  id: string;
  /** Absent if the batch expired or was canceled before the request was processed. */
  response?: { status: number; body: string };
}

export interface ProviderBatch {
  id: string;
  phase: 'Validating' | 'Running' | 'Canceling' | 'Ended';
  succeededCount: number;
  failedCount: number;
  /** Set if it expired or was canceled, so that a request without a result line was never processed. */
  isInterrupted?: boolean;
  /** Set if the provider rejected the whole batch. `detail` is its error text, which can quote a request. */
  rejection?: { isQueueFull: boolean; detail: string };
}

/** Identifies the batch of a create call that may or may not have taken effect. */
export interface BatchQuery {
  token: string;
  createdAt: number;
  requestCount: number;
  /** Batches that are known to have another token. */
  excludedIds: string[];
}

/**
 * One provider's batch API. `token` is a random hex string that marks a batch as ours. A failure rejects with a
 * RequestError: `wait` means that a smaller or later batch may be accepted, and `billed` that a batch may exist.
 */
export interface BatchApi {
  createBatch(token: string, lines: BatchLine[]): Promise<ProviderBatch>;
  /** 'undecided' means that a batch may match, and that only its results can tell. */
  findBatch(query: BatchQuery): Promise<ProviderBatch | 'undecided' | undefined>;
  /** Undefined if the provider no longer has the batch. */
  retrieveBatch(id: string): Promise<ProviderBatch | undefined>;
  cancelBatch(id: string): Promise<void>;
  /** Streams the results of an ended batch, in any order. */
  readResults(id: string): AsyncGenerator<BatchResultLine>;
  /** Deletes the requests and results that the provider holds. `id` is undefined if no batch was created. */
  deleteData(token: string, id: string | undefined): Promise<void>;
}

/** The tolerated difference between this host's clock and the provider's. */
export const MAX_CLOCK_SKEW_MS = 600_000;
