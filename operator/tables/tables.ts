import { rm, writeFile } from 'node:fs/promises';
import { resolve } from 'node:path';
import { ApwaError, ValidationError } from '../api/errors.ts';
import type { Column, DeclaredColumn, TableVersion } from '../api/v1alpha1/table.ts';
import type { Row } from '../common/json.ts';
import { ignoreMissingFile, syncToDisk } from '../store/file-system.ts';
import { keys } from '../store/keys.ts';
import type { Store } from '../store/store.ts';
import { type Cells, createRowDecoder } from './cells.ts';
import { translateDuckDbError } from './database.ts';
import { describeTable, type TableDescription } from './describe.ts';
import { buildJsonLinesSql, type FileOptions, formatRowsAsText, writeAtomically } from './file-output.ts';
import type { SourceFile } from './formats/file.ts';
import { type LoadOptions, stageFiles, stageRows, stageWithDeclaredColumns } from './formats/load.ts';
import { listImageDigests, storeImages } from './images/commit.ts';
import { QUERY_TIMEOUT_MS } from './limits.ts';
import {
  createTableLostError,
  ignoreForbidden,
  isSameVersion,
  type Lineage,
  readMeta,
  readVersion,
  writeMeta,
} from './meta.ts';
import {
  computeFileChecksum,
  computeVersion,
  matchesDigest,
  PARQUET_COPY_OPTIONS,
  type StagedTable,
  stageTable,
} from './parquet.ts';
import { bindQuery, runQuery, selectReferencedInputs } from './query.ts';
import { ScratchSpace } from './scratch-space.ts';
import type { Spool } from './spool.ts';
import {
  buildNamedSelectSql,
  buildParquetScanSql,
  createPositionalRelation,
  LINES_COPY_OPTIONS,
  quoteLiteral,
  type Relation,
} from './sql.ts';
import { buildVectorSql, readVectorChunk } from './vectors.ts';
import { createTableWriter, type TableWriter } from './writer.ts';

export type { TableDescription, TableWriter };

/** Loads, queries, reads and writes the immutable table versions of one store. It opens its database on first use. */
export class Tables {
  readonly #store: Store;
  readonly #scratch: ScratchSpace;
  readonly #verifiedFiles = new Map<string, Promise<string>>();
  /** Wraps each write to the store. A run sets one that retries while the store is full. */
  persist: ((write: () => Promise<void>) => Promise<void>) | undefined;
  /** Called when a load has skipped files or found pages without text. */
  onOmissions: LoadOptions['onOmissions'];

  constructor(store: Store, scratchDirectory: string) {
    this.#store = store;
    this.#scratch = new ScratchSpace(scratchDirectory);
  }

  /** Starts the database, on another thread, ahead of its first use. */
  async open(): Promise<void> {
    await this.#scratch.getDatabase();
  }

  /** A unique scratch path. `close` deletes the file. */
  createScratchPath(): string {
    return this.#scratch.createPath();
  }

  async getStoredVersion(digest: string): Promise<TableVersion> {
    const version = await readVersion(this.#store, digest);
    if (!version) throw createTableLostError(digest, this.#store.locate(keys.tableMeta(digest)));
    return version;
  }

  /** Whether the store holds `table` and its record undamaged. It rebuilds nothing. */
  async isIntact(table: TableVersion): Promise<boolean> {
    if (!isSameVersion(table, await readVersion(this.#store, table.digest))) return false;
    // On a cluster, `has` also protects the version from retention.
    return (await this.#store.has(keys.table(table.digest))) && this.#verifyAndCache(table);
  }

  async loadFiles(files: SourceFile[], options: LoadOptions): Promise<TableVersion> {
    return this.#commit(await stageFiles(this.#scratch, files, { ...options, onOmissions: this.onOmissions }));
  }

  async loadRows(rows: Row[], columns?: DeclaredColumn[]): Promise<TableVersion> {
    return this.#commit(await stageRows(this.#scratch, rows, columns));
  }

  /** Loads the rows that `read` spools. `source` names them in error messages. */
  async loadRelation(
    read: (spool: Spool) => Promise<Relation>,
    columns: DeclaredColumn[],
    source: string,
  ): Promise<TableVersion> {
    const [relation] = await Promise.all([read(this.#scratch.createSpool()), this.open()]);
    const staged = await stageWithDeclaredColumns(this.#scratch, relation, columns, source).catch((error: unknown) => {
      throw translateDuckDbError(error, 'InvalidCell', `A value in ${source} does not fit its column's type.`);
    });
    return this.#commit(staged);
  }

  /** Counts the rows that have a null in `keyColumns`, and the rows that repeat the key of an earlier row. */
  async countInvalidKeys(table: TableVersion, keyColumns: string[]): Promise<{ nulls: number; duplicates: number }> {
    const { fields, from } = await this.#openRelation(table, keyColumns);
    const keys = fields.map(({ sql }) => sql);
    const hasNull = keys.map((key) => `${key} IS NULL`).join(' OR ');
    const sql = `SELECT count(*) FILTER (${hasNull}), count(*) - count(DISTINCT row(${keys.join(', ')})) FROM ${from}`;
    const [[nulls, duplicates] = []] = await (await this.#scratch.getDatabase()).queryRows(sql);
    return { nulls: Number(nulls), duplicates: Number(duplicates) };
  }

  async query(
    sql: string,
    inputs: Record<string, TableVersion>,
    timeoutMs: number = QUERY_TIMEOUT_MS,
  ): Promise<TableVersion> {
    const referencedInputs = await selectReferencedInputs(sql, inputs);
    const relations: [string, Relation][] = [];
    for (const [name, table] of referencedInputs) relations.push([name, await this.#openRelation(table)]);
    const lineage = { sql, inputs: Object.fromEntries(referencedInputs.map(([name, { digest }]) => [name, digest])) };
    return this.#commit(await runQuery(this.#scratch, sql, relations, timeoutMs), lineage);
  }

  /** The columns that `query` would give. It reads no rows. */
  async getQueryColumns(sql: string, inputs: Record<string, Column[]>): Promise<Column[]> {
    return bindQuery(this.#scratch, sql, await selectReferencedInputs(sql, inputs));
  }

  async *readRows(table: TableVersion, options: { columns?: string[]; limit?: number } = {}): AsyncGenerator<Row[]> {
    const { fields, from } = await this.#openRelation(table, options.columns);
    const decode = createRowDecoder(fields);
    // Transferring one string per row from DuckDB is much faster than one per cell.
    const cells = `json_array(${fields.map(({ sql }) => `${sql}::VARCHAR`).join(', ')})`;
    const rowCount = Math.min(table.rows, options.limit ?? Infinity);
    const limit = rowCount < table.rows ? `LIMIT ${rowCount}` : '';
    const database = await this.#scratch.getDatabase();
    for await (const lines of database.stream(`SELECT ${cells} FROM ${from} ${limit}`, rowCount)) {
      yield lines.map((line) => decode(JSON.parse(line) as Cells));
    }
  }

  /** Yields each row's cell as a vector. See `buildVectorSql` for cells that are none. */
  async *readVectors(table: TableVersion, column: string): AsyncGenerator<Float32Array> {
    const { fields, from } = await this.#openRelation(table, [column]);
    const sql = `SELECT ${buildVectorSql(fields[0]!.sql)} FROM ${from}`;
    const database = await this.#scratch.getDatabase();
    for await (const vectors of database.stream(sql, table.rows, readVectorChunk)) yield* vectors;
  }

  async selectColumns(table: TableVersion, columns: string[]): Promise<TableVersion> {
    const isUnchanged =
      columns.length === table.columns.length && table.columns.every(({ name }, index) => name === columns[index]);
    return isUnchanged ? table : this.#save(await this.#openRelation(table, columns));
  }

  createWriter(columns: Column[]): TableWriter {
    return createTableWriter(columns, this.#scratch, (relation) => this.#save(relation));
  }

  /** The file is complete or absent. */
  writeFile(table: TableVersion, path: string, options: FileOptions): Promise<void> {
    return writeAtomically(resolve(path), async (tempPath) => {
      if (options.format === 'xlsx') {
        const { writeWorkbook } = await import('./workbook/write.ts');
        const limit = Math.min(table.rows, options.limit ?? Infinity);
        return writeWorkbook(tempPath, table.columns, limit, this.readRows(table, { limit }));
      }
      const relation = await this.#openRelation(table);
      const copyToFile = async (select: string, format: string): Promise<unknown> =>
        (await this.#scratch.getDatabase()).queryRows(`COPY (${select}) TO ${quoteLiteral(tempPath)} (${format})`);
      if (options.format === 'parquet') return copyToFile(buildNamedSelectSql(relation), PARQUET_COPY_OPTIONS);
      const jsonLinesSql = options.format === 'jsonl' && buildJsonLinesSql(relation);
      const streamToFile = (): Promise<void> =>
        writeFile(tempPath, formatRowsAsText(table.columns, this.readRows(table), options));
      // Streaming needs less memory for very long cells, and its errors name the disk failure.
      return jsonLinesSql ? copyToFile(jsonLinesSql, LINES_COPY_OPTIONS).catch(streamToFile) : streamToFile();
    });
  }

  async describe(table: TableVersion): Promise<TableDescription> {
    return describeTable(await this.#scratch.getDatabase(), table, await this.#openRelation(table));
  }

  close(): Promise<void> {
    this.#verifiedFiles.clear();
    return this.#scratch.close();
  }

  async #save(relation: Relation): Promise<TableVersion> {
    const database = await this.#scratch.getDatabase();
    const staged = await stageTable(database, relation, this.createScratchPath()).catch((error: unknown) => {
      throw translateDuckDbError(error, 'InvalidCell', "A value does not fit its column's type.");
    });
    return this.#commit(staged);
  }

  async #commit(staged: StagedTable, lineage?: Lineage): Promise<TableVersion> {
    const database = await this.#scratch.getDatabase();
    // Flushing waits for the disk and hashing for the CPU, so a large file is flushed ahead of the store's own flush.
    const [version, fileChecksum, imageDigests] = await Promise.all([
      computeVersion(database, staged),
      computeFileChecksum(staged.path),
      listImageDigests(this.#scratch, staged),
      staged.rows > 50_000 ? syncToDisk(staged.path) : undefined,
    ]);
    const key = keys.table(version.digest);
    const write = async (): Promise<void> => {
      // A pod that loads a table may not read the stored file. The first reader verifies it.
      const isStored =
        (await this.#store.has(key)) && ((await ignoreForbidden(this.#verifyAndCache(version, fileChecksum))) ?? true);
      await storeImages(this.#store, this.#scratch, version.digest, imageDigests);
      await (isStored ? rm(staged.path, { force: true }) : this.#store.putFile(key, staged.path));
      await writeMeta(this.#store, { version, lineage, fileChecksum });
    };
    await (this.persist?.(write) ?? write());
    return version;
  }

  async #openRelation(table: TableVersion, names?: string[]): Promise<Relation> {
    const { digest, columns } = table;
    const file = this.#verifiedFiles.getOrInsertComputed(digest, () => this.#fetchOrRebuild(table));
    const path = await file.catch((error: unknown) => {
      this.#verifiedFiles.delete(digest);
      throw error;
    });
    const { fields, from } = createPositionalRelation(columns, buildParquetScanSql(path));
    const selectedFields = [...new Set(names ?? columns.map(({ name }) => name))].map((name) => {
      const field = fields.find((candidate) => candidate.name === name);
      if (field) return field;
      const columnNames = columns.map((column) => column.name).join(', ');
      throw new ValidationError('UnknownColumn', `There is no column "${name}". The columns are: ${columnNames}.`);
    });
    return { fields: selectedFields, from };
  }

  async #fetchOrRebuild(table: TableVersion): Promise<string> {
    const { digest } = table;
    const fetch = (): Promise<string | undefined> => this.#fetchVerified(table);
    // A role that may not write the store cannot rebuild the table.
    const path = (await fetch()) ?? (await ignoreForbidden(this.#rebuild(digest).then(fetch)));
    if (!path) throw createTableLostError(digest, this.#store.locate(keys.table(digest)));
    return path;
  }

  /** Keeps the verified file for later reads, because on a cluster it was downloaded. */
  async #verifyAndCache(table: TableVersion, knownChecksum?: string): Promise<boolean> {
    const path = await this.#fetchVerified(table, knownChecksum);
    if (path && !this.#verifiedFiles.has(table.digest)) this.#verifiedFiles.set(table.digest, Promise.resolve(path));
    return path !== undefined;
  }

  /**
   * The path of the table's file, or undefined if it is missing or damaged. A damaged file is quarantined. A matching
   * checksum saves hashing the rows, but a mismatch proves nothing: two writers can encode the same rows differently.
   */
  async #fetchVerified(table: TableVersion, knownChecksum?: string): Promise<string | undefined> {
    const [key, scratchDirectory] = [keys.table(table.digest), this.#scratch.getDirectory()];
    const path = await this.#store.fetchFile(key, scratchDirectory);
    if (!path) return undefined;
    const [meta, checksum] = await Promise.all([
      readMeta(this.#store, table.digest),
      ignoreMissingFile(computeFileChecksum(path)),
    ]);
    // Another reader has just quarantined it.
    if (!checksum) return undefined;
    const matchesMeta = isSameVersion(table, meta?.version);
    if (checksum === knownChecksum || (matchesMeta && checksum === meta!.fileChecksum)) return path;
    if (await matchesDigest(path, table, scratchDirectory)) return path;
    if (meta && !matchesMeta && (await matchesDigest(path, meta.version, scratchDirectory))) {
      throw new ApwaError(
        'RecordDamaged',
        `A run's record disagrees with ${this.#store.locate(key)} on the columns or the row count, so the record is damaged. Run the job again, which reuses cached responses.`,
      );
    }
    await ignoreForbidden(this.#store.quarantine(key, scratchDirectory));
    return undefined;
  }

  async #rebuild(digest: string): Promise<void> {
    const lineage = (await readMeta(this.#store, digest))?.lineage;
    if (!lineage) return;
    const inputs = Object.entries(lineage.inputs).map(
      async ([name, input]) => [name, await this.getStoredVersion(input)] as const,
    );
    const rebuilt = await this.query(lineage.sql, Object.fromEntries(await Promise.all(inputs)));
    if (rebuilt.digest === digest) return;
    throw new ApwaError(
      'TableLost',
      `${this.#store.locate(keys.table(digest))} is missing or damaged, and its SQL now gives other rows, as random() or now() would. Derive it again.`,
    );
  }
}
