import { z } from 'zod';
import { count } from './fields.ts';

/** The fields of a DataTable's `format` that only documents use. */
export const documentFormatFields = {
  images: z
    .boolean()
    .optional()
    .describe('Documents: add the column `image`, with each rendered PDF page or image file. Default: false.'),
  unreadableFiles: z
    .enum(['Error', 'Skip'])
    .optional()
    .describe(
      'Documents: how to handle a file that is encrypted, broken or over a limit. Skip omits and counts it. Default: Error.',
    ),
};

export const MAX_LISTED_SKIPPED_FILES = 20;

export const omissions = z.object({
  skippedFileCount: count.describe('The number of unreadable files that were skipped.'),
  skippedFiles: z
    .array(
      z.object({
        name: z.string().max(1024).describe("The file's name."),
        reason: z.string().max(64).describe('The reason for which it was skipped.'),
      }),
    )
    .max(MAX_LISTED_SKIPPED_FILES)
    .describe(`The first ${MAX_LISTED_SKIPPED_FILES} skipped files.`),
  pagesWithoutText: count.describe('The number of pages that have no text layer and were loaded without an image.'),
});
/** The parts of a source's documents that a load could not read. */
export type Omissions = z.output<typeof omissions>;

export function formatOmissions({ skippedFileCount, skippedFiles, pagesWithoutText }: Omissions): string {
  const names = skippedFiles.map(({ name, reason }) => `${JSON.stringify(name)} (${reason})`);
  if (skippedFileCount > names.length) names.push(`and ${skippedFileCount - names.length} more`);
  return [
    skippedFileCount &&
      `Skipped ${skippedFileCount} ${skippedFileCount === 1 ? 'file' : 'files'}: ${names.join(', ')}.`,
    pagesWithoutText &&
      `${pagesWithoutText} ${pagesWithoutText === 1 ? 'page has' : 'pages have'} no text layer. Set format.images: true to load pages as images.`,
  ]
    .filter(Boolean)
    .join(' ');
}
