declare global {
  interface JSON {
    rawJSON(text: string): ExactNumber;
    isRawJSON(value: unknown): value is ExactNumber;
  }
}

/** A number that a double would change, such as 1.10 or a 25-digit id. `JSON.stringify` writes its digits back. */
export interface ExactNumber {
  readonly rawJSON: string;
}

export type Json = null | boolean | number | string | ExactNumber | Json[] | { [key: string]: Json };
export type Row = Record<string, Json>;

// A reviver makes parsing several times slower, so it runs only on text that may contain an inexact number.
const MAYBE_INEXACT = /(?:^|[:,[])\s*(?:-0|-?(?:\d{16}|\d+[.eE]))/;

function keepDigits(_key: string, value: unknown, context?: { source?: string }): unknown {
  return typeof value === 'number' && context?.source && context.source !== String(value)
    ? JSON.rawJSON(context.source)
    : value;
}

/** `JSON.parse` that preserves the digits of every number. */
export function parseExact(text: string): Json {
  return JSON.parse(text, MAYBE_INEXACT.test(text) ? keepDigits : undefined) as Json;
}

import { hash } from 'node:crypto';

function sortKeys(_key: string, value: unknown): unknown {
  if (value === null || typeof value !== 'object' || Array.isArray(value) || JSON.isRawJSON(value)) return value;
  return Object.fromEntries(Object.entries(value).sort(([a], [b]) => (a < b ? -1 : 1)));
}

/** A hash that ignores key order, because the API server sorts keys and a YAML file does not. */
export function computeFingerprint(value: unknown, hexDigits: number = 16): string {
  return hash('sha256', JSON.stringify(value, sortKeys)).slice(0, hexDigits);
}

export type JsonSchema = Record<string, unknown>;
