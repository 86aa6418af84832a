// Small things: a 10-row job locally and in the cluster, the everyday commands, many jobs at once, and an idle operator.
import { mkdtempDisposable } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { apwa, HOST, install, runCommand } from '../e2e/harness.ts';
import { watchJobsWithPods } from '../e2e/jobs-with-pods.ts';
import { runApwa } from './harness/contenders.ts';
import { median, rounded, settings } from './harness/measure.ts';
import { BenchNamespace } from './harness/namespace.ts';
import { watchPods } from './harness/pods.ts';
import { spawnSim } from './harness/sim.ts';
import { buildModelManifest, buildTemplateManifest, manifest, manifests, writeRows } from './harness/workload.ts';

const { rounds, jobs, idle } = settings({ rounds: 5, jobs: 200, idle: 30 });
using sim = await spawnSim({ latency: 0 }, HOST);
await install();
await using directory = await mkdtempDisposable(join(tmpdir(), 'apwa-bench-'));
const input = join(directory.path, 'tickets.jsonl');
await writeRows(input, 10);

const times = new Map<string, number[]>();
const note = (label: string, seconds: number): void => void times.set(label, [...(times.get(label) ?? []), seconds]);
async function time(label: string, work: () => Promise<unknown>): Promise<void> {
  const start = performance.now();
  await work();
  note(label, (performance.now() - start) / 1000);
}

const container = {
  name: 'bare',
  image: process.env.APWA_E2E_IMAGE,
  imagePullPolicy: 'IfNotPresent',
  command: ['node', '-e', '0'],
};
const runBareJob = {
  apiVersion: 'batch/v1',
  kind: 'Job',
  metadata: { name: 'bare' },
  spec: { template: { spec: { restartPolicy: 'Never', containers: [container] } } },
};

for (let round = 0; round < rounds; round++) {
  await using namespace = await BenchNamespace.create();
  await time('node -e 0', () => runCommand(process.execPath, ['-e', '0']));
  await time('apwa --help', () => apwa('--help'));
  note('apwa run, 10 rows', (await runApwa(manifests(sim.url, 64), input, 10)).seconds);
  await time('apwa table push', () => namespace.apwa('table', 'push', 'tickets', input));
  note('a bare one-pod Job', (await namespace.applyToComplete(JSON.stringify(runBareJob), 'job/bare')).seconds);
  note('an AgentJob, 10 rows', (await namespace.applyToComplete(manifests(sim.url, 64), 'agentjob/redact')).seconds);
  for (const command of ['table get redacted', 'table describe redacted', 'job results redact', 'job watch redact']) {
    await time(`apwa ${command.replace(/ \w+$/, '')}`, () => namespace.apwa(...command.split(' ')));
  }
  await time('kubectl get agentjobs', () => namespace.kubectl(['get', 'agentjobs']));
}
console.log(`small: a simulated endpoint that answers at once; the median of ${rounds}.`);
console.table(Object.fromEntries([...times].map(([label, seconds]) => [label, { seconds: rounded(median(seconds)) }])));

await using namespace = await BenchNamespace.create();
await namespace.pushTickets(10);
const many = Array.from({ length: jobs }, (_, i) => {
  const job = manifest('AgentJob', `job-${i}`, {
    steps: [{ name: 'clean', template: `t-${i}`, forEach: 'tickets' }],
    outputs: [{ name: `out-${i}` }],
  });
  return buildTemplateManifest(`t-${i}`, `${i}: {{ text }}`) + job;
});
const watching = new AbortController();
const withPods = await watchJobsWithPods(namespace.name, watching.signal);
const { result, pods } = await watchPods(() =>
  sim.observe(jobs * 10, () =>
    namespace.applyToComplete(buildModelManifest(sim.url, 64) + many.join(''), 'agentjobs', '--all'),
  ),
);
watching.abort();
console.log(
  `${jobs} jobs applied at once were Complete after ${Math.round(result.seconds)} s. At most ${withPods.most} had pods at once. The operator peaked at ${pods.operator!.peakMiB} MiB.`,
);

/** The API server's own count of writes, named closely enough to tell the operator's from those of Kubernetes itself. */
async function writes(): Promise<Map<string, number>> {
  const counts = new Map<string, number>();
  const line =
    /^apiserver_request_total\{.*group="(.*?)",resource="(\w+)".*subresource="(\w*)",verb="(POST|PUT|PATCH|APPLY|DELETE)".*\} (\d+)$/gm;
  const metrics = await runCommand('kubectl', ['get', '--raw', '/metrics']);
  for (const [, group, resource, part, verb, count] of metrics.matchAll(line)) {
    const name = `${verb} ${[group, resource, part].filter(Boolean).join('/')}`;
    counts.set(name, (counts.get(name) ?? 0) + Number(count));
  }
  return counts;
}
await sleep(20_000);
const before = await writes();
await sleep(idle * 1000);
const changed = [...(await writes())].flatMap(([resource, count]) =>
  count > (before.get(resource) ?? 0) ? `${resource}: ${count - (before.get(resource) ?? 0)}` : [],
);
console.log(`Writes in the whole cluster in ${idle} idle seconds: ${changed.join(', ')}.`);
