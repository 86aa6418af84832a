// The entry point of the process that `runQueryInChild` starts.
import { ApwaError, getPublicErrorInfo, ValidationError } from '../api/errors.ts';
import { MAX_ROW_BYTES } from './limits.ts';
import { type BindRequest, executeBind, executeQuery, type QueryRequest, type QueryResponse } from './query.ts';

const POLL_INTERVAL_MS = 5;
// The memory that the parent leaves free. Above it, the kernel would kill the whole container.
const AVAILABLE_BYTES = Number(process.argv[2]);

/** A normal exit would wait for DuckDB's threads. */
function killProcess(): void {
  process.kill(process.pid, 'SIGKILL');
}

function sendResponse(response: QueryResponse): void {
  process.send!(response, killProcess);
}

function sendError(error: unknown): void {
  const detail = error instanceof ApwaError ? error.detail : undefined;
  sendResponse({ error: { ...getPublicErrorInfo(error), detail, isInvalidInput: error instanceof ValidationError } });
}

function limitResidentMemory(requestedBytes: number): Disposable {
  const maxBytes = Math.min(requestedBytes, AVAILABLE_BYTES);
  return setInterval(() => {
    if (process.memoryUsage.rss() <= maxBytes) return;
    const message =
      `The SQL needs more than ${Math.round(maxBytes / 2 ** 20)} MiB of memory at once. Check the size of the values that it builds, ` +
      `as with repeat, lpad, range, replace or string_agg. A row can hold ${MAX_ROW_BYTES / 2 ** 20} MiB.`;
    sendError(new ValidationError('OutOfMemory', message));
  }, POLL_INTERVAL_MS);
}

process.once('message', (request: QueryRequest | BindRequest) => {
  process.once('disconnect', killProcess);
  const execution =
    'outputPath' in request ? executeQuery(request, limitResidentMemory) : executeBind(request, limitResidentMemory);
  execution.then((result) => sendResponse({ result }), sendError);
});
