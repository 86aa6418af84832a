import { join } from 'node:path';
import { ValidationError } from '../api/errors.ts';
import type { DataTableSpec, Source, TableVersion } from '../api/v1alpha1/table.ts';
import type { Row } from '../common/json.ts';
import type { SourceFile } from './formats/file.ts';
import type { LoadOptions } from './formats/load.ts';
import { checkWithinRoot, findFiles, parseGlob } from './glob.ts';
import type { Tables } from './tables.ts';

async function findMountedFiles(root: string, pattern: string): Promise<SourceFile[]> {
  await checkWithinRoot(root, join(root, parseGlob(pattern)?.base ?? pattern), pattern);
  const files = await findFiles(root, pattern);
  for (const { path, name } of files) await checkWithinRoot(root, path, name);
  return files;
}

async function fetchSourceFiles(
  tables: Tables,
  { configMap, volume, url, s3 }: Source,
  access: SourceAccess,
): Promise<SourceFile[]> {
  if (configMap) return findMountedFiles(await access.mountConfigMap(configMap.name), configMap.key);
  if (volume) return findMountedFiles(await access.mountVolume(volume.claimName), volume.path);
  // The network clients are slow to import, and most tables need neither.
  if (url) return [await (await import('./url.ts')).downloadUrl(url, tables.createScratchPath())];
  return (await import('./s3.ts')).downloadObjects(s3!, access, () => tables.createScratchPath());
}

/** Loads a DataTable from its source, or derives it from `inputs`. */
export async function loadTable(
  tables: Tables,
  spec: DataTableSpec,
  inputs: Record<string, TableVersion>,
  access: SourceAccess,
): Promise<TableVersion> {
  const { source, derive } = spec;
  if (derive) {
    if (spec.columns)
      throw new ValidationError('InvalidSpec', 'columns does not apply to derive. Use CAST in the SQL.');
    return tables.query(
      derive.sql,
      Object.fromEntries(Object.entries(inputs).filter(([name]) => derive.from.includes(name))),
    );
  }
  if (source!.stored) return tables.getStoredVersion(source!.stored.digest);
  if (source!.inline) return tables.loadRows(source!.inline as Row[], spec.columns);
  if (source!.postgres) {
    const { readQuery } = await import('./postgres/read.ts');
    return tables.loadRelation(
      (spool) => readQuery(source!.postgres!, access, spool),
      spec.columns ?? [],
      "the query's result",
    );
  }
  return tables.loadFiles(await fetchSourceFiles(tables, source!, access), spec);
}

/** Loads a local file, directory or glob. */
export async function loadPath(tables: Tables, pattern: string, options: LoadOptions): Promise<TableVersion> {
  return tables.loadFiles(await findFiles('', pattern), options);
}

/** Resolves what a manifest references: through mounts in a pod, or from the local manifests. */
export interface SourceAccess {
  readSecret(name: string, key: string): Promise<string | undefined>;
  /** A directory with a file for each key. */
  mountConfigMap(name: string): Promise<string>;
  /** The directory at the root of the volume. */
  mountVolume(claimName: string): Promise<string>;
}
