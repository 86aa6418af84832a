import { ApwaError, type ErrorInfo } from '../api/errors.ts';
import { isImageKey, isLedgerKey, isSegmentIndexKey, isTableKey } from './keys.ts';
import type { Backend } from './store.ts';

export const QUOTA_ANNOTATION = 'apwa.dev/store-quota';

/**
 * The automatic quota on a volume, as a share of the space that other namespaces leave. The volume then never fills,
 * and a namespace's growth can stall only namespaces that are larger than itself.
 */
const VOLUME_SHARE = 0.8;
/** A bucket reports no capacity, so its automatic quota only bounds the bill. */
const BUCKET_QUOTA_BYTES = 2 ** 40;
/** How far the results of requests in flight may grow a namespace that has reached its quota. */
const RESERVE_BYTES = 128 * 2 ** 20;
// Other namespaces use the free space during a long upload.
const RECHECK_INTERVAL_BYTES = 16 * 2 ** 20;
// A stalled namespace is measured again, in case an administrator has deleted files directly.
const REMEASURE_INTERVAL_MS = 60_000;

const UNIT_PREFIXES = 'KMGTP';

/** The bytes in a Kubernetes quantity such as 5Gi or 500M. Undefined if `quantity` is invalid. */
function parseByteQuantity(quantity: string): number | undefined {
  const [, amount, unit = ''] = /^(\d+(?:\.\d+)?)([kMGTP]|[KMGTP]i)?$/.exec(quantity) ?? [];
  const exponent = unit ? UNIT_PREFIXES.indexOf(unit[0]!.toUpperCase()) + 1 : 0;
  return amount === undefined ? undefined : Number(amount) * (unit.endsWith('i') ? 1024 : 1000) ** exponent;
}

export function formatBytes(bytes: number): string {
  const exponent = Math.min(Math.floor(Math.log2(bytes || 1) / 10), UNIT_PREFIXES.length);
  return exponent > 0
    ? `${(bytes / 1024 ** exponent).toFixed(1)} ${UNIT_PREFIXES[exponent - 1]}iB`
    : `${Math.floor(bytes)} B`;
}

export interface QuotaOptions {
  namespace: string;
  /** The namespace's quota: a quantity or "Auto". */
  readSetting(): Promise<string>;
  /** The free space of the volume that receives uploads. With a bucket, it holds nothing else. */
  getFreeBytes(): Promise<number>;
  isBucket: boolean;
}

/** Enforces one namespace's quota. It measures the store once, then counts each upload and deletion. */
export class StoreQuota {
  readonly #store: Backend;
  readonly #options: QuotaOptions;
  #storedBytes = 0;
  #uploadingBytes = 0;
  /** The sum of all growth, from which a measurement gets the bytes that were stored while it ran. */
  #addedBytes = 0;
  #measurement: Promise<void> | undefined;
  #measuredAt: number | undefined;
  #hasRejected = false;
  #setting: string | undefined;
  #limitBytes = Infinity;
  #maxUploadingBytes = Infinity;
  /** The size at which the quota was found exceeded. It can be far above the quota, as after an upgrade. */
  #reserveStartBytes: number | undefined;

  constructor(store: Backend, options: QuotaOptions) {
    this.#store = store;
    this.#options = options;
  }

  /** Set while the namespace is at or over its quota, as of the last refresh. */
  get error(): ErrorInfo | undefined {
    if (this.#storedBytes < this.#limitBytes) return undefined;
    const { reason, message } = this.#createError('has reached');
    return { reason, message };
  }

  /** Call after erasing data without `delete`. */
  invalidate(): void {
    this.#measurement = undefined;
  }

  async refresh(): Promise<{ storedBytes: number; limitBytes: number }> {
    const isStale = performance.now() - (this.#measuredAt ?? Infinity) > REMEASURE_INTERVAL_MS;
    if (isStale && (this.#hasRejected || this.error)) this.invalidate();
    await (this.#measurement ??= this.#measure());
    // An API server outage must not fail writes, so the previous setting stays in effect.
    this.#setting = await this.#options.readSetting().catch(() => this.#setting);
    const freeBytes = await this.#options.getFreeBytes();
    const { isBucket } = this.#options;
    const volumeShareBytes = VOLUME_SHARE * (freeBytes + this.#uploadingBytes + (isBucket ? 0 : this.#storedBytes));
    if (isBucket) this.#maxUploadingBytes = volumeShareBytes;
    if (this.#setting === 'Auto') this.#limitBytes = isBucket ? BUCKET_QUOTA_BYTES : volumeShareBytes;
    else if (this.#setting !== undefined) this.#limitBytes = parseByteQuantity(this.#setting) ?? 0;
    this.#reserveStartBytes = this.error && (this.#reserveStartBytes ?? this.#storedBytes);
    return { storedBytes: this.#storedBytes, limitBytes: this.#limitBytes };
  }

  #measure(): Promise<void> {
    const addedBefore = this.#addedBytes;
    this.#measuredAt = undefined;
    this.#hasRejected = false;
    const measurement = this.#store.sumSizes('').then(
      (bytes) => {
        if (this.#measurement !== measurement) return;
        this.#storedBytes = bytes + this.#addedBytes - addedBefore;
        this.#measuredAt = performance.now();
      },
      (error: unknown) => {
        this.invalidate();
        throw error;
      },
    );
    return measurement;
  }

  /** Counts `body` as `write` consumes it, and fails it once it exceeds the quota. `write` stores it at `key`. */
  async upload(
    key: string,
    body: AsyncIterable<Buffer>,
    write: (countedBody: AsyncIterable<Buffer>) => Promise<boolean>,
  ): Promise<void> {
    // Spend must always be recorded, and a run has only two ledger keys.
    if (isLedgerKey(key)) {
      await write(body);
      return;
    }
    const upload = { bytes: 0 };
    try {
      const previousBytes = (await this.#store.getSize(key)) ?? 0;
      if (await write(this.#countChunks(key, body, upload))) this.#addStoredBytes(upload.bytes - previousBytes);
    } finally {
      this.#uploadingBytes -= upload.bytes;
    }
  }

  async *#countChunks(key: string, body: AsyncIterable<Buffer>, upload: { bytes: number }): AsyncGenerator<Buffer> {
    // Tables, images and indexes can be rebuilt. Anything else may hold paid responses, so it never waits for a refresh.
    const isRebuildable = isTableKey(key) || isImageKey(key) || isSegmentIndexKey(key);
    let nextRefreshBytes = 0;
    for await (const chunk of body) {
      if (upload.bytes >= nextRefreshBytes) {
        nextRefreshBytes = upload.bytes + RECHECK_INTERVAL_BYTES;
        if (isRebuildable) await this.refresh();
        else this.refresh().catch(() => undefined);
      }
      const uploadingBytes = this.#uploadingBytes + chunk.length;
      const maxBytes = isRebuildable
        ? this.#limitBytes
        : Math.max(this.#limitBytes, this.#reserveStartBytes ?? 0) + RESERVE_BYTES;
      if (this.#storedBytes + uploadingBytes > maxBytes) {
        this.#hasRejected = true;
        throw this.#createError(this.error ? 'has reached' : 'has an upload that would exceed');
      }
      if (isRebuildable && uploadingBytes > this.#maxUploadingBytes) {
        throw new ApwaError(
          'StoreQuotaExceeded',
          `The uploads of namespace ${this.#options.namespace} would fill the operator's temporary disk. Split the table, or run the operator on a node with more ephemeral storage.`,
        );
      }
      this.#uploadingBytes = uploadingBytes;
      upload.bytes += chunk.length;
      yield chunk;
    }
  }

  async delete(key: string): Promise<void> {
    const bytes = (await this.#store.getSize(key)) ?? 0;
    await this.#store.delete(key);
    this.#addStoredBytes(-bytes);
  }

  #addStoredBytes(bytes: number): void {
    this.#storedBytes = Math.max(0, this.#storedBytes + bytes);
    this.#addedBytes += Math.max(0, bytes);
  }

  #createError(predicate: string): ApwaError {
    const { namespace, isBucket } = this.#options;
    const command = `kubectl annotate namespace ${namespace} ${QUOTA_ANNOTATION}=SIZE --overwrite`;
    const isAuto = this.#setting === 'Auto';
    if (!isAuto && parseByteQuantity(this.#setting ?? '0') === undefined) {
      return new ApwaError(
        'StoreQuotaExceeded',
        `The store quota of namespace ${namespace} is invalid: it must be Auto or a size such as 5Gi. An administrator can correct it: ${command}`,
      );
    }
    const volumeHint = isAuto && !isBucket ? "enlarge the store's volume or " : '';
    return new ApwaError(
      'StoreQuotaExceeded',
      `Namespace ${namespace} ${predicate} its store quota of ${formatBytes(this.#limitBytes)}, with ${formatBytes(this.#storedBytes)} stored. Free space with "apwa table purge" or "apwa job purge", or ask an administrator to ${volumeHint}raise the quota: ${command}`,
    );
  }
}
