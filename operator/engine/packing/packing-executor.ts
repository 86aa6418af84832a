import type { CompiledTemplate } from '../../agents/compiled-template.ts';
import type { SubtaskOutcome } from '../../agents/subtask.ts';
import type { RunLimiter } from '../../limits/run-limiter.ts';
import type { CacheMissExecutor, ResolveRequest } from '../resolver.ts';
import { PackBudget } from './pack-budget.ts';
import {
  isFailureOfEveryRow,
  markRowOutcome,
  type PackedRow,
  type PackParts,
  readRowOutput,
  splitPackOutcome,
} from './pack-request.ts';
import { hasImages } from './pack-size.ts';
import { computePackingSuffix, isPacked } from './packed-entries.ts';
import { Packer, type PackerHost } from './packer.ts';

/** Sends the rows that have `rowsPerRequest` to `executor` in packs, and passes other requests through. */
export class PackingExecutor implements CacheMissExecutor {
  readonly #host: PackerHost;
  readonly #packers = new WeakMap<CompiledTemplate, Map<string, Packer>>();
  readonly #activePackers = new Set<Packer>();
  readonly #partsByOutcome = new WeakMap<SubtaskOutcome, PackParts>();

  constructor(executor: CacheMissExecutor, limiter: Pick<RunLimiter, 'budgetTracker' | 'getConcurrencyLimit'>) {
    this.#host = {
      executor,
      isClosed: false,
      budget: new PackBudget(limiter.budgetTracker),
      getConcurrencyLimit: (model) => limiter.getConcurrencyLimit(model),
      dispatch: () => this.dispatchPacks(),
    };
  }

  prepare(...parameters: Parameters<CacheMissExecutor['prepare']>): void {
    this.#host.executor.prepare(...parameters);
  }

  execute(request: ResolveRequest): Promise<SubtaskOutcome> {
    const { executor } = this.#host;
    if (!isPacked(request)) return executor.execute(request);
    if (hasImages(request)) return this.#executeAlone(request);
    const lookup = executor.findPackedRow?.(request);
    if (!lookup) return this.#addRow(request);
    return lookup.then((packedRow) => (packedRow ? this.#readEarlierPack(request, packedRow) : this.#addRow(request)));
  }

  async #executeAlone(request: ResolveRequest): Promise<SubtaskOutcome> {
    return markRowOutcome(await this.#host.executor.execute(request), request);
  }

  #readEarlierPack(
    request: ResolveRequest,
    { outcome, rowIndex, rowCount }: PackedRow,
  ): Promise<SubtaskOutcome> | SubtaskOutcome {
    if (rowCount === 1) return this.#executeAlone(request);
    if (isFailureOfEveryRow(outcome)) return outcome;
    const parts = this.#partsByOutcome.getOrInsertComputed(outcome, () =>
      splitPackOutcome(outcome, rowCount, request.template),
    );
    return readRowOutput(parts, rowIndex, request) ?? this.#executeAlone({ ...request, subtaskCount: 0 });
  }

  #addRow(request: ResolveRequest): Promise<SubtaskOutcome> {
    const { template, step, rowsPerRequest, route } = request;
    // A pack takes the route of its first row.
    const packerKey = `${step} ${route?.hasFallback} ${route?.unavailableModels.join()}${computePackingSuffix(request)}`;
    const packer = this.#packers
      .getOrInsertComputed(template, () => new Map())
      .getOrInsertComputed(packerKey, () => new Packer(template, rowsPerRequest!, this.#host));
    this.#activePackers.add(packer);
    return packer.addRow(request);
  }

  /** Call it after a change of the budget or the limits. */
  dispatchPacks(): void {
    for (const packer of this.#activePackers) {
      packer.dispatch();
      if (!packer.isIdle) continue;
      packer.stopTimer();
      this.#activePackers.delete(packer);
    }
  }

  waitForCapacity(): Promise<unknown> | undefined {
    for (const packer of this.#activePackers) {
      const backlog = packer.waitForCapacity();
      if (backlog) return backlog;
    }
    return this.#host.executor.waitForCapacity();
  }

  close(): void {
    this.#host.isClosed = true;
    for (const packer of this.#activePackers) packer.stopTimer();
  }
}
