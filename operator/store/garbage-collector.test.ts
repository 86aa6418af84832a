import { describe, expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import { Tables } from '../tables/tables.ts';
import { findFilesContaining } from '../testing/marker.ts';
import { createTablesFixture } from '../testing/tables.ts';
import { FileSystemStore } from './file-system.ts';
import { collectGarbage, GcBarrier } from './garbage-collector.ts';
import { keys, markerKeys } from './keys.ts';
import { purgeFromStore } from './purge.ts';

const DAY_MS = 86_400_000;
const { createDirectory } = createTablesFixture();

/** A tenant's store, filled as the operator and its pods would. */
function createTenant() {
  const root = createDirectory();
  const [store, gcBarrier] = [new FileSystemStore(root), new GcBarrier()];
  const live = { tables: [], jobs: [], keyPrefixes: [] };
  let [day, markerCount] = [0, 0];
  const writeMarker = (key, publisher) =>
    store.put(key, JSON.stringify({ version: 1, time: day * DAY_MS + markerCount++, publisher }));
  const withTables = (operation) => {
    const tables = new Tables(store, createDirectory());
    return operation(tables).finally(() => tables.close());
  };
  return {
    store,
    gcBarrier,
    live,
    writeMarker,
    loadRow: (text) => withTables((tables) => tables.loadRows([{ text }])),
    deriveTable: (tenant, sql = "SELECT text || '!' AS text FROM t") =>
      withTables((tables) => tables.query(sql, { t: tenant })),
    hasVersions: (...versions) => Promise.all(versions.map(({ digest }) => store.has(keys.table(digest)))),
    findKeysContaining: (marker) => findFilesContaining(root, marker),
    async nameVersion(name, { digest }, publisher) {
      await writeMarker(markerKeys.tableName(name, digest), publisher);
      live.tables = [...live.tables.filter((table) => table.name !== name), { name, digests: [digest], publisher }];
    },
    async storeRun(name, run, tables, { ended = true, text = '' } = {}) {
      await store.put(keys.run(name, run, 'spec'), JSON.stringify({ tables }));
      await store.put(`jobs/${name}/${run}/subtasks/a.json`, text);
      await store.put(`${keys.cachePartition('f', name)}${run}.log`, text);
      live.jobs = [...live.jobs.filter((job) => job.name !== name), { name, run, ended }];
    },
    async collectForDays(days, retention = { oldVersionDays: 30 }) {
      for (const end = day + days; day <= end; day++)
        await collectGarbage(store, gcBarrier, () => live, retention, day * DAY_MS);
    },
    purge: (target) => purgeFromStore(store, gcBarrier, () => live, target),
  };
}

describe('retention', () => {
  test('by default, deleting every object loses nothing', async () => {
    const tenant = createTenant();
    const [input, step] = [await tenant.loadRow('in'), await tenant.loadRow('step')];
    await tenant.nameVersion('in', input);
    await tenant.storeRun('job', '1', [step]);
    const before = await tenant.store.list('');
    await tenant.collectForDays(1);
    Object.assign(tenant.live, { tables: [], jobs: [] });
    await tenant.collectForDays(40);
    expect(await tenant.store.list('')).toEqual(expect.arrayContaining(before));
  });

  test('a replaced version or run is erased after its retention period, unless a run or a lineage needs it', async () => {
    const tenant = createTenant();
    const [old, pinned, parent, current, step] = await Promise.all(['a', 'b', 'c', 'd', 'e'].map(tenant.loadRow));
    for (const version of [old, pinned, parent, current]) await tenant.nameVersion('in', version);
    await tenant.nameVersion('derived', await tenant.deriveTable(await tenant.deriveTable(parent)));
    await tenant.storeRun('job', '1', [step]);
    await tenant.storeRun('job', '2', [pinned]);
    await tenant.collectForDays(29);
    expect([await tenant.hasVersions(old, step), await tenant.store.listChildren('jobs/job/')]).toEqual([
      [true, true],
      ['1/', '2/'],
    ]);
    await tenant.collectForDays(3);
    expect(await tenant.hasVersions(old, step, pinned, parent, current)).toEqual([false, false, true, true, true]);
    expect(await tenant.store.listChildren('jobs/job/')).toEqual(['2/']);
    expect(await tenant.store.list('answers/')).toHaveLength(2);
  });

  test('a version that a run, a load or a push created is kept while that is in progress', async () => {
    const tenant = createTenant();
    const [runOutput, loaded, pushed, unreferenced] = await Promise.all(['a', 'b', 'c', 'd'].map(tenant.loadRow));
    await tenant.storeRun('job', '1', [], { ended: false });
    tenant.live.keyPrefixes = ['tasks/1/'];
    await tenant.writeMarker(markerKeys.createdVersion('jobs/job/1/', runOutput.digest));
    await tenant.writeMarker(markerKeys.createdVersion('tasks/1/', loaded.digest));
    await tenant.writeMarker(markerKeys.pushedVersion(pushed.digest));
    await tenant.collectForDays(1);
    expect(await tenant.hasVersions(runOutput, loaded, pushed, unreferenced)).toEqual([true, true, true, false]);
    await tenant.collectForDays(5, { transcriptDays: 1 });
    expect([
      await tenant.hasVersions(runOutput, loaded, pushed),
      await tenant.store.has('jobs/job/1/subtasks/a.json'),
    ]).toEqual([[true, true, false], true]);
    tenant.live.keyPrefixes = [];
    tenant.live.jobs[0].ended = true;
    await tenant.collectForDays(4, { transcriptDays: 1 });
    expect([await tenant.hasVersions(runOutput, loaded), await tenant.store.listChildren('jobs/job/1/')]).toEqual([
      [true, false],
      ['made/', 'spec.json'],
    ]);
  });

  test("a deleted job's cached responses are kept while a job that read them exists", async () => {
    const tenant = createTenant();
    await tenant.storeRun('writer', '1', []);
    await tenant.writeMarker(markerKeys.partitionRead('reader', 'f'));
    tenant.live.jobs = [{ name: 'reader', ended: true }];
    await tenant.collectForDays(5, { answerDays: 2 });
    tenant.live.jobs = [];
    await tenant.collectForDays(1, { answerDays: 2 });
    expect(await tenant.store.list('answers/')).toHaveLength(1);
    await tenant.collectForDays(0, { answerDays: 2 });
    expect(await tenant.store.list('answers/')).toEqual([]);
  });

  test('a marker in a newer format stops the collection', async () => {
    const tenant = createTenant();
    await tenant.store.put(markerKeys.tableName('in', 'a'.repeat(64)), '{"version":2}');
    await expect(tenant.collectForDays(0)).rejects.toThrow('Upgrade apwa');
  });

  test('in any interleaving of a collection and a use, the used version stays stored', () =>
    fc.assert(
      fc.property(fc.scheduler(), async (scheduler) => {
        const step = (action) => scheduler.schedule(Promise.resolve()).then(action);
        const gcBarrier = new GcBarrier();
        let [isStored, isMarked] = [true, false];
        const collect = async () => {
          const needed = await step(() => isMarked);
          await step();
          if (!needed) await gcBarrier.runIfUnused('v', () => step(() => (isStored = false)));
        };
        const use = async () => {
          await gcBarrier.use('v', () => step(() => (isMarked = true)));
          if (!(await step(() => isStored))) await step(() => (isStored = true));
        };
        await scheduler.waitFor(Promise.all([step(() => gcBarrier.runCollection(collect)), step(use)]));
        expect(isStored).toBe(true);
      }),
      { seed: 1, numRuns: 300 },
    ));
});

describe('purge', () => {
  test('a table is erased with all its versions and failed loads, and retained references are reported', async () => {
    const tenant = createTenant();
    const [first, second, other] = await Promise.all(
      ['SECRET 1', 'SECRET 2', 'other', 'SECRET never named'].map(tenant.loadRow),
    );
    const [count, copy] = [
      await tenant.deriveTable(second, 'SELECT count(*) AS n FROM t'),
      await tenant.deriveTable(first),
    ];
    for (const [name, version] of Object.entries({ in: first, other, count, copy }))
      await tenant.nameVersion(name, version);
    await tenant.nameVersion('in', second);
    await tenant.writeMarker(markerKeys.pushedVersion(second.digest));
    await tenant.store.put('tasks/1/outcome.json', 'SECRET cell');
    await tenant.storeRun('job', '1', [second], { ended: false });
    await expect(tenant.purge({ table: 'in' })).rejects.toThrow('The run of "job" reads these rows');

    tenant.live.jobs[0].ended = true;
    const planned = await tenant.purge({ table: 'in', dryRun: true });
    expect(await tenant.findKeysContaining('SECRET')).toHaveLength(5);
    expect(await tenant.purge({ table: 'in' })).toEqual(planned);
    expect(planned.remnants.map(({ why, job, table }) => `${why} ${job ?? table}`).sort()).toEqual([
      'derived copy',
      'derived count',
      'read job',
    ]);
    expect(await tenant.findKeysContaining('SECRET')).toEqual([keys.table(copy.digest)]);
    await tenant.purge({ table: 'copy' });
    expect([await tenant.findKeysContaining('SECRET'), await tenant.hasVersions(other, count)]).toEqual([
      [],
      [true, true],
    ]);
  });

  test('a version that another table name references is kept', async () => {
    const tenant = createTenant();
    const version = await tenant.loadRow('a');
    for (const name of ['one', 'two']) await tenant.nameVersion(name, version);
    expect(await tenant.purge({ table: 'one' })).toMatchObject({
      versions: 0,
      remnants: [{ why: 'same', table: 'two' }],
    });
  });

  test("a job is erased with the intermediate tables of a kept output, and other jobs' data is kept", async () => {
    const tenant = createTenant();
    const [input, step, otherJobTable] = await Promise.all(['in', 'SECRET', 'theirs'].map(tenant.loadRow));
    const output = await tenant.deriveTable(step, 'SELECT length(text) AS n FROM t');
    await tenant.nameVersion('in', input);
    await tenant.nameVersion('out', output, 'job');
    await tenant.storeRun('job', '1', [input, output], { text: 'SECRET' });
    await tenant.storeRun('job-too', '1', [otherJobTable], { ended: false });
    const { remnants } = await tenant.purge({ job: 'job', keepOutputs: true });
    expect(remnants.map(({ why }) => why)).toEqual(['input', 'output', 'requested', 'reused']);
    expect([await tenant.findKeysContaining('SECRET'), await tenant.hasVersions(input, output, otherJobTable)]).toEqual(
      [[], [true, true, true]],
    );
    expect(await tenant.store.list('answers/')).toEqual(['answers/f/job-too/1.log']);
    expect((await tenant.purge({ job: 'job' })).tables).toEqual(['out']);
    expect(await tenant.hasVersions(input, output)).toEqual([true, false]);
  });
});
