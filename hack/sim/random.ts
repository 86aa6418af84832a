import { hash } from 'node:crypto';
import type { SimOptions } from './options.ts';

const Z_99 = 2.3263;

/** 48 bits: a small map key, with no likely collision among millions of prompts. */
export function fingerprint(text: string): number {
  return parseInt(hash('sha1', text).slice(0, 12), 16);
}

/** A number in (0, 1) that depends only on the arguments. */
export function uniform(...parts: (string | number)[]): number {
  return (fingerprint(parts.join('/')) + 0.5) / 2 ** 48;
}

/** The latency of a request whose last user message is `prompt`. Clients may word the other messages as they like. */
export function drawLatencyMs(prompt: string, { latency = 0, latencyKey, seed = 0 }: SimOptions): number {
  if (typeof latency === 'number') return latency;
  const key = (latencyKey && prompt.match(latencyKey)?.[0]) || prompt;
  const radius = Math.sqrt(-2 * Math.log(uniform(seed, 'radius', key)));
  const normal = radius * Math.cos(2 * Math.PI * uniform(seed, 'angle', key));
  return latency.median * (latency.p99 / latency.median) ** (normal / Z_99);
}
