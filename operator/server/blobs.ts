import { randomUUID } from 'node:crypto';
import { createWriteStream } from 'node:fs';
import { readFile, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { pipeline } from 'node:stream/promises';
import { type Request, type Response, Router } from 'express';
import { z } from 'zod';
import { ValidationError } from '../api/errors.ts';
import type { Tenant } from '../state/tenants.ts';
import { computeImageDigest, MAX_IMAGE_BYTES } from '../store/images.ts';
import { writeMarker } from '../store/inventory.ts';
import {
  isImageIndexKey,
  isImageKey,
  isSegmentIndexKey,
  isTableKey,
  keys,
  markerKeys,
  parseCacheKey,
  parseDigest,
  parseRunKey,
  parseSegmentKey,
} from '../store/keys.ts';
import { computeStreamChecksum } from '../store/record.ts';
import type { Backend } from '../store/store.ts';
import { readMeta } from '../tables/meta.ts';
import { type Caller, createForbiddenError, isAuthorized, type Verb } from './auth.ts';

// The operator reads a run's records into memory.
const MAX_RECORD_BYTES = 256 * 2 ** 20;

const byteOffset = z.coerce.number().int().min(0);
const byteRange = z.object({ start: byteOffset, end: byteOffset }).refine(({ start, end }) => start <= end);

export interface BlobOptions {
  /** A directory for uploads in progress. */
  scratchDirectory: string;
  maxUploadBytes: number;
  /** Throws if the caller has been superseded. */
  assertNotSuperseded(caller: Caller): void;
}

export const getCaller = (response: Response): Caller => response.locals.caller as Caller;
export const getTenant = (response: Response): Tenant => response.locals.tenant as Tenant;

function getAuthorizedKey(request: Request, response: Response, verb: Verb): string {
  const key = verb === 'list' ? z.string().parse(request.query.prefix) : [request.params.key].flat().join('/');
  if (!isAuthorized(getCaller(response), verb, key)) throw createForbiddenError(getCaller(response));
  return key;
}

/**
 * Writes a reference marker, because a caller that stores or finds a version depends on it before any object names
 * it.
 */
async function markTableInUse(response: Response, key: string): Promise<void> {
  const caller = getCaller(response);
  if (!key.endsWith('.parquet') || !isTableKey(key) || !isAuthorized(caller, 'write', key)) return;
  const { store, gcBarrier } = getTenant(response);
  const digest = parseDigest(key);
  const markerKey =
    'pod' in caller ? markerKeys.createdVersion(caller.keyPrefix, digest) : markerKeys.pushedVersion(digest);
  await gcBarrier.use(digest, () => writeMarker(store, markerKey));
}

async function markCachePartitionInUse(response: Response, prefix: string): Promise<void> {
  const caller = getCaller(response);
  const cachePartition = parseCacheKey(prefix)?.partition;
  if (caller.role !== 'manager' || !cachePartition) return;
  const { store, gcBarrier } = getTenant(response);
  await gcBarrier.use(cachePartition, () =>
    writeMarker(store, markerKeys.partitionRead(parseRunKey(caller.keyPrefix).job, cachePartition)),
  );
}

/** Verifies the table file at `key` by its checksum, because the operator must not parse a tenant's Parquet. */
async function matchesFileChecksum(store: Backend, key: string): Promise<boolean> {
  const expected = (await readMeta(store, parseDigest(key)))?.fileChecksum;
  const blob = expected && (await store.open(key));
  return blob ? expected === (await computeStreamChecksum(blob)) : false;
}

/** Whether the stored record of a table may be replaced: it is damaged, or unverified and its file was quarantined. */
async function isMetaReplaceable(store: Backend, key: string): Promise<boolean> {
  const digest = parseDigest(key);
  if (key !== keys.tableMeta(digest)) return false;
  const meta = await readMeta(store, digest);
  return !meta || (!meta.fileChecksum && store.has(keys.quarantined(keys.table(digest))));
}

/** Resolves to whether the file at `path` was stored. */
async function storeUpload(store: Backend, key: string, path: string): Promise<boolean> {
  // The index of a segment that was purged meanwhile would make its job a writer again.
  if (isSegmentIndexKey(key) && !(await store.has(parseSegmentKey(key)))) return false;
  if (!isTableKey(key)) await store.putFile(key, path);
  // Skips the retry of a slow upload that has already reached the bucket.
  else if (!(await store.has(key))) await store.addFile(key, path);
  else if (await isMetaReplaceable(store, key)) await store.putFile(key, path);
  else return false;
  return true;
}

/** The bytes are verified, so an upload can replace a stored image only with an intact copy. */
async function storeImage({ store, gcBarrier }: Tenant, key: string, path: string): Promise<boolean> {
  const digest = parseDigest(key);
  if (computeImageDigest(await readFile(path)) !== digest)
    throw new ValidationError('BadRequest', "The image's SHA-256 differs from the digest in its key.");
  await gcBarrier.use(digest, () => store.putFile(key, path));
  return true;
}

function getUploadLimit(key: string, maxUploadBytes: number): [maxBytes: number, hint: string] {
  if (isImageKey(key)) return [MAX_IMAGE_BYTES, 'That is the limit for one image.'];
  if (isImageIndexKey(key)) return [MAX_RECORD_BYTES, 'The table refers to too many images. Split it.'];
  if (key.endsWith('.json')) return [MAX_RECORD_BYTES, 'That is the limit for one JSON record.'];
  return [maxUploadBytes, "Split the table, or raise the chart's store.maxUploadMiB."];
}

async function* readLimitedBody(maxBytes: number, hint: string, request: Request): AsyncGenerator<Buffer> {
  let byteCount = 0;
  // Keep the request open after a failed write, so that the caller receives the error response.
  for await (const chunk of request.iterator({ destroyOnReturn: false }) as AsyncIterable<Buffer>) {
    byteCount += chunk.length;
    if (byteCount > maxBytes)
      throw new ValidationError('UploadTooLarge', `The upload exceeds the limit of ${maxBytes} bytes. ${hint}`);
    yield chunk;
  }
}

/** Serves a tenant's store over HTTP. */
export function createBlobRoutes(options: BlobOptions): Router {
  const { scratchDirectory, maxUploadBytes } = options;
  const routes = Router();

  routes.get('/v1/blobs/*key', async (request, response) => {
    const range = 'start' in request.query ? byteRange.parse(request.query) : undefined;
    const blob = await getTenant(response).store.open(getAuthorizedKey(request, response, 'read'), range);
    if (blob) await pipeline(blob, response.type('application/octet-stream'));
    else response.status(404).end();
  });

  routes.put('/v1/blobs/*key', async (request, response) => {
    const key = getAuthorizedKey(request, response, 'write');
    const { store, quota } = getTenant(response);
    const uploadPath = join(scratchDirectory, randomUUID());
    const body = readLimitedBody(...getUploadLimit(key, maxUploadBytes), request);
    try {
      await quota.upload(key, body, async (countedBody) => {
        await pipeline(countedBody, createWriteStream(uploadPath));
        await markTableInUse(response, key);
        // A successor may have appeared during the upload.
        options.assertNotSuperseded(getCaller(response));
        return isImageKey(key) ? storeImage(getTenant(response), key, uploadPath) : storeUpload(store, key, uploadPath);
      });
    } finally {
      request.resume();
      await rm(uploadPath, { force: true });
    }
    // The blob is stored. The body tells a manager to send no more requests.
    if (quota.error) response.json(quota.error);
    else response.status(204).end();
  });

  routes.get('/v1/quota', async (_request, response) => {
    const { quota } = getTenant(response);
    await quota.refresh();
    response.json({ error: quota.error });
  });

  routes.delete('/v1/blobs/*key', async (request, response) => {
    await getTenant(response).quota.delete(getAuthorizedKey(request, response, 'delete'));
    response.status(204).end();
  });

  routes.post('/v1/quarantine/*key', async (request, response) => {
    const key = getAuthorizedKey(request, response, 'quarantine');
    const { store } = getTenant(response);
    options.assertNotSuperseded(getCaller(response));
    if (!(await matchesFileChecksum(store, key))) await store.quarantine(key, scratchDirectory);
    response.status(204).end();
  });

  routes.get('/v1/exists/*key', async (request, response) => {
    const key = getAuthorizedKey(request, response, 'exists');
    await markTableInUse(response, key);
    response.json(await getTenant(response).store.has(key));
  });

  routes.get('/v1/keys', async (request, response) => {
    const prefix = getAuthorizedKey(request, response, 'list');
    await markCachePartitionInUse(response, prefix);
    response.json(await getTenant(response).store.list(prefix));
  });

  return routes;
}
