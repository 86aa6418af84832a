import { Argument, Command, CommanderError, InvalidArgumentError, Option } from 'commander';
import manifest from '../../package.json' with { type: 'json' };
import { ApwaError, ValidationError } from '../api/errors.ts';
import type { PodRole } from '../api/internal/protocol.ts';
import type { PurgeRequest } from '../store/purge.ts';
import type { DrawFlags } from './commands/graph.ts';
import type { InitFlags } from './commands/init.ts';
import type { JobFlags, SubtaskFlags } from './commands/job.ts';
import type { PurgeFlags } from './commands/purge.ts';
import type { RunFlags } from './commands/run.ts';
import type { DashboardFlags, ServeFlags } from './commands/serve.ts';
import type { PushFlags } from './commands/table.ts';
import type { TargetFlags } from './workspace.ts';

function collectPairs(text: string, previous: Record<string, string> = {}): Record<string, string> {
  const [, name, value] = /^([^=]+)=(.+)$/s.exec(text) ?? [];
  if (!name || !value) throw new InvalidArgumentError('Expected a name, "=" and a value.');
  return { ...previous, [name]: value };
}

function parseSampleSize(text: string): number {
  if (!/^([1-9]\d{0,2}|1000)$/.test(text)) throw new InvalidArgumentError('Expected a whole number from 1 to 1000.');
  return Number(text);
}

const POD_ENTRY_POINTS: Record<PodRole, () => Promise<void>> = {
  manager: async () => (await import('../pods/manager.ts')).runManager(),
  worker: async () => (await import('../pods/worker.ts')).runWorker(),
  server: async () => (await import('../pods/graph-server.ts')).runGraphServer(),
  inspector: async () => (await import('../pods/inspector.ts')).runInspector(),
  table: async () => (await import('../pods/table.ts')).runTableTask(),
};

function parseWholeNumber(text: string): number {
  if (!/^\d{1,15}$/.test(text)) throw new InvalidArgumentError('Expected a whole number.');
  return Number(text);
}

function parseList(text: string): string[] {
  return text ? text.split(',') : [];
}

function parsePort(text: string): number {
  if (!/^\d{1,5}$/.test(text) || Number(text) > 65_535)
    throw new InvalidArgumentError('Expected a number from 0 to 65535.');
  return Number(text);
}

function addClusterOptions(command: Command): Command {
  return command
    .option('-n, --namespace <name>', "the namespace (default: the context's)")
    .option('--context <name>', 'the kubeconfig context')
    .option('--kubeconfig <file>', 'the kubeconfig file');
}

function addTargetOptions(command: Command): Command {
  const state = new Option('--state <directory>', 'read the state of `apwa run` and not a cluster');
  return addClusterOptions(command).addOption(state.conflicts(['namespace', 'context', 'kubeconfig']));
}

function addRowOutputOptions(command: Command): Command {
  return addTargetOptions(command)
    .addOption(
      new Option(
        '-o, --format <format>',
        'how to write rows (default: from the extension of --file, or jsonl)',
      ).choices(['jsonl', 'json', 'yaml', 'csv', 'parquet', 'xlsx']),
    )
    .option('--limit <rows>', 'only the first rows', parseWholeNumber)
    .option('--file <path>', 'write this file and not standard output')
    .option(
      '--no-spreadsheet-safe',
      'CSV: do not put an apostrophe before a cell that a spreadsheet would run as a formula',
    );
}

/** The flags for a DataTable's `format` and `columns`. load-flags.ts maps them by name. */
function addLoadOptions(command: Command, heading: string): Command {
  return command
    .optionsGroup(heading)
    .option('--format <type>', 'csv, tsv, json, jsonl, parquet, xlsx, text or document (default: from the extension)')
    .option('--entries <glob>', 'ZIP: the files to read (default: all)')
    .option('--sheet <name>', 'workbook: the sheet to read (default: the only one with data)')
    .option('--encoding <name>', 'the text encoding (default: utf-8)')
    .option('--invalid-bytes <Error|Replace>', 'what to do with bytes that the encoding does not allow')
    .option('--delimiter <character>', "CSV: the separator (default: the header's)")
    .option('--skip-lines <count>', 'CSV and workbook: lines above the header', parseWholeNumber)
    .option('--units-row <Skip|Keep>', 'CSV and workbook: what to do with a row of units below the header')
    .option('--totals-row <Skip|Keep>', 'CSV and workbook: what to do with a last row of totals')
    .option('--quoting <Standard|None>', 'CSV: whether quotes enclose cells or are text')
    .option('--ragged-rows <Error|Pad>', 'CSV: what to do with a row that has too few or too many cells')
    .option('--records-at <keys>', 'JSON: the comma-separated path of keys to the rows', parseList)
    .option('--key-columns <names>', 'JSON: comma-separated column names for the enclosing keys', parseList)
    .option('--split <file|page|paragraph>', 'text and documents: what makes a row')
    .option('--images', 'documents: add the column "image", with each rendered page or image file')
    .option('--unreadable-files <Error|Skip>', 'documents: what to do with an encrypted or broken file')
    .option('--column <name=type...>', 'string, integer, number, boolean, date, timestamp or json')
    .optionsGroup('Options:');
}

function addPurgeCommand(parent: Command, kind: PurgeRequest['kind'], erasedData: string): Command {
  return addTargetOptions(parent.command('purge <name>'))
    .description(`Delete it and erase ${erasedData}, permanently`)
    .option('--dry-run', 'only print what would be erased, and what would not')
    .action(async (name: string, flags: PurgeFlags) =>
      (await import('./commands/purge.ts')).runPurge(kind, name, flags),
    );
}

function addStoreCommands(store: Command): void {
  store
    .command('list')
    .description("List the namespaces' directories with their sizes and quotas, and which are abandoned")
    .action(async () => (await import('./commands/store.ts')).listTenants());
  store
    .command('hand-over <directory> <namespace>')
    .description('Move an abandoned directory to a namespace, such as after a restore')
    .action(async (keyPrefix: string, namespace: string) =>
      (await import('./commands/store.ts')).transferTenant(keyPrefix, namespace),
    );
  store
    .command('erase <directory>')
    .description('Erase an abandoned directory, permanently')
    .action(async (keyPrefix: string) => (await import('./commands/store.ts')).eraseTenant(keyPrefix));
}

function addTableCommands(table: Command): void {
  addLoadOptions(addClusterOptions(table.command('push <name> <path>')), 'Format of the files:')
    .description('Load a file, directory or glob into the cluster as a DataTable')
    .action(async (name: string, path: string, flags: PushFlags) =>
      (await import('./commands/table.ts')).pushTable(name, path, flags),
    );
  addRowOutputOptions(table.command('get <name>'))
    .description("Print a DataTable's rows")
    .action(async (name: string, flags: JobFlags) => (await import('./commands/table.ts')).getTable(name, flags));
  addTargetOptions(table.command('describe <name>'))
    .description("Show a DataTable's columns, with counts, lengths and token estimates")
    .addOption(new Option('-o, --output <format>', 'print it as data').choices(['json']))
    .action(async (name: string, flags: TargetFlags) =>
      (await import('./commands/table.ts')).describeTable(name, flags),
    );
  addTargetOptions(table.command('images <name> <directory>'))
    .description("Write a DataTable's images to a directory, and print the row and path of each")
    .action(async (name: string, directory: string, flags: TargetFlags) =>
      (await import('./commands/table-images.ts')).downloadImages(name, directory, flags),
    );
  addPurgeCommand(table, 'DataTable', 'every version of its rows');
}

function addJobCommands(job: Command): void {
  const addRunCommand = (usage: string): Command =>
    addRowOutputOptions(job.command(usage))
      .option('--step <name>', "this step's rows")
      .addOption(new Option('--output <name>', "this output's rows").conflicts('step'));
  addRunCommand('results <name>')
    .description("Print the rows of a job's output, also if the job failed")
    .option('--partial', 'print the rows finished so far if the run has not ended')
    .action(async (name: string, flags: JobFlags) => (await import('./commands/job.ts')).printResults(name, flags));
  addRunCommand('errors <name>')
    .description("Print a job's error rows, and the rows that break a contract")
    .action(async (name: string, flags: JobFlags) => (await import('./commands/job.ts')).printErrors(name, flags));
  const addSubtaskCommand = (usage: string): Command =>
    addTargetOptions(job.command(usage))
      .option('--step <name>', "only this step's subtasks")
      .option('--subtask <id>', 'only the subtasks whose id starts with this');
  addSubtaskCommand('transcripts <name>')
    .description("Print the messages of each subtask's agents and tools")
    .option('--failed', 'only the subtasks that failed')
    .action(async (name: string, flags: SubtaskFlags) =>
      (await import('./commands/job.ts')).printTranscripts(name, flags),
    );
  addSubtaskCommand('files <name>')
    .description('Fetch the artifacts, and print which row each belongs to')
    .requiredOption('--out <directory>', 'write <step>/<subtask>/<path> below this directory')
    .action(async (name: string, flags: SubtaskFlags) => (await import('./commands/job.ts')).fetchFiles(name, flags));
  addTargetOptions(job.command('plan <name>'))
    .description("Print the manager model's plan as manifests that run with no planning")
    .action(async (name: string, flags: TargetFlags) => (await import('./commands/job.ts')).printPlan(name, flags));
  addTargetOptions(job.command('logs <name>'))
    .description("Print the manager model's reasoning, round by round")
    .action(async (name: string, flags: TargetFlags) => (await import('./commands/job.ts')).printLogs(name, flags));
  addClusterOptions(job.command('approve <name> <plan>'))
    .description('Let a job run the plan with this id')
    .action(async (name: string, plan: string, flags: TargetFlags) =>
      (await import('./commands/job.ts')).approvePlan(name, plan, flags),
    );
  addClusterOptions(job.command('retry <name>'))
    .description('Run a job that has ended again. Only rows without a cached response make requests')
    .action(async (name: string, flags: TargetFlags) => (await import('./commands/job.ts')).retryJob(name, flags));
  addClusterOptions(job.command('watch <name>'))
    .description('Follow a job until it is Complete (exit 0) or Failed (exit 1)')
    .action(async (name: string, flags: TargetFlags) => (await import('./commands/job.ts')).watchJob(name, flags));
  addPurgeCommand(job, 'AgentJob', 'its runs, transcripts, cached responses and outputs').option(
    '--keep-outputs',
    'keep the DataTables that it published',
  );
}

function addGraphCommands(graph: Command): void {
  addTargetOptions(graph.command('draw <name>'))
    .description('Draw a graph before and after optimization, with critical path and Gantt chart')
    .addOption(new Option('-o, --format <format>', 'how to draw it').choices(['svg', 'mermaid']).default('svg'))
    .action(async (name: string, flags: DrawFlags) => (await import('./commands/graph.ts')).drawGraph(name, flags));
  addTargetOptions(graph.command('export <name>'))
    .description('Print the optimized graph as a manifest')
    .action(async (name: string, flags: TargetFlags) => (await import('./commands/graph.ts')).exportGraph(name, flags));
  addClusterOptions(graph.command('approve <name> <graph>'))
    .description('Serve the optimized graph with this id')
    .action(async (name: string, id: string, flags: TargetFlags) =>
      (await import('./commands/graph.ts')).approveGraph(name, id, flags),
    );
  addPurgeCommand(graph, 'WorkflowGraph', 'its optimizations and their cached responses');
}

function addClusterCommands(program: Command): void {
  addTableCommands(program.command('table').description('Push, fetch and describe DataTables'));
  addJobCommands(program.command('job').description('Watch AgentJobs and read their results'));
  addGraphCommands(program.command('graph').description('Draw, export and approve WorkflowGraphs'));
  addTargetOptions(program.command('dashboard'))
    .description('Serve a read-only web view on loopback, with your own permissions')
    .option('--port <number>', 'the port, or 0 for any free one', parsePort, 8787)
    .action(async (flags: DashboardFlags) => (await import('./commands/serve.ts')).serveDashboard(flags));
  addClusterOptions(program.command('doctor'))
    .description('Check the install, that policies are enforced, and each Model with one short call')
    .action(async (flags: TargetFlags) => (await import('./commands/doctor.ts')).runDoctor(flags));
  addStoreCommands(program.command('store').description("For administrators, in the operator's pod"));

  // The chart and the operator start these.
  program
    .command('operator', { hidden: true })
    .requiredOption('--pods <json>', 'settings for the pods that it starts')
    .action(async (flags: { pods: string }) => (await import('../pods/operator.ts')).runOperator(flags));
  program
    .command('pod', { hidden: true })
    .addArgument(new Argument('<role>').choices(Object.keys(POD_ENTRY_POINTS)))
    .action(async (role: PodRole) => (await import('../pods/runtime.ts')).runPod(POD_ENTRY_POINTS[role]));
}

const program = new Command('apwa')
  .description('Run LLM work over tables, locally or on Kubernetes, and get every row back checked')
  .version(manifest.version)
  .exitOverride();

const runCommand = program
  .command('run')
  .description('Run manifests in this process, with no cluster')
  .requiredOption('-f, --filename <file...>', 'manifests: files, directories, or - for standard input')
  .option(
    '--table <name=path>',
    'define a table, or replace its source: a file, directory, glob, or - for standard input',
    collectPairs,
  )
  .addOption(
    new Option('--stdin-format <type>', "the format of --table NAME=- (default: the DataTable's, or jsonl)").choices([
      'csv',
      'tsv',
      'json',
      'jsonl',
      'parquet',
      'xlsx',
      'text',
    ]),
  )
  .option('--secret <secret/key=variable>', "take a Secret's key from an environment variable", collectPairs)
  .option('--volume <claim=directory>', 'use a directory as a volume claim', collectPairs)
  .option('--state <directory>', 'where tables and cached responses are stored', '.apwa')
  .option(
    '--out <path>',
    'a directory for <output>.jsonl and <output>.errors.jsonl; for a single output, also a file such as rows.xlsx, or -',
  )
  .addOption(
    new Option('--out-format <format>', 'the format of --out (default: from its extension, or jsonl)').choices([
      'jsonl',
      'csv',
      'parquet',
      'xlsx',
    ]),
  )
  .option('--sample <rows>', 'run a few rows, publish nothing and project the full cost', parseSampleSize)
  .option('--approve <plan>', 'approve the plan with this id')
  .option('--dry-run', 'show prompts, calls and cost without making a call')
  .addOption(new Option('-o, --output <format>', 'print the final objects as a List').choices(['json', 'yaml']))
  .action(async (flags: RunFlags) => (await import('./commands/run.ts')).runCommand(flags));
addLoadOptions(runCommand, 'Format of every --table:');

program
  .command('serve')
  .description('Serve a WorkflowGraph on loopback as an OpenAI-compatible endpoint')
  .requiredOption('-f, --filename <file...>', 'manifests: files, directories, or - for standard input')
  .option('--port <number>', 'the port, or 0 for any free one', parsePort, 8000)
  .option('--graph <name>', 'the graph to serve, if the manifests contain several')
  .option('--state <directory>', 'where `apwa run` stored its optimization', '.apwa')
  .option('--secret <secret/key=variable>', "take a Secret's key from an environment variable", collectPairs)
  .option('--approve <graph>', 'approve the optimized graph with this id')
  .action(async (flags: ServeFlags) => (await import('./commands/serve.ts')).serveGraph(flags));

const initCommand = program
  .command('init <data>')
  .description('Print a first job for a data file')
  .option('--base-url <url>', 'the endpoint', 'http://127.0.0.1:8000/v1')
  .option('--model <id>', "the model's id", 'my-model')
  .option('--model-name <name>', 'the name of the Model object', 'small')
  .addOption(
    new Option('--only <part>', 'print only the Model (role apwa-integrator) or the rest (role apwa-editor)').choices([
      'model',
      'job',
    ]),
  )
  .action(async (path: string, flags: InitFlags) => (await import('./commands/init.ts')).printInitialJob(path, flags));
addLoadOptions(initCommand, 'Format of the file:');

program
  .command('validate')
  .description('Check manifests with no cluster and no call')
  .requiredOption('-f, --filename <file...>', 'manifests: files, directories, or - for standard input')
  .action(async (flags: { filename: string[] }) => (await import('./commands/validate.ts')).validateManifests(flags));

addClusterCommands(program);

try {
  // Loading the tracing code is part of start-up, so it is imported only when configured.
  const hasTraceEndpoint = Object.keys(process.env).some((name) =>
    /^OTEL_EXPORTER_OTLP_(TRACES_)?ENDPOINT$/.test(name),
  );
  if (hasTraceEndpoint) await (await import('../llm/trace-provider.ts')).withTracing(() => program.parseAsync());
  else await program.parseAsync();
} catch (error) {
  if (error instanceof CommanderError) process.exitCode = error.exitCode && 2;
  else {
    // A system error, such as a directory that cannot be written, has a sufficient message. Anything else is a bug.
    const isExpected = error instanceof ApwaError || (error as NodeJS.ErrnoException).syscall;
    const detail = error instanceof ApwaError && error.detail ? `\n${error.detail}` : '';
    console.error(isExpected ? `error: ${(error as Error).message}${detail}` : error);
    process.exitCode = error instanceof ValidationError ? 2 : 1;
  }
}
