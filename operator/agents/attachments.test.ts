import { expect, test } from '@jest/globals';
import { computeImageDigest, readImage } from '../store/images.ts';
import { keys } from '../store/keys.ts';
import { createImage } from '../testing/documents.ts';
import { createLocalFixture } from '../testing/local-fixture.ts';
import { SubtaskRunner } from './subtask.ts';

const [RED, BLUE] = ['red', 'blue'].map((color) => createImage(8, 4, 'png', color));
const createCell = (bytes) => ({ digest: computeImageDigest(bytes), mediaType: 'image/png', width: 8, height: 4 });

async function createFixture(simOptions) {
  const fixture = await createLocalFixture(simOptions);
  const { store, run } = fixture;
  for (const bytes of [RED, BLUE]) await store.put(keys.image(computeImageDigest(bytes)), bytes);
  const executor = (spec) =>
    new SubtaskRunner(
      spec,
      async () => undefined,
      undefined,
      (digest) => readImage(store, digest),
    );
  const runOnCells = (cells, template, model, models) =>
    run({
      models,
      data: { rows: cells.map((image) => ({ name: 'page', image })) },
      model: { parameters: { temperature: 0, max_tokens: 100 }, ...model },
      templates: { read: { prompt: 'Read it.', attachments: ['image'], ...template } },
      steps: [{ name: 'pages', template: 'read', forEach: 'rows' }],
      host: { executor },
    });
  return { ...fixture, runOnCells };
}

test('sends the bytes of each image, omits null, and caches by digest', async () => {
  const { runOnCells, prompts, sim } = await createFixture();
  await runOnCells([createCell(RED), null]);
  await runOnCells([createCell(RED), null, createCell(BLUE)]);
  await runOnCells([[createCell(BLUE), null, createCell(RED)]]);
  const listUrls = (content) => [content].flat().flatMap((part) => part.image_url?.url ?? []);
  const [red, blue] = [RED, BLUE].map((bytes) => `data:image/png;base64,${bytes.toString('base64')}`);
  expect(sim.stats().requests).toBe(4);
  expect(prompts().map(listUrls)).toEqual(expect.arrayContaining([[red], [], [blue], [blue, red]]));
});

test.each(['ChatCompletions', 'Responses', 'AnthropicMessages'])(
  'a template with parameters sends its images on %s',
  async (protocol) => {
    const { runOnCells, read, sim } = await createFixture();
    const { steps } = await runOnCells([createCell(RED)], { parameters: { max_tokens: 50 } }, { protocol });
    expect(await read(steps.pages.table)).toHaveLength(1);
    expect(JSON.stringify(sim.stats().log)).toContain(RED.toString('base64'));
  },
);

test('a fallback Model with another protocol gets the image of a refused row, and a rerun sends nothing', async () => {
  const { runOnCells, read, sim } = await createFixture({ rules: [{ model: 'sim', contains: '', action: 'refuse' }] });
  const models = { spare: { model: 'spare', protocol: 'AnthropicMessages' } };
  for (let runIndex = 0; runIndex < 2; runIndex++) {
    const { steps } = await runOnCells([RED, BLUE].map(createCell), { fallbackModels: ['spare'] }, {}, models);
    expect((await read(steps.pages.table)).map((row) => row.pages_model)).toEqual(['spare', 'spare']);
    expect(sim.stats().requests).toBe(4);
  }
  const fallbackRequests = JSON.stringify(sim.stats().log.filter(({ body }) => body.model === 'spare'));
  for (const bytes of [RED, BLUE]) expect(fallbackRequests).toContain(`"data":"${bytes.toString('base64')}"`);
});

test('a cell that is malformed, misstates its size or names no stored image fails its row without a request', async () => {
  const { runOnCells, read, sim } = await createFixture();
  const cell = createCell(RED);
  const { steps } = await runOnCells([
    { ...cell, digest: 'sha256:../../other/images/a' },
    { ...cell, width: 1 },
    { ...cell, digest: `sha256:${'0'.repeat(64)}` },
  ]);
  const errors = await read(steps.pages.errors);
  expect(errors.map((row) => row._error.reason)).toEqual(['TemplateFailed', 'InvalidCell', 'ImageLost']);
  expect(sim.stats().requests).toBe(0);
});

test.each([
  ['name', 'attaches "name", which is VARCHAR'],
  ['missing', 'reads "missing"'],
])('attaching the column "%s" is rejected before any request', async (column, message) => {
  const { runOnCells, sim } = await createFixture();
  const outcome = await runOnCells([createCell(RED)], { attachments: [column] }).catch((error) => error);
  expect(outcome.message ?? outcome.state?.message ?? JSON.stringify(outcome).replaceAll('\\"', '"')).toContain(
    message,
  );
  expect(sim.stats().requests).toBe(0);
});
