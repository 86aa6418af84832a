import { expect, test } from '@jest/globals';
import { computeMatchScore, findMissingValue } from './scorer.ts';

test.each([
  ['exact', ' Paris\n', 'paris', 1],
  ['exact', 'Paris, France', 'Paris', 0],
  ['number', 'First 3, so $1,200.00.', 'Work: 2 * 600\n#### 1200', 1],
  ['number', 'It is -$5', '-5', 1],
  ['number', 'It is -5', '5', 0],
  ['number', '10-5', '5', 1],
  ['number', 'about .5', '0.5', 1],
  ['number', '1,2,3', '3', 1],
  ['number', 'No idea', '0', 0],
  ['choice', 'A first look says (A), but the answer is **C**.', 'c', 1],
  ['choice', 'B) because of (C)', 'B', 1],
  ['choice', 'A careful reader picks D', 'D', 1],
  ['choice', 'A careful reader passes', 'A', 0],
  ['contains', 'It is in  PARIS.', 'in Paris', 1],
  ['contains', 'It is in Rome.', 'Paris', 0],
  ['f1', 'red red fox', 'Red, fox!', 0.8],
  ['f1', '', 'fox', 0],
])('%s: %j against %j', (match, response, expected, score) => {
  expect(computeMatchScore(match, response, expected)).toBe(score);
});

test('an expected value that no response could match is detected', () => {
  expect([
    findMissingValue('number', 'many'),
    findMissingValue('contains', ' '),
    findMissingValue('choice', '12'),
    findMissingValue('number', '0'),
  ]).toEqual(['number', 'text', 'letter', undefined]);
});
