import { z } from 'zod';
import type { ErrorInfo } from '../errors.ts';
import type { Reason } from '../reasons.ts';
import { MAX_TOOLS, toolSpec } from '../v1alpha1/capability.ts';
import { omissions } from '../v1alpha1/documents.ts';
import { GROUP, type SecretKeyRef } from '../v1alpha1/fields.ts';
import type { Workflow } from '../v1alpha1/graph.ts';
import type { ExportTarget } from '../v1alpha1/job.ts';
import type { ModelSpec, ModelUsage } from '../v1alpha1/model.ts';
import { progress, usage } from '../v1alpha1/status.ts';
import { type DataTableSpec, tableVersion, type TableVersion } from '../v1alpha1/table.ts';

export const LATENCY_BOUNDS = [0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, Infinity];

/** A cumulative histogram of successful requests over LATENCY_BOUNDS, and the sum of their durations. */
export const latencies = z.object({
  counts: z.array(z.int().min(0)).length(LATENCY_BOUNDS.length),
  seconds: z.number().min(0),
});
export type LatencyHistogram = z.output<typeof latencies>;

export function createEmptyHistogram(): LatencyHistogram {
  return { counts: LATENCY_BOUNDS.map(() => 0), seconds: 0 };
}

export function recordLatency(histogram: LatencyHistogram, seconds: number): void {
  histogram.seconds += seconds;
  for (let i = LATENCY_BOUNDS.length - 1; seconds <= (LATENCY_BOUNDS[i] ?? -1); i--) histogram.counts[i]!++;
}

/** The audience of every token that the operator accepts. The API server rejects such a token. */
export const AUDIENCE = GROUP;
/** Not Authorization, which the API server's service proxy consumes. */
export const TOKEN_HEADER = 'x-apwa-token';
export const API_PORT = 8080;
export const MANAGER_PORT = 7000;
export const GRAPH_PORT = 8000;
export const GRAPH_TLS_PORT = 8443;
export const OPERATOR_SERVICE = 'apwa';

/** ServiceAccounts with no Kubernetes rights. Whoever may mint a token for one has that access to the tenant's store. */
export const ACCOUNTS = { pods: 'apwa-pods', viewer: 'apwa-viewer', editor: 'apwa-editor' } as const;

export type PodRole = 'manager' | 'worker' | 'table' | 'inspector' | 'server';

export const MOUNTS = {
  token: '/var/run/apwa/identity',
  secrets: '/var/run/apwa/secrets',
  configMap: '/var/run/apwa/config-map',
  volume: '/var/run/apwa/volume',
  scratch: '/scratch',
} as const;

export type TableTask =
  | { version: 1; load: DataTableSpec; inputs: Record<string, TableVersion> }
  | { version: 1; export: ExportTarget; table: TableVersion };

/** The assignment of a graph's serving pods. */
export interface ServingSpec {
  version: 1;
  name: string;
  workflow: Workflow;
  models: Record<string, ModelSpec>;
  concurrency: number;
  /** The key that clients send. */
  key?: SecretKeyRef;
  /** The name of the Secret with the certificate for GRAPH_TLS_PORT. */
  tlsSecret?: string;
}

const errorInfo = z.object({
  reason: z.string().regex(/^[A-Za-z]{1,64}$/) as z.ZodType as z.ZodType<Reason>,
  message: z.string(),
});

const nonNegativeNumber = z.number().min(0);

/** A consumer's use of one Model's per-minute limits. */
const rateUsageReport = z.object({
  /** The last minute's requests, in buckets by age. */
  spent: z
    .array(z.object({ ageMs: nonNegativeNumber, requests: nonNegativeNumber, tokens: nonNegativeNumber }))
    .max(256),
  /** The worst-case tokens of its latest request, and whether that request waits for a grant. */
  callTokens: nonNegativeNumber,
  waiting: z.boolean(),
  /** Set if it will start no more requests. */
  closed: z.boolean(),
});
export type RateUsageReport = z.output<typeof rateUsageReport>;

/** What a consumer may use until its next heartbeat. An omitted unit is unlimited. */
export interface QuotaGrant {
  requests?: number;
  tokens?: number;
}

const tokensAndCost = z.object({ tokens: nonNegativeNumber, cost: nonNegativeNumber });

/** One process's spend on one Model since the process started. `unconfirmed` is the worst case of unreported usage. */
const modelSpend = z.object({ usage, unconfirmed: tokensAndCost });
export type ModelSpend = z.output<typeof modelSpend>;

/** A run's batches on one Model. It outlives the run's processes, and is not part of their `spent` or `reserved`. */
const batchAccountReport = z.object({
  id: z.string().max(512),
  /** Cumulative since the run started. */
  spent: tokensAndCost,
  /** The worst case of its outstanding batches. */
  reserved: tokensAndCost,
  /** The worst case of the next batch's first request, and of all its requests. */
  demand: z.object({ minimum: tokensAndCost, desired: tokensAndCost }).optional(),
});
export type BatchAccountReport = z.output<typeof batchAccountReport>;

/** A process's use of one Model's budget. `spent`, `unconfirmed` and `ceiling` are cumulative since it started. */
const budgetReport = z.object({
  sequence: z.int().min(0),
  /** Includes `unconfirmed`. */
  spent: tokensAndCost,
  unconfirmed: tokensAndCost,
  /** The worst case of its requests in flight. */
  reserved: tokensAndCost,
  /** The ceiling that it observes until the response. Absent if it knows of no budget. */
  ceiling: tokensAndCost.optional(),
  /** The worst case of the request that waits to start. */
  next: tokensAndCost.optional(),
  /** The amount that it asks for beyond `spent`, including `reserved`. */
  desired: tokensAndCost,
  /** Set if it will start no more requests. */
  isClosed: z.boolean(),
  batches: batchAccountReport.optional(),
});
export type BudgetReport = z.output<typeof budgetReport>;

/** A request starts only if `spent`, `reserved` and its own worst case together stay within `ceiling`. */
export type BudgetGrant = { ceiling: BudgetReport['spent'] } & (
  | {
      /** The period's spend of all processes, in which this one's stands at `reportedSpend`. */
      usage: ModelUsage;
      reportedSpend: BudgetReport['spent'];
      /** What the run's batches may reserve in total, in response to the report with this `sequence`. */
      batches?: { ceiling: BudgetReport['spent']; sequence: number };
    }
  | { error: ErrorInfo }
);

/** A process's demand for one Model's concurrency slots, counted in requests that are in flight or queued. */
const demandReport = z.object({
  current: z.int().min(0),
  /** Since the previous report. */
  peak: z.int().min(0),
  /** The age of the oldest queued request. */
  queuedMs: nonNegativeNumber,
  /** The granted slots that it may use until the response. */
  slotLimit: z.int().min(0),
});
export type DemandReport = z.output<typeof demandReport>;

export const QUERY_OUTCOMES = [
  'succeeded',
  'rejected',
  'overloaded',
  'budget_exhausted',
  'canceled',
  'failed',
] as const;
export type QueryOutcome = (typeof QUERY_OUTCOMES)[number];

/** A serving pod's queries since its process started. `latencies` covers those that succeeded. */
const queryStats = z.object({ counts: z.partialRecord(z.enum(QUERY_OUTCOMES), z.int().min(0)), latencies });
export type QueryStats = z.output<typeof queryStats>;

/** During an upgrade, managers of the previous release send this too, so its field names must not change. */
export const heartbeat = z.object({
  address: z.union([z.ipv4(), z.ipv6()]),
  /** Requests in flight, by Model. */
  inFlight: z.record(z.string(), z.int().min(0)).optional(),
  /** Distinguishes this process from earlier ones in the same container. */
  process: z.uuid().optional(),
  minutes: z.record(z.string(), rateUsageReport).optional(),
  /** Since this process started. */
  latencies: latencies.optional(),
  /** By Model. */
  spend: z.record(z.string(), modelSpend).optional(),
  budgets: z.record(z.string(), budgetReport).optional(),
  demands: z.record(z.string(), demandReport).optional(),
  /** Sent only by serving pods. */
  queries: queryStats.optional(),
  state: z.object({ progress, stall: errorInfo.optional(), waitStartTime: z.iso.datetime().optional() }).optional(),
  /** Hash of the controls in effect. Set only while the manager has no request in flight and no uncommitted response. */
  quiescentControlsHash: z.string().max(64).optional(),
});
export type Heartbeat = z.output<typeof heartbeat>;
export type Traffic = Pick<Heartbeat, 'inFlight' | 'minutes' | 'latencies' | 'spend' | 'budgets' | 'demands'>;

/** The result that a pod reports before it exits. */
export const podReport = z.object({
  table: tableVersion.optional(),
  omissions: omissions.optional(),
  tools: z.array(toolSpec).max(MAX_TOOLS).optional(),
  problem: errorInfo.extend({ detail: z.string().optional(), invalid: z.boolean() }).optional(),
});
export type PodReport = z.output<typeof podReport>;

export interface PodOutcome extends PodReport {
  version: 1;
  attempts: number;
  time: string;
}
