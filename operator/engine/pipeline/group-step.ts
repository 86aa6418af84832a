import type { CompiledTemplate } from '../../agents/compiled-template.ts';
import { computeFingerprint, type Row } from '../../common/json.ts';
import { BYTES_PER_TOKEN } from '../../common/text.ts';
import { countMessageBytes } from '../../llm/messages.ts';
import { isBinary } from '../../tables/cells.ts';
import type { TableWriter } from '../../tables/tables.ts';
import { waitForCapacity } from './backpressure.ts';
import type { PipelineRow } from './node.ts';
import { checkNames, checkScope } from './step-checks.ts';
import { MAX_PROMPT_BYTES, type RowsOrFailure, type StepSetup } from './step-subtasks.ts';
import { createInputFailure } from './table-step.ts';
import { TemplateStep } from './template-step.ts';
import { type GroupMembers, readFittingRows, reduceAsTree, type Reducer } from './tree.ts';

interface Group {
  keys: Row;
  index: number;
  /** The number of expected rows that have not been pushed yet. */
  pendingRowCount: number;
  failedRowCount: number;
  /** The smallest sort key of its rows. */
  sortKey?: string;
  members?: { sortKey: string; handle: number }[];
}

/**
 * Runs one subtask per group. If its keys are precomputed columns, a group starts as soon as it has all of its rows.
 */
export class GroupStep extends TemplateStep {
  readonly #keys: string[];
  readonly #isStreaming: boolean;
  readonly #groups = new Map<string, Group>();
  /** Members are buffered on disk, so that one slow row does not keep the table in memory. */
  #memberWriter: TableWriter | undefined;
  #groupCount = 0;
  #startedCount = 0;
  /** The number of failed rows whose key columns depend on the response. Any group could be missing them. */
  #ungroupedFailureCount = 0;

  constructor(setup: StepSetup) {
    const { step, input, template } = setup;
    const keys = step.groupBy!;
    super(
      setup,
      keys.flatMap((key) => input.columns.find(({ name }) => name === key) ?? []),
      keys,
    );
    this.#keys = keys;
    this.#isStreaming = keys.length > 0 && keys.every((key) => input.precomputedColumns.includes(key));

    const columns = input.columns.map(({ name }) => name);
    const unknown = keys.find((key) => !columns.includes(key) || key === 'rows');
    if (unknown)
      throw this.createValidationError(
        `cannot group by "${unknown}". "${input.name}" has the columns ${columns.join(', ')}.`,
      );
    this.checkScope([...keys, 'rows']);
    const fields = template.prompts.flatMap((prompt) => prompt.listRowFields());
    this.checkNames(fields, columns, `the rows of "${input.name}" have`);
    if (step.oversize === 'Tree') this.#checkTree();
  }

  #checkTree(): void {
    const { template, combineTemplate = template } = this.setup;
    const unbounded = [template, combineTemplate].find(({ modelSpec }) => !modelSpec?.contextWindow);
    if (unbounded)
      throw this.createValidationError(`"oversize: Tree" needs contextWindow on Model "${unbounded.model}".`);
    const [schema, combineSchema] = [template, combineTemplate].map(({ validator }) => validator.schema?.json ?? null);
    if (computeFingerprint(schema) !== computeFingerprint(combineSchema))
      throw this.createValidationError(
        'template and combineTemplate must have the same output.schema, because a group that fits one prompt needs no combining.',
      );
    const combineSetup = { ...this.setup, template: combineTemplate };
    checkScope(combineSetup, [...this.passthroughColumns.map(({ name }) => name), 'rows']);
    checkNames(
      combineSetup,
      combineTemplate.prompts.flatMap((prompt) => prompt.listRowFields()),
      this.columns.map(({ name }) => name),
      `${combineTemplate === template ? 'without a combineTemplate a tree feeds it its own' : "it combines the parts'"} outputs, which have`,
    );
  }

  getExpectedColumns(): string[] {
    return this.#isStreaming ? this.#keys : [];
  }

  #getGroupId(row: Row): string | undefined {
    const values = this.#keys.map((key) => row[key]);
    return values.includes(undefined) ? undefined : JSON.stringify(values);
  }

  #getOrCreateGroup(id: string, row: Row): Group {
    let group = this.#groups.get(id);
    if (!group) {
      const keys = Object.fromEntries(this.#keys.map((key) => [key, row[key]!]));
      group = { keys, index: this.#groupCount++, pendingRowCount: 0, failedRowCount: 0 };
      this.#groups.set(id, group);
      this.expectDownstreamRows(keys, 1);
    }
    return group;
  }

  expectRows(row: Row, change: number): void {
    const id = this.#isStreaming ? this.#getGroupId(row) : undefined;
    if (id !== undefined) this.#updatePendingCount(id, this.#getOrCreateGroup(id, row), change);
  }

  getGroupIndex(row: Row): number | undefined {
    return this.#isStreaming ? this.#groups.get(this.#getGroupId(row) ?? '')?.index : undefined;
  }

  #updatePendingCount(id: string, group: Group, change: number): void {
    group.pendingRowCount += change;
    if (group.pendingRowCount) return;
    this.#groups.delete(id);
    this.#startGroup(group);
  }

  push({ sortKey, row, error }: PipelineRow): void {
    const id = this.#getGroupId(row);
    const skipFailedInputs = this.setup.step.failedInputs === 'Skip';
    if (error && skipFailedInputs) this.counters.skipped++;
    if (id === undefined) {
      if (!skipFailedInputs) this.#ungroupedFailureCount++;
      return;
    }
    const group = this.#getOrCreateGroup(id, row);
    if (group.sortKey === undefined || sortKey < group.sortKey) group.sortKey = sortKey;
    // Binary columns are excluded from `rows`, because a prompt can print it in full.
    this.#memberWriter ??= this.setup.context.tables.createWriter(
      this.setup.input.columns.filter((column) => !isBinary(column)),
    );
    if (error) group.failedRowCount++;
    else (group.members ??= []).push({ sortKey, handle: this.#memberWriter.append(sortKey, row) });
    if (this.#isStreaming) this.#updatePendingCount(id, group, -1);
  }

  override end(): void {
    this.#startRemainingGroups().catch((error: unknown) => this.setup.context.abort(error));
  }

  async #startRemainingGroups(): Promise<void> {
    if (this.#ungroupedFailureCount && !this.#groupCount)
      this.#startGroup({ keys: {}, index: this.#groupCount++, pendingRowCount: 0, failedRowCount: 0, sortKey: '' });
    for (const [id, group] of this.#groups) {
      await waitForCapacity(() => this.getBacklog());
      this.#groups.delete(id);
      this.#startGroup(group);
    }
    super.end();
  }

  #startGroup({ keys, index, sortKey, failedRowCount, members = [] }: Group): void {
    // `sortKey` is undefined if every expected row was withdrawn by an empty array, a skip or sampling.
    if (sortKey === undefined || !this.isSampled(index, this.#groupCount)) return this.expectDownstreamRows(keys, -1);
    this.#startedCount++;
    const blockingFailureCount =
      this.#ungroupedFailureCount + (members.length && this.setup.step.failedInputs === 'Skip' ? 0 : failedRowCount);
    members.sort((a, b) => (a.sortKey < b.sortKey ? -1 : 1));
    const rows = { count: members.length, at: (i: number) => this.#memberWriter!.read(members[i]!.handle) };
    this.runReplicas(sortKey, keys, async (passthrough) =>
      blockingFailureCount
        ? this.subtasks.failSubtask(createInputFailure(blockingFailureCount))
        : this.#reduceGroup(rows, passthrough),
    );
  }

  #createReducer(template: CompiledTemplate, passthrough: Row): Reducer {
    // A tree assumes fewer bytes per token, as a margin for text that needs more tokens than English.
    const maxPromptBytes = Math.min(
      MAX_PROMPT_BYTES,
      this.setup.step.oversize === 'Tree'
        ? template.maxPromptTokens * (BYTES_PER_TOKEN - 1)
        : template.maxChainPromptTokens * BYTES_PER_TOKEN,
    );
    return {
      fitsPrompt(rows) {
        try {
          return countMessageBytes(template.renderSubtask({ ...passthrough, rows }).messages) <= maxPromptBytes;
        } catch {
          // `runSubtask` renders the prompt again and records the error.
          return true;
        }
      },
      reduceRows: (rows) => this.runSubtask({ ...passthrough, rows }, passthrough, template),
      getBacklog: () => this.setup.context.resolver.waitForCapacity(),
    };
  }

  async #reduceGroup(members: GroupMembers, passthrough: Row): Promise<RowsOrFailure> {
    const { template, combineTemplate = template, step } = this.setup;
    const reducer = this.#createReducer(template, passthrough);
    if (step.oversize !== 'Tree') {
      const rows = readFittingRows(members, 0, (candidateRows) => reducer.fitsPrompt(candidateRows));
      if (rows.length === members.count) return reducer.reduceRows(rows);
      return this.subtasks.failSubtask(
        this.subtasks.createPromptTooLongFailure('Set "oversize: Tree" on the step to reduce the group in parts.'),
      );
    }
    const reduced = await reduceAsTree(members, reducer, this.#createReducer(combineTemplate, passthrough));
    return (
      reduced ??
      this.subtasks.failSubtask(
        this.subtasks.createPromptTooLongFailure(
          'One row is too long, or the outputs of its parts are. Cut the rows with a "split" step, or ask for shorter outputs.',
        ),
      )
    );
  }

  protected countRemainingInputs(): number {
    if (!this.setup.context.sample) return this.#groupCount ? this.#groups.size : 1;
    return Math.min(this.#groups.size, this.getSampleSize(this.#groupCount) - this.#startedCount);
  }

  getSampleScale(): number {
    return this.#groupCount / this.#startedCount || 1;
  }
}
