import { createWriteStream } from 'node:fs';
import { open } from 'node:fs/promises';
import { pipeline } from 'node:stream/promises';
import { crc32 } from 'node:zlib';
import picomatch from 'picomatch';
import { type Entry, openPromise, type ZipFile } from 'yauzl';
import { ValidationError } from '../../api/errors.ts';
import { formatInteger } from '../../common/text.ts';
import { selectDirectory, sortByNaturalOrder } from '../glob.ts';
import type { SourceFile } from './file.ts';

const MAX_ENTRY_COUNT = 200_000;
// Tables compress 3 to 30 times, and DEFLATE at most 1,032 times. A small archive may have any ratio.
const MAX_COMPRESSION_RATIO = 200;
const RATIO_EXEMPT_BYTES = 256 * 2 ** 20;
const COMPOUND_FILE_SIGNATURE = 'd0cf11e0';
const FILE_TYPE_MASK = 0o170000;
const SYMBOLIC_LINK_TYPE = 0o120000;

async function readSignature(path: string): Promise<string> {
  await using handle = await open(path);
  return (await handle.read(Buffer.alloc(4), 0, 4, 0)).buffer.toString('hex');
}

async function translateOpenError({ name, path }: SourceFile, error: NodeJS.ErrnoException): Promise<ValidationError> {
  if (error.syscall) return new ValidationError('UnreadableFile', `${name} cannot be read (${error.code}).`);
  const cause = /^(absolute path|invalid relative path|invalid characters)/.test(error.message)
    ? 'has an entry whose path is absolute or contains "..". Create the archive again with relative paths'
    : (await readSignature(path)) === COMPOUND_FILE_SIGNATURE
      ? 'is encrypted or in the Excel 97-2003 format. Save it as .xlsx without a password'
      : 'is truncated or is not the ZIP-based file that its name or format.type indicates';
  return new ValidationError('InvalidArchive', `${name} ${cause}.`, error.message);
}

/** A ZIP file whose entry count and uncompressed size are within the limits. A workbook is one too. */
export class ZipArchive implements Disposable {
  /** The file entries by path. */
  readonly entries: Map<string, Entry> = new Map();
  readonly name: string;
  readonly #zipFile: ZipFile;

  private constructor(name: string, zipFile: ZipFile) {
    this.name = name;
    this.#zipFile = zipFile;
  }

  static async open(file: SourceFile): Promise<ZipArchive> {
    let archive: ZipArchive | undefined;
    try {
      archive = new ZipArchive(file.name, await openPromise(file.path, { lazyEntries: true, autoClose: false }));
      await archive.#listEntries();
      return archive;
    } catch (error) {
      archive?.[Symbol.dispose]();
      throw error instanceof ValidationError ? error : await translateOpenError(file, error as Error);
    }
  }

  /** yauzl stops an entry that inflates past its declared size, so the declared sizes bound the output. */
  async #listEntries(): Promise<void> {
    const createLimitError = (cause: string): ValidationError =>
      new ValidationError(
        'ArchiveTooLarge',
        `${this.name} ${cause}. If you trust it, extract or export its data first.`,
      );
    if (this.#zipFile.entryCount > MAX_ENTRY_COUNT)
      throw createLimitError(`has more than ${formatInteger(MAX_ENTRY_COUNT)} entries`);
    let remainingBytes = Math.max(RATIO_EXEMPT_BYTES, MAX_COMPRESSION_RATIO * this.#zipFile.fileSize);
    for await (const entry of this.#zipFile.eachEntry()) {
      remainingBytes -= entry.uncompressedSize;
      if (remainingBytes < 0) {
        throw createLimitError(
          `expands to more than ${RATIO_EXEMPT_BYTES / 2 ** 20} MiB and more than ${MAX_COMPRESSION_RATIO} times its size`,
        );
      }
      const path = entry.fileName.replace(/^(\.\/)+/, '');
      if (this.entries.has(path)) throw this.#createEntryError(entry, 'occurs twice in the archive');
      if (path && !path.endsWith('/')) this.entries.set(path, entry);
    }
  }

  #createEntryError({ fileName }: Entry, cause: string, detail?: string): ValidationError {
    return new ValidationError('InvalidArchive', `${this.name}/${fileName} ${cause}.`, detail);
  }

  /** The entry's content. It throws after the last chunk if the checksum differs. */
  async *readEntry(entry: Entry): AsyncGenerator<Buffer> {
    if (entry.isEncrypted()) throw this.#createEntryError(entry, 'is encrypted. Extract it with its password first');
    if (!entry.canDecodeFileData())
      throw this.#createEntryError(entry, 'is not compressed with DEFLATE. Extract it first');
    if (((entry.externalFileAttributes >>> 16) & FILE_TYPE_MASK) === SYMBOLIC_LINK_TYPE)
      throw this.#createEntryError(entry, 'is a symbolic link. Archive the file itself, or set format.entries');
    let checksum = 0;
    try {
      for await (const bytes of await this.#zipFile.openReadStreamPromise(entry)) {
        checksum = crc32(bytes as Buffer, checksum);
        yield bytes as Buffer;
      }
    } catch (error) {
      throw this.#createEntryError(entry, 'is corrupt', (error as Error).message);
    }
    if (checksum !== entry.crc32) throw this.#createEntryError(entry, 'is corrupt: its CRC-32 does not match');
  }

  [Symbol.dispose](): void {
    this.#zipFile.close();
  }
}

/** Extracts the entries that match `glob`. An entry's path becomes only a name, never a path on disk. */
export async function extractZip(
  file: SourceFile,
  glob: string | undefined,
  createPath: () => string,
): Promise<SourceFile[]> {
  using archive = await ZipArchive.open(file);
  const isSelected = glob ? picomatch(glob, { nonegate: true }) : (name: string) => selectDirectory('').matches(name);
  const selected = [...archive.entries]
    .filter(([name]) => isSelected(name) && !name.startsWith('__MACOSX/'))
    .map(([name, entry]) => ({ name: `${file.name}/${name}`, entry }));
  const files: SourceFile[] = [];
  for (const { name, entry } of sortByNaturalOrder(selected, `${file.name}/${glob ?? '**'}`)) {
    const path = createPath();
    await pipeline(archive.readEntry(entry), createWriteStream(path, { mode: 0o600 }));
    files.push({ name, path });
  }
  return files;
}
