import { once } from 'node:events';
import { expect, test } from '@jest/globals';
import { createLocalFixture, createNumberedRows, createResource } from '../testing/local-fixture.ts';
import { createScriptedPlanner, ONE_ROUND, STAGE } from '../testing/scripted-planner.ts';

test("a planned job's page shows usage under the real step names, and by Model", async () => {
  const { apwa, write, sim } = await createLocalFixture({ respond: createScriptedPlanner([ONE_ROUND]) });
  write('job.yaml', [
    ...['small', 'boss'].map((name) => createResource('Model', name, { baseURL: sim.url, model: name })),
    createResource('DataTable', 'rows', { source: { inline: createNumberedRows(3) } }),
    createResource('AgentJob', 'planned', {
      task: { prompt: 'Answer.', manager: 'boss', models: ['small'], tables: ['rows'] },
      outputs: [{ name: 'out', contract: { rowsMatch: 'rows' } }],
    }),
  ]);
  expect((await apwa(['run', '-f', 'job.yaml'])).code).toBe(0);
  const { stdout } = apwa(['dashboard', '--state', '.apwa', '--port', '0']).child;
  const url = new URL(/http\S+/.exec(await once(stdout, 'data'))[0]);
  url.pathname = '/jobs/planned';
  const text = (await (await fetch(url)).text()).replaceAll(/(<[^>]*>)+/g, ' ');
  expect(text).toMatch(new RegExp(`Usage .* ${STAGE[1].name} 3 .* Planning 4 .* Model .* boss 4 .* small 3 `));
}, 60_000);
