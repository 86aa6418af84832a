import type { BatchResultLine } from '../../llm/batch/batch-api.ts';
import type { Message } from '../../llm/messages.ts';
import { keys } from '../../store/keys.ts';
import { ignoreDamage, readRecord, writeRecord } from '../../store/record.ts';
import { computeRequestKey, getCachePartition, KeyIndex } from '../cache/keys.ts';
import { type CacheOptions, CachePartitionLog } from '../cache/response-cache.ts';
import { computePackingSuffix } from '../packing/packed-entries.ts';
import type { ResolveRequest } from '../resolver.ts';

export type BatchResponse = NonNullable<BatchResultLine['response']>;

/** Where a row's output is in the response to a pack. */
export interface PackPosition {
  packId: string;
  rowIndex: number;
  rowCount: number;
}

/** One request of a batch. */
export interface ManifestEntry {
  id: string;
  /** What it counts against budget.subtasks. */
  subtaskCount: number;
  /** For a pack, the ids of its rows' positions. */
  positionIds?: string[];
}

interface Manifest {
  version: 1;
  entries: [id: string, subtaskCount: number, positionIds?: string[]][];
}

const NO_TOKENS = { input: 0, output: 0, cached: 0 };

/** The same in every pass. `retry` is set from a subtask's second request on. */
export function computeRequestId(request: ResolveRequest, retry?: { index: number; messages: Message[] }): string {
  return computeRequestKey([getCachePartition(request.template), request.key, computePackingSuffix(request), retry]);
}

export function computePositionId(request: ResolveRequest): string {
  return computeRequestKey([
    getCachePartition(request.template),
    request.key,
    computePackingSuffix(request),
    'position',
  ]);
}

/**
 * What a run knows of each request that it has put in a batch: that it is outstanding, or its raw response. Unlike the
 * response cache it also holds invalid outputs, so that a later pass reaches a correction without paying for them again.
 */
export class BatchResponses {
  readonly #options: CacheOptions;
  readonly #runId: string;
  readonly #partition: string;
  readonly #log: CachePartitionLog;
  /** Maps an id to the serial numbers of the batches that have held it. */
  readonly #index = new KeyIndex();
  readonly #serialsByToken = new Map<string, number>();
  readonly #outstandingSerials = new Set<number>();

  constructor(options: CacheOptions, runId: string) {
    this.#options = options;
    this.#runId = runId;
    // As a cache partition of the job, the log is covered by purge, retention and the quota.
    this.#partition = computeRequestKey(['batch', options.job, runId]);
    this.#log = new CachePartitionLog(options, this.#partition);
  }

  async load(outstandingTokens: string[]): Promise<void> {
    await this.#log.load();
    for (const token of outstandingTokens) this.#indexBatch(token, await this.readManifest(token));
  }

  #getManifestKey(token: string): string {
    return keys.batchManifest(this.#options.job, this.#runId, token);
  }

  #indexBatch(token: string, entries: ManifestEntry[]): void {
    const serial = this.#serialsByToken.size;
    this.#serialsByToken.set(token, serial);
    this.#outstandingSerials.add(serial);
    for (const { id, positionIds = [] } of entries)
      for (const key of [id, ...positionIds]) this.#index.add(key, serial);
  }

  async addBatch(token: string, entries: ManifestEntry[]): Promise<void> {
    const { store, writer } = this.#options;
    const manifest: Manifest = {
      version: 1,
      entries: entries.map(({ id, subtaskCount, positionIds }) =>
        positionIds ? [id, subtaskCount, positionIds] : [id, subtaskCount],
      ),
    };
    this.#indexBatch(token, entries);
    await writer.persist(() => writeRecord(store, this.#getManifestKey(token), manifest));
  }

  async readManifest(token: string): Promise<ManifestEntry[]> {
    const { store, writer } = this.#options;
    const manifest = await writer.retryRead(() =>
      ignoreDamage(readRecord<Manifest>(store, this.#getManifestKey(token))),
    );
    return (manifest?.entries ?? []).map(([id, subtaskCount, positionIds]) => ({ id, subtaskCount, positionIds }));
  }

  /** The batch's requests that have no stored response can now go into another batch. */
  releaseBatch(token: string): void {
    this.#outstandingSerials.delete(this.#serialsByToken.get(token)!);
  }

  deleteManifest(token: string): Promise<void> {
    return this.#options.writer.persist(() => this.#options.store.delete(this.#getManifestKey(token)));
  }

  /** Must precede `find`. Undefined if the entries for `id` are loaded. Otherwise, await it and call it again. */
  loadEntries(id: string): Promise<void> | undefined {
    return this.#log.storedSegments.loadEntries(id);
  }

  waitForCapacity(): Promise<unknown> | undefined {
    return this.#log.storedSegments.waitForCapacity();
  }

  find<T extends BatchResponse | PackPosition>(id: string): T | 'outstanding' | undefined {
    // First, because the responses of a batch that is half collected may be stored without their positions.
    if (this.#index.get(id).some((serial) => this.#outstandingSerials.has(serial))) return 'outstanding';
    const entry = this.#log.find(id, () => true);
    return entry && (JSON.parse(entry.text) as T);
  }

  /** Resolves once the response, and the position of each row of a pack, would survive a crash. */
  commit({ id, positionIds = [] }: Omit<ManifestEntry, 'subtaskCount'>, response: BatchResponse): Promise<void> {
    for (const [rowIndex, positionId] of positionIds.entries()) {
      const position: PackPosition = { packId: id, rowIndex, rowCount: positionIds.length };
      void this.#log.commit(positionId, { text: JSON.stringify(position), tokens: NO_TOKENS });
    }
    return this.#log.commit(id, { text: JSON.stringify(response), tokens: NO_TOKENS });
  }

  /** Deletes the stored responses, once the run has no more use for them. */
  async erase(): Promise<void> {
    const { store, job, writer } = this.#options;
    await this.#log.waitUntilFlushed();
    await writer.persist(async () => {
      for (const key of await store.list(keys.cachePartition(this.#partition, job))) await store.delete(key);
    });
  }

  close(): void {
    this.#log.close();
  }
}
