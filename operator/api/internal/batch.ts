import type { BatchProgress, Counts } from '../v1alpha1/status.ts';
import type { BudgetReport } from './protocol.ts';

type TokensAndCost = BudgetReport['spent'];

/** One provider batch. It is stored before the create call, so that a later process can adopt the batch. */
export interface BatchRecord {
  /** A random hex string that marks the batch at the provider. */
  token: string;
  /** The provider's id, once it is known. */
  id?: string;
  step: string;
  /** The index of the step. */
  rank: number;
  model: string;
  phase: BatchProgress['phase'];
  createdAt: number;
  requestCount: number;
  succeededCount: number;
  failedCount: number;
  /** The optional fields in its requests, which the endpoint may reject. */
  optionalFields: string[];
  /** Its worst case, which is held against the budgets until it is collected. */
  reserved: TokensAndCost;
}

/** The progress of one list of steps through its passes. */
export interface StageRecord {
  specHash: string;
  /** The steps that have an outcome for every subtask. */
  completeSteps: string[];
  /** Each step's counts in the latest finished pass. */
  counts: Record<string, Counts>;
  /** Each step's successes that were not cache hits in their pass. Later passes find them in the cache. */
  executedCounts: Record<string, number>;
  /** The digests of SQL steps' results, by query and inputs, so that `random()` and `now()` give every pass the same rows. */
  queryResults: Record<string, string>;
  /** At the latest pass: `BatchState.storedCount`, and the stored responses that unfinished or failed subtasks read. */
  progress: { storedCount: number; readCount: number; unproductivePassCount: number };
  /** The controls of the latest pass, if it finished and left no request for a retry. */
  controlsHash?: string;
}

/** A run's batches. It is part of the run's ledger, so that a batch and its spend change in one write. */
export interface BatchState {
  batches: BatchRecord[];
  /** Counts the batches whose requests were collected or released. */
  revision: number;
  /** The revision whose responses a pass has committed to the response cache. */
  committedRevision: number;
  /** The responses that all collected batches held. */
  storedCount: number;
  /** When a batch was last created or collected. */
  lastActivityAt: number;
  /** By Model: the spend of all collected batches, including the worst case of unreported usage. */
  spent: Record<string, TokensAndCost>;
  /** By Model: the maximum number of requests in a batch, learned from a full queue. */
  sizeLimits: Record<string, number>;
  /** By Model: the optional request fields that the endpoint has rejected. */
  rejectedFields: Record<string, string[]>;
  stage?: StageRecord;
}

/** Whether the provider may still process or return the batch's requests. */
export const isOutstanding = ({ phase }: BatchRecord): boolean => phase !== 'Deleting' && phase !== 'Done';

/** Whether abandoning the run would leave a batch or its files at a provider, or lose paid responses. */
export function hasUnsettledBatches(state: BatchState | undefined): boolean {
  if (!state) return false;
  return state.committedRevision < state.revision || state.batches.some(({ phase }) => phase !== 'Done');
}
