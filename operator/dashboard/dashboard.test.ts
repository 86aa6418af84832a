import { execFileSync } from 'node:child_process';
import { once } from 'node:events';
import { get } from 'node:http';
import { expect, test } from '@jest/globals';
import { chromium } from 'playwright-core';
import { createLocalFixture, createNumberedRows, createOutputSpec, createResource } from '../testing/local-fixture.ts';
import { createScriptedPlanner, ONE_ROUND } from '../testing/scripted-planner.ts';
import { createSlowChain } from '../testing/slow-chain.ts';

const XSS_PAYLOAD = '<img src=x onerror="document.title=1"></pre><script>document.title=1</script>';

test('in Chromium, the dashboard updates live, reaches a failed row in three clicks, and escapes all text', async () => {
  const rules = [{ contains: 'onerror', action: 'offSchema' }];
  const { apwa, write, sim } = await createLocalFixture({
    respond: createScriptedPlanner([ONE_ROUND]),
    rules: [...rules, { contains: 'Q: row <1>', action: 'hold' }],
  });
  write('jobs.yaml', [
    ...['small', 'boss'].map((name) => createResource('Model', name, { baseURL: sim.url, model: name })),
    createResource('DataTable', 'tickets', {
      source: { inline: [...createNumberedRows(3), { id: 'bad', text: XSS_PAYLOAD }] },
    }),
    createResource('DataTable', 'rows', {
      derive: { from: ['tickets'], sql: "SELECT * FROM tickets WHERE id <> 'bad'" },
    }),
    createResource('SubtaskTemplate', 'ask', {
      model: 'small',
      prompt: 'Q: {{ text }}',
      retries: 0,
      output: createOutputSpec({ a: { type: 'string' } }),
    }),
    createResource('AgentJob', 'failing', { steps: [{ name: 'answers', template: 'ask', forEach: 'tickets' }] }),
    createResource('AgentJob', 'planned', {
      task: { prompt: 'Answer.', manager: 'boss', models: ['small'], tables: ['rows'] },
      outputs: [{ name: 'out', contract: { rowsMatch: 'rows' } }],
    }),
    createResource('WorkflowGraph', 'math', { ...createSlowChain(), optimize: undefined }),
  ]);
  const runPromise = apwa(['run', '-f', 'jobs.yaml']);
  const [url] = /http\S+/.exec(await once(apwa(['dashboard', '--state', '.apwa', '--port', '0']).child.stdout, 'data'));
  const executablePath = process.env.CHROMIUM ?? execFileSync('sh', ['-c', 'command -v chromium']).toString().trim();
  const browser = await chromium.launch({ executablePath });
  try {
    const page = await browser.newPage();
    const [origins, errors] = [new Set(), []];
    page.on('request', (request) => origins.add(new URL(request.url()).origin));
    page.on('console', (message) => message.type() === 'error' && errors.push(message.text()));
    const clickLink = (name) => page.getByRole('link', { name, exact: true }).first().click();
    const waitForText = (text) => page.getByText(text).first().waitFor();

    await page.goto(url);
    await waitForText('3 of 4');
    sim.configure({ rules });
    await runPromise;
    await waitForText('Complete');
    for (const name of ['failing', 'SchemaViolation', 'Subtask 1']) await clickLink(name);
    await waitForText(`user: Q: ${XSS_PAYLOAD}`);
    await page.getByRole('heading', { name: 'Response', exact: true }).waitFor();
    expect([await page.title(), await page.locator('main img, main script').count()]).toEqual(['Subtask 1 · apwa', 0]);

    for (const [name, text] of [
      ['planned', 'stage_dataset_subtask'],
      ['rows', 'Derived from tickets'],
      ['tickets', XSS_PAYLOAD],
      ['math', 'As written, 3 calls deep'],
    ]) {
      await clickLink('apwa');
      await clickLink(name);
      await waitForText(text);
    }
    expect([[...origins], errors]).toEqual([[new URL(url).origin], []]);
  } finally {
    await browser.close();
  }
  const [foreignHostResponse] = await once(get(url, { headers: { host: 'rebound.example' } }), 'response');
  expect([foreignHostResponse.resume().statusCode, (await fetch(url, { method: 'POST' })).status]).toEqual([421, 404]);
}, 120_000);

test('the dashboard requires the token of its own process, in the URL or in the cookie that the URL sets', async () => {
  const { apwa } = await createLocalFixture();
  const startDashboard = async () =>
    new URL(/http\S+/.exec(await once(apwa(['dashboard', '--state', '.apwa', '--port', '0']).child.stdout, 'data'))[0]);
  const [url, otherUrl] = await Promise.all([startDashboard(), startDashboard()]);
  const getStatus = async (path, cookie = '') => (await fetch(url.origin + path, { headers: { cookie } })).status;
  for (const path of ['/', '/tables/rows', '/?token=', `/${otherUrl.search}`]) expect(await getStatus(path)).toBe(401);

  const response = await fetch(url);
  const [cookie, ...attributes] = response.headers.get('set-cookie').split('; ');
  expect([response.status, attributes]).toEqual([200, expect.arrayContaining(['HttpOnly', 'SameSite=Strict'])]);
  expect([await getStatus('/', `other=1; ${cookie}`), await getStatus('/', `${cookie}x`)]).toEqual([200, 401]);
});
