// A response is cached under a partition (the model, parameters and schema) and a request key (the messages). Every
// value hashed here is in released stores, so a change makes users pay again: see golden-keys.test.ts.
import { hash } from 'node:crypto';
import type { CompiledTemplate } from '../../agents/compiled-template.ts';
import { getSandboxInputs, getScope, type Subtask } from '../../agents/subtask.ts';
import type { ModelSpec } from '../../api/v1alpha1/model.ts';
import { computeFingerprint } from '../../common/json.ts';
import type { Message } from '../../llm/messages.ts';

/** The number of hex digits in a partition or a request key. */
export const KEY_LENGTH = 32;

/**
 * Increment it when the same template and cached responses give different rows or column types. Finished steps are then
 * rebuilt from the response cache. It is in no request key.
 */
const STEP_REVISION = 2;

/** Hashed in place of a Model's identity for a template that calls a tool and no Model. */
const TOOL_CALL_IDENTITY = ['', '', {}];

const partitions = new WeakMap<CompiledTemplate, string>();

/** The output token limit is left out, because truncated responses are never cached. */
function getModelIdentity({ baseURL, model, parameters }: ModelSpec): unknown[] {
  return [
    baseURL.replace(/\/+$/, ''),
    model,
    { ...parameters, max_tokens: undefined, max_completion_tokens: undefined },
  ];
}

function computeCachePartition({ template, modelSpecs, workflow, validator, usesTools }: CompiledTemplate): string {
  const { retries: _retries, timeout: _timeout, output: _output, fallbackModels: _models, ...agentFields } = template;
  return computeFingerprint(
    [
      template.tool ? [TOOL_CALL_IDENTITY] : modelSpecs.map(getModelIdentity),
      workflow && [workflow.agents, workflow.nodes, workflow.exit],
      validator.schema?.json,
      template.cache?.revision,
      ...(usesTools ? [agentFields] : []),
    ],
    KEY_LENGTH,
  );
}

/** The hash of everything in a template's requests except their messages. */
export function getCachePartition(template: CompiledTemplate): string {
  return partitions.getOrInsertComputed(template, computeCachePartition);
}

/** The partition's name in the store. Tool results depend on external state, so only the same run reuses them. */
export function computeStoredPartition(template: CompiledTemplate, job: string, runId: string): string {
  const partition = getCachePartition(template);
  return template.usesTools ? computeFingerprint([partition, job, runId], KEY_LENGTH) : partition;
}

/** A template's part of a finished step's identity. Undefined if a later run could render a row differently. */
export function getTemplateIdentity(template: CompiledTemplate): unknown {
  const conditions = template.validator.assertions.map(({ condition }) => condition);
  if (template.usesTools || [...template.prompts, ...conditions].some((prompt) => !prompt.isDeterministic))
    return undefined;
  const fallbackIdentities = template.chain.slice(1).map((entry) => [getCachePartition(entry), entry.maxPromptTokens]);
  return [
    STEP_REVISION,
    getCachePartition(template),
    template.template,
    template.maxPromptTokens,
    ...fallbackIdentities,
  ];
}

/** Hashes the JSON text of `request`, so the order of its properties matters. */
export function computeRequestKey(request: unknown): string {
  return hash('sha256', JSON.stringify(request)).slice(0, KEY_LENGTH);
}

/** Computes the request keys of one step's subtasks. */
export class StepKeyGenerator {
  readonly #step: string;
  /** Undefined if identical requests share one response. */
  readonly #occurrences: KeyIndex | undefined;

  constructor(step: string, template: CompiledTemplate) {
    this.#step = step;
    this.#occurrences = template.isDeterministic ? undefined : new KeyIndex();
  }

  /** If responses vary, the nth of several identical requests has its own key, which is the same in every run. */
  computeKey(subtask: Subtask, replica: unknown): string {
    const { messages } = subtask;
    const sandbox = getSandboxInputs(subtask);
    const key = computeRequestKey(sandbox ? [messages, replica, this.#step, sandbox] : [messages, replica]);
    const occurrence = this.#occurrences?.increment(key);
    return occurrence ? computeRequestKey([key, occurrence]) : key;
  }
}

/** `runId` and `requestIndex` keep a new run or a repeated prompt from getting an earlier response of the manager model. */
export function computePlannerKey(job: string, runId: string, requestIndex: number, messages: Message[]): string {
  return computeRequestKey([job, runId, requestIndex, messages]);
}

/** The key of a node's request in a graph optimization. `nodeIdentity` and `salt` separate identical messages. */
export function computeGraphNodeKey(messages: Message[], nodeIdentity: unknown, salt: unknown): string {
  return computeRequestKey([messages, nodeIdentity, salt]);
}

/** The key of a request that scores a graph's output. */
export function computeScorerKey(subtask: Subtask): string {
  const { template, messages } = subtask;
  return computeRequestKey({ template, messages, scope: getScope(subtask), sandbox: getSandboxInputs(subtask) });
}

/**
 * A multimap from a hex key to numbers, in typed arrays. A slot takes 16 bytes, whereas a Map of strings takes 150 per
 * entry and is limited to 16.7 million entries. Only 64 bits of a key are kept, so a caller that must rule out
 * collisions compares the full key with the record that a value points to.
 */
export class KeyIndex {
  #keys = new Uint32Array(2 * 1024);
  /** Each value plus one, so that zero marks an empty slot. */
  #values = new Float64Array(1024);
  #size = 0;

  get size(): number {
    return this.#size;
  }

  /** The first slot from `start` that is empty or holds the key. */
  #findSlot(high: number, low: number, start: number): number {
    const mask = this.#values.length - 1;
    let slot = start & mask;
    while (this.#values[slot] && (this.#keys[2 * slot] !== high || this.#keys[2 * slot + 1] !== low)) {
      slot = (slot + 1) & mask;
    }
    return slot;
  }

  #insert(high: number, low: number, storedValue: number): void {
    if (this.#size * 4 >= this.#values.length * 3) this.#doubleCapacity();
    let slot = this.#findSlot(high, low, low);
    while (this.#values[slot]) slot = this.#findSlot(high, low, slot + 1);
    this.#keys[2 * slot] = high;
    this.#keys[2 * slot + 1] = low;
    this.#values[slot] = storedValue;
    this.#size++;
  }

  #doubleCapacity(): void {
    const [keys, values] = [this.#keys, this.#values];
    this.#keys = new Uint32Array(keys.length * 2);
    this.#values = new Float64Array(values.length * 2);
    this.#size = 0;
    values.forEach((value, slot) => value && this.#insert(keys[2 * slot]!, keys[2 * slot + 1]!, value));
  }

  add(key: string, value: number): void {
    this.#insert(parseUint32(key, 0), parseUint32(key, 8), value + 1);
  }

  /** Like `add`, for a key whose first 8 bytes are at `offset` of `bytes`. */
  addBytes(bytes: Buffer, offset: number, value: number): void {
    this.#insert(bytes.readUInt32BE(offset), bytes.readUInt32BE(offset + 4), value + 1);
  }

  get(key: string): number[] {
    const [high, low] = [parseUint32(key, 0), parseUint32(key, 8)];
    const values: number[] = [];
    for (let slot = this.#findSlot(high, low, low); this.#values[slot]; slot = this.#findSlot(high, low, slot + 1)) {
      values.push(this.#values[slot]! - 1);
    }
    return values;
  }

  /** Uses the index as a counter. Returns the count of `key` before the increment. */
  increment(key: string): number {
    const [high, low] = [parseUint32(key, 0), parseUint32(key, 8)];
    const slot = this.#findSlot(high, low, low);
    if (this.#values[slot]) return this.#values[slot]++;
    this.#insert(high, low, 1);
    return 0;
  }
}

function parseUint32(hexKey: string, offset: number): number {
  return parseInt(hexKey.slice(offset, offset + 8), 16);
}
