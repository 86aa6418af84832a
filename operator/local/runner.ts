import { addAbortListener } from 'node:events';
import { SubtaskRunner } from '../agents/subtask.ts';
import { addFailureHint, formatPlanHint } from '../api/cli-hints.ts';
import {
  buildConditions,
  createCompleteState,
  createFailedState,
  createReadyState,
  createStalledState,
  type ResourceState,
} from '../api/conditions.ts';
import { ApwaError, type ErrorInfo, ValidationError, withErrorContext } from '../api/errors.ts';
import type { Controls, RunResult, RunSpec, RunState } from '../api/internal/run.ts';
import { APPROVED_PLAN_ANNOTATION } from '../api/v1alpha1/fields.ts';
import type { Resource } from '../api/v1alpha1/kinds.ts';
import type { Progress } from '../api/v1alpha1/status.ts';
import { getDriftCondition } from '../api/v1alpha1/step-optimization.ts';
import { computeFingerprint } from '../common/json.ts';
import { createRun } from '../create-run.ts';
import { buildProjection, estimateRun } from '../engine/estimate/dry-run.ts';
import { listRunsWithBatches } from '../engine/batch/stored-state.ts';
import { createEmptyProgress, type Run } from '../engine/run.ts';
import {
  buildControls,
  computeInputsHash,
  computeWorkHash,
  createRunSnapshot,
  getRunTier,
  listJobInputs,
} from '../engine/snapshot.ts';
import { DirectBatchGateway } from '../llm/batch/gateway.ts';
import type { ReadKey } from '../llm/language-model.ts';
import { readPlannedSpec } from '../planner/checkpoint.ts';
import { readImage } from '../store/images.ts';
import { assignmentKeys, keys } from '../store/keys.ts';
import { writeRecord } from '../store/record.ts';
import type { Store } from '../store/store.ts';
import { exportTable } from '../tables/export.ts';
import type { SourceAccess } from '../tables/sources.ts';
import type { Tables } from '../tables/tables.ts';
import { Catalog, INTERRUPTED, type Runnable } from './catalog.ts';
import { formatBound } from './format.ts';
import { withModelBudgets } from './model-budgets.ts';
import { optimizeLocally } from './optimize-graph.ts';
import type { LocalRunOptions } from './run-locally.ts';
import { createRunningState, lockJob, saveLocalObject } from './state-directory.ts';

const TICK_MS = 100;
const TICKS_PER_STATUS_WRITE = 10;
// Twice the longest backoff of a store write, so that every failed write has been retried.
const STORE_STALL_TICKS = 100;

const SUSPENDED: ErrorInfo = { reason: 'Suspended', message: 'Unset spec.suspend to run it.' };

type AgentJob = Resource<'AgentJob'>;

interface LocalRunnerOptions extends LocalRunOptions {
  store: Store;
  tables: Tables;
  access: SourceAccess;
  scratchDirectory: string;
}

/** Runs AgentJobs and optimizations in this process, one at a time and each after those that it depends on. */
export class LocalRunner {
  readonly catalog: Catalog;
  readonly options: LocalRunnerOptions;
  readonly #isReady = new Map<Runnable, boolean>();
  #isInterrupted = false;

  constructor(options: LocalRunnerOptions) {
    this.options = options;
    this.catalog = new Catalog({
      ...options,
      onOmissions: options.listener.onOmissions?.bind(options.listener),
      runDependency: (object) => this.run(object),
    });
  }

  /** Runs `object` at most once, sets its status, and resolves to whether it is Ready. */
  async run(object: Runnable): Promise<boolean> {
    if (this.#isReady.has(object) || this.#isInterrupted) return this.#isReady.get(object) ?? false;
    const { listener, dryRun, stateDirectory } = this.options;
    this.#isReady.set(object, false);
    const state = await this.#computeState(object);
    object.metadata.generation = 1;
    object.status = { ...object.status, observedGeneration: 1, conditions: buildConditions(state, 1) };
    listener.onFinalState?.(object, state);
    // The stored status belongs to the lock's holder, or to the previous run if this one was aborted before it started.
    const keepsStoredStatus =
      state.reason === 'AlreadyRunning' || (state.reason === 'Interrupted' && !object.status.run);
    if (!dryRun && !keepsStoredStatus) await saveLocalObject(stateDirectory, object);
    this.#isInterrupted ||= state.reason === 'Interrupted';
    this.#isReady.set(object, state.phase === 'Ready');
    return state.phase === 'Ready';
  }

  async #computeState(object: Runnable): Promise<ResourceState> {
    if (this.options.signal?.aborted) return createStalledState(INTERRUPTED);
    try {
      return await (object.kind === 'AgentJob' ? this.#runJob(object) : optimizeLocally(this, object));
    } catch (error) {
      if (!(error instanceof ApwaError) || error instanceof ValidationError) throw error;
      if (error.reason !== 'DryRun') return createStalledState(error);
      return this.#skipEstimate(`${object.kind} ${object.metadata.name} cannot be estimated yet. ${error.message}`);
    }
  }

  #skipEstimate(message: string): ResourceState {
    this.options.listener.onEstimateText?.(message);
    return createReadyState('DryRun', `No call was made. ${message}`);
  }

  async execute(
    owner: Runnable,
    spec: RunSpec,
    controls: Controls,
  ): Promise<RunResult | Required<Pick<RunState, 'progress' | 'stall'>>> {
    const { manifests, store, tables, scratchDirectory, access, stateDirectory, listener, signal } = this.options;
    if (signal?.aborted) throw new ApwaError(INTERRUPTED.reason, INTERRUPTED.message);
    lockJob(stateDirectory, scratchDirectory, spec.job);
    // As on a cluster, so that `apwa job results --partial` can replay the run.
    await writeRecord(store, keys.run(spec.job, spec.id, 'spec'), spec);
    const readKey: ReadKey = ({ name, key }) => access.readSecret(name, key);
    const executor = new SubtaskRunner(spec, readKey, undefined, (digest) => readImage(store, digest));
    const batchGateway = new DirectBatchGateway(spec.models, readKey);
    const run = await createRun({ spec, controls, store, tables, scratchDirectory, executor, batchGateway });
    // For the dashboard. A failed write only delays the progress that it shows.
    const conditions = buildConditions(createRunningState(), 1);
    let statusWrite = Promise.resolve();
    const saveStatus = ({ progress }: RunState): void => {
      const status = { run: spec.id, progress, conditions };
      statusWrite = statusWrite.then(() =>
        saveLocalObject(stateDirectory, { ...owner, status }).catch(() => undefined),
      );
    };
    // Until this write, the stored status names the previous run.
    saveStatus(run.getState());
    await statusWrite;
    const outcome = await withErrorContext(
      manifests.getSourceLocation(owner),
      withModelBudgets({ stateDirectory, scratchDirectory, controls, consumer: run }, () =>
        this.#runWithProgress(owner, run, saveStatus),
      ),
    ).finally(() => {
      executor.close();
      batchGateway.close();
      return statusWrite;
    });
    const isStalled = 'stall' in outcome;
    const { progress } = isStalled ? run.getState() : outcome;
    listener.onRunEnd?.(owner, {
      progress,
      providerError: run.getProviderError(),
      unsavedResponseCount: isStalled ? run.countUnsavedResponses() : 0,
    });
    return isStalled ? { progress, stall: this.#addStallHint(outcome.stall, spec.job, progress) } : outcome;
  }

  /** Nothing outside this process can change the run's controls, so a stall ends it, as an abort does. */
  async #runWithProgress(
    owner: Runnable,
    run: Run,
    saveStatus: (state: RunState) => void,
  ): Promise<RunResult | { stall: ErrorInfo }> {
    const { listener, signal } = this.options;
    let stall: ErrorInfo | undefined;
    const stopRun = (cause: ErrorInfo): void => {
      if (!stall) void run.stop();
      stall ??= cause;
    };
    const observer = listener.onRunStart?.(owner, () => run.countUnsavedResponses());
    let tickCount = 0;
    let storeStallTicks = 0;
    const timer = setInterval(() => {
      const state = run.getState();
      // Failing store writes end the run only once no response would be lost.
      const isStoreStall = state.stall?.reason === 'StoreUnavailable';
      storeStallTicks = isStoreStall && !run.countUnsavedResponses() ? storeStallTicks + 1 : 0;
      if (state.stall && (!isStoreStall || storeStallTicks > STORE_STALL_TICKS)) stopRun(state.stall);
      if (run.hasCanceledBatches()) stopRun(SUSPENDED);
      if (++tickCount % TICKS_PER_STATUS_WRITE === 0) saveStatus(state);
      observer?.onTick(state, Boolean(stall));
    }, TICK_MS);
    const abortListener = signal && addAbortListener(signal, () => stopRun(INTERRUPTED));
    try {
      return await run.execute();
    } catch (error) {
      if (!stall || !(error instanceof ApwaError) || error.reason !== 'Stopped') throw error;
      return { stall };
    } finally {
      clearInterval(timer);
      abortListener?.[Symbol.dispose]();
      observer?.close?.();
    }
  }

  #addStallHint({ reason, message }: ErrorInfo, job: string, { manager, batches }: Progress): ErrorInfo {
    const { stateDirectory: state, formatOption } = this.options;
    const outstanding = batches?.filter(({ phase }) => phase !== 'Deleting' && phase !== 'Done') ?? [];
    if (reason === 'Interrupted' && outstanding.length) {
      const summary = outstanding.some(({ id }) => id)
        ? 'Its batches continue at the provider.'
        : 'The provider has not confirmed its batches, which may exist.';
      const advice = 'Run the same command again to collect them, or with spec.suspend set to cancel them.';
      return { reason, message: `${summary} ${advice}` };
    }
    if (reason === 'AwaitingApproval')
      return { reason, message: `${message} ${formatPlanHint(job, manager!.plan!, { state })}` };
    if (reason === 'SubtasksFailing') return addFailureHint({ reason, message }, { job }, { state });
    if (reason !== 'KeyMissing') return { reason, message };
    const option = formatOption('secret', 'SECRET/KEY', 'VARIABLE');
    return { reason, message: `${message} Add the Secret to the manifests, or set ${option}.` };
  }

  /** The same work on the same inputs resumes its run, with its spend. Once that run has ended, the next one starts. */
  async #createSnapshot(job: AgentJob): Promise<RunSpec> {
    const { manifests, store } = this.options;
    const inputs = await this.catalog.resolveInputs(await listJobInputs(job.spec), manifests.getSourceLocation(job));
    const identity = [computeWorkHash(job.spec), computeInputsHash(inputs), getRunTier(job.spec)].filter(Boolean);
    for (let runNumber = 1; ; runNumber++) {
      const id = `${computeFingerprint(identity, 10)}-${runNumber}`;
      if (!(await store.has(keys.run(job.metadata.name, id, 'result'))))
        return createRunSnapshot(job.metadata.name, id, job.spec, inputs);
    }
  }

  async #runJob(job: AgentJob): Promise<ResourceState> {
    const { manifests, access, approve, dryRun } = this.options;
    const sourceLocation = manifests.getSourceLocation(job);
    const spec = await this.#createSnapshot(job);
    const controls = buildControls(
      job.spec,
      spec.models,
      approve ?? job.metadata.annotations?.[APPROVED_PLAN_ANNOTATION],
    );
    if (dryRun) return withErrorContext(sourceLocation, this.#estimateJob(job, spec));
    // A sample is a side run, after which the user returns to the full one.
    const cancelStall = spec.sample
      ? undefined
      : await this.#cancelBatches(job, controls.suspend ? undefined : spec.id);
    if (cancelStall) return createStalledState(cancelStall);
    if (controls.suspend) return createStalledState(SUSPENDED);
    for (const { export: target } of spec.outputs)
      if (target?.volume) await withErrorContext(sourceLocation, access.mountVolume(target.volume.claimName));

    const outcome = await this.execute(job, spec, controls);
    job.status = { run: spec.id, progress: outcome.progress };
    const state = 'stall' in outcome ? createStalledState(outcome.stall) : await this.#publishResult(spec, outcome);
    return { ...state, extraConditions: { ...state.extraConditions, ...getDriftCondition(outcome.progress) } };
  }

  /** Cancels the batches of the job's runs other than `keptRunId`, and commits their finished rows. */
  async #cancelBatches(job: AgentJob, keptRunId: string | undefined): Promise<ErrorInfo | undefined> {
    const { store } = this.options;
    for (const spec of await listRunsWithBatches(store, job.metadata.name)) {
      if (spec.id === keptRunId) continue;
      const outcome = await this.execute(job, spec, buildControls({ suspend: true }, spec.models));
      // `execute` has stored a Running status, which `run` replaces after an interrupt only if `status.run` is set.
      job.status = { run: spec.id, progress: outcome.progress };
      if (!('stall' in outcome) || outcome.stall.reason === SUSPENDED.reason) continue;
      if (outcome.stall.reason === INTERRUPTED.reason) return INTERRUPTED;
      const advice = `To abandon them, delete ${store.locate(assignmentKeys.run(spec.job, spec.id))}.`;
      return {
        ...outcome.stall,
        message: `The batches of run ${spec.id} are not canceled. ${outcome.stall.message} ${advice}`,
      };
    }
    return undefined;
  }

  async #estimateJob(job: AgentJob, spec: RunSpec): Promise<ResourceState> {
    const { store, scratchDirectory, listener } = this.options;
    const plannedSpec = await readPlannedSpec(spec, store);
    if (!plannedSpec) {
      return this.#skipEstimate(
        `AgentJob ${spec.job} has no plan yet, so its cost is unknown. --sample plans it and projects the cost.`,
      );
    }
    const { budget, serviceTier } = job.spec;
    const estimate = await estimateRun(plannedSpec, store, scratchDirectory, { budget, serviceTier });
    listener.onJobEstimate?.(spec.job, estimate);
    job.status = { progress: { ...createEmptyProgress(), projected: buildProjection(estimate) } };
    return createReadyState('DryRun', `No call was made. ${formatBound(estimate)}`);
  }

  async #publishResult(spec: RunSpec, result: RunResult): Promise<ResourceState> {
    const { tables, access, stateDirectory, listener } = this.options;
    await listener.onJobResult?.(spec, result, tables);
    if (!result.succeeded) return createFailedState(addFailureHint(result, spec, { state: stateDirectory }));
    const outputs = (result.publish ? spec.outputs : []).map(({ name, export: target }) => ({
      target,
      table: this.catalog.publish(name, result.outputs[name]!.table!, { job: spec.job, run: spec.id }),
    }));
    for (const { table, target } of outputs) if (target) await exportTable(tables, table, target, access);
    return createCompleteState(result);
  }
}
