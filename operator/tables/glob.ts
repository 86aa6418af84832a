import { readdir, realpath, stat } from 'node:fs/promises';
import { dirname, join, posix, relative, sep } from 'node:path';
import picomatch from 'picomatch';
import { ValidationError } from '../api/errors.ts';
import type { SourceFile } from './formats/file.ts';

/** A glob, split into its fixed base directory and a predicate on the names below that. */
export interface FileSelection {
  base: string;
  /** How many levels below the base a match can be. */
  depth: number;
  matches(name: string): boolean;
}

/** Selects every file below `base`, except hidden files and markers such as _SUCCESS. */
export function selectDirectory(base: string): FileSelection {
  return { base, depth: Infinity, matches: (name) => !/(^|\/)\.|(^|\/)_[A-Z]+$/.test(name) };
}

export function parseGlob(pattern: string): FileSelection | undefined {
  const { base, glob, isGlob } = picomatch.scan(pattern, { nonegate: true, unescape: true });
  if (!isGlob) return undefined;
  const depth = glob.includes('**') ? Infinity : glob.split('/').length;
  return { base, depth, matches: picomatch(glob, { nonegate: true }) };
}

/** Puts 2.txt before 10.txt, the same way in every locale. */
export function sortByNaturalOrder<T extends { name: string }>(files: T[], source: string): T[] {
  if (files.length === 0) throw new ValidationError('NoFiles', `No file matches ${source}.`);
  const buildSortKey = (name: string): string =>
    `${name.replace(/\d+/g, (digits) => digits.padStart(32, '0'))}\0${name}`;
  const keyed = files.map((file) => ({ file, key: buildSortKey(file.name) }));
  return keyed.sort((a, b) => (a.key < b.key ? -1 : 1)).map(({ file }) => file);
}

async function listMatchingFiles(
  directory: string,
  selection: FileSelection,
  prefix: string = '',
  level: number = 1,
): Promise<SourceFile[]> {
  const matches: SourceFile[][] = [];
  for (const entry of await readdir(directory, { withFileTypes: true })) {
    const [path, name] = [join(directory, entry.name), prefix + entry.name];
    if (entry.isDirectory()) {
      // A fresh volume has a lost+found that only root may read.
      const isSkipped = level >= selection.depth || entry.name.startsWith('.') || entry.name === 'lost+found';
      if (!isSkipped) matches.push(await listMatchingFiles(path, selection, `${name}/`, level + 1));
    } else if (selection.matches(name) && (await stat(path)).isFile()) matches.push([{ path, name }]);
  }
  return matches.flat();
}

/** The files of a path, directory or glob, relative to `root`. Their names are relative to the base directory. */
export async function findFiles(root: string, pattern: string): Promise<SourceFile[]> {
  const path = join(root, pattern);
  const stats = await stat(path).catch(() => undefined);
  if (stats && !stats.isDirectory()) return [{ path, name: posix.basename(pattern) }];
  const selection = stats ? selectDirectory(pattern) : parseGlob(pattern);
  const directory = selection && join(root, selection.base);
  const isDirectory = directory && (await stat(directory).catch(() => undefined))?.isDirectory();
  const files = isDirectory
    ? await listMatchingFiles(directory, selection).catch(({ code, path: failedPath }: NodeJS.ErrnoException) => {
        throw new ValidationError(
          'UnreadableFile',
          `${relative(root, failedPath ?? directory)} cannot be read (${code}).`,
        );
      })
    : [];
  return sortByNaturalOrder(files, pattern);
}

/** Rejects a `path` that leaves `root` through ".." or a symbolic link. `path` need not exist yet. */
export async function checkWithinRoot(root: string, path: string, displayName: string): Promise<void> {
  let realPath: string | undefined;
  for (let ancestor = path; realPath === undefined; ancestor = dirname(ancestor)) {
    realPath = await realpath(ancestor).catch(() => undefined);
  }
  if (relative(await realpath(root), realPath).split(sep)[0] === '..') {
    throw new ValidationError('OutsideVolume', `${displayName} leads out of the volume. Use a path within it.`);
  }
}
