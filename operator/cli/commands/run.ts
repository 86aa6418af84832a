import { mkdir } from 'node:fs/promises';
import { stringify } from 'yaml';
import { formatJobCommand } from '../../api/cli-hints.ts';
import { ValidationError } from '../../api/errors.ts';
import type { RunResult, RunSpec } from '../../api/internal/run.ts';
import { formatOmissions } from '../../api/v1alpha1/documents.ts';
import type { Format } from '../../api/v1alpha1/table.ts';
import { listOutputs } from '../../engine/snapshot.ts';
import type { TableSource } from '../../local/catalog.ts';
import { formatOptimizations } from '../../local/format-optimization.ts';
import { formatUsage } from '../../local/format.ts';
import type { Manifests } from '../../local/manifests.ts';
import { type RunListener, runLocally, type RunObserver } from '../../local/run-locally.ts';
import type { FileOptions } from '../../tables/file-output.ts';
import type { Tables } from '../../tables/tables.ts';
import { formatEstimate, formatSavings } from '../format-estimate.ts';
import { readManifestFiles, readSecretFlags } from '../input.ts';
import { formatLoadFlags, type LoadFlags, parseLoadOverrides, withFlagHints } from '../load-flags.ts';
import { archiveOutFiles, recordOutFiles, resolveOutTarget, writeOutFiles } from '../out-files.ts';
import {
  formatModelCounts,
  formatProgressLine,
  formatSpend,
  indentAndSanitize,
  resolveFormat,
  writeRows,
} from '../output.ts';

const STANDARD_STREAM = '-';
const SIGNALS = ['SIGINT', 'SIGTERM'] as const;
const TICKS_PER_LOG_LINE = 100;
const SHOWN_SAMPLE_ROWS = 5;

export interface RunFlags extends LoadFlags {
  filename: string[];
  table?: Record<string, string>;
  stdinFormat?: Format['type'];
  secret?: Record<string, string>;
  volume?: Record<string, string>;
  state: string;
  out?: string;
  outFormat?: FileOptions['format'];
  sample?: number;
  dryRun?: boolean;
  approve?: string;
  output?: 'json' | 'yaml';
}

function printUnsavedResponses(count: number): void {
  if (count) console.error(`\nResponses that were not stored, and that the next run requests again: ${count}.`);
}

/**
 * Shows a run's progress, and stops it on a signal. A second signal exits at once. At other times no response is in
 * flight, so a signal keeps its default action.
 */
function observeRun(abortController: AbortController, countUnsavedResponses: () => number): RunObserver {
  const { stderr } = process;
  let tickCount = 0;
  let wasStoreStall = false;
  let isRunStopping = false;
  const handleSignal = (): void => {
    if (!isRunStopping && !abortController.signal.aborted) return abortController.abort();
    printUnsavedResponses(countUnsavedResponses());
    process.exit(1);
  };
  for (const signal of SIGNALS) process.on(signal, handleSignal);
  return {
    onTick(state, isStopping) {
      isRunStopping = isStopping;
      const isStoreStall = state.stall?.reason === 'StoreUnavailable';
      if (isStoreStall && !wasStoreStall)
        stderr.write(`\n${state.stall!.message} Retrying. Ctrl-C discards the responses that are not stored.\n`);
      wasStoreStall = isStoreStall;
      if (stderr.isTTY) stderr.write(`\r${formatProgressLine(state).slice(0, (stderr.columns || 200) - 1)}\x1b[K`);
      else if (++tickCount % TICKS_PER_LOG_LINE === 0) stderr.write(`${formatProgressLine(state)}\n`);
    },
    close() {
      for (const signal of SIGNALS) process.off(signal, handleSignal);
      if (stderr.isTTY) stderr.write('\r\x1b[K');
    },
  };
}

async function printJobResult(flags: RunFlags, spec: RunSpec, result: RunResult, tables: Tables): Promise<void> {
  const { out, outFormat, state } = flags;
  if (out === STANDARD_STREAM) {
    for (const { table, errors } of Object.values(result.outputs)) {
      if (table) await writeRows(tables, table, { format: outFormat });
      if (errors?.rows)
        console.error(
          `Error rows not printed: ${errors.rows}. See: ${formatJobCommand('errors', spec.job, { state })}`,
        );
    }
  } else if (out)
    for (const line of await writeOutFiles(tables, flags, result, Boolean(spec.sample))) console.error(line);
  if (!result.progress.projected) return;
  const { table } = Object.values(result.outputs).at(-1) ?? Object.values(result.steps).at(-1) ?? {};
  for await (const rows of table ? tables.readRows(table, { limit: SHOWN_SAMPLE_ROWS }) : [])
    for (const row of rows) console.error(JSON.stringify(row));
  console.error(`Projected for every row: ${formatUsage(result.progress.projected)}, this sample included.`);
  for (const line of formatSavings(result.progress.projected.savings ?? [])) console.error(line);
}

function createListener(flags: RunFlags, abortController: AbortController): RunListener {
  const isStdoutReserved = flags.output || flags.out === STANDARD_STREAM;
  const printEstimate = flags.dryRun && !isStdoutReserved ? console.log : console.error;
  return {
    onRunStart: (_object, countUnsavedResponses) => observeRun(abortController, countUnsavedResponses),
    onRunEnd(_object, { progress, providerError, unsavedResponseCount }) {
      printUnsavedResponses(unsavedResponseCount);
      if (providerError) console.error(`The endpoint rejects requests with: ${indentAndSanitize(providerError, 2)}`);
      for (const line of formatModelCounts(progress)) console.error(line);
      for (const line of formatOptimizations(progress)) console.error(line);
      console.error(`Spent ${formatSpend(progress)}; ${progress.reused} responses reused.`);
    },
    onJobEstimate: (job, estimate) => printEstimate(formatEstimate(job, estimate)),
    onEstimateText: printEstimate,
    onJobResult: (spec, result, tables) => printJobResult(flags, spec, result, tables),
    onFinalState({ kind, metadata }, { phase, extraConditions = {}, reason, message }) {
      if (reason !== 'DryRun')
        console.error(
          `${kind} ${metadata.name}: ${['Complete', 'Failed'].find((type) => type in extraConditions) ?? phase} (${reason}). ${message}`,
        );
    },
    onTableLoaded: (name, rowCount) => console.error(`DataTable ${name}: ${rowCount} rows.`),
    onOmissions: (name, omissions) => console.error(`DataTable ${name}: ${formatOmissions(omissions)}`),
    onPruneError: ({ message }) => console.error(`Old table versions were not erased. ${message}`),
  };
}

/** Standard input and standard output can each carry one thing. */
function validateStreamFlags(flags: RunFlags): void {
  const { filename, table = {}, stdinFormat, out, outFormat, output } = flags;
  const tableFlags = Object.keys(table).flatMap((name) => (table[name] === STANDARD_STREAM ? `--table ${name}=-` : []));
  const stdinFlags = [...(filename.includes(STANDARD_STREAM) ? ['-f -'] : []), ...tableFlags];
  if (stdinFlags.length > 1)
    throw new ValidationError('InvalidFlags', `Only one flag can read standard input: ${stdinFlags.join(', ')}.`);
  if (stdinFormat && !tableFlags.length)
    throw new ValidationError('InvalidFlags', '--stdin-format applies only with --table NAME=-.');
  if (formatLoadFlags(flags) && !flags.table)
    throw new ValidationError('InvalidFlags', `These flags apply only with --table:${formatLoadFlags(flags)}.`);
  if (outFormat && !out) throw new ValidationError('InvalidFlags', '--out-format applies only with --out.');
  if (out === STANDARD_STREAM) resolveFormat({ format: outFormat });
  if (out === STANDARD_STREAM && output)
    throw new ValidationError('InvalidFlags', `Only one flag can write standard output: --out -, -o ${output}.`);
}

function assertSingleOutput(manifests: Manifests, out: string): void {
  const subject = `--out ${out} ${out === STANDARD_STREAM ? 'prints' : 'holds'} one output`;
  const names = manifests
    .list('AgentJob')
    .flatMap(({ metadata, spec }) => listOutputs(metadata.name, spec).map(({ name }) => name));
  if (names.length === 1) return;
  throw new ValidationError(
    'InvalidFlags',
    names.length
      ? `${subject}, and the manifests have ${names.length}: ${names.join(', ')}. Use --out DIRECTORY.`
      : `${subject}, and the manifests have none. Add it to spec.outputs of an AgentJob.`,
  );
}

function createTableSources(flags: RunFlags): Record<string, TableSource> {
  const { table = {}, stdinFormat } = flags;
  const { format, columns } = parseLoadOverrides(flags);
  const createSource = (path: string): TableSource =>
    path === STANDARD_STREAM
      ? {
          name: 'standard input',
          chunks: process.stdin,
          format: stdinFormat ? { ...format, type: stdinFormat } : format,
          columns,
        }
      : { path, format, columns };
  return Object.fromEntries(Object.entries(table).map(([name, path]) => [name, createSource(path)]));
}

export async function runCommand(flags: RunFlags): Promise<void> {
  validateStreamFlags(flags);
  const { out, dryRun, output } = flags;
  const outTarget = out && out !== STANDARD_STREAM ? resolveOutTarget(flags) : undefined;
  const writesFiles = outTarget && !dryRun;
  const manifests = await readManifestFiles(flags.filename).catch(async (error: unknown) => {
    if (writesFiles) await archiveOutFiles(flags);
    throw error;
  });
  if (out === STANDARD_STREAM || outTarget?.fileName) assertSingleOutput(manifests, out!);
  if (writesFiles) {
    await archiveOutFiles(flags, manifests);
    // A directory that cannot be created must fail the command before any request.
    await mkdir(outTarget.directory, { recursive: true });
    await recordOutFiles(flags, manifests);
  }

  const abortController = new AbortController();
  const running = runLocally({
    manifests,
    tableSources: createTableSources(flags),
    secrets: readSecretFlags(flags.secret),
    volumes: flags.volume ?? {},
    stateDirectory: flags.state,
    sample: flags.sample,
    dryRun,
    approve: flags.approve,
    signal: abortController.signal,
    listener: createListener(flags, abortController),
    formatOption: (option, key, placeholder) => `--${option} ${key}${placeholder ? `=${placeholder}` : ''}`,
  });
  const { succeeded, resources } = await (flags.table ? withFlagHints(running) : running);
  if (!succeeded) process.exitCode = 1;
  const list = { apiVersion: 'v1', kind: 'List', items: resources };
  if (output) console.log(output === 'json' ? JSON.stringify(list, null, 2) : stringify(list));
}
