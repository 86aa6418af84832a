import type { IncomingHttpHeaders, ServerResponse } from 'node:http';
import { createNotFound } from '../errors.ts';

export interface BatchApiRequest {
  /** The method and the path, with `:id` in place of the object id. */
  route: string;
  id: string;
  query: URLSearchParams;
  headers: IncomingHttpHeaders;
  body: Buffer;
  response: ServerResponse;
}

export function getOrThrow<T>(objects: Map<string, T>, id: string): T {
  const object = objects.get(id);
  if (!object) throw createNotFound(id);
  return object;
}

/** A page of `objects`, newest first, that starts after the object `afterId`. */
export function buildPage<T>(
  objects: Map<string, T>,
  afterId: string | null,
  limit: number,
  format: (object: T) => object,
): object {
  const ids = [...objects.keys()].reverse();
  const start = afterId ? ids.indexOf(afterId) + 1 : 0;
  if (afterId && start === 0) throw createNotFound(afterId);
  const pageIds = ids.slice(start, start + limit);
  return {
    object: 'list',
    data: pageIds.map((id) => format(objects.get(id)!)),
    first_id: pageIds[0] ?? null,
    last_id: pageIds.at(-1) ?? null,
    has_more: start + limit < ids.length,
  };
}

export const joinLines = (lines: string[]): Buffer => Buffer.concat(lines.map((line) => Buffer.from(`${line}\n`)));
