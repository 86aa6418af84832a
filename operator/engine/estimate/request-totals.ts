// Sums the sizes of a step's requests, in the parts that packing and prompt caching treat differently.
import type { CompiledTemplate } from '../../agents/compiled-template.ts';
import { BYTES_PER_TOKEN } from '../../common/text.ts';
import {
  countMessageBytes,
  DEFAULT_MAX_OUTPUT_TOKENS,
  getImages,
  getMaxOutputTokens,
  type Message,
} from '../../llm/messages.ts';
import { computeRequestKey } from '../cache/keys.ts';
import type { ResolveRequest } from '../resolver.ts';
import { buildPlaceholder, hasFixedLength } from './placeholder.ts';

// Bounds the memory for a system prompt that differs in every row. Rows with further ones count as sharing nothing.
const MAX_SYSTEM_PROMPTS = 100_000;
// Anthropic's published ratio. Other providers bill less for large images.
const PIXELS_PER_TOKEN = 750;

export interface RequestSums {
  rowCount: number;
  /** The system prompts and examples. */
  sharedBytes: number;
  /** The rows' own prompts and input files. */
  ownBytes: number;
  assumedImageTokens: number;
  assumedOutputTokens: number;
}

export interface Workload extends RequestSums {
  /** The number of rows that have each distinct system prompt. Rows that are not listed share theirs with no other. */
  groupSizes: number[];
}

export function countSharedBytes({ subtask }: Pick<ResolveRequest, 'subtask'>): number {
  return countMessageBytes(subtask.messages.slice(0, -1));
}

export class RequestTotals {
  readonly sums: RequestSums = {
    rowCount: 0,
    sharedBytes: 0,
    ownBytes: 0,
    assumedImageTokens: 0,
    assumedOutputTokens: 0,
  };
  readonly #groupsByHash = new Map<string, { rowCount: number }>();
  readonly #maxOutputTokens: number;
  /** Set if the schema determines the length of an output. */
  readonly #fixedOutputBytes: number | undefined;
  /** Consecutive rows mostly have the same system message, which is then measured and hashed once. */
  #last: { system: Message | undefined; sharedBytes: number; group: { rowCount: number } } | undefined;

  constructor({ modelSpec, validator }: CompiledTemplate) {
    const schema = validator.schema?.resolved;
    this.#maxOutputTokens = (modelSpec && getMaxOutputTokens(modelSpec)) ?? DEFAULT_MAX_OUTPUT_TOKENS;
    if (schema && hasFixedLength(schema)) this.#fixedOutputBytes = JSON.stringify(buildPlaceholder(schema, '')).length;
  }

  add(request: ResolveRequest): void {
    const { messages } = request.subtask;
    const system = messages[0]!.role === 'system' ? messages[0] : undefined;
    if (!this.#last || this.#last.system !== system) {
      const hash = computeRequestKey(system?.content ?? '');
      const group = this.#groupsByHash.get(hash) ?? { rowCount: 0 };
      if (this.#groupsByHash.size < MAX_SYSTEM_PROMPTS) this.#groupsByHash.set(hash, group);
      this.#last = { system, sharedBytes: countSharedBytes(request), group };
    }
    const { sharedBytes, group } = this.#last;
    const { sums } = this;
    const ownBytes = request.bytes - sharedBytes;
    const outputTokens = Math.ceil((this.#fixedOutputBytes ?? ownBytes) / BYTES_PER_TOKEN);
    group.rowCount++;
    sums.rowCount++;
    sums.sharedBytes += sharedBytes;
    sums.ownBytes += ownBytes;
    sums.assumedOutputTokens += Math.min(outputTokens, this.#maxOutputTokens);
    for (const { width, height } of getImages(messages.at(-1)!) ?? [])
      sums.assumedImageTokens += (width * height) / PIXELS_PER_TOKEN;
  }

  /** Its requests, and enough average requests of `others` to make `rowCount`. */
  extendTo(rowCount: number, others: RequestTotals): Workload {
    const fraction = (rowCount - this.sums.rowCount) / (others.sums.rowCount || 1);
    const sums = { ...this.sums };
    for (const field of Object.keys(sums) as (keyof RequestSums)[]) sums[field] += others.sums[field] * fraction;
    const sizes = new Map(this.#groupsByHash.entries().map(([hash, group]) => [hash, group.rowCount]));
    for (const [hash, group] of fraction ? others.#groupsByHash : [])
      sizes.set(hash, (sizes.get(hash) ?? 0) + group.rowCount * fraction);
    return { ...sums, rowCount, groupSizes: [...sizes.values()] };
  }
}
