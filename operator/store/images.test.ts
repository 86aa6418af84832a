import { expect, test } from '@jest/globals';
import { createImage } from '../testing/documents.ts';
import { createTablesFixture } from '../testing/tables.ts';
import { collectGarbage, GcBarrier } from './garbage-collector.ts';
import { readImage } from './images.ts';
import { writeMarker } from './inventory.ts';
import { keyPrefixes, keys, markerKeys } from './keys.ts';
import { purgeFromStore } from './purge.ts';

const DAY_MS = 86_400_000;
const { store, tables, load, readAllRows } = createTablesFixture();
const gcBarrier = new GcBarrier();
const getLiveReferences = () => ({ tables: [], jobs: [], keyPrefixes: [] });
const files = { 'a.png': createImage(8, 8), 'b.png': createImage(8, 8, 'png', 'blue') };
const loadScans = () => load(files, { format: { images: true } });
const listImages = () => store.list(keyPrefixes.images);
const purge = (table) => purgeFromStore(store, gcBarrier, getLiveReferences, { table });
const collectOnDay = (day) => collectGarbage(store, gcBarrier, getLiveReferences, {}, day * DAY_MS);

test('an image survives a purge for as long as a derived table refers to it, at any depth', async () => {
  const scans = await loadScans();
  const [first] = await readAllRows(scans);
  const derived = await tables.query(`SELECT {pages: list(image)} AS bundle FROM t WHERE file = 'a.png'`, { t: scans });
  await writeMarker(store, markerKeys.tableName('scans', scans.digest));
  await writeMarker(store, markerKeys.tableName('derived', derived.digest));

  expect((await purge('scans')).remnants).toEqual([{ why: 'derived', table: 'derived' }]);
  for (const day of [0, 2, 4]) await collectOnDay(day);
  expect(await listImages()).toEqual([keys.image(first.image.digest)]);
  await purge('derived');
  expect([...(await listImages()), ...(await store.list(keyPrefixes.tables))]).toEqual([]);
});

test('images expire with their last version, and one without any index after a day', async () => {
  await loadScans();
  await collectOnDay(10);
  await store.put(keys.image('0'.repeat(64)), 'orphan');
  expect(await listImages()).toHaveLength(3);
  await collectOnDay(11);
  expect(await listImages()).toEqual([keys.image('0'.repeat(64))]);
  await collectOnDay(12);
  expect(await listImages()).toEqual([]);
});

test('a damaged image is never returned, and loading again repairs it', async () => {
  const [{ image }] = await readAllRows(loadScans());
  await store.put(keys.image(image.digest), 'damaged');
  await expect(readImage(store, image.digest)).rejects.toMatchObject({ reason: 'ImageLost' });
  await loadScans();
  expect(await readImage(store, image.digest)).toEqual(files['a.png']);
});
