import { mkdir, writeFile } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { getCurrentState, getLastState } from '../../api/conditions.ts';
import { ApwaError, ValidationError } from '../../api/errors.ts';
import type { OutputRows, RunResult, RunSpec } from '../../api/internal/run.ts';
import type { SubtaskRecord } from '../../api/internal/sandbox.ts';
import { APPROVED_PLAN_ANNOTATION, RETRY_ANNOTATION, stepName } from '../../api/v1alpha1/fields.ts';
import type { Resource } from '../../api/v1alpha1/kinds.ts';
import type { TableVersion } from '../../api/v1alpha1/table.ts';
import { artifactPath } from '../../api/v1alpha1/template.ts';
import { readRunRows } from '../../engine/error-sample.ts';
import { ERROR_COLUMN } from '../../engine/pipeline/error-rows.ts';
import { formatOptimizations } from '../../local/format-optimization.ts';
import { formatUsage } from '../../local/format.ts';
import type { PlannerCheckpoint, Round } from '../../planner/checkpoint.ts';
import { assignmentKeys, keys, subtaskKeys } from '../../store/keys.ts';
import { readRecord } from '../../store/record.ts';
import type { Store } from '../../store/store.ts';
import {
  formatManifests,
  formatProgressLine,
  indentAndSanitize,
  type PrintFlags,
  printRows,
  resolveFormat,
  writeRows,
} from '../output.ts';
import {
  openClusterWorkspace,
  openWorkspace,
  readReportedError,
  type TargetFlags,
  withScratchDirectory,
  withTables,
  type Workspace,
} from '../workspace.ts';

export interface JobFlags extends TargetFlags, PrintFlags {
  step?: string;
  output?: string;
  partial?: boolean;
}

type AgentJob = Resource<'AgentJob'>;
type RunRows = Pick<RunResult, 'steps' | 'outputs'>;
type PrintableResult = RunRows & Pick<RunResult, 'succeeded' | 'message'>;

/** Error rows can be read as soon as there are some, and results once the run has ended. */
async function readResult(
  workspace: Workspace,
  job: AgentJob,
  rowKind: 'results' | 'errors',
): Promise<PrintableResult> {
  const { name } = job.metadata;
  const run = job.status?.run;
  const { result, steps, providerError } = await readRunRows(workspace.store, name, run);
  if (result) return result;
  if (rowKind === 'errors' && (providerError || Object.keys(steps).length)) {
    if (providerError) console.error(`The endpoint rejects requests with: ${indentAndSanitize(providerError, 2)}`);
    console.error('The run has not ended, so these are only the first rows of each reason.');
    return { steps, outputs: {}, succeeded: false, message: 'Rejected rows are retried when the run resumes.' };
  }
  const reportedError = run && (await readReportedError(workspace.store, assignmentKeys.run(name, run)));
  const hint = run && rowKind === 'results' ? ' --partial prints the rows finished so far.' : '';
  throw (
    reportedError ||
    new ApwaError('NoResult', `AgentJob "${name}" has no ${rowKind} yet. ${getLastState(job)?.message ?? ''}${hint}`)
  );
}

function findSelectedRows(result: RunRows, { step, output }: JobFlags): OutputRows | undefined {
  const name = step ?? output;
  if (name === undefined) return undefined;
  const [noun, rowsByName] = step ? ['step', result.steps] : ['output', result.outputs];
  if (Object.hasOwn(rowsByName, name)) return rowsByName[name];
  throw new ValidationError(
    'NotFound',
    `The run has no rows of the ${noun} "${name}". It has those of: ${Object.keys(rowsByName).join(', ') || 'none'}.`,
  );
}

/** The table that the flags select: by default the only output, or else the last step. */
function selectTable(result: RunRows, flags: JobFlags): TableVersion | undefined {
  const outputs = Object.keys(result.outputs);
  const rows = findSelectedRows(result, flags) ?? (outputs.length === 1 ? result.outputs[outputs[0]!] : undefined);
  if (!rows && outputs.length > 1) {
    throw new ValidationError('InvalidFlags', `Choose with --output (${outputs.join(', ')}) or --step.`);
  }
  return (rows ?? Object.values(result.steps).at(-1))?.table;
}

async function printPartialResults(store: Store, job: AgentJob, flags: JobFlags): Promise<void> {
  const {
    metadata: { name },
    status,
  } = job;
  const snapshot = status?.run && (await readRecord<RunSpec>(store, keys.run(name, status.run, 'spec')));
  if (!snapshot) {
    const hint = flags.state === undefined ? (getLastState(job)?.message ?? '') : 'Run it with apwa run first.';
    throw new ApwaError('NoResult', `AgentJob "${name}" has no stored run to read rows from. ${hint}`);
  }
  // The engine is slow to import, and only this flag needs it.
  const [{ readPlannedSpec }, { withPartialResults }] = await Promise.all([
    import('../../planner/checkpoint.ts'),
    import('../../engine/replay.ts'),
  ]);
  const spec = await readPlannedSpec(snapshot, store);
  if (!spec) throw new ApwaError('NoResult', `AgentJob "${name}" has no plan yet, so it has no rows.`);
  // The counts of a manager's trial do not describe the plan's steps.
  const { steps = [], manager } = status.progress ?? {};
  const stepCounts = !manager || manager.phase === 'Run' ? steps : [];
  await withScratchDirectory((scratch) =>
    withPartialResults(spec, stepCounts, store, scratch, async (result, tables) => {
      const table = selectTable(result, flags);
      const counts = Object.entries(result.steps).map(([step, rows]) => `${step} ${rows.table?.rows ?? 0}`);
      console.error(
        `warning: the run has not ended, and no contract was checked. Finished rows by step: ${counts.join(', ')}.`,
      );
      if (!table)
        throw new ApwaError(
          'NoResult',
          'These rows come from SQL whose input is unfinished. Choose an earlier step with --step.',
        );
      await writeRows(tables, table, flags);
    }),
  );
}

export async function printResults(name: string, flags: JobFlags): Promise<void> {
  resolveFormat(flags);
  const workspace = await openWorkspace(flags);
  const { store } = workspace;
  const job = await workspace.find('AgentJob', name);
  const run = job.status?.run;
  if (flags.partial && !(run && (await store.has(keys.run(name, run, 'result')))))
    return printPartialResults(store, job, flags);
  const result = await readResult(workspace, job, 'results');
  const table = selectTable(result, flags);
  if (!result.succeeded) console.error(`warning: the job failed, so rows may be missing. ${result.message}`);
  if (!table) throw new ApwaError('NoResult', `There are no rows. See: apwa job errors ${name}`);
  await printRows(store, table, flags);
}

export async function printErrors(name: string, flags: JobFlags): Promise<void> {
  const workspace = await openWorkspace(flags);
  const result = await readResult(workspace, await workspace.find('AgentJob', name), 'errors');
  const selected = findSelectedRows(result, flags);
  const failed = (selected ? [selected] : Object.values(result.steps)).map(({ errors }) => errors);
  const violations = (selected ? [selected] : Object.values(result.outputs)).flatMap((rows) => rows.violations ?? []);
  for (const { message } of violations) console.error(message);
  const failures = [...failed, ...violations.map(({ rows }) => rows)].flatMap((table) => (table?.rows ? [table] : []));
  if (failures.length === 0) console.error(`There are no error rows. ${result.message}`);
  if (failures.length > 1 && (resolveFormat(flags) !== 'jsonl' || flags.file)) {
    throw new ValidationError('InvalidFlags', 'The rows have different columns. Choose with --step or --output.');
  }
  // Otherwise the file would keep an earlier run's error rows.
  if (failures.length === 0 && flags.file)
    await withTables(undefined, async (tables) =>
      writeRows(tables, await tables.createWriter([{ name: ERROR_COLUMN, type: 'JSON' }]).finish(), flags),
    );
  let { limit } = flags;
  for (const errors of failures) {
    await printRows(workspace.store, errors, { ...flags, limit });
    limit &&= Math.max(0, limit - errors.rows);
  }
}

const PARALLEL_READS = 16;

export interface SubtaskFlags extends TargetFlags {
  step?: string;
  subtask?: string;
  failed?: boolean;
  out: string;
}

interface StoredSubtask extends SubtaskRecord {
  id: string;
  readArtifact(index: number): Promise<Buffer | undefined>;
}

async function* readSubtasks(name: string, flags: SubtaskFlags): AsyncGenerator<StoredSubtask> {
  const workspace = await openWorkspace(flags);
  const { store } = workspace;
  const { status } = await workspace.find('AgentJob', name);
  const keyPrefix = assignmentKeys.run(name, status?.run ?? 'none');
  const storedKeys = await store.list(keyPrefix + subtaskKeys.prefix);
  const ids = storedKeys
    .flatMap((key) => subtaskKeys.parseId(key) ?? [])
    .filter((id) => id.startsWith(flags.subtask ?? ''));
  if (!ids.length) throw new ApwaError('NoResult', `The current run of "${name}" has no such subtask with tools.`);
  const readSubtask = async (id: string): Promise<StoredSubtask> => ({
    ...(await readRecord<SubtaskRecord>(store, keyPrefix + subtaskKeys.record(id)))!,
    id,
    readArtifact: (index) => store.get(keyPrefix + subtaskKeys.artifact(id, index)),
  });
  for (let index = 0; index < ids.length; index += PARALLEL_READS) {
    const records = await Promise.all(ids.slice(index, index + PARALLEL_READS).map(readSubtask));
    yield* records.filter(({ step, failure }) => step === (flags.step ?? step) && (failure || !flags.failed));
  }
}

export async function printTranscripts(name: string, flags: SubtaskFlags): Promise<void> {
  for await (const { id, step, row, transcript, failure } of readSubtasks(name, flags)) {
    console.log(indentAndSanitize(`Subtask ${id} of ${step}: ${row}`, 4));
    for (const { agent, kind, text } of transcript)
      console.log(`  ${indentAndSanitize(`${agent} ${kind}: ${text}`, 6)}`);
    console.log(failure ? `  Failed (${failure.reason}). ${failure.message}\n` : '  Succeeded.\n');
  }
}

/** Prints a line of JSON for each subtask, which maps its row to its files. */
export async function fetchFiles(name: string, flags: SubtaskFlags): Promise<void> {
  for await (const record of readSubtasks(name, flags)) {
    const { id, step, row, artifacts } = record;
    // A worker wrote these names, so they are checked again before they become paths on this machine.
    const files = artifacts.map((path) => join(flags.out, stepName.parse(step), id, artifactPath.parse(path)));
    for (const [index, file] of files.entries()) {
      await mkdir(dirname(file), { recursive: true });
      await writeFile(file, (await record.readArtifact(index))!);
    }
    if (files.length) console.log(JSON.stringify({ step, subtask: id, row: JSON.parse(row) as unknown, files }));
  }
}

async function readCheckpoint(
  name: string,
  target: TargetFlags,
): Promise<{ job: Resource<'AgentJob'>; checkpoint: PlannerCheckpoint }> {
  const workspace = await openWorkspace(target);
  const job = await workspace.find('AgentJob', name);
  if (!job.spec.task)
    throw new ApwaError('NotPlanned', `AgentJob "${name}" declares its steps, so no manager model plans it.`);
  const checkpoint =
    job.status?.run &&
    (await readRecord<PlannerCheckpoint>(workspace.store, keys.run(name, job.status.run, 'manager')));
  if (!checkpoint) throw new ApwaError('NotPlanned', `The manager model of "${name}" has not finished a round yet.`);
  return { job, checkpoint };
}

export async function printPlan(name: string, target: TargetFlags): Promise<void> {
  const { job, checkpoint } = await readCheckpoint(name, target);
  const { plan } = checkpoint;
  if (!plan.steps.length)
    throw new ApwaError('NotPlanned', `The manager model has staged nothing. See: apwa job logs ${name}`);
  // Imported here, so that the other job commands do not load the planner.
  const { buildPlanManifests, computePlanId } = await import('../../planner/plan.ts');
  const projected = job.status?.progress?.projected;
  const comments = [
    `Plan ${computePlanId(plan)}${projected ? `, projected: ${formatUsage(projected)}` : ''}`,
    ...(plan.strategy
      ? [`${plan.strategy.pattern}: ${plan.strategy.partition}`, ...plan.strategy.stages.map((stage) => `- ${stage}`)]
      : []),
  ];
  // The manager model wrote this text, and a line break would end the comment and start a manifest.
  for (const comment of comments) console.log(`# ${comment.replace(/[\s\p{Cc}]+/gu, ' ')}`);
  process.stdout.write(formatManifests(buildPlanManifests(job, plan)));
}

function formatRound({ number, turns, report, trial, verdict, outcome }: Round): string[] {
  const formatLine = (label: string, text: string | undefined): string[] =>
    text ? [`  ${label} ${indentAndSanitize(text, 6)}`] : [];
  return [
    number ? `Round ${number}` : 'The stored plan of an earlier run',
    ...turns.flatMap(({ thought, uses }) => [
      ...formatLine('Manager:', thought),
      ...uses.flatMap((use) => formatLine('>', `${use.tool} ${use.arguments}\n${use.result}`)),
    ]),
    ...formatLine('Done:', report?.done),
    ...formatLine('Next:', report?.next),
    ...formatLine('Blocked:', report?.blocked),
    ...formatLine('Trial:', trial),
    ...formatLine('Validation:', verdict && [verdict.approved ? 'passed' : 'rejected', ...verdict.problems].join('\n')),
    ...formatLine('Outcome:', outcome),
  ];
}

export async function printLogs(name: string, target: TargetFlags): Promise<void> {
  const { checkpoint } = await readCheckpoint(name, target);
  console.log(checkpoint.rounds.map((round) => formatRound(round).join('\n')).join('\n\n'));
}

export async function approvePlan(name: string, plan: string, target: TargetFlags): Promise<void> {
  const workspace = await openClusterWorkspace(target, 'viewer');
  const job = await workspace.find('AgentJob', name);
  const manager = job.status?.progress?.manager;
  if (manager?.plan !== plan) {
    const approvalState = manager?.phase === 'Approval' ? `waits for plan ${manager.plan}` : 'waits for no approval';
    throw new ValidationError('NotFound', `AgentJob "${name}" ${approvalState}.`);
  }
  await workspace.kube.mergePatch('AgentJob', job, { metadata: { annotations: { [APPROVED_PLAN_ANNOTATION]: plan } } });
  console.error(`Approved plan ${plan}.`);
}

/** Sets an annotation, not `runId`: a GitOps controller would revert `runId`, which would start another run. */
export async function retryJob(name: string, target: TargetFlags): Promise<void> {
  const workspace = await openClusterWorkspace(target, 'viewer');
  const job = await workspace.find('AgentJob', name);
  const { run, ended } = job.status ?? {};
  if (!ended) throw new ValidationError('NotEnded', `The run of "${name}" has not ended. See: apwa job watch ${name}`);
  await workspace.kube.mergePatch('AgentJob', job, { metadata: { annotations: { [RETRY_ANNOTATION]: run } } });
  await workspace.watchUntil(
    'AgentJob',
    name,
    ({ status }) => status?.run !== run || status?.conditions?.[0]?.reason !== job.status!.conditions![0]!.reason,
  );
  console.error(
    `A new run of "${name}" was requested. It makes requests only for the rows that have no cached response.`,
  );
}

function hasCondition(job: Resource<'AgentJob'>, type: string): boolean {
  return Boolean(getCurrentState(job) && job.status!.conditions!.some((condition) => condition.type === type));
}

/** Follows a job until it is Complete (exit 0) or Failed (exit 1). A stalled job may still resume. */
export async function watchJob(name: string, target: TargetFlags): Promise<void> {
  const { isTTY } = process.stdout;
  const clearLine = isTTY ? '\r\u001B[K' : '';
  let previous = { state: '', progress: '' };
  const finalJob = await (
    await openClusterWorkspace(target, 'viewer')
  ).watchUntil('AgentJob', name, (job) => {
    const state = getCurrentState(job);
    if (!state) return false;
    const { progress } = job.status!;
    const current = {
      state: `${state.reason}: ${state.message}`,
      progress: progress ? formatProgressLine({ progress }) : '',
    };
    if (current.state !== previous.state) process.stdout.write(`${clearLine}${current.state}\n`);
    if (isTTY) process.stdout.write(clearLine + current.progress.slice(0, process.stdout.columns - 1));
    else if (current.progress && current.progress !== previous.progress) console.log(current.progress);
    previous = current;
    return hasCondition(job, 'Complete') || hasCondition(job, 'Failed');
  });
  if (isTTY) console.log();
  for (const line of formatOptimizations(finalJob.status!.progress ?? { steps: [] })) console.log(line);
  if (!hasCondition(finalJob, 'Complete')) process.exitCode = 1;
}
