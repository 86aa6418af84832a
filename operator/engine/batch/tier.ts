import type { ErrorInfo } from '../../api/errors.ts';
import { type BatchState, hasUnsettledBatches, isOutstanding } from '../../api/internal/batch.ts';
import type { Controls, RunSpec } from '../../api/internal/run.ts';
import type { BatchProgress } from '../../api/v1alpha1/status.ts';
import { computeBackoffMs } from '../../common/backoff.ts';
import type { RunLimiter } from '../../limits/run-limiter.ts';
import type { BatchGateway } from '../../llm/batch/gateway.ts';
import type { FinishedSteps } from '../cache/finished-steps.ts';
import type { Pipeline, PipelineSpec } from '../pipeline/pipeline.ts';
import { getPlannedStepAlias } from '../scheduler.ts';
import { computeControlsHash } from '../snapshot.ts';
import type { UsageTracker } from '../usage-tracker.ts';
import { BatchBudget } from './budget.ts';
import { BatchCodecs } from './codecs.ts';
import { type CompletedSteps, type PassEnd, type PassHost, StepPasses } from './passes.ts';
import { BatchProviders } from './provider.ts';
import { BatchResponses } from './responses.ts';
import { checkPromptsAreDeterministic } from './stage.ts';
import { type BatchServices, BatchTracker } from './tracker.ts';

// For a queue or a Model's budget that other consumers have filled.
const BLOCKED_BACKOFF = { initialMs: 1000, maxMs: 300_000 };
const MAX_LISTED_BATCHES = 20;

interface BatchTierOptions
  extends Omit<PassHost, 'services' | 'tracker' | 'preparePipeline'>, Pick<BatchServices, 'fail' | 'ended'> {
  spec: PassHost['spec'] & Pick<RunSpec, 'job' | 'id'>;
  /** What the run's previous process stored. */
  state: BatchState | undefined;
  gateway: BatchGateway;
  limiter: RunLimiter;
  usageTracker: UsageTracker;
}

function createEmptyState(): BatchState {
  const byModel = { spent: {}, sizeLimits: {}, rejectedFields: {} };
  return { batches: [], revision: 0, committedRevision: 0, storedCount: 0, lastActivityAt: Date.now(), ...byModel };
}

/** A run's Batch tier. It starts a pass over the steps whenever a batch has been collected or the controls change. */
export class BatchTier {
  readonly state: BatchState;
  /** Set from `runSteps` until `closePasses`. */
  passes: StepPasses | undefined;
  readonly #options: BatchTierOptions;
  readonly #services: BatchServices;
  readonly #tracker: BatchTracker;
  #controls: Controls = { suspend: false, models: {} };
  #controlsHash = '';
  #changed = Promise.withResolvers<void>();
  /** Set between passes. */
  #idle: Pick<PassEnd, 'stall'> | undefined;
  #isFinishing = false;

  constructor(options: BatchTierOptions) {
    const { spec, gateway, limiter, usageTracker, ended, fail } = (this.#options = options);
    const state = (this.state = options.state ?? createEmptyState());
    const getControls = (): Controls => this.#controls;
    this.#services = {
      state,
      ended,
      fail,
      providers: new BatchProviders(gateway, ended),
      responses: new BatchResponses(options, spec.id),
      budget: new BatchBudget({
        accountId: `${spec.job}/${spec.id}`,
        models: Object.keys(spec.models),
        state,
        limiter,
        usageTracker,
        getControls,
      }),
      codecs: new BatchCodecs(spec.models, state),
      saveState: () => limiter.flushBudget(),
      notifyChange: () => this.#notifyChange(),
      isCanceling: () => this.#controls.suspend || this.#isFinishing,
    };
    this.#tracker = new BatchTracker(this.#services);
  }

  /** Call it after the first `setControls`. */
  async start(): Promise<void> {
    const { state, responses, ended, fail } = this.#services;
    await responses.load(state.batches.filter(isOutstanding).map(({ token }) => token));
    this.#tracker.run().catch((error: unknown) => ended.aborted || fail(error));
  }

  setControls(controls: Controls): void {
    this.#controls = controls;
    const controlsHash = computeControlsHash(controls);
    if (controlsHash === this.#controlsHash) return;
    this.#controlsHash = controlsHash;
    if (controls.suspend) this.passes?.abandonPass();
    this.#tracker.wakeUp();
    this.#notifyChange();
  }

  #notifyChange(): void {
    this.#changed.resolve();
    this.#changed = Promise.withResolvers();
  }

  async #waitUntil(condition: () => boolean): Promise<void> {
    while (!condition()) await this.#changed.promise;
  }

  /** While it is set, the budget is not exhausted, because a batch releases most of its reservation. */
  get hasOutstandingBatches(): boolean {
    return this.state.batches.some(isOutstanding);
  }

  /** Resolves when every subtask has an outcome. `validated` is the unstarted pipeline of all steps. */
  async runSteps(
    spec: PipelineSpec,
    validated: Pipeline,
    finishedSteps: FinishedSteps,
    preparePipeline: PassHost['preparePipeline'],
  ): Promise<CompletedSteps> {
    checkPromptsAreDeterministic(spec);
    const host = { ...this.#options, services: this.#services, tracker: this.#tracker, preparePipeline };
    const passes = (this.passes = new StepPasses(host, spec, validated.getCounts(), finishedSteps));
    const { stage } = passes;
    // A process that only checks on the batches of an earlier one does not read the rows.
    let end: PassEnd = { needsAnotherPass: !this.hasOutstandingBatches };
    for (let blockedCount = 0; ;) {
      if (!end.needsAnotherPass) {
        const isBlocked = !end.stall && !this.hasOutstandingBatches;
        blockedCount = isBlocked ? blockedCount + 1 : 0;
        await this.#waitForChange(end, isBlocked ? computeBackoffMs(BLOCKED_BACKOFF, blockedCount - 1) : undefined);
      }
      stage.controlsHash = undefined;
      while (this.#controls.suspend) await this.#commitWhileSuspended(passes);
      const controlsHash = this.#controlsHash;
      const result = await passes.runSubmittingPass();
      if ('pipeline' in result) return this.#finishSteps(result);
      end = result;
      if (!end.needsAnotherPass) stage.controlsHash = controlsHash;
      await this.#services.saveState();
    }
  }

  get #isPassDue(): boolean {
    const { revision, committedRevision, stage } = this.state;
    return revision > committedRevision || stage?.controlsHash !== this.#controlsHash;
  }

  async #waitForChange(end: PassEnd, timeoutMs: number | undefined): Promise<void> {
    let isDue = false;
    const endWait = (): void => {
      isDue = true;
      this.#notifyChange();
    };
    const timer = timeoutMs && setTimeout(endWait, timeoutMs).unref();
    this.#idle = end;
    await this.#waitUntil(() => isDue || this.#isPassDue);
    this.#idle = undefined;
    clearTimeout(timer);
  }

  /** The tracker cancels the batches of a suspended run. This commits their finished rows. */
  async #commitWhileSuspended(passes: StepPasses): Promise<void> {
    const { state } = this;
    await this.#waitUntil(
      () => !this.#controls.suspend || (!this.hasOutstandingBatches && state.committedRevision < state.revision),
    );
    if (!this.#controls.suspend) return;
    await passes.runCommittingPass();
    await this.#services.saveState();
  }

  /** Waits until the providers hold nothing of the run. A batch that is still outstanding has no row left to serve. */
  async #finishSteps(completed: CompletedSteps): Promise<CompletedSteps> {
    const { state } = this;
    this.#isFinishing = true;
    this.#tracker.wakeUp();
    await this.#waitUntil(() => state.batches.every(({ phase }) => phase === 'Done'));
    this.#isFinishing = false;
    state.committedRevision = state.revision;
    return completed;
  }

  async closePasses(): Promise<void> {
    const { passes } = this;
    this.passes = undefined;
    await passes?.close();
  }

  listBatches(): BatchProgress[] {
    const [{ spec }, { state }] = [this.#options, this];
    const { done = [], open = [] } = Object.groupBy(state.batches, ({ phase }) => (phase === 'Done' ? 'done' : 'open'));
    return [...open, ...done.toReversed()]
      .slice(0, MAX_LISTED_BATCHES)
      .sort((a, b) => a.createdAt - b.createdAt)
      .map((record) => ({
        id: record.id,
        step: spec.task ? getPlannedStepAlias(record.rank) : record.step,
        model: record.model,
        phase: record.phase,
        createTime: new Date(record.createdAt).toISOString(),
        requests: record.requestCount,
        succeeded: record.succeededCount,
        failed: record.failedCount,
      }));
  }

  /** `detail` is the provider's error text, which can quote a row. */
  getStall(): (ErrorInfo & { detail?: string }) | undefined {
    const stall = this.hasOutstandingBatches || this.#isPassDue ? undefined : this.#idle?.stall;
    return this.#services.providers.getStall(!this.#services.isCanceling()) ?? stall;
  }

  /** Whether the run is suspended, and has canceled its batches and committed their rows. */
  get hasCanceledBatches(): boolean {
    return this.#controls.suspend && !this.isSettling;
  }

  /** Whether a suspended run must keep running, to cancel its batches and commit their rows. */
  get isSettling(): boolean {
    return this.#controls.suspend && hasUnsettledBatches(this.#services.state);
  }

  /** Set while only the provider can advance the run: the time of its last progress. */
  getWaitStartTime(): string | undefined {
    const { state, providers } = this.#services;
    const isBusy = state.batches.some(({ phase }) => phase === 'Collecting' || phase === 'Deleting');
    const isWaiting = this.#idle && this.#tracker.hasPolled && !isBusy && !providers.hasFailures && !this.getStall();
    return isWaiting && !this.#isPassDue ? new Date(state.lastActivityAt).toISOString() : undefined;
  }

  /** Call it after the run's result is stored. */
  eraseResponses(): Promise<void> {
    return this.#services.responses.erase();
  }

  async close(): Promise<void> {
    this.#services.responses.close();
    await this.passes?.close();
  }
}
