import { setTimeout as sleep } from 'node:timers/promises';
import { ApwaError, type ErrorInfo, getPublicErrorInfo } from '../api/errors.ts';
import { computeBackoffMs } from '../common/backoff.ts';
import type { Store } from '../store/store.ts';

const WRITE_BACKOFF = { initialMs: 100, maxMs: 5000 };
// Far above a healthy commit's latency. It bounds the responses that exist only in memory.
const SLOW_COMMIT_MS = 2000;
// Large responses can arrive faster than a healthy store commits them.
const MAX_UNCOMMITTED_BYTES = 16 * 1024 * 1024;

/** Whether `error` reports a lack of disk space or file descriptors, so that the operation can succeed later. */
export function isResourceExhausted(error: unknown): boolean {
  const { code = '' } = (error ?? {}) as NodeJS.ErrnoException;
  return getPublicErrorInfo(error).reason === 'DiskFull' || ['EDQUOT', 'EMFILE', 'ENFILE'].includes(code);
}

/** Retries store writes with exponential backoff. `isBehind` blocks new requests, whose responses could not be committed. */
export class RetryingWriter {
  /** Paid responses that exist only in memory. */
  uncommittedResponseCount = 0;
  #uncommittedBytes = 0;
  readonly #failingWrites = new Map<object, ErrorInfo>();
  readonly #slowWrites = new Set<object>();
  #isWaitingForQuota = false;
  readonly #onRecovery: () => void;
  readonly #ended: AbortSignal;

  constructor(onRecovery: () => void, ended: AbortSignal) {
    this.#onRecovery = onRecovery;
    this.#ended = ended;
  }

  get stall(): ErrorInfo | undefined {
    if (!this.#failingWrites.size) return undefined;
    const { reason, message } = this.#failingWrites.values().next().value!;
    const count = this.uncommittedResponseCount;
    return { reason, message: count ? `${message} Paid responses held in memory for the retry: ${count}.` : message };
  }

  /** Whether requests must wait for the store. */
  get isBehind(): boolean {
    return this.#failingWrites.size + this.#slowWrites.size > 0 || this.#uncommittedBytes > MAX_UNCOMMITTED_BYTES;
  }

  /** Whether stopping now could lose a write that a later process cannot repeat. */
  get hasUnsavedWrites(): boolean {
    // A quota rejects tables, which are rebuilt from the cache. A rejected response is counted as uncommitted.
    const isOnlyOverQuota = this.#failingWrites.values().every(({ reason }) => reason === 'StoreQuotaExceeded');
    return this.isBehind && (!isOnlyOverQuota || this.#slowWrites.size + this.uncommittedResponseCount > 0);
  }

  /** Counts responses that wait for their commit. Negative arguments remove those that are committed. */
  addUncommitted(responseCount: number, bytes: number): void {
    const wasBehind = this.isBehind;
    this.uncommittedResponseCount += responseCount;
    this.#uncommittedBytes += bytes;
    if (wasBehind && !this.isBehind) this.#onRecovery();
  }

  /** Persists responses. A restarting store can hang without an error, so a slow write also sets `isBehind`. */
  async commit(write: () => Promise<void>): Promise<void> {
    const timer = setTimeout(() => this.#slowWrites.add(write), SLOW_COMMIT_MS);
    await this.persist(write).finally(() => clearTimeout(timer));
    if (this.#slowWrites.delete(write)) this.#onRecovery();
  }

  /** If the store has reported that its quota is exceeded, sets `isBehind` until it reports free space. */
  pauseIfOverQuota({ quota }: Store): void {
    if (!quota?.error || this.#isWaitingForQuota) return;
    const checkQuota = async (): Promise<void> => {
      await quota.refresh();
      if (quota.error) throw new ApwaError(quota.error.reason, quota.error.message);
    };
    this.#isWaitingForQuota = true;
    this.#failingWrites.set(checkQuota, quota.error);
    void Promise.allSettled([this.persist(checkQuota)]).then(() => (this.#isWaitingForQuota = false));
  }

  persist<T>(write: () => Promise<T>): Promise<T> {
    return this.#retry(
      write,
      "A store write failed, so model requests are paused until it succeeds. Check the store's free space.",
    );
  }

  /** Retries a read during a run, whose failure would otherwise end the run and lose its responses in flight. */
  retryRead<T>(read: () => Promise<T>): Promise<T> {
    return this.#retry(read, 'A store read failed, so model requests are paused until it succeeds.');
  }

  async #retry<T>(operation: () => Promise<T>, context: string): Promise<T> {
    for (let retryIndex = 0; ; retryIndex++) {
      try {
        const result = await operation();
        if (this.#failingWrites.delete(operation)) this.#onRecovery();
        return result;
      } catch (error) {
        const { reason, message } = getPublicErrorInfo(error);
        if (reason === 'Superseded' || this.#ended.aborted) throw error;
        this.#failingWrites.set(
          operation,
          reason === 'StoreQuotaExceeded'
            ? { reason, message }
            : { reason: 'StoreUnavailable', message: `${context} ${message}` },
        );
        await sleep(computeBackoffMs(WRITE_BACKOFF, retryIndex), undefined, { signal: this.#ended });
      }
    }
  }
}
