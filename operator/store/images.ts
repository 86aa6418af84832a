// An image is stored once, under the SHA-256 of its bytes. A table version whose cells refer to images has an index of
// their digests. An index is written before its images, and an image is kept for as long as any index lists it.
import { hash } from 'node:crypto';
import pLimit from 'p-limit';
import { ApwaError } from '../api/errors.ts';
import { findDigests } from './inventory.ts';
import { isImageIndexKey, keyPrefixes, keys, parseDigest } from './keys.ts';
import type { Store } from './store.ts';

/** As base64 it is 4 MiB, which is within every provider's limit for one image. */
export const MAX_IMAGE_BYTES = 3 * 2 ** 20;
export const PARALLEL_IMAGE_REQUESTS = 8;

export function computeImageDigest(bytes: Uint8Array): string {
  return `sha256:${hash('sha256', bytes)}`;
}

/** The image's bytes, verified against `digest`. */
export async function readImage(store: Store, digest: string): Promise<Buffer> {
  const key = keys.image(digest);
  const bytes = await store.get(key);
  if (bytes && computeImageDigest(bytes) === digest) return bytes;
  throw new ApwaError(
    'ImageLost',
    'An image that a cell refers to is missing from the store or is damaged. Push or load its table again.',
    store.locate(key),
  );
}

/** The digests of the stored images that no table version refers to. */
export async function listUnreferencedImages(store: Store): Promise<Set<string>> {
  const digests = new Set((await store.list(keyPrefixes.images)).map(parseDigest));
  if (digests.size === 0) return digests;
  const indexKeys = (await store.list(keyPrefixes.tables)).filter(isImageIndexKey);
  await pLimit(PARALLEL_IMAGE_REQUESTS).map(indexKeys, async (key) => {
    for (const digest of findDigests((await store.get(key))?.toString() ?? '')) digests.delete(digest);
  });
  return digests;
}

/** `runErasure` may cancel the erasure of an image that has been written again since it was listed. */
export async function eraseUnreferencedImages(
  store: Store,
  runErasure: (digest: string, erase: () => Promise<void>) => Promise<unknown> = (_digest, erase) => erase(),
): Promise<void> {
  await pLimit(PARALLEL_IMAGE_REQUESTS).map(await listUnreferencedImages(store), (digest) =>
    runErasure(digest, () => store.delete(keys.image(digest))),
  );
}
