import { readFile, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { beforeAll, expect, test } from '@jest/globals';
import { computeImageDigest } from '../operator/store/images.ts';
import { createEncryptedPdf, createImage, createPdf, drawScan } from '../operator/testing/documents.ts';
import { createResource, install, parseJsonLines, withTestNamespace } from './harness.ts';

beforeAll(install);

const TEMPLATE = createResource('SubtaskTemplate', 'read', {
  model: 'small',
  prompt: 'Read: {{ text }}',
  attachments: ['image'],
});
const createJob = (forEach) =>
  createResource('AgentJob', 'read', {
    steps: [{ name: 'pages', template: 'read', forEach }],
    outputs: [{ name: 'readings' }],
  });

function listSentDigests({ sim }) {
  const urls = sim
    .stats()
    .log.flatMap(({ body }) => [body.messages.at(-1).content].flat().flatMap((part) => part.image_url?.url ?? []));
  return urls.map((url) => computeImageDigest(Buffer.from(url.split(',')[1], 'base64')));
}

test.concurrent(
  'a pod renders a PDF and skips an encrypted one, and a worker sends the pages of a derived table',
  withTestNamespace({ log: true }, async (t) => {
    const files = { 'a.pdf': await createPdf(['Invoice 4471', drawScan]), 'b.pdf': await createEncryptedPdf() };
    await t.apply(
      {
        apiVersion: 'v1',
        kind: 'ConfigMap',
        metadata: { name: 'inbox', labels: { 'apwa.dev/allow-tables': 'true' } },
        binaryData: Object.fromEntries(
          Object.entries(files).map(([name, bytes]) => [name, Buffer.from(bytes).toString('base64')]),
        ),
      },
      createResource('DataTable', 'invoices', {
        source: { configMap: { name: 'inbox' } },
        format: { split: 'page', images: true, unreadableFiles: 'Skip' },
      }),
      createResource('DataTable', 'copies', {
        derive: { from: ['invoices'], sql: 'SELECT text, image FROM invoices' },
      }),
      t.createModel(),
      TEMPLATE,
      createJob('copies'),
    );
    const { status } = await t.waitForCondition('DataTable', 'invoices', 'Ready');
    expect(status.omissions).toMatchObject({
      skippedFileCount: 1,
      skippedFiles: [{ name: 'b.pdf', reason: 'EncryptedFile' }],
    });
    await t.waitForCondition('AgentJob', 'read', 'Complete');
    const rows = await t.readRows('invoices');
    expect(rows.map(({ text }) => text)).toEqual(['Invoice 4471', '[This page has no text layer.]']);
    const digests = rows.map(({ image }) => image.digest);
    expect(new Set(listSentDigests(t))).toEqual(new Set(digests));

    // The job's output still refers to the images.
    await t.apwa('table', 'purge', 'invoices');
    const entries = parseJsonLines(await t.apwa('table', 'images', 'readings', t.directory));
    expect(await Promise.all(entries.map(async ({ path }) => computeImageDigest(await readFile(path))))).toEqual(
      digests,
    );
  }),
);

test.concurrent(
  'a pushed image is stored, and a copy of its cell in another namespace does not reach it',
  withTestNamespace({}, (owner) =>
    withTestNamespace({}, async (other) => {
      const path = join(owner.directory, 'photo.png');
      await writeFile(path, createImage(64, 32));
      await owner.apwa('table', 'push', 'photos', path, '--images');
      const [entry] = parseJsonLines(await owner.apwa('table', 'images', 'photos', owner.directory));
      expect(await readFile(entry.path)).toEqual(await readFile(path));

      const inline = await owner.readRows('photos');
      await other.apply(
        createResource('DataTable', 'photos', { source: { inline } }),
        other.createModel(),
        TEMPLATE,
        createJob('photos'),
      );
      await other.waitForCondition('AgentJob', 'read', 'Failed');
      expect(await other.apwa('job', 'errors', 'read')).toContain('ImageLost');
      expect(other.sim.stats().requests).toBe(0);
    })(),
  ),
);
