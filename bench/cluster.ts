// One request per row in a cluster: an AgentJob from apply to Complete, against a Job with one pod per row.
import { HOST, install, parseJsonLines } from '../e2e/harness.ts';
import { rounded, settings } from './harness/measure.ts';
import { BenchNamespace } from './harness/namespace.ts';
import { spawnSim } from './harness/sim.ts';
import { buildRequest, manifests } from './harness/workload.ts';

const { rows, concurrency, latency, pods, parallelism } = settings({
  rows: 4096,
  concurrency: 1024,
  latency: 200,
  pods: 100,
  parallelism: 50,
});
using sim = await spawnSim({ latency }, HOST);

/** The least that a pod can do for a row: start Node and make the request. It stores nothing and has no policy. */
function runPodPerRow(): string {
  const script = `const body = JSON.parse(process.argv[2]);
    body.messages[1].content += process.env.JOB_COMPLETION_INDEX;
    const response = await fetch(process.argv[1], { method: 'POST', body: JSON.stringify(body) });
    JSON.parse((await response.json()).choices[0].message.content);`;
  const command = ['node', '-e', script, `${sim.url}/chat/completions`, JSON.stringify(buildRequest(0))];
  const container = { name: 'row', image: process.env.APWA_E2E_IMAGE, imagePullPolicy: 'IfNotPresent', command };
  const template = { spec: { restartPolicy: 'Never', containers: [container] } };
  const spec = { completionMode: 'Indexed', completions: pods, parallelism, template };
  return JSON.stringify({ apiVersion: 'batch/v1', kind: 'Job', metadata: { name: 'pod-per-row' }, spec });
}

await install();
await using namespace = await BenchNamespace.create();
await namespace.pushTickets(rows);
const apwaResult = await sim.observe(rows, () =>
  namespace.applyToComplete(manifests(sim.url, concurrency), 'agentjob/redact'),
);
const published = parseJsonLines(await namespace.apwa('table', 'get', 'redacted')).length;
if (published !== rows) throw new Error(`apwa published ${published} of ${rows} rows.`);
const theirs = await sim.observe(pods, () => namespace.applyToComplete(runPodPerRow(), 'job/pod-per-row'));

const figures = (count: number, { seconds, peakInFlight, requests }: typeof apwaResult): object => ({
  rows: count,
  seconds: rounded(seconds),
  'rows a second': rounded(count / seconds, 1),
  'peak in flight': peakInFlight,
  requests,
});
console.log(`cluster: from apply to Complete, a simulated endpoint at ${latency} ms. The table is pushed before.`);
console.table({
  [`AgentJob, concurrency ${concurrency}`]: figures(rows, apwaResult),
  [`Job, a pod per row, ${parallelism} at once`]: figures(pods, theirs),
});
console.log(
  `Per row, the AgentJob is ${Math.round(rows / apwaResult.seconds / (pods / theirs.seconds))} times as fast.`,
);
