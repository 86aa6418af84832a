import { setTimeout as sleep } from 'node:timers/promises';
import type { ErrorSample, RunResult } from '../api/internal/run.ts';
import { keys } from '../store/keys.ts';
import { readRecord, serializeRecord } from '../store/record.ts';
import type { Store } from '../store/store.ts';

const SAVE_INTERVAL_MS = 2000;

type Sample = Omit<ErrorSample, 'version'>;

/** Periodically stores a run's first error rows, so that a user can see why rows fail before the run ends. */
export class ErrorSampleWriter {
  readonly #collectSample: () => Promise<Sample>;
  readonly #writeRecord: (record: string) => Promise<void>;
  #savedJson = JSON.stringify({ steps: {} });
  #saving = Promise.resolve();

  constructor(collectSample: () => Promise<Sample>, write: (record: string) => Promise<void>) {
    this.#collectSample = collectSample;
    this.#writeRecord = write;
  }

  /** Resolves once `ended` has aborted and no write is in progress. */
  async saveUntilAborted(ended: AbortSignal): Promise<void> {
    while (await sleep(SAVE_INTERVAL_MS, true, { signal: ended, ref: false }).catch(() => false)) await this.save();
    await this.#saving;
  }

  /** The run's result holds these rows too, so a write that fails loses nothing. */
  save(): Promise<void> {
    return (this.#saving = this.#saving.then(() => this.#saveIfChanged()).catch(() => undefined));
  }

  async #saveIfChanged(): Promise<void> {
    const sample = await this.#collectSample();
    if (JSON.stringify(sample) === this.#savedJson) return;
    await this.#writeRecord(serializeRecord({ version: 1, ...sample } satisfies ErrorSample));
    this.#savedJson = JSON.stringify(sample);
  }
}

/** A run's result, and its error rows by step: all of them if the run has ended, and otherwise a sample. */
export async function readRunRows(
  store: Store,
  job: string,
  runId: string | undefined,
): Promise<Sample & { result?: RunResult }> {
  if (!runId) return { steps: {} };
  const result = await readRecord<RunResult>(store, keys.run(job, runId, 'result'));
  if (result) return { result, steps: result.steps };
  return (await readRecord<ErrorSample>(store, keys.run(job, runId, 'failures'))) ?? { steps: {} };
}
