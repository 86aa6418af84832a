import { expect, test } from '@jest/globals';
import { startModel } from '../hack/model/server.ts';
import { createPdf } from '../operator/testing/documents.ts';
import { createLocalFixture, createResource } from '../operator/testing/local-fixture.ts';

const TOTALS = [4471, 8206];

test('a real vision model reads a number from each rendered page', async () => {
  const model = await startModel({ name: 'SmolVLM-256M-Instruct' });
  try {
    const { apwa, write, jsonl } = await createLocalFixture();
    const drawTotal = (total) => (page) =>
      page.drawText(`Invoice\n\nTotal: ${total}`, { x: 60, y: 740, size: 28, lineHeight: 32 });
    write('invoices.pdf', await createPdf(TOTALS.map(drawTotal)));
    write('job.yaml', [
      createResource('Model', 'vision', {
        baseURL: model.url,
        model: model.id,
        parameters: { temperature: 0, max_tokens: 40 },
      }),
      // The prompt has no cell in it, so the number can come only from the image.
      createResource('SubtaskTemplate', 'read', {
        model: 'vision',
        prompt: 'What is the total?',
        attachments: ['image'],
      }),
      createResource('AgentJob', 'read', {
        steps: [{ name: 'total', template: 'read', forEach: 'invoices' }],
        outputs: [{ name: 'totals' }],
      }),
    ]);
    const flags = ['--table', 'invoices=invoices.pdf', '--split', 'page', '--images', '--out', 'totals.jsonl'];
    expect(await apwa(['run', '-f', 'job.yaml', ...flags])).toEqual(expect.objectContaining({ code: 0 }));
    expect(jsonl('totals.jsonl').map(({ total }) => total)).toEqual(
      TOTALS.map((total) => expect.stringContaining(`${total}`)),
    );
  } finally {
    await model.close();
  }
}, 1_200_000);
