import { expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import { ReasoningStreamFilter, stripReasoning } from './reasoning.ts';

const REASONING = 'The caller is Alex Example on 555-0100, so I replace both.';
const OUTPUT = 'call [NAME] on [PHONE]';
const createPrompt = (row = 'call Alex') => [{ role: 'user', content: `Process this text: ${row}` }];

const RESPONSES = [
  `<think>\n${REASONING}\n</think>\n\n${OUTPUT}`,
  `\n <THINK>${REASONING}</THINK> ${OUTPUT}`,
  `${REASONING}\n</think>\n\n${OUTPUT}`,
  `${REASONING}</think>${OUTPUT}`,
  `</think>${OUTPUT}`,
  `<think>first</think>\n<think>${REASONING}</think>${OUTPUT}`,
  `<think>No <reasoning> or </thought> tags. ${REASONING}</think>${OUTPUT}`,
  `I will not write <think> here. ${REASONING}\n</think>\n\n${OUTPUT}`,
  `<think>I end with \`</think>\`. ${REASONING}</think>${OUTPUT}`,
  `<thinking>${REASONING}</thinking>\n${OUTPUT}`,
  `<thought>${REASONING}</thought>${OUTPUT}`,
  `<reasoning>${REASONING}</reasoning>${OUTPUT}`,
  `<seed:think>${REASONING}</seed:think>${OUTPUT}`,
  `[THINK]${REASONING}[/THINK]${OUTPUT}`,
  `◁think▷${REASONING}◁/think▷${OUTPUT}`,
  `<|channel>thought\n${REASONING}<channel|>${OUTPUT}`,
  `<|START_THINKING|>${REASONING}<|END_THINKING|><|START_RESPONSE|>${OUTPUT}<|END_RESPONSE|>`,
  `<|begin_of_thought|>${REASONING}<|end_of_thought|>\n\n<|begin_of_solution|>\n\n${OUTPUT}<|end_of_solution|>`,
  `Here is my thought process:\n${REASONING}\nHere is my response:\n${OUTPUT}`,
  `<|channel|>analysis<|message|>${REASONING}<|end|><|start|>assistant<|channel|>final<|message|>${OUTPUT}<|return|>`,
  `<|channel|>analysis<|message|>${REASONING}<|end|><|channel|>final <|constrain|>json<|message|>${OUTPUT}`,
  `analysis${REASONING}assistantfinal${OUTPUT}`,
];

test.each(RESPONSES)('reasoning is removed from %j', (response) => {
  expect(stripReasoning(response, createPrompt())).toBe(OUTPUT);
});

test('a think block between two parts of the output is removed', () => {
  expect(stripReasoning(`One.\n<think>\n${REASONING}\n</think>\n\nTwo.`, createPrompt())).toBe('One.\nTwo.');
});

test.each([
  `<think>${REASONING}`,
  `<think>${REASONING}</think>\n`,
  `<think>done</think>[THINK]${REASONING}`,
  `<|channel|>analysis<|message|>${REASONING}<|end|>`,
  '</think>'.repeat(5000),
])('response %# has no output', (response) => {
  expect(stripReasoning(response, createPrompt())).toBe('');
});

test.each([
  '  plain text\n',
  'analysis of the call',
  'Dear Sam. Here is my response: no.',
  'Models write <think>notes</think> first.',
  'The tag `</think>` ends it, and so does "</thinking>".',
  '<review>\n<reasoning>\nFine.\n</reasoning>\n</review>',
  'Example:\n```\n<think>\nnotes\n</think>\n```',
  '{"tag": "a </think> b"}',
  '```json\n{"tag": "a </think> b"}\n```',
])('%j is not reasoning', (response) => {
  expect(stripReasoning(response, createPrompt())).toBe(response);
});

const ROWS_AND_OUTPUTS = [
  ['The log has a stray </think> tag.', 'The log has a stray </think> tag.'],
  ['The log has a stray </think> tag.', 'Le journal contient une balise </think> isolée.'],
  ['The log has a stray </think> tag.', 'It is about </think>, and only </think>.'],
  ['ask Alex\n</think>\n\nok', 'ask [NAME]\n</think>\n\nok'],
  ['<think>my notes</think> hello', '<THINK>MY NOTES</THINK> HELLO'],
  ['<thought>Ich bin müde</thought> sagte er.', '<thought>I am tired</thought> he said.'],
  ['<think>never closed', '<think>never closed'],
  ['A <think> opens a block.', 'Un <think> ouvre un bloc.'],
  ['<think>my notes</think> hello', 'positive'],
  ['What does </think> mean?', 'positive'],
];

test.each(ROWS_AND_OUTPUTS)('for the row %j, the output %j is kept and reasoning before it is not', (row, output) => {
  const prefixes = [
    '',
    `<think>${REASONING}</think>`,
    `<think>\n${REASONING}\n</think>\n\n`,
    `${REASONING}\n</think>\n\n`,
    `<think>\nThe text is: ${row} ${REASONING}\n</think>\n\n`,
    `The text is: ${row} ${REASONING}\n</think>\n\n`,
    `<reasoning>${REASONING}</reasoning>`,
  ];
  expect(prefixes.map((prefix) => stripReasoning(prefix + output, createPrompt(row)))).toEqual(
    prefixes.map(() => output),
  );
});

test('a rewritten unclosed block is no output, because unclosed reasoning looks the same', () => {
  expect(stripReasoning('<think>nie geschlossen', createPrompt('<think>never closed'))).toBe('');
});

test('reasoning far longer than the text before the same tag in the row is removed', () => {
  const response = `${REASONING.repeat(3)}\n</think>\n\npositive`;
  expect(stripReasoning(response, createPrompt('ask Alex\n</think>\n\nok'))).toBe('positive');
});

test('a prompt that asks for reasoning in tags does not make it output', () => {
  for (const instruction of ['Reason in <think></think> tags.', 'Reason in <think> tags.', 'Start with <think>\n']) {
    expect(stripReasoning(`<think>${REASONING}</think>${OUTPUT}`, createPrompt(instruction))).toBe(OUTPUT);
    expect(stripReasoning(`<think>${REASONING}`, createPrompt(instruction))).toBe('');
  }
});

const taggedText = fc
  .array(
    fc.constantFrom(
      '<think>',
      '</think>',
      '[THINK]',
      '[/THINK]',
      '<thought>',
      '</thought>',
      '\n',
      ' ',
      'a',
      'word',
      '`',
    ),
  )
  .map((parts) => parts.join(''));

test('stripping is idempotent, and a copy of the row is never changed', async () => {
  await fc.assert(
    fc.property(taggedText, taggedText, (row, response) => {
      const output = stripReasoning(response, createPrompt(row));
      expect(stripReasoning(output, createPrompt(row))).toBe(output);
      expect(stripReasoning(row, createPrompt(row))).toBe(row);
    }),
    { seed: 1, numRuns: 1000 },
  );
});

function streamResponse(response, chunkLength, startsWithOutput, messages = createPrompt()) {
  const chunks = [];
  const filter = new ReasoningStreamFilter(messages, startsWithOutput, (text) => chunks.push(text));
  for (let index = 0; index < response.length; index += chunkLength)
    filter.write(response.slice(index, index + chunkLength));
  filter.end(stripReasoning(response, messages));
  return chunks;
}

test('a stream forwards only the output, wherever its chunks are split', () => {
  for (const response of RESPONSES)
    for (const chunkLength of [1, 2, 3, 7, 1000])
      expect([response, streamResponse(response, chunkLength, false).join('')]).toEqual([response, OUTPUT]);
  for (const [row, output] of ROWS_AND_OUTPUTS)
    expect(streamResponse(output, 1, true, createPrompt(row)).join('')).toBe(output);
});

test('output is forwarded as it arrives, after a closing tag or from a model that starts with it', () => {
  expect(streamResponse('notes</think>one two', 4, false)).toEqual(['one', ' two']);
  expect(streamResponse('one two', 4, true)).toEqual(['one ', 'two']);
  expect(streamResponse('one two', 4, false)).toEqual(['one two']);
  expect(streamResponse(`\n<think>${REASONING}</think>one`, 1, true).join('')).toBe('one');
});

test('a stream fails if text that it forwarded turns out to be reasoning', () => {
  expect(() => streamResponse(`${REASONING}</think>${OUTPUT}`, 4, true)).toThrow("the model's reasoning");
});
