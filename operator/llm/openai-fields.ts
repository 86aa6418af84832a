// The parts that OpenAI's two protocols have in common.
import type { Image } from './messages.ts';
import type { RequestSettings } from './protocol.ts';

export function buildBearerHeaders(key: string): Record<string, string> {
  return key ? { authorization: `Bearer ${key}` } : {};
}

export function buildCacheFields({ cacheKey, isCacheExplicit }: RequestSettings): object {
  return { prompt_cache_key: cacheKey, prompt_cache_options: isCacheExplicit ? { mode: 'explicit' } : undefined };
}

export function buildDataUrl({ mediaType, data }: Image): string {
  return `data:${mediaType};base64,${data}`;
}

/** The response's tier is the one billed, whichever was requested. Groq bills its flex tier at the standard price. */
export function isDiscountedTier(body: { service_tier?: string | null; x_groq?: unknown }): boolean {
  return body.service_tier === 'flex' && !body.x_groq;
}
