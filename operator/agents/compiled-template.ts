import { ValidationError } from '../api/errors.ts';
import type { RunSpec } from '../api/internal/run.ts';
import { parseDurationMs } from '../api/v1alpha1/fields.ts';
import type { Workflow } from '../api/v1alpha1/graph.ts';
import type { ModelSpec, Pricing } from '../api/v1alpha1/model.ts';
import { type SubtaskTemplateSpec, usesTools } from '../api/v1alpha1/template.ts';
import type { Row } from '../common/json.ts';
import { FALLBACK_RETRY_AFTER_MS } from '../limits/circuit-breaker.ts';
import { isEmbeddingModel, getMaxPromptTokens, type Message } from '../llm/messages.ts';
import type { RetryPolicy } from '../llm/retry.ts';
import { listAttachments } from './attachments.ts';
import { checkEmbeddingTemplate } from './embedding.ts';
import { renderExamples } from './examples.ts';
import { Prompt } from './liquid/prompt.ts';
import { OutputValidator } from './output-validator.ts';
import { mergeParameters } from './parameters.ts';
import type { Subtask } from './subtask.ts';
import { ToolInputs } from './tools/tool-inputs.ts';
import { listWorkflowModels } from './workflow/workflow.ts';

/** The parts of a template that compile without its Model. */
interface TemplateParts {
  toolInputs: ToolInputs;
  validator: OutputValidator;
  system: Prompt | undefined;
  prompt: Prompt;
  prompts: Prompt[];
  exampleMessages: Message[];
}

function compileParts(template: SubtaskTemplateSpec, sourceLocation: string): TemplateParts {
  const toolInputs = new ToolInputs(template, sourceLocation);
  const validator = new OutputValidator(template.output, sourceLocation);
  const system = template.system ? new Prompt(template.system, `${sourceLocation} system`) : undefined;
  const prompt = new Prompt(template.prompt ?? '', `${sourceLocation} prompt`);
  const prompts = [...(system ? [system] : []), prompt, ...toolInputs.prompts];
  const exampleMessages = renderExamples(template.examples ?? [], prompt, validator, sourceLocation);
  const repeatedModel = template.fallbackModels?.find(
    (model, index, models) => model === template.model || models.indexOf(model) < index,
  );
  if (repeatedModel)
    throw new ValidationError(
      'InvalidTemplate',
      `${sourceLocation} names Model "${repeatedModel}" twice in model and fallbackModels.`,
    );
  return { toolInputs, validator, system, prompt, prompts, exampleMessages };
}

/** Throws a ValidationError for any error that can be found without the template's Model or input table. */
export function validateTemplate(template: SubtaskTemplateSpec, sourceLocation: string): void {
  const { prompts, validator } = compileParts(template, sourceLocation);
  for (const prompt of prompts) prompt.listRowFields();
  validator.getInstructions();
}

/** A SubtaskTemplate bound to its Model. It renders rows as subtasks, and validates their outputs. */
export class CompiledTemplate {
  readonly template: SubtaskTemplateSpec;
  readonly sourceLocation: string;
  /** The name of the template's Model, or of its WorkflowGraph's default Model. Undefined if it only calls a tool. */
  readonly model: string | undefined;
  /** With the template's `parameters` merged in. */
  readonly modelSpec: ModelSpec | undefined;
  /** Every Model that a subtask sends requests to, except those of helpers and fallbacks. */
  readonly modelSpecs: ModelSpec[];
  readonly workflow: Workflow | undefined;
  readonly validator: OutputValidator;
  readonly retryPolicy: RetryPolicy;
  readonly prompts: Prompt[];
  /** Whether identical requests get the same response, so that one request serves them all. */
  readonly isDeterministic: boolean;
  /** The context window minus the tokens reserved for output. */
  readonly maxPromptTokens: number;
  readonly usesTools: boolean;
  /** Whether its output is a vector. */
  readonly isEmbedding: boolean;
  readonly exampleMessages: Message[];
  /** The constant text before the user prompt's first Liquid tag. */
  readonly promptOpening: string;
  /** This template on the first of its fallbackModels, with the others as its own. */
  readonly fallback: CompiledTemplate | undefined;
  /** This template, followed by its fallbacks. */
  readonly chain: CompiledTemplate[];
  /** The largest `maxPromptTokens` in `chain`. */
  readonly maxChainPromptTokens: number;
  readonly #name: string | undefined;
  readonly #resources: Pick<RunSpec, 'models' | 'workflows'>;
  readonly #templatesByModel = new Map<string, CompiledTemplate>();
  readonly #parts: TemplateParts;
  readonly #instructions: string | undefined;
  readonly #assertionVariables: string[];
  /** Most system prompts are the same for every row, and thousands of rows are queued at once, so they share one copy. */
  #lastSystem: { renderedText: string | undefined; message: Message | undefined } | undefined;

  /** `name` is undefined in an executor, because a subtask does not carry its template's name. */
  constructor(
    name: string | undefined,
    template: SubtaskTemplateSpec,
    { models, workflows }: Pick<RunSpec, 'models' | 'workflows'>,
  ) {
    const workflow = template.workflowGraph ? workflows![template.workflowGraph] : undefined;
    this.#name = name;
    this.#resources = { models, workflows };
    this.template = template;
    this.sourceLocation = name === undefined ? 'The template' : `SubtaskTemplate "${name}"`;
    this.workflow = workflow;
    this.model = template.tool ? undefined : (workflow?.model ?? template.model);
    this.modelSpec = this.model === undefined ? undefined : mergeParameters(models[this.model]!, template.parameters);
    this.modelSpecs = workflow
      ? listWorkflowModels(workflow).map((modelName) => models[modelName]!)
      : [this.modelSpec ?? []].flat();
    this.usesTools = usesTools(template);
    checkEmbeddingTemplate(template, models, this.sourceLocation);
    this.isEmbedding = !workflow && this.modelSpecs.some(isEmbeddingModel);
    this.retryPolicy = {
      retries: template.retries,
      timeoutMs: parseDurationMs(template.timeout),
      maxRetryAfterMs: template.fallbackModels?.length ? FALLBACK_RETRY_AFTER_MS : undefined,
    };
    const { toolInputs, validator, prompts } = (this.#parts = compileParts(template, this.sourceLocation));
    this.validator = validator;
    this.prompts = prompts;
    this.promptOpening = (template.prompt ?? '').split(/\{[{%]/, 1)[0]!.trimEnd();
    this.exampleMessages = this.#parts.exampleMessages;
    // In a workflow, only the exit node gets the output instructions.
    this.#instructions =
      workflow || template.tool
        ? undefined
        : [toolInputs.instructions, validator.getInstructions()].filter(Boolean).join('\n\n') || undefined;
    this.#assertionVariables = validator.assertions
      .flatMap(({ condition }) => condition.variableNames)
      .filter((variableName) => variableName !== 'output');
    this.isDeterministic =
      this.isEmbedding || (!this.usesTools && this.modelSpecs.every(({ parameters }) => parameters?.temperature === 0));

    this.maxPromptTokens = this.modelSpec ? getMaxPromptTokens(this.modelSpec) : Infinity;
    if (this.maxPromptTokens <= 0) {
      // The manager model can receive this text, so it is part of cache keys.
      throw new ValidationError(
        'InvalidModel',
        `Model "${this.model}": max_tokens leaves no room in contextWindow for a prompt.`,
      );
    }

    const [fallbackModel, ...fallbackModels] = template.fallbackModels ?? [];
    this.fallback = fallbackModel === undefined ? undefined : this.derive({ model: fallbackModel, fallbackModels });
    this.chain = [this, ...(this.fallback?.chain ?? [])];
    this.maxChainPromptTokens = Math.max(...this.chain.map(({ maxPromptTokens }) => maxPromptTokens));
  }

  /** Compiles a copy with `changes`. Executors keep state for each template, so derive once and not for each row. */
  derive(changes: Partial<SubtaskTemplateSpec>): CompiledTemplate {
    return new CompiledTemplate(this.#name, { ...this.template, ...changes }, this.#resources);
  }

  /** This template on `model` alone, without fallbacks. It renders the same messages, so request keys carry over. */
  withModel(model: string): CompiledTemplate {
    if (model === this.model && !this.fallback) return this;
    return this.#templatesByModel.getOrInsertComputed(model, () => this.derive({ model, fallbackModels: undefined }));
  }

  /** The prices of any Model of the run. */
  getPricing(model: string | undefined): Pricing | undefined {
    return model === undefined ? undefined : this.#resources.models[model]?.pricing;
  }

  /** Every variable that the prompts, assertions and attachments read from a row. */
  listVariableNames(): string[] {
    return [
      ...this.prompts.flatMap(({ variableNames }) => variableNames),
      ...this.#assertionVariables,
      ...(this.template.attachments ?? []),
    ];
  }

  #renderSystemMessage(row: Row): Message | undefined {
    const renderedText = this.#parts.system?.render(row);
    if (!this.#lastSystem || renderedText !== this.#lastSystem.renderedText) {
      const content = [renderedText, this.#instructions].filter(Boolean).join('\n\n');
      this.#lastSystem = { renderedText, message: content ? { role: 'system', content } : undefined };
    }
    return this.#lastSystem.message;
  }

  renderSubtask(row: Row): Subtask {
    const { template } = this;
    const { toolInputs, prompt } = this.#parts;
    const system = this.#renderSystemMessage(row);
    const renderArguments = toolInputs.arguments;
    const content = renderArguments ? JSON.stringify(renderArguments(row)) : prompt.render(row);
    const images = template.attachments && listAttachments(row, template.attachments);
    const user: Message = images?.length ? { role: 'user', content, images } : { role: 'user', content };
    const messages = system ? [system, ...this.exampleMessages, user] : [...this.exampleMessages, user];
    const scope = this.#assertionVariables.length
      ? Object.fromEntries(this.#assertionVariables.map((name) => [name, row[name] ?? null]))
      : undefined;
    if (!this.usesTools) return { kind: this.workflow ? 'workflow' : 'prompt', template, messages, scope };
    return { kind: template.tool ? 'toolCall' : 'agent', template, messages, scope, sandbox: toolInputs.render(row) };
  }
}
