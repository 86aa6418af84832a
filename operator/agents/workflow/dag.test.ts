import { expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import { runNodes, simulateSchedule, sortTopologically } from './dag.ts';

const agents = ['a', 'b', 'c'].map((name) => ({ name }));
const latenciesMs = { a: 1, b: 5, c: 20 };
const dags = fc
  .array(fc.record({ agent: fc.constantFrom('a', 'b', 'c'), links: fc.nat(255) }), { maxLength: 8 })
  .map((list) => ({
    nodes: list
      .map(({ agent, links }, i) => ({
        name: `n${i}`,
        agent,
        after: list.slice(0, i).flatMap((_, j) => ((links >> j) & 1 ? [`n${j}`] : [])),
      }))
      .reverse(),
    exit: { agent: 'a' },
  }));

test('a schedule respects dependencies and the executor limit, and without a limit its makespan is the critical path', async () => {
  const property = fc.property(dags, fc.integer({ min: 1, max: 3 }), (dag, executors) => {
    const sortedNodes = sortTopologically(dag, agents);
    const computeLongestPath = (i) =>
      latenciesMs[sortedNodes[i].agent] + Math.max(0, ...sortedNodes[i].after.map(computeLongestPath));
    expect(simulateSchedule(sortedNodes, latenciesMs).at(-1).endMs).toBe(computeLongestPath(sortedNodes.length - 1));
    const intervals = simulateSchedule(sortedNodes, latenciesMs, executors);
    sortedNodes.forEach(({ after }, i) => {
      const { startMs } = intervals[i];
      expect(after.every((input) => intervals[input].endMs <= startMs)).toBe(true);
      expect(
        intervals.filter((interval) => interval.startMs <= startMs && startMs < interval.endMs).length,
      ).toBeLessThanOrEqual(executors);
    });
  });
  await fc.assert(property, { seed: 6, numRuns: 200 });
});

test('a node starts when its inputs are complete, and with one executor the longest path goes first', async () => {
  const nodes = [
    { name: 'quick', agent: 'a' },
    { name: 'next', agent: 'a', after: ['quick'] },
    { name: 'slow', agent: 'c' },
  ];
  const sortedNodes = sortTopologically({ nodes, exit: { agent: 'a' } }, agents);
  const nextStarted = Promise.withResolvers();
  const results = await runNodes(sortedNodes, {}, async ({ name }, inputs) => {
    if (name === 'next') nextStarted.resolve();
    if (name === 'slow') await nextStarted.promise;
    return `${name}(${inputs.join()})`;
  });
  expect(results.at(-1)).toBe('exit(next(quick()),slow())');

  const order = [];
  await runNodes(sortedNodes, { executors: 1, latenciesMs }, async ({ name }) => order.push(name));
  expect(order).toEqual(['slow', 'quick', 'next', 'exit']);
});

test.each([
  [[{ name: 'x', agent: 'z' }], undefined, 'agent "z"'],
  [[{ name: 'x', agent: 'a', after: ['y'] }], undefined, 'after "y"'],
  [
    [
      { name: 'x', agent: 'a', after: ['y'] },
      { name: 'y', agent: 'a', after: ['x'] },
    ],
    undefined,
    'x after y after x',
  ],
  [[{ name: 'x', agent: 'a' }], [], 'Nothing reads'],
])('%j is rejected', (nodes, after, message) => {
  expect(() => sortTopologically({ nodes, exit: { agent: 'a', after } }, agents)).toThrow(message);
});
