import { mkdir, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import pLimit from 'p-limit';
import { ApwaError, ValidationError } from '../../api/errors.ts';
import type { Json } from '../../common/json.ts';
import { PARALLEL_IMAGE_REQUESTS, readImage } from '../../store/images.ts';
import { type ImageCell, imageCell } from '../../tables/images/cell.ts';
import { openWorkspace, type TargetFlags, withTables } from '../workspace.ts';
import { getReadyVersion } from './table.ts';

/** The images at any depth of `value`. */
function findImages(value: Json): ImageCell[] {
  if (value === null || typeof value !== 'object') return [];
  const image = 'digest' in value ? imageCell.safeParse(value).data : undefined;
  return image ? [image] : Object.values(value).flatMap((inner) => findImages(inner as Json));
}

/** The name comes from the digest alone, so a cell cannot choose a path. */
function getFileName({ digest, mediaType }: ImageCell): string {
  return `${digest.slice('sha256:'.length)}.${mediaType === 'image/png' ? 'png' : 'jpg'}`;
}

/** Writes each image of a table to `directory`, and prints a line of JSON for each with its row and path. */
export async function downloadImages(name: string, directory: string, flags: TargetFlags): Promise<void> {
  const workspace = await openWorkspace(flags);
  const version = await getReadyVersion(workspace, name);
  const imageColumns = version.columns.filter(({ type }) => type === 'JSON').map((column) => column.name);
  const labelColumns = ['file', 'index'].filter((label) => version.columns.some((column) => column.name === label));
  const throwWriteError = ({ code }: NodeJS.ErrnoException): never => {
    throw new ApwaError('ExportFailed', `Cannot write to ${directory} (${code}).`);
  };
  await mkdir(directory, { recursive: true }).catch(throwWriteError);
  const writtenPaths = new Set<string>();
  const writeImage = async ({ image, path }: { image: ImageCell; path: string }): Promise<void> => {
    if (writtenPaths.has(path)) return;
    writtenPaths.add(path);
    await writeFile(path, await readImage(workspace.store, image.digest)).catch(throwWriteError);
  };
  await withTables(workspace.store, async (tables) => {
    if (imageColumns.length === 0) return;
    let firstRowIndex = 0;
    for await (const rows of tables.readRows(version, { columns: [...labelColumns, ...imageColumns] })) {
      const entries = rows.flatMap((row, offset) =>
        imageColumns.flatMap((column) =>
          findImages(row[column] ?? null).map((image) => ({
            location: { row: firstRowIndex + offset, file: row.file, index: row.index, column },
            image,
            path: join(directory, getFileName(image)),
          })),
        ),
      );
      await pLimit(PARALLEL_IMAGE_REQUESTS).map(entries, writeImage);
      for (const { location, path } of entries) console.log(JSON.stringify({ ...location, path }));
      firstRowIndex += rows.length;
    }
  });
  if (writtenPaths.size === 0)
    throw new ValidationError('NotFound', `DataTable "${name}" has no images. Load it with format.images: true.`);
}
