import { execFileSync } from 'node:child_process';
import { mkdirSync, readdirSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, test } from '@jest/globals';
import { collectGarbage, GcBarrier } from '../../operator/store/garbage-collector.ts';
import { readInventory } from '../../operator/store/inventory.ts';
import { keys } from '../../operator/store/keys.ts';
import { readJson } from '../../operator/store/record.ts';
import { createLocalFixture } from '../../operator/testing/local-fixture.ts';
import { createStoredRun, ROWS } from './runs.ts';

const archives = readdirSync(import.meta.dirname).filter((name) => name.endsWith('.tar.gz'));

describe.each(archives)('the store in %s', (archive) => {
  async function open() {
    const bench = await createLocalFixture();
    mkdirSync(join(bench.dir, '.apwa'), { recursive: true });
    execFileSync('tar', ['-xzf', join(import.meta.dirname, archive), '-C', join(bench.dir, '.apwa')]);
    return bench;
  }

  test('every table has the digest that its rows get today, and a lost one is rebuilt from its lineage', async () => {
    const { store, tables, read } = await open();
    const { versions } = await readInventory(store);
    const derived = (await readJson(store, 'objects/DataTable/derived.json')).status;
    await store.delete(keys.table(derived.digest));
    expect(await read(derived)).toEqual([{ id: '007' }]);
    expect(versions.length).toBeGreaterThan(4);
    for (const digest of versions)
      expect((await tables.query('SELECT * FROM t', { t: await tables.getStoredVersion(digest) })).digest).toBe(digest);
    expect((await tables.loadRows(ROWS)).digest).toBe(
      (await readJson(store, 'objects/DataTable/rows.json')).status.digest,
    );
  });

  test.each([
    ['steps', 'its answers and ledger'],
    ['agent', 'its answers and ledger'],
    ['planned', 'its journal'],
    ['planned', 'the stored plan'],
    ['graph_chain', 'its checkpoint'],
  ])('the run of %s gets its result from %s, with no call', async (job, from) => {
    const { store, tables, dir } = await open();
    const { id } = (await readInventory(store)).runs.find((run) => run.job === job);
    const [spec, stored] = await Promise.all(
      ['spec', 'result'].map((file) => readJson(store, keys.run(job, id, file))),
    );
    const asked = [];
    const executor = {
      execute: async (subtask) => (asked.push(subtask), { failure: { reason: 'Asked', message: '' } }),
    };
    const fresh = from === 'the stored plan';
    await store.erase(keys.finishedSteps(job));
    const run = await createStoredRun({ ...spec, id: fresh ? 'next' : id }, { store, tables, scratch: dir, executor });
    const result = await run.execute();
    expect(asked).toEqual([]);
    expect(result).toMatchObject({ succeeded: true, outputs: stored.outputs });
    expect(result.optimization?.candidate).toEqual(stored.optimization?.candidate);
    expect(result.progress.usage.calls).toBe(fresh ? 0 : stored.progress.usage.calls);
  });

  test('finished steps of an earlier revision are rebuilt from cached responses, and the new record is reused', async () => {
    const { store, tables, dir } = await open();
    const { id } = (await readInventory(store)).runs.find((run) => run.job === 'steps');
    const [spec, stored] = await Promise.all(
      ['spec', 'result'].map((file) => readJson(store, keys.run('steps', id, file))),
    );
    const requests = [];
    const executor = {
      execute: async (subtask) => (requests.push(subtask), { failure: { reason: 'Asked', message: '' } }),
    };
    const executeRun = async () => (await createStoredRun(spec, { store, tables, scratch: dir, executor })).execute();
    const listIdentities = async () => Object.keys((await readJson(store, keys.finishedSteps('steps'))).steps);
    const releasedIdentities = await listIdentities();
    expect(releasedIdentities).not.toEqual([]);

    expect(await executeRun()).toMatchObject({ succeeded: true, outputs: stored.outputs });
    const identities = await listIdentities();
    expect(identities).toHaveLength(releasedIdentities.length);
    expect(identities.filter((identity) => releasedIdentities.includes(identity))).toEqual([]);

    await store.erase('answers/');
    expect(await executeRun()).toMatchObject({ succeeded: true, outputs: stored.outputs });
    expect(requests).toEqual([]);
  });

  test('the CLI reads its objects, results, journal, transcripts and first failures', async () => {
    const { apwa } = await open();
    const commands = [
      'table get rows',
      'job results local',
      'job logs planned',
      'job transcripts agent',
      'job errors stopped',
    ];
    const said = await Promise.all(commands.map((command) => apwa([...command.split(' '), '--state', '.apwa'])));
    const [rows, results, logs, transcripts, errors] = said.map(({ stdout, stderr }) => stdout || stderr);
    expect(rows.trim().split('\n').map(JSON.parse)).toEqual(ROWS);
    expect(results).toBe('{"id":"007"}\n');
    expect(logs).toMatch(/Round 1[^]*stage_dataset_subtask/);
    expect(transcripts).toMatch(/leader prompt: row <8>[^]*Succeeded/);
    expect(JSON.parse(errors)).toMatchObject({ id: '008', _error: { reason: 'Refused' } });
  });

  test("a graph's purge erases its questions, checkpoint and answers, and nothing of the jobs", async () => {
    const { apwa, store } = await open();
    const before = await store.list('');
    const answers = (await store.list('answers/')).filter((key) => key.includes('graph_chain'));
    expect((await apwa(['graph', 'purge', 'chain', '--state', '.apwa'])).stdout).toContain('1 table version, 1 run');
    const others = (all) => all.filter((key) => !/^tables|graph_chain/.test(key));
    const after = await store.list('');
    expect([answers.length > 0, after.filter((key) => key.includes('graph_chain'))]).toEqual([true, []]);
    expect(others(after)).toEqual(others(before));
  });

  test('retention goes on from its notes and clocks', async () => {
    const { store } = await open();
    const { names } = await readInventory(store);
    const old = names.find(({ time }) => time === Math.min(...names.map((name) => name.time)));
    const nothing = () => ({ tables: [], jobs: [], keyPrefixes: [] });
    expect(
      await collectGarbage(store, new GcBarrier(), nothing, { oldVersionDays: 1 }, old.time + 2 * 86_400_000),
    ).toContain(old.key);
  });
});
