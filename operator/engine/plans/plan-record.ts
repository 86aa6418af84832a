import type { RunSpec } from '../../api/internal/run.ts';
import { DEFAULT_CONFIDENCE, type StepOptimization } from '../../api/v1alpha1/step-optimization.ts';
import { computeFingerprint } from '../../common/json.ts';
import { keys } from '../../store/keys.ts';
import { ignoreDamage, readRecord, writeRecord } from '../../store/record.ts';
import type { Store } from '../../store/store.ts';
import { getCachePartition } from '../cache/keys.ts';
import type { ResponseCache } from '../cache/response-cache.ts';
import type { StepOptimizer } from '../pipeline/optimized-step.ts';
import type { StepSetup } from '../pipeline/step-subtasks.ts';
import { createEmbeddingTemplate } from './classifier-embedder.ts';
import { ClassifierPlan, type StoredClassifier } from './classifier-plan.ts';
import { createPlans, listPlanOptions } from './plan.ts';

export interface Decision {
  /** A hash of the run and the step's input, within which the decision is final. */
  scope: string;
  report: StepOptimization;
  /** The distinct requests that the reference would have sent when the step was tested. */
  requestCount: number;
  /** The losses of earlier audits that ran out of new rows while they were below the target. */
  auditLosses?: number[];
  /** Set if the plan that passed is a classifier. */
  classifier?: StoredClassifier;
}

/** What a test or an audit learned from the cache before its first request, since its own requests change the cache. */
export interface SampleCheckpoint {
  /** A hash of the step's input. */
  input: string;
  requestCount: number;
  /** The subtasks in an audit's sample, by their index in the step. */
  indexes?: number[];
  /** The subtasks in a test's sample that a cheaper plan had answered earlier. */
  answeredIndexes?: number[];
}

/** The stored state of an optimized step. It outlives runs, and holds no cell. */
export interface PlanRecord {
  decision?: Decision;
  checkpoint?: SampleCheckpoint;
}

interface StoredRecord extends PlanRecord {
  version: 1;
  identity: string;
  minAgreement: number;
  confidence: number;
}

/** A change of any of these can change the agreement, and so discards the decision. */
function computeIdentity(setup: StepSetup): string {
  const { minAgreement: _minAgreement, confidence: _confidence, ...optimize } = setup.step.optimize!;
  // The partitions cover the parameters that can change an output.
  const {
    retries: _retries,
    timeout: _timeout,
    fallbackModels: _models,
    parameters: _parameters,
    ...template
  } = setup.template.template;
  const partitions = listPlanOptions(setup).map(({ model }) => getCachePartition(setup.template.withModel(model)));
  if (setup.step.optimize!.embeddingModel) partitions.push(getCachePartition(createEmbeddingTemplate(setup)));
  return computeFingerprint([optimize, setup.step.forEach, template, partitions], 32);
}

function getTarget({ step }: StepSetup): Pick<StoredRecord, 'minAgreement' | 'confidence'> {
  const { minAgreement, confidence = DEFAULT_CONFIDENCE } = step.optimize!;
  return { minAgreement, confidence };
}

/** Whether the step's target is the stored one, or one that the bound of the active plan already meets. */
function coversTarget(record: StoredRecord, setup: StepSetup): boolean {
  const { minAgreement, confidence } = getTarget(setup);
  if (minAgreement === record.minAgreement && confidence === record.confidence) return true;
  const report = record.decision?.report;
  const bound = report?.candidates?.find(({ name }) => name === report.plan)?.bound ?? 0;
  return report?.outcome !== 'Drifted' && minAgreement <= bound && confidence <= record.confidence;
}

function getRecordKey(job: string, { step }: StepSetup): string {
  return keys.plan(job, `step-${computeFingerprint(step.name, 32)}`);
}

export async function readPlanRecord(store: Store, job: string, setup: StepSetup): Promise<PlanRecord> {
  const record = await ignoreDamage(readRecord<StoredRecord>(store, getRecordKey(job, setup)));
  return record?.identity === computeIdentity(setup) && coversTarget(record, setup)
    ? { decision: record.decision, checkpoint: record.checkpoint }
    : {};
}

export function writePlanRecord(store: Store, job: string, setup: StepSetup, record: PlanRecord): Promise<void> {
  const storedRecord: StoredRecord = { version: 1, identity: computeIdentity(setup), ...getTarget(setup), ...record };
  return writeRecord(store, getRecordKey(job, setup), storedRecord);
}

/** For a replay over the cache. It tests nothing, and lets a step use the cached outputs of its stored plan. */
export function createReplayOptimizer(
  { job }: Pick<RunSpec, 'job'>,
  store: Store,
  cache: ResponseCache,
): StepOptimizer {
  return {
    async selectPlan({ setup }) {
      const { decision } = await readPlanRecord(store, job, setup);
      const { reference, candidates } = createPlans(setup, cache);
      const plan = decision?.classifier
        ? new ClassifierPlan(setup, cache, decision.classifier)
        : candidates.find(({ name }) => name === decision?.report.plan);
      await plan?.prepare(0);
      return { reference, plan, isActive: false };
    },
  };
}
