import { expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import { buildConditions, createReadyState } from '../../api/conditions.ts';
import { ANNOTATIONS } from '../../kube/cluster.ts';
import { KubeError } from '../../kube/client.ts';
import { publishTables } from './publish.ts';
import { getStagedState } from './staged-output.ts';

const NAMES = ['a', 'b', 'c'];

/** DataTables in memory. `a` has the same digest in every run. */
function createFixture() {
  const tables = new Map();
  const rejected = { name: undefined, dryRun: false };
  const request = async (_method, path, { metadata, spec }) => {
    const [pathname, dryRun] = path.split('?');
    const name = metadata.name ?? pathname.split('/').at(-1);
    if (name === rejected.name && (!dryRun || rejected.dryRun)) throw new KubeError(422, `${name} is denied`);
    if (dryRun) return;
    const previous = tables.get(name);
    const hasChanged = previous?.spec.source.stored.digest !== spec.source.stored.digest;
    const generation = (previous?.metadata.generation ?? 0) + Number(hasChanged);
    tables.set(name, { ...previous, metadata: { ...metadata, generation }, spec });
  };
  const context = { cluster: { kube: { request }, resources: { DataTable: { get: (_, name) => tables.get(name) } } } };
  const publish = (id) => {
    const outputs = NAMES.map((name) => ({ name, digest: name === 'a' ? 'same' : `${name}-${id}` }));
    return publishTables(context, 'namespace', { job: 'job', id }, outputs);
  };
  const reconcileTable = (name) => {
    const table = tables.get(name);
    if (!table) return;
    const stagedState = getStagedState(table);
    const conditions = buildConditions(stagedState ?? createReadyState('Loaded', ''), table.metadata.generation);
    const version = { ...table.spec.source.stored, lineage: { run: table.metadata.annotations[ANNOTATIONS.run] } };
    table.status = { ...table.status, ...(stagedState ? {} : version), conditions };
  };
  const publishUntilReady = async (id) => {
    for (let i = 0; i < 5; i++) {
      if (!(await publish(id))) return true;
      NAMES.forEach(reconcileTable);
    }
    return false;
  };
  // Ignores observedGeneration, as a careless consumer would.
  const listReadyRuns = () =>
    [...tables.values()].flatMap(({ status }) => (status?.conditions[0].status === 'True' ? status.lineage.run : []));
  return { rejected, publish, reconcileTable, publishUntilReady, listReadyRuns };
}

test('in any order of writes, rejections and new runs, the Ready outputs are of one run', async () => {
  const event = fc.tuple(
    fc.constantFrom('publish', 'publish', 'table', 'table', 'table', 'reject', 'allow', 'allow', 'newRun'),
    fc.constantFrom(...NAMES),
  );
  const property = fc.asyncProperty(fc.array(event, { minLength: 100 }), async (events) => {
    const { rejected, publish, reconcileTable, publishUntilReady, listReadyRuns } = createFixture();
    await publishUntilReady('0');
    let runNumber = 1;
    for (const [kind, name] of events) {
      if (kind === 'publish') await publish(String(runNumber));
      if (kind === 'table') reconcileTable(name);
      if (kind === 'reject') rejected.name = name;
      if (kind === 'allow') rejected.name = undefined;
      if (kind === 'newRun') runNumber++;
      expect(new Set(listReadyRuns()).size).toBeLessThanOrEqual(1);
    }
    rejected.name = undefined;
    expect(await publishUntilReady(String(runNumber))).toBe(true);
    expect(listReadyRuns()).toEqual(NAMES.map(() => String(runNumber)));
  });
  await fc.assert(property, { seed: 1 });
});

test("a rejected dry run stalls the job, and leaves all of the previous run's outputs Ready", async () => {
  const { rejected, publish, publishUntilReady, listReadyRuns } = createFixture();
  await publishUntilReady('1');
  Object.assign(rejected, { name: 'c', dryRun: true });
  expect(await publishUntilReady('2')).toBe(false);
  expect((await publish('2')).state).toMatchObject({
    phase: 'Stalled',
    message: expect.stringContaining('c is denied'),
  });
  expect(listReadyRuns()).toEqual(['1', '1', '1']);
});
