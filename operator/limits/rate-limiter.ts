// Enforces limits.requestsPerMinute and limits.tokensPerMinute. SlidingWindowRateLimiter runs in each consumer. On a
// cluster, DistributedRateLimiter runs in the operator and keeps the sum over all consumers within the limits.
import type { QuotaGrant, RateUsageReport } from '../api/internal/protocol.ts';
import type { Limits } from '../api/v1alpha1/model.ts';
import { Queue } from '../common/queue.ts';
import type { RequestReport } from '../llm/request-limiter.ts';
import type { LimitedRequest, Limiter, ModelState, RateReservation } from './limiter.ts';

// One minute, plus a margin for the varying delay with which requests reach the endpoint.
const WINDOW_MS = 60_500;
// Providers enforce a per-minute limit over much shorter spans, so requests are paced, with a burst of this duration.
const BURST_MS = 1000;
// A grant expires, so that the operator need not count it indefinitely if its consumer never reports again.
const GRANT_TTL_MS = 3000;
// The TTL starts when the consumer receives the grant, so the operator adds a margin for the response's transit.
const GRANT_HOLD_MS = GRANT_TTL_MS + 2000;
// A grant covers one burst, and the second until the next heartbeat.
const GRANT_SPAN_MS = BURST_MS + 1000;
// Keeps a usage report at about 120 entries. The heartbeat schema allows 256.
const REPORT_BUCKET_MS = 500;

/**
 * Keeps every 60 s window within the limits. Under a grant, `limits` is this consumer's share and only sets the pacing,
 * and the grant bounds the usage.
 */
export class SlidingWindowRateLimiter implements Limiter {
  readonly description = "this job's share of limits.requestsPerMinute or limits.tokensPerMinute";
  readonly #state: Readonly<ModelState>;
  readonly #window = new Queue<RateReservation>();
  #windowTokens = 0;
  // The earliest start that the pacing of each limit allows.
  #requestsDueAt = -Infinity;
  #tokensDueAt = -Infinity;
  #grant: (Required<QuotaGrant> & { expiresAt: number }) | undefined;
  #latestRequestTokens = 0;
  #isWaitingForGrant = false;

  constructor(state: Readonly<ModelState>) {
    this.#state = state;
  }

  getDelayMs({ tokens }: LimitedRequest, now: number): number {
    const { requestsPerMinute = Infinity, tokensPerMinute = Infinity } = this.#state.limits;
    if (!requestsPerMinute || !tokensPerMinute) return Infinity;
    this.#expireReservations(now);
    const pacingMs = Math.max(0, this.#requestsDueAt - now, this.#tokensDueAt - now);
    const grant = this.#grant;
    if (grant) {
      this.#latestRequestTokens = tokens;
      this.#isWaitingForGrant = !pacingMs && (grant.requests < 1 || grant.tokens < tokens || grant.expiresAt <= now);
      return this.#isWaitingForGrant ? Infinity : pacingMs;
    }
    const oldest = this.#window.peek();
    const isFull = this.#window.size >= requestsPerMinute || this.#windowTokens + tokens > tokensPerMinute;
    return Math.max(oldest && isFull ? oldest.startedAt + WINDOW_MS - now : 0, pacingMs);
  }

  #expireReservations(now: number): void {
    while (this.#window.size && this.#window.peek()!.startedAt + WINDOW_MS <= now) {
      const reservation = this.#window.shift()!;
      this.#windowTokens -= reservation.tokens;
      reservation.isExpired = true;
    }
  }

  recordStart(request: LimitedRequest, now: number): void {
    const { requestsPerMinute = Infinity, tokensPerMinute = Infinity } = this.#state.limits;
    if (requestsPerMinute === Infinity && tokensPerMinute === Infinity) return;
    const { tokens } = request;
    const msPerToken = WINDOW_MS / tokensPerMinute;
    this.#requestsDueAt = Math.max(this.#requestsDueAt, now - BURST_MS) + WINDOW_MS / requestsPerMinute;
    this.#tokensDueAt = Math.max(this.#tokensDueAt, now - BURST_MS) + tokens * msPerToken;
    request.reservation = { startedAt: now, tokens, msPerToken, isExpired: false };
    this.#window.push(request.reservation);
    this.#windowTokens += tokens;
    if (this.#grant) {
      this.#grant.requests--;
      this.#grant.tokens -= tokens;
    }
  }

  /** Replaces the reserved worst case with the billed tokens. */
  recordResult({ reservation }: LimitedRequest, { billed }: RequestReport): void {
    if (!reservation || billed === 'unknown') return;
    const deltaTokens = (billed ? billed.input + billed.output : 0) - reservation.tokens;
    if (!reservation.isExpired) this.#windowTokens += deltaTokens;
    // The operator may already have granted the tokens of a reservation that is about to expire to another consumer.
    if (this.#grant && reservation.startedAt + WINDOW_MS > this.#grant.expiresAt) this.#grant.tokens -= deltaTokens;
    this.#tokensDueAt += deltaTokens * reservation.msPerToken;
    reservation.tokens += deltaTokens;
  }

  /** Without a grant, this consumer is the only user of the limits. */
  setGrant(grant: QuotaGrant | undefined, now: number): void {
    this.#grant = grant && { requests: Infinity, tokens: Infinity, ...grant, expiresAt: now + GRANT_TTL_MS };
    this.#isWaitingForGrant = false;
  }

  /** Ends the current grant, so that the report stays accurate until the operator responds. */
  reportUsage(now: number): Omit<RateUsageReport, 'closed'> {
    if (this.#grant) this.#grant.expiresAt = now;
    this.#expireReservations(now);
    const buckets = Map.groupBy(this.#window.values(), ({ startedAt }) => Math.floor(startedAt / REPORT_BUCKET_MS));
    const spent = [...buckets.values()].map((reservations) => ({
      ageMs: Math.floor(now - reservations.at(-1)!.startedAt),
      requests: reservations.length,
      tokens: reservations.reduce((sum, { tokens }) => sum + tokens, 0),
    }));
    return { spent, callTokens: this.#latestRequestTokens, waiting: this.#isWaitingForGrant };
  }
}

const UNITS = [
  ['requests', 'requestsPerMinute'],
  ['tokens', 'tokensPerMinute'],
] as const;
const EMPTY_GRANT: QuotaGrant = { requests: 0, tokens: 0 };

interface ProcessUsage {
  reportedAt: number;
  /** Its requests, and its grant, which counts as used until the next report. */
  entries: (QuotaGrant & { time: number })[];
  /** A request that exceeded the remaining quota. Later requests leave quota for it, so that it cannot starve. */
  waiting?: QuotaGrant & { since: number };
}

/** One Model's usage in the last minute, over all processes, including those that have exited. */
export class DistributedRateLimiter {
  readonly #usageByProcess = new Map<string, ProcessUsage>();

  /** What `processId` may use until its next report. `share` is its consumer's share of `limits`. */
  grantQuota(
    limits: Limits,
    share: Limits,
    processId: string,
    report: RateUsageReport,
    now: number,
  ): QuotaGrant | undefined {
    const units = UNITS.filter(([, field]) => limits[field]);
    if (!units.length) return undefined;
    const waitingSince = (report.waiting ? this.#usageByProcess.get(processId)?.waiting?.since : undefined) ?? now;
    const entries = report.spent.map(({ ageMs, ...amounts }) => ({ ...amounts, time: now - ageMs }));
    const usage: ProcessUsage = { reportedAt: now, entries };
    this.#usageByProcess.set(processId, usage);
    const reserved = this.#collectReservedQuota(waitingSince, now);
    if (report.closed || units.some(([, field]) => !share[field])) return EMPTY_GRANT;

    const request = { requests: 1, tokens: report.callTokens };
    const grant: QuotaGrant = {};
    for (const [unit, field] of units) {
      const used = reserved.reduce((sum, amounts) => sum + (amounts[unit] ?? 0), 0);
      // A request that is larger than the limit is admitted into an empty window.
      const remaining = used ? limits[field]! - used : Math.max(limits[field]!, request[unit]);
      if (remaining < request[unit]) {
        if (report.waiting) usage.waiting = { ...request, since: waitingSince };
        return EMPTY_GRANT;
      }
      grant[unit] = Math.min(remaining, Math.floor((share[field]! * GRANT_SPAN_MS) / WINDOW_MS) + request[unit]);
    }
    usage.entries.push({ ...grant, time: now + GRANT_HOLD_MS });
    return grant;
  }

  /** The entries in the window, and the requests that began to wait before `waitingSince`. Drops expired processes. */
  #collectReservedQuota(waitingSince: number, now: number): QuotaGrant[] {
    const reserved: QuotaGrant[] = [];
    for (const [processId, { reportedAt, entries, waiting }] of this.#usageByProcess) {
      if (reportedAt + GRANT_HOLD_MS + WINDOW_MS <= now) this.#usageByProcess.delete(processId);
      reserved.push(...entries.filter(({ time }) => time + WINDOW_MS > now));
      if (waiting && waiting.since < waitingSince && reportedAt + GRANT_HOLD_MS > now) reserved.push(waiting);
    }
    return reserved;
  }
}
