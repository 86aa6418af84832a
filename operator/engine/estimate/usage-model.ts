// Predicts the usage of a step's requests for a given Model, pack size, prompt caching and service tier.
import type { CompiledTemplate } from '../../agents/compiled-template.ts';
import { sortTopologically } from '../../agents/workflow/dag.ts';
import type { RunSpec } from '../../api/internal/run.ts';
import type { Pricing } from '../../api/v1alpha1/model.ts';
import type { Usage } from '../../api/v1alpha1/status.ts';
import { BYTES_PER_TOKEN } from '../../common/text.ts';
import { computeCost, roundCost } from '../../limits/budget.ts';
import type { Tokens } from '../../llm/messages.ts';
import { estimatePackOverhead, PackSizer } from '../packing/pack-size.ts';
import type { Workload } from './request-totals.ts';
import type { TokenRates } from './response-profile.ts';

// The shortest prefix that OpenAI and Anthropic cache.
const MIN_CACHED_TOKENS = 1024;

export interface Scenario {
  template: CompiledTemplate;
  rowsPerRequest: number;
  usesPromptCache: boolean;
  isDiscounted: boolean;
}

export function sumUsage(usages: Usage[]): Usage {
  const sumField = (field: keyof Usage): number => usages.reduce((sum, usage) => sum + (usage[field] ?? 0), 0);
  const cachedInputTokens = Math.round(sumField('cachedInputTokens'));
  return {
    calls: Math.round(sumField('calls')),
    inputTokens: Math.round(sumField('inputTokens')),
    ...(cachedInputTokens && { cachedInputTokens }),
    outputTokens: Math.round(sumField('outputTokens')),
    cost: roundCost(sumField('cost')),
  };
}

function sumNumbers(numbers: number[]): number {
  return numbers.reduce((sum, value) => sum + value, 0);
}

export class UsageModel {
  readonly #workload: Workload;
  /** Undefined if no response has been measured. */
  readonly #rates: TokenRates | undefined;
  readonly #replicas: number;
  readonly #models: RunSpec['models'];

  constructor(workload: Workload, rates: TokenRates | undefined, replicas: number, models: RunSpec['models']) {
    this.#workload = workload;
    this.#rates = rates;
    this.#replicas = replicas;
    this.#models = models;
  }

  /** The size of a full pack of average rows, within the Model's limits. */
  getPackSize({ template, rowsPerRequest }: Scenario): number {
    const { rowCount, sharedBytes, ownBytes, assumedImageTokens } = this.#workload;
    if (rowsPerRequest === 1 || assumedImageTokens || !rowCount) return 1;
    return new PackSizer(template).getMaxRowCount(rowsPerRequest, sharedBytes / rowCount, ownBytes / rowCount);
  }

  /** Lists the model requests of one subtask: one, or one per node of its WorkflowGraph. */
  #listNodes({ template, workflow, modelSpec }: CompiledTemplate): { pricing?: Pricing; inputCount: number }[] {
    if (template.tool) return [];
    if (!workflow) return [{ pricing: modelSpec?.pricing, inputCount: 0 }];
    return sortTopologically(workflow, workflow.agents).map(({ agent, after }) => {
      const model = workflow.agents.find(({ name }) => name === agent)!.model ?? workflow.model;
      return { pricing: this.#models[model]!.pricing, inputCount: after.length };
    });
  }

  /** The requests of each system prompt. `packCount` and `packedRowCount` leave out the rows that are sent alone. */
  #countRequests(packSize: number): { requestCounts: number[]; packCount: number; packedRowCount: number } {
    let [packCount, packedRowCount] = [0, 0];
    const requestCounts = this.#workload.groupSizes.map((groupSize) => {
      if (packSize === 1) return groupSize;
      // Each replica has its own packs.
      const queueCount = Math.min(this.#replicas, groupSize);
      const queueSize = Math.round(groupSize / queueCount);
      const requestCount = Math.ceil(queueSize / packSize) * queueCount;
      const singleCount = queueSize % packSize === 1 ? queueCount : 0;
      packCount += requestCount - singleCount;
      packedRowCount += groupSize - singleCount;
      return requestCount;
    });
    return { requestCounts, packCount, packedRowCount };
  }

  /** Without a measurement, a provider is assumed to cache if the Model has a price for it. */
  #assumeCacheTokens(
    { template }: Scenario,
    requestCounts: number[],
    prefixTokens: number,
  ): Pick<Tokens, 'cached' | 'cacheWrite'> {
    const isCached =
      template.modelSpec?.pricing?.cachedInput !== undefined && !template.workflow && prefixTokens >= MIN_CACHED_TOKENS;
    const repeatedCounts = isCached ? requestCounts.filter((count) => count > 1) : [];
    const readCount = sumNumbers(repeatedCounts) - repeatedCounts.length;
    return { cached: readCount * prefixTokens, cacheWrite: repeatedCounts.length * prefixTokens };
  }

  /** Without measured rates, these are the tokens of one node. With them, of all nodes of a WorkflowGraph. */
  #predictTokens(scenario: Scenario): Tokens & { requestCount: number } {
    const { rowCount, sharedBytes, ownBytes, groupSizes, assumedImageTokens, assumedOutputTokens } = this.#workload;
    const { template } = scenario;
    const rates = this.#rates;
    const packSize = this.getPackSize(scenario);
    const { requestCounts, packCount, packedRowCount } = this.#countRequests(packSize);
    const requestCount = sumNumbers(requestCounts) + rowCount - sumNumbers(groupSizes);
    const overhead = estimatePackOverhead(template, packCount, packedRowCount);
    const prefixBytes = sharedBytes / (rowCount || 1);
    const promptBytes = requestCount * prefixBytes + ownBytes + overhead.promptBytes;
    const tokensPerByte = rates?.inputPerByte ?? 1 / BYTES_PER_TOKEN;
    const input = promptBytes * tokensPerByte + (rates ? 0 : assumedImageTokens);
    const output = (rates ? rates.outputPerRow * rowCount : assumedOutputTokens) + overhead.outputTokens;
    if (!scenario.usesPromptCache) return { requestCount, input, output, cached: 0 };
    if (!rates?.cache) {
      // The cached prefix also has the constant opening of a single row's prompt, or the schema of a pack.
      const extraBytes =
        packSize === 1
          ? Buffer.byteLength(template.promptOpening)
          : estimatePackOverhead(template, 1, rowCount / requestCount).schemaBytes;
      const prefixTokens = (prefixBytes + extraBytes) * tokensPerByte;
      return { requestCount, input, output, ...this.#assumeCacheTokens(scenario, requestCounts, prefixTokens) };
    }
    const cached = Math.min(input, rates.cache.readPerRequest * requestCount);
    return { requestCount, input, output, cached, cacheWrite: (input - cached) * rates.cache.writeFraction };
  }

  predictUsage(scenario: Scenario): Usage {
    const nodes = this.#listNodes(scenario.template);
    const { requestCount, input, output, cached, cacheWrite = 0 } = this.#predictTokens(scenario);
    const share = this.#rates ? 1 / nodes.length : 1;
    return sumUsage(
      nodes.map(({ pricing, inputCount }) => {
        const tokens = {
          input: input * share + (this.#rates ? 0 : inputCount * output),
          output: output * share,
          cached: cached * share,
          cacheWrite: cacheWrite * share,
          isDiscounted: scenario.isDiscounted,
        };
        return {
          calls: requestCount,
          inputTokens: tokens.input,
          cachedInputTokens: tokens.cached,
          outputTokens: tokens.output,
          cost: computeCost(tokens, pricing),
        };
      }),
    );
  }
}
