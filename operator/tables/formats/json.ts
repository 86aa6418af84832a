import { ValidationError } from '../../api/errors.ts';
import type { Format } from '../../api/v1alpha1/table.ts';
import { type Json, parseExact, type Row } from '../../common/json.ts';
import { type Cells, hasPlainType, toJsonText } from '../cells.ts';
import {
  checkColumnCount,
  checkNesting,
  createNestingError,
  createRowTooLargeError,
  MAX_NESTING,
  MAX_ROW_BYTES,
} from '../limits.ts';
import { buildSpoolCellSql, exceedsByteLimit, type Spool } from '../spool.ts';
import { deduplicateNames, type FileRelation, quoteExactPath, quoteIdentifier, quoteLiteral } from '../sql.ts';
import { countLines, forEachLine, formatLocation, isPlainUtf8, readTextChunks, type SourceFile } from './file.ts';

export function readJsonLines(
  file: SourceFile,
  format: Format,
  records: RecordCollector,
  maxRecords: number = Infinity,
): Promise<void> {
  const advice = 'JSONL has one value a line. For an array or indented JSON, set format.type: json.';
  return forEachLine(file, format, (text, line) => {
    if (text.trim() === '') return true;
    const location = formatLocation(file, line);
    const record = parseRecord(text, location, advice);
    if (Array.isArray(record) && isRecord(record[0]))
      throw createUnexpectedJsonError(`${location} is an array of rows. ${advice}`);
    records.add(record, location);
    return --maxRecords > 0;
  });
}

/** Whether the first line is a whole object and another follows. Spark and BigQuery name such files .json. */
export async function isJsonLines(file: SourceFile, format: Format): Promise<boolean> {
  const lines: string[] = [];
  try {
    await forEachLine(file, format, (text) => {
      if (text.trim() === '') return true;
      return text.trimStart().startsWith('{') && lines.push(text) < 2;
    });
    return lines.length === 2 && isRecord(parseRecord(lines[0]!, file.name));
  } catch (error) {
    // The document reader accepts a longer line, and reports every other error itself.
    if (error instanceof ValidationError) return false;
    throw error;
  }
}

function createUnexpectedJsonError(message: string): ValidationError {
  return new ValidationError('UnexpectedJSON', message);
}

/** Descends one object for each of `levels`, and reads the value there as a row, or as rows if it is an array. */
async function readKeyedRecords(
  cursor: JsonCursor,
  records: RecordCollector,
  levels: string[],
  keys: [string, string][] = [],
): Promise<void> {
  const addRecord = async (): Promise<void> => {
    await cursor.peek();
    const location = cursor.location;
    records.add(await cursor.readValue(), location, keys);
  };
  const next = await cursor.peek();
  const [level, ...nestedLevels] = levels;
  if (level === undefined) return next === '[' ? cursor.forEachEntry(addRecord) : addRecord();
  if (next !== '{')
    throw createUnexpectedJsonError(`${cursor.location} has no object for "${level}" of format.keyColumns.`);
  return cursor.forEachEntry((key) => readKeyedRecords(cursor, records, nestedLevels, [...keys, [level, key]]));
}

/** Without `keyColumns`, an object is a table only if it maps ids to objects. Any other object is ambiguous. */
async function readDefaultLayout(cursor: JsonCursor, records: RecordCollector): Promise<void> {
  if ((await cursor.peek()) !== '{') return readKeyedRecords(cursor, records, []);
  return cursor.forEachEntry(async (key) => {
    if ((await cursor.peek()) === '{') return readKeyedRecords(cursor, records, [], [['id', key]]);
    throw createUnexpectedJsonError(
      `${cursor.location}: the file is neither an array of rows nor an object of rows keyed by id. ` +
        'Set format.recordsAt to the key that holds the rows, format.type: jsonl for an object a line, ' +
        'format.keyColumns: [] if the object is one row, or format.keyColumns: [id] for a row a key.',
    );
  });
}

async function descendToPath(cursor: JsonCursor, path: string[], readRecords: () => Promise<void>): Promise<void> {
  const [expectedKey, ...rest] = path;
  if (expectedKey === undefined) return readRecords();
  const skipValue = async (): Promise<void> => {
    const next = await cursor.peek();
    await (next === '[' ? cursor.forEachEntry(() => cursor.readValue()) : cursor.readValue());
  };
  const location = cursor.location;
  let hasKey = false;
  if ((await cursor.peek()) === '{') {
    await cursor.forEachEntry((key) => {
      hasKey ||= key === expectedKey;
      return key === expectedKey ? descendToPath(cursor, rest, readRecords) : skipValue();
    });
  }
  if (!hasKey)
    throw createUnexpectedJsonError(`${location} has no object with the key "${expectedKey}" of format.recordsAt.`);
}

export async function readJsonDocument(file: SourceFile, format: Format, records: RecordCollector): Promise<void> {
  const { keyColumns, recordsAt = [] } = format;
  const chunks = readTextChunks(file, format);
  const cursor = new JsonCursor(file, chunks);
  try {
    if (!(await cursor.peek()))
      throw new ValidationError('EmptyFile', `${file.name} is empty. A table without rows is [].`);
    await descendToPath(cursor, recordsAt, () =>
      keyColumns ? readKeyedRecords(cursor, records, keyColumns) : readDefaultLayout(cursor, records),
    );
    if (await cursor.peek())
      throw createInvalidJsonError(cursor.location, 'For a value on each line, set format.type: jsonl.');
  } finally {
    await chunks.return(undefined);
  }
}

// Each value is a mask of the types that hold it exactly. A column takes the first that all of its values share.
const TYPES = ['VARCHAR', 'BOOLEAN', 'BIGINT', 'DOUBLE'];
const [VARCHAR, BOOLEAN, BIGINT, DOUBLE] = [1, 2, 4, 8];
const ANY = VARCHAR | BOOLEAN | BIGINT | DOUBLE;

function computeTypeMask(value: Json, text: string): number {
  if (typeof value === 'string') return VARCHAR;
  if (typeof value === 'boolean') return BOOLEAN;
  const isInteger =
    /^(0|-?[1-9]\d*)$/.test(text) && (text.length < 19 || BigInt.asIntN(64, BigInt(text)) === BigInt(text));
  return (isInteger ? BIGINT : 0) | (typeof value === 'number' ? DOUBLE : 0);
}

export function isRecord(value: Json | undefined): value is Row {
  return typeof value === 'object' && value !== null && !Array.isArray(value) && !JSON.isRawJSON(value);
}

/** Collects JSON values into a table, and infers its columns and their types from every row, not from a sample. */
export class RecordCollector {
  /** The index of the file whose records are being added. It is the first cell of each spooled row. */
  fileIndex = 0;
  readonly #spool: Spool;
  readonly #columns: { name: string; typeMask: number }[] = [];
  readonly #fieldIndexes = new Map<string, number>();
  readonly #keyIndexes = new Map<string, number>();

  constructor(spool: Spool) {
    this.#spool = spool;
  }

  /** `keys` are the names and values of the object keys above the record. Anything but an object is a `value`. */
  add(record: Json, location: string, keys: [string, string][] = []): void {
    checkNesting(record, location);
    const cells: Cells = [];
    const setCell = (columnIndexes: Map<string, number>, name: string, value: Json | undefined): void => {
      if (!columnIndexes.has(name)) {
        columnIndexes.set(name, this.#columns.length);
        checkColumnCount(this.#columns.push({ name, typeMask: ANY }), `With ${location}, the table`);
      }
      if (value == null) return;
      const columnIndex = columnIndexes.get(name)!;
      this.#columns[columnIndex]!.typeMask &= computeTypeMask(value, (cells[columnIndex] = toJsonText(value)));
    };
    for (const [name, key] of keys) setCell(this.#keyIndexes, name, key);
    if (isRecord(record)) for (const name of Object.keys(record)) setCell(this.#fieldIndexes, name, record[name]);
    else setCell(this.#fieldIndexes, 'value', record);
    if (exceedsByteLimit(cells)) throw createRowTooLargeError(`The row at ${location}`);
    this.#spool.add([String(this.fileIndex), ...cells]);
  }

  toRelation(): FileRelation {
    // On a name conflict, the record's field keeps the name and the key column gets a suffix.
    const names = deduplicateNames(
      this.#columns.map(({ name }, index) =>
        this.#keyIndexes.get(name) === index && this.#fieldIndexes.has(name) ? `${name}_key` : name.toWellFormed(),
      ),
    );
    const fields = this.#columns.map(({ typeMask }, index) => {
      const type = TYPES.find((_, bit) => typeMask & (1 << bit)) ?? 'JSON';
      const sql =
        type === 'VARCHAR' ? `(${buildSpoolCellSql(index + 1)} ->> '$')` : `${buildSpoolCellSql(index + 1)}::${type}`;
      return { name: names[index]!, type, sql };
    });
    return { fields, from: this.#spool.buildScanSql(), fileIndex: buildSpoolCellSql(0) };
  }
}

function createInvalidJsonError(location: string, advice: string = '', detail?: string): ValidationError {
  return new ValidationError('InvalidJSON', `${location} is not valid JSON. ${advice}`.trim(), detail);
}

/** Python's `json` writes a missing number as NaN. Its Infinity has no JSON value, and null would hide it. */
function replaceNaN(text: string, location: string): string {
  return text.replace(/"[^"\\]*(?:\\.[^"\\]*)*"|\b(?:NaN|Infinity)\b/g, (token) => {
    if (token === 'Infinity')
      throw createInvalidJsonError(location, 'JSON has no Infinity. Write null or a string instead.');
    return token === 'NaN' ? 'null' : token;
  });
}

export function parseRecord(text: string, location: string, advice?: string): Json {
  try {
    return parseExact(text);
  } catch (error) {
    if (error instanceof RangeError) throw createNestingError(location);
    const standardText = /NaN|Infinity/.test(text) ? replaceNaN(text, location) : text;
    if (standardText !== text) return parseRecord(standardText, location, advice);
    throw createInvalidJsonError(location, advice, (error as Error).message);
  }
}

/** Steps through the outer arrays and objects of a JSON text, so that only one value is in memory at a time. */
class JsonCursor {
  readonly #file: SourceFile;
  readonly #chunks: AsyncIterator<string>;
  #text = '';
  #offset = 0;
  #line = 1;

  constructor(file: SourceFile, chunks: AsyncIterator<string>) {
    this.#file = file;
    this.#chunks = chunks;
  }

  get location(): string {
    return formatLocation(this.#file, this.#line);
  }

  /** The next character that is not white space, or "" at the end. */
  async peek(): Promise<string> {
    do {
      for (; this.#offset < this.#text.length; this.#offset++) {
        const character = this.#text[this.#offset]!;
        if (character === '\n') this.#line++;
        else if (character !== ' ' && character !== '\t' && character !== '\r') return character;
      }
    } while (await this.#refill());
    return '';
  }

  /** Calls `visit` at each element or property of the array or object that comes next. It must consume the value. */
  async forEachEntry(visit: (key: string) => Promise<unknown>): Promise<void> {
    const closingBracket = (await this.peek()) === '[' ? ']' : '}';
    this.#offset++;
    for (let isFirst = true; (await this.peek()) !== closingBracket; isFirst = false) {
      if (!isFirst) await this.#expect(',');
      if ((await this.peek()) === closingBracket)
        throw createInvalidJsonError(this.location, `Remove the comma before "${closingBracket}".`);
      await visit(closingBracket === '}' ? await this.#readKey() : '');
    }
    this.#offset++;
  }

  async readValue(): Promise<Json> {
    await this.peek();
    const location = this.location;
    let [text, depth, inString, escaped] = ['', 0, false, false];
    do {
      const chunk = this.#text;
      let offset = this.#offset;
      for (; offset < chunk.length; offset++) {
        const character = chunk[offset];
        if (escaped) escaped = false;
        else if (character === '"') inString = !inString;
        else if (inString) escaped = character === '\\';
        else if (depth === 0 && (character === ',' || character === ':' || character === ']' || character === '}'))
          break;
        else if (character === ']' || character === '}') depth--;
        else if ((character === '[' || character === '{') && ++depth > MAX_NESTING) throw createNestingError(location);
      }
      text += chunk.slice(this.#offset, offset);
      this.#offset = offset;
      if (text.length > MAX_ROW_BYTES) {
        throw createRowTooLargeError(
          `The value at ${location}`,
          'If the rows lie deeper, set format.recordsAt or format.keyColumns.',
        );
      }
    } while (this.#offset === this.#text.length && (await this.#refill()));
    this.#line += countLines(text);
    return parseRecord(text, `The value at ${location}`);
  }

  async #readKey(): Promise<string> {
    if ((await this.peek()) !== '"')
      throw createInvalidJsonError(this.location, 'A key in double quotes should come next.');
    const key = (await this.readValue()) as string;
    await this.#expect(':');
    return key;
  }

  async #expect(character: string): Promise<void> {
    const actual = await this.peek();
    if (actual !== character)
      throw createInvalidJsonError(this.location, actual ? `A "${character}" should come next.` : 'It is truncated.');
    this.#offset++;
  }

  async #refill(): Promise<boolean> {
    const next = await this.#chunks.next();
    this.#text = next.done ? '' : next.value;
    this.#offset = 0;
    return !next.done;
  }
}

// DuckDB reads -0 as 0 and allows a trailing comma, and the round-trip comparison detects neither.
const LOSSY_JSON_PATTERN = String.raw`:\s*-0|,\s*\}\s*$`;

/**
 * Uses DuckDB's reader, which is several times faster but accepts only flat rows with the keys and types of the first
 * row. The scan fails on a line that does not round-trip. Undefined if the files or the first row do not qualify.
 */
export async function scanJsonLines(
  files: SourceFile[],
  format: Format,
  spool: Spool,
): Promise<FileRelation | undefined> {
  if (!files.every((file) => isPlainUtf8(file, format))) return undefined;
  const firstRecord = new RecordCollector(spool);
  await readJsonLines(files[0]!, format, firstRecord, 1);
  const { fields } = firstRecord.toRelation();
  if (!fields.length || !fields.every(hasPlainType)) return undefined;
  const structure = JSON.stringify(Object.fromEntries(fields.map(({ name, type }) => [name, type])));
  const linesScan = `read_ndjson_objects([${files.map(({ path }) => quoteExactPath(path)).join(', ')}],
    compression = 'uncompressed', hive_partitioning = false, maximum_object_size = ${2 ** 20})`;
  const matchesWhenMinified = `to_json(cells) = json(line) AND NOT regexp_matches(line, ${quoteLiteral(LOSSY_JSON_PATTERN)})`;
  return {
    fields: fields.map((field) => ({ ...field, sql: `cells.${quoteIdentifier(field.name)}` })),
    fileIndex: 'file_index',
    from: `(SELECT file_index, json AS line, from_json(json, ${quoteLiteral(structure)}) AS cells FROM ${linesScan})
      WHERE CASE WHEN to_json(cells) = line THEN true WHEN ${matchesWhenMinified} THEN true ELSE error('irregular') END`,
  };
}
