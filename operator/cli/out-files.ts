import { existsSync, statSync } from 'node:fs';
import { mkdir, readdir, realpath, rename, rm, rmdir } from 'node:fs/promises';
import { basename, dirname, join, parse, resolve } from 'node:path';
import { ValidationError } from '../api/errors.ts';
import type { RunResult } from '../api/internal/run.ts';
import { computeFingerprint } from '../common/json.ts';
import { listOutputs } from '../engine/snapshot.ts';
import type { Manifests } from '../local/manifests.ts';
import { createStateDirectory, openLocalStore } from '../local/state-directory.ts';
import { keys } from '../store/keys.ts';
import { ignoreDamage, readRecord, writeRecord } from '../store/record.ts';
import { FILE_FORMATS, type FileOptions } from '../tables/file-output.ts';
import { findFiles } from '../tables/glob.ts';
import type { Tables } from '../tables/tables.ts';
import type { RunFlags } from './commands/run.ts';
import { getFormatFromExtension } from './output.ts';

// The leading dot keeps it out of shell globs and table sources.
const ARCHIVE_DIRECTORY = '.previous';
const LATEST_SUFFIX = '.latest';

/** The file names that a command writes, for a later run of it whose manifests cannot be parsed. */
interface OutFileIndex {
  version: 1;
  fileNames: string[];
}

function getIndexKey({ filename, out, sample }: RunFlags): string {
  const paths = filename.map((path) => resolve(path)).sort();
  return keys.outFileIndex(computeFingerprint([paths, resolve(out!), Boolean(sample)]));
}

interface OutTarget {
  directory: string;
  format: FileOptions['format'];
  /** Set if `--out` names the file of the only output. */
  fileName?: string;
}

/** `--out` is a file if it has the extension of a table format, unless a directory with that name exists. */
export function resolveOutTarget({ out, outFormat }: RunFlags): OutTarget {
  const path = out!;
  const isDirectory = path.endsWith('/') || statSync(path, { throwIfNoEntry: false })?.isDirectory();
  const fileFormat = isDirectory ? undefined : getFormatFromExtension(path, '--out');
  if (!fileFormat) return { directory: path, format: outFormat ?? 'jsonl' };
  const format = FILE_FORMATS.find((candidate) => candidate === fileFormat);
  if (!format)
    throw new ValidationError('InvalidFlags', `--out ${path}: use .jsonl, .csv, .parquet or .xlsx, or a directory.`);
  if (outFormat && outFormat !== format)
    throw new ValidationError(
      'InvalidFlags',
      `--out-format ${outFormat} conflicts with the extension of --out ${path}.`,
    );
  return { directory: dirname(path), format, fileName: basename(path) };
}

/** A sample has its own file names, so that it never replaces a full result. Error rows are always JSONL. */
function getFileNames(
  { fileName, format }: OutTarget,
  output: string,
  isSample: boolean,
): [rows: string, errors: string] {
  const { name, ext } = fileName ? parse(fileName) : { name: output, ext: `.${format}` };
  const stem = isSample ? `${name}.sample` : name;
  return [`${stem}${ext}`, `${stem}.errors.jsonl`];
}

function listFileNames(flags: RunFlags, manifests: Manifests): string[] {
  const target = resolveOutTarget(flags);
  return manifests
    .list('AgentJob')
    .flatMap(({ metadata, spec }) =>
      listOutputs(metadata.name, spec).flatMap(({ name }) =>
        getFileNames(target, name, Boolean(flags.sample ?? spec.sample)),
      ),
    );
}

/** The real paths of the local files that the command loads as tables. */
async function findInputPaths(flags: RunFlags, manifests: Manifests | undefined): Promise<Set<string>> {
  const sources = Object.values(flags.table ?? {}).map((pattern): [string, string] => ['', pattern]);
  for (const { spec } of manifests?.list('DataTable') ?? []) {
    const volume = spec.source?.volume;
    const root = volume && flags.volume?.[volume.claimName];
    if (root) sources.push([root, volume.path]);
  }
  // Loading the table reports a source that has no files.
  const files = await Promise.all(sources.map(([root, pattern]) => findFiles(root, pattern).catch(() => [])));
  return new Set(await Promise.all(files.flat().map(({ path }) => realpath(path))));
}

/**
 * Moves the files that this command would write into the archive directory. It runs before anything can fail, so that no
 * exit, not even SIGKILL, leaves an earlier run's rows under their names. `manifests` is absent if they are invalid.
 */
export async function archiveOutFiles(flags: RunFlags, manifests?: Manifests): Promise<void> {
  const { state } = flags;
  const out = resolveOutTarget(flags).directory;
  const fileNames = manifests
    ? listFileNames(flags, manifests)
    : ((await ignoreDamage(readRecord<OutFileIndex>(openLocalStore(state), getIndexKey(flags))))?.fileNames ?? []);
  const existingNames = [...new Set(fileNames)].filter((name) => existsSync(join(out, name)));
  if (!existingNames.length) return;
  const inputPaths = await findInputPaths(flags, manifests);
  for (const name of existingNames) {
    const path = join(out, name);
    // The partial files of later failed runs must not replace the last complete result.
    const firstArchivePath = join(out, ARCHIVE_DIRECTORY, name);
    const archivePath = firstArchivePath + (existsSync(firstArchivePath) ? LATEST_SUFFIX : '');
    if (inputPaths.has(await realpath(path))) {
      console.error(`warning: ${path} is an input of this run, so it stays until the run replaces it.`);
      continue;
    }
    await mkdir(join(out, ARCHIVE_DIRECTORY), { recursive: true });
    await rename(path, archivePath);
    console.error(`Moved the existing ${path} to ${archivePath} until this run succeeds.`);
  }
}

/** Stores the index that `archiveOutFiles` reads when it has no manifests. */
export async function recordOutFiles(flags: RunFlags, manifests: Manifests): Promise<void> {
  await createStateDirectory(flags.state);
  const index: OutFileIndex = { version: 1, fileNames: listFileNames(flags, manifests) };
  await writeRecord(openLocalStore(flags.state), getIndexKey(flags), index);
}

async function deleteArchivedFiles(outDirectory: string, fileNames: string[]): Promise<void> {
  const archiveDirectory = join(outDirectory, ARCHIVE_DIRECTORY);
  if (!existsSync(archiveDirectory)) return;
  for (const name of fileNames.flatMap((name) => [name, name + LATEST_SUFFIX]))
    await rm(join(archiveDirectory, name), { force: true });
  if (!(await readdir(archiveDirectory)).length) await rmdir(archiveDirectory);
}

/** Writes each output's rows and error rows, and returns a line per file. Success deletes their archived predecessors. */
export async function writeOutFiles(
  tables: Tables,
  flags: RunFlags,
  { outputs, succeeded }: RunResult,
  isSample: boolean,
): Promise<string[]> {
  const target = resolveOutTarget(flags);
  const outDirectory = target.directory;
  await mkdir(outDirectory, { recursive: true });
  const lines: string[] = [];
  for (const [name, { table, errors }] of Object.entries(outputs)) {
    const fileNames = getFileNames(target, name, isSample);
    for (const [index, rows] of [table, errors].entries()) {
      const path = join(outDirectory, fileNames[index]!);
      if (rows) {
        await tables.writeFile(rows, path, { format: index === 0 ? target.format : 'jsonl' });
        lines.push(`${path}: ${rows.rows} ${rows.rows === 1 ? 'row' : 'rows'}`);
      } else await rm(path, { force: true });
    }
    if (succeeded) await deleteArchivedFiles(outDirectory, fileNames);
  }
  return lines;
}
