import type { CompiledTemplate } from '../../agents/compiled-template.ts';
import { EMBEDDING_ROWS_PER_REQUEST } from '../../agents/embedding.ts';
import type { SubtaskFailure } from '../../agents/subtask.ts';
import { BYTES_PER_TOKEN } from '../../common/text.ts';
import { normalizeVector } from '../../common/vector.ts';
import { decodeVector } from '../../llm/embeddings/vector-text.ts';
import type { Tokens } from '../../llm/messages.ts';
import { StepKeyGenerator } from '../cache/keys.ts';
import { createStepError } from '../pipeline/step-checks.ts';
import type { StepSetup } from '../pipeline/step-subtasks.ts';
import type { ResolveRequest } from '../resolver.ts';

/** `vector` is normalized. It is undefined if the row has no text, or too much for the embedding Model. */
export type RowEmbedding = { vector?: Float32Array; tokens: Tokens } | { failure: SubtaskFailure };

/** Throws a ValidationError unless `optimize.embeddingModel` has the Embeddings protocol. */
export function createEmbeddingTemplate(setup: StepSetup): CompiledTemplate {
  const model = setup.step.optimize!.embeddingModel!;
  const template = setup.template.derive({
    model,
    prompt: '{{ text }}',
    system: undefined,
    examples: undefined,
    attachments: undefined,
    output: undefined,
    parameters: undefined,
    fallbackModels: undefined,
    cache: undefined,
  });
  if (template.isEmbedding) return template;
  throw createStepError(setup, `optimize.embeddingModel names Model "${model}", which needs "protocol: Embeddings".`);
}

/** Embeds the prompts of an optimized step. It shares cached vectors with any step that embeds the same text. */
export class PromptEmbedder {
  readonly template: CompiledTemplate;
  readonly #setup: StepSetup;
  readonly #keyGenerator: StepKeyGenerator;
  readonly #hasRowSystemPrompt: boolean;
  readonly #instructions: string;

  constructor(setup: StepSetup) {
    const { template, prompts, validator } = setup.template;
    this.template = createEmbeddingTemplate(setup);
    this.#setup = setup;
    this.#keyGenerator = new StepKeyGenerator(setup.step.name, this.template);
    this.#hasRowSystemPrompt = Boolean(template.system && prompts[0]!.variableNames.length);
    this.#instructions = validator.getInstructions()!;
  }

  prepare(rowCount: number): Promise<void> {
    return this.#setup.context.resolver.prepare(this.template, Math.ceil(rowCount / EMBEDDING_ROWS_PER_REQUEST));
  }

  /** A system prompt that is the same for every row would only make the vectors more alike. */
  #getText({ subtask: { messages } }: ResolveRequest): string {
    const prompt = messages.at(-1)!.content as string;
    if (!this.#hasRowSystemPrompt) return prompt;
    return `${prompt}\n\n${(messages[0]!.content as string).slice(0, -this.#instructions.length)}`.trim();
  }

  estimateTokens(request: ResolveRequest): Tokens {
    return { input: Math.ceil(Buffer.byteLength(this.#getText(request)) / BYTES_PER_TOKEN), output: 0, cached: 0 };
  }

  async embedRow(request: ResolveRequest): Promise<RowEmbedding> {
    const { template } = this;
    const text = this.#getText(request);
    const estimatedTokens = this.estimateTokens(request);
    if (!text.trim() || estimatedTokens.input > template.maxPromptTokens)
      return { tokens: { ...estimatedTokens, input: 0 } };
    const subtask = template.renderSubtask({ text });
    const { step, rank, isStandardTier, hasLaterSubtasks, hasMoreRows } = request;
    const result = await this.#setup.context.resolver.resolve({
      template,
      subtask,
      key: this.#keyGenerator.computeKey(subtask, 0),
      bytes: Buffer.byteLength(text),
      rowsPerRequest: EMBEDDING_ROWS_PER_REQUEST,
      step,
      rank,
      isStandardTier,
      hasLaterSubtasks,
      hasMoreRows,
    });
    if ('failure' in result) return { failure: result.failure };
    // Some endpoints report no usage.
    const tokens = result.tokens.input ? result.tokens : estimatedTokens;
    const vector = decodeVector(result.text);
    normalizeVector(vector);
    return { vector, tokens };
  }
}
