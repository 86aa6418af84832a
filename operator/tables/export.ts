import { access as checkAccess, constants, mkdir, rm } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { ApwaError, ValidationError } from '../api/errors.ts';
import type { ExportTarget } from '../api/v1alpha1/job.ts';
import type { TableVersion } from '../api/v1alpha1/table.ts';
import { FILE_FORMATS, type FileOptions } from './file-output.ts';
import { COMPRESSION_SUFFIX } from './formats/file.ts';
import { getFormatFromName } from './formats/load.ts';
import { checkWithinRoot } from './glob.ts';
import type { SourceAccess } from './sources.ts';
import type { Tables } from './tables.ts';

const UNWRITABLE_EXTENSION = /\.(xls[bm]?|ods|zip)$/i;

async function createWritableDirectory(directory: string): Promise<void> {
  await mkdir(directory, { recursive: true });
  await checkAccess(directory, constants.W_OK | constants.X_OK);
}

function createWriteError(error: NodeJS.ErrnoException, path: string, claimName: string): ApwaError {
  const message = `Cannot write ${path} on volume ${claimName} (${error.code ?? 'write error'}).`;
  if (!['EACCES', 'EPERM', 'EROFS'].includes(error.code!)) {
    return new ApwaError('ExportFailed', `${message} Check that it is writable and has free space.`, error.message);
  }
  return new ApwaError(
    'VolumeNotWritable',
    `${message} An export does not change the ownership of a volume. Make the directory "${dirname(path)}" writable by user ${process.getuid?.()}.`,
    error.message,
  );
}

/** Writes a table to a bucket, a volume or a database. A file is complete or absent, and replaces an earlier one. */
export async function exportTable(
  tables: Tables,
  table: TableVersion,
  { s3, volume, postgres, format, spreadsheetSafe }: ExportTarget,
  access: SourceAccess,
): Promise<void> {
  if (postgres) return (await import('./postgres/write.ts')).writeTable(tables, table, postgres, access);
  const name = s3?.key ?? volume!.path;
  if (name.endsWith('/') || COMPRESSION_SUFFIX.test(name) || (!format && UNWRITABLE_EXTENSION.test(name))) {
    throw new ValidationError(
      'InvalidExport',
      `Cannot export to ${name}. Name one plain file, such as out/rows.jsonl, .csv, .parquet or .xlsx.`,
    );
  }
  const formatFromName = getFormatFromName(name);
  const options: FileOptions = {
    format: format ?? FILE_FORMATS.find((candidate) => candidate === formatFromName) ?? 'jsonl',
    spreadsheetSafe,
  };
  if (s3) {
    const path = tables.createScratchPath();
    await tables.writeFile(table, path, options);
    return (await import('./s3.ts')).uploadObject(s3, access, path).finally(() => rm(path));
  }
  const root = await access.mountVolume(volume!.claimName);
  await checkWithinRoot(root, join(root, name), name);
  try {
    // DuckDB, which writes Parquet files, reports a permission error without its code.
    await createWritableDirectory(dirname(join(root, name)));
    await tables.writeFile(table, join(root, name), options);
  } catch (error) {
    throw error instanceof ApwaError
      ? error
      : createWriteError(error as NodeJS.ErrnoException, name, volume!.claimName);
  }
}
