import { ApwaError, type ErrorInfo, ValidationError } from '../api/errors.ts';
import type { Controls, RunSpec, RunState } from '../api/internal/run.ts';
import type { Progress } from '../api/v1alpha1/status.ts';
import { countFailed } from '../engine/pipeline/error-rows.ts';
import type { PipelineResult } from '../engine/pipeline/pipeline.ts';
import type { RunStrategy, StrategyHost } from '../engine/run.ts';
import { getPlannedStepAlias } from '../engine/scheduler.ts';
import { PLANNER_STEP } from '../engine/usage-tracker.ts';
import { keys } from '../store/keys.ts';
import { ignoreDamage, readRecord, writeRecord } from '../store/record.ts';
import { type PlannerCheckpoint, readPlan, type Round, writePlan } from './checkpoint.ts';
import { buildContextPrompt } from './context-prompt.ts';
import { PlannerModelClient } from './model-client.ts';
import { buildInitialMessages, requestReport, requestReview, runExplorePhase, validatePlan } from './phases.ts';
import { PlanBuilder } from './plan-builder.ts';
import { computePlanId, createEmptyPlan } from './plan.ts';
import { TOOL_DEFINITIONS } from './tools/toolbox.ts';
import { buildTrialSpec, formatBatchResult, formatTrialResult, isLargeBatch, TRIAL_ROWS } from './trial.ts';
import { countJsonBytes } from './truncate.ts';

const DEFAULT_TOKENS = 5_000_000;
const DEFAULT_SUBTASKS = { base: 10_000, perRow: 10 };
const MAX_IDLE_ROUNDS = 3;

type Phase = NonNullable<Progress['manager']>['phase'];

/** Runs the steps that a manager model plans, in rounds of exploring, validating and executing. */
export class PlannedStrategy implements RunStrategy {
  #host!: StrategyHost;
  #builder!: PlanBuilder;
  #client: PlannerModelClient | undefined;
  #checkpoint: PlannerCheckpoint | undefined;
  #phase: Phase = 'Explore';
  #roundNumber = 0;
  #projected: PipelineResult['projected'];
  #lastResult: PipelineResult | undefined;

  /** A planned run always has a budget, because its steps are not known in advance. */
  applyDefaultControls(controls: Controls, spec: RunSpec): Controls {
    const rowCount = Object.values(spec.tables).reduce((sum, table) => sum + table.rows, 0);
    const defaultSubtasks = DEFAULT_SUBTASKS.base + DEFAULT_SUBTASKS.perRow * rowCount;
    const { tokens, cost, subtasks = defaultSubtasks } = controls.budget ?? {};
    return {
      ...controls,
      budget: { tokens: tokens ?? (cost === undefined ? DEFAULT_TOKENS : undefined), cost, subtasks },
    };
  }

  async execute(host: StrategyHost): Promise<PipelineResult> {
    const { spec, store, tables, context } = (this.#host = host);
    const resumed = await ignoreDamage(readRecord<PlannerCheckpoint>(store, keys.run(spec.job, spec.id, 'manager')));
    const storedPlan = resumed ? undefined : await readPlan(spec, store);
    const rounds = storedPlan ? [{ number: 0, turns: [] }] : [];
    const checkpoint = (this.#checkpoint = resumed ?? {
      version: 1,
      plan: storedPlan ?? createEmptyPlan(),
      rounds,
      calls: 0,
      validated: Boolean(storedPlan),
      results: {},
    });
    this.#builder = new PlanBuilder(spec, checkpoint.plan, tables, context.resolver);
    for (const [name, rows] of Object.entries(checkpoint.results)) this.#builder.results.set(name, rows);
    this.#client = new PlannerModelClient(this.#builder, checkpoint.calls);

    for (;;) {
      this.#roundNumber = checkpoint.rounds.at(-1)?.number ?? 0;
      const result = checkpoint.validated
        ? await this.#executePlan(checkpoint.rounds.at(-1)!)
        : (this.#checkTermination() ?? (await this.#planRound()));
      await this.#saveCheckpoint();
      if (result) return result;
    }
  }

  #saveCheckpoint(): Promise<void> {
    const { spec, store } = this.#host;
    const checkpoint = Object.assign(this.#checkpoint!, {
      plan: this.#builder.plan,
      results: Object.fromEntries(this.#builder.results),
      calls: this.#client!.requestCount,
    });
    return this.#host.context.writer.persist(() =>
      writeRecord(store, keys.run(spec.job, spec.id, 'manager'), checkpoint),
    );
  }

  /** Runs one round, up to the validation of its plan. */
  async #planRound(): Promise<undefined> {
    const [builder, client, checkpoint] = [this.#builder, this.#client!, this.#checkpoint!];
    const round: Round = { number: ++this.#roundNumber, turns: [] };
    const contextPrompt = await buildContextPrompt(builder, checkpoint.rounds);
    if (countJsonBytes([buildInitialMessages(contextPrompt), TOOL_DEFINITIONS]) > client.maxRequestBytes) {
      throw new ValidationError(
        'InvalidModel',
        `The contextWindow of Model "${builder.task.manager}" is too small for task.manager, which needs about 16,000 tokens.`,
      );
    }
    try {
      this.#phase = 'Explore';
      await runExplorePhase(builder, client, contextPrompt, round);
      this.#phase = 'Report';
      round.report = await requestReport(client, contextPrompt, round);
      round.outcome = (await validatePlan(builder)) ?? (await this.#reviewPlan(round));
    } catch (error) {
      if (!(error instanceof ApwaError) || error.reason !== 'ManagerCallFailed') throw error;
      round.outcome = `A call to the manager's model failed. ${error.message}`;
      round.broke = error.message;
    }
    checkpoint.validated = round.outcome === undefined;
    checkpoint.rounds.push(round);
    return undefined;
  }

  /** Returns the manager model's feedback if the plan must not run. */
  async #reviewPlan(round: Round): Promise<string | undefined> {
    const builder = this.#builder;
    await builder.pruneSteps();
    const hasRunPlan = this.#checkpoint!.rounds.some(({ delegated }) =>
      delegated?.startsWith(computePlanId(builder.plan)),
    );
    if (hasRunPlan && round.report!.blocked.trim())
      return 'Nothing was delegated: the plan is unchanged and you report being blocked.';
    if (isLargeBatch(builder)) {
      const trial = await this.#runTrial(TRIAL_ROWS);
      round.trial = await formatTrialResult(builder, trial);
      if (countFailed(trial.failures) && !trial.projected!.calls)
        return `Nothing was delegated, because every trial row failed.\n${round.trial}`;
    }
    this.#phase = 'Validate';
    round.verdict = await requestReview(
      builder,
      this.#client!,
      await buildContextPrompt(builder, this.#checkpoint!.rounds),
      round,
    );
    if (round.verdict.approved) return undefined;
    return `The check rejected the batch, which is still staged. Fix this: ${round.verdict.problems.join(' ')}\n${round.trial ?? ''}`;
  }

  async #runTrial(rowCount: number): Promise<PipelineResult> {
    this.#phase = 'Trial';
    const trial = await this.#host.runSteps(buildTrialSpec(this.#builder, rowCount));
    this.#projected = trial.projected;
    return trial;
  }

  async #waitForApproval(): Promise<void> {
    const isApproved = (): boolean =>
      this.#builder.task.approval === 'None' || this.#host.getControls().approved === computePlanId(this.#builder.plan);
    if (isApproved()) return;
    await this.#saveCheckpoint();
    // A trial would run all subtasks of a small plan, so that plan is estimated without requests.
    if (isLargeBatch(this.#builder)) await this.#runTrial(TRIAL_ROWS);
    else this.#projected = await this.#host.estimateSteps(this.#builder.buildPipelineSpec());
    this.#phase = 'Approval';
    while (!isApproved()) await this.#host.waitForControlsChange();
  }

  /** Responses from earlier rounds are cached, so only new and failed rows send requests. */
  async #executePlan(round: Round): Promise<PipelineResult | undefined> {
    const { spec, store } = this.#host;
    const builder = this.#builder;
    const sample = builder.isFinal ? spec.sample : undefined;
    const planError = await validatePlan(builder);
    if (planError) {
      [round.outcome, this.#checkpoint!.validated] = [`It no longer fits the job. ${planError}`, false];
      return undefined;
    }
    if (!sample) await this.#waitForApproval();
    [this.#phase, this.#projected] = ['Run', undefined];
    const result = await this.#host.runSteps({ ...builder.buildPipelineSpec(), sample });

    if (builder.isFinal && result.succeeded) {
      round.outcome = sample ? 'The sample ran.' : 'The batch ran, and every contract holds.';
      await this.#host.context.writer.persist(() => writePlan(spec, store, builder.plan));
      return result;
    }
    if (!sample) for (const [name, rows] of Object.entries(result.steps)) builder.results.set(name, rows);
    round.outcome = await formatBatchResult(builder, result);
    round.delegated = `${computePlanId(builder.plan)} ${countFailed(result.failures)}`;
    this.#checkpoint!.validated = false;
    this.#lastResult = result;
    return undefined;
  }

  /** The result of a run that must end unfinished. Text from the manager model can quote a cell, so the message has none. */
  #checkTermination(): PipelineResult | undefined {
    const { rounds } = this.#checkpoint!;
    const lastRound = rounds.at(-1);
    // A round is productive if it runs a new plan, or the same plan with a different failure count.
    const lastProductiveIndex = rounds.findLastIndex(
      ({ delegated }, i) => delegated && rounds.findIndex((other) => other.delegated === delegated) === i,
    );
    let error: ErrorInfo | undefined;
    if (
      lastRound?.report?.blocked.trim() &&
      !lastRound.verdict &&
      !lastRound.trial &&
      rounds.at(-2)?.report?.blocked.trim()
    ) {
      error = {
        reason: 'ManagerBlocked',
        message:
          'The manager model reports that the task cannot be done with the tables, Models and Capabilities in spec.task.',
      };
    } else if (rounds.length - 1 - lastProductiveIndex >= MAX_IDLE_ROUNDS) {
      error = {
        reason: 'ManagerStuck',
        message: `The manager model ran no new plan in ${MAX_IDLE_ROUNDS} consecutive rounds (task.manager=${this.#builder.task.manager}). ${lastRound!.broke ?? 'Try a stronger model or a clearer task.'}`,
      };
    } else if (this.#roundNumber >= this.#builder.task.maxRounds) {
      error = {
        reason: 'RoundsExhausted',
        message: `The job is not done after ${this.#roundNumber} rounds. Raise task.maxRounds or make the task clearer.`,
      };
    }
    if (!error) return undefined;
    const { failures = [], outputs = {}, succeeded = true } = this.#lastResult ?? {};
    const reasons = [...new Set(failures.map(({ reason }) => reason))].join(', ');
    const failureSummary = succeeded
      ? ''
      : failures.length
        ? ` ${countFailed(failures)} subtasks failed: ${reasons}.`
        : ' A contract does not hold.';
    return {
      reason: error.reason,
      message: error.message + failureSummary,
      succeeded: false,
      failures,
      outputs,
      steps: Object.fromEntries(this.#builder.results),
    };
  }

  extendState({ progress, stall }: RunState): RunState {
    const plan = this.#phase === 'Approval' || this.#phase === 'Run' ? computePlanId(this.#builder.plan) : undefined;
    const usage = this.#client && this.#host.context.usageTracker.getStepUsage(PLANNER_STEP);
    const manager = {
      round: this.#roundNumber,
      calls: this.#client?.requestCount ?? 0,
      phase: this.#phase,
      plan,
      usage,
    };
    const steps = progress.steps.map((step, i) => ({ ...step, name: getPlannedStepAlias(i) }));
    const state = { progress: { ...progress, steps, manager, projected: this.#projected }, stall };
    if (this.#phase !== 'Approval') return state;

    const { calls, inputTokens, outputTokens, cost } = this.#projected!;
    const price = `about ${calls} calls, ${inputTokens + outputTokens} tokens${cost ? `, cost ${Number(cost.toPrecision(3))}` : ''}`;
    const message = `Plan ${plan} would take ${price}.`;
    return { progress: { ...state.progress, secondsLeft: undefined }, stall: { reason: 'AwaitingApproval', message } };
  }
}
