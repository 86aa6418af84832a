import type { CompiledTemplate } from '../../agents/compiled-template.ts';
import type { RunSpec } from '../../api/internal/run.ts';
import { encodeVector } from '../../llm/embeddings/vector-text.ts';
import { computeMaxPromptTokens, type Message } from '../../llm/messages.ts';
import { computeRequestKey, getCachePartition, getTemplateIdentity, KeyIndex } from '../cache/keys.ts';
import type { ResponseCache } from '../cache/response-cache.ts';
import { countMaxPackOverheadBytes } from '../packing/pack-size.ts';
import { isPacked } from '../packing/packed-entries.ts';
import type { StepSetup } from '../pipeline/step-subtasks.ts';
import type { ResolveRequest, SubtaskResolver, SubtaskResult } from '../resolver.ts';
import { buildPlaceholder } from './placeholder.ts';
import { RequestTotals } from './request-totals.ts';
import { ResponseProfile, type ResponseProfiles } from './response-profile.ts';
import type { StepDependencies } from './step-dependencies.ts';

const MAX_EXAMPLE_PROMPTS = 2;
const VOLATILE_SQL =
  /\b(random|uuid\w*|gen_random_uuid|now|today|\w*current_\w+|localtime\w*|using\s+sample|tablesample)\b/i;

export interface ResolverOptions {
  /** The responses of a sample. Steps that have none are profiled from their cached responses. */
  profiles?: ResponseProfiles;
  signal?: AbortSignal;
}

/** The requests of one step during the dry run. */
export interface StepStatistics {
  setup: StepSetup;
  dependencies: StepDependencies;
  profile: ResponseProfile;
  prompts: Message[][];
  /** Subtasks that are cached, or duplicates of another. */
  hits: RequestTotals;
  misses: RequestTotals;
  maxPromptTokens: number;
  correctsCachedResponse: boolean;
  /** If set, its rows fail in the dry run, so later steps are not counted. */
  hasUnusablePlaceholder?: boolean;
}

/** Serves cached responses and placeholders, and counts the requests that a real run would send. */
export class EstimatingResolver implements SubtaskResolver {
  readonly statisticsByStep = new Map<string, StepStatistics>();
  readonly #cache: ResponseCache;
  readonly #options: ResolverOptions;
  /** The steps that can produce different rows in the real run, even from the same input. */
  readonly #unpredictableSteps = new Set<string>();
  readonly #seenRequests = new KeyIndex();

  constructor(spec: RunSpec, cache: ResponseCache, options: ResolverOptions) {
    this.#cache = cache;
    this.#options = options;
    for (const { name, sql } of spec.steps) if (sql && VOLATILE_SQL.test(sql)) this.#unpredictableSteps.add(name);
  }

  addStep(setup: StepSetup, dependencies: StepDependencies): void {
    const { name } = setup.step;
    if (!getTemplateIdentity(setup.template)) this.#unpredictableSteps.add(name);
    this.statisticsByStep.set(name, {
      setup,
      dependencies,
      profile: this.#options.profiles?.get(name) ?? new ResponseProfile(),
      prompts: [],
      hits: new RequestTotals(setup.template),
      misses: new RequestTotals(setup.template),
      maxPromptTokens: 0,
      correctsCachedResponse: false,
    });
  }

  findUnpredictableStep(names: string[]): string | undefined {
    return names.find((name) => this.#unpredictableSteps.has(name));
  }

  prepare(template: CompiledTemplate): Promise<void> {
    return this.#cache.open(template);
  }

  waitForCapacity(): Promise<unknown> | undefined {
    this.#options.signal?.throwIfAborted();
    return this.#cache.waitForCapacity();
  }

  async resolve(request: ResolveRequest): Promise<SubtaskResult> {
    const { step, template, subtask, key } = request;
    const statistics = this.statisticsByStep.get(step)!;
    if (statistics.prompts.length < MAX_EXAMPLE_PROMPTS) statistics.prompts.push(subtask.messages);
    for (let loading; (loading = this.#cache.loadEntries(request));) await loading;
    const cached = this.#cache.find(request);
    // A packed output does not serve an unpacked step, so the two are counted apart.
    const requestId = computeRequestKey([getCachePartition(template), key, request.rowsPerRequest ?? 1]);
    const isDuplicate = this.#seenRequests.increment(requestId) > 0;

    if (cached || isDuplicate) statistics.hits.add(request);
    else this.#addMiss(statistics, request);
    if (cached) {
      if (!isDuplicate && !this.#options.profiles?.has(step)) statistics.profile.add(request, cached);
      return cached;
    }
    this.#unpredictableSteps.add(step);
    // A real response gives later steps realistic prompt lengths, array sizes and filter selectivity.
    const value =
      statistics.profile.getExample(key) ??
      (template.isEmbedding
        ? encodeVector([...Buffer.from(key, 'hex')])
        : buildPlaceholder(template.validator.schema?.resolved, `answer ${key.slice(0, 12)}`));
    const text = typeof value === 'string' ? value : JSON.stringify(value);
    if (statistics.misses.sums.rowCount === 1 && request.isUsable?.(text) === false)
      statistics.hasUnusablePlaceholder = true;
    return { text, tokens: { input: 0, output: 0, cached: 0 } };
  }

  #addMiss(statistics: StepStatistics, request: ResolveRequest): void {
    const { validator, modelSpec } = request.template;
    const { messages } = request.subtask;
    statistics.misses.add(request);
    statistics.maxPromptTokens += computeMaxPromptTokens({ messages, schema: validator.schema?.json }, modelSpec);
    if (isPacked(request)) statistics.maxPromptTokens += countMaxPackOverheadBytes(messages.at(-1)!.content!);
    statistics.correctsCachedResponse ||= this.#cache.findRejectedOutput(request) !== undefined;
  }
}
