import { setTimeout as sleep } from 'node:timers/promises';
import { ApwaError } from '../api/errors.ts';
import type { Traffic } from '../api/internal/protocol.ts';
import type { Controls, RunResult, RunSpec, RunState } from '../api/internal/run.ts';
import type { Counts, Progress, Usage } from '../api/v1alpha1/status.ts';
import { createEmptyUsage } from '../limits/budget.ts';
import { keys } from '../store/keys.ts';
import { writeRecord } from '../store/record.ts';
import type { Tables } from '../tables/tables.ts';
import { readFinishedSteps, writeFinishedSteps } from './cache/finished-steps.ts';
import { ErrorSampleWriter } from './error-sample.ts';
import { buildProjection, type DryRunOptions, type Estimate, estimateRun } from './estimate/dry-run.ts';
import { createProfilingResolver, type ResponseProfiles } from './estimate/response-profile.ts';
import { createEmptyCounts } from './pipeline/node.ts';
import type { StepOptimizer } from './pipeline/optimized-step.ts';
import { Pipeline, type PipelineResult, type PipelineSpec } from './pipeline/pipeline.ts';
import { isResourceExhausted } from './retrying-writer.ts';
import { RunContext, type RunContextOptions } from './run-context.ts';
import { computeOtherUsage } from './usage-tracker.ts';

// Waiting for requests in flight avoids repeating them, but must end soon after Ctrl-C and within a pod's grace period.
const STOP_GRACE_MS = 5000;
const STOP_TIMEOUT_MS = 10_000;

export interface RunOptions extends RunContextOptions {
  spec: RunSpec;
  controls: Controls;
  tables: Tables;
  /** Set if a step can have `optimize`. The engine may not import the optimizer. */
  createOptimizer?: (context: RunContext) => StepOptimizer;
}

/** The services that a run provides to its strategy. */
export interface StrategyHost extends Pick<RunOptions, 'spec' | 'store' | 'tables'> {
  context: RunContext;
  getControls(): Controls;
  waitForControlsChange(): Promise<void>;
  runSteps(steps: PipelineSpec): Promise<PipelineResult>;
  /** Estimates the usage of `steps` without sending a request. */
  estimateSteps(steps: PipelineSpec): Promise<Usage>;
}

/** Decides which work a run does: its declared steps, a manager model's plan, or a graph optimization. */
export interface RunStrategy {
  execute(host: StrategyHost): Promise<PipelineResult>;
  /** Returns the controls to enforce, given those that the user set. */
  applyDefaultControls?(controls: Controls, spec: RunSpec): Controls;
  /** Adds the strategy's progress to the state. It can be called before `execute`. */
  extendState?(state: RunState): RunState;
}

export const DECLARED_STRATEGY: RunStrategy = { execute: (host) => host.runSteps(host.spec) };

export function createEmptyProgress(): Progress {
  return {
    ...createEmptyCounts(),
    steps: [],
    usage: createEmptyUsage(),
    unconfirmed: { tokens: 0, cost: 0 },
    retries: 0,
    throttled: 0,
  };
}

/** The lifecycle of one run, locally or in a manager pod: resume, execute the strategy, report progress, store the result. */
export class Run {
  readonly #options: RunOptions;
  readonly #strategy: RunStrategy;
  readonly #etaEstimator = new EtaEstimator();
  readonly #stopped = Promise.withResolvers<never>();
  readonly #errorSampleWriter: ErrorSampleWriter;
  #controls: Controls;
  #controlsChanged: PromiseWithResolvers<void> | undefined;
  #context: RunContext | undefined;
  #optimizer: StepOptimizer | undefined;
  #pipeline: Pipeline | undefined;

  constructor(options: RunOptions, strategy: RunStrategy) {
    this.#options = options;
    this.#strategy = strategy;
    this.#controls = options.controls;
    this.#stopped.promise.catch(() => undefined);
    const { spec, store } = options;
    this.#errorSampleWriter = new ErrorSampleWriter(
      async () => ({
        steps: (await (this.#context?.batchTier?.passes ?? this.#pipeline)?.sampleErrors()) ?? {},
        providerError: this.getProviderError(),
      }),
      (record) => store.put(keys.run(spec.job, spec.id, 'failures'), record),
    );
  }

  async execute(): Promise<RunResult> {
    const context = (this.#context = await RunContext.resume(this.#options));
    this.#optimizer = this.#options.createOptimizer?.(context);
    this.setControls(this.#controls);
    this.#options.tables.persist = (write) => context.writer.persist(write);
    const sampling = this.#errorSampleWriter.saveUntilAborted(context.ended);
    try {
      return await Promise.race([this.#executeStrategy(context), context.failure, this.#stopped.promise]);
    } catch (error) {
      // A scratch write failed. The responses in flight are paid for, so they are committed before the run ends.
      if (isResourceExhausted(error)) await Promise.race([context.drain(Infinity), this.#stopped.promise]);
      throw error;
    } finally {
      this.#options.tables.persist = undefined;
      context.close();
      await sampling;
      await context.batchTier?.close();
    }
  }

  async #executeStrategy(context: RunContext): Promise<RunResult> {
    const { spec, store, tables } = this.#options;
    const host: StrategyHost = {
      spec,
      store,
      tables,
      context,
      getControls: () => this.#controls,
      waitForControlsChange: () => (this.#controlsChanged ??= Promise.withResolvers()).promise,
      runSteps: (steps) => this.#runSteps(steps, context),
      estimateSteps: async (steps) => (await this.#estimateSteps(steps)).estimatedUsage,
    };
    await context.batchTier?.start();
    const { failures: _failures, projected, ...outcome } = await this.#strategy.execute(host);
    await context.drain(0);
    const progress = { ...this.getState().progress, projected };
    const result: RunResult = { version: 1, ...outcome, publish: outcome.succeeded && !spec.sample, progress };
    await context.writer.persist(() => writeRecord(store, keys.run(spec.job, spec.id, 'result'), result));
    await context.batchTier?.eraseResponses();
    return result;
  }

  async #runSteps(steps: PipelineSpec, context: RunContext): Promise<PipelineResult> {
    const { spec, store, tables } = this.#options;
    const profiles: ResponseProfiles = new Map();
    // A planner's trial is also a sample, but it runs every round, so its projection does not scan the whole table.
    const isUserSample = steps.sample !== undefined && steps.sample === spec.sample;
    const resolver = isUserSample ? createProfilingResolver(context.resolver, profiles) : context.resolver;
    const services = { tables, resolver, optimizer: this.#optimizer };
    await context.batchTier?.closePasses();
    const prepared = (this.#pipeline = await Pipeline.prepare(steps, services));
    const restorableSteps = await readFinishedSteps(store, spec.job, prepared.listIdentities(), tables);
    // Someone waits for a sample or a trial.
    const batchTier = steps.sample === undefined ? context.batchTier : undefined;
    const { pipeline, steps: stepTables } = batchTier
      ? await batchTier.runSteps(steps, prepared, restorableSteps, (passSteps, passServices) =>
          Pipeline.prepare(passSteps, { ...services, ...passServices }),
        )
      : { pipeline: prepared, steps: await prepared.runSteps(restorableSteps) };
    const result = await pipeline.buildResult(stepTables);
    const finishedSteps = await pipeline.getFinishedSteps();
    if (Object.keys(finishedSteps).length)
      await context.writer.persist(() => writeFinishedSteps(store, spec.job, finishedSteps));
    if (!isUserSample || !result.projected?.calls) return result;
    const remaining = await this.#estimateSteps({ ...steps, sample: undefined }, { profiles, signal: context.ended });
    return { ...result, projected: buildProjection(remaining, context.getSpend().usage) };
  }

  #estimateSteps(steps: PipelineSpec, options?: DryRunOptions): Promise<Estimate> {
    const { spec, store, scratchDirectory } = this.#options;
    const serviceTier = spec.projectedTier;
    return estimateRun({ ...spec, ...steps }, store, scratchDirectory, { ...options, serviceTier });
  }

  setControls(controls: Controls): void {
    this.#controls = this.#strategy.applyDefaultControls?.(controls, this.#options.spec) ?? controls;
    this.#context?.setControls(this.#controls);
    this.#controlsChanged?.resolve();
    this.#controlsChanged = undefined;
  }

  getState(): RunState {
    const batchTier = this.#context?.batchTier;
    const steps = ((batchTier?.passes ?? this.#pipeline)?.getCounts() ?? []).map((step) => ({
      ...step,
      usage: this.#context!.usageTracker.getStepUsage(step.name),
    }));
    const counts = createEmptyCounts();
    for (const step of steps) for (const name of Object.keys(counts) as (keyof Counts)[]) counts[name] += step[name];
    const stall = this.#context?.getStall();
    const finishedCount = counts.succeeded + counts.failed;
    const etaSeconds = this.#etaEstimator.estimateSecondsLeft(
      finishedCount - counts.reused,
      counts.total - finishedCount,
    );
    const progress: Progress = {
      ...createEmptyProgress(),
      ...counts,
      steps,
      ...this.#context?.getSpend(),
      // The state of an idle run must not change, or its status would be rewritten indefinitely.
      secondsLeft: stall || this.#controls.suspend || batchTier?.passes ? undefined : etaSeconds,
    };
    const state = this.#strategy.extendState?.({ progress, stall }) ?? { progress, stall };
    const waitStartTime = batchTier?.getWaitStartTime();
    return { ...state, waitStartTime, progress: { ...state.progress, otherUsage: computeOtherUsage(state.progress) } };
  }

  /** Responses that stopping now would lose. */
  countUnsavedResponses(): number {
    return this.#context?.countUnsavedResponses() ?? 0;
  }

  getProviderError(): string | undefined {
    return this.#context?.getProviderError();
  }

  isQuiescent(): boolean {
    return this.#context?.isQuiescent() ?? false;
  }

  /** Whether the run is suspended, and has canceled its batches and committed their finished rows. */
  hasCanceledBatches(): boolean {
    return this.#context?.batchTier?.hasCanceledBatches ?? false;
  }

  getTraffic(): Traffic {
    return this.#context?.getTraffic() ?? {};
  }

  async stop(): Promise<void> {
    const timeout = sleep(STOP_TIMEOUT_MS, undefined, { ref: false });
    const drained = this.#context?.drain(STOP_GRACE_MS).then(() => this.#errorSampleWriter.save());
    await Promise.race([drained?.catch(() => undefined), timeout]);
    this.#stopped.reject(new ApwaError('Stopped', 'The run was stopped. Its committed responses are kept.'));
  }
}

const SAMPLE_INTERVAL_MS = 1000;
const MAX_SAMPLES = 60;

/** Estimates the remaining time from the last minute's completion rate. */
class EtaEstimator {
  readonly #samples: { time: number; finishedCount: number }[] = [];

  /** `finishedCount` must exclude cache hits, which take no time. */
  estimateSecondsLeft(finishedCount: number, remainingCount: number): number | undefined {
    const now = performance.now();
    if (now - (this.#samples.at(-1)?.time ?? -Infinity) >= SAMPLE_INTERVAL_MS)
      this.#samples.push({ time: now, finishedCount });
    if (this.#samples.length > MAX_SAMPLES) this.#samples.shift();
    const oldest = this.#samples[0]!;
    if (!remainingCount || finishedCount <= oldest.finishedCount) return undefined;
    return Math.ceil((remainingCount * (now - oldest.time)) / (finishedCount - oldest.finishedCount) / 1000);
  }
}
