import { expect, jest, test } from '@jest/globals';
import { FailureJournal } from './failure-journal.ts';

/** Each prompt is the reason with which its subtask fails, or `valid`. */
function createFixture() {
  const blobs = new Map();
  const store = { get: async (key) => blobs.get(key), put: async (key, data) => blobs.set(key, Buffer.from(data)) };
  const execute = jest.fn(async ({ messages: [{ content }] }) =>
    content === 'valid' ? { text: '' } : { failure: { reason: content, message: 'Cause.', detail: 'Response.' } },
  );
  const openJournal = (id = '1') => FailureJournal.open({ execute }, store, { job: 'job', id });
  return { store, execute, openJournal };
}

const runSubtask = (journal, content) => journal.execute({ kind: 'prompt', template: {}, messages: [{ content }] }, {});

test("a restarted manager replays a row's failure once, but runs a subtask that failed in an outage again", async () => {
  const { execute, openJournal } = createFixture();
  const first = await openJournal();
  const outcome = await runSubtask(first, 'Truncated');
  for (const content of ['valid', 'Timeout']) await runSubtask(first, content);
  await first.save();

  const second = await openJournal();
  execute.mockClear();
  expect(await runSubtask(second, 'Truncated')).toEqual(outcome);
  expect(execute).not.toHaveBeenCalled();
  for (const content of ['valid', 'Timeout', 'Truncated']) await runSubtask(second, content);
  expect(execute).toHaveBeenCalledTimes(3);
});

test('failures accumulate across restarts, and a new run has none', async () => {
  const { execute, openJournal } = createFixture();
  for (const content of ['Truncated', 'Refused']) {
    const journal = await openJournal();
    await runSubtask(journal, content);
    await journal.save();
  }
  const journal = await openJournal();
  for (const content of ['Truncated', 'Refused']) await runSubtask(journal, content);
  expect(execute).toHaveBeenCalledTimes(2);
  await runSubtask(await openJournal('2'), 'Truncated');
  expect(execute).toHaveBeenCalledTimes(3);
});

test('a rejected write does not prevent the manager from stopping', async () => {
  const { store, openJournal } = createFixture();
  store.put = () => Promise.reject(new Error('The store is full.'));
  const journal = await openJournal();
  await runSubtask(journal, 'Truncated');
  await expect(journal.save()).resolves.toBeUndefined();
});
