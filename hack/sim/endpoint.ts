import type { IncomingHttpHeaders, ServerResponse } from 'node:http';
import { setTimeout as sleep } from 'node:timers/promises';
import { countTokens, extractPrompt, generateOutput, getOutputLimit, type Prompt } from './answer.ts';
import { Bill } from './bill.ts';
import { ApiError, convertToApiError, createBadRequest, createRateLimitError, createServerError } from './errors.ts';
import { startGateway } from './gateway.ts';
import type { Action, ChatRequest, LogEntry, ModelOptions, Rule, SimOptions, SimStats, Tier } from './options.ts';
import { type CacheLookup, PromptCache } from './prompt-cache.ts';
import type { ParsedRequest, Protocol } from './protocols/protocol.ts';
import { drawLatencyMs, fingerprint, uniform } from './random.ts';
import { Replay } from './replay.ts';
import { buildReply } from './responder.ts';
import { TokenBucket } from './token-bucket.ts';
import { CONNECTION_FAULTS, ERROR_FAULTS, sendJson, sendStream } from './wire.ts';

/** A request that passed validation. */
interface AcceptedRequest {
  protocol: Protocol;
  body: unknown;
  parsed: ParsedRequest;
  prompt: Prompt;
  promptId: number;
  promptTokens: number;
  tier: Tier;
  rule: Rule | undefined;
  cacheLookup: CacheLookup;
}

const createEmptyCounts = (): Pick<SimStats, 'requests' | 'refused' | 'peakInFlight' | 'storedResponses'> => ({
  requests: 0,
  refused: 0,
  peakInFlight: 0,
  storedResponses: 0,
});

/** Admits, delays, answers and bills each model request, whatever its protocol and tier. */
export class Endpoint {
  #options: SimOptions = {};
  #counts = createEmptyCounts();
  #bill = new Bill();
  #promptCache = new PromptCache();
  #replay: Replay | undefined;
  #log: LogEntry[] = [];
  #inFlight = 0;
  #serving = 0;
  #responseCount = 0;
  #reconfigured = Promise.withResolvers<void>();
  readonly #requestBucket = new TokenBucket();
  readonly #tokenBuckets = new Map<string, TokenBucket>();
  readonly #timesSeen = new Map<number, number>();
  readonly #ruleUses = new Map<Rule, number>();
  readonly #queue: (() => void)[] = [];

  get options(): SimOptions {
    return this.#options;
  }

  configure(options: SimOptions): void {
    this.#options = { ...this.#options, ...options };
    if ('replay' in options) this.#replay = options.replay ? new Replay(options.replay) : undefined;
    if (options.rules) this.#ruleUses.clear();
    this.#reconfigured.resolve();
    this.#reconfigured = Promise.withResolvers();
    this.#drain();
  }

  reset(): void {
    this.#counts = createEmptyCounts();
    this.#bill = new Bill();
    this.#promptCache = new PromptCache();
    this.#log = [];
    this.#timesSeen.clear();
    this.#tokenBuckets.clear();
  }

  getStats(): Omit<SimStats, 'batches' | 'storedFiles'> {
    const counts = this.#counts;
    return {
      ...counts,
      ...this.#bill.getStats(),
      distinct: this.#timesSeen.size,
      repeats: counts.requests - counts.refused - this.#timesSeen.size,
      inFlight: this.#inFlight,
      log: [...this.#log],
    };
  }

  authenticate(protocol: Protocol, headers: IncomingHttpHeaders): void {
    const { apiKey, requiredHeaders } = this.#options;
    const sentKey = protocol.getApiKey(headers);
    if (apiKey && sentKey !== apiKey) throw new ApiError(401, 'invalid_api_key', 'Wrong API key.');
    for (const [name, value] of Object.entries(requiredHeaders ?? {})) {
      if (headers[name.toLowerCase()] !== value)
        throw new ApiError(401, 'invalid_header', `Header ${name} is missing or wrong.`);
    }
  }

  /** Throws an ApiError if the response is an error. */
  async serveRequest(
    protocol: Protocol,
    body: unknown,
    headers: IncomingHttpHeaders,
    response: ServerResponse,
  ): Promise<void> {
    const request = this.#accept(protocol, body, headers);
    const { parsed, prompt, rule } = request;
    this.#counts.peakInFlight = Math.max(this.#counts.peakInFlight, ++this.#inFlight);
    response.once('close', () => this.#inFlight--);

    const { gateway, latencyPerAttempt, tokenLimit } = this.#options;
    const connectionFault = rule && CONNECTION_FAULTS[rule.action];
    const isStreamed = Boolean(parsed.chat.stream) && !connectionFault && !(rule && ERROR_FAULTS[rule.action]);
    const gatewayTimer = gateway && startGateway(response, gateway, isStreamed);
    let result: unknown;
    try {
      while (this.#isHeld(rule)) await this.#reconfigured.promise;
      const attemptSuffix = latencyPerAttempt ? ' '.repeat((this.#timesSeen.get(request.promptId) ?? 1) - 1) : '';
      await this.#work(drawLatencyMs(prompt.lastUser + attemptSuffix, this.#options) + (rule?.ms ?? 0));
      if (!connectionFault) result = await this.#complete(request);
    } finally {
      if (rule?.action !== 'hang') gatewayTimer?.[Symbol.dispose]();
    }

    if (response.writableEnded) return;
    if (connectionFault) return connectionFault(response);
    if (tokenLimit && !response.headersSent)
      response.setHeaders(new Map(Object.entries(this.#buildLimitHeaders(parsed.chat.model))));
    if (isStreamed)
      sendStream(response, protocol.formatStream(body, result, this.#options), rule?.action === 'cutStream');
    else sendJson(response, 200, result);
  }

  /** A batch line has no latency and no rate limit. A connection fault becomes HTTP 500. */
  async serveBatchLine(protocol: Protocol, body: unknown, batchId: string): Promise<{ status: number; body: unknown }> {
    try {
      const request = this.#accept(protocol, body, {}, batchId);
      if (request.rule && CONNECTION_FAULTS[request.rule.action]) throw createServerError();
      return { status: 200, body: await this.#complete(request) };
    } catch (error) {
      return protocol.formatError(convertToApiError(error));
    }
  }

  #accept(protocol: Protocol, body: unknown, headers: IncomingHttpHeaders, batchId?: string): AcceptedRequest {
    const options = this.#options;
    this.#counts.requests++;
    let chat = body as ChatRequest;
    try {
      if (!batchId) this.authenticate(protocol, headers);
      const parsed = protocol.parseRequest(body, options);
      chat = parsed.chat;
      const prompt = extractPrompt(chat);
      const promptTokens = countTokens(prompt.all) + parsed.extraTokens;
      this.#assertModelLimits(protocol, chat, promptTokens);
      if (!batchId) this.#takeRateLimits(chat.model, promptTokens);
      else if (chat.stream) throw createBadRequest('stream is not supported in a batch.', 'stream');
      const isFlex = chat.service_tier === 'flex' && options.flexTier !== 'ignored';
      const tier = batchId ? 'batch' : isFlex ? 'flex' : 'standard';
      const promptId = fingerprint(prompt.all + parsed.imageKey);
      const rule = this.#findRule(prompt, promptId, chat.model, tier);
      const cacheLookup = this.#promptCache.lookUpPrefix(parsed, promptTokens, options);
      return { protocol, body, parsed, prompt, promptId, promptTokens, tier, rule, cacheLookup };
    } catch (error) {
      this.#counts.refused++;
      throw error;
    } finally {
      if (options.log) {
        const { authorization } = headers;
        this.#log.push({
          at: Date.now(),
          authorization,
          body: chat,
          rawBody: body,
          path: protocol.path,
          headers,
          batchId,
        });
      }
    }
  }

  /** Generates and bills the response, and returns its body. */
  async #complete(request: AcceptedRequest): Promise<unknown> {
    const { protocol, body, parsed, prompt, promptId, promptTokens, tier, rule, cacheLookup } = request;
    const { chat } = parsed;
    const createError = rule && ERROR_FAULTS[rule.action];
    if (createError) throw createError(prompt.all);
    const reply = await buildReply(chat, prompt, this.#options.respond, this.#replay);
    const generation = generateOutput(chat, reply, rule?.action, this.#options.reasoning ?? false);
    const { cachedTokens, cacheWriteTokens } = cacheLookup;
    const usage = { promptTokens, cachedTokens, cacheWriteTokens, completionTokens: generation.outputTokens };
    cacheLookup.commit();
    this.#bill.addCharge(chat.model, promptId, tier, usage, this.#getModelOptions(chat.model).prices);
    if (tier !== 'batch') {
      this.#tokenBuckets.get(chat.model)?.forceTake(usage.completionTokens);
      const { msPerOutputToken } = this.#options;
      if (msPerOutputToken) await sleep(msPerOutputToken * usage.completionTokens, undefined, { ref: false });
    }
    if (parsed.isStored) this.#counts.storedResponses++;
    const id = `sim${++this.#responseCount}`;
    const completion = { id, tier, usage: rule?.action === 'noUsage' ? undefined : usage, ...generation };
    return protocol.formatResponse(body, completion, this.#options);
  }

  #getModelOptions(model: string): ModelOptions {
    const { models } = this.#options;
    return models?.[model] ?? models?.['*'] ?? {};
  }

  #assertModelLimits(protocol: Protocol, chat: ChatRequest, promptTokens: number): void {
    const { model, quotaExhausted } = this.#options;
    if (model && chat.model !== model) throw new ApiError(404, 'model_not_found', 'No such model.');
    if (quotaExhausted) throw new ApiError(429, 'insufficient_quota', 'The quota is used up.');
    const { contextWindow = Infinity, maxOutputTokens = Infinity } = this.#getModelOptions(chat.model);
    const outputLimit = getOutputLimit(chat) ?? 0;
    if (outputLimit > maxOutputTokens) {
      const message = `max_tokens is too large: ${outputLimit}. This model supports at most ${maxOutputTokens} completion tokens.`;
      throw createBadRequest(message, 'max_tokens');
    }
    const tokenCount = promptTokens + outputLimit;
    if (tokenCount <= contextWindow) return;
    const message =
      protocol.path === '/v1/messages'
        ? `prompt is too long: ${tokenCount} tokens > ${contextWindow} maximum`
        : `This model's maximum context length is ${contextWindow} tokens. However, you requested ${tokenCount} tokens.`;
    throw createBadRequest(message, 'messages', 'context_length_exceeded');
  }

  #takeRateLimits(model: string, promptTokens: number): void {
    const { rateLimit, tokenLimit } = this.#options;
    if (rateLimit) {
      const { perSecond, burst = Math.max(1, perSecond) } = rateLimit;
      const waitMs = this.#requestBucket.tryTake(1, burst, perSecond / 1000);
      if (waitMs > 0) throw createRateLimitError(waitMs);
    }
    if (!tokenLimit) return;
    const { tokens, windowMs = 60_000 } = tokenLimit;
    const bucket = this.#tokenBuckets.getOrInsertComputed(model, () => new TokenBucket());
    const waitMs = bucket.tryTake(promptTokens, tokens, tokens / windowMs);
    if (waitMs === 0) return;
    const cause = promptTokens > tokens ? 'Request too large' : 'Rate limit reached';
    const message = `${cause} for ${model} on tokens per min (TPM): Limit ${tokens}, Requested ${promptTokens}.`;
    throw createRateLimitError(waitMs, message, this.#buildLimitHeaders(model));
  }

  #buildLimitHeaders(model: string): Record<string, string> {
    const { tokens = 0, windowMs = 60_000 } = this.#options.tokenLimit ?? {};
    const remaining = this.#tokenBuckets.get(model)?.remaining ?? tokens;
    return {
      'x-ratelimit-limit-tokens': `${tokens}`,
      'x-ratelimit-remaining-tokens': `${remaining}`,
      'x-ratelimit-reset-tokens': `${Math.ceil((1 - remaining / tokens) * windowMs)}ms`,
    };
  }

  #findRule(prompt: Prompt, promptId: number, model: string, tier: Tier): Rule | undefined {
    const { rules, faults, seed = 0 } = this.#options;
    const attempt = this.#timesSeen.get(promptId) ?? 0;
    this.#timesSeen.set(promptId, attempt + 1);
    const isApplicable = (action: string): boolean => action !== 'flexUnavailable' || tier === 'flex';
    for (const rule of rules ?? []) {
      const uses = this.#ruleUses.get(rule) ?? 0;
      if (uses >= (rule.times ?? Infinity) || !prompt.all.includes(rule.contains)) continue;
      if ((rule.model ?? model) !== model || !isApplicable(rule.action)) continue;
      this.#ruleUses.set(rule, uses + 1);
      return rule;
    }
    if (!faults) return undefined;
    let draw = uniform(seed, promptId, attempt);
    const fault = Object.entries(faults).find(([, chance]) => (draw -= chance) < 0);
    return fault && isApplicable(fault[0]) ? { contains: '', action: fault[0] as Action } : undefined;
  }

  #isHeld(rule: Rule | undefined): boolean {
    if (rule?.action !== 'hold') return false;
    return (
      this.#options.rules?.some(({ action, contains }) => action === 'hold' && contains === rule.contains) ?? false
    );
  }

  async #work(ms: number): Promise<void> {
    await new Promise<void>((resolve) => {
      this.#queue.push(resolve);
      this.#drain();
    });
    if (ms > 0) await sleep(ms, undefined, { ref: false });
    this.#serving--;
    this.#drain();
  }

  #drain(): void {
    while (this.#queue.length > 0 && this.#serving < (this.#options.capacity ?? Infinity)) {
      this.#serving++;
      this.#queue.shift()!();
    }
  }
}
