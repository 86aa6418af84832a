import { z } from 'zod';
import { ApwaError, type ErrorInfo, getPublicErrorInfo } from '../../api/errors.ts';
import type { SubtaskRecord, TranscriptEntry } from '../../api/internal/sandbox.ts';
import type { Capabilities, ToolSpec } from '../../api/v1alpha1/capability.ts';
import { parseDurationMs } from '../../api/v1alpha1/fields.ts';
import {
  DEFAULT_MAX_TURNS,
  DEFAULT_TOOL_OUTPUT_BYTES,
  type Helper,
  listCapabilities,
} from '../../api/v1alpha1/template.ts';
import { parseExact, type Row } from '../../common/json.ts';
import { MAX_DETAIL_LENGTH } from '../../llm/errors.ts';
import type { LanguageModel } from '../../llm/language-model.ts';
import type { Message, ToolCall, ToolDefinition } from '../../llm/messages.ts';
import type { RetryingModelClient } from '../../llm/retry.ts';
import { subtaskKeys } from '../../store/keys.ts';
import { serializeRecord } from '../../store/record.ts';
import { type Agent, createPlainAgent, runAgent } from '../agent-loop.ts';
import { truncateMiddle } from '../context-window.ts';
import { TurnStatistics } from '../conversation-cache.ts';
import type { OutputValidator, ValidationFailure } from '../output-validator.ts';
import type { SandboxSubtask } from '../subtask.ts';
import {
  isSandboxLost,
  type SandboxClaim,
  SandboxFailure,
  type SandboxHost,
  SandboxSession,
} from './sandbox-session.ts';

const MAX_TOOL_NAME_LENGTH = 60;
const toolArgumentsSchema = z.record(z.string(), z.unknown());

interface Tool extends ToolSpec {
  run(args: Record<string, unknown>): Promise<string>;
}

function createHelperTool({ name, description }: Helper, runHelper: (request: string) => Promise<string>): Tool {
  const request = { type: 'string', description: 'All that it needs to know. It sees nothing of your conversation.' };
  return {
    name: `ask_${name}`,
    description,
    inputSchema: { type: 'object', required: ['request'], properties: { request } },
    run: async (args) => (typeof args.request === 'string' ? runHelper(args.request) : 'Error: request must be text.'),
  };
}

/** The tools of one agent, under names that are distinct and that every endpoint accepts. */
export class ToolRegistry {
  readonly definitions: ToolDefinition[] = [];
  readonly #tools = new Map<string, Tool>();
  readonly #maxBytes: number;

  constructor(tools: Tool[], maxBytes: number) {
    this.#maxBytes = maxBytes;
    for (const tool of tools) {
      const baseName = tool.name.replace(/[^\w-]/g, '_').slice(0, MAX_TOOL_NAME_LENGTH);
      let name = baseName;
      for (let suffix = 2; this.#tools.has(name); suffix++) name = `${baseName}_${suffix}`;
      this.#tools.set(name, tool);
      const { $schema: _, ...parameters } = tool.inputSchema;
      this.definitions.push({ type: 'function', function: { name, description: tool.description, parameters } });
    }
  }

  /** Returns an invalid call's error as the result, so that the model can correct the call. */
  async callTool({ name, arguments: text }: ToolCall['function']): Promise<string> {
    const tool = this.#tools.get(name);
    if (!tool) return `Error: there is no such tool. There are: ${[...this.#tools.keys()].join(', ')}.`;
    let args: Record<string, unknown>;
    try {
      args = toolArgumentsSchema.parse(JSON.parse(text || '{}'));
    } catch {
      return 'Error: the arguments are not a JSON object.';
    }
    return truncateMiddle(await tool.run(args), this.#maxBytes) || '(no output)';
  }
}

// Evictions do not count against `retries`, but each repeats all model requests, so they have their own limit.
const MAX_EVICTIONS = 10;
const MAX_TRANSCRIPT_ENTRY_BYTES = 65_536;
const NO_SANDBOXES: SandboxClaim = {
  sandboxes: [],
  get ended() {
    return new Promise<never>(() => {});
  },
  release() {},
};

/** By a template for its leader, and by a helper's spec for that helper. */
const turnStatistics = new WeakMap<object, TurnStatistics>();

export interface ToolSubtaskOptions {
  /** Undefined in a local run, which supports helpers but no capabilities. */
  host: SandboxHost | undefined;
  capabilities: Capabilities;
  languageModels: Map<string, LanguageModel>;
  validator: OutputValidator;
  client: RetryingModelClient;
}

/**
 * Runs a subtask with tools, from claiming sandboxes to storing the transcript. Helpers share its client and
 * sandboxes.
 */
export class ToolSubtask {
  readonly #subtask: SandboxSubtask;
  readonly #options: ToolSubtaskOptions;
  readonly #transcript: TranscriptEntry[] = [];
  #artifacts = new Map<string, Buffer>();

  constructor(subtask: SandboxSubtask, options: ToolSubtaskOptions) {
    this.#subtask = subtask;
    this.#options = options;
  }

  /** Stores the record before returning the output, so that a committed output always has its artifacts. */
  async run(): Promise<string> {
    let text: string;
    try {
      text = await this.#runAttempts();
    } catch (error) {
      await this.#storeRecord(getPublicErrorInfo(error));
      throw error;
    }
    await this.#storeRecord();
    return text;
  }

  async #runAttempts(): Promise<string> {
    const { template, sandbox } = this.#subtask;
    const { host, capabilities, client } = this.#options;
    const capabilityNames = listCapabilities(template);
    for (let evictionCount = 0; ;) {
      const claim = capabilityNames.length ? await host!.claim(capabilityNames) : NO_SANDBOXES;
      const session = new SandboxSession(claim, parseDurationMs(template.timeout));
      try {
        await session.open((name) => capabilities[name]!.spec, sandbox.inputs);
        return await (this.#subtask.kind === 'toolCall' ? this.#callTool(session) : this.#runLeader(session));
      } catch (error) {
        if (!(error instanceof SandboxFailure)) throw error;
        if (isSandboxLost(error) ? ++evictionCount >= MAX_EVICTIONS : !client.consumeRetry()) throw error;
        this.#logTranscript('apwa', 'note', `${error.reason}. Starting again in fresh sandboxes.`);
      } finally {
        session.close();
      }
    }
  }

  #logTranscript(agent: string, kind: TranscriptEntry['kind'], text: string): void {
    this.#transcript.push({ agent, kind, text: truncateMiddle(text, MAX_TRANSCRIPT_ENTRY_BYTES) });
  }

  async #collectArtifacts(session: SandboxSession): Promise<ValidationFailure | undefined> {
    const result = await session.collectArtifacts(this.#subtask.template.files);
    if (!(result instanceof Map)) return result;
    this.#artifacts = result;
    return undefined;
  }

  /** Runs a template that has a tool and no model. A result that fails validation is not retried. */
  async #callTool(session: SandboxSession): Promise<string> {
    const { template, messages, scope } = this.#subtask;
    const { validator } = this.#options;
    const { capability, name } = template.tool!;
    const args = messages[0]!.content as string;
    this.#logTranscript('apwa', 'call', `${name} ${args}`);
    const result = await session.callTool(capability, name, parseExact(args) as Row);
    this.#logTranscript('apwa', 'result', result.text);
    const text = (validator.schema && result.structured) || result.text;
    const failure: ErrorInfo | undefined = result.failed
      ? { reason: 'ToolFailed', message: 'The tool reported an error.' }
      : (validator.validate(text, scope) ?? (await this.#collectArtifacts(session)));
    if (failure) throw new ApwaError(failure.reason, failure.message, text.slice(0, MAX_DETAIL_LENGTH));
    return text;
  }

  #createAgent(
    session: SandboxSession,
    name: string,
    agentSpec: Pick<Helper, 'model' | 'capabilities'>,
    helpers: Tool[],
  ): Agent {
    const { template } = this.#subtask;
    const { capabilities, languageModels } = this.#options;
    const model = agentSpec.model ?? template.model!;
    const tools = [...new Set(agentSpec.capabilities)].flatMap((capability) =>
      capabilities[capability]!.tools.map((tool) => ({
        ...tool,
        run: async (args: Record<string, unknown>) => {
          const { text, failed } = await session.callTool(capability, tool.name, args);
          return failed ? `Error: ${text}` : text;
        },
      })),
    );
    const allTools = [...helpers, ...tools];
    const maxBytes = template.maxToolOutputBytes ?? DEFAULT_TOOL_OUTPUT_BYTES;
    return {
      ...createPlainAgent(model, languageModels.get(model)!),
      toolRegistry: allTools.length ? new ToolRegistry(allTools, maxBytes) : undefined,
      turnStatistics: turnStatistics.getOrInsertComputed(agentSpec, () => new TurnStatistics()),
      maxTurns: template.maxTurns ?? DEFAULT_MAX_TURNS,
      logTranscript: (kind, text) => this.#logTranscript(name, kind, text),
    };
  }

  #runAgent(agent: Agent, messages: Message[]): Promise<string> {
    for (const { content } of messages) agent.logTranscript!('prompt', content as string);
    return runAgent(agent, messages, this.#options.client);
  }

  #runLeader(session: SandboxSession): Promise<string> {
    const { template, messages, scope } = this.#subtask;
    const { validator } = this.#options;
    const helpers = (template.helpers ?? []).map((helper) =>
      createHelperTool(helper, (text) => this.#runHelper(session, helper, text)),
    );
    // No response_format: many servers would then force JSON where a tool call belongs. The prompt states the schema.
    const leader: Agent = {
      ...this.#createAgent(session, 'leader', template, helpers),
      extractOutput: (text) => validator.extractOutput(text),
      validateOutput: (text) => validator.validate(text, scope),
      cacheMarks: this.#subtask.cacheMarks,
      checkArtifacts: () => this.#collectArtifacts(session),
    };
    return this.#runAgent(leader, messages);
  }

  /** Runs one request in a new conversation. A helper cannot call other helpers. */
  async #runHelper(session: SandboxSession, helper: Helper, request: string): Promise<string> {
    const system: Message[] = helper.system ? [{ role: 'system', content: helper.system }] : [];
    try {
      const agent = this.#createAgent(session, helper.name, helper, []);
      return await this.#runAgent(agent, [...system, { role: 'user', content: request }]);
    } catch (error) {
      const { reason } = getPublicErrorInfo(error);
      if (reason === 'PromptTooLong') return "Error: the request does not fit the helper's context window. Shorten it.";
      if (reason !== 'TooManyTurns') throw error;
      return 'Error: the helper ran out of turns. Ask it for less at a time.';
    }
  }

  async #storeRecord(failure?: SubtaskRecord['failure']): Promise<void> {
    const { row, record: recordLocation } = this.#subtask.sandbox;
    const { host } = this.#options;
    if (!host) return;
    const { step, id } = recordLocation!;
    await Promise.all(
      [...this.#artifacts.values()].map((data, index) => host.storeFile(subtaskKeys.artifact(id, index), data)),
    );
    const artifacts = [...this.#artifacts.keys()];
    const record: SubtaskRecord = { version: 1, step, row, transcript: this.#transcript, artifacts, failure };
    await host.storeFile(subtaskKeys.record(id), serializeRecord(record));
  }
}
