import type { BatchRecord } from '../../api/internal/batch.ts';
import type { ProviderBatch } from '../../llm/batch/batch-api.ts';
import type { Codec } from '../../llm/codec.ts';
import { RequestError } from '../../llm/errors.ts';
import type { Tokens } from '../../llm/messages.ts';
import type { OptionalField } from '../../llm/protocol.ts';
import { KEY_LENGTH } from '../cache/keys.ts';
import { type BatchBill, createEmptyBill } from './budget.ts';
import type { BatchProviders } from './provider.ts';
import type { BatchResponse, BatchResponses } from './responses.ts';

// A download that ends early without an error looks like a file with missing lines.
const MAX_DOWNLOAD_COUNT = 3;
const REQUEST_ID = new RegExp(`^[0-9a-f]{${KEY_LENGTH}}$`);
const CACHE_FIELDS: OptionalField[] = ['cacheMarks', 'cacheKey'];
/** Stored for a missing line. It uses one of the subtask's attempts, which bounds the requests that repeat it. */
const MISSING_RESPONSE: BatchResponse = { status: 502, body: '{"error":"The batch has no result for this request."}' };

export interface Collection extends BatchBill {
  /** An error that concerns the Model and no row, such as an exhausted quota. Its requests are not stored. */
  modelError?: RequestError;
  storedCount: number;
  /** Set if the provider counts successful requests, and returned none of them. */
  isOutputMissing: boolean;
  /** Gives up on the requests that have no result line. */
  commitMissingLines(): Promise<unknown>;
}

interface CollectOptions {
  providers: BatchProviders;
  responses: BatchResponses;
  codec: Codec;
}

function decodeResponse(codec: Codec, response: BatchResponse): { billed?: Tokens | 'unknown'; error?: RequestError } {
  try {
    return { billed: codec.decode({ ...response, headers: {} }, { messages: [] }).tokens ?? 'unknown' };
  } catch (error) {
    if (!(error instanceof RequestError)) throw error;
    // Providers do not bill the lines that they report as errors.
    return { billed: response.status === 200 ? error.billed : undefined, error };
  }
}

function addToBill(bill: BatchBill, billed: Tokens | 'unknown' | undefined): void {
  if (billed === 'unknown') bill.unreportedCount++;
  else if (billed) {
    bill.reportedCount++;
    for (const field of ['input', 'output', 'cached', 'cacheWrite'] as const) bill.tokens[field]! += billed[field] ?? 0;
  }
}

/** Whether the endpoint rejected an optional field, which `codec` then omits from later requests. */
function omitRejectedFields(codec: Codec, record: BatchRecord, response: BatchResponse, error: RequestError): boolean {
  const sentFields = record.optionalFields as OptionalField[];
  if (codec.omitNamedFields({ ...response, headers: {} }, [], sentFields)) return true;
  const suspectedFields = sentFields.filter((field) => CACHE_FIELDS.includes(field));
  if (error.action !== 'review' || record.succeededCount || !suspectedFields.length) return false;
  codec.omitFields(suspectedFields);
  return true;
}

/** Stores the responses of an ended batch, and sums its bill. It is safe to repeat after a failure or a crash. */
export async function collectBatch(
  { providers, responses, codec }: CollectOptions,
  record: BatchRecord,
  batch: ProviderBatch,
): Promise<Collection> {
  const collection: Omit<Collection, 'isOutputMissing' | 'commitMissingLines'> = {
    ...createEmptyBill(),
    storedCount: 0,
  };
  const entries = new Map((await responses.readManifest(record.token)).map((entry) => [entry.id, entry]));
  const receivedIds = new Set<string>();
  let [successCount, errorCount] = [0, 0];
  let lastCommit: Promise<void> | undefined;

  const addLine = (id: string, response: BatchResponse | undefined): void => {
    if (!REQUEST_ID.test(id) || receivedIds.has(id)) return;
    receivedIds.add(id);
    const entry = entries.get(id) ?? { id, subtaskCount: 0 };
    const { billed, error } = response ? decodeResponse(codec, response) : {};
    addToBill(collection, billed);
    if (response?.status === 200) successCount++;
    else errorCount++;
    const isModelError = !billed && (error?.action === 'stall' || error?.action === 'wait');
    if (isModelError) collection.modelError = error;
    if (!response || isModelError || (error && !billed && omitRejectedFields(codec, record, response, error))) {
      collection.unprocessedSubtaskCount += entry.subtaskCount;
      return;
    }
    collection.storedCount++;
    lastCommit = responses.commit(entry, response);
  };

  const hasMissingLines = (): boolean => successCount < batch.succeededCount || errorCount < batch.failedCount;
  for (let downloadCount = 0; downloadCount < MAX_DOWNLOAD_COUNT; downloadCount++) {
    for (
      let offset = 0, page;
      (page = await providers.call(record.model, 'readResultPage', batch.id, offset)).length;
    ) {
      for (const { id, response } of page) addLine(id, response);
      offset += page.length;
      await lastCommit;
    }
    if (!hasMissingLines()) break;
  }

  collection.unreportedCount += Math.max(0, batch.succeededCount - successCount);
  const missingEntries = [...entries.values()].filter(({ id }) => !receivedIds.has(id));
  if (batch.isInterrupted)
    for (const entry of missingEntries.splice(0)) collection.unprocessedSubtaskCount += entry.subtaskCount;
  return {
    ...collection,
    isOutputMissing: batch.succeededCount > 0 && !successCount,
    commitMissingLines: () => Promise.all(missingEntries.map((entry) => responses.commit(entry, MISSING_RESPONSE))),
  };
}
