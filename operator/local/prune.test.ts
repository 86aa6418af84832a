import { expect, test } from '@jest/globals';
import { createTablesFixture } from '../testing/tables.ts';
import { PinningStore } from './prune.ts';

const { createDirectory } = createTablesFixture();

test("a state directory's store reads only the requested range", async () => {
  const store = new PinningStore(createDirectory(), createDirectory());
  await store.put('segment', '0123456789');
  expect((await store.get('segment', { start: 2, end: 4 })).toString()).toBe('234');
});
