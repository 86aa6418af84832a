import { ApwaError, type ErrorInfo, getPublicErrorInfo } from '../api/errors.ts';
import type { RunSpec } from '../api/internal/run.ts';
import type { Capabilities } from '../api/v1alpha1/capability.ts';
import type { ModelSpec } from '../api/v1alpha1/model.ts';
import type { SubtaskTemplateSpec } from '../api/v1alpha1/template.ts';
import type { Row } from '../common/json.ts';
import { createLanguageModel, type LanguageModel, type ReadKey } from '../llm/language-model.ts';
import type { Message, Tokens, ToolDefinition } from '../llm/messages.ts';
import type { RequestLimiter } from '../llm/request-limiter.ts';
import { RetryingModelClient } from '../llm/retry.ts';
import { type Agent, runAgent, runSingleTurn } from './agent-loop.ts';
import { type ReadImage, withImageLoading } from './attachments.ts';
import { CompiledTemplate } from './compiled-template.ts';
import type { CacheMarks } from './conversation-cache.ts';
import { requestEmbeddings } from './embedding.ts';
import { createPackAgent, getPackTemplate, type Pack } from './pack.ts';
import type { SandboxHost } from './tools/sandbox-session.ts';
import type { SandboxInputs } from './tools/tool-inputs.ts';
import { runWorkflow } from './workflow/runner.ts';

interface SubtaskBase {
  template: SubtaskTemplateSpec;
  messages: Message[];
  /** Set by the scheduler if other subtasks start with the same text. */
  cacheMarks?: CacheMarks;
}

interface ValidatedSubtask extends SubtaskBase {
  /** The cells that the template's assertions read. */
  scope?: Row;
}

/** One prompt to one Model, repeated with a correction while the output is invalid. */
export interface PromptSubtask extends ValidatedSubtask {
  kind: 'prompt';
  /** A cached output that fails an assertion. It is corrected, because the same prompt may produce it again. */
  rejectedOutput?: string;
  /** Set if the last message holds several rows. The output is then not validated. */
  pack?: Pack;
}

/** One query to the template's WorkflowGraph. */
export interface WorkflowSubtask extends ValidatedSubtask {
  kind: 'workflow';
}

/** One turn of a conversation whose caller runs `tools`. The output is JSON of the turn's content and toolCalls. */
export interface TurnSubtask extends SubtaskBase {
  kind: 'turn';
  tools: ToolDefinition[];
}

/** An agent with capabilities or helpers, or one tool call with no Model, whose only message holds its arguments. */
export interface SandboxSubtask extends ValidatedSubtask {
  kind: 'agent' | 'toolCall';
  sandbox: SandboxInputs;
}

/** Everything that a worker needs to run one subtask. */
export type Subtask = PromptSubtask | WorkflowSubtask | TurnSubtask | SandboxSubtask;

export function getSandboxInputs(subtask: Subtask): SandboxInputs | undefined {
  return subtask.kind === 'agent' || subtask.kind === 'toolCall' ? subtask.sandbox : undefined;
}

/** The cells that the subtask's assertions read. */
export function getScope(subtask: Subtask): Row | undefined {
  return subtask.kind === 'turn' ? undefined : subtask.scope;
}

export interface SubtaskOutput {
  text: string;
  tokens: Tokens;
  /** Set if the output is one row's part of a pack: the `rowsPerRequest` of its step. */
  rowsPerRequest?: number;
  /** The number of rows that its pack had. */
  packRowCount?: number;
}

export interface SubtaskFailure extends ErrorInfo {
  detail?: string;
  /** The prompt, and the id of the transcript. Like `detail`, they are written only to the store. */
  prompt?: string;
  subtask?: string;
}

export type SubtaskOutcome = (SubtaskOutput | { failure: SubtaskFailure; tokens?: Tokens }) & {
  retried?: number;
  ms?: number;
};

export function toSubtaskFailure(error: unknown): SubtaskFailure {
  return { ...getPublicErrorInfo(error), detail: error instanceof ApwaError ? error.detail : String(error) };
}

/** Runs subtasks in this process or in worker pods. `execute` never rejects: a failure is an outcome. */
export interface Executor {
  execute(subtask: Subtask, limiter: RequestLimiter): Promise<SubtaskOutcome>;
}

/** The state that all subtasks of a template share. */
interface TemplateState {
  compiled: CompiledTemplate;
  agent: Agent;
  /** The run's Models, with the template's `parameters` applied to its own Model. */
  languageModels: Map<string, LanguageModel>;
}

/** The executor that sends a subtask's requests from this process. */
export class SubtaskRunner implements Executor {
  readonly #languageModels: Map<string, LanguageModel>;
  /** By the JSON of a Model's name and a template's `parameters`. */
  readonly #parameterizedModels = new Map<string, LanguageModel>();
  readonly #readKey: ReadKey;
  readonly #readImage: ReadImage | undefined;
  readonly #spec: Pick<RunSpec, 'models' | 'workflows'>;
  readonly #capabilities: Capabilities;
  readonly #host: SandboxHost | undefined;
  readonly #templateStates = new WeakMap<SubtaskTemplateSpec, TemplateState>();

  constructor(
    spec: Pick<RunSpec, 'models' | 'workflows' | 'capabilities'>,
    readKey: ReadKey,
    host?: SandboxHost,
    readImage?: ReadImage,
  ) {
    this.#capabilities = spec.capabilities ?? {};
    this.#host = host;
    this.#spec = spec;
    this.#readKey = readKey;
    this.#readImage = readImage;
    this.#languageModels = new Map(
      Object.entries(spec.models).map(([name, model]) => [name, this.#createLanguageModel(model)]),
    );
  }

  #createLanguageModel(spec: ModelSpec): LanguageModel {
    const languageModel = createLanguageModel(spec, this.#readKey);
    return this.#readImage ? withImageLoading(languageModel, this.#readImage) : languageModel;
  }

  #getLanguageModels({ template: { parameters }, model, modelSpec }: CompiledTemplate): Map<string, LanguageModel> {
    if (!parameters) return this.#languageModels;
    const languageModel = this.#parameterizedModels.getOrInsertComputed(JSON.stringify([model, parameters]), () =>
      this.#createLanguageModel(modelSpec!),
    );
    return new Map(this.#languageModels).set(model!, languageModel);
  }

  #createTemplateState(template: SubtaskTemplateSpec): TemplateState {
    const compiled = new CompiledTemplate(undefined, template, this.#spec);
    const { validator } = compiled;
    // Only subtasks without tools use `agent`, and they always have a Model.
    const model = compiled.model!;
    const languageModels = this.#getLanguageModels(compiled);
    const agent = {
      model,
      languageModel: languageModels.get(model)!,
      schema: validator.schema?.json,
      extractOutput: (text: string) => validator.extractOutput(text),
      validateOutput: (text: string) => validator.validate(text, undefined),
    };
    const state = { compiled, agent, languageModels };
    this.#templateStates.set(template, state);
    return state;
  }

  #getTemplateState(template: SubtaskTemplateSpec): TemplateState {
    return this.#templateStates.get(template) ?? this.#createTemplateState(template);
  }

  /** With a client in place of a limiter, that client supplies the responses. */
  async execute(subtask: Subtask, source: RequestLimiter | RetryingModelClient): Promise<SubtaskOutcome> {
    const state = this.#getTemplateState(subtask.template);
    const client =
      source instanceof RetryingModelClient ? source : new RetryingModelClient(source, state.compiled.retryPolicy);
    try {
      const text = await this.#runSubtask(subtask, state, client);
      return { text, tokens: client.tokens, retried: client.retryCount, ms: Math.round(client.elapsedMs) };
    } catch (error) {
      return { failure: toSubtaskFailure(error), tokens: client.tokens, retried: client.retryCount };
    }
  }

  #runSubtask(subtask: Subtask, state: TemplateState, client: RetryingModelClient): Promise<string> {
    const { validator, workflow } = state.compiled;
    const scope = getScope(subtask);
    const { cacheMarks } = subtask;
    const agent =
      scope || cacheMarks
        ? { ...state.agent, cacheMarks, validateOutput: (text: string) => validator.validate(text, scope) }
        : state.agent;
    switch (subtask.kind) {
      case 'prompt': {
        if (state.compiled.isEmbedding) return requestEmbeddings(agent, subtask, client);
        if (!subtask.pack) return runAgent(agent, subtask.messages, client, subtask.rejectedOutput);
        const packState = this.#getTemplateState(getPackTemplate(state.compiled).template);
        return runAgent(
          { ...createPackAgent(packState.agent, validator, subtask.pack), cacheMarks },
          subtask.messages,
          client,
        );
      }
      case 'turn':
        return runSingleTurn(agent, subtask.messages, subtask.tools, client);
      case 'workflow': {
        const exitAgent = { ...agent, instructions: validator.getInstructions() };
        return runWorkflow(workflow!, this.#languageModels, exitAgent, subtask.messages, client);
      }
      case 'agent':
      case 'toolCall':
        return this.#runWithTools(subtask, state, client);
    }
  }

  /** Imports the tool code on demand, so that jobs without tools do not load the MCP SDK. */
  async #runWithTools(
    subtask: SandboxSubtask,
    { compiled: { validator }, languageModels }: TemplateState,
    client: RetryingModelClient,
  ): Promise<string> {
    const { ToolSubtask } = await import('./tools/tool-subtask.ts');
    const options = {
      host: this.#host,
      capabilities: this.#capabilities,
      languageModels,
      validator,
      client,
    };
    return new ToolSubtask(subtask, options).run();
  }

  close(): void {
    for (const model of [...this.#languageModels.values(), ...this.#parameterizedModels.values()]) model.close();
  }
}
