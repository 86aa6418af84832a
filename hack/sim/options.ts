import type { IncomingHttpHeaders } from 'node:http';

/** The parts of a chat completion request that the simulator reads. The other protocols are converted to this form. */
export interface ChatRequest {
  model: string;
  messages: { role: string; content?: string | { text?: string }[] | null; [field: string]: unknown }[];
  response_format?: { type: string; json_schema?: { schema?: unknown } };
  tools?: ChatTool[];
  max_tokens?: number;
  max_completion_tokens?: number;
  [field: string]: unknown;
}

export interface ChatTool {
  type: string;
  function?: { name: string; parameters?: unknown };
}

export interface Reply {
  content?: string;
  toolCalls?: { name: string; arguments: unknown }[];
}

export type Action =
  | 'truncate'
  | 'offSchema'
  | 'refuse'
  | '429'
  | '500'
  /** HTTP 503, or 529 on /v1/messages. */
  | 'overloaded'
  /** An unbilled 429. Matches only requests with `service_tier: flex`. */
  | 'flexUnavailable'
  | 'reset'
  | 'hang'
  | 'delay'
  /** Answers once `configure` has taken the rule away. */
  | 'hold'
  | 'html'
  | 'endless'
  | 'noUsage'
  /** Ends a stream after its first word. */
  | 'cutStream'
  /** A 400 that names a parameter. */
  | 'badParameter'
  /** A 400 whose text quotes the prompt, as some providers send. */
  | 'echoError';

export interface Rule {
  /** Looked for in all messages. The empty string matches every request. */
  contains: string;
  /** Matches only requests for this model. */
  model?: string;
  action: Action;
  /** Applies to the first N matching requests. Default: always. */
  times?: number;
  /** Added to the latency. */
  ms?: number;
}

/** Per million tokens. */
export interface Prices {
  input: number;
  output: number;
  /** Default: 0.1 times `input`. */
  cachedInput?: number;
  /** Default: 1.25 times `input`. */
  cacheWrite?: number;
  /** The fraction taken off Batch and Flex responses. Default: 0.5. */
  batchDiscount?: number;
}

export interface ModelOptions {
  prices?: Prices;
  /** A request whose input tokens and output limit exceed this gets 400. */
  contextWindow?: number;
  /** A request with a larger output limit gets 400. */
  maxOutputTokens?: number;
}

export interface ReplayOptions {
  /** A JSON Lines file with one record per row. */
  path: string;
  /** The column that holds each model's recorded output. It fills every scalar of the response schema, or of the only tool's parameters. */
  columnByModel: Record<string, string>;
  /** Default: `text`. */
  keyColumn?: string;
  /**
   * A regular expression whose first group is a key in the last user message. Several matches fill an array in the schema.
   * By default the whole message is the key.
   */
  keyPattern?: string;
}

export interface PackPosition {
  index: number;
  rowCount: number;
}

export type BatchFaultKind =
  /** Upload: HTTP 500, and no file is stored. */
  | 'failedUpload'
  /** Create: HTTP 500, and no batch exists. */
  | 'failedCreate'
  /** Create: the batch exists, and the connection is reset. */
  | 'lostCreateReply'
  /** Create: the batch exists, and no response is ever sent. */
  | 'hungCreateReply'
  /** Run: OpenAI's batch fails validation with `token_limit_exceeded`. Anthropic's create gets 429. */
  | 'tokenLimitExceeded'
  /** Run: `fraction` of the lines expire. The others are billed and returned. */
  | 'expire'
  /** Run: `fraction` of the lines are in no result file and are not billed. */
  | 'missingLines'
  /** Run: `fraction` of the lines fail with HTTP 500, in the error file. */
  | 'errorLines'
  /** Run: the batch is `completed` with no output file and no error file, and nothing is billed. */
  | 'noOutputFile'
  /** Run: the first response that shows the batch as `completed` has no file ids yet. */
  | 'lateOutputFile'
  /** Retrieve: HTTP 500. */
  | 'failedPoll'
  /** Download: HTTP 500. */
  | 'failedDownload'
  /** Download: the connection closes after half of the bytes. */
  | 'truncatedDownload';

/** Each upload, create, run, retrieve and download takes the first fault of its stage that has uses left. */
export interface BatchFault {
  kind: BatchFaultKind;
  /** Default: 1. */
  times?: number;
  /** How many operations of the stage pass before the fault applies. Default: 0. */
  skip?: number;
  /** Default: 0.5. */
  fraction?: number;
}

/** `configure` merges these into the current ones; `null` turns one off. */
export interface SimOptions {
  seed?: number;
  /** Milliseconds, fixed or log-normal. A prompt always draws the same. */
  latency?: number | { median: number; p99: number };
  /** A regular expression. Its first match in the prompt draws the latency, however a client words the rest. */
  latencyKey?: string | null;
  /** Decoding time, added to the latency. */
  msPerOutputToken?: number | null;
  /** A prompt that comes again draws a new latency. */
  latencyPerAttempt?: boolean;
  /** Any other key gets 401. It is read from `Authorization: Bearer`, and from `api-key` (OpenAI) or `x-api-key` (Anthropic). */
  apiKey?: string | null;
  /** A request without each of these headers and values gets 401. */
  requiredHeaders?: Record<string, string> | null;
  /** Any other model gets 404. */
  model?: string | null;
  /** Prices and limits by model id. The key `*` applies to every other model. */
  models?: Record<string, ModelOptions> | null;
  quotaExhausted?: boolean;
  /**
   * Makes /v1/chat/completions behave as OpenAI's: unknown fields and invalid strict schemas get 400, and the schema and
   * tools are billed as input tokens. /v1/responses and /v1/messages always behave so.
   */
  strict?: boolean;
  /**
   * Each response has billed reasoning tokens, and a tool call that comes back without its unchanged reasoning item,
   * thinking block or `reasoning_content` gets 400. A strict protocol also rejects `temperature`.
   */
  reasoning?: boolean;
  /**
   * An entry is readable only by requests that arrive after the writing request was processed.
   * - unset: cache fields are accepted and nothing is cached.
   * - `breakpoints`: GPT-5.6 and later, and Anthropic. Prefixes match at breakpoints only, and writes are billed. OpenAI's
   *   protocols add a breakpoint after the last message unless `prompt_cache_options.mode` is `explicit`.
   * - `automatic`: earlier OpenAI models. Any prefix matches in steps of 128 tokens, and writes are free. Of the cache
   *   fields only `prompt_cache_key` is accepted.
   * - `rejected`: every cache field gets 400.
   */
  promptCache?: 'breakpoints' | 'automatic' | 'rejected' | null;
  /** The shortest cacheable prefix. Default: 1024. */
  promptCacheMinTokens?: number | null;
  /** From an entry's last use. Default: 5 minutes on /v1/messages, otherwise 30 minutes. */
  promptCacheTtlMs?: number | null;
  /** `service_tier: flex` is by default served at the batch price. `ignored` serves and bills it as `default`. */
  flexTier?: 'ignored' | 'rejected' | null;
  /** Cuts a request that is not streamed after `timeoutMs`, by default with a 504 page. It is still billed. */
  gateway?: { timeoutMs: number; action?: '504' | 'reset' } | null;
  /**
   * A token bucket per model that refills `tokens` per `windowMs` (default: a minute). Input tokens, cached or not, are
   * taken on arrival and output tokens on completion. Past it: 429 with Retry-After. Batches do not use it.
   */
  tokenLimit?: { tokens: number; windowMs?: number } | null;
  /** A batch's lines are processed evenly over this time. Default: 0. Results are always shuffled. */
  batchDurationMs?: number | null;
  /** Every batch pauses after this fraction of its lines, until it is cancelled or `configure` sets `null`. */
  batchHoldAt?: number | null;
  /** Defaults: 50,000 requests and 200 MB (OpenAI), 100,000 and 256 MB (Anthropic), and no limit on queued input tokens. */
  batchLimits?: { maxRequests?: number; maxBytes?: number; maxQueuedTokens?: number } | null;
  /** Setting these starts their counts again. `rules` and `faults` apply to batch lines too. */
  batchFaults?: BatchFault[] | null;
  /** A token bucket. Past it: 429 with Retry-After. The burst defaults to one second's worth. */
  rateLimit?: { perSecond: number; burst?: number } | null;
  /** Requests served at once. The rest queue. */
  capacity?: number | null;
  /** The chance of each fault, drawn from the seed, the prompt and how often that prompt has come. */
  faults?: Partial<Record<Action, number>> | null;
  /** The first rule that matches wins. Setting rules starts their counts again. */
  rules?: Rule[] | null;
  /** Keeps every request in `stats().log`. */
  log?: boolean;
  /** Answers from recorded outputs. A prompt or model without one gets 400. */
  replay?: ReplayOptions | null;
  /**
   * Scripts the response; a string is its content, and `undefined` leaves it to the simulator. In-process only.
   * For a packed request it is called once per row, with the request that would carry that row alone and its `position`.
   */
  respond?:
    | ((
        request: ChatRequest,
        position?: PackPosition,
      ) => Reply | string | undefined | Promise<Reply | string | undefined>)
    | null;
}

export type Tier = 'standard' | 'flex' | 'batch';

export interface BillTotals {
  billedRequests: number;
  /** Includes `cachedTokens` and `cacheWriteTokens`. */
  promptTokens: number;
  cachedTokens: number;
  cacheWriteTokens: number;
  completionTokens: number;
  cost: number;
}

export interface LogEntry {
  at: number;
  authorization?: string;
  /** In chat form, whatever the protocol. */
  body: ChatRequest;
  /** As it was sent. */
  rawBody: unknown;
  path: string;
  headers: IncomingHttpHeaders;
  batchId?: string;
}

export interface BatchSummary {
  id: string;
  status: 'in_progress' | 'completed' | 'failed' | 'expired' | 'cancelling' | 'cancelled';
  requestCount: number;
  billedCount: number;
}

/** A request is billed when its response is ready, also if the client has gone. */
export interface SimStats extends BillTotals {
  /** Every model request, rejected or not, and every processed batch line. */
  requests: number;
  /** Rejected by key, model, validation, quota or rate limit. */
  refused: number;
  /** Different message lists among the requests that were not rejected. */
  distinct: number;
  /** requests - rejected - distinct. */
  repeats: number;
  inFlight: number;
  peakInFlight: number;
  billedTokens: number;
  byModel: Record<string, BillTotals>;
  byTier: Partial<Record<Tier, BillTotals>>;
  /** How many distinct requests (model and messages, on any tier) were billed N times. `{1: 500}`: none was billed twice. */
  timesBilled: Record<number, number>;
  /** Responses that OpenAI would retain: /v1/responses without `store: false`, and chat with `store: true`. */
  storedResponses: number;
  /** In order of creation, deleted ones included. */
  batches: BatchSummary[];
  /** OpenAI files and Anthropic batches that have not been deleted. */
  storedFiles: number;
  log: LogEntry[];
}
