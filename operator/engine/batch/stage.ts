import { CompiledTemplate } from '../../agents/compiled-template.ts';
import { type ErrorInfo, ValidationError } from '../../api/errors.ts';
import type { StageRecord } from '../../api/internal/batch.ts';
import { listStepTemplates, type Step } from '../../api/v1alpha1/job.ts';
import type { Counts, Progress } from '../../api/v1alpha1/status.ts';
import type { TableVersion } from '../../api/v1alpha1/table.ts';
import { computeFingerprint } from '../../common/json.ts';
import type { Store } from '../../store/store.ts';
import { readVersion } from '../../tables/meta.ts';
import { Tables } from '../../tables/tables.ts';
import type { PipelineSpec } from '../pipeline/pipeline.ts';
import { listStepInputs } from '../snapshot.ts';

const MAX_UNPRODUCTIVE_PASSES = 2;
export const DIVERGING: ErrorInfo = {
  reason: 'BatchMismatch',
  message:
    "The responses of two rounds of batches matched no row, so the steps' prompts are not repeatable. Remove serviceTier from the job.",
};

/** Continues `previous` if it is the record of the same steps. */
export function resumeStage({ steps, templates }: PipelineSpec, previous: StageRecord | undefined): StageRecord {
  const specHash = computeFingerprint([steps, templates]);
  if (previous?.specHash === specHash) return previous;
  return {
    specHash,
    completeSteps: [],
    counts: {},
    executedCounts: {},
    queryResults: {},
    progress: { storedCount: 0, readCount: 0, unproductivePassCount: 0 },
  };
}

/** A prompt that differs in each pass would be paid for again and again. */
export function checkPromptsAreDeterministic(spec: PipelineSpec): void {
  for (const step of spec.steps) {
    const prompt = listStepTemplates(step)
      .flatMap((name) => new CompiledTemplate(name, spec.templates[name]!, spec).prompts)
      .find(({ isDeterministic }) => !isDeterministic);
    if (!prompt) continue;
    throw new ValidationError(
      'InvalidSteps',
      `Step "${step.name}": ${prompt.sourceLocation} uses a date or sample filter, but serviceTier Batch needs a prompt that renders the same each time. Compute the value in a SQL step.`,
    );
  }
}

/**
 * The steps of the next pass: those whose inputs are complete. A step never reads a partial input, so it sends no
 * request that the final input would not cause.
 */
export async function selectReadySteps(steps: Step[], completeSteps: string[]): Promise<Step[]> {
  const incompleteNames = new Set<string>();
  const readySteps: Step[] = [];
  for (const step of steps) {
    const isReady = !(await listStepInputs(step)).some((name) => incompleteNames.has(name));
    if (isReady) readySteps.push(step);
    if (!isReady || (step.template && !completeSteps.includes(step.name))) incompleteNames.add(step.name.toLowerCase());
  }
  return readySteps;
}

/** Adds the counts of a pass to `stage`. */
export function recordPass(stage: StageRecord, steps: Progress['steps'], isFinished: boolean): void {
  for (const { name, ...counts } of steps) {
    stage.executedCounts[name] = (stage.executedCounts[name] ?? 0) + counts.succeeded - counts.reused;
    if (!isFinished) continue;
    stage.counts[name] = counts;
    if (!counts.pending && !stage.completeSteps.includes(name)) stage.completeSteps.push(name);
  }
}

/**
 * A pass after a collection must find some of its responses. If it does not, the requests differ from pass to pass for
 * a reason that no check foresaw, and each pass would pay for them again.
 */
export function recordProgress(
  stage: StageRecord,
  storedCount: number,
  readCount: number,
  hasNewSuccess: boolean,
): void {
  const previous = stage.progress;
  const hasProgress = hasNewSuccess || readCount > previous.readCount;
  const unproductivePassCount = hasProgress
    ? 0
    : previous.unproductivePassCount + (storedCount > previous.storedCount ? 1 : 0);
  stage.progress = { storedCount, readCount, unproductivePassCount };
}

export const isDiverging = ({ progress }: StageRecord): boolean =>
  progress.unproductivePassCount >= MAX_UNPRODUCTIVE_PASSES;

/** Each step's counts over all passes. A pass counts from 0, so its counts apply only once they are ahead. */
export function mergeCounts(
  stage: StageRecord,
  initialSteps: Progress['steps'],
  runningSteps: Progress['steps'],
): Progress['steps'] {
  const countFinished = ({ succeeded, failed }: Counts): number => succeeded + failed;
  return initialSteps.map((initial) => {
    const stored = stage.counts[initial.name];
    const running = runningSteps.find(({ name }) => name === initial.name);
    const isAhead = running && (!stored || countFinished(running) > countFinished(stored));
    const counts = { ...initial, ...(isAhead ? running : stored) };
    const executedCount =
      (stage.executedCounts[initial.name] ?? 0) + (isAhead ? running.succeeded - running.reused : 0);
    return { ...counts, reused: Math.max(0, counts.succeeded - executedCount) };
  });
}

/** The tables of one pass. Closing them frees the scratch space of its partial results. */
export class PassTables extends Tables {
  readonly #store: Store;
  readonly #queryResults: StageRecord['queryResults'];

  constructor(store: Store, scratchDirectory: string, { queryResults }: StageRecord) {
    super(store, scratchDirectory);
    this.#store = store;
    this.#queryResults = queryResults;
  }

  override async query(...parameters: Parameters<Tables['query']>): Promise<TableVersion> {
    const [sql, inputs] = parameters;
    const key = computeFingerprint([sql, Object.entries(inputs).map(([name, { digest }]) => [name, digest])], 32);
    const digest = this.#queryResults[key];
    const stored = digest && (await readVersion(this.#store, digest));
    if (stored && (await this.isIntact(stored))) return stored;
    const table = await super.query(...parameters);
    this.#queryResults[key] = table.digest;
    return table;
  }
}
