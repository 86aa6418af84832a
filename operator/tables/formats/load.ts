import { ValidationError } from '../../api/errors.ts';
import type { Omissions } from '../../api/v1alpha1/documents.ts';
import type { DeclaredColumn, Format } from '../../api/v1alpha1/table.ts';
import type { Row } from '../../common/json.ts';
import { translateDuckDbError } from '../database.ts';
import { getKindFromName } from '../documents/kinds.ts';
import { readDocuments } from '../documents/read.ts';
import { type StagedTable, stageTable } from '../parquet.ts';
import type { ScratchSpace } from '../scratch-space.ts';
import type { FileRelation, Relation } from '../sql.ts';
import { addPartitionColumns, applyDeclaredColumns, assertCellsConvertible } from './columns.ts';
import { inspectCsv, readCsv, scanCsv } from './csv.ts';
import { checkExtension, COMPRESSION_SUFFIX, type SourceFile } from './file.ts';
import { isJsonLines, readJsonDocument, readJsonLines, RecordCollector, scanJsonLines } from './json.ts';
import { scanParquet } from './parquet.ts';
import { TEXT_EXTENSION } from './text.ts';

export interface LoadOptions {
  format: Format;
  columns?: DeclaredColumn[];
  onOmissions?: (omissions: Omissions) => void;
}

type FileType = NonNullable<Format['type']>;

const EXTENSIONS: [RegExp, FileType][] = [
  [/\.csv$/, 'csv'],
  [/\.(tsv|tab)$/, 'tsv'],
  [/\.json$/, 'json'],
  [/\.(jsonl|ndjson)$/, 'jsonl'],
  [/\.(parquet|pq)$/, 'parquet'],
  [/\.xls[xm]$/, 'xlsx'],
  [TEXT_EXTENSION, 'text'],
];

const OFFICE_LOCK_FILE = /(^|\/)~\$[^/]*\.(xls[xm]|docx)$/i;

export function getFormatFromName(name: string): FileType | undefined {
  const uncompressedName = name.toLowerCase().replace(COMPRESSION_SUFFIX, '');
  if (getKindFromName(name)) return 'document';
  return EXTENSIONS.find(([extension]) => extension.test(uncompressedName))?.[1];
}

function inferCommonType(files: SourceFile[], { unreadableFiles }: Format): FileType {
  const types = new Set(files.map(({ name }) => getFormatFromName(name)));
  // Documents mix with text files, and with any file that may be skipped.
  if (types.has('document') && (unreadableFiles === 'Skip' || types.isSubsetOf(new Set(['document', 'text']))))
    return 'document';
  for (const { name } of files) checkExtension(name.replace(COMPRESSION_SUFFIX, ''));
  const first = files[0]!;
  const type = getFormatFromName(first.name);
  const mismatchedFile = type ? files.find(({ name }) => getFormatFromName(name) !== type) : first;
  if (type && !mismatchedFile) return type;
  const cause = type
    ? `${first.name} and ${mismatchedFile!.name} differ in format`
    : `${first.name} has no known extension`;
  const advice =
    'Narrow the glob (format.entries in a .zip file), or set format.type to csv, tsv, json, jsonl, parquet, xlsx, text or document.';
  throw new ValidationError('UnknownFormat', `${cause}. ${advice}`);
}

async function resolveType(files: SourceFile[], format: Format): Promise<FileType> {
  const type = format.type ?? inferCommonType(files, format);
  if (type !== 'json' || format.recordsAt || format.keyColumns) return type;
  // A file of one line could be either, so any file with an object on each of several lines decides for all.
  for (const file of files) if (await isJsonLines(file, format)) return 'jsonl';
  return 'json';
}

export async function stageWithDeclaredColumns(
  scratch: ScratchSpace,
  relation: Relation,
  columns: DeclaredColumn[],
  source: string,
): Promise<StagedTable> {
  const database = await scratch.getDatabase();
  const typed = applyDeclaredColumns(relation, columns);
  return stageTable(database, typed, scratch.createPath()).catch(async (error: Error) => {
    if (error.message.endsWith('invalid cell')) await assertCellsConvertible(database, typed, source);
    throw error;
  });
}

async function readFiles(
  scratch: ScratchSpace,
  files: SourceFile[],
  options: LoadOptions,
  source: string,
): Promise<StagedTable> {
  const { format, columns = [] } = options;
  const type = await resolveType(files, format);
  const stage = async (relation: FileRelation): Promise<StagedTable> =>
    stageWithDeclaredColumns(
      scratch,
      await addPartitionColumns(await scratch.getDatabase(), relation, files),
      columns,
      source,
    );
  if (type === 'parquet') return stage(await scanParquet(scratch, files));
  // The workbook libraries are slow to import.
  if (type === 'xlsx')
    return stage(await (await import('../workbook/read.ts')).readWorkbooks(scratch, files, format, columns));
  if (type === 'text' || type === 'document')
    return stage(await readDocuments(scratch, files, format, options.onOmissions));
  if (format.images || format.unreadableFiles === 'Skip')
    throw new ValidationError(
      'InvalidSpec',
      `format.images and format.unreadableFiles apply to documents, not to ${type}.`,
    );
  // If DuckDB's reader fails, the JavaScript reader either reads the files or reports the exact error.
  const tryStage = async (scan: FileRelation | undefined): Promise<StagedTable | undefined> =>
    scan &&
    stage(scan).catch((error: unknown) => {
      if (error instanceof ValidationError) throw error;
      return undefined;
    });
  if (type === 'json' || type === 'jsonl') {
    const scanned = type === 'jsonl' && (await tryStage(await scanJsonLines(files, format, scratch.createSpool())));
    if (scanned) return scanned;
    const records = new RecordCollector(scratch.createSpool());
    for (const [fileIndex, file] of files.entries()) {
      records.fileIndex = fileIndex;
      await (type === 'json' ? readJsonDocument : readJsonLines)(file, format, records);
    }
    return stage(records.toRelation());
  }
  const inspected = await inspectCsv(files, format, type === 'tsv');
  return (
    (await tryStage(await scanCsv(inspected, format))) ?? stage(await readCsv(inspected, format, scratch.createSpool()))
  );
}

/** Replaces each .zip file by its entries, and drops the lock file that Office keeps beside an open document. */
async function expandFiles(scratch: ScratchSpace, files: SourceFile[], { entries }: Format): Promise<SourceFile[]> {
  const expanded: SourceFile[][] = [];
  for (const file of files) {
    if (!/\.zip$/i.test(file.name)) expanded.push([file]);
    else expanded.push(await (await import('./zip.ts')).extractZip(file, entries, () => scratch.createPath()));
  }
  return expanded.flat().filter(({ name }) => !OFFICE_LOCK_FILE.test(name));
}

export async function stageFiles(
  scratch: ScratchSpace,
  sourceFiles: SourceFile[],
  options: LoadOptions,
): Promise<StagedTable> {
  const files = await expandFiles(scratch, sourceFiles, options.format);
  if (files.length === 0) throw new ValidationError('NoFiles', 'The source has no files.');
  const source = files.length === 1 ? files[0]!.name : `${files[0]!.name} and the files after it`;
  // The database starts on another thread while the files are read.
  const [result] = await Promise.all([
    readFiles(scratch, files, options, source).catch((error: unknown) => {
      throw translateDuckDbError(
        error,
        'UnreadableFile',
        `${source} cannot be read. Check format.type and any pattern in columns.`,
      );
    }),
    scratch.getDatabase(),
  ]);
  return result;
}

export function stageRows(scratch: ScratchSpace, rows: Row[], columns: DeclaredColumn[] = []): Promise<StagedTable> {
  const records = new RecordCollector(scratch.createSpool());
  rows.forEach((row, index) => records.add(row, `inline row ${index + 1}`));
  return stageWithDeclaredColumns(scratch, records.toRelation(), columns, 'the inline rows').catch((error: unknown) => {
    throw translateDuckDbError(error, 'InvalidCell', 'The inline rows cannot be read. Check any pattern in columns.');
  });
}
