import type { CompiledTemplate } from '../../agents/compiled-template.ts';
import type { SubtaskFailure } from '../../agents/subtask.ts';
import type { RunSpec } from '../../api/internal/run.ts';
import type { Row } from '../../common/json.ts';
import { BYTES_PER_TOKEN } from '../../common/text.ts';
import { computeScorerKey } from '../../engine/cache/keys.ts';
import type { StepSetup } from '../../engine/pipeline/step-subtasks.ts';
import { listComparedFields } from '../../engine/plans/compared-fields.ts';
import type { Plan } from '../../engine/plans/plan.ts';
import type { ResolveRequest, SubtaskResult } from '../../engine/resolver.ts';
import { countMessageBytes, isEmbeddingModel, type Tokens } from '../../llm/messages.ts';
import { createJudgeTemplate } from '../scorer.ts';
import { sum } from '../statistics.ts';
import { OutputComparator } from './comparator.ts';
import { computePrice, computeSteadyTokens } from './prices.ts';
import type { Comparison } from './selection.ts';

/** Ends a test for this pass of the Batch tier, because a round's requests are in a batch. */
export class BatchPendingError extends Error {
  readonly failure: SubtaskFailure;

  constructor(failure: SubtaskFailure) {
    super(failure.message);
    this.failure = failure;
  }
}

interface SampleRunnerOptions {
  setup: StepSetup;
  spec: Pick<RunSpec, 'models' | 'serviceTier'>;
  /** Whether the job's serviceTier has batch prices. */
  isDiscounted: boolean;
  reference: Plan;
  /** Whether a job in the Batch tier sends these requests at once, at the standard price. */
  isStandardTier: boolean;
  /** Receives the key of each reference request that was not cached. */
  requestedKeys: Set<string>;
}

/** A subtask's outcome. `text` is undefined if it failed. */
interface SampledOutput {
  text?: string;
  failureReason?: string;
  isPassedOn?: boolean;
  tokens?: Tokens;
  /** Its price in the job's service tier. */
  price: number;
  cost: number;
}

/** Runs sampled rows under the reference and other plans, and compares and prices their outputs. */
export class SampleRunner {
  readonly comparator: OutputComparator;
  readonly #options: SampleRunnerOptions;
  readonly #judge: CompiledTemplate | undefined;
  /** In the order of the sample. */
  readonly #referenceOutputs = new Map<ResolveRequest, SampledOutput>();
  /** The sum of everything that the comparisons added to the reference's bill. */
  testCost = 0;

  constructor(options: SampleRunnerOptions) {
    const { setup, spec } = (this.#options = options);
    const { judge } = setup.step.optimize!;
    this.comparator = new OutputComparator(setup.template.validator, listComparedFields(setup));
    this.#judge = judge === undefined ? undefined : createJudgeTemplate(judge, setup.template.template, spec);
  }

  get referenceRowCount(): number {
    return this.#referenceOutputs.size;
  }

  /** The reference's mean tokens per row so far, in the job's service tier. */
  getReferenceTokens(): Tokens {
    return computeSteadyTokens([...this.#referenceOutputs.values()].flatMap(({ tokens }) => tokens ?? []));
  }

  getReferencePrice(): number {
    return computePrice(this.getReferenceTokens(), this.#options.setup.template.modelSpec!.pricing);
  }

  /** The price of those of `requests` that the reference has run. */
  sumReferencePrices(requests: ResolveRequest[]): number {
    return sum(requests.map((request) => this.#referenceOutputs.get(request)?.price ?? 0));
  }

  getReferenceText(request: ResolveRequest): string | undefined {
    return this.#referenceOutputs.get(request)!.text;
  }

  priceTokens(
    { input, output, cached }: Tokens,
    model: string,
  ): Required<Pick<SampledOutput, 'tokens' | 'price' | 'cost'>> {
    const { spec, isStandardTier } = this.#options;
    const modelSpec = spec.models[model]!;
    // Embeddings have no Flex price.
    const isDiscounted = this.#options.isDiscounted && (spec.serviceTier === 'Batch' || !isEmbeddingModel(modelSpec));
    // A restart must compute the same prices, and a cached response has neither its tier nor its cache writes.
    const tokens = { input, output, cached, isDiscounted };
    const price = computePrice(tokens, modelSpec.pricing);
    const cost = isStandardTier ? computePrice({ ...tokens, isDiscounted: false }, modelSpec.pricing) : price;
    return { tokens, price, cost };
  }

  #toOutput(result: SubtaskResult, { bytes, isUsable, template }: ResolveRequest): SampledOutput {
    if ('failure' in result) {
      if (result.failure.reason === 'BatchPending') throw new BatchPendingError(result.failure);
      return result.isPassedOn
        ? { isPassedOn: true, ...this.priceTokens(result.tokens!, result.model!) }
        : { failureReason: result.failure.reason, price: 0, cost: 0 };
    }
    // Some endpoints report no usage.
    const tokens = result.tokens.input
      ? result.tokens
      : { input: bytes / BYTES_PER_TOKEN, output: result.text.length / BYTES_PER_TOKEN, cached: 0 };
    const text = isUsable?.(result.text) === false ? undefined : result.text;
    return { text, ...this.priceTokens(tokens, result.model ?? template.model!) };
  }

  toSampleRequest(request: ResolveRequest): ResolveRequest {
    const isStandardTier = this.#options.isStandardTier || undefined;
    return { ...request, isStandardTier, isPackedOnly: true, hasLaterSubtasks: true };
  }

  #resolve(plan: Plan, request: ResolveRequest): Promise<SubtaskResult> {
    return plan.resolve(this.toSampleRequest(request));
  }

  /** Requests the reference outputs that are still missing. Returns what each cost above its price in the job's tier. */
  async runReference(requests: ResolveRequest[]): Promise<number[]> {
    const { reference, requestedKeys } = this.#options;
    const results = await Promise.all(
      requests.map(async (request) =>
        this.#referenceOutputs.has(request) ? undefined : this.#resolve(reference, request),
      ),
    );
    const surcharges = results.map((result, index) => {
      if (!result) return 0;
      const request = requests[index]!;
      const output = this.#toOutput(result, request);
      this.#referenceOutputs.set(request, output);
      if (!result.reused) requestedKeys.add(request.key);
      return Math.max(0, output.cost - output.price);
    });
    this.testCost += sum(surcharges);
    return surcharges;
  }

  /** A failed judgment counts as a disagreement. */
  async #runJudge(
    { subtask: { messages }, step, rank }: ResolveRequest,
    texts: Row,
  ): Promise<{ agrees: boolean; cost: number }> {
    const template = this.#judge!;
    const subtask = template.renderSubtask({ query: messages.at(-1)!.content as string, ...texts });
    const request = {
      template,
      step,
      rank,
      key: computeScorerKey(subtask),
      subtask,
      bytes: countMessageBytes(subtask.messages),
    };
    const isStandardTier = this.#options.isStandardTier || undefined;
    const result = await this.#options.setup.context.resolver.resolve({ ...request, isStandardTier });
    const { text, cost } = this.#toOutput(result, request);
    return { agrees: text !== undefined && (template.validator.parseValue(text) as Row).agrees === true, cost };
  }

  async compareRows(plan: Plan, requests: ResolveRequest[]): Promise<Comparison[]> {
    await plan.prepare(requests.length);
    if (this.#judge) await this.#options.setup.context.resolver.prepare(this.#judge);
    const planResults = Promise.all(requests.map((request) => this.#resolve(plan, request)));
    // Both are awaited even if one waits for a batch, so that the requests of both are in that batch.
    const [surcharges] = await Promise.all([this.runReference(requests).finally(() => planResults), planResults]);
    const outputs = (await planResults).map((result, index) => this.#toOutput(result, requests[index]!));
    const referencePrice = this.getReferencePrice();
    const comparisons = requests.map(async (request, index): Promise<Comparison> => {
      const { text, price, cost, isPassedOn, failureReason } = outputs[index]!;
      const referenceText = this.getReferenceText(request);
      const { isEqual, classes, judgedTexts } = this.comparator.compare(
        referenceText,
        isPassedOn ? referenceText : text,
      );
      const judgment = judgedTexts ? await this.#runJudge(request, judgedTexts) : { agrees: isEqual, cost: 0 };
      this.testCost += cost + judgment.cost;
      return {
        agrees: judgment.agrees,
        classes,
        failureReason,
        // The reference runs a row that the plan fails.
        price: text === undefined ? price + referencePrice : price,
        testCost: cost + judgment.cost + surcharges[index]!,
      };
    });
    await Promise.allSettled(comparisons);
    return Promise.all(comparisons);
  }
}
