import type { RunSpec } from '../../api/internal/run.ts';
import { DEFAULT_CONFIDENCE, type StepOptimization } from '../../api/v1alpha1/step-optimization.ts';
import { computeFingerprint } from '../../common/json.ts';
import { formatInteger } from '../../common/text.ts';
import { KeyIndex } from '../../engine/cache/keys.ts';
import { hasImages } from '../../engine/packing/pack-size.ts';
import type { OptimizationTarget, StepOptimizer } from '../../engine/pipeline/optimized-step.ts';
import { ClassifierPlan } from '../../engine/plans/classifier-plan.ts';
import { type Decision, type PlanRecord, readPlanRecord, writePlanRecord } from '../../engine/plans/plan-record.ts';
import type { PlanSelection } from '../../engine/plans/plan-router.ts';
import {
  createFallbackPlans,
  createPlans,
  isCachedUnderAny,
  type ModelPlan,
  type Plan,
} from '../../engine/plans/plan.ts';
import type { ResolveRequest } from '../../engine/resolver.ts';
import type { RunContext } from '../../engine/run-context.ts';
import type { Store } from '../../store/store.ts';
import { mean } from '../statistics.ts';
import { auditPlan, MAX_AUDIT_ROWS } from './audit.ts';
import { ClassifierCandidates } from './classifier/candidates.ts';
import { computeSharedFraction, listCheaperPlans } from './prices.ts';
import {
  buildCandidateReport,
  buildClassReports,
  formatAuditMessage,
  formatFailureNotice,
  formatPassedMessage,
  formatRefusedMessage,
  roundPrice,
  scalePrice,
} from './report.ts';
import { BatchPendingError, SampleRunner } from './sample-runner.ts';
import { ReservoirSample } from './sample.ts';
import { selectCandidate } from './selection.ts';

/** Rows that measure the reference's tokens, and so rank the candidates. The test does not use them. */
const PILOT_ROW_COUNT = 16;
/** The sample holds this many times the rows in which the target allows one disagreement, within the two limits. */
const SAMPLE_SIZE = { factor: 150, min: 1500, max: 20_000 };
/** After a refusal, a step is tested again only at this multiple of its size, so that a weak plan gets few attempts. */
const RETEST_GROWTH_FACTOR = 4;
/** From this size, a test in the Batch tier can afford standard prices instead of waiting for a batch in each round. */
const MIN_STANDARD_TIER_REQUESTS = 50_000;

export interface OptimizerHost {
  spec: RunSpec;
  store: Store;
  context: RunContext;
  isFlex: boolean;
}

interface Sample {
  requests: ResolveRequest[];
  /** In a test, those of `requests` that had a cached output under a candidate, and none under the reference. */
  answeredRequests: ResolveRequest[];
  subtaskCount: number;
  /** The distinct requests that have no cached output. */
  requestCount: number;
}

/** Decides one step's plan for one run. */
class StepDecider {
  readonly #host: OptimizerHost;
  readonly #target: OptimizationTarget;
  readonly #reference: Plan;
  readonly #candidates: ModelPlan[];
  readonly #fallbacks: Plan[];
  readonly #requestedKeys: Set<string>;
  readonly #inputHash: string;
  readonly #scope: string;
  readonly #unit: StepOptimization['unit'];
  /** A manager model writes the schema of a planned step, and can copy cells into it. */
  readonly #showsClasses: boolean;

  constructor(host: OptimizerHost, target: OptimizationTarget, requestedKeys: Set<string>) {
    const { reference, candidates } = createPlans(target.setup, host.context.cache);
    this.#host = host;
    this.#target = target;
    this.#reference = reference;
    this.#candidates = candidates;
    this.#fallbacks = createFallbackPlans(target.setup, host.context.cache);
    this.#requestedKeys = requestedKeys;
    this.#inputHash = computeFingerprint([host.spec.job, target.table.digest]);
    this.#scope = computeFingerprint([host.spec.id, this.#inputHash]);
    this.#unit = target.setup.template.modelSpec!.pricing ? 'Cost' : 'Tokens';
    this.#showsClasses = !host.spec.task;
  }

  #findPlan(decision: Decision | undefined): Plan | undefined {
    if (decision?.classifier)
      return new ClassifierPlan(this.#target.setup, this.#host.context.cache, decision.classifier, this.#inputHash);
    return this.#candidates.find(({ name }) => name === decision?.report.plan);
  }

  #writeRecord(record: PlanRecord): Promise<void> {
    const { spec, store, context } = this.#host;
    return context.writer.persist(() => writePlanRecord(store, spec.job, this.#target.setup, record));
  }

  #createRunner(isStandardTier: boolean): SampleRunner {
    const { spec, isFlex } = this.#host;
    return new SampleRunner({
      setup: this.#target.setup,
      spec,
      reference: this.#reference,
      isDiscounted: isFlex || spec.serviceTier === 'Batch',
      isStandardTier: isStandardTier && spec.serviceTier === 'Batch',
      requestedKeys: this.#requestedKeys,
    });
  }

  async #listAnsweredIndexes(entries: { index: number; item: ResolveRequest }[]): Promise<number[]> {
    for (const { template } of this.#candidates) await this.#host.context.cache.open(template);
    const isAnswered = async (request: ResolveRequest): Promise<boolean> =>
      !(await this.#reference.isCached(request)) && isCachedUnderAny(this.#candidates, request);
    const flags = await Promise.all(entries.map(({ item }) => isAnswered(item)));
    return entries.filter((_, position) => flags[position]).map(({ index }) => index);
  }

  /** Samples all subtasks, or with `auditedPlan` only the new ones. A checkpoint gives the same sample after a restart. */
  async #drawSample(record: PlanRecord, maxCount: number, auditedPlan?: Plan): Promise<Sample> {
    const checkpoint = record.checkpoint?.input === this.#inputHash ? record.checkpoint : undefined;
    const storedIndexes = new Set(checkpoint?.indexes);
    const reservoir = new ReservoirSample<ResolveRequest>(parseInt(this.#inputHash.slice(0, 8), 16), maxCount);
    const newKeys = new KeyIndex();
    const plans = [this.#reference, ...this.#fallbacks, ...(auditedPlan ? [auditedPlan] : [])];
    const isNew = async (request: ResolveRequest): Promise<boolean> => !(await isCachedUnderAny(plans, request));
    for await (const requests of this.#target.readRequests()) {
      this.#host.context.ended.throwIfAborted();
      const newFlags = checkpoint ? [] : await Promise.all(requests.map(isNew));
      for (const [index, request] of requests.entries()) {
        if (newFlags[index]) newKeys.increment(request.key);
        const isEligible = !auditedPlan || (newFlags[index] ?? storedIndexes.has(reservoir.itemCount));
        reservoir.add(request, request.bytes, isEligible);
      }
    }
    const entries = reservoir.listEntries();
    const { requestCount = newKeys.size } = checkpoint ?? {};
    const answeredIndexes = checkpoint
      ? checkpoint.answeredIndexes
      : auditedPlan
        ? []
        : await this.#listAnsweredIndexes(entries);
    if (!checkpoint && requestCount) {
      const indexes = auditedPlan && entries.map(({ index }) => index);
      await this.#writeRecord({
        ...record,
        checkpoint: { input: this.#inputHash, requestCount, indexes, answeredIndexes },
      });
    }
    const answeredIndexSet = new Set(answeredIndexes);
    return {
      requests: entries.map(({ item }) => item),
      answeredRequests: entries.flatMap(({ index, item }) => (answeredIndexSet.has(index) ? [item] : [])),
      subtaskCount: reservoir.itemCount,
      requestCount,
    };
  }

  async #testCandidates(record: PlanRecord): Promise<Decision> {
    const optimize = this.#target.setup.step.optimize!;
    const { minAgreement, confidence = DEFAULT_CONFIDENCE } = optimize;
    const { factor, min, max } = SAMPLE_SIZE;
    const maxCount = Math.min(max, Math.max(min, Math.round(factor / (1 - minAgreement))));
    const { requests, answeredRequests, subtaskCount, requestCount } = await this.#drawSample(
      record,
      PILOT_ROW_COUNT + maxCount,
    );
    const earlier = record.decision;
    if (earlier?.report.outcome === 'Refused' && requestCount < RETEST_GROWTH_FACTOR * earlier.requestCount)
      return { ...earlier, report: { ...earlier.report, testPrice: 0, saving: 0 } };

    const createDecision = (report: Omit<StepOptimization, 'unit'>): Decision => ({
      scope: this.#scope,
      requestCount,
      report: { ...report, unit: this.#unit },
    });
    const tooFewRows = {
      outcome: 'TooFewRows',
      message: `${formatInteger(requestCount)} uncached rows cannot repay a test of minAgreement ${minAgreement}, so the reference runs.`,
    } as const;
    // No test can pass on fewer rows than this, and it may use at most half of them.
    if (requestCount < 2 * Math.max(PILOT_ROW_COUNT, 1 / (1 - minAgreement))) return createDecision(tooFewRows);

    this.#target.setReport({
      outcome: 'Testing',
      message: 'Cheaper plans are being tested on a sample.',
      unit: this.#unit,
    });
    const runner = this.#createRunner(requestCount >= MIN_STANDARD_TIER_REQUESTS);
    const pilot = requests.splice(0, PILOT_ROW_COUNT);
    // The first response fills the provider's prompt cache, so that the others show the price of a full run.
    await runner.runReference(pilot.slice(0, 1));
    await runner.runReference(pilot);
    const sharedFraction = computeSharedFraction(pilot);
    const canPack = !pilot.every(hasImages);
    const plans = listCheaperPlans(
      this.#candidates.filter(({ rowsPerRequest }) => canPack || rowsPerRequest === 1),
      runner.getReferenceTokens(),
      sharedFraction,
      runner.getReferencePrice(),
    );
    const candidates = plans.map(({ plan, estimatedPrice }) => ({
      name: plan.name,
      estimatedPrice,
      rowsPerRequest: plan.rowsPerRequest,
      compareRows: (start: number, end: number) => runner.compareRows(plan, requests.slice(start, end)),
    }));
    const { cache, ended } = this.#host.context;
    const classifierCandidates =
      optimize.embeddingModel === undefined
        ? undefined
        : new ClassifierCandidates({
            target: this.#target,
            cache,
            runner,
            ended,
            inputHash: this.#inputHash,
            pilot,
            sample: requests,
            requestCount,
          });
    const results = await selectCandidate([...candidates, ...(classifierCandidates?.listCandidates() ?? [])], {
      minAgreement,
      confidence,
      populationSize: subtaskCount - pilot.length,
      sampleSize: requests.length,
      requestCount,
      classCount: runner.comparator.classCount,
      getReferencePrice: () => runner.getReferencePrice(),
    });

    const passed = results.find(({ outcome }) => outcome === 'Passed');
    const tested = passed ?? results.find(({ rowCount }) => rowCount);
    const referencePrice = runner.getReferencePrice();
    const rowSaving = passed ? referencePrice - passed.price : 0;
    // After a refusal the reference runs every row anyway.
    const testCost = runner.testCost + (passed ? runner.sumReferencePrices(answeredRequests) : 0);
    const failureNotice = formatFailureNotice(results);
    const measurements = {
      referencePrice: scalePrice(referencePrice),
      trainingRows: classifierCandidates?.trainingRowCount || undefined,
      testPrice: roundPrice(testCost),
      saving: roundPrice(Math.max(0, requestCount - runner.referenceRowCount) * rowSaving - testCost),
      candidates: results.map((result) => buildCandidateReport(result, this.#showsClasses)),
      classes: tested && this.#showsClasses ? buildClassReports(tested.classes) : undefined,
    };
    if (passed) {
      const message = formatPassedMessage(passed, optimize) + failureNotice;
      const classifier = classifierCandidates?.classifiers.get(passed.name);
      return { ...createDecision({ outcome: 'Passed', message, plan: passed.name, ...measurements }), classifier };
    }
    if (tested || classifierCandidates?.hasTrained)
      return createDecision({
        outcome: 'Refused',
        message: formatRefusedMessage(optimize) + failureNotice,
        ...measurements,
      });
    const message = 'No plan would cost at least 10% less than the reference, so the reference runs.';
    return createDecision({ ...(results.length ? tooFewRows : { outcome: 'NoSaving', message }), ...measurements });
  }

  async #auditPlan(record: PlanRecord, plan: Plan): Promise<Decision> {
    const decision = record.decision!;
    const optimize = this.#target.setup.step.optimize!;
    this.#target.setReport({ ...decision.report, outcome: 'Testing', message: `Plan ${plan.name} is being audited.` });
    await plan.prepare(0);
    const { requests, requestCount } = await this.#drawSample(record, MAX_AUDIT_ROWS, plan);
    const runner = this.#createRunner(true);
    const result = await auditPlan(
      { compareRows: (start, end) => runner.compareRows(plan, requests.slice(start, end)) },
      {
        minAgreement: optimize.minAgreement,
        confidence: optimize.confidence ?? DEFAULT_CONFIDENCE,
        newRowCount: requestCount,
        sampleSize: requests.length,
        earlierLosses: decision.auditLosses ?? [],
      },
    );
    const { drift, comparisons, tally, carriedLosses } = result;
    const rowSaving = drift ? 0 : runner.getReferencePrice() - mean(comparisons.map(({ price }) => price));
    const report: StepOptimization = {
      ...decision.report,
      outcome: drift ? 'Drifted' : 'Reused',
      message: formatAuditMessage(plan.name, result, optimize),
      testPrice: roundPrice(runner.testCost),
      saving: roundPrice(Math.max(0, requestCount - comparisons.length) * rowSaving - runner.testCost),
      audit: {
        newRows: requestCount,
        rows: comparisons.length,
        agreeing: comparisons.filter(({ agrees }) => agrees).length,
      },
      ...(drift && this.#showsClasses && { classes: buildClassReports(tally.listDeclaredClasses()) }),
    };
    return { ...decision, report, auditLosses: carriedLosses };
  }

  async #decide(record: PlanRecord): Promise<Decision> {
    const { decision } = record;
    if (decision?.report.outcome === 'Drifted')
      return { ...decision, report: { ...decision.report, testPrice: 0, saving: 0 } };
    const plan = this.#findPlan(decision);
    return plan ? this.#auditPlan(record, plan) : this.#testCandidates(record);
  }

  async selectPlan(): Promise<PlanSelection> {
    const { spec, store } = this.#host;
    const reference = this.#reference;
    const record = await readPlanRecord(store, spec.job, this.#target.setup);
    let { decision } = record;
    if (decision?.scope !== this.#scope) {
      try {
        decision = { ...(await this.#decide(record)), scope: this.#scope };
      } catch (error) {
        if (error instanceof BatchPendingError) return { reference, isActive: false, pendingFailure: error.failure };
        throw error;
      }
      await this.#writeRecord({ decision });
    }
    this.#target.setReport(decision.report);
    const plan = this.#findPlan(decision);
    const isActive = decision.report.outcome !== 'Drifted';
    await plan?.prepare(isActive ? (decision.report.audit?.newRows ?? decision.requestCount) : 0);
    return { reference, plan, fallbacks: this.#fallbacks, isActive, requestedKeys: this.#requestedKeys };
  }
}

export function createStepOptimizer(host: OptimizerHost): StepOptimizer {
  const requestedKeysByStep = new Map<string, Set<string>>();
  return {
    selectPlan: (target) =>
      new StepDecider(host, target, requestedKeysByStep.getOrInsert(target.setup.step.name, new Set())).selectPlan(),
  };
}
