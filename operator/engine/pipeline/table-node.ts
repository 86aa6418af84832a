import { setImmediate } from 'node:timers/promises';
import type { StepTables } from '../../api/internal/run.ts';
import type { Column, TableVersion } from '../../api/v1alpha1/table.ts';
import type { Row } from '../../common/json.ts';
import { type Backlog, findBacklog, waitForCapacity } from './backpressure.ts';
import { formatSortKeyPart, type PipelineContext, PipelineNode, type PipelineRow } from './node.ts';

const SORT_KEY_WIDTH = 7;
export const ROWS_PER_YIELD = 256;

/** Calls `push` for each row of `batches` with its sort key, once `getBacklog` reports capacity. */
export async function pushRows(
  batches: AsyncIterable<Row[]>,
  getBacklog: () => Backlog,
  push: (row: PipelineRow) => void,
): Promise<void> {
  let index = 0;
  for await (const rows of batches) {
    for (const row of rows) {
      if (getBacklog()) await waitForCapacity(getBacklog);
      push({ sortKey: formatSortKeyPart(index++, SORT_KEY_WIDTH), row });
      // Yield to the event loop, so that requests are sent before the backlog is full.
      if (index % ROWS_PER_YIELD === 0) await setImmediate();
    }
  }
}

/** Pushes the rows of a stored table to its consumers, with backpressure. */
export class TableNode extends PipelineNode {
  readonly columns: Column[];
  readonly precomputedColumns: string[];
  readonly isTable = true;
  readonly result: Promise<StepTables>;
  protected readonly context: PipelineContext;
  protected readonly finished = Promise.withResolvers<StepTables>();
  protected table: TableVersion | undefined;

  constructor(name: string, columns: Column[], context: PipelineContext, table?: TableVersion) {
    super(name);
    this.columns = columns;
    this.precomputedColumns = columns.map((column) => column.name);
    this.context = context;
    this.table = table;
    this.identity = table?.digest;
    this.result = this.finished.promise;
  }

  estimateRowCount(): number {
    return this.table?.rows ?? 1;
  }

  getSampleScale(): number {
    return 1;
  }

  async start(): Promise<void> {
    const table = this.table!;
    this.finished.resolve({ table });
    if (!this.consumers.length) return;
    const { tables, resolver } = this.context;

    const columns = this.precomputedColumns.filter((name) =>
      this.consumers.some((step) => step.getExpectedColumns().includes(name)),
    );
    if (columns.length) {
      for await (const rows of tables.readRows(table, { columns })) {
        for (const row of rows) for (const consumer of this.consumers) consumer.expectRows(row, 1);
      }
    } else for (const consumer of this.consumers) consumer.expectRows({}, table.rows);

    const getBacklog = (): Backlog => findBacklog(this.consumers) ?? resolver.waitForCapacity();
    await pushRows(tables.readRows(table), getBacklog, (pipelineRow) => {
      for (const consumer of this.consumers) consumer.push(pipelineRow);
    });
    for (const consumer of this.consumers) consumer.end();
  }
}

/** The input of a step without `forEach`: one row with no columns. */
export class UnitNode extends TableNode {
  constructor(context: PipelineContext) {
    super('', [], context);
    this.identity = 'unit';
  }

  override async start(): Promise<void> {
    for (const consumer of this.consumers) {
      consumer.expectRows({}, 1);
      consumer.push({ sortKey: '', row: {} });
      consumer.end();
    }
  }
}
