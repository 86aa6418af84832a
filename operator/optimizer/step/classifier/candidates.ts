// The candidates that `optimize.embeddingModel` adds: one classifier, at two thresholds.
import type { Row } from '../../../common/json.ts';
import { KeyIndex } from '../../../engine/cache/keys.ts';
import type { ResponseCache } from '../../../engine/cache/response-cache.ts';
import type { OptimizationTarget } from '../../../engine/pipeline/optimized-step.ts';
import { PromptEmbedder } from '../../../engine/plans/classifier-embedder.ts';
import { type ClassifierField, listClassifierFields } from '../../../engine/plans/classifier-fields.ts';
import { ClassifierPlan, type StoredClassifier } from '../../../engine/plans/classifier-plan.ts';
import type { ResolveRequest } from '../../../engine/resolver.ts';
import type { Tokens } from '../../../llm/messages.ts';
import { mean, sum } from '../../statistics.ts';
import { BatchPendingError, type SampleRunner } from '../sample-runner.ts';
import { ReservoirSample } from '../sample.ts';
import { type Candidate, MAX_PRICE_RATIO, type TrainedCandidate } from '../selection.ts';
import { countInitialLabels, trainClassifier, type TrainingResult } from './training.ts';

/** The pool is the uniform sample from which training selects its rows. Its vectors are the only ones in memory. */
const MAX_POOL_ROWS = 20_000;
const MAX_POOL_FLOATS = 16 * 1024 * 1024;
/** Ten full embedding requests. */
const EMBEDDING_CHUNK_SIZE = 960;
/** The most that the pool's vectors, and all of training, may add to the reference's bill. The test needs the rest. */
const MAX_COST_RATIOS = { pool: 0.04, training: 0.06 };
/** The estimate before training: the labels as a multiple of the first round, and the share of the rows passed on. */
const EXPECTED_LABEL_FACTOR = 5;
const VARIANTS = [
  { suffix: 'classifier', threshold: 'standard', expectedPassedOnShare: 0.1 },
  { suffix: 'strict-classifier', threshold: 'strict', expectedPassedOnShare: 0.2 },
] as const;

export interface ClassifierOptions {
  target: OptimizationTarget;
  cache: ResponseCache;
  runner: SampleRunner;
  ended: AbortSignal;
  inputHash: string;
  pilot: ResolveRequest[];
  /** The test's uniform sample. Training must not depend on it. */
  sample: ResolveRequest[];
  /** The distinct requests that have no cached output. */
  requestCount: number;
}

interface Pool {
  requests: ResolveRequest[];
  embeddings: Float32Array[];
  /** The distinct requests of the table that the pool stands for. */
  rowCount: number;
}

export class ClassifierCandidates {
  /** By candidate name, once it is trained. */
  readonly classifiers = new Map<string, StoredClassifier>();
  readonly #options: ClassifierOptions;
  readonly #embedder: PromptEmbedder;
  readonly #fields: ClassifierField[];
  readonly #trainingKeys = new Set<string>();
  readonly #rowCountsByKey = new KeyIndex();
  /** The test's sample has the first 8 digits of `inputHash` as its seed. */
  readonly #seed: number;
  readonly #estimatedTokens: Tokens;
  /** At the pilot's price, so that the limits of training do not depend on the test's sample. */
  readonly #referenceBill: number;
  #training: Promise<TrainingResult | undefined> | undefined;

  constructor(options: ClassifierOptions) {
    const { target, inputHash, pilot } = (this.#options = options);
    this.#embedder = new PromptEmbedder(target.setup);
    this.#fields = listClassifierFields(target.setup);
    this.#seed = parseInt(inputHash.slice(8, 16), 16);
    const input = mean(pilot.map((request) => this.#embedder.estimateTokens(request).input));
    this.#referenceBill = options.requestCount * options.runner.getReferencePrice();
    this.#estimatedTokens = { input, output: 0, cached: 0 };
  }

  get hasTrained(): boolean {
    return this.#training !== undefined;
  }

  get trainingRowCount(): number {
    return this.#trainingKeys.size;
  }

  #priceEmbedding(tokens: Tokens = this.#estimatedTokens): { price: number; cost: number } {
    return this.#options.runner.priceTokens(tokens, this.#embedder.template.model!);
  }

  #getMaxPoolSize(): number {
    const affordableCount = (MAX_COST_RATIOS.pool * this.#referenceBill) / this.#priceEmbedding().cost;
    return Math.floor(Math.min(MAX_POOL_ROWS, affordableCount));
  }

  #estimatePrice(referenceShare: number): number {
    return this.#priceEmbedding().price + referenceShare * this.#options.runner.getReferencePrice();
  }

  async #embedPool(): Promise<Pool> {
    const { target, runner, ended } = this.#options;
    const reservoir = new ReservoirSample<ResolveRequest>(this.#seed, this.#getMaxPoolSize());
    const seenKeys = this.#rowCountsByKey;
    for await (const requests of target.readRequests()) {
      ended.throwIfAborted();
      for (const request of requests) if (!seenKeys.increment(request.key)) reservoir.add(request, request.bytes);
    }
    const sampledRequests = reservoir.listEntries().map(({ item }) => item);
    await this.#embedder.prepare(sampledRequests.length);
    const pool: Pool = { requests: [], embeddings: [], rowCount: seenKeys.size };
    let pendingError: BatchPendingError | undefined;
    for (let floatCount = 0; sampledRequests.length && floatCount < MAX_POOL_FLOATS;) {
      const requests = sampledRequests.splice(0, EMBEDDING_CHUNK_SIZE);
      const results = await Promise.all(requests.map((row) => this.#embedder.embedRow(runner.toSampleRequest(row))));
      for (const [index, result] of results.entries()) {
        if ('failure' in result) {
          // The loop continues, so that one batch has the whole pool.
          if (result.failure.reason === 'BatchPending') pendingError ??= new BatchPendingError(result.failure);
          continue;
        }
        const { vector, tokens } = result;
        runner.testCost += this.#priceEmbedding(tokens).cost;
        if (!vector || vector.length !== (pool.embeddings[0] ?? vector).length) continue;
        pool.requests.push(requests[index]!);
        pool.embeddings.push(vector);
        floatCount += vector.length;
      }
    }
    if (pendingError) throw pendingError;
    return pool;
  }

  #parseClasses(text: string | undefined): number[] | undefined {
    if (text === undefined) return undefined;
    const output = this.#options.target.setup.template.validator.parseValue(text) as Row;
    const classes = this.#fields.map(({ name, values }) => {
      const valueText = Object.hasOwn(output, name) ? JSON.stringify(output[name]) : undefined;
      return values.findIndex((value) => JSON.stringify(value) === valueText);
    });
    return classes.includes(-1) ? undefined : classes;
  }

  /** Undefined if too few rows have a vector. */
  async #train(): Promise<TrainingResult | undefined> {
    const { target, runner, ended } = this.#options;
    const maxTestCost = runner.testCost + MAX_COST_RATIOS.training * this.#referenceBill;
    const { requests, embeddings, rowCount } = await this.#embedPool();
    if (embeddings.length < 2 * countInitialLabels(this.#fields)) return undefined;
    return trainClassifier({
      heads: this.#fields,
      embeddings,
      rowCount,
      minAgreement: target.setup.step.optimize!.minAgreement,
      seed: this.#seed + 1,
      canAffordRound: () => runner.testCost < maxTestCost,
      labelRows: async (indexes) => {
        ended.throwIfAborted();
        const rows = indexes.map((index) => requests[index]!);
        for (const { key } of rows) this.#trainingKeys.add(key);
        await runner.runReference(rows);
        return rows.map((row) => this.#parseClasses(runner.getReferenceText(row)));
      },
    });
  }

  async #trainCandidate(name: string, variant: (typeof VARIANTS)[number]): Promise<TrainedCandidate> {
    const { target, cache, runner, inputHash, pilot, sample } = this.#options;
    const earlierCost = runner.testCost;
    const result = await (this.#training ??= this.#train());
    const cost = runner.testCost - earlierCost;
    const testRows = result ? sample.filter(({ key }) => !this.#trainingKeys.has(key)) : [];
    // A counter's value is its count minus one. The pilot's rows are already outside the test's population.
    const excludedRowCount =
      sum([...this.#trainingKeys].map((key) => this.#rowCountsByKey.get(key)[0]! + 1)) -
      pilot.filter(({ key }) => this.#trainingKeys.has(key)).length;
    const measurements = { cost, sampleSize: testRows.length, excludedRowCount };
    if (!result) return { ...measurements, estimatedPrice: this.#estimatePrice(1), compareRows: async () => [] };
    const { confidence, passedOnShare } = result[variant.threshold];
    const thresholds = { threshold: confidence, newRowThreshold: result.strict.confidence };
    const stored = { name, input: inputHash, ...thresholds, ...result.classifier.encode() };
    this.classifiers.set(name, stored);
    const plan = new ClassifierPlan(target.setup, cache, stored, inputHash);
    return {
      ...measurements,
      estimatedPrice: this.#estimatePrice(passedOnShare),
      compareRows: (start, end) => runner.compareRows(plan, testRows.slice(start, end)),
    };
  }

  /** Their prices include the expected labels. It is empty if the table cannot repay those. */
  listCandidates(): Candidate[] {
    const { requestCount, runner } = this.#options;
    const labelCount = EXPECTED_LABEL_FACTOR * countInitialLabels(this.#fields);
    if (2 * labelCount > requestCount || labelCount > this.#getMaxPoolSize()) return [];
    return VARIANTS.map((variant): Candidate => {
      const name = `${this.#embedder.template.model}/${variant.suffix}`;
      return {
        name,
        estimatedPrice: this.#estimatePrice(variant.expectedPassedOnShare + labelCount / requestCount),
        train: () => this.#trainCandidate(name, variant),
        compareRows: async () => [],
      };
    }).filter(({ estimatedPrice }) => estimatedPrice < MAX_PRICE_RATIO * runner.getReferencePrice());
  }
}
