import { mkdtempDisposable, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { afterEach, expect, test } from '@jest/globals';
import OpenAI from 'openai';
import { startSim } from './server.ts';

const ROW_SCHEMA = { type: 'object', properties: { label: { enum: ['a', 'b', 'c'] }, note: { type: 'string' } } };
const LABEL_SCHEMA = { type: 'object', properties: { label: { type: 'string' } } };

let sim;
afterEach(() => sim.close());

async function requestContent(content, schema?, model = 'm') {
  const { choices } = await new OpenAI({ baseURL: sim.url, apiKey: 'key', maxRetries: 0 }).chat.completions.create({
    model,
    messages: [{ role: 'user', content }],
    response_format: schema && { type: 'json_schema', json_schema: { name: 'output', schema } },
  });
  return schema ? JSON.parse(choices[0].message.content) : choices[0].message.content;
}

function requestPack(r1, r2, row, model = 'm') {
  const reference = { $ref: '#/$defs/row' };
  const schema = { type: 'object', properties: { r1: reference, r2: reference }, $defs: { row } };
  return requestContent(`Rows follow as one JSON object.\n${JSON.stringify({ r1, r2 })}`, schema, model);
}

test('each row of a pack gets the output that it gets alone', async () => {
  sim = await startSim();
  expect(await requestPack('one', 'say "two"', ROW_SCHEMA)).toEqual({
    r1: await requestContent('one', ROW_SCHEMA),
    r2: await requestContent('say "two"', ROW_SCHEMA),
  });
  expect(await requestPack('{"a":1}', '2', { type: 'string' })).toEqual({ r1: '{"a":1}', r2: '2' });
});

test('respond is called for each row of a pack, with its position', async () => {
  sim = await startSim({
    respond: ({ messages }, { index, rowCount }) => `${messages.at(-1).content as string} ${index}/${rowCount}`,
  });
  expect(await requestPack('a', 'b', { type: 'string' })).toEqual({ r1: 'a 0/2', r2: 'b 1/2' });
});

test("a replay returns each model's recorded outputs, and rejects an unrecorded prompt", async () => {
  await using directory = await mkdtempDisposable(join(tmpdir(), 'replay-'));
  const path = join(directory.path, 'recorded.jsonl');
  await writeFile(path, '{"id":1,"text":"x","large":"a","small":"b"}\n{"id":2,"text":"y","large":"c","small":"c"}\n');
  const replay = { path, columnByModel: { m: 'large', cheap: 'small' } };
  sim = await startSim({ replay });
  expect(await requestContent('x')).toBe('a');
  expect(await requestPack('x', 'y', LABEL_SCHEMA, 'cheap')).toEqual({ r1: { label: 'b' }, r2: { label: 'c' } });
  await expect(requestContent('z')).rejects.toMatchObject({ status: 400 });
  sim.configure({ replay: { ...replay, keyColumn: 'id', keyPattern: '#(\\d+)' } });
  expect(await requestContent('#2, #1', { type: 'array', items: LABEL_SCHEMA })).toEqual([
    { label: 'c' },
    { label: 'a' },
  ]);
});

test('a replay calls the only tool with the recorded output', async () => {
  await using directory = await mkdtempDisposable(join(tmpdir(), 'replay-'));
  const path = join(directory.path, 'recorded.jsonl');
  await writeFile(path, '{"text":"x","large":"a"}\n');
  sim = await startSim({ replay: { path, columnByModel: { m: 'large' } } });
  const { choices } = await new OpenAI({ baseURL: sim.url, apiKey: 'key' }).chat.completions.create({
    model: 'm',
    messages: [{ role: 'user', content: 'x' }],
    tools: [{ type: 'function', function: { name: 'send', parameters: LABEL_SCHEMA } }],
  });
  expect(choices[0].message.tool_calls).toMatchObject([{ function: { name: 'send', arguments: '{"label":"a"}' } }]);
});
