import { CompiledTemplate } from '../agents/compiled-template.ts';
import { truncateMiddle } from '../agents/context-window.ts';
import type { Subtask } from '../agents/subtask.ts';
import { ApwaError } from '../api/errors.ts';
import { subtaskTemplateSpec } from '../api/v1alpha1/template.ts';
import type { JsonSchema } from '../common/json.ts';
import { BYTES_PER_TOKEN } from '../common/text.ts';
import { computePlannerKey } from '../engine/cache/keys.ts';
import { PLANNER_STEP } from '../engine/usage-tracker.ts';
import { countMessageBytes, type Message, type ToolCall, type ToolDefinition } from '../llm/messages.ts';
import type { PlanBuilder } from './plan-builder.ts';
import { MAX_REQUEST_BYTES } from './truncate.ts';

// Reserved for what the client adds to a request: parameters, a schema, and a correction on a retry.
const RESERVED_BYTES = 12 * 1024;

const TRUNCATION_MARKER_BYTES = 64;

/** The schema's instructions are added after the user message has been sized, and can exceed the window. */
function truncateLastMessage(messages: Message[], maxBytes: number): Message[] {
  const excessBytes = countMessageBytes(messages) - maxBytes;
  if (excessBytes <= 0) return messages;
  const text = messages.at(-1)!.content as string;
  const content = truncateMiddle(text, Math.max(0, Buffer.byteLength(text) - excessBytes - TRUNCATION_MARKER_BYTES));
  return messages.with(-1, { role: 'user', content });
}

export interface PlannerTurn {
  content: string;
  toolCalls: ToolCall[];
  /** Sent back with the turn. A cached turn without them replays to the same messages, and so to the same keys. */
  providerFields?: Record<string, unknown>;
}

/**
 * Sends the planner's requests as ordinary subtasks: a worker executes them, the budget counts them, and their
 * responses are committed. An interrupted round therefore replays from its checkpoint without repeating a request.
 */
export class PlannerModelClient {
  requestCount: number;
  /** The maximum size of a request's messages and tool definitions, in bytes. */
  readonly maxRequestBytes: number;
  readonly #builder: PlanBuilder;
  readonly #toolTemplate: CompiledTemplate;

  constructor(builder: PlanBuilder, calls: number) {
    this.#builder = builder;
    this.requestCount = calls;
    this.#toolTemplate = this.#compileTemplate();
    this.maxRequestBytes = Math.min(
      MAX_REQUEST_BYTES - RESERVED_BYTES,
      this.#toolTemplate.maxPromptTokens * BYTES_PER_TOKEN,
    );
  }

  #compileTemplate(schema?: JsonSchema): CompiledTemplate {
    const { manager } = this.#builder.task;
    const template = subtaskTemplateSpec.parse({
      model: manager,
      system: '{{ system }}',
      prompt: '{{ user }}',
      retries: 2,
      output: { schema },
    });
    return new CompiledTemplate('manager', template, this.#builder.spec);
  }

  async #sendRequest(
    compiledTemplate: CompiledTemplate,
    messages: Message[],
    tools?: ToolDefinition[],
  ): Promise<unknown> {
    const { resolver, spec } = this.#builder;
    await resolver.prepare(compiledTemplate);
    // The key includes the run's id and the request's index, so a new run or a repeated request gets a new response.
    const key = computePlannerKey(spec.job, spec.id, this.requestCount++, messages);
    const { template, maxPromptTokens } = compiledTemplate;
    const subtask: Subtask = tools
      ? { kind: 'turn', template, messages, tools }
      : { kind: 'prompt', template, messages: truncateLastMessage(messages, maxPromptTokens * BYTES_PER_TOKEN) };
    const result = await resolver.resolve({
      template: compiledTemplate,
      step: PLANNER_STEP,
      rank: 0,
      key,
      subtask,
      bytes: countMessageBytes(messages),
    });
    if ('failure' in result)
      throw new ApwaError('ManagerCallFailed', `${result.failure.reason}: ${result.failure.message}`);
    return JSON.parse(result.text);
  }

  requestTurn(messages: Message[], tools: ToolDefinition[]): Promise<PlannerTurn> {
    return this.#sendRequest(this.#toolTemplate, messages, tools) as Promise<PlannerTurn>;
  }

  requestObject<T>(schema: JsonSchema, system: string, user: string): Promise<T> {
    const compiledTemplate = this.#compileTemplate(schema);
    return this.#sendRequest(compiledTemplate, compiledTemplate.renderSubtask({ system, user }).messages) as Promise<T>;
  }
}
