import type { ResponseCache } from './cache/response-cache.ts';
import { FallbackResolver } from './fallback/resolver.ts';
import { PackingExecutor } from './packing/packing-executor.ts';
import { type CacheMissExecutor, CachingResolver, type SubtaskResolver } from './resolver.ts';

/** It belongs below packing, which sends a row alone after its pack has failed. */
function applyFailureMemo(executor: CacheMissExecutor): CacheMissExecutor {
  return {
    prepare: executor.prepare.bind(executor),
    execute: (request) => request.failureMemo?.execute(request, executor) ?? executor.execute(request),
    findPackedRow: executor.findPackedRow?.bind(executor),
    waitForCapacity: executor.waitForCapacity.bind(executor),
  };
}

/** Everything between a step and `executor`: fallback Models, then the cache, then packing. */
export class ResolverChain {
  readonly resolver: SubtaskResolver;
  readonly packingExecutor: PackingExecutor;
  readonly #cachingResolver: CachingResolver;

  constructor(cache: ResponseCache, ...[executor, limiter]: ConstructorParameters<typeof PackingExecutor>) {
    this.packingExecutor = new PackingExecutor(applyFailureMemo(executor), limiter);
    this.#cachingResolver = new CachingResolver(cache, this.packingExecutor);
    this.resolver = new FallbackResolver(this.#cachingResolver);
  }

  get retryCount(): number {
    return this.#cachingResolver.retryCount;
  }
}
