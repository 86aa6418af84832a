import type { CompiledTemplate } from '../../agents/compiled-template.ts';
import type { SubtaskFailure } from '../../agents/subtask.ts';
import { BYTES_PER_TOKEN } from '../../common/text.ts';
import { countMessageBytes } from '../../llm/messages.ts';
import type { ResolveRequest, SubtaskResolver, SubtaskResult } from '../resolver.ts';
import { isRecalled } from './router.ts';

/** A subtask that has not ended, or that crashes workers, gains nothing from another Model. */
const FINAL_REASONS = new Set<string>(['BatchPending', 'WorkerLost']);

/**
 * Resolves a subtask on each Model of its template's fallback chain in turn, until one succeeds. The cache below it
 * looks a request up under the whole chain, so no Model is asked for a row that another has answered.
 */
export class FallbackResolver implements SubtaskResolver {
  readonly #resolver: SubtaskResolver;

  constructor(resolver: SubtaskResolver) {
    this.#resolver = resolver;
  }

  prepare(...parameters: Parameters<SubtaskResolver['prepare']>): Promise<void> {
    return this.#resolver.prepare(...parameters);
  }

  waitForCapacity(): Promise<unknown> | undefined {
    return this.#resolver.waitForCapacity();
  }

  resolve(request: ResolveRequest): Promise<SubtaskResult> {
    return request.template.fallback ? this.#resolveOnChain(request) : this.#resolver.resolve(request);
  }

  async #resolveOnChain(request: ResolveRequest): Promise<SubtaskResult> {
    const promptTokens = countMessageBytes(request.subtask.messages) / BYTES_PER_TOKEN;
    const fitting = request.template.chain.filter(({ maxPromptTokens }) => promptTokens <= maxPromptTokens);
    const chain = fitting.length ? fitting : [request.template];
    const failures = new Map<string, SubtaskFailure>();
    for (let index = 0; ; index++) {
      const template = chain[index]!;
      const model = template.model!;
      const previousFailure = failures.get(model);
      if (previousFailure && previousFailure.reason !== 'ModelUnavailable') continue;
      const hasFallback = index < chain.length - 1;
      const result = await this.#resolver.resolve({
        ...request,
        template,
        subtask: { ...request.subtask, template: template.template },
        route: { hasFallback, unavailableModels: listUnavailableModels(chain.slice(0, index), failures) },
      });
      if (!('failure' in result)) return { ...result, model: result.model ?? model, earlierFailures: failures };
      if (FINAL_REASONS.has(result.failure.reason)) return result;
      if (isRecalled(result.failure)) index = -1;
      else if (hasFallback) failures.set(model, result.failure);
      else return { ...result, failure: describeChainFailure(model, result.failure, failures) };
    }
  }
}

function listUnavailableModels(templates: CompiledTemplate[], failures: Map<string, SubtaskFailure>): string[] {
  return templates.flatMap(({ model }) => (failures.get(model!)?.reason === 'ModelUnavailable' ? model! : []));
}

function describeChainFailure(
  model: string,
  failure: SubtaskFailure,
  earlierFailures: Map<string, SubtaskFailure>,
): SubtaskFailure {
  const earlier = [...earlierFailures].map(([name, { reason }]) => ` Model "${name}" had failed with ${reason}.`);
  return { ...failure, message: `Model "${model}": ${failure.message}${earlier.join('')}` };
}
