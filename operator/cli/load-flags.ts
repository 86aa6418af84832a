import { ValidationError } from '../api/errors.ts';
import { dataTableSpec, type DataTableSpec, format as formatSchema, type Format } from '../api/v1alpha1/table.ts';
import type { LoadOverrides } from '../local/catalog.ts';

/** A flag for each field of a DataTable's `format`, with `--format` for `type`, and `--column` for its `columns`. */
export interface LoadFlags extends Partial<
  Record<Exclude<keyof Format, 'type'>, string | number | boolean | string[]>
> {
  format?: string;
  column?: string[];
}

const FORMAT_FIELDS = Object.keys(formatSchema.shape) as (keyof Format)[];

function getFlagName(field: string): string {
  return field === 'type' ? '--format' : `--${field.replace(/[A-Z]/g, (letter) => `-${letter.toLowerCase()}`)}`;
}

function listFormatValues(flags: LoadFlags): [keyof Format, string | number | boolean | string[]][] {
  return FORMAT_FIELDS.flatMap((field) => {
    const value = flags[field === 'type' ? 'format' : field];
    return value === undefined ? [] : [[field, value]];
  });
}

/** The DataTable's schema checks the flags and supplies the defaults. */
export function parseLoadOptions(flags: LoadFlags): DataTableSpec {
  const columns = flags.column?.map((pair) => /^(?<name>.*)=(?<type>[^=]*)$/s.exec(pair)?.groups ?? { name: pair });
  const format = Object.fromEntries(listFormatValues(flags));
  const { data, error } = dataTableSpec.safeParse({ source: { inline: [] }, format, columns });
  if (data) return data;
  const { path, message } = error.issues[0]!;
  const flag = path[0] === 'format' ? getFlagName(String(path[1])) : '--column';
  throw new ValidationError('InvalidFlags', `${flag} (${path.join('.')}): ${message}`);
}

/** Only the fields that have a flag, so that a DataTable in the manifests keeps its other settings. */
export function parseLoadOverrides(flags: LoadFlags): LoadOverrides {
  const { format, columns } = parseLoadOptions(flags);
  return { format: Object.fromEntries(listFormatValues(flags).map(([field]) => [field, format[field]])), columns };
}

function quoteShellWord(word: string): string {
  if (/^[\w.,=/-]+$/.test(word)) return word;
  // A line break would end the YAML comment in which `apwa init` prints the command.
  if (/[\r\n]/.test(word)) return `$'${JSON.stringify(word).slice(1, -1).replaceAll("'", "\\'")}'`;
  return `'${word.replaceAll("'", "'\\''")}'`;
}

/** The flags as they are typed, each after a space. */
export function formatLoadFlags(flags: LoadFlags): string {
  const columnValues = (flags.column ?? []).map((pair) => ['column', pair] as const);
  return [...listFormatValues(flags), ...columnValues]
    .map(([field, value]) => ` ${getFlagName(field)}${value === true ? '' : ` ${quoteShellWord(String(value))}`}`)
    .join('');
}

/** A loader's advice names manifest fields. This appends the flags that set them. */
export async function withFlagHints<T>(operation: Promise<T>): Promise<T> {
  try {
    return await operation;
  } catch (error) {
    if (!(error instanceof ValidationError)) throw error;
    const flagNames = FORMAT_FIELDS.filter((field) => error.message.includes(`format.${field}`)).map(getFlagName);
    if (flagNames.length === 0) throw error;
    const hint = `As ${flagNames.length > 1 ? 'flags' : 'a flag'}: ${flagNames.join(', ')}.`;
    throw new ValidationError(error.reason, `${error.message} ${hint}`, error.detail);
  }
}
