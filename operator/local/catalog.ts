import { addAbortListener } from 'node:events';
import { createWriteStream } from 'node:fs';
import { rm } from 'node:fs/promises';
import { pipeline } from 'node:stream/promises';
import { buildConditions, createReadyState } from '../api/conditions.ts';
import { ApwaError, type ErrorInfo, ValidationError, withErrorContext } from '../api/errors.ts';
import type { Omissions } from '../api/v1alpha1/documents.ts';
import { API_VERSION } from '../api/v1alpha1/fields.ts';
import type { Resource } from '../api/v1alpha1/kinds.ts';
import {
  dataTableSpec,
  type DataTableSpec,
  type DataTableStatus,
  type DeclaredColumn,
  type Format,
  type TableVersion,
} from '../api/v1alpha1/table.ts';
import {
  type InputNames,
  type Inputs,
  listJobInputs,
  listOutputs,
  listRequiredCapabilities,
  resolveSpecs,
} from '../engine/snapshot.ts';
import type { LoadOptions } from '../tables/formats/load.ts';
import { loadPath, loadTable, type SourceAccess } from '../tables/sources.ts';
import type { Tables } from '../tables/tables.ts';
import type { Manifests } from './manifests.ts';
import { readLocalObject } from './state-directory.ts';

export type Runnable = Resource<'AgentJob'> | Resource<'WorkflowGraph'>;

/** Overrides fields of the DataTable's format, and declarations of its columns. */
export interface LoadOverrides {
  format: Partial<Format>;
  columns?: DeclaredColumn[];
}

/** Data that is copied to a scratch file as it arrives, because the loaders read a file more than once. It defaults to JSONL. */
export interface TableStream extends LoadOverrides {
  /** The name in error messages. */
  name: string;
  chunks: AsyncIterable<string | Uint8Array>;
}

/** A file, directory or glob, or a stream. */
export type TableSource = string | (LoadOverrides & { path: string }) | TableStream;

/** Spells an option for a message as the caller's users write it: as a CLI flag, or as a library option. */
export type FormatOption = (option: 'table' | 'secret' | 'volume', key: string, placeholder?: string) => string;

export interface CatalogOptions {
  manifests: Manifests;
  /** Defines a table, or replaces the source of the DataTable with that name. */
  tableSources: Record<string, TableSource>;
  stateDirectory: string;
  tables: Tables;
  access: SourceAccess;
  dryRun?: boolean;
  signal?: AbortSignal;
  formatOption: FormatOption;
  onOmissions?(table: string, omissions: Omissions): void;
  /** Runs a job or an optimization that another needs, if it has not run yet. Resolves to whether it is Ready. */
  runDependency(object: Runnable): Promise<boolean>;
}

export const INTERRUPTED: ErrorInfo = { reason: 'Interrupted', message: 'Run the same command again to resume.' };

function applyOverrides({ format, columns = [] }: DataTableSpec, overrides: LoadOverrides): LoadOptions {
  const columnsByName = new Map([...columns, ...(overrides.columns ?? [])].map((column) => [column.name, column]));
  return { format: { ...format, ...overrides.format }, columns: [...columnsByName.values()] };
}

async function loadStream(
  tables: Tables,
  stream: TableStream,
  { format, columns }: LoadOptions,
  signal: AbortSignal | undefined,
): Promise<TableVersion> {
  const path = tables.createScratchPath();
  // After an abort, `pipeline` still waits for the pending chunk, whose producer may never return.
  const aborted = Promise.withResolvers<void>();
  const listener = signal && addAbortListener(signal, () => aborted.resolve());
  try {
    await Promise.race([aborted.promise, pipeline(stream.chunks, createWriteStream(path), { signal })]);
    signal?.throwIfAborted();
    return await tables.loadFiles([{ path, name: stream.name }], {
      format: { ...format, type: format.type ?? 'jsonl' },
      columns,
    });
  } catch (error) {
    throw signal?.aborted ? new ApwaError(INTERRUPTED.reason, INTERRUPTED.message) : error;
  } finally {
    listener?.[Symbol.dispose]();
    await rm(path, { force: true });
  }
}

/** The local counterpart of the controllers: finds the objects that a job names, and loads each table once, when first needed. */
export class Catalog {
  /** The DataTables that were loaded or published. */
  readonly resolvedTables: Resource<'DataTable'>[] = [];
  readonly #options: CatalogOptions;
  readonly #versions = new Map<string, TableVersion>();
  readonly #omissions = new Map<string, Omissions>();
  readonly #resolving = new Set<string>();
  readonly #publishers = new Map<string, Resource<'AgentJob'>>();

  constructor(options: CatalogOptions) {
    this.#options = options;
    for (const job of options.manifests.list('AgentJob')) {
      for (const { name } of listOutputs(job.metadata.name, job.spec)) {
        if (this.#publishers.has(name) || this.#isDefined(name)) {
          throw new ValidationError(
            'OutputTaken',
            `${options.manifests.getSourceLocation(job)}: its output "${name}" has the name of another table.`,
          );
        }
        this.#publishers.set(name, job);
      }
    }
  }

  #isDefined(table: string): boolean {
    return Object.hasOwn(this.#options.tableSources, table) || Boolean(this.#options.manifests.get('DataTable', table));
  }

  /** A misspelled name would otherwise leave the job to run on the table that the source was meant to replace. */
  async validateTableSources(): Promise<void> {
    const { manifests, tableSources, formatOption } = this.#options;
    const usedNames = manifests
      .list('DataTable')
      .flatMap(({ metadata, spec }) => [metadata.name, ...(spec.derive?.from ?? [])]);
    for (const job of manifests.list('AgentJob'))
      usedNames.push(...(await withErrorContext(manifests.getSourceLocation(job), listJobInputs(job.spec))).tables);
    usedNames.push(...manifests.list('WorkflowGraph').flatMap(({ spec }) => spec.optimize?.table ?? []));
    const unusedName = Object.keys(tableSources).find((name) => !usedNames.includes(name));
    if (unusedName && usedNames.length) {
      throw new ValidationError(
        'InvalidFlag',
        `${formatOption('table', unusedName)}: the manifests use only the tables ${[...new Set(usedNames)].join(', ')}.`,
      );
    }
  }

  async resolveInputs(names: InputNames, referrer: string): Promise<Inputs> {
    const { manifests } = this.#options;
    const templates = names.templates.map(
      (name) => [name, manifests.require('SubtaskTemplate', name, referrer).spec] as const,
    );
    const [capability] = listRequiredCapabilities(names, Object.fromEntries(templates));
    if (capability) {
      throw new ValidationError(
        'NeedsCluster',
        `${referrer} uses Capability "${capability}". Tools run only in a cluster's sandboxes: use kubectl apply.`,
      );
    }
    // Rows run through the optimized graph, so the optimization runs first.
    for (const [, { workflowGraph }] of templates) {
      if (
        workflowGraph &&
        !(await this.#options.runDependency(manifests.require('WorkflowGraph', workflowGraph, referrer)))
      ) {
        throw new ApwaError('WaitingForInputs', `It needs WorkflowGraph "${workflowGraph}", which is not ready.`);
      }
    }
    const specs = resolveSpecs(names, (kind, name) => manifests.require(kind, name, referrer));
    return { ...specs, tables: await this.#resolveTables(names.tables, referrer) };
  }

  async #resolveTables(names: string[], referrer: string): Promise<Record<string, TableVersion>> {
    const versions: Record<string, TableVersion> = {};
    for (const name of names) versions[name] = await this.resolveTable(name, referrer);
    return versions;
  }

  async resolveTable(name: string, referrer: string): Promise<TableVersion> {
    if (this.#versions.has(name)) return this.#versions.get(name)!;
    if (this.#resolving.has(name))
      throw new ValidationError('Cycle', `${referrer} needs the table "${name}", which depends on itself.`);
    this.#resolving.add(name);
    try {
      return await (this.#isDefined(name) ? this.#loadTable(name) : this.#resolveOutput(name, referrer));
    } finally {
      this.#resolving.delete(name);
    }
  }

  async #loadTable(name: string): Promise<TableVersion> {
    const { manifests, tableSources, tables, access, signal, formatOption } = this.#options;
    const declared = manifests.get('DataTable', name);
    tables.onOmissions = (omissions) => {
      this.#omissions.set(name, omissions);
      this.#options.onOmissions?.(name, omissions);
    };
    if (Object.hasOwn(tableSources, name)) {
      const entry = tableSources[name]!;
      const source = typeof entry === 'string' ? { path: entry, format: {} } : entry;
      const options = applyOverrides(declared?.spec ?? dataTableSpec.parse({ source: { inline: [] } }), source);
      const loading =
        'path' in source ? loadPath(tables, source.path, options) : loadStream(tables, source, options, signal);
      return this.publish(name, await withErrorContext(formatOption('table', name), loading));
    }
    const sourceLocation = manifests.getSourceLocation(declared!);
    const inputs = await this.#resolveTables(declared!.spec.derive?.from ?? [], sourceLocation);
    const version = await withErrorContext(sourceLocation, loadTable(tables, declared!.spec, inputs, access));
    const lineage = declared!.spec.derive && {
      inputs: Object.entries(inputs).map(([name, { digest }]) => ({ name, digest })),
    };
    return this.publish(name, version, lineage, declared);
  }

  async #resolveOutput(name: string, referrer: string): Promise<TableVersion> {
    const { stateDirectory, tables, dryRun, formatOption } = this.#options;
    const publisher = this.#publishers.get(name);
    if (publisher) {
      const isReady = await this.#options.runDependency(publisher);
      if (this.#versions.has(name)) return this.#versions.get(name)!;
      if (dryRun && isReady) {
        throw new ApwaError(
          'DryRun',
          `It reads "${name}", an output of AgentJob "${publisher.metadata.name}", and a dry run produces no output.`,
        );
      }
      throw new ApwaError(
        'WaitingForInputs',
        `It needs "${name}", which AgentJob "${publisher.metadata.name}" has not published.`,
      );
    }
    // Only outputs carry over between commands. A file may have changed since, so it has to be named again.
    const { digest, lineage } = (await readLocalObject(stateDirectory, 'DataTable', name))?.status ?? {};
    if (lineage?.job) return tables.getStoredVersion(digest!);
    throw new ValidationError(
      'DataTableMissing',
      `${referrer} needs the table "${name}". Add a DataTable, or set ${formatOption('table', name, 'PATH')}.`,
    );
  }

  publish(
    name: string,
    version: TableVersion,
    lineage?: DataTableStatus['lineage'],
    declared?: Resource<'DataTable'>,
  ): TableVersion {
    const conditions = buildConditions(createReadyState('Loaded', `${version.rows} rows.`), 1);
    const spec = declared?.spec ?? dataTableSpec.parse({ source: { stored: { digest: version.digest } } });
    const metadata = { ...declared?.metadata, name, generation: 1 };
    this.resolvedTables.push({
      apiVersion: API_VERSION,
      kind: 'DataTable',
      metadata,
      spec,
      status: { observedGeneration: 1, conditions, ...version, lineage, omissions: this.#omissions.get(name) },
    });
    this.#versions.set(name, version);
    return version;
  }
}
