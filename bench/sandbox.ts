// One tool call per row, each in a fresh isolated sandbox, against a bare Job that runs the same command in as many pods.
import { setTimeout as sleep } from 'node:timers/promises';
import { formatList, install, parseJsonLines, waitUntil } from '../e2e/harness.ts';
import { command, createOneStepJob, loadBundledCapability } from '../e2e/sandbox-support.ts';
import { KubeClient } from '../operator/kube/client.ts';
import type { Pod } from '../operator/kube/cluster.ts';
import { Informer } from '../operator/kube/informer.ts';
import { median, rounded, settings } from './harness/measure.ts';
import { BenchNamespace } from './harness/namespace.ts';

// `--busybox copied` measures an image that has none of its own.
const { rows, parallelism, rounds, busybox } = settings({ rows: 100, parallelism: 20, rounds: 3, busybox: 'own' });
const SCRIPT = 'echo "$JOB_COMPLETION_INDEX"';
const TARGET = 1.5;
await install();
await using namespace = await BenchNamespace.create();
const pods = new Informer<Pod>(new KubeClient(), 'Pod', { namespaces: [namespace.name] });

/** The pods that are starting or working. Those that are finished or being deleted are not. */
function measureWorkSpan(): number {
  const active = pods
    .listAll()
    .filter(({ metadata, status }) => !metadata.deletionTimestamp && status?.phase !== 'Succeeded');
  return active.filter(({ metadata }) => (metadata.labels?.['apwa.dev/role'] ?? 'sandbox') === 'sandbox').length;
}

async function applyToComplete(items: object[], object: string): Promise<{ seconds: number; peak: number }> {
  let peak = 0;
  pods.onChange(() => (peak = Math.max(peak, measureWorkSpan())));
  const { seconds } = await namespace.applyToComplete(formatList(items), object);
  return { seconds, peak };
}

async function waitForCleanup(): Promise<void> {
  await waitUntil('the pods to go', () => !pods.listAll().length);
  await waitUntil(
    'the clean-up',
    async () => !(await namespace.kubectl(['get', 'jobs,networkpolicies', '-o', 'name'])),
  );
  await sleep(1000);
}

function runBareJob(): object {
  const container = { name: 'row', image: 'localhost/sandbox-shell:dev', command: ['bash', '-c', SCRIPT] };
  const template = { spec: { restartPolicy: 'Never', containers: [container] } };
  const spec = { completionMode: 'Indexed', completions: rows, parallelism, template };
  return { apiVersion: 'batch/v1', kind: 'Job', metadata: { name: 'bare' }, spec };
}

const watching = new AbortController();
using _watch = { [Symbol.dispose]: (): void => watching.abort() };
await pods.start(watching.signal);
const inline = Array.from({ length: rows }, (_, n) => ({ n }));
const template = command(SCRIPT, { JOB_COMPLETION_INDEX: '{{ n }}' });
const [table, ...job] = createOneStepJob('calls', inline, template, { sandboxes: parallelism });
await namespace.kubectl(
  ['apply', '-f', '-'],
  formatList([loadBundledCapability('shell', { hasBusyBox: busybox === 'own' }), table!]),
);
await namespace.kubectl(['wait', 'capability/shell', 'datatable/calls', '--for=condition=Ready', '--timeout=2m']);

const results = [];
for (let round = 0; round < rounds; round++) {
  await waitForCleanup();
  const apwaResult = await applyToComplete(job, 'agentjob/calls');
  const answers = parseJsonLines(await namespace.apwa('table', 'get', 'calls-out'));
  if (answers.filter(({ stdout }, n) => stdout === `${n}\n`).length !== rows) throw new Error('Answers are wrong.');
  await waitForCleanup();
  const bare = await applyToComplete([runBareJob()], 'job/bare');
  await namespace.kubectl(['delete', 'agentjob/calls', 'datatable/calls-out', 'job/bare']);
  results.push({
    'AgentJob s': rounded(apwaResult.seconds),
    'bare Job s': rounded(bare.seconds),
    ratio: rounded(apwaResult.seconds / bare.seconds),
    'peak pods': `${apwaResult.peak}, ${bare.peak}`,
  });
}

console.log(`sandbox: ${rows} commands, ${parallelism} at once, from apply to Complete. No model is called.`);
console.table(results);
const ratio = median(results.map((result) => result.ratio));
console.log(`The AgentJob takes ${ratio} times as long (target: ${TARGET}). It left no pod, Job or policy.`);
if (ratio > TARGET) process.exitCode = 1;
