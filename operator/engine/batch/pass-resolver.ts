import type { CompiledTemplate } from '../../agents/compiled-template.ts';
import { BudgetTracker } from '../../limits/budget.ts';
import { getCachePartition } from '../cache/keys.ts';
import type { ResponseCache } from '../cache/response-cache.ts';
import { ResolverChain } from '../resolver-chain.ts';
import {
  type CacheMissExecutor,
  type ResolveRequest,
  type SubtaskResolver,
  type SubtaskResult,
  UNFINISHED,
} from '../resolver.ts';
import { BatchExecutor, type BatchExecutorOptions, PENDING_OUTCOME } from './executor.ts';

export interface PassOptions extends BatchExecutorOptions {
  cache: ResponseCache;
  standardResolver: SubtaskResolver;
  /** Failures are never cached, so each pass would pay for those at the standard tier again. */
  standardFailures: Map<string, SubtaskResult>;
  /** The steps whose rows other steps read in this pass. */
  completeSteps: string[];
  /** Called if such a step has a pending subtask after all. It must abort `signal`. */
  onIncompleteStep(step: string): void;
  /** Abandons the pass: its pipeline gets no further result. */
  signal: AbortSignal;
}

/** Each call returns its own promise, so that whatever awaits it can be garbage collected. */
const waitForever = (): Promise<never> => new Promise(() => undefined);

/** A conversation with tools or a graph would take one batch for each of its turns. */
const isBatchable = ({ subtask, isStandardTier }: ResolveRequest): boolean =>
  subtask.kind === 'prompt' && !isStandardTier;

/** The resolver of one pass over a job's steps. */
export class PassResolver implements SubtaskResolver {
  readonly executor: BatchExecutor;
  readonly #options: PassOptions;
  readonly #chain: ResolverChain;

  constructor(options: PassOptions) {
    this.#options = options;
    const executor = (this.executor = new BatchExecutor(options));
    const cacheMissExecutor: CacheMissExecutor = {
      prepare: (template, _subtaskCount, cachedCount) => cachedCount && executor.gate.markProven(template),
      execute: async (request) => (isBatchable(request) ? executor.execute(request) : PENDING_OUTCOME),
      findPackedRow: (request) => executor.findPackedRow(request),
      waitForCapacity: () => executor.waitForCapacity(),
    };
    // Packs are always full, because the budgets apply later, to whole batches.
    const limiter = { budgetTracker: new BudgetTracker(), getConcurrencyLimit: () => Infinity };
    this.#chain = new ResolverChain(options.cache, cacheMissExecutor, limiter);
  }

  get retryCount(): number {
    return this.#chain.retryCount;
  }

  async prepare(template: CompiledTemplate, subtaskCount?: number): Promise<void> {
    await this.#options.standardResolver.prepare(template);
    await this.#chain.resolver.prepare(template, subtaskCount);
  }

  async resolve(request: ResolveRequest): Promise<SubtaskResult> {
    const { submitter, completeSteps, signal } = this.#options;
    if (signal.aborted) return waitForever();
    const result = await (isBatchable(request) || !submitter
      ? this.#chain.resolver.resolve(request)
      : this.#resolveAtStandardTier(request));
    if ('failure' in result && result.failure.reason === 'BatchPending' && completeSteps.includes(request.step)) {
      // It was a failure in the earlier pass, and must be one again for later steps to get the same input.
      if (!submitter) return { failure: UNFINISHED };
      this.#options.onIncompleteStep(request.step);
    }
    return signal.aborted ? waitForever() : result;
  }

  async #resolveAtStandardTier(request: ResolveRequest): Promise<SubtaskResult> {
    const { standardResolver, standardFailures } = this.#options;
    const key = `${request.step} ${getCachePartition(request.template)} ${request.key} ${request.rowsPerRequest}`;
    const result = standardFailures.get(key) ?? (await standardResolver.resolve(request));
    if ('failure' in result) standardFailures.set(key, result);
    return result;
  }

  waitForCapacity(): Promise<unknown> | undefined {
    const { standardResolver, submitter, signal } = this.#options;
    if (signal.aborted) return waitForever();
    return this.#chain.resolver.waitForCapacity() ?? (submitter && standardResolver.waitForCapacity());
  }

  close(): void {
    this.#chain.packingExecutor.close();
    this.executor.close();
  }
}
