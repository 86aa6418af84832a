import type { SubtaskOutput } from '../../agents/subtask.ts';
import { estimatePackOverhead } from '../packing/pack-size.ts';
import type { ResolveRequest, SubtaskResolver } from '../resolver.ts';
import { countSharedBytes } from './request-totals.ts';

const MAX_EXAMPLE_COUNT = 1000;
const MAX_EXAMPLE_CHARACTERS = 4_000_000;
// The first request may not be marked for the provider's cache, and the second may only write to it.
const MIN_REQUESTS_TO_RULE_OUT_CACHING = 3;

export interface TokenRates {
  /** Per byte of the messages and the overhead of packs. */
  inputPerByte: number;
  /** Without the overhead of packs. */
  outputPerRow: number;
  /** Undefined if the responses do not show whether the provider caches prompts. */
  cache?: {
    readPerRequest: number;
    /** Of the input tokens that are not read from the cache. */
    writeFraction: number;
  };
}

/** Derives a step's token rates from its observed responses. */
export class ResponseProfile {
  readonly #examples: string[] = [];
  #exampleCharacters = 0;
  readonly #total = { rowCount: 0, bytes: 0, input: 0, output: 0 };
  /** Totals since the provider's first prompt cache hit. Earlier misses occur once, not for every row. */
  #steadyState = { requestCount: 0, uncached: 0, cached: 0, cacheWrite: 0 };

  add(request: ResolveRequest, { text, tokens, packRowCount = 1 }: SubtaskOutput): void {
    const { input, output, cached, cacheWrite = 0 } = tokens;
    if (this.#examples.length < MAX_EXAMPLE_COUNT && this.#exampleCharacters < MAX_EXAMPLE_CHARACTERS) {
      this.#examples.push(text);
      this.#exampleCharacters += text.length;
    }
    // The endpoint reported no usage.
    if (!input) return;
    const requestShare = 1 / packRowCount;
    this.#total.rowCount++;
    this.#total.bytes += request.bytes;
    this.#total.input += input;
    this.#total.output += output;
    if (packRowCount > 1) {
      const overhead = estimatePackOverhead(request.template, requestShare, 1);
      this.#total.bytes += overhead.promptBytes - countSharedBytes(request) * (1 - requestShare);
      this.#total.output -= overhead.outputTokens;
    }
    if (cached && !this.#steadyState.cached)
      this.#steadyState = { requestCount: 0, uncached: 0, cached: 0, cacheWrite: 0 };
    this.#steadyState.requestCount += requestShare;
    this.#steadyState.uncached += input - cached;
    this.#steadyState.cached += cached;
    this.#steadyState.cacheWrite += cacheWrite;
  }

  /** Returns an observed response, selected deterministically by the hexadecimal `requestKey`. */
  getExample(requestKey: string): string | undefined {
    return this.#examples[parseInt(requestKey.slice(0, 8), 16) % this.#examples.length];
  }

  /** Undefined if no response has reported its usage. */
  getRates(): TokenRates | undefined {
    const { rowCount, bytes, input, output } = this.#total;
    const { requestCount, uncached, cached, cacheWrite } = this.#steadyState;
    if (!rowCount) return undefined;
    const showsCaching = cached > 0 || Math.round(requestCount) >= MIN_REQUESTS_TO_RULE_OUT_CACHING;
    return {
      inputPerByte: input / (bytes || 1),
      outputPerRow: Math.max(0, output) / rowCount,
      cache: showsCaching
        ? { readPerRequest: cached / requestCount, writeFraction: cacheWrite / (uncached || 1) }
        : undefined,
    };
  }
}

/** By step name. */
export type ResponseProfiles = Map<string, ResponseProfile>;

/** Wraps `resolver` so that every response is added to `profiles`. */
export function createProfilingResolver(resolver: SubtaskResolver, profiles: ResponseProfiles): SubtaskResolver {
  return {
    prepare: resolver.prepare.bind(resolver),
    waitForCapacity: resolver.waitForCapacity.bind(resolver),
    async resolve(request) {
      const result = await resolver.resolve(request);
      if ('text' in result)
        profiles.getOrInsertComputed(request.step, () => new ResponseProfile()).add(request, result);
      return result;
    },
  };
}
