/// <reference lib="es2022" preserve="true" />
import { rm } from 'node:fs/promises';
import { resolve } from 'node:path';
import { types } from 'node:util';
import { z } from 'zod';
import { ApwaError, ValidationError } from './api/errors.ts';
import type { Reason } from './api/reasons.ts';
import type { TableVersion } from './api/v1alpha1/table.ts';
import { parseExact } from './common/json.ts';
import type { FormatOption, Runnable, TableSource } from './local/catalog.ts';
import { Manifests, type SpecInputs, type Specs, type Statuses } from './local/manifests.ts';
import { PinningStore } from './local/prune.ts';
import { type RunListener, runLocally } from './local/run-locally.ts';
import { createScratchDirectory, DEFAULT_STATE_DIRECTORY } from './local/state-directory.ts';
import { Tables } from './tables/tables.ts';

export { ApwaError, type Reason, ValidationError };

export type Kind = keyof Specs;
export type Progress = NonNullable<Statuses['AgentJob']['progress']>;

export interface Metadata {
  name: string;
  namespace?: string;
  labels?: Record<string, string>;
  annotations?: Record<string, string>;
}

/** A resource as its author writes it. */
export type Manifest<K extends Kind = Kind> = {
  [P in K]: { apiVersion: 'apwa.dev/v1alpha1'; kind: P; metadata: Metadata; spec: SpecInputs[P] };
}[K];

export interface CoreManifest {
  apiVersion: 'v1';
  kind: 'Secret' | 'ConfigMap';
  metadata: Metadata;
  data?: Record<string, string>;
  stringData?: Record<string, string>;
  binaryData?: Record<string, string>;
}

/** A resource after a run, with its defaults and its status. */
export type Resource<K extends Kind = Kind> = {
  [P in K]: { apiVersion: 'apwa.dev/v1alpha1'; kind: P; metadata: Metadata; spec: Specs[P]; status?: Statuses[P] };
}[K];

/** `{ rawJSON }` occurs only with `exactNumbers`, and `bigint` only without it. */
export type Cell = null | boolean | number | bigint | string | { readonly rawJSON: string } | Cell[] | Row;
export interface Row {
  [column: string]: Cell;
}

export interface RunProgress {
  kind: 'AgentJob' | 'WorkflowGraph';
  name: string;
  progress: Progress;
  /** Why no request can start. */
  stall?: { reason: Reason; message: string };
}

export interface RunOptions {
  /** Manifest files, or directories of them. */
  files?: readonly string[];
  /** A resource replaces an earlier one, or one in `files`, with the same kind and name. */
  resources?: readonly (Manifest | CoreManifest)[];
  /** Defines a table, or replaces a DataTable's source, with a file, directory or glob, or with rows. */
  tables?: Record<string, string | Iterable<object> | AsyncIterable<object>>;
  /** Values by Secret name and key. They take precedence over Secrets among the manifests. */
  secrets?: Record<string, Record<string, string | undefined>>;
  /** A directory for each volume claim. */
  volumes?: Record<string, string>;
  /** Where tables and cached responses are stored. Default: `.apwa`, as for the CLI. */
  stateDirectory?: string;
  /** Runs this many rows (1 to 1000), publishes nothing and projects the full cost. */
  sample?: number;
  /** Estimates the cost and makes no request. */
  dryRun?: boolean;
  /** The id of the plan or optimized graph to approve. */
  approve?: string;
  /** Returns a number whose digits a double would change as a `JSON.rawJSON` object. */
  exactNumbers?: boolean;
  /** Stops the run after the responses in flight are stored. `runManifests` then rejects with an `AbortError`. */
  signal?: AbortSignal;
  /** Called ten times a second during each job or optimization, and once at its end. An exception stops the run. */
  onProgress?: (event: RunProgress) => void;
}

/** Each iteration streams the rows from the state directory. */
export interface Rows extends AsyncIterable<Row> {
  rowCount: number;
  columns: { name: string; type: string }[];
}

export interface Output extends Rows {
  /** The rows that failed, each with an `_error` column. */
  errors: Rows;
}

export interface RunResult {
  /** Whether every AgentJob and WorkflowGraph is Ready. If not, outputs may be absent or incomplete. */
  succeeded: boolean;
  /** The status of each AgentJob, by name. */
  jobs: Record<string, Statuses['AgentJob']>;
  /** The status of each WorkflowGraph, by name. */
  graphs: Record<string, Statuses['WorkflowGraph']>;
  /** The outputs of the jobs that completed or failed, by name. A stalled job and a dry run have none. */
  outputs: Record<string, Output>;
  /** The resources that `apwa run -o json` lists. */
  resources: Resource[];
}

/** The run was stopped through `signal`, whose reason is the `cause`. Running it again resumes it. */
export class AbortError extends ApwaError {
  override readonly name = 'AbortError';

  constructor(cause: unknown) {
    super('Interrupted', 'The run was aborted. Run it again with the same stateDirectory to resume.');
    this.cause = cause;
  }
}

// Bounds the buffered text while it keeps the number of writes small.
const CHUNK_CHARACTERS = 64 * 1024;

function isIterable(value: unknown): boolean {
  return Symbol.iterator in Object(value) || Symbol.asyncIterator in Object(value);
}

// Strict, because a misspelled `dryRun` or `sample` would start a full run.
const optionsSchema = z.strictObject({
  files: z.array(z.string()).default([]),
  resources: z.array(z.looseObject({})).default([]),
  tables: z
    .record(
      z.string(),
      z.custom<NonNullable<RunOptions['tables']>[string]>(isIterable, 'expected a path or an iterable'),
    )
    .default({}),
  secrets: z.record(z.string(), z.record(z.string(), z.string().optional())).default({}),
  volumes: z.record(z.string(), z.string().min(1)).default({}),
  stateDirectory: z.string().min(1).default(DEFAULT_STATE_DIRECTORY),
  sample: z.int().min(1).max(1000).optional(),
  dryRun: z.boolean().optional(),
  approve: z.string().optional(),
  exactNumbers: z.boolean().default(false),
  signal: z.instanceof(AbortSignal).optional(),
  onProgress: z
    .custom<RunOptions['onProgress']>((value) => typeof value === 'function', 'expected a function')
    .optional(),
});

const formatOption: FormatOption = (option, key) =>
  `${option}s${key
    .split('/')
    .map((segment) => `[${JSON.stringify(segment)}]`)
    .join('')}`;

function hasJsonForm(value: unknown): boolean {
  if (typeof value === 'number') return Number.isFinite(value);
  if (typeof value !== 'object') return typeof value !== 'function' && typeof value !== 'symbol';
  if (types.isDate(value)) return Number.isFinite(value.getTime());
  return Array.isArray(value) || !(isIterable(value) || types.isPromise(value));
}

/** `JSON.stringify` that keeps a bigint's digits, and throws where it would silently change or drop a value. */
function serializeExactly(value: object, reason: Reason, sourceLocation: string): string {
  try {
    return JSON.stringify(value, function (this: Record<string, unknown>, key, member: unknown) {
      if (typeof member === 'bigint') return JSON.rawJSON(String(member));
      if (!hasJsonForm(this[key])) throw new TypeError();
      return member;
    });
  } catch (error) {
    if (!(error instanceof TypeError) && !(error instanceof RangeError)) throw error;
    throw new ValidationError(
      reason,
      `${sourceLocation} has a value with no JSON form, such as NaN, an invalid Date, a Map, a Buffer, a Promise or a cycle.`,
    );
  }
}

async function* serializeRows(rows: Iterable<object> | AsyncIterable<object>): AsyncGenerator<string> {
  let chunk = '';
  let rowNumber = 0;
  for await (const row of rows) {
    rowNumber++;
    if (typeof row !== 'object' || row === null || isIterable(row))
      throw new ValidationError('InvalidCell', `Row ${rowNumber} is not an object with a property for each column.`);
    chunk += `${serializeExactly(row, 'InvalidCell', `Row ${rowNumber}`)}\n`;
    if (chunk.length < CHUNK_CHARACTERS) continue;
    yield chunk;
    chunk = '';
  }
  yield chunk;
}

function createTableSource(source: string | Iterable<object> | AsyncIterable<object>): TableSource {
  if (typeof source === 'string') return source;
  return { name: 'the iterable', chunks: serializeRows(source), format: { type: 'jsonl', encoding: 'utf-8' } };
}

/** Replaces each `JSON.rawJSON` object in `cell`, in place: an integer with a bigint, anything else with a double. */
function convertExactNumbers(cell: Cell): Cell {
  if (typeof cell !== 'object' || cell === null) return cell;
  if (JSON.isRawJSON(cell)) return /^-?[1-9]\d*$/.test(cell.rawJSON) ? BigInt(cell.rawJSON) : Number(cell.rawJSON);
  const members = cell as Row;
  for (const key of Object.keys(members))
    if (typeof members[key] === 'object') members[key] = convertExactNumbers(members[key]);
  return members;
}

/** Holds no resource between iterations, so a result needs no cleanup. An iteration pins `table` against pruning. */
function createRows(table: TableVersion | undefined, stateDirectory: string, exactNumbers: boolean): Rows {
  return {
    rowCount: table?.rows ?? 0,
    columns: structuredClone(table?.columns ?? []),
    async *[Symbol.asyncIterator]() {
      if (!table?.rows) return;
      const scratchDirectory = await createScratchDirectory(stateDirectory);
      const tables = new Tables(new PinningStore(stateDirectory, scratchDirectory), scratchDirectory);
      try {
        for await (const rows of tables.readRows(table))
          for (const row of rows) yield exactNumbers ? row : (convertExactNumbers(row) as Row);
      } catch (error) {
        if (!(error instanceof ApwaError) || error.reason !== 'TableLost') throw error;
        throw new ApwaError(
          'TableLost',
          `Table ${table.digest} is no longer in ${stateDirectory}: later runs of its job replaced it, or it was deleted or damaged. Run the job again, which reuses cached responses.`,
        );
      } finally {
        await tables.close();
        await rm(scratchDirectory, { recursive: true, force: true });
      }
    },
  };
}

/**
 * Runs every WorkflowGraph and AgentJob among the manifests in this process, as `apwa run` does. A job that fails or
 * stalls is reported in the result. Invalid manifests, options or data reject with a `ValidationError`.
 */
export async function runManifests(options: RunOptions): Promise<RunResult> {
  const { data, error } = optionsSchema.safeParse(options);
  if (!data) {
    const messages = error.issues.map(({ path, message }) => `${z.core.toDotPath(['options', ...path])}: ${message}`);
    throw new ValidationError('InvalidFlag', messages.join('\n'));
  }
  const { files, resources, tables, exactNumbers, onProgress, ...runOptions } = data;
  if (data.signal?.aborted) throw new AbortError(data.signal.reason);
  // The outputs stay readable if the working directory changes.
  const stateDirectory = resolve(data.stateDirectory);
  const manifests = await Manifests.read(files, {
    resources: resources.map((resource, index) =>
      parseExact(serializeExactly(resource, 'InvalidManifest', `resources[${index}]`)),
    ),
  });

  // `onProgress` runs in a timer, where an exception would end the process and lose the responses in flight.
  const callbackFailure = new AbortController();
  const signal = AbortSignal.any([callbackFailure.signal, ...(data.signal ? [data.signal] : [])]);
  const reportProgress = ({ kind, metadata }: Runnable, state: Pick<RunProgress, 'progress' | 'stall'>): void => {
    if (!onProgress || callbackFailure.signal.aborted) return;
    const event = structuredClone({ kind, name: metadata.name, ...state });
    Promise.try(onProgress, event).catch((cause: unknown) => callbackFailure.abort(cause));
  };
  const outputs: RunResult['outputs'] = {};
  const listener: RunListener = {
    onRunStart: (object) => ({ onTick: (state) => reportProgress(object, state) }),
    onRunEnd: (object, { progress }) => reportProgress(object, { progress }),
    onJobResult(_spec, result) {
      for (const [name, { table, errors }] of Object.entries(result.outputs)) {
        outputs[name] = {
          ...createRows(table, stateDirectory, exactNumbers),
          errors: createRows(errors, stateDirectory, exactNumbers),
        };
      }
    },
  };
  const tableSources = Object.fromEntries(
    Object.entries(tables).map(([name, rows]) => [name, createTableSource(rows)]),
  );
  const result = await runLocally({
    ...runOptions,
    manifests,
    tableSources,
    stateDirectory,
    signal,
    listener,
    formatOption,
  }).catch((cause: unknown) => {
    throw cause instanceof ApwaError && cause.reason === 'Interrupted' ? new AbortError(signal.reason) : cause;
  });
  callbackFailure.signal.throwIfAborted();
  if (signal.aborted && !result.succeeded) throw new AbortError(signal.reason);

  const getStatuses = <K extends Kind>(kind: K): Record<string, Statuses[K]> =>
    Object.fromEntries(manifests.list(kind).map(({ metadata, status }) => [metadata.name, status as Statuses[K]]));
  return {
    succeeded: result.succeeded,
    jobs: getStatuses('AgentJob'),
    graphs: getStatuses('WorkflowGraph'),
    outputs,
    resources: result.resources as Resource[],
  };
}
