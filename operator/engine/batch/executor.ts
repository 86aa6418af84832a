import pLimit from 'p-limit';
import { loadImageData, type ReadImage } from '../../agents/attachments.ts';
import type { CompiledTemplate } from '../../agents/compiled-template.ts';
import { type SubtaskFailure, type SubtaskOutcome, SubtaskRunner } from '../../agents/subtask.ts';
import { ApwaError } from '../../api/errors.ts';
import type { RunSpec } from '../../api/internal/run.ts';
import { computeDefaultOutputTokens } from '../../limits/model-limiter.ts';
import type { ModelSpec } from '../../api/v1alpha1/model.ts';
import { type ChatRequest, computeMaxPromptTokens, getImages, getMaxOutputTokens } from '../../llm/messages.ts';
import type { PackedRow } from '../packing/pack-request.ts';
import { SharedPrefixIndex } from '../prompt-cache.ts';
import type { ResolveRequest } from '../resolver.ts';
import { FailureGate } from './failure-gate.ts';
import { type ReplayAttempt, ReplayClient } from './replay-client.ts';
import { type BatchResponse, computePositionId, computeRequestId, type PackPosition } from './responses.ts';
import type { BatchSubmitter } from './submitter.ts';
import type { BatchServices } from './tracker.ts';

// One instance each, because capturing a stack for every row would be slow.
const PENDING_ERROR = new ApwaError('BatchPending', 'The request waits for a batch.');
const UNAVAILABLE_ERROR = new ApwaError('ModelUnavailable', 'The endpoint was unable to take a batch.');
const PENDING: SubtaskFailure = { reason: PENDING_ERROR.reason, message: PENDING_ERROR.message };
export const PENDING_OUTCOME: SubtaskOutcome = { failure: PENDING };
// The rows of a pack are mostly consecutive.
const MAX_CACHED_PACKS = 256;
const PARALLEL_IMAGE_LOADS = 4;
const MAX_QUEUED_IMAGE_LOADS = 256;

export interface BatchExecutorOptions {
  spec: Pick<RunSpec, 'models' | 'workflows' | 'task' | 'tolerateFailures'>;
  services: BatchServices;
  readImage: ReadImage;
  /** Absent in a pass that only commits what has been collected. */
  submitter?: BatchSubmitter;
  /** The Models whose new requests go to their template's fallback. */
  unavailableModels: Set<string>;
}

/**
 * Runs the prompt subtasks of one pass over their stored responses, in this process and with no key. At the first
 * request that has no response it queues that request for a batch, and the subtask fails with BatchPending.
 */
export class BatchExecutor {
  readonly gate: FailureGate;
  /** The stored responses that unfinished or failed subtasks have read. */
  readCount = 0;
  hasSuccess = false;
  readonly #options: BatchExecutorOptions;
  readonly #runner: SubtaskRunner;
  readonly #sharedPrefixes = new SharedPrefixIndex();
  readonly #limitImageLoads = pLimit(PARALLEL_IMAGE_LOADS);
  #lastImageLoad: Promise<unknown> | undefined;
  readonly #packOutcomes = new Map<string, Promise<SubtaskOutcome>>();

  constructor(options: BatchExecutorOptions) {
    this.#options = options;
    this.gate = new FailureGate(options.spec);
    this.#runner = new SubtaskRunner(options.spec, async () => undefined);
  }

  async execute(request: ResolveRequest): Promise<SubtaskOutcome> {
    const { subtask, template } = request;
    // A pack cannot be composed again in a later pass, so after a failure its rows are retried alone.
    const retries = request.packedRequests ? 0 : template.retryPolicy.retries;
    const client = new ReplayClient(
      retries,
      (attempt) => this.#getResponse(request, attempt),
      this.#options.services.codecs,
    );
    const outcome = await this.#runner.execute(subtask, client);
    if ('failure' in outcome) this.readCount += client.responseCount;
    else this.hasSuccess = true;
    if ('failure' in outcome && outcome.failure.reason === PENDING.reason) return PENDING_OUTCOME;
    this.gate.recordOutcome(request, outcome, client.isBilled);
    // A failure is replayed in every pass, so only a success counts its retries.
    return 'failure' in outcome ? { failure: outcome.failure } : { ...outcome, ms: undefined };
  }

  waitForCapacity(): Promise<unknown> | undefined {
    const { submitter, services } = this.#options;
    if (this.#limitImageLoads.pendingCount > MAX_QUEUED_IMAGE_LOADS) return this.#lastImageLoad;
    return submitter?.waitForCapacity() ?? services.responses.waitForCapacity();
  }

  async #lookUp<T extends BatchResponse | PackPosition>(id: string): Promise<T | 'outstanding' | undefined> {
    const { services, submitter } = this.#options;
    for (let loading; (loading = services.responses.loadEntries(id));) await loading;
    return submitter?.isQueued(id) ? 'outstanding' : services.responses.find<T>(id);
  }

  async #getResponse(request: ResolveRequest, attempt: ReplayAttempt): Promise<BatchResponse> {
    const { index, chatRequest } = attempt;
    const id = computeRequestId(request, index ? { index, messages: chatRequest.messages } : undefined);
    const response = await this.#lookUp<BatchResponse>(id);
    if (response && response !== 'outstanding') return response;
    if (!response && request.template.fallback && (await this.#needsFallback(request))) throw UNAVAILABLE_ERROR;
    if (this.gate.admitRequest(request, index > 0, Boolean(response)) && !response) {
      if (chatRequest.messages.some(getImages)) await this.#queueWithImages(request, attempt, id);
      else this.#queueRequest(request, attempt, id);
    }
    throw PENDING_ERROR;
  }

  /** A row that has gone to a fallback's batch stays there, even if its own Model is back. */
  async #needsFallback(request: ResolveRequest): Promise<boolean> {
    if (this.#options.unavailableModels.has(request.template.model!)) return true;
    return !request.packedRequests && this.#isKnownToFallback(request);
  }

  async #isKnownToFallback(request: ResolveRequest): Promise<boolean> {
    for (let template: CompiledTemplate | undefined = request.template; (template = template.fallback);) {
      const fallbackRequest = { ...request, template };
      for (const id of [computeRequestId(fallbackRequest), computePositionId(fallbackRequest)])
        if (await this.#lookUp(id)) return true;
    }
    return false;
  }

  /** Few rows at a time hold image bytes outside a batch. */
  #queueWithImages(request: ResolveRequest, attempt: ReplayAttempt, id: string): Promise<void> {
    const { submitter, readImage } = this.#options;
    const queued = this.#limitImageLoads(async () => {
      await submitter?.waitForCapacity();
      if (!submitter || submitter.blockages.has(attempt.model)) return;
      const messages = await loadImageData(attempt.chatRequest.messages, readImage);
      this.#queueRequest(request, { ...attempt, chatRequest: { ...attempt.chatRequest, messages } }, id);
    });
    this.#lastImageLoad = Promise.allSettled([queued]);
    return queued;
  }

  #queueRequest(request: ResolveRequest, { index, model, spec, chatRequest }: ReplayAttempt, id: string): void {
    const { services, submitter } = this.#options;
    if (!submitter || submitter.blockages.has(model)) return;
    const { step, rank, template, packedRequests, subtaskCount = 1 } = request;
    const maxPromptTokens = computeMaxPromptTokens(chatRequest, spec);
    // A provider runs a batch's lines in any order, so the cache cannot be warmed, and every repeated prefix is marked.
    const cacheMarks = this.#sharedPrefixes.addRequest(request)?.leaseSubtask(true, 0);
    const outputLimit = getOutputLimit(spec, chatRequest);
    const maxOutputTokens = outputLimit ?? computeDefaultOutputTokens(spec, maxPromptTokens);
    const { body, optionalFields } = services.codecs.getCodec(model, spec).encode(
      { ...chatRequest, ...cacheMarks },
      {
        maxOutputTokens: outputLimit === undefined && services.budget.isBounded(model) ? maxOutputTokens : undefined,
      },
    );
    // An identical request may have been queued since the lookup.
    if (submitter.isQueued(id)) return;
    submitter.addLine(
      { step, rank, model, hasFallback: Boolean(template.fallback) },
      {
        id,
        body,
        optionalFields,
        maxPromptTokens,
        maxOutputTokens,
        subtaskCount: index ? 0 : subtaskCount,
        positionIds: packedRequests?.map(computePositionId),
      },
    );
  }

  /** Packs differ from pass to pass, so a row that has been sent is served from the request that held it. */
  async findPackedRow(request: ResolveRequest): Promise<PackedRow | undefined> {
    const position = await this.#lookUp<PackPosition>(computePositionId(request));
    if (position === 'outstanding') {
      this.gate.admitRequest(request, false, true);
      return { outcome: PENDING_OUTCOME, rowIndex: 0, rowCount: 2 };
    }
    if (position) return { ...position, outcome: await this.#getPackOutcome(request, position) };
    const isSentAlone = (await this.#lookUp(computeRequestId(request))) ?? (await this.#isKnownToFallback(request));
    return isSentAlone ? { outcome: PENDING_OUTCOME, rowIndex: 0, rowCount: 1 } : undefined;
  }

  #getPackOutcome(request: ResolveRequest, position: PackPosition): Promise<SubtaskOutcome> {
    if (this.#packOutcomes.size > MAX_CACHED_PACKS) this.#packOutcomes.delete(this.#packOutcomes.keys().next().value!);
    return this.#packOutcomes.getOrInsertComputed(position.packId, () => this.#replayPack(request, position));
  }

  async #replayPack(request: ResolveRequest, { packId, rowCount }: PackPosition): Promise<SubtaskOutcome> {
    const getResponse = async (): Promise<BatchResponse> => {
      const response = await this.#lookUp<BatchResponse>(packId);
      if (typeof response === 'object') return response;
      throw new ApwaError('BadResponse', 'The stored response to the pack is damaged.');
    };
    const { template, messages } = request.subtask;
    const client = new ReplayClient(0, getResponse, this.#options.services.codecs);
    const outcome = await this.#runner.execute({ kind: 'prompt', template, messages, pack: { rowCount } }, client);
    this.gate.recordOutcome(request, outcome, false);
    if ('failure' in outcome) this.readCount++;
    else this.hasSuccess = true;
    return outcome;
  }

  close(): void {
    this.#runner.close();
  }
}

function getOutputLimit(spec: ModelSpec, { maxOutputTokens }: ChatRequest): number | undefined {
  const modelLimit = getMaxOutputTokens(spec);
  return maxOutputTokens ? Math.min(maxOutputTokens, modelLimit ?? Infinity) : modelLimit;
}
