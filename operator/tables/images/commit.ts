import { readdir, readFile, rm } from 'node:fs/promises';
import { join } from 'node:path';
import pLimit from 'p-limit';
import { ignoreMissingFile } from '../../store/file-system.ts';
import { PARALLEL_IMAGE_REQUESTS } from '../../store/images.ts';
import { findDigests } from '../../store/inventory.ts';
import { keys, parseDigest } from '../../store/keys.ts';
import type { Store } from '../../store/store.ts';
import type { StagedTable } from '../parquet.ts';
import type { ScratchSpace } from '../scratch-space.ts';
import { buildParquetScanSql, LINES_COPY_OPTIONS, quoteLiteral } from '../sql.ts';

/** Holds the images that a load has produced and not yet stored. A file's name is its digest in hexadecimal. */
export function getStagedImageDirectory(scratch: ScratchSpace): string {
  return join(scratch.getDirectory(), 'images');
}

/** The digests at any depth of a table's JSON cells, so that a list or struct of images protects them too. */
export async function listImageDigests(scratch: ScratchSpace, { path, columns }: StagedTable): Promise<string[]> {
  const cells = columns.flatMap(({ type }, index) => (type === 'JSON' ? [`c${index}::VARCHAR`] : []));
  if (cells.length === 0) return [];
  const outputPath = scratch.createPath();
  const selectSql = `SELECT unnest(regexp_extract_all(concat_ws(' ', ${cells.join(', ')}), 'sha256:[0-9a-f]{64}'))
    FROM ${buildParquetScanSql(path)} WHERE ${cells.map((cell) => `contains(${cell}, 'sha256:')`).join(' OR ')}`;
  const database = await scratch.getDatabase();
  await database.queryRows(
    `COPY (SELECT DISTINCT * FROM (${selectSql})) TO ${quoteLiteral(outputPath)} (${LINES_COPY_OPTIONS})`,
  );
  const digests = findDigests(await readFile(outputPath, 'latin1'));
  await rm(outputPath);
  return digests.sort();
}

/**
 * Stores the image index of the version `tableDigest`, and then those of its images that are staged. Stored images are
 * overwritten, so that loading a table again repairs a damaged one.
 */
export async function storeImages(
  store: Store,
  scratch: ScratchSpace,
  tableDigest: string,
  imageDigests: string[],
): Promise<void> {
  if (imageDigests.length === 0) return;
  await store.put(keys.imageIndex(tableDigest), imageDigests.join('\n'));
  const directory = getStagedImageDirectory(scratch);
  const referencedDigests = new Set(imageDigests);
  const names = (await ignoreMissingFile(readdir(directory))) ?? [];
  const limit = pLimit(PARALLEL_IMAGE_REQUESTS);
  await limit
    .map(
      names.filter((name) => referencedDigests.has(parseDigest(name))),
      (name) => store.putFile(keys.image(parseDigest(name)), join(directory, name)),
    )
    .finally(() => limit.clearQueue());
}
