import { mkdtemp, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import type { ResourceState } from '../api/conditions.ts';
import { type ErrorInfo, getPublicErrorInfo, ValidationError } from '../api/errors.ts';
import type { RunResult, RunSpec, RunState } from '../api/internal/run.ts';
import type { Omissions } from '../api/v1alpha1/documents.ts';
import { objectName } from '../api/v1alpha1/fields.ts';
import type { Kind, Resource } from '../api/v1alpha1/kinds.ts';
import type { Progress } from '../api/v1alpha1/status.ts';
import type { Estimate } from '../engine/estimate/dry-run.ts';
import { FileSystemStore } from '../store/file-system.ts';
import { OverlayStore } from '../store/overlay.ts';
import type { SourceAccess } from '../tables/sources.ts';
import { Tables } from '../tables/tables.ts';
import type { FormatOption, Runnable, TableSource } from './catalog.ts';
import type { Manifests, SecretValues } from './manifests.ts';
import { PinningStore, pruneTables } from './prune.ts';
import { saveLocalObject, withStateScratch } from './state-directory.ts';

/** Follows the execution of one job or optimization. */
export interface RunObserver {
  /** Called every `TICK_MS`. `isStopping` is set once an abort or a stall has started the shutdown. */
  onTick(state: RunState, isStopping: boolean): void;
  /** Called once, also if the execution throws. */
  close?(): void;
}

export interface RunSummary {
  progress: Progress;
  /** The provider's text for rejected requests. It can quote a row. */
  providerError?: string;
  /** Responses that a stopped run could not store. */
  unsavedResponseCount: number;
}

/** Everything that a local run reports. It has no other output. */
export interface RunListener {
  onRunStart?(object: Runnable, countUnsavedResponses: () => number): RunObserver;
  onRunEnd?(object: Runnable, summary: RunSummary): void;
  onJobEstimate?(job: string, estimate: Estimate): void;
  /** An optimization's estimate, or the reason that a dry run has no estimate. */
  onEstimateText?(text: string): void;
  /** A job has ended, successfully or not. It is awaited before the outputs are published. */
  onJobResult?(spec: RunSpec, result: RunResult, tables: Tables): Promise<void> | void;
  onFinalState?(object: Runnable, state: ResourceState): void;
  /** Called only if the manifests contain nothing but tables to process. */
  onTableLoaded?(name: string, rowCount: number): void;
  /** A table was loaded without some of its documents' files or pages. */
  onOmissions?(table: string, omissions: Omissions): void;
  onPruneError?(error: ErrorInfo): void;
}

export interface LocalRunOptions {
  /** The run sets the status of its resources. */
  manifests: Manifests;
  tableSources: Record<string, TableSource>;
  secrets: SecretValues;
  /** A directory for each volume claim. */
  volumes: Record<string, string>;
  stateDirectory: string;
  sample?: number;
  dryRun?: boolean;
  approve?: string;
  signal?: AbortSignal;
  listener: RunListener;
  formatOption: FormatOption;
}

/** Provides what the kubelet mounts in a cluster. It reads no environment variable, so a manifest cannot request one. */
function createSourceAccess(options: LocalRunOptions, scratchDirectory: string): SourceAccess {
  const { manifests, secrets, volumes, formatOption } = options;
  return {
    readSecret: async (name, key) => manifests.readSecret(name, key, secrets),
    async mountConfigMap(name) {
      const files = manifests.configMaps.get(name);
      if (!files) throw new ValidationError('ConfigMapMissing', `ConfigMap "${name}" is not among the manifests.`);
      const directory = await mkdtemp(join(scratchDirectory, 'configmap-'));
      for (const [key, content] of Object.entries(files)) await writeFile(join(directory, key), content);
      return directory;
    },
    async mountVolume(claim) {
      if (Object.hasOwn(volumes, claim)) return volumes[claim]!;
      throw new ValidationError(
        'VolumeMissing',
        `Volume claim "${claim}" has no directory. Set ${formatOption('volume', claim, 'DIRECTORY')}.`,
      );
    },
  };
}

/** Runs every WorkflowGraph and AgentJob. `succeeded` means that all of them are Ready. */
export async function runLocally(
  options: LocalRunOptions,
): Promise<{ succeeded: boolean; resources: Resource<Kind>[] }> {
  const { manifests, stateDirectory, dryRun, listener } = options;
  const jobs = manifests.list('AgentJob');
  const runnables = [...manifests.list('WorkflowGraph'), ...jobs];
  if (!runnables.length && !manifests.list('DataTable').length)
    throw new ValidationError('NothingToRun', 'The manifests contain no AgentJob, WorkflowGraph or DataTable.');
  const invalidName = Object.keys(options.tableSources).find((name) => !objectName.safeParse(name).success);
  if (invalidName !== undefined) {
    throw new ValidationError(
      'InvalidFlag',
      `${options.formatOption('table', invalidName)}: a name has lower-case letters, digits, "-" and ".".`,
    );
  }
  for (const { spec } of jobs) spec.sample = options.sample ?? spec.sample;

  return withStateScratch(stateDirectory, async (scratchDirectory) => {
    const stateStore = new PinningStore(stateDirectory, scratchDirectory);
    const store = dryRun
      ? new OverlayStore(new FileSystemStore(join(scratchDirectory, 'store')), stateStore)
      : stateStore;
    const tables = new Tables(store, scratchDirectory);
    try {
      // DuckDB starts on another thread while the engine is imported.
      const [, { LocalRunner }] = await Promise.all([tables.open(), import('./runner.ts')]);
      const access = createSourceAccess(options, scratchDirectory);
      const runner = new LocalRunner({ ...options, store, tables, access, scratchDirectory });
      const { catalog } = runner;
      await catalog.validateTableSources();
      let succeeded = true;
      for (const object of runnables) if (!(await runner.run(object))) succeeded = false;
      for (const table of runnables.length ? [] : manifests.list('DataTable')) {
        const { rows } = await catalog.resolveTable(table.metadata.name, manifests.getSourceLocation(table));
        listener.onTableLoaded?.(table.metadata.name, rows);
      }
      if (!dryRun) {
        await Promise.all(catalog.resolvedTables.map((table) => saveLocalObject(stateDirectory, table)));
        await pruneTables(stateDirectory, scratchDirectory).catch((error: unknown) =>
          listener.onPruneError?.(getPublicErrorInfo(error)),
        );
      }
      const resources = [
        ...manifests.list('Model'),
        ...manifests.list('SubtaskTemplate'),
        ...catalog.resolvedTables,
        ...runnables.filter(({ status }) => status),
      ];
      return { succeeded, resources };
    } finally {
      await tables.close();
    }
  });
}
