import { type CacheMarks, MIN_SHARED_BYTES } from '../agents/conversation-cache.ts';
import type { Subtask } from '../agents/subtask.ts';
import type { Permit, PermitRequest, RequestLimiter } from '../llm/request-limiter.ts';
import { countMessageBytes } from '../llm/messages.ts';
import type { ResolveRequest } from './resolver.ts';

// A shorter opening of the user prompt saves too little to split the message for.
const MIN_OPENING_LENGTH = 128;
// The shortest lifetime of an unused entry among the providers.
const ENTRY_TTL_MS = 300_000;
// A provider writes the entry when it has read the prompt, which takes less than this even if the response is slow.
const WARMUP_TIMEOUT_MS = 10_000;
// Bounds the memory for a system prompt that differs in every row.
const MAX_IDLE_PREFIXES = 64;

/** The leading text that some requests to one Model have in common, and the state of its entry in the provider's cache. */
export class SharedPrefix {
  queuedCount = 0;
  readonly #model: string;
  readonly #marks: CacheMarks;
  #lastLeasedAt = -Infinity;
  #lastMarkedAt = -Infinity;
  #warmUntil = -Infinity;
  /** Set while one request warms the cache. The others await it. */
  #warmup: PromiseWithResolvers<void> | undefined;
  #timer: NodeJS.Timeout | undefined;

  constructor(model: string, marks: CacheMarks) {
    this.#model = model;
    this.#marks = marks;
  }

  /**
   * Takes a subtask off the queue. Returns its marks if it will read the entry or another request will. Rows that
   * arrive one by one are evidence of that only from the second on, because later ones may be cached or differ.
   */
  leaseSubtask(hasLaterSubtasks: boolean, now: number): CacheMarks | undefined {
    const hasRecurred = now - this.#lastLeasedAt < ENTRY_TTL_MS;
    const isWritten = now - this.#lastMarkedAt < ENTRY_TTL_MS || now < this.#warmUntil;
    this.#lastLeasedAt = now;
    if (--this.queuedCount === 0 && !isWritten && !(hasLaterSubtasks && hasRecurred)) return undefined;
    this.#lastMarkedAt = now;
    return this.#marks;
  }

  /** Wraps `limiter` so that, while the entry is cold, one request runs at a time. */
  wrapLimiter(limiter: RequestLimiter): RequestLimiter {
    return {
      acquire: (request) =>
        request.model === this.#model ? this.#acquirePermit(limiter, request) : limiter.acquire(request),
    };
  }

  async #acquirePermit(limiter: RequestLimiter, request: PermitRequest): Promise<Permit> {
    while (this.#warmup) await this.#warmup.promise;
    const warmup = performance.now() < this.#warmUntil ? undefined : (this.#warmup = Promise.withResolvers());
    const permit = await limiter.acquire(request);
    // After a failure the next request takes over, under the same timer.
    if (warmup) this.#timer ??= setTimeout(() => this.#markWarm(), WARMUP_TIMEOUT_MS).unref();
    return {
      ...permit,
      settle: (report) => {
        permit.settle(report);
        if (report.billed && !report.failure) this.#markWarm();
        else if (warmup === this.#warmup) this.#endWarmup();
      },
    };
  }

  #markWarm(): void {
    this.#warmUntil = performance.now() + ENTRY_TTL_MS;
    clearTimeout(this.#timer);
    this.#timer = undefined;
    this.#endWarmup();
  }

  #endWarmup(): void {
    this.#warmup?.resolve();
    this.#warmup = undefined;
  }
}

/** Finds the requests that start with the same text, where it is long enough for a provider to cache. */
export class SharedPrefixIndex {
  /** The examples and the prompt's opening depend only on the template, so its prefixes differ in the system prompt. */
  readonly #prefixes = new WeakMap<Subtask['template'], Map<string, SharedPrefix>>();

  /** Counts `request` as queued under its prefix, if it has one. */
  addRequest({ template, subtask, bytes }: ResolveRequest): SharedPrefix | undefined {
    if (bytes < MIN_SHARED_BYTES || (subtask.kind !== 'prompt' && subtask.kind !== 'agent')) return undefined;
    const { promptOpening, model } = template;
    const sharedMessages = subtask.messages.slice(0, -1);
    const hasOpening =
      promptOpening.length >= MIN_OPENING_LENGTH && subtask.messages.at(-1)!.content!.startsWith(promptOpening);
    const prefixes = this.#prefixes.getOrInsertComputed(subtask.template, () => new Map());
    // A provider puts the schema before the messages, and a pack's schema depends on its size.
    const packSize = subtask.kind === 'prompt' ? subtask.pack?.rowCount : undefined;
    const key = (packSize ? `${packSize}\0` : '') + (sharedMessages[0]?.content ?? '');
    let prefix = prefixes.get(key);
    if (!prefix) {
      const sharedBytes = countMessageBytes(sharedMessages) + (hasOpening ? Buffer.byteLength(promptOpening) : 0);
      if (sharedBytes < MIN_SHARED_BYTES) return undefined;
      deleteIdlePrefixes(prefixes);
      const sharedTextLength = hasOpening ? promptOpening.length : undefined;
      prefix = new SharedPrefix(model!, { sharedMessageCount: sharedMessages.length, sharedTextLength });
      prefixes.set(key, prefix);
    }
    prefix.queuedCount++;
    return prefix;
  }
}

/** Subtasks leave the queue roughly in order, so the idle prefixes are the oldest. */
function deleteIdlePrefixes(prefixes: Map<string, SharedPrefix>): void {
  for (const [key, { queuedCount }] of prefixes) {
    if (queuedCount || prefixes.size < MAX_IDLE_PREFIXES) return;
    prefixes.delete(key);
  }
}
