import { readFile } from 'node:fs/promises';
import { beforeAll, expect, test } from '@jest/globals';
import { openStore, waitForPod } from './faults-support.ts';
import { apwa, createResource, formatList, install, parseJsonLines, waitUntil, withTestNamespace } from './harness.ts';

const ROW_COUNT = 2000;
const PRICES = { large: { input: 2, output: 10 }, small: { input: 0.1, output: 0.5 } };

beforeAll(install);

/** Each response names its request in `tag`, which is not compared. The Model "small" errs on 1% of the first rows. */
function createResponder() {
  const responder = {
    tags: [],
    /** Responses wait while this many rows have been requested. */
    limit: Infinity,
    respond: async ({ model, messages }) => {
      const id = Number(/\d+/.exec(messages.at(-1).content)[0]);
      const tag = `<${model} ${id}>`;
      const count = responder.tags.push(tag);
      await waitUntil('a higher limit', () => count <= responder.limit);
      const isWrong = model === 'small' && id % (id < ROW_COUNT ? 100 : 2) === 0;
      return JSON.stringify({ isOdd: (id % 2 === 1) !== isWrong, tag });
    },
  };
  return responder;
}

function createResources({ sim }) {
  const properties = { isOdd: { type: 'boolean' }, tag: { type: 'string' } };
  const optimize = { minAgreement: 0.95, models: ['small'], fields: ['isOdd'] };
  return [
    ...Object.entries(PRICES).map(([name, pricing]) =>
      createResource('Model', name, { baseURL: sim.url, model: name, pricing }),
    ),
    createResource('SubtaskTemplate', 'parity', {
      model: 'large',
      system: 'Say whether the number is odd. '.repeat(40),
      prompt: 'Number {{ id }}',
      output: { schema: { type: 'object', required: Object.keys(properties), properties } },
    }),
    createResource('AgentJob', 'classify', {
      steps: [{ name: 'labels', template: 'parity', forEach: 'numbers', optimize }],
      outputs: [{ name: 'parities', contract: { rowsMatch: 'numbers' } }],
      rerunOnChange: true,
    }),
  ];
}

function writeNumbers(tenant, count) {
  return tenant.writeFile('numbers.jsonl', Array.from({ length: count }, (_, id) => `{"id": ${id}}\n`).join(''));
}

async function listCommittedTags(store) {
  const keys = (await store.list('answers/')).filter((key) => key.endsWith('.log'));
  const segments = await Promise.all(keys.map((key) => store.get(key)));
  // A segment that is missing was merged into a new one.
  if (segments.includes(undefined)) return listCommittedTags(store);
  return new Set(segments.flatMap((segment) => segment.toString().match(/<\w+ \d+>/g) ?? []));
}

async function runUninterrupted() {
  let rows;
  await withTestNamespace({ latency: 0, respond: createResponder().respond }, async (tenant) => {
    const { directory } = tenant;
    const file = await tenant.writeFile('job.json', formatList(createResources(tenant)));
    const table = `numbers=${await writeNumbers(tenant, ROW_COUNT)}`;
    await apwa('run', '-f', file, '--table', table, '--state', directory, '--out', directory);
    rows = parseJsonLines(await readFile(`${directory}/parities.jsonl`, 'utf8'));
  })();
  return rows;
}

const responder = createResponder();

test(
  'an optimized job loses its manager during and after the test, repeats no committed request, and later drifts',
  withTestNamespace({ latency: 0, respond: responder.respond }, async (tenant) => {
    const expectedRows = runUninterrupted();
    const limits = [100, 1200, Infinity];
    responder.limit = limits[0];
    await tenant.apwa('table', 'push', 'numbers', await writeNumbers(tenant, ROW_COUNT));
    await tenant.apply(...createResources(tenant));
    const store = await openStore(tenant.namespace);

    const kills = [];
    for (const nextLimit of limits.slice(1)) {
      await waitUntil('a held request', () => responder.tags.length > responder.limit);
      const committedTags = await waitUntil('the commits', async () => {
        const tags = await listCommittedTags(store);
        return tags.size >= 0.6 * responder.limit && tags;
      });
      kills.push({ committedTags, requestCount: responder.tags.length });
      const { metadata } = await waitForPod(tenant.namespace, 'manager');
      await tenant.kubectl('delete', 'pod', metadata.name, '--force', '--grace-period=0');
      await waitUntil(
        'a new manager',
        async () => (await waitForPod(tenant.namespace, 'manager')).metadata.uid !== metadata.uid,
      );
      responder.limit = nextLimit;
    }

    const { status } = await tenant.waitForCondition('AgentJob', 'classify', 'Complete');
    expect(status.progress.steps[0].optimization).toMatchObject({ outcome: 'Passed', plan: 'small/25' });
    for (const { committedTags, requestCount } of kills)
      expect(responder.tags.slice(requestCount).filter((tag) => committedTags.has(tag))).toEqual([]);
    expect(await tenant.readRows('parities')).toEqual(await expectedRows);
    expect(await tenant.apwa('job', 'watch', 'classify')).toContain('agrees with the reference');

    await tenant.apwa('table', 'push', 'numbers', await writeNumbers(tenant, ROW_COUNT + 200));
    const drifted = await tenant.waitForCondition('AgentJob', 'classify', 'Drifted', (job) => job.status.ended);
    expect(drifted.status.progress.steps[0].optimization.audit).toMatchObject({ newRows: 200 });
  }),
);
