import { readFileSync } from 'node:fs';
import { expect, test } from '@jest/globals';
import { parse } from 'yaml';
import { KINDS } from '../operator/api/v1alpha1/kinds.ts';
import { Codec } from '../operator/llm/codec.ts';
import { createLocalFixture, createNumberedRows, createOutputSpec } from '../operator/testing/local-fixture.ts';

/** Each provider's endpoint, and the header that carries its key. Requests go only to the simulated endpoint. */
const ENDPOINTS = {
  openai: ['https://api.openai.com/v1/responses', 'authorization'],
  azure: ['https://my-resource.openai.azure.com/openai/v1/responses', 'api-key'],
  anthropic: ['https://api.anthropic.com/v1/messages', 'x-api-key'],
  gemini: ['https://generativelanguage.googleapis.com/v1beta/openai/chat/completions', 'authorization'],
  bedrock: ['https://bedrock-mantle.us-east-1.api.aws/v1/chat/completions', 'authorization'],
  openrouter: ['https://openrouter.ai/api/v1/chat/completions', 'authorization'],
  vllm: ['http://vllm.inference.svc:8000/v1/chat/completions'],
  ollama: ['http://localhost:11434/v1/chat/completions'],
  'llama-cpp': ['http://localhost:8080/v1/chat/completions'],
};

const section = readFileSync('docs/model.md', 'utf8').split('\n## Providers\n')[1];
const manifests = [...section.matchAll(/```yaml\n(.*?)```/gs)].map(([, text]) => parse(text));

test.each(Object.entries(ENDPOINTS))('the %s manifest in model.md runs a job', async (name, [url, keyHeader]) => {
  const { spec } = manifests.find(({ metadata }) => metadata.name === name);
  expect(new Codec(KINDS.Model.spec.parse(spec)).url.href).toBe(url);
  const { run, sim } = await createLocalFixture({ apiKey: keyHeader && 'sk-test' });
  const { progress } = await run({
    data: { rows: createNumberedRows(1) },
    templates: { work: { prompt: '{{ text }}', output: createOutputSpec({ answer: { type: 'string' } }) } },
    steps: [{ name: 'map', template: 'work', forEach: 'rows' }],
    model: { ...spec, baseURL: sim.url },
    key: () => 'sk-test',
  });
  expect(progress.succeeded).toBe(1);
  const headerNames = Object.entries(sim.stats().log[0].headers).flatMap(([header, value]) =>
    value.includes('sk-test') ? header : [],
  );
  expect(headerNames).toEqual(keyHeader ? [keyHeader] : []);
});
