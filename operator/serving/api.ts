import { hash, randomUUID, timingSafeEqual } from 'node:crypto';
import { setMaxListeners } from 'node:events';
import express, { type Express, type NextFunction, type Request, type Response } from 'express';
import pLimit from 'p-limit';
import { z } from 'zod';
import { ApwaError, getPublicErrorInfo, ValidationError } from '../api/errors.ts';
import { type QueryOutcome, type QueryStats, recordLatency } from '../api/internal/protocol.ts';
import { getReasonTraits } from '../api/reasons.ts';
import { log } from '../common/log.ts';
import type { GraphRequest, GraphResponse, GraphService } from './graph-service.ts';

const MAX_BODY_SIZE = '4mb';

const contentSchema = z.union(
  [
    z.string(),
    z
      .array(z.looseObject({ type: z.literal('text'), text: z.string() }))
      .transform((parts) => parts.map(({ text }) => text).join('\n')),
  ],
  'only text is supported',
);

const messageSchema = z.looseObject({
  role: z.enum(['system', 'developer', 'user', 'assistant']),
  content: contentSchema,
  tool_calls: z.array(z.never()).nullish(),
});

const requestSchema = z.strictObject({
  model: z.string().optional(),
  messages: z.array(messageSchema).min(1).max(1000),
  stream: z.boolean().optional(),
  stream_options: z.looseObject({ include_usage: z.boolean().optional() }).optional(),
  max_tokens: z.int().min(1).optional(),
  max_completion_tokens: z.int().min(1).optional(),
  temperature: z.number().min(0).max(2).optional(),
  top_p: z.number().min(0).max(1).optional(),
  seed: z.int().optional(),
  stop: z.union([z.string(), z.array(z.string()).max(4)]).optional(),
  // Clients often send these default values, which have no effect.
  n: z.literal(1).optional(),
  response_format: z.strictObject({ type: z.literal('text') }).optional(),
  logprobs: z.literal(false).optional(),
  store: z.literal(false).optional(),
  frequency_penalty: z.literal(0).optional(),
  presence_penalty: z.literal(0).optional(),
  user: z.string().optional(),
  metadata: z.unknown().optional(),
});

/** Parses a chat completion request. A parameter that a graph does not support is rejected, never ignored. */
function parseGraphRequest(body: unknown): GraphRequest {
  const nonNullFields = Object.entries(body ?? {}).filter(([, value]) => value !== null);
  const { data, error } = requestSchema.safeParse(Object.fromEntries(nonNullFields));
  if (error) {
    const issue = error.issues[0]!;
    const text =
      issue.code === 'unrecognized_keys'
        ? `A workflow does not support ${issue.keys.join(', ')}.`
        : `${z.core.toDotPath(issue.path)}: ${issue.message}.`;
    throw new ValidationError('unsupported_parameter', text);
  }
  const { messages, temperature, top_p, seed, stop } = data;
  const conversation = messages.flatMap(({ role, content }) =>
    role === 'user' || role === 'assistant' ? [{ role, content }] : [],
  );
  if (conversation.at(-1)?.role !== 'user')
    throw new ValidationError('unsupported_parameter', 'messages: the last message must have the role "user".');
  const system = messages
    .flatMap(({ role, content }) => (role === 'system' || role === 'developer' ? [content] : []))
    .join('\n\n');
  return {
    query: { conversation, system },
    stream: data.stream ?? false,
    streamUsage: data.stream_options?.include_usage ?? false,
    maxOutputTokens: data.max_completion_tokens ?? data.max_tokens,
    parameters: Object.fromEntries(
      Object.entries({ temperature, top_p, seed, stop }).filter(([, value]) => value !== undefined),
    ),
  };
}

export interface GraphApiOptions {
  name: string;
  service: GraphService;
  concurrency: number;
  /** The key that clients must send, read each time so that it can be rotated. Absent if they need none. */
  key?: () => Promise<string | undefined>;
  /** Updated when each query's response closes. */
  stats?: QueryStats;
}

function isEqualInConstantTime(actual: string, expected: string): boolean {
  return timingSafeEqual(hash('sha256', actual, 'buffer'), hash('sha256', expected, 'buffer'));
}

function buildUsage({ tokens: { input, output, cached } }: GraphResponse): object {
  return {
    prompt_tokens: input,
    completion_tokens: output,
    total_tokens: input + output,
    prompt_tokens_details: { cached_tokens: cached },
  };
}

async function sendCompletion(
  { name, service }: GraphApiOptions,
  request: GraphRequest,
  response: Response,
  signal: AbortSignal,
): Promise<void> {
  const envelope = { id: `chatcmpl-${randomUUID()}`, created: Math.floor(Date.now() / 1000), model: name };
  const writeEvent = (fields: object): void =>
    void response.write(`data: ${JSON.stringify({ ...envelope, object: 'chat.completion.chunk', ...fields })}\n\n`);
  const writeDelta = (content: string, finishReason: string | null = null): void => {
    // Headers are sent with the exit node's first delta, so that an earlier failure still gets a status code.
    const role = response.headersSent ? undefined : 'assistant';
    if (role)
      response.writeHead(200, {
        'content-type': 'text/event-stream',
        'cache-control': 'no-cache',
        'x-accel-buffering': 'no',
      });
    writeEvent({
      choices: [{ index: 0, delta: { role, content: content || undefined }, finish_reason: finishReason }],
    });
  };

  const result = await service.complete(request, signal, request.stream ? writeDelta : undefined);
  const finishReason = result.truncated ? 'length' : 'stop';
  if (!request.stream) {
    const message = { role: 'assistant', content: result.text, refusal: null };
    return void response.json({
      ...envelope,
      object: 'chat.completion',
      choices: [{ index: 0, message, finish_reason: finishReason }],
      usage: buildUsage(result),
    });
  }
  writeDelta(response.headersSent ? '' : result.text, finishReason);
  if (request.streamUsage) writeEvent({ choices: [], usage: buildUsage(result) });
  response.end('data: [DONE]\n\n');
}

function getErrorOutcome(reason: string, status: number): QueryOutcome {
  if (reason === 'ModelBudgetExhausted') return 'budget_exhausted';
  if (reason === 'overloaded') return 'overloaded';
  return status < 500 ? 'rejected' : 'failed';
}

function trackQuery(stats: QueryStats, response: Response): void {
  const startedAt = performance.now();
  response.on('close', () => {
    const errorOutcome = response.locals.outcome as QueryOutcome | undefined;
    const outcome = errorOutcome ?? (response.writableEnded ? 'succeeded' : 'canceled');
    stats.counts[outcome] = (stats.counts[outcome] ?? 0) + 1;
    if (outcome === 'succeeded') recordLatency(stats.latencies, (performance.now() - startedAt) / 1000);
  });
}

function sendError(thrown: unknown, _request: Request, response: Response, _next: NextFunction): void {
  if (response.destroyed) return;
  const isBodyParserError = (thrown as { expose?: boolean }).expose;
  const { reason, message } = isBodyParserError
    ? { reason: 'invalid_body', message: `The body must be JSON of at most ${MAX_BODY_SIZE}.` }
    : getPublicErrorInfo(thrown);
  const status = isBodyParserError
    ? (thrown as { status: number }).status
    : (getReasonTraits(reason).httpStatus ?? (thrown instanceof ValidationError ? 400 : 502));
  response.locals.outcome = getErrorOutcome(reason, status);
  if (status >= 500) log.warn({ reason }, message);
  const error = { message, type: status >= 500 ? 'server_error' : 'invalid_request_error', code: reason, param: null };
  if (response.headersSent) return void response.end(`data: ${JSON.stringify({ error })}\n\n`);
  // The graph has exhausted its retries, and a client's retry would repeat every node's request.
  response.set(reason === 'overloaded' ? { 'retry-after': '1' } : { 'x-should-retry': 'false' });
  response.status(status).json({ error });
}

/** A WorkflowGraph as an OpenAI-compatible endpoint. */
export function createGraphApi(options: GraphApiOptions): Express {
  const { name, concurrency, key, stats } = options;
  const limit = pLimit(concurrency);
  const model = { id: name, object: 'model', created: 0, owned_by: 'apwa' };
  const app = express().disable('x-powered-by').disable('etag');

  app.get('/healthz', (_request, response) => void response.end());
  app.post('/v1/chat/completions', (_request, response, next) => {
    if (stats) trackQuery(stats, response);
    next();
  });
  app.use(async (request, _response, next) => {
    const expectedKey = await key?.();
    if (key && !(expectedKey && isEqualInConstantTime(request.get('authorization') ?? '', `Bearer ${expectedKey}`)))
      throw new ApwaError('invalid_api_key', 'The Authorization header has a missing or incorrect API key.');
    next();
  });
  app.get('/v1/models', (_request, response) => void response.json({ object: 'list', data: [model] }));
  app.get(`/v1/models/${name}`, (_request, response) => void response.json(model));

  app.post('/v1/chat/completions', express.json({ limit: MAX_BODY_SIZE }), async (request, response) => {
    // This also prevents CSRF on a server without a key: a web page needs a CORS preflight to send this content type.
    if (!request.is('json')) throw new ValidationError('invalid_body', 'Send the body as application/json.');
    const graphRequest = parseGraphRequest(request.body);
    if (limit.pendingCount >= concurrency)
      throw new ApwaError(
        'overloaded',
        `The request queue is full (spec.serve.concurrency=${concurrency}). Retry later.`,
      );
    // The response closes when the client disconnects or a node fails. Both abort the remaining model requests.
    const controller = new AbortController();
    setMaxListeners(0, controller.signal);
    response.on('close', () => controller.abort());
    await limit(() => sendCompletion(options, graphRequest, response, controller.signal));
  });

  app.use(() => {
    throw new ApwaError('not_found', 'A workflow serves /v1/chat/completions and /v1/models.');
  });
  return app.use(sendError);
}
