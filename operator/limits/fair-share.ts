import type { DemandReport, RateUsageReport } from '../api/internal/protocol.ts';
import type { ModelControls } from '../api/internal/run.ts';
import type { Limits } from '../api/v1alpha1/model.ts';
import { DistributedRateLimiter } from './rate-limiter.ts';

/** Anything that sends requests to a Model through its own RunLimiter, such as a run or a pod that serves a graph. */
export interface Consumer {
  id: string;
  /** An inactive consumer, such as a suspended run, has a share of 0. */
  isActive: boolean;
  /** A serving pod's share follows its demand. A run always has an even share. */
  isServing?: boolean;
}

/** One consumer's current use of a Model. */
export interface ConsumerReport {
  consumerId: string;
  /** Changes when the consumer restarts. The previous process's requests still count against the per-minute limits. */
  processId?: string;
  inFlight?: number;
  demand?: DemandReport;
  rateUsage?: RateUsageReport;
  /** Set after an operator restart, while the slots that other consumers hold are unknown. */
  isRecovering?: boolean;
}

/** A serving pod's requests, in flight and queued. */
interface Demand {
  current: number;
  oldestQueuedAt: number;
  lastBusyAt: number;
  peak: number;
  peakAt: number;
}

const EMPTY_RATE_USAGE: RateUsageReport = { spent: [], callTokens: 0, waiting: false, closed: false };
// A run needs a heartbeat and a response to release a slot, so serving pods keep their peak between queries.
const PEAK_TTL_MS = 30_000;
// Per-minute quota is granted in one round trip, so an idle serving pod gives up its share soon.
const RATE_SHARE_TTL_MS = 2000;
// Runs leave these slots to idle serving pods, for the first query.
const STANDBY_FRACTION = 1 / 8;
const STANDBY_SLOTS_PER_POD = 4;

const sumValues = (values: number[]): number => values.reduce((sum, value) => sum + value, 0);

/** Splits `total` evenly in integers, with the remainder for the earliest consumers. */
function computeShare(total: number, consumers: Consumer[], consumerId: string): number {
  const active = consumers.filter(({ isActive }) => isActive);
  const index = active.findIndex(({ id }) => id === consumerId);
  return index < 0 ? 0 : Math.floor(total / active.length) + (index < total % active.length ? 1 : 0);
}

/** The max-min fair split of `total`, with the remainder for the earliest of `demands`. */
function splitByDemand(total: number, demands: number[]): number[] {
  const shares = demands.map(() => 0);
  for (let remaining = Math.min(total, sumValues(demands)); remaining > 0;) {
    const unsatisfied = [...demands.keys()].filter((index) => shares[index]! < demands[index]!);
    const step = Math.max(1, Math.floor(remaining / unsatisfied.length));
    for (const index of unsatisfied) {
      const increment = Math.min(step, remaining, demands[index]! - shares[index]!);
      shares[index]! += increment;
      remaining -= increment;
    }
  }
  return shares;
}

/** Splits one Model's limits among its consumers. It runs in the operator. */
export class FairShareAllocator {
  readonly #rateLimiter = new DistributedRateLimiter();
  /** `held` is the most slots that a consumer may be using: its previous grant and its requests outlast a new grant. */
  readonly #slots = new Map<string, { granted: number; held: number }>();
  readonly #demands = new Map<string, Demand>();

  /** The reporting consumer's limits until its next report. `consumers` lists all live consumers, oldest first. */
  allocateLimits(
    limits: Limits,
    consumers: Consumer[],
    report: ConsumerReport,
    now: number,
  ): Pick<ModelControls, 'limits' | 'credit' | 'isOnDemand'> {
    const { consumerId, processId = consumerId, rateUsage = EMPTY_RATE_USAGE } = report;
    const liveIds = new Set(consumers.map(({ id }) => id));
    for (const entries of [this.#slots, this.#demands])
      for (const id of entries.keys()) if (!liveIds.has(id)) entries.delete(id);
    const isServing = consumers.some((consumer) => consumer.id === consumerId && consumer.isServing);
    if (isServing && report.demand) this.#recordDemand(consumerId, report.demand, now);

    const share: Limits = {};
    let isOnDemand: boolean | undefined;
    if (limits.concurrency === undefined) this.#slots.delete(consumerId);
    else {
      const target = this.#computeSlotTarget(limits.concurrency, consumers, consumerId);
      share.concurrency = this.#grantSlots(limits.concurrency, target.slotCount, consumers, report);
      isOnDemand = target.isOnDemand;
    }

    // These shares only set the pacing, so they change at once. DistributedRateLimiter bounds the total.
    const isBusy = (id: string): boolean => now - (this.#demands.get(id)?.lastBusyAt ?? -Infinity) < RATE_SHARE_TTL_MS;
    const paced = consumers.filter((other) => !other.isServing || other.id === consumerId || isBusy(other.id));
    for (const field of ['requestsPerMinute', 'tokensPerMinute'] as const) {
      if (limits[field] === undefined) continue;
      share[field] = Math.max(Number(isServing), computeShare(limits[field], paced, consumerId));
    }
    const closed = rateUsage.closed || (isServing && !isBusy(consumerId));
    const credit = this.#rateLimiter.grantQuota(limits, share, processId, { ...rateUsage, closed }, now);
    return { limits: share, credit, isOnDemand };
  }

  #recordDemand(consumerId: string, { current, peak, queuedMs }: DemandReport, now: number): void {
    const previous = this.#demands.get(consumerId);
    const keepsPeak = previous && previous.peak > peak && now - previous.peakAt < PEAK_TTL_MS;
    this.#demands.set(consumerId, {
      current,
      oldestQueuedAt: now - queuedMs,
      lastBusyAt: peak ? now : (previous?.lastBusyAt ?? -Infinity),
      peak: keepsPeak ? previous.peak : peak,
      peakAt: keepsPeak ? previous.peakAt : now,
    });
  }

  /** Serving pods share a pool of slots that follows their recent peaks, and runs split the rest evenly. */
  #computeSlotTarget(
    total: number,
    consumers: Consumer[],
    consumerId: string,
  ): { slotCount: number; isOnDemand?: boolean } {
    const runs = consumers.filter(({ isActive, isServing }) => isActive && !isServing);
    const pods = consumers.flatMap((consumer) => {
      const demand = consumer.isActive && this.#demands.get(consumer.id);
      return demand ? { ...consumer, ...demand } : [];
    });
    const busyCount = Math.max(1, pods.filter(({ peak }) => peak).length);
    const maxPoolSize = Math.max(1, Math.floor((total * busyCount) / (busyCount + runs.length)));
    const standbyCount = Math.min(Math.floor(total * STANDBY_FRACTION), STANDBY_SLOTS_PER_POD * pods.length);
    const desiredPoolSize = Math.max(standbyCount, sumValues(pods.map(({ peak }) => peak)));
    const poolSize = runs.length ? Math.min(maxPoolSize, desiredPoolSize) : total;
    const pod = pods.find(({ id }) => id === consumerId);
    if (!pod) return { slotCount: computeShare(total - poolSize, runs, consumerId) };

    const spareCount = poolSize - sumValues(pods.map(({ peak }) => Math.max(1, peak)));
    if (spareCount >= 0) return { slotCount: Math.max(1, pod.peak) + computeShare(spareCount, pods, consumerId) };
    // A pod then holds a slot only while it has a request for it, and the oldest queued request gets the next one.
    pods.sort((a, b) => a.oldestQueuedAt - b.oldestQueuedAt);
    const demands = pods.map(({ current }) => current);
    return { slotCount: splitByDemand(poolSize, demands)[pods.indexOf(pod)]!, isOnDemand: true };
  }

  /** A consumer's grant grows only after the others have released the slots. */
  #grantSlots(total: number, target: number, consumers: Consumer[], report: ConsumerReport): number {
    const { consumerId, inFlight = 0, demand, isRecovering } = report;
    const runs = consumers.filter(({ isServing }) => !isServing);
    let freeSlots = total;
    // After an operator restart, a run that has not reported yet is assumed to hold its share.
    for (const { id } of consumers)
      if (id !== consumerId) freeSlots -= this.#slots.get(id)?.held ?? computeShare(total, runs, id);
    const previousGrant = demand?.slotLimit ?? this.#slots.get(consumerId)?.granted ?? 0;
    const maxGrant = isRecovering ? Math.max(previousGrant, inFlight) : Infinity;
    const granted = Math.max(0, Math.min(target, freeSlots, maxGrant));
    this.#slots.set(consumerId, { granted, held: Math.max(granted, previousGrant, inFlight) });
    return granted;
  }
}
