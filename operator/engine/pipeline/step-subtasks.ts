import type { CompiledTemplate } from '../../agents/compiled-template.ts';
import { getSandboxInputs, type SubtaskFailure, toSubtaskFailure } from '../../agents/subtask.ts';
import { ApwaError } from '../../api/errors.ts';
import type { Step } from '../../api/v1alpha1/job.ts';
import { SPLIT_ADVICE } from '../../api/v1alpha1/split.ts';
import type { StepModels, Usage } from '../../api/v1alpha1/status.ts';
import type { Column } from '../../api/v1alpha1/table.ts';
import type { Row } from '../../common/json.ts';
import { BYTES_PER_TOKEN } from '../../common/text.ts';
import { addTokens, createEmptyUsage } from '../../limits/budget.ts';
import { countMessageBytes } from '../../llm/messages.ts';
import { createRowTooLargeError } from '../../tables/limits.ts';
import { createRowSizeCheck } from '../../tables/writer.ts';
import { StepKeyGenerator } from '../cache/keys.ts';
import { checkRowsPerRequest } from '../packing/pack-size.ts';
import type { ResolveRequest, SubtaskResult } from '../resolver.ts';
import { countFailure, type FailureCounts } from './error-rows.ts';
import { createEmptyCounts, type PipelineContext, type PipelineNode } from './node.ts';
import { OutputMapper } from './output-mapper.ts';

const MAX_ERROR_PROMPT_LENGTH = 8000;
export const MAX_PROMPT_BYTES = 16 * 1024 * 1024;

const INPUTS_TOO_LARGE: SubtaskFailure = {
  reason: 'InputsTooLarge',
  message: `The prompt and files.inputs hold over ${MAX_PROMPT_BYTES >> 20} MiB. ${SPLIT_ADVICE}`,
};

export interface StepSetup {
  step: Step;
  template: CompiledTemplate;
  /** Set if a tree combines its parts with another template. */
  combineTemplate?: CompiledTemplate;
  input: PipelineNode;
  rank: number;
  context: PipelineContext;
}

export type RowsOrFailure = Row[] | SubtaskFailure;

/** What the step knows about a subtask's position among its other subtasks. */
export type SchedulingHints = Pick<ResolveRequest, 'group' | 'hasLaterSubtasks' | 'hasMoreRows'>;

interface RowRequest extends ResolveRequest {
  /** The result of mapping the last cached response that `isUsable` tested. */
  reusedRows: RowsOrFailure | undefined;
}

/** Turns each input of a step into a request, and the request's result into rows. It also counts the results. */
export class StepSubtasks {
  /** The passthrough columns, the output's columns, and then those that say what produced the output. */
  readonly columns: Column[];
  readonly counters = createEmptyCounts();
  readonly failures: FailureCounts = new Map();
  /** The succeeded subtasks by Model, in the order of the fallback chain. Empty without fallbackModels. */
  readonly models: StepModels;
  /** The usage of all its responses, including cached ones at the usage of their original request. */
  readonly usageIncludingCached: Usage = createEmptyUsage();
  /** The size of the requests that await a result. */
  openBytes = 0;
  /** The size of the requests and responses since the step last reset it. */
  burstBytes = 0;
  readonly #setup: StepSetup;
  readonly #outputMapper: OutputMapper;
  readonly #keyGenerators = new Map<CompiledTemplate, StepKeyGenerator>();
  readonly #isRowTooLarge: (row: Row) => boolean;
  readonly #modelColumn: string | undefined;
  readonly #planColumn: string | undefined;
  /**
   * The response text of each array of exploded rows. It is several times smaller, so it is buffered instead of them.
   */
  readonly #responses = new WeakMap<Row[], string>();

  constructor(setup: StepSetup, passthroughColumns: Column[]) {
    const { step, template, combineTemplate } = (this.#setup = setup);
    checkRowsPerRequest(step, template);
    for (const entry of [template, combineTemplate ?? template])
      this.#keyGenerators.set(entry, new StepKeyGenerator(step.name, entry));
    this.#outputMapper = new OutputMapper(step, template);
    this.#modelColumn = (template.fallback ?? combineTemplate?.fallback) && `${step.name}_model`;
    this.models = template.fallback ? template.chain.map(({ model }) => ({ name: model!, succeeded: 0 })) : [];
    this.columns = [...passthroughColumns, ...this.#outputMapper.columns];
    if (this.#modelColumn) this.columns.push({ name: this.#modelColumn, type: 'VARCHAR' });
    this.#planColumn = step.optimize && `${step.name}_plan`;
    if (this.#planColumn) this.columns.push({ name: this.#planColumn, type: 'VARCHAR' });
    this.#isRowTooLarge = createRowSizeCheck(this.columns);
  }

  /** Runs one subtask and returns its rows. Thousands of invocations are suspended at once, so keep its locals few. */
  async run(scope: Row, passthrough: Row, hints: SchedulingHints, template?: CompiledTemplate): Promise<RowsOrFailure> {
    this.counters.expanded++;
    try {
      const request = this.buildRequest(scope, passthrough, hints, template);
      if ('reason' in request) return this.#recordFailure(request);
      // Providers reject an empty input. Like a null in SQL, it gives null.
      if (request.template.isEmbedding && !request.subtask.messages[0]!.content!.trim()) {
        this.counters.succeeded++;
        return [{ ...Object.fromEntries(this.columns.map(({ name }) => [name, null])), ...passthrough }];
      }
      this.openBytes += request.bytes;
      this.burstBytes += request.bytes;
      const result = await this.#setup.context.resolver.resolve(request);
      this.openBytes -= request.bytes;
      return this.#recordResult(result, request, passthrough);
    } catch (error) {
      if (!(error instanceof ApwaError) || error.reason !== 'TemplateFailed') throw error;
      return this.#recordFailure(toSubtaskFailure(error));
    }
  }

  /** Records a subtask that fails without a request. */
  failSubtask(failure: SubtaskFailure): SubtaskFailure {
    this.counters.expanded++;
    return this.#recordFailure(failure);
  }

  createPromptTooLongFailure(advice: string = SPLIT_ADVICE): SubtaskFailure {
    const { chain, maxChainPromptTokens } = this.#setup.template;
    const { model, modelSpec } = chain.find(({ maxPromptTokens }) => maxPromptTokens === maxChainPromptTokens)!;
    const limit = modelSpec?.contextWindow ? `the contextWindow of Model "${model}"` : `${MAX_PROMPT_BYTES >> 20} MiB`;
    return { reason: 'PromptTooLong', message: `The prompt does not fit ${limit}. ${advice}` };
  }

  /** Returns a function that builds the exploded `rows` again. It does not retain them. */
  deferRows(rows: Row[], passthrough: Row): (() => Row[]) | undefined {
    const response = this.#responses.get(rows);
    if (response === undefined) return undefined;
    const provenanceColumns = this.columns.slice(this.columns.indexOf(this.#outputMapper.columns.at(-1)!) + 1);
    const provenance = Object.fromEntries(provenanceColumns.map(({ name }) => [name, rows[0]?.[name] ?? null]));
    return () => this.#outputMapper.mapToRows(response, { ...passthrough, ...provenance });
  }

  buildRequest(
    scope: Row,
    passthrough: Row,
    hints: SchedulingHints,
    template: CompiledTemplate = this.#setup.template,
  ): RowRequest | SubtaskFailure {
    const { step, rank } = this.#setup;
    const subtask = template.renderSubtask(scope);
    const promptBytes = countMessageBytes(subtask.messages);
    if (promptBytes > Math.min(MAX_PROMPT_BYTES, template.maxChainPromptTokens * BYTES_PER_TOKEN))
      return this.createPromptTooLongFailure();
    const bytes =
      getSandboxInputs(subtask)?.inputs.reduce((sum, [, text]) => sum + Buffer.byteLength(text), promptBytes) ??
      promptBytes;
    if (bytes > MAX_PROMPT_BYTES) return INPUTS_TOO_LARGE;
    const replica = (step.replicas && (passthrough.replica as number)) || 0;
    const request: RowRequest = {
      template,
      step: step.name,
      rank,
      group: hints.group,
      isStandardTier: this.#setup.context.sample !== undefined,
      hasLaterSubtasks: hints.hasLaterSubtasks,
      hasMoreRows: hints.hasMoreRows,
      rowsPerRequest: step.rowsPerRequest,
      replica,
      key: this.#keyGenerators.get(template)!.computeKey(subtask, replica),
      subtask,
      bytes,
      isUsable: (text) => Array.isArray((request.reusedRows = this.#mapResponse(text, passthrough))),
      reusedRows: undefined,
    };
    return request;
  }

  #mapResponse(text: string, passthrough: Row): RowsOrFailure {
    try {
      const rows = this.#outputMapper.mapToRows(text, passthrough);
      this.burstBytes += text.length;
      if (this.#setup.step.explode) this.#responses.set(rows, text);
      if (!rows.some(this.#isRowTooLarge)) return rows;
      throw createRowTooLargeError('With its answer, the row', 'Carry fewer columns, or ask for a shorter answer.');
    } catch (error) {
      if (error instanceof ApwaError) return toSubtaskFailure(error);
      throw error;
    }
  }

  #recordResult(result: SubtaskResult, { template, subtask, reusedRows }: RowRequest, passthrough: Row): RowsOrFailure {
    if ('failure' in result) {
      if (result.failure.reason === 'BatchPending') return result.failure;
      // The examples are the same for every row, so they are left out.
      const promptParts = subtask.messages
        .filter((message) => !template.exampleMessages.includes(message))
        .map(({ role, content }) => `${role}: ${(content as string).slice(0, MAX_ERROR_PROMPT_LENGTH)}`);
      return this.#recordFailure({
        subtask: getSandboxInputs(subtask)?.record?.id,
        ...result.failure,
        prompt: promptParts.join('\n\n'),
      });
    }
    const rows = (result.reused && reusedRows) || this.#mapResponse(result.text, passthrough);
    if (!Array.isArray(rows)) return this.#recordFailure(rows);
    const model = result.model ?? template.model;
    if (this.#modelColumn) {
      for (const row of rows) row[this.#modelColumn] = model!;
      this.#countModel(model!, result.earlierFailures);
    }
    if (this.#planColumn) for (const row of rows) row[this.#planColumn] = result.plan!;
    this.counters.succeeded++;
    if (result.reused) this.counters.reused++;
    this.usageIncludingCached.calls += 1 / (result.packRowCount ?? 1);
    addTokens(this.usageIncludingCached, result.tokens, template.getPricing(model));
    return rows;
  }

  #countModel(name: string, earlierFailures: SubtaskResult['earlierFailures']): void {
    // An optimized step can use a Model that is not in the chain.
    if (!this.models.some((entry) => entry.name === name)) this.models.push({ name, succeeded: 0 });
    for (const entry of this.models) {
      const failure = earlierFailures?.get(entry.name);
      if (entry.name === name) entry.succeeded++;
      else if (failure) entry.lastFailure = { reason: failure.reason, message: failure.message };
    }
  }

  #recordFailure(failure: SubtaskFailure): SubtaskFailure {
    this.counters.failed++;
    countFailure(this.failures, failure);
    return failure;
  }
}
