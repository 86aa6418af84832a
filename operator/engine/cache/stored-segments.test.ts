import { expect, test } from '@jest/globals';
import { ApwaError } from '../../api/errors.ts';
import { GcBarrier } from '../../store/garbage-collector.ts';
import { keys } from '../../store/keys.ts';
import { purgeFromStore } from '../../store/purge.ts';
import { createLocalFixture, createNumberedRows } from '../../testing/local-fixture.ts';
import { RetryingWriter } from '../retrying-writer.ts';
import { computeRequestKey } from './keys.ts';
import { CachePartitionLog } from './response-cache.ts';
import { extractLines, HEADER } from './segment.ts';

const SEGMENT_COUNT = 20;
const ENTRIES_PER_SEGMENT = 50;
const createRange = (length, start = 0) => Array.from({ length }, (_, index) => start + index);
const ALL_IDS = createRange(SEGMENT_COUNT * ENTRIES_PER_SEGMENT);
const getText = (id) => `response ${id} `.padEnd(2000, 'x');
const getSegmentKey = (ordinal) => keys.cacheSegment('f', 'old', `${100 + ordinal}`);
const formatSegment = (ids, getEntryText = getText) =>
  HEADER + ids.map((id) => `${computeRequestKey(id)} ${JSON.stringify([getEntryText(id), 1, 2, 0])}\n`).join('');

/** Segments as release 0.1.0 wrote them, with no checksum and no index. */
async function createReleasedStore() {
  const fixture = await createLocalFixture();
  for (const ordinal of createRange(SEGMENT_COUNT)) {
    const ids = createRange(ENTRIES_PER_SEGMENT, ordinal * ENTRIES_PER_SEGMENT);
    await fixture.store.put(getSegmentKey(ordinal), formatSegment(ids));
  }
  return { ...fixture, storedBytes: await fixture.store.sumSizes('answers/') };
}

async function createIndexedStore() {
  const fixture = await createReleasedStore();
  await openLog(fixture);
  return fixture;
}

async function openLog({ store, dir }) {
  const reads = { count: 0, bytes: 0, failuresLeft: 0 };
  const countingStore = {
    list: (prefix) => store.list(prefix),
    put: (key, data) => store.put(key, data),
    delete: (key) => store.delete(key),
    async get(key, range) {
      if (reads.failuresLeft-- > 0) throw new ApwaError('StoreUnavailable', 'Injected.');
      const data = await store.get(key, range);
      reads.count++;
      reads.bytes += data?.length ?? 0;
      return data;
    },
  };
  const writer = new RetryingWriter(() => {}, new AbortController().signal);
  const log = new CachePartitionLog({ store: countingStore, scratchDirectory: dir, job: 'job', writer }, 'f');
  await log.load();
  async function findText(id) {
    const key = computeRequestKey(id);
    for (let loading; (loading = log.storedSegments.loadEntries(key));) await loading;
    return log.find(key, () => true)?.text;
  }
  const listMisses = async (ids) => {
    const texts = await Promise.all(ids.map(findText));
    return ids.filter((id, index) => texts[index] !== getText(id));
  };
  return { log, reads, findText, listMisses };
}

test('a released store is read in full once, and after that ten lookups read only the indexes and their entries', async () => {
  const fixture = await createReleasedStore();
  const ids = createRange(10).map((index) => index * 99);
  const first = await openLog(fixture);
  expect([await first.listMisses(ids), first.reads.bytes]).toEqual([[], fixture.storedBytes]);

  const second = await openLog(fixture);
  expect([await second.listMisses([...ids, -1]), second.log.size]).toEqual([[-1], ALL_IDS.length]);
  expect(second.reads.count).toBe(SEGMENT_COUNT + ids.length);
  expect(second.reads.bytes).toBeLessThan(fixture.storedBytes / 50);
  expect(second.log.storedSegments.loadEntries(computeRequestKey(ids[1]))).toBeUndefined();
});

test.each([
  ['in commit order', ALL_IDS, 3 * SEGMENT_COUNT],
  ['out of order', ALL_IDS.map((id) => (id * 337) % ALL_IDS.length), 2 * SEGMENT_COUNT + 270],
])('a job that needs every entry %s finds them all, with few reads', async (_order, ids, maxReadCount) => {
  const { findText, reads } = await openLog(await createIndexedStore());
  for (const id of ids) expect(await findText(id)).toBe(getText(id));
  expect(reads.count).toBeLessThanOrEqual(maxReadCount);
});

test('a writer indexes its own segments', async () => {
  const fixture = await createLocalFixture();
  const { log } = await openLog(fixture);
  const tokens = { input: 1, output: 2, cached: 0 };
  await Promise.all(createRange(1500).map((id) => log.commit(computeRequestKey(id), { text: getText(id), tokens })));
  await log.waitUntilFlushed();
  const { listMisses, reads } = await openLog(fixture);
  expect(await listMisses([0, 1499])).toEqual([]);
  expect(reads.bytes).toBeLessThan(30_000);
});

test('the first commit wins, whether its segment or a later one has an index', async () => {
  const fixture = await createIndexedStore();
  await fixture.store.put(
    getSegmentKey(SEGMENT_COUNT),
    formatSegment([0], () => 'later'),
  );
  await fixture.store.put(
    keys.cacheSegment('f', 'old', '099'),
    formatSegment([1], () => 'earlier'),
  );
  const { findText } = await openLog(fixture);
  expect([await findText(0), await findText(1)]).toEqual([getText(0), 'earlier']);
});

test('a damaged index is rebuilt and loses no response', async () => {
  const fixture = await createIndexedStore();
  const key = keys.segmentIndex(getSegmentKey(0));
  const index = await fixture.store.get(key);
  expect(extractLines(index)).toHaveLength(0);
  for (const damaged of [index.subarray(0, 200), Buffer.from(index).fill('A', 100, 110), '']) {
    await fixture.store.put(key, damaged);
    expect(await (await openLog(fixture)).listMisses(createRange(ENTRIES_PER_SEGMENT))).toEqual([]);
    expect(await fixture.store.get(key)).toEqual(index);
  }
});

test.each([
  ['truncated', (segment) => segment.slice(0, -10), [49]],
  ['shifted', (segment) => segment.replace(getText(3), '"'), [3]],
])('a segment that is %s after its indexing loses only the damaged entry', async (_damage, damage, expectedMisses) => {
  const fixture = await createIndexedStore();
  await fixture.store.put(getSegmentKey(0), damage(formatSegment(createRange(ENTRIES_PER_SEGMENT))));
  expect(await (await openLog(fixture)).listMisses([2, 3, 4, 48, 49])).toEqual(expectedMisses);
});

test('entries are found after their writer has merged their segment, and after a failed read', async () => {
  const fixture = await createIndexedStore();
  const { listMisses, reads } = await openLog(fixture);
  await fixture.store.put(getSegmentKey(SEGMENT_COUNT), formatSegment(createRange(2 * ENTRIES_PER_SEGMENT)));
  for (const ordinal of [0, 1, 2]) await fixture.store.delete(getSegmentKey(ordinal));
  reads.failuresLeft = 1;
  expect(await listMisses([0, 1, 50, 100, 150])).toEqual([100]);
});

test("a purge of the segments' job erases the indexes that another job built", async () => {
  const { store } = await createIndexedStore();
  expect(await store.list('answers/')).toHaveLength(2 * SEGMENT_COUNT);
  await purgeFromStore(store, new GcBarrier(), () => ({ tables: [], jobs: [], keyPrefixes: [] }), { job: 'old' });
  expect(await store.list('answers/')).toEqual([]);
});

test('a second run reuses every response through the indexes', async () => {
  const { run, sim, store } = await createLocalFixture();
  const job = {
    data: { rows: createNumberedRows(400) },
    templates: { note: { prompt: '{{ text }}' } },
    steps: [{ name: 'notes', template: 'note', forEach: 'rows' }],
    outputs: [{ name: 'out', from: 'notes' }],
  };
  const first = await run(job);
  // Commit timing decides the segments' sizes, so they are joined into one that is large enough for an index.
  const segmentKeys = (await store.list('answers/')).filter((key) => key.endsWith('.log'));
  const segments = await Promise.all(segmentKeys.map(async (key) => extractLines(await store.get(key))));
  await store.erase('answers/');
  await store.put(segmentKeys[0], HEADER + segments.join(''));
  await run(job);
  expect(await store.has(keys.segmentIndex(segmentKeys[0]))).toBe(true);
  expect([(await run(job)).outputs, sim.stats().requests]).toEqual([first.outputs, 400]);
});
