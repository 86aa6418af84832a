import * as fs from 'node:fs';
import { join } from 'node:path';
import { describe, expect, jest, test } from '@jest/globals';
import * as fc from 'fast-check';
import { keys } from '../../store/keys.ts';
import { createLocalFixture, createNumberedRows, createOutputSpec } from '../../testing/local-fixture.ts';
import { RetryingWriter } from '../retrying-writer.ts';
import { computeRequestKey, KeyIndex } from './keys.ts';
import { CachePartitionLog } from './response-cache.ts';

const createOutput = (text) => ({ text, tokens: { input: 1, output: 2, cached: 0 } });
const acceptAll = () => true;

async function openLog({ store, dir }, job = 'job') {
  const writer = new RetryingWriter(() => {}, AbortSignal.abort());
  const log = new CachePartitionLog({ store, scratchDirectory: dir, job, writer }, 'f');
  await log.load();
  return log;
}

test('responses are committed and found while the scratch file is full, and after it has space again', async () => {
  const { store, dir } = await createLocalFixture();
  let freeBytes = Infinity;
  jest.resetModules();
  jest.unstable_mockModule('node:fs', () => ({
    ...fs,
    writeSync(descriptor, data, offset, length, position) {
      if (!freeBytes) throw Object.assign(new Error('injected'), { code: 'ENOSPC' });
      const writtenBytes = fs.writeSync(descriptor, data, offset, Math.min(length, freeBytes), position);
      freeBytes -= writtenBytes;
      return writtenBytes;
    },
  }));
  const mocked = await import('./response-cache.ts');
  jest.unstable_unmockModule('node:fs');
  const writer = new RetryingWriter(() => {}, AbortSignal.abort());
  const log = new mocked.CachePartitionLog({ store, scratchDirectory: dir, job: 'job', writer }, 'f');
  const [committed, remainingBytes] = [[], []];
  for (freeBytes of [Infinity, 10, 0, 70, Infinity]) {
    const text = `response ${committed.length}`;
    committed.push(text);
    await log.commit(computeRequestKey(text), createOutput(text));
    remainingBytes.push(freeBytes);
    expect(committed.map((expected) => log.find(computeRequestKey(expected), acceptAll)?.text)).toEqual(committed);
  }
  expect(remainingBytes).toEqual([Infinity, 0, 0, 0, Infinity]);
  expect([(await store.list('answers/')).length, writer.uncommittedResponseCount]).toEqual([5, 0]);
  log.close();
});

test('a segment truncated at any byte returns exactly its complete entries', async () => {
  const fixture = await createLocalFixture();
  const texts = ['é\n"', 'second', '𝄞'];
  const log = await openLog(fixture);
  await Promise.all(texts.map((text) => log.commit(computeRequestKey(text), createOutput(text))));
  const [key] = await fixture.store.list('answers/');
  const segment = await fixture.store.get(key);

  for (let length = 0; length <= segment.length; length++) {
    const truncated = segment.subarray(0, length);
    const reopened = await openLog({
      dir: fixture.dir,
      store: { list: async () => [key], get: async () => truncated },
    });
    const lines = Math.max(0, truncated.filter((byte) => byte === 10).length - 1);
    expect(texts.flatMap((text) => reopened.find(computeRequestKey(text), acceptAll)?.text ?? [])).toEqual(
      texts.slice(0, lines),
    );
    reopened.close();
  }
});

test('slow commits are merged into few blobs, which another job reads completely', async () => {
  const fixture = await createLocalFixture();
  const log = await openLog(fixture);
  const texts = Array.from({ length: 70 }, (_, i) => `${i}`.repeat(i * 40 + 1));
  for (const text of texts) await log.commit(computeRequestKey(text), createOutput(text));
  expect((await fixture.store.list('answers/')).length).toBeLessThan(10);
  const other = await openLog(fixture, 'other');
  expect(texts.map((text) => other.find(computeRequestKey(text), acceptAll))).toEqual(texts.map(createOutput));
});

test('a later format is rejected, not read as an empty log', async () => {
  const fixture = await createLocalFixture();
  await fixture.store.put('answers/f/job/x.log', 'apwa-answers 2\n');
  await expect(openLog(fixture)).rejects.toThrow('Upgrade apwa');
});

test('the index agrees with a Map, also as it grows', async () => {
  const property = fc.property(fc.array(fc.nat(1500), { maxLength: 3000, size: 'max' }), (numbers) => {
    const [index, counter, expected] = [new KeyIndex(), new KeyIndex(), new Map()];
    const countDifferences = numbers.map((n, i) => {
      index.add(computeRequestKey(n), i);
      expected.set(n, [...(expected.get(n) ?? []), i]);
      return counter.increment(computeRequestKey(n)) - expected.get(n).length;
    });
    expect(countDifferences).toEqual(numbers.map(() => -1));
    expect([...expected.keys()].map((n) => index.get(computeRequestKey(n)).sort((a, b) => a - b))).toEqual([
      ...expected.values(),
    ]);
    expect(index.get(computeRequestKey('absent'))).toEqual([]);
  });
  await fc.assert(property, { seed: 1, numRuns: 10 });
});

test('a changed byte anywhere in a segment never changes a response, and loses at most two', async () => {
  const fixture = await createLocalFixture();
  const texts = ['first', 'é\n"', 'third', 'fourth'];
  const log = await openLog(fixture);
  await Promise.all(texts.map((text) => log.commit(computeRequestKey(text), createOutput(text))));
  const [key] = await fixture.store.list('answers/');
  const original = await fixture.store.get(key);

  for (let offset = 0; offset < original.length; offset++) {
    for (const byte of [original[offset] ^ 1, original[offset] ^ 3, 0, 10]) {
      const store = { list: async () => [key], get: async () => Buffer.from(original).fill(byte, offset, offset + 1) };
      const reopened = await openLog({ dir: fixture.dir, store });
      const foundTexts = texts.filter((text) => reopened.find(computeRequestKey(text), acceptAll));
      expect(foundTexts.map((text) => reopened.find(computeRequestKey(text), acceptAll))).toEqual(
        foundTexts.map(createOutput),
      );
      expect(foundTexts.length).toBeGreaterThanOrEqual(texts.length - (original[offset] === 10 ? 2 : 1));
      reopened.close();
    }
  }
});

test('an entry without a checksum is used if it is well formed', async () => {
  const fixture = await createLocalFixture();
  const [intact, damaged] = [computeRequestKey(1), computeRequestKey(2)];
  await fixture.store.put('answers/f/job/x.log', `apwa-answers 1\n${damaged} ["b",1,2,0}\n${intact} ["a",1,2,0]\n`);
  const log = await openLog(fixture);
  expect([log.find(intact, acceptAll), log.find(damaged, acceptAll)]).toEqual([createOutput('a'), undefined]);
});

test('a commit that resolves after close is stored, and writes to no descriptor', async () => {
  const fixture = await createLocalFixture();
  const log = await openLog(fixture);
  const committed = log.commit(computeRequestKey('late'), createOutput('late'));
  log.close();
  // The lowest free descriptor is the one that was just closed.
  const reused = fs.openSync(join(fixture.dir, 'unrelated'), 'w');
  await committed;
  expect(fs.fstatSync(reused).size).toBe(0);
  fs.closeSync(reused);
  expect((await openLog(fixture)).find(computeRequestKey('late'), acceptAll)).toEqual(createOutput('late'));
});

test('large responses are committed in bounded segments', async () => {
  const fixture = await createLocalFixture();
  const log = await openLog(fixture);
  const texts = ['a', 'b', 'c', 'd', 'e'].map((letter) => letter.repeat(2 ** 20));
  await Promise.all(texts.map((text) => log.commit(computeRequestKey(text), createOutput(text))));
  await log.waitUntilFlushed();
  expect((await fixture.store.list('answers/')).filter((key) => key.endsWith('.log'))).toHaveLength(3);
  const other = await openLog(fixture);
  for (const text of texts) await other.storedSegments.loadEntries(computeRequestKey(text));
  expect(texts.every((text) => other.find(computeRequestKey(text), acceptAll).text === text)).toBe(true);
});

test('requests are held while over 16 MiB of responses await their commit', async () => {
  const { store, dir } = await createLocalFixture();
  const onRecovery = jest.fn();
  const writer = new RetryingWriter(onRecovery, new AbortController().signal);
  const log = new CachePartitionLog({ store, scratchDirectory: dir, job: 'job', writer }, 'partition');
  const response = { text: 'x'.repeat(2 ** 20), tokens: { input: 1, output: 1, cached: 0 } };
  const isBehind = Array.from({ length: 20 }, (_, index) => {
    void log.commit(`${index}`.padStart(32, '0'), response);
    return writer.isBehind;
  });
  expect(isBehind.indexOf(true)).toBe(15);
  await log.waitUntilFlushed();
  log.close();
  expect(writer.isBehind).toBe(false);
  expect(onRecovery).toHaveBeenCalled();
});

describe('finished steps', () => {
  const rows = createNumberedRows(6).map((row, i) => ({ ...row, part: i % 2 }));
  const note = { prompt: '{{ text }}', output: createOutputSpec({ note: { type: 'string' } }) };
  const combine = { prompt: '{% for row in rows %}{{ row.note }}{% endfor %}' };
  const createJob = (changes = {}, templates = {}) => ({
    wholeSteps: true,
    data: { rows },
    templates: { note, combine, ...templates },
    steps: [
      { name: 'notes', template: 'note', forEach: 'rows' },
      { name: 'parts', template: 'combine', forEach: 'notes', groupBy: ['part'], failedInputs: 'Skip' },
      { name: 'count', sql: 'SELECT count(*) AS n FROM parts' },
    ],
    outputs: [{ name: 'out', from: 'parts', contract: { rows: 2 } }],
    ...changes,
  });

  /** Runs twice, and erases the response cache in between, so the second run requests every step that it does not restore. */
  async function runTwice(first, second, between = async () => {}, options = {}) {
    const { run, store, sim } = await createLocalFixture(options);
    const before = await run(first);
    await store.erase('answers/');
    await between(store, before);
    sim.reset();
    return { before, after: await run(second), requestCount: sim.stats().requests };
  }

  test('a run with nothing changed restores its steps, counts them as reused, and still checks its contracts', async () => {
    const { before, after, requestCount } = await runTwice(
      createJob(),
      createJob({ outputs: [{ name: 'out', from: 'parts', contract: { rows: 3 } }] }),
    );
    expect([requestCount, after.steps, after.reason]).toEqual([0, before.steps, 'ContractViolated']);
    expect(after.progress).toMatchObject({ total: 8, succeeded: 8, reused: 8, pending: 0 });
  });

  test.each([
    ['a cell', createJob({ data: { rows: rows.with(0, { ...rows[0], text: 'new' }) } })],
    ['a parameter', createJob({ model: { parameters: { temperature: 1 } } })],
    ['the revision', createJob({}, { note: { ...note, cache: { revision: '2' } } })],
    [
      'an assertion',
      createJob({}, { note: { ...note, output: { ...note.output, assertions: [{ that: 'text', message: 'No.' }] } } }),
    ],
    ['a later step', createJob({}, { combine: { prompt: `Say: ${combine.prompt}` } })],
  ])('the steps run again if %s has changed', async (_change, second) => {
    expect((await runTwice(createJob(), second)).requestCount).toBe(8);
  });

  test('they run again if a prompt reads the clock, a row had failed, or a table is gone', async () => {
    const dated = createJob({}, { note: { ...note, prompt: '{{ text }} {{ "now" | date: "%Y" }}' } });
    expect((await runTwice(dated, dated)).requestCount).toBe(8);
    const failOnce = { rules: [{ contains: '<3>', action: 'refuse', times: 1 }] };
    expect((await runTwice(createJob({ tolerateFailures: 1 }), createJob(), undefined, failOnce)).requestCount).toBe(8);
    const purge = (store, { steps }) => store.delete(keys.table(steps.notes.table.digest));
    expect((await runTwice(createJob(), createJob(), purge)).requestCount).toBe(8);
  });

  test('a sample neither stores nor restores a finished step', async () => {
    expect((await runTwice(createJob({ sample: 2 }), createJob())).requestCount).toBe(8);
    expect((await runTwice(createJob(), createJob({ sample: 2 }))).after.steps.notes.table.rows).toBe(2);
  });
});
