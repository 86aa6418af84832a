import { expect, test } from '@jest/globals';
import { KINDS } from '../../api/v1alpha1/kinds.ts';
import { createLocalFixture, createNumberedRows, createOutputSpec } from '../../testing/local-fixture.ts';
import { Scheduler } from '../scheduler.ts';
import { createRunSnapshot } from '../snapshot.ts';
import { Pipeline } from './pipeline.ts';

const tokens = { input: 1, output: 1, cached: 0 };
const ELEMENTS = JSON.stringify({ items: Array.from({ length: 200 }, (_, index) => ({ index })) });
const output = createOutputSpec({
  items: { type: 'array', items: createOutputSpec({ index: { type: 'integer' } }).schema },
});

/** Runs the steps on the real scheduler. Uncached subtasks respond on the next turn of the event loop. */
async function runSteps(steps, { rowCount = 50, slowModel = 'a', cachedSteps = [], slowResponse = 'x' }) {
  const fixture = await createLocalFixture();
  const model = KINDS.Model.spec.parse({ baseURL: fixture.sim.url, model: 'sim' });
  const spec = createRunSnapshot('job', 'run', KINDS.AgentJob.spec.parse({ steps, outputs: [{ name: 'result' }] }), {
    models: { a: model, b: model },
    templates: {
      list: KINDS.SubtaskTemplate.spec.parse({ model: 'a', prompt: 'list', output }),
      slow: KINDS.SubtaskTemplate.spec.parse({ model: slowModel, prompt: 'slow' }),
    },
    tables: { input: await fixture.tables.loadRows(createNumberedRows(rowCount)) },
  });
  const respond = ({ messages }) => ({ text: messages.at(-1).content === 'list' ? ELEMENTS : slowResponse, tokens });
  const budgetTracker = { fitsSubtasks: () => true, openSubtask() {}, finishSubtask() {} };
  const limiter = { getConcurrencyLimit: () => 32, budgetTracker };
  const execute = (subtask) => new Promise((resolve) => setImmediate(resolve, respond(subtask)));
  const scheduler = new Scheduler(limiter, { getStepLimiter: () => limiter }, { execute }, { tolerateFailures: 0 });
  let [openCount, peakOpenCount] = [0, 0];
  const resolver = {
    prepare: async () => {},
    waitForCapacity: () => scheduler.waitForCapacity(),
    async resolve(request) {
      const { subtask, step, isUsable } = request;
      peakOpenCount = Math.max(peakOpenCount, ++openCount);
      const isCached = cachedSteps.includes(step) && isUsable(respond(subtask).text);
      const result = await (isCached ? { ...respond(subtask), reused: true } : scheduler.execute(request));
      openCount--;
      return result;
    },
  };
  const results = await (await Pipeline.prepare(spec, { tables: fixture.tables, resolver })).runSteps();
  return { peakOpenCount, table: results.slow.table, read: fixture.read };
}

// Each replica of a group reads all of its rows, which takes a minute on a busy machine.
const GROUP_TIMEOUT_MS = 300_000;
const list = { name: 'list', template: 'list', forEach: 'input', explode: 'items' };
const slow = { name: 'slow', template: 'slow', forEach: 'list' };

test.each([
  ['on the same Model', {}],
  ['on another Model', { slowModel: 'b' }],
  ['from cached responses', { cachedSteps: ['list'] }],
  ['when both steps are cached', { cachedSteps: ['list', 'slow'] }],
])('explode opens a bounded number of subtasks %s, and delivers every row', async (_, options) => {
  const { peakOpenCount, table, read } = await runSteps([list, slow], options);
  expect(peakOpenCount).toBeLessThan(2200);
  const expected = createNumberedRows(50).flatMap(({ id }) => Array.from({ length: 200 }, (_, index) => [id, index]));
  expect((await read(table)).map(({ id, index }) => [id, index])).toEqual(expected);
});

test.each([
  ['groups by a response column', [list, { ...slow, groupBy: ['id', 'index'] }], 10_000],
  ['replicas of exploded rows', [list, { ...slow, replicas: 2 }], 20_000],
  ['groups that stream', [list, { ...slow, groupBy: ['id'], replicas: 100 }], 5000],
])(
  '%s open a bounded number of subtasks',
  async (_, steps, rowCount) => {
    const { peakOpenCount, table } = await runSteps(steps, { slowModel: 'b' });
    expect(peakOpenCount).toBeLessThan(2200);
    expect(table.rows).toBe(rowCount);
  },
  GROUP_TIMEOUT_MS,
);

test('few large cached responses are held at once', async () => {
  const options = { rowCount: 100, cachedSteps: ['slow'], slowResponse: 'x'.repeat(200_000) };
  const { peakOpenCount, table } = await runSteps([{ ...slow, forEach: 'input' }], options);
  expect(peakOpenCount).toBeLessThan(30);
  expect(table.rows).toBe(100);
});
