import type { Row } from '../../common/json.ts';
import type { PipelineRow } from './node.ts';
import type { StepSetup } from './step-subtasks.ts';
import { TemplateStep } from './template-step.ts';

/** Runs one subtask per input row. */
export class RowStep extends TemplateStep {
  #inputCount = 0;
  #sampledCount = 0;

  constructor(setup: StepSetup) {
    super(setup, setup.input.columns, setup.input.precomputedColumns);
    this.checkScope(setup.input.columns.map(({ name }) => name));
  }

  getExpectedColumns(): string[] {
    return this.consumers.flatMap((consumer) => consumer.getExpectedColumns());
  }

  expectRows(row: Row, change: number): void {
    this.expectDownstreamRows(row, change);
  }

  getGroupIndex(row: Row): number | undefined {
    return this.consumers[0]?.getGroupIndex(row);
  }

  push(inputRow: PipelineRow): void {
    const { input, step, context } = this.setup;
    if (context.sample && !this.isSampled(this.#inputCount++, input.estimateRowCount()))
      return this.expectDownstreamRows(inputRow.row, -1);
    this.#sampledCount++;
    if (!inputRow.error) return this.runReplicas(inputRow.sortKey, inputRow.row, (row) => this.runSubtask(row, row));
    if (step.failedInputs !== 'Skip') return this.forwardErrorRow(inputRow);
    this.counters.skipped++;
    this.expectDownstreamRows(inputRow.row, -1);
  }

  protected countRemainingInputs(): number {
    return this.getSampleSize(this.setup.input.estimateRowCount()) - this.#sampledCount;
  }

  getSampleScale(): number {
    return this.setup.input.getSampleScale() * (this.#inputCount / this.#sampledCount || 1);
  }
}
