// Converts between the requests and outputs of rows, and those of their pack.
import type { CompiledTemplate } from '../../agents/compiled-template.ts';
import { buildPackPrompt, splitPackOutput } from '../../agents/pack.ts';
import { getScope, type PromptSubtask, type SubtaskOutcome, type SubtaskOutput } from '../../agents/subtask.ts';
import { getReasonTraits } from '../../api/reasons.ts';
import type { PackRole } from '../../limits/failure-breaker.ts';
import { countMessageBytes, type Tokens } from '../../llm/messages.ts';
import { computeRequestKey } from '../cache/keys.ts';
import type { ResolveRequest } from '../resolver.ts';
import { apportionTokens } from './token-shares.ts';

/** The fields of a ResolveRequest that concern packing, besides those that the cache reads. */
export interface PackingHints extends Pick<PackRole, 'hasPeerSuccess'> {
  replica?: number;
  /** Whether the step's input is still open, so that a partial pack should wait for more rows. */
  hasMoreRows?: () => boolean;
  /** On the request of a pack: those of its rows, in order. */
  packedRequests?: ResolveRequest[];
  /** What the request counts against budget.subtasks. Default: 1. */
  subtaskCount?: number;
}

/** A row's position in a pack that was sent earlier, and that pack's outcome. */
export interface PackedRow {
  outcome: SubtaskOutcome;
  rowIndex: number;
  /** 1 if the row was sent alone. */
  rowCount: number;
}

/** The rows must share every message but their last. */
export function buildPackRequest(
  requests: ResolveRequest[],
  encodedPrompts: string[],
  maxOutputTokens: number | undefined,
): ResolveRequest {
  const first = requests[0]!;
  const messages = first.template.isEmbedding
    ? requests.flatMap(({ subtask }) => subtask.messages)
    : first.subtask.messages.with(-1, {
        role: 'user',
        content: buildPackPrompt(encodedPrompts, first.template.validator),
      });
  const subtask: PromptSubtask = {
    ...(first.subtask as PromptSubtask),
    messages,
    scope: undefined,
    rejectedOutput: undefined,
    pack: { rowCount: requests.length, maxOutputTokens },
  };
  return {
    ...first,
    subtask,
    key: computeRequestKey(requests.map(({ key }) => key)),
    bytes: countMessageBytes(subtask.messages),
    isUsable: undefined,
    failureMemo: undefined,
    hasLaterSubtasks: requests.at(-1)!.hasLaterSubtasks,
    packedRequests: requests,
  };
}

/** A pack's outcome, by row. */
export interface PackParts {
  /** Unvalidated. Undefined if the pack is unusable as a whole. */
  texts: (string | undefined)[] | undefined;
  tokenShares: Tokens[];
}

export function splitPackOutcome(
  outcome: SubtaskOutcome,
  rowCount: number,
  { isEmbedding, validator }: CompiledTemplate,
): PackParts {
  const splitText = (text: string): PackParts['texts'] =>
    isEmbedding ? text.split('\n') : splitPackOutput(text, rowCount, validator);
  const texts = 'text' in outcome ? splitText(outcome.text) : undefined;
  const weights = Array.from({ length: rowCount }, (_, index) => (texts?.[index]?.length ?? 0) + 1);
  return { texts, tokenShares: apportionTokens(outcome.tokens ?? { input: 0, output: 0, cached: 0 }, weights) };
}

/** Validates one row's part as its own request would. Undefined if the row must be sent again. */
export function readRowOutput(
  { texts, tokenShares }: PackParts,
  rowIndex: number,
  { template, subtask, rowsPerRequest }: ResolveRequest,
): SubtaskOutput | undefined {
  const text = texts?.[rowIndex];
  const isValid = text !== undefined && !template.validator.validate(text, getScope(subtask));
  if (!isValid) return undefined;
  // An embedding does not depend on the other rows, so it is cached as unpacked.
  return {
    text,
    tokens: tokenShares[rowIndex]!,
    ...(!template.isEmbedding && { rowsPerRequest }),
    packRowCount: texts!.length,
  };
}

/** Whether a smaller request would end in the same way, so that the pack's failure is that of each row. */
export function isFailureOfEveryRow(outcome: SubtaskOutcome): boolean {
  if (!('failure' in outcome)) return false;
  const reason: string = outcome.failure.reason;
  return reason === 'BatchPending' || reason === 'ModelUnavailable' || Boolean(getReasonTraits(reason).concernsModel);
}

/** Completes the outcome of a row's own request. It is cached as unpacked, unless `request` could not read that back. */
export function markRowOutcome(
  outcome: SubtaskOutcome,
  { isPackedOnly, rowsPerRequest }: ResolveRequest,
): SubtaskOutcome {
  return isPackedOnly && 'text' in outcome ? { ...outcome, rowsPerRequest } : outcome;
}
