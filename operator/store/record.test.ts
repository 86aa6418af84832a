import { expect, test } from '@jest/globals';
import { createTablesFixture } from '../testing/tables.ts';
import { keys } from './keys.ts';
import { ensureRecord, ignoreDamage, readRecord, serializeRecord } from './record.ts';
import { readLedger, writeLedger } from './run-records.ts';

const { store } = createTablesFixture();
const LEDGER = {
  version: 1,
  usage: { calls: 3, inputTokens: 900, outputTokens: 90, cost: 0.5 },
  unconfirmed: { tokens: 10, cost: 0.25 },
  subtasks: 3,
};
const readBytes = (data, key = 'record.json') => readRecord({ get: async () => data, locate: () => key }, key);

test('no flipped bit changes a value of a record, and no truncation is accepted', async () => {
  const record = { ...LEDGER, text: 'Grüße' };
  const original = Buffer.from(serializeRecord(record));
  expect(await readBytes(original)).toEqual(record);
  for (let offset = 0; offset < original.length; offset++) {
    await expect(readBytes(original.subarray(0, offset))).rejects.toThrow('record.json is damaged');
    for (let bit = 0; bit < 8; bit++) {
      const data = Buffer.from(original).fill(original[offset] ^ (1 << bit), offset, offset + 1);
      expect((await ignoreDamage(readBytes(data))) ?? record).toMatchObject(record);
    }
  }
});

test('a record without a checksum must have the members that its readers use', async () => {
  const key = keys.run('job', '1', 'ledger');
  const text = JSON.stringify(LEDGER);
  expect(await readBytes(Buffer.from(text), key)).toEqual(LEDGER);
  for (const damaged of ['null', '[]', '{}', text.replace('inputTokens', 'inputTokenz'), text.replace('900', '-90')])
    await expect(readBytes(Buffer.from(damaged), key)).rejects.toMatchObject({ reason: 'RecordDamaged' });
});

test('ensureRecord keeps an intact record and replaces a damaged one', async () => {
  for (const value of ['first', 'second']) await ensureRecord(store, 'task.json', { version: 1, value });
  expect((await readRecord(store, 'task.json')).value).toBe('first');
  await store.put('task.json', '{');
  await ensureRecord(store, 'task.json', { version: 1, value: 'third' });
  expect((await readRecord(store, 'task.json')).value).toBe('third');
});

test('a ledger survives the loss of either copy, and never reads as zero spend when both are damaged', async () => {
  const copies = ['ledger', 'ledger-copy'].map((file) => keys.run('job', '1', file));
  expect(await readLedger(store, 'job', '1')).toBeUndefined();
  for (const damage of [(key) => store.delete(key), (key) => store.put(key, '')]) {
    for (const [damagedKey, otherKey] of [copies, copies.toReversed()]) {
      await writeLedger(store, 'job', '1', LEDGER);
      await damage(damagedKey);
      expect(await readLedger(store, 'job', '1')).toEqual(LEDGER);
      await store.put(otherKey, '{"version":1}');
      await expect(readLedger(store, 'job', '1')).rejects.toThrow(/ledger(-copy)?\.json is damaged.*spec\.runId/);
    }
  }
});
