import type { IncomingHttpHeaders } from 'node:http';
import type { Generation } from '../answer.ts';
import type { Usage } from '../bill.ts';
import type { ApiError } from '../errors.ts';
import type { ChatRequest, SimOptions, Tier } from '../options.ts';
import { fingerprint } from '../random.ts';

/** A block of the prompt, in the order in which the model reads it. */
export interface Segment {
  role: string;
  text: string;
  /** The billed size, where it is not that of `text`. */
  bytes?: number;
  /** A cache breakpoint follows it. */
  isMarked: boolean;
}

export interface ParsedRequest {
  chat: ChatRequest;
  /** Input tokens besides the messages' text: the schema, tools, tool calls and images. */
  extraTokens: number;
  /** Distinguishes requests that differ only in their images. */
  imageKey: string;
  isStored: boolean;
  cacheRules: { hasImplicitBreakpoint: boolean; hasLookback: boolean; ttlMs: number };
  listSegments(): Segment[];
}

export interface Completion extends Generation {
  id: string;
  tier: Tier;
  /** Unset when the response must omit it. */
  usage: Usage | undefined;
}

export interface StreamEvent {
  name?: string;
  data: object | string;
  isContent?: boolean;
}

/** Bodies are typed as the provider's SDK types them, and `parseRequest` throws an ApiError where the provider would. */
export interface Protocol<Request = unknown, Response = unknown> {
  path: string;
  /** Throws if a header that the protocol requires is missing. */
  getApiKey(headers: IncomingHttpHeaders): unknown;
  parseRequest(body: Request, options: SimOptions): ParsedRequest;
  formatResponse(body: Request, completion: Completion, options: SimOptions): Response;
  formatStream(body: Request, response: Response, options: SimOptions): StreamEvent[];
  formatError(error: ApiError): { status: number; body: object };
}

export const REASONING_TEXT = 'Simulated reasoning.';

/** Ties a reasoning item to the first tool call of its turn, so that a replay can be verified without state. */
export const signReasoning = (callId = ''): string => `signed-${fingerprint(`reasoning/${callId}`).toString(36)}`;

export const splitIntoDeltas = (text: string): string[] => text.split(/(?<=[ ,])/);

export const getUnixSeconds = (ms = Date.now()): number => Math.floor(ms / 1000);
