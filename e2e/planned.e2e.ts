import { beforeAll, expect, test } from '@jest/globals';
import { createNumberedRows } from '../operator/testing/rows.ts';
import { createScriptedPlanner, ONE_ROUND } from '../operator/testing/scripted-planner.ts';
import { createResource, install, waitUntil, withTestNamespace } from './harness.ts';

beforeAll(install);

test(
  'a task is planned, waits for approval without pods, and its plan serves the next run and replays',
  withTestNamespace({ respond: createScriptedPlanner([ONE_ROUND]), log: true }, async (t) => {
    const asked = () => t.sim.stats().log.filter(({ body }) => body.model === 'boss').length;
    const table = (rows) => createResource('DataTable', 'rows', { source: { inline: createNumberedRows(rows) } });
    await t.apply(
      t.createModel(),
      createResource('Model', 'boss', { baseURL: t.sim.url, model: 'boss' }),
      table(50),
      createResource('AgentJob', 'planned', {
        task: {
          prompt: 'Answer each row.',
          manager: 'boss',
          models: ['small'],
          tables: ['rows'],
          approval: 'Required',
        },
        outputs: [{ name: 'out', contract: { rowsMatch: 'rows' } }],
        rerunOnChange: true,
      }),
    );
    const { status } = await t.waitForCondition('AgentJob', 'planned', 'AwaitingApproval');
    expect([status.progress.projected.calls, t.sim.stats().requests, asked()]).toEqual([50, 7, 4]);
    expect(await t.apwa('job', 'logs', 'planned')).toContain('Validation: passed');
    await waitUntil('the pods to be released', async () => !(await t.kubectl('get', 'pods', '-o', 'name')));
    await t.apwa('job', 'approve', 'planned', status.progress.manager.plan);
    await t.waitForCondition('AgentJob', 'planned', 'Complete');
    expect((await t.readRows('out'))[49]).toEqual({ id: '49', answer: 'row <49>' });

    await t.apply(table(52));
    const second = await t.waitForCondition(
      'AgentJob',
      'planned',
      'Complete',
      (job) => job.status.runNumber > status.runNumber,
    );
    const rows = await t.readRows('out');
    await t.kubectl('apply', '-f', await t.writeFile('plan.yaml', await t.apwa('job', 'plan', 'planned')));
    const replay = await t.waitForCondition(
      'AgentJob',
      'planned',
      'Complete',
      (job) => job.status.run !== second.status.run,
    );
    expect([replay.spec.task, rows.length, await t.readRows('out')]).toEqual([undefined, 52, rows]);
    expect([t.sim.stats().requests, asked()]).toEqual([56, 4]);
  }),
);
