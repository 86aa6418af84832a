import { describe, expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import { KINDS } from '../api/v1alpha1/kinds.ts';
import { getMaxOutputTokens } from '../llm/messages.ts';
import { createLocalFixture, createNumberedRows, createOutputSpec } from '../testing/local-fixture.ts';
import { validateTemplate } from './compiled-template.ts';
import { mergeParameters } from './parameters.ts';

const output = createOutputSpec({ label: { enum: ['a', 'b'] } });
const createJob = (template, fields) => ({
  data: { rows: createNumberedRows(1) },
  templates: { label: { prompt: 'Text: {{ text }}', ...template } },
  steps: [{ name: 'map', template: 'label', forEach: 'rows' }],
  ...fields,
});

describe('examples', () => {
  test('are sent as earlier turns, and a changed one is a new request', async () => {
    const { run, sim } = await createLocalFixture();
    for (const label of ['a', 'a', 'b'])
      await run(createJob({ output, examples: [{ input: { text: '{{ x }}' }, output: { label } }] }));
    expect(sim.stats().requests).toBe(2);
    expect(sim.stats().log[1].body.messages.slice(1)).toEqual([
      { role: 'user', content: 'Text: {{ x }}' },
      { role: 'assistant', content: '{"label":"b"}' },
      { role: 'user', content: 'Text: row <0>' },
    ]);
  });

  const assertions = [{ that: 'output contains text', message: 'Quote it.' }];
  test.each([
    [{ output }, { input: { text: 'x' }, output: { label: 'c' } }, /examples\[0\]: output is not valid.*schema/],
    [{ output }, { input: { text: 'x' }, output: 'a' }, /must be an object/],
    [{}, { input: { text: 'x' }, output: { label: 'a' } }, /must be a string/],
    [{}, { input: { body: 'x' }, output: 'a' }, /input has no "text"/],
    [{ output: { assertions } }, { input: { text: 'x' }, output: 'a' }, /Quote it/],
  ])('that are invalid are rejected: %#', (fields, example, message) => {
    const template = KINDS.SubtaskTemplate.spec.parse({
      model: 'm',
      prompt: '{{ text }}',
      examples: [example],
      ...fields,
    });
    expect(() => validateTemplate(template, 'T')).toThrow(message);
  });
});

describe('parameters', () => {
  test("are merged over the Model's, and are part of the cache key except for the output limit", async () => {
    const { run, sim } = await createLocalFixture();
    const model = { parameters: { temperature: 1, seed: 7, max_completion_tokens: 50 } };
    for (const parameters of [{ temperature: 0, max_tokens: 900 }, { temperature: 0 }, { temperature: 1 }, undefined])
      await run(createJob({ parameters }, { model }));
    const bodies = sim.stats().log.map(({ body }) => body);
    expect(bodies).toMatchObject([
      { temperature: 0, seed: 7, max_completion_tokens: 900 },
      { temperature: 1, seed: 7, max_completion_tokens: 50 },
    ]);
    expect(bodies[0]).not.toHaveProperty('max_tokens');
  });

  test('set the output share of the context window and the worst case for a budget', async () => {
    const { run, start } = await createLocalFixture();
    const fields = { model: { contextWindow: 5000, parameters: { max_tokens: 4000 } }, budget: { tokens: 1000 } };
    expect((await run(createJob({ parameters: { max_tokens: 64 } }, fields))).succeeded).toBe(true);
    const { result } = await start(createJob({ parameters: { max_tokens: 5000 } }, fields));
    await expect(result).rejects.toThrow('max_tokens leaves no room');
  });

  test("the template's output limit wins under any pair of names", async () => {
    const limit = fc.tuple(
      fc.constantFrom('max_tokens', 'max_completion_tokens', 'max_output_tokens'),
      // Responses accepts no limit below 16.
      fc.integer({ min: 16 }),
    );
    await fc.assert(
      fc.property(limit, limit, ([modelName, modelLimit], [name, value]) => {
        const merged = mergeParameters(
          { protocol: 'Responses', parameters: { [modelName]: modelLimit } },
          { [name]: value },
        );
        expect(merged.parameters).toEqual({ [modelName]: value });
        expect(getMaxOutputTokens(merged)).toBe(value);
      }),
      { seed: 1 },
    );
  });
});
