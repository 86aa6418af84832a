import type { CompiledTemplate } from '../../agents/compiled-template.ts';
import { encodeRowPrompt, getPackSchema, getPackTemplate } from '../../agents/pack.ts';
import { ValidationError } from '../../api/errors.ts';
import type { Step } from '../../api/v1alpha1/job.ts';
import type { ModelSpec } from '../../api/v1alpha1/model.ts';
import { BYTES_PER_TOKEN } from '../../common/text.ts';
import type { ResolvedSchema } from '../../json-schema/resolve.ts';
import { computeWorstCaseCost, type TokensAndCost } from '../../limits/budget.ts';
import {
  isEmbeddingModel,
  computeMaxPromptTokens,
  DEFAULT_MAX_OUTPUT_TOKENS,
  getImages,
  getMaxOutputTokens,
  type Message,
} from '../../llm/messages.ts';
import type { ResolveRequest } from '../resolver.ts';
import { isPacked } from './packed-entries.ts';

// Longer packs save almost nothing, and lose more when they fail.
const MAX_ROW_BYTES_PER_PACK = 128 * 1024;
// Below the typical value, because some servers cut a long prompt silently.
const MIN_BYTES_PER_TOKEN = BYTES_PER_TOKEN - 1;
// The instructions of a pack.
const PACK_PROMPT_BYTES = 340;
// The part of a pack's schema that does not depend on the template or the number of rows.
const PACK_SCHEMA_BYTES = 100;
// A row's key and punctuation in the prompt, and its property in the schema.
const ROW_PROMPT_BYTES = 10;
const ROW_SCHEMA_BYTES = 38;
/** The allowance for a row's key and punctuation in the response. */
export const ROW_OUTPUT_OVERHEAD_TOKENS = 5;
const TYPICAL_ROW_OUTPUT_OVERHEAD_TOKENS = 2;
// The provider's own output limit is unknown if the Model sets none, and a request above it is rejected.
const DEFAULT_MAX_PACK_OUTPUT_TOKENS = 8192;
const EMPTY_MESSAGE: Message = { role: 'user', content: '' };

export function canPack({ usesTools, workflow }: CompiledTemplate): boolean {
  return !usesTools && !workflow;
}

/** Rejects a step whose `rowsPerRequest` its template cannot serve. */
export function checkRowsPerRequest({ name, rowsPerRequest }: Step, template: CompiledTemplate): void {
  if (!isPacked({ rowsPerRequest })) return;
  if (!canPack(template)) {
    const cause = template.workflow ? 'runs a WorkflowGraph' : 'uses tools';
    const message = `rowsPerRequest needs a template with one request per row, but ${template.sourceLocation} ${cause}.`;
    throw new ValidationError('InvalidSteps', `Step "${name}": ${message} Remove rowsPerRequest.`);
  }
  // Throws if a Model's own max_tokens fills its contextWindow.
  template.chain.forEach(getPackTemplate);
}

/** A row with images goes alone, because nothing in a request ties an image to one of several rows. */
export function hasImages({ subtask }: ResolveRequest): boolean {
  return getImages(subtask.messages.at(-1)!) !== undefined;
}

/** What `packCount` packs that hold `rowCount` rows typically add to the rows. `promptBytes` includes `schemaBytes`. */
export function estimatePackOverhead(
  { modelSpec, isEmbedding }: CompiledTemplate,
  packCount: number,
  rowCount: number,
): { promptBytes: number; schemaBytes: number; outputTokens: number } {
  if (isEmbedding) return { promptBytes: 0, schemaBytes: 0, outputTokens: 0 };
  const schemaBytes = modelSpec?.structuredOutput.startsWith('Schema')
    ? packCount * PACK_SCHEMA_BYTES + rowCount * ROW_SCHEMA_BYTES
    : 0;
  return {
    promptBytes: packCount * PACK_PROMPT_BYTES + rowCount * ROW_PROMPT_BYTES + schemaBytes,
    schemaBytes,
    outputTokens: rowCount * TYPICAL_ROW_OUTPUT_OVERHEAD_TOKENS,
  };
}

/** The most that a pack adds to one row's request, which is in a pack of two. */
export function countMaxPackOverheadBytes(prompt: string): number {
  const escapeBytes = Buffer.byteLength(encodeRowPrompt(prompt)) - Buffer.byteLength(prompt);
  return (PACK_PROMPT_BYTES + PACK_SCHEMA_BYTES) / 2 + ROW_PROMPT_BYTES + ROW_SCHEMA_BYTES + escapeBytes;
}

/** The tokens of a short output: its required keys and the shortest values. */
function estimateMinOutputTokens(schema: ResolvedSchema | undefined): number {
  const names = schema?.getRequired() ?? [];
  return names.reduce((sum, name) => sum + Math.ceil(name.length / BYTES_PER_TOKEN) + 4, 2);
}

/** Applies a Model's context window, output limit and tokensPerMinute to the packs of one template. */
export class PackSizer {
  readonly #modelSpec: ModelSpec;
  /** From the template's own parameters. */
  readonly #maxRowOutputTokens: number | undefined;
  /** From the Model's own parameters. */
  readonly #maxRequestOutputTokens: number | undefined;
  readonly #maxPromptTokens: number;
  readonly #rowOutputTokens: number;
  readonly #overheadBytes: number;
  /** The tokens that the endpoint may add to the messages. */
  readonly #framingTokens: number;

  constructor(template: CompiledTemplate) {
    const { modelSpec, validator } = template;
    const packTemplate = getPackTemplate(template);
    this.#modelSpec = modelSpec!;
    this.#maxPromptTokens = packTemplate.maxPromptTokens;
    this.#maxRowOutputTokens = packTemplate === template ? undefined : getMaxOutputTokens(modelSpec!);
    this.#maxRequestOutputTokens = getMaxOutputTokens(packTemplate.modelSpec!);
    this.#rowOutputTokens =
      (this.#maxRowOutputTokens ?? estimateMinOutputTokens(validator.schema?.resolved)) + ROW_OUTPUT_OVERHEAD_TOKENS;
    this.#overheadBytes = PACK_PROMPT_BYTES + Buffer.byteLength(JSON.stringify(getPackSchema(validator, 1)));
    const messages = Array.from({ length: template.exampleMessages.length + 2 }, () => EMPTY_MESSAGE);
    this.#framingTokens = computeMaxPromptTokens({ messages, schema: {} }, modelSpec);
  }

  /** The limit that a pack's request sets. Undefined if the Model's limit or the budget's default applies. */
  getMaxOutputTokens(rowCount: number): number | undefined {
    if (!this.#maxRowOutputTokens) return undefined;
    const cap = this.#maxRequestOutputTokens ?? Math.max(this.#maxRowOutputTokens, DEFAULT_MAX_PACK_OUTPUT_TOKENS);
    return Math.min(rowCount * this.#rowOutputTokens, cap);
  }

  /** At least what a budget reserves for the pack. */
  computeWorstCase(rowCount: number, sharedBytes: number, rowBytes: number): TokensAndCost {
    const input = this.#countRequestBytes(rowCount, sharedBytes, rowBytes) + this.#framingTokens;
    const output = this.getMaxOutputTokens(rowCount) ?? this.#maxRequestOutputTokens ?? DEFAULT_MAX_OUTPUT_TOKENS;
    return { tokens: input + output, cost: computeWorstCaseCost(input, output, this.#modelSpec.pricing) };
  }

  /** The bytes of a pack's messages and schema. `rowBytes` is the sum of its encoded prompts. */
  #countRequestBytes(rowCount: number, sharedBytes: number, rowBytes: number): number {
    return sharedBytes + this.#overheadBytes + rowBytes + rowCount * (ROW_PROMPT_BYTES + ROW_SCHEMA_BYTES);
  }

  fitsRequest(rowCount: number, sharedBytes: number, rowBytes: number): boolean {
    const { contextWindow = Infinity, limits } = this.#modelSpec;
    const promptTokens = this.#countRequestBytes(rowCount, sharedBytes, rowBytes) / MIN_BYTES_PER_TOKEN;
    // The context window applies to each input of an embeddings request.
    if (isEmbeddingModel(this.#modelSpec))
      return rowBytes <= MAX_ROW_BYTES_PER_PACK && promptTokens <= (limits.tokensPerMinute ?? Infinity);
    const requiredOutputTokens = rowCount * this.#rowOutputTokens;
    const outputTokens = this.getMaxOutputTokens(rowCount) ?? requiredOutputTokens;
    return (
      rowBytes <= MAX_ROW_BYTES_PER_PACK &&
      requiredOutputTokens <= (this.#maxRequestOutputTokens ?? Infinity) &&
      promptTokens <= this.#maxPromptTokens &&
      promptTokens + outputTokens <= Math.min(contextWindow, limits.tokensPerMinute ?? Infinity)
    );
  }

  /** The size of a full pack whose prompts have `bytesPerRow` each. */
  getMaxRowCount(rowsPerRequest: number, sharedBytes: number, bytesPerRow: number): number {
    let rowCount = rowsPerRequest;
    while (rowCount > 1 && !this.fitsRequest(rowCount, sharedBytes, rowCount * bytesPerRow)) rowCount--;
    return rowCount;
  }
}
