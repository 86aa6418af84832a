import { createPlainAgent, runAgent } from '../agents/agent-loop.ts';
import { ContextWindow, createPromptTooLongError } from '../agents/context-window.ts';
import { type WorkflowQuery, WorkflowRunner } from '../agents/workflow/runner.ts';
import { ApwaError } from '../api/errors.ts';
import { parseDurationMs } from '../api/v1alpha1/fields.ts';
import type { Workflow } from '../api/v1alpha1/graph.ts';
import type { ModelSpec } from '../api/v1alpha1/model.ts';
import { RunLimiter } from '../limits/run-limiter.ts';
import { createLanguageModel, type LanguageModel, type ReadKey } from '../llm/language-model.ts';
import type { Completion, Tokens } from '../llm/messages.ts';
import { ReasoningStreamFilter, stripReasoning } from '../llm/reasoning.ts';
import { RetryingModelClient } from '../llm/retry.ts';

export interface GraphRequest {
  query: WorkflowQuery;
  stream: boolean;
  streamUsage: boolean;
  /** The client's settings, which apply to the exit node only. */
  maxOutputTokens?: number;
  parameters: Record<string, unknown>;
}

export interface GraphResponse {
  text: string;
  truncated: boolean;
  /** Summed over all nodes' requests. */
  tokens: Tokens;
}

/** Runs one workflow for each request, within its Models' limits. Nothing is stored or reused. */
export class GraphService {
  readonly limiter: RunLimiter;
  readonly #workflow: Workflow;
  readonly #runner: WorkflowRunner;
  readonly #languageModels: Map<string, LanguageModel>;
  /** By Model: whether any of its responses had inline reasoning. Unset until one is complete. */
  readonly #hasInlineReasoning = new Map<string, boolean>();

  constructor(workflow: Workflow, models: Record<string, ModelSpec>, readKey: ReadKey) {
    this.#workflow = workflow;
    this.#runner = new WorkflowRunner(workflow);
    this.#languageModels = new Map(
      Object.entries(models).map(([name, model]) => [name, createLanguageModel(model, readKey)]),
    );
    this.limiter = new RunLimiter({ models });
  }

  async complete(
    { query, maxOutputTokens, parameters }: GraphRequest,
    signal: AbortSignal,
    onText?: (text: string) => void,
  ): Promise<GraphResponse> {
    const policy = {
      retries: this.#workflow.retries,
      timeoutMs: parseDurationMs(this.#workflow.timeout),
      clientSignal: signal,
    };
    const clients: RetryingModelClient[] = [];
    let truncated = false;
    const text = await this.#runner.run(query, async (model, messages, isExit) => {
      const client = new RetryingModelClient(this.limiter, policy);
      const languageModel = this.#languageModels.get(model)!;
      clients.push(client);
      const onCompletion = this.#recordReasoning.bind(this, model);
      if (!isExit) return runAgent({ ...createPlainAgent(model, languageModel), onCompletion }, messages, client);
      if (!new ContextWindow(languageModel.spec, undefined, maxOutputTokens).fit(messages))
        throw createPromptTooLongError(model);
      const filter =
        onText && new ReasoningStreamFilter(messages, this.#hasInlineReasoning.get(model) === false, onText);
      const completion = await client.complete(model, languageModel, {
        messages,
        maxOutputTokens,
        parameters,
        onText: filter?.write.bind(filter),
      });
      // As in OpenAI's API, a response that reaches the token limit is returned and marked as truncated.
      truncated = completion.truncated;
      let output = stripReasoning(completion.text, messages);
      onCompletion(completion, output);
      // The response was truncated before the closing delimiter, so all of it is reasoning.
      if (truncated && output === completion.text && this.#hasInlineReasoning.get(model)) output = '';
      if (!output && !truncated) throw new ApwaError('EmptyAnswer', "The exit node's output is empty.");
      filter?.end(output);
      return output;
    });
    const sumTokens = (kind: 'input' | 'output' | 'cached'): number =>
      clients.reduce((total, { tokens }) => total + (tokens[kind] ?? 0), 0);
    return {
      text,
      truncated,
      tokens: { input: sumTokens('input'), output: sumTokens('output'), cached: sumTokens('cached') },
    };
  }

  #recordReasoning(model: string, { text, truncated }: Completion, output: string): void {
    if (output !== text) this.#hasInlineReasoning.set(model, true);
    else if (!truncated) this.#hasInlineReasoning.getOrInsert(model, false);
  }

  close(): void {
    this.limiter.close();
    for (const languageModel of this.#languageModels.values()) languageModel.close();
  }
}
