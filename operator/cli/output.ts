import { createReadStream } from 'node:fs';
import { writeFile } from 'node:fs/promises';
import { extname, resolve } from 'node:path';
import { pipeline } from 'node:stream/promises';
import { stringify } from 'yaml';
import { ValidationError } from '../api/errors.ts';
import type { RunState } from '../api/internal/run.ts';
import type { Progress } from '../api/v1alpha1/status.ts';
import type { TableVersion } from '../api/v1alpha1/table.ts';
import type { Row } from '../common/json.ts';
import { formatCost, formatInteger, formatSeconds } from '../common/text.ts';
import { formatUsage } from '../local/format.ts';
import type { Store } from '../store/store.ts';
import { type FileOptions, formatRowsAsText, writeAtomically } from '../tables/file-output.ts';
import { getFormatFromName } from '../tables/formats/load.ts';
import type { Tables } from '../tables/tables.ts';
import { withTables } from './workspace.ts';

const BAR_WIDTH = 20;

/** A run's usage, with the upper bound for requests that had no usage report. */
export function formatSpend({ usage, unconfirmed: { tokens, cost } }: Progress): string {
  if (!tokens && !cost) return formatUsage(usage);
  return `${formatUsage(usage)} (unconfirmed: up to ${formatInteger(tokens)} more tokens${cost ? `, cost ${formatCost(cost)}` : ''})`;
}

/** A line for each Model of each step that has fallbackModels. */
export function formatModelCounts({ steps }: Progress): string[] {
  return steps.flatMap(({ name: step, models = [] }) =>
    models.map(({ name, succeeded, lastFailure }) => {
      const cause = lastFailure ? ` Subtasks last fell back with ${lastFailure.reason}: ${lastFailure.message}` : '';
      return `Step ${step}: ${formatInteger(succeeded)} from Model "${name}".${cause}`;
    }),
  );
}

function formatOpenBatches({ batches = [] }: Progress): string | undefined {
  const open = batches.filter(({ phase }) => phase !== 'Done');
  if (!open.length) return undefined;
  const finishedCount = open.reduce((sum, { succeeded, failed }) => sum + succeeded + failed, 0);
  const requestCount = open.reduce((sum, { requests }) => sum + requests, 0);
  const canceling = open.some(({ phase }) => phase === 'Canceling') ? 'canceling ' : '';
  const batchCount = `${open.length} ${open.length === 1 ? 'batch' : 'batches'}`;
  return `${canceling}${batchCount}: ${formatInteger(finishedCount)}/${formatInteger(requestCount)} requests`;
}

export function formatProgressLine({ progress, stall }: RunState): string {
  const { succeeded, failed, reused, total, secondsLeft, manager } = progress;
  const filled = total ? Math.floor(((succeeded + failed) / total) * BAR_WIDTH) : 0;
  return [
    progress.stage,
    progress.steps.some(({ optimization }) => optimization?.outcome === 'Testing') && 'testing cheaper plans',
    manager && `round ${manager.round}: ${manager.phase}`,
    `${'█'.repeat(filled).padEnd(BAR_WIDTH, '░')} ${formatInteger(succeeded + failed)}/${formatInteger(total)}`,
    failed && `${formatInteger(failed)} failed`,
    reused && `${formatInteger(reused)} reused`,
    formatOpenBatches(progress),
    formatSpend(progress),
    stall?.reason ?? (secondsLeft && `${formatSeconds(secondsLeft)} left`),
  ]
    .filter(Boolean)
    .join(' · ');
}

/** Indents the later lines of untrusted text by `spaces`, and removes control characters such as terminal escapes. */
export function indentAndSanitize(text: string, spaces: number): string {
  return text
    .trimEnd()
    .replace(/[^\P{Cc}\n\t]/gu, ' ')
    .replaceAll('\n', `\n${' '.repeat(spaces)}`);
}

/** YAML 1.1, as kubectl reads it, so that text such as "no" is quoted. */
export function formatManifests(manifests: object[]): string {
  return manifests
    .map((manifest) => stringify(manifest, { version: '1.1', lineWidth: 0, aliasDuplicateObjects: false }))
    .join('---\n');
}

type RowFormat = FileOptions['format'] | 'json' | 'yaml';

export interface PrintFlags extends Pick<FileOptions, 'spreadsheetSafe'> {
  format?: RowFormat;
  limit?: number;
  file?: string;
}

const YAML_EXTENSION = /\.ya?ml$/i;
const UNWRITABLE_EXTENSION = /\.(tsv|tab|gz|zip|zst|bz2|xz|xls[bm]?|ods|arrow|feather|avro|orc|xml)$/i;

export function getFormatFromExtension(file: string, flag: string): RowFormat | undefined {
  const type = YAML_EXTENSION.test(file) ? 'yaml' : getFormatFromName(file);
  if (type !== 'tsv' && !UNWRITABLE_EXTENSION.test(file))
    return type === 'text' || type === 'document' ? undefined : type;
  throw new ValidationError(
    'InvalidFlags',
    `${flag} ${file}: apwa does not write ${extname(file)} files. Use .jsonl, .json, .yaml, .csv, .parquet or .xlsx.`,
  );
}

/** The format that the flags select. Throws if they conflict. */
export function resolveFormat({ format, file, limit, spreadsheetSafe }: PrintFlags): RowFormat {
  const fileFormat = file === undefined ? undefined : getFormatFromExtension(file, '--file');
  if (format && fileFormat && format !== fileFormat) {
    throw new ValidationError(
      'InvalidFlags',
      `--format ${format} conflicts with --file ${file}, whose extension selects ${fileFormat}. Change one of them.`,
    );
  }
  const resolved = format ?? fileFormat ?? 'jsonl';
  if (spreadsheetSafe === false && resolved !== 'csv') {
    throw new ValidationError(
      'InvalidFlags',
      `--no-spreadsheet-safe applies only to csv, and the format is ${resolved}.`,
    );
  }
  if (resolved === 'parquet' && limit !== undefined) {
    throw new ValidationError('InvalidFlags', '--limit is for jsonl and csv. Parquet holds the whole table.');
  }
  if ((resolved === 'parquet' || resolved === 'xlsx') && !file && process.stdout.isTTY) {
    throw new ValidationError(
      'InvalidFlags',
      `The format ${resolved} is not text. Write a file, or redirect the output.`,
    );
  }
  return resolved;
}

async function writeToStdout(source: AsyncIterable<string | Buffer>): Promise<void> {
  await pipeline(source, process.stdout, { end: false }).catch((error: NodeJS.ErrnoException) => {
    // A reader such as `head` has closed the pipe.
    if (error.code !== 'EPIPE') throw error;
  });
}

/** One list, written a row at a time. JSON is valid YAML, which keeps every digit. */
async function* formatRowsAsList(batches: AsyncIterable<Row[]>, format: 'json' | 'yaml'): AsyncGenerator<string> {
  let rowCount = 0;
  const getSeparator = (): string =>
    format === 'yaml' ? `${rowCount++ ? '\n' : ''}- ` : rowCount++ ? ',\n  ' : '[\n  ';
  for await (const rows of batches) yield rows.map((row) => getSeparator() + JSON.stringify(row)).join('');
  yield rowCount ? (format === 'json' ? '\n]\n' : '\n') : '[]\n';
}

export async function writeRows(tables: Tables, table: TableVersion, flags: PrintFlags): Promise<void> {
  const { limit, file, spreadsheetSafe } = flags;
  const format = resolveFormat(flags);
  if (format !== 'parquet' && format !== 'xlsx') {
    const rows = tables.readRows(table, { limit });
    const text =
      format === 'json' || format === 'yaml'
        ? formatRowsAsList(rows, format)
        : formatRowsAsText(table.columns, rows, { format, spreadsheetSafe });
    return file ? writeAtomically(resolve(file), (tempPath) => writeFile(tempPath, text)) : writeToStdout(text);
  }
  const path = file ?? tables.createScratchPath();
  await tables.writeFile(table, path, { format, limit });
  if (!file) await writeToStdout(createReadStream(path));
}

export function printRows(store: Store, table: TableVersion, flags: PrintFlags): Promise<void> {
  return withTables(store, (tables) => writeRows(tables, table, flags));
}
