import { afterAll, beforeAll, describe, expect, jest, test } from '@jest/globals';
import { startModel } from '../hack/model/server.ts';
import { KINDS } from '../operator/api/v1alpha1/kinds.ts';
import { createLanguageModel } from '../operator/llm/language-model.ts';
import { createLocalFixture, createOutputSpec } from '../operator/testing/local-fixture.ts';

// On a busy CPU the model generates a few tokens per second.
jest.setTimeout(600_000);

let server;
beforeAll(async () => {
  // Another server with the same model, such as Ollama, can stand in for llama.cpp.
  const { APWA_TEST_BASE_URL: url, APWA_TEST_MODEL: id } = process.env;
  server = url ? { url, id } : await startModel({ hasTools: true });
});
afterAll(() => server?.close?.());

describe.each(['ChatCompletions', 'Responses', 'AnthropicMessages'])('%s on a real server', (protocol) => {
  const getModel = () => ({
    baseURL: server.url,
    model: server.id,
    protocol,
    parameters: { temperature: 0, max_tokens: 64 },
    limits: { concurrency: 1 },
  });

  async function runTemplate(template, texts) {
    const { run, read } = await createLocalFixture();
    const { steps, progress } = await run({
      data: { rows: texts.map((text) => ({ text })) },
      templates: { work: { prompt: '{{ text }}', ...template } },
      steps: [{ name: 'map', template: 'work', forEach: 'rows' }],
      model: getModel(),
    });
    expect(await read(steps.map.errors)).toEqual([]);
    expect(progress.unconfirmed.tokens).toBe(0);
    return { rows: await read(steps.map.table), usage: progress.usage };
  }

  test('a job with a schema completes', async () => {
    const template = {
      system: 'Extract the city.',
      // llama.cpp enforces a schema only on ChatCompletions, and this model needs an example to follow one by itself.
      examples: [{ input: { text: 'Ship it to Rome.' }, output: { city: 'Rome' } }],
      output: createOutputSpec({ city: { type: 'string' } }),
    };
    const { rows } = await runTemplate(template, ['Ship it to Paris.', 'Send the box to Tokyo.']);
    expect(rows.map(({ city }) => city)).toEqual(['Paris', 'Tokyo']);
  });

  test('an agent calls a tool and answers from its result', async () => {
    const helpers = [{ name: 'clerk', description: 'Knows every code.', system: 'The code of the safe is 7319.' }];
    const { rows, usage } = await runTemplate({ helpers, maxTurns: 3 }, ['What is the code of the safe?']);
    expect(JSON.stringify(rows)).toContain('7319');
    expect(usage.calls).toBe(3);
  });

  test('a stream has its usage, and a response at the output limit is truncated', async () => {
    const model = createLanguageModel(KINDS.Model.spec.parse(getModel()), async () => undefined);
    const deltas = [];
    const request = {
      messages: [{ role: 'user', content: 'Write a long story about a dragon.' }],
      maxOutputTokens: 16,
      onText: (delta) => deltas.push(delta),
    };
    const completion = await model.complete(request, { timeoutMs: 600_000 }).finally(() => model.close());
    expect(completion).toMatchObject({ text: deltas.join(''), truncated: true, tokens: { output: 16 } });
    expect(deltas.length).toBeGreaterThan(1);
  });
});
