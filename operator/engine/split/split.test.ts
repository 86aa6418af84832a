import { describe, expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import { createLocalFixture } from '../../testing/local-fixture.ts';
import { cutText } from './cut.ts';
import { RowSplitter } from './row-splitter.ts';

const COLUMNS = [
  { name: 'id', type: 'BIGINT' },
  { name: 'text', type: 'VARCHAR' },
];
const HEADINGS = [
  { name: 'act', pattern: '^ACT ([IVX]+)$' },
  { name: 'scene', pattern: '^SCENE [IVX]+' },
];
const PLAY = 'Title\nACT I\n\nSCENE I\none\nSCENE II\ntwo\nACT II\nchorus\nSCENE I\nthree\n';

const splitText = (text, split) => [
  ...new RowSplitter({ column: 'text', ...split }, COLUMNS).splitRow({ id: 7, text }),
];
const listTexts = (text, split) => splitText(text, split).map((row) => row.text);

const arbitraryText = fc
  .array(
    fc.oneof(
      fc.constantFrom('\n', '\r\n', '\n\n', ' ', '. ', '。', '\nACT I\n', '\nSCENE V', '👨‍👩‍👧‍👦', 'é', '\uFFFD'),
      fc.string({ unit: 'binary' }),
    ),
    { maxLength: 60 },
  )
  .map((parts) => parts.join(''));

describe('headings', () => {
  test.each(['\n', '\r\n'])('an outer heading resets the inner ones, with %j line ends', (lineEnd) => {
    const rows = splitText(PLAY.replaceAll('\n', lineEnd), { headings: HEADINGS });
    expect(rows.map(({ id, act, scene, chunk, text }) => [id, act, scene, chunk, text.replaceAll('\r', '')])).toEqual([
      [7, null, null, 0, 'Title\n'],
      [7, 'I', 'SCENE I', 1, 'ACT I\n\nSCENE I\none\n'],
      [7, 'I', 'SCENE II', 2, 'SCENE II\ntwo\n'],
      [7, 'II', null, 3, 'ACT II\nchorus\n'],
      [7, 'II', 'SCENE I', 4, 'SCENE I\nthree\n'],
    ]);
  });

  test('a heading with no body keeps its row, and one line can set two headings', () => {
    const headings = [
      { name: 'chapter', pattern: '^Chapter (\\d)' },
      { name: 'part', pattern: 'Part (\\d)$' },
    ];
    const rows = splitText('\nChapter 1, Part 1\nChapter 1, Part 2\ntext\nChapter 2', { headings });
    expect(rows.map(({ chapter, part }) => [chapter, part])).toEqual([
      ['1', '1'],
      ['1', '2'],
      ['2', null],
    ]);
  });

  test.each([null, ''])('the cell %j keeps its row', (text) => {
    expect(splitText(text, { headings: HEADINGS, maxTokens: 4 })).toEqual([
      { id: 7, text, act: null, scene: null, chunk: 0 },
    ]);
  });

  test.each([
    [{ column: 'body', maxTokens: 9 }, /"body" does not exist.*text columns are: text/],
    [{ column: 'id', maxTokens: 9 }, /has the type BIGINT/],
    [{ headings: [{ name: 'ID', pattern: 'a' }] }, /two columns "ID"/],
    [{ headings: [{ name: 'act', pattern: '(?<=a)(' }] }, /heading "act" is not valid/],
  ])('%j is rejected', (split, message) => {
    expect(() => splitText('', split)).toThrow(message);
  });
});

describe('size', () => {
  test.each([
    ['a paragraph', 'One. Two.\n\nThree. Four is long.', ['One. Two.\n\n', 'Three. Four is long.']],
    ['a sentence, not a line', 'One two. Three\nfour five six.', ['One two. ', 'Three\nfour five six.']],
    ['a word', 'aaaa bbbb cccc dddd eeee ffff', ['aaaa bbbb cccc dddd ', 'eeee ffff']],
    ['a Chinese sentence', '一二三四。五六七八九。', ['一二三四。', '五六七八九。']],
    ['a grapheme', `${'a'.repeat(20)}🇫🇷`, ['a'.repeat(20), '🇫🇷']],
  ])('a cut falls after %s', (_, text, expected) => {
    expect(listTexts(text, { maxTokens: 6 })).toEqual(expected);
  });

  test('an overlap starts at a word, and does not cross a heading', () => {
    const text = 'ACT I\naaaa bbbb cccc dddd eeee\nACT II\nffff';
    expect(listTexts(text, { headings: HEADINGS, maxTokens: 6, overlapTokens: 2 })).toEqual([
      'ACT I\naaaa bbbb cccc ',
      'cccc dddd eeee\n',
      'ACT II\nffff',
    ]);
  });

  test('chunks fit maxTokens and concatenate to the text', async () => {
    const property = fc.property(arbitraryText, fc.integer({ min: 4, max: 40 }), (text, maxTokens) => {
      const texts = listTexts(text, { headings: HEADINGS, maxTokens });
      expect(texts.join('')).toBe(text);
      expect(texts.filter((chunk) => Buffer.byteLength(chunk) > maxTokens * 4 || !chunk.isWellFormed())).toEqual([]);
    });
    await fc.assert(property, { seed: 1, numRuns: 300 });
  });

  test('overlapping chunks fit maxBytes and cover the text in order', async () => {
    const property = fc.property(arbitraryText, fc.integer({ min: 8, max: 40 }), (text, overlapBytes) => {
      // Repeated text can align in several ways, so every possible end is tracked.
      let ends = [0];
      for (const chunk of cutText(text, 2 * overlapBytes, overlapBytes)) {
        expect(Buffer.byteLength(chunk) <= 2 * overlapBytes && chunk.isWellFormed()).toBe(true);
        const starts = ends.flatMap((end) =>
          Array.from({ length: Math.min(end, overlapBytes) + 1 }, (_, length) => end - length).filter(
            (start) => Buffer.byteLength(text.slice(start, end)) <= overlapBytes && text.startsWith(chunk, start),
          ),
        );
        ends = [...new Set(starts.map((start) => start + chunk.length))];
      }
      expect(ends).toContain(text.length);
    });
    await fc.assert(property, { seed: 1, numRuns: 200 });
  });
});

describe('in a job', () => {
  const split = { column: 'text', headings: HEADINGS };
  const templates = {
    note: { prompt: 'Note: {{ text }}' },
    first: { prompt: '{{ id | divided_by: id }}', retries: 0 },
    merge: { prompt: '{% for row in rows %}{{ row.chunk }}{% endfor %} of {{ id }}' },
  };

  test('a sample is drawn from the chunks of a table, and projects them all', async () => {
    const fixture = await createLocalFixture();
    const steps = [
      { name: 'chunks', forEach: 'plays', split },
      { name: 'notes', template: 'note', forEach: 'chunks' },
    ];
    const result = await fixture.run({ data: { plays: [{ id: 1, text: PLAY }] }, templates, steps, sample: 2 });
    expect([fixture.prompts().length, result.progress.projected.calls]).toEqual([2, 5]);
  });

  test.each(['Fail', 'Skip'])('it streams after a template step, with failedInputs: %s', async (failedInputs) => {
    const fixture = await createLocalFixture();
    const steps = [
      { name: 'first', template: 'first', forEach: 'plays' },
      { name: 'chunks', forEach: 'first', split, failedInputs },
      { name: 'merged', template: 'merge', forEach: 'chunks', groupBy: ['id'] },
    ];
    const plays = [PLAY, PLAY, 'short'].map((text, id) => ({ id, text }));
    const result = await fixture.run({ data: { plays }, templates, steps, tolerateFailures: 2 });
    const { table, errors } = result.steps.chunks;
    expect((await fixture.read(table)).map(({ id, chunk }) => [id, chunk].join('.')).join()).toBe(
      '1.0,1.1,1.2,1.3,1.4,2.0',
    );
    expect(errors?.rows).toBe(failedInputs === 'Fail' ? 1 : undefined);
    expect(fixture.prompts().filter((prompt) => prompt.includes(' of '))).toEqual(
      expect.arrayContaining(['01234 of 1', '0 of 2']),
    );
  });
});
