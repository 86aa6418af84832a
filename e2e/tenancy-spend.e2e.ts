import { beforeAll, expect, test } from '@jest/globals';
import OpenAI from 'openai';
import { LABELS } from '../operator/kube/cluster.ts';
import { isOwnCluster } from './cluster/control.ts';
import { listPods, signalPod, waitForOperatorPod } from './faults-support.ts';
import { createResource, install, waitUntil, withTestNamespace } from './harness.ts';
import { createJob, createTemplate, createTicketTable } from './redaction.ts';

beforeAll(install);

function createGraph(name, model, replicas = 1) {
  const agents = [{ name: 'writer', system: 'Answer.' }];
  return createResource('WorkflowGraph', name, {
    model,
    agents,
    nodes: [],
    exit: { agent: 'writer' },
    serve: { replicas },
  });
}

/** A function per replica that sends it one query. */
async function connectToReplicas(t, name) {
  const { metadata, status } = await t.waitForCondition('WorkflowGraph', name, 'Ready');
  const apiKey = atob(await t.kubectl('get', 'secret', status.keySecret, '-o', 'jsonpath={.data.apiKey}'));
  const pods = await listPods(t.namespace, `${LABELS.owner}=${metadata.uid}`);
  return pods.map((pod) => {
    const client = new OpenAI({
      baseURL: `http://${pod.status.podIP}:8000/v1`,
      apiKey,
      maxRetries: 0,
      timeout: 90_000,
    });
    return (content = 'A query.') =>
      client.chat.completions.create({ model: name, messages: [{ role: 'user', content }] });
  });
}

/** A job with its own prompts, so that it reuses no other job's responses. */
function createDistinctJob(name, spec = {}) {
  const template = createTemplate({ system: `<${name}>` });
  const steps = [{ name: 'clean', template: name, forEach: 'tickets' }];
  return [{ ...template, metadata: { name } }, createJob({ steps, outputs: [], ...spec }, name)];
}

(isOwnCluster ? test.concurrent : test.skip)(
  "two jobs, a schedule and a served graph stay within their Model's budget through an operator kill",
  withTestNamespace({ latency: 2000, log: true }, async (t) => {
    const tokens = 12_000;
    const jobNames = ['first', 'second', 'nightly'];
    // The test must not straddle two periods, which is less likely with a month.
    const budget = { tokens, period: 'Month' };
    const model = t.createModel({ budget, parameters: { max_tokens: 30 }, limits: { concurrency: 4 } });
    const unlimitedModel = createResource('Model', 'unlimited', { baseURL: t.sim.url, model: 'unlimited' });
    await t.apply(
      model,
      unlimitedModel,
      createGraph('capped', 'small'),
      createGraph('uncapped', 'unlimited'),
      createTicketTable(300),
      ...createDistinctJob('first'),
      ...createDistinctJob('second'),
      ...createDistinctJob('nightly', { schedule: '* * * * *' }),
    );
    const [[sendQuery], [sendUncappedQuery]] = await Promise.all(
      ['capped', 'uncapped'].map((name) => connectToReplicas(t, name)),
    );
    let queryCount = 0;
    const queryError = (async () => {
      for (;;) await sendQuery(`Query ${queryCount++}.`);
    })().catch((error) => error);
    const hasRequest = (name) => t.sim.stats().log.some(({ body }) => JSON.stringify(body).includes(`<${name}>`));
    await waitUntil('requests of every consumer', () => queryCount > 1 && jobNames.every(hasRequest));

    expect(t.sim.stats().billedTokens).toBeLessThan(tokens * 0.8);
    await signalPod(await waitForOperatorPod(), 'SIGKILL');
    const uncappedTokens = (await sendUncappedQuery()).usage.total_tokens;
    const getBilledTokens = () => t.sim.stats().billedTokens - uncappedTokens;
    t.sim.configure({ latency: 50 });

    for (const name of jobNames) await t.waitForCondition('AgentJob', name, 'ModelBudgetExhausted');
    expect(await queryError).toMatchObject({ status: 429, code: 'ModelBudgetExhausted' });
    expect(getBilledTokens()).toBeLessThanOrEqual(tokens);
    expect(getBilledTokens()).toBeGreaterThan(tokens * 0.9);
    await t.waitForCondition('Model', 'small', 'Ready', ({ status }) => status.usage.tokens === getBilledTokens());
    process.stdout.write(`The endpoint billed ${getBilledTokens()} tokens of a budget of ${tokens}.\n`);

    const runIds = jobNames.map((name) => t.getLatest('AgentJob', name).status.run);
    await t.patch('Model', 'small', { budget: { tokens: 1_000_000 }, limits: { concurrency: 32 } });
    await waitUntil('a query under the raised budget', () => sendQuery().catch(() => undefined));
    for (const [index, name] of jobNames.slice(0, 2).entries())
      expect((await t.waitForCondition('AgentJob', name, 'Complete')).status.run).toBe(runIds[index]);
  }),
  300_000,
);

test.concurrent(
  "three replicas and a job share a Model's concurrency, and idle replicas leave all of it to the job",
  withTestNamespace({ latency: 200, rules: [{ contains: 'Ticket', action: 'hold' }] }, async (t) => {
    const model = t.createModel({ limits: { concurrency: 2 } });
    await t.apply(model, createGraph('shared', 'small', 3), createTicketTable(40), ...createDistinctJob('batch'));
    const replicas = await connectToReplicas(t, 'shared');
    await waitUntil('the job to use both slots', () => t.sim.stats().inFlight === 2);
    t.sim.configure({ rules: [] });
    const sendBurst = () => Promise.all(replicas.flatMap((sendQuery) => Array.from({ length: 4 }, () => sendQuery())));
    await sendBurst();
    await t.waitForCondition('AgentJob', 'batch', 'Complete');
    expect(t.sim.stats().peakInFlight).toBe(2);

    t.sim.reset();
    await sendBurst();
    expect(t.sim.stats()).toMatchObject({ requests: 12, peakInFlight: 2 });

    t.sim.configure({ latency: 0 });
    const latenciesMs = [];
    for (let index = 0; index < 30; index++) {
      const startedAt = performance.now();
      await replicas[index % 3]();
      latenciesMs.push(performance.now() - startedAt);
    }
    const medianMs = latenciesMs.toSorted((a, b) => a - b)[15];
    process.stdout.write(`With 2 slots for 3 replicas, the median query took ${Math.round(medianMs)} ms.\n`);
  }),
  300_000,
);
