import { addAbortListener } from 'node:events';
import type { ErrorInfo } from '../../api/errors.ts';
import type { StageRecord } from '../../api/internal/batch.ts';
import type { StepTables } from '../../api/internal/run.ts';
import type { Step } from '../../api/v1alpha1/job.ts';
import type { Progress } from '../../api/v1alpha1/status.ts';
import { readImage } from '../../store/images.ts';
import type { FinishedSteps } from '../cache/finished-steps.ts';
import type { CacheOptions } from '../cache/response-cache.ts';
import type { PipelineContext } from '../pipeline/node.ts';
import type { Pipeline, PipelineSpec } from '../pipeline/pipeline.ts';
import type { SubtaskResult } from '../resolver.ts';
import { type PassOptions, PassResolver } from './pass-resolver.ts';
import {
  DIVERGING,
  isDiverging,
  recordProgress,
  mergeCounts,
  PassTables,
  recordPass,
  resumeStage,
  selectReadySteps,
} from './stage.ts';
import { BatchSubmitter } from './submitter.ts';
import type { BatchTracker } from './tracker.ts';

export interface PassHost extends CacheOptions, Pick<PassOptions, 'spec' | 'services' | 'cache' | 'standardResolver'> {
  tracker: BatchTracker;
  /** Builds a pipeline with the run's other services. */
  preparePipeline(spec: PipelineSpec, services: Pick<PipelineContext, 'tables' | 'resolver'>): Promise<Pipeline>;
}

export interface CompletedSteps {
  pipeline: Pipeline;
  steps: Record<string, StepTables>;
}

/** What follows a pass that left subtasks pending. */
export interface PassEnd {
  needsAnotherPass: boolean;
  /** Applies once no batch is outstanding. */
  stall?: ErrorInfo;
}

/**
 * Runs one list of steps in passes. A pass reads the rows, commits the subtasks whose responses have been collected,
 * puts the next request of every other one in a batch, and drops its row. Memory therefore does not grow with the
 * table, and a restart is only another pass.
 */
export class StepPasses {
  readonly stage: StageRecord;
  retryCount = 0;
  readonly #host: PassHost;
  readonly #spec: PipelineSpec;
  readonly #initialCounts: Progress['steps'];
  readonly #finishedSteps: FinishedSteps;
  readonly #standardFailures = new Map<string, SubtaskResult>();
  #unavailableModels = new Set<string>();
  #tables: PassTables | undefined;
  #latestPipeline: Pipeline | undefined;
  #runningPipeline: Pipeline | undefined;
  #sampling: Promise<Record<string, StepTables>> = Promise.resolve({});
  #submittingPass: AbortController | undefined;

  constructor(host: PassHost, spec: PipelineSpec, initialCounts: Progress['steps'], finishedSteps: FinishedSteps) {
    const { state } = host.services;
    this.stage = state.stage = resumeStage(spec, state.stage);
    this.#host = host;
    this.#spec = spec;
    this.#initialCounts = initialCounts;
    this.#finishedSteps = finishedSteps;
  }

  getCounts(): Progress['steps'] {
    return mergeCounts(this.stage, this.#initialCounts, this.#runningPipeline?.getCounts() ?? []);
  }

  #countSucceeded(): number {
    return Object.values(this.stage.counts).reduce((sum, { succeeded }) => sum + succeeded, 0);
  }

  /** Between two passes, it returns the previous sample. */
  sampleErrors(): Promise<Record<string, StepTables>> {
    return (this.#sampling = this.#latestPipeline?.sampleErrors() ?? this.#sampling);
  }

  /** Ends `runSubmittingPass` early. It records no further batch. */
  abandonPass(): void {
    this.#submittingPass?.abort();
  }

  async runSubmittingPass(): Promise<CompletedSteps | PassEnd> {
    const { services, tracker } = this.#host;
    const { state, ended } = services;
    if (isDiverging(this.stage)) {
      await this.runCommittingPass();
      return { needsAnotherPass: false, stall: DIVERGING };
    }
    const { revision, storedCount } = state;
    const succeededCount = this.#countSucceeded();
    const controller = (this.#submittingPass = new AbortController());
    const submitter = new BatchSubmitter(
      services,
      tracker,
      this.#spec.models,
      AbortSignal.any([controller.signal, ended]),
    );
    const readySteps = await selectReadySteps(this.#spec.steps, this.stage.completeSteps);
    const { pipeline, steps, resolver } = await this.#runPipeline(readySteps, controller, submitter);
    const { gate, readCount, hasSuccess } = resolver.executor;
    if (steps)
      recordProgress(this.stage, storedCount, readCount, hasSuccess || this.#countSucceeded() > succeededCount);
    const hasPending = pipeline.getCounts().some(({ pending }) => pending);
    const failureStall = hasPending ? (isDiverging(this.stage) ? DIVERGING : gate.getStall()) : undefined;
    if (failureStall) controller.abort();
    await submitter.flush();
    ended.throwIfAborted();
    if (!steps) return { needsAnotherPass: true };

    state.committedRevision = revision;
    if (!hasPending && readySteps.length === this.#spec.steps.length) return { pipeline, steps };
    const blockages = [...submitter.blockages];
    const unavailableModels = blockages.flatMap(([model, { isUnavailable }]) => (isUnavailable ? model : []));
    // A Model is tried again after each pass that used its fallback.
    this.#unavailableModels = new Set(
      unavailableModels.length ? [...this.#unavailableModels, ...unavailableModels] : [],
    );
    const hasNewSteps = (await selectReadySteps(this.#spec.steps, this.stage.completeSteps)).length > readySteps.length;
    return {
      needsAnotherPass: hasNewSteps || unavailableModels.length > 0 || gate.needsAnotherPass,
      stall: failureStall ?? blockages.find(([, { stall }]) => stall)?.[1].stall,
    };
  }

  /** Commits the subtasks whose responses have been collected, and sends nothing. */
  async runCommittingPass(): Promise<void> {
    const { state, ended } = this.#host.services;
    const { revision } = state;
    const { completeSteps } = this.stage;
    // An optimized step that has no batch may still have to choose its plan, which needs requests.
    const steps = (await selectReadySteps(this.#spec.steps, completeSteps)).filter(
      ({ name, optimize }) =>
        !optimize || completeSteps.includes(name) || state.batches.some(({ step }) => step === name),
    );
    await this.#runPipeline(steps, new AbortController(), undefined);
    ended.throwIfAborted();
    state.committedRevision = revision;
  }

  /** `steps` in the result is undefined if the pass was abandoned. */
  async #runPipeline(
    readySteps: Step[],
    controller: AbortController,
    submitter: BatchSubmitter | undefined,
  ): Promise<Partial<CompletedSteps> & { pipeline: Pipeline; resolver: PassResolver }> {
    const { stage } = this;
    const signal = AbortSignal.any([controller.signal, this.#host.services.ended]);
    const completeSteps = [...stage.completeSteps];
    const resolver = new PassResolver({
      ...this.#host,
      submitter,
      readImage: (digest) => readImage(this.#host.store, digest),
      standardFailures: this.#standardFailures,
      unavailableModels: this.#unavailableModels,
      completeSteps,
      signal,
      onIncompleteStep: (step) => {
        stage.completeSteps = stage.completeSteps.filter((name) => name !== step);
        controller.abort();
      },
    });
    const hasAllSteps = readySteps.length === this.#spec.steps.length;
    const spec = hasAllSteps ? this.#spec : { ...this.#spec, steps: readySteps, outputs: [] };
    const pipeline = await this.#host.preparePipeline(spec, { tables: await this.#replaceTables(), resolver });
    this.#latestPipeline = this.#runningPipeline = pipeline;
    const abandoned = Promise.withResolvers<undefined>();
    const listener = addAbortListener(signal, () => abandoned.resolve(undefined));
    try {
      const steps = await Promise.race([pipeline.runSteps(this.#finishedSteps), abandoned.promise]);
      // A pass that sends nothing fails the subtasks of complete steps that it cannot finish.
      const counts = pipeline.getCounts().filter(({ name }) => submitter ?? !completeSteps.includes(name));
      recordPass(stage, counts, Boolean(steps));
      return { pipeline, steps, resolver };
    } finally {
      listener[Symbol.dispose]();
      resolver.close();
      this.retryCount += resolver.retryCount;
      this.#runningPipeline = undefined;
    }
  }

  async #replaceTables(): Promise<PassTables> {
    const { store, scratchDirectory, writer } = this.#host;
    await this.close();
    const tables = (this.#tables = new PassTables(store, scratchDirectory, this.stage));
    tables.persist = (write) => writer.persist(write);
    return tables;
  }

  async close(): Promise<void> {
    this.#latestPipeline = undefined;
    await Promise.allSettled([this.#sampling]);
    await this.#tables?.close();
  }
}
