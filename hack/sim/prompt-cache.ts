import { hash } from 'node:crypto';
import { BYTES_PER_TOKEN } from './answer.ts';
import type { SimOptions } from './options.ts';
import type { ParsedRequest, Segment } from './protocols/protocol.ts';

const DEFAULT_MIN_TOKENS = 1024;
const AUTOMATIC_STEP_BYTES = 128 * BYTES_PER_TOKEN;
/** Anthropic searches this many blocks before each breakpoint. */
const LOOKBACK_BLOCKS = 20;
/** Bounds the memory of a run in which every request writes an entry of its own. */
const MAX_ENTRIES = 200_000;

interface Prefix {
  key: string;
  tokens: number;
  isWritten: boolean;
}

export interface CacheLookup {
  cachedTokens: number;
  cacheWriteTokens: number;
  /** Makes the request's entries readable. */
  commit(): void;
}

export const NO_CACHE_LOOKUP: CacheLookup = { cachedTokens: 0, cacheWriteTokens: 0, commit() {} };

function listBreakpointPrefixes(request: ParsedRequest, segments: Segment[]): Prefix[] {
  const { hasImplicitBreakpoint, hasLookback } = request.cacheRules;
  const prefixes: Prefix[] = [];
  let [key, bytes] = [request.chat.model, 0];
  for (const [index, segment] of segments.entries()) {
    key = hash('sha1', `${key}\0${segment.role}\0${segment.text}`);
    bytes += segment.bytes ?? Buffer.byteLength(segment.text);
    const isReadable =
      hasImplicitBreakpoint ||
      segments.slice(index, index + (hasLookback ? LOOKBACK_BLOCKS : 1)).some(({ isMarked }) => isMarked);
    const isWritten = segment.isMarked || (hasImplicitBreakpoint && index === segments.length - 1);
    if (isReadable) prefixes.push({ key, tokens: Math.floor(bytes / BYTES_PER_TOKEN), isWritten });
  }
  return prefixes;
}

function listAutomaticPrefixes(model: string, segments: Segment[]): Prefix[] {
  const bytes = Buffer.from(segments.map(({ text }) => text).join(''));
  const prefixes: Prefix[] = [];
  let key = model;
  for (let end = AUTOMATIC_STEP_BYTES; end <= bytes.length; end += AUTOMATIC_STEP_BYTES) {
    key = hash('sha1', key + bytes.toString('latin1', end - AUTOMATIC_STEP_BYTES, end));
    prefixes.push({ key, tokens: end / BYTES_PER_TOKEN, isWritten: true });
  }
  return prefixes;
}

/** The providers' prompt caches. See `SimOptions.promptCache`. */
export class PromptCache {
  #expiryByKey = new Map<string, number>();
  #previousGeneration = new Map<string, number>();

  lookUpPrefix(request: ParsedRequest, promptTokens: number, options: SimOptions): CacheLookup {
    const { promptCache } = options;
    if (promptCache !== 'breakpoints' && promptCache !== 'automatic') return NO_CACHE_LOOKUP;
    const segments = request.listSegments();
    const prefixes = (
      promptCache === 'automatic'
        ? listAutomaticPrefixes(request.chat.model, segments)
        : listBreakpointPrefixes(request, segments)
    ).filter(({ tokens }) => tokens >= (options.promptCacheMinTokens ?? DEFAULT_MIN_TOKENS));
    const now = performance.now();
    const hit = prefixes.findLast(
      ({ key }) => (this.#expiryByKey.get(key) ?? this.#previousGeneration.get(key) ?? 0) > now,
    );
    const cachedTokens = Math.min(promptTokens, hit?.tokens ?? 0);
    const writtenTokens = Math.min(promptTokens, prefixes.findLast(({ isWritten }) => isWritten)?.tokens ?? 0);
    return {
      cachedTokens,
      cacheWriteTokens: promptCache === 'automatic' ? 0 : Math.max(0, writtenTokens - cachedTokens),
      commit: () => {
        if (this.#expiryByKey.size > MAX_ENTRIES)
          [this.#previousGeneration, this.#expiryByKey] = [this.#expiryByKey, new Map()];
        const expiresAt = performance.now() + (options.promptCacheTtlMs ?? request.cacheRules.ttlMs);
        for (const prefix of prefixes)
          if (prefix.isWritten || prefix === hit) this.#expiryByKey.set(prefix.key, expiresAt);
      },
    };
  }
}
