import { setTimeout as sleep } from 'node:timers/promises';
import { beforeAll, expect, test } from '@jest/globals';
import OpenAI from 'openai';
import { createAgentResponder, createQuestionRows } from '../hack/sim/agents.ts';
import { createSlowChain, QUESTION, WORLD } from '../operator/testing/slow-chain.ts';
import { createResource, install, waitUntil, withTestNamespace } from './harness.ts';

beforeAll(install);

test(
  'a slow chain is served, optimized and rolled out under load, and applying it again costs nothing',
  withTestNamespace({ respond: createAgentResponder(WORLD, 0.05), log: true }, async (t) => {
    const graph = createResource('WorkflowGraph', 'math', createSlowChain());
    const model = t.createModel({ parameters: { max_tokens: 20 } });
    await t.apply(model, graph);
    const { status } = await t.waitForCondition(
      'WorkflowGraph',
      'math',
      'WaitingForInputs',
      (found) => found.status.serving,
    );
    const apiKey = atob(await t.kubectl('get', 'secret', status.keySecret, '-o', 'jsonpath={.data.apiKey}'));
    const address = await t.kubectl('get', 'service', 'math-graph', '-o', 'jsonpath={.spec.clusterIP}');
    const baseURL = status.url.replace(`math-graph.${t.namespace}.svc`, address);
    const client = new OpenAI({ baseURL, apiKey, maxRetries: 0 });
    await waitUntil('the Service', () => client.models.list({ timeout: 500 }).catch(() => undefined));
    await expect(client.withOptions({ apiKey: 'wrong' }).models.list()).rejects.toMatchObject({ status: 401 });

    // The slow agent's words are in the exit's prompt or they are not, so usage tells the two graphs apart with no clock.
    const answers = [];
    let asking = true;
    const ask = async () => {
      while (asking) {
        const start = performance.now();
        const { usage } = await client.chat.completions.create(QUESTION);
        answers.push({ ms: Math.round(performance.now() - start), tokens: usage.total_tokens });
        await sleep(50);
      }
    };
    const load = Promise.all([ask(), ask()]);
    await waitUntil('the first answers', () => answers.length >= 4);
    await t.apply(createResource('DataTable', 'questions', { source: { inline: createQuestionRows(60) } }));
    const optimized = await Promise.race([t.waitForCondition('WorkflowGraph', 'math', 'Optimized'), load]);
    await waitUntil(
      'the old pod to go',
      async () => (await t.kubectl('get', 'pods', '-o', 'name')).trim().split('\n').length === 1,
    );
    asking = false;
    await load;
    expect(answers.at(-1).tokens).toBeLessThan(answers[0].tokens);
    process.stdout.write(
      `A query took ${answers[3].ms} ms before and ${answers.at(-1).ms} ms after; none of ${answers.length} was dropped.\n`,
    );
    expect(JSON.parse(optimized.metadata.annotations['apwa.dev/optimized-dag']).nodes).toMatchObject([
      { agent: 'resolver' },
    ]);
    expect(await t.apwa('graph', 'draw', 'math')).toMatch(/Before[^]*After/);

    const [requests, writes] = [t.sim.stats().requests, t.history.length];
    await t.apply(model, graph);
    await sleep(1500);
    expect([t.sim.stats().requests, t.history.length]).toEqual([requests, writes]);

    await t.apply(
      createResource('SubtaskTemplate', 'solve', { workflowGraph: 'math', prompt: 'Again: {{ question }}' }),
      createResource('AgentJob', 'solve', { steps: [{ name: 'reply', template: 'solve', forEach: 'questions' }] }),
    );
    expect((await t.waitForCondition('AgentJob', 'solve', 'Complete')).status.progress.usage.calls).toBe(120);
  }),
);
